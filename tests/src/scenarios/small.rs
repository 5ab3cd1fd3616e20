//! Limits so small that no node's base share serves what one bucket would.

use std::time::Duration;

use tokio::time::sleep;

use super::Length;
use crate::{Cluster, Counter, Findings, until};

pub(super) async fn small_limits(length: Length) -> Findings {
    // On a slow machine a loan may take several tries, and no refill must stand in for it meanwhile.
    let ten = &Counter::parse("ten", length.pick("rate = '10/day'; max_wait = '20s'", "rate = '10/min'"));
    let one = &Counter::parse("one", length.pick("rate = '1/day'; max_wait = '20s'", "rate = '1/30s'"));
    let retried = &Counter::parse("retried", length.pick("rate = '3/6s'; max_wait = '0s'", "rate = '10/min'"));
    let cluster = Length::Full.cluster(&[ten, one, retried], &[]).await;
    let mut findings = Findings::default();
    let singly = async |counter: &Counter, node: usize| {
        for _ in 0..15 {
            counter.ask(&cluster[node], 1).await;
        }
    };
    exactly(length, ten, "15 requests at one node", 3, singly, &mut findings).await;
    let at_once = async |counter: &Counter, node: usize| {
        if counter.ask(&cluster[node], 10).await.is_admitted() {
            counter.ask(&cluster[node], 1).await;
        }
    };
    exactly(length, ten, "a request for 10, and then for 1", 3, at_once, &mut findings).await;
    let race = async |counter: &Counter, _| {
        tokio::join!(counter.ask(&cluster[0], 1), counter.ask(&cluster[1], 1), counter.ask(&cluster[2], 1));
    };
    exactly(length, one, "a race between three regions", length.pick(3, 20), race, &mut findings).await;
    retries(&cluster, retried, length.pick(1, 2), &mut findings).await;
    findings
}

/// Each trial, on a key of its own, should get the whole burst and no more.
async fn exactly(
    length: Length,
    limit: &Counter,
    what: &str,
    trials: usize,
    trial: impl AsyncFn(&Counter, usize),
    findings: &mut Findings,
) {
    let (burst, mut counts) = (limit.limit.quantity.size(), Vec::new());
    let counters: Vec<_> = (0..trials).map(|number| limit.of_tenant(format!("{what} {number}"))).collect();
    for (number, counter) in counters.iter().enumerate() {
        trial(counter, number).await;
        counts.push(counter.admitted());
        if length == Length::Short && counter.admitted() < burst {
            let is_served = async || {
                trial(counter, number).await;
                counter.admitted() >= burst
            };
            until(&format!("{what} gets {burst}"), is_served).await;
        }
    }
    let text = format!("{}: {what}: {counts:?} admitted (exactly {burst} each time)", limit.limit.name);
    findings.target(counts.iter().all(|count| *count == burst), text);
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
