//! Watches every counter of every rate limit: P2 at once, and the facts for P1 and conservation.

use quotamesh_protocol::charter::{ActiveLimit, Charter, Entry};
use quotamesh_protocol::limit::{Over, Quantity};
use quotamesh_protocol::units::{Parts, WHOLE};
use quotamesh_protocol::{Index, Key, LimitId, Span, Time};

use super::reference::{Bound, Fact, Record};
use crate::Workload;
use crate::world::{Answer, Failure, Notice, World};

/// Waste is noticed at least this often.
const SWEEP_EVERY: Span = Span::from_secs(1);

/// Judges the rate limits that refuse, and that count per `tenant` or in all.
///
/// After every step of a node it reads what that node holds. Unless plain refill explains the
/// change, it adds up all the nodes; between such moments the sums only refill.
pub struct RateChecker {
    tenants: Vec<String>,
    counters: Vec<Counter>,
    /// The last entry that moved shares or changed limits. Tokens may be on their way to a node that lacks it.
    last_upheaval: Index,
}

struct Counter {
    limit: LimitId,
    key: Key,
    /// The values that may still be in use somewhere, with the entry that brought each.
    values: Vec<(Index, Bound)>,
    /// What each node may admit beyond the limit.
    emergency: f64,
    /// The largest of `values`.
    bound: Bound,
    seen: Vec<(Time, Option<Held>)>,
    record: Record,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Held {
    rate: Parts,
    capacity: Parts,
    usable: bool,
    balance: f64,
    emergency_used: f64,
}

/// What the nodes can use of one counter, all told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Total {
    pub rate: u64,
    pub capacity: u64,
    pub tokens: f64,
}

fn held(world: &World, node: usize, limit: LimitId, key: &Key) -> Option<Held> {
    let (mesh, now) = (world.hosts[node].mesh()?, world.now(node));
    let holding = mesh.limiter().holding(now, limit, key)?;
    // After a crash a node neither earns nor trades for a while, so it uses only the room that its tokens fill.
    let is_frozen = holding.rate == 0 && mesh.status(now).frozen;
    Some(Held {
        rate: holding.rate,
        capacity: if is_frozen { holding.balance.parts_to_hold(holding.quantity.size()) } else { holding.capacity },
        usable: holding.usable,
        balance: holding.balance.approximately(),
        emergency_used: holding.emergency_used.approximately(),
    })
}

impl Total {
    pub fn of(world: &World, limit: LimitId, key: &Key) -> Total {
        Total::sum(world.places().filter_map(|node| held(world, node, limit, key)))
    }

    fn sum(holdings: impl Iterator<Item = Held>) -> Total {
        holdings.filter(|held| held.usable).fold(Total::default(), |total, held| Total {
            rate: total.rate + u64::from(held.rate),
            capacity: total.capacity + u64::from(held.capacity),
            tokens: total.tokens + held.balance.max(0.0),
        })
    }
}

/// The keys of a limit that can be judged, given the tenants that clients name.
pub(super) fn judged_keys(active: &ActiveLimit, tenants: &[String]) -> Vec<Key> {
    let limit = &active.limit;
    let refuses = matches!(limit.over, Over::Reject | Over::Queue) && !limit.charge_refused;
    match &limit.per[..] {
        _ if !refuses || !matches!(limit.quantity, Quantity::Rate(_)) => Vec::new(),
        [] => vec![Key::default()],
        [label] if label == "tenant" => tenants.iter().map(|tenant| Key::of([tenant.as_str()])).collect(),
        _ => Vec::new(),
    }
}

fn bound_of(active: &ActiveLimit, key: &Key) -> Bound {
    match active.quantity_for(key) {
        Quantity::Rate(rate) => Bound::of(*rate),
        other => unreachable!("a rate limit is not overridden by {other:?}"),
    }
}

