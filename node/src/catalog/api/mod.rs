//! The admin routes that read and change limits.

pub(crate) mod edits;
pub(crate) mod increases;
mod overrides;
pub(crate) mod views;

use std::time::Duration;

use axum::Router;
use axum::routing::{get, post};
use http::StatusCode;
use jiff::Timestamp;
use quotamesh_protocol::Index;
use quotamesh_protocol::catalog::{Author, Refused};
use quotamesh_protocol::request::MAX_WAIT;
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::Editor;
use crate::access::Actor;
use crate::http::Problem;

const DEFAULT_WAIT: Duration = Duration::from_secs(5);
const MAX_REASON_BYTES: usize = 1_000;
/// A limits file or a bulk of overrides, as JSON. It must also fit in one message to the leader.
const MAX_LARGE_BODY_BYTES: usize = 32 << 20;
const DEFAULT_PAGE: usize = 1_000;
const MAX_PAGE: usize = 10_000;

#[derive(OpenApi)]
#[openapi(paths(
    views::limits,
    views::limit,
    views::catalog,
    views::history,
    views::conflicts,
    edits::diff,
    edits::apply,
    edits::settle,
    overrides::read,
    overrides::set,
    overrides::remove,
    overrides::bulk,
    increases::list,
    increases::read,
    increases::request,
    increases::approve,
    increases::deny
))]
pub(crate) struct AdminApi;

pub(super) fn routes(editor: Editor) -> Router {
    let overrides = get(overrides::read).put(overrides::set).delete(overrides::remove).post(overrides::bulk);
    Router::new()
        .route("/v1/limits", get(views::limits))
        .route("/v1/limits/{name}", get(views::limit))
        .route("/v1/limits/{name}/overrides", overrides)
        .route("/v1/catalog", get(views::catalog))
        .route("/v1/catalog/history", get(views::history))
        .route("/v1/catalog/conflicts", get(views::conflicts))
        .route("/v1/catalog/diff", post(edits::diff))
        .route("/v1/catalog/apply", post(edits::apply))
        .route("/v1/catalog/settle", post(edits::settle))
        .route("/v1/increases", get(increases::list).post(increases::request))
        .route("/v1/increases/{id}", get(increases::read))
        .route("/v1/increases/{id}/approve", post(increases::approve))
        .route("/v1/increases/{id}/deny", post(increases::deny))
        .with_state(editor)
}

/// How far a change has come.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Progress {
    pub state: ChangeState,
    pub config_version: u64,
    /// The nodes that have yet to confirm it.
    pub waiting_for: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ChangeState {
    /// Kept at this node until it reaches the leader.
    Held,
    /// Logged. Until every node confirms it, the larger value bounds the mesh.
    Pending,
    InForce,
}

impl Progress {
    fn status(&self) -> StatusCode {
        if self.state == ChangeState::InForce { StatusCode::OK } else { StatusCode::ACCEPTED }
    }
}

impl From<Refused> for Problem {
    fn from(refused: Refused) -> Problem {
        match refused {
            Refused::Invalid { field, problem } => Problem::bad_request(field, problem),
            Refused::Unknown(why) => Problem::not_found(why),
            Refused::Contradicts(why) => Problem::conflict(why),
            Refused::Forbidden(why) => Problem::new(StatusCode::FORBIDDEN, why),
            Refused::Unavailable(why) => Problem::unavailable(why),
        }
    }
}

fn timestamp(ms: i64) -> String {
    Timestamp::from_millisecond(ms).unwrap_or_default().to_string()
}

fn page_size(count: Option<usize>) -> Result<usize, Problem> {
    match count.unwrap_or(DEFAULT_PAGE) {
        count @ 1..=MAX_PAGE => Ok(count),
        _ => Err(Problem::bad_request("count", format_args!("a page holds 1 to {MAX_PAGE} entries"))),
    }
}

impl Editor {
    fn author(&self, actor: Actor, reason: Option<String>) -> Result<Author, Problem> {
        if reason.as_ref().is_some_and(|reason| reason.len() > MAX_REASON_BYTES) {
            return Err(Problem::bad_request("reason", format_args!("it has at most {MAX_REASON_BYTES} bytes")));
        }
        Ok(Author { name: actor.name().to_owned(), reason, time_ms: self.node.now().wall_ms })
    }

    /// Waits up to `wait_ms` for the change logged at `index`; `None` is a held one.
    async fn progress(&self, index: Option<Index>, wait_ms: Option<u64>) -> Progress {
        let patience = wait_ms.map_or(DEFAULT_WAIT, Duration::from_millis).min(MAX_WAIT.into());
        let waiting_for = if let Some(index) = index { self.await_force(index, patience).await } else { Vec::new() };
        let state = match index {
            None => ChangeState::Held,
            Some(_) if waiting_for.is_empty() => ChangeState::InForce,
            Some(_) => ChangeState::Pending,
        };
        Progress { state, config_version: self.node.charter().version, waiting_for }
    }
}
