//! What a node keeps for one key of one limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use super::arrears::Era;
use super::tally::Tally;
use super::terms::Rule;
use crate::units::{Parts, Tokens};
use crate::{Key, LimitId, NodeId, Time};

/// Names one bucket or counter throughout the mesh.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Account {
    pub limit: LimitId,
    pub key: Key,
    /// The number of a budget's window; otherwise 0.
    pub window: u32,
}

/// 72 bytes; whatever most keys lack is in `extra`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Slot {
    pub key: Key,
    /// Of a rate, its tokens. Of a stock, received − sent − used: the base share comes on top.
    pub balance: Tokens,
    pub updated: Time,
    /// Stock used at this node.
    pub used: u64,
    pub window: u32,
    /// Which of the terms' classes a rate follows, unless it is pinned.
    pub class: u16,
    pub on_disk: bool,
    /// The last of its shard's changes of terms that it has been through.
    pub era: Era,
    pub extra: Option<Box<Extra>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Extra {
    /// The rate of an override that names this key, which keeps it from eviction.
    pub pinned: Option<Rule>,
    /// Emergency tokens spent and not yet repaid.
    pub emergency: Tokens,
    pub loans: Vec<Loan>,
    /// The nodes, this one included, that have declared a debt of this stock.
    pub debtors: Vec<NodeId>,
    /// What peers last said that they have spent.
    pub spent_elsewhere: Option<Tokens>,
    pub signal: Option<Box<Signal>>,
    pub tally: Option<Box<Tally>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Loan {
    pub session: Arc<Session>,
    pub rate: Parts,
    pub capacity: Parts,
}

/// One end of the session on which one node's loans to another ride.
#[derive(Debug)]
pub(crate) struct Session {
    pub peer: NodeId,
    pub lending: bool,
    /// Whether it carries the limits that need a lease.
    pub leased: bool,
    pub number: u64,
    until: AtomicU64,
}

/// What checks and the mesh tell each other about a key that is being traded.
#[derive(Clone, Debug, Default)]
pub(crate) struct Signal {
    /// Asked for, granted or not, since the mesh last looked.
    pub asked: Tokens,
    /// The mesh wants to know when `asked` reaches this.
    pub alarm: Tokens,
    pub flagged: bool,
    /// The size of the last refused request, unless one has been admitted since.
    pub refused: Option<Tokens>,
    /// What peers could still give at `as_of`, less what waiters already count on.
    pub spare: Tokens,
    /// Grains a microsecond by which `spare` grows.
    pub growth: i128,
    pub as_of: Time,
    pub waiting: u32,
    /// Where it is counted, if a request started it.
    pub tenant_bin: Option<u8>,
}

impl Session {
    pub fn new(peer: NodeId, lending: bool, leased: bool, number: u64, until: Time) -> Arc<Session> {
        Arc::new(Session { peer, lending, leased, number, until: until.0.into() })
    }

    pub fn until(&self) -> Time {
        Time(self.until.load(Ordering::Acquire))
    }

    pub fn extend(&self, until: Time) {
        self.until.fetch_max(until.0, Ordering::AcqRel);
    }

    pub fn end(&self, now: Time) {
        self.until.fetch_min(now.0, Ordering::AcqRel);
    }

    /// Each loan holds a reference to its session.
    pub fn has_loans(self: &Arc<Session>) -> bool {
        Arc::strong_count(self) > 1
    }
}

impl Slot {
    pub fn account(&self, limit: LimitId) -> Account {
        Account { limit, key: self.key.clone(), window: self.window }
    }

    pub fn extra_mut(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    pub fn loans(&self) -> &[Loan] {
        self.extra.as_ref().map_or(&[], |extra| &extra.loans)
    }

    pub fn debtors(&self) -> &[NodeId] {
        self.extra.as_ref().map_or(&[], |extra| &extra.debtors)
    }

    pub fn emergency(&self) -> Tokens {
        self.extra.as_ref().map_or(Tokens::ZERO, |extra| extra.emergency)
    }

    pub fn signal(&self) -> Option<&Signal> {
        self.extra.as_ref()?.signal.as_deref()
    }

    pub fn signal_mut(&mut self) -> Option<&mut Signal> {
        self.extra.as_mut()?.signal.as_deref_mut()
    }

    pub fn set_debtor(&mut self, node: NodeId, owing: bool) {
        let debtors = &mut self.extra_mut().debtors;
        debtors.retain(|debtor| *debtor != node);
        debtors.extend(owing.then_some(node));
    }

    /// Frees `extra` once it says nothing.
    pub fn tidy(&mut self) {
        self.extra.take_if(|extra| {
            extra.tally.take_if(|tally| **tally == Tally::default());
            let Extra { pinned, emergency, loans, debtors, spent_elsewhere, signal, tally } = &**extra;
            (pinned.is_none() && tally.is_none() && signal.is_none() && spent_elsewhere.is_none())
                && (loans.is_empty() && debtors.is_empty() && *emergency == Tokens::ZERO)
        });
    }
}
