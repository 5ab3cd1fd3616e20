//! `/v1/reservations`.

use std::collections::HashMap;

use axum::extract::State;
use quotamesh_protocol::Span;
use quotamesh_protocol::request::{MAX_CHARGES, Request};
use quotamesh_protocol::reservation::{self, Action, Amounts, DEFAULT_TTL, Search};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::view::{Reserved, View, write_reserved};
use super::{PATH, outcome_of};
use crate::Node;
use crate::http::{
    Answer, CheckBody, Draft, Json, MAX_BODY_BYTES, Pairs, Path, Problem, Query, parse_json, read_body, write_decision,
};
use crate::inspect::mesh::name_of;
use crate::meter::parse_where;

const DEFAULT_PAGE: usize = 100;

type Outcome = Result<Json<View>, Problem>;

/// A check's body, with a `request_id`.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it describes a body that is read as a check's")]
struct ReserveBody {
    resource: Option<String>,
    amount: Option<u64>,
    amounts: Option<HashMap<String, u64>>,
    labels: Option<HashMap<String, String>>,
    /// A repeat with the same id and labels gets the same reservation.
    request_id: String,
    /// Five minutes, if it is left out.
    ttl_ms: Option<u64>,
    max_wait_ms: Option<u64>,
    config_version: Option<u64>,
}

/// The real amounts. Whatever is not named is committed as reserved.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct CommitBody<'a> {
    amount: Option<u64>,
    #[serde(borrow)]
    #[schema(value_type = Option<HashMap<String, u64>>)]
    amounts: Option<Pairs<'a, u64, MAX_CHARGES>>,
    #[serde(default)]
    outcome: WorkOutcome,
}

/// Work that failed is billed all the same, and shown apart in usage.
#[derive(Default, Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
enum WorkOutcome {
    #[default]
    Succeeded,
    Failed,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an empty object")]
pub(super) struct CancelBody {}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub(super) struct ExtendBody {
    /// From now. The reservation's own, if it is left out.
    ttl_ms: Option<u64>,
}

/// What to free: everything, unless amounts are given.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct ReleaseBody<'a> {
    amount: Option<u64>,
    #[serde(borrow)]
    #[schema(value_type = Option<HashMap<String, u64>>)]
    amounts: Option<Pairs<'a, u64, MAX_CHARGES>>,
    /// Needed with an amount, so that a retry frees nothing more.
    request_id: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct ListParameters {
    /// Labels that must match, such as `tenant:acme,project:web`.
    #[param(rename = "where")]
    r#where: Option<String>,
    resource: Option<String>,
    /// `open`, `committed`, `cancelled`, `expired` or `released`.
    #[param(value_type = Option<String>)]
    state: Option<reservation::State>,
    /// The `next` of the page before.
    cursor: Option<String>,
    /// The most in a page: 100, and at most 1,000.
    count: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct ReservationPage {
    reservations: Vec<View>,
    /// The cursor of the next page; null at the end. A page may be short although more follow.
    next: Option<String>,
    /// False when a node did not answer.
    complete: bool,
    missing_nodes: Vec<String>,
}

fn amounts(amount: Option<u64>, amounts: Option<Pairs<'_, u64, MAX_CHARGES>>) -> Result<Amounts, Problem> {
    match (amount, amounts) {
        (None, None) => Ok(Amounts::All),
        (Some(amount), None) => Ok(Amounts::One(amount)),
        (None, Some(each)) => {
            Ok(Amounts::Each(each.iter().map(|(name, amount)| (name.to_string(), *amount)).collect()))
        }
        (Some(_), Some(_)) => Err(Problem::bad_request("amounts", "give either `amount` or `amounts`")),
    }
}

/// Like [`Json`], it reads an empty body as `{}`; unlike it, it can borrow from the body.
fn parse_optional<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Problem> {
    parse_json(if body.trim_ascii().is_empty() { b"{}" } else { body })
}

async fn act(node: &Node, id: &str, action: Action) -> Outcome {
    Ok(Json(node.act_on(id.parse()?, action).await?.into()))
}

/// Hold units until they are committed, cancelled or expire
#[utoipa::path(post, path = PATH, request_body = ReserveBody, responses(
    (status = 201, description = "Reserved, and on disk", body = Reserved),
    (status = 429, description = "Refused", body = Answer),
))]
pub(crate) async fn reserve(node: &Node, body: &[u8], draft: &mut Draft) -> Result<(), Problem> {
    let body: CheckBody = parse_json(body)?;
    let reserve_for = Some(body.ttl_ms.map_or(DEFAULT_TTL, Span::from_millis));
    let decision = body.with_request(|request| node.check(&Request { reserve_for, ..*request }))?.await?;
    match &decision.reservation {
        Some(reservation) => write_reserved(reservation, &decision, draft),
        None => write_decision(&decision, draft),
    }
    Ok(())
}

