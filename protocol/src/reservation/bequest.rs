//! What a draining node hands on besides its share: what it has used, and its records.

use serde::{Deserialize, Serialize};

use super::desk::Record;
use crate::limiter::slot::Slot;
use crate::limiter::{Account, Limiter};
use crate::units::Tokens;
use crate::{NodeId, Now, Time};

/// About the size of one piece, which travels as one transfer.
const PIECE_BYTES: usize = 64 << 10;

/// One piece. Counters go first, so that a reservation never arrives ahead of its units.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bequest {
    counters: Vec<Usage>,
    /// Their deadlines count from zero, since clocks are never compared.
    records: Vec<Record>,
    bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Usage {
    account: Account,
    used: u64,
    reserved: u64,
    /// Negative for a debt.
    free: Tokens,
}

impl Bequest {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}

fn room_for(pieces: &mut Vec<Bequest>, bytes: usize) -> &mut Bequest {
    if pieces.last().is_none_or(|piece| piece.bytes >= PIECE_BYTES) {
        pieces.push(Bequest::default());
    }
    let piece = pieces.last_mut().expect("there is one by now");
    piece.bytes += bytes;
    piece
}

impl Usage {
    fn take_from(&self, slot: &mut Slot, heir: NodeId) {
        slot.add_unlogged(-(slot.settled() as i64));
        (slot.used, slot.tally_mut().reserved) = (0, 0);
        slot.note_sent(heir, Tokens::whole(self.used));
        slot.send(heir, self.free);
    }

    fn add_to(&self, slot: &mut Slot, donor: NodeId) {
        slot.send(donor, -(Tokens::whole(self.used) + self.free));
        let used = slot.take(self.used);
        let reserved = self.reserved.min(used);
        slot.tally_mut().reserved += reserved;
        slot.add_unlogged((used - reserved) as i64);
    }
}

impl Limiter {
    /// Gives up every record, all usage and debts, and the free units of a node that has no share to carry them.
    /// The caller holds the journal, and posts the pieces in the same batch.
    pub(crate) fn bequeath(&self, now: Now, heir: NodeId) -> Vec<Bequest> {
        let (mut desk, mut pieces) = (self.desk.lock(), Vec::new());
        for book in self.books.load().values().filter(|book| !book.terms().is_rate()) {
            for mut guard in book.each_shard() {
                let shard = &mut *guard;
                for slot in shard.table.slots.iter_mut() {
                    // Units of a key in debt go to a debtor only.
                    let is_stranded = shard.terms.own == 0 && slot.debtors().is_empty();
                    let free = if is_stranded { slot.balance } else { slot.free(&shard.terms).min(Tokens::ZERO) };
                    if slot.used > 0 || free != Tokens::ZERO {
                        let (account, used, reserved) = (slot.account(book.id), slot.used, slot.reserved());
                        let usage = Usage { account, used, reserved, free };
                        usage.take_from(slot, heir);
                        self.journal.append(|writes| slot.store(&shard.terms, writes));
                        room_for(&mut pieces, slot.key.as_bytes().len() + 48).counters.push(usage);
                    }
                }
            }
        }
        while let Some((mut record, bytes)) = desk.take_first() {
            self.journal.append(|writes| record.erase(writes));
            record.due = record.due.map(|due| Time(0) + (due - now.time));
            room_for(&mut pieces, bytes).records.push(record);
        }
        pieces
    }

    /// The caller holds the journal, and stores the receipt in the same batch.
    pub(crate) fn inherit(&self, now: Now, donor: NodeId, bequest: Bequest) {
        let mut desk = self.desk.lock();
        for usage in bequest.counters {
            self.change_counters(now.time, std::slice::from_ref(&usage.account), |counters, _| {
                counters.get(0).into_iter().for_each(|(slot, _)| usage.add_to(slot, donor));
            });
        }
        for mut record in bequest.records {
            // A heartbeat may have been missed on the way.
            let least = record.reservation().filter(|_| record.is_open()).map(|reservation| reservation.ttl);
            record.due = record.due.map(|due| now.time + (due - Time(0)).max(least.unwrap_or_default()));
            self.journal.append(|writes| desk.store(&record, writes));
        }
    }
}
