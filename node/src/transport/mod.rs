//! Messages between nodes: QUIC on one UDP socket, passed on by a third node where a link is broken.

mod congestion;
mod connect;
mod frame;
mod link;
mod quic;
mod secret;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use quinn::{Endpoint, RecvStream, SendStream};
use quotamesh_protocol::charter::{Charter, MAX_MEMBERS};
use quotamesh_protocol::{NodeId, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use self::frame::Header;
use self::link::{CALL_BUDGET, Link, Refusal};
use self::secret::Secrets;
use crate::life::Life;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A long call gets more time, as if it moved at this many bytes a second.
const SLOWEST_TRANSFER: usize = 128 << 10;
/// Both ends may dial at once, and a host may have two names.
const MAX_LINKS_TO_A_PEER: usize = 4;
/// How long a stopping node waits to tell its peers so.
const FAREWELL: Duration = Duration::from_millis(100);

/// The most that one message, call or answer may hold.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Who a message is for. New services go last: the order is part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Service {
    Mesh,
    Raft,
    Membership,
    Catalog,
    Meter,
    Reservations,
    Inspect,
}

/// Why a call has no answer. Except for `TooLarge`, the peer may have acted on it all the same.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum CallError {
    #[error("the node cannot be reached")]
    Unreachable,
    #[error("the message is over {MAX_MESSAGE_BYTES} bytes")]
    TooLarge,
    #[error("the node's answer cannot be read")]
    Garbled,
}

/// Drawn at random by a mesh's founder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MeshId(pub u64);

/// How a peer is reached at the moment.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The node that passes messages on, if the direct link is broken.
    pub via: Option<NodeId>,
    /// Of the first hop.
    pub round_trip: Duration,
}

/// Answers a message, or gives `None` for one that it cannot read.
type Handler = Arc<dyn Fn(NodeId, Vec<u8>) -> BoxFuture<'static, Option<Vec<u8>>> + Send + Sync>;

/// The node's UDP socket. A mesh of one that has no secret has none.
pub struct Socket {
    endpoint: Endpoint,
    secret_file: PathBuf,
    secrets: ArcSwap<Secrets>,
}

pub struct Peers {
    id: NodeId,
    run: u64,
    life: Life,
    socket: Option<Socket>,
    charter: watch::Receiver<Arc<Charter>>,
    mesh: RwLock<Option<MeshId>>,
    /// The links that are up, oldest first. The oldest sound one is used, which keeps messages in order.
    links: RwLock<BTreeMap<NodeId, Vec<Arc<Link>>>>,
    /// The node that last answered at each address that this one dials.
    answered: Mutex<BTreeMap<String, NodeId>>,
    handlers: RwLock<BTreeMap<Service, Handler>>,
    retired: watch::Sender<bool>,
}

impl Socket {
    pub fn bind(address: SocketAddr, secret_file: &Path, secret_key: &[u8; 32]) -> anyhow::Result<Socket> {
        let secrets = ArcSwap::from_pointee(Secrets::read(secret_file)?);
        Ok(Socket { endpoint: quic::bind(address, secret_key)?, secret_file: secret_file.to_owned(), secrets })
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.endpoint.local_addr()
    }
}

impl Peers {
    /// Nothing is heard or dialled until [`connect`](Self::connect).
    pub fn new(id: NodeId, life: Life, socket: Option<Socket>, charter: watch::Receiver<Arc<Charter>>) -> Arc<Peers> {
        Arc::new(Peers {
            id,
            run: crate::crypto::random(),
            life,
            socket,
            charter,
            mesh: RwLock::default(),
            links: RwLock::default(),
            answered: Mutex::default(),
            handlers: RwLock::default(),
            retired: watch::Sender::default(),
        })
    }

    pub fn connect(self: &Arc<Self>, seeds: &[String], own_address: &str) {
        self.answered.lock().insert(own_address.to_owned(), self.id);
        if let Some(Socket { endpoint, .. }) = &self.socket {
            self.life.spawn(connect::accept(self.clone(), endpoint.clone()));
            self.life.spawn(connect::dial_all(self.clone(), endpoint.clone(), seeds.to_vec()));
        }
    }

    pub async fn close(&self) {
        self.handlers.write().clear();
        self.links.write().clear();
        if let Some(Socket { endpoint, .. }) = &self.socket {
            endpoint.close(0u32.into(), b"");
            let _ = timeout(FAREWELL, endpoint.wait_idle()).await;
            // A connection that lingers would keep the port from a node that starts again in this process.
            // quinn holds on to the socket before its current one, so it takes two moves to let go.
            for _ in 0..2 {
                let _ = std::net::UdpSocket::bind((std::net::Ipv4Addr::LOCALHOST, 0))
                    .and_then(|spare| endpoint.rebind(spare));
            }
        }
    }

