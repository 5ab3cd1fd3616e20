//! `RateLimit`, `RateLimit-Policy` (IETF draft 10) and `Retry-After`. The draft still changes, so only this formats them.

use http::HeaderMap;
use quotamesh_protocol::Span;
use quotamesh_protocol::limit::Kind;
use quotamesh_protocol::request::{Decision, LimitStatus};

use super::Draft;

/// A proxy fails a response whose headers outgrow its buffer, which is 4 KiB in nginx.
const MAX_ADVERTISED: usize = 6;
const MAX_NAME_BYTES: usize = 128;
/// RFC 9651 allows an integer 15 digits.
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// Adds those of the three that have a value.
pub(crate) fn write_rate_headers(decision: &Decision, draft: &mut Draft) {
    let mut tightest = Vec::new();
    let mut limits = &decision.limits[..];
    if limits.len() > MAX_ADVERTISED {
        tightest.extend_from_slice(limits);
        tightest.sort_by_key(tightness);
        limits = &tightest[..MAX_ADVERTISED];
    }
    let retry_after = decision.refusal.and(decision.retry_after);
    write_list(draft, "ratelimit-policy", limits, |buffer, status| {
        write_integer(buffer, b";q=", status.quota);
        if status.kind == Kind::Concurrent {
            buffer.extend_from_slice(b";qu=\"concurrent-requests\"");
        }
        if let Some(window) = status.window {
            write_integer(buffer, b";w=", window.secs_rounded_up());
        }
    });
    write_list(draft, "ratelimit", limits, |buffer, status| {
        write_integer(buffer, b";r=", status.remaining);
        if let Some(reset) = status.reset {
            // A limit that refused must not contradict `Retry-After`.
            let reset = status.refusal.and(retry_after).map_or(reset, |retry_after: Span| reset.min(retry_after));
            write_integer(buffer, b";t=", reset.secs_rounded_up());
        }
    });
    if let Some(retry_after) = retry_after {
        draft.header_with("retry-after", |buffer| write_integer(buffer, b"", retry_after.secs_rounded_up()));
    }
}

/// Adds a decision's `RateLimit`, `RateLimit-Policy` and `Retry-After` to `headers`.
pub fn add_rate_headers(decision: &Decision, headers: &mut HeaderMap) {
    let mut draft = Draft::default();
    write_rate_headers(decision, &mut draft);
    draft.split_into(headers);
}

/// Sorts first the limit that a client most needs to hear of.
pub(crate) fn tightness(status: &LimitStatus) -> (bool, u64) {
    (status.refusal.is_none(), status.remaining)
}

fn write_list(
    draft: &mut Draft,
    name: &'static str,
    limits: &[LimitStatus],
    parameters: impl Fn(&mut Vec<u8>, &LimitStatus),
) {
    if limits.is_empty() {
        return;
    }
    let quotable = |&byte: &u8| if matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\' { byte } else { b'_' };
    draft.header_with(name, |buffer| {
        for (position, status) in limits.iter().enumerate() {
            if position > 0 {
                buffer.extend_from_slice(b", ");
            }
            buffer.push(b'"');
            buffer.extend(status.name.as_bytes().iter().take(MAX_NAME_BYTES).map(quotable));
            buffer.push(b'"');
            parameters(buffer, status);
        }
    });
}

fn write_integer(buffer: &mut Vec<u8>, prefix: &[u8], value: u64) {
    buffer.extend_from_slice(prefix);
    buffer.extend_from_slice(itoa::Buffer::new().format(value.min(MAX_INTEGER)).as_bytes());
}

#[cfg(test)]
mod tests {
    use quotamesh_protocol::request::Refusal;

    use super::*;

    fn status(name: &str, remaining: u64) -> LimitStatus {
        LimitStatus {
            charge: 0,
            name: name.into(),
            kind: Kind::Rate,
            limit: 20,
            remaining,
            quota: 100,
            window: Some(Span::from_secs(60)),
            reset: Some(Span::from_millis(29_001)),
            refusal: None,
        }
    }

    fn headers(decision: Decision) -> [Option<String>; 3] {
        let mut headers = HeaderMap::new();
        add_rate_headers(&decision, &mut headers);
        ["ratelimit-policy", "ratelimit", "retry-after"]
            .map(|name| headers.get(name).map(|value| value.to_str().unwrap().to_owned()))
    }

    #[test]
    fn each_limit_is_an_item_of_both_lists() {
        let seats = LimitStatus { kind: Kind::Concurrent, window: None, reset: None, ..status("seats", 2) };
        let [policy, state, retry_after] =
            headers(Decision { limits: [status("burst", 50), seats].into(), ..Decision::default() });
        assert_eq!(policy.unwrap(), r#""burst";q=100;w=60, "seats";q=100;qu="concurrent-requests""#);
        assert_eq!(state.unwrap(), r#""burst";r=50;t=30, "seats";r=2"#);
        assert_eq!(retry_after, None);
        assert_eq!(headers(Decision::default()), [None, None, None]);
    }

    #[test]
    fn retry_after_is_rounded_up_and_absent_when_unknown() {
        let retry_after = |millis: Option<u64>| {
            let (refusal, retry_after) = (Some(Refusal::OverLimit), millis.map(Span::from_millis));
            headers(Decision { refusal, retry_after, ..Decision::default() })[2].clone()
        };
        assert_eq!(retry_after(Some(1_400)).unwrap(), "2");
        assert_eq!(retry_after(Some(2_000)).unwrap(), "2");
        assert_eq!(retry_after(None), None);
    }

    #[test]
    fn no_name_breaks_out_of_its_quotes_and_many_limits_still_fit_a_proxy() {
        let name = "\"\r\né\\".repeat(100);
        let limits = (0..1_000).rev().map(|remaining| status(&name, remaining)).collect();
        let [policy, state, _] = headers(Decision { limits, ..Decision::default() }).map(Option::unwrap_or_default);
        assert!(policy.len() + state.len() < 2_048);
        assert!(state.starts_with(&format!("\"{}\";r=0;", "_".repeat(MAX_NAME_BYTES))));
    }
}
