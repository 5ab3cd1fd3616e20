//! A decision as an HTTP response.

use axum::response::Response;
use http::{HeaderMap, StatusCode};
use quotamesh_protocol::request::Decision;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use utoipa::ToSchema;

use super::Draft;
use super::headers::write_rate_headers;

/// Whether the request may proceed, and where its limits stand.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Answer {
    pub allowed: bool,
    /// `over_limit`, `never_fits`, `no_lease`, `share_unreachable` or `too_many_keys`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The names of the limits that refused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refused_by: Vec<String>,
    /// The earliest time at which a retry can succeed; absent when unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_ms: Option<u64>,
    /// Allowed only because a limit says `over = "degrade"`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub degraded: bool,
    pub config_version: u64,
    /// Every limit that matched.
    pub limits: Vec<Standing>,
}

/// Where one limit stands after the decision.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = LimitStanding)]
pub struct Standing {
    pub name: String,
    /// The burst of a rate, or the whole of a budget, allocation or concurrency limit.
    pub limit: u64,
    /// An estimate for the whole mesh, exact for a key used at one node.
    pub remaining: u64,
}

/// 200 or 429, with the rate limit headers and an [`Answer`].
pub fn respond(decision: &Decision) -> Response {
    let mut draft = Draft::default();
    write_decision(decision, &mut draft);
    draft.into_response(HeaderMap::new())
}

pub(crate) fn write_decision(decision: &Decision, draft: &mut Draft) {
    draft.start_json(if decision.is_allowed() { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS });
    write_rate_headers(decision, draft);
    draft.text("{");
    end_answer(decision, draft);
}

/// Appends the fields of an [`Answer`], and the closing brace. Through serde they take a seventh of a batch's time.
pub(crate) fn end_answer(decision: &Decision, draft: &mut Draft) {
    match decision.refusal {
        None => draft.text(r#""allowed":true"#),
        Some(refusal) => {
            draft.text(r#""allowed":false,"reason":"#);
            draft.json(refusal.as_str());
            if !decision.limits.is_empty() {
                let refusing = decision.limits.iter().filter(|status| status.refusal.is_some());
                draft.text(r#","refused_by":"#);
                draft.json(&refusing.map(|status| &*status.name).collect::<SmallVec<[_; 4]>>()[..]);
            }
            if let Some(retry_after) = decision.retry_after {
                draft.text(r#","retry_after_ms":"#);
                draft.number(retry_after.millis_rounded_up());
            }
        }
    }
    if decision.degraded {
        draft.text(r#","degraded":true"#);
    }
    draft.text(r#","config_version":"#);
    draft.number(decision.config_version);
    draft.text(r#","limits":["#);
    for (position, status) in decision.limits.iter().enumerate() {
        if position > 0 {
            draft.text(",");
        }
        draft.text(r#"{"name":"#);
        draft.json(&*status.name);
        draft.text(r#","limit":"#);
        draft.number(status.limit);
        draft.text(r#","remaining":"#);
        draft.number(status.remaining);
        draft.text("}");
    }
    draft.text("]}");
}

#[cfg(test)]
mod tests {
    use quotamesh_protocol::Span;
    use quotamesh_protocol::limit::Kind;
    use quotamesh_protocol::request::{LimitStatus, Refusal};

    use super::*;

    /// The body, which must also be what the published type makes of it.
    fn body(decision: Decision) -> String {
        let mut draft = Draft::default();
        write_decision(&decision, &mut draft);
        let body = String::from_utf8(draft.body().to_vec()).unwrap();
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Answer>(&body).unwrap()).unwrap(), body);
        body
    }

    #[test]
    fn each_field_is_written_as_the_schema_has_it() {
        let status = |name: &str, refusal| LimitStatus {
            charge: 0,
            name: name.into(),
            kind: Kind::Rate,
            limit: u64::MAX,
            remaining: 0,
            quota: 1,
            window: None,
            reset: None,
            refusal,
        };
        let (refusal, retry_after) = (Some(Refusal::OverLimit), Some(Span(1_001)));
        let limits = [status("a", None), status("\"é\n", refusal)].into();
        assert_eq!(
            body(Decision { refusal, retry_after, config_version: 7, limits, ..Decision::default() }),
            r#"{"allowed":false,"reason":"over_limit","refused_by":["\"é\n"],"retry_after_ms":2,"config_version":7,"#
                .to_owned()
                + r#""limits":[{"name":"a","limit":18446744073709551615,"remaining":0},"#
                + r#"{"name":"\"é\n","limit":18446744073709551615,"remaining":0}]}"#
        );
        assert_eq!(
            body(Decision { refusal, ..Decision::default() }),
            r#"{"allowed":false,"reason":"over_limit","config_version":0,"limits":[]}"#
        );
        assert_eq!(
            body(Decision { degraded: true, retry_after, ..Decision::default() }),
            r#"{"allowed":true,"degraded":true,"config_version":0,"limits":[]}"#
        );
    }
}
