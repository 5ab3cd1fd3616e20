//! What clients saw, and what it proves about the nodes.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, Instant};

use quotamesh_protocol::{Span, Time};
use quotamesh_sim::checks::{Bound, Bucket};
use serde_json::Value;

use crate::Process;

/// One request. It was decided at some time between `sent` and `answered`.
#[derive(Clone, Debug)]
pub struct Sample {
    pub node: String,
    pub amount: u64,
    pub sent: Instant,
    pub answered: Instant,
    /// 0 if there was no answer.
    pub status: u16,
    pub reason: Option<String>,
    /// The `Retry-After` header.
    pub retry_after: Option<Duration>,
}

impl Sample {
    /// Makes one check.
    pub async fn take(node: &Process, request: &Value) -> Sample {
        let sent = Instant::now();
        let reply = node.check(request).await;
        Sample {
            node: node.name.clone(),
            amount: request["amount"].as_u64().unwrap_or(1),
            sent,
            answered: Instant::now(),
            status: reply.status,
            reason: reply.body["reason"].as_str().map(str::to_owned),
            retry_after: reply.header("retry-after").and_then(|text| text.parse().ok()).map(Duration::from_secs),
        }
    }

    pub fn is_admitted(&self) -> bool {
        self.status == 200
    }
}

/// The tokens that were admitted.
pub fn admitted<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> u64 {
    samples.into_iter().filter(|sample| sample.is_admitted()).map(|sample| sample.amount).sum()
}

/// The tokens that one central bucket would have admitted, given the same requests as they were sent.
pub fn admitted_centrally(samples: &[Sample], bound: Bound) -> u64 {
    let mut requests: Vec<_> = samples.iter().map(|sample| (sample.sent, sample.amount)).collect();
    requests.sort_by_key(|(sent, _)| *sent);
    let (mut bucket, mut total) = (Bucket::full(bound, Time(0)), 0);
    for &(sent, amount) in &requests {
        if bucket.refill(Time(0) + Span::from(sent - requests[0].0)).covers(amount as f64) {
            bucket.tokens -= amount as f64;
            total += amount;
        }
    }
    total
}

/// The most by which admissions in any interval exceed `per_second` × its length. A limit's promise is
/// that this is at most its burst.
///
/// An interval counts only the requests that were both sent and answered within it, so no delay can
/// raise a false alarm. A request that was never answered counts as refused, for the same reason.
pub fn excess(samples: &[Sample], per_second: f64) -> f64 {
    let admissions = samples.iter().filter(|sample| sample.is_admitted());
    let mut events: Vec<_> = admissions.flat_map(|one| [(one.sent, None), (one.answered, Some(one))]).collect();
    events.sort_by_key(|(at, answer)| (*at, answer.is_some()));
    // A start is worth the refill before it plus the admissions after it. An admission adds to every
    // start up to its sending, so a start that an earlier one has caught up with never leads again.
    // `leads` holds each remaining start's lead over the one before, and `best` the last one's worth.
    let (mut leads, mut best, mut worst) = (BTreeMap::<Instant, f64>::new(), 0.0_f64, 0.0_f64);
    for &(at, answer) in &events {
        let refill = (at - events[0].0).as_secs_f64() * per_second;
        let Some(sample) = answer else {
            if refill > best {
                *leads.entry(at).or_default() += refill - best;
                best = refill;
            }
            continue;
        };
        let mut gain = sample.amount as f64;
        while let Some((&start, lead)) = leads.range_mut((Excluded(sample.sent), Unbounded)).next() {
            if *lead > gain {
                *lead -= std::mem::take(&mut gain);
                break;
            }
            gain -= *lead;
            leads.remove(&start);
        }
        best += gain;
        worst = worst.max(best - refill);
    }
    worst
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From the second of sending, the second of the answer, and the amount.
    fn admissions(rows: impl IntoIterator<Item = (u64, u64, u64)>) -> Vec<Sample> {
        let origin = Instant::now();
        let sample = |(sent, answered, amount)| {
            let [sent, answered] = [sent, answered].map(|second| origin + Duration::from_secs(second));
            Sample { node: String::new(), amount, sent, answered, status: 200, reason: None, retry_after: None }
        };
        rows.into_iter().map(sample).collect()
    }

    #[test]
    fn a_burst_is_found_after_a_quiet_time_and_behind_a_slow_answer() {
        assert_eq!(excess(&admissions([(0, 500, 1), (100, 100, 3), (101, 101, 2)]), 1.0), 4.0);
    }

    #[test]
    fn answers_that_were_held_up_and_arrive_together_are_no_burst() {
        assert_eq!(excess(&admissions((0..=10).map(|second| (second, 10, 1))), 1.0), 1.0);
    }

    #[test]
    fn the_sweep_agrees_with_trying_every_interval() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let row = |_| {
                let sent = random.u64(0..30);
                (sent, sent + random.u64(0..6), random.u64(1..9))
            };
            let rows: Vec<_> = (0..12).map(row).collect();
            let over = |(from, to): (u64, u64)| {
                let within = rows.iter().filter(|(sent, answered, _)| from <= *sent && *answered <= to);
                within.map(|row| row.2).sum::<u64>().saturating_sub(2 * (to - from))
            };
            let worst = (0..36).flat_map(|to| (0..=to).map(move |from| (from, to))).map(over).max().unwrap();
            assert_eq!(excess(&admissions(rows.clone()), 2.0), worst as f64, "{rows:?}");
        }
    }

    #[test]
    fn the_central_bucket_refills_up_to_its_burst() {
        let requests = admissions([(0, 0, 4), (1, 1, 4), (3, 3, 4), (100, 100, 5), (100, 100, 1)]);
        assert_eq!(admitted_centrally(&requests, Bound { per_second: 1.0, burst: 5.0 }), 13);
    }
}
