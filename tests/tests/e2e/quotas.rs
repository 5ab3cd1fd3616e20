//! Budgets, reservations and adjustments, through the API of real processes.

use quotamesh_tests::{Cluster, Plan, Process, Reply, quotas, until};
use serde_json::{Value, json};
use tokio::task::JoinSet;

/// One limit named `it`, of the resource `it`, for each `org`.
fn limit(fields: &str) -> String {
    format!("[[limit]]\nname = 'it'\nresource = 'it'\nper = ['org']\nmax_wait = '20s'\n{fields}\n")
}

fn request(org: &str, amount: u64) -> Value {
    json!({"resource": "it", "labels": {"org": org}, "amount": amount})
}

async fn reserve(node: &Process, org: &str, request_id: &str, amount: u64) -> Reply {
    let mut body = request(org, amount);
    body["request_id"] = json!(request_id);
    node.http.post("/v1/reservations", &body).await
}

async fn act(node: &Process, reservation: &Value, verb: &str, body: Value) -> Reply {
    node.http.post(&format!("/v1/reservations/{}/{verb}", reservation["id"].as_str().unwrap()), &body).await
}

async fn remaining(node: &Process, org: &str) -> u64 {
    node.check(&request(org, 0)).await.body["limits"][0]["remaining"].as_u64().unwrap()
}

/// How many of `count` simultaneous reservations, spread over the nodes, are admitted.
async fn race(cluster: &Cluster, count: usize, amount: u64) -> usize {
    let racer = |number: usize| {
        let node = cluster.nodes[number % cluster.nodes.len()].clone();
        async move { reserve(&node, "acme", &format!("racer-{number}"), amount).await.status }
    };
    let statuses = (0..count).map(racer).collect::<JoinSet<_>>().join_all().await;
    assert!(statuses.iter().all(|status| matches!(status, 201 | 429)), "{statuses:?}");
    statuses.iter().filter(|status| **status == 201).count()
}

#[tokio::test]
async fn thirty_racers_from_three_regions_get_at_most_ten_and_the_rest_can_be_had() {
    let cluster =
        Cluster::start(Plan { limits: &limit("budget = '1000/year'"), distant: true, ..Plan::default() }).await;
    let admitted = race(&cluster, 30, 100).await;
    assert!(admitted <= 10, "{admitted} were admitted");
    for number in admitted..10 {
        let is_admitted =
            async || reserve(&cluster[number % 3], "acme", &format!("late-{number}"), 100).await.status == 201;
        until("the rest is admitted", is_admitted).await;
    }
    for node in &cluster.nodes {
        reserve(node, "acme", "one too many", 1).await.expect(429);
    }
}

#[tokio::test]
async fn kills_under_load_lose_and_repeat_no_reservation() {
    quotas::kill(3).await.unwrap();
}

#[tokio::test]
async fn of_twenty_parallel_reservations_of_half_the_budget_two_pass() {
    assert_eq!(race(&Cluster::one(&limit("budget = '1000/year'")).await, 20, 500).await, 2);
}

#[tokio::test]
async fn a_reservation_that_races_a_commit_is_refused_in_every_order() {
    let cluster = Cluster::one(&limit("budget = '100/year'")).await;
    for org in (0..20).map(|number| number.to_string()) {
        let held = reserve(&cluster[0], &org, "first", 60).await.expect(201);
        reserve(&cluster[0], &org, "before", 60).await.expect(429);
        let (commit, during) =
            tokio::join!(act(&cluster[0], &held, "commit", json!({})), reserve(&cluster[0], &org, "during", 60));
        assert_eq!((commit.status, during.status), (200, 429));
        reserve(&cluster[0], &org, "after", 60).await.expect(429);
    }
}

#[tokio::test]
async fn a_changed_budget_keeps_what_was_used_and_looking_spends_nothing() {
    let cluster = Cluster::one(&limit("budget = '100/year'")).await;
    let node = &cluster[0];
    let resize = async |size: u64| {
        let file = limit(&format!("budget = '{size}/year'"));
        node.admin.post("/v1/catalog/apply", &json!({"file": file, "wait_ms": 60_000})).await.expect(200);
    };
    node.check(&request("a", 1)).await.expect(200);
    resize(10).await;
    assert_eq!(
        node.check(&request("a", 1)).await.expect(200)["limits"],
        json!([{"name": "it", "limit": 10, "remaining": 8}])
    );

    resize(5).await;
    for _ in 0..10 {
        assert_eq!(remaining(node, "b").await, 5);
    }
    node.check(&request("b", 3)).await.expect(200);
    resize(20).await;
    node.check(&request("b", 7)).await.expect(200);
    let ledger = node.admin.get("/debug/ledger?limit=it&key=b").await.expect(200);
    assert_eq!((&ledger["shares"][0]["used"], remaining(node, "b").await), (&json!(10), 10));
    resize(4).await;
    assert_eq!(remaining(node, "b").await, 0);
    assert_eq!(node.check(&request("b", 1)).await.expect(429)["reason"], "over_limit");
}

