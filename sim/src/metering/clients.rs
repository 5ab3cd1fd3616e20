//! Clients that check, post, retry and replay, and write down what they are told.

use std::sync::mpsc;

use fastrand::Rng;
use quotamesh_protocol::limit::Quantity;
use quotamesh_protocol::meter::parse_cloudevents;
use quotamesh_protocol::request::{Charge, Decision, Invalid, Request};
use quotamesh_protocol::reservation::{Action, Adjustment, Amounts, Change, ReservationId};
use quotamesh_protocol::{Key, Span};
use serde_json::{Value, json};

use super::meters::{Meters, true_ms};
use super::tally::{Attempt, Fate, Line, Tally};
use super::{ADJUSTED, Mailbox, RESOURCE, TENANTS};
use crate::fuzz::Dice;
use crate::world::World;

/// A line, and one of its attempts.
type Ticket = (usize, usize);

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Posted,
    /// With a `request_id`.
    Checked,
    Reserved,
}

/// Something that was done once, and may be reported many times.
#[derive(Clone, Copy)]
struct Deed {
    way: Way,
    tenant: &'static str,
    amount: u64,
    time_ms: i64,
}

pub(super) struct Clients {
    random: Rng,
    pub tally: Tally,
    deeds: Vec<Deed>,
    /// Whether ids are remembered for longer than any fault lasts.
    has_long_retention: bool,
    answers: Mailbox<(Ticket, bool)>,
    repeats: Mailbox<Ticket>,
    /// With the line and the node of each.
    reservations: Mailbox<(ReservationId, usize, usize)>,
}

impl Clients {
    pub fn new(random: Rng, has_long_retention: bool) -> Clients {
        Clients {
            random,
            tally: Tally::default(),
            deeds: Vec::new(),
            has_long_retention,
            answers: mpsc::channel(),
            repeats: mpsc::channel(),
            reservations: mpsc::channel(),
        }
    }

    pub fn collect_answers(&mut self) {
        for (line, attempt) in self.repeats.1.try_iter() {
            self.tally.lines[line].attempts[attempt].is_repeat = true;
        }
        for ((line, attempt), is_accepted) in self.answers.1.try_iter() {
            let fate = if is_accepted { Fate::Acknowledged(self.tally.acknowledged) } else { Fate::Refused };
            self.tally.lines[line].attempts[attempt].fate = fate;
            self.tally.acknowledged += 1;
        }
    }

    pub fn act(&mut self, world: &mut World, meters: &mut Meters, node: usize) {
        match self.random.u8(..16) {
            0..2 => (0..self.random.usize(1..4)).for_each(|_| self.check(world, node, None)),
            2..8 => {
                let way = self.random.pick(&[Way::Checked, Way::Reserved]);
                let earlier = self.earlier(way).filter(|_| self.has_long_retention && self.random.bool());
                let deed = earlier.unwrap_or_else(|| self.new_deed(world, way));
                self.check(world, node, Some(deed));
            }
            8..11 => self.finish_reservation(world),
            11 => self.adjust(world, node),
            _ => {
                let some_deed = |_| {
                    self.earlier(Way::Posted)
                        .filter(|_| self.random.bool())
                        .unwrap_or_else(|| self.new_deed(world, Way::Posted))
                };
                let deeds: Vec<usize> = (0..3).map(some_deed).collect();
                self.post(world, meters, node, &deeds);
            }
        }
    }

    /// Sends every event again, in any order, as a pipeline does that has lost its place.
    pub fn replay(&mut self, world: &mut World, meters: &mut Meters, node: usize) {
        let mut deeds: Vec<usize> = (0..self.deeds.len()).filter(|deed| self.deeds[*deed].way == Way::Posted).collect();
        self.random.shuffle(&mut deeds);
        deeds.chunks(8).for_each(|deeds| self.post(world, meters, node, deeds));
    }

    /// Mostly a recent one, whose first report may still be on its way.
    fn earlier(&mut self, way: Way) -> Option<usize> {
        let skipped = self.random.pick(&[0, 0, 1, 2, 5, 20]);
        (0..self.deeds.len()).rev().filter(|deed| self.deeds[*deed].way == way).nth(skipped)
    }

