//! Books on disk: a record for each durable key, and the volatile balances that a clean stop saves.

use serde::{Deserialize, Serialize};

use super::book::{Book, Shard};
use super::counter::Forgotten;
use super::slot::Slot;
use super::tally::Tally;
use super::terms::{Idle, Terms};
use crate::codec::DecodeError;
use crate::disk::{Disk, Space};
use crate::journal::{Journal, Position, Writes};
use crate::units::Tokens;
use crate::{Key, LimitId, NodeId, Time};

const IDLE: u8 = 0;
const FORGOTTEN: u8 = 1;
const SAVED: u8 = 2;

/// A key as a restart finds it, when all loans have ended.
#[derive(Serialize, Deserialize)]
enum Record {
    /// `earning_since` is absent if part of the rate was lent: then nothing is earned until the restart.
    Bucket {
        balance: Tokens,
        earning_since: Option<Time>,
        emergency: Tokens,
    },
    Counter {
        balance: Tokens,
        used: u64,
        debtors: Vec<NodeId>,
        tally: Option<Box<Tally>>,
    },
}

fn book_key(limit: LimitId, part: u8, rest: &[u8]) -> Vec<u8> {
    Space::Books.key(&[&[part], &limit.0.to_be_bytes(), rest])
}

fn slot_key(limit: LimitId, slot: &Slot) -> Vec<u8> {
    Space::Balances.key(&[&limit.0.to_be_bytes(), &slot.window.to_be_bytes(), slot.key.as_bytes()])
}

impl Record {
    fn of(slot: &Slot, terms: &Terms) -> Record {
        if !terms.is_rate() {
            let (debtors, tally) = (slot.debtors().to_vec(), slot.tally().cloned().map(Box::new));
            return Record::Counter { balance: slot.balance, used: slot.used, debtors, tally };
        }
        let unlent = slot.unlent(terms);
        Record::Bucket {
            balance: slot.balance.min(terms.rule(slot).capacity(unlent.capacity)),
            earning_since: (unlent.rate == terms.own && unlent.capacity == terms.own).then_some(slot.updated),
            emergency: slot.emergency(),
        }
    }

    fn restore(self, slot: &mut Slot, now: Time) {
        match self {
            Record::Bucket { balance, earning_since, emergency } => {
                (slot.balance, slot.updated, slot.extra_mut().emergency) =
                    (balance, earning_since.unwrap_or(now), emergency);
            }
            Record::Counter { balance, used, debtors, tally } => {
                slot.extra_mut().tally = tally;
                (slot.balance, slot.used, slot.extra_mut().debtors) = (balance, used, debtors)
            }
        }
        slot.tidy();
    }
}

impl Slot {
    /// Whether the disk should hold a record of this key.
    pub fn is_recorded(&self, terms: &Terms) -> bool {
        terms.is_durable(self) || self.emergency() > Tokens::ZERO
    }

    /// Brings the key's record up to date, which may be to erase it.
    pub fn store(&mut self, terms: &Terms, writes: &mut Writes<'_>) {
        if !self.is_recorded(terms) {
            return self.erase(terms.active.id, writes);
        }
        self.on_disk = true;
        writes.put(slot_key(terms.active.id, self), &Record::of(self, terms));
    }

    pub fn erase(&mut self, limit: LimitId, writes: &mut Writes<'_>) {
        if std::mem::take(&mut self.on_disk) {
            writes.erase(slot_key(limit, self));
        }
    }
}

impl Terms {
    pub fn store_idle(&self, journal: &Journal) -> Position {
        journal.append(|writes| writes.put(book_key(self.active.id, IDLE, &[]), &self.idle))
    }

    pub fn load_idle(&mut self, disk: &dyn Disk) -> Result<(), DecodeError> {
        let fits = |idle: &Idle| idle.balances.len() == self.rules.len();
        let idle = disk.read(&book_key(self.active.id, IDLE, &[]))?.filter(fits);
        self.idle = idle.ok_or_else(|| DecodeError(format!("the idle buckets of {:?} are missing", self.name)))?;
        Ok(())
    }
}