#[tokio::test]
async fn a_reservation_lives_its_life_at_any_node_and_is_billed_once() {
    let cluster = Cluster::three(&limit("allocation = 900")).await;
    let problem = cluster[0].check(&request("acme", 1)).await.expect(400);
    assert!(problem["detail"].as_str().unwrap().contains("needs a reservation"));
    assert_eq!(cluster[0].http.post("/v1/reservations", &request("acme", 1)).await.expect(400)["field"], "request_id");
    let made = reserve(&cluster[0], "acme", "file", 100).await.expect(201);
    assert_eq!(reserve(&cluster[0], "acme", "file", 100).await.expect(201), made);
    reserve(&cluster[0], "acme", "file", 101).await.expect(422);
    act(&cluster[1], &made, "extend", json!({"ttl_ms": 900_000})).await.expect(200);
    act(&cluster[1], &made, "commit", json!({"amount": 1, "cost": 2})).await.expect(400);
    for node in &cluster.nodes {
        assert_eq!(act(node, &made, "commit", json!({"amount": 80})).await.expect(200)["held"], json!({"it": 80}));
    }
    act(&cluster[2], &made, "cancel", json!({})).await.expect(409);
    act(&cluster[2], &made, "release", json!({"amount": 30})).await.expect(400);
    act(&cluster[2], &made, "release", json!({"amount": 30, "request_id": "trim"})).await.expect(200);
    let page = cluster[1].http.get("/v1/reservations?where=org:acme&state=committed").await.expect(200);
    assert_eq!((&page["reservations"][0]["held"], &page["complete"]), (&json!({"it": 50}), &json!(true)));
    cluster[1].http.get("/v1/reservations/nonsense").await.expect(404);

    let twin = reserve(&cluster[1], "acme", "file", 100).await.expect(201);
    act(&cluster[1], &twin, "commit", json!({"amount": 80})).await.expect(200);
    let usage = async || cluster[2].http.get("/v1/usage?resource=it").await.body;
    until("usage is complete", async || usage().await["complete"] == true).await;
    assert_eq!(usage().await["total"], 80);
    cluster[0].cli(&["reconcile"]).await.ok();
    cluster[0].kill();
    act(&cluster[1], &made, "release", json!({})).await.expect(503);
}

#[tokio::test]
async fn adjustments_come_from_a_command_or_a_file_count_once_and_are_audited() {
    let cluster = Cluster::three(&limit("budget = '900/year'")).await;
    let path = cluster.directory.path().join("usage.csv");
    std::fs::write(&path, "limit,org,amount\nit,acme,700\nit,zeta,5\n").unwrap();
    let import = ["adjust", "import", "--file", path.to_str().unwrap(), "--reason", "migration", "--json"];
    assert_eq!(cluster[0].cli(&import).await.json(), json!({"done": 2, "repeated": 0, "failed": []}));
    assert_eq!(cluster[1].cli(&import).await.json(), json!({"done": 0, "repeated": 2, "failed": []}));
    cluster[2].check(&request("acme", 201)).await.expect(429);
    let credit = ["adjust", "credit", "it", "org=acme", "--amount", "650", "--reason", "goodwill", "--json"];
    assert_eq!(cluster[2].cli(&credit).await.json()["amount"], 650);
    until("the credit is seen", async || remaining(&cluster[0], "acme").await == 850).await;
    assert!(cluster[0].cli(&["adjust", "reset", "it", "--reason", "no key"]).await.error().contains("org"));
    let is_audited =
        async || cluster[1].cli(&["audit", "--action", "adjustment.credit"]).await.ok().contains("goodwill");
    until("the credit is in the audit trail", is_audited).await;
    for node in &cluster.nodes {
        node.cli(&["reconcile"]).await.ok();
    }
}
