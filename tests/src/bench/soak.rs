//! Three nodes under keys that never repeat, to see whether memory and the ledger level off.

use std::time::{Duration, Instant};

use quotamesh_protocol::Span;
use quotamesh_protocol::catalog::notation::parse_span;

use super::driver::{Pace, Work};
use super::many_keys::live_keys;
use super::wire::{Keys, Template, check};
use crate::footprint::{disk_bytes, memory_bytes};
use crate::{Cluster, Findings, Plan, Process, limit_text};

const READINGS: u32 = 30;
const BATCH: usize = 10;
/// Each limit, its terms, the amount that a key takes, and its share of the keys. 15 of 30 needs a loan.
const CHURN: [(&str, &str, u64, f64); 5] = [
    ("local", "rate = '60/min'; burst = 30", 2, 0.7),
    ("borrowing", "rate = '60/min'; burst = 30", 15, 0.1),
    ("stop", "rate = '60/min'; burst = 30; on_partition = 'stop'", 15, 0.05),
    ("durable", "rate = '20/min'; burst = 30", 2, 0.1),
    ("durable-borrowing", "rate = '20/min'; burst = 30", 15, 0.05),
];
/// What is read of each node, and by how much it may rise beyond [`GROWTH`] through noise.
const GAUGES: [(&str, f64); 4] = [("memory, MiB", 4.0), ("disk, MiB", 4.0), ("live keys", 100.0), ("transfers", 200.0)];
const GROWTH: f64 = 1.1;

#[derive(clap::Args)]
pub struct Soak {
    /// How long it runs. Keys live for up to three minutes, so a short run cannot level off
    #[arg(long, default_value = "30m", value_parser = parse_span)]
    duration: Span,
    /// New keys a second, at each node
    #[arg(long, default_value_t = 1_000, value_parser = clap::value_parser!(u32).range(50..=1_000_000))]
    keys: u32,
}

/// In the order of [`GAUGES`].
async fn read(node: &Process) -> anyhow::Result<[f64; 4]> {
    let keys = live_keys(node).await;
    let transfers = node.admin.get("/debug/ledger?page_size=1").await.expect(200)["transfer_count"].as_f64();
    let [memory, disk] = [memory_bytes(node.id()?, "VmRSS")?, disk_bytes(&node.data_dir())];
    Ok([memory as f64 / f64::from(1 << 20), disk as f64 / f64::from(1 << 20), keys, transfers.unwrap_or(0.0)])
}

impl Soak {
    pub async fn run(&self) -> anyhow::Result<Findings> {
        let limits: String = CHURN.iter().map(|(name, terms, ..)| limit_text(name, terms)).collect();
        let flags = [("--rotate-every", "1m")];
        let cluster = Cluster::start(Plan { nodes: 3, limits: &limits, flags: &flags, distant: true }).await;
        let (duration, began, mut loads) = (Duration::from(self.duration), Instant::now(), Vec::new());
        for (number, node) in (0..).zip(&cluster.nodes) {
            for (name, _, amount, share) in CHURN {
                let rate = share * f64::from(self.keys);
                // A node closes a connection that is slow to send its first request, so a light load has few.
                let connections = (rate as usize / BATCH).clamp(1, 16);
                let keys = Keys::Each(number << 48..u64::MAX);
                let work = Work::new(Template::batch(&check(name, amount), BATCH), keys, connections);
                loads.push(work.drive(node.http.address, Pace::Background(rate), duration));
            }
        }
        println!(
            "{:>7}{}",
            "minutes",
            GAUGES.map(|(name, _)| format!("{:>26}", format!("{name} (eu us ap)"))).concat()
        );
        let mut readings = Vec::new();
        for reading in 1..=READINGS {
            tokio::time::sleep_until((began + duration * reading / READINGS).into()).await;
            let nodes = [read(&cluster[0]).await?, read(&cluster[1]).await?, read(&cluster[2]).await?];
            let column = |gauge: usize| format!("{:>26}", nodes.map(|node| format!("{:.0}", node[gauge])).join(" "));
            println!("{:7.1}{}", began.elapsed().as_secs_f64() / 60.0, [0, 1, 2, 3].map(column).concat());
            readings.push(nodes);
        }
        let (mut findings, mut keys, mut refusals) = (Findings::default(), 0, 0);
        for load in loads {
            let tally = load.await?;
            (keys, refusals) = (keys + tally.decisions, refusals + tally.refusals);
        }
        findings.promise(keys > refusals, format!("{keys} keys, of which {refusals} were refused"));
        let thirds: Vec<_> = readings.chunks(readings.len() / 3).collect();
        for (gauge, (name, noise)) in GAUGES.into_iter().enumerate() {
            let peak = |third: usize| thirds[third].iter().flatten().fold(0.0, |peak, node| node[gauge].max(peak));
            let text =
                format!("{name}: peaks of {:.0}, {:.0} and {:.0} in the run's thirds", peak(0), peak(1), peak(2));
            findings.target(peak(2) <= GROWTH * peak(1) + noise, text);
        }
        Ok(findings)
    }
}
