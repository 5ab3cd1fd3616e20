//! One authenticated connection: its greeting, and the heartbeats that repeat it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quinn::{Connection, ConnectionError, Side};
use quotamesh_protocol::NodeId;
use quotamesh_protocol::codec::{self, WIRE_FORMAT};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

use super::secret::Proof;
use super::{MeshId, Peers, frame, quic};
use crate::identity::id_of;

const HEARTBEAT_EVERY: Duration = Duration::from_millis(200);
/// After this much silence, messages take another way if there is one.
const SUSPECT_AFTER: Duration = Duration::from_millis(700);
/// After this much the link is down: calls on it fail, and the peer is dialled afresh.
const DOWN_AFTER: Duration = Duration::from_secs(2);
/// Until this much, a heartbeat brings it up again, so that a peer that is only slow needs no handshake.
const DEAD_AFTER: Duration = Duration::from_secs(20);
const MAX_GREETING_BYTES: usize = 1_024;
/// Calls in flight for services other than Raft, each counting once for every MiB. Half of the
/// streams stay free, so that consensus never waits for one.
pub const CALL_BUDGET: u32 = quic::MAX_STREAMS / 2;
/// Mesh messages on their way. The protocol repeats any that are dropped.
const MAX_QUEUED_POSTS: usize = 4_096;

/// Sent first, and then as every heartbeat, so that a change of secret, mesh or membership is checked at once.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Greeting {
    proofs: Vec<Proof>,
    mesh: Option<MeshId>,
    /// Random for each start of the sender.
    run: u64,
    /// The peers to which the sender can pass a message on.
    sees: Vec<NodeId>,
    you_are_retired: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("there is no answer")]
    Silent,
    #[error("the address is this node's own")]
    Myself,
    #[error("a copy of this node's data directory is running there; stop it")]
    Twin,
    #[error("the two nodes share no secret; compare their --secret-file")]
    WrongSecret,
    #[error("one node speaks wire format {0} and the other {WIRE_FORMAT}; upgrade the older")]
    Version(u32),
    #[error("the two nodes belong to different meshes; to move one, start it with an empty data directory")]
    OtherMesh,
    #[error("one of the two nodes has been retired")]
    Retired,
    #[error("it does not speak as a quotamesh node does")]
    Garbled,
    #[error("it says: {0:?}")]
    Told(String),
}

pub struct Link {
    pub peer: NodeId,
    pub run: u64,
    pub connection: Connection,
    pub calls: Semaphore,
    pub posts: Arc<Semaphore>,
    /// Of posts that the peer has yet to acknowledge.
    pub posted_bytes: AtomicUsize,
    is_up: watch::Sender<bool>,
    session: Session,
    heard: Mutex<Heard>,
}

struct Heard {
    at: Instant,
    sees: Vec<NodeId>,
}

/// What the TLS handshake established.
struct Session {
    peer: NodeId,
    my_challenge: [u8; 32],
    their_challenge: [u8; 32],
}

impl Session {
    fn of(connection: &Connection) -> Option<Session> {
        let challenge = |side: Side| {
            let mut bytes = [0; 32];
            let exported = connection.export_keying_material(&mut bytes, b"EXPORTER-quotamesh-proof", &[side as u8]);
            exported.ok().map(|()| bytes)
        };
        Some(Session {
            peer: id_of(&quic::peer_key(connection)?),
            my_challenge: challenge(connection.side())?,
            their_challenge: challenge(!connection.side())?,
        })
    }

    /// The wire format comes first, in a shape that never changes.
    fn greeting(&self, peers: &Peers) -> Vec<u8> {
        let greeting = Greeting {
            proofs: peers.secrets().prove(&self.my_challenge),
            mesh: peers.mesh(),
            run: peers.run,
            sees: peers.relayable(),
            you_are_retired: peers.is_fenced(self.peer),
        };
        [&WIRE_FORMAT.to_be_bytes()[..], &codec::encode(&greeting)].concat()
    }

    fn authenticate(&self, peers: &Peers, bytes: &[u8]) -> Result<Greeting, Refusal> {
        let (format, rest) = bytes.split_first_chunk().ok_or(Refusal::Garbled)?;
        match u32::from_be_bytes(*format) {
            WIRE_FORMAT => {}
            other => return Err(Refusal::Version(other)),
        }
        let greeting: Greeting = codec::decode(rest).map_err(|_| Refusal::Garbled)?;
        let knows_secret = peers.secrets().accept(&self.their_challenge, &greeting.proofs);
        if knows_secret { Ok(greeting) } else { Err(Refusal::WrongSecret) }
    }

    fn admit(&self, peers: &Peers, greeting: &Greeting) -> Result<(), Refusal> {
        if self.peer == peers.id {
            return Err(if greeting.run == peers.run { Refusal::Myself } else { Refusal::Twin });
        }
        if greeting.mesh.zip(peers.mesh()).is_some_and(|(theirs, mine)| theirs != mine) {
            return Err(Refusal::OtherMesh);
        }
        if peers.is_fenced(self.peer) {
            return Err(Refusal::Retired);
        }
        // A node that has joined no mesh has no say in this one's membership.
        if greeting.you_are_retired && greeting.mesh.is_some() && greeting.mesh == peers.mesh() {
            peers.retired.send_replace(true);
            return Err(Refusal::Retired);
        }
        Ok(())
    }
}

