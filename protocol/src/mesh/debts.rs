//! Stock that a node owes. Until it is made up, the key admits nothing anywhere.

use super::Mesh;
use super::message::{Cargo, Transfer};
use crate::limiter::Account;
use crate::limiter::reshape::Donation;
use crate::units::Tokens;
use crate::{NodeId, Now};

impl Mesh {
    /// Tells every peer if this node has run into debt, or has got out of it.
    pub(super) fn review_debt(&mut self, now: Now, account: &Account) {
        let Some(book) = self.books.get(&account.limit) else { return };
        let charter = &self.charter;
        let change = book.with_slot(&account.key, account.window, now.time, |slot, terms| {
            // A limit that never refuses has nothing to hold back, though its debt is made up all the same.
            let is_absolved = |node: &NodeId| {
                terms.active.forgiven.contains(node)
                    || (charter.drained.contains(node) && !charter.members.contains_key(node))
            };
            if slot.debtors().iter().any(is_absolved) {
                slot.extra_mut().debtors.retain(|debtor| !is_absolved(debtor));
                self.journal.append(|writes| slot.store(terms, writes));
            }
            let has_declared = slot.debtors().contains(&self.id);
            // A draining node's debts pass to its heir, and it cannot tell when every peer has heard of that.
            let is_draining = || charter.members.get(&self.id).is_some_and(|me| me.draining);
            let owing = !terms.is_rate()
                && terms.active.limit.over.refuses()
                && (slot.free(terms) < Tokens::ZERO || (has_declared && is_draining()));
            (owing != has_declared).then(|| {
                slot.set_debtor(self.id, owing);
                self.journal.append(|writes| slot.store(terms, writes));
                owing
            })
        });
        if let Some(owing) = change.flatten() {
            for peer in self.charter.clone().present().map(|member| member.identity.id) {
                self.post_about(peer, Cargo::Debt { account: account.clone(), owing });
            }
        }
    }

    fn post_about(&mut self, to: NodeId, cargo: Cargo) {
        let active = cargo.account().and_then(|account| self.charter.limits.get(&account.limit));
        if let Some(active) = active.filter(|_| self.peers.contains_key(&to) && !self.charter.fenced.contains(&to)) {
            self.post(to, Transfer { version: active.changed, cargo });
        }
    }

    fn is_owing(&self, now: Now, account: &Account) -> bool {
        let book = self.books.get(&account.limit);
        book.and_then(|book| {
            book.with_slot(&account.key, account.window, now.time, |slot, _| slot.debtors().contains(&self.id))
        }) == Some(true)
    }

    pub(super) fn tell_debt(&mut self, now: Now, to: NodeId, account: Account) {
        self.post_about(to, Cargo::Debt { owing: self.is_owing(now, &account), account });
    }

    pub(super) fn declare_debts_to(&mut self, now: Now, newcomers: &[NodeId]) {
        for &to in newcomers {
            // A key in debt is always being dealt with.
            for account in
                self.dealings.accounts().filter(|account| self.is_owing(now, account)).cloned().collect::<Vec<_>>()
            {
                self.post_about(to, Cargo::Debt { account, owing: true });
            }
        }
    }

    /// A donor's word of a debt may be out of date, and the debtor may never have told this node of its end.
    pub(super) fn ask_debtors(&mut self, donation: Donation) {
        for listed in donation.listed {
            for &debtor in &listed.debtors {
                let account = Account { limit: donation.limit, key: listed.key.clone(), window: listed.window };
                self.post_about(debtor, Cargo::DoYouOwe { account });
            }
        }
    }
}
