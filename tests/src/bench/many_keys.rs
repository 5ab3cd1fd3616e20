//! Millions of live keys: the memory that they take, and the latency of checks among them.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::ensure;
use serde_json::json;
use tokio::time::sleep;

use super::cases::{CONNECTIONS, per_minute};
use super::cores::Cores;
use super::driver::{Pace, Tally, Work};
use super::servers::mesh;
use super::wire::{Keys, Template, check};
use crate::footprint::memory_bytes;
use crate::{Findings, Plan, Process, limit_text};

const BYTES_WANTED: f64 = 100.0;
const TAIL_WANTED: Duration = Duration::from_millis(2);
/// A node finds an idle key within a few seconds, and its allocator takes a few more to return the pages.
const EVICTION: Duration = Duration::from_secs(20);
/// A key that has spent half of a node's share starts to borrow, which is another workload.
const MOST_WITHOUT_BORROWING: u64 = 27;

pub async fn live_keys(node: &Process) -> f64 {
    let metrics = node.admin.get("/metrics").await.text;
    let series = metrics.lines().filter(|line| line.starts_with("quotamesh_limit_live_keys"));
    series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}

/// Makes keys at a node that earns a token a second, each live for `seconds`. Gives how many are live at the end,
/// which on a slow machine is fewer.
async fn fill(node: &Process, keys: Range<u64>, seconds: u64) -> anyhow::Result<f64> {
    let work = Work::new(Template::batch(&check("api", seconds), 100), Keys::Each(keys), 4);
    work.pass(node.http.address).await?.all_admitted()?;
    let live = live_keys(node).await;
    ensure!(live > 0.0, "the node reports no live key");
    Ok(live)
}

/// Long enough for a node to make them all, and short of the minute in which a volatile bucket fills.
fn lifetime(count: u64) -> u64 {
    (count / 300_000).clamp(8, 50)
}

pub async fn memory(cores: Cores, count: u64, until_idle: bool, findings: &mut Findings) -> anyhow::Result<()> {
    let cluster = mesh(cores, Plan { nodes: 1, limits: &per_minute(60), ..Plan::default() }).await?;
    let pid = cluster[0].id()?;
    let resident = || anyhow::Ok(memory_bytes(pid, "VmRSS")? as f64);
    // Buffers and code that any load needs are not the keys'.
    fill(&cluster[0], count..count + 1_000, lifetime(0)).await?;
    let empty = resident()?;
    let live = fill(&cluster[0], 0..count, lifetime(count)).await?;
    let (taken, filled) = ((resident()? - empty).max(1.0), Instant::now());
    let each = taken / live;
    findings.target(each <= BYTES_WANTED, format!("memory: {each:.0} bytes for each of {live} keys (at most 100)"));
    if until_idle {
        let given_back = || anyhow::Ok(1.0 - (resident()? - empty) / taken);
        while given_back()? < 0.8 && filled.elapsed() < Duration::from_secs(lifetime(count)) + EVICTION {
            sleep(Duration::from_millis(500)).await;
        }
        let (share, after) = (100.0 * given_back()?, filled.elapsed());
        findings.target(share >= 80.0, format!("memory: {share:.0}% is given back {after:.0?} later (at least 80%)"));
    }
    Ok(())
}

/// A node of three, at half load: while its tables grow from nothing, and then with `count` keys until they expire.
pub async fn tail(cores: Cores, count: u64, duration: Duration, findings: &mut Findings) -> anyhow::Result<()> {
    let (limits, flags) = (per_minute(180), [("--rotate-every", "6s")]);
    let cluster = mesh(cores, Plan { limits: &limits, flags: &flags, distant: true, ..Plan::default() }).await?;
    let (node, address) = (&cluster[0], cluster[0].http.address);
    let among = |amount| Work::new(Template::post("/v1/check", &check("api", amount)), Keys::Among(count), CONNECTIONS);
    let half = Pace::Open(among(1).drive(address, Pace::Closed, duration / 2).await?.per_second() / 2.0);
    let new_keys = Work { keys: Keys::Each(count..u64::MAX), ..among(10) };
    judge_tail("while tables grow", new_keys.drive(address, half, 2 * duration).await?, findings)?;

    let (began, life) = (Instant::now(), lifetime(count).min(MOST_WITHOUT_BORROWING));
    let live = fill(node, 0..count, life).await?;
    let epoch = async || node.mesh_view().await["epoch"].as_u64().unwrap_or(0);
    // Until the oldest keys have been evicted for a while.
    let (first_epoch, length) =
        (epoch().await, Duration::from_secs(life).saturating_sub(began.elapsed()) + 2 * duration);
    let load = among(1).drive(address, half, length);
    sleep(length / 4).await;
    let file = per_minute(186) + &limit_text("added", "rate = '10/s'");
    cluster[1].admin.post("/v1/catalog/apply", &json!({"file": file, "wait_ms": 60_000})).await.expect(200);
    let tally = load.await?;
    let leaders = epoch().await - first_epoch;
    judge_tail(&format!("with {live} keys, eviction, a new rate and {leaders} changes of leader"), tally, findings)
}

fn judge_tail(when: &str, tally: Tally, findings: &mut Findings) -> anyhow::Result<()> {
    let tally = tally.all_admitted()?;
    let [median, p99, tail, worst] = [0.5, 0.99, 0.999, 1.0].map(|quantile| tally.latency_at(quantile));
    let rest = format!("p50 {median:.1?}, p99 {p99:.1?}, worst {worst:.1?}, at {:.0} a second", tally.per_second());
    findings.target(tail < TAIL_WANTED, format!("tail: p99.9 is {tail:.1?} {when} (under 2 ms); {rest}"));
    Ok(())
}