    /// Links whose two ends still share a secret stay up.
    pub fn reload_secrets(&self) -> anyhow::Result<()> {
        if let Some(socket) = &self.socket {
            socket.secrets.store(Arc::new(Secrets::read(&socket.secret_file)?));
            tracing::info!("read the mesh secret again");
        }
        Ok(())
    }

    fn secrets(&self) -> Arc<Secrets> {
        self.socket.as_ref().expect("only a socket has links").secrets.load_full()
    }

    pub fn mesh(&self) -> Option<MeshId> {
        *self.mesh.read()
    }

    /// From now on this node hears the members of `mesh`, and refuses those of any other.
    pub fn belong_to(&self, mesh: MeshId) {
        *self.mesh.write() = Some(mesh);
    }

    /// Returns once a member has said that this node is retired.
    pub async fn told_retired(&self) {
        let _ = self.retired.subscribe().wait_for(|retired| *retired).await;
    }

    fn is_fenced(&self, node: NodeId) -> bool {
        self.charter.borrow().fenced.contains(&node)
    }

    pub fn linked(&self) -> Vec<NodeId> {
        self.links.read().keys().copied().collect()
    }

    fn relayable(&self) -> Vec<NodeId> {
        let links = self.links.read();
        let sound = links.iter().filter(|(_, links)| links.iter().any(|link| link.is_sound()));
        sound.map(|(peer, _)| *peer).take(2 * MAX_MEMBERS).collect()
    }

    /// The node at `address`, which may be this one, while there is a link to it.
    pub fn at(&self, address: &str) -> Option<NodeId> {
        let node = self.answered.lock().get(address).copied();
        node.filter(|node| *node == self.id || self.links.read().contains_key(node))
    }

    /// A member that has dialled this node need not be dialled back.
    fn is_linked_at(&self, address: &str) -> bool {
        let charter = self.charter.borrow().clone();
        let mut there = charter.present().filter(|member| member.identity.address == address);
        self.at(address).is_some() || there.any(|member| self.links.read().contains_key(&member.identity.id))
    }

    pub fn route(&self, to: NodeId) -> Option<Route> {
        let link = self.link_toward(to, to != self.id)?;
        Some(Route { via: (link.peer != to).then_some(link.peer), round_trip: link.connection.rtt() })
    }

    fn link_toward(&self, to: NodeId, may_relay: bool) -> Option<Arc<Link>> {
        let links = self.links.read();
        let direct = links.get(&to).map_or(&[][..], Vec::as_slice);
        let relayed = || links.values().flatten().find(|link| may_relay && link.is_sound() && link.sees(to));
        direct.iter().find(|link| link.is_sound()).or_else(relayed).or(direct.first()).cloned()
    }

    fn adopt(self: &Arc<Self>, link: Link) {
        let link = Arc::new(link);
        self.enlist(&link);
        self.life.spawn(self.clone().run_link(link));
    }

    fn enlist(&self, link: &Arc<Link>) {
        let mut links = self.links.write();
        let to_peer = links.entry(link.peer).or_default();
        if to_peer.is_empty() {
            tracing::info!(peer = self.name_of(link.peer), address = %link.connection.remote_address(), "connected");
        }
        let is_full = to_peer.len() >= MAX_LINKS_TO_A_PEER;
        // Links to the peer's last run lead nowhere.
        for old in to_peer.extract_if(.., |old| is_full || old.run != link.run) {
            old.connection.close(0u32.into(), b"");
        }
        to_peer.push(link.clone());
    }

    fn delist(&self, link: &Arc<Link>, why: &Refusal) {
        let mut links = self.links.write();
        let Some(to_peer) = links.get_mut(&link.peer) else { return };
        to_peer.retain(|other| !Arc::ptr_eq(other, link));
        if to_peer.is_empty() {
            links.remove(&link.peer);
            tracing::warn!(peer = self.name_of(link.peer), "disconnected: {why}");
        }
    }

    async fn run_link(self: Arc<Self>, link: Arc<Link>) {
        let listen = async {
            loop {
                let (receive, reply) = tokio::select! {
                    Ok(receive) = link.connection.accept_uni() => (receive, None),
                    Ok((reply, receive)) = link.connection.accept_bi() => (receive, Some(reply)),
                    else => return std::future::pending().await,
                };
                let is_post = reply.is_none();
                let task = self.clone().receive(link.peer, receive, reply).map(drop).boxed();
                if is_post { self.life.start(task) } else { self.life.spawn(task) }
            }
        };
        let follow = async {
            loop {
                link.until_up_is(false).await;
                self.delist(&link, &Refusal::Silent);
                link.until_up_is(true).await;
                self.enlist(&link);
            }
        };
        let why = tokio::select! {
            why = link.keep_alive(&self) => why,
            never = listen => never,
            never = follow => never,
        };
        self.delist(&link, &why);
    }

