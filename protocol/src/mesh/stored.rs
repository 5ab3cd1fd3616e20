//! The mesh's own records, and how a run starts from them and ends in them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::lane::Lane;
use super::message::{Cargo, Transfer};
use super::peer::Sighting;
use super::sessions::session_span;
use super::{Mesh, Output, Phase};
use crate::codec::{DecodeError, plausible};
use crate::disk::{Disk, Space};
use crate::limiter::reshape::Void;
use crate::limiter::stored::erase_orphans;
use crate::limiter::terms::Terms;
use crate::{NodeId, Now, Time};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub incarnation: u64,
    last_run: Ending,
    /// Whether the stored idle buckets were earning nothing. They must not be credited for that time later.
    was_frozen: bool,
    /// Planned handovers that this node has deducted.
    pub donated: BTreeSet<u64>,
    /// Handovers to this node that were open when it crashed.
    pub tainted: BTreeSet<u64>,
    pub sightings: BTreeMap<NodeId, Sighting>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Ending {
    #[default]
    Clean,
    /// Balances were saved, but some loan had not come back.
    LoansOut,
    /// What the disk says for as long as the node runs.
    Crash,
}

fn lane_key(peer: NodeId) -> Vec<u8> {
    Space::Transfers.key(&[&[0], &peer.0.to_be_bytes()])
}

fn transfer_key(peer: NodeId, number: &[u8]) -> Vec<u8> {
    Space::Transfers.key(&[&[1], &peer.0.to_be_bytes(), number])
}

fn piece_key(handover: u64, number: &[u8]) -> Vec<u8> {
    Space::Handovers.key(&[&handover.to_be_bytes(), number])
}

impl Mesh {
    pub(super) fn store_record(&mut self) {
        self.record.was_frozen = self.share.frozen;
        self.record.sightings = self.peers.values().map(|peer| (peer.id, peer.sighting)).collect();
        self.journal.append(|writes| writes.put(Space::Holder.key(&[]), &self.record));
    }

    /// Records how far the stored lane to `peer` has got, and compacts the transfers it has acknowledged.
    pub(super) fn store_lane(&self, peer: NodeId, acknowledged: Range<u64>) {
        let lane = &self.peers[&peer].ledger;
        self.journal.append(|writes| {
            writes.put(lane_key(peer), &(lane.first, lane.received));
            acknowledged.for_each(|number| writes.erase(transfer_key(peer, &number.to_be_bytes())));
        });
    }

    pub(super) fn store_transfer(&self, to: NodeId, transfer: &Transfer) {
        let number = self.peers[&to].ledger.end();
        self.journal.append(|writes| writes.put(transfer_key(to, &number.to_be_bytes()), transfer));
    }

    /// What was on its way to a retired node is lost with it.
    pub(super) fn erase_lane(&mut self, peer: NodeId) {
        let lane = std::mem::take(&mut self.peer_mut(peer).ledger);
        self.journal.append(|writes| {
            writes.erase(lane_key(peer));
            (lane.first..lane.end()).for_each(|number| writes.erase(transfer_key(peer, &number.to_be_bytes())));
        });
    }

    pub(super) fn store_piece(&self, handover: u64, number: u32, piece: &Cargo) {
        self.journal.append(|writes| writes.put(piece_key(handover, &number.to_be_bytes()), piece));
    }

    pub(super) fn erase_pieces(&self, handover: u64, count: u32) {
        self.journal
            .append(|writes| (0..count).for_each(|number| writes.erase(piece_key(handover, &number.to_be_bytes()))));
    }

    /// Reads everything back. Nothing is served or sent until the start of this run is on disk.
    pub(super) fn recover(&mut self, disk: &dyn Disk, now: Now) -> Result<(), DecodeError> {
        self.record = disk.read(&Space::Holder.key(&[]))?.unwrap_or_default();
        self.record.incarnation = plausible(self.record.incarnation, "the count of starts")? + 1;
        let last_run = std::mem::replace(&mut self.record.last_run, Ending::Crash);
        self.limiter.desk.lock().load(disk, self.id, self.record.incarnation, now)?;
        self.meet_peers();
        for peer in self.peers.values_mut() {
            let (first, received) = disk.read(&lane_key(peer.id))?.unwrap_or_default();
            peer.ledger =
                Lane::resuming(plausible(first, "a transfer's number")?, plausible(received, "a transfer's number")?);
            disk.read_each(&transfer_key(peer.id, &[]), |_, transfer| peer.ledger.unacknowledged.push_back(transfer))?;
        }
        for (&id, _) in
            self.charter.handovers.iter().filter(|(_, handover)| handover.to == self.id && handover.done.is_none())
        {
            disk.read_each(&piece_key(id, &[]), |_, piece| self.incoming.entry(id).or_default().add(piece))?;
            self.record.tainted.extend((last_run == Ending::Crash).then_some(id));
        }
        self.share.frozen = self.record.was_frozen;
        self.share = self.share_by_charter();
        for active in self.charter.limits.values() {
            let mut terms = Terms::new(active.clone(), self.share, now.time);
            terms.load_idle(disk)?;
            let book = self.new_book(terms);
            book.load(disk, &self.journal, now.time)?;
            self.books.insert(active.id, Arc::new(book));
        }
        erase_orphans(disk, &self.journal, |id| self.books.contains_key(&id))?;
        self.share.frozen = last_run != Ending::Clean && !self.peers.is_empty();
        self.frozen_until = self.share.frozen.then(|| now.time + session_span(self.charter.lease).outlasting());
        self.store_record();
        let (share, void) = (self.share, if last_run == Ending::Crash { Void::Volatile } else { Void::Nothing });
        self.reshape_books(now, |book, active| {
            book.adopt(active, share, void);
            book.find_debts();
        });
        self.prepare_directory();
        if self.charter.fenced.contains(&self.id) {
            self.halt(super::RETIRED);
        }
        Ok(())
    }

    /// Ends a clean stop once loans are settled and peers know of it, or when time is up.
    pub(super) fn finish_leaving(&mut self, now: Now) {
        let Phase::Leaving { since, deadline } = self.phase else { return };
        let is_settled = |peer: &super::peer::Peer| {
            let has_loans = peer.borrowing.iter().chain(&peer.lending).any(|end| end.has_loans());
            !has_loans
                && (!peer.is_reachable(now.time)
                    || (peer.answered >= Some(since) && peer.loans.unacknowledged.is_empty()))
        };
        if now.time < deadline && !self.peers.values().all(is_settled) {
            return;
        }
        self.books.values().for_each(|book| book.save(&self.journal, now.time));
        self.abandon_requests(now);

        let late = std::mem::take(&mut self.limiter.inbox.lock().waiters);
        late.into_iter().for_each(|waiter| self.enlist(now.time, waiter));
        self.expire_waiters(now, Time(u64::MAX));
        let loans_out =
            self.share.frozen || self.peers.values().any(|peer| peer.lending.iter().any(|end| end.has_loans()));
        self.record.last_run = if loans_out { Ending::LoansOut } else { Ending::Clean };
        self.store_record();
        self.send_after_writes();
        self.emit(Output::Stopped);
        self.end();
    }
}
