//! Acting on a reservation: finding its node, and changing its record, counters and events in one batch.

use super::call::{Question, Response};
use super::desk::{Body, Desk, Record};
use super::{Action, Done, Failed, Hold, LONG_RETENTION, RETENTION, Reservation, ReservationId, State};
use crate::charter::Charter;
use crate::journal::{Position, Writes};
use crate::limit::Kind;
use crate::limiter::tally::Counters;
use crate::limiter::turns::Tenant;
use crate::limiter::{Account, Limiter};
use crate::meter::{Event, EventKind, Outcome, digest};
use crate::request::{Charge, Invalid};
use crate::units::Tokens;
use crate::{NodeId, Now, Span};

/// Records expired or forgotten in one poll, so that neither requests nor leases are held up for long.
const DUE_AT_A_TIME: usize = 256;

/// One step of one reservation.
struct Step<'a> {
    now: Now,
    before: &'a Reservation,
    after: &'a Reservation,
    holds: &'a [Hold],
    has_failed: bool,
}

impl Record {
    /// The reservation as a caller sees it. After a restart it may stay open for longer than was promised.
    pub fn view(&self, now: Now) -> Option<Reservation> {
        let mut reservation = self.reservation()?.clone();
        if let Some(due) = self.due.filter(|_| self.is_open() && reservation.expires_ms < now.wall_ms) {
            reservation.expires_ms = now.wall_after(due - now.time);
        }
        Some(reservation)
    }
}

impl Step<'_> {
    /// What the meter is told of a line.
    fn happening(&self, place: usize) -> Option<(EventKind, u64)> {
        let (before, after) = (&self.before.lines[place], &self.after.lines[place]);
        match (self.before.state, self.after.state) {
            (State::Open | State::Expired, State::Committed) => Some((EventKind::Commit, after.committed?)),
            (State::Open, State::Cancelled | State::Released) => Some((EventKind::Cancel, before.reserved)),
            (State::Open, State::Expired) => Some((EventKind::Expiry, before.reserved)),
            _ => (after.held < before.held).then(|| (EventKind::Release, before.held - after.held)),
        }
    }

    fn change(&self, counters: &mut Counters<'_>) {
        for (position, hold) in self.holds.iter().enumerate() {
            let (before, after) = (self.before.share_of(hold), self.after.share_of(hold));
            if let Some((slot, _)) = counters.get(position) {
                slot.unreserve(before.0.saturating_sub(after.0));
                slot.settle((after.1 as i64).saturating_sub(before.1 as i64));
            }
        }
    }

    fn events(&self, charter: &Charter, counters: &mut Counters<'_>) -> Vec<Event> {
        let reservation = self.after;
        let labels: Vec<(&str, &str)> = reservation.labels.iter().map(|(name, value)| (&**name, &**value)).collect();
        let event = |place: usize| {
            let (kind, amount) = self.happening(place)?;
            let charge = Charge { resource: &reservation.lines[place].resource, labels: &labels, amount };
            let mut event = Event::new(kind, self.now.wall_ms, &charge);
            event.id = Some(reservation.request_id.as_str().into());
            event.reservation = Some(reservation.id.to_string().into());
            if self.has_failed {
                event.outcome = Outcome::Failed;
            }
            for (position, hold) in self.holds.iter().enumerate().filter(|(_, hold)| usize::from(hold.line) == place) {
                let is_concerned = kind != EventKind::Release || hold.kind == Kind::Allocation;
                let Some(active) = charter.limits.get(&hold.limit).filter(|_| is_concerned) else { continue };
                // Other reservations are only estimates, and do not make this one's amount overage.
                let overage = (counters.get(position).filter(|_| kind == EventKind::Commit))
                    .map_or(0, |(slot, terms)| slot.overage(terms, amount, -Tokens::whole(slot.reserved())));
                event.charge(active, &hold.key, hold.window, overage);
            }
            Some(event)
        };
        (0..reservation.lines.len()).filter_map(event).collect()
    }
}

