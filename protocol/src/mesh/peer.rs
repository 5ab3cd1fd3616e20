//! What a node knows of one other member, and has queued for it.

use serde::{Deserialize, Serialize};

use super::lane::Lane;
use super::message::{Answer, Exchange, Flags};
use super::outbox::Outbox;
use super::sessions::{Changes, End};
use crate::journal::Position;
use crate::{NodeId, Span, Time};

/// Assumed until measured: about the longest between two regions.
const FIRST_ROUND_TRIP: Span = Span::from_millis(250);

/// How far a peer's disk had got, to tell if it ever goes back in time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Sighting {
    pub incarnation: u64,
    started_at: Position,
    durable: Position,
    pub went_back: bool,
}

#[derive(Debug, Default)]
pub(super) struct Peer {
    pub id: NodeId,
    pub sighting: Sighting,
    /// It has ended its sessions with this node's earlier incarnations.
    pub knows_this_run: bool,
    pub flags: Flags,
    pub latest_number: u64,
    /// When it sent that exchange, on its own clock.
    pub latest_sent: Time,
    pub heard: Option<Time>,
    /// When it was first sent something that calls for a reply, since it was last heard.
    pub expected_since: Option<Time>,
    round_trip: Option<Span>,
    /// The sending time of the latest pulse that it has answered.
    pub answered: Option<Time>,
    /// Indexed by whether the session carries limits that need a lease.
    pub borrowing: [End; 2],
    pub lending: [End; 2],
    pub loans: Lane,
    pub ledger: Lane,
    pub next_pulse: Time,
    pub answer: Option<Answer>,
    pub reports: Outbox,
    /// The bytes that the link can take, if that is known.
    pub room: Option<usize>,
    /// When to see whether a full link has room.
    pub retry_at: Option<Time>,
}

impl Peer {
    pub fn round_trip(&self) -> Span {
        self.round_trip.unwrap_or(FIRST_ROUND_TRIP)
    }

    pub fn measure_round_trip(&mut self, sample: Span) {
        // One answer delayed by a partition must not make the peer look slow for long.
        let sample = sample.min(Span::from_secs(1));
        self.round_trip = Some(self.round_trip.map_or(sample, |old| old.scaled(3, 4) + sample.scaled(1, 4)));
    }

    /// How long a reply may take before it counts as lost.
    pub fn patience(&self) -> Span {
        self.round_trip().scaled(2, 1) + Span::from_millis(100)
    }

    /// Whether it answers. This steers waiting and lending, never a bound.
    pub fn is_reachable(&self, now: Time) -> bool {
        self.heard.is_some()
            && self.expected_since.is_none_or(|since| now - since < self.patience() + Span::from_millis(300))
    }

    pub fn take_room_for(&mut self, exchange: &Exchange) {
        self.room = self.room.map(|room| room.saturating_sub(exchange.weight()));
    }

    pub fn ends(&mut self) -> impl Iterator<Item = &mut End> {
        self.borrowing.iter_mut().chain(&mut self.lending)
    }

    pub fn end(&self, lending: bool, leased: bool) -> &End {
        &(if lending { &self.lending } else { &self.borrowing })[usize::from(leased)]
    }

    /// Notes which run of the peer sent `exchange`. False if it is one to ignore.
    pub fn sight(&mut self, now: Time, exchange: &Exchange, changes: &mut Changes) -> bool {
        let known = self.sighting;
        if exchange.incarnation < known.incarnation {
            return false;
        }
        if exchange.incarnation > known.incarnation {
            // Its loans and borrowings died with its last run.
            self.ends().for_each(|end| end.close(now, changes));
            let went_back = known.went_back || exchange.started_at < known.durable;
            let sighting =
                Sighting { incarnation: exchange.incarnation, started_at: exchange.started_at, went_back, ..known };
            let mut ledger = std::mem::take(&mut self.ledger);
            ledger.sent = 0;
            *self = Peer { id: self.id, sighting, round_trip: self.round_trip, ledger, ..Peer::default() };
        }
        self.sighting.went_back |= exchange.started_at != self.sighting.started_at;
        self.sighting.durable = self.sighting.durable.max(exchange.durable);
        !self.sighting.went_back
    }
}
