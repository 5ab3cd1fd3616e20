//! Holding a lease: asking for it, relaying others' requests, and accepting a grant.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use super::message::{Grant, LeaseMessage, Message, Renewal, Signed};
use super::{Mesh, Output};
use crate::charter::Standing;
use crate::{Epoch, NodeId, Span, Time, codec};

/// Renewals whose grants are still of use; one lease sees no more than this many.
const MAX_OPEN_RENEWALS: usize = 32;

/// However long the lease, and however long its renewals have gone unanswered, it is asked for this often.
const MAX_RETRY_WAIT: Span = Span::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The number of the renewal that was granted.
    pub id: u64,
    pub epoch: Epoch,
    pub generation: u64,
    pub start: Time,
    pub end: Time,
}

#[derive(Debug, Default)]
pub(super) struct Holder {
    pub lease: Option<Lease>,
    pub next_renewal: Time,
    renewals: u64,
    /// The numbers and sending times of the renewals since the last one granted.
    open: VecDeque<(u64, Time)>,
}

impl Holder {
    pub fn time_left(&self, now: Time) -> Span {
        self.lease.map_or(Span::ZERO, |lease| lease.end - now)
    }

    /// Backs off, since a retry costs every node a signature and the leader a confirmation: if they are late
    /// for want of CPU, more retries make them later.
    fn retry_wait(&self, now: Time, lease: Span) -> Span {
        let unanswered = self.open.front().map_or(Span::ZERO, |(_, sent)| now - *sent);
        lease.scaled(1, 10).max(unanswered.scaled(1, 2)).min(MAX_RETRY_WAIT)
    }

    fn awaits(&self, grant: &Grant) -> Option<usize> {
        self.open.iter().position(|(number, _)| *number == grant.number)
    }
}

impl Mesh {
    pub(super) fn sign(&self, body: LeaseMessage) -> Message {
        let signature = self.signer.sign(&codec::encode(&(self.id, &body)));
        Message::Lease(Box::new(Signed { signer: self.id, body, signature }))
    }

    pub(super) fn renew_lease(&mut self, now: Time) {
        if now < self.holder.next_renewal {
            return;
        }
        let holder = &mut self.holder;
        let is_retry = !holder.open.is_empty();
        holder.next_renewal = now + holder.retry_wait(now, self.charter.lease);
        holder.renewals += 1;
        holder.open.push_back((holder.renewals, now));
        if holder.open.len() > MAX_OPEN_RENEWALS {
            holder.open.pop_front();
        }
        let renewal = Renewal {
            incarnation: self.record.incarnation,
            number: self.holder.renewals,
            settled: self.settled,
            received: self.received_handovers(),
        };
        if self.leader == Some(self.id) {
            self.handle_renewal(now, self.id, self.id, renewal.clone());
            if !is_retry {
                return;
            }
        }
        // A retry goes to everyone: the link to the leader may be broken, or the leader may have changed.
        let message = self.sign(LeaseMessage::Renewal(renewal));
        let is_wanted = |peer: &NodeId| is_retry || self.leader.is_none_or(|leader| leader == *peer);
        for to in self.peers.keys().copied().filter(is_wanted) {
            self.outputs.push_back((self.barrier, Output::Send { to, message: message.clone() }));
        }
    }

    pub(super) fn handle_lease_message(&mut self, now: Time, from: NodeId, signed: Box<Signed>) {
        let addressee = match &signed.body {
            LeaseMessage::Renewal(_) => self.leader,
            LeaseMessage::Grant(grant) => Some(grant.holder),
        };
        let Some(addressee) = addressee else { return };
        if addressee != self.id {
            // Only first-hand messages are passed on, so none circles.
            if from == signed.signer && addressee != from && self.peers.contains_key(&addressee) {
                self.emit(Output::Send { to: addressee, message: Message::Lease(signed) });
            }
            return;
        }
        let Signed { signer, body, signature } = *signed;
        let Some(member) = self.charter.members.get(&signer).filter(|_| !self.charter.fenced.contains(&signer)) else {
            return;
        };
        // A retry is granted once for each route, and only the first copy is worth verifying.
        let is_spent = matches!(&body, LeaseMessage::Grant(grant) if self.holder.awaits(grant).is_none());
        if is_spent || !self.signer.verify(&member.identity.public_key, &codec::encode(&(signer, &body)), &signature) {
            return;
        }
        match body {
            LeaseMessage::Renewal(renewal) => self.handle_renewal(now, signer, from, renewal),
            LeaseMessage::Grant(grant) => self.handle_grant(&grant),
        }
    }

    pub(super) fn handle_grant(&mut self, grant: &Grant) {
        // A grant of another generation would bring back tokens that cover has since replaced.
        let is_current = grant.incarnation == self.record.incarnation
            && self
                .charter
                .members
                .get(&self.id)
                .is_some_and(|me| me.standing == Standing::Good && me.generation == grant.generation);
        let Some(place) = self.holder.awaits(grant).filter(|_| is_current) else { return };
        let start = self.holder.open[place].1;
        self.holder.open.drain(..=place);
        self.holder.next_renewal = match self.holder.open.back() {
            None if !self.has_news_for_leader() => start + self.charter.lease.scaled(1, 5),
            // The back-off is over, unless later renewals are overdue too.
            latest => {
                let sent = latest.map_or(start, |(_, sent)| *sent);
                self.holder.next_renewal.min(sent + self.holder.retry_wait(sent, self.charter.lease))
            }
        };
        self.set_lease(Some(Lease {
            id: grant.number,
            epoch: grant.epoch,
            generation: grant.generation,
            start,
            end: start + self.charter.lease,
        }));
    }

    pub(super) fn set_lease(&mut self, lease: Option<Lease>) {
        self.holder.lease = lease;
        self.limiter.lease_until.store(lease.map_or(0, |lease| lease.end.0), Ordering::Release);
    }

    /// Whether the log still lacks something that this node's renewals report.
    pub(super) fn has_news_for_leader(&self) -> bool {
        self.charter.members.get(&self.id).is_some_and(|me| self.charter.is_news(me, self.settled))
            || !self.received_handovers().is_empty()
    }
}
