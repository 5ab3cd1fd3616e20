//! One attempt at a request: every limit that applies is locked, judged, and charged or left alone.

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::Limiter;
use super::book::{Shard, window_number};
use super::directory::{Row, Rows};
use super::judge::{Verdict, unopened_status};
use super::slot::{Account, Slot};
use super::terms::Terms;
use crate::journal::Position;
use crate::limit::Window;
use crate::request::{Decision, Invalid, MAX_WAIT, Refusal, Request};
use crate::units::Tokens;
use crate::{Now, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attempt {
    First,
    /// A waiter tries again; its demand has been counted already.
    Again,
    /// A waiter tries for the last time.
    Last,
}

pub(crate) enum Outcome {
    /// The answer, which may be given once the journal is durable up to the position.
    Decided(Decision, Option<Position>),
    /// Nothing is charged or held. The request lacks these amounts, and may wait this long for them.
    Wait(Vec<(Account, Tokens)>, Span),
}

/// A row with its shard locked.
struct Opened {
    guard: usize,
    place: Option<usize>,
    window: Option<Window>,
    verdict: Verdict,
}

/// Every shard that a request touches, locked in one global order.
struct Locked<'a> {
    rows: &'a [Row<'a>],
    opened: SmallVec<[Opened; 3]>,
    guards: SmallVec<[MutexGuard<'a, Shard>; 3]>,
}

impl<'a> Locked<'a> {
    fn judge(rows: &'a [Row<'a>], now: Now, has_lease: bool) -> Locked<'a> {
        let mut locked = Locked { rows, opened: SmallVec::new(), guards: SmallVec::new() };
        let mut last = None;
        for row in rows {
            let at = (row.book.id, row.book.shard_of(row.hash));
            if last.replace(at) != Some(at) {
                locked.guards.push(row.book.lock(at.1));
            }
            let guard = locked.guards.len() - 1;
            let shard = &mut *locked.guards[guard];
            let window = shard.window_at(&row.key, now.wall_ms);
            let place = row.book.open(shard, row.hash, &row.key, window_number(window), now.time, row.limit.max_keys);
            let verdict = place
                .map_or_else(Verdict::Refused, |place| shard.table.slots[place].judge(&shard.terms, row, has_lease));
            locked.opened.push(Opened { guard, place: place.ok(), window, verdict });
        }
        locked
    }

    /// Visits the rows that have a slot.
    fn each(&mut self, mut visit: impl FnMut(&Row<'_>, Verdict, &mut Slot, &Terms)) {
        for (row, opened) in self.rows.iter().zip(&self.opened) {
            let shard = &mut *self.guards[opened.guard];
            if let Some(place) = opened.place {
                visit(row, opened.verdict, &mut shard.table.slots[place], &shard.terms);
            }
        }
    }

    fn any(&self, test: impl Fn(Verdict) -> bool) -> bool {
        self.opened.iter().any(|opened| test(opened.verdict))
    }

    /// Reports on every row, and counts the decision.
    fn conclude(&mut self, now: Now, is_allowed: bool, decision: &mut Decision) {
        for (row, opened) in self.rows.iter().zip(&self.opened) {
            let shard = &mut *self.guards[opened.guard];
            let slot = opened.place.map(|place| &shard.table.slots[place]);
            let refusal = match opened.verdict {
                Verdict::Fits | Verdict::Emergency => None,
                Verdict::Short => slot.map(|slot| slot.shortage(&shard.terms, row.need)),
                Verdict::Refused(refusal) => Some(refusal),
            };
            decision.limits.push(match slot {
                Some(slot) => slot.status(&shard.terms, row, opened.window, now, refusal),
                None => unopened_status(&shard.terms, row, refusal),
            });
            decision.refusal = decision.refusal.max(refusal);
            shard.allowed += u64::from(is_allowed);
            shard.refused += u64::from(refusal.is_some());
            if let Some(reason) = refusal {
                shard.refusals.note(row.hash, &row.key, reason, now.time);
            }
        }
        if !is_allowed {
            let mut refusing = decision.limits.iter().filter(|status| status.refusal.is_some());
            decision.retry_after = refusing.try_fold(Span::ZERO, |latest, status| Some(latest.max(status.reset?)));
        }
    }
}

