//! A shard's slots: dense, so that a key costs little and a sweep can resume, with a small index beside them.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::index::Index;
use super::slot::Slot;
use super::slots::Slots;
use crate::Key;

/// Keyed by a secret seed, since clients choose the keys.
#[derive(Clone)]
pub(crate) struct Hasher(FixedState);

pub(crate) struct Table {
    hasher: Hasher,
    index: Index,
    pub slots: Slots,
}

impl Hasher {
    pub fn new(seed: u64) -> Hasher {
        Hasher(FixedState::with_seed(seed))
    }

    /// Leaves out the window, so that all windows of a key share a shard.
    #[inline]
    pub fn hash(&self, key: &Key) -> u64 {
        self.0.hash_one(key.as_bytes())
    }

    fn of_slot(&self, slot: &Slot) -> u64 {
        in_window(self.hash(&slot.key), slot.window)
    }
}

fn in_window(hash: u64, window: u32) -> u64 {
    hash ^ u64::from(window).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Table {
    pub fn new(hasher: Hasher) -> Table {
        Table { hasher, index: Index::default(), slots: Slots::default() }
    }

    #[inline]
    pub fn find(&self, hash: u64, key: &Key, window: u32) -> Option<usize> {
        let is_it = |place: usize| self.slots[place].window == window && self.slots[place].key == *key;
        self.index.find(in_window(hash, window), is_it)
    }

    /// Adds a slot that is not there yet.
    pub fn insert(&mut self, slot: Slot) -> usize {
        let place = self.slots.len();

        if self.index.is_full() {
            self.reindex();
        }
        self.index.insert(self.hasher.of_slot(&slot), place);
        self.slots.push(slot);
        place
    }

    /// Removes a slot; the last one takes its place.
    pub fn remove(&mut self, place: usize) -> Slot {
        let removed = self.slots.swap_remove(place);
        self.index.repoint(self.hasher.of_slot(&removed), place, None);
        if place < self.slots.len() {
            self.index.repoint(self.hasher.of_slot(&self.slots[place]), self.slots.len(), Some(place));
        }
        removed
    }

    pub fn give_back_memory(&mut self) {
        if self.index.is_too_large_for(self.slots.len()) {
            self.reindex();
        }
    }

    fn reindex(&mut self) {
        self.index = Index::of(self.slots.len(), self.slots.iter().map(|slot| self.hasher.of_slot(slot)));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_table_agrees_with_a_set() {
        let hasher = Hasher::new(7);
        let (mut table, mut set, mut random) =
            (Table::new(hasher.clone()), BTreeSet::new(), fastrand::Rng::with_seed(1));
        for step in 0..20_000 {
            // It grows past a block, and then shrinks.
            let keeps = step < 10_000 && random.bool();
            let (key, window) = (Key::of([random.u8(..).to_string().as_str()]), random.u32(..3));
            let place = table.find(hasher.hash(&key), &key, window);
            assert_eq!(place.is_some(), set.contains(&(key.clone(), window)));
            match place {
                Some(_) if keeps => {}
                None if step >= 10_000 && random.u8(..20) > 0 => {}
                Some(place) => assert!(set.remove(&(table.remove(place).key, window))),
                None => {
                    set.insert((key.clone(), window));
                    table.insert(Slot { key, window, ..Slot::default() });
                }
            }
            table.give_back_memory();
            assert_eq!(table.slots.len(), set.len());
        }
    }

    #[test]
    fn a_slot_is_72_bytes() {
        assert_eq!(size_of::<Slot>(), 72);
    }
}