impl Limiter {
    /// Carries out `action` at the node that has the reservation. `done` is called once the outcome is on its disk.
    pub fn act(&self, now: Now, id: ReservationId, action: Action, done: Done<Reservation>) {
        if let Err(invalid) = action.validate() {
            return done(Err(invalid.into()));
        }
        let tenant = self.desk.lock().get(id).map(|record| record.tenant);
        match tenant {
            Some(tenant) => self.act_in_turn(now, tenant, id, action, done),
            None if !self.is_member() => done(Err(Failed::not_a_member())),
            None => self.search(now, id, action, self.keepers(id), None, done),
        }
    }

    /// The nodes to ask, last first. Records only ever move from a draining node, so those are asked first.
    fn keepers(&self, id: ReservationId) -> Vec<NodeId> {
        let charter = self.charter.load();
        if charter.present().any(|member| member.identity.id == id.node && !member.draining) {
            return vec![id.node];
        }
        let mut members: Vec<_> = charter.present().collect();
        members.sort_by_key(|member| (member.identity.id == id.node, member.draining));
        members.into_iter().map(|member| member.identity.id).collect()
    }

    fn knows_of(&self, node: NodeId) -> bool {
        let charter = self.charter.load();
        charter.members.contains_key(&node) || charter.fenced.contains(&node)
    }

    fn search(
        &self,
        now: Now,
        id: ReservationId,
        action: Action,
        mut keepers: Vec<NodeId>,
        silent: Option<NodeId>,
        done: Done<Reservation>,
    ) {
        let Some(keeper) = keepers.pop() else {
            return done(Err(silent.map_or_else(Failed::no_reservation, |node| self.out_of_reach(node))));
        };
        let question = Question::Act(id, action.clone());
        self.ask(now, Tenant(keeper.0), vec![keeper], question, Span::ZERO, move |limiter, now, mut responses| {
            match responses.pop().and_then(|(_, response)| response) {
                Some(Response::Acted(Err(Failed::Unknown(_)))) => {
                    limiter.search(now, id, action, keepers, silent, done)
                }
                Some(Response::Acted(outcome)) => done(outcome),
                // This node has yet to learn of a drain or a join, so it does not know where to look.
                Some(Response::Elsewhere) if keepers.is_empty() || !limiter.knows_of(id.node) => {
                    done(Err(Failed::busy()))
                }
                Some(Response::Elsewhere) => limiter.search(now, id, action, keepers, silent, done),
                _ => limiter.search(now, id, action, keepers, Some(keeper), done),
            }
        });
    }

    pub(super) fn act_in_turn(
        &self,
        now: Now,
        tenant: Tenant,
        id: ReservationId,
        action: Action,
        done: Done<Reservation>,
    ) {
        if action == Action::Read || self.has_turn(tenant, now.time) {
            return self.act_here(now, id, &action, done);
        }
        let mut held = Some(done);
        self.defer(tenant, || {
            let done = held.take().expect("a job is made once");
            Box::new(move |limiter, now| limiter.act_here(now, id, &action, done))
        });
        held.into_iter().for_each(|done| done(Err(Failed::busy())));
    }

    fn act_here(&self, now: Now, id: ReservationId, action: &Action, done: Done<Reservation>) {
        let outcome = self.keeping_deadline(&mut self.desk.lock(), |desk| self.carry_out(desk, now, id, action));
        // Even a refusal tells of a state, which a crash must not then undo.
        self.journal.after(self.journal.end(), move || done(outcome));
    }

