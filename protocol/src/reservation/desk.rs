//! The records of one node, with the indexes that keep every look-up logarithmic.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};

use super::adjust::Receipt;
use super::{Hold, Reservation, ReservationId, State};
use crate::codec::{self, DecodeError};
use crate::disk::{Disk, Space};
use crate::journal::Writes;
use crate::limiter::turns::{Shares, Tenant};
use crate::request::Decision;
use crate::{NodeId, Now, Time};

/// Memory for the reservations that hold something: about three million. Past it, new ones are refused.
const MAX_LIVE_BYTES: usize = 2 << 30;
/// Memory for the records that only remember an id. Past it, the tenant with the most forgets its next early.
const MAX_ENDED_BYTES: usize = 256 << 20;
/// What a record costs in the indexes, and each of its labels and resources.
const RECORD_OVERHEAD: usize = 240;
const TAG_OVERHEAD: usize = 48;
/// Most records encode to less.
const USUAL_RECORD_BYTES: usize = 384;

/// A run's records are numbered from its incarnation times this, so no crash makes a number come twice.
const NUMBERS_IN_A_RUN: u64 = 1 << 40;

pub(crate) type Digest = [u8; 16];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub id: ReservationId,
    /// What a repeat is known by, and what it must also have to be the same request.
    pub identity: Digest,
    pub content: Digest,
    pub tenant: Tenant,
    /// When an open reservation expires, or an ended record is forgotten. Never, for a held allocation.
    pub due: Option<Time>,
    /// False for a check that wrote nothing else.
    pub is_stored: bool,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Body {
    Check(Decision),
    Reservation(Decision, Reservation, Vec<Hold>),
    Release,
    Adjustment(Receipt),
}

/// Something that reservations are listed by.
#[derive(Hash)]
pub(super) enum Tag<'a> {
    Any,
    Resource(&'a str),
    Label(&'a str, &'a str),
}

/// A record's key and value on disk.
pub(crate) type Stored = (Vec<u8>, Vec<u8>);

#[derive(Default)]
pub(crate) struct Desk {
    last: ReservationId,
    /// Encoded, which takes a fraction of the memory.
    records: BTreeMap<ReservationId, Box<[u8]>>,
    /// By the first half of the identity's digest, which makes the index smaller and quicker.
    by_identity: BTreeSet<(u64, ReservationId)>,
    by_due: BTreeSet<(Time, ReservationId)>,
    by_tag: BTreeSet<(u64, State, ReservationId)>,
    ended_by_tenant: BTreeSet<(Tenant, Time, ReservationId)>,
    /// Tenants by the size of their ended records.
    heaviest: BTreeSet<(usize, Tenant)>,
    live: Shares,
    ended: Shares,
    live_count: usize,
    /// When the mesh will look at the desk without being woken.
    alarm: Option<Time>,
}

fn stored_key(id: ReservationId) -> Vec<u8> {
    Space::Reservations.key(&[&id.node.0.to_be_bytes(), &id.number.to_be_bytes()])
}

fn decode(bytes: &[u8]) -> Record {
    codec::decode(bytes).expect("it was encoded here")
}

fn half(identity: Digest) -> u64 {
    (u128::from_be_bytes(identity) >> 64) as u64
}

fn toggle<T: Ord>(set: &mut BTreeSet<T>, member: T, is_added: bool) {
    _ = if is_added { set.insert(member) } else { set.remove(&member) };
}

impl Tag<'_> {
    pub fn hashed(&self) -> u64 {
        FixedState::with_seed(0).hash_one(self)
    }
}

impl Record {
    pub fn reservation(&self) -> Option<&Reservation> {
        if let Body::Reservation(_, reservation, _) = &self.body { Some(reservation) } else { None }
    }

    pub fn is_open(&self) -> bool {
        self.reservation().is_some_and(|reservation| reservation.state == State::Open)
    }

    pub fn erase(&self, writes: &mut Writes<'_>) {
        if self.is_stored {
            writes.erase(stored_key(self.id));
        }
    }
}

impl Desk {
    /// Reads the records back. A heartbeat may have been missed meanwhile, so each open one gets its whole ttl.
    pub fn load(&mut self, disk: &dyn Disk, node: NodeId, incarnation: u64, now: Now) -> Result<(), DecodeError> {
        self.last = ReservationId { node, number: incarnation.wrapping_mul(NUMBERS_IN_A_RUN) };
        disk.read_each(&Space::Reservations.key(&[]), |_, mut record: Record| {
            if let Some(reservation) = record.reservation().filter(|_| record.is_open()) {
                record.due = record.due.max(Some(now.time + reservation.ttl));
            }
            self.add(&record);
        })
    }

    pub fn next_id(&mut self) -> ReservationId {
        self.last.number += 1;
        self.last
    }

    pub fn get(&self, id: ReservationId) -> Option<Record> {
        self.records.get(&id).map(|bytes| decode(bytes))
    }

    /// There is more than one only after members have changed.
    pub fn find(&self, identity: Digest) -> impl Iterator<Item = Record> {
        let from_there = self.by_identity.range((half(identity), ReservationId::default())..);
        let alike = from_there.take_while(move |(other, _)| *other == half(identity));
        alike.filter_map(|(_, id)| self.get(*id)).filter(move |record| record.identity == identity)
    }

