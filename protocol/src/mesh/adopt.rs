//! Acting on a new charter, and telling the log when that is done.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Mesh;
use super::message::Cargo;
use super::peer::Peer;
use super::sessions::Changes;
use crate::charter::{ActiveLimit, Charter, Mode, Standing};
use crate::limiter::Account;
use crate::limiter::book::Book;
use crate::limiter::directory::Directory;
use crate::limiter::reshape::{Reshape, Void};
use crate::limiter::terms::{Share, Terms};
use crate::units::Parts;
use crate::{NodeId, Now, Span, Time};

/// How long a node that has its share waits for a lease and for its peers before it calls itself ready.
const WARM_UP: Span = Span::from_secs(2);

/// An empty shard takes memory and is swept, so among thousands of limits each gets fewer.
const SHARDS_IN_ALL: usize = 1 << 15;
const FEWEST_SHARDS: usize = 16;

impl Mesh {
    /// The share that the charter gives this node, less what it has already handed over.
    pub(super) fn share_by_charter(&self) -> Share {
        let donated: Parts = self
            .record
            .donated
            .iter()
            .filter_map(|id| self.charter.handovers.get(id))
            .map(|handover| handover.parts)
            .sum();
        let base = self.charter.members.get(&self.id).map_or(0, |me| me.base);
        Share {
            base: base.saturating_sub(donated),
            cover: self.charter.cover_held_by(self.id),
            frozen: self.share.frozen,
        }
    }

