//! A map that is written in sorted runs, which are merged a slice at a time.
//!
//! The disk rewrites a whole leaf for each record that changes, so a record for each event id, at a
//! random place, would cost a leaf each. Here changes gather in memory and reach the disk in order.

mod filter;
mod run;

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::ops::Bound;

pub(super) use run::{Eraser, RunInfo};
use run::{Run, RunWriter};
use serde::Serialize;
use serde::de::DeserializeOwned;
use smallvec::SmallVec;

use super::keys::Staged;
use crate::disk::Disk;

/// Runs of like size that are merged into one.
const FAN_IN: usize = 4;

pub(super) type Bytes = SmallVec<[u8; 40]>;
type Source<'a, V> = Box<dyn Iterator<Item = (Bytes, V)> + 'a>;

/// A value whose parts, in any order and grouping, combine to the same whole.
pub(super) trait Cell: Clone + Default + Serialize + DeserializeOwned + 'static {
    /// Whether keys are hashes, which a filter can screen.
    const HASHED: bool;
    const TYPICAL_BYTES: usize;

    fn combine(&mut self, other: Self);

    /// Drops what is of no use after `horizon_ms`, and says whether anything is left.
    fn prune(&mut self, horizon_ms: i64) -> bool;
}

#[derive(Default)]
pub(super) struct Table<V> {
    recent: BTreeMap<Bytes, V>,
    recent_bytes: usize,
    runs: Vec<Run>,
    /// By size class. A small merge goes ahead of a large one, or runs would pile up behind it.
    merges: BTreeMap<u32, Merge<V>>,
    /// Entries that merges must move to keep up with the runs written.
    owed: usize,
}

struct Merge<V> {
    inputs: Vec<u64>,
    output: RunWriter<V>,
    from: Bytes,
}

/// Entries in key order, each with its parts combined. Those that add up to nothing are included,
/// so that a reader who counts entries has bounded its work.
pub(super) struct Entries<'a, V> {
    /// Sorted by next key, greatest first.
    sources: Vec<((Bytes, V), Source<'a, V>)>,
}

/// What a table needs to write.
pub(super) struct Pen<'a> {
    pub staged: &'a mut Staged,
    pub next_run: &'a mut u64,
    pub horizon_ms: i64,
    /// Entries that one call merges.
    pub slice: usize,
    /// Whether entries are pouring in, so that merging must take larger slices when it is behind.
    pub must_keep_up: bool,
}

impl<V: Cell> Table<V> {
    pub fn open(disk: &dyn Disk, runs: &[RunInfo]) -> Table<V> {
        Table { runs: runs.iter().map(|info| Run::open(disk, *info)).collect(), ..Table::default() }
    }

    pub fn add(&mut self, key: Bytes, value: V) {
        let (bytes, before) = (key.len() + size_of::<(Bytes, V)>(), self.recent.len());
        self.recent.entry(key).or_default().combine(value);
        self.recent_bytes += bytes * (self.recent.len() - before);
    }

    pub fn get(&self, disk: &dyn Disk, key: &[u8]) -> V {
        let mut whole = self.recent.get(key).cloned().unwrap_or_default();
        self.runs.iter().filter_map(|run| run.get(disk, key)).for_each(|part| whole.combine(part));
        whole
    }

