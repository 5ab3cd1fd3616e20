//! `POST /v1/check` and `POST /v1/check/batch`.

use std::fmt;
use std::marker::PhantomData;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::post;
use http::HeaderMap;
use quotamesh_protocol::Now;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::answer::{json_response, respond_reusing, write_json};
use super::request::invalid;
use super::{Answer, CheckBody, MAX_BODY_BYTES, Problem, parse_json, read_body};
use crate::{Node, Verdict};

/// A batch is decided without yielding, and this many checks hold a thread for under a millisecond.
pub const MAX_BATCH: usize = 1_000;
pub(super) const CHECK: &str = "/v1/check";
pub(super) const BATCH: &str = "/v1/check/batch";
const USUAL_RESULT_BYTES: usize = 128;

#[derive(OpenApi)]
#[openapi(paths(check, batch))]
pub(crate) struct Api;

/// For the requests that [`Public`](super::public::Public) does not serve itself, and for an embedding program.
pub(crate) fn routes(node: &Node) -> Router {
    let body = |request: Request| read_body(request.into_body(), MAX_BODY_BYTES);
    let one = async move |State(node), request| check(&node, HeaderMap::new(), &body(request).await?).await;
    let many = async move |State(node), request| batch(&node, HeaderMap::new(), &body(request).await?).await;
    Router::new().route(CHECK, post(one)).route(BATCH, post(many)).with_state(node.clone())
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `checks`")]
struct Batch<'a> {
    #[serde(borrow, deserialize_with = "bounded")]
    #[schema(max_items = 1_000)]
    checks: Vec<CheckBody<'a>>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes a body that is written a result at a time")]
struct BatchAnswer<'a> {
    /// One for each check, in order.
    results: Vec<BatchResult<'a>>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum BatchResult<'a> {
    Decided(Answer<'a>),
    /// A check that could not be judged, and charged nothing.
    Failed {
        allowed: bool,
        error: Problem,
    },
}

/// Charge every limit that applies, or none
#[utoipa::path(post, path = CHECK, request_body = CheckBody, responses(
    (status = 200, description = "Allowed", body = Answer),
    (status = 429, description = "Refused", body = Answer),
))]
pub(super) async fn check(node: &Node, headers: HeaderMap, body: &[u8]) -> Result<Response, Problem> {
    let verdict = start(node, node.now(), &parse_json(body)?);
    Ok(respond_reusing(headers, &verdict.await?))
}

/// Make several independent checks, in order
#[utoipa::path(post, path = BATCH, request_body = Batch, responses(
    (status = 200, description = "Each check's own answer", body = BatchAnswer),
))]
pub(super) async fn batch(node: &Node, headers: HeaderMap, body: &[u8]) -> Result<Response, Problem> {
    // Every check starts before any is awaited, so their waits overlap.
    let verdicts: Vec<Verdict> = {
        let (Batch { checks }, now) = (parse_json(body)?, node.now());
        checks.iter().map(|check| start(node, now, check)).collect()
    };
    let mut buffer = Vec::with_capacity((verdicts.len() + 1) * USUAL_RESULT_BYTES);
    buffer.extend_from_slice(br#"{"results":["#);
    for (position, verdict) in verdicts.into_iter().enumerate() {
        if position > 0 {
            buffer.push(b',');
        }
        match verdict.await {
            Ok(decision) => write_json(&mut buffer, &BatchResult::Decided(Answer::from(&decision))),
            Err(invalid) => write_json(&mut buffer, &BatchResult::Failed { allowed: false, error: invalid.into() }),
        }
    }
    buffer.extend_from_slice(b"]}");
    Ok(json_response(headers, buffer.into()))
}

fn start(node: &Node, now: Now, body: &CheckBody) -> Verdict {
    if body.ttl_ms.is_some() {
        return Err(invalid("ttl_ms", "only a reservation expires: post this to /v1/reservations")).into();
    }
    body.with_request(|request| node.check_at(now, request)).unwrap_or_else(|invalid| Err(invalid).into())
}

/// Stops reading at the first check past [`MAX_BATCH`].
fn bounded<'de: 'a, 'a, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<CheckBody<'a>>, D::Error> {
    struct Checks<'a>(PhantomData<&'a str>);

    impl<'de: 'a, 'a> Visitor<'de> for Checks<'a> {
        type Value = Vec<CheckBody<'a>>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of checks")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            let mut checks = Vec::with_capacity(128);
            while let Some(check) = list.next_element()? {
                if checks.len() == MAX_BATCH {
                    return Err(A::Error::custom(format_args!("a batch holds at most {MAX_BATCH} checks")));
                }
                checks.push(check);
            }
            Ok(checks)
        }
    }

    deserializer.deserialize_seq(Checks(PhantomData))
}
