//! Which of several events with one identity counts.
//!
//! An event counts unless a rival precedes it. Both relations are between two events and are fixed
//! when they are written, so every node reaches the same answer in whatever order they arrive.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::NodeId;
use crate::meter::log::digest;
use crate::meter::table::Cell;
use crate::meter::{Event, EventKind};

pub(crate) type Identity = [u8; 16];

/// Ordered by precedence: the role, then the first to be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub role: Role,
    pub written_ms: i64,
    pub writer: NodeId,
    pub block: u64,
    pub position: usize,
    pub until_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Role {
    /// A second identity, which keeps other events from counting and has no bearing on its own.
    Bar,
    /// The ledger admitted it.
    Admitted,
    Posted,
}

/// Each with a digest of what its event adds to the totals.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Claims(pub SmallVec<[(Claim, u64); 1]>);

impl Claim {
    /// A node that admits one `request_id` twice has forgotten the first, and so has charged for two requests.
    pub fn rivals(&self, other: &Claim) -> bool {
        let is_reuse = self.role == Role::Admitted && other.role == Role::Admitted && self.writer == other.writer;
        !is_reuse && self.written_ms < other.until_ms && other.written_ms < self.until_ms
    }

    pub fn beats(&self, other: &Claim) -> bool {
        self < other && self.rivals(other)
    }
}

impl Claims {
    pub fn beat(&self, claim: &Claim) -> bool {
        self.0.iter().any(|(other, _)| other.beats(claim))
    }

    pub fn contest(&self, claim: &Claim) -> bool {
        self.0.iter().any(|(other, _)| other != claim && other.rivals(claim))
    }
}

impl Cell for Claims {
    const HASHED: bool = true;
    const TYPICAL_BYTES: usize = 32;

    fn combine(&mut self, other: Claims) {
        self.0.extend(other.0);
    }

    fn prune(&mut self, horizon_ms: i64) -> bool {
        self.0.retain(|(claim, _)| claim.until_ms >= horizon_ms);
        !self.0.is_empty()
    }
}

impl Event {
    /// The identity under which the event counts once, and then any that it bars.
    pub(crate) fn identities(&self) -> SmallVec<[(Identity, Role); 2]> {
        let reservation = self.reservation.as_ref().filter(|_| self.is_billed());
        let reservation = reservation.map(|id| digest(&("reservation", id, &self.resource)));
        let (own, role, barred) = match (self.kind, &self.id) {
            (EventKind::Check | EventKind::Commit, id) => (
                id.as_ref().map(|id| digest(&("request", id, &self.resource, &self.labels))),
                Role::Admitted,
                reservation,
            ),
            (EventKind::Posted | EventKind::Correction, Some(id)) => {
                let posted = digest(&(self.kind, &self.source, id));
                (reservation.or(Some(posted)), Role::Posted, reservation.map(|_| posted))
            }
            _ => return SmallVec::new(),
        };
        own.map(|own| (own, role)).into_iter().chain(barred.map(|barred| (barred, Role::Bar))).collect()
    }

    pub(super) fn effect(&self) -> u64 {
        u128::from_be_bytes(digest(&(self.likeness(), self.amount))) as u64
    }
}
