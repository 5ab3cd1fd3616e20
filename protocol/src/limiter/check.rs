//! One attempt at a request: every limit that applies is locked, judged, and charged or left alone.

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::Limiter;
use super::book::{Shard, window_number};
use super::demand::Lack;
use super::directory::{Row, Rows};
use super::judge::{Verdict, unopened_status};
use super::slot::Slot;
use super::terms::Terms;
use super::turns::Tenant;
use crate::journal::Position;
use crate::limit::{Over, Window};
use crate::request::{Decision, Invalid, Refusal, Request};
use crate::reservation::Memo;
use crate::{NodeId, Now, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attempt {
    First,
    /// The first, once its tenant's turn to write has come.
    InTurn,
    /// A waiter tries again; its demand has been counted already.
    Again,
    /// A waiter tries for the last time.
    Last,
}

/// The [`Decision`] is filled in where its caller keeps it: it is too large to be passed up cheaply.
pub(crate) enum Outcome {
    /// The decision may be given once the journal is durable up to the position.
    Decided(Option<Position>),
    /// Nothing is charged or held. The request lacks these amounts, and may wait this long for them.
    Wait(Vec<Lack>, Span, Tenant),
    /// Nothing is charged: the tenant's earlier writes must reach the disk first.
    Deferred(Tenant),
    /// Another node decides, and may keep the request waiting this long.
    Elsewhere(NodeId, Span, Tenant),
}

/// One try at one request.
#[derive(Clone, Copy)]
pub(crate) struct Case<'a> {
    pub now: Now,
    pub request: &'a Request<'a>,
    pub attempt: Attempt,
}

/// A row with its shard locked.
pub(super) struct Opened {
    guard: usize,
    place: Option<usize>,
    pub window: Option<Window>,
    pub verdict: Verdict,
    pub is_charged: bool,
}

/// Every shard that a request touches, locked in one global order.
pub(super) struct Locked<'a, 'guard> {
    pub rows: &'a [Row<'a>],
    opened: &'a mut [Opened],
    guards: &'a mut [MutexGuard<'guard, Shard>],
}

impl Attempt {
    pub fn is_first(self) -> bool {
        matches!(self, Attempt::First | Attempt::InTurn)
    }
}

