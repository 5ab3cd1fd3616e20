//! The facts that go through consensus.

use serde::{Deserialize, Serialize};

use crate::limit::{Limit, Quantity};
use crate::signing::PublicKey;
use crate::{Epoch, Index, Key, NodeId, Span};

/// One entry of the mesh's log. Applying it is deterministic, and one that no longer makes sense is rejected.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// Stands for the entries that consensus writes for itself, such as a new leader's first.
    Blank,
    /// The first members, with equal shares.
    Found {
        lease: Span,
        members: Vec<Identity>,
        catalog: CatalogChange,
    },
    /// A new member, or a known one with a new name, region or address.
    Join(Identity),
    /// Hands all of a member's share to the others.
    Drain(NodeId),
    /// The operator's word that a member is gone for good.
    Retire {
        node: NodeId,
        wall_ms: i64,
    },
    Catalog(CatalogChange),
    /// Sets or removes overrides of single keys. They outlive catalog changes and leave the version alone.
    Overrides {
        limit: String,
        changes: Vec<(Key, Option<KeyOverride>)>,
    },
    /// Removes those of these keys' overrides that have run out by `wall_ms`; one renewed meanwhile stays.
    Expire {
        limit: String,
        keys: Vec<Key>,
        wall_ms: i64,
    },
    /// Frees the stock of this limit that retired members held.
    Forgive(String),
    /// The leader of `epoch` saw the member's lease of `generation` run out.
    Reclaim {
        node: NodeId,
        generation: u64,
        epoch: Epoch,
    },
    /// A reclaimed member has been heard from.
    Return(NodeId),
    Settle(NodeId, Settled),
    /// The recipient has all of a handover on disk. Its donor deducted it in `donor_generation`.
    HandoverDone {
        id: u64,
        donor_generation: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub id: NodeId,
    pub name: String,
    pub region: String,
    /// The advertised address, which may hold a host name.
    pub address: String,
    pub public_key: PublicKey,
}

/// The next version of the catalog, as its difference from the active one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CatalogChange {
    /// The version that this was worked out against: 0 at founding.
    pub base_version: u64,
    pub put: Vec<Limit>,
    pub remove: Vec<String>,
    /// Limits in `put` that start again with new counters and no key overrides.
    pub reset: Vec<String>,
    /// The resources that refuse a request which no limit matches, when that list changes.
    pub reject_unmatched: Option<Vec<String>>,
    /// Kept in the charter for the catalog's editor, to tell what has been activated.
    pub source: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyOverride {
    pub quantity: Quantity,
    /// When the leader removes it, in Unix milliseconds.
    pub expires_ms: Option<i64>,
}

impl KeyOverride {
    pub fn is_expired(&self, wall_ms: i64) -> bool {
        self.expires_ms.is_some_and(|expires_ms| expires_ms <= wall_ms)
    }
}

/// How far a member has durably acted on the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settled {
    /// It uses, and has out on loan, no share that it had lost by this entry.
    pub shares: Index,
    /// It obeys the limits as of this entry, and every peer knows of its debts.
    pub catalog: Index,
    /// Its wall clock at the time, so that a write-off does not rest on one clock.
    pub wall_ms: i64,
}

/// Why an entry changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Rejected {
    #[error("the catalog is at version {active}, not {base}")]
    StaleVersion { base: u64, active: u64 },
    #[error("the limit {0:?} changes its kind, `per` or window, which needs a reset")]
    NeedsReset(String),
    #[error("no limit is named {0:?}")]
    UnknownLimit(String),
    #[error("{0} is not a member")]
    UnknownMember(NodeId),
    #[error("the entry was overtaken by another")]
    Overtaken,
    #[error("{0}")]
    Refused(String),
}
