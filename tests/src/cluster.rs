//! A mesh of real processes.

use std::ops::Index;
use std::sync::Arc;

use quotamesh::demo::Relay;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Port, Process, eventually, until};

pub const SECRET: &str = "a secret for tests that is long enough";
const REGIONS: [&str; 3] = ["eu", "us", "ap"];
/// Of each node's log, when a test fails.
const LINES_SHOWN: usize = 40;

#[derive(Clone, Copy)]
pub struct Plan<'a> {
    /// The founders: `eu`, `us`, `ap`, then `eu2` and so on, each in the region that its name begins with.
    pub nodes: usize,
    /// The text of the limits file.
    pub limits: &'a str,
    /// Further flags of `run`, such as `("--lease", "3s")`.
    pub flags: &'a [(&'a str, &'a str)],
    /// Round trips of 70 ms between eu and us, 140 between us and ap, and 200 between eu and ap.
    pub distant: bool,
}

impl Default for Plan<'_> {
    fn default() -> Self {
        Plan { nodes: 3, limits: "", flags: &[], distant: false }
    }
}

/// Dropping it kills every node, and shows their logs if the test is failing.
pub struct Cluster {
    pub nodes: Vec<Arc<Process>>,
    /// Its nodes have the same numbers.
    pub relay: Relay,
    pub directory: TempDir,
    limits: String,
    flags: Vec<(String, String)>,
    distant: bool,
}

impl Cluster {
    /// Three ready nodes with no delay between them.
    pub async fn three(limits: &str) -> Cluster {
        Cluster::start(Plan { limits, ..Plan::default() }).await
    }

    /// A ready mesh of one.
    pub async fn one(limits: &str) -> Cluster {
        Cluster::start(Plan { nodes: 1, limits, ..Plan::default() }).await
    }

    pub async fn start(plan: Plan<'_>) -> Cluster {
        let cluster = Cluster::prepare(plan);
        cluster.start_all().await;
        cluster
    }

    /// Starts nothing, so that a test can first change a node's flags or files.
    pub fn prepare(plan: Plan<'_>) -> Cluster {
        let mut cluster = Cluster {
            nodes: Vec::new(),
            relay: Relay::new(1),
            directory: tempfile::tempdir().expect("cannot make a temporary directory"),
            limits: plan.limits.to_owned(),
            flags: plan.flags.iter().map(|(flag, value)| (flag.to_string(), value.to_string())).collect(),
            distant: plan.distant,
        };
        (0..plan.nodes).for_each(|_| _ = cluster.prepare_node());
        let seeds = cluster.addresses();
        cluster.nodes.iter().for_each(|node| node.set_flag("--seeds", &seeds));
        cluster
    }

    /// Starts every node that is not running, and waits until all are ready and know the leader.
    pub async fn start_all(&self) {
        self.nodes.iter().filter(|node| !node.is_running()).for_each(|node| node.spawn());
        for node in &self.nodes {
            node.ready().await;
        }
        self.leader().await;
    }

    fn addresses(&self) -> String {
        self.nodes.iter().map(|node| node.advertise.as_str()).collect::<Vec<_>>().join(",")
    }

    /// One more node, not yet started, whose seeds are all the others.
    pub fn prepare_node(&mut self) -> Arc<Process> {
        let (number, mesh) = (self.nodes.len(), Port::udp());
        let region = REGIONS[number % 3];
        let name = if number < 3 { region.to_owned() } else { format!("{region}{}", number / 3 + 1) };
        let advertise = self.relay.attach(mesh.address).expect("cannot open a port of the relay");
        let node = Arc::new(Process::new(&name, self.directory.path().join(&name), mesh, advertise.to_string()));
        node.set_flag("--region", region);
        node.set_flag("--seeds", self.addresses());
        node.set_secret(SECRET);
        if !self.limits.is_empty() {
            node.set_limits(&self.limits);
        }
        self.flags.iter().for_each(|(flag, value)| node.set_flag(flag, value));
        self.nodes.push(node.clone());
        if self.distant {
            self.relay.spread_over_three_regions(self.nodes.len());
        }
        node
    }

    /// Joins one more node, and waits until it is ready.
    pub async fn grow(&mut self) -> Arc<Process> {
        let node = self.prepare_node();
        node.start().await;
        node
    }

    fn running(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|number| self[*number].is_running()).collect()
    }

    /// Waits until all running nodes name the same one of them as leader.
    pub async fn leader(&self) -> usize {
        self.leader_among(&self.running()).await
    }

    pub async fn leader_among(&self, numbers: &[usize]) -> usize {
        eventually("the nodes agree on a leader", async || {
            let mut named = Vec::new();
            for number in numbers {
                named.push(self[*number].mesh_view().await["leader"].clone());
            }
            named.dedup();
            numbers.iter().copied().find(|number| named == [Value::from(self[*number].name.as_str())])
        })
        .await
    }

    /// Waits until every running node sees `members` members, all active or drained, and no share on the move.
    pub async fn settled(&self, members: usize) {
        let is_settled = |view: &Value| {
            let at_rest = |member: &Value| member["state"] == "active" || member["state"] == "drained";
            view["handovers"].as_array().is_some_and(Vec::is_empty)
                && view["members"].as_array().is_some_and(|seen| seen.len() == members && seen.iter().all(at_rest))
        };
        for number in self.running() {
            let node = &self[number];
            until(&format!("{} sees {members} settled members", node.name), async || {
                is_settled(&node.mesh_view().await)
            })
            .await;
        }
    }
}

impl Index<usize> for Cluster {
    type Output = Arc<Process>;

    fn index(&self, number: usize) -> &Arc<Process> {
        &self.nodes[number]
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for node in &self.nodes {
            node.kill();
            if std::thread::panicking() {
                let log = node.log();
                let lines: Vec<&str> = log.lines().collect();
                eprintln!("--- {}\n{}", node.name, lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n"));
            }
        }
    }
}