    /// Calls `change` on every book, then attends to the keys that it touched.
    pub(super) fn reshape_books(&mut self, now: Now, mut change: impl FnMut(&mut Reshape<'_>, &Arc<ActiveLimit>)) {
        let (mut touched, mut touched_limits): (Vec<Account>, Vec<_>) = Default::default();
        for (id, active) in self.charter.limits.iter() {
            change(
                &mut Reshape {
                    book: &self.books[id],
                    journal: &self.journal,
                    now: now.time,
                    touched: &mut touched,
                    touched_limits: &mut touched_limits,
                },
                active,
            );
        }
        self.send_after_writes();
        let is_touched = |account: &&Account| touched_limits.binary_search(&account.limit).is_ok();
        if !touched_limits.is_empty() {
            touched.extend(self.dealings.accounts().filter(is_touched).cloned());
        }
        for account in touched {
            self.review_debt(now, &account);
            self.dealings.start_afresh(account, now.time);
        }
    }

    /// Moves to `charter`, which may be many entries on. All of it is one batch on disk.
    pub(super) fn adopt(&mut self, now: Now, charter: Charter) {
        let old = std::mem::replace(&mut self.charter, Arc::new(charter));
        self.charter.store(&old, &self.journal);
        self.limiter.charter.store(self.charter.clone());
        self.send_after_writes();
        if self.charter.fenced.contains(&self.id) {
            return self.halt(super::RETIRED);
        }
        let standing =
            |charter: &Charter| charter.members.get(&self.id).map(|me| (me.standing == Standing::Good, me.generation));
        let (was, is) = (standing(&old), standing(&self.charter));
        // While it was away, others had cover for this node's share, and earned the same tokens.
        let was_covered =
            is.is_some_and(|(is_good, generation)| !is_good || was.unwrap_or((true, 0)) != (true, generation));
        if was_covered {
            self.lose_lease(now.time);
        }
        if was != is {
            self.holder.next_renewal = now.time;
        }
        if old.members.keys().any(|id| !self.charter.members.contains_key(id)) {
            // Its debts may no longer stand.
            self.dealings.wake_all(now.time);
        }
        let newcomers = self.meet_peers();
        let arrivals = self.arrivals_since(old.index);
        let mut share = self.share_by_charter();
        share.base = share.base.saturating_sub(arrivals.iter().map(|arrival| arrival.parts).sum());
        let limits_changed = !Arc::ptr_eq(&old.limits, &self.charter.limits);
        if limits_changed || was_covered || share != self.share {
            self.adopt_limits(now, &old, share, was_covered);
        }
        arrivals.into_iter().for_each(|arrival| self.receive_handover(now, arrival, was_covered));
        self.declare_debts_to(now, &newcomers);
        if limits_changed || old.version != self.charter.version {
            self.prepare_directory();
        }
        for peer in self.peers.keys().copied().collect::<Vec<_>>() {
            self.take_transfers(now, peer);
        }
        self.send_after_writes();
    }

    fn adopt_limits(&mut self, now: Now, old: &Charter, share: Share, was_covered: bool) {
        let starts_changing = |active: &Arc<ActiveLimit>| active.next_mode.is_some_and(|(_, since)| since > old.index);
        let recalls_all = share.base < self.share.base || self.charter.limits.values().any(starts_changing);
        self.recalling[0] |= recalls_all;
        self.recalling[1] |= recalls_all || share.cover < self.share.cover;
        // A new limit is full only for a share that was this node's when the limit was made.
        let held_throughout = if old.is_founded() || !self.charter.fenced.is_empty() {
            share.base.min(self.share.base)
        } else {
            share.base
        };
        self.share = share;
        for active in self.charter.limits.values().filter(|active| !old.limits.contains_key(&active.id)) {
            self.books.insert(active.id, Arc::new(self.new_book(Terms::new(active.clone(), share, now.time))));
        }
        self.reshape_books(now, |book, active| {
            let before = old.limits.get(&active.id);
            if before.is_none() {
                book.fill(held_throughout);
            }
            let needs_lease = active.mode != Mode::Keep || before.is_some_and(|before| before.mode != Mode::Keep);
            book.adopt(active, share, if was_covered && needs_lease { Void::Everything } else { Void::Nothing });
        });
    }

    pub(super) fn new_book(&self, terms: Terms) -> Book {
        let affordable = (SHARDS_IN_ALL / self.charter.limits.len().max(1)).max(FEWEST_SHARDS);
        Book::new(terms, self.shards.min(affordable), self.hasher.clone())
    }

    fn lose_lease(&mut self, now: Time) {
        self.set_lease(None);
        // What was lent under the lease lapsed before the reclaim could be logged.
        let mut changes = Changes::default();
        self.peers.values_mut().for_each(|peer| peer.lending[1].close(now, &mut changes));
        self.dealings.wake_all(now);
    }

    /// Adds the members that are new, and gives their ids. Ends what a retired one has lent or is owed.
    pub(super) fn meet_peers(&mut self) -> Vec<NodeId> {
        let is_member = self.charter.members.contains_key(&self.id);
        let others = self.charter.present().map(|member| member.identity.id).filter(|id| is_member && *id != self.id);
        let newcomers: Vec<NodeId> = others.filter(|id| !self.peers.contains_key(id)).collect();
        for &id in &newcomers {
            let mut peer = Peer::default();
            (peer.id, peer.sighting) = (id, self.record.sightings.get(&id).copied().unwrap_or_default());
            self.peers.insert(id, peer);
        }
        for id in self.charter.fenced.iter().copied().filter(|id| self.peers.contains_key(id)).collect::<Vec<_>>() {
            self.erase_lane(id);
        }
        self.limiter.has_peers.store(is_member && self.charter.present().count() > 1, Ordering::Relaxed);
        newcomers
    }

    /// Checks may use new books only once their start is on disk; otherwise a crash would fill them twice.
    pub(super) fn prepare_directory(&mut self) {
        let books: BTreeMap<_, _> = self.charter.limits.keys().map(|id| (*id, self.books[id].clone())).collect();
        self.limiter.books.store(Arc::new(books.clone()));
        self.send_after_writes();
        self.directories.push_back((self.barrier, Directory::new(&self.charter, books)));
    }

    pub(super) fn publish_directory(&mut self) {
        let durable = self.journal.durable();
        let Some((_, directory)) =
            std::iter::from_fn(|| self.directories.pop_front_if(|(after, _)| *after <= durable)).last()
        else {
            return;
        };
        let directory = Arc::new(directory);
        self.limiter.directory.store(directory.clone());
        let is_in_use = |id: &_| {
            directory.books.contains_key(id) || self.directories.iter().any(|(_, later)| later.books.contains_key(id))
        };
        for (_, book) in self.books.extract_if(.., |id, _| !is_in_use(id)) {
            book.discard(&self.journal);
        }
    }

    /// Ends the freeze after a crash once no loan of an earlier run can be alive.
    pub(super) fn thaw(&mut self, now: Now) {
        let is_over = self
            .frozen_until
            .is_some_and(|until| until <= now.time || self.peers.values().all(|peer| peer.knows_this_run));
        if is_over {
            (self.frozen_until, self.share.frozen) = (None, false);
            self.store_record();
            let share = self.share;
            self.reshape_books(now, |book, active| book.adopt(active, share, Void::Nothing));
            self.peers.values_mut().for_each(|peer| peer.next_pulse = now.time);
        }
    }

    /// Moves `settled` on as far as is true, and hands over what is planned once all loans are back.
    pub(super) fn settle(&mut self, now: Now) {
        self.settled.wall_ms = now.wall_ms;
        let before = self.settled;
        if self.has_donation_to_make() {
            self.recalling = [true; 2];
        }
        let is_out =
            |kind: usize| self.recalling[kind] && self.peers.values().any(|peer| peer.lending[kind].has_loans());
        // A retired lender's loans must be over before its share is given to anyone else.
        let owes_the_retired = || {
            self.peers.values().any(|peer| {
                self.charter.fenced.contains(&peer.id) && peer.borrowing.iter().any(|end| end.session.is_some())
            })
        };
        if !self.share.frozen && !is_out(0) && !is_out(1) && !owes_the_retired() {
            self.make_donations(now);
            (self.recalling, self.settled.shares) = ([false; 2], self.charter.index);
        }
        if self.settled.catalog < self.charter.to_settle.catalog && self.obeys_the_catalog() {
            self.settled.catalog = self.charter.index;
        }
        let asked = self.charter.to_settle;
        if before.shares < asked.shares.min(self.settled.shares)
            || before.catalog < asked.catalog.min(self.settled.catalog)
        {
            self.holder.next_renewal = now.time;
        }
    }

    fn obeys_the_catalog(&self) -> bool {
        let mut unacknowledged = self.peers.values().flat_map(|peer| &peer.ledger.unacknowledged);
        // A draining node bequeaths once it has no loan out, even if it has no share to hand over.
        let is_draining = self.charter.members.get(&self.id).is_some_and(|me| me.draining);
        let has_passed_on = !is_draining || (self.settled.shares == self.charter.index && !self.is_bequeathing());
        // A share on its way here may hide a debt.
        self.directories.is_empty()
            && has_passed_on
            && self.charter.handovers.values().all(|handover| handover.to != self.id || handover.done.is_some())
            && !unacknowledged.any(|transfer| matches!(transfer.cargo, Cargo::Debt { owing: true, .. }))
    }

    pub(super) fn become_ready(&mut self, now: Time) {
        if self.limiter.is_ready() {
            return;
        }
        let has_share = self.charter.members.get(&self.id).is_some_and(|me| me.base > 0 || me.draining);
        if !has_share || self.limiter.directory.load().version == 0 {
            return;
        }
        let is_linked =
            |peer: &Peer| peer.borrowing.iter().chain(&peer.lending).all(|end| end.open_session().is_some());
        let is_warm = self.limiter.has_lease(now) && self.peers.values().all(is_linked);
        if is_warm || *self.ready_by.get_or_insert(now + WARM_UP) <= now {
            self.ready_by = None;
            self.limiter.is_ready.store(true, Ordering::Release);
        }
    }
}
