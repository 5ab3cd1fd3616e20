//! The arithmetic of one key's share of a rate.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::slot::{Loan, Session, Slot};
use super::terms::Terms;
use crate::units::{Parts, Tokens, WHOLE};
use crate::{Span, Time};

/// What one transfer carries. Stock moves as tokens alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gift {
    pub rate: Parts,
    pub capacity: Parts,
    pub tokens: Tokens,
}

/// Fractions of a limit's rate and burst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Held {
    pub rate: Parts,
    pub capacity: Parts,
}

impl Slot {
    /// The node's own share, less what it has lent. A share that shrank under its loans leaves nothing.
    #[inline]
    pub fn unlent(&self, terms: &Terms) -> Held {
        let own = Held { rate: if terms.frozen { 0 } else { terms.own }, capacity: terms.own };
        self.loans().iter().filter(|loan| loan.session.lending).fold(own, |held, loan| Held {
            rate: held.rate.saturating_sub(loan.rate),
            capacity: held.capacity.saturating_sub(loan.capacity),
        })
    }

    fn borrowed_at(&self, at: Time) -> impl Iterator<Item = &Loan> {
        self.loans().iter().filter(move |loan| !loan.session.lending && loan.session.until() > at)
    }

    #[inline]
    fn held_at(&self, terms: &Terms, at: Time) -> Held {
        self.borrowed_at(at).fold(self.unlent(terms), |held, loan| Held {
            rate: (held.rate + loan.rate).min(WHOLE),
            capacity: (held.capacity + loan.capacity).min(WHOLE),
        })
    }

    /// What the key holds as of its last refill.
    #[inline]
    pub fn held(&self, terms: &Terms) -> Held {
        self.held_at(terms, self.updated)
    }

    #[inline]
    pub fn capacity(&self, terms: &Terms) -> Tokens {
        terms.rule(self).capacity(self.held(terms).capacity)
    }

    pub fn clip(&mut self, terms: &Terms) {
        self.balance = self.balance.min(self.capacity(terms));
    }

    #[inline]
    pub fn refill(&mut self, terms: &Terms, now: Time) {
        let now = now.max(self.updated);
        if self.loans().is_empty() { self.earn(terms, now) } else { self.refill_with_loans(terms, now) }
    }

    #[inline(always)]
    fn earn(&mut self, terms: &Terms, until: Time) {
        let (held, rule) = (self.held(terms), terms.rule(self));
        self.balance = (self.balance + rule.earned(held.rate, until - self.updated)).min(rule.capacity(held.capacity));
        self.updated = until;
    }

    /// Piecewise: a borrowed share stops at its lapse, not when that is noticed.
    fn refill_with_loans(&mut self, terms: &Terms, now: Time) {
        loop {
            let lapse = self.borrowed_at(self.updated).map(|loan| loan.session.until()).min();
            self.earn(terms, lapse.map_or(now, |lapse| lapse.clamp(self.updated, now)));
            match lapse {
                Some(lapse) if lapse <= now => self.clip(terms),
                _ => return,
            }
        }
    }

    /// Pays back emergency tokens from the balance. Only under a live lease is that balance certain.
    pub fn repay_emergency(&mut self) {
        if let Some(extra) = &mut self.extra {
            let repaid = extra.emergency.min(self.balance.max(Tokens::ZERO));
            extra.emergency -= repaid;
            self.balance -= repaid;
        }
    }

    /// When what is held here will have earned `need`; `None` if it never can.
    pub fn time_to_hold(&self, terms: &Terms, need: Tokens) -> Option<Span> {
        let (held, rule) = (self.held(terms), terms.rule(self));
        (need <= rule.capacity(held.capacity))
            .then(|| rule.time_to_earn(held.rate, need - self.balance + self.emergency()))?
    }

    fn loan_mut(&mut self, session: &Arc<Session>) -> &mut Loan {
        let loans = &mut self.extra_mut().loans;
        let place = loans.iter().position(|loan| Arc::ptr_eq(&loan.session, session)).unwrap_or_else(|| {
            loans.push(Loan { session: session.clone(), rate: 0, capacity: 0 });
            loans.len() - 1
        });
        &mut loans[place]
    }

    fn loan_on(&self, session: &Arc<Session>) -> Held {
        let loan = self.loans().iter().find(|loan| Arc::ptr_eq(&loan.session, session));
        loan.map_or(Held::default(), |loan| Held { rate: loan.rate, capacity: loan.capacity })
    }

    /// Grows or shrinks the loan on `session` by `gift`'s fractions.
    fn change_loan(&mut self, session: &Arc<Session>, gift: Gift, grows: bool) {
        let change = |parts: Parts, by: Parts| if grows { (parts + by).min(WHOLE) } else { parts - by };
        let loan = self.loan_mut(session);
        (loan.rate, loan.capacity) = (change(loan.rate, gift.rate), change(loan.capacity, gift.capacity));
        self.extra_mut().loans.retain(|loan| loan.rate > 0 || loan.capacity > 0);
    }

    /// Lends on `session`, or returns on it, as much of `wish` as there is; a loan is never lent onward.
    /// Tokens that would no longer fit here go along too. The slot must be freshly refilled.
    pub fn withdraw(&mut self, terms: &Terms, session: &Arc<Session>, wish: Gift) -> Gift {
        let available = if session.lending { self.unlent(terms) } else { self.loan_on(session) };
        let mut gift = Gift {
            rate: wish.rate.min(available.rate),
            capacity: wish.capacity.min(available.capacity),
            tokens: Tokens::ZERO,
        };
        self.change_loan(session, gift, session.lending);
        let overflow = self.balance - self.capacity(terms);
        gift.tokens =
            wish.tokens.max(overflow).min(self.balance).min(terms.rule(self).capacity(gift.capacity)).max(Tokens::ZERO);
        self.balance -= gift.tokens;
        self.clip(terms);
        gift
    }

    /// Takes in a loan or a return. Tokens count only as far as the capacity that came with them.
    pub fn deposit(&mut self, terms: &Terms, session: &Arc<Session>, mut gift: Gift) {
        let most = if session.lending { self.loan_on(session) } else { Held { rate: WHOLE, capacity: WHOLE } };
        (gift.rate, gift.capacity) = (gift.rate.min(most.rate), gift.capacity.min(most.capacity));
        let before = self.capacity(terms);
        self.change_loan(session, gift, !session.lending);
        self.balance += gift.tokens.min(self.capacity(terms) - before).max(Tokens::ZERO);
    }

    /// Forgets the loans of sessions that have ended: a lender has its share back, without tokens.
    pub fn drop_loans(&mut self, terms: &Terms, is_over: impl Fn(&Arc<Session>) -> bool) -> bool {
        let has_any = self.loans().iter().any(|loan| is_over(&loan.session));
        if has_any {
            self.extra_mut().loans.retain(|loan| !is_over(&loan.session));
            self.clip(terms);
        }
        has_any
    }
}
