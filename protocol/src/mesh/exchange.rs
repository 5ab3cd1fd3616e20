//! Taking in and sending exchanges.

use super::lane::Lane;
use super::message::{Answer, Cargo, Exchange, Flags, LaneBatch, Message, Pulse, Transfer};
use super::peer::Peer;
use super::sessions::{Changes, session_span};
use super::trade::Source;
use super::{Mesh, Output, Phase};
use crate::{NodeId, Now, Span, Time};

const WENT_BACK: &str = "this node's data directory has gone back in time: a peer has seen later writes from it. \
    Serving from it could spend the same tokens twice. Retire this node with `quotamesh member retire`, \
    then start it with an empty data directory";

const FULL_LINK_RETRY: Span = Span::from_millis(10);

impl Mesh {
    pub(super) fn handle_exchange(&mut self, now: Now, from: NodeId, exchange: Exchange) {
        let lease_left = self.holder.time_left(now.time);
        let Some(peer) = self.peers.get_mut(&from).filter(|_| !self.charter.fenced.contains(&from)) else { return };
        let is_for_this_run = exchange.to_incarnation == self.record.incarnation;
        if exchange.to_incarnation > self.record.incarnation
            || (is_for_this_run && exchange.went_back)
            || exchange.ledger.acknowledged > peer.ledger.end()
        {
            return self.halt(WENT_BACK);
        }
        let mut changes = Changes::default();
        peer.ends().for_each(|end| end.expire(now.time, &mut changes));
        let before = peer.sighting;
        let is_current = peer.sight(now.time, &exchange, &mut changes);
        let is_new_run = (before.incarnation, before.went_back) != (peer.sighting.incarnation, peer.sighting.went_back);

        if is_current && is_for_this_run {
            // Each side may have pulsed before the other knew of it.
            let is_back = !std::mem::replace(&mut peer.knows_this_run, true) || !peer.is_reachable(now.time);
            changes.needs_pulse |= is_back;
            changes.affects_trade |= is_back;
            (peer.heard, peer.expected_since) = (Some(now.time), None);
            if exchange.number > peer.latest_number {
                changes.needs_pulse |= exchange.flags.has_lease && !peer.flags.has_lease;
                changes.affects_trade |= exchange.flags.recalling != peer.flags.recalling;
                (peer.latest_number, peer.latest_sent, peer.flags) = (exchange.number, exchange.sent, exchange.flags);
            }
            let span = if self.share.frozen { Span::ZERO } else { session_span(self.charter.lease) };
            peer.handle_heartbeats(now.time, &exchange, [span, span.min(lease_left.within())], &mut changes);
        } else if is_current && exchange.pulse.is_some() {
            changes.needs_pulse = true;
        }
        // Short messages overtake long ones, whose reports are still the latest of their keys.
        let lateness = peer.latest_sent - exchange.sent;
        let is_recent = lateness < peer.patience();
        self.note_changes(now.time, from, changes);
        if is_new_run {
            self.store_record();
        }
        if is_current && is_for_this_run {
            let (loans, ledger) = (exchange.loans.acknowledged, exchange.ledger.acknowledged);
            self.handle_lanes(now, from, exchange.loans, exchange.ledger);
            if is_recent {
                let heard = Time(now.time.0.saturating_sub(lateness.0));
                let source = Source { peer: from, number: exchange.number, heard, loans, ledger };
                exchange.reports.into_iter().for_each(|report| self.handle_report(now, source, report));
            }
        }
    }

    pub(super) fn note_changes(&mut self, now: Time, peer: NodeId, changes: Changes) {
        if changes.affects_trade {
            self.dealings.wake_all(now);
        }
        if changes.needs_pulse {
            self.peer_mut(peer).next_pulse = now;
        }
    }

    fn handle_lanes(&mut self, now: Now, from: NodeId, loans: LaneBatch, ledger: LaneBatch) {
        let peer = self.peer_mut(from);
        peer.loans.handle(loans);
        let acknowledged = peer.ledger.handle(ledger);
        if !acknowledged.is_empty() {
            self.store_lane(from, acknowledged);
        }
        self.take_transfers(now, from);
    }

    /// Credits every transfer from `from` that is next in order and that this node's log has caught up with.
    pub(super) fn take_transfers(&mut self, now: Now, from: NodeId) {
        let applied = self.charter.index;
        while let Some(transfer) = self.peer_mut(from).loans.take(applied) {
            // Nothing else may come by the lane that a restart forgets.
            if matches!(transfer.cargo, Cargo::Share { .. }) {
                self.credit(now, from, transfer.cargo);
            }
        }
        let received = self.peer_mut(from).ledger.received;
        while let Some(transfer) = self.peer_mut(from).ledger.take(applied) {
            self.credit(now, from, transfer.cargo);
        }
        if self.peer_mut(from).ledger.received > received {
            self.store_lane(from, 0..0);
            self.send_after_writes();
        }
    }

    /// Queues a transfer that survives restarts.
    pub(super) fn post(&mut self, to: NodeId, transfer: Transfer) {
        self.store_transfer(to, &transfer);
        self.peer_mut(to).ledger.unacknowledged.push_back(transfer);
        self.send_after_writes();
    }

