//! Changing counters outside a check: commits, refunds, adjustments and the meter's corrections.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use parking_lot::MutexGuard;
use serde::{Deserialize, Serialize};

use super::Limiter;
use super::book::{Book, Shard, window_number};
use super::slot::{Account, Slot};
use super::terms::Terms;
use crate::journal::{Position, Writes};
use crate::limit::Window;
use crate::meter::Counter;
use crate::units::{MAX_AMOUNT, Tokens};
use crate::{Key, LimitId, NodeId, Now, Time};

/// Use is counted no further than this, so that a balance never saturates and then comes back too high.
const MAX_USED: u64 = 16 * MAX_AMOUNT;

/// Stands in [`Tally::sent`] for the retired members from whom an adjustment has taken units back.
pub(crate) const RECOVERED: NodeId = NodeId(0);

/// What some keys of a stock have besides a balance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    /// The part of `used` that open reservations hold.
    pub reserved: u64,
    /// What the rest of `used` has beyond this node's own events, as when it takes over another's usage.
    pub unlogged: i64,
    /// Sent less received, for each peer. It tells what was lost with a retired one.
    pub sent: Vec<(NodeId, Tokens)>,
    /// How much of the write-off adjustments have recovered, at whichever node.
    pub restored: Tokens,
    /// When the sweep first saw that the window was over.
    #[serde(skip)]
    pub over_since: Option<Time>,
}

/// Some counters, with their shards locked.
pub(crate) struct Counters<'a> {
    guards: Vec<MutexGuard<'a, Shard>>,
    /// For each account: its guard and its place, unless its limit or window is gone.
    places: Vec<Option<(usize, usize)>>,
}

impl Account {
    pub(crate) fn new(limit: LimitId, key: &Key, window: Option<Window>) -> Account {
        Account { limit, key: key.clone(), window: window_number(window) }
    }
}

impl Slot {
    pub fn tally(&self) -> Option<&Tally> {
        self.extra.as_ref()?.tally.as_deref()
    }

    pub fn tally_mut(&mut self) -> &mut Tally {
        self.extra_mut().tally.get_or_insert_default()
    }

    pub fn reserved(&self) -> u64 {
        self.tally().map_or(0, |tally| tally.reserved)
    }

    /// What is used here and is no longer an estimate.
    pub fn settled(&self) -> u64 {
        self.used.saturating_sub(self.reserved())
    }

    /// Uses stock, as debt if need be, and gives how much was counted.
    pub fn take(&mut self, amount: u64) -> u64 {
        let amount = amount.min(MAX_USED.saturating_sub(self.used));
        self.used += amount;
        self.balance -= Tokens::whole(amount);
        amount
    }

    fn give_back(&mut self, amount: u64) {
        self.used -= amount;
        self.balance += Tokens::whole(amount);
    }

    pub fn unreserve(&mut self, amount: u64) {
        let amount = amount.min(self.reserved()).min(self.used);
        self.tally_mut().reserved -= amount;
        self.give_back(amount);
    }

    /// Follows an event that changes what is used by `delta`. It never frees more than is settled here.
    pub fn settle(&mut self, delta: i64) {
        let before = self.used;
        match u64::try_from(delta) {
            Ok(amount) => _ = self.take(amount),
            Err(_) => self.give_back(delta.unsigned_abs().min(self.settled())),
        }
        let unfollowed = (self.used as i64 - before as i64).saturating_sub(delta);
        if unfollowed != 0 {
            self.add_unlogged(unfollowed);
        }
    }

    pub fn add_unlogged(&mut self, amount: i64) {
        let tally = self.tally_mut();
        tally.unlogged = tally.unlogged.saturating_add(amount);
    }

    /// Notes units, used or free, that have gone to `peer`; negative if they came from it.
    pub fn note_sent(&mut self, peer: NodeId, tokens: Tokens) {
        if tokens == Tokens::ZERO {
            return;
        }
        let sent = &mut self.tally_mut().sent;
        match sent.iter_mut().find(|(other, _)| *other == peer) {
            Some((_, total)) => *total += tokens,
            None => sent.push((peer, tokens)),
        }
        sent.retain(|(_, total)| *total != Tokens::ZERO);
    }

    /// Moves free units of a stock to `peer`; negative if they come from it.
    pub fn send(&mut self, peer: NodeId, tokens: Tokens) {
        self.balance -= tokens;
        self.note_sent(peer, tokens);
    }

    pub fn sent_to(&self, is_counted: impl Fn(NodeId) -> bool) -> Tokens {
        let sent = self.tally().into_iter().flat_map(|tally| &tally.sent);
        sent.filter(|(peer, _)| is_counted(*peer)).map(|(_, total)| *total).sum()
    }

    /// Whether peers may have heard of this key, and so would go on believing an old figure.
    fn is_known_to_peers(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.signal.is_some() || extra.spent_elsewhere.is_some())
            || self.tally().is_some_and(|tally| !tally.sent.is_empty())
    }
}

