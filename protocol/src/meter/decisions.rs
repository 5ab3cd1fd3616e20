//! How many requests each limit allowed and refused, by the minute. These stay at their node.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::event::MINUTE_MS;
use super::keys::{Shelf, Staged};
use super::{Config, Context, View};
use crate::{LimitId, Time, codec};

/// Intervals between samples. A crash loses the decisions since the last.
const SAMPLE_EVERY: u64 = 10;
/// Expired minutes that one sample erases.
const MAX_ERASED: usize = 64;

/// By limit name: allowed and refused.
type Minute = BTreeMap<String, (u64, u64)>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decisions {
    pub start_ms: i64,
    pub limit: String,
    pub allowed: u64,
    pub refused: u64,
}

#[derive(Default)]
pub(super) struct Sampler {
    last: BTreeMap<LimitId, (u64, u64)>,
    next: Time,
    pub is_asked: bool,
}

fn minute_key(wall_ms: i64) -> Vec<u8> {
    Shelf::Decisions.key(&(wall_ms.max(0) / MINUTE_MS).to_be_bytes())
}

impl Sampler {
    pub fn sample(&mut self, cx: Context<'_>, config: &Config, staged: &mut Staged) {
        if !std::mem::take(&mut self.is_asked) && cx.now.time < self.next {
            return;
        }
        self.next = cx.now.time + config.interval.scaled(SAMPLE_EVERY, 1);
        let (key, before, mut minute) = (minute_key(cx.now.wall_ms), std::mem::take(&mut self.last), None);
        for active in cx.charter.live_limits() {
            let (counts, before) =
                (cx.ledger.decisions(active.id), before.get(&active.id).copied().unwrap_or_default());
            self.last.insert(active.id, counts);
            if counts != before {
                let minute: &mut Minute =
                    minute.get_or_insert_with(|| cx.disk.read(&key).ok().flatten().unwrap_or_default());
                let sums = minute.entry(active.limit.name.clone()).or_default();
                *sums = (sums.0 + counts.0.saturating_sub(before.0), sums.1 + counts.1.saturating_sub(before.1));
            }
        }
        let Some(minute) = minute else { return };
        staged.put(key, &minute);
        let (prefix, mut erased) = (Shelf::Decisions.key(&[]), 0);
        let oldest_kept = minute_key(cx.now.wall_ms.saturating_sub(config.retention_ms));
        cx.disk.scan(&prefix, &prefix, &mut |key, _| {
            if *key >= *oldest_kept || erased == MAX_ERASED {
                return ControlFlow::Break(());
            }
            staged.erase(key);
            erased += 1;
            ControlFlow::Continue(())
        });
    }
}

impl View<'_> {
    /// Whole minutes from `from_ms` until `most` rows have been read, and where the next page starts.
    pub fn decisions(&self, from_ms: i64, to_ms: i64, most: usize) -> (Vec<Decisions>, Option<i64>) {
        let (mut rows, mut next) = (Vec::new(), None);
        self.disk.scan(&Shelf::Decisions.key(&[]), &minute_key(from_ms), &mut |key, value| {
            let start_ms = key.last_chunk().map_or(0, |minute| i64::from_be_bytes(*minute).saturating_mul(MINUTE_MS));
            if start_ms >= to_ms || rows.len() >= most {
                next = (start_ms < to_ms).then_some(start_ms);
                return ControlFlow::Break(());
            }
            let minute: Minute = codec::decode(value).unwrap_or_default();
            rows.extend(minute.into_iter().map(|(limit, (allowed, refused))| Decisions {
                start_ms,
                limit,
                allowed,
                refused,
            }));
            ControlFlow::Continue(())
        });
        (rows, next)
    }
}
