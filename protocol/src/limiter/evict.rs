//! Forgetting the keys that are no different from a new one, and the windows that are long over.

use super::Limiter;
use super::arrears::Era;
use super::book::{Book, Shard, window_number};
use crate::journal::Journal;
use crate::units::Tokens;
use crate::{Now, Span};

/// Slots examined under one lock, so that a check never waits long behind the sweep.
const SLOTS_AT_A_TIME: usize = 512;

/// An old window is kept at least this long after the next has ended, for late commits.
const WINDOW_GRACE: Span = Span::from_secs(60);

/// Where a pass over a book has got to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    shard: usize,
    place: usize,
    /// The shard's, when the pass entered it.
    era: Option<Era>,
}

impl Book {
    /// Examines the next few slots. Gives the work done, and where to go on unless the pass is over.
    pub fn evict(&self, limiter: &Limiter, now: Now, mut cursor: Cursor) -> (usize, Option<Cursor>) {
        let (journal, has_lease) = (&*limiter.journal, limiter.has_lease(now.time));
        let shard = &mut *self.lock(cursor.shard);
        let (era, mut examined) = (*cursor.era.get_or_insert(shard.arrears.era), 0);
        while examined < SLOTS_AT_A_TIME && cursor.place < shard.table.slots.len() && !shard.closed {
            examined += 1;
            let can_go = match shard.terms.is_rate() {
                true => is_like_new(shard, cursor.place, journal, now, has_lease),
                false => self.is_spent_counter(shard, cursor.place, journal, now),
            };
            if !can_go {
                cursor.place += 1;
                continue;
            }
            let mut slot = self.remove(shard, cursor.place);
            shard.last_eviction = shard.last_eviction.max(slot.updated);
            if slot.signal().is_some() {
                limiter.end_signal(&mut slot, &shard.terms);
            }
            if slot.on_disk {
                journal.append(|writes| slot.erase(self.id, writes));
            }
        }
        if examined == SLOTS_AT_A_TIME {
            return (examined, Some(cursor));
        }
        shard.table.give_back_memory();
        if !shard.closed {
            shard.arrears.clear_up_to(era);
        }
        (
            examined,
            (cursor.shard + 1 < self.shards.len()).then_some(Cursor { shard: cursor.shard + 1, ..Cursor::default() }),
        )
    }

    fn is_spent_counter(&self, shard: &mut Shard, place: usize, journal: &Journal, now: Now) -> bool {
        let slot = &shard.table.slots[place];
        let is_untouched = slot.balance == Tokens::ZERO && slot.used == 0 && slot.debtors().is_empty();
        if is_untouched && slot.tally().is_none() {
            return slot.extra.is_none() || (slot.signal().is_none() && now.time - slot.updated > WINDOW_GRACE);
        }
        let (key, window) = (slot.key.clone(), slot.window);
        let Some(current) = shard.window_at(&key, now.wall_ms) else { return false };
        let slot = &mut shard.table.slots[place];
        if window.saturating_add(1) >= window_number(Some(current)) {
            if slot.tally().is_some() {
                slot.tally_mut().over_since = None;
            }
            return false;
        }
        // The node's own clock must agree that a window has passed: the wall clock may have jumped. The mesh
        // goes on looking at a key in debt, so the time counts from here and not from the key's last use.
        let over_for = now.time - *slot.tally_mut().over_since.get_or_insert(now.time);
        let is_over = over_for > WINDOW_GRACE.max(Span::from_millis((current.end_ms - current.start_ms) as u64));
        if is_over {
            self.change_forgotten(journal, |forgotten| forgotten.add(window));
        }
        is_over
    }
}

fn is_like_new(shard: &mut Shard, place: usize, journal: &Journal, now: Now, has_lease: bool) -> bool {
    let (slot, terms) = shard.slot(place);
    slot.refill(terms, now.time);
    if has_lease && slot.emergency() > Tokens::ZERO {
        slot.repay_emergency();
        journal.append(|writes| slot.store(terms, writes));
    }
    slot.tidy();
    slot.extra.is_none() && slot.balance == terms.idle_balance(&slot.key, slot.class.into(), slot.updated)
}
