//! Backup, restore, and recovery from the loss of a majority.

use std::path::PathBuf;

use quotamesh_tests::{Cluster, Plan, Process, quotamesh, until};
use serde_json::{Value, json};

const LIMITS: &str = r#"
[[limit]]
name = "api"
resource = "api"
per = ["tenant"]
rate = "300/s"

[[limit]]
name = "tokens"
resource = "tokens"
per = ["tenant"]
budget = "900/year"
"#;

fn tokens(amount: u64) -> Value {
    json!({"resource": "tokens", "labels": {"tenant": "acme"}, "amount": amount})
}

/// Spends from the budget, and posts as many minutes.
async fn work(node: &Process, amount: u64) {
    node.check(&tokens(amount)).await.expect(200);
    let data = json!({"amount": amount, "labels": {"tenant": "acme"}});
    let event =
        json!({"specversion": "1.0", "source": node.name, "id": amount.to_string(), "type": "minutes", "data": data});
    node.http.post("/v1/events", &event).await.expect(202);
}

async fn usage(node: &Process) -> Value {
    node.http.get("/v1/usage?resource=minutes&where=tenant:acme").await.body["total"].clone()
}

/// The catalog with its history and overrides, the usage, and the audit trail.
async fn records(node: &Process) -> Value {
    json!({
        "catalog": node.cli(&["limits", "show"]).await.ok(),
        "history": node.cli(&["limits", "history", "--json"]).await.json(),
        "override": node.admin.get("/v1/limits/api/overrides?tenant=globex").await.expect(200),
        "usage": usage(node).await,
        "charges": node.http.get("/v1/usage?resource=tokens").await.body["total"],
        "audit": node.cli(&["audit", "--json"]).await.json(),
    })
}

/// Three nodes that have each spent 100 tokens and changed the catalog, and a backup of the first.
async fn backed_up_mesh() -> (Cluster, PathBuf) {
    let cluster = Cluster::three(LIMITS).await;
    for node in &cluster.nodes {
        work(node, 100).await;
    }
    let changed = cluster[1].directory.join("changed.toml");
    std::fs::write(&changed, LIMITS.replace("300/s", "600/s")).unwrap();
    cluster[1].cli(&["limits", "apply", changed.to_str().unwrap()]).await.ok();
    let set = cluster[2].admin.put("/v1/limits/api/overrides?tenant=globex", &json!({"rate": "9/s"})).await;
    assert!((200..300).contains(&set.status), "{}", set.text);
    until("eu has heard everything", async || {
        let (here, there) = (records(&cluster[0]).await, records(&cluster[2]).await);
        here["usage"] == 300 && here == there && here["audit"].to_string().contains("globex")
    })
    .await;
    let file = cluster.directory.path().join("mesh.backup");
    cluster[0].cli(&["backup", file.to_str().unwrap()]).await.ok();
    (cluster, file)
}

async fn restore(file: &std::path::Path, node: &Process) -> quotamesh_tests::Printed {
    quotamesh(&["restore", file.to_str().unwrap(), "--data-dir", node.data_dir().to_str().unwrap()]).await
}

#[tokio::test]
async fn a_lost_mesh_is_restored_to_the_same_catalog_usage_and_audit_trail() {
    let (cluster, file) = backed_up_mesh().await;
    let before = records(&cluster[0]).await;
    assert!(before["audit"].as_array().is_some_and(|records| records.len() >= 2), "{before}");
    cluster.nodes.iter().for_each(|node| node.destroy());
    restore(&file, &cluster[0]).await.ok();
    cluster.start_all().await;
    cluster.settled(3).await;
    for node in &cluster.nodes {
        until(&format!("{} has it all", node.name), async || records(node).await == before).await;
        assert_eq!(node.check(&tokens(1)).await.status, 429, "what the old nodes held counts as spent");
        let api = json!({"resource": "api", "labels": {"tenant": "acme"}});
        until("rates are served", async || node.check(&api).await.status == 200).await;
    }
    cluster[0].cli(&["member", "forgive", "tokens", "--reason", "restored"]).await.ok();
    until("the budget is free", async || cluster[0].check(&tokens(1)).await.status == 200).await;
}

#[tokio::test]
async fn a_restored_node_takes_its_old_place_and_never_spends_again() {
    let (cluster, file) = backed_up_mesh().await;
    work(&cluster[0], 200).await;
    until("us has heard of it", async || usage(&cluster[1]).await == 500).await;
    let old_id = cluster[0].mesh_view().await["id"].clone();
    assert!(restore(&file, &cluster[0]).await.error().contains("is not empty"));
    cluster[0].destroy();
    restore(&file, &cluster[0]).await.ok();
    cluster[0].start().await;
    cluster.settled(3).await;
    assert_ne!(cluster[0].mesh_view().await["id"], old_id);
    until("it has learnt what it spent after the backup", async || usage(&cluster[0]).await == 500).await;

    let mut spent = 500;
    for node in &cluster.nodes {
        while node.check(&tokens(10)).await.status == 200 {
            spent += 10;
        }
    }
    assert!((510..=900).contains(&spent), "{spent} of 900");
}

#[tokio::test]
async fn the_survivor_of_a_lost_majority_founds_the_mesh_again_from_its_own_backup() {
    let cluster = Cluster::start(Plan { limits: LIMITS, ..Plan::default() }).await;
    let (survivor, file) = (&cluster[2], cluster.directory.path().join("survivor.backup"));
    cluster.nodes[..2].iter().for_each(|node| node.destroy());
    work(survivor, 40).await;
    survivor.cli(&["backup", file.to_str().unwrap()]).await.ok();
    survivor.destroy();

    let damaged = cluster.directory.path().join("damaged.backup");
    let bytes = std::fs::read(&file).unwrap();
    std::fs::write(&damaged, &bytes[..bytes.len() - 1]).unwrap();
    assert!(restore(&damaged, survivor).await.error().contains("cut short"));
    assert!(!survivor.data_dir().exists());

    restore(&file, survivor).await.ok();
    survivor.remove_flag("--seeds");
    survivor.start().await;
    cluster.start_all().await;
    cluster.settled(3).await;
    until("the usage has spread", async || usage(&cluster[0]).await == 40).await;
}
