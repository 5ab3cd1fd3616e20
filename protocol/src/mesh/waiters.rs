//! Requests that wait for a transfer, or in a queue. They hold nothing, and are judged afresh at each try.

use std::collections::{BTreeMap, BTreeSet};

use super::Mesh;
use super::dealings::{Dealing, View};
use super::market::REFRESH;
use crate::limiter::Account;
use crate::limiter::check::{Attempt, Case, Outcome};
use crate::limiter::demand::{Lack, Waiter};
use crate::limiter::submit::Arrival;
use crate::request::Decision;
use crate::units::Tokens;
use crate::{Now, Span, Time};

/// Several times what a look at a key costs.
const TIMER_FOR_EACH_WAITER: Span = Span(32);

#[derive(Default)]
pub(super) struct Waiters {
    arrivals: u64,
    by_number: BTreeMap<u64, Waiter>,
    deadlines: BTreeSet<(Time, u64)>,
}

/// The requests that wait for one key.
#[derive(Clone, Copy, Debug)]
pub(super) struct Line {
    pub length: u32,
    pub first_need: Tokens,
    pub total_need: Tokens,
    pub since_ms: i64,
}

impl Waiters {
    pub fn deadline(&self) -> Option<Time> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// The soonest that a key is looked at again without news. Among tens of thousands of waiters, looks that find
    /// nothing would crowd out those that a transfer calls for.
    pub fn least_timer(&self) -> Span {
        TIMER_FOR_EACH_WAITER.scaled(self.by_number.len() as u64, 1).clamp(Span::from_millis(1), REFRESH)
    }

    /// What a waiter lacks of `account`, if it still waits for that.
    fn lack(&self, number: u64, account: &Account) -> Option<&Lack> {
        self.by_number.get(&number)?.lacking.iter().find(|lack| lack.account == *account)
    }

    pub fn line(&self, account: &Account, dealing: &Dealing) -> Option<Line> {
        let mut needs = dealing.waiters.iter().filter_map(|number| Some((number, self.lack(*number, account)?.need)));
        let (first, first_need) = needs.next()?;
        let line =
            Line { length: 1, first_need, total_need: first_need, since_ms: self.by_number[first].arrived.wall_ms };
        Some(needs.fold(line, |line, (_, need)| Line {
            length: line.length + 1,
            total_need: line.total_need + need,
            ..line
        }))
    }
}

impl Mesh {
    pub(super) fn enlist(&mut self, now: Time, waiter: Waiter) {
        self.waiters.arrivals += 1;
        let number = self.waiters.arrivals;
        for Lack { account, .. } in &waiter.lacking {
            self.dealings.wake(account.clone(), now).waiters.push_back(number);
        }
        self.waiters.deadlines.insert((waiter.deadline, number));
        self.waiters.by_number.insert(number, waiter);
    }

    /// Tries the key's waiters in turn, until one must go on waiting for it. One that needs more than
    /// `obtainable` is refused at once, unless it is in a queue.
    pub(super) fn serve_line(
        &mut self,
        now: Now,
        account: &Account,
        dealing: &mut Dealing,
        obtainable: Option<Tokens>,
    ) {
        while let Some(&number) = dealing.waiters.front() {
            if let Some(&Lack { need, is_queued, .. }) = self.waiters.lack(number, account) {
                let since_ms = self.waiters.by_number[&number].arrived.wall_ms;
                if is_queued && dealing.views.iter().any(|view| self.is_ahead(now.time, account, view, since_ms)) {
                    break;
                }
                let is_hopeless = !is_queued && obtainable.is_some_and(|obtainable| need > obtainable);
                self.retry(now, number, if is_hopeless { Attempt::Last } else { Attempt::Again });
                if self.waiters.lack(number, account).is_some() {
                    break;
                }
            }
            dealing.waiters.pop_front();
        }
        dealing.waiters.retain(|number| self.waiters.lack(*number, account).is_some());
    }

    /// Whether a peer has waited longer for a stock, so that units freed here go there first. Otherwise a
    /// busy queue would keep them for ever. A rate needs no such rule: its refill follows demand.
    fn is_ahead(&self, now: Time, account: &Account, view: &View, since_ms: i64) -> bool {
        let sent: f64 = view.on_the_way.iter().map(|(_, gift)| gift.tokens.approximately()).sum();
        let is_earlier = view.standing.claim.is_some_and(|claim| {
            claim.is_waiting
                && (claim.since_ms, view.peer) < (since_ms, self.id)
                && claim.tokens > view.standing.balance + sent + 1e-6
        });
        is_earlier
            && now - view.heard < REFRESH
            && self.peers.get(&view.peer).is_some_and(|peer| peer.is_reachable(now) && !peer.flags.leaving)
            && self.books.get(&account.limit).is_some_and(|book| !book.terms().is_rate())
    }

    /// Gives a last try to the waiters whose time is up by `limit`.
    pub(super) fn expire_waiters(&mut self, now: Now, limit: Time) {
        while let Some(&(_, number)) = self.waiters.deadlines.first().filter(|(deadline, _)| *deadline <= limit) {
            self.retry(now, number, Attempt::Last);
        }
    }

    fn retry(&mut self, now: Now, number: u64, attempt: Attempt) {
        let mut waiter = self.waiters.by_number.remove(&number).expect("callers have just seen it");
        let mut decision = Decision::default();
        let outcome =
            waiter.request.with(|request| self.limiter.attempt(Case { now, request, attempt }, &mut decision));
        if let Ok(Outcome::Wait(lacking, ..)) = outcome {
            let is_new = |lack: &&Lack| waiter.lacking.iter().all(|earlier| earlier.account != lack.account);
            for lack in lacking.iter().filter(is_new) {
                self.dealings.wake(lack.account.clone(), now.time).waiters.push_back(number);
            }
            waiter.lacking = lacking;
            self.waiters.by_number.insert(number, waiter);
            return;
        }
        self.waiters.deadlines.remove(&(waiter.deadline, number));
        self.limiter.turns.lock().stop_waiting(waiter.tenant);
        if attempt == Attempt::Last || waiter.lacking.len() > 1 {
            // Its claims are no longer those of a waiter.
            waiter.lacking.into_iter().for_each(|lack| _ = self.dealings.wake(lack.account, now.time));
        }
        let arrival = Arrival { attempt, is_forwarded: false };
        match outcome {
            Ok(outcome) => self.limiter.pursue(now, waiter.request, arrival, outcome, decision, waiter.reply),
            Err(invalid) => (waiter.reply)(Err(invalid)),
        }
    }
}
