//! `/debug/explain`, `quotamesh explain` and `/metrics`.

use std::collections::BTreeMap;

use quotamesh_tests::{Cluster, Plan, Process, example, example_text, tool, until};
use serde_json::{Value, json};

const LIMITS: &str = r#"
[[limit]]
name = "tenant-api"
resource = "api"
per = ["tenant"]
rate = "30/day"

[[limit.override]]
when = { tenant = "big-*" }
rate = "300/day"

[[limit]]
name = "pro-only"
resource = "api"
when = { plan = "pro" }
rate = "1/day"
on_partition = "stop"

[[limit]]
name = 'say "tokens" \ <b>'
resource = "tokens"
per = ["tenant"]
budget = "900/year"
soft = [0.5]
max_keys = 3
"#;

async fn explain(node: &Process, query: &str) -> Value {
    node.admin.get(&format!("/debug/explain?{query}")).await.expect(200)
}

fn of_node<'a>(rows: &'a Value, name: &str) -> &'a Value {
    rows.as_array().unwrap().iter().find(|row| row["node"] == name).unwrap_or(&Value::Null)
}

/// Each series with its value.
async fn metrics(node: &Process) -> BTreeMap<String, f64> {
    let text = node.admin.get("/metrics").await.text;
    let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
}

#[tokio::test]
async fn an_explanation_spends_nothing_and_foretells_each_answer_of_a_check() {
    let cluster = Cluster::one(LIMITS).await;
    let node = &cluster[0];
    explain(node, "resource=tokens&tenant=never-checked").await;
    let budget = [("a", 900), ("a", 1), ("a", 0), ("b", 901), ("c", 1), ("d", 1)].map(|(key, n)| ("tokens", key, n));
    let mut reasons = Vec::new();
    for (resource, tenant, amount) in [("api", "a", 29), ("api", "a", 2), ("api", "a", 1)].into_iter().chain(budget) {
        let query = format!("resource={resource}&tenant={tenant}&amount={amount}");
        let foretold = explain(node, &query).await["nodes"][0].take();
        let answer = node.check(&json!({"resource": resource, "labels": {"tenant": tenant}, "amount": amount})).await;
        assert_eq!(foretold["reason"], answer.body["reason"], "{query}: {foretold}");
        assert_eq!(foretold["outcome"], if answer.status == 200 { "allow" } else { "refuse" });
        reasons.extend(foretold["reason"].as_str().map(str::to_owned));
    }
    assert_eq!(reasons, ["over_limit", "over_limit", "over_limit", "never_fits", "too_many_keys"]);

    let spent = explain(node, "resource=tokens&tenant=a").await;
    assert_eq!(spent["limits"][0]["recent_refusals"][0]["count"], 2);
    assert!(spent["nodes"][0]["verdict"].as_str().unwrap().contains("has used 900 of its budget 900/year"), "{spent}");
    assert_eq!(node.admin.get("/debug/explain?resource=api").await.expect(400)["field"], "labels.tenant");
    node.admin.get("/debug/explain?resource=nothing").await.expect(404);
}

#[tokio::test]
async fn it_names_the_winning_override_and_the_limits_that_do_not_apply() {
    let cluster = Cluster::one(LIMITS).await;
    let node = &cluster[0];
    node.admin.put("/v1/limits/tenant-api/overrides?tenant=big-one", &json!({"rate": "7/day"})).await.expect(200);
    for (tenant, size, source, when) in [
        ("small", 30, Value::Null, Value::Null),
        ("big-two", 300, json!("file"), json!("tenant=big-*")),
        ("big-one", 7, json!("api"), json!("tenant=big-one")),
    ] {
        let explained = explain(node, &format!("resource=api&tenant={tenant}")).await;
        let (limit, winner) = (&explained["limits"][0], &explained["limits"][0]["override"]);
        assert_eq!([&limit["size"], &winner["source"], &winner["when"]], [&json!(size), &source, &when]);
        assert_eq!(explained["skipped"], json!([{"name": "pro-only", "why": "it applies only where plan=pro"}]));
    }
}

