//! Moving a book to new terms. Every key is settled under the old ones first, so no change makes a token.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arrears::Change;
use super::book::Book;
use super::counter::Forgotten;
use super::slot::{Account, Slot};
use super::tally::RECOVERED;
use super::terms::{Rule, Share, Terms};
use crate::charter::{ActiveLimit, WriteOff};
use crate::journal::Journal;
use crate::units::{Parts, Tokens, WHOLE};
use crate::{Index, Key, LimitId, NodeId, Time};

/// What a handover carries for one limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Donation {
    pub(crate) limit: LimitId,
    /// The version of the limit that `fill` is a fraction of.
    pub(crate) changed: Index,
    pub(crate) needed_lease: bool,
    /// How full the share is for every key but the listed ones.
    pub(crate) fill: Parts,
    pub(crate) forgotten: Forgotten,
    pub(crate) listed: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub key: Key,
    pub window: u32,
    /// In the sense of [`Slot::balance`].
    pub balance: Tokens,
    pub debtors: Vec<NodeId>,
}

/// Which tokens a change of terms destroys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Void {
    Nothing,
    Volatile,
    Everything,
}

impl Void {
    fn takes(self, rule: &Rule) -> bool {
        self == Void::Everything || (self == Void::Volatile && !rule.durable)
    }
}

/// The book, and what every change to it needs.
pub(crate) struct Reshape<'a> {
    pub book: &'a Book,
    pub journal: &'a Journal,
    pub now: Time,
    /// Collects the accounts that the mesh must look at again: those being traded, or in debt.
    pub touched: &'a mut Vec<Account>,
    /// Collects the limits whose traded keys are all touched, and not listed.
    pub touched_limits: &'a mut Vec<LimitId>,
}

/// Which keys a sweep changes besides those that it names.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Others {
    None,
    All,
    /// All, each when it is next looked at. They need nothing but [`Change::carry_over`].
    Later,
}

