//! What the mesh port refuses, and rotating its secret.

use std::net::UdpSocket;

use quotamesh_tests::{Cluster, Process, SECRET, until};
use serde_json::{Value, json};

const LIMITS: &str = r#"
[[limit]]
name = "tokens"
resource = "tokens"
budget = "900/year"
"#;

const OTHER_SECRET: &str = "another secret that is quite long enough";

/// What nobody outside the mesh may change.
async fn standing(node: &Process) -> Value {
    let (ledger, mesh) = (node.admin.get("/debug/ledger").await.expect(200), node.mesh_view().await);
    let share = &ledger["shares"][0];
    let members: Vec<_> =
        mesh["members"].as_array().unwrap().iter().map(|member| (&member["id"], &member["share"])).collect();
    json!([share["balance"], share["burst"], share["used"], ledger["transfers"], members])
}

#[tokio::test]
async fn the_wrong_secret_and_garbage_on_the_mesh_port_change_nothing() {
    let mut cluster = Cluster::three(LIMITS).await;
    cluster[0].check(&json!({"resource": "tokens", "amount": 7})).await.expect(200);
    let before = standing(&cluster[0]).await;
    assert_eq!(before[0], 293.0);

    let stranger = cluster.prepare_node();
    stranger.set_secret(OTHER_SECRET);
    stranger.spawn();
    stranger.logged("share no secret").await;
    cluster[0].logged("refused a connection").await;
    assert!(!stranger.is_ready().await);

    let (socket, mut random) = (UdpSocket::bind("127.0.0.1:0").unwrap(), fastrand::Rng::with_seed(1));
    for round in 0..2_000 {
        let mut datagram = vec![0; random.usize(..1_500)];
        random.fill(&mut datagram);
        // Every other one begins as a QUIC version 1 handshake does.
        if let Some(start) = datagram.first_chunk_mut().filter(|_| round % 2 == 0) {
            *start = [0xc0, 0, 0, 0, 1, 8];
        }
        socket.send_to(&datagram, cluster[0].mesh.address).unwrap();
    }
    stranger.kill();
    cluster.settled(3).await;
    assert_eq!(standing(&cluster[0]).await, before);
    cluster[0].check(&json!({"resource": "tokens"})).await.expect(200);
}

#[tokio::test]
async fn two_meshes_with_one_secret_stay_apart() {
    let mut cluster = Cluster::one(LIMITS).await;
    let other = cluster.prepare_node();
    other.remove_flag("--seeds");
    other.start().await;
    other.set_flag("--seeds", &cluster[0].advertise);
    other.restart().await;
    other.logged("belong to different meshes").await;
    cluster.settled(1).await;
}

#[tokio::test]
async fn the_secret_is_rotated_on_live_links_and_never_logged() {
    let cluster = Cluster::prepare(quotamesh_tests::Plan { flags: &[("--log", "debug")], ..Default::default() });
    cluster.start_all().await;
    cluster[0].set_secret("too short");
    cluster[0].reload();
    cluster[0].logged("the earlier secret stays in force").await;
    for (step, secrets) in [format!("{SECRET}\n{OTHER_SECRET}\n"), OTHER_SECRET.to_owned()].iter().enumerate() {
        for node in &cluster.nodes {
            node.set_secret(secrets);
            node.reload();
            until("the secret is read", async || node.log().matches("read the mesh secret").count() > step).await;
        }
        // Each node proves its secrets in every heartbeat.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
    cluster[2].restart().await;
    cluster.settled(3).await;
    let key = std::fs::read_to_string(cluster[0].data_dir().join("node.key")).unwrap();
    for log in cluster.nodes.iter().map(|node| node.log()) {
        assert!(!log.contains("share no secret"), "a link was broken: {log}");
        assert!([SECRET, OTHER_SECRET, "too short", &key].iter().all(|secret| !log.contains(secret)));
    }

    cluster[2].set_secret(SECRET);
    cluster[2].reload();
    cluster[2].logged("share no secret").await;
}
