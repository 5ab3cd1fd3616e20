//! The leader's part: granting leases, and reclaiming those that run out.

use std::collections::BTreeMap;

use super::message::{Grant, LeaseMessage, Renewal};
use super::{Mesh, Output};
use crate::charter::{Entry, Standing};
use crate::{NodeId, Span, Time};

/// How long a member that stopped cleanly is given to come back before its share is covered.
const RESTART_GRACE: Span = Span::from_secs(60);

/// How often an entry that has not been applied is proposed again.
const PROPOSAL_RETRY: Span = Span::from_secs(1);

/// Renewals that wait for a confirmation, for each holder and route.
const MAX_PENDING: usize = 8;

/// Starts afresh in each epoch.
#[derive(Debug, Default)]
pub(super) struct Issuer {
    /// When each holder's lease has certainly ended. A new leader takes every lease as just renewed.
    expiries: BTreeMap<NodeId, Time>,
    /// The generations whose reclaim has been proposed: they are never renewed again.
    reclaiming: BTreeMap<NodeId, u64>,
    pending: BTreeMap<(NodeId, NodeId), Vec<Pending>>,
    needs_confirmation: bool,
    /// What renewals have lately led it to propose, with when.
    proposed: Vec<(Time, Entry)>,
}

#[derive(Debug)]
struct Pending {
    /// The first confirmation that was asked for after the renewal arrived.
    round: u64,
    incarnation: u64,
    number: u64,
}

impl Issuer {
    pub fn deadline(&self) -> Option<Time> {
        self.expiries.values().min().copied()
    }
}

impl Mesh {
    /// A renewal may come by every route, and again before the log shows it: each copy must not be an entry.
    fn propose_once(&mut self, now: Time, entry: Entry) {
        let proposed = &mut self.issuer.proposed;
        proposed.retain(|(at, _)| now < *at + PROPOSAL_RETRY);
        if proposed.iter().all(|(_, earlier)| *earlier != entry) {
            proposed.push((now, entry.clone()));
            self.emit(Output::Propose(entry));
        }
    }

    /// A renewal from `holder`, which came through `route`.
    pub(super) fn handle_renewal(&mut self, now: Time, holder: NodeId, route: NodeId, renewal: Renewal) {
        let charter = self.charter.clone();
        let Some(member) = charter.members.get(&holder) else { return };
        if charter.is_news(member, renewal.settled) {
            self.propose_once(now, Entry::Settle(holder, renewal.settled));
        }
        for (id, donor_generation) in renewal.received {
            let handover =
                charter.handovers.get(&id).filter(|handover| handover.to == holder && handover.done.is_none());
            if handover.is_some_and(|handover| charter.members[&handover.from].standing == Standing::Good) {
                self.propose_once(now, Entry::HandoverDone { id, donor_generation });
            }
        }
        if member.standing == Standing::Reclaimed {
            self.propose_once(now, Entry::Return(holder));
        }
        if member.standing != Standing::Good {
            return;
        }
        let pending = self.issuer.pending.entry((holder, route)).or_default();
        if pending.len() == MAX_PENDING {
            pending.remove(0);
        }
        pending.push(Pending {
            round: self.confirmations + 1,
            incarnation: renewal.incarnation,
            number: renewal.number,
        });
        self.issuer.needs_confirmation = true;
    }

    pub(super) fn grant_confirmed(&mut self, now: Time, round: u64) {
        // Until an entry of its own epoch is applied, the leader may not know of an earlier reclaim.
        if self.leader != Some(self.id) || self.charter.epoch != self.epoch {
            return;
        }
        let mut confirmed = Vec::new();
        self.issuer.pending.retain(|&(holder, route), pending| {
            confirmed.extend(
                pending.extract_if(.., |renewal| renewal.round <= round).last().map(|renewal| (holder, route, renewal)),
            );
            !pending.is_empty()
        });
        for (holder, route, Pending { incarnation, number, .. }) in confirmed {
            let Some(member) = self.charter.members.get(&holder) else { continue };
            if member.standing != Standing::Good || self.issuer.reclaiming.get(&holder) == Some(&member.generation) {
                continue;
            }
            self.issuer.expiries.insert(holder, now + self.charter.lease.outlasting());
            let grant = Grant { holder, incarnation, number, generation: member.generation, epoch: self.epoch };
            match holder == self.id {
                true => self.handle_grant(&grant),
                false => self.emit(Output::Send { to: route, message: self.sign(LeaseMessage::Grant(grant)) }),
            }
        }
    }

    pub(super) fn lead(&mut self, now: Time) {
        if self.leader != Some(self.id) {
            return;
        }
        if std::mem::take(&mut self.issuer.needs_confirmation) {
            self.confirmations += 1;
            self.emit(Output::Confirm { round: self.confirmations, epoch: self.epoch });
        }
        let (charter, issuer) = (&self.charter, &mut self.issuer);
        issuer
            .expiries
            .retain(|holder, _| charter.members.get(holder).is_some_and(|member| member.standing == Standing::Good));
        for (&node, member) in charter.members.iter().filter(|(_, member)| member.standing == Standing::Good) {
            let expiry = issuer.expiries.entry(node).or_insert(now + charter.lease.outlasting());
            if now < *expiry {
                continue;
            }
            *expiry = now + PROPOSAL_RETRY;
            let is_restarting = self
                .peers
                .get(&node)
                .is_some_and(|peer| peer.flags.leaving && peer.heard.is_some_and(|heard| now - heard < RESTART_GRACE));
            if charter.can_reclaim() && !is_restarting {
                issuer.reclaiming.insert(node, member.generation);
                self.outputs.push_back((
                    self.barrier,
                    Output::Propose(Entry::Reclaim { node, generation: member.generation, epoch: self.epoch }),
                ));
            }
        }
    }
}
