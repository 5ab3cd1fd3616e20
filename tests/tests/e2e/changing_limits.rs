//! Changing limits on a running mesh.

use quotamesh_tests::{Cluster, Plan, Printed, Process, Reply, eventually, quotamesh, until};
use reqwest::Method;
use serde_json::{Value, json};

use crate::persistent::{change, command};

/// Long enough for a loaded machine: a change that is in force returns at once.
const WAIT_MS: u64 = 60_000;

/// A yearly window, so that no test straddles the turn of one.
fn budget(name: &str, amount: u64) -> String {
    format!(
        "[[limit]]\nname = '{name}'\nresource = '{name}'\nper = ['org']\nbudget = '{amount}/year'\nmax_wait = '30s'\n"
    )
}

async fn with_file(node: &Process, verb: &str, text: &str, flags: &[&str]) -> Printed {
    let path = node.directory.join("edit.toml");
    std::fs::write(&path, text).unwrap();
    command(node, &[&["limits", verb, path.to_str().unwrap()], flags].concat()).await
}

async fn apply(node: &Process, text: &str) -> String {
    let printed = with_file(node, "apply", text, &["--wait", "60s"]).await.ok();
    assert!(printed.contains("in force"), "{printed}");
    printed
}

async fn spend(node: &Process, amount: u64) -> Reply {
    node.check(&json!({"resource": "tokens", "labels": {"org": "acme"}, "amount": amount})).await
}

/// Spends what is left, from every node in turn, and counts it.
async fn drain(cluster: &Cluster) -> usize {
    let mut spent = 0;
    while spend(&cluster[spent % cluster.nodes.len()], 1).await.status == 200 {
        spent += 1;
    }
    for node in &cluster.nodes {
        assert_eq!(spend(node, 1).await.expect(429)["reason"], "over_limit", "at {}", node.name);
    }
    spent
}

async fn catalog(node: &Process) -> Value {
    node.admin.get("/v1/catalog").await.expect(200)
}

async fn becomes(node: &Process, text: &str) {
    let shows = async || catalog(node).await["file"].as_str().unwrap().contains(text);
    until(&format!("{} has {text}", node.name), shows).await;
}

/// Cuts off a node that does not lead, and gives it and the leader.
async fn isolate_follower(cluster: &Cluster) -> (&Process, &Process) {
    let leader = cluster.leader().await;
    cluster.relay.isolate((leader + 1) % 3);
    (&cluster[(leader + 1) % 3], &cluster[leader])
}

#[tokio::test]
async fn a_lowered_budget_keeps_what_was_spent() {
    let cluster = Cluster::three(&budget("tokens", 100)).await;
    spend(&cluster[0], 1).await.expect(200);
    apply(&cluster[1], &budget("tokens", 10)).await;
    let status = &spend(&cluster[0], 1).await.expect(200)["limits"][0];
    assert_eq!((&status["limit"], &status["remaining"]), (&json!(10), &json!(8)));
    for node in &cluster.nodes {
        let answer = spend(node, 0).await.expect(200);
        assert_eq!((&answer["limits"][0]["limit"], &answer["config_version"]), (&json!(10), &json!(2)));
    }
    assert_eq!(drain(&cluster).await, 8);
}

#[tokio::test]
async fn a_budget_that_is_raised_and_then_lowered_below_its_usage_shows_the_truth() {
    let cluster = Cluster::three(&budget("tokens", 5)).await;
    spend(&cluster[0], 3).await.expect(200);
    apply(&cluster[2], &budget("tokens", 20)).await;
    assert_eq!(spend(&cluster[0], 7).await.expect(200)["limits"][0]["remaining"], 10);
    spend(&cluster[1], 2).await.expect(200);

    let diff = with_file(&cluster[2], "diff", &budget("tokens", 11), &["--json"]).await.json();
    let overdrawn = json!([{"limit": "tokens", "labels": {"org": "acme"}, "used": 12, "new_limit": 11}]);
    assert_eq!((&diff["overdrawn"]["keys"], &diff["config_version"]), (&overdrawn, &json!(2)));
    assert!(apply(&cluster[1], &budget("tokens", 4)).await.contains("org=acme"));
    for node in &cluster.nodes {
        assert_eq!(spend(node, 1).await.expect(429)["limits"][0]["remaining"], 0, "at {}", node.name);
    }

    assert!(
        command(&cluster[0], &["limits", "rollback", "--wait", "60s"]).await.ok().contains("Version 4 is in force")
    );
    assert_eq!(drain(&cluster).await, 8);
}

