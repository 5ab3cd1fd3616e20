//! The handle through which every part of a node reaches the others, and the order of its start and stop.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{bail, ensure};
use futures_util::FutureExt;
use parking_lot::Mutex;
use quotamesh_protocol::charter::{CatalogChange, Charter, Entry, Identity};
use quotamesh_protocol::disk::Disk;
use quotamesh_protocol::journal::{Journal, Position};
use quotamesh_protocol::limiter::Limiter;
use quotamesh_protocol::mesh::Mesh;
use quotamesh_protocol::signing::Ed25519;
use quotamesh_protocol::{Index, NodeId, Now};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::consensus::{Consensus, Leadership, ProposeError};
use crate::driver::Driver;
use crate::life::Life;
use crate::services::{self, Routes};
use crate::store::{Fact, Store};
use crate::transport::{Peers, Socket};
use crate::{CallError, Config, Service, membership};

/// The protocol bounds its own stop, but saving millions of balances takes a while.
const STOP_TIMEOUT: Duration = Duration::from_secs(25);

/// A running node. Clones are cheap, and all name the same node.
#[derive(Clone)]
pub struct Node(Arc<Parts>);

struct Parts {
    config: Config,
    identity: Identity,
    life: Life,
    store: Arc<Store>,
    driver: Driver,
    peers: Arc<Peers>,
    consensus: Arc<Consensus>,
    mesh_thread: Mutex<Option<JoinHandle<()>>>,
    /// Why the node is not yet a member.
    obstacle: Mutex<Option<String>>,
    reloads: watch::Sender<()>,
    stopping: watch::Sender<bool>,
}

/// Owns a node's life: [`Node::start`], then [`Running::stop`].
pub struct Running {
    pub node: Node,
    pub routes: Routes,
}

impl Node {
    /// Starts a node that serves no HTTP or gRPC until [`Running::listen`]. It may not have found its mesh yet.
    pub async fn start(config: Config) -> anyhow::Result<Running> {
        config.validate()?;
        let node = Node::assemble(config).await?;
        match node.begin() {
            Ok(routes) => Ok(Running { node, routes }),
            Err(error) => {
                // A clean stop keeps the balances that the last one saved.
                let _ = node.shut_down(async {}).await;
                Err(error)
            }
        }
    }

    async fn assemble(config: Config) -> anyhow::Result<Node> {
        let life = Life::begin();
        let to_fail = life.clone();
        let store = Arc::new(Store::open(&config.data_dir, Arc::new(move |reason| to_fail.fail(reason)))?);
        tokio::select! {
            () = store.synced(store.journal.end()) => {}
            () = life.failed() => bail!(life.failure().unwrap_or_default()),
        }
        ensure!(store.disk().get(&Fact::Retired.key()).is_none(), membership::RETIRED);
        let bind = |secret_file| Socket::bind(config.mesh, secret_file, &store.secret_key);
        let socket = config.secret_file.as_deref().map(bind).transpose()?;
        let bound = socket.as_ref().map_or(Ok(config.mesh), Socket::address)?;
        let identity = Identity {
            id: store.id,
            name: config.node_name(),
            region: config.region.clone(),
            address: config.advertise.clone().unwrap_or_else(|| bound.to_string()),
            public_key: Ed25519::from_secret(&store.secret_key).public_key(),
        };
        let (driver, engine) = Driver::open(&store)?;
        let peers = Peers::new(store.id, life.clone(), socket, driver.charter.clone());
        let consensus = Consensus::open(&store, &driver, &peers, config.lease).await?;
        let (mesh_thread, orders) = engine.start(peers.clone(), life.clone())?;
        driver.hear(&peers);
        consensus.start(&life, orders, config.rotate_every);
        Ok(Node(Arc::new(Parts {
            config,
            identity,
            life,
            store,
            driver,
            peers,
            consensus,
            mesh_thread: Mutex::new(Some(mesh_thread)),
            obstacle: Mutex::default(),
            reloads: watch::Sender::default(),
            stopping: watch::Sender::default(),
        })))
    }

    fn begin(&self) -> anyhow::Result<Routes> {
        let (config, charter, identity) = (self.config(), self.charter(), self.identity());
        ensure!(
            config.secret_file.is_some() || charter.present().all(|member| member.identity.id == self.id()),
            "this data directory belongs to a mesh of several nodes, so it needs --secret-file"
        );
        let catalog = if charter.is_founded() { CatalogChange::default() } else { services::founding_catalog(config)? };
        let routes = services::start(self)?;
        tracing::info!(name = identity.name, id = %identity.id, address = identity.address, "starting");
        membership::founding::start(self, catalog)?;
        self.spawn(membership::obey_retirement(self.clone()));
        self.0.peers.connect(&config.seeds, &identity.address);
        Ok(routes)
    }

    /// `flush` sends the answers of requests that were waiting when the mesh stopped.
    async fn shut_down(&self, flush: impl Future<Output = ()>) -> anyhow::Result<()> {
        let parts = &self.0;
        parts.stopping.send_replace(true);
        let clean = async {
            parts.consensus.hand_over().await;
            if timeout(STOP_TIMEOUT, parts.driver.stop_cleanly()).await.is_err() {
                self.fail("the stop took too long, and the next start will treat it as a crash".to_owned());
            }
            flush.await;
        };
        tokio::select! {
            biased;
            () = self.failed() => {}
            () = clean => {}
        }
        let failure = parts.life.failure();
        parts.life.end().await;
        if failure.is_none() {
            // After a failure Raft may be waiting for a write that never ends.
            let _ = timeout(STOP_TIMEOUT, parts.consensus.shut_down()).await;
        }
        parts.driver.close();
        parts.peers.close().await;
        let (thread, store) = (parts.mesh_thread.lock().take(), parts.store.clone());
        let closing = move || {
            let _ = thread.map(JoinHandle::join);
            store.close();
        };
        tokio::task::spawn_blocking(closing).await?;
        parts.life.failure().map_or(Ok(()), |reason| Err(anyhow::Error::msg(reason)))
    }

