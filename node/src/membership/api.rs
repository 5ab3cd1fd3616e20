//! `/v1/members` on the admin port.

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Extension, Router};
use quotamesh_protocol::charter::{Entry, Member};
use quotamesh_protocol::meter::Audit;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::retirement::Retirement;
use crate::access::Actor;
use crate::http::{Json, Path, Problem};
use crate::inspect::mesh::{MemberView, MeshView};
use crate::meter::Metering;
use crate::{Node, ProposeError};

#[derive(utoipa::OpenApi)]
#[openapi(paths(list, drain, retirement, retire, forgive))]
pub(crate) struct AdminApi;

#[derive(Serialize, ToSchema)]
struct Members {
    members: Vec<MemberView>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Why {
    /// For the audit trail.
    reason: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Retire {
    /// The operator's word that the member is destroyed. A drained member needs none.
    #[serde(default)]
    confirm: bool,
    reason: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Forgiven {
    limit: String,
}

pub(crate) fn routes(node: &Node, meter: &Metering) -> Router {
    Router::new()
        .route("/v1/members", get(list))
        .route("/v1/members/{member}/drain", post(drain))
        .route("/v1/members/{member}/retirement", get(retirement))
        .route("/v1/members/{member}/retire", post(retire))
        .route("/v1/limits/{name}/forgive", post(forgive))
        .layer(Extension(meter.clone()))
        .with_state(node.clone())
}

impl From<ProposeError> for Problem {
    fn from(error: ProposeError) -> Problem {
        match error {
            ProposeError::Rejected(rejected) => Problem::conflict(rejected),
            ProposeError::NoLeader => Problem::unavailable(error),
        }
    }
}

fn find(node: &Node, name_or_id: &str) -> Result<Member, Problem> {
    let charter = node.charter();
    let by_id = charter.present().find(|member| member.identity.id.to_string() == name_or_id);
    let found = by_id.or_else(|| charter.present().find(|member| member.identity.name == name_or_id));
    found.cloned().ok_or_else(|| {
        let names: Vec<&str> = charter.present().map(|member| &*member.identity.name).collect();
        Problem::not_found(format_args!("no member is named {name_or_id:?}; the members are {}", names.join(", ")))
    })
}

/// The members
#[utoipa::path(get, path = "/v1/members", responses((status = 200, description = "By name", body = Members)))]
async fn list(State(node): State<Node>) -> Json<Members> {
    Json(Members { members: MeshView::of(&node).members })
}

/// Begin handing all of a member's share to the others
#[utoipa::path(post, path = "/v1/members/{member}/drain", params(("member" = String, Path)), request_body = Why,
    responses((status = 200, description = "The drain has begun; it is done at the state `drained`", body = MemberView)))]
async fn drain(
    State(node): State<Node>,
    actor: Actor,
    Path(name): Path<String>,
    Json(Why { reason }): Json<Why>,
) -> Result<Json<MemberView>, Problem> {
    let Member { identity, draining, .. } = find(&node, &name)?;
    if !draining {
        node.propose(Entry::Drain(identity.id)).await?;
        let subject = Some(super::subject(&identity));
        super::audit(&node, actor.name(), "member.drain", Audit { subject, reason, ..Audit::default() }).await;
    }
    Ok(Json(MemberView::of(&node, &node.charter(), &find(&node, &identity.id.to_string())?)))
}

/// What is unknown about a member, and the worst that retiring it could cost
#[utoipa::path(get, path = "/v1/members/{member}/retirement", params(("member" = String, Path)),
    responses((status = 200, description = "Nothing has changed", body = Retirement)))]
async fn retirement(State(node): State<Node>, Path(name): Path<String>) -> Result<Json<Retirement>, Problem> {
    plan(&node, &find(&node, &name)?).map(Json)
}

fn plan(node: &Node, member: &Member) -> Result<Retirement, Problem> {
    let plan = Retirement::of(&node.charter(), member);
    let (is_this_node, name) = (member.identity.id == node.id(), &plan.name);
    if plan.needs_confirmation && (is_this_node || node.peers().route(member.identity.id).is_some()) {
        return Err(Problem::conflict(format_args!(
            "{name} is running; drain it first, which loses nothing, or stop it"
        )));
    }
    if is_this_node {
        return Err(Problem::conflict(format_args!("{name} cannot retire itself; ask another member, with --admin")));
    }
    Ok(plan)
}

/// Remove a member for good; whatever it holds counts as spent
#[utoipa::path(post, path = "/v1/members/{member}/retire", params(("member" = String, Path)), request_body = Retire,
    responses((status = 200, description = "It is retired", body = Retirement)))]
async fn retire(
    State(node): State<Node>,
    Extension(meter): Extension<Metering>,
    actor: Actor,
    Path(name): Path<String>,
    Json(Retire { confirm, reason }): Json<Retire>,
) -> Result<Json<Retirement>, Problem> {
    let member = find(&node, &name)?;
    let plan = plan(&node, &member)?;
    if plan.needs_confirmation && !confirm {
        let detail = "it is not drained, so what it holds would count as spent; read its `retirement`, then confirm";
        return Err(Problem::conflict(detail).at("confirm"));
    }
    // Once it is retired nobody hears it, so the last of its usage is fetched first.
    if !confirm && meter.missing_nodes(true).await?.contains(&plan.name) {
        let detail = "some of its usage may not have reached this node; start it and try again, or confirm";
        return Err(Problem::conflict(detail).at("confirm"));
    }
    super::retire(&node, &member.identity, actor.name(), reason).await?;
    Ok(Json(plan))
}

/// Free the stock of a limit that retired members held
#[utoipa::path(post, path = "/v1/limits/{name}/forgive", params(("name" = String, Path)), request_body = Why,
    responses((status = 200, description = "It is free", body = Forgiven)))]
async fn forgive(
    State(node): State<Node>,
    actor: Actor,
    Path(limit): Path<String>,
    Json(Why { reason }): Json<Why>,
) -> Result<Json<Forgiven>, Problem> {
    if reason.as_ref().is_none_or(|reason| reason.trim().is_empty()) {
        return Err(Problem::bad_request("reason", "say why, for the audit trail: what was spent can be spent again"));
    }
    let charter = node.charter();
    // A member that was lost with no share can still have left a debt behind.
    let lost = || charter.fenced.difference(&charter.drained).filter(|node| !charter.members.contains_key(node));
    match charter.limit(&limit) {
        None => return Err(Problem::not_found(format_args!("no limit is named {limit:?}"))),
        Some(active) if active.write_offs.is_empty() && lost().all(|node| active.forgiven.contains(node)) => {
            return Err(Problem::conflict(format_args!("nothing of {limit:?} is written off")));
        }
        Some(_) => node.propose(Entry::Forgive(limit.clone())).await?,
    };
    let record = Audit { limit: Some(limit.clone()), reason, ..Audit::default() };
    super::audit(&node, actor.name(), "limit.forgive", record).await;
    Ok(Json(Forgiven { limit }))
}