impl Link {
    /// The dialling side proves itself first, so a stranger who dials in learns nothing about the secret.
    pub async fn greet(peers: &Peers, connection: Connection) -> Result<Link, Refusal> {
        let greeted = async {
            let session = Session::of(&connection).ok_or(Refusal::Garbled)?;
            let is_dialler = connection.side().is_client();
            let streams = if is_dialler { connection.open_bi().await } else { connection.accept_bi().await };
            let (mut send, receive) = streams.map_err(|_| why_closed(&connection))?;
            if is_dialler {
                let _ = frame::write_piece(&mut send, session.greeting(peers)).await;
                let _ = send.finish();
            }
            let bytes = frame::read_last_piece(receive, MAX_GREETING_BYTES).await;
            let greeting = session.authenticate(peers, &bytes.map_err(|_| why_closed(&connection))?)?;
            let admitted = session.admit(peers, &greeting);
            if !is_dialler {
                let _ = frame::write_piece(&mut send, session.greeting(peers)).await;
                let _ = send.finish();
                if admitted.is_err() {
                    // The dialler draws its own conclusion from the greeting, which closing would discard.
                    let _ = tokio::time::timeout(DOWN_AFTER, connection.closed()).await;
                }
            }
            admitted.map(|()| (session, greeting))
        };
        let (session, greeting) = greeted.await.inspect_err(|refusal| close(&connection, refusal))?;
        quic::trust(&connection);
        Ok(Link {
            peer: session.peer,
            run: greeting.run,
            connection,
            calls: Semaphore::new(CALL_BUDGET as usize),
            posts: Arc::new(Semaphore::new(MAX_QUEUED_POSTS)),
            posted_bytes: AtomicUsize::new(0),
            is_up: watch::Sender::new(true),
            session,
            heard: Mutex::new(Heard { at: Instant::now(), sees: greeting.sees }),
        })
    }

    /// Exchanges heartbeats until the link is no longer good, and says why.
    pub async fn keep_alive(&self, peers: &Peers) -> Refusal {
        let mut beats = tokio::time::interval(HEARTBEAT_EVERY);
        beats.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let refusal = loop {
            tokio::select! {
                biased;
                datagram = self.connection.read_datagram() => {
                    let datagram = datagram.map_err(|_| why_closed(&self.connection));
                    if let Err(refusal) = datagram.and_then(|bytes| self.hear(peers, &bytes)) {
                        break refusal;
                    }
                }
                _ = beats.tick() => {
                    match self.heard.lock().at.elapsed() {
                        silence if silence > DEAD_AFTER => break Refusal::Silent,
                        silence if silence > DOWN_AFTER => self.set_up(false),
                        _ => {}
                    }
                    let _ = self.connection.send_datagram(self.session.greeting(peers).into());
                }
            }
        };
        close(&self.connection, &refusal);
        refusal
    }

    fn hear(&self, peers: &Peers, bytes: &[u8]) -> Result<(), Refusal> {
        let greeting = self.session.authenticate(peers, bytes)?;
        self.session.admit(peers, &greeting)?;
        *self.heard.lock() = Heard { at: Instant::now(), sees: greeting.sees };
        self.set_up(true);
        Ok(())
    }

    fn set_up(&self, is_up: bool) {
        self.is_up.send_if_modified(|was_up| std::mem::replace(was_up, is_up) != is_up);
    }

    pub async fn until_up_is(&self, wanted: bool) {
        let _ = self.is_up.subscribe().wait_for(|is_up| *is_up == wanted).await;
    }

    pub fn is_sound(&self) -> bool {
        self.heard.lock().at.elapsed() < SUSPECT_AFTER
    }

    /// The bytes that may be posted now. A little more than the path holds keeps it busy between two polls.
    pub fn room(&self) -> usize {
        let window = self.connection.stats().path.cwnd as usize;
        (window + window / 4).saturating_sub(self.posted_bytes.load(Ordering::Relaxed))
    }

    pub fn sees(&self, node: NodeId) -> bool {
        self.heard.lock().sees.contains(&node)
    }
}

fn close(connection: &Connection, refusal: &Refusal) {
    let reason = if matches!(refusal, Refusal::Silent | Refusal::Myself) { String::new() } else { refusal.to_string() };
    connection.close(0u32.into(), reason.as_bytes());
}

/// What a peer says in closing is only ever shown: it may not have proved anything yet.
fn why_closed(connection: &Connection) -> Refusal {
    match connection.close_reason() {
        Some(ConnectionError::ApplicationClosed(close)) if !close.reason.is_empty() => {
            Refusal::Told(String::from_utf8_lossy(&close.reason).into_owned())
        }
        Some(_) => Refusal::Silent,
        None => Refusal::Garbled,
    }
}
