//! The same arrivals through quotamesh and through four rival designs.

pub mod chart;
pub mod faults;
pub mod geography;
mod rivals;
pub mod shapes;
pub mod trace;
pub mod traffic;

use std::collections::BTreeMap;
use std::rc::Rc;

use quotamesh_protocol::charter::{CatalogChange, Charter, Entry, Identity};
use quotamesh_protocol::limit::{Limit, Quantity};
use quotamesh_protocol::{NodeId, Span, Time};

use self::geography::Geography;
use crate::checks::{Bound, Bucket};
use crate::world::{Ask, Failure, Notice, Setup, World};
use crate::{Simulation, Workload};

/// The mesh elects a leader and takes its leases before the first arrival.
const WARM_UP: Span = Span::from_secs(5);

#[derive(Clone, Debug)]
pub struct Arrival {
    pub at: Time,
    pub node: usize,
    pub ask: Rc<Ask>,
}

/// One experiment.
pub struct Shape {
    pub name: String,
    /// Rate limits only.
    pub limits: Vec<Limit>,
    pub geography: Geography,
    /// In order of time.
    pub arrivals: Vec<Arrival>,
}

/// What one design made of a shape.
#[derive(Default)]
struct Run {
    /// When each admitted arrival was decided, and its position.
    admitted: Vec<(Time, usize)>,
    decided_locally: usize,
    bytes: u64,
}

pub struct Score {
    pub design: &'static str,
    /// Tokens admitted, as a share of those that the central bucket admitted.
    pub served: f64,
    /// The most by which any interval exceeded B + R·t, as a share of B.
    pub overshoot: f64,
    /// The share of requests that were answered without waiting for another node.
    pub local: f64,
    pub bytes_per_second: f64,
    /// When it admitted how many tokens.
    pub admissions: Vec<(Time, f64)>,
}

/// The counters that a shape touches, and what each arrival asks of which.
struct Demand {
    bounds: Vec<Bound>,
    charges: Vec<Vec<(usize, f64)>>,
}

impl Arrival {
    pub fn tokens(&self) -> f64 {
        self.ask.amounts.iter().map(|(_, amount)| *amount as f64).sum()
    }
}

impl Shape {
    pub fn duration(&self) -> Span {
        self.arrivals.last().map_or(Span::ZERO, |last| last.at - Time(0)).max(Span::from_secs(1))
    }

    /// The central bucket's score comes first, and quotamesh's last.
    pub fn scores(&self) -> anyhow::Result<Vec<Score>> {
        let demand = self.demand()?;
        let mut runs = rivals::run_all(self, &demand);
        runs.push(("quotamesh", self.run_mesh(self.geography.setup(self.limits.clone()), Vec::new())?));
        let tokens =
            |run: &Run| run.admitted.iter().map(|&(_, position)| self.arrivals[position].tokens()).sum::<f64>();
        let central = tokens(&runs[0].1);
        let score = |(design, run): (&'static str, Run)| Score {
            design,
            served: if central > 0.0 { tokens(&run) / central } else { 1.0 },
            overshoot: demand.worst_overshoot(&run),
            local: run.decided_locally as f64 / self.arrivals.len().max(1) as f64,
            bytes_per_second: run.bytes as f64 / self.duration().as_secs_f64(),
            admissions: run.admitted.iter().map(|&(at, position)| (at, self.arrivals[position].tokens())).collect(),
        };
        Ok(runs.into_iter().map(score).collect())
    }

    fn demand(&self) -> anyhow::Result<Demand> {
        let (name, public_key) = (String::new(), Default::default());
        let founder = Identity { id: NodeId(0), region: name.clone(), address: name.clone(), name, public_key };
        let catalog = CatalogChange { put: self.limits.clone(), ..CatalogChange::default() };
        let mut charter = Charter::default();
        charter.apply(1, 0, Entry::Found { lease: Span::ZERO, members: vec![founder], catalog })?;
        let (mut demand, mut counters) = (Demand { bounds: Vec::new(), charges: Vec::new() }, BTreeMap::new());
        for Arrival { ask, .. } in &self.arrivals {
            let mut charges = Vec::new();
            for (resource, amount) in &ask.amounts {
                let mut named = charter.live_limits().filter(|active| active.limit.resource == *resource).peekable();
                anyhow::ensure!(named.peek().is_some(), "no rate limit names the resource {resource:?}");
                for active in named.filter(|active| active.limit.applies(|name| ask.label(name))) {
                    let key = active.limit.key(|name| ask.label(name)).map_err(|label| {
                        anyhow::anyhow!(
                            "{:?} counts per {label:?}, and the trace has no such column",
                            active.limit.name
                        )
                    })?;
                    let Quantity::Rate(rate) = *active.quantity_for(&key) else { continue };
                    let counter = *counters.entry((active.id, key)).or_insert_with(|| {
                        demand.bounds.push(Bound::of(rate));
                        demand.bounds.len() - 1
                    });
                    charges.push((counter, *amount as f64));
                }
            }
            demand.charges.push(charges);
        }
        Ok(demand)
    }

