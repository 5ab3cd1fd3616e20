//! The terms on which a node holds one limit, and the balance of the keys that it keeps nothing for.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::slot::Slot;
use crate::charter::{ActiveLimit, Declared, Mode};
use crate::journal::Position;
use crate::limit::{Kind, Quantity, Rate};
use crate::units::{GRAINS_PER_PART, Parts, Tokens, WHOLE};
use crate::{Key, Span, Time};

/// This node's fraction of every limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Share {
    pub base: Parts,
    pub cover: Parts,
    /// After a crash nothing refills until every loan that may have been made is over.
    pub frozen: bool,
}

/// A rate, ready for arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub rate: Rate,
    /// Grains that one part earns in a microsecond, rounded down.
    refill: u128,
    pub durable: bool,
}

/// The idle buckets of a rate: one for each class of keys, as of `since`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Idle {
    pub since: Time,
    pub balances: Vec<Tokens>,
    /// The idle buckets from before the classes were redrawn. A key starts no better off than it
    /// was in any of them, so that changing its override makes no tokens.
    pub earlier: Vec<(Arc<Declared>, Vec<Tokens>)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub active: Arc<ActiveLimit>,
    pub name: SmolStr,
    pub kind: Kind,
    pub overage_cap: u64,
    /// The base share, with cover if the limit takes it.
    pub own: Parts,
    pub frozen: bool,
    /// A rule for each class; none for stock.
    pub rules: Vec<Rule>,
    pub idle: Idle,
    /// Until this is durable a crash would bring back a rule whose balance is on disk, so answers wait for it.
    pub waits_for: Position,
}

impl Rule {
    /// What may be billed beyond the burst is part of the bucket, so the same bound holds for it.
    pub fn of(quantity: &Quantity, overage_cap: u64) -> Option<Rule> {
        let &Quantity::Rate(mut rate) = quantity else { return None };
        rate.burst += overage_cap;
        let refill = u128::from(rate.count) * GRAINS_PER_PART as u128 / u128::from(rate.period.0.max(1));
        Some(Rule { rate, refill, durable: rate.is_durable() })
    }

    pub fn capacity(&self, parts: Parts) -> Tokens {
        Tokens::share_of(self.rate.burst, parts)
    }

    pub fn earned(&self, parts: Parts, span: Span) -> Tokens {
        let grains = (self.refill * u128::from(parts)).saturating_mul(span.0.into());
        Tokens::from_grains(grains.min(i128::MAX as u128) as i128)
    }

    /// How long `parts` of the rate take to earn `tokens`, rounded up.
    pub fn time_to_earn(&self, parts: Parts, tokens: Tokens) -> Option<Span> {
        let each_microsecond = self.refill * u128::from(parts);
        let micros = (each_microsecond > 0).then(|| (tokens.grains().max(0) as u128).div_ceil(each_microsecond))?;
        u64::try_from(micros).ok().map(Span)
    }
}

impl Terms {
    /// With idle buckets that are empty at `now`.
    pub fn new(active: Arc<ActiveLimit>, share: Share, now: Time) -> Terms {
        let (limit, overage_cap) = (&active.limit, active.limit.over.overage_cap());
        let rules: Vec<Rule> = (0..=limit.patterns().len())
            .filter_map(|class| Rule::of(limit.class_quantity(class), overage_cap))
            .collect();
        Terms {
            name: limit.name.as_str().into(),
            kind: limit.quantity.kind(),
            overage_cap,
            own: (share.base + if active.mode == Mode::Stop { share.cover } else { 0 }).min(WHOLE),
            frozen: share.frozen && !rules.is_empty(),
            idle: Idle { since: now, balances: vec![Tokens::ZERO; rules.len()], earlier: Vec::new() },
            rules,
            active,
            waits_for: 0,
        }
    }

    pub fn is_rate(&self) -> bool {
        self.kind == Kind::Rate
    }

    pub fn needs_lease(&self) -> bool {
        self.active.mode != Mode::Keep
    }

