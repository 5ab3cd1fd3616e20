//! `POST /v1/check` and `POST /v1/check/batch`.

use std::fmt;
use std::marker::PhantomData;

use axum::Router;
use http::StatusCode;
use quotamesh_protocol::Now;
use quotamesh_protocol::request::{Decision, Invalid};
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::request::invalid;
use super::{Answer, CheckBody, Draft, Post, Problem, end_answer, parse_json, write_decision};
use crate::{Node, Verdict};

/// This many checks that need not wait hold a thread for under a millisecond.
pub const MAX_BATCH: usize = 1_000;
/// One that must wait costs several times as much to start. Peers' heartbeats share these threads, and many such
/// batches at once would hold them up until the peers seemed out of reach.
const STARTED_IN_A_TURN: usize = 64;
pub(super) const CHECK: &str = "/v1/check";
pub(super) const BATCH: &str = "/v1/check/batch";
const USUAL_RESULT_BYTES: usize = 128;

#[derive(OpenApi)]
#[openapi(paths(check, batch))]
pub(crate) struct Api;

/// For the requests that [`Public`](super::public::Public) does not serve itself, and for an embedding program.
pub(crate) fn routes(node: &Node) -> Router {
    Router::new().route(CHECK, Post::Check.routed()).route(BATCH, Post::Batch.routed()).with_state(node.clone())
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
struct BatchAnswer {
    /// One for each check, in order.
    results: Vec<BatchResult>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum BatchResult {
    #[expect(dead_code, reason = "it describes what `end_answer` writes")]
    Decided(Answer),
    /// A check that could not be judged, and charged nothing.
    Failed { allowed: bool, error: Problem },
}

/// Charge every limit that applies, or none
#[utoipa::path(post, path = CHECK, request_body = CheckBody, responses(
    (status = 200, description = "Allowed", body = Answer),
    (status = 429, description = "Refused", body = Answer),
))]
pub(super) async fn check(node: &Node, body: &[u8], draft: &mut Draft) -> Result<(), Problem> {
    let verdict = start(node, node.now(), &parse_json(body)?);
    write_decision(&verdict.await?, draft);
    Ok(())
}

/// Make several independent checks, in order
#[utoipa::path(post, path = BATCH, request_body = Batch, responses(
    (status = 200, description = "Each check's own answer", body = BatchAnswer),
))]
pub(super) async fn batch(node: &Node, body: &[u8], draft: &mut Draft) -> Result<(), Problem> {
    let (Batch { checks }, mut now) = (parse_json(body)?, node.now());
    draft.start_json(StatusCode::OK);
    draft.reserve((checks.len() + 1) * USUAL_RESULT_BYTES);
    draft.text(r#"{"results":["#);
    let mut separator = "";
    let mut write = |outcome: &Result<Decision, Invalid>| {
        draft.text(std::mem::replace(&mut separator, ","));
        match outcome {
            Ok(decision) => {
                draft.text("{");
                end_answer(decision, draft);
            }
            Err(invalid) => draft.json(&BatchResult::Failed { allowed: false, error: invalid.clone().into() }),
        }
    };
    // Every check starts before any is awaited, so their waits overlap.
    let mut unwritten = Vec::new();
    for check in &checks {
        match start(node, now, check) {
            Verdict::Ready(Some(ref outcome)) if unwritten.is_empty() => write(outcome),
            verdict => unwritten.push(verdict),
        }
        if !unwritten.is_empty() && unwritten.len().is_multiple_of(STARTED_IN_A_TURN) {
            tokio::task::yield_now().await;
            now = node.now();
        }
    }
    drop(checks);
    for verdict in unwritten {
        write(&verdict.await);
    }
    draft.text("]}");
    Ok(())
}

#[inline]
fn start(node: &Node, now: Now, body: &CheckBody) -> Verdict {
    if body.ttl_ms.is_some() {
        return Err(invalid("ttl_ms", "only a reservation expires: post this to /v1/reservations")).into();
    }
    body.lend(|request| match request {
        Ok(request) => node.check_at(now, request),
        Err(invalid) => Err(invalid).into(),
    })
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