impl Limiter {
    pub(crate) fn attempt(&self, now: Now, request: &Request<'_>, attempt: Attempt) -> Result<Outcome, Invalid> {
        let directory = self.directory.load();
        let waited = attempt != Attempt::First;
        let mut decision =
            Decision { config_version: directory.version, decided_at: now.time, waited, ..Decision::default() };
        let mut rows = Rows::new();
        let unjudged = match directory.version {
            0 => Some(Refusal::ShareUnreachable),
            _ => (!directory.find_rows(request, &mut rows)?).then_some(Refusal::NeverFits),
        };
        if unjudged.is_some() {
            return Ok(Outcome::Decided(Decision { refusal: unjudged, ..decision }, None));
        }
        let mut locked = Locked::judge(&rows, now, self.has_lease(now.time));
        let is_allowed = !locked.any(|verdict| matches!(verdict, Verdict::Short | Verdict::Refused(_)));
        let mut position = None;
        if is_allowed {
            match self.charge(&mut locked) {
                Ok(written) => position = written,
                Err(refusal) => return Ok(Outcome::Decided(Decision { refusal: Some(refusal), ..decision }, None)),
            }
        }
        locked.each(|row, verdict, slot, terms| self.note_demand(row, verdict, slot, terms, attempt, is_allowed));
        if !is_allowed && let Some(wait) = self.try_to_wait(&mut locked, now, request, attempt) {
            return Ok(wait);
        }
        locked.conclude(now, is_allowed, &mut decision);
        drop(locked);
        if request.charges.len() > 1 {
            decision.limits.sort_by_key(|status| status.charge);
        }
        Ok(Outcome::Decided(decision, position))
    }

    /// Charges every row, and writes those that are durable as one batch.
    fn charge(&self, locked: &mut Locked<'_>) -> Result<Option<Position>, Refusal> {
        let is_written = |row: &Row<'_>, verdict, slot: &Slot, terms: &Terms| {
            row.amount > 0 && (verdict == Verdict::Emergency || terms.is_durable(slot))
        };
        let mut any_written = false;
        locked.each(|row, verdict, slot, terms| any_written |= is_written(row, verdict, slot, terms));
        if any_written && self.journal.is_backlogged() {
            return Err(Refusal::ShareUnreachable);
        }
        locked.each(|row, verdict, slot, terms| slot.charge(terms, row.amount, verdict));
        Ok(any_written.then(|| {
            self.journal.append(|writes| {
                locked.each(|row, verdict, slot, terms| {
                    if is_written(row, verdict, slot, terms) {
                        slot.store(terms, writes);
                    }
                })
            })
        }))
    }

    /// Waits only if every shortage is one that peers may be able to make up.
    fn try_to_wait(
        &self,
        locked: &mut Locked<'_>,
        now: Now,
        request: &Request<'_>,
        attempt: Attempt,
    ) -> Option<Outcome> {
        if attempt == Attempt::Last || locked.any(|verdict| matches!(verdict, Verdict::Refused(_))) {
            return None;
        }
        let mut patience = request.max_wait.unwrap_or(MAX_WAIT).min(MAX_WAIT);
        locked.each(|row, verdict, slot, terms| {
            if verdict == Verdict::Short {
                let may_help = attempt == Attempt::Again || self.peers_may_cover(slot, terms, row.need, now.time);
                patience = patience.min(if may_help { row.limit.max_wait } else { Span::ZERO });
            }
        });
        if patience == Span::ZERO {
            return None;
        }
        let mut lacking = Vec::new();
        locked.each(|row, verdict, slot, _| {
            if verdict == Verdict::Short {
                let need = Tokens::whole(row.need);
                lacking.push((slot.account(row.book.id), need));
                if let Some(signal) = slot.signal_mut().filter(|_| attempt == Attempt::First) {
                    signal.spare -= need;
                    signal.waiting += 1;
                }
            }
        });
        lacking.dedup();
        Some(Outcome::Wait(lacking, patience))
    }
}