#[tokio::test]
async fn it_shows_what_each_node_holds_and_names_those_out_of_reach() {
    let cluster = Cluster::start(Plan { limits: LIMITS, flags: &[("--lease", "3s")], ..Plan::default() }).await;
    let whole = explain(&cluster[0], "resource=api&tenant=acme&amount=20").await;
    for name in ["eu", "us", "ap"] {
        let held = of_node(&whole["limits"][0]["nodes"], name);
        assert_eq!((&held["balance"], &held["outcome"]), (&json!(10.0), &json!("borrow")), "{whole}");
    }

    cluster.relay.isolate(2);
    let pro = "resource=api&tenant=acme&plan=pro";
    until("ap's lease ends", async || of_node(&explain(&cluster[2], pro).await["nodes"], "ap")["reason"] == "no_lease")
        .await;
    assert_eq!(explain(&cluster[0], pro).await["unreachable_nodes"], json!(["ap"]));
    until("ap has given up on its links", async || {
        let printed = cluster[2].cli(&["explain", "api", "tenant=acme", "--amount", "20"]).await.ok();
        printed.starts_with("ap would refuse this request; eu and us did not answer.")
            && printed.contains("cannot reach eu and us to get more")
    })
    .await;
    let cut_off = metrics(&cluster[2]).await;
    assert_eq!(cut_off["quotamesh_peer_reachable{peer=\"eu\"}"], 0.0);
    assert_eq!((cut_off["quotamesh_lease_remaining_seconds"], cut_off["quotamesh_ready"]), (0.0, 1.0));
}

#[tokio::test]
async fn a_tenant_named_like_markup_a_formula_or_an_escape_sequence_stays_text() {
    let cluster = Cluster::one(LIMITS).await;
    let node = &cluster[0];
    for (tenant, shown) in [("<script>", "<script>"), ("=1+1", "=1+1"), ("\x1b[2J\n", r"\u{1b}[2J\n")] {
        let check = json!({"resource": "tokens", "labels": {"tenant": tenant}, "amount": 600});
        node.check(&check).await.expect(200);
        node.check(&check).await.expect(429);
        let event = json!({"specversion": "1.0", "id": shown, "source": "test", "type": "tokens",
            "data": {"amount": 1, "labels": {"tenant": tenant}}});
        node.http.post("/v1/events", &event).await.expect(202);
        let label = format!("tenant={tenant}");
        for command in [&["explain", "tokens", &label][..], &["ledger"], &["usage", "--by", "tenant"]] {
            let printed = node.cli(command).await.ok();
            assert!(printed.contains(shown) && !printed.contains('\x1b'), "{command:?} printed {printed}");
        }
    }
    let csv = node.http.get("/v1/usage?by=tenant&format=csv").await.text;
    let cells: Vec<String> = (csv::Reader::from_reader(csv.as_bytes()).records())
        .flat_map(|record| record.unwrap().iter().map(str::to_owned).collect::<Vec<_>>())
        .collect();
    assert!(
        cells.iter().any(|cell| cell.ends_with("=1+1")) && !cells.iter().any(|cell| cell.starts_with('=')),
        "{csv}"
    );
    let scraped = node.admin.get("/metrics").await.text;
    assert!(!scraped.contains("script") && !scraped.contains("1+1"), "{scraped}");
}