/// List the whole mesh's reservations
#[utoipa::path(get, path = "/v1/reservations", params(ListParameters),
    responses((status = 200, description = "A page, in the order of ids", body = ReservationPage)))]
pub(super) async fn list(
    State(node): State<Node>,
    Query(parameters): Query<ListParameters>,
) -> Result<Json<ReservationPage>, Problem> {
    let ListParameters { r#where, resource, state, cursor, count } = parameters;
    let from = cursor.map_or(Ok(Default::default()), |cursor| cursor.parse());
    let from = from.map_err(|_| Problem::bad_request("cursor", "expected the `next` of an earlier page"))?;
    let search = Search { labels: parse_where(&r#where)?, resource, state, from, most: count.unwrap_or(DEFAULT_PAGE) };
    let listing = outcome_of(|done| node.limiter().list(node.now(), search, done)).await?;
    Ok(Json(ReservationPage {
        reservations: listing.reservations.into_iter().map(View::from).collect(),
        next: listing.next.map(|next| next.to_string()),
        complete: listing.missing.is_empty(),
        missing_nodes: listing.missing.into_iter().map(|id| name_of(&node.charter(), id)).collect(),
    }))
}

/// Read a reservation
#[utoipa::path(get, path = "/v1/reservations/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "As it stands", body = View)))]
pub(super) async fn read(State(node): State<Node>, Path(id): Path<String>) -> Outcome {
    act(&node, &id, Action::Read).await
}

/// Record the real amounts, even above the estimate or after expiry
#[utoipa::path(post, path = "/v1/reservations/{id}/commit", params(("id" = String, Path)), request_body = CommitBody,
    responses((status = 200, description = "Committed", body = View)))]
pub(super) async fn commit(State(node): State<Node>, Path(id): Path<String>, body: axum::body::Body) -> Outcome {
    let bytes = read_body(body, MAX_BODY_BYTES).await?;
    let body: CommitBody = parse_optional(&bytes)?;
    let (amounts, failed) = (amounts(body.amount, body.amounts)?, body.outcome == WorkOutcome::Failed);
    act(&node, &id, Action::Commit { amounts, failed }).await
}

/// Give back what an open reservation holds
#[utoipa::path(post, path = "/v1/reservations/{id}/cancel", params(("id" = String, Path)), request_body = CancelBody,
    responses((status = 200, description = "Cancelled, or already expired", body = View)))]
pub(super) async fn cancel(State(node): State<Node>, Path(id): Path<String>, _: Json<CancelBody>) -> Outcome {
    act(&node, &id, Action::Cancel).await
}

/// Keep an open reservation from expiring
#[utoipa::path(post, path = "/v1/reservations/{id}/extend", params(("id" = String, Path)), request_body = ExtendBody,
    responses((status = 200, description = "Extended", body = View)))]
pub(super) async fn extend(State(node): State<Node>, Path(id): Path<String>, Json(body): Json<ExtendBody>) -> Outcome {
    act(&node, &id, Action::Extend(body.ttl_ms.map(Span::from_millis))).await
}

/// Free an allocation, wholly or in part
#[utoipa::path(post, path = "/v1/reservations/{id}/release", params(("id" = String, Path)), request_body = ReleaseBody,
    responses((status = 200, description = "Freed", body = View)))]
pub(super) async fn release(State(node): State<Node>, Path(id): Path<String>, body: axum::body::Body) -> Outcome {
    let bytes = read_body(body, MAX_BODY_BYTES).await?;
    let body: ReleaseBody = parse_optional(&bytes)?;
    act(&node, &id, Action::Release { amounts: amounts(body.amount, body.amounts)?, request_id: body.request_id }).await
}
