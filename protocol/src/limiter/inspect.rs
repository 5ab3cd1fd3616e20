//! Looking at keys without changing them.

use std::sync::atomic::Ordering;

use super::Limiter;
use super::book::window_number;
use super::slot::Slot;
use super::terms::Terms;
use crate::limit::{Kind, Quantity};
use crate::units::{Parts, Tokens};
use crate::{Key, LimitId, NodeId, Now, Time};

/// What this node holds of one key.
#[derive(Clone, Debug, PartialEq)]
pub struct Holding {
    pub key: Key,
    pub quantity: Quantity,
    pub window: Option<i64>,
    /// Fractions of the rate and the burst; for stock, both are the base share.
    pub rate: Parts,
    pub capacity: Parts,
    /// Tokens, or free units of stock; negative for a debt.
    pub balance: Tokens,
    /// False without a lease that the limit needs, or while some node is in debt.
    pub usable: bool,
    /// Stock used at this node.
    pub used: u64,
    /// The part of `used` that open reservations hold.
    pub reserved: u64,
    /// This node's estimate of what the whole mesh has left.
    pub remaining: u64,
    pub emergency_used: Tokens,
    pub loans: Vec<LoanView>,
    pub debtors: Vec<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoanView {
    pub peer: NodeId,
    /// Lent to the peer, rather than borrowed from it.
    pub lent: bool,
    pub session: u64,
    pub rate: Parts,
    pub capacity: Parts,
    pub until: Time,
}

/// One limit's decisions at this node since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub allowed: u64,
    pub refused: u64,
    /// Over the limit, and let pass by `degrade` or `shadow`.
    pub waived: u64,
    /// Let pass beyond this node's share while a peer was out of reach.
    pub waived_cut_off: u64,
    pub live_keys: u64,
}

/// What a node is keeping for its callers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Requests that wait for units, for their turn to write, or for another node.
    pub waiters: usize,
    /// Reservations that are open, or hold an allocation.
    pub reservations: usize,
    /// The ids of requests that hold nothing any more.
    pub remembered_ids: usize,
}

impl Limiter {
    pub(super) fn view(&self, mut slot: Slot, terms: &Terms, now: Time) -> Holding {
        if terms.is_rate() {
            slot.refill(terms, now);
        }
        let held = slot.held(terms);
        let loans = slot.loans().iter().map(|loan| {
            let session = &loan.session;
            LoanView {
                peer: session.peer,
                lent: session.lending,
                session: session.number,
                rate: loan.rate,
                capacity: loan.capacity,
                until: session.until(),
            }
        });
        Holding {
            quantity: terms.active.quantity_for(&slot.key).clone(),
            window: (terms.kind == Kind::Budget).then_some(slot.window.into()),
            rate: held.rate,
            capacity: held.capacity,
            balance: slot.free(terms),
            usable: (!terms.needs_lease() || self.has_lease(now)) && slot.debtors().is_empty(),
            used: slot.used,
            reserved: slot.reserved(),
            remaining: slot.remaining(terms).floor().saturating_sub(terms.overage_cap),
            emergency_used: slot.emergency(),
            loans: loans.collect(),
            debtors: slot.debtors().to_vec(),
            key: slot.key,
        }
    }

    /// What the node holds of a key, with or without state, in the window of `now`.
    pub fn holding(&self, now: Now, limit: LimitId, key: &Key) -> Option<Holding> {
        let directory = self.directory.load();
        let book = directory.books.get(&limit)?;
        let hash = book.hasher.hash(key);
        let mut shard = book.lock(book.shard_of(hash));
        let window = window_number(shard.window_at(key, now.wall_ms));
        if shard.table.find(hash, key, window).is_none() && book.forgotten.lock().contains(window) {
            return None;
        }
        let slot = shard.copy_of(hash, key, window, now.time);
        Some(self.view(slot, &shard.terms, now.time))
    }

    /// Up to `count` live keys from `cursor` (0 at first), and the next cursor. A key that is evicted
    /// between pages may make another be missed.
    pub fn holdings(&self, now: Now, limit: LimitId, cursor: u64, count: usize) -> (Vec<Holding>, Option<u64>) {
        let directory = self.directory.load();
        let mut page = Vec::new();
        let Some(book) = directory.books.get(&limit) else { return (page, None) };
        let mut first = cursor as u32 as usize;
        for number in (cursor >> 32) as usize..book.shards.len() {
            let shard = book.lock(number);
            for place in std::mem::take(&mut first)..shard.table.slots.len() {
                if page.len() == count {
                    return (page, Some((number as u64) << 32 | place as u64));
                }
                page.push(self.view(shard.copy_at(place), &shard.terms, now.time));
            }
        }
        (page, None)
    }

    pub fn load(&self) -> Load {
        let (reservations, remembered_ids) = self.desk.lock().counts();
        Load { waiters: self.turns.lock().waiters(), reservations, remembered_ids }
    }

    pub fn counts(&self, limit: LimitId) -> Counts {
        let directory = self.directory.load();
        let Some(book) = directory.books.get(&limit) else { return Counts::default() };
        let waived_cut_off = book.waived_cut_off.load(Ordering::Relaxed);
        let whole = Counts { live_keys: book.live_keys(), waived_cut_off, ..Counts::default() };
        book.each_shard().fold(whole, |counts, shard| Counts {
            allowed: counts.allowed + shard.allowed,
            refused: counts.refused + shard.refused,
            waived: counts.waived + shard.waived,
            ..counts
        })
    }
}
