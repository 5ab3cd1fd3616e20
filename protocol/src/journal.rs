//! The one queue of writes, and of everything that must wait for them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::Serialize;

use crate::codec::{self, DecodeError};
use crate::disk::{Changes, Disk, Space};

/// A count of writes since the data directory was made.
pub type Position = u64;

/// Tells a driver that there is work to poll. It is called under locks, so it only signals.
pub type Wake = Box<dyn Fn() + Send + Sync>;

/// Past this many unsynced writes, requests that would add to them are refused.
const MAX_BACKLOG: u64 = 1 << 20;

/// A batch starts with room for as much as the one before it held, up to this.
const MAX_RESERVED_BYTES: usize = 64 << 10;

/// Writes in one total order, of which a crash loses only a tail.
///
/// Any thread calls [`append`](Self::append). One writer loops: [`take`](Self::take), write the
/// batch atomically, sync, [`synced`](Self::synced).
pub struct Journal {
    queue: Mutex<Queue>,
    durable: AtomicU64,
    wake_writer: Wake,
}

#[derive(Default)]
struct Queue {
    writes: Changes,
    /// Those since a hold began, while it lasts.
    held: Option<Changes>,
    taken: Position,
    followers: VecDeque<(Position, Box<dyn FnOnce() + Send>)>,
}

/// Writes that reach the disk together or not at all.
pub struct Writes<'a>(&'a mut Changes);

pub struct Batch {
    pub writes: Changes,
    pub upto: Position,
}

impl Writes<'_> {
    pub fn put<T: Serialize + ?Sized>(&mut self, key: impl AsRef<[u8]>, value: &T) {
        self.0.put(key, value);
    }

    pub fn put_bytes(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.0.put_bytes(key, value);
    }

    pub fn erase(&mut self, key: impl AsRef<[u8]>) {
        self.0.erase(key);
    }

    /// Adds writes that were encoded outside the journal's lock.
    pub fn append(&mut self, changes: &Changes) {
        self.0.append(changes);
    }
}

impl Queue {
    fn end(&self) -> Position {
        self.taken + (self.writes.len() + self.held.as_ref().map_or(0, Changes::len)) as u64
    }
}

impl Journal {
    pub fn open(disk: &dyn Disk, wake_writer: Wake) -> Result<Journal, DecodeError> {
        let taken = codec::plausible(disk.read(&Space::Journal.key(&[]))?.unwrap_or(0), "the count of writes")?;
        Ok(Journal { queue: Mutex::new(Queue { taken, ..Queue::default() }), durable: taken.into(), wake_writer })
    }

    /// Runs `write` under the journal's lock, and gives the position that covers what it wrote.
    pub fn append(&self, write: impl FnOnce(&mut Writes<'_>)) -> Position {
        let mut queue = self.queue.lock();
        let Queue { writes, held, .. } = &mut *queue;
        let was_empty = writes.is_empty();
        write(&mut Writes(held.as_mut().unwrap_or(writes)));
        if was_empty && !writes.is_empty() {
            (self.wake_writer)();
        }
        queue.end()
    }

    /// Keeps everything that any thread appends during `step` in one batch. Only the thread that drives the
    /// mesh calls this. If `step` panics, none of it is ever written.
    pub(crate) fn atomically<T>(&self, step: impl FnOnce() -> T) -> T {
        assert!(self.queue.lock().held.replace(Changes::default()).is_none(), "steps do not nest");
        let outcome = step();
        let mut queue = self.queue.lock();
        let (held, was_empty) = (queue.held.take().unwrap_or_default(), queue.writes.is_empty());
        queue.writes.append(&held);
        if was_empty && !held.is_empty() {
            (self.wake_writer)();
        }
        outcome
    }

    /// Runs `follower` once `position` is durable: at once, or on the writer's thread.
    pub fn after(&self, position: Position, follower: impl FnOnce() + Send + 'static) {
        let mut queue = self.queue.lock();
        if position <= self.durable() {
            drop(queue);
            return follower();
        }
        let place = match queue.followers.back() {
            Some((last, _)) if *last > position => queue.followers.partition_point(|(earlier, _)| *earlier <= position),
            _ => queue.followers.len(),
        };
        queue.followers.insert(place, (position, Box::new(follower)));
    }

    /// The position that covers everything appended so far.
    pub fn end(&self) -> Position {
        self.queue.lock().end()
    }

    pub fn durable(&self) -> Position {
        self.durable.load(Ordering::Acquire)
    }

    /// How many followers have yet to run.
    pub fn waiting(&self) -> usize {
        self.queue.lock().followers.len()
    }

    pub fn is_backlogged(&self) -> bool {
        self.end().saturating_sub(self.durable()) > MAX_BACKLOG
    }

    /// The next batch. Where it writes a key twice, the later write stands.
    pub fn take(&self) -> Option<Batch> {
        let mut queue = self.queue.lock();
        if queue.writes.is_empty() {
            return None;
        }
        let next = Changes::with_capacity(queue.writes.as_bytes().len().min(MAX_RESERVED_BYTES));
        let mut writes = std::mem::replace(&mut queue.writes, next);
        queue.taken += writes.len() as u64;
        writes.put([Space::Journal as u8], &queue.taken);
        Some(Batch { writes, upto: queue.taken })
    }

    pub fn synced(&self, upto: Position) {
        let mut queue = self.queue.lock();
        self.durable.fetch_max(upto, Ordering::Release);
        let count = queue.followers.partition_point(|(position, _)| *position <= upto);
        let ready: Vec<_> = queue.followers.drain(..count).collect();
        drop(queue);
        ready.into_iter().for_each(|(_, follower)| follower());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::disk::MemoryDisk;

    #[test]
    fn a_held_step_is_never_split_and_its_follower_waits_for_the_sync() {
        let journal = Journal::open(&MemoryDisk::default(), Box::new(|| {})).unwrap();
        let (sender, ran) = mpsc::channel();
        journal.append(|writes| writes.erase(vec![99]));
        journal.atomically(|| {
            let position = journal.append(|writes| writes.erase(vec![100]));
            journal.after(position, move || sender.send(()).unwrap());
            journal.synced(journal.take().unwrap().upto);
            assert!(journal.take().is_none() && ran.try_recv().is_err());
        });
        journal.synced(journal.take().unwrap().upto);
        assert!(ran.try_recv().is_ok());
    }
}
