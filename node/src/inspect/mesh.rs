//! `/debug/mesh`: the members and their leader, as one node sees them.

use axum::extract::State;
use quotamesh_protocol::NodeId;
use quotamesh_protocol::charter::{Charter, Member, Standing};
use quotamesh_protocol::units::{Parts, WHOLE};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Node;
use crate::http::Json;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MeshView {
    pub node: String,
    pub id: String,
    pub region: String,
    pub version: String,
    pub ready: bool,
    /// Why the node is not yet a member.
    pub waiting_for: Option<String>,
    /// Absent while this node hears from no leader that has a majority.
    pub leader: Option<String>,
    pub epoch: u64,
    pub log_index: u64,
    pub config_version: u64,
    pub lease_ms: u64,
    pub members: Vec<MemberView>,
    /// Moves of base share that are under way.
    pub handovers: Vec<HandoverView>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MemberView {
    pub name: String,
    pub id: String,
    pub region: String,
    pub address: String,
    pub state: MemberState,
    pub voter: bool,
    /// Its base share, as a fraction of every limit.
    pub share: f64,
    /// What it holds of `stop` limits for members whose lease has run out.
    pub cover: f64,
    pub reachable: bool,
    /// The member that passes messages on, while the direct link is broken.
    pub via: Option<String>,
    pub round_trip_ms: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MemberState {
    Active,
    /// It waits for its share.
    Joining,
    /// This node has no way to it.
    Unreachable,
    /// Its lease has run out.
    Reclaimed,
    /// It is back, and waits for the others to give up their cover.
    Returning,
    Draining,
    /// It holds no share, and can be retired without loss.
    Drained,
    /// Its share passes to the others once they have all heard.
    Retired,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HandoverView {
    pub from: String,
    pub to: String,
    pub share: f64,
    pub done: bool,
}

pub(crate) fn fraction(parts: Parts) -> f64 {
    f64::from(parts) / f64::from(WHOLE)
}

/// A member's name, or the id of a node that is none.
pub(crate) fn name_of(charter: &Charter, node: NodeId) -> String {
    charter.name_of(node)
}

fn state_of(charter: &Charter, member: &Member, reachable: bool) -> MemberState {
    let id = member.identity.id;
    match member.standing {
        Standing::Retired { .. } => MemberState::Retired,
        _ if charter.is_drained(id) => MemberState::Drained,
        Standing::Reclaimed => MemberState::Reclaimed,
        _ if !reachable => MemberState::Unreachable,
        Standing::Returning { .. } => MemberState::Returning,
        Standing::Good if member.draining => MemberState::Draining,
        Standing::Good if member.base == 0 => MemberState::Joining,
        Standing::Good => MemberState::Active,
    }
}

impl MemberView {
    pub(crate) fn of(node: &Node, charter: &Charter, member: &Member) -> MemberView {
        let (identity, route) = (&member.identity, node.peers().route(member.identity.id));
        let reachable = identity.id == node.id() || route.is_some();
        MemberView {
            name: identity.name.clone(),
            id: identity.id.to_string(),
            region: identity.region.clone(),
            address: identity.address.clone(),
            state: state_of(charter, member, reachable),
            voter: node.consensus().voters().contains(&identity.id),
            share: fraction(member.base),
            cover: fraction(charter.cover_held_by(identity.id)),
            reachable,
            via: route.and_then(|route| route.via).map(|via| name_of(charter, via)),
            round_trip_ms: (route.filter(|route| route.via.is_none()))
                .map(|route| (route.round_trip.as_secs_f64() * 1e4).round() / 10.0),
        }
    }
}

impl MeshView {
    pub fn of(node: &Node) -> MeshView {
        let (charter, identity) = (node.charter(), node.identity());
        let mut members: Vec<_> =
            charter.members.values().map(|member| MemberView::of(node, &charter, member)).collect();
        members.sort_by(|one, other| one.name.cmp(&other.name));
        let handovers = charter.handovers.values().map(|handover| HandoverView {
            from: name_of(&charter, handover.from),
            to: name_of(&charter, handover.to),
            share: fraction(handover.parts),
            done: handover.done.is_some(),
        });
        MeshView {
            node: identity.name.clone(),
            id: identity.id.to_string(),
            region: identity.region.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            ready: node.is_ready(),
            waiting_for: node.obstacle(),
            leader: node.consensus().live_leader().map(|leader| name_of(&charter, leader)),
            epoch: node.leadership().epoch,
            log_index: charter.index,
            config_version: charter.version,
            lease_ms: charter.lease.millis_rounded_up(),
            members,
            handovers: handovers.collect(),
        }
    }
}

/// The members and their leader, as this node sees them
#[utoipa::path(get, path = "/debug/mesh", responses((status = 200, description = "The mesh", body = MeshView)))]
pub(super) async fn show(State(node): State<Node>) -> Json<MeshView> {
    Json(MeshView::of(&node))
}
