use std::ops::ControlFlow;
use std::sync::Arc;

use quotamesh::Store;
use quotamesh_protocol::disk::Space;
use quotamesh_tests::Plan;

use super::*;

/// Stops the node, rewrites or erases each record of a space behind its back, and starts it again.
async fn tamper(node: &Process, space: Space, change: impl Fn(&[u8]) -> Option<Vec<u8>>) {
    node.stop().await;
    let (store, mut records) = (Store::open(&node.data_dir(), Arc::new(|why| panic!("{why}"))).unwrap(), Vec::new());
    store.disk().scan(&space.key(&[]), &[], &mut |key, value| {
        records.push((key.to_vec(), change(value)));
        ControlFlow::Continue(())
    });
    assert!(!records.is_empty(), "there is nothing in {space:?}");
    store.journal.append(|writes| {
        for (key, value) in records {
            match value {
                Some(value) => writes.put_bytes(key, value),
                None => writes.erase(key),
            }
        }
    });
    store.close();
    drop(store);
    node.start().await;
}

/// The store, what was expected and what was found, of each difference; the command must fail.
async fn differences(node: &Process, flags: &[&str]) -> Vec<Value> {
    let printed = node.cli(&[&["reconcile", "--json"], flags].concat()).await;
    let report: Value = serde_json::from_str(&printed.stdout).unwrap();
    assert!(printed.error().contains("0 fixed"));
    let summary = |found: &Value| json!([found["store"], found["expected"], found["found"]]);
    report["differences"].as_array().unwrap().iter().map(summary).collect()
}

async fn fix(node: &Process, flags: &[&str]) -> Vec<Value> {
    node.cli(&[&["reconcile", "--fix", "--reason", "month end"], flags].concat()).await.ok();
    let audited = node.cli(&["audit", "--action", "reconcile", "--json"]).await.json();
    audited.as_array().unwrap().iter().map(|record| record["action"].clone()).collect()
}

#[tokio::test]
async fn wrong_aggregates_statements_and_bills_are_found_and_fixed_without_rewriting_history() {
    let cluster =
        Cluster::start(Plan { nodes: 1, limits: BUDGET, flags: &[("--statement-grace", "9day")], distant: false })
            .await;
    let (node, time) = (&cluster[0], days_ago(2));
    post(node, &[event(1, "acme", 40, time)]).await.expect(202);
    assert_eq!(fix(node, &[]).await, [] as [Value; 0]);
    tamper(node, Space::Pages, |_| None).await;
    post(node, &[event(2, "acme", 4, time)]).await.expect(202);
    node.set_flag("--statement-grace", "1s");
    node.restart().await;
    let wrong = statements(node, 1).await.remove(0);
    assert_eq!(wrong["used"], 4);

    let found = differences(node, &[]).await;
    assert_eq!(found, [json!(["aggregates", 44, 4]), json!(["aggregates", 40, 0]), json!(["statements", 44, 4])]);
    assert_eq!(fix(node, &[]).await, ["reconcile.rebuild", "reconcile.restate"]);
    let both = statements(node, 2).await;
    assert_eq!(
        (&both[0], &both[1]["used"], &complete_usage(node, "").await["total"]),
        (&wrong, &json!(44), &json!(44))
    );

    let (csv, path) = (node.cli(&["statements", "--csv"]).await.ok(), cluster.directory.path().join("billed.csv"));
    let flags = ["--billing-csv", path.to_str().unwrap()];
    std::fs::write(&path, &csv).unwrap();
    assert_eq!(node.cli(&[&["reconcile"], &flags[..]].concat()).await.ok(), "no differences\n");
    std::fs::write(&path, csv.replace(",44,", ",50,")).unwrap();
    assert_eq!(differences(node, &flags).await, [json!(["billing", 44, 50])]);
    assert_eq!(fix(node, &flags).await[2], "reconcile.rebill");
    let last: Value = serde_json::from_str(node.cli(&["export"]).await.ok().lines().last().unwrap()).unwrap();
    assert_eq!((&last["kind"], &last["amount"]), (&json!("correction"), &json!(-6)));

    node.cli(&["audit", "--verify"]).await.ok();
    let forge = |record: &[u8]| {
        let (mut record, place) = (record.to_vec(), record.windows(9).position(|text| text == b"month end"));
        place.inspect(|place| record[*place] = b'M');
        Some(record)
    };
    tamper(node, Space::Logs, forge).await;
    assert!(node.cli(&["audit", "--verify"]).await.error().contains("has been changed"));
}

#[tokio::test]
async fn a_ledger_that_lost_a_charge_is_fixed_by_an_audited_adjustment() {
    let cluster = Cluster::one("[[limit]]\nname = 'tokens'\nresource = 'tokens'\nbudget = '100/year'").await;
    let (node, check) = (&cluster[0], |amount: u64| json!({"resource": "tokens", "amount": amount}));
    node.check(&check(60)).await.expect(200);
    tamper(node, Space::Balances, |_| None).await;
    assert_eq!(differences(node, &[]).await, [json!(["ledger", 60, 0])]);
    assert_eq!(fix(node, &[]).await, ["reconcile.adjust"]);
    assert_eq!(node.cli(&["reconcile"]).await.ok(), "no differences\n");
    node.check(&check(41)).await.expect(429);
    assert_eq!(complete_usage(node, "").await["total"], 60);
}
