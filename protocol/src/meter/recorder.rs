//! Writes events and audit records in the same batch as the change that they describe.

use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::{ControlFlow, Range};

use foldhash::quality::FixedState;
use hashbrown::{HashMap, HashTable};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::keys::Shelf;
use super::{Audit, Event, EventKind};
use crate::disk::{Disk, Space};
use crate::journal::Writes;

/// Label sets that one key's checks keep apart in an interval. Later ones keep only the key's own
/// labels, so that a new address in every request cannot fill the disk.
pub const MAX_LABEL_SETS: usize = 32;
/// Roll-ups held in memory, and the bytes that tell them apart. Reaching either ends the interval early.
const MAX_OPEN_ROLL_UPS: usize = 1 << 17;
const MAX_LIKENESS_BYTES: usize = 16 << 20;

/// Any thread calls it, inside [`Journal::append`](crate::journal::Journal::append).
///
/// Records go to an inbox on the disk, which the meter moves into this node's log.
pub struct Recorder(Mutex<Inbox>);

struct Inbox {
    next: u64,
    hasher: FixedState,
    open: Interval,
}

/// The running sums. It is all flat, since with many keys nearly every check begins one.
#[derive(Default)]
struct Interval {
    /// The hash of a likeness, and the place of its roll-up.
    index: HashTable<(u64, usize)>,
    roll_ups: Vec<RollUp>,
    likenesses: Vec<u8>,
    overages: Vec<u64>,
    /// By the hash of the counters. A collision only makes two keys share their bound.
    label_sets: HashMap<u64, usize, FixedState>,
}

/// What a sum has that the next event of its likeness does not bring along.
struct RollUp {
    likeness: Range<usize>,
    /// Where its counters' overages start.
    overages: usize,
    slot: u64,
    time_ms: i64,
    amount: i64,
    count: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Recorded<E = Event> {
    Event(E),
    Audit(Audit),
}

impl Recorder {
    /// `seed` keys the hash of labels, which clients choose.
    pub fn open(disk: &dyn Disk, seed: u64) -> Recorder {
        let (prefix, mut next) = (Shelf::Inbox.key(&[]), 0);
        disk.scan(&prefix, &prefix, &mut |key, _| {
            next = key.last_chunk().map_or(next, |slot| u64::from_be_bytes(*slot) + 1);
            ControlFlow::Continue(())
        });
        Recorder(Mutex::new(Inbox { next, hasher: FixedState::with_seed(seed), open: Interval::default() }))
    }

    /// A check without an id is added to its key's running sum, which is rewritten each time, so a
    /// crash loses no charge that was acknowledged.
    pub fn record(&self, writes: &mut Writes<'_>, event: Event) {
        let mut inbox = self.0.lock();
        if event.kind == EventKind::Check && event.id.is_none() {
            inbox.roll_up(writes, event);
        } else {
            writes.put(slot_key(inbox.take_slot()), &Recorded::Event(&event));
        }
    }

    pub fn audit(&self, writes: &mut Writes<'_>, audit: Audit) {
        writes.put(slot_key(self.0.lock().take_slot()), &Recorded::<Event>::Audit(audit.bounded()));
    }

    /// Ends the interval, and gives the slot below which nothing will change. Call it inside an append too.
    pub(super) fn close(&self) -> u64 {
        let mut inbox = self.0.lock();
        inbox.open.end();
        inbox.next
    }
}

impl Inbox {
    fn take_slot(&mut self) -> u64 {
        self.next += 1;
        self.next - 1
    }

    fn roll_up(&mut self, writes: &mut Writes<'_>, mut event: Event) {
        if self.open.roll_ups.len() >= MAX_OPEN_ROLL_UPS || self.open.likenesses.len() >= MAX_LIKENESS_BYTES {
            self.open.end();
        }
        let mut outcome = self.open.add(&self.hasher, &mut event);
        if outcome.is_err() && self.count_label_set(&event) > MAX_LABEL_SETS {
            let counters = &event.counters;
            event.labels.retain(|(_, value)| counters.iter().any(|counter| counter.key.values().any(|of| of == value)));
            outcome = self.open.add(&self.hasher, &mut event);
        }
        let slot = outcome.unwrap_or_else(|hash| {
            let slot = self.take_slot();
            self.open.begin(hash, slot, &event);
            slot
        });
        writes.put(slot_key(slot), &Recorded::Event(&event));
    }

    fn count_label_set(&mut self, event: &Event) -> usize {
        let mut hasher = self.hasher.build_hasher();
        event.counters.iter().for_each(|counter| (counter.limit.0, counter.key.as_bytes()).hash(&mut hasher));
        let label_sets = self.open.label_sets.entry(hasher.finish()).or_default();
        *label_sets += 1;
        *label_sets
    }
}

impl Interval {
    /// Keeps the room that it has, unless the interval used little of it.
    fn end(&mut self) {
        if self.roll_ups.len() < self.roll_ups.capacity() / 16 {
            *self = Interval::default();
        }
        self.index.clear();
        self.roll_ups.clear();
        self.likenesses.clear();
        self.overages.clear();
        self.label_sets.clear();
    }