#[tokio::test]
async fn no_refusal_outlives_the_change_that_lifted_it() {
    let cluster = Cluster::three(&budget("tokens", 3)).await;
    assert_eq!(drain(&cluster).await, 3);
    apply(&cluster[0], &budget("tokens", 4)).await;
    assert_eq!(drain(&cluster).await, 1);
    let more = json!({"budget": "9/year", "wait_ms": WAIT_MS});
    change(&cluster[1].admin, Method::PUT, "/v1/limits/tokens/overrides?org=acme", &more).await.expect(200);
    assert_eq!(drain(&cluster).await, 5);

    let rate =
        |rate| format!("[[limit]]\nname = 'pace'\nresource = 'tokens'\nrate = '{rate}'\nburst = 3\nmax_wait = '30s'");
    apply(&cluster[2], &rate("1/day")).await;
    spend(&cluster[0], 3).await.expect(200);
    assert_eq!(drain(&cluster).await, 0);
    apply(&cluster[2], &rate("1000000/s")).await;
    for node in &cluster.nodes {
        spend(node, 1).await.expect(200);
    }
}

#[tokio::test]
async fn old_versions_stay_readable_at_every_node_through_crashes() {
    let cluster = Cluster::three(&budget("tokens", 5)).await;
    let both = budget("tokens", 6) + &budget("pages", 1);
    with_file(&cluster[1], "apply", &both, &["--reason", "new plan"]).await.ok();
    let per_team = both.replacen("'org'", "'team'", 1);
    assert!(with_file(&cluster[2], "apply", &per_team, &[]).await.error().contains("--reset"));
    assert!(
        with_file(&cluster[2], "apply", &format!("{both}hoem = 'eu'"), &[])
            .await
            .error()
            .contains("edit.toml: line 13")
    );
    assert!(
        with_file(&cluster[2], "diff", &format!("{both}home = 'mars'"), &[])
            .await
            .ok()
            .contains("no node is in its home")
    );
    assert!(with_file(&cluster[2], "apply", "", &[]).await.error().contains("--allow-empty"));
    assert!(with_file(&cluster[2], "apply", &both, &["--if-version", "1"]).await.error().contains("at version 2"));
    with_file(&cluster[2], "apply", &per_team, &["--reset", "tokens"]).await.ok();
    cluster.nodes.iter().for_each(|node| node.kill());
    cluster.start_all().await;
    for node in &cluster.nodes {
        let versions = eventually("the history is whole", async || {
            let versions = command(node, &["limits", "history", "--json"]).await.json()["versions"].take();
            versions.get(2).is_some().then_some(versions)
        });
        let versions = versions.await;
        assert_eq!(
            (&versions[0]["changes"], &versions[1]["reasons"]),
            (&json!(["reset tokens"]), &json!(["new plan"]))
        );
        let first = command(node, &["limits", "show", "1"]).await.ok();
        assert!(first.contains("5/year") && !first.contains("pages"), "{first}");
    }
    let shown = command(&cluster[0], &["limits", "show"]).await.ok();
    assert!(with_file(&cluster[0], "diff", &shown, &[]).await.ok().contains("No change from version 3"));
    cluster[0].check(&json!({"resource": "pages", "labels": {"org": "a"}, "config_version": 2})).await.expect(409);
}

#[tokio::test]
async fn a_change_names_the_node_that_it_waits_for_and_blocks_no_other() {
    let cluster = Cluster::three(&budget("tokens", 9)).await;
    let (cut_off, leader) = isolate_follower(&cluster).await;
    for (version, text) in [(2, budget("tokens", 3)), (3, budget("tokens", 3) + &budget("pages", 1))] {
        let answer = with_file(leader, "apply", &text, &["--wait", "0s", "--json"]).await.json();
        assert_eq!((&answer["state"], &answer["config_version"]), (&json!("pending"), &json!(version)));
    }
    until("only one node is awaited", async || catalog(leader).await["waiting_for"] == json!([cut_off.name])).await;
    cluster.relay.heal();
    until("the change is in force", async || catalog(leader).await["waiting_for"] == json!([])).await;
}

#[tokio::test]
async fn a_cut_off_node_refuses_an_edit_or_holds_it_and_a_conflict_waits_for_a_person() {
    let cluster = Cluster::three(&(budget("tokens", 1) + &budget("pages", 1))).await;
    let (cut_off, leader) = isolate_follower(&cluster).await;
    let (refused, size) = (json!({"file": budget("never", 1)}), json!({"budget": "77/year"}));
    let refusals = tokio::join!(
        cut_off.admin.post("/v1/catalog/apply", &refused),
        cut_off.admin.put("/v1/limits/pages/overrides?org=acme", &size)
    );
    assert_eq!((refusals.0.status, refusals.1.status), (503, 503));
    let held = with_file(cut_off, "apply", &(budget("tokens", 2) + &budget("pages", 22)), &["--hold"]).await.ok();
    assert!(held.contains("held"), "{held}");
    cut_off.kill();
    with_file(leader, "apply", &(budget("tokens", 3) + &budget("pages", 1)), &["--wait", "0s"]).await.ok();
    cut_off.start().await;
    cluster.relay.heal();

    becomes(leader, "22/year").await;
    let sides = command(leader, &["limits", "conflicts"]).await.ok();
    assert!(sides.lines().any(|line| line.contains("3/year") && line.contains("2/year")), "{sides}");
    let id = &leader.admin.get("/v1/catalog/conflicts").await.expect(200)["conflicts"][0]["edits"][0]["id"];
    command(cut_off, &["limits", "settle", "tokens", "--keep", id.as_str().unwrap()]).await.ok();
    becomes(leader, "\"2/year").await;
    assert_eq!(catalog(leader).await["conflicts"], json!([]));
    assert!(!catalog(leader).await["file"].as_str().unwrap().contains("never"));
    leader.admin.get("/v1/limits/pages/overrides?org=acme").await.expect(404);
}

