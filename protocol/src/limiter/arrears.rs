//! Changes of terms that a shard's keys have yet to go through.
//!
//! For a volatile rate the step from old terms to new needs nothing but the key's own slot, and writes nothing.
//! So each key takes it when it is next looked at, with the same result, and millions of keys stall no check.

use std::collections::VecDeque;
use std::sync::Arc;

use super::slot::Slot;
use super::terms::Terms;
use crate::Time;
use crate::units::Tokens;

/// Past this many, a change is applied to every key at once. The eviction sweep clears them within two passes.
const MAX_ARREARS: usize = 16;

/// Counts a shard's changes, wrapping.
pub(crate) type Era = u8;

pub(crate) struct Change {
    pub old: Arc<Terms>,
    pub new: Arc<Terms>,
    pub at: Time,
}

#[derive(Default)]
pub(crate) struct Arrears {
    /// Of a slot that has been through all of `changes`.
    pub era: Era,
    changes: VecDeque<Arc<Change>>,
}

impl Change {
    /// Settles a rate's key under the old terms and points it at the new. Its caller then clips it.
    pub fn carry_over(&self, slot: &mut Slot) {
        let Change { old, new, at } = self;
        slot.refill(old, *at);
        let capacity = slot.capacity(old);
        new.classify(slot);
        // While frozen, how much of the capacity is still out on loan is unknown, so clipping is not enough.
        if old.frozen && new.frozen && slot.capacity(new) < capacity {
            slot.balance = slot.balance.min(Tokens::ZERO);
        }
    }
}

impl Arrears {
    pub fn has_room(&self) -> bool {
        self.changes.len() < MAX_ARREARS
    }

    pub fn add(&mut self, change: Arc<Change>) {
        self.changes.push_back(change);
        self.era = self.era.wrapping_add(1);
    }

    /// Forgets the changes up to `era`, which every slot must have been through.
    pub fn clear_up_to(&mut self, era: Era) {
        self.changes.drain(..self.changes.len().saturating_sub(self.era.wrapping_sub(era).into()));
    }

    #[inline]
    pub fn catch_up(&self, slot: &mut Slot) {
        if slot.era != self.era {
            self.apply_missed(slot);
        }
    }

    fn apply_missed(&self, slot: &mut Slot) {
        let missed = self.era.wrapping_sub(std::mem::replace(&mut slot.era, self.era));
        let first = self.changes.len().checked_sub(missed.into()).expect("a change is kept until all have met it");
        for change in self.changes.range(first..) {
            change.carry_over(slot);
            slot.clip(&change.new);
        }
    }
}
