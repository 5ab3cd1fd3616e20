//! Data directories that were written by other releases.

use std::path::Path;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use quotamesh_protocol::codec::STORED_FORMAT;
use quotamesh_tests::{Process, quotamesh, sample_data};
use serde_json::{Value, json};

async fn read(node: &Process, path: &str) -> Value {
    node.admin.get(path).await.expect(200)
}

async fn share(node: &Process, limit: &str) -> Value {
    read(node, &format!("/debug/ledger?limit={limit}&key=acme")).await["shares"][0].take()
}

async fn assert_has_the_catalog(node: &Process) {
    let catalog = read(node, "/v1/catalog").await;
    assert_eq!(catalog["config_version"], 2);
    assert!(
        ["900/min", "6000/min", "concurrent = 3"].iter().all(|text| catalog["file"].as_str().unwrap().contains(text))
    );
    assert!(read(node, "/v1/catalog?version=1").await["file"].as_str().unwrap().contains("600/min"));
    assert_eq!(read(node, "/v1/catalog/history").await["versions"][0]["reasons"], json!(["more room"]));
    assert_eq!(read(node, "/debug/explain?resource=tokens&tenant=globex").await["limits"][0]["size"], 2_000);
    assert_eq!(read(node, "/v1/increases?state=pending").await["increases"][0]["to"]["budget"], "5000/year");
}

async fn assert_has_the_records(node: &Process, made: &Value) {
    node.http.post("/v1/events", &sample_data::event()).await.expect(202);
    for (resource, total) in [("tokens", 600), ("pages", 5), ("storage", 30)] {
        assert_eq!(read(node, &format!("/v1/usage?resource={resource}")).await["total"], total, "{resource}");
    }
    assert_eq!(read(node, "/v1/alerts").await["alerts"][0]["used"], 600);
    let (then, now) = (made["audit"].as_array().unwrap(), read(node, "/v1/audit").await);
    assert!(then.len() >= 3);
    for (place, record) in then.iter().enumerate() {
        // A mesh founded from a backup knows the old nodes by id, not by name.
        record
            .as_object()
            .unwrap()
            .iter()
            .filter(|(field, _)| *field != "node")
            .for_each(|(field, value)| assert_eq!(now["records"][place][field], *value));
    }
    assert_eq!(read(node, "/v1/audit/verify").await["intact"], true);
}

async fn assert_has_the_ledger(node: &Process, made: &Value) {
    let at: Timestamp = made["at"].as_str().unwrap().parse().unwrap();
    let year = |time: Timestamp| TimeZone::UTC.to_datetime(time).year();
    // Only a budget ages: a start gives each open reservation its whole ttl again.
    assert_eq!(share(node, "tokens").await["used"], if year(at) == year(Timestamp::now()) { 600 } else { 0 });
    assert!(share(node, "invites").await["balance"].as_f64().unwrap() < 500.0);
    let reservation = |field: &str| format!("/v1/reservations/{}", made[field].as_str().unwrap());
    assert_eq!(share(node, "storage").await["used"], 50);
    node.http.post(&format!("{}/cancel", reservation("open")), &json!({})).await.expect(200);
    assert_eq!(share(node, "storage").await["used"], 30);
    node.http.post(&format!("{}/release", reservation("committed")), &json!({})).await.expect(200);
    assert_eq!(share(node, "storage").await["used"], 0);
}

async fn assert_reads_back_whole(folder: &Path) {
    let made: Value = serde_json::from_slice(&std::fs::read(folder.join("made.json")).unwrap()).unwrap();
    let cluster = sample_data::prepare();
    let node = &cluster[0];
    sample_data::tar("-xzf", folder, node);
    node.start().await;
    assert_eq!(node.mesh_view().await["id"], made["node_id"]);
    assert_has_the_catalog(node).await;
    assert_has_the_records(node, &made).await;
    assert_has_the_ledger(node, &made).await;
    node.destroy();

    let [backup, directory] = [folder.join("backup"), node.data_dir()].map(|path| path.display().to_string());
    quotamesh(&["restore", &backup, "--data-dir", &directory]).await.ok();
    node.start().await;
    assert_has_the_catalog(node).await;
    assert_has_the_records(node, &made).await;
}

#[tokio::test]
async fn the_checked_in_directory_and_backup_of_every_format_read_back_whole() {
    for format in 1..=STORED_FORMAT {
        assert_reads_back_whole(&sample_data::folder(format)).await;
    }
}

/// If this passes and the one above fails, a stored type has changed without a new format.
#[tokio::test]
async fn samples_that_are_made_now_read_back_whole() {
    let folder = tempfile::tempdir().unwrap();
    sample_data::make(folder.path()).await.unwrap();
    assert_reads_back_whole(folder.path()).await;
}

#[tokio::test]
async fn a_directory_of_a_newer_format_is_refused_and_left_as_it_was() {
    let cluster = sample_data::prepare();
    let (node, newer) = (&cluster[0], format!("{}\n", STORED_FORMAT + 1));
    std::fs::create_dir(node.data_dir()).unwrap();
    std::fs::write(node.data_dir().join("format"), &newer).unwrap();
    node.spawn();
    assert_eq!(node.exited().await.code(), Some(1));
    assert!(node.log().contains(&format!("has format {}", newer.trim())) && node.log().contains("run a newer release"));
    assert_eq!(std::fs::read_dir(node.data_dir()).unwrap().count(), 1);
    assert_eq!(std::fs::read_to_string(node.data_dir().join("format")).unwrap(), newer);
}
