//! `run`, `status`, `ledger`, `check`, `completions` and `demo`, as a user meets them.

use std::collections::BTreeSet;
use std::process::Command;

use quotamesh_tests::{Child, Cluster, Plan, binary, eventually, quotamesh, until};
use rustix::process::Signal;
use serde_json::{Value, json};

const LIMITS: &str = r#"
[[limit]]
name = "api"
resource = "api"
per = ["tenant"]
rate = "3/h"

[[limit]]
name = "tokens"
resource = "tokens"
per = ["tenant"]
budget = "1000000/year"
"#;

#[tokio::test]
async fn check_status_and_ledger_print_tables_or_json_and_fail_when_they_should() {
    let cluster = Cluster::one(LIMITS).await;
    let node = &cluster[0];
    assert!(node.cli(&["status"]).await.ok().contains("eu is ready: leader eu"));
    assert_eq!(node.cli(&["status", "--json"]).await.json()["members"][0]["state"], "active");

    let hostile = "tenant=\x1b[2J";
    assert!(node.cli(&["check", "api", hostile, "--amount", "3"]).await.ok().starts_with("allowed"));
    assert!(node.cli(&["check", "api", hostile]).await.error().contains("over_limit"));
    assert!(node.cli(&["check", "api"]).await.error().contains("tenant"));
    let ledger = node.cli(&["ledger", "--limit", "api"]).await.ok();
    assert!(ledger.contains(r"\u{1b}[2J") && !ledger.contains('\x1b'), "{ledger}");
    assert!(node.cli(&["ledger", "--limit", "none"]).await.error().contains("no limit is named"));

    node.stop().await;
    assert!(node.cli(&["status"]).await.error().contains("is one running there?"));
    assert!(quotamesh(&["completions", "bash"]).await.ok().contains("--secret-file"));
}

#[tokio::test]
async fn the_ledger_shows_a_keys_share_and_lease_and_pages_through_every_key_once() {
    let cluster = Cluster::three(LIMITS).await;
    for tenant in 0..25 {
        let request = json!({"amounts": {"api": 1, "tokens": 1}, "labels": {"tenant": tenant.to_string()}});
        cluster[0].check(&request).await.expect(200);
    }
    let share = eventually("there is a lease", async || {
        let share = cluster[0].admin.get("/debug/ledger?limit=api&key=unseen").await.expect(200)["shares"][0].clone();
        share["lease"].is_object().then_some(share)
    });
    let share = share.await;
    assert_eq!((&share["burst"], &share["balance"], &share["rate"]), (&json!(1.0), &json!(1.0), &json!(0.000278)));
    assert!(share["lease"]["start"].as_str() < share["lease"]["end"].as_str());

    let (mut seen, mut cursor) = (Vec::new(), Value::from("0.0"));
    while let Some(next) = cursor.as_str() {
        let page = cluster[0].admin.get(&format!("/debug/ledger?page_size=5&cursor={next}")).await.expect(200);
        seen.extend(
            page["shares"].as_array().unwrap().iter().map(|share| format!("{} {}", share["limit"], share["key"])),
        );
        cursor = page["next_cursor"].clone();
    }
    assert_eq!((seen.len(), seen.iter().collect::<BTreeSet<_>>().len()), (50, 50));
    for bad in ["cursor=x", "page_size=0", "limt=api"] {
        cluster[0].admin.get(&format!("/debug/ledger?{bad}")).await.expect(400);
    }
}

#[tokio::test]
async fn a_node_that_cannot_start_says_why() {
    let cluster = Cluster::start(Plan { nodes: 2, flags: &[("--log-format", "json")], ..Plan::default() }).await;
    let node = &cluster[0];
    let complaint = async || quotamesh(&node.arguments().iter().map(String::as_str).collect::<Vec<_>>()).await.error();
    assert!(complaint().await.contains("another process is using it"));
    node.stop().await;
    assert!(node.log().lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{}", node.log());

    node.set_flag("--http", cluster[1].http.address);
    assert!(complaint().await.contains("cannot listen on --http"));
    node.remove_flag("--secret-file");
    assert!(complaint().await.contains("--seeds needs --secret-file"));
    node.remove_flag("--seeds");
    assert!(complaint().await.contains("belongs to a mesh of several nodes"));
}

#[tokio::test]
async fn a_node_whose_disk_fills_stops_and_loses_nothing_that_it_acknowledged() {
    let cluster = Cluster::prepare(Plan { nodes: 1, limits: LIMITS, ..Plan::default() });
    let node = &cluster[0];
    // A limit on the size of files fails a write as a full disk does, and needs no privileges.
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 2048; exec "$@""#, "sh"]).arg(binary()).args(node.arguments());
    let mut child = Child::spawn(&mut limited, &node.directory.join("log"));
    until("it is ready", async || node.is_ready().await).await;
    let mut random = fastrand::Rng::with_seed(1);
    let mut acknowledged = Vec::new();
    loop {
        let tenant: String = std::iter::repeat_with(|| random.alphanumeric()).take(2_000).collect();
        match node.check(&json!({"resource": "tokens", "labels": {"tenant": tenant}})).await.status {
            200 => acknowledged.push(tenant),
            _ => break,
        }
    }
    assert_eq!(eventually("it exits", async || child.exit_status()).await.code(), Some(1));
    assert!(node.log().contains("error: cannot write to"), "{}", node.log());
    node.start().await;
    assert!(!acknowledged.is_empty());
    for tenant in acknowledged {
        let ledger = node.admin.get(&format!("/debug/ledger?limit=tokens&key={tenant}")).await.expect(200);
        assert_eq!(ledger["shares"][0]["used"], 1);
    }
}

#[tokio::test]
async fn the_demo_needs_no_set_up_and_its_curl_reaches_a_429() {
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    let mut demo = Command::new(binary());
    let mut demo = Child::spawn(demo.args(["demo", "--port", "0"]).env("TMPDIR", directory.path()), &log);
    let printed = || std::fs::read_to_string(&log).unwrap();
    until("it reports its traffic", async || printed().contains("allowed: eu")).await;

    let printed = printed();
    let curls: Vec<&str> = printed.lines().filter(|line| line.trim_start().starts_with("curl ")).collect();
    let run = |line: &str| {
        let output = Command::new("sh").args(["-c", line]).env("no_proxy", "*").output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let logins = run(curls[0]);
    assert!(
        logins.contains(" 200\n") && logins.matches(" 200\n").count() <= 5 && logins.contains(" 429\n"),
        "{logins}"
    );
    assert!(run(curls[1]).starts_with("HTTP/1.1 "));

    demo.signal(Signal::INT);
    assert!(eventually("it exits", async || demo.exit_status()).await.success());
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 1, "only the log is left");
}
