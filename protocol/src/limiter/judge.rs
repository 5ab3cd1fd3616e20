//! Whether one key can bear one charge, and what the caller is told about it.

use super::directory::Row;
use super::slot::Slot;
use super::terms::Terms;
use crate::limit::Window;
use crate::request::{LimitStatus, Refusal};
use crate::units::{Tokens, WHOLE};
use crate::{Now, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Fits,
    /// The node is cut off, and its emergency allowance covers the charge.
    Emergency,
    /// Not from what is here; a transfer could change that.
    Short,
    Refused(Refusal),
}

impl Verdict {
    pub fn is_lacking(self) -> bool {
        matches!(self, Verdict::Short | Verdict::Refused(_))
    }
}

impl Slot {
    /// The most that the whole mesh could give this key at once.
    fn size(&self, terms: &Terms) -> u64 {
        if terms.is_rate() { terms.rule(self).rate.burst } else { terms.active.ceiling(&self.key) }
    }

    /// An estimate of what the whole mesh has left: peers are taken to be as idle as new keys here
    /// until they say otherwise.
    #[inline(always)]
    pub fn remaining(&self, terms: &Terms) -> Tokens {
        let reported = self.extra.as_ref().and_then(|extra| extra.spent_elsewhere);
        if !terms.is_rate() {
            let left = self.stock(terms) - self.spent(terms) - reported.unwrap_or_default();
            // What peers said may be old, but this node knows what it holds.
            let is_sure = self.debtors().is_empty() && terms.active.limit.over.refuses();
            return if is_sure && self.free(terms) > Tokens::ZERO { left.max(self.free(terms)) } else { left };
        }
        let rule = terms.rule(self);
        let elsewhere = WHOLE - self.held(terms).capacity;
        let theirs = match reported {
            _ if elsewhere == 0 => Tokens::ZERO,
            Some(spent) => (rule.capacity(elsewhere) - spent).max(Tokens::ZERO),
            None => self.idle_share(terms, elsewhere),
        };
        self.balance + theirs
    }

    pub fn is_left(&self, terms: &Terms, need: u64) -> bool {
        self.remaining(terms) >= Tokens::whole(need)
    }

    /// What a node that has not used this key holds in `parts` of it.
    pub fn idle_share(&self, terms: &Terms, parts: u32) -> Tokens {
        if !terms.is_rate() {
            return self.stock_share(terms, parts);
        }
        let (class, capacity) = (usize::from(self.class), terms.rule(self).capacity(parts));
        let idle = terms.idle_balance(&self.key, class, self.updated);
        if idle >= terms.rules[class].capacity(terms.own) {
            capacity
        } else {
            idle.portion(parts, terms.own).min(capacity)
        }
    }

    #[inline(always)]
    pub fn judge(&mut self, terms: &Terms, row: &Row<'_>, has_lease: bool) -> Verdict {
        if row.need > self.size(terms) {
            return Verdict::Refused(Refusal::NeverFits);
        }
        if !self.debtors().is_empty() {
            return match row.need {
                0 if self.remaining(terms) >= Tokens::whole(1) => Verdict::Fits,
                0 => Verdict::Refused(Refusal::OverLimit),
                _ => Verdict::Short,
            };
        }
        if has_lease {
            self.repay_emergency();
        }
        let is_usable = has_lease || !terms.needs_lease();
        let need = Tokens::whole(row.need.max(1));
        if is_usable && (self.free(terms) >= need || (row.need == 0 && self.remaining(terms) >= need)) {
            Verdict::Fits
        } else if !has_lease
            && terms.is_rate()
            && self.emergency() + need <= Tokens::whole(terms.active.limit.emergency)
        {
            Verdict::Emergency
        } else if !is_usable {
            Verdict::Refused(Refusal::NoLease)
        } else if row.need == 0 {
            Verdict::Refused(Refusal::OverLimit)
        } else {
            Verdict::Short
        }
    }

    /// Takes `amount`, as debt if it does not fit.
    #[inline(always)]
    pub fn charge(&mut self, terms: &Terms, amount: u64, verdict: Verdict, is_reservation: bool) {
        match verdict {
            Verdict::Emergency => self.extra_mut().emergency += Tokens::whole(amount),
            _ if terms.is_rate() => self.balance -= Tokens::whole(amount),
            _ if is_reservation => {
                let taken = self.take(amount);
                self.tally_mut().reserved += taken;
            }
            _ => self.settle(amount as i64),
        }
    }

    /// How much of `amount` lies beyond the limit under `over = "bill"`, once `more` has been taken too.
    /// It rests on this node's estimate; a statement works from the mesh's totals.
    pub fn overage(&self, terms: &Terms, amount: u64, more: Tokens) -> u64 {
        if terms.overage_cap == 0 {
            return 0;
        }
        let within = self.remaining(terms) - more + Tokens::whole(amount) - Tokens::whole(terms.overage_cap);
        amount.saturating_sub(within.floor())
    }

    /// Why a charge that stayed short is refused: the limit is used up, or what is left is elsewhere.
    pub fn shortage(&self, terms: &Terms, need: u64) -> Refusal {
        let refills_here = terms.is_rate() && Tokens::whole(need) <= self.capacity(terms);
        let is_queued_out = self.debtors().is_empty() && self.free(terms) >= Tokens::whole(need);
        if !refills_here && !is_queued_out && self.is_left(terms, need) {
            Refusal::ShareUnreachable
        } else {
            Refusal::OverLimit
        }
    }

    #[inline(always)]
    pub fn status(
        &self,
        terms: &Terms,
        row: &Row<'_>,
        window: Option<Window>,
        now: Now,
        refusal: Option<Refusal>,
    ) -> LimitStatus {
        let limit = self.size(terms) - terms.overage_cap;
        let mut status = LimitStatus { limit, quota: limit, ..unopened_status(terms, row, refusal) };
        status.remaining = match refusal {
            Some(Refusal::NoLease) => 0,
            Some(Refusal::OverLimit) => self.remaining(terms).floor().min(row.need.saturating_sub(1)),
            _ => self.remaining(terms).floor(),
        }
        .saturating_sub(terms.overage_cap);
        if terms.is_rate() {
            let rate = terms.rule(self).rate;
            (status.quota, status.window) = (rate.count, Some(rate.period));
            status.reset = match refusal {
                // The time in which the whole rate earns back what has been spent.
                None => terms.rule(self).time_to_earn(WHOLE, self.spent(terms)),
                Some(Refusal::OverLimit) => self.time_to_hold(terms, Tokens::whole(row.need.max(1))),
                Some(_) => None,
            };
        } else if let Some(window) = window {
            status.window = Some(Span::from_millis((window.end_ms - window.start_ms) as u64));
            let left = Span::from_millis(window.end_ms.saturating_sub(now.wall_ms).max(0) as u64);
            status.reset = matches!(refusal, None | Some(Refusal::OverLimit)).then_some(left);
        }
        status
    }
}

/// The status of a limit whose key has no slot.
#[inline(always)]
pub(crate) fn unopened_status(terms: &Terms, row: &Row<'_>, refusal: Option<Refusal>) -> LimitStatus {
    let limit = row.limit.quantity.size();
    let (quota, window) = terms.rules.first().map_or((limit, None), |rule| (rule.rate.count, Some(rule.rate.period)));
    LimitStatus {
        charge: row.charge,
        name: terms.name.clone(),
        kind: terms.kind,
        limit,
        remaining: 0,
        quota,
        window,
        reset: None,
        refusal,
    }
}