#[tokio::test]
async fn metrics_have_series_for_each_limit_and_no_more_for_more_keys() {
    let cluster = Cluster::three(LIMITS).await;
    let node = &cluster[0];
    let of_limits = |all: &BTreeMap<String, f64>| all.keys().filter(|series| series.contains("{limit=")).count();
    let before = metrics(node).await;
    for (tenant, amount) in (0..50).flat_map(|tenant| [(tenant, 1), (tenant, 31)]) {
        node.check(&json!({"resource": "api", "labels": {"tenant": format!("key{tenant}")}, "amount": amount})).await;
    }
    for node in &cluster.nodes {
        let spend = json!({"resource": "tokens", "labels": {"tenant": "key"}, "amount": 160});
        until("the units are here", async || node.check(&spend).await.status == 200).await;
    }
    let alerts = r#"quotamesh_limit_alerts_total{limit="say \"tokens\" \\ <b>"}"#;
    until("the alert is counted", async || metrics(node).await[alerts] == 1.0).await;

    let after = metrics(node).await;
    assert_eq!(of_limits(&after), of_limits(&before));
    assert!(after.keys().all(|series| series.starts_with("quotamesh_") && !series.contains("=\"key")));
    assert_eq!(after["quotamesh_limit_allowed_total{limit=\"tenant-api\"}"], 50.0);
    assert_eq!(after["quotamesh_limit_refused_total{limit=\"tenant-api\"}"], 50.0);
    assert!(after["quotamesh_journal_writes_total"] > before["quotamesh_journal_writes_total"]);

    let names = |text: &str| -> Vec<String> {
        let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
        words
            .filter(|word| word.len() > "quotamesh_".len() && word.starts_with("quotamesh_"))
            .map(str::to_owned)
            .collect()
    };
    let (served, manual) = (names(&after.into_keys().collect::<Vec<_>>().join(" ")), example_text("monitoring.md"));
    for name in names(&example_text("deploy/alerts.yaml")).into_iter().chain(names(&manual)) {
        assert!(served.contains(&name), "the docs name {name}, which is not served");
    }
    served.iter().for_each(|name| assert!(manual.contains(name), "docs/monitoring.md lacks {name}"));
}

#[tokio::test]
async fn promtool_accepts_the_metrics_and_the_example_alerts() {
    let Some((mut lint, mut rules)) = tool("promtool").zip(tool("promtool")) else { return };
    let cluster = Cluster::one(LIMITS).await;
    let scraped = cluster.directory.path().join("metrics");
    std::fs::write(&scraped, cluster[0].admin.get("/metrics").await.text).unwrap();
    lint.args(["check", "metrics"]).stdin(std::fs::File::open(scraped).unwrap());
    rules.args(["check", "rules"]).arg(example("deploy/alerts.yaml"));
    for output in [lint.output().unwrap(), rules.output().unwrap()] {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    }
}

#[tokio::test]
async fn it_follows_a_limits_home_and_its_policy_for_excess() {
    let limit = |name: &str, fields: &str| format!("[[limit]]\nname = '{name}'\nresource = '{name}'\n{fields}\n");
    let limits = [
        limit("shadow", "rate = '30/day'\nover = 'shadow'"),
        limit("degrade", "rate = '30/day'\nover = 'degrade'"),
        limit("queue", "concurrent = 3\nover = 'queue'\nmax_wait = '10s'"),
        limit("homed", "budget = '900/year'\nhome = 'us'"),
    ];
    let cluster = Cluster::three(&limits.concat()).await;
    for resource in ["shadow", "degrade"] {
        let explained = explain(&cluster[0], &format!("resource={resource}&amount=31")).await;
        assert_eq!(explained["verdict"], "Every node would allow this request.");
        assert_eq!(explained["limits"][0]["nodes"][0]["waived"], "never_fits");
        cluster[0].check(&json!({"resource": resource, "amount": 31})).await.expect(200);
    }
    for node in &cluster.nodes {
        node.http.post("/v1/reservations", &json!({"resource": "queue", "request_id": node.name})).await.expect(201);
    }
    assert_eq!(explain(&cluster[0], "resource=queue").await["verdict"], "Every node would queue this request.");

    let at_ap = async || of_node(&explain(&cluster[2], "resource=homed").await["nodes"], "ap").clone();
    assert_eq!(at_ap().await["verdict"], "ap leaves this request to us.");
    cluster.relay.isolate(2);
    until("ap misses its home", async || at_ap().await["reason"] == "share_unreachable").await;
    assert_eq!(cluster[2].check(&json!({"resource": "homed"})).await.expect(429)["reason"], "share_unreachable");
}
