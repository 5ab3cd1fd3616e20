//! Usage, statements, alerts, reconciliation and the export, through real nodes.

mod reconciling;
mod webhook;

use jiff::{SignedDuration, Timestamp};
use quotamesh_tests::metering::{self, complete_usage, event, post};
use quotamesh_tests::{Cluster, Process, eventually};
use serde_json::{Value, json};

/// Its windows are days, so yesterday's closes at once and today's stays open.
const BUDGET: &str = r#"
[[limit]]
name = "tokens"
resource = "tokens"
per = ["tenant"]
budget = "100/day"
soft = [0.5, 0.8]
over = "bill"
overage_cap = 1000
authorized_by = "finance"
price = "0.25 USD"
"#;

fn days_ago(days: i64) -> Option<Timestamp> {
    Some(Timestamp::now() - SignedDuration::from_hours(24 * days))
}

async fn statements(node: &Process, count: usize) -> Vec<Value> {
    eventually(&format!("{} has {count} statements", node.name), async || {
        node.http.get("/v1/statements").await.body["statements"].as_array().filter(|all| all.len() == count).cloned()
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn resent_events_give_the_exact_total_through_a_partition_and_kills() {
    assert!(metering::resend(6_000).await > 0);
}

#[tokio::test]
async fn a_trace_gives_the_total_that_its_file_sums_to() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace.csv");
    let rows = "2020-05-01 10:00:59.9990000,100,7\n2020-05-01 10:01:00.0000000,20,3\n";
    std::fs::write(&path, format!("TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")).unwrap();
    assert_eq!(metering::traces(&[path]).await.unwrap(), [130]);
}

#[tokio::test]
async fn a_batch_with_a_bad_event_stores_nothing_and_names_its_position() {
    let cluster = Cluster::one("").await;
    let good = event(1, "acme", 5, None);
    let negative = event(2, "acme", 5, None).replace(":5", ":-5");
    for (bad, field) in [
        (negative, "data.amount"),
        (event(2, "acme", 5, days_ago(91)), "time"),
        (event(2, "acme", 5, days_ago(-2)), "time"),
    ] {
        let problem = post(&cluster[0], &[good.clone(), bad]).await.expect(400);
        assert_eq!((&problem["field"], &problem["stored"]), (&json!(format!("[1].{field}")), &json!(0)));
        assert_eq!(problem["errors"][0]["position"], 1);
    }
    let single = cluster[0].http.post("/v1/events", &serde_json::from_str(&good).unwrap()).await;
    assert_eq!(single.expect(202), json!({"stored": 1, "duplicates": 0}));
    let usage = complete_usage(&cluster[0], "&where=tenant:acme").await;
    assert_eq!(usage, json!({"total": 5, "events": 1, "complete": true, "missing_nodes": [], "rows": []}));
    for (query, field) in
        [("where=tenant", "where"), ("step=90s", "step"), ("from=soon", "from"), ("wehre=a:b", "wehre")]
    {
        assert_eq!(cluster[0].http.get(&format!("/v1/usage?{query}")).await.expect(400)["field"], field);
    }
}

#[tokio::test]
async fn usage_prints_safe_csv_and_the_export_resumes_at_another_node() {
    let cluster = Cluster::three("").await;
    post(&cluster[0], &[event(1, "=cmd()", 5, None), event(2, "a,b", 7, None)]).await.expect(202);
    complete_usage(&cluster[1], "").await;
    let csv = cluster[1].cli(&["usage", "--by", "tenant", "--csv"]).await.ok();
    assert_eq!(csv, "resource,tenant,unit,amount,events\ntokens,'=cmd(),,5,1\ntokens,\"a,b\",,7,1\n");
    assert_eq!(cluster[1].cli(&["usage", "--where", "tenant:a,b", "--json"]).await.json()["total"], 7);

    let cursor = cluster.directory.path().join("cursor");
    let export = async |node: usize| -> Vec<Value> {
        complete_usage(&cluster[node], "").await;
        let lines = cluster[node].cli(&["export", "--cursor-file", cursor.to_str().unwrap()]).await.ok();
        lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["id"].clone()).collect()
    };
    assert_eq!(export(1).await, ["1", "2"]);
    post(&cluster[1], &[event(3, "acme", 1, None)]).await.expect(202);
    assert_eq!(export(2).await, ["3"]);

    cluster[2].kill();
    assert_eq!(cluster[0].http.get("/v1/usage").await.expect(200)["missing_nodes"], json!(["ap"]));
    assert!(cluster[0].cli(&["usage", "--require-complete"]).await.error().contains("missing from ap"));
}

#[tokio::test]
async fn a_statement_gives_the_price_and_a_late_event_is_compensated_in_the_next_version() {
    let cluster = Cluster::start(quotamesh_tests::Plan {
        limits: BUDGET,
        flags: &[("--statement-grace", "1s")],
        ..Default::default()
    })
    .await;
    let time = days_ago(2);
    post(&cluster[1], &[event(1, "acme", 110, time)]).await.expect(202);
    let first = statements(&cluster[2], 1).await.remove(0);
    let figures =
        |statement: &Value| json!(["version", "included", "used", "overage", "cost"].map(|field| &statement[field]));
    assert_eq!(figures(&first), json!([1, 100, 110, 10, "2.50"]));
    post(&cluster[2], &[event(2, "acme", 4, time)]).await.expect(202);
    let both = statements(&cluster[0], 2).await;
    assert_eq!((&both[0], figures(&both[1])), (&first, json!([2, 100, 114, 14, "3.50"])));
    assert_eq!(both[1]["compensation"], json!({"used": 4, "credited": 0, "overage": 4, "cost": "1.00"}));
    let audited = cluster[1].cli(&["audit", "--action", "statement", "--json"]).await.json();
    assert_eq!((&audited[0]["action"], &audited[0]["subject"]), (&json!("statement.compensate"), &json!("acme")));
    assert_eq!(cluster[1].cli(&["audit", "--verify", "--json"]).await.json()["intact"], true);
}