impl Locked<'_, '_> {
    /// Visits the rows that have a slot.
    #[inline(always)]
    pub fn each(&mut self, mut visit: impl FnMut(&Row<'_>, &mut Opened, &mut Slot, &Terms)) {
        for (row, opened) in self.rows.iter().zip(&mut *self.opened) {
            let shard = &mut *self.guards[opened.guard];
            if let Some(place) = opened.place {
                visit(row, opened, &mut shard.table.slots[place], &shard.terms);
            }
        }
    }

    #[inline(always)]
    pub fn any(&self, test: impl Fn(&Row<'_>, Verdict) -> bool) -> bool {
        self.rows.iter().zip(&*self.opened).any(|(row, opened)| test(row, opened.verdict))
    }

    /// Whether a limit that refuses has too little left in the whole mesh.
    fn any_is_used_up(&mut self) -> bool {
        let mut is_used_up = false;
        self.each(|row, opened, slot, terms| {
            is_used_up |= opened.verdict.is_lacking() && row.limit.over.refuses() && !slot.is_left(terms, row.need);
        });
        is_used_up
    }

    /// Reports on every row, and counts the decision.
    #[inline(always)]
    fn conclude(&mut self, now: Now, is_allowed: bool, decision: &mut Decision) {
        let is_moot = !is_allowed && self.rows.len() > 1 && self.any_is_used_up();
        for (row, opened) in self.rows.iter().zip(&*self.opened) {
            let shard = &mut *self.guards[opened.guard];
            let slot = opened.place.map(|place| &shard.table.slots[place]);
            let mut refusal = match opened.verdict {
                Verdict::Fits | Verdict::Emergency => None,
                // It has just been charged, so whether the mesh had enough shows in what is left.
                Verdict::Short if opened.is_charged => slot.map(|slot| slot.shortage(&shard.terms, 0)),
                // A loan would have covered it, had another limit not refused.
                Verdict::Short if is_moot && slot.is_some_and(|slot| slot.is_left(&shard.terms, row.need)) => None,
                Verdict::Short => slot.map(|slot| slot.shortage(&shard.terms, row.need)),
                Verdict::Refused(refusal) => Some(refusal),
            };
            if let Some(waived) = refusal.take_if(|_| !row.limit.over.refuses()).filter(|_| is_allowed) {
                let degrades = row.limit.over == Over::Degrade;
                decision.degraded |= degrades;
                // A shadow never waits for a loan, so a shortage that a loan would cover is not an excess.
                shard.waived += u64::from(degrades || waived != Refusal::ShareUnreachable);
            }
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
        if decision.limits.len() > 1 {
            decision.limits.sort_by_key(|status| status.charge);
        }
    }
}

impl Limiter {
    /// `decision` must be blank.
    #[inline]
    pub(crate) fn attempt(&self, case: Case<'_>, decision: &mut Decision) -> Result<Outcome, Invalid> {
        if case.request.request_id.is_none() && case.request.reserve_for.is_none() {
            self.route(case, None, decision)
        } else {
            self.attempt_once(case, decision)
        }
    }

    /// Finds the request's limits, and the node that decides for them.
    pub(crate) fn route(
        &self,
        case: Case<'_>,
        memo: Option<Memo<'_>>,
        decision: &mut Decision,
    ) -> Result<Outcome, Invalid> {
        let directory = self.directory.load();
        (decision.config_version, decision.decided_at) = (directory.version, case.now.time);
        decision.waited = !case.attempt.is_first();
        let mut rows = Rows::new();
        if directory.version == 0 {
            return Ok(decision.refuse(Refusal::ShareUnreachable));
        } else if !directory.find_rows(case.request, &mut rows)? {
            return Ok(decision.refuse(Refusal::NeverFits));
        }
        if rows.iter().any(Row::may_go_elsewhere) {
            super::home::require_reservation(case.request, &mut rows)?;
            match self.decider(&rows)? {
                Some(node) if node == self.id => {}
                Some(node) => {
                    let longest = rows.iter().map(|row| row.limit.max_wait).max().unwrap_or_default();
                    let tenant = Tenant::of(case.request, &rows);
                    return Ok(Outcome::Elsewhere(node, case.request.patience().min(longest), tenant));
                }
                None => return Ok(decision.refuse(Refusal::ShareUnreachable)),
            }
        }
        let is_new_reservation = |_: &&Memo<'_>| case.request.reserve_for.is_some();
        if memo.as_ref().filter(is_new_reservation).is_some_and(|memo| !memo.has_room(Tenant::of(case.request, &rows)))
        {
            return Ok(decision.refuse(Refusal::TooManyKeys));
        }
        Ok(match &*rows {
            // The same steps, which the compiler can strip of their loops.
            rows @ [row] => {
                let mut guards = [row.book.lock(row.book.shard_of(row.hash))];
                let opened = &mut [self.open(case, row, &mut guards, 0)];
                self.decide(case, &mut Locked { rows, opened, guards: &mut guards }, decision, memo)
            }
            rows => self.decide_many(case, rows, decision, memo),
        })
    }

    #[inline(never)]
    fn decide_many(
        &self,
        case: Case<'_>,
        rows: &[Row<'_>],
        decision: &mut Decision,
        memo: Option<Memo<'_>>,
    ) -> Outcome {
        let (mut opened, mut guards, mut last) = (SmallVec::<[_; 8]>::new(), SmallVec::<[_; 8]>::new(), None);
        for row in rows {
            let at = (row.book.id, row.book.shard_of(row.hash));
            if last.replace(at) != Some(at) {
                guards.push(row.book.lock(at.1));
            }
            let guard = guards.len() - 1;
            opened.push(self.open(case, row, &mut guards, guard));
        }
        self.decide(case, &mut Locked { rows, opened: &mut opened, guards: &mut guards }, decision, memo)
    }

    #[inline(always)]
    fn open(&self, case: Case<'_>, row: &Row<'_>, guards: &mut [MutexGuard<'_, Shard>], guard: usize) -> Opened {
        let (now, shard) = (case.now, &mut *guards[guard]);
        let window = shard.window_at(&row.key, now.wall_ms);
        let place = row.book.open(shard, row.hash, &row.key, window_number(window), now.time, row.limit.max_keys);
        let verdict = place.map_or_else(Verdict::Refused, |place| {
            let slot = &mut shard.table.slots[place];
            // The slot may have been refilled past `now` while this thread was paused.
            match slot.judge(&shard.terms, row, self.has_lease(slot.updated)) {
                Verdict::Fits if slot.has_queue(row) && case.attempt.is_first() => Verdict::Short,
                verdict => verdict,
            }
        });
        Opened { guard, place: place.ok(), window, verdict, is_charged: false }
    }

    #[inline(always)]
    fn decide(
        &self,
        case: Case<'_>,
        locked: &mut Locked<'_, '_>,
        decision: &mut Decision,
        memo: Option<Memo<'_>>,
    ) -> Outcome {
        let fits = !locked.any(|_, verdict| verdict.is_lacking());
        if !fits {
            self.note_demand(locked, case, Verdict::Short);
            if let Some(wait) = self.try_to_wait(locked, case) {
                return wait;
            }
        }
        let is_allowed = fits || !locked.any(|row, verdict| verdict.is_lacking() && row.limit.over.refuses());
        let is_written = locked.choose_charges(case.request, is_allowed, &self.journal);
        if is_written && let Some(obstacle) = self.obstacle_to_writing(case, locked.rows, decision) {
            return obstacle;
        }
        locked.each(|row, opened, slot, terms| {
            if opened.is_charged {
                slot.charge(terms, row.amount, opened.verdict, case.request.reserve_for.is_some());
            }
        });
        if is_allowed {
            // A request that another limit refused would not have used this one.
            self.note_demand(locked, case, Verdict::Fits);
        }
        locked.conclude(case.now, is_allowed, decision);
        if !fits {
            self.attend_to_excess(locked, case.now, is_allowed);
        }
        // A refusal is remembered only if it was charged, so that a retry is not charged again.
        let memo = memo.filter(|_| is_allowed || locked.opened.iter().any(|opened| opened.is_charged));
        let position = (is_written || memo.is_some()).then(|| self.write(locked, case, is_written, memo, decision));
        Outcome::Decided(position.flatten())
    }
}

impl Decision {
    /// Before any limit has been looked at.
    pub(super) fn refuse(&mut self, refusal: Refusal) -> Outcome {
        self.refusal = Some(refusal);
        Outcome::Decided(None)
    }
}
