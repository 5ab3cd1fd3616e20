//! The ordered map on disk. No other module names sled.

mod mending;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use quotamesh_protocol::disk::Change;

use self::mending::{COOKIE, METADATA};

/// A flush rewrites each leaf that it touches, so leaves are small.
const LEAF_KEYS: usize = 64;
/// One tree for each space, so that a busy small record never shares a leaf with another space's large one.
pub const TREES: usize = 24;
const CACHE_BYTES: usize = 64 << 20;
/// About what a leaf of small records takes in memory.
const LEAF_BYTES: usize = 4_096;
/// Opening takes time for each leaf. So that it stays rare, this many times the size of sled's list of leaves may be
/// pinned in any case: about a kilobyte a leaf.
const PINNED_FOR_METADATA: usize = 64;
/// A process that is being started holds a copy of the database's lock for a moment.
const REOPEN_PAUSE: Duration = Duration::from_millis(10);
const REOPEN_ATTEMPTS: usize = 1_000;
/// Records that a scan takes at a time, at most.
const MAX_FETCH: usize = 512;
/// Erasures of absent keys in a row, after which it is worth asking where the next key is.
const MISSES_BEFORE_SEEKING: usize = 16;
/// Kept apart from every space.
const MARK_KEY: &[u8] = b"mark";

type Tree = sled::Tree<LEAF_KEYS>;
pub type Stored = sled::InlineArray;

/// Reads from any thread. A sled handle serves one thread at a time. There are none after a failure to reopen.
#[derive(Clone)]
pub struct Reader(Arc<RwLock<Vec<Mutex<Tree>>>>);

/// The only handle that writes.
pub struct Writer {
    path: PathBuf,
    reader: Reader,
    trees: Vec<Tree>,
    database: sled::Db<LEAF_KEYS>,
    /// An estimate of the leaves that have been written since it was opened.
    pinned_bytes: usize,
}

pub fn open(path: &Path) -> io::Result<(Reader, Writer)> {
    let reader = Reader(Arc::default());
    let writer = Writer::open(path, reader.clone(), &mut reader.0.write())?;
    Ok((reader, writer))
}

pub fn tree_of(key: &[u8]) -> usize {
    key.first().map_or(0, |&space| usize::from(space).min(TREES - 1))
}

impl Writer {
    fn open(path: &Path, reader: Reader, handles: &mut Vec<Mutex<Tree>>) -> io::Result<Writer> {
        mending::mend(path)?;
        // With no timer at all, sled would flush whenever an iterator is dropped; so it gets one that never fires.
        let never = Some(usize::MAX);
        let config = sled::Config::new().path(path).cache_capacity_bytes(CACHE_BYTES).zstd_compression_level(1);
        let database = config.flush_every_ms(never).open()?;
        // sled cannot open without this file, and does not sync it.
        File::open(path.join(COOKIE))?.sync_all()?;
        let trees: Vec<Tree> = (0..TREES).map(|space| database.open_tree([space as u8])).collect::<Result<_, _>>()?;
        *handles = trees.iter().cloned().map(Mutex::new).collect();
        Ok(Writer { path: path.to_owned(), reader, trees, database, pinned_bytes: 0 })
    }

    /// sled never evicts a leaf that it has written, so its memory would grow to the size of the data. Past `most`
    /// bytes of those, this closes it and opens it again, while readers wait. All must have been flushed.
    pub fn unpin(self, most: usize) -> io::Result<Writer> {
        let metadata = fs::read_dir(self.path.join(METADATA))?.flatten();
        let metadata: u64 = metadata.filter_map(|file| Some(file.metadata().ok()?.len())).sum();
        if self.pinned_bytes <= most.max(metadata as usize * PINNED_FOR_METADATA) {
            return Ok(self);
        }
        let (path, reader, mark) = (self.path.clone(), self.reader.clone(), self.mark()?);
        let mut handles = reader.0.write();
        handles.clear();
        drop(self);
        let mut attempts = 1..REOPEN_ATTEMPTS;
        let writer = loop {
            match Writer::open(&path, reader.clone(), &mut handles) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && attempts.next().is_some() => {
                    std::thread::sleep(REOPEN_PAUSE);
                }
                opened => break opened?,
            }
        };
        if writer.mark()? != mark {
            handles.clear();
            return Err(io::Error::other("the database was changed while the node ran"));
        }
        Ok(writer)
    }

    /// Takes keys in ascending order. Readers see them at once, and a crash may undo them until the next flush.
    pub fn apply(&mut self, changes: &[Change<'_>]) -> io::Result<()> {
        self.pinned_bytes += changes.iter().filter_map(|(key, value)| Some(key.len() + (*value)?.len())).sum::<usize>();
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
        self.pinned_bytes += self.database.flush()?.objects_flushed as usize * LEAF_BYTES;
        self.database.check_error()
    }

    /// Ends it after an error. Closing a database that cannot flush would abort the process before it says why.
    pub fn abandon(self) {
        std::mem::forget(self);
    }
}