impl Counters<'_> {
    pub fn get(&mut self, position: usize) -> Option<(&mut Slot, &Terms)> {
        let (guard, place) = self.places[position]?;
        let shard = &mut *self.guards[guard];
        Some((&mut shard.table.slots[place], &shard.terms))
    }

    fn each(&mut self, mut visit: impl FnMut(usize, &mut Slot, &Terms)) {
        for position in 0..self.places.len() {
            self.get(position).into_iter().for_each(|(slot, terms)| visit(position, slot, terms));
        }
    }
}

/// Locks the shards in the order that checks use. `None` if the node has closed its books.
fn lock<'a>(
    books: &'a BTreeMap<LimitId, std::sync::Arc<Book>>,
    accounts: &[Account],
    now: Time,
) -> Option<Counters<'a>> {
    let locate = |(position, account): (usize, &Account)| {
        let book = books.get(&account.limit)?;
        let hash = book.hasher.hash(&account.key);
        Some(((book.id, book.shard_of(hash)), book, hash, position))
    };
    let mut located: Vec<_> = accounts.iter().enumerate().filter_map(locate).collect();
    located.sort_by_key(|(at, ..)| *at);
    let (mut counters, mut last) = (Counters { guards: Vec::new(), places: vec![None; accounts.len()] }, None);
    for (at, book, hash, position) in located {
        if last.replace(at) != Some(at) {
            counters.guards.push(book.lock(at.1));
        }
        let (guard, Account { key, window, .. }) = (counters.guards.len() - 1, &accounts[position]);
        let shard = &mut *counters.guards[guard];
        if shard.closed {
            return None;
        } else if !shard.terms.is_rate() {
            let place = book.open(shard, hash, key, *window, now, u64::MAX);
            counters.places[position] = place.ok().map(|place| (guard, place));
        }
    }
    Some(counters)
}

impl Limiter {
    /// Runs `change`, and stores the counters in one append with what it writes. Accounts of rates, and of
    /// limits and windows that are gone, are absent. `None`, with nothing changed, if the node is stopping.
    pub(crate) fn change_counters(
        &self,
        now: Time,
        accounts: &[Account],
        change: impl FnOnce(&mut Counters<'_>, &mut Writes<'_>),
    ) -> Option<Position> {
        let books = self.books.load();
        let mut counters = lock(&books, accounts, now)?;
        let mut before = vec![(Tokens::ZERO, 0, false); accounts.len()];
        counters.each(|at, slot, terms| before[at] = (slot.balance, slot.debtors().len(), slot.is_running_low(terms)));
        let position = self.journal.append(|writes| {
            change(&mut counters, writes);
            counters.each(|_, slot, terms| {
                slot.tidy();
                slot.store(terms, writes);
            });
        });
        let has_peers = self.has_peers.load(Ordering::Relaxed);
        counters.each(|at, slot, terms| {
            let (balance, debtors, was_low) = before[at];
            let has_changed = (balance, debtors) != (slot.balance, slot.debtors().len());
            let is_news = has_peers && (was_low || slot.is_running_low(terms) || slot.is_known_to_peers());
            let is_wanted = slot.signal().is_some() || (is_news && self.has_room_to_trade());
            if slot.is_indebted(terms) || (has_changed && is_wanted) {
                self.flag(terms.active.id, slot);
            }
        });
        Some(position)
    }

    /// Adds `delta` to what is used of each counter that is still kept, and calls `also` in the same append.
    /// False, with neither done, if the node is stopping.
    pub fn amend(&self, now: Now, counters: &[Counter], delta: i64, also: &mut dyn FnMut(&mut Writes<'_>)) -> bool {
        let account = |counter: &Counter| Account::new(counter.limit, &counter.key, counter.window);
        let accounts: Vec<Account> = counters.iter().map(account).collect();
        self.change_counters(now.time, &accounts, |counters, writes| {
            counters.each(|_, slot, _| slot.settle(delta));
            also(writes);
        })
        .is_some()
    }

    /// What this node's own events add up to for a counter; `None` if it is not kept.
    pub fn spent(&self, limit: LimitId, key: &Key, window: Option<i64>) -> Option<i64> {
        let window = window_number(window.map(|number| Window { number, ..Window::default() }));
        self.peek(&Account { limit, key: key.clone(), window }, |slot| {
            (slot.settled() as i64).saturating_sub(slot.tally().map_or(0, |tally| tally.unlogged))
        })
    }

    /// Reads a counter, with or without state, and changes nothing. `None` if it is not kept.
    pub(crate) fn peek<T>(&self, account: &Account, read: impl FnOnce(&Slot) -> T) -> Option<T> {
        let books = self.books.load();
        let book = books.get(&account.limit)?;
        let hash = book.hasher.hash(&account.key);
        let shard = book.lock(book.shard_of(hash));
        match shard.table.find(hash, &account.key, account.window) {
            _ if shard.terms.is_rate() => None,
            Some(place) => Some(read(&shard.table.slots[place])),
            None if book.forgotten.lock().contains(account.window) => None,
            None => Some(read(&Slot::default())),
        }
    }
}
