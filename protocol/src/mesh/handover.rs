//! Moving part of a base share, with its tokens, from one member to another.

use std::collections::BTreeMap;

use super::Mesh;
use super::message::{Cargo, Transfer, batch_length, weight_of};
use crate::charter::{Handover, Mode, Standing};
use crate::limiter::reshape::{Donation, Void};
use crate::units::Parts;
use crate::{Index, LimitId, NodeId, Now};

/// What has arrived of one handover. It is on disk, and unusable until the log says that it is done.
#[derive(Debug, Default)]
pub(super) struct Incoming {
    pub pieces: u32,
    donations: BTreeMap<LimitId, Donation>,
    /// Known once the last piece is here.
    donor_generation: Option<u64>,
}

/// A handover to this node that the log has just declared done.
pub(super) struct Arrival {
    from: NodeId,
    pub parts: Parts,
    incoming: Incoming,
    leased_tokens: bool,
    /// The node has crashed since it was planned, and may have spent its volatile tokens once already.
    is_tainted: bool,
}

impl Incoming {
    pub fn add(&mut self, piece: Cargo) {
        self.pieces += 1;
        match piece {
            Cargo::Donation { donation, .. } => match self.donations.get_mut(&donation.limit) {
                Some(earlier) => earlier.listed.extend(donation.listed),
                None => _ = self.donations.insert(donation.limit, donation),
            },
            Cargo::Donated { generation, .. } => self.donor_generation = Some(generation),
            _ => {}
        }
    }
}

impl Mesh {
    fn donations_to_make(&self) -> impl Iterator<Item = (&u64, &Handover)> {
        // Out of good standing, its `stop` buckets hold tokens that cover has earned as well.
        let is_good = self.charter.members.get(&self.id).is_some_and(|me| me.standing == Standing::Good);
        let is_due = move |(id, handover): &(&u64, &Handover)| {
            is_good && handover.from == self.id && handover.done.is_none() && !self.record.donated.contains(id)
        };
        self.charter.handovers.iter().filter(is_due)
    }

    pub(super) fn has_donation_to_make(&self) -> bool {
        self.donations_to_make().next().is_some()
    }

    /// Deducts each planned share for every key, and sends it. No loan may be out.
    pub(super) fn make_donations(&mut self, now: Now) {
        self.bequeath(now, &self.donations_to_make().map(|(_, handover)| handover.to).collect::<Vec<_>>());
        for (handover, to, parts) in
            self.donations_to_make().map(|(id, handover)| (*id, handover.to, handover.parts)).collect::<Vec<_>>()
        {
            self.record.donated.insert(handover);
            self.store_record();
            self.share = self.share_by_charter();
            let (share, mut donations) = (self.share, Vec::new());
            self.reshape_books(now, |book, _| donations.push(book.donate(share, parts, to)));
            let version = self.charter.index;
            for mut donation in donations {
                let mut listed = std::mem::take(&mut donation.listed).into_iter();
                loop {
                    let count = batch_length(listed.as_slice().iter().map(|entry| weight_of(&entry.key)));
                    let donation = Donation { listed: listed.by_ref().take(count).collect(), ..donation.clone() };
                    self.post(to, Transfer { version, cargo: Cargo::Donation { handover, donation } });
                    if listed.len() == 0 {
                        break;
                    }
                }
            }
            let generation = self.charter.members[&self.id].generation;
            self.post(to, Transfer { version, cargo: Cargo::Donated { handover, generation } });
        }
    }

    pub(super) fn keep_piece(&mut self, now: Now, from: NodeId, handover: u64, piece: Cargo) {
        let is_expected = |planned: &Handover| (planned.from, planned.to, planned.done) == (from, self.id, None);
        if self.charter.handovers.get(&handover).is_some_and(is_expected) {
            let number = self.incoming.entry(handover).or_default().pieces;
            self.store_piece(handover, number, &piece);
            self.incoming.entry(handover).or_default().add(piece);
            self.holder.next_renewal = self.holder.next_renewal.min(now.time);
        }
    }

    pub(super) fn received_handovers(&self) -> Vec<(u64, u64)> {
        self.incoming.iter().filter_map(|(id, incoming)| Some((*id, incoming.donor_generation?))).collect()
    }

    /// Clears away the handovers that are done or cancelled, and gives those done for this node since `index`.
    pub(super) fn arrivals_since(&mut self, index: Index) -> Vec<Arrival> {
        let charter = self.charter.clone();
        let is_open = |id: &u64| charter.handovers.get(id).is_some_and(|handover| handover.done.is_none());
        let mut closed: BTreeMap<u64, Incoming> = self.incoming.extract_if(.., |id, _| !is_open(id)).collect();
        closed.iter().for_each(|(id, incoming)| self.erase_pieces(*id, incoming.pieces));
        let arrival = |(id, handover): (&u64, &Handover)| {
            let done = handover.done.filter(|done| handover.to == self.id && done.index > index)?;
            let incoming = closed.remove(id).expect("a handover is done only once its recipient has it on disk");
            Some(Arrival {
                from: handover.from,
                parts: handover.parts,
                incoming,
                leased_tokens: done.leased_tokens,
                is_tainted: self.record.tainted.contains(id),
            })
        };
        let arrivals = charter.handovers.iter().filter_map(arrival).collect();
        if !self.record.donated.iter().chain(&self.record.tainted).all(is_open) {
            self.record.donated.retain(is_open);
            self.record.tainted.retain(is_open);
            self.store_record();
        }
        arrivals
    }

    pub(super) fn receive_handover(&mut self, now: Now, arrival: Arrival, was_covered: bool) {
        self.share.base += arrival.parts;
        let share = self.share;
        self.reshape_books(now, |book, active| {
            let donation = arrival.incoming.donations.get(&active.id);
            // The limit may have needed a lease on the way, even if it needs none now.
            let needed_lease = active.mode != Mode::Keep || donation.is_some_and(|donation| donation.needed_lease);
            let void = match needed_lease && (was_covered || !arrival.leased_tokens) {
                true => Void::Everything,
                false if arrival.is_tainted => Void::Volatile,
                false => Void::Nothing,
            };
            book.receive(share, arrival.parts, arrival.from, donation, void);
        });
        for donation in arrival.incoming.donations.into_values() {
            self.ask_debtors(donation);
        }
    }
}
