//! Requests for more of an adjustable limit, and their approval.

use std::collections::BTreeMap;

use axum::extract::State;
use http::StatusCode;
use quotamesh_protocol::catalog::overrides::key_of;
use quotamesh_protocol::catalog::{Increase, Verdict};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub(crate) use super::overrides::Numbers;
use super::{page_size, timestamp};
use crate::access::Actor;
use crate::catalog::Editor;
use crate::catalog::peers::Task;
use crate::http::{Json, Path, Problem, Query};

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct IncreaseBody {
    pub limit: String,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub reason: Option<String>,
    pub wait_ms: Option<u64>,
    #[serde(flatten)]
    pub numbers: Numbers,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct VerdictBody {
    pub reason: Option<String>,
    pub wait_ms: Option<u64>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct IncreaseFilter {
    #[param(inline)]
    pub state: Option<IncreaseState>,
    pub limit: Option<String>,
    /// Only requests older than the one with this id.
    pub before: Option<String>,
    pub count: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum IncreaseState {
    Pending,
    Approved,
    Denied,
}

#[derive(Serialize, ToSchema)]
pub(super) struct IncreaseView {
    id: String,
    state: IncreaseState,
    limit: String,
    labels: BTreeMap<String, String>,
    from: Numbers,
    to: Numbers,
    requested_by: String,
    requested_at: String,
    reason: Option<String>,
    decided_by: Option<String>,
    decided_at: Option<String>,
    decision_reason: Option<String>,
    /// In the answer to an approval: the nodes that have yet to confirm it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    waiting_for: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct IncreaseList {
    /// The newest first.
    increases: Vec<IncreaseView>,
}

impl From<Increase> for IncreaseView {
    fn from(increase: Increase) -> IncreaseView {
        let (state, by) = match increase.verdict {
            None => (IncreaseState::Pending, None),
            Some(Verdict { approved: true, by }) => (IncreaseState::Approved, Some(by)),
            Some(Verdict { approved: false, by }) => (IncreaseState::Denied, Some(by)),
        };
        IncreaseView {
            id: increase.id,
            state,
            limit: increase.limit,
            labels: increase.labels.into_iter().collect(),
            from: Numbers::of(&increase.from, None, None),
            to: Numbers::of(&increase.to.quantity, None, increase.to.expires_ms),
            requested_by: increase.requester.name,
            requested_at: timestamp(increase.requester.time_ms),
            reason: increase.requester.reason,
            decided_by: by.as_ref().map(|by| by.name.clone()),
            decided_at: by.as_ref().map(|by| timestamp(by.time_ms)),
            decision_reason: by.and_then(|by| by.reason),
            waiting_for: Vec::new(),
        }
    }
}

impl Editor {
    async fn carry_out(&self, task: Task, wait_ms: Option<u64>) -> Result<Json<IncreaseView>, Problem> {
        let done = self.ask_leader(task).await?;
        let mut view =
            IncreaseView::from(done.increase.ok_or_else(|| Problem::unavailable("the leader gave no answer"))?);
        if view.state == IncreaseState::Approved {
            view.waiting_for = self.progress(Some(done.index), wait_ms).await.waiting_for;
        }
        Ok(Json(view))
    }

    async fn judge(
        &self,
        actor: Actor,
        id: String,
        approved: bool,
        body: VerdictBody,
    ) -> Result<Json<IncreaseView>, Problem> {
        let verdict = Verdict { approved, by: self.author(actor, body.reason)? };
        self.confirm_leader().await?;
        self.carry_out(Task::DecideIncrease { id, verdict }, body.wait_ms).await
    }
}

/// List increase requests
#[utoipa::path(get, path = "/v1/increases", params(IncreaseFilter),
    responses((status = 200, description = "The requests", body = IncreaseList)))]
pub(super) async fn list(
    State(editor): State<Editor>,
    Query(filter): Query<IncreaseFilter>,
) -> Result<Json<IncreaseList>, Problem> {
    let (count, only_pending) = (page_size(filter.count)?, filter.state == Some(IncreaseState::Pending));
    editor.refresh().await;
    let found = editor.with(move |catalog, _| {
        let end = filter.before.map(|id| catalog.increase(&id)).transpose()?.map(|end| end.rank());
        let older =
            catalog.increases(only_pending).into_iter().filter(|one| end.as_ref().is_none_or(|end| one.rank() < *end));
        let is_wanted = |view: &IncreaseView| {
            filter.state.is_none_or(|state| state == view.state)
                && filter.limit.as_ref().is_none_or(|name| *name == view.limit)
        };
        Ok(Json(IncreaseList { increases: older.map(IncreaseView::from).filter(is_wanted).take(count).collect() }))
    });
    found.await
}

/// Read an increase request
#[utoipa::path(get, path = "/v1/increases/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The request", body = IncreaseView)))]
pub(super) async fn read(State(editor): State<Editor>, Path(id): Path<String>) -> Result<Json<IncreaseView>, Problem> {
    editor.refresh().await;
    Ok(Json(editor.with(move |catalog, _| catalog.increase(&id)).await?.into()))
}

/// Ask for more of an adjustable limit for one key
#[utoipa::path(post, path = "/v1/increases", request_body = IncreaseBody,
    responses((status = 201, description = "Pending, or approved by the limit's rule", body = IncreaseView)))]
pub(super) async fn request(
    State(editor): State<Editor>,
    actor: Actor,
    Json(body): Json<IncreaseBody>,
) -> Result<(StatusCode, Json<IncreaseView>), Problem> {
    let (author, active) = (editor.author(actor, body.reason)?, editor.latest_limit(&body.limit).await?);
    let key = key_of(&active.limit, &body.labels)?;
    let to = body.numbers.read(active.quantity_for(&key), &["limit", "labels", "reason", "wait_ms"], author.time_ms)?;
    let task = Task::RequestIncrease { limit: body.limit, to: (key, to), author };
    Ok((StatusCode::CREATED, editor.carry_out(task, body.wait_ms).await?))
}

/// Approve someone else's request, which sets the key's override
#[utoipa::path(post, path = "/v1/increases/{id}/approve", params(("id" = String, Path)), request_body = VerdictBody,
    responses((status = 200, description = "Approved", body = IncreaseView)))]
pub(super) async fn approve(
    State(editor): State<Editor>,
    actor: Actor,
    Path(id): Path<String>,
    Json(body): Json<VerdictBody>,
) -> Result<Json<IncreaseView>, Problem> {
    editor.judge(actor, id, true, body).await
}

/// Deny a request
#[utoipa::path(post, path = "/v1/increases/{id}/deny", params(("id" = String, Path)), request_body = VerdictBody,
    responses((status = 200, description = "Denied", body = IncreaseView)))]
pub(super) async fn deny(
    State(editor): State<Editor>,
    actor: Actor,
    Path(id): Path<String>,
    Json(body): Json<VerdictBody>,
) -> Result<Json<IncreaseView>, Problem> {
    editor.judge(actor, id, false, body).await
}
