//! Raft's vote and log: written through the journal, and read from a copy in memory.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogState, RaftLogReader};
use parking_lot::Mutex;
use quotamesh_protocol::codec::{self, DecodeError};
use quotamesh_protocol::disk::{Disk, Space};

use super::Types;
use crate::store::Store;

/// One append carries no more than this, or else one entry.
const BYTES_IN_AN_APPEND: usize = 256 << 10;

/// The second byte of each of Raft's stored keys.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Record {
    Vote = 0,
    Purged = 1,
    Applied = 2,
    Entry = 3,
}

impl Record {
    pub fn key(self) -> Vec<u8> {
        Space::Raft.key(&[&[self as u8]])
    }
}

fn entry_key(index: u64) -> Vec<u8> {
    [&Record::Entry.key()[..], &index.to_be_bytes()].concat()
}

#[derive(Clone)]
pub struct Log {
    store: Arc<Store>,
    state: Arc<Mutex<State>>,
}

struct State {
    vote: Option<VoteOf<Types>>,
    purged: Option<LogIdOf<Types>>,
    /// Snapshots keep this short.
    entries: BTreeMap<u64, Stored>,
}

struct Stored {
    id: LogIdOf<Types>,
    bytes: Arc<[u8]>,
}

impl Stored {
    fn of(entry: &EntryOf<Types>) -> Stored {
        Stored { id: entry.log_id, bytes: codec::encode(entry).into() }
    }
}

impl Log {
    pub fn open(store: Arc<Store>) -> Result<Log, DecodeError> {
        let disk: &dyn Disk = store.disk();
        let mut entries = BTreeMap::new();
        disk.read_each(&Record::Entry.key(), |_, entry: EntryOf<Types>| {
            entries.insert(entry.log_id.index, Stored::of(&entry));
        })?;
        let state = State { vote: disk.read(&Record::Vote.key())?, purged: disk.read(&Record::Purged.key())?, entries };
        Ok(Log { store, state: Arc::new(Mutex::new(state)) })
    }

    fn read(&self, range: impl RangeBounds<u64>, mut room: usize) -> io::Result<Vec<EntryOf<Types>>> {
        let mut found = Vec::new();
        for (_, stored) in self.state.lock().entries.iter().filter(|(index, _)| range.contains(index)) {
            if stored.bytes.len() > room && !found.is_empty() {
                break;
            }
            room = room.saturating_sub(stored.bytes.len());
            found.push(stored.bytes.clone());
        }
        found.iter().map(|bytes| codec::decode(bytes).map_err(io::Error::other)).collect()
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        self.read(range, usize::MAX)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        self.read(start..end, BYTES_IN_AN_APPEND)
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.state.lock().vote)
    }
}

/// The journal keeps writes in order, so a truncation or purge need not be waited for: whatever
/// depends on it is written later.
impl RaftLogStorage<Types> for Log {
    type LogReader = Log;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.state.lock();
        let last = state.entries.last_key_value().map(|(_, stored)| stored.id);
        Ok(LogState { last_purged_log_id: state.purged, last_log_id: last.or(state.purged) })
    }

    async fn get_log_reader(&mut self) -> Log {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.state.lock().vote = Some(*vote);
        self.store.synced(self.store.journal.append(|writes| writes.put(Record::Vote.key(), vote))).await;
        Ok(())
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
    {
        let entries: Vec<Stored> = entries.into_iter().map(|entry| Stored::of(&entry)).collect();
        let position = self.store.journal.append(|writes| {
            entries.iter().for_each(|stored| writes.put_bytes(entry_key(stored.id.index), &stored.bytes));
        });
        self.state.lock().entries.extend(entries.into_iter().map(|stored| (stored.id.index, stored)));
        self.store.journal.after(position, move || callback.io_completed(Ok(())));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        let gone = self.state.lock().entries.split_off(&last.map_or(0, |last| last.index + 1));
        self.store.journal.append(|writes| gone.keys().for_each(|index| writes.erase(entry_key(*index))));
        Ok(())
    }

    async fn purge(&mut self, upto: LogIdOf<Types>) -> io::Result<()> {
        let mut state = self.state.lock();
        state.purged = Some(upto);
        self.store.journal.append(|writes| {
            writes.put(Record::Purged.key(), &upto);
            state.entries.extract_if(..=upto.index, |_, _| true).for_each(|(index, _)| writes.erase(entry_key(index)));
        });
        Ok(())
    }
}
