use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use quotamesh_tests::{Plan, Port, until};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// What the receiver has been sent: the status that it gave, or `None` if it never answered, and the alert's id.
#[derive(Default)]
struct Receiver {
    status: Option<u16>,
    seen: Vec<(Option<u16>, String)>,
}

async fn answer(receiver: Arc<Mutex<Receiver>>, stream: TcpStream) -> std::io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).await? > 2 {}
    let Some(length) = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()) else {
        return Ok(());
    };
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    let id = serde_json::from_slice::<Value>(&body)?["id"].as_str().unwrap_or_default().to_owned();
    let is_signed = head.contains("quotamesh-signature: t=") && head.contains(&format!("quotamesh-alert-id: {id}"));
    let status = receiver.lock().status.map(|status| if is_signed { status } else { 401 });
    receiver.lock().seen.push((status, id));
    match status {
        Some(status) => {
            stream
                .write_all(format!("HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: 0\r\n\r\n").as_bytes())
                .await
        }
        None => std::future::pending().await,
    }
}

#[tokio::test]
async fn a_receiver_that_is_down_hangs_or_fails_loses_no_alert_and_holds_up_no_check() {
    let (port, receiver) = (Port::tcp(), Arc::new(Mutex::new(Receiver::default())));
    let limits = BUDGET.replace("/day", "/year");
    let cluster = Cluster::prepare(Plan {
        limits: &limits,
        flags: &[("--alert-webhook", &format!("http://{}/", port.address))],
        ..Plan::default()
    });
    cluster.nodes.iter().for_each(|node| _ = node.set_file("--alert-secret-file", "alert.secret", &"s".repeat(32)));
    cluster.start_all().await;
    let check = async |node: usize, tenant: &str, amount: u64| {
        cluster[node]
            .check(&json!({"resource": "tokens", "labels": {"tenant": tenant}, "amount": amount}))
            .await
            .expect(200);
    };
    let ids = |status| -> BTreeSet<String> {
        receiver.lock().seen.iter().filter(|seen| seen.0 == status).map(|seen| seen.1.clone()).collect()
    };

    // No node's own use reaches a threshold.
    for node in 0..3 {
        check(node, "acme", 30).await;
    }
    let leader = cluster.leader().await;
    cluster[leader].logged("the alert webhook failed").await;

    let (listener, shared) = (TcpListener::bind(port.address).await.unwrap(), receiver.clone());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(answer(shared.clone(), stream));
        }
    });
    until("both alerts hang at the receiver", async || ids(None).len() == 2).await;
    for tenant in 0..20 {
        check(leader, &tenant.to_string(), 1).await;
    }

    cluster[leader].kill();
    receiver.lock().status = Some(500);
    until("the next leader is refused", async || ids(Some(500)).len() == 2).await;
    receiver.lock().status = Some(204);
    let survivor = &cluster[(leader + 1) % 3];
    let listed = eventually("both are delivered", async || {
        let alerts = survivor.http.get("/v1/alerts").await.body["alerts"].as_array()?.clone();
        alerts.iter().all(|alert| alert["delivered"] == true).then_some(alerts)
    });
    let listed: BTreeSet<String> = listed.await.iter().map(|alert| alert["id"].as_str().unwrap().to_owned()).collect();
    assert_eq!([ids(None), ids(Some(500)), ids(Some(204))], [listed.clone(), listed.clone(), listed]);
}
