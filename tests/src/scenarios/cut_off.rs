//! One node loses its links to the others, under each policy at once.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, sleep_until};

use super::{Length, TENANT_LIMIT, all_but, at_rest};
use crate::{Counter, Findings, Process, Sample, admitted, eventually, until};

const EMERGENCY: u64 = 100;

/// `after_leader` says which node: 0 is the leader, and 1 the next.
pub(super) async fn cut_off(length: Length, after_leader: usize) -> Findings {
    let policy = format!("on_partition = 'stop'; emergency = {EMERGENCY}");
    let keep = &Counter::parse("keep", TENANT_LIMIT);
    let stop = &Counter::parse("stop", &format!("{TENANT_LIMIT}; on_partition = 'stop'"));
    let emergency = &Counter::parse("emergency", &format!("{TENANT_LIMIT}; {policy}"));
    // It earns next to nothing, so no wasted refill can hide an allowance that a flap has renewed.
    let slow = &Counter::parse("slow-emergency", &format!("rate = '30/day'; {policy}"));
    let cluster = length.cluster(&[keep, stop, emergency, slow], &[]).await;
    let number = (cluster.leader().await + after_leader) % 3;
    let (alone, others) = (&cluster.nodes[number..=number], &all_but(&cluster, number));
    let _everywhere = [keep, stop, emergency].map(|counter| counter.greedy(&cluster.nodes, length.pause()));
    let _alone = slow.greedy(alone, 5 * length.pause());
    sleep(length.seconds(2, 5)).await;

    cluster.relay.isolate(number);
    let (cut, mut findings) = (Instant::now(), Findings::default());
    let lapsed = lapse(stop, &alone[0], cut).await;
    let settled = cut + length.seconds(8, 20)..cut + length.seconds(10, 30);
    sleep_until(settled.end.into()).await;
    let is_late = |sample: &Sample| sample.node == alone[0].name && sample.sent > lapsed.min(cut + length.lease());
    until("a cut-off node serves", async || admitted(&keep.select(is_late)) > 0).await;

    let third = keep.share_served(alone, settled.clone());
    let text = format!("keep: the cut-off node serves {:.1}% of the rate (a third)", 100.0 * third);
    findings.target((0.32..0.35).contains(&third), text);
    let late = admitted(&stop.select(is_late));
    findings.promise(late == 0, format!("stop: it stops {:.1?} after the cut, and admits {late} later", lapsed - cut));
    let whole = stop.share_served(others, settled.clone());
    let (from, first) = (settled.start - cut, first_whole_second(stop, others, cut));
    let text =
        format!("stop: from {from:?} the others serve {:.1}% (at least 98%); they first do at {first}", 100.0 * whole);
    findings.target(whole >= 0.98, text);
    let spent = admitted(&emergency.select(is_late));
    findings.promise(spent <= EMERGENCY, format!("emergency: it admits {spent} after its lease (at most {EMERGENCY})"));

    for _ in 0..length.pick(1, 2) {
        cluster.relay.heal();
        at_rest(&cluster).await;
        sleep(Duration::from_secs(1)).await;
        cluster.relay.isolate(number);
        lapse(stop, &alone[0], Instant::now()).await;
        sleep(Duration::from_secs(1)).await;
    }
    until("the allowance is spent", async || slow.admitted() >= EMERGENCY).await;
    findings.bound(&[keep], 0);
    findings.bound(&[stop], 0);
    // On a slow machine the others may be without a lease for a moment too.
    findings.bound(&[emergency], length.pick(3, 1) * EMERGENCY);
    findings.bound(&[slow], EMERGENCY);
    findings
}

/// A time after which `node` has no lease, and cannot get one while it stays cut off.
async fn lapse(stop: &Counter, node: &Process, cut: Instant) -> Instant {
    // A grant that was on its way at the cut may still arrive, and a slow node may read it late.
    let is_sure = |sample: &Sample| sample.node == node.name && sample.sent > cut + Duration::from_secs(1);
    eventually("the lease ends", async || {
        let samples = stop.select(is_sure);
        let unleased = samples.iter().rev().take_while(|sample| sample.reason.as_deref() == Some("no_lease"));
        unleased.map(|sample| sample.answered).min().filter(|since| since.elapsed() > Duration::from_millis(500))
    })
    .await
}

fn first_whole_second(counter: &Counter, nodes: &[Arc<Process>], cut: Instant) -> String {
    let at = |second| cut + Duration::from_secs(second);
    // Greedy clients take tokens in lumps, so one second alone says little.
    let is_whole = |from: &u64| (2..5).all(|length| counter.share_served(nodes, at(*from)..at(from + length)) >= 0.95);
    (2..cut.elapsed().as_secs()).find(is_whole).map_or("no time".to_owned(), |second| format!("{second}s"))
}