    fn run_mesh(&self, setup: Setup, mut workloads: Vec<Box<dyn Workload>>) -> Result<Run, Failure> {
        workloads.push(Box::new(Run::default()));
        let (mut simulation, mut asked) = (warm_mesh(setup, workloads)?, Vec::new());
        for (position, arrival) in self.arrivals.iter().enumerate() {
            simulation.run_until(arrival.at + WARM_UP)?;
            asked.extend(simulation.world.check(arrival.node, arrival.ask.clone()).map(|_| position));
        }
        let bytes = simulation.world.network.bytes_sent;
        while simulation.world.oldest_unanswered().is_some() {
            simulation.run_for(Span::from_secs(1))?;
        }
        simulation.verdict()?;
        let mut run = std::mem::take(simulation.workload::<Run>().expect("it was given above"));
        run.admitted.iter_mut().for_each(|(_, ticket)| *ticket = asked[*ticket]);
        run.admitted.sort_unstable();
        Ok(Run { bytes, ..run })
    }
}

/// A healthy mesh that has just finished warming up, with no bytes counted yet.
fn warm_mesh(setup: Setup, workloads: Vec<Box<dyn Workload>>) -> Result<Simulation, Failure> {
    let mut simulation = Simulation::new(setup, workloads);
    simulation.run_for(WARM_UP)?;
    simulation.world.network.bytes_sent = 0;
    Ok(simulation)
}

impl Workload for Run {
    fn notice(&mut self, _: &mut World, notice: &Notice) {
        let Notice::Answered(answer) = notice else { return };
        let Ok(decision) = &answer.outcome else { return };
        self.decided_locally += usize::from(!decision.waited);
        if decision.is_allowed() {
            // Tickets count from zero, and become positions when the run ends.
            self.admitted.push((Time(answer.decided_at.0 - WARM_UP.0), answer.ticket as usize));
        }
    }
}

impl Demand {
    fn full_buckets(&self) -> impl Iterator<Item = Bucket> {
        self.bounds.iter().map(|&bound| Bucket::full(bound, Time(0)))
    }

    fn worst_overshoot(&self, run: &Run) -> f64 {
        let mut buckets: Vec<_> = self.full_buckets().collect();
        let mut worst = 0.0_f64;
        for &(at, position) in &run.admitted {
            for &(counter, amount) in &self.charges[position] {
                let bucket = buckets[counter].refill(at);
                if !bucket.covers(amount) {
                    worst = worst.max((amount - bucket.tokens) / bucket.bound.burst.max(1.0));
                }
                bucket.tokens -= amount;
            }
        }
        worst
    }
}

#[cfg(test)]
mod tests {
    use quotamesh_protocol::limit::Rate;

    use super::shapes::{Load, Spread};
    use super::*;

    #[test]
    fn under_skewed_overload_only_quotamesh_is_local_and_full_and_never_over() {
        let rate = Rate { count: 100, period: Span::from_secs(1), burst: 100 };
        let limit = Limit { max_wait: Span::ZERO, ..Limit::new("api", "api", Quantity::Rate(rate)) };
        let load = Load { share_of_limit: 2.0, spread: Spread::Skewed, duration: Span::from_secs(30) };
        let scores = load.shape(&limit, &Geography::default(), 1).scores().unwrap();
        let [central, even, _, gossip, mesh] = &scores[..] else { panic!("five designs") };
        assert!((2_900..=3_100).contains(&central.admissions.len()) && central.local < 0.9);
        assert!(even.served < 0.8 && even.overshoot == 0.0);
        assert!(gossip.overshoot > 0.0);
        assert!(mesh.served > 0.95 && mesh.overshoot == 0.0 && mesh.local == 1.0, "{}", mesh.served);
    }
}
