//! Bytes that make no sense, on every port of a node at once.

use std::net::SocketAddr;
use std::time::Duration;

use quotamesh_tests::{Cluster, Process};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

const LIMITS: &str = r#"
[[limit]]
name = "tokens"
resource = "tokens"
per = ["tenant"]
budget = "900/year"
"#;

const ROUNDS: usize = 20;
const HTTP2: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

async fn ledger(node: &Process) -> Value {
    let mut ledger = node.admin.get("/debug/ledger").await.expect(200);
    // Leases are renewed all the while.
    ledger["grants"].take();
    ledger["shares"].as_array_mut().unwrap().iter_mut().for_each(|share| _ = share["lease"].take());
    json!([ledger, node.admin.get("/v1/catalog").await.expect(200), node.http.get("/v1/usage").await.body["total"]])
}

fn http2_frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
}

/// `noise` by itself, and then where each protocol first reads what a client chooses.
fn disguises(noise: &[u8]) -> Vec<Vec<u8>> {
    let post = |path: &str, framing: &str| {
        [format!("POST {path} HTTP/1.1\r\nhost: localhost\r\n{framing}\r\n\r\n").as_bytes(), noise].concat()
    };
    let headers = [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"),
        ("content-type", "application/grpc"),
    ];
    let literal = |(name, value): (&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    let message = [&[0][..], &(noise.len() as u32).to_be_bytes(), noise].concat();
    let mut all = vec![
        noise.to_vec(),
        [b"\x16\x03\x01", noise].concat(),
        [b"GET /debug/explain?", noise].concat(),
        [b"GET /v1/auth/tokens HTTP/1.1\r\nhost: ", noise].concat(),
        post("/v1/check", "transfer-encoding: chunked"),
        post("/v1/check", "content-length: 18446744073709551615"),
        [HTTP2, noise].concat(),
        [HTTP2, &http2_frame(1, 5, noise)].concat(),
        [HTTP2, &http2_frame(1, 4, &headers.map(literal).concat()), &http2_frame(0, 1, &message)].concat(),
    ];
    let paths = ["/v1/check", "/v1/check/batch", "/v1/reservations", "/v1/events", "/v1/catalog/apply"];
    all.extend(paths.map(|path| post(path, &format!("content-length: {}", noise.len()))));
    all
}

async fn send(port: SocketAddr, bytes: Vec<u8>) {
    let mut stream = TcpStream::connect(port).await.expect("the node still listens");
    // The node may hang up at any point, or wait for more.
    _ = stream.write_all(&bytes).await;
    _ = tokio::time::timeout(Duration::from_millis(100), stream.read_to_end(&mut Vec::new())).await;
}

#[tokio::test]
async fn garbage_on_each_port_crashes_nothing_and_leaves_the_ledger_as_it_was() {
    let cluster = Cluster::one(LIMITS).await;
    let (node, check) = (&cluster[0], json!({"resource": "tokens", "labels": {"tenant": "acme"}, "amount": 7}));
    node.check(&check).await.expect(200);
    let before = ledger(node).await;
    assert_eq!(before[0]["shares"][0]["used"], 7);

    let (socket, mut random) = (UdpSocket::bind("127.0.0.1:0").await.unwrap(), fastrand::Rng::with_seed(1));
    for _ in 0..ROUNDS {
        let mut noise = vec![0; random.usize(1..1_400)];
        random.fill(&mut noise);
        let mut sending = tokio::task::JoinSet::new();
        for bytes in disguises(&noise) {
            socket.send_to(&bytes, node.mesh.address).await.unwrap();
            for port in [node.http.address, node.grpc.address, node.admin.address] {
                sending.spawn(send(port, bytes.clone()));
            }
        }
        sending.join_all().await;
    }

    assert_eq!(ledger(node).await, before);
    node.check(&check).await.expect(200);
    node.stop().await;
    assert!(!node.log().contains("panicked"));
}
