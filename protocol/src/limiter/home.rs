//! Which node decides a request, and in which form it must come.

use super::Limiter;
use super::directory::{Row, Rows};
use crate::NodeId;
use crate::charter::{Charter, Member};
use crate::limit::{Kind, Over};
use crate::request::{Invalid, Request};

fn staying(charter: &Charter) -> impl Iterator<Item = &Member> {
    charter.present().filter(|member| !member.draining)
}

/// One node decides for a whole region, so that it sees every repeat of a `request_id`.
fn decider_in(charter: &Charter, region: &str) -> Option<NodeId> {
    staying(charter).find(|member| member.identity.region == region).map(|member| member.identity.id)
}

/// The member that takes over from a draining one; `None` if `node` is not draining.
pub(crate) fn heir_of(charter: &Charter, node: NodeId) -> Option<NodeId> {
    let leaver = charter.members.get(&node).filter(|member| member.draining)?;
    decider_in(charter, &leaver.identity.region).or_else(|| Some(staying(charter).next()?.identity.id))
}

/// Units that a plain check took of an allocation or a concurrency limit could never be given back.
pub(super) fn require_reservation(request: &Request<'_>, rows: &mut Rows<'_>) -> Result<(), Invalid> {
    let needs_one = |row: &Row<'_>| {
        let is_held = matches!(row.limit.quantity.kind(), Kind::Allocation | Kind::Concurrent);
        is_held && row.amount > 0 && request.reserve_for.is_none()
    };
    // A shadow must not break the callers that it watches.
    rows.retain(|row| !needs_one(row) || row.limit.over != Over::Shadow);
    let Some(row) = rows.iter().find(|row| needs_one(row)) else { return Ok(()) };
    let (resource, name) = (&row.limit.resource, &row.limit.name);
    let problem = format!(
        "{resource:?} needs a reservation, since the limit {name:?} counts what is held until it is given back: \
         post this to /v1/reservations with a `request_id`"
    );
    Err(Invalid::field("resource", problem))
}

impl Limiter {
    /// `None` when the home region has no member.
    pub(super) fn decider(&self, rows: &[Row<'_>]) -> Result<Option<NodeId>, Invalid> {
        let charter = self.charter.load();
        let mut homes = rows.iter().filter_map(|row| row.limit.home.as_deref());
        let Some(home) = homes.next() else { return Ok(heir_of(&charter, self.id).or(Some(self.id))) };
        match homes.find(|other| *other != home) {
            None => Ok(decider_in(&charter, home)),
            Some(other) => Err(Invalid::field(
                "amounts",
                format!("these limits have different homes, {home:?} and {other:?}; charge them separately"),
            )),
        }
    }
}
