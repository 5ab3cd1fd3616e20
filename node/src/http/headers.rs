//! `RateLimit`, `RateLimit-Policy` (IETF draft 10) and `Retry-After`. The draft still changes, so only this formats them.

use bytes::Bytes;
use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue};
use quotamesh_protocol::Span;
use quotamesh_protocol::limit::Kind;
use quotamesh_protocol::request::{Decision, LimitStatus};

/// A proxy fails a response whose headers outgrow its buffer, which is 4 KiB in nginx.
const MAX_ADVERTISED: usize = 6;
const MAX_NAME_BYTES: usize = 128;
/// RFC 9651 allows an integer 15 digits.
const MAX_INTEGER: u64 = 999_999_999_999_999;

pub(crate) static NAMES: [&str; 3] = ["ratelimit-policy", "ratelimit", "retry-after"];
static HEADER_NAMES: [HeaderName; 3] =
    [HeaderName::from_static(NAMES[0]), HeaderName::from_static(NAMES[1]), RETRY_AFTER];

/// Where each header's value lies in a buffer.
pub(crate) struct RateHeaders {
    bounds: [usize; 4],
}

impl RateHeaders {
    /// Appends the values to `buffer`, so that they can share one allocation with a body.
    pub fn write(decision: &Decision, buffer: &mut Vec<u8>) -> RateHeaders {
        let mut tightest = Vec::new();
        let mut limits = &decision.limits[..];
        if limits.len() > MAX_ADVERTISED {
            tightest.extend_from_slice(limits);
            tightest.sort_by_key(tightness);
            limits = &tightest[..MAX_ADVERTISED];
        }
        let retry_after = decision.refusal.and(decision.retry_after);
        let start = buffer.len();
        write_list(buffer, limits, |buffer, status| {
            write_integer(buffer, b";q=", status.quota);
            if status.kind == Kind::Concurrent {
                buffer.extend_from_slice(b";qu=\"concurrent-requests\"");
            }
            if let Some(window) = status.window {
                write_integer(buffer, b";w=", window.secs_rounded_up());
            }
        });
        let policy_end = buffer.len();
        write_list(buffer, limits, |buffer, status| {
            write_integer(buffer, b";r=", status.remaining);
            if let Some(reset) = status.reset {
                // A limit that refused must not contradict `Retry-After`.
                let reset = status.refusal.and(retry_after).map_or(reset, |retry_after: Span| reset.min(retry_after));
                write_integer(buffer, b";t=", reset.secs_rounded_up());
            }
        });
        let state_end = buffer.len();
        if let Some(retry_after) = retry_after {
            write_integer(buffer, b"", retry_after.secs_rounded_up());
        }
        RateHeaders { bounds: [start, policy_end, state_end, buffer.len()] }
    }

    /// The headers that have a value, each with its position in [`NAMES`].
    pub fn values(&self, buffer: &Bytes) -> impl Iterator<Item = (usize, Bytes)> {
        let present = self.bounds.windows(2).enumerate().filter(|(_, bounds)| bounds[0] < bounds[1]);
        present.map(|(position, bounds)| (position, buffer.slice(bounds[0]..bounds[1])))
    }

    pub fn insert(&self, buffer: &Bytes, headers: &mut HeaderMap) {
        for (position, value) in self.values(buffer) {
            let value = HeaderValue::from_maybe_shared(value).expect("only printable ASCII was written");
            headers.insert(&HEADER_NAMES[position], value);
        }
    }
}

/// Adds a decision's `RateLimit`, `RateLimit-Policy` and `Retry-After` to `headers`.
pub fn add_rate_headers(decision: &Decision, headers: &mut HeaderMap) {
    let mut buffer = Vec::with_capacity(128);
    RateHeaders::write(decision, &mut buffer).insert(&buffer.into(), headers);
}

/// Sorts first the limit that a client most needs to hear of.
pub(crate) fn tightness(status: &LimitStatus) -> (bool, u64) {
    (status.refusal.is_none(), status.remaining)
}

fn write_list(buffer: &mut Vec<u8>, limits: &[LimitStatus], parameters: impl Fn(&mut Vec<u8>, &LimitStatus)) {
    let quotable = |&byte: &u8| if matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\' { byte } else { b'_' };
    for (position, status) in limits.iter().enumerate() {
        if position > 0 {
            buffer.extend_from_slice(b", ");
        }
        buffer.push(b'"');
        buffer.extend(status.name.as_bytes().iter().take(MAX_NAME_BYTES).map(quotable));
        buffer.push(b'"');
        parameters(buffer, status);
    }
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
        NAMES.map(|name| headers.get(name).map(|value| value.to_str().unwrap().to_owned()))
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
