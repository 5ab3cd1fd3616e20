//! Limits so small that no node's base share serves what one bucket would.

use std::time::Duration;

use tokio::time::sleep;

use super::Length;
use crate::{Cluster, Counter, Findings};

pub(super) async fn small_limits(length: Length) -> Findings {
    // A slow machine needs longer for a loan than the default allows.
    let wait = length.pick("max_wait = '20s'", "");
    let ten = &Counter::parse("ten", &format!("rate = '10/min'; {wait}"));
    let one = &Counter::parse("one", &format!("rate = '1/30s'; {wait}"));
    let retried = &Counter::parse("retried", &format!("rate = '{}'; {wait}", length.pick("3/6s", "10/min")));
    let cluster = Length::Full.cluster(&[ten, one, retried], &[]).await;
    let mut findings = Findings::default();
    ten_at_one_node(&cluster, ten, &mut findings).await;
    races(&cluster, one, length.pick(3, 20), &mut findings).await;
    retries(&cluster, retried, length.pick(1, 2), &mut findings).await;
    findings
}

async fn ten_at_one_node(cluster: &Cluster, ten: &Counter, findings: &mut Findings) {
    let (mut singly, mut at_once) = (Vec::new(), Vec::new());
    for node in &cluster.nodes {
        let counter = ten.of_tenant(format!("singly-{}", node.name));
        for _ in 0..15 {
            counter.ask(node, 1).await;
        }
        singly.push(counter);
        let counter = ten.of_tenant(format!("at-once-{}", node.name));
        counter.ask(node, 10).await;
        counter.ask(node, 1).await;
        at_once.push(counter);
    }
    exactly(10, &singly, "15 requests at one node, for each node", findings);
    exactly(10, &at_once, "a request for 10 and then one for 1, for each node", findings);
}

async fn races(cluster: &Cluster, one: &Counter, races: usize, findings: &mut Findings) {
    let counters: Vec<_> = (0..races).map(|race| one.of_tenant(race)).collect();
    for counter in &counters {
        tokio::join!(counter.ask(&cluster[0], 1), counter.ask(&cluster[1], 1), counter.ask(&cluster[2], 1));
    }
    exactly(1, &counters, "races between three regions", findings);
}

/// A run that is slow enough earns another token, which the bound allows for.
fn exactly(wanted: u64, counters: &[Counter], what: &str, findings: &mut Findings) {
    let counts: Vec<_> = counters.iter().map(Counter::admitted).collect();
    let text = format!("{}: {what}: {counts:?} admitted (exactly {wanted})", counters[0].limit.name);
    match counts.iter().all(|count| *count >= wanted) {
        true => findings.target(counts.iter().all(|count| *count == wanted), text),
        false => findings.promise(false, text),
    }
    findings.bound(&counters.iter().collect::<Vec<_>>(), 0);
}

async fn retries(cluster: &Cluster, limit: &Counter, rounds: usize, findings: &mut Findings) {
    let client = async |number: usize| {
        let (counter, node, mut waits) = (limit.of_tenant(number), &cluster[number], Vec::new());
        // A refusal need not name a time, but a client that keeps asking must soon be told one.
        for _ in 0..200 {
            let sample = counter.ask(node, 1).await;
            match sample.retry_after {
                _ if waits.len() == rounds => break,
                Some(wait) => {
                    sleep(wait).await;
                    waits.push((wait, counter.ask(node, 1).await.is_admitted()));
                }
                None if sample.is_admitted() => {}
                None => sleep(Duration::from_millis(100)).await,
            }
        }
        waits
    };
    let waits = <[_; 3]>::from(tokio::join!(client(0), client(1), client(2))).concat();
    let admitted = waits.iter().filter(|(_, is_admitted)| *is_admitted).count();
    let told: Vec<_> = waits.iter().map(|(wait, _)| wait).collect();
    let text = format!("{admitted} of {} lone clients' retries admitted, after Retry-After of {told:?}", 3 * rounds);
    findings.promise(admitted == 3 * rounds, text);
}