    fn likenesses_end(&self) -> usize {
        self.roll_ups.last().map_or(0, |last| last.likeness.end)
    }

    /// Turns `event` into the new sum of its roll-up, and gives the slot. If there is none that it fits in, it gives
    /// the hash for [`begin`](Self::begin).
    fn add(&mut self, hasher: &FixedState, event: &mut Event) -> Result<u64, u64> {
        let start = self.likenesses_end();
        self.likenesses.truncate(start);
        event.write_likeness(&mut self.likenesses);
        let (likeness, hash) = (&self.likenesses[start..], hasher.hash_one(&self.likenesses[start..]));
        let is_alike = |&(other, place): &(u64, usize)| {
            other == hash && self.likenesses[self.roll_ups[place].likeness.clone()] == *likeness
        };
        let found = self.index.find_entry(hash, is_alike).map_err(|_| hash)?;
        let sum = &mut self.roll_ups[found.get().1];
        let Some(amount) = sum.amount.checked_add(event.amount) else {
            found.remove();
            return Err(hash);
        };
        (sum.amount, sum.count) = (amount, sum.count.saturating_add(event.count));
        (event.time_ms, event.amount, event.count) = (sum.time_ms, sum.amount, sum.count);
        for (counter, overage) in event.counters.iter_mut().zip(&mut self.overages[sum.overages..]) {
            *overage = overage.saturating_add(counter.overage);
            counter.overage = *overage;
        }
        Ok(sum.slot)
    }

    /// Starts a roll-up with the event that [`add`](Self::add) has just turned down.
    fn begin(&mut self, hash: u64, slot: u64, event: &Event) {
        let &Event { time_ms, amount, count, .. } = event;
        let (likeness, overages) = (self.likenesses_end()..self.likenesses.len(), self.overages.len());
        self.index.insert_unique(hash, (hash, self.roll_ups.len()), |(hash, _)| *hash);
        self.roll_ups.push(RollUp { likeness, overages, slot, time_ms, amount, count });
        self.overages.extend(event.counters.iter().map(|counter| counter.overage));
    }
}

pub(super) fn slot_key(slot: u64) -> [u8; 10] {
    let mut key = [Space::Meter as u8, Shelf::Inbox as u8, 0, 0, 0, 0, 0, 0, 0, 0];
    key[2..].copy_from_slice(&slot.to_be_bytes());
    key
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::disk::MemoryDisk;
    use crate::journal::Journal;
    use crate::meter::Counter;
    use crate::request::Charge;
    use crate::{Key, LimitId};

    #[test]
    fn the_inbox_adds_up_to_its_checks_in_few_records_even_past_the_largest_sum() {
        let (mut disk, mut random) = (MemoryDisk::default(), fastrand::Rng::with_seed(1));
        let (journal, recorder) = (Journal::open(&disk, Box::new(|| {})).unwrap(), Recorder::open(&disk, 1));
        let count = |totals: &mut BTreeMap<Key, [u128; 3]>, event: &Event| {
            let parts = [event.amount as u64, event.count, event.counters[0].overage];
            let total = totals.entry(event.counters[0].key.clone()).or_default();
            total.iter_mut().zip(parts).for_each(|(total, part)| *total += u128::from(part));
        };
        let (mut sent, mut stored) = (BTreeMap::new(), BTreeMap::new());
        for number in 0..6_000 {
            let (tenant, address) = (["a", "b", "c"][random.usize(..3)], random.u32(..100).to_string());
            let amount = if number % 200 == 0 { 1 << 62 } else { random.u64(..9) };
            let charge = Charge { resource: "it", labels: &[("tenant", tenant), ("address", &address)], amount };
            let mut event = Event::new(EventKind::Check, number, &charge);
            let (limit, key, overage) = (LimitId(1), Key::of([tenant]), random.u64(..3));
            let (window, name, included, price) = Default::default();
            event.counters.push(Counter { limit, key, window, overage, name, included, price });
            count(&mut sent, &event);
            journal.append(|writes| recorder.record(writes, event));
            if number == 3_000 {
                recorder.close();
            }
        }
        disk.apply(journal.take().unwrap().writes);
        let read = |_: &[u8], record| match record {
            Recorded::Event(event) => count(&mut stored, &event),
            Recorded::Audit(_) => unreachable!(),
        };
        (&disk as &dyn Disk).read_each(&Shelf::Inbox.key(&[]), read).unwrap();
        assert_eq!(stored, sent);
        assert!(disk.0.len() <= 2 * 3 * (MAX_LABEL_SETS + 1) + 30, "{} records", disk.0.len());
    }
}
