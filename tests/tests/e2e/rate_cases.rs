//! Mistakes that users of other rate limiters have reported, on three distant nodes.

use std::time::{Duration, Instant};

use quotamesh_tests::{Cluster, Counter, Plan, Process, Reply, limit_text, until};
use serde_json::{Value, json};

/// So that no answer depends on how fast a loan arrives.
const PATIENT: &str = "max_wait = '20s'";

async fn distant(limits: &str) -> Cluster {
    Cluster::start(Plan { limits, distant: true, ..Plan::default() }).await
}

async fn serving(terms: &str) -> (Cluster, Counter) {
    let counter = Counter::parse("api", terms);
    (distant(&Counter::limits_file([&counter])).await, counter)
}

fn remaining(reply: &Reply, limit: &str) -> Value {
    let limits = reply.body["limits"].as_array().unwrap_or_else(|| panic!("{}", reply.text));
    limits.iter().find(|status| status["name"] == limit).expect("the limit applies")["remaining"].clone()
}

async fn ask(node: &Process, labels: Value, amount: u64) -> Reply {
    node.check(&json!({"resource": "api", "labels": labels, "amount": amount})).await
}

#[tokio::test]
async fn a_second_node_does_not_admit_again() {
    let (cluster, counter) = serving(&format!("rate = '1/30s'; {PATIENT}")).await;
    let began = Instant::now();
    until("one is admitted", async || counter.ask(&cluster[0], 1).await.is_admitted()).await;
    for turn in 1..30 {
        counter.ask(&cluster[turn % 2], 1).await;
    }
    assert!(counter.admitted() <= 1 + began.elapsed().as_secs() / 30, "{:?}", counter.samples());
}

#[tokio::test]
async fn no_period_brings_a_fresh_burst() {
    let (cluster, counter) = serving("rate = '3/s'; max_wait = '0s'").await;
    let mut ticks = tokio::time::interval(Duration::from_millis(100));
    for turn in 0..100 {
        ticks.tick().await;
        counter.ask(&cluster[turn % 3], 1).await;
    }
    assert!(counter.admitted() > 3 && counter.overshoot() <= 0.0, "{} admitted", counter.admitted());
}

#[tokio::test]
async fn a_childs_refusals_do_not_drain_its_parent() {
    let parent = format!("[[limit]]\nname = 'parent'\nresource = 'api'\nrate = '10/min'\n{PATIENT}\n");
    let cluster = distant(&(parent + &limit_text("api", &format!("rate = '3/min'; {PATIENT}")))).await;
    let (began, mut replies) = (Instant::now(), Vec::new());
    for _ in 0..5 {
        replies.push(ask(&cluster[0], json!({"tenant": "acme"}), 1).await);
    }
    let (passed, seconds) =
        (replies.iter().filter(|reply| reply.status == 200).count() as u64, began.elapsed().as_secs());
    assert!((3..=3 + seconds / 20).contains(&passed), "{replies:?}");
    let left = remaining(&replies[4], "parent").as_u64().unwrap();
    assert!((10..=10 + seconds / 6).contains(&(left + passed)), "{passed} passed, and the parent has {left}");
}

#[tokio::test]
async fn looking_spends_nothing() {
    let (cluster, counter) = serving(&format!("rate = '5/h'; {PATIENT}")).await;
    for turn in 0..10 {
        let reply = cluster[turn % 3].check(&counter.request(0)).await;
        assert_eq!((reply.status, remaining(&reply, "api")), (200, json!(5)));
    }
    assert!(counter.ask(&cluster[0], 5).await.is_admitted());
}

#[tokio::test]
async fn retry_after_is_neither_early_nor_late() {
    let limits = [("10/14s", 1_400), ("1/2s", 2_000)].map(|(rate, gap_ms)| {
        (Counter::parse(&format!("every-{gap_ms}"), &format!("rate = '{rate}'; burst = 1")), gap_ms)
    });
    // One node holds the whole rate, so the time of the next token is known to the millisecond.
    let cluster = Cluster::one(&Counter::limits_file(limits.iter().map(|(counter, _)| counter))).await;
    for (counter, gap_ms) in &limits {
        let is_refused = async || {
            let spent = counter.ask(&cluster[0], 1).await;
            let reply = cluster[0].check(&counter.request(1)).await;
            let Some(told) = reply.body["retry_after_ms"].as_u64().filter(|_| spent.is_admitted()) else {
                return false;
            };
            let passed = spent.sent.elapsed().as_millis() as u64 + 1;
            assert!(told <= *gap_ms && told + passed >= *gap_ms, "told {told} ms, {passed} ms into {gap_ms}");
            assert_eq!(reply.header("retry-after"), Some(told.div_ceil(1_000).to_string().as_str()));
            true
        };
        until("a refusal follows an admission", is_refused).await;
    }
}

#[tokio::test]
async fn more_than_can_ever_fit_is_told_so_and_charged_nothing() {
    let (cluster, counter) = serving(&format!("rate = '1/h'; {PATIENT}")).await;
    let refusal = counter.ask(&cluster[1], 2).await;
    assert_eq!((refusal.status, refusal.reason.as_deref(), refusal.retry_after), (429, Some("never_fits"), None));
    until("the one token is served", async || counter.ask(&cluster[1], 1).await.is_admitted()).await;
}

#[tokio::test]
async fn nobody_waits_for_a_peer_that_has_left() {
    // A request that waited for the absent node would outlast the client's patience.
    let (cluster, counter) = serving("rate = '30/day'; max_wait = '5m'").await;
    cluster[2].stop().await;
    for turn in 0..24 {
        assert_ne!(counter.ask(&cluster[turn % 2], 1).await.status, 0);
    }
    assert!(counter.admitted() >= 18 && counter.overshoot() <= 0.0, "{} admitted", counter.admitted());
}

#[tokio::test]
async fn labels_that_join_to_the_same_text_are_separate_keys() {
    let cluster =
        distant(&format!("[[limit]]\nname = 'api'\nresource = 'api'\nper = ['x', 'y']\nrate = '3/h'\n{PATIENT}")).await;
    for separator in ["_", ",", ":", "\0", ""] {
        let pairs = [(format!("a{separator}b"), "c".to_owned()), ("a".to_owned(), format!("b{separator}c"))];
        for (x, y) in pairs {
            ask(&cluster[0], json!({"x": x, "y": y}), 3).await.expect(200);
            ask(&cluster[0], json!({"x": x, "y": y}), 1).await.expect(429);
        }
    }
}