    /// Adds or replaces a record, and gives what the disk must be told, if anything.
    pub fn put(&mut self, record: &Record) -> Option<Stored> {
        self.take(record.id);
        self.add(record)
    }

    /// The same for a record whose id is new.
    pub fn add(&mut self, record: &Record) -> Option<Stored> {
        let mut bytes = Vec::with_capacity(USUAL_RECORD_BYTES);
        codec::encode_onto(&mut bytes, record);
        self.index(record, bytes.len(), true);
        self.records.insert(record.id, bytes.as_slice().into());
        record.is_stored.then(|| (stored_key(record.id), bytes))
    }

    pub fn store(&mut self, record: &Record, writes: &mut Writes<'_>) {
        self.put(record).into_iter().for_each(|(key, value)| writes.put_bytes(key, value));
    }

    pub fn take(&mut self, id: ReservationId) -> Option<Record> {
        let bytes = self.records.remove(&id)?;
        let record = decode(&bytes);
        self.index(&record, bytes.len(), false);
        Some(record)
    }

    pub fn take_first(&mut self) -> Option<(Record, usize)> {
        let (&id, bytes) = self.records.first_key_value()?;
        let size = bytes.len();
        Some((self.take(id)?, size))
    }

    fn index(&mut self, record: &Record, encoded: usize, is_added: bool) {
        let &Record { id, tenant, .. } = record;
        let mut size = encoded + RECORD_OVERHEAD;
        toggle(&mut self.by_identity, (half(record.identity), id), is_added);
        record.due.into_iter().for_each(|due| toggle(&mut self.by_due, (due, id), is_added));
        if let Some(reservation) = record.reservation() {
            let labels = reservation.labels.iter().map(|(name, value)| Tag::Label(name, value));
            let resources = reservation.lines.iter().map(|line| Tag::Resource(&line.resource));
            for tag in labels.chain(resources).chain([Tag::Any]) {
                toggle(&mut self.by_tag, (tag.hashed(), reservation.state, id), is_added);
                size += TAG_OVERHEAD;
            }
        }
        let count = if is_added { Shares::add } else { Shares::remove };
        let Some(forgotten_at) = record.due.filter(|_| !record.is_open()) else {
            self.live_count = if is_added { self.live_count + 1 } else { self.live_count - 1 };
            return count(&mut self.live, tenant, size);
        };
        toggle(&mut self.ended_by_tenant, (tenant, forgotten_at, id), is_added);
        self.heaviest.remove(&(self.ended.of(tenant), tenant));
        count(&mut self.ended, tenant, size);
        self.heaviest.extend(Some((self.ended.of(tenant), tenant)).filter(|(size, _)| *size > 0));
    }

    pub fn has_room(&self, tenant: Tenant) -> bool {
        self.live.has_room(tenant, MAX_LIVE_BYTES)
    }

    /// Reservations that hold something, and all other records.
    pub fn counts(&self) -> (usize, usize) {
        (self.live_count, self.records.len() - self.live_count)
    }

    /// The record that must be expired or forgotten next, and when.
    pub fn next_due(&self) -> Option<(Time, ReservationId)> {
        self.surplus(MAX_ENDED_BYTES).map(|id| (Time(0), id)).or(self.by_due.first().copied())
    }

    /// Gives the time at which the desk next needs the mesh.
    pub fn set_alarm(&mut self) -> Option<Time> {
        self.alarm = self.next_due().map(|(due, _)| due);
        self.alarm
    }

    /// Whether the mesh must be woken, because something now falls due before its alarm.
    pub fn outruns_alarm(&mut self) -> bool {
        let is_earlier = self.next_due().is_some_and(|(due, _)| self.alarm.is_none_or(|alarm| due < alarm));
        is_earlier && self.set_alarm().is_some()
    }

    fn surplus(&self, most: usize) -> Option<ReservationId> {
        let (_, tenant) = *self.heaviest.last().filter(|_| self.ended.total > most)?;
        self.ended_by_tenant.range((tenant, Time(0), ReservationId::default())..).next().map(|(.., id)| *id)
    }

    /// The first reservation from `from` on that has the tag and one of the states.
    pub fn seek(&self, tag: u64, states: &[State], from: ReservationId) -> Option<ReservationId> {
        let first = |state: &State| {
            let (found_tag, found_state, id) = self.by_tag.range((tag, *state, from)..).next()?;
            ((*found_tag, found_state) == (tag, state)).then_some(*id)
        };
        states.iter().filter_map(first).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_desk_forgets_the_oldest_id_of_the_tenant_that_filled_it() {
        let mut desk = Desk::default();
        let tenants = ["quiet"].into_iter().chain(["hot"; 50]);
        for (moment, tenant) in (0..).zip(tenants) {
            let (id, tenant, due) = (desk.next_id(), Tenant::named(tenant), Some(Time(moment)));
            let (identity, content) = Default::default();
            desk.put(&Record { id, identity, content, tenant, due, is_stored: false, body: Body::Release });
        }
        while let Some(id) = desk.surplus(10 * RECORD_OVERHEAD) {
            desk.take(id);
        }
        let numbers: Vec<u64> = desk.records.keys().map(|id| id.number).collect();
        assert_eq!((numbers[0], numbers.last()), (1, Some(&51)));
        assert!(numbers.len() < 10 && numbers[1] > 40);
    }
}
