//! What the log adds up to: the members, their shares and the active limits.

mod entry;
mod limits;
mod shares;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use entry::{CatalogChange, Entry, Identity, KeyOverride, Rejected, Settled};
pub use limits::{ActiveLimit, Declared, Mode, Superseded, WriteOff};
use serde::{Deserialize, Serialize};

use crate::units::Parts;
use crate::{Epoch, Index, LimitId, NodeId, Span};

/// Every node exchanges heartbeats and reports with every other, which suits tens of nodes, not hundreds.
pub const MAX_MEMBERS: usize = 32;

/// The same at every node that has applied the same entries. Encoded, it is the log's snapshot.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charter {
    /// The last entry applied, and the epoch in which it was logged.
    pub index: Index,
    pub epoch: Epoch,
    pub lease: Span,
    pub members: BTreeMap<NodeId, Member>,
    /// Retired ids, which never come back.
    pub fenced: BTreeSet<NodeId>,
    /// Those of them that were drained first, and so passed on their debts.
    pub drained: BTreeSet<NodeId>,
    /// What retired members were called, since their usage and audit records outlive them.
    former_names: BTreeMap<NodeId, String>,
    pub handovers: BTreeMap<u64, Handover>,
    pub covers: Vec<Cover>,
    /// The catalog's version, which requests see as `config_version`.
    pub version: u64,
    /// See [`CatalogChange::source`].
    pub source: Vec<u8>,
    pub reject_unmatched: Vec<String>,
    /// Live limits and tombstones.
    pub limits: Arc<BTreeMap<LimitId, Arc<ActiveLimit>>>,
    /// The entries that members are asked to settle.
    pub to_settle: Settled,
    /// Changes of limits up to this entry are in force at every member.
    pub in_force: Index,
    /// The last join or write-off, which a pending change must also see settled.
    last_reshuffle: Index,
    next_limit: u32,
    next_handover: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub identity: Identity,
    pub base: Parts,
    pub draining: bool,
    /// The entry that began the drain. Settling it says that the member's usage and records have been passed on.
    drain_index: Index,
    pub standing: Standing,
    /// Raised by each reclaim.
    pub generation: u64,
    pub settled: Settled,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    /// It may be granted a lease.
    Good,
    /// Its lease ran out, and others cover its share of `stop` limits.
    Reclaimed,
    /// It is back, and waits for every member in good standing to settle the entry `since`.
    Returning { since: Index },
    /// It is gone. Its share passes to the others once they have all settled the entry `since`.
    Retired { since: Index, wall_ms: i64 },
}

/// A planned move of base share. It stays in the charter until its recipient has settled it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handover {
    pub from: NodeId,
    pub to: NodeId,
    pub parts: Parts,
    pub planned: Index,
    pub done: Option<Done>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Done {
    pub index: Index,
    /// False when the donor was reclaimed on the way, which voids its tokens of `stop` limits.
    pub leased_tokens: bool,
}

/// Part of a reclaimed member's share, which `holder` uses for `stop` limits.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cover {
    pub absent: NodeId,
    pub holder: NodeId,
    pub parts: Parts,
}

impl Charter {
    pub fn is_founded(&self) -> bool {
        !self.members.is_empty()
    }

    /// The members that have not been retired.
    pub fn present(&self) -> impl Iterator<Item = &Member> {
        self.members.values().filter(|member| !matches!(member.standing, Standing::Retired { .. }))
    }

    /// The name of a member, present or retired; the id of any other node.
    pub fn name_of(&self, node: NodeId) -> String {
        let name = self.members.get(&node).map(|member| &member.identity.name).or(self.former_names.get(&node));
        name.map_or_else(|| node.to_string(), String::clone)
    }

    /// The live limit of that name.
    pub fn limit(&self, name: &str) -> Option<&Arc<ActiveLimit>> {
        self.live_limits().find(|active| active.limit.name == name)
    }

    pub fn live_limits(&self) -> impl Iterator<Item = &Arc<ActiveLimit>> {
        self.limits.values().filter(|active| !active.removed)
    }

    pub fn cover_held_by(&self, node: NodeId) -> Parts {
        self.covers.iter().filter(|cover| cover.holder == node).map(|cover| cover.parts).sum()
    }

    /// The members that a change of limits logged at `index` still waits for; none once it is in force.
    pub fn waiting_for(&self, index: Index) -> Vec<&Member> {
        let behind =
            |member: &&Member| index > self.in_force && member.settled.catalog < index.max(self.last_reshuffle);
        self.members.values().filter(behind).collect()
    }

    /// Whether logging `settled` for `member` would move something on.
    pub fn is_news(&self, member: &Member, settled: Settled) -> bool {
        let (known, asked) = (member.settled, self.to_settle);
        known.shares < asked.shares.min(settled.shares) || known.catalog < asked.catalog.min(settled.catalog)
    }

    /// Applies the entry logged at `index` in `epoch`. A rejected one only moves the index on.
    pub fn apply(&mut self, index: Index, epoch: Epoch, entry: Entry) -> Result<(), Rejected> {
        (self.index, self.epoch) = (index, epoch);
        match entry {
            Entry::Blank => return Ok(()),
            Entry::Found { lease, members, catalog } => self.found(lease, members, catalog),
            _ if !self.is_founded() => Err(Rejected::Refused("the mesh is not founded yet".to_owned())),
            Entry::Join(identity) => self.join(identity),
            Entry::Drain(node) => self.drain(node),
            Entry::Retire { node, wall_ms } => self.retire(node, wall_ms),
            Entry::Catalog(change) => self.change_catalog(change),
            Entry::Overrides { limit, changes } => self.change_overrides(&limit, changes),
            Entry::Expire { limit, keys, wall_ms } => self.expire_overrides(&limit, keys, wall_ms),
            Entry::Forgive(limit) => self.forgive(&limit),
            Entry::Reclaim { node, generation, epoch } => self.reclaim(node, generation, epoch),
            Entry::Return(node) => self.begin_return(node),
            Entry::Settle(node, settled) => self.settle(node, settled),
            Entry::HandoverDone { id, donor_generation } => self.finish_handover(id, donor_generation),
        }?;
        self.conclude_shares();
        self.conclude_limits();
        Ok(())
    }
}
