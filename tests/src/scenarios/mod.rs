//! Stories of one rate limit in three regions, with round trips of 70, 140 and 200 ms.
//!
//! Each runs at full length on the command line, where every figure is held to its target, and short in the
//! tests, where only the promises are.

mod cut_off;
mod faults;
mod restarts;
mod serving;
mod small;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use parking_lot::Mutex;
use quotamesh_sim::compare::Arrival;
use quotamesh_sim::compare::geography::Geography;
use quotamesh_sim::compare::shapes::{Load, Spread};
pub use serving::Replay;

use crate::{Cluster, Counter, Findings, Plan, Process, until};

const TENANT_LIMIT: &str = "rate = '30000/min'; burst = 6000";

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Scenario {
    /// 450 requests a second jump from region to region, under a limit of 500
    Shifting,
    /// Greedy clients meet 5% loss, kill -9 of the leader, and a partition
    Faults,
    /// The leader hands over, again and again
    Rotation,
    /// The leader is killed, and the survivors get requests that their shares cover
    Failover,
    /// A follower is cut off, and then its link flaps
    CutFollower,
    /// The same for the leader
    CutLeader,
    /// Limits of ten a minute and one in 30 s, and Retry-After
    Small,
    /// Each node restarts cleanly, and then each crashes
    Restarts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Length {
    Short,
    Full,
}

impl Length {
    fn pick<T>(self, short: T, full: T) -> T {
        if self == Length::Short { short } else { full }
    }

    fn seconds(self, short: u64, full: u64) -> Duration {
        Duration::from_secs(self.pick(short, full))
    }

    fn lease(self) -> Duration {
        self.seconds(5, 10)
    }

    /// How long a greedy client rests after a refusal.
    fn pause(self) -> Duration {
        Duration::from_millis(self.pick(250, 40))
    }

    /// Three distant nodes with these counters' limits, once each holds a lease.
    async fn cluster(self, counters: &[&Counter], flags: &[(&str, &str)]) -> Cluster {
        let (limits, lease) = (Counter::limits_file(counters.iter().copied()), format!("{}s", self.lease().as_secs()));
        let flags = [flags, &[("--lease", &lease)]].concat();
        let cluster = Cluster::start(Plan { nodes: 3, limits: &limits, flags: &flags, distant: true }).await;
        at_rest(&cluster).await;
        cluster
    }
}

async fn at_rest(cluster: &Cluster) {
    cluster.settled(cluster.nodes.len()).await;
    for node in &cluster.nodes {
        let has_lease = async || node.admin.get("/debug/ledger?page_size=1").await.body["grants"][0]["live"] == true;
        until(&format!("{} holds a lease", node.name), has_lease).await;
    }
}

fn all_but(cluster: &Cluster, left_out: usize) -> Vec<Arc<Process>> {
    let mut nodes = cluster.nodes.clone();
    nodes.remove(left_out);
    nodes
}

/// Independent arrivals, at a share of the counter's rate.
fn arrivals(counter: &Counter, share_of_limit: f64, spread: Spread, duration: Duration) -> Vec<Arrival> {
    Load { share_of_limit, spread, duration: duration.into() }.shape(&counter.limit, &Geography::default(), 1).arrivals
}

impl Scenario {
    pub async fn run(self, length: Length) -> Findings {
        match self {
            Scenario::Shifting => serving::shifting(length).await,
            Scenario::Faults => faults::greedy_through_faults(length).await,
            Scenario::Rotation => faults::rotation(length).await,
            Scenario::Failover => faults::failover(length).await,
            Scenario::CutFollower => cut_off::cut_off(length, 1).await,
            Scenario::CutLeader => cut_off::cut_off(length, 0).await,
            Scenario::Small => small::small_limits(length).await,
            Scenario::Restarts => restarts::restarts(length).await,
        }
    }

    /// Prints its findings, and says whether all hold. It has a thread of its own, where the harness may panic.
    fn passes(self) -> bool {
        let run = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.expect("cannot start a runtime").block_on(self.run(Length::Full))
        };
        let findings = std::thread::spawn(run).join().unwrap_or_else(|_| {
            let mut findings = Findings::default();
            findings.promise(false, "it did not reach its end");
            findings
        });
        let value = self.to_possible_value().expect("no scenario is hidden");
        println!("{}: {}\n{findings}", value.get_name(), value.get_help().cloned().unwrap_or_default());
        findings.misses() == 0
    }
}

#[derive(clap::Args)]
pub struct Scenarios {
    /// Which to run [default: all]
    names: Vec<Scenario>,
    /// How many run side by side, each with three nodes of its own
    #[arg(long, default_value = "3")]
    jobs: NonZeroUsize,
}

impl Scenarios {
    pub fn execute(self) -> anyhow::Result<()> {
        let chosen = if self.names.is_empty() { Scenario::value_variants() } else { &self.names };
        let (waiting, failed) = (Mutex::new(chosen.iter()), Mutex::new(0));
        let work = || {
            let failures = std::iter::from_fn(|| waiting.lock().next()).filter(|scenario| !scenario.passes()).count();
            *failed.lock() += failures;
        };
        std::thread::scope(|scope| (0..self.jobs.get().min(chosen.len())).for_each(|_| _ = scope.spawn(work)));
        let failed = failed.into_inner();
        anyhow::ensure!(failed == 0, "{failed} of {} scenarios missed", chosen.len());
        Ok(())
    }
}