    /// The entries that start with `prefix` and are not below `from`.
    pub fn under<'a>(&'a self, disk: &'a dyn Disk, prefix: &[u8], from: &[u8]) -> Peekable<Source<'a, V>> {
        let from = prefix.max(from);
        let recent = self.recent.range::<[u8], _>((Bound::Included(from), Bound::Unbounded));
        let recent: Source<'a, V> = Box::new(recent.map(|(key, value)| (Bytes::from_slice(key), value.clone())));
        let stored = self.runs.iter().map(|run| Box::new(run.entries(disk, from)) as Source<'a, V>);
        let prefix = Bytes::from_slice(prefix);
        let entries = Entries::of(stored.chain([recent])).take_while(move |(key, _)| key.starts_with(&prefix));
        (Box::new(entries) as Source<'a, V>).peekable()
    }

    pub fn recent_bytes(&self) -> usize {
        self.recent_bytes
    }

    pub fn runs(&self) -> Vec<RunInfo> {
        self.runs.iter().map(|run| run.info).collect()
    }

    pub fn runs_in_use(&self) -> impl Iterator<Item = u64> {
        self.runs.iter().map(|run| run.info.id).chain(self.merges.values().map(|merge| merge.output.id()))
    }

    /// Writes what is in memory as a run. Nothing may be read until the write is on the disk.
    pub fn flush(&mut self, pen: &mut Pen<'_>) {
        let mut output = pen.start(self.recent.len() as u64);
        self.owed += self.recent.len() * self.runs.len().min(12);
        self.recent_bytes = 0;
        std::mem::take(&mut self.recent).into_iter().for_each(|entry| pen.write(&mut output, entry));
        self.runs.extend(output.finish(pen.staged));
    }

    /// Merges a slice, and says whether there was anything to do.
    /// Nothing may be read until the writes are on the disk.
    pub fn merge(&mut self, disk: &dyn Disk, pen: &mut Pen<'_>) -> bool {
        self.plan_merges(pen);
        let Some((class, mut merge)) = self.merges.pop_first() else {
            self.owed = 0;
            return false;
        };
        let slice = pen.slice.max(if pen.must_keep_up { self.owed / 8 } else { 0 });
        self.owed = self.owed.saturating_sub(slice);
        let inputs = self.runs.iter().filter(|run| merge.inputs.contains(&run.info.id));
        let mut entries = Entries::of(inputs.map(|run| Box::new(run.entries(disk, &merge.from)) as Source<'_, V>));
        entries.by_ref().take(slice).for_each(|entry| pen.write(&mut merge.output, entry));
        match entries.next() {
            Some((from, _)) => _ = self.merges.insert(class, Merge { from, ..merge }),
            None => {
                self.runs.retain(|run| !merge.inputs.contains(&run.info.id));
                self.runs.extend(merge.output.finish(pen.staged));
            }
        }
        true
    }

    fn plan_merges(&mut self, pen: &mut Pen<'_>) {
        let mut classes: BTreeMap<u32, Vec<RunInfo>> = BTreeMap::new();
        for run in &self.runs {
            classes.entry(run.info.entries.max(1).ilog(FAN_IN as u64)).or_default().push(run.info);
        }
        for (class, runs) in classes.into_iter().filter(|(_, runs)| runs.len() >= FAN_IN) {
            self.merges.entry(class).or_insert_with(|| Merge {
                inputs: runs.iter().map(|run| run.id).collect(),
                output: pen.start(runs.iter().map(|run| run.entries).sum()),
                from: Bytes::new(),
            });
        }
    }
}

impl Pen<'_> {
    fn start<V: Cell>(&mut self, most_entries: u64) -> RunWriter<V> {
        *self.next_run += 1;
        RunWriter::new(*self.next_run, most_entries)
    }

    fn write<V: Cell>(&mut self, output: &mut RunWriter<V>, (key, mut value): (Bytes, V)) {
        if value.prune(self.horizon_ms) {
            output.push(self.staged, key, value);
        }
    }
}

impl<'a, V: Cell> Entries<'a, V> {
    fn of(sources: impl Iterator<Item = Source<'a, V>>) -> Entries<'a, V> {
        let mut entries = Entries { sources: Vec::new() };
        sources.for_each(|source| entries.enqueue(source));
        entries
    }

    fn enqueue(&mut self, mut source: Source<'a, V>) {
        if let Some(entry) = source.next() {
            let place = self.sources.iter().rposition(|((key, _), _)| *key >= entry.0).map_or(0, |place| place + 1);
            self.sources.insert(place, (entry, source));
        }
    }
}

impl<V: Cell> Iterator for Entries<'_, V> {
    type Item = (Bytes, V);

    fn next(&mut self) -> Option<(Bytes, V)> {
        let ((key, mut whole), source) = self.sources.pop()?;
        self.enqueue(source);
        while let Some(((_, part), source)) = self.sources.pop_if(|((next, _), _)| *next == key) {
            whole.combine(part);
            self.enqueue(source);
        }
        Some((key, whole))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::MemoryDisk;
    use crate::meter::index::Sum;

    #[test]
    fn it_reads_like_a_plain_map_of_sums_and_leaves_no_unused_pages() {
        let (mut random, mut disk, mut next_run) = (fastrand::Rng::with_seed(1), MemoryDisk::default(), 0);
        let (mut table, mut plain) = (Table::<Sum>::default(), BTreeMap::<Bytes, Sum>::new());
        let mut eraser = Eraser::new(0);
        for round in 0..300 {
            let mut key = || (0..random.usize(1..6)).map(|_| random.u8(..5)).collect::<Bytes>();
            let probe = key();
            for (amount, key) in (-20..20).map(|amount| (Sum(amount % 3, 0), key())) {
                plain.entry(key.clone()).or_default().combine(amount);
                table.add(key, amount);
            }
            let mut staged = Staged::default();
            eraser.advance(&disk, &mut staged, table.runs_in_use().collect(), next_run, 50);
            let pen = &mut Pen {
                staged: &mut staged,
                next_run: &mut next_run,
                horizon_ms: 0,
                slice: 100,
                must_keep_up: true,
            };
            table.merge(&disk, pen);
            if round % 2 == 0 {
                table.flush(pen);
            }
            disk.apply(staged);
            let is_found = |(key, sum): &(Bytes, Sum)| !sum.is_zero() && key[0] == probe[0] && *key >= probe;
            let found: Vec<_> = table.under(&disk, &probe[..1], &probe).filter(is_found).collect();
            assert_eq!(found, plain.clone().into_iter().filter(is_found).collect::<Vec<_>>());
            assert_eq!(table.get(&disk, &probe), plain.get(&probe).copied().unwrap_or_default());
        }
        assert!(table.runs.len() < 16 && disk.0.len() < 80, "{} runs, {} pages", table.runs.len(), disk.0.len());
    }
}
