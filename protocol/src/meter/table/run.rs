//! A sorted, unchanging sequence of entries, stored in pages under the last key of each.

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use super::filter::Filter;
use super::{Bytes, Cell};
use crate::codec::{self, Blob};
use crate::disk::{Disk, Space};
use crate::meter::keys::Staged;

/// A look-up decodes one page.
const PAGE_BYTES: usize = 2_048;
/// A reader fetches one page at first, and up to this many at a time as it goes on.
const MAX_PAGES_FETCHED: usize = 16;
const FILTER_CHUNK_BYTES: usize = 4_096;
const FILTER: u8 = 0;
const PAGES: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunInfo {
    pub id: u64,
    pub entries: u64,
}

pub(super) struct Run {
    pub info: RunInfo,
    filter: Filter,
}

/// Each key is stored as the length that it shares with the one before, and the rest.
#[derive(Serialize, Deserialize)]
struct Page<V> {
    suffixes: Blob,
    lengths: Vec<(usize, usize)>,
    values: Vec<V>,
}

pub(super) struct RunWriter<V> {
    run: Run,
    page: Page<V>,
    last: Bytes,
}

fn stored_key(run: u64, part: u8, rest: &[u8]) -> Vec<u8> {
    Space::Pages.key(&[&run.to_be_bytes(), &[part], rest])
}

impl Run {
    pub fn open(disk: &dyn Disk, info: RunInfo) -> Run {
        let (prefix, mut filter) = (stored_key(info.id, FILTER, &[]), Vec::new());
        disk.scan(&prefix, &prefix, &mut |_, chunk| {
            filter.extend_from_slice(chunk);
            ControlFlow::Continue(())
        });
        filter.shrink_to_fit();
        Run { info, filter: Filter(filter) }
    }

    pub fn get<V: Cell>(&self, disk: &dyn Disk, key: &[u8]) -> Option<V> {
        if V::HASHED && !self.filter.may_hold(key) {
            return None;
        }
        self.entries(disk, key).next().filter(|(found, _)| **found == *key).map(|(_, value)| value)
    }

    /// The entries that are not below `from`. A page that cannot be decoded reads as empty, which `reconcile` finds.
    pub fn entries<'a, V: Cell>(
        &self,
        disk: &'a dyn Disk,
        from: &[u8],
    ) -> impl Iterator<Item = (Bytes, V)> + use<'a, V> {
        let (prefix, mut next) = (stored_key(self.info.id, PAGES, &[]), stored_key(self.info.id, PAGES, from));
        let mut count = 1;
        let fetches = std::iter::from_fn(move || {
            let (mut pages, mut last) = (Vec::new(), Vec::new());
            disk.scan(&prefix, &next, &mut |key, page| {
                pages.push(page.to_vec());
                key.clone_into(&mut last);
                if pages.len() < count { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            last.push(0);
            (next, count) = (last, MAX_PAGES_FETCHED.min(count * 2));
            (!pages.is_empty()).then_some(pages)
        });
        let pages = fetches.flatten().map(|page| codec::decode::<Page<V>>(&page).ok());
        let from = Bytes::from_slice(from);
        pages.flatten().flat_map(Page::entries).skip_while(move |(key, _)| *key < from)
    }
}

impl<V> Page<V> {
    fn new() -> Page<V> {
        Page { suffixes: Blob::default(), lengths: Vec::new(), values: Vec::new() }
    }

    fn entries(self) -> impl Iterator<Item = (Bytes, V)> {
        let (mut key, mut read) = (Bytes::new(), 0);
        self.lengths.into_iter().zip(self.values).map_while(move |((shared, length), value)| {
            key.truncate(shared);
            key.extend_from_slice(self.suffixes.0.get(read..)?.get(..length)?);
            read += length;
            Some((Bytes::from_slice(&key), value))
        })
    }
}

impl<V: Cell> RunWriter<V> {
    pub fn new(id: u64, most_entries: u64) -> RunWriter<V> {
        let filter = if V::HASHED { Filter::for_keys(most_entries) } else { Filter(Vec::new()) };
        RunWriter { run: Run { info: RunInfo { id, entries: 0 }, filter }, page: Page::new(), last: Bytes::new() }
    }

    pub fn id(&self) -> u64 {
        self.run.info.id
    }

    /// Keys come in order.
    pub fn push(&mut self, staged: &mut Staged, key: Bytes, value: V) {
        let common = key.iter().zip(&self.last).take_while(|(one, other)| one == other).count();
        let shared = if self.page.values.is_empty() { 0 } else { common };
        self.run.filter.insert(&key);
        self.run.info.entries += 1;
        self.page.suffixes.0.extend_from_slice(&key[shared..]);
        self.page.lengths.push((shared, key.len() - shared));
        self.page.values.push(value);
        self.last = key;
        if self.page.suffixes.0.len() + self.page.values.len() * V::TYPICAL_BYTES >= PAGE_BYTES {
            self.write_page(staged);
        }
    }

    fn write_page(&mut self, staged: &mut Staged) {
        if !self.page.values.is_empty() {
            staged.put(stored_key(self.id(), PAGES, &self.last), &self.page);
            self.page.suffixes.0.clear();
            self.page.lengths.clear();
            self.page.values.clear();
        }
    }

    /// `None` if it has no entries.
    pub fn finish(mut self, staged: &mut Staged) -> Option<Run> {
        if self.run.info.entries == 0 {
            return None;
        }
        self.write_page(staged);
        for (number, chunk) in (0u32..).zip(self.run.filter.0.chunks(FILTER_CHUNK_BYTES)) {
            staged.put_bytes(stored_key(self.id(), FILTER, &number.to_be_bytes()), chunk);
        }
        Some(self.run)
    }
}

/// Erases the records of runs that are no longer in use.
pub(crate) struct Eraser {
    /// Below this key there is nothing to erase. A scan from the start would pass all that was erased lately.
    from: Option<Vec<u8>>,
    /// As they were at the last call.
    in_use: Vec<u64>,
    last_run: u64,
}

impl Eraser {
    /// `last_run` is the highest id that has been given out.
    pub fn new(last_run: u64) -> Eraser {
        Eraser { from: Some(Space::Pages.key(&[])), in_use: Vec::new(), last_run }
    }

    /// Erases up to `most` records, and says whether there may be more.
    pub fn advance(
        &mut self,
        disk: &dyn Disk,
        staged: &mut Staged,
        in_use: Vec<u64>,
        last_run: u64,
        most: usize,
    ) -> bool {
        let known = self.in_use.iter().copied().chain(self.last_run + 1..=last_run);
        let dropped = known.filter(|run| !in_use.contains(run)).min().map(|run| stored_key(run, 0, &[]));
        self.from = self.from.take().into_iter().chain(dropped).min();
        (self.in_use, self.last_run) = (in_use, last_run);
        let (prefix, mut erased) = (Space::Pages.key(&[]), 0);
        while let Some(from) = self.from.take_if(|_| erased < most) {
            disk.scan(&prefix, &from, &mut |key, _| {
                match key[1..].first_chunk().map(|id| u64::from_be_bytes(*id)) {
                    Some(run) if self.in_use.contains(&run) => self.from = Some(stored_key(run + 1, 0, &[])),
                    _ if erased == most => self.from = Some(key.to_vec()),
                    _ => {
                        staged.erase(key);
                        erased += 1;
                        return ControlFlow::Continue(());
                    }
                }
                ControlFlow::Break(())
            });
        }
        self.from.is_some()
    }
}
