//! A small data directory with something of every kind in it, which every later release must be able to read.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use quotamesh_protocol::codec::STORED_FORMAT;
use serde_json::{Value, json};

use crate::{Cluster, Plan, Process, until};

const LIMITS: &str = r#"
[[limit]]
name = "api"
resource = "api"
per = ["tenant"]
rate = "600/min"

[[limit.override]]
when = { tenant = "big-*" }
rate = "6000/min"

[[limit]]
name = "tokens"
resource = "tokens"
per = ["tenant"]
budget = "1000/year"
soft = [0.5]
adjustable = true

[[limit]]
name = "storage"
resource = "storage"
per = ["tenant"]
allocation = 100

[[limit]]
name = "jobs"
resource = "jobs"
per = ["tenant"]
concurrent = 3

[[limit]]
name = "invites"
resource = "invites"
per = ["tenant"]
rate = "1/30day"
burst = 1000
"#;

/// Where a format's samples are checked in: `data.tar.gz`, `backup`, and in `made.json` what the node answered.
pub fn folder(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("formats").join(format.to_string())
}

/// A mesh of one, not yet started, that keeps its events however old the directory grows.
pub fn prepare() -> Cluster {
    let cluster = Cluster::prepare(Plan { nodes: 1, flags: &[("--event-retention", "36500day")], ..Plan::default() });
    ["--seeds", "--secret-file"].into_iter().for_each(|flag| cluster[0].remove_flag(flag));
    cluster
}

/// Packs the node's data directory, or unpacks it.
pub fn tar(action: &str, folder: &Path, node: &Process) {
    let mut tar = Command::new("tar");
    tar.arg(action).arg(folder.join("data.tar.gz")).arg("-C").arg(&node.directory).arg("data");
    assert!(tar.status().is_ok_and(|status| status.success()), "{tar:?} failed");
}

pub fn event() -> Value {
    json!({"specversion": "1.0", "id": "first", "source": "sample", "type": "pages",
        "data": {"amount": 5, "labels": {"tenant": "acme"}}})
}

/// Runs a node, gives it one of everything, stops it, and packs its directory into `folder`.
pub async fn make(folder: &Path) -> anyhow::Result<()> {
    let cluster = prepare();
    let node = &cluster[0];
    node.set_limits(LIMITS);
    node.start().await;
    let change = json!({"file": LIMITS.replace("600/min", "900/min"), "reason": "more room", "wait_ms": 60_000});
    node.admin.post("/v1/catalog/apply", &change).await.expect(200);
    let more = json!({"budget": "2000/year", "wait_ms": 60_000});
    node.admin.put("/v1/limits/tokens/overrides?tenant=globex", &more).await.expect(200);
    let increase = json!({"limit": "tokens", "labels": {"tenant": "acme"}, "budget": "5000/year"});
    anyhow::ensure!(node.admin.post("/v1/increases", &increase).await.status < 300, "the increase was refused");

    let of_acme =
        |resource: &str, amount: u64| json!({"resource": resource, "labels": {"tenant": "acme"}, "amount": amount});
    node.check(&of_acme("tokens", 600)).await.expect(200);
    node.check(&of_acme("invites", 1_000)).await.expect(200);
    node.http.post("/v1/events", &event()).await.expect(202);
    let reserve = async |request_id: &str, amount| {
        let mut body = of_acme("storage", amount);
        (body["request_id"], body["ttl_ms"]) = (json!(request_id), json!(3_600_000));
        node.http.post("/v1/reservations", &body).await.expect(201)
    };
    let committed = reserve("committed", 30).await["id"].as_str().context("a reservation has an id")?.to_owned();
    node.http.post(&format!("/v1/reservations/{committed}/commit"), &json!({})).await.expect(200);
    until("the alert is raised", async || node.admin.get("/v1/alerts").await.body["alerts"][0].is_object()).await;
    let audit = node.admin.get("/v1/audit").await.expect(200)["records"].take();
    let open = reserve("open", 20).await;
    let made = json!({"at": jiff::Timestamp::now(), "node_id": node.mesh_view().await["id"], "audit": audit,
        "committed": committed, "open": open["id"]});
    if folder.exists() {
        std::fs::remove_dir_all(folder)?;
    }
    std::fs::create_dir_all(folder)?;
    node.cli(&["backup", &folder.join("backup").display().to_string()]).await.ok();
    node.stop().await;
    tar("-czf", folder, node);
    Ok(std::fs::write(folder.join("made.json"), format!("{made:#}\n"))?)
}

/// Replaces the checked-in samples of the present format.
pub async fn remake() -> anyhow::Result<()> {
    make(&folder(STORED_FORMAT)).await?;
    println!("wrote {}", folder(STORED_FORMAT).display());
    Ok(())
}
