//! From a hash to a place among a shard's slots, in one cache line.
//!
//! Among millions of keys a check mostly waits for memory. A general hash table reads its tags and then its
//! values, and reads every slot at random when it grows.

/// Entries that hold no place. Every other has [`TAKEN`] set.
const EMPTY: u32 = 0;
const VACATED: u32 = 1;
const TAKEN: u32 = 1 << 31;

/// Open addressing, probed in line. An entry holds a place in its low bits, and bits of the hash above them.
#[derive(Default)]
pub(super) struct Index {
    /// None, or a power of two of which at least a quarter are empty.
    entries: Box<[u32]>,
    /// How many more empty entries may be taken.
    room: usize,
}

impl Index {
    /// Of `count` places from 0, with room for at least a quarter as many again.
    pub fn of(count: usize, hashes: impl Iterator<Item = u64>) -> Index {
        let size = (count * 5 / 3 + 4).next_power_of_two();
        assert!(size <= TAKEN as usize, "a shard holds fewer keys than any machine could");
        let mut index = Index { entries: vec![EMPTY; size].into(), room: size / 4 * 3 };
        hashes.enumerate().for_each(|(place, hash)| index.insert(hash, place));
        index
    }

    pub fn is_full(&self) -> bool {
        self.room == 0
    }

    pub fn is_too_large_for(&self, count: usize) -> bool {
        self.entries.len() > 8 * count + 16
    }

    fn mask(&self) -> usize {
        self.entries.len().wrapping_sub(1)
    }

    fn entry(&self, hash: u64, place: usize) -> u32 {
        (hash as u32 & !(self.mask() as u32)) | TAKEN | place as u32
    }

    /// The first position on the path of `hash` whose entry is wanted, unless an empty one comes before it.
    #[inline]
    fn seek(&self, hash: u64, mut is_wanted: impl FnMut(u32) -> bool) -> Option<usize> {
        let mut position = hash as usize & self.mask();
        loop {
            match *self.entries.get(position)? {
                entry if is_wanted(entry) => return Some(position),
                EMPTY => return None,
                _ => position = (position + 1) & self.mask(),
            }
        }
    }

    #[inline]
    pub fn find(&self, hash: u64, is_it: impl Fn(usize) -> bool) -> Option<usize> {
        let place = |entry: u32| (entry ^ self.entry(hash, 0)) as usize;
        let position = self.seek(hash, |entry| place(entry) <= self.mask() && is_it(place(entry)))?;
        Some(place(self.entries[position]))
    }

    /// The index must not be full.
    pub fn insert(&mut self, hash: u64, place: usize) {
        let position = self.seek(hash, |entry| entry & TAKEN == 0).expect("some entries are empty");
        self.room -= usize::from(self.entries[position] == EMPTY);
        self.entries[position] = self.entry(hash, place);
    }

    /// Points the entry for `place` at another, or with `None` removes it.
    pub fn repoint(&mut self, hash: u64, place: usize, to: Option<usize>) {
        let position = self.seek(hash, |entry| entry == self.entry(hash, place)).expect("every slot is indexed");
        self.entries[position] = to.map_or(VACATED, |place| self.entry(hash, place));
    }
}
