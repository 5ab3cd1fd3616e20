//! Growing, draining, restarting and replacing nodes.

use std::sync::Arc;
use std::time::Duration;

use quotamesh_tests::{Cluster, Load, Plan, Process, Sample, excess, until};
use serde_json::{Value, json};

const RATES: &str = r#"
[[limit]]
name = "steady"
resource = "steady"
rate = "80/s"
burst = 400

[[limit]]
name = "greedy"
resource = "greedy"
rate = "10/s"
burst = 30
max_wait = "0s"
"#;

const BUDGET: &str = r#"
[[limit]]
name = "tokens"
resource = "tokens"
budget = "900/year"
max_wait = "5s"
"#;

fn without(nodes: &[Arc<Process>], left_out: &Process) -> Vec<Arc<Process>> {
    nodes.iter().filter(|node| node.name != left_out.name).cloned().collect()
}

/// Half of one limit, and several times another.
struct Traffic {
    steady: Load,
    greedy: Load,
}

impl Traffic {
    async fn aim_at(&self, nodes: &[Arc<Process>]) {
        self.steady.aim_at(nodes).await;
        self.greedy.aim_at(nodes).await;
    }

    async fn assert_none_refused(&self, step: &str) {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let samples = self.steady.take();
        let refused: Vec<&Sample> = samples.iter().filter(|sample| sample.status != 200).collect();
        assert!(
            !samples.is_empty() && refused.is_empty(),
            "{step}: {} refused, first {:?}",
            refused.len(),
            refused.first()
        );
    }
}

#[tokio::test]
async fn under_load_a_mesh_grows_drains_restarts_and_replaces_a_disk_within_its_bounds() {
    let mut cluster = Cluster::start(Plan { limits: RATES, distant: true, ..Plan::default() }).await;
    let traffic = Traffic {
        steady: Load::start(&cluster.nodes, json!({"resource": "steady"}), 40.0),
        greedy: Load::start(&cluster.nodes, json!({"resource": "greedy"}), 60.0),
    };
    for members in [4, 5] {
        cluster.grow().await;
        traffic.aim_at(&cluster.nodes).await;
        cluster.settled(members).await;
        traffic.assert_none_refused("growing").await;
    }

    let drained = &cluster[1];
    cluster[0].cli(&["member", "drain", &drained.name]).await.ok();
    let serving = without(&cluster.nodes, drained);
    traffic.aim_at(&serving).await;
    cluster[0].cli(&["member", "retire", &drained.name]).await.ok();
    drained.exited().await;
    cluster.settled(4).await;
    traffic.assert_none_refused("draining").await;

    for node in &serving {
        traffic.aim_at(&without(&serving, node)).await;
        node.restart().await;
        traffic.aim_at(&serving).await;
        traffic.assert_none_refused(&format!("restarting {}", node.name)).await;
    }

    cluster[0].destroy();
    cluster[0].spawn();
    let retire = async || cluster[2].cli(&["member", "retire", "eu", "--confirm"]).await.code == Some(0);
    until("the lost node is retired", retire).await;
    cluster[0].ready().await;
    cluster.settled(4).await;
    until("the replacement serves", async || cluster[0].check(&json!({"resource": "steady"})).await.status == 200)
        .await;

    traffic.steady.finish().await;
    let greedy = traffic.greedy.finish().await;
    assert!(greedy.iter().any(|sample| sample.status == 429), "the greedy client must reach its limit");
    assert!(excess(&greedy, 10.0) <= 30.0, "{} over the rate", excess(&greedy, 10.0));
}

/// Spends in tens until the mesh refuses, and gives what it had left.
async fn spend_all(node: &Process) -> u64 {
    let mut spent = 0;
    while node.check(&json!({"resource": "tokens", "amount": 10})).await.status == 200 {
        spent += 10;
    }
    spent
}

async fn actions(node: &Process) -> String {
    node.cli(&["audit", "--json"]).await.ok()
}