    pub(super) fn expire_sessions(&mut self, now: Time) {
        for peer in self.peers.values_mut() {
            let mut changes = Changes::default();
            peer.ends().for_each(|end| end.expire(now, &mut changes));
            if changes.affects_trade {
                self.dealings.wake_all(now);
            }
        }
        // A retired node might still be running, so what it borrowed must lapse like any other loan.
        let fenced = &self.charter.fenced;
        self.peers.retain(|id, peer| !fenced.contains(id) || peer.ends().any(|end| end.session.is_some()));
    }

    pub(super) fn send_exchanges(&mut self, now: Time) {
        let leaving = matches!(self.phase, Phase::Leaving { .. });
        let flags = Flags {
            leaving,
            has_lease: self.limiter.has_lease(now),
            recalling: self.recalling.map(|recalling| recalling || leaving),
        };
        let flags_changed = std::mem::replace(&mut self.flags, flags) != flags;
        let interval = session_span(self.charter.lease).scaled(1, 4);
        for peer in self.peers.values_mut().filter(|peer| !self.charter.fenced.contains(&peer.id)) {
            let mut pulse = (flags_changed || peer.next_pulse <= now).then(|| {
                peer.next_pulse = now + interval;
                // While frozen, the node's own capacity may still be out on loan, so it borrows nothing either.
                Pulse { sent: now, holds: [0, 1].map(|kind| (!self.share.frozen).then(|| peer.borrowing[kind].hold())) }
            });
            // Transfers wait for a peer that answers; pulses find out when it does.
            let is_listening = peer.knows_this_run && peer.is_reachable(now);
            let patience = peer.patience();
            let watch = |peer: &mut Peer| {
                [&mut peer.loans, &mut peer.ledger].into_iter().for_each(|lane| lane.watch(now, patience))
            };
            watch(peer);
            let has_news = |peer: &Peer| {
                !peer.reports.is_empty() || (is_listening && (peer.loans.has_news() || peer.ledger.has_news()))
            };
            loop {
                let has_room = peer.room != Some(0);
                let owes = is_listening && (peer.loans.owes_acknowledgement || peer.ledger.owes_acknowledgement);
                if !(pulse.is_some() || peer.answer.is_some() || owes || (has_room && has_news(peer))) {
                    break;
                }
                let poll = |lane: &mut Lane| {
                    if is_listening && has_room {
                        lane.poll()
                    } else {
                        lane.owes_acknowledgement &= !is_listening;
                        LaneBatch { acknowledged: lane.received, ..LaneBatch::default() }
                    }
                };

                self.exchanges += 1;
                let mut exchange = Exchange {
                    incarnation: self.record.incarnation,
                    started_at: self.started_at,
                    durable: self.journal.durable(),
                    to_incarnation: peer.sighting.incarnation,
                    went_back: peer.sighting.went_back,
                    number: self.exchanges,
                    sent: now,
                    flags,
                    pulse: pulse.take(),
                    answer: peer.answer.take(),
                    loans: poll(&mut peer.loans),
                    ledger: poll(&mut peer.ledger),
                    reports: if has_room { peer.reports.take_batch() } else { Vec::new() },
                };
                peer.take_room_for(&exchange);
                if exchange.pulse.is_some() || exchange.reports.iter().any(|report| report.wants_reply) {
                    peer.expected_since.get_or_insert(now);
                }
                let bulk = exchange.split_off_bulk();
                self.exchanges += u64::from(bulk.is_some());
                for message in [exchange].into_iter().chain(bulk).map(Box::new).map(Message::Exchange) {
                    self.outputs.push_back((self.barrier, Output::Send { to: peer.id, message }));
                }
            }
            peer.retry_at = has_news(peer).then_some(now + FULL_LINK_RETRY);
            watch(peer);
        }
    }

    pub(super) fn peer_deadline(&self) -> Option<Time> {
        let deadlines = self.peers.values().flat_map(|peer| {
            let lapses =
                peer.borrowing.iter().chain(&peer.lending).filter_map(|end| Some(end.session.as_ref()?.until()));
            let timers = [Some(peer.next_pulse), peer.retry_at, peer.loans.resend_at, peer.ledger.resend_at];
            lapses.chain(timers.into_iter().flatten().filter(|_| !self.charter.fenced.contains(&peer.id)))
        });
        deadlines.min()
    }
}

impl Peer {
    /// `spans` is how long this node may lend for, in each kind of session.
    fn handle_heartbeats(&mut self, now: Time, exchange: &Exchange, spans: [Span; 2], changes: &mut Changes) {
        if let Some(Pulse { sent, holds }) = exchange.pulse {
            let terms = [0, 1].map(|kind| {
                self.lending[kind].handle_hold(now, self.id, kind == 1, holds[kind]?, spans[kind], changes)
            });
            self.answer = Some(Answer { pulse_sent: sent, terms });
        }
        if let Some(Answer { pulse_sent, terms }) = exchange.answer.filter(|answer| answer.pulse_sent <= now) {
            self.measure_round_trip(now - pulse_sent);
            self.answered = self.answered.max(Some(pulse_sent));
            for (kind, term) in terms.into_iter().enumerate().filter_map(|(kind, term)| Some((kind, term?))) {
                self.borrowing[kind].handle_term(now, self.id, kind == 1, pulse_sent, term, changes);
            }
        }
    }
}
