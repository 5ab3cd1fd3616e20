//! What a restart does to tokens: a clean one keeps them, and a crash makes none.

use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::{Length, at_rest};
use crate::{Counter, Findings, until};

const BURST: u64 = 6_000;
/// Each node may be left with a fraction of a token, and rate in flight earns nothing.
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
            counter.ask(node, BURST / 5).await;
        }
        borrower.ask(&cluster[0], BURST * 3 / 4).await;
    }
    for node in &cluster.nodes {
        node.restart().await;
        at_rest(&cluster).await;
    }
    let counters: Vec<_> = limits.iter().chain(&borrowing).collect();
    let greedy = || counters.iter().map(|counter| counter.greedy(&cluster.nodes, length.pause())).collect::<Vec<_>>();
    let clients = greedy();
    for counter in &counters {
        until("what was left is spent", async || counter.admitted() + 3 >= BURST).await;
    }
    sleep(length.seconds(1, 5)).await;
    for counter in &counters {
        let due = BURST as f64 + counter.bound().per_second * began.elapsed().as_secs_f64();
        let (name, tenant, lost) = (&counter.limit.name, &counter.tenant, due - counter.admitted() as f64);
        let text = format!("{name}, {tenant}: after three clean restarts {lost:.0} of {due:.0} tokens are not served");
        findings.target(lost <= SLACK, format!("{text} (at most {SLACK})"));
    }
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