#[tokio::test]
async fn retiring_shows_the_worst_case_needs_confirming_and_writes_off_what_was_held() {
    let cluster = Cluster::three(BUDGET).await;
    assert!(cluster[0].cli(&["member", "retire", "ap", "--confirm"]).await.error().contains("is running"));
    assert!(cluster[0].cli(&["member", "drain", "mars"]).await.error().contains("no member is named"));
    cluster[2].check(&json!({"resource": "tokens", "amount": 50})).await.expect(200);
    cluster[2].kill();
    until("ap is unreachable", async || cluster[0].mesh_view().await["members"][0]["reachable"] == false).await;

    let asked = cluster[0].cli(&["member", "retire", "ap"]).await;
    assert!(["Unknown:", "Worst case:", "300"].iter().all(|text| asked.stdout.contains(text)), "{}", asked.stdout);
    assert!(asked.error().contains("--confirm"));
    cluster[0].admin.post("/v1/members/ap/retire", &json!({})).await.expect(409);
    cluster[0].cli(&["member", "retire", "ap", "--confirm", "--reason", "flooded"]).await.ok();
    cluster.settled(2).await;
    let mut spent = 0;
    until("the survivors' stock is spent", async || {
        spent += spend_all(&cluster[0]).await;
        spent >= 590
    })
    .await;
    assert!(spent + spend_all(&cluster[1]).await <= 600);

    cluster[1].cli(&["member", "forgive", "tokens", "--reason", "it spent little"]).await.ok();
    until("what it held is free", async || spend_all(&cluster[0]).await > 0).await;
    for action in ["member.retire", "flooded", "limit.forgive"] {
        until(&format!("{action} is in the audit trail"), async || actions(&cluster[0]).await.contains(action)).await;
    }
}

#[tokio::test]
async fn a_retired_node_that_comes_back_stops_and_never_starts_again() {
    let cluster = Cluster::three(RATES).await;
    cluster.relay.isolate(2);
    let retire = async || cluster[0].cli(&["member", "retire", "ap", "--confirm"]).await.code == Some(0);
    until("ap is retired", retire).await;
    cluster.relay.heal();
    assert!(!cluster[2].exited().await.success());
    cluster.relay.isolate(2);
    cluster[2].spawn();
    assert!(!cluster[2].exited().await.success());
    assert_eq!(cluster[2].log().matches("has been retired; to join again").count(), 2);
}

#[tokio::test]
async fn a_mesh_of_two_can_drain_and_retire_its_leader() {
    let cluster = Cluster::start(Plan { nodes: 2, limits: BUDGET, ..Plan::default() }).await;
    let leaving = cluster.leader().await;
    let (leaving, staying) = (&cluster[leaving], &cluster[1 - leaving]);
    leaving.check(&json!({"resource": "tokens", "amount": 100})).await.expect(200);
    assert_eq!(staying.cli(&["member", "drain", &leaving.name, "--json"]).await.json()["state"], "drained");
    assert!(staying.cli(&["member", "drain", &staying.name]).await.error().contains("no other member"));
    staying.cli(&["member", "retire", &leaving.name]).await.ok();
    leaving.exited().await;
    cluster.settled(1).await;
    let members: Value = staying.cli(&["member", "list", "--json"]).await.json();
    assert_eq!(members["members"][0]["share"], 1.0);
    assert_eq!(spend_all(staying).await, 800, "a drain loses nothing and makes nothing");
}

#[tokio::test]
async fn a_drained_nodes_reservations_outlive_it() {
    let cluster = Cluster::three("[[limit]]\nname = 'jobs'\nresource = 'jobs'\nconcurrent = 3\nmax_wait = '5s'").await;
    let jobs =
        |id: &str, amount: u64| json!({"resource": "jobs", "amount": amount, "request_id": id, "ttl_ms": 600_000});
    let held = cluster[2].http.post("/v1/reservations", &jobs("first", 1)).await.expect(201);
    cluster[0].cli(&["member", "drain", "ap"]).await.ok();
    cluster[0].cli(&["member", "retire", "ap"]).await.ok();
    cluster[2].exited().await;
    cluster.settled(2).await;

    let reserve_all = async || cluster[0].http.post("/v1/reservations", &jobs("second", 3)).await.status;
    assert_eq!(reserve_all().await, 429, "the first job still holds its place");
    let commit = format!("/v1/reservations/{}/commit", held["id"].as_str().unwrap());
    cluster[1].http.post(&commit, &json!({})).await.expect(200);
    until("its place is free", async || reserve_all().await == 201).await;
}