impl Counter {
    fn new(world: &World, active: &ActiveLimit, key: Key, index: Index) -> Counter {
        let (bound, emergency) = (bound_of(active, &key), active.limit.emergency as f64);
        Counter {
            limit: active.id,
            key,
            values: vec![(index, bound)],
            emergency,
            bound,
            seen: vec![(world.time(), None); world.hosts.len()],
            record: Record::new(
                Bound { burst: bound.burst + emergency * world.hosts.len() as f64, ..bound },
                world.time(),
            ),
        }
    }

    /// Until a change is in force, the larger value bounds.
    fn follow(&mut self, world: &World, charter: &Charter) {
        let Some(active) = charter.limits.get(&self.limit) else { return };
        let latest = bound_of(active, &self.key);
        if self.values.last().is_some_and(|(_, bound)| *bound != latest) {
            self.values.push((charter.index, latest));
        }
        let in_force = self.values.iter().rposition(|(index, _)| *index <= charter.in_force).unwrap_or(0);
        self.values.drain(..in_force);
        let bound = self.values.iter().map(|(_, bound)| *bound).fold(latest, Bound::larger);
        if std::mem::replace(&mut self.bound, bound) != bound {
            let burst = bound.burst + self.emergency * world.hosts.len() as f64;
            self.record.add(world.time(), Fact::Bound(Bound { burst, ..bound }));
        }
    }

    /// Whether the node's holding is what it was, but for refill.
    fn has_only_refilled(&mut self, world: &World, node: usize) -> bool {
        let now = held(world, node, self.limit, &self.key);
        match (std::mem::replace(&mut self.seen[node], (world.time(), now)), now) {
            ((then, Some(before)), Some(now)) => {
                let share = f64::from(now.rate) / f64::from(WHOLE);
                let earned = self.bound.per_second * share * (world.time() - then).as_secs_f64();
                let gained = (now.balance - now.emergency_used) - (before.balance - before.emergency_used);
                (before.rate, before.capacity, before.usable) == (now.rate, now.capacity, now.usable)
                    && (0.0..=earned + self.bound.tolerance()).contains(&gained)
            }
            ((_, before), now) => before == now,
        }
    }

    fn sweep(&mut self, world: &mut World, last_upheaval: Index) {
        let time = world.time();
        for node in world.places() {
            self.seen[node] = (time, held(world, node, self.limit, &self.key));
        }
        let holdings = || self.seen.iter().filter_map(|(_, held)| *held);
        let total = Total::sum(holdings());
        if total.rate.max(total.capacity) > u64::from(WHOLE) {
            let all: Vec<_> = self.seen.iter().map(|(_, held)| held).collect();
            world.fail(format!("P2: {} has {total:?} of {WHOLE} parts: {all:?}", self.name(world)));
        }
        let reserve: f64 = holdings().map(|held| (self.emergency - held.emergency_used).max(0.0)).sum();
        self.record.add(time, Fact::Spendable(total.tokens + reserve));
        let left = self.most_that_is_left(world, last_upheaval);
        if let Some(left) = left {
            self.record.add(time, Fact::AtMost(left));
        }
        world.note(format_args!("check: {:?} {:?} has {total:?}, and at most {left:?} is left", self.limit, self.key));
    }

    /// Every token that could yet be spent; `None` while some may be where this cannot see them.
    fn most_that_is_left(&self, world: &World, last_upheaval: Index) -> Option<f64> {
        let mut left = 0.0;
        for (node, host) in world.hosts.iter().enumerate() {
            if host.echoes_until >= world.time() || world.holds_echoes(node) {
                return None;
            } else if host.destroyed {
                continue;
            } else if host.life == 0 || !world.is_member(node) {
                left += self.emergency;
                continue;
            }
            let (mesh, journal, held) = (host.mesh()?, host.journal()?, self.seen[node].1?);
            // A crash would bring back what an unsynced write has taken.
            if journal.end() != journal.durable() || mesh.charter().index < last_upheaval {
                return None;
            }
            let sent = mesh.transfers().filter(|transfer| transfer.limit == self.limit && transfer.key == self.key);
            left += sent.map(|transfer| transfer.tokens.approximately().max(0.0)).sum::<f64>();
            left += held.balance.max(0.0) + (self.emergency - held.emergency_used).max(0.0);
        }
        world.log.charter().handovers.is_empty().then_some(left)
    }

