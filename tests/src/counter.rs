//! The clients of one key of one limit, and the history that they gather.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quotamesh_protocol::Time;
use quotamesh_protocol::catalog::LimitsFile;
use quotamesh_protocol::limit::{Limit, Quantity};
use quotamesh_sim::checks::Bound;
use quotamesh_sim::compare::Arrival;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};

use crate::{Process, Sample, admitted, excess};

/// An open loop holds a connection for each unanswered request. Past this it waits, and falls behind.
const MAX_IN_FLIGHT: usize = 500;
/// Nodes read whole microseconds, so an interval may be this much longer for them.
const CLOCK_GRAIN: Duration = Duration::from_micros(2);

/// The text of a limit that counts per `tenant`, on a resource of its own name. `terms` is TOML, with `;`
/// between its lines.
pub fn limit_text(name: &str, terms: &str) -> String {
    format!("[[limit]]\nname = '{name}'\nresource = '{name}'\nper = ['tenant']\n{}\n", terms.replace(';', "\n"))
}

#[derive(Clone)]
pub struct Counter {
    pub limit: Arc<Limit>,
    pub tenant: String,
    samples: Arc<Mutex<Vec<Sample>>>,
}

/// Clients that run until this is dropped.
pub type Clients = JoinSet<()>;

impl Counter {
    pub fn new(limit: Limit) -> Counter {
        Counter { limit: Arc::new(limit), tenant: "acme".to_owned(), samples: Arc::default() }
    }

    /// Of the limit that [`limit_text`] describes.
    pub fn parse(name: &str, terms: &str) -> Counter {
        let file = LimitsFile::parse(&limit_text(name, terms)).unwrap_or_else(|error| panic!("{name}: {error}"));
        Counter::new(file.limits.into_iter().next().expect("the text holds one limit"))
    }

    /// The limits file that declares these counters' limits.
    pub fn limits_file<'a>(counters: impl IntoIterator<Item = &'a Counter>) -> String {
        let limits = counters.into_iter().map(|counter| Limit::clone(&counter.limit)).collect();
        LimitsFile { limits, ..LimitsFile::default() }.to_toml()
    }

    /// Another key of the same limit, with no history.
    pub fn of_tenant(&self, tenant: impl ToString) -> Counter {
        Counter { limit: self.limit.clone(), tenant: tenant.to_string(), samples: Arc::default() }
    }

    /// A stock is a bucket that never refills.
    pub fn bound(&self) -> Bound {
        match self.limit.quantity {
            Quantity::Rate(rate) => Bound::of(rate),
            ref stock => Bound { per_second: 0.0, burst: stock.size() as f64 },
        }
    }

    pub fn request(&self, amount: u64) -> Value {
        json!({"resource": self.limit.resource, "labels": {"tenant": self.tenant}, "amount": amount})
    }

    pub async fn ask(&self, node: &Process, amount: u64) -> Sample {
        self.send(node, &self.request(amount)).await
    }

    async fn send(&self, node: &Process, request: &Value) -> Sample {
        let sample = Sample::take(node, request).await;
        self.samples.lock().push(sample.clone());
        sample
    }

    /// An open loop: each request leaves at its time, whether or not earlier ones have been answered. Gives
    /// the most by which one left late.
    pub async fn play(&self, nodes: &[Arc<Process>], arrivals: &[Arrival]) -> Duration {
        let (began, mut in_flight, mut lag) = (tokio::time::Instant::now(), JoinSet::new(), Duration::ZERO);
        for arrival in arrivals {
            let due = began + (arrival.at - Time(0)).into();
            sleep_until(due).await;
            while in_flight.try_join_next().is_some() {}
            if in_flight.len() >= MAX_IN_FLIGHT {
                in_flight.join_next().await;
            }
            lag = lag.max(due.elapsed());
            let (counter, node, amount) = (self.clone(), nodes[arrival.node].clone(), arrival.tokens() as u64);
            in_flight.spawn(async move { _ = counter.ask(&node, amount).await });
        }
        in_flight.join_all().await;
        lag
    }

    /// Two greedy clients at each node: one that never waits for a loan, and a slower one that does.
    pub fn greedy(&self, nodes: &[Arc<Process>], pause: Duration) -> Clients {
        let mut clients = Clients::new();
        for node in nodes {
            clients.spawn(self.clone().grab(node.clone(), Some(0), pause));
            clients.spawn(self.clone().grab(node.clone(), None, 5 * pause));
        }
        clients
    }

    /// Doubles its amount at each admission and halves it at each refusal, so that a few requests drain any bucket.
    async fn grab(self, node: Arc<Process>, max_wait_ms: Option<u64>, pause: Duration) {
        let mut amount = 1;
        loop {
            let mut request = self.request(amount);
            if let Some(wait) = max_wait_ms {
                request["max_wait_ms"] = wait.into();
            }
            if self.send(&node, &request).await.is_admitted() {
                amount = (2 * amount).min(self.limit.quantity.size());
            } else {
                amount = (amount / 2).max(1);
                sleep(pause).await;
            }
        }
    }

    pub fn samples(&self) -> Vec<Sample> {
        self.samples.lock().clone()
    }

    pub fn select(&self, is_wanted: impl Fn(&Sample) -> bool) -> Vec<Sample> {
        self.samples.lock().iter().filter(|sample| is_wanted(sample)).cloned().collect()
    }

    pub fn admitted(&self) -> u64 {
        admitted(self.samples.lock().iter())
    }

    /// What `nodes` admitted of the requests that were sent `during` a time, as a share of the refill in it.
    pub fn share_served(&self, nodes: &[Arc<Process>], during: Range<Instant>) -> f64 {
        let is_counted = |one: &Sample| during.contains(&one.sent) && nodes.iter().any(|node| node.name == one.node);
        let refill = self.bound().per_second * (during.end - during.start).as_secs_f64();
        admitted(&self.select(is_counted)) as f64 / refill
    }

    /// The most by which any interval exceeded B + R·t. It is negative if none came that close.
    pub fn overshoot(&self) -> f64 {
        let bound = self.bound();
        let rounding = bound.tolerance() + bound.per_second * CLOCK_GRAIN.as_secs_f64();
        excess(&self.samples.lock(), bound.per_second) - bound.burst - rounding
    }
}
