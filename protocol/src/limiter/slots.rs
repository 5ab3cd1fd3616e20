//! A list of slots that grows without moving them. Shards fill evenly, so they would all be copied at once.

use std::ops::{Index, IndexMut};

use super::slot::Slot;

/// As many as fit a size that allocators give without waste.
const IN_A_BLOCK: usize = (16 << 10) / size_of::<Slot>();

/// Every block but the last is full, and none is empty.
#[derive(Default)]
pub(crate) struct Slots(Vec<Vec<Slot>>);

impl Slots {
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * IN_A_BLOCK + last.len())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.0.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Slot> {
        self.0.iter_mut().flatten()
    }

    pub fn blocks_mut(&mut self) -> impl Iterator<Item = &mut [Slot]> {
        self.0.iter_mut().map(Vec::as_mut_slice)
    }

    pub(super) fn push(&mut self, slot: Slot) {
        let is_first = self.0.is_empty();
        if self.0.last().is_none_or(|last| last.len() == IN_A_BLOCK) {
            // Most shards of most limits hold few keys.
            self.0.push(Vec::with_capacity(if is_first { 1 } else { IN_A_BLOCK }));
        }
        let last = self.0.last_mut().expect("there is a block by now");
        if last.len() == last.capacity() {
            last.reserve_exact(last.len().min(IN_A_BLOCK - last.len()));
        }
        last.push(slot);
    }

    /// The last slot takes the removed one's place.
    pub(super) fn swap_remove(&mut self, place: usize) -> Slot {
        let last = self.0.last_mut().and_then(Vec::pop).expect("there is a slot to remove");
        self.0.pop_if(|block| block.is_empty());
        if place == self.len() { last } else { std::mem::replace(&mut self[place], last) }
    }
}

impl Index<usize> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, place: usize) -> &Slot {
        &self.0[place / IN_A_BLOCK][place % IN_A_BLOCK]
    }
}

impl IndexMut<usize> for Slots {
    #[inline]
    fn index_mut(&mut self, place: usize) -> &mut Slot {
        &mut self.0[place / IN_A_BLOCK][place % IN_A_BLOCK]
    }
}
