//! Clients of rate limits. They are sparse but greedy, since one instant can show a minted token.

use fastrand::Rng;
use quotamesh_protocol::charter::ActiveLimit;
use quotamesh_protocol::mesh::Gift;
use quotamesh_protocol::units::{Parts, WHOLE};
use quotamesh_protocol::{Key, Span};

use super::Dice;
use super::changes::NAMES;
use crate::Workload;
use crate::world::{Ask, Notice, World};

/// Timers are numbered by the node that they empty, but for these.
const ACT: u64 = u64::MAX;
const FLURRY: u64 = u64::MAX - 1;

pub(super) struct Clients {
    random: Rng,
    tenants: &'static [&'static str],
    mean_gap: Span,
    /// The share of acts that lend or return at random, beside what the nodes' own policy does.
    whim: f32,
    /// A run of like requests at one node, and how many are left.
    flurry: Option<(usize, Ask, u8)>,
}

impl Clients {
    pub fn new(mut random: Rng, tenants: &'static [&'static str]) -> Clients {
        let mean_gap = Span::from_millis(random.pick(&[600, 1_500, 3_000]));
        let whim = random.pick(&[0.0, 0.2, 0.5]);
        Clients { random, tenants, mean_gap, whim, flurry: None }
    }

    fn some_counter(&mut self, world: &World) -> Option<(std::sync::Arc<ActiveLimit>, &'static str, Key)> {
        let charter = world.log.charter();
        let limits: Vec<_> = charter.limits.values().filter(|active| NAMES.contains(&&*active.limit.name)).collect();
        let active = self.random.choice(limits)?.clone();
        let tenant = if self.random.chance(0.7) { self.tenants[0] } else { self.random.pick(self.tenants) };
        let key = active.limit.key(|_| Some(tenant)).ok()?;
        Some((active, tenant, key))
    }

    /// Takes every whole token that the node shows, usable or not, and then tries for one more.
    fn empty(&mut self, world: &mut World, node: usize, active: &ActiveLimit, tenant: &str, key: &Key) -> Option<()> {
        let shown = world.hosts[node].limiter()?.holding(world.now(node), active.id, key)?.balance.floor();
        for amount in [shown, 1].into_iter().filter(|amount| *amount > 0) {
            world.check(node, Ask { max_wait: Some(Span::ZERO), ..Ask::new(&active.limit.resource, tenant, amount) });
        }
        Some(())
    }

    fn offer(&mut self, world: &mut World, node: usize, active: &ActiveLimit, key: &Key) -> Option<()> {
        let holding = world.hosts[node].limiter()?.holding(world.now(node), active.id, key)?;
        let to = self.random.usize(world.places());
        let to = Some(world.hosts[to].id).filter(|_| to != node)?;
        let mut some_of = |all: Parts| {
            let between = self.random.u32(0..=all);
            self.random.pick(&[0, between, between, all])
        };
        let (rate, capacity) = (some_of(holding.rate), some_of(holding.capacity));
        let gift = Gift { rate, capacity, tokens: holding.balance.portion(some_of(WHOLE), WHOLE) };
        world.note(format_args!("n{node} offers {to} {gift:?} of {:?} {key:?}", active.id));
        world.with_mesh(node, |mesh, now| mesh.offer(now, active.id, key, to, gift))
    }

    fn act(&mut self, world: &mut World) -> Option<()> {
        let (active, tenant, key) = self.some_counter(world)?;
        let node = self.random.usize(world.places());
        if self.random.chance(self.whim) {
            return self.offer(world, node, &active, &key);
        }
        let burst = active.quantity_for(&key).size().max(1);
        let mut ask = Ask::new(&active.limit.resource, tenant, self.random.u64(1..=burst));
        match self.random.u8(..10) {
            0..3 => return self.empty(world, node, &active, tenant, &key),
            3..5 => world.places().for_each(|node| _ = self.empty(world, node, &active, tenant, &key)),
            5 => {
                ask.amounts[0].1 = burst.div_ceil(10);
                if self.flurry.replace((node, ask, 12)).is_none() {
                    world.set_timer(Span::ZERO, FLURRY);
                }
            }
            6 => {
                ask.amounts.push((self.some_counter(world)?.0.limit.resource.clone(), 1));
                world.check(node, ask);
            }
            // Rivals for the same tokens.
            7 => world.places().for_each(|node| _ = world.check(node, ask.clone())),
            _ => _ = world.check(node, ask),
        }
        Some(())
    }
}

impl Workload for Clients {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        match *notice {
            Notice::Began => world.set_timer(self.random.gap(self.mean_gap), ACT),
            Notice::Timer(_) | Notice::Opened(_) if world.is_calm() => {}
            Notice::Timer(ACT) => {
                self.act(world);
                world.set_timer(self.random.gap(self.mean_gap), ACT);
            }
            Notice::Timer(FLURRY) => {
                if let Some((node, ask, left)) = self.flurry.take().filter(|(.., left)| *left > 0) {
                    world.check(node, ask.clone());
                    self.flurry = Some((node, ask, left - 1));
                    world.set_timer(self.random.gap(Span::from_millis(60)), FLURRY);
                }
            }
            Notice::Timer(node) => {
                if let Some((active, tenant, key)) = self.some_counter(world) {
                    self.empty(world, node as usize, &active, tenant, &key);
                }
            }
            Notice::Opened(node) if self.random.bool() => {
                let soon = Span::from_millis(self.random.pick(&[0, 5, 300]));
                world.set_timer(self.random.up_to(soon), node as u64);
            }
            _ => {}
        }
    }
}
