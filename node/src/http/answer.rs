//! A decision as an HTTP response.

use axum::response::Response;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, StatusCode};
use quotamesh_protocol::Span;
use quotamesh_protocol::request::{Decision, LimitStatus};
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

use super::headers::RateHeaders;

/// Holds the headers and body of an answer with two limits, so that the buffer seldom grows.
const USUAL_ANSWER_BYTES: usize = 384;

/// Whether the request may proceed, and where its limits stand.
#[derive(Serialize, ToSchema)]
pub struct Answer<'a> {
    allowed: bool,
    /// `over_limit`, `never_fits`, `no_lease`, `share_unreachable` or `too_many_keys`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    /// The names of the limits that refused.
    #[serde(skip_serializing_if = "<[_]>::is_empty", serialize_with = "refusing_names")]
    #[schema(value_type = Vec<String>)]
    refused_by: &'a [LimitStatus],
    /// The earliest time at which a retry can succeed; absent when unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after_ms: Option<u64>,
    /// Allowed only because a limit says `over = "degrade"`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    degraded: bool,
    config_version: u64,
    /// Every limit that matched.
    #[serde(serialize_with = "standings")]
    #[schema(value_type = Vec<Standing>)]
    limits: &'a [LimitStatus],
}

/// Where one limit stands after the decision.
#[derive(Serialize, ToSchema)]
#[schema(as = LimitStanding)]
struct Standing<'a> {
    name: &'a str,
    /// The burst of a rate, or the whole of a budget, allocation or concurrency limit.
    limit: u64,
    /// An estimate for the whole mesh, exact for a key used at one node.
    remaining: u64,
}

fn standings<S: Serializer>(limits: &[LimitStatus], serializer: S) -> Result<S::Ok, S::Error> {
    let standings =
        limits.iter().map(|status| Standing { name: &status.name, limit: status.limit, remaining: status.remaining });
    serializer.collect_seq(standings)
}

fn refusing_names<S: Serializer>(limits: &[LimitStatus], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(limits.iter().filter(|status| status.refusal.is_some()).map(|status| &*status.name))
}

impl<'a> From<&'a Decision> for Answer<'a> {
    fn from(decision: &'a Decision) -> Answer<'a> {
        Answer {
            allowed: decision.is_allowed(),
            reason: decision.refusal.map(|refusal| refusal.as_str()),
            refused_by: if decision.is_allowed() { &[] } else { &decision.limits },
            retry_after_ms: decision.refusal.and(decision.retry_after).map(Span::millis_rounded_up),
            degraded: decision.degraded,
            config_version: decision.config_version,
            limits: &decision.limits,
        }
    }
}

/// 200 or 429, with the rate limit headers and an [`Answer`].
pub fn respond(decision: &Decision) -> Response {
    respond_reusing(HeaderMap::new(), decision)
}

/// Takes over the request's header map, which hyper then reuses for the next request, so that neither allocates one.
pub(super) fn respond_reusing(headers: HeaderMap, decision: &Decision) -> Response {
    let mut buffer = Vec::with_capacity(USUAL_ANSWER_BYTES);
    write_json(&mut buffer, &Answer::from(decision));
    let body_end = buffer.len();
    let rate_headers = RateHeaders::write(decision, &mut buffer);
    let buffer = Bytes::from(buffer);
    let mut response = json_response(headers, buffer.slice(..body_end));
    rate_headers.insert(&buffer, response.headers_mut());
    if !decision.is_allowed() {
        *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
    }
    response
}

pub(super) fn write_json(buffer: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(buffer, value).expect("an answer has only string keys, and a vector takes every write");
}

pub(super) fn json_response(mut headers: HeaderMap, body: Bytes) -> Response {
    headers.clear();
    headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("application/json") });
    let mut response = Response::new(body.into());
    *response.headers_mut() = headers;
    response
}
