//! `/v1/adjustments`.

use std::collections::BTreeMap;

use axum::extract::State;
use clap::ValueEnum;
use futures_util::future::join_all;
use quotamesh_protocol::reservation::{Adjustment, Change, Failed};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::outcome_of;
use crate::Node;
use crate::access::Actor;
use crate::http::{Json, Problem};

/// Each visits every member, and all must be done within the time that a node has to answer.
pub(crate) const MAX_ADJUSTMENTS: usize = 250;

/// A change to one key's usage, in its current window.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with a `limit` and an `action`")]
pub(crate) struct AdjustmentBody {
    /// A repeat for the same limit and key changes nothing.
    pub request_id: String,
    pub limit: String,
    /// Exactly the limit's `per` labels.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    pub action: AdjustmentAction,
    /// Needed for an import and a credit.
    pub amount: Option<u64>,
    /// For the audit trail.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AdjustmentAction {
    /// Add usage that happened elsewhere
    Import,
    /// Take back up to an amount of what is used
    Credit,
    /// Take back all that is used; open reservations keep what they hold
    Reset,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct AdjustedBody {
    /// The usage that was imported or taken back.
    pub amount: u64,
    /// Units that were lost with retired members, and are free again.
    pub recovered: u64,
    /// It had been done before, and nothing changed now.
    pub repeated: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with `adjustments`")]
pub(crate) struct AdjustmentBatch {
    #[schema(max_items = 250)]
    pub adjustments: Vec<AdjustmentBody>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct AdjustmentResults {
    /// One for each adjustment, in order.
    pub results: Vec<AdjustmentResult>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
pub(crate) enum AdjustmentResult {
    Done(AdjustedBody),
    Failed { error: Problem },
}

impl AdjustmentBody {
    pub fn change(&self) -> Result<Change, Problem> {
        match (self.action, self.amount) {
            (AdjustmentAction::Import, Some(amount)) => Ok(Change::Import(amount)),
            (AdjustmentAction::Credit, Some(amount)) => Ok(Change::Credit(amount)),
            (AdjustmentAction::Reset, None) => Ok(Change::Reset),
            (AdjustmentAction::Reset, Some(_)) => Err(Problem::bad_request("amount", "a reset takes none")),
            (_, None) => Err(Problem::bad_request("amount", "an import or a credit needs one")),
        }
    }
}

async fn carry_out(node: &Node, actor: &Actor, body: AdjustmentBody) -> Result<AdjustedBody, Problem> {
    let (change, actor) = (body.change()?, actor.name().to_owned());
    let AdjustmentBody { request_id, limit, labels, reason, .. } = body;
    let adjustment = Adjustment { request_id, limit, labels: labels.into_iter().collect(), change, reason, actor };
    match outcome_of(|done| node.limiter().adjust(node.now(), adjustment, done)).await {
        Ok(done) => Ok(AdjustedBody { amount: done.amount, recovered: done.recovered, repeated: done.is_repeat }),
        Err(Failed::Unknown(detail)) => Err(Problem::not_found(detail).at("limit")),
        Err(failed) => Err(failed.into()),
    }
}

/// Import, credit or reset a key's usage, throughout the mesh
#[utoipa::path(post, path = "/v1/adjustments", request_body = AdjustmentBody,
    responses((status = 200, description = "Done, and on every member's disk", body = AdjustedBody)))]
pub(super) async fn adjust(
    State(node): State<Node>,
    actor: Actor,
    Json(body): Json<AdjustmentBody>,
) -> Result<Json<AdjustedBody>, Problem> {
    carry_out(&node, &actor, body).await.map(Json)
}

/// Make several independent adjustments, at the same time
#[utoipa::path(post, path = "/v1/adjustments/batch", request_body = AdjustmentBatch,
    responses((status = 200, description = "Each adjustment's own outcome", body = AdjustmentResults)))]
pub(super) async fn batch(
    State(node): State<Node>,
    actor: Actor,
    Json(AdjustmentBatch { adjustments }): Json<AdjustmentBatch>,
) -> Result<Json<AdjustmentResults>, Problem> {
    if adjustments.len() > MAX_ADJUSTMENTS {
        return Err(Problem::bad_request("adjustments", format_args!("a batch holds at most {MAX_ADJUSTMENTS}")));
    }
    let outcomes = join_all(adjustments.into_iter().map(|body| carry_out(&node, &actor, body))).await;
    let result =
        |outcome: Result<_, _>| outcome.map_or_else(|error| AdjustmentResult::Failed { error }, AdjustmentResult::Done);
    Ok(Json(AdjustmentResults { results: outcomes.into_iter().map(result).collect() }))
}