#[tokio::test]
async fn the_limits_file_is_proposed_only_when_it_has_changed() {
    let mut cluster = Cluster::one(&budget("tokens", 1)).await;
    let node = cluster[0].clone();
    apply(&node, &budget("tokens", 2)).await;
    node.set_limits(&format!("# a comment\n{}", budget("tokens", 1)));
    node.restart().await;
    node.logged("--limits differs").await;
    node.set_limits(&budget("tokens", 3).replace("budget", "bugdet"));
    node.reload();
    node.logged("line 5: unknown field").await;
    assert_eq!(catalog(&node).await["config_version"], 2);

    node.set_limits(&budget("tokens", 3));
    node.reload();
    becomes(&node, "3/year").await;
    node.set_limits(&budget("tokens", 4));
    node.restart().await;
    becomes(&node, "4/year").await;
    cluster.grow().await.logged("--limits differs").await;
    assert_eq!(catalog(&node).await["config_version"], 4);
}

#[tokio::test]
async fn overrides_outlive_apply_leave_the_version_alone_and_expire() {
    const PATH: &str = "/v1/limits/tokens/overrides";
    let cluster = Cluster::three(&budget("tokens", 5)).await;
    let (admin, size) = (&cluster[1].admin, async || spend(&cluster[2], 0).await.body["limits"][0]["limit"].take());
    let entry = |org: &str| json!({"labels": {"org": org}, "budget": "1,000/year"});
    let bulk = |entries: Value| json!({"overrides": entries, "wait_ms": WAIT_MS});
    let misspelt = change(admin, Method::POST, PATH, &bulk(json!([entry("a"), {"labels": {"org": "b"}, "bugdet": 1}])))
        .await
        .expect(400);
    assert_eq!(misspelt["field"], "overrides[1].bugdet");
    change(admin, Method::PUT, &format!("{PATH}?ogr=acme"), &json!({"budget": "1/year"})).await.expect(400);
    change(admin, Method::PUT, &format!("{PATH}?org=acme"), &json!({"rate": "1/s"})).await.expect(400);
    let made =
        change(admin, Method::POST, PATH, &bulk(json!([entry("acme"), entry("b"), entry("c")]))).await.expect(200);
    assert_eq!(made["config_version"], 1);
    apply(&cluster[0], &budget("tokens", 6)).await;
    assert_eq!(size().await, 1000);

    change(admin, Method::DELETE, &format!("{PATH}?org=b&wait_ms={WAIT_MS}"), &json!({})).await.expect(200);
    let first = admin.get(&format!("{PATH}?count=1")).await.expect(200);
    let second = admin.get(&format!("{PATH}?cursor={}", first["next"].as_str().unwrap())).await.expect(200);
    assert_eq!(second, json!({"overrides": [{"labels": {"org": "c"}, "budget": "1000/year"}], "next": null}));

    until("an override with an expiry is set", async || {
        let soon = jiff::Timestamp::now() + std::time::Duration::from_secs(3);
        change(admin, Method::PUT, &format!("{PATH}?org=acme"), &json!({"budget": "7/year", "expires_at": soon}))
            .await
            .status
            < 300
    })
    .await;
    until("it expires", async || size().await == 6).await;
}

#[tokio::test]
async fn a_bad_file_is_refused_with_its_line_offline_and_at_founding() {
    let cluster = Cluster::prepare(Plan { nodes: 1, ..Plan::default() });
    let validate = async |text: &str| {
        quotamesh(&["limits", "validate", cluster[0].set_limits(text).to_str().unwrap(), "--nodes", "3"]).await
    };
    let saved = "\u{feff}[[limit]]\r\nname = 'sms'\r\n\r\nresource = 'sms'\r\nrate = '2 / Hour'\r\n";
    let report = validate(saved).await.ok();
    assert!(report.contains("up to 4 in any hour") && report.contains("2/3 of a token"), "{report}");
    validate(include_str!("../../../docs/limits.toml")).await.ok();
    let complaint = "line 6: unknown field \"brust\"; did you mean `burst`?";
    assert!(validate(&format!("{saved}brust = 1")).await.error().contains(complaint));
    cluster[0].spawn();
    assert!(!cluster[0].exited().await.success() && cluster[0].log().contains(complaint));
}
