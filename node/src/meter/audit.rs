//! `GET /v1/audit` and its verification.

use axum::extract::State;
use jiff::tz::TimeZone;
use quotamesh_protocol::meter::{AuditQuery, Audited, Chain, Stream, Verifier};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;

use super::Metering;
use super::text::{page_size, parse_cursor, parse_range, timestamp};
use crate::http::{Json, Problem, Query};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct AuditParameters {
    actor: Option<String>,
    /// A whole action, such as `limit.change`, or the part before the dot.
    action: Option<String>,
    limit: Option<String>,
    subject: Option<String>,
    from: Option<String>,
    to: Option<String>,
    /// The `cursor` of the page before.
    cursor: Option<String>,
    /// 1,000 if absent.
    count: Option<usize>,
}

/// Page through the audit trail, oldest first.
#[utoipa::path(get, path = "/v1/audit", params(AuditParameters),
    responses((status = 200, description = "`records`, `cursor`, `more` and `missing_nodes`", body = Object)))]
pub(super) async fn audit(
    State(meter): State<Metering>,
    Query(parameters): Query<AuditParameters>,
) -> Result<Json<Value>, Problem> {
    let AuditParameters { actor, action, limit, subject, from, to, cursor, count } = parameters;
    let ((from_ms, to_ms), count) = (parse_range(&from, &to, &TimeZone::UTC)?, page_size(count)?);
    let (query, start) = (AuditQuery { actor, action, limit, subject, from_ms, to_ms }, parse_cursor(&cursor)?);
    let missing_nodes = meter.missing_nodes(cursor.is_none()).await?;
    let page = meter.read(move |view| {
        let mut cursor = start.clone();
        Some((view.audit(&query, &mut cursor, count), cursor))
    });
    let ((records, more), cursor) = page.await?;
    let record = |Audited { node, number, audit }| {
        json!({"time": timestamp(audit.time_ms), "actor": audit.actor, "action": audit.action, "limit": audit.limit,
            "subject": audit.subject, "reason": audit.reason, "before": audit.before, "after": audit.after,
            "node": node, "number": number})
    };
    let records: Vec<Value> = records.into_iter().map(record).collect();
    Ok(Json(json!({"records": records, "cursor": cursor.to_string(), "more": more, "missing_nodes": missing_nodes})))
}

/// Check this node's copy of every audit chain, in itself and against the other nodes'.
#[utoipa::path(get, path = "/v1/audit/verify",
    responses((status = 200, description = "`intact`, `chains` and `missing_nodes`", body = Object)))]
pub(super) async fn verify(State(meter): State<Metering>) -> Result<Json<Value>, Problem> {
    let (missing_nodes, mut verifier) = (meter.missing_nodes(true).await?, None);
    let chains =
        meter.read(move |view| verifier.get_or_insert_with(|| Verifier::new(view, &[Stream::Audit])).advance(view));
    let chains = chains.await?;
    let intact = chains.iter().all(|chain| chain.fault.is_none());
    let chain = |Chain { node, records, hash, confirmed_by, fault, .. }| json!({"node": node, "records": records, "hash": hash, "confirmed_by": confirmed_by, "fault": fault});
    let chains: Vec<Value> = chains.into_iter().map(chain).collect();
    Ok(Json(json!({"intact": intact, "chains": chains, "missing_nodes": missing_nodes})))
}