impl Book {
    pub fn change_forgotten(&self, journal: &Journal, change: impl FnOnce(&mut Forgotten)) {
        let mut forgotten = self.forgotten.lock();
        let before = forgotten.clone();
        change(&mut forgotten);
        if *forgotten != before {
            journal.append(|writes| writes.put(book_key(self.id, FORGOTTEN, &[]), &*forgotten));
        }
    }

    /// Reads the keys back, and erases the saved balances so that they are never used twice.
    pub fn load(&self, disk: &dyn Disk, journal: &Journal, now: Time) -> Result<(), DecodeError> {
        let restore = |key: Key, window: u32, record: Record, on_disk: bool| {
            self.with_slot(&key, window, now, |slot, terms| {
                if terms.is_rate() {
                    terms.classify(slot);
                }
                slot.on_disk |= on_disk;
                record.restore(slot, now);
            });
        };
        disk.read_each(&Space::Balances.key(&[&self.id.0.to_be_bytes()]), |rest, record| {
            if let Some((window, key)) = rest.split_first_chunk() {
                restore(Key::from_bytes(key), u32::from_be_bytes(*window), record, true);
            }
        })?;
        disk.read_each(&book_key(self.id, SAVED, &[]), |chunk, records: Vec<(Key, Record)>| {
            journal.append(|writes| writes.erase(book_key(self.id, SAVED, chunk)));
            records.into_iter().for_each(|(key, record)| restore(key, 0, record, false));
        })?;
        *self.forgotten.lock() = disk.read(&book_key(self.id, FORGOTTEN, &[]))?.unwrap_or_default();
        Ok(())
    }

    /// Closes the book and saves its volatile balances.
    pub fn save(&self, journal: &Journal, now: Time) {
        let mut chunks: u32 = 0;
        for mut shard in self.each_shard() {
            shard.closed = true;
            let Shard { terms, table, arrears, .. } = &mut *shard;
            for slots in table.slots.blocks_mut().filter(|_| terms.is_rate()) {
                for slot in slots.iter_mut() {
                    arrears.catch_up(slot);
                    slot.refill(terms, now);
                }
                let volatile = slots.iter().filter(|slot| !terms.is_durable(slot));
                let records: Vec<_> = volatile.map(|slot| (&slot.key, Record::of(slot, terms))).collect();
                chunks += 1;
                journal.append(|writes| writes.put(book_key(self.id, SAVED, &chunks.to_be_bytes()), &records));
            }
        }
    }

    /// Closes the book of a limit that is gone for good, and erases it.
    pub fn discard(&self, journal: &Journal) {
        for mut shard in self.each_shard() {
            shard.closed = true;
            journal.append(|writes| shard.table.slots.iter_mut().for_each(|slot| slot.erase(self.id, writes)));
        }
        journal
            .append(|writes| [IDLE, FORGOTTEN].into_iter().for_each(|part| writes.erase(book_key(self.id, part, &[]))));
    }
}

/// Erases the books that a crash kept from being discarded.
pub(crate) fn erase_orphans(
    disk: &dyn Disk,
    journal: &Journal,
    is_known: impl Fn(LimitId) -> bool,
) -> Result<(), DecodeError> {
    let mut orphans = Vec::new();
    disk.read_each(&Space::Books.key(&[&[IDLE]]), |id, _: Idle| {
        orphans.extend(id.try_into().map(|id| LimitId(u32::from_be_bytes(id))).into_iter().filter(|id| !is_known(*id)));
    })?;
    for id in orphans {
        for prefix in
            [Space::Balances.key(&[&id.0.to_be_bytes()]), book_key(id, FORGOTTEN, &[]), book_key(id, IDLE, &[])]
        {
            disk.scan(&prefix, &prefix, &mut |key, _| {
                journal.append(|writes| writes.erase(key));
                std::ops::ControlFlow::Continue(())
            });
        }
    }
    Ok(())
}