    fn new_deed(&mut self, world: &World, way: Way) -> usize {
        let late_ms = self.random.pick(&[0, 0, 0, 1_500, 6_000, 70_000]);
        let (tenant, amount) = (self.random.pick(&TENANTS), self.random.u64(1..20));
        self.deeds.push(Deed { way, tenant, amount, time_ms: true_ms(world) - late_ms });
        self.deeds.len() - 1
    }

    /// Notes an attempt in the line that is like `like`, or in a new one.
    fn attempt(&mut self, like: Line, node: usize, amount: u64) -> Ticket {
        let lines = &mut self.tally.lines;
        let is_like =
            |line: &Line| line.deed == like.deed && line.counter == like.counter && line.end_ms == like.end_ms;
        let line = lines.iter().position(is_like).unwrap_or(lines.len());
        lines.extend((line == lines.len()).then_some(like));
        lines[line].attempts.push(Attempt { node, amount, fate: Fate::Unanswered, is_repeat: false });
        (line, lines[line].attempts.len() - 1)
    }

    fn post(&mut self, world: &mut World, meters: &mut Meters, node: usize, deeds: &[usize]) {
        let Some(charter) = world.hosts[node].limiter().map(|limiter| limiter.charter()) else { return };
        let (mut batch, mut tickets) = (Vec::<Value>::new(), Vec::new());
        for &deed in deeds {
            let Deed { tenant, amount, time_ms, .. } = self.deeds[deed];
            let Some(line) = line_of(world, node, deed, tenant, time_ms) else { return };
            // A careless producer changes its figures between tries.
            let amount = amount + u64::from(self.random.chance(0.1));
            let ticket = self.attempt(line, node, amount);
            tickets.push(ticket);
            batch.push(json!({"specversion": "1.0", "source": "sim", "id": deed.to_string(), "type": RESOURCE,
                "time": jiff::Timestamp::from_millisecond(time_ms).ok(),
                "data": {"amount": amount, "labels": {"line": ticket.0.to_string(), "org": tenant}}}));
        }
        let sender = self.answers.0.clone();
        match parse_cloudevents(&batch, &charter, meters.now(world, node).wall_ms) {
            Ok(events) => {
                let reply = move |stored: Result<_, _>| {
                    tickets.iter().for_each(|ticket| _ = sender.send((*ticket, stored.is_ok())))
                };
                meters.tell(world, node, |meter, _| meter.handle_events(events, reply));
            }
            Err(bad) => world.fail(format!("good events were read as {bad:?}")),
        }
    }

    /// Commits the oldest reservation, which may have expired; or cancels it, or forgets it.
    fn finish_reservation(&mut self, world: &mut World) {
        let Ok((id, line, node)) = self.reservations.1.try_recv() else { return };
        let (line, now) = (self.tally.lines[line].clone(), world.now(node));
        // A budget that has been reset no longer has the counter.
        let limiter =
            world.hosts[node].limiter().filter(|limiter| limiter.charter().limits.contains_key(&line.counter.0));
        let Some(limiter) = limiter.filter(|_| !is_draining(world, node)) else { return };
        if self.random.chance(0.25) {
            limiter.act(now, id, Action::Cancel, Box::new(drop));
        } else {
            let (amount, sender) = (self.random.u64(1..30), self.answers.0.clone());
            let (ticket, commit) = (
                self.attempt(line, node, amount),
                Action::Commit { amounts: Amounts::One(amount), failed: self.random.bool() },
            );
            limiter.act(
                now,
                id,
                commit,
                Box::new(move |done| done.into_iter().for_each(|_| _ = sender.send((ticket, true)))),
            );
        }
        world.attend(node);
    }

