//! What a great many overrides cost: to load, to add to, at a restart and in a check.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::footprint::cpu_time;
use crate::{Cluster, Plan, Process};

const PATH: &str = "/v1/limits/many/overrides";
const WAIT_MS: u64 = 80_000;
const BULK: usize = 100_000;
const CONNECTIONS: usize = 32;
const ROUNDS: usize = 5;

/// Two limits that differ only in that `many` is given the overrides.
fn limits(burst: u64) -> String {
    let limit = |name| {
        format!(
            "[[limit]]\nname = '{name}'\nresource = '{name}'\nper = ['tenant']\nrate = '600/min'\nburst = {burst}\n"
        )
    };
    limit("many") + &limit("none")
}

fn request(resource: &str, tenant: usize) -> Value {
    json!({"resource": resource, "labels": {"tenant": format!("tenant-{tenant}")}})
}

async fn timed(work: impl Future) -> Duration {
    let began = Instant::now();
    work.await;
    began.elapsed()
}

/// Three nodes, with round trips of 70, 140 and 200 ms.
pub async fn bench(count: usize, checks: usize) -> anyhow::Result<()> {
    let cluster = Cluster::start(Plan { limits: &limits(600), distant: true, ..Plan::default() }).await;
    let follower = &cluster[(cluster.leader().await + 2) % 3];
    let entry =
        |tenant| json!({"labels": request("many", tenant)["labels"], "rate": format!("{}/min", 900 + tenant % 900)});
    let entries: Vec<Value> = (0..count).map(entry).collect();
    let loading = timed(async {
        for entries in entries.chunks(BULK) {
            follower.admin.post(PATH, &json!({"overrides": entries, "wait_ms": WAIT_MS})).await.expect(200);
        }
    });
    println!("{count} overrides in force at every node: {:.2?}", loading.await);

    for (number, node) in (1..).zip(&cluster.nodes) {
        let (path, rule) = (format!("{PATH}?tenant=new-{number}"), json!({"rate": "5/s", "wait_ms": WAIT_MS}));
        let one_more = timed(async { node.admin.put(&path, &rule).await.expect(200) }).await;
        let file = json!({"file": limits(600 - number), "wait_ms": WAIT_MS});
        let edit = timed(async { node.admin.post("/v1/catalog/apply", &file).await.expect(200) }).await;
        println!("made at {} and in force at every node: an override {one_more:.2?}, a file {edit:.2?}", node.name);
    }

    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let (none, many) =
            (cpu_of_check(follower, "none", checks).await?, cpu_of_check(follower, "many", checks).await?);
        println!("CPU for a check: {none:.2} µs with no overrides, {many:.2} µs with them");
        ratios.push(many / none);
    }
    ratios.sort_by(f64::total_cmp);
    println!("median difference: {:+.1}%", (ratios[ROUNDS / 2] - 1.0) * 100.0);

    follower.stop().await;
    println!("ready after a clean stop: {:.2?}", timed(follower.start()).await);
    follower.kill();
    println!("ready after kill -9: {:.2?}", timed(follower.start()).await);
    assert_eq!(follower.check(&request("many", 0)).await.body["limits"][0]["limit"], 900);
    Ok(())
}

/// Checks each tenant once, and gives the node's processor time for each check in microseconds.
async fn cpu_of_check(node: &Arc<Process>, resource: &'static str, tenants: usize) -> anyhow::Result<f64> {
    let (before, mut clients) = (cpu_time(node.id()?)?, JoinSet::new());
    for first in 0..CONNECTIONS {
        let node = node.clone();
        clients.spawn(async move {
            for tenant in (first..tenants).step_by(CONNECTIONS) {
                node.check(&request(resource, tenant)).await.expect(200);
            }
        });
    }
    clients.join_all().await;
    Ok((cpu_time(node.id()?)? - before).as_secs_f64() * 1e6 / tenants as f64)
}
