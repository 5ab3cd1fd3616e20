use std::collections::BTreeSet;

use quotamesh_protocol::signing::Ed25519;
use tempfile::NamedTempFile;

use super::*;
use crate::identity::id_of;

const OLD: &str = "the old secret of this mesh, long enough";
const NEW: &str = "the new secret of this mesh, long enough";

struct End {
    peers: Arc<Peers>,
    address: SocketAddr,
    charter: watch::Sender<Arc<Charter>>,
    secret_file: NamedTempFile,
}

/// A node that echoes calls to `Service::Meter`, and dials `others`.
fn end(key: u8, secret: &str, mesh: u64, others: &[&End]) -> End {
    let secret_file = NamedTempFile::new().unwrap();
    std::fs::write(&secret_file, secret).unwrap();
    let socket = Socket::bind(([127, 0, 0, 1], 0).into(), secret_file.path(), &[key; 32]).unwrap();
    let (address, charter) = (socket.address().unwrap(), watch::Sender::default());
    let id = id_of(&Ed25519::from_secret(&[key; 32]).public_key());
    let peers = Peers::new(id, Life::begin(), Some(socket), charter.subscribe());
    peers.belong_to(MeshId(mesh));
    peers.serve(Service::Meter, |from, bytes| async move { Some([&from.0.to_be_bytes()[..], &bytes].concat()) });
    peers.connect(&others.iter().map(|other| other.address.to_string()).collect::<Vec<_>>(), &address.to_string());
    End { peers, address, charter, secret_file }
}

impl End {
    async fn reaches(&self, other: &End) -> bool {
        let answer = self.peers.call(other.peers.id, Service::Meter, vec![7]).await;
        answer == Ok([&self.peers.id.0.to_be_bytes()[..], &[7]].concat())
    }

    async fn connect(&self, other: &End) -> quinn::Connection {
        let endpoint = &self.peers.socket.as_ref().unwrap().endpoint;
        endpoint.connect(other.address, quic::PROTOCOL).unwrap().await.unwrap()
    }

    async fn refusal_from(&self, other: &End) -> String {
        Link::greet(&self.peers, self.connect(other).await).await.err().expect("it must be refused").to_string()
    }

    fn rotate(&self, secrets: &str) {
        std::fs::write(&self.secret_file, secrets).unwrap();
        self.peers.reload_secrets().unwrap();
    }
}

async fn until(condition: impl AsyncFn() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(30), poll).await.expect("the condition never held");
}

#[tokio::test]
async fn a_third_node_passes_on_calls_of_any_allowed_size() {
    let middle = end(1, OLD, 1, &[]);
    let (left, right) = (end(2, OLD, 1, &[&middle]), end(3, OLD, 1, &[&middle]));
    until(async || left.reaches(&right).await).await;
    assert_eq!(left.peers.route(right.peers.id).unwrap().via, Some(middle.peers.id));
    let call = |bytes| left.peers.call(right.peers.id, Service::Meter, vec![1; bytes]);
    assert_eq!(call(2 << 20).await.unwrap().len(), (2 << 20) + 8);
    assert_eq!(call(MAX_MESSAGE_BYTES + 1).await, Err(CallError::TooLarge));
}

#[tokio::test]
async fn a_short_call_overtakes_a_long_one_that_has_begun() {
    const LONG: usize = 4 << 20;
    let (far, relay) = (end(1, OLD, 1, &[]), crate::demo::Relay::new(1));
    let near = end(2, OLD, 1, &[]);
    let [_, public] = [&near, &far].map(|end| relay.attach(end.address).unwrap().to_string());
    relay.set_round_trip(0, 1, Duration::from_millis(40));
    near.peers.connect(&[public], &near.address.to_string());
    until(async || near.reaches(&far).await).await;
    let link = near.peers.link_toward(far.peers.id, false).unwrap();
    let sent = || link.connection.stats().udp_tx.bytes as usize;
    far.peers.serve(Service::Inspect, |_, _| async { Some(Vec::new()) });
    let short = async {
        until(async || sent() > LONG / 32).await;
        assert!(near.reaches(&far).await && sent() < LONG);
    };
    tokio::select! {
        _ = near.peers.call(far.peers.id, Service::Inspect, vec![1; LONG]) => panic!("the long call ended first"),
        () = short => {}
    }
}

#[tokio::test]
async fn the_wrong_secret_another_mesh_and_a_twin_are_each_told_why_they_are_refused() {
    let node = end(1, OLD, 1, &[]);
    assert!(end(2, NEW, 1, &[]).refusal_from(&node).await.contains("share no secret"));
    assert!(end(2, OLD, 2, &[]).refusal_from(&node).await.contains("different meshes"));
    assert!(end(1, OLD, 1, &[]).refusal_from(&node).await.contains("copy of this node's data directory"));
    assert!(node.peers.linked().is_empty());
}

#[tokio::test]
async fn a_newer_wire_format_and_garbage_are_refused() {
    let (node, stranger) = (end(1, OLD, 1, &[]), end(2, OLD, 1, &[]));
    let newer = [&(codec::WIRE_FORMAT + 1).to_be_bytes()[..], b"who knows"].concat();
    let garbage = [&codec::WIRE_FORMAT.to_be_bytes()[..], &[0xff; 40]].concat();
    for (greeting, expected) in
        [(newer, "wire format 2"), (garbage, "does not speak"), (vec![0; 2_000], "does not speak")]
    {
        let connection = stranger.connect(&node).await;
        let (mut send, _receive) = connection.open_bi().await.unwrap();
        frame::write_piece(&mut send, greeting).await.unwrap();
        drop(send);
        let why = connection.closed().await.to_string();
        assert!(why.contains(expected), "{why}");
    }
    assert!(node.peers.linked().is_empty());
}

#[tokio::test]
async fn a_retired_node_loses_its_link_and_is_told() {
    let node = end(1, OLD, 1, &[]);
    let retired = end(2, OLD, 1, &[&node]);
    until(async || retired.reaches(&node).await).await;
    node.charter.send_modify(|charter| Arc::make_mut(charter).fenced = BTreeSet::from([retired.peers.id]));
    assert!(!retired.reaches(&node).await);
    timeout(Duration::from_secs(30), retired.peers.told_retired()).await.unwrap();
}

#[tokio::test]
async fn a_link_outlasts_a_rotation_and_ends_when_no_secret_is_shared() {
    let first = end(1, OLD, 1, &[]);
    let second = end(2, OLD, 1, &[&first]);
    until(async || second.reaches(&first).await).await;
    let link = second.peers.link_toward(first.peers.id, false).unwrap();
    let both = format!("{OLD}\n{NEW}");
    for (node, secrets) in [(&first, &*both), (&second, &both), (&first, NEW), (&second, NEW)] {
        node.rotate(secrets);
        tokio::time::sleep(Duration::from_millis(450)).await;
        assert!(link.connection.close_reason().is_none() && second.reaches(&first).await);
    }
    first.rotate(OLD);
    until(async || !second.reaches(&first).await).await;
}
