//! The ordered map on disk. No other module names sled.

use std::fs::File;
use std::io;
use std::path::Path;

use parking_lot::Mutex;
use quotamesh_protocol::disk::Change;

/// A flush rewrites each leaf that it touches, so leaves are small.
const LEAF_KEYS: usize = 64;
/// One tree for each space, so that a busy small record never shares a leaf with another space's large one.
pub const TREES: usize = 24;
const CACHE_BYTES: usize = 64 << 20;
/// Erasures of absent keys in a row, after which it is worth asking where the next key is.
const MISSES_BEFORE_SEEKING: usize = 16;
/// Kept apart from every space.
const MARK_KEY: &[u8] = b"mark";

type Tree = sled::Tree<LEAF_KEYS>;
pub type Stored = sled::InlineArray;

/// Reads from any thread. A sled handle serves one thread at a time.
pub struct Reader(Vec<Mutex<Tree>>);

/// The only handle that writes.
pub struct Writer {
    trees: Vec<Tree>,
    database: sled::Db<LEAF_KEYS>,
    has_changed: bool,
}

pub fn open(path: &Path) -> io::Result<(Reader, Writer)> {
    // With no timer at all, sled would flush whenever an iterator is dropped; so it gets one that never fires.
    let never = Some(usize::MAX);
    let config = sled::Config::new().path(path).cache_capacity_bytes(CACHE_BYTES).zstd_compression_level(1);
    let database = config.flush_every_ms(never).open()?;
    // sled cannot open without this file, and does not sync it.
    File::open(path.join("durability_cookie"))?.sync_all()?;
    let trees: Vec<Tree> = (0..TREES).map(|space| database.open_tree([space as u8])).collect::<Result<_, _>>()?;
    Ok((Reader(trees.iter().cloned().map(Mutex::new).collect()), Writer { trees, database, has_changed: false }))
}

pub fn tree_of(key: &[u8]) -> usize {
    key.first().map_or(0, |&space| usize::from(space).min(TREES - 1))
}

impl Writer {
    /// Takes keys in ascending order. Readers see them at once, and a crash may undo them until the next flush.
    pub fn apply(&mut self, changes: &[Change<'_>]) -> io::Result<()> {
        self.has_changed = true;
        // Not `apply_batch`, which never frees a leaf that it has emptied.
        for changes in changes.chunk_by(|one, next| tree_of(one.0) == tree_of(next.0)) {
            let (tree, mut misses) = (&self.trees[tree_of(changes[0].0)], 0);
            // A queue's records mostly come and go between two checkpoints, and leave long runs of idle erasures.
            let mut next_present: Option<Option<Stored>> = None;
            for &(key, value) in changes {
                if let Some(value) = value {
                    tree.insert(key, value)?;
                } else if next_present.as_ref().is_none_or(|next| next.as_deref().is_some_and(|next| next <= key)) {
                    misses = if tree.remove(key)?.is_some() { 0 } else { misses + 1 };
                    if misses == MISSES_BEFORE_SEEKING {
                        (next_present, misses) = (Some(tree.get_gt(key)?.map(|(next, _)| next)), 0);
                    }
                }
            }
        }
        Ok(())
    }

    pub fn mark(&self) -> io::Result<Option<Stored>> {
        self.database.get(MARK_KEY)
    }

    pub fn set_mark(&mut self, mark: &[u8]) -> io::Result<()> {
        self.database.insert(MARK_KEY, mark).map(drop)
    }

    /// Returns once all that is written would survive a loss of power.
    pub fn flush(&mut self) -> io::Result<()> {
        self.database.flush()?;
        self.database.check_error()
    }

    /// Ends it after an error. Closing a database that cannot flush would abort the process before it says why.
    pub fn abandon(self) {
        if self.has_changed {
            std::mem::forget(self);
        }
    }
}

impl Reader {
    pub fn get(&self, key: &[u8]) -> io::Result<Option<Stored>> {
        self.0[tree_of(key)].lock().get(key)
    }

    /// The records of one tree that are not below `from`.
    pub fn records(&self, tree: usize, from: &[u8]) -> impl Iterator<Item = io::Result<(Stored, Stored)>> {
        // Given an upper bound, sled would still walk every later leaf before it ended.
        let records = self.0[tree].lock().range(from..);
        records.enumerate().map(|(number, record)| {
            // An iterator tells the cache of its leaves 32 at a time, and those that it never tells of are never
            // evicted. A lasting handle does tell.
            if let (Ok((key, _)), 0) = (&record, number % (LEAF_KEYS / 4)) {
                self.get(key)?;
            }
            record
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commit(writer: &mut Writer, numbers: impl IntoIterator<Item = u32>, value: Option<&[u8]>) {
        let keys: Vec<_> = numbers.into_iter().map(|number| [&[1], &number.to_be_bytes()[..]].concat()).collect();
        writer.apply(&keys.iter().map(|key| (&key[..], value)).collect::<Vec<_>>()).unwrap();
        writer.flush().unwrap();
    }

    #[test]
    fn a_queue_that_is_erased_behind_a_reader_hides_no_lasting_key_and_leaves_no_leaves() {
        let directory = tempfile::tempdir().unwrap();
        let (reader, mut writer) = open(directory.path()).unwrap();
        commit(&mut writer, [0, u32::MAX], Some(&[1]));
        let writing = std::thread::spawn(move || {
            for round in 0..30 {
                commit(&mut writer, round * 500 + 1..round * 500 + 501, Some(&[]));
                // Most of these have gone already.
                commit(&mut writer, 1..round * 500 + 600, None);
            }
            writer.database.stats().cache
        });
        while !writing.is_finished() {
            assert_eq!(reader.records(1, &[]).filter(|record| *record.as_ref().unwrap().1 == [1]).count(), 2);
        }
        let stats = writing.join().unwrap();
        assert!(stats.tree_leaves_merged > 15_000 / LEAF_KEYS as u64, "{stats:?}");
        assert_eq!(reader.records(1, &[]).count(), 2);
    }
}
