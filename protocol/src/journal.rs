//! The one queue of writes, and of everything that must wait for them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::Serialize;

use crate::codec::{self, DecodeError};
use crate::disk::{Disk, Space, Write};

/// A count of writes since the data directory was made.
pub type Position = u64;

/// Tells a driver that there is work to poll. It is called under locks, so it only signals.
pub type Wake = Box<dyn Fn() + Send + Sync>;

/// Past this many unsynced writes, requests that would add to them are refused.
const MAX_BACKLOG: u64 = 1 << 20;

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
    writes: Vec<Write>,
    taken: Position,
    /// While held, how many of `writes` came before the hold.
    held_at: Option<usize>,
    followers: VecDeque<(Position, Box<dyn FnOnce() + Send>)>,
}

/// Writes that reach the disk together or not at all.
pub struct Writes<'a>(&'a mut Vec<Write>);

pub struct Batch {
    pub writes: Vec<Write>,
    pub upto: Position,
}

impl Writes<'_> {
    pub fn put<T: Serialize + ?Sized>(&mut self, key: Vec<u8>, value: &T) {
        self.put_bytes(key, codec::encode(value));
    }

    pub fn put_bytes(&mut self, key: Vec<u8>, value: Vec<u8>) {
        self.0.push(Write { key, value: Some(value) });
    }

    pub fn erase(&mut self, key: Vec<u8>) {
        self.0.push(Write { key, value: None });
    }
}

impl Queue {
    fn end(&self) -> Position {
        self.taken + self.writes.len() as u64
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
        let was_empty = queue.writes.is_empty();
        write(&mut Writes(&mut queue.writes));
        if was_empty && !queue.writes.is_empty() && queue.held_at.is_none() {
            (self.wake_writer)();
        }
        queue.end()
    }

    /// Keeps everything that any thread appends during `step` in one batch. Only the thread that drives the
    /// mesh calls this. If `step` panics, none of it is ever written.
    pub(crate) fn atomically<T>(&self, step: impl FnOnce() -> T) -> T {
        let mut queue = self.queue.lock();
        assert!(queue.held_at.is_none(), "steps do not nest");
        queue.held_at = Some(queue.writes.len());
        drop(queue);
        let outcome = step();
        let mut queue = self.queue.lock();
        queue.held_at = None;
        if !queue.writes.is_empty() {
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
        let place = queue.followers.partition_point(|(earlier, _)| *earlier <= position);
        queue.followers.insert(place, (position, Box::new(follower)));
    }

    /// The position that covers everything appended so far.
    pub fn end(&self) -> Position {
        self.queue.lock().end()
    }

    pub fn durable(&self) -> Position {
        self.durable.load(Ordering::Acquire)
    }

    pub fn is_backlogged(&self) -> bool {
        self.end().saturating_sub(self.durable()) > MAX_BACKLOG
    }

    /// The next batch. Where it writes a key twice, the later write stands.
    pub fn take(&self) -> Option<Batch> {
        let mut queue = self.queue.lock();
        let count = queue.held_at.unwrap_or(queue.writes.len());
        if count == 0 {
            return None;
        }
        let held = queue.writes.split_off(count);
        let mut writes = std::mem::replace(&mut queue.writes, held);
        queue.held_at = queue.held_at.map(|_| 0);
        queue.taken += count as u64;
        Writes(&mut writes).put(Space::Journal.key(&[]), &queue.taken);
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
