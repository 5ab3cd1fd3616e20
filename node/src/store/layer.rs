//! The batches of one turn of the log, in memory until the database holds them.
//!
//! A commit only adds its batch to a list. A space is indexed when it is read, and the busiest, balances and
//! reservations, are read only at the start.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use foldhash::HashSet;
use parking_lot::{Mutex, MutexGuard};
use quotamesh_protocol::disk::{Change, Changes};

use super::database::{TREES, tree_of};

/// Bytes of a key that compare as one number.
const HEAD: usize = 15;
/// A scan holds the index for this many entries at a time, at most.
const MAX_FETCH: usize = 256;

#[derive(Default)]
pub struct Layer {
    batches: Mutex<Vec<Bytes>>,
    indexes: [Mutex<Index>; TREES],
}

#[derive(Default)]
struct Index {
    batches: Vec<Bytes>,
    latest: BTreeMap<SortKey, Place>,
}

/// Sorts as its key does: the first bytes padded with zeros, how many there are, and the rest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey(u128, Option<Box<[u8]>>);

/// Where a write lies in a batch.
#[derive(Clone, Copy)]
struct Place {
    batch: usize,
    start: usize,
}

/// One write, which keeps its batch alive.
pub struct Entry {
    batch: Bytes,
    key: Range<usize>,
    value_length: Option<usize>,
}

impl SortKey {
    fn of(key: &[u8]) -> SortKey {
        let ((head, rest), mut padded) = (key.split_at(key.len().min(HEAD)), [0; HEAD + 1]);
        padded[..head.len()].copy_from_slice(head);
        padded[HEAD] = head.len() as u8;
        SortKey(u128::from_be_bytes(padded), (!rest.is_empty()).then(|| rest.into()))
    }
}

impl Entry {
    pub fn key(&self) -> &[u8] {
        &self.batch[self.key.clone()]
    }

    /// `None` if it erases the key.
    pub fn value(&self) -> Option<&[u8]> {
        self.value_length.map(|length| &self.batch[self.key.end..][..length])
    }
}

impl Index {
    fn entry(&self, Place { batch, start }: Place) -> Entry {
        let batch = self.batches[batch].clone();
        let (key, value) = Changes::parse(&batch[start..]).next().expect("a write was found here");
        let start = start + Changes::HEADER_BYTES;
        Entry { key: start..start + key.len(), value_length: value.map(<[u8]>::len), batch }
    }
}

impl Layer {
    /// Takes the bytes of [`Changes`].
    pub fn push(&self, batch: Bytes) {
        self.batches.lock().push(batch);
    }

    fn index(&self, tree: usize) -> MutexGuard<'_, Index> {
        let mut index = self.indexes[tree].lock();
        let Index { batches, latest } = &mut *index;
        let known = batches.len();
        batches.extend_from_slice(&self.batches.lock()[known..]);
        for (batch, bytes) in batches.iter().enumerate().skip(known) {
            let mut start = 0;
            for (key, value) in Changes::parse(bytes) {
                if tree_of(key) == tree {
                    latest.insert(SortKey::of(key), Place { batch, start });
                }
                start += Changes::HEADER_BYTES + key.len() + value.map_or(0, <[u8]>::len);
            }
        }
        index
    }

    pub fn get(&self, key: &[u8]) -> Option<Entry> {
        let index = self.index(tree_of(key));
        index.latest.get(&SortKey::of(key)).map(|place| index.entry(*place))
    }

    /// The last write to each key of one tree that is not below `from`, in order. It holds no lock between two.
    pub fn entries(&self, tree: usize, from: &[u8]) -> impl Iterator<Item = Entry> {
        // Most scans want one record.
        let (mut from, mut count, mut fetched) = (Some(SortKey::of(from)), 1, VecDeque::new());
        std::iter::from_fn(move || {
            if fetched.is_empty() {
                let (start, index) = (from.take()?, self.index(tree));
                let mut entries = index.latest.range(start..).map(|(_, place)| index.entry(*place));
                fetched.extend(entries.by_ref().take(count));
                (from, count) = (entries.next().map(|next| SortKey::of(next.key())), MAX_FETCH.min(count * 4));
            }
            fetched.pop_front()
        })
    }

    pub fn batches(&self) -> Vec<Bytes> {
        self.batches.lock().clone()
    }
}

/// The last write to each key, in the order of keys.
pub fn latest(batches: &[Bytes]) -> Vec<Change<'_>> {
    let mut trees: [Vec<Change<'_>>; TREES] = Default::default();
    batches.iter().flat_map(|batch| Changes::parse(batch)).for_each(|change| trees[tree_of(change.0)].push(change));
    let mut latest = Vec::new();
    for changes in trees {
        let (start, mut seen) = (latest.len(), HashSet::with_capacity_and_hasher(changes.len(), Default::default()));
        latest.extend(changes.into_iter().rev().filter(|(key, _)| seen.insert(*key)));
        // Keys that were written in order are found to be so at a glance.
        latest[start..].reverse();
        latest[start..].sort_by_key(|(key, _)| *key);
    }
    latest
}
