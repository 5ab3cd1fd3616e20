//! What a request would meet at this node: the check's own judgement, passed on a copy of each key.

use super::book::window_number;
use super::directory::{Row, Rows};
use super::judge::Verdict;
use super::{Holding, Limiter, RecentRefusal};
use crate::request::{Invalid, Refusal, Request};
use crate::{LimitId, NodeId, Now, Span};

#[derive(Clone, Debug, PartialEq)]
pub struct Forecast {
    /// This node, or the one to which it would pass the request; `None` if the home region has no member.
    pub decider: Option<NodeId>,
    /// One for each limit that applies, by what this node holds, and whatever the limit's `over` says.
    pub prospects: Vec<Prospect>,
}

/// How one limit would take a request.
#[derive(Clone, Debug, PartialEq)]
pub struct Prospect {
    pub limit: LimitId,
    pub holding: Holding,
    pub outlook: Outlook,
    pub retry_after: Option<Span>,
    pub refusals: Vec<RecentRefusal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    Fits,
    /// It fits only in the emergency allowance.
    Emergency,
    /// It is refused for this reason, unless a peer makes up what is lacking.
    Short(Refusal),
    Refused(Refusal),
}

impl Limiter {
    /// It charges nothing, starts no key and counts as no demand.
    pub fn foresee(&self, now: Now, request: &Request<'_>) -> Result<Forecast, Invalid> {
        let directory = self.directory.load();
        let mut rows = Rows::new();
        directory.find_rows(request, &mut rows)?;
        let decider = if rows.iter().any(Row::may_go_elsewhere) { self.decider(&rows)? } else { Some(self.id) };
        Ok(Forecast { decider, prospects: rows.iter().map(|row| self.prospect(now, row)).collect() })
    }

    fn prospect(&self, now: Now, row: &Row<'_>) -> Prospect {
        let book = row.book;
        let mut shard = book.lock(book.shard_of(row.hash));
        let window = shard.window_at(&row.key, now.wall_ms);
        let number = window_number(window);
        let (mut slot, terms) = (shard.copy_of(row.hash, &row.key, number, now.time), &shard.terms);
        if terms.is_rate() {
            slot.refill(terms, now.time);
        }
        let verdict = match book.locate(&shard, row.hash, &row.key, number, row.limit.max_keys) {
            Ok(_) => slot.judge(terms, row, self.has_lease(now.time)),
            Err(refusal) => Verdict::Refused(refusal),
        };
        let verdict = if verdict == Verdict::Fits && slot.has_queue(row) { Verdict::Short } else { verdict };
        let (outlook, refusal) = match verdict {
            Verdict::Fits => (Outlook::Fits, None),
            Verdict::Emergency => (Outlook::Emergency, None),
            Verdict::Short => (Outlook::Short(slot.shortage(terms, row.need)), Some(slot.shortage(terms, row.need))),
            Verdict::Refused(refusal) => (Outlook::Refused(refusal), Some(refusal)),
        };
        Prospect {
            limit: book.id,
            outlook,
            retry_after: refusal.and_then(|_| slot.status(terms, row, window, now, refusal).reset),
            refusals: shard.refusals.recent(Some(row.hash), now.time).collect(),
            holding: self.view(slot, terms, now.time),
        }
    }
}
