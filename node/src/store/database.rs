//! The ordered map on disk. No other module names sled.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::path::Path;

use parking_lot::Mutex;
use quotamesh_protocol::disk::{Disk, Visitor, Write};

/// A sync rewrites each leaf that it touches, so leaves are small.
const LEAF_KEYS: usize = 64;
/// One tree for each space, so that a busy small record never shares a leaf with another space's large one.
const TREES: usize = 24;
const CACHE_BYTES: usize = 128 << 20;

type Tree = sled::Tree<LEAF_KEYS>;

/// Reads from any thread. A sled handle serves one thread at a time.
pub struct Reader {
    trees: Vec<Mutex<Tree>>,
    on_failure: Box<dyn Fn(&io::Error) + Send + Sync>,
}

/// The only handle that writes.
pub struct Writer {
    trees: Vec<Tree>,
    database: sled::Db<LEAF_KEYS>,
}

pub fn open(path: &Path, on_failure: Box<dyn Fn(&io::Error) + Send + Sync>) -> io::Result<(Reader, Writer)> {
    // Only `Writer::commit` may flush, since a flush is what makes writes to several trees atomic. With no
    // timer at all, sled would flush whenever an iterator is dropped; so it gets one that never fires.
    let never = Some(usize::MAX);
    let config = sled::Config::new().path(path).cache_capacity_bytes(CACHE_BYTES).zstd_compression_level(1);
    let database = config.flush_every_ms(never).open()?;
    let trees: Vec<Tree> = (0..TREES).map(|space| database.open_tree([space as u8])).collect::<Result<_, _>>()?;
    let reader = Reader { trees: trees.iter().cloned().map(Mutex::new).collect(), on_failure };
    Ok((reader, Writer { trees, database }))
}

fn tree_of(key: &[u8]) -> usize {
    key.first().map_or(0, |&space| usize::from(space).min(TREES - 1))
}

impl Writer {
    /// Writes all or nothing, and returns once it would survive a loss of power.
    pub fn commit(&mut self, writes: Vec<Write>) -> io::Result<()> {
        let latest: BTreeMap<_, _> = writes.into_iter().map(|Write { key, value }| (key, value)).collect();
        for (key, value) in latest {
            // Not `apply_batch`, which never frees a leaf that it has emptied.
            let tree = &self.trees[tree_of(&key)];
            match value {
                Some(value) => tree.insert(key, value)?,
                None => tree.remove(key)?,
            };
        }
        self.database.flush()?;
        self.database.check_error()
    }
}

impl Reader {
    fn must<T>(&self, read: io::Result<T>) -> T {
        read.inspect_err(&self.on_failure).unwrap_or_else(|error| panic!("cannot read the data directory: {error}"))
    }
}

impl Disk for Reader {
    fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.must(self.trees[tree_of(key)].lock().get(key)).map(|value| value.to_vec())
    }

    fn scan(&self, prefix: &[u8], from: &[u8], visit: &mut Visitor<'_>) {
        let start = prefix.max(from);
        let last = if prefix.is_empty() { TREES - 1 } else { tree_of(prefix) };
        for tree in self.trees.iter().take(last + 1).skip(tree_of(start)) {
            // Given an upper bound, sled would still walk every later leaf before it ended.
            let records = tree.lock().range(start..);
            for record in records {
                let (key, value) = self.must(record);
                if !key.starts_with(prefix) || visit(&key, &value) == ControlFlow::Break(()) {
                    return;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use quotamesh_protocol::disk::MemoryDisk;

    use super::*;

    fn scanned(disk: &dyn Disk, prefix: &[u8], from: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
        let mut found = Vec::new();
        disk.scan(prefix, from, &mut |key, value| {
            found.push((key.to_vec(), value.to_vec()));
            ControlFlow::Continue(())
        });
        found
    }

    #[test]
    fn a_queue_that_is_erased_behind_a_reader_hides_no_lasting_key_and_leaves_no_leaves() {
        let directory = tempfile::tempdir().unwrap();
        let (reader, mut writer) = open(directory.path(), Box::new(|_| {})).unwrap();
        let write = |number: u32, value| Write { key: [&[1], &number.to_be_bytes()[..]].concat(), value };
        writer.commit([0, u32::MAX].map(|number| write(number, Some(vec![1]))).into()).unwrap();
        let writing = std::thread::spawn(move || {
            for round in 0..30 {
                let numbers = round * 500 + 1..round * 500 + 501;
                writer.commit(numbers.clone().map(|number| write(number, Some(vec![]))).collect()).unwrap();
                writer.commit(numbers.map(|number| write(number, None)).collect()).unwrap();
            }
            writer.database.stats().cache
        });
        while !writing.is_finished() {
            assert_eq!(scanned(&reader, &[1], &[]).iter().filter(|(_, value)| *value == [1]).count(), 2);
        }
        let stats = writing.join().unwrap();
        assert!(stats.tree_leaves_merged > 15_000 / LEAF_KEYS as u64, "{stats:?}");
    }

    #[test]
    fn it_reads_like_a_plain_ordered_map_across_reopening() {
        let directory = tempfile::tempdir().unwrap();
        let (mut random, mut plain) = (fastrand::Rng::with_seed(1), MemoryDisk::default());
        let key = |random: &mut fastrand::Rng| vec![random.u8(20..27), random.u8(..8), random.u8(..60)];
        for _ in 0..3 {
            let (reader, mut writer) = open(directory.path(), Box::new(|_| {})).unwrap();
            let writes: Vec<_> = (0..2_000)
                .map(|n| Write { key: key(&mut random), value: random.bool().then(|| vec![n as u8]) })
                .collect();
            plain.apply(writes.clone());
            writer.commit(writes).unwrap();
            for length in (0..=3).cycle().take(40) {
                let (prefix, from) = (key(&mut random), key(&mut random));
                assert_eq!(scanned(&reader, &prefix[..length], &from), scanned(&plain, &prefix[..length], &from));
                assert_eq!(reader.get(&from), plain.get(&from));
            }
        }
    }
}
