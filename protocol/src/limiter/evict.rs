//! Forgetting the keys that are no different from a new one, and the windows that are long over.

use super::book::{Book, Shard, window_number};
use crate::journal::Journal;
use crate::units::Tokens;
use crate::{Now, Span};

/// Slots examined under one lock, so that a check never waits long behind the sweep.
const SLOTS_AT_A_TIME: usize = 512;

/// An old window is kept at least this long after its last use, for late commits.
const WINDOW_GRACE: Span = Span::from_secs(60);

/// Where a pass over a book has got to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cursor {
    shard: usize,
    place: usize,
}

impl Book {
    /// Examines the next few slots. Gives the work done, and where to go on unless the pass is over.
    pub fn evict(&self, journal: &Journal, now: Now, has_lease: bool, mut cursor: Cursor) -> (usize, Option<Cursor>) {
        let shard = &mut *self.lock(cursor.shard);
        let mut examined = 0;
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
            if slot.on_disk {
                journal.append(|writes| slot.erase(self.id, writes));
            }
        }
        if examined == SLOTS_AT_A_TIME {
            return (examined, Some(cursor));
        }
        shard.table.give_back_memory();
        (examined, (cursor.shard + 1 < self.shards.len()).then_some(Cursor { shard: cursor.shard + 1, place: 0 }))
    }

    fn is_spent_counter(&self, shard: &mut Shard, place: usize, journal: &Journal, now: Now) -> bool {
        let slot = &shard.table.slots[place];
        if slot.signal().is_some() {
            return false;
        }
        let idle_for = now.time - slot.updated;
        if slot.balance == Tokens::ZERO && slot.used == 0 && slot.debtors().is_empty() {
            return slot.extra.is_none() || idle_for > WINDOW_GRACE;
        }
        let (key, window) = (slot.key.clone(), slot.window);
        // The node's own clock must agree that a window has passed: the wall clock may have jumped.
        let is_over = idle_for > WINDOW_GRACE
            && shard.window_at(&key, now.wall_ms).is_some_and(|current| {
                window.saturating_add(1) < window_number(Some(current))
                    && idle_for > Span::from_millis((current.end_ms - current.start_ms) as u64)
            });
        if is_over {
            self.change_forgotten(journal, |forgotten| forgotten.add(window));
        }
        is_over
    }
}

fn is_like_new(shard: &mut Shard, place: usize, journal: &Journal, now: Now, has_lease: bool) -> bool {
    let (slot, terms) = (&mut shard.table.slots[place], &shard.terms);
    slot.refill(terms, now.time);
    if has_lease && slot.emergency() > Tokens::ZERO {
        slot.repay_emergency();
        journal.append(|writes| slot.store(terms, writes));
    }
    slot.tidy();
    slot.extra.is_none() && slot.balance == terms.idle_balance(&slot.key, slot.class.into(), slot.updated)
}
