//! The limiter, as the meter sees it.

use super::{Counter, Ledger, Recorder};
use crate::journal::Writes;
use crate::limiter::Limiter;
use crate::{Key, LimitId, Now};

impl Ledger for Limiter {
    fn recorder(&self) -> &Recorder {
        Limiter::recorder(self)
    }

    fn amend(&self, _: Now, _: &[Counter], _: i64, also: &mut dyn FnMut(&mut Writes<'_>)) {
        self.journal.append(also);
    }

    fn spent(&self, _: Now, _: LimitId, _: &Key, _: Option<i64>) -> Option<i64> {
        None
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
