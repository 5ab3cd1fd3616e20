//! The changes that are not yet in force, as this node knows them without asking another.

use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use super::Editor;
use crate::http::Json;

#[derive(utoipa::OpenApi)]
#[openapi(paths(show))]
pub(crate) struct AdminApi;

#[derive(Serialize, ToSchema)]
pub(crate) struct Backlog {
    /// The nodes that have yet to confirm the latest change.
    pub waiting_for: Vec<String>,
    /// Limits with an edit that the leader has not activated yet.
    pub held: Vec<String>,
    /// Limits with a conflict to settle.
    pub conflicts: Vec<String>,
    /// Requests for an increase that await a decision.
    pub increases: usize,
}

impl Editor {
    pub(crate) async fn backlog(&self) -> Backlog {
        let backlog = self.with(|catalog, charter| {
            let (review, behind) = (catalog.review(charter), charter.waiting_for(charter.to_settle.catalog));
            Backlog {
                waiting_for: behind.into_iter().map(|member| member.identity.name.clone()).collect(),
                held: review.ready.keys().map(ToString::to_string).collect(),
                conflicts: review.conflicts.keys().map(ToString::to_string).collect(),
                increases: catalog.increases(true).len(),
            }
        });
        backlog.await
    }
}

/// The changes of limits that are not yet in force
#[utoipa::path(get, path = "/debug/changes", responses((status = 200, description = "The changes", body = Backlog)))]
pub(super) async fn show(State(editor): State<Editor>) -> Json<Backlog> {
    Json(editor.backlog().await)
}
