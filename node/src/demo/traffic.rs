//! The demo's sample traffic: one tenant, whose requests go mostly to one region at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quotamesh_protocol::Key;
use quotamesh_protocol::limit::{Quantity, Rate};
use serde::Serialize;

use super::{Demo, REGIONS};
use crate::{Charge, Node, Request};

pub const LIMIT: &str = "tenant-api";
pub const TENANT: &str = "acme";
const TICK: Duration = Duration::from_millis(20);
/// Of a longer stall, the requests are dropped rather than sent in one lump.
const MAX_CATCH_UP: Duration = Duration::from_millis(100);
const MOVE_EVERY: Duration = Duration::from_secs(10);
/// Of every ten requests, one goes to each of the two quiet regions.
const ROUND: u64 = 10;
const SAMPLE_EVERY: Duration = Duration::from_secs(1);
const SAMPLES_KEPT: usize = 61;
/// What each organisation has spent of its budget when the demo begins; the first is past a soft threshold.
const SPENT: [(&str, u64); 3] = [(TENANT, 840_000), ("globex", 465_000), ("initech", 120_000)];

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Traffic {
    pub per_second: u32,
    /// The number of the region that gets most of it.
    pub busy: usize,
    /// Whether it moves on to the next region by itself.
    pub roams: bool,
}

/// One region's answers since the demo began.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Tally {
    pub allowed: u64,
    pub refused: u64,
}

/// The tallies at one moment.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Sample {
    /// Since the traffic began.
    pub seconds: f64,
    pub regions: [Tally; 3],
}

impl Default for Traffic {
    /// Nine tenths of the limit: far more than one region's third.
    fn default() -> Traffic {
        Traffic { per_second: 450, busy: 0, roams: true }
    }
}

impl Demo {
    /// Sends requests until it is dropped.
    pub async fn send_traffic(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        let (mut owed, mut sent, mut moved) = (0.0, 0, Instant::now());
        let (began, mut next_sample, mut last_tick) = (moved, moved, moved);
        let mut charted = None;
        self.spend_budgets();
        loop {
            ticks.tick().await;
            if Instant::now() >= next_sample {
                next_sample = Instant::now() + SAMPLE_EVERY - TICK / 2;
                self.take_sample(began.elapsed(), &mut charted);
            }
            if moved.elapsed() >= MOVE_EVERY {
                moved = Instant::now();
                let mut traffic = self.traffic.lock();
                traffic.busy = (traffic.busy + usize::from(traffic.roams)) % REGIONS.len();
            }
            let traffic = self.traffic();
            let since = std::mem::replace(&mut last_tick, Instant::now()).elapsed();
            owed += f64::from(traffic.per_second) * since.min(MAX_CATCH_UP).as_secs_f64();
            while owed >= 1.0 {
                let away = Some((sent % ROUND) as usize).filter(|away| *away < REGIONS.len()).unwrap_or(0);
                self.send_one((traffic.busy + away) % REGIONS.len());
                (owed, sent) = (owed - 1.0, sent + 1);
            }
        }
    }

    /// The tenant's rate, which may have been edited. `None` until every node has confirmed a change.
    pub(super) fn rate_in_force(&self) -> Option<Rate> {
        let charter = self.nodes().iter().map(Node::charter).max_by_key(|charter| charter.index)?;
        match charter.limit(LIMIT)?.quantity_for(&Key::of([TENANT])) {
            Quantity::Rate(rate) if charter.waiting_for(charter.to_settle.catalog).is_empty() => Some(*rate),
            _ => None,
        }
    }

    /// The chart starts again with each new rate, since earlier traffic was bound by another.
    fn take_sample(&self, age: Duration, charted: &mut Option<Rate>) {
        let (rate, mut history) = (self.rate_in_force(), self.history.lock());
        if std::mem::replace(charted, rate) != rate {
            history.clear();
        } else if history.len() == SAMPLES_KEPT {
            history.pop_front();
        }
        history.push_back(Sample { seconds: age.as_secs_f64(), regions: self.tallies() });
    }

    fn spend_budgets(&self) {
        for (node, (org, spent)) in self.nodes().iter().flat_map(|node| SPENT.map(|spent| (node, spent))) {
            let charge = Charge { resource: "tokens", labels: &[("org", org)], amount: spent / REGIONS.len() as u64 };
            drop(node.check(&Request { charges: &[charge], ..Request::default() }));
        }
    }

    /// A stopped node's clients go to the next region, as a load balancer would send them.
    fn send_one(self: &Arc<Self>, preferred: usize) {
        let mut order = (0..REGIONS.len()).map(|step| (preferred + step) % REGIONS.len());
        let Some((region, node)) = order.find_map(|region| Some((region, self.node(region)?))) else { return };
        let charge = Charge { resource: "api", labels: &[("tenant", TENANT)], amount: 1 };
        let (verdict, demo) = (node.check(&Request { charges: &[charge], ..Request::default() }), self.clone());
        node.spawn(async move {
            let is_allowed = verdict.await.is_ok_and(|decision| decision.is_allowed());
            let tally = &mut demo.tallies.lock()[region];
            *(if is_allowed { &mut tally.allowed } else { &mut tally.refused }) += 1;
        });
    }
}
