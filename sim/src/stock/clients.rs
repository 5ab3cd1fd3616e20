//! Clients that repeat themselves, go to the wrong region, and contradict what they asked before.

use fastrand::Rng;
use quotamesh_protocol::Span;
use quotamesh_protocol::mesh::Gift;
use quotamesh_protocol::reservation::{Action, Adjustment, Amounts, Change};
use quotamesh_protocol::units::WHOLE;

use super::ORGS;
use super::limits::{self, BYTES, CALLS, JOBS, STOCKS, TOKENS};
use super::record::Record;
use super::wire::{What, Wire};
use crate::fuzz::Dice;
use crate::world::World;

pub struct Clients {
    pub random: Rng,
    pub mean_gap: Span,
    /// Whether limits change, and whether callers and operators do what lies outside P3.
    changes: bool,
    exceeds: bool,
}

impl Clients {
    pub fn new(mut random: Rng) -> Clients {
        let mean_gap = Span::from_millis(random.pick(&[400, 800, 1_500]));
        Clients { mean_gap, changes: random.chance(0.3), exceeds: random.chance(0.4), random }
    }

    fn some_org(&mut self) -> &'static str {
        ORGS[usize::from(self.random.chance(0.2))]
    }

    fn some_amount(&mut self, world: &World, limit: &str) -> u64 {
        let size = world.log.charter().limit(limit).map_or(1, |active| active.limit.quantity.size());
        let most = self.random.pick(&[1, size / 8, size / 3, size / 2, size]).max(1);
        self.random.u64(most.div_ceil(2)..=most)
    }

    fn some_job(&mut self, world: &World, record: &mut Record) -> What {
        let is_reservation = self.random.chance(0.7);
        let resources: &[&'static str] = match is_reservation {
            true => self.random.pick(&[&[TOKENS][..], &[BYTES], &[JOBS], &[TOKENS, JOBS], &[JOBS, BYTES, CALLS]]),
            false => self.random.pick(&[&[TOKENS][..], &[CALLS, TOKENS]]),
        };
        let amounts = resources.iter().map(|resource| (*resource, self.some_amount(world, resource))).collect();
        let ttl = is_reservation.then(|| Span::from_secs(self.random.pick(&[1, 5, 20, 600])));
        let max_wait = self.random.pick(&[None, None, Some(Span::ZERO), Some(Span::from_millis(300))]);
        let has_id = is_reservation || self.random.bool();
        What::Job(record.new_job(world, self.some_org(), amounts, has_id, ttl, max_wait))
    }

    fn some_action(&mut self, record: &Record) -> Option<What> {
        let recent = record.reservations.len().saturating_sub(6);
        let (id, known) =
            self.random.choice(record.reservations.iter().filter(|(_, it)| it.order >= recent).collect::<Vec<_>>())?;
        let (resource, reserved) = self.random.pick(&known.job.amounts);
        let real = self.random.u64(0..=reserved * if self.exceeds { 2 } else { 1 });
        let action = match self.random.u8(..12) {
            0..3 => Action::Commit { amounts: Amounts::Each(vec![(resource.to_owned(), real)]), failed: false },
            3..5 => Action::Commit { amounts: Amounts::All, failed: true },
            5..8 => Action::Cancel,
            8 => Action::Extend(None),
            9 => Action::Release { amounts: Amounts::All, request_id: None },
            10 => Action::Release { amounts: Amounts::One(1), request_id: Some(self.random.u8(..2).to_string()) },
            _ => Action::Read,
        };
        Some(What::Act(*id, action))
    }

    fn some_adjustment(&mut self, world: &World, record: &Record) -> What {
        let amount = self.some_amount(world, TOKENS);
        What::Adjust(Adjustment {
            request_id: record.adjustments.len().to_string(),
            limit: TOKENS.to_owned(),
            labels: vec![("org".to_owned(), self.some_org().to_owned())],
            change: if self.random.bool() { Change::Import(amount) } else { Change::Credit(amount) },
            reason: "a drill".to_owned(),
            actor: "operator".to_owned(),
        })
    }

    /// Moves units whatever the nodes' own policy would do.
    fn offer(&mut self, world: &mut World, node: usize) -> Option<()> {
        let (active, org) = (world.log.charter().limit(self.random.pick(&STOCKS))?.clone(), self.some_org());
        let key = active.limit.key(|_| Some(org)).ok()?;
        let free = world.hosts[node].limiter()?.holding(world.now(node), active.id, &key)?.balance;
        let to = Some(self.random.usize(world.places())).filter(|to| *to != node).map(|to| world.hosts[to].id)?;
        let gift = Gift { tokens: free.portion(self.random.u32(0..=WHOLE), WHOLE), ..Gift::default() };
        world.with_mesh(node, |mesh, now| mesh.offer(now, active.id, &key, to, gift))
    }

    pub fn act(&mut self, world: &mut World, wire: &mut Wire, record: &mut Record) {
        let node = self.random.usize(world.places());
        let mut send = |world: &mut World, record: &mut Record, node, what: What| {
            if wire.send(world, node, what.clone()) {
                record.note_sent(node, &what);
            }
        };
        let what = match self.random.u8(..40) {
            0..13 => Some(self.some_job(world, record)),
            // Rivals for the same units.
            13..15 => {
                for node in world.places() {
                    let job = self.some_job(world, record);
                    send(world, record, node, job);
                }
                None
            }
            15..21 => {
                let Some((first, what)) = self.random.choice(record.repeatable.iter().rev().take(5)).cloned() else {
                    return;
                };
                return send(world, record, if self.random.chance(0.7) { first } else { node }, what);
            }
            21 if self.exceeds => Some(self.some_adjustment(world, record)),
            22 if self.changes => {
                limits::some_change(&mut self.random, world.log.charter()).map(|entry| world.submit(entry));
                None
            }
            23..25 => self.offer(world, node).and(None),
            _ => self.some_action(record),
        };
        if let Some(what) = what {
            let is_repeatable = !matches!(&what, What::Job(job) if !job.has_id);
            // The second comes while the first still waits for its sync, or for a peer.
            for _ in 0..1 + usize::from(is_repeatable && self.random.chance(0.15)) {
                send(world, record, node, what.clone());
            }
        }
    }
}
