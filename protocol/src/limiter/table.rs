//! A shard's slots: dense, so that a key costs little and a sweep can resume, with a small index beside them.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use hashbrown::HashTable;

use super::slot::Slot;
use crate::Key;

/// Keyed by a secret seed, since clients choose the keys.
#[derive(Clone)]
pub(crate) struct Hasher(FixedState);

pub(crate) struct Table {
    hasher: Hasher,
    index: HashTable<u32>,
    pub slots: Vec<Slot>,
}

impl Hasher {
    pub fn new(seed: u64) -> Hasher {
        Hasher(FixedState::with_seed(seed))
    }

    /// Leaves out the window, so that all windows of a key share a shard.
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
        Table { hasher, index: HashTable::new(), slots: Vec::new() }
    }

    pub fn find(&self, hash: u64, key: &Key, window: u32) -> Option<usize> {
        let is_it = |place: &u32| {
            let slot = &self.slots[*place as usize];
            slot.window == window && slot.key.as_bytes() == key.as_bytes()
        };
        self.index.find(in_window(hash, window), is_it).map(|place| *place as usize)
    }

    /// Adds a slot that is not there yet.
    pub fn insert(&mut self, slot: Slot) -> usize {
        let Table { hasher, index, slots } = self;
        let place = slots.len();
        if place == slots.capacity() {
            // Doubling would leave up to half of the largest allocation unused.
            slots.reserve_exact(place / 8 + 2);
        }
        index.insert_unique(hasher.of_slot(&slot), place as u32, |place| hasher.of_slot(&slots[*place as usize]));
        slots.push(slot);
        place
    }

    /// Removes a slot; the last one takes its place.
    pub fn remove(&mut self, place: usize) -> Slot {
        const INDEXED: &str = "every slot is indexed";
        let Table { hasher, index, slots } = self;
        let removed = slots.swap_remove(place);
        index.find_entry(hasher.of_slot(&removed), |at| *at as usize == place).expect(INDEXED).remove();
        if let Some(moved) = slots.get(place) {
            *index.find_mut(hasher.of_slot(moved), |at| *at as usize == slots.len()).expect(INDEXED) = place as u32;
        }
        removed
    }

    pub fn give_back_memory(&mut self) {
        let Table { hasher, index, slots } = self;
        if slots.len() < slots.capacity() / 2 {
            slots.shrink_to_fit();
            index.shrink_to_fit(|place| hasher.of_slot(&slots[*place as usize]));
        }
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
