//! One node takes a month of events for many tenants, each with a budget and a soft threshold.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use tokio::task::JoinSet;

use super::{event, post};
use crate::footprint::{disk_bytes, memory_bytes};
use crate::{Cluster, Plan, Process};

const LIMITS: &str =
    "[[limit]]\nname = 'tokens'\nresource = 'tokens'\nper = ['tenant']\nbudget = '50000000/month'\nsoft = [0.8]";
const BATCH: u64 = 1_000;
const CONNECTIONS: usize = 4;
const MONTH: SignedDuration = SignedDuration::from_hours(30 * 24);
const QUERIES: u64 = 200;

pub async fn bench(events: u64, tenants: u64) -> anyhow::Result<()> {
    let flags = [("--statement-grace", "60day")];
    let cluster = Cluster::start(Plan { nodes: 1, limits: LIMITS, flags: &flags, distant: false }).await;
    let (node, start, all) = (&cluster[0], Timestamp::now() - MONTH, (events / BATCH).max(10));
    for batches in [0..all / 10, all / 10..all] {
        let (began, next, mut senders) = (Instant::now(), Arc::new(AtomicU64::new(batches.start)), JoinSet::new());
        for _ in 0..CONNECTIONS {
            let (node, next) = (node.clone(), next.clone());
            senders.spawn(async move {
                while let Some(batch) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|batch| *batch < batches.end)
                {
                    let time = start + MONTH.mul_f64(batch as f64 / all as f64);
                    assert_eq!(
                        post(&node, &some_batch(batch, tenants, time, MONTH / all as i32)).await.expect(202)["stored"],
                        BATCH
                    );
                }
            });
        }
        senders.join_all().await;
        let (sent, held) = ((batches.end - batches.start) * BATCH, batches.end * BATCH);
        println!("at {held} events:");
        println!("  ingestion: {:.0} events/s, in batches of {BATCH}", sent as f64 / began.elapsed().as_secs_f64());
        println!(
            "  a month of one tenant: {}",
            query(node, start, |number| (1 + number * 7_919 % tenants).to_string()).await
        );
        println!("  a month of the tenant with 1% of the events: {}", query(node, start, |_| "0".to_owned()).await);
        let (resident, peak) = (memory_bytes(node.id()?, "VmRSS")? >> 20, memory_bytes(node.id()?, "VmHWM")? >> 20);
        println!("  memory: {resident} MiB resident, {peak} MiB at the peak");
        println!("  disk: {} bytes an event", disk_bytes(&node.data_dir()) / held);
    }
    node.kill();
    let began = Instant::now();
    node.start().await;
    assert_eq!(post(node, &some_batch(0, tenants, start, MONTH / all as i32)).await.expect(202)["duplicates"], BATCH);
    println!("from kill -9 to knowing the first batch again: {:.2?}", began.elapsed());
    Ok(())
}

/// Ids are as random as UUIDs, so nothing about them compresses or sorts conveniently.
fn some_batch(number: u64, tenants: u64, from: Timestamp, span: SignedDuration) -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(number).fork();
    let one = |position: u64| {
        let tenant = if position.is_multiple_of(100) { 0 } else { random.u64(1..=tenants) };
        let (id, time) = (format!("{:032x}", random.u128(..)), from + span.mul_f64(position as f64 / BATCH as f64));
        event(id, tenant, random.u64(1..5_000), Some(time))
    };
    (0..BATCH).map(one).collect()
}

async fn query(node: &Process, from: Timestamp, tenant: impl Fn(u64) -> String) -> String {
    let mut times: Vec<Duration> = Vec::new();
    for number in 0..QUERIES {
        let (path, began) =
            (format!("/v1/usage?resource=tokens&where=tenant:{}&from={from}&step=day", tenant(number)), Instant::now());
        assert_eq!(node.http.get(&path).await.expect(200)["complete"], true);
        times.push(began.elapsed());
    }
    times.sort();
    format!("{:.1?} median, {:.1?} at the 99th percentile", times[times.len() / 2], times[times.len() * 99 / 100])
}