impl Reader {
    fn with_tree<T>(&self, tree: usize, read: impl FnOnce(&Mutex<Tree>) -> io::Result<T>) -> io::Result<T> {
        read(self.0.read().get(tree).ok_or_else(|| io::Error::other("the database could not be opened again"))?)
    }

    pub fn get(&self, key: &[u8]) -> io::Result<Option<Stored>> {
        self.with_tree(tree_of(key), |tree| tree.lock().get(key))
    }

    fn fetch(&self, tree: usize, from: &[u8], count: usize) -> io::Result<VecDeque<(Stored, Stored)>> {
        self.with_tree(tree, |tree| {
            // Given an upper bound, sled would still walk every later leaf before it ended.
            let records = tree.lock().range(from..);
            let records: VecDeque<_> = records.take(count).collect::<Result<_, _>>()?;
            // An iterator tells the cache of its leaves 32 at a time, and those that it never tells of are never
            // evicted. A lasting handle does tell.
            records.iter().step_by(LEAF_KEYS / 4).try_for_each(|(key, _)| tree.lock().get(key).map(drop))?;
            Ok(records)
        })
    }

    /// The records of one tree that are not below `from`. It holds nothing of sled's between two.
    pub fn records(&self, tree: usize, from: &[u8]) -> impl Iterator<Item = io::Result<(Stored, Stored)>> {
        let (mut from, mut count, mut fetched) = (Some(from.to_vec()), 2, VecDeque::new());
        std::iter::from_fn(move || {
            if fetched.is_empty() {
                fetched = match self.fetch(tree, &from.take()?, count) {
                    Ok(fetched) => fetched,
                    Err(error) => return Some(Err(error)),
                };
                from = fetched.get(count - 1).map(|(last, _)| [&last[..], &[0]].concat());
                count = MAX_FETCH.min(count * 8);
            }
            fetched.pop_front().map(Ok)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn commit(writer: &mut Writer, numbers: impl IntoIterator<Item = u32>, value: Option<&[u8]>) {
        let keys: Vec<_> = numbers.into_iter().map(|number| [&[1], &number.to_be_bytes()[..]].concat()).collect();
        writer.apply(&keys.iter().map(|key| (&key[..], value)).collect::<Vec<_>>()).unwrap();
        writer.flush().unwrap();
    }

    #[test]
    fn it_is_reopened_under_a_scan_once_enough_is_pinned_and_notices_another_database() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        let (reader, mut writer) = open(&path).unwrap();
        writer.set_mark(b"here").unwrap();
        commit(&mut writer, 0..1_000, Some(&[7; 1_000]));
        let mut records = reader.records(1, &[]).map(Result::unwrap);
        assert_eq!(records.by_ref().take(100).count(), 100);
        writer = writer.unpin(2 << 20).unwrap();
        assert!(writer.pinned_bytes > 1_000_000);
        writer = writer.unpin(0).unwrap();
        assert_eq!((writer.pinned_bytes, records.count()), (0, 900));

        commit(&mut writer, 0..1_000, Some(&[8; 1_000]));
        fs::rename(&path, directory.path().join("moved")).unwrap();
        fs::create_dir_all(path.join(METADATA)).unwrap();
        assert!(writer.unpin(0).err().unwrap().to_string().contains("was changed"));
        assert!(reader.get(&[1]).is_err());
    }

    #[test]
    fn it_keeps_its_data_after_a_crash_at_any_step_of_an_opening() {
        for steps in 0..=3 {
            let directory = tempfile::tempdir().unwrap();
            let (path, metadata) = (directory.path(), directory.path().join(METADATA));
            let files = || {
                let paths = fs::read_dir(&metadata).unwrap().map(|file| file.unwrap().path());
                paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect::<BTreeMap<_, _>>()
            };
            commit(&mut open(path).unwrap().1, 0..500, Some(&[1]));
            commit(&mut open(path).unwrap().1, 500..1_000, Some(&[1]));
            let before = files();
            drop(open(path).unwrap());
            // With its new snapshot in place, sled removes the old log, then the old snapshot, and starts a new log.
            let is = |kind, path: &Path| path.file_name().unwrap().to_str().unwrap().starts_with(kind);
            if steps < 3 {
                files().keys().filter(|path| is("log", path)).for_each(|path| fs::remove_file(path).unwrap());
            }
            for (path, bytes) in before {
                if (steps < 1 && is("log", &path)) || (steps < 2 && is("snapshot", &path)) {
                    fs::write(path, bytes).unwrap();
                }
            }
            for round in 1..=2 {
                let (reader, mut writer) = open(path).unwrap();
                assert_eq!(reader.records(1, &[]).count(), 1_000 * round, "after {steps} steps");
                assert_eq!(files().keys().filter(|path| is("snapshot", path)).count(), 1, "after {steps} steps");
                commit(&mut writer, 1_000..2_000, Some(&[2]));
            }
        }
    }

    #[test]
    fn it_opens_after_a_crash_in_its_very_first_opening() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(COOKIE), []).unwrap();
        assert_eq!(open(directory.path()).unwrap().0.records(1, &[]).count(), 0);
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