    pub fn name_of(&self, node: NodeId) -> String {
        crate::inspect::mesh::name_of(&self.charter.borrow(), node)
    }

    async fn receive(self: Arc<Self>, link: NodeId, stream: RecvStream, reply: Option<SendStream>) -> Option<()> {
        let (header, body) = frame::read_message(stream).await.ok()?;
        let is_of_my_mesh = header.mesh.is_some() && header.mesh == self.mesh();
        let may_speak = is_of_my_mesh || (header.service == Service::Membership && header.from == link);
        if !may_speak || self.is_fenced(header.from) || self.is_fenced(link) {
            return None;
        }
        let answer = if header.to == self.id {
            self.handle(header.service, header.from, body).await?
        } else if header.from != link || !is_of_my_mesh {
            return None;
        } else if reply.is_some() {
            self.call_with(header, body).await.ok()?
        } else {
            self.post_with(header, body);
            return None;
        };
        let mut reply = reply?;
        let _ = reply.set_priority(header.service.priority(answer.len()));
        frame::write_piece(&mut reply, answer).await.ok()
    }

    async fn handle(&self, service: Service, from: NodeId, body: Vec<u8>) -> Option<Vec<u8>> {
        let handler = self.handlers.read().get(&service).cloned()?;
        handler(from, body).await
    }

    pub fn serve<F>(&self, service: Service, handler: impl Fn(NodeId, Vec<u8>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Option<Vec<u8>>> + Send + 'static,
    {
        self.handlers.write().insert(service, Arc::new(move |from, bytes| handler(from, bytes).boxed()));
    }

    fn header(&self, to: NodeId, service: Service) -> Header {
        Header { mesh: self.mesh(), from: self.id, to, service }
    }

    /// Sends one of the protocol's messages, on a kind of stream that nothing else uses. It never waits.
    pub fn post(&self, to: NodeId, body: Vec<u8>) {
        self.post_with(self.header(to, Service::Mesh), body);
    }

    /// Without a way to the peer there is always room: what is posted is lost.
    pub fn room_toward(&self, to: NodeId) -> usize {
        self.link_toward(to, true).map_or(usize::MAX, |link| link.room())
    }

    fn post_with(&self, header: Header, body: Vec<u8>) {
        let Some(link) = self.link_toward(header.to, header.from == self.id) else { return };
        let Ok(place) = link.posts.clone().try_acquire_owned() else { return };
        let bytes = body.len();
        link.posted_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.life.start(Box::pin(async move {
            if let Ok(stream) = link.connection.open_uni().await {
                let acknowledged = stream.stopped();
                if frame::write_message(stream, header, body).await.is_ok() {
                    let _ = acknowledged.await;
                }
            }
            link.posted_bytes.fetch_sub(bytes, Ordering::Relaxed);
            drop(place);
        }));
    }

    pub async fn call(&self, to: NodeId, service: Service, body: Vec<u8>) -> Result<Vec<u8>, CallError> {
        if body.len() > MAX_MESSAGE_BYTES {
            Err(CallError::TooLarge)
        } else if to == self.id {
            self.handle(service, to, body).await.ok_or(CallError::Unreachable)
        } else {
            self.call_with(self.header(to, service), body).await
        }
    }

    /// A call whose question and answer go through the codec.
    pub async fn ask<A: DeserializeOwned>(
        &self,
        to: NodeId,
        service: Service,
        question: &impl Serialize,
    ) -> Result<A, CallError> {
        codec::decode(&self.call(to, service, codec::encode(question)).await?).map_err(|_| CallError::Garbled)
    }

    async fn call_with(&self, header: Header, body: Vec<u8>) -> Result<Vec<u8>, CallError> {
        let link = self.link_toward(header.to, header.from == self.id).ok_or(CallError::Unreachable)?;
        let allowed = CALL_TIMEOUT + Duration::from_secs((body.len() / SLOWEST_TRANSFER) as u64);
        let cost = if header.service == Service::Raft { 0 } else { (1 + (body.len() >> 20) as u32).min(CALL_BUDGET) };
        let exchange = async {
            let _budget = link.calls.acquire_many(cost).await;
            let (send, receive) = link.connection.open_bi().await.map_err(|_| CallError::Unreachable)?;
            frame::write_message(send, header, body).await?;
            frame::read_last_piece(receive, MAX_MESSAGE_BYTES).await
        };
        tokio::select! {
            answer = timeout(allowed, exchange) => answer.unwrap_or(Err(CallError::Unreachable)),
            () = link.until_up_is(false) => Err(CallError::Unreachable),
        }
    }
}

#[cfg(test)]
mod tests;