    /// The rule of a rate's slot.
    pub fn rule<'a>(&'a self, slot: &'a Slot) -> &'a Rule {
        slot.extra.as_ref().and_then(|extra| extra.pinned.as_ref()).unwrap_or(&self.rules[usize::from(slot.class)])
    }

    pub fn is_durable(&self, slot: &Slot) -> bool {
        !self.is_rate() || self.rule(slot).durable
    }

    /// What `balance` at `idle.since` has become by `now` in a bucket of this class without loans.
    pub fn refilled(&self, class: usize, balance: Tokens, now: Time) -> Tokens {
        let rule = &self.rules[class];
        let rate = if self.frozen { 0 } else { self.own };
        (balance + rule.earned(rate, now - self.idle.since)).min(rule.capacity(self.own))
    }

    /// What a key of this class without state has at `now`.
    pub fn idle_balance(&self, key: &Key, class: usize, now: Time) -> Tokens {
        let earlier = self.idle.earlier.iter().map(|(limit, balances)| balances[limit.class_of(key)]);
        self.refilled(class, earlier.fold(self.idle.balances[class], Tokens::min), now)
    }

    pub fn fresh(&self, key: Key, window: u32, now: Time) -> Slot {
        let now = now.max(self.idle.since);
        let mut slot = Slot { key, window, updated: now, ..Slot::default() };
        if self.is_rate() {
            let class = self.active.limit.class_of(&slot.key);
            (slot.class, slot.balance) = (class as u16, self.idle_balance(&slot.key, class, now));
        }
        slot
    }

    /// Points a rate's slot at the rule that now applies to its key.
    pub fn classify(&self, slot: &mut Slot) {
        slot.class = self.active.limit.class_of(&slot.key) as u16;
        let pinned = self.active.own_quantity(&slot.key).and_then(|quantity| Rule::of(quantity, self.overage_cap));
        if pinned.is_some() || slot.extra.is_some() {
            slot.extra_mut().pinned = pinned;
            slot.tidy();
        }
    }

    pub fn idle_at(&self, now: Time) -> Idle {
        let balances: Vec<Tokens> = (self.idle.balances.iter().enumerate())
            .map(|(class, &balance)| self.refilled(class, balance, now))
            .collect();
        let fullest = balances.iter().max().copied().unwrap_or_default();
        let mut earlier = self.idle.earlier.clone();
        for balance in earlier.iter_mut().flat_map(|(_, balances)| balances) {
            // Its keys may now be in any class, so it follows the worst of those that it still holds back.
            let held_back = |(class, idle): (usize, &Tokens)| {
                Some(self.refilled(class, *balance, now)).filter(|refilled| refilled < idle)
            };
            *balance = balances.iter().enumerate().filter_map(held_back).min().unwrap_or(fullest);
        }
        earlier.retain(|(_, balances)| balances.iter().any(|balance| *balance < fullest));
        Idle { since: now.max(self.idle.since), balances, earlier }
    }

    /// The idle buckets that follow from `old`'s at `now`.
    pub fn inherit_idle(&mut self, old: &Terms, now: Time) {
        let mut idle = old.idle_at(now);
        let (before, after) = (&old.active.limit, &self.active.limit);
        if !before.patterns().map(|rule| &rule.when).eq(after.patterns().map(|rule| &rule.when)) {
            let fullest = idle.balances.iter().max().copied().unwrap_or_default();
            let mut classes = (***before).clone();
            classes.overrides = before.patterns().cloned().collect();
            let balances = std::mem::replace(&mut idle.balances, vec![fullest; self.rules.len()]);
            idle.earlier.push((Arc::new(classes.into()), balances));
        }
        for (balance, rule) in idle.balances.iter_mut().zip(&self.rules) {
            *balance = (*balance).min(rule.capacity(self.own));
        }
        self.idle = idle;
    }
}

impl Idle {
    pub fn each_balance(&mut self) -> impl Iterator<Item = &mut Tokens> {
        self.balances.iter_mut().chain(self.earlier.iter_mut().flat_map(|(_, balances)| balances))
    }
}
