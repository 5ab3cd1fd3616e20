//! The limiter, as the meter sees it.

use super::{Counter, Ledger, Recorder};
use crate::journal::Writes;
use crate::limiter::Limiter;
use crate::{Key, LimitId, Now};

impl Ledger for Limiter {
    fn recorder(&self) -> &Recorder {
        Limiter::recorder(self)
    }

    fn amend(&self, now: Now, counters: &[Counter], delta: i64, also: &mut dyn FnMut(&mut Writes<'_>)) -> bool {
        Limiter::amend(self, now, counters, delta, also)
    }

    fn spent(&self, _: Now, limit: LimitId, key: &Key, window: Option<i64>) -> Option<i64> {
        Limiter::spent(self, limit, key, window)
    }

    fn keys(&self, now: Now, limit: LimitId, cursor: u64, count: usize) -> (Vec<(Key, Option<i64>)>, Option<u64>) {
        let (holdings, next) = self.holdings(now, limit, cursor, count);
        (holdings.into_iter().map(|holding| (holding.key, holding.window)).collect(), next)
    }

    fn decisions(&self, limit: LimitId) -> (u64, u64) {
        let counts = self.counts(limit);
        (counts.allowed, counts.refused)
    }
}
