//! Random rate limits, and every way of changing them while the mesh runs.

use fastrand::Rng;
use quotamesh_protocol::charter::{CatalogChange, Entry, KeyOverride};
use quotamesh_protocol::limit::{Limit, OnPartition, Override, Pattern, Quantity, Rate, Selector};
use quotamesh_protocol::{Key, Span};

use super::Dice;
use crate::Workload;
use crate::world::{Notice, World};

/// Each limit has a resource of its own name.
pub(super) const NAMES: [&str; 3] = ["rate-a", "rate-b", "rate-c"];

fn some_rate(random: &mut Rng) -> Quantity {
    let burst: u64 = random.pick(&[1, 2, 4, 10, 30, 100, 100, 6_000]);
    // Those over a minute are durable.
    let fill_time = Span::from_secs(random.pick(&[1, 4, 4, 20, 50, 50, 90, 3_600]));
    let count = random.u64(burst.div_ceil(3)..=2 * burst);
    Quantity::Rate(Rate { count, period: fill_time.scaled(count, burst), burst })
}

/// Mostly a change of one number, which is where a wrong guess about the other would show.
fn resized(random: &mut Rng, quantity: &Quantity) -> Quantity {
    let Quantity::Rate(mut rate) = *quantity else { return some_rate(random) };
    let (numerator, denominator) = random.pick(&[(1, 10), (1, 2), (2, 1), (10, 1)]);
    let scale = |number: &mut u64| *number = (*number * numerator / denominator).clamp(1, 1_000_000);
    match random.u8(..4) {
        0 => scale(&mut rate.count),
        1 => scale(&mut rate.burst),
        2 => [&mut rate.count, &mut rate.burst].into_iter().for_each(scale),
        _ => return some_rate(random),
    }
    Quantity::Rate(rate)
}

fn some_policy(random: &mut Rng) -> OnPartition {
    random.pick(&[OnPartition::Auto, OnPartition::Keep, OnPartition::Stop, OnPartition::Stop])
}

fn some_override(random: &mut Rng, limit: &Limit) -> Override {
    let pattern = Pattern::parse(random.pick(&["a*", "*n*", "*", "ann", "bob"]));
    Override {
        when: Selector([("tenant".to_owned(), vec![pattern])].into()),
        quantity: resized(random, &limit.quantity),
    }
}

pub(super) fn some_limit(random: &mut Rng, position: usize) -> Limit {
    let mut limit = Limit::new(NAMES[position], NAMES[position], some_rate(random));
    limit.on_partition = some_policy(random);
    limit.emergency = random.pick(&[0, 0, 0, 0, 1, 3]);
    limit.max_wait = Span::from_millis(random.pick(&[0, 500, 500, 3_000]));
    if random.chance(0.6) {
        limit.per = vec!["tenant".to_owned()];
        limit.overrides = (0..random.pick(&[0, 0, 1, 2])).map(|_| some_override(random, &limit)).collect();
    }
    limit
}

pub(super) struct Changes {
    random: Rng,
    tenants: &'static [&'static str],
    mean_gap: Span,
    /// Every form that a limit has been given, for returns and rollbacks.
    history: Vec<Limit>,
}

impl Changes {
    pub fn new(mut random: Rng, tenants: &'static [&'static str], limits: Vec<Limit>) -> Changes {
        let mean_gap = Span::from_secs(random.pick(&[2, 6, 15]));
        Changes { random, tenants, mean_gap, history: limits }
    }

    fn some_entry(&mut self, world: &World) -> Entry {
        let (random, charter) = (&mut self.random, world.log.charter());
        let mut change = CatalogChange { base_version: charter.version, ..CatalogChange::default() };
        let earlier = random.pick(&self.history);
        let current = charter.limit(&earlier.name).map(|active| Limit::clone(&active.limit));
        // A removed limit can only return.
        let (mut limit, choice) = current.map_or((earlier.clone(), 0), |limit| (limit, random.u8(..16)));
        let is_keyed = !limit.per.is_empty();
        match choice {
            0..2 => limit = earlier,
            2 => return Entry::Catalog(CatalogChange { remove: vec![limit.name], ..change }),
            3 if random.chance(0.3) => change.reset.push(limit.name.clone()),
            3 => {
                let unused = NAMES.iter().position(|name| self.history.iter().all(|limit| limit.name != *name));
                limit = unused.map_or(limit, |position| some_limit(random, position));
            }
            4..7 => limit.on_partition = some_policy(random),
            7..9 if is_keyed => {
                let rule = some_override(random, &limit);
                limit.overrides.insert(random.usize(..=limit.overrides.len()), rule);
                limit.overrides.truncate(3);
            }
            9 if !limit.overrides.is_empty() => _ = limit.overrides.remove(random.usize(..limit.overrides.len())),
            10..13 if is_keyed => {
                let rule = KeyOverride { quantity: resized(random, &limit.quantity), expires_ms: None };
                let changes = vec![(Key::of([random.pick(self.tenants)]), random.chance(0.6).then_some(rule))];
                return Entry::Overrides { limit: limit.name, changes };
            }
            _ => limit.quantity = resized(random, &limit.quantity),
        }
        self.history.push(limit.clone());
        Entry::Catalog(CatalogChange { put: vec![limit], ..change })
    }
}

impl Workload for Changes {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        if matches!(notice, Notice::Timer(_)) && !world.is_calm() {
            let entry = self.some_entry(world);
            world.submit(entry);
        } else if !matches!(notice, Notice::Began) {
            return;
        }
        world.set_timer(self.random.gap(self.mean_gap), 0);
    }
}
