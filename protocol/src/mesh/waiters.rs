//! Requests that wait for a transfer. They hold nothing, and are judged afresh at each try.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use super::Mesh;
use super::dealings::Dealing;
use crate::limiter::Account;
use crate::limiter::check::{Attempt, Outcome};
use crate::limiter::demand::Waiter;
use crate::units::Tokens;
use crate::{Now, Time};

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

    /// What a waiter lacks of `account`, if it still waits for that.
    fn need(&self, number: u64, account: &Account) -> Option<Tokens> {
        self.by_number.get(&number)?.lacking.iter().find(|(lacked, _)| lacked == account).map(|(_, need)| *need)
    }

    pub fn line(&self, account: &Account, dealing: &Dealing) -> Option<Line> {
        let mut needs = dealing.waiters.iter().filter_map(|number| Some((number, self.need(*number, account)?)));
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
        for (account, _) in &waiter.lacking {
            self.dealings.wake(account.clone(), now).waiters.push_back(number);
        }
        self.waiters.deadlines.insert((waiter.deadline, number));
        self.waiters.by_number.insert(number, waiter);
    }

    /// Tries the key's waiters in turn, until one must go on waiting for it. One that needs more than
    /// `obtainable` is refused at once.
    pub(super) fn serve_line(
        &mut self,
        now: Now,
        account: &Account,
        dealing: &mut Dealing,
        obtainable: Option<Tokens>,
    ) {
        while let Some(&number) = dealing.waiters.front() {
            if let Some(need) = self.waiters.need(number, account) {
                let is_hopeless = obtainable.is_some_and(|obtainable| need > obtainable);
                self.retry(now, number, if is_hopeless { Attempt::Last } else { Attempt::Again });
                if self.waiters.need(number, account).is_some() {
                    return;
                }
            }
            dealing.waiters.pop_front();
        }
    }

    /// Gives a last try to the waiters whose time is up by `limit`.
    pub(super) fn expire_waiters(&mut self, now: Now, limit: Time) {
        while let Some(&(_, number)) = self.waiters.deadlines.first().filter(|(deadline, _)| *deadline <= limit) {
            self.retry(now, number, Attempt::Last);
        }
    }

    fn retry(&mut self, now: Now, number: u64, attempt: Attempt) {
        let mut waiter = self.waiters.by_number.remove(&number).expect("callers have just seen it");
        let outcome = waiter.request.with(|request| self.limiter.attempt(now, request, attempt));
        let answer = match outcome {
            Ok(Outcome::Wait(lacking, _)) => {
                let is_new = |account: &Account| waiter.lacking.iter().all(|(lacked, _)| lacked != account);
                for (account, _) in lacking.iter().filter(|(account, _)| is_new(account)) {
                    self.dealings.wake(account.clone(), now.time).waiters.push_back(number);
                }
                waiter.lacking = lacking;
                self.waiters.by_number.insert(number, waiter);
                return;
            }
            Ok(Outcome::Decided(decision, position)) => Ok((decision, position)),
            Err(invalid) => Err(invalid),
        };
        self.waiters.deadlines.remove(&(waiter.deadline, number));
        self.limiter.waiters.fetch_sub(1, Ordering::Relaxed);
        if attempt == Attempt::Last {
            // Its claims are no longer those of a waiter.
            waiter.lacking.into_iter().for_each(|(account, _)| _ = self.dealings.wake(account, now.time));
        }
        match answer {
            Ok((decision, position)) => self.limiter.answer(waiter.reply, decision, position),
            Err(invalid) => (waiter.reply)(Err(invalid)),
        }
    }
}
