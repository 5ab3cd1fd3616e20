//! The handle through which every part of a node reaches the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use quotamesh_protocol::charter::{Charter, Entry, Identity, Rejected};
use quotamesh_protocol::disk::Disk;
use quotamesh_protocol::journal::{Journal, Position};
use quotamesh_protocol::signing::Ed25519;
use quotamesh_protocol::{Epoch, Index, NodeId, Now};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::services::{self, Routes};
use crate::store::Store;
use crate::{CallError, Config, Service};

type Handler = Arc<dyn Fn(NodeId, Vec<u8>) -> BoxFuture<'static, Vec<u8>> + Send + Sync>;

/// A running node. Clones are cheap, and all name the same node.
#[derive(Clone)]
pub struct Node(Arc<Parts>);

struct Parts {
    config: Config,
    identity: Identity,
    store: Store,
    charter: watch::Sender<Arc<Charter>>,
    leadership: watch::Sender<Leadership>,
    reloads: watch::Sender<()>,
    stopping: watch::Sender<bool>,
    failure: watch::Sender<Option<String>>,
    handlers: Mutex<BTreeMap<Service, Handler>>,
    tasks: Mutex<JoinSet<()>>,
}

/// Who leads, as far as this node knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    pub leader: Option<NodeId>,
    pub epoch: Epoch,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum ProposeError {
    /// The entry was logged, and changed nothing.
    #[error(transparent)]
    Rejected(#[from] Rejected),
    /// The entry may yet be logged.
    #[error("no leader could be reached; a majority of the voters must be up")]
    NoLeader,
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
        let failure = watch::Sender::new(None);
        let report = failure.clone();
        let store = Store::open(&config.data_dir, Arc::new(move |why| _ = report.send_replace(Some(why))))?;
        let identity = Identity {
            id: NodeId(1),
            name: config.node_name(),
            region: config.region.clone(),
            address: config.mesh.to_string(),
            public_key: Ed25519::from_secret(&store.secret_key).public_key(),
        };
        let catalog = services::founding_catalog(&config)?;
        let found = Entry::Found { lease: config.lease.into(), members: vec![identity.clone()], catalog };
        let node = Node(Arc::new(Parts {
            config,
            leadership: watch::Sender::new(Leadership { leader: Some(identity.id), epoch: 1 }),
            identity,
            store,
            charter: watch::Sender::default(),
            reloads: watch::Sender::default(),
            stopping: watch::Sender::default(),
            failure,
            handlers: Mutex::default(),
            tasks: Mutex::default(),
        }));
        let routes = services::start(&node)?;
        node.propose(found).await?;
        Ok(Running { node, routes })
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

    /// Empty until the node has founded or joined a mesh.
    pub fn charter(&self) -> Arc<Charter> {
        self.0.charter.borrow().clone()
    }

    pub fn watch_charter(&self) -> watch::Receiver<Arc<Charter>> {
        self.0.charter.subscribe()
    }

    pub fn leadership(&self) -> Leadership {
        *self.0.leadership.borrow()
    }

    pub fn watch_leadership(&self) -> watch::Receiver<Leadership> {
        self.0.leadership.subscribe()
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

    /// Has the leader log `entry`, and returns its index once this node's charter shows it.
    pub async fn propose(&self, entry: Entry) -> Result<Index, ProposeError> {
        let mut outcome = Err(ProposeError::NoLeader);
        self.0.charter.send_modify(|charter| {
            let index = charter.index + 1;
            outcome = Arc::make_mut(charter).apply(index, 1, entry).map(|()| index).map_err(Into::into);
        });
        outcome
    }

    /// Answers peers' calls to `service`, each in a task of its own. The answer to a `send` is dropped.
    pub fn serve<F>(&self, service: Service, handler: impl Fn(NodeId, Vec<u8>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Vec<u8>> + Send + 'static,
    {
        self.0.handlers.lock().insert(service, Arc::new(move |from, bytes| handler(from, bytes).boxed()));
    }

    /// Never waits. The message may be lost, or overtaken by a later one.
    pub fn send(&self, peer: NodeId, service: Service, bytes: Vec<u8>) {
        let node = self.clone();
        self.spawn(async move { _ = node.call(peer, service, bytes).await });
    }

    /// Asks `peer`, which may be this node. It fails at once if there is no way to the peer.
    pub async fn call(&self, peer: NodeId, service: Service, bytes: Vec<u8>) -> Result<Vec<u8>, CallError> {
        let handler = self.0.handlers.lock().get(&service).filter(|_| peer == self.id()).cloned();
        Ok(handler.ok_or(CallError::Unreachable)?(peer, bytes).await)
    }

    /// Runs `task` until it ends or the node has stopped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.0.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }

    /// Asks every part to read its files again, as SIGHUP does.
    pub fn reload(&self) {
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
        self.0.failure.send_modify(|failure| _ = failure.get_or_insert(reason));
    }

    /// Returns if the node cannot go on; its owner should then call [`Running::stop`].
    pub async fn failed(&self) {
        let _ = self.0.failure.subscribe().wait_for(Option::is_some).await;
    }
}

impl Running {
    /// Stops cleanly, or gives the reason for which the node failed.
    pub async fn stop(self) -> anyhow::Result<()> {
        self.routes.ports.drain().await;
        let parts = self.node.0;
        parts.stopping.send_replace(true);
        let mut tasks = std::mem::take(&mut *parts.tasks.lock());
        tasks.shutdown().await;
        parts.handlers.lock().clear();
        parts.store.close();
        parts.failure.borrow().clone().map_or(Ok(()), |reason| Err(anyhow::Error::msg(reason)))
    }
}