    fn carry_out(&self, desk: &mut Desk, now: Now, id: ReservationId, action: &Action) -> Result<Reservation, Failed> {
        // It was here a moment ago, so it may have been handed on since.
        let before = desk.get(id).ok_or_else(Failed::busy)?;
        let unchanged = before.view(now).ok_or_else(Failed::no_reservation)?;
        let mut receipt = None;
        if let Action::Release { amounts, request_id: Some(request_id) } = action {
            let (identity, content) = (digest(&("release", id, request_id)), digest(amounts));
            if let Some(first) = desk.find(identity).next() {
                return if first.content == content { Ok(unchanged) } else { Err(Invalid::ReusedId.into()) };
            }
            let (id, due, tenant) = (desk.next_id(), Some(now.time + RETENTION), before.tenant);
            receipt = Some(Record { id, identity, content, tenant, due, is_stored: true, body: Body::Release });
        }
        let mut after = before.clone();
        if let Body::Reservation(_, reservation, holds) = &mut after.body {
            reservation.apply(action, holds)?;
            if matches!(action, Action::Extend(_)) && after.due < Some(now.time + reservation.ttl) {
                after.due = Some(now.time + reservation.ttl);
                reservation.expires_ms = now.wall_after(reservation.ttl);
            }
        }
        if after == before {
            return Ok(unchanged);
        }
        let has_failed = matches!(action, Action::Commit { failed: true, .. });
        let position = self.take_step(desk, now, &before, &mut after, has_failed, receipt).ok_or_else(Failed::busy)?;
        self.note_write(before.tenant, position, now.time);
        after.view(now).ok_or_else(Failed::no_reservation)
    }

    /// Writes `next` in place of `record`, with the counters and events that follow. `None` if the node is stopping.
    fn take_step(
        &self,
        desk: &mut Desk,
        now: Now,
        record: &Record,
        next: &mut Record,
        has_failed: bool,
        receipt: Option<Record>,
    ) -> Option<Position> {
        let (Body::Reservation(_, before, holds), Some(after)) = (&record.body, next.reservation()) else {
            return None;
        };
        next.due = match after.state {
            State::Open => next.due,
            _ if after.lines.iter().any(|line| line.held > 0) => None,
            State::Expired => Some(now.time + LONG_RETENTION),
            _ => Some(now.time + RETENTION),
        };
        let after = next.reservation()?;
        let is_heartbeat = (before.state, &before.lines) == (after.state, &after.lines);
        let step = Step { now, before, after, holds: if is_heartbeat { &[] } else { holds }, has_failed };
        let account = |hold: &Hold| Account::new(hold.limit, &hold.key, hold.window);
        let charter = self.charter.load();
        let write = |counters: &mut Counters<'_>, writes: &mut Writes<'_>| {
            step.change(counters);
            step.events(&charter, counters).into_iter().for_each(|event| self.recorder().record(writes, event));
            receipt.iter().chain([&*next]).for_each(|record| desk.store(record, writes));
        };
        self.change_counters(now.time, &step.holds.iter().map(account).collect::<Vec<_>>(), write)
    }

    /// Runs `change`, and wakes the mesh if that brings the desk's deadline forward.
    pub(super) fn keeping_deadline<T>(&self, desk: &mut Desk, change: impl FnOnce(&mut Desk) -> T) -> T {
        let outcome = change(desk);
        if desk.outruns_alarm() {
            (self.wake)();
        }
        outcome
    }

    /// Expires the open reservations that are due, and forgets the ended records that are.
    pub(crate) fn expire_records(&self, now: Now) {
        for _ in 0..DUE_AT_A_TIME {
            let mut desk = self.desk.lock();
            let due = desk.next_due().filter(|(due, _)| *due <= now.time);
            let Some(record) = due.and_then(|(_, id)| desk.get(id)) else { return };
            let mut next = record.clone();
            if let (true, Body::Reservation(_, reservation, _)) = (record.is_open(), &mut next.body) {
                reservation.state = State::Expired;
                self.take_step(&mut desk, now, &record, &mut next, false, None);
            } else {
                desk.take(record.id);
                self.journal.append(|writes| record.erase(writes));
            }
        }
    }
}