    /// A client cannot know how much of an unanswered adjustment was done, so `reconcile` alone judges these.
    fn adjust(&mut self, world: &mut World, node: usize) {
        let adjustment = Adjustment {
            request_id: self.random.u64(..).to_string(),
            limit: ADJUSTED.to_owned(),
            labels: Vec::new(),
            change: self.random.pick(&[Change::Import(70), Change::Import(9), Change::Credit(20), Change::Reset]),
            reason: "a test".to_owned(),
            actor: "operator".to_owned(),
        };
        if let Some(limiter) = world.hosts[node].limiter() {
            limiter.adjust(world.now(node), adjustment, Box::new(drop));
            world.attend(node);
        }
    }

    /// Checks without a deed have no `request_id`, and share a line.
    fn check(&mut self, world: &mut World, node: usize, deed: Option<usize>) {
        let (now, anyone) = (world.now(node), (self.random.pick(&TENANTS), self.random.u64(1..20)));
        let (tenant, amount) = deed.map_or(anyone, |deed| (self.deeds[deed].tenant, self.deeds[deed].amount));
        let number = deed.unwrap_or(usize::MAX - node);
        let (Some(limiter), Some(line)) =
            (world.hosts[node].limiter(), line_of(world, node, number, tenant, now.wall_ms))
        else {
            return;
        };
        // Checks see a new catalog a moment after the charter shows it. And a line's label is part of its request.
        let window = limiter.holding(now, line.counter.0, &line.counter.2).and_then(|holding| holding.window);
        let differs =
            |other: &Line| Some(other.deed) == deed && (&other.counter, other.end_ms) != (&line.counter, line.end_ms);
        if window != Some(line.counter.1) || is_draining(world, node) || self.tally.lines.iter().any(differs) {
            return;
        }
        // A node may forget a request whose window has passed, so each node is asked at most once.
        let was_asked =
            |other: &Line| Some(other.deed) == deed && other.attempts.iter().any(|attempt| attempt.node == node);
        if self.tally.lines.iter().any(was_asked) {
            return;
        }
        let ticket = self.attempt(Line { is_charged: true, adds_up: deed.is_none(), ..line }, node, amount);
        let (label, id, sender) = (ticket.0.to_string(), deed.map(|deed| deed.to_string()), self.answers.0.clone());
        let charges = [Charge { resource: RESOURCE, labels: &[("line", &label), ("org", tenant)], amount }];
        let reserve_for = deed.filter(|deed| self.deeds[*deed].way == Way::Reserved).map(|_| Span::from_secs(5));
        let (max_wait, request_id, reserved) = (Some(Span::ZERO), id.as_deref(), self.reservations.0.clone());
        let request = Request { charges: &charges, max_wait, request_id, reserve_for, ..Request::default() };
        // A reservation is no usage until it is committed.
        if reserve_for.is_some() {
            self.tally.lines[ticket.0].attempts[ticket.1].fate = Fate::Refused;
        }
        let repeats = self.repeats.0.clone();
        let reply = move |decision: Result<Decision, Invalid>| match decision {
            Ok(Decision { reservation: Some(made), .. }) => _ = reserved.send((made.id, ticket.0, node)),
            decision => {
                if decision.as_ref().is_ok_and(|decision| decision.is_repeat) {
                    _ = repeats.send(ticket);
                }
                _ = sender.send((ticket, decision.is_ok_and(|decision| decision.is_allowed())));
            }
        };
        if let Some(decision) = limiter.check(now, &request, || Box::new(reply.clone())).transpose() {
            reply(decision);
        }
        world.attend(node);
    }
}

/// Where usage at `time_ms` belongs, by the catalog that `node` has.
fn line_of(world: &World, node: usize, deed: usize, tenant: &str, time_ms: i64) -> Option<Line> {
    let (active, key) = (world.hosts[node].mesh()?.charter().limit(RESOURCE)?, Key::of([tenant]));
    let Quantity::Budget { calendar, .. } = active.quantity_for(&key) else { return None };
    let window = calendar.window_at(time_ms);
    let counter = (active.id, window.number, key);
    Some(Line { deed, counter, end_ms: window.end_ms, is_charged: false, adds_up: false, attempts: Vec::new() })
}

/// Its heir decides for it, in a window and at a node that its client cannot know.
fn is_draining(world: &World, node: usize) -> bool {
    world.log.charter().members.get(&world.hosts[node].id).is_none_or(|member| member.draining)
}
