//! Paced checks against a changing set of nodes.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{RwLock, watch};
use tokio::task::{JoinHandle, JoinSet};

use crate::{Process, Sample};

/// Sends one request again and again, to each of its targets in turn, without waiting for answers.
pub struct Load {
    targets: Arc<RwLock<Vec<Arc<Process>>>>,
    samples: Arc<Mutex<Vec<Sample>>>,
    stop: watch::Sender<()>,
    task: JoinHandle<()>,
}

impl Load {
    pub fn start(targets: &[Arc<Process>], request: Value, per_second: f64) -> Load {
        let (targets, samples) = (Arc::new(RwLock::new(targets.to_vec())), Arc::<Mutex<Vec<Sample>>>::default());
        let (stop, mut stopped) = watch::channel(());
        let (aimed, taken, request) = (targets.clone(), samples.clone(), Arc::new(request));
        let task = tokio::spawn(async move {
            let mut ticks = tokio::time::interval(Duration::from_secs_f64(1.0 / per_second));
            // After a stall the client must not send more than its rate.
            ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
            let mut in_flight = JoinSet::new();
            for turn in 0.. {
                tokio::select! {
                    _ = ticks.tick() => {}
                    _ = stopped.changed() => break,
                }
                let (targets, taken, request) = (aimed.clone().read_owned().await, taken.clone(), request.clone());
                in_flight.spawn(async move {
                    let Some(node) = targets.get(turn % targets.len().max(1)) else { return };
                    let sample = Sample::take(node, &request).await;
                    taken.lock().push(sample);
                });
                while in_flight.try_join_next().is_some() {}
            }
            in_flight.join_all().await;
        });
        Load { targets, samples, stop, task }
    }

    /// Returns once no request to an earlier target is in flight.
    pub async fn aim_at(&self, targets: &[Arc<Process>]) {
        *self.targets.write().await = targets.to_vec();
    }

    /// The answers since the last call.
    pub fn take(&self) -> Vec<Sample> {
        std::mem::take(&mut self.samples.lock())
    }

    /// The answers that have not been taken, with those that were still to come.
    pub async fn finish(self) -> Vec<Sample> {
        drop(self.stop);
        self.task.await.expect("the load does not panic");
        std::mem::take(&mut self.samples.lock())
    }
}