    fn name(&self, world: &World) -> String {
        let active = world.log.committed().iter().find_map(|committed| committed.charter.limits.get(&self.limit));
        format!("{} ({:?}) {:?}", active.map_or("", |active| &active.limit.name), self.limit, self.key)
    }
}

impl RateChecker {
    pub fn new(tenants: &[&str]) -> RateChecker {
        let tenants = tenants.iter().map(|tenant| tenant.to_string()).collect();
        RateChecker { tenants, counters: Vec::new(), last_upheaval: 0 }
    }

    fn follow(&mut self, world: &mut World, index: Index) {
        let (earlier, this) = world.log.committed()[..index as usize].split_at(index as usize - 1);
        let charter = this[0].charter.clone();
        let before = earlier.last().map(|committed| &committed.charter);
        let is_routine =
            matches!(this[0].entry, Entry::Blank | Entry::Settle(..) | Entry::Reclaim { .. } | Entry::Return(_));
        let bases = |charter: &Charter| charter.members.values().map(|member| member.base).collect::<Vec<_>>();
        if !is_routine || before.is_some_and(|before| !before.handovers.is_empty() || bases(before) != bases(&charter))
        {
            self.last_upheaval = index;
        }
        for active in
            charter.limits.values().filter(|active| before.is_none_or(|old| !old.limits.contains_key(&active.id)))
        {
            let keys = judged_keys(active, &self.tenants);
            self.counters.extend(keys.into_iter().map(|key| Counter::new(world, active, key, index)));
        }
        self.counters.iter_mut().for_each(|counter| counter.follow(world, &charter));
        if bases(&charter).iter().sum::<Parts>() != WHOLE {
            world.fail(format!("P2: the base shares are {:?} after entry {index}", bases(&charter)));
        }
    }

    fn count(&mut self, world: &World, answer: &Answer) {
        let Some(decision) = answer.outcome.as_ref().ok().filter(|decision| decision.is_allowed()) else { return };
        let charter = world.log.at_version(decision.config_version).expect("a node applies only what is committed");
        // What applies is worked out here, so that a node cannot escape by leaving a limit out of its answer.
        for active in charter.live_limits().filter(|active| active.limit.applies(|name| answer.ask.label(name))) {
            let Ok(key) = active.limit.key(|name| answer.ask.label(name)) else { continue };
            let charges = answer.ask.amounts.iter().filter(|(resource, _)| *resource == active.limit.resource);
            let amount = charges.map(|(_, amount)| amount).sum();
            let counter = self.counters.iter_mut().find(|counter| counter.limit == active.id && counter.key == key);
            if let Some(counter) = counter.filter(|_| amount > 0) {
                counter.record.add(answer.decided_at, Fact::Admitted { node: answer.node, amount });
            }
        }
    }
}

impl Workload for RateChecker {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        match notice {
            Notice::Committed(index) => self.follow(world, *index),
            Notice::Answered(answer) => self.count(world, answer),
            Notice::Stepped(node) => {
                for counter in &mut self.counters {
                    if !counter.has_only_refilled(world, *node) {
                        counter.sweep(world, self.last_upheaval);
                    }
                }
            }
            Notice::Began | Notice::Timer(_) => {
                self.counters.iter_mut().for_each(|counter| counter.sweep(world, self.last_upheaval));
                world.set_timer(SWEEP_EVERY, 0);
            }
            _ => {}
        }
    }

    fn verdict(&mut self, world: &mut World) -> Result<(), Failure> {
        let judge = |counter: &mut Counter| {
            let (at, what) = counter.record.judge().err()?;
            Some(Failure { at, what: format!("{what}, for {}", counter.name(world)) })
        };
        self.counters.iter_mut().filter_map(judge).min_by_key(|failure| failure.at).map_or(Ok(()), Err)
    }
}
