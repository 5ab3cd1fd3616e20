//! Writes events and audit records in the same batch as the change that they describe.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::keys::Shelf;
use super::{Audit, Event, EventKind};
use crate::disk::Disk;
use crate::journal::Writes;
use crate::{Key, LimitId};

/// Label sets that one key's checks keep apart in an interval. Later ones keep only the key's own
/// labels, so that a new address in every request cannot fill the disk.
pub const MAX_LABEL_SETS: usize = 32;
/// Roll-ups held in memory. Reaching it ends the interval early.
const MAX_OPEN_ROLL_UPS: usize = 1 << 16;

/// Any thread calls it, inside [`Journal::append`](crate::journal::Journal::append).
///
/// Records go to an inbox on the disk, which the meter moves into this node's log.
pub struct Recorder(Mutex<Inbox>);

#[derive(Default)]
struct Inbox {
    next: u64,
    /// By likeness: the slot that holds the running sum, and the sum.
    roll_ups: BTreeMap<Vec<u8>, (u64, Event)>,
    label_sets: BTreeMap<Vec<(LimitId, Key)>, usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Recorded<E = Event> {
    Event(E),
    Audit(Audit),
}

impl Recorder {
    pub fn open(disk: &dyn Disk) -> Recorder {
        let (prefix, mut next) = (Shelf::Inbox.key(&[]), 0);
        disk.scan(&prefix, &prefix, &mut |key, _| {
            next = key.last_chunk().map_or(next, |slot| u64::from_be_bytes(*slot) + 1);
            ControlFlow::Continue(())
        });
        Recorder(Mutex::new(Inbox { next, ..Inbox::default() }))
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
        inbox.end_interval();
        inbox.next
    }
}

impl Inbox {
    fn take_slot(&mut self) -> u64 {
        self.next += 1;
        self.next - 1
    }

    fn end_interval(&mut self) {
        self.roll_ups.clear();
        self.label_sets.clear();
    }

    fn roll_up(&mut self, writes: &mut Writes<'_>, mut event: Event) {
        if self.add(writes, &event) {
            return;
        }
        if self.roll_ups.len() >= MAX_OPEN_ROLL_UPS {
            self.end_interval();
        }
        let keys = event.counters.iter().map(|counter| (counter.limit, counter.key.clone())).collect();
        let label_sets = self.label_sets.entry(keys).or_default();
        *label_sets += 1;
        if *label_sets > MAX_LABEL_SETS {
            let counters = &event.counters;
            event.labels.retain(|(_, value)| counters.iter().any(|counter| counter.key.values().any(|of| of == value)));
            if self.add(writes, &event) {
                return;
            }
        }
        let slot = self.take_slot();
        writes.put(slot_key(slot), &Recorded::Event(&event));
        self.roll_ups.insert(event.likeness(), (slot, event));
    }

    fn add(&mut self, writes: &mut Writes<'_>, event: &Event) -> bool {
        let Some((slot, sum)) = self.roll_ups.get_mut(&event.likeness()) else { return false };
        let fits = sum.absorb(event);
        if fits {
            writes.put(slot_key(*slot), &Recorded::Event(&*sum));
        }
        fits
    }
}

pub(super) fn slot_key(slot: u64) -> Vec<u8> {
    Shelf::Inbox.key(&slot.to_be_bytes())
}
