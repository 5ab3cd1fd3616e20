//! What a restart does to tokens: a clean one keeps them, and a crash makes none.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::{Length, at_rest};
use crate::{Cluster, Counter, Findings, admitted};

const BURST: u64 = 6_000;
/// At each node, before the restarts.
const SPENT: u64 = BURST / 8;
/// Rate that is on its way between two nodes earns nothing.
const SLACK: f64 = 0.01 * BURST as f64;

pub(super) async fn restarts(length: Length) -> Findings {
    let limits = [("volatile", "min"), ("durable", "day")]
        .map(|(name, period)| Counter::parse(name, &format!("rate = '{BURST}/{period}'; max_wait = '20s'")));
    let cluster = Length::Full.cluster(&limits.each_ref(), &[]).await;
    let (mut findings, began) = (Findings::default(), Instant::now());
    // Every node keeps a balance, and has room for what it earns meanwhile. The other key needs loans.
    let borrowing = limits.each_ref().map(|limit| limit.of_tenant("borrowing"));
    for (counter, borrower) in limits.iter().zip(&borrowing) {
        for node in &cluster.nodes {
            counter.ask(node, SPENT).await;
        }
        borrower.ask(&cluster[0], BURST * 3 / 4).await;
    }
    for node in &cluster.nodes {
        node.restart().await;
        at_rest(&cluster).await;
    }
    let counters: Vec<_> = limits.iter().chain(&borrowing).collect();
    for counter in &counters {
        let due = BURST as f64 + counter.bound().per_second * began.elapsed().as_secs_f64();
        let lost = (due - counter.admitted() as f64 - balance(&cluster, counter).await).max(0.0);
        let text = format!("{}, {}: three clean restarts lose {lost:.0} tokens", counter.limit.name, counter.tenant);
        findings.target(lost <= SLACK, format!("{text} of {due:.0} (at most {SLACK})"));
    }
    for counter in &limits {
        // Less a token, which a third of the limit may be rounded down by.
        let (left, nodes) = (BURST / 3 - SPENT - 1, &cluster.nodes);
        let asked =
            tokio::join!(counter.ask(&nodes[0], left), counter.ask(&nodes[1], left), counter.ask(&nodes[2], left));
        let kept = admitted([&asked.0, &asked.1, &asked.2]);
        findings
            .promise(kept == 3 * left, format!("{}: {kept} of {} kept tokens are there", counter.limit.name, 3 * left));
    }
    let clients: Vec<_> = counters.iter().map(|counter| counter.greedy(&cluster.nodes, length.pause())).collect();
    sleep(length.seconds(1, 5)).await;
    // Balances that the clean stop saved have now been spent, and must not come back.
    for node in &cluster.nodes {
        node.kill();
        node.start().await;
        sleep(Duration::from_secs(1)).await;
    }
    sleep(length.seconds(1, 5)).await;
    drop(clients);
    for (counter, borrower) in limits.iter().zip(&borrowing) {
        findings.bound(&[counter, borrower], 0);
    }
    findings
}

/// The tokens that the nodes hold between them.
async fn balance(cluster: &Cluster, counter: &Counter) -> f64 {
    let (path, mut total) = (format!("/debug/ledger?limit={}&key={}", counter.limit.name, counter.tenant), 0.0);
    for node in &cluster.nodes {
        total += node.admin.get(&path).await.expect(200)["shares"][0]["balance"].as_f64().expect("a key has a share");
    }
    total
}
