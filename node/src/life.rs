//! A node's tasks, and the failure that ends them all.

use std::pin::Pin;
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;

/// Shared by every part of one node. Its methods may be called from any thread.
#[derive(Clone)]
pub struct Life(Arc<Shared>);

struct Shared {
    runtime: Handle,
    /// `None` once the node has ended.
    tasks: Mutex<Option<JoinSet<()>>>,
    failure: watch::Sender<Option<String>>,
}

impl Life {
    pub fn begin() -> Life {
        let tasks = Mutex::new(Some(JoinSet::new()));
        Life(Arc::new(Shared { runtime: Handle::current(), tasks, failure: watch::Sender::default() }))
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(tasks) = &mut *self.0.tasks.lock() {
            while tasks.try_join_next().is_some() {}
            tasks.spawn_on(task, &self.0.runtime);
        }
    }

    /// Like `spawn`, but starts `task` on this thread: tasks that need not wait keep their order.
    pub fn start(&self, mut task: Pin<Box<dyn Future<Output = ()> + Send>>) {
        let _runtime = self.0.runtime.enter();
        if (&mut task).now_or_never().is_none() {
            self.spawn(task);
        }
    }

    /// The first reason is the one that is kept.
    pub fn fail(&self, reason: String) {
        self.0.failure.send_modify(|failure| _ = failure.get_or_insert(reason));
    }

    pub fn failure(&self) -> Option<String> {
        self.0.failure.borrow().clone()
    }

    pub async fn failed(&self) {
        let _ = self.0.failure.subscribe().wait_for(Option::is_some).await;
    }

    /// Returns once every task has been dropped.
    pub async fn end(&self) {
        let tasks = self.0.tasks.lock().take();
        tasks.unwrap_or_default().shutdown().await;
    }
}
