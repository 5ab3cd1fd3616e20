//! Changes of leader, planned and not, and a bad network.

use std::time::Instant;

use quotamesh_sim::compare::shapes::Spread;
use tokio::time::sleep;

use super::{Length, TENANT_LIMIT, all_but, arrivals, at_rest};
use crate::{Cluster, Counter, Findings, until};

fn keep_and_stop(terms: &str) -> [Counter; 2] {
    [Counter::parse("keep", terms), Counter::parse("stop", &format!("{terms}; on_partition = 'stop'"))]
}

pub(super) async fn greedy_through_faults(length: Length) -> Findings {
    let [keep, stop] = &keep_and_stop(TENANT_LIMIT);
    let cluster = length.cluster(&[keep, stop], &[]).await;
    cluster.relay.set_loss(0.05);
    let _clients = [keep, stop].map(|counter| counter.greedy(&cluster.nodes, length.pause()));
    sleep(length.seconds(2, 8)).await;
    let leader = cluster.leader().await;
    cluster[leader].kill();
    sleep(length.seconds(7, 18)).await;
    cluster[leader].start().await;
    sleep(length.seconds(1, 6)).await;
    cluster.relay.isolate(cluster.leader().await);
    sleep(length.seconds(7, 20)).await;
    cluster.relay.heal();
    at_rest(&cluster).await;
    let healed = Instant::now();
    sleep(length.seconds(1, 10)).await;
    let mut findings = Findings::default();
    for counter in [keep, stop] {
        findings.bound(&[counter], 0);
        let share = counter.share_served(&cluster.nodes, healed..Instant::now());
        let text =
            format!("{}: {:.1}% of the rate is served afterwards (at least 90%)", counter.limit.name, 100.0 * share);
        findings.target(share >= 0.9, text);
    }
    findings
}

/// The short runs have a fifth of the rate and the same burst, of which a third covers all that a node is asked.
fn covered_limits(length: Length) -> [Counter; 2] {
    keep_and_stop(length.pick("rate = '6000/min'; burst = 6000", TENANT_LIMIT))
}

/// A node with a `keep` share never needs another, so only `stop` depends on how fast a leader is elected.
fn count_refusals(length: Length, findings: &mut Findings, [keep, stop]: [&Counter; 2]) {
    for (counter, is_promise) in [(keep, length == Length::Short), (stop, false)] {
        let (refused, asked) = (counter.select(|sample| !sample.is_admitted()), counter.samples().len());
        let cause = refused.first().map(|first| format!(", the first at {} for {:?}", first.node, first.reason));
        let text = format!("{}: {} of {asked} refused{}", counter.limit.name, refused.len(), cause.unwrap_or_default());
        match is_promise {
            true => findings.promise(refused.is_empty(), text),
            false => findings.target(refused.is_empty(), text),
        }
        findings.bound(&[counter], 0);
    }
}

async fn epoch(cluster: &Cluster) -> u64 {
    cluster[0].mesh_view().await["epoch"].as_u64().expect("the node is running")
}

pub(super) async fn rotation(length: Length) -> Findings {
    let [keep, stop] = &covered_limits(length);
    let cluster = length.cluster(&[keep, stop], &[("--rotate-every", length.pick("4s", "8s"))]).await;
    let first = epoch(&cluster).await;
    let load = arrivals(keep, length.pick(0.3, 0.9), Spread::Skewed, length.seconds(6, 40));
    let (lag, _) = tokio::join!(keep.play(&cluster.nodes, &load), stop.play(&cluster.nodes, &load));
    let (mut findings, changes) = (Findings::default(), epoch(&cluster).await - first);
    findings.punctual(lag);
    findings.target(changes >= 3, format!("{changes} changes of leader under skewed load (at least 3)"));
    until("the leader changes", async || epoch(&cluster).await > first).await;
    count_refusals(length, &mut findings, [keep, stop]);
    findings
}

pub(super) async fn failover(length: Length) -> Findings {
    let [keep, stop] = &covered_limits(length);
    let cluster = length.cluster(&[keep, stop], &[]).await;
    let leader = cluster.leader().await;
    let survivors = all_but(&cluster, leader);
    let mut load = arrivals(keep, 0.9, Spread::Even, length.seconds(6, 30));
    load.retain(|arrival| arrival.node < survivors.len());
    let kill = async {
        sleep(length.seconds(1, 5)).await;
        cluster[leader].kill();
        let killed = Instant::now();
        cluster.leader().await;
        killed.elapsed()
    };
    let (lag, _, leaderless) = tokio::join!(keep.play(&survivors, &load), stop.play(&survivors, &load), kill);
    let mut findings = Findings::default();
    findings.punctual(lag);
    findings.target(leaderless < length.lease(), format!("a new leader after {leaderless:.1?} (within the lease)"));
    count_refusals(length, &mut findings, [keep, stop]);
    findings
}
