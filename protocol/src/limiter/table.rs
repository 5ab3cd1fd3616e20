//! A shard's slots: dense, so that a key costs little and a sweep can resume, with a small index beside them.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::index::Index;
use super::slot::Slot;
use crate::Key;

/// Keyed by a secret seed, since clients choose the keys.
#[derive(Clone)]
pub(crate) struct Hasher(FixedState);

pub(crate) struct Table {
    hasher: Hasher,
    index: Index,
    pub slots: Vec<Slot>,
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
        Table { hasher, index: Index::default(), slots: Vec::new() }
    }

    #[inline]
    pub fn find(&self, hash: u64, key: &Key, window: u32) -> Option<usize> {
        let is_it = |place: usize| self.slots[place].window == window && self.slots[place].key == *key;
        self.index.find(in_window(hash, window), is_it)
    }

    /// Adds a slot that is not there yet.
    pub fn insert(&mut self, slot: Slot) -> usize {
        let place = self.slots.len();
        if place == self.slots.capacity() {
            // Doubling would leave up to half of the largest allocation unused.
            self.slots.reserve_exact(place / 8 + 2);
        }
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
        if let Some(moved) = self.slots.get(place) {
            self.index.repoint(self.hasher.of_slot(moved), self.slots.len(), Some(place));
        }
        removed
    }

    pub fn give_back_memory(&mut self) {
        if self.slots.len() < self.slots.capacity() / 2 {
            self.slots.shrink_to_fit();
            self.reindex();
        }
    }

    fn reindex(&mut self) {
        self.index = Index::of(self.slots.iter().map(|slot| self.hasher.of_slot(slot)));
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
        for _ in 0..5_000 {
            let (key, window) = (Key::of([random.u8(..50).to_string().as_str()]), random.u32(..3));
            let place = table.find(hasher.hash(&key), &key, window);
            assert_eq!(place.is_some(), set.remove(&(key.clone(), window)));
            match place {
                Some(place) => assert_eq!(table.remove(place).key, key),
                None => {
                    set.insert((key.clone(), window));
                    table.insert(Slot { key, window, ..Slot::default() });
                }
            }
            table.give_back_memory();
        }
    }

    #[test]
    fn a_slot_is_72_bytes() {
        assert_eq!(size_of::<Slot>(), 72);
    }
}