    pub fn id(&self) -> NodeId {
        self.0.identity.id
    }

    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    pub fn config(&self) -> &Config {
        &self.0.config
    }

    pub fn now(&self) -> Now {
        self.0.store.clock.now()
    }

    pub fn limiter(&self) -> &Arc<Limiter> {
        &self.0.driver.limiter
    }

    /// Runs `job` on the mesh's thread, which it must not hold up. `None` once the node has stopped.
    pub async fn with_mesh<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Mesh, Now) -> T + Send + 'static,
    ) -> Option<T> {
        self.0.driver.ask(job).await
    }

    /// Empty until the node has founded or joined a mesh.
    pub fn charter(&self) -> Arc<Charter> {
        self.0.driver.charter.borrow().clone()
    }

    pub fn watch_charter(&self) -> watch::Receiver<Arc<Charter>> {
        let mut charter = self.0.driver.charter.clone();
        charter.mark_unchanged();
        charter
    }

    pub fn leadership(&self) -> Leadership {
        self.0.consensus.leadership()
    }

    pub fn watch_leadership(&self) -> watch::Receiver<Leadership> {
        self.0.consensus.leadership.subscribe()
    }

    pub fn is_leader(&self) -> bool {
        self.leadership().leader == Some(self.id())
    }

    pub fn journal(&self) -> &Arc<Journal> {
        &self.0.store.journal
    }

    /// Shows a write once the journal has synced it.
    pub fn disk(&self) -> &dyn Disk {
        self.0.store.disk()
    }

    /// Returns once `position` is durable: never, if the disk fails first.
    pub async fn synced(&self, position: Position) {
        self.0.store.synced(position).await;
    }

    /// Has the leader log `entry`, and returns its index once this node's charter shows it. Across a
    /// change of leader the entry may be logged twice, and the second outcome reported.
    pub async fn propose(&self, entry: Entry) -> Result<Index, ProposeError> {
        self.0.consensus.propose(entry).await
    }

    /// Answers peers' calls to `service`, each in a task of its own. The answer to a `send` is dropped.
    pub fn serve<F>(&self, service: Service, handler: impl Fn(NodeId, Vec<u8>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Vec<u8>> + Send + 'static,
    {
        self.0.peers.serve(service, move |from, bytes| handler(from, bytes).map(Some));
    }

    /// Never waits. The message may be lost, or overtaken by a later one.
    pub fn send(&self, peer: NodeId, service: Service, bytes: Vec<u8>) {
        let peers = self.0.peers.clone();
        self.spawn(async move { _ = peers.call(peer, service, bytes).await });
    }

    /// Asks `peer`, which may be this node. It fails at once if there is no way to the peer.
    pub async fn call(&self, peer: NodeId, service: Service, bytes: Vec<u8>) -> Result<Vec<u8>, CallError> {
        self.0.peers.call(peer, service, bytes).await
    }

    /// Runs `task` until it ends or the node has stopped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.life.spawn(task);
    }

    /// Has every part read its files again, as SIGHUP does.
    pub fn reload(&self) {
        if let Err(error) = self.0.peers.reload_secrets() {
            tracing::error!("the earlier secret stays in force: {error:#}");
        }
        self.0.reloads.send_replace(());
    }

    pub fn watch_reloads(&self) -> watch::Receiver<()> {
        self.0.reloads.subscribe()
    }

    /// Returns once a stop has begun.
    pub async fn stopping(&self) {
        let _ = self.0.stopping.subscribe().wait_for(|stopping| *stopping).await;
    }

    /// Stops the node because it cannot safely go on. The first reason is the one reported.
    pub fn fail(&self, reason: String) {
        self.0.life.fail(reason);
    }

    /// Returns if the node cannot go on; its owner should then call [`Running::stop`].
    pub async fn failed(&self) {
        self.0.life.failed().await;
    }

    pub(crate) fn store(&self) -> &Store {
        &self.0.store
    }

    pub(crate) fn peers(&self) -> &Arc<Peers> {
        &self.0.peers
    }

    pub(crate) fn consensus(&self) -> &Consensus {
        &self.0.consensus
    }

    /// Whether the node holds its share and the catalog, as `/readyz` reports.
    pub fn is_ready(&self) -> bool {
        self.limiter().is_ready()
    }

    pub async fn ready(&self) {
        while !self.is_ready() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub(crate) fn obstacle(&self) -> Option<String> {
        self.0.obstacle.lock().clone()
    }

    pub(crate) fn set_obstacle(&self, obstacle: Option<String>) {
        *self.0.obstacle.lock() = obstacle;
    }
}

impl Running {
    /// Stops cleanly, or gives the reason for which the node failed.
    pub async fn stop(self) -> anyhow::Result<()> {
        tokio::select! {
            () = self.routes.ports.drain() => {}
            () = self.node.failed() => {}
        }
        self.node.shut_down(self.routes.ports.drain()).await
    }
}