impl Reshape<'_> {
    /// Starts a new limit, full for `parts` of it.
    pub fn fill(&mut self, parts: Parts) {
        let mut terms = (*self.book.terms()).clone();
        let (parts, most) = (parts.min(terms.own), terms.active.first_size.unwrap_or(u64::MAX));
        let full = |rule: &Rule| Tokens::share_of(rule.rate.burst.min(most), parts);
        terms.idle.balances = terms.rules.iter().map(full).collect();
        let named = named_keys(&terms.active).cloned().collect();
        self.sweep(terms, named, Others::None, |slot, _, new| slot.balance = full(new.rule(slot)));
    }

    /// Finds the debts that were on disk.
    pub fn find_debts(&mut self) {
        for shard in self.book.each_shard() {
            let indebted = shard.table.slots.iter().filter(|slot| slot.is_indebted(&shard.terms));
            self.touched.extend(indebted.map(|slot| slot.account(self.book.id)));
        }
    }

    pub fn adopt(&mut self, active: &Arc<ActiveLimit>, share: Share, void: Void) {
        let old = self.book.terms();
        let mut new = Terms::new(active.clone(), share, self.now);
        let is_redeclared = !Arc::ptr_eq(&old.active.limit, &active.limit) && old.active.limit != active.limit;
        let is_forgiven = !new.is_rate() && old.active.forgiven != active.forgiven;
        let affects_all = is_redeclared
            || (old.own, old.frozen, void) != (new.own, new.frozen, Void::Nothing)
            || is_forgiven
            || old.active.write_offs != active.write_offs;
        if !affects_all && Arc::ptr_eq(&old.active, active) {
            return;
        }
        match affects_all {
            true => new.inherit_idle(&old, self.now),
            false => new.idle = old.idle.clone(),
        }
        for (balance, _) in new.idle.balances.iter_mut().zip(&new.rules).filter(|(_, rule)| void.takes(rule)) {
            *balance = Tokens::ZERO;
        }
        let mut keys: Vec<Key> = match is_redeclared || void == Void::Volatile {
            true => named_keys(active).cloned().collect(),
            false => active.overrides_changed_since(&old.active).into_iter().cloned().collect(),
        };
        let was_durable =
            |key: &Key| Rule::of(old.active.quantity_for(key), old.overage_cap).is_some_and(|rule| rule.durable);
        let stops_writing = match is_redeclared {
            true => old.rules.iter().any(|rule| rule.durable) || named_keys(&old.active).any(was_durable),
            false => void == Void::Nothing && keys.iter().any(was_durable),
        };
        if stops_writing {
            new.waits_for = new.store_idle(self.journal);
        }
        let is_new =
            |write_off: &&WriteOff| old.active.write_offs.iter().all(|known| known.retired != write_off.retired);
        let write_offs: Vec<&WriteOff> = active.write_offs.iter().filter(is_new).collect();
        let is_volatile =
            new.is_rate() && !stops_writing && !old.rules.iter().chain(&new.rules).any(|rule| rule.durable);
        let may_wait =
            is_volatile && void == Void::Nothing && self.book.each_shard().all(|shard| shard.arrears.has_room());
        let others = match affects_all {
            true if may_wait => Others::Later,
            true => Others::All,
            false => Others::None,
        };
        if others == Others::Later {
            // Their own rules may be durable.
            keys.extend(named_keys(active).filter(|_| !is_redeclared).cloned());
            self.touched_limits.push(self.book.id);
        }
        self.sweep(new, keys, others, |slot, _, new| {
            for write_off in &write_offs {
                // A member whose clock ran ahead may have given units of a window that now starts whole.
                if !write_off.covers(&slot.key, slot.window.into()) {
                    let received = -slot.sent_to(|peer| write_off.retired.contains(&peer));
                    slot.send(RECOVERED, received.max(Tokens::ZERO));
                }
            }
            if is_forgiven {
                // Undoing every transfer with the retired leaves the mesh exactly its limit, less what it has used.
                slot.send(RECOVERED, -slot.sent_to(|peer| peer == RECOVERED || active.forgiven.contains(&peer)));
            }
            if new.is_rate() && void.takes(new.rule(slot)) {
                slot.balance = slot.balance.min(Tokens::ZERO);
            }
        });
    }

    /// Gives up `parts` of the base share, leaving `share`, with their part of every balance. No loan may be out.
    pub fn donate(&mut self, share: Share, parts: Parts, to: NodeId) -> Donation {
        let old = self.book.terms();
        let mut new = Terms::new(old.active.clone(), share, self.now);
        new.idle = old.idle_at(self.now);
        let fill = least_fill(
            &old.rules,
            &new.idle.balances,
            new.idle.earlier.iter().flat_map(|(_, balances)| balances),
            old.own,
        );
        new.idle.each_balance().for_each(|balance| *balance = balance.portion(old.own.saturating_sub(parts), old.own));
        let mut listed = Vec::new();
        self.sweep(new, Vec::new(), Others::All, |slot, old, _| {
            let moved = slot.free(old).max(Tokens::ZERO).portion(parts, old.own);
            let balance = match old.is_rate() {
                true => moved.min(old.rule(slot).capacity(parts)),
                false => moved - slot.stock_share(old, parts),
            };
            match old.is_rate() {
                true => slot.balance -= balance,
                false => slot.send(to, balance),
            }
            listed.push(Listed {
                key: slot.key.clone(),
                window: slot.window,
                balance,
                debtors: slot.debtors().to_vec(),
            });
        });
        Donation {
            limit: self.book.id,
            changed: old.active.changed,
            needed_lease: old.needs_lease(),
            fill,
            forgotten: self.book.forgotten.lock().clone(),
            listed,
        }
    }

    /// Takes on `parts` more, making `share`. Without a donation, a rate's new share is empty.
    pub fn receive(&mut self, share: Share, parts: Parts, from: NodeId, donation: Option<&Donation>, void: Void) {
        let old = self.book.terms();
        let mut new = Terms::new(old.active.clone(), share, self.now);
        new.idle = old.idle_at(self.now);
        let fill = donation
            .filter(|donation| donation.changed == old.active.changed)
            .map_or(0, |donation| donation.fill.min(WHOLE));
        let unlisted =
            |rule: &Rule| if void.takes(rule) { Tokens::ZERO } else { rule.capacity(parts).portion(fill, WHOLE) };
        let least = new.rules.iter().map(unlisted).min().unwrap_or_default();
        new.idle.balances.iter_mut().zip(&new.rules).for_each(|(balance, rule)| *balance += unlisted(rule));
        new.idle.earlier.iter_mut().flat_map(|(_, balances)| balances).for_each(|balance| *balance += least);
        let mut listed = BTreeMap::new();
        for entry in donation.iter().flat_map(|donation| &donation.listed) {
            // Started under the old terms, and at once: a listed key must not get the idle bucket's credit.
            self.book.with_slot(&entry.key, entry.window, self.now, |_, _| ());
            listed.insert((entry.window, entry.key.as_bytes()), entry);
        }
        if let Some(donation) = donation {
            self.book.change_forgotten(self.journal, |forgotten| forgotten.merge(&donation.forgotten));
        }
        self.sweep(new, Vec::new(), Others::All, |slot, old, new| {
            match (listed.get(&(slot.window, slot.key.as_bytes())).copied(), new.is_rate()) {
                (Some(_), true) if void.takes(new.rule(slot)) => {}
                (Some(entry), true) => slot.balance += entry.balance.min(new.rule(slot).capacity(parts)),
                (None, true) if void.takes(new.rule(slot)) => {}
                (None, true) => {
                    slot.balance += unlisted(&new.rules[usize::from(slot.class)]).min(new.rule(slot).capacity(parts))
                }
                (Some(entry), false) => {
                    slot.send(from, -entry.balance);
                    entry.debtors.iter().for_each(|debtor| slot.set_debtor(*debtor, true));
                }
                // The donor may have spent its share of a window that it has since forgotten.
                (None, false) if donation.is_some_and(|donation| donation.forgotten.contains(slot.window)) => {
                    slot.balance -= slot.stock_share(old, parts);
                }
                (None, false) => {}
            }
        });
    }

    /// Moves each shard to `new`, calling `change` with the old and new terms on the slots of `keys`, or on
    /// all. A rate's `keys` are started first, under the old terms.
    fn sweep(
        &mut self,
        mut new: Terms,
        keys: Vec<Key>,
        others: Others,
        mut change: impl FnMut(&mut Slot, &Terms, &Terms),
    ) {
        new.waits_for = new.waits_for.max(self.book.terms().waits_for);
        let (book, now, new) = (self.book, self.now, Arc::new(new));
        let step = Arc::new(Change { old: book.terms(), new: new.clone(), at: now });
        let mut keys_by_shard = vec![Vec::new(); book.shards.len()];
        for key in keys {
            let hash = book.hasher.hash(&key);
            keys_by_shard[book.shard_of(hash)].push((hash, key));
        }
        new.store_idle(self.journal);
        for (mut guard, keys) in book.each_shard().zip(keys_by_shard) {
            let shard = &mut *guard;
            let open = |(hash, key): &(u64, Key)| book.open(shard, *hash, key, 0, now, u64::MAX).ok();
            let mut places: Vec<usize> = keys.iter().filter(|_| new.is_rate()).filter_map(open).collect();
            places.sort_unstable();
            places.dedup();
            if others == Others::All || (!new.is_rate() && !keys.is_empty()) {
                places = (0..shard.table.slots.len()).collect();
            }
            shard.terms = new.clone();
            let next_era = shard.arrears.era.wrapping_add((others == Others::Later).into());
            for place in places {
                let (slot, _) = shard.slot(place);
                slot.era = next_era;
                let before = (slot.balance, slot.debtors().len());
                if new.is_rate() {
                    step.carry_over(slot);
                }
                change(slot, &step.old, &new);
                let is_stale = if new.is_rate() {
                    slot.clip(&new);
                    slot.on_disk || slot.is_recorded(&new)
                } else {
                    before != (slot.balance, slot.debtors().len())
                };
                if is_stale {
                    self.journal.append(|writes| slot.store(&new, writes));
                }
                if slot.signal().is_some() || slot.is_indebted(&new) {
                    self.touched.push(slot.account(book.id));
                }
            }
            if others == Others::Later {
                shard.arrears.add(step.clone());
            }
        }
    }
}

fn named_keys(active: &ActiveLimit) -> impl Iterator<Item = &Key> {
    active.limit.named_keys().chain(active.key_overrides.keys())
}

/// How full the emptiest idle bucket is, rounded down.
fn least_fill<'a>(rules: &[Rule], balances: &[Tokens], earlier: impl Iterator<Item = &'a Tokens>, own: Parts) -> Parts {
    let least_earlier = earlier.min();
    let fill = |(rule, &balance): (&Rule, &Tokens)| {
        let balance = least_earlier.map_or(balance, |least| balance.min(*least));
        let capacity = rule.capacity(own);
        let per_part = capacity.grains() / i128::from(WHOLE) + 1;
        if balance >= capacity { WHOLE } else { (balance.grains().max(0) / per_part) as Parts }
    };
    rules.iter().zip(balances).map(fill).min().unwrap_or(0)
}
