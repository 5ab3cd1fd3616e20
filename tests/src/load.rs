//! Paced checks against a changing set of nodes, and the bound that their answers must keep.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{RwLock, watch};
use tokio::task::{JoinHandle, JoinSet};

use crate::Process;

/// One request. It was decided at some time between `sent` and `answered`.
#[derive(Clone, Debug)]
pub struct Sample {
    pub node: String,
    pub sent: Instant,
    pub answered: Instant,
    /// 0 if there was no answer.
    pub status: u16,
    pub reason: Option<String>,
}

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
                    let sent = Instant::now();
                    let reply = node.check(&request).await;
                    let (status, reason) = (reply.status, reply.body["reason"].as_str().map(str::to_owned));
                    taken.lock().push(Sample {
                        node: node.name.clone(),
                        sent,
                        answered: Instant::now(),
                        status,
                        reason,
                    });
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

/// The most by which admissions in any interval exceed `per_second` × its length. A limit's promise is
/// that this is at most its burst. Each interval runs from one request's sending to a later answer.
pub fn excess(samples: &[Sample], per_second: f64) -> f64 {
    let mut admitted: Vec<&Sample> = samples.iter().filter(|sample| sample.status == 200).collect();
    admitted.sort_by_key(|sample| sample.sent);
    let Some(origin) = admitted.first().map(|first| first.sent) else { return 0.0 };
    let refill = |until: Instant| (until - origin).as_secs_f64() * per_second;
    let (mut best_start, mut end, mut worst) = (f64::MIN, origin, 0.0f64);
    for (before, sample) in admitted.iter().enumerate() {
        best_start = best_start.max(refill(sample.sent) - before as f64);
        end = end.max(sample.answered);
        worst = worst.max(best_start + (before + 1) as f64 - refill(end));
    }
    worst
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_found_even_after_a_long_quiet_time() {
        let origin = Instant::now();
        let at = |second: u64| {
            let time = origin + Duration::from_secs(second);
            Sample { node: String::new(), sent: time, answered: time, status: 200, reason: None }
        };
        assert_eq!(excess(&[0, 1, 2, 3].map(at), 1.0), 1.0);
        assert_eq!(excess(&[0, 100, 100, 100, 101, 101].map(at), 1.0), 4.0);
    }
}
