//! Changing limits on a running mesh: the node's side of [`quotamesh_protocol::catalog`].

pub(crate) mod api;
mod audit;
pub(crate) mod backlog;
mod editing;
mod leader;
pub(crate) mod limits_file;
mod overdrawn;
mod peers;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::Context;
use axum::Router;
use parking_lot::Mutex;
use quotamesh_protocol::catalog::{Catalog, Refused};
use quotamesh_protocol::charter::Charter;
use tokio::sync::{self, oneshot};

use crate::Node;

/// This node's copy of the catalog, and the way to the leader's. Clones are cheap.
#[derive(Clone)]
pub(crate) struct Editor {
    node: Node,
    catalog: Arc<Mutex<Catalog>>,
    turns: Arc<Turns>,
}

#[derive(Default)]
struct Turns {
    /// Numbers the proposals whose audit records await an outcome.
    proposals: AtomicU64,
    /// Edits at one node follow one another, and so never conflict.
    editing: sync::Mutex<()>,
    activating: sync::Mutex<()>,
    /// Shared by plain overrides; held alone by expiry and approval, which act on what they have just read.
    overriding: sync::RwLock<()>,
}

/// Starts the catalog's tasks, and gives its admin routes.
pub(crate) fn start(node: &Node) -> anyhow::Result<(Editor, Router)> {
    let seed = getrandom::u64().context("the system gave no random bytes")?;
    let catalog = Catalog::open(node.disk(), node.journal().clone(), node.id(), seed).context("the stored catalog")?;
    let editor = Editor { node: node.clone(), catalog: Arc::new(Mutex::new(catalog)), turns: Arc::default() };
    editor.audit_interrupted()?;
    editor.serve_peers();
    node.spawn(editor.clone().keep_gossiping());
    node.spawn(editor.clone().keep_activating());
    node.spawn(editor.clone().keep_expiring());
    node.spawn(editor.clone().follow_limits_file());
    let backlog = Router::new().route("/debug/changes", axum::routing::get(backlog::show)).with_state(editor.clone());
    Ok((editor.clone(), api::routes(editor).merge(backlog)))
}

/// Runs work that grows with the catalog away from the threads that answer checks.
pub(crate) async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}

impl Editor {
    /// Runs `work` on the document and the latest charter.
    async fn with<T: Send + 'static>(&self, work: impl FnOnce(&mut Catalog, &Charter) -> T + Send + 'static) -> T {
        let editor = self.clone();
        aside(move || work(&mut editor.catalog.lock(), &editor.node.charter())).await
    }

    /// Returns once everything that the catalog has written is durable.
    async fn synced(&self) {
        self.node.synced(self.node.journal().end()).await;
    }

    /// Carries `work` through even if its caller goes away.
    fn detach<T: Send + 'static, F: Future<Output = Result<T, Refused>> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T, Refused>> + use<T, F> {
        let (sender, receiver) = oneshot::channel();
        self.node.spawn(async move { _ = sender.send(work.await) });
        async { receiver.await.unwrap_or_else(|_| Err(Refused::Unavailable("the node is stopping".to_owned()))) }
    }
}
