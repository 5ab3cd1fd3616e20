//! The slow pass over every key that evicts the idle ones.

use super::Mesh;
use crate::limiter::evict::Cursor;
use crate::{LimitId, Now, Span, Time};

/// A pass takes about this long, however many keys there are.
const PASS: Span = Span::from_secs(5);

/// Slots examined in one poll.
const WORK_AT_A_TIME: usize = 4_096;

#[derive(Debug, Default)]
pub(super) struct Sweep {
    pub due: Time,
    limit: LimitId,
    cursor: Cursor,
    started: Time,
    /// How many polls this pass is expected to take.
    slices: u64,
}

impl Mesh {
    pub(super) fn evict_idle_keys(&mut self, now: Now) {
        let sweep = &mut self.sweep;
        if now.time < sweep.due {
            return;
        }
        if sweep.slices == 0 {
            let work: u64 = self.books.values().map(|book| book.live_keys() + book.shards.len() as u64).sum();
            (sweep.started, sweep.slices) = (now.time, work / WORK_AT_A_TIME as u64 + 1);
        }
        let mut work = 0;
        while work < WORK_AT_A_TIME {
            let Some((&limit, book)) = self.books.range(sweep.limit..).next() else {
                *sweep = Sweep { due: (sweep.started + PASS).max(now.time + Span::from_millis(1)), ..Sweep::default() };
                return;
            };
            let cursor = if limit == sweep.limit { sweep.cursor } else { Cursor::default() };
            let (examined, next) = book.evict(&self.limiter, now, cursor);
            work += examined + 1;
            (sweep.limit, sweep.cursor) =
                next.map_or((LimitId(limit.0 + 1), Cursor::default()), |cursor| (limit, cursor));
        }
        sweep.due = now.time + PASS.scaled(1, sweep.slices.max(8));
    }
}
