//! Transfers of one key: the sender deducts before it sends, and the receiver credits once.

use std::sync::Arc;

use super::Mesh;
use super::message::{Cargo, Transfer};
use crate::limiter::slot::{Session, Slot};
use crate::limiter::terms::Terms;
use crate::limiter::{Account, Gift};
use crate::units::Tokens;
use crate::{NodeId, Now};

impl Gift {
    fn less(self, given: Gift) -> Gift {
        Gift {
            rate: self.rate.saturating_sub(given.rate),
            capacity: self.capacity.saturating_sub(given.capacity),
            tokens: (self.tokens - given.tokens).max(Tokens::ZERO),
        }
    }
}

/// A transfer that has been deducted: to whom, its number in the lane, and what it carries.
pub(super) type Sent = (NodeId, u64, Gift);

impl Mesh {
    pub(super) fn is_current(&self, session: &Arc<Session>) -> bool {
        self.peers.get(&session.peer).is_some_and(|peer| peer.end(session.lending, session.leased).is(session))
    }

    /// Moves as much of `wish` toward `to` as can be: first by returning what `to` lent, then from the
    /// node's own share. With `via_lenders`, the rest goes back to other lenders, who may pass it on.
    pub(super) fn give(
        &mut self,
        slot: &mut Slot,
        terms: &Terms,
        to: NodeId,
        mut wish: Gift,
        via_lenders: bool,
    ) -> Vec<Sent> {
        let Some(peer) = self.peers.get(&to).filter(|_| !self.charter.fenced.contains(&to)) else { return Vec::new() };
        if !terms.is_rate() {
            return self.give_units(slot, terms, to, wish.tokens).into_iter().collect();
        }
        let leased = terms.needs_lease();
        let is_held_back = self.recalling[usize::from(leased)] || self.share.frozen || peer.loans.is_backlogged();
        let lacks_lease = leased && !self.limiter.has_lease(slot.updated);
        let may_lend = !(is_held_back || lacks_lease || self.flags.leaving || peer.flags.leaving);
        let own = peer.end(true, leased).open_session().filter(|_| may_lend);
        let borrowed = slot.loans().iter().map(|loan| &loan.session).filter(|session| !session.lending);
        let (returns, others): (Vec<_>, Vec<_>) = borrowed.partition(|session| session.peer == to);
        let routes: Vec<Arc<Session>> =
            returns.into_iter().chain(own).chain(others.into_iter().filter(|_| via_lenders)).cloned().collect();
        let mut sent = Vec::new();
        for session in routes {
            if let Some(transfer) = self.send_share(slot, terms, &session, wish) {
                wish = wish.less(transfer.2);
                sent.push(transfer);
            }
        }
        sent
    }

    /// Lends or returns on `session`.
    pub(super) fn send_share(
        &mut self,
        slot: &mut Slot,
        terms: &Terms,
        session: &Arc<Session>,
        wish: Gift,
    ) -> Option<Sent> {
        if !self.is_current(session) || session.until() <= slot.updated {
            return None;
        }
        let mut gift = slot.withdraw(terms, session, wish);
        if gift == Gift::default() {
            return None;
        }
        // Without a lease, these tokens may already have been earned again by cover.
        if terms.needs_lease() && !self.limiter.has_lease(slot.updated) {
            gift.tokens = Tokens::ZERO;
        }
        if slot.is_recorded(terms) {
            self.journal.append(|writes| slot.store(terms, writes));
            self.send_after_writes();
        }
        let account = slot.account(terms.active.id);
        let cargo = Cargo::Share {
            account,
            leased: session.leased,
            session: session.number,
            returning: !session.lending,
            sent_at: self.charter.index,
            gift,
        };
        let lane = &mut self.peer_mut(session.peer).loans;
        lane.unacknowledged.push_back(Transfer { version: terms.active.changed, cargo });
        Some((session.peer, lane.end() - 1, gift))
    }

    fn give_units(&mut self, slot: &mut Slot, terms: &Terms, to: NodeId, wish: Tokens) -> Option<Sent> {
        let tokens = wish.min(slot.free(terms));
        // Units of a key in debt go to a debtor only: another node may not have heard of the debt.
        // A draining node has no other use for them, and may be retired before it can pass them on.
        let is_staying = self.charter.members.get(&to).is_some_and(|member| !member.draining);
        let may_give = (slot.debtors().is_empty() && is_staying) || slot.debtors().contains(&to);
        if tokens <= Tokens::ZERO || !may_give || self.peer_mut(to).ledger.is_backlogged() {
            return None;
        }
        slot.send(to, tokens);
        self.journal.append(|writes| slot.store(terms, writes));
        self.post(
            to,
            Transfer {
                version: terms.active.changed,
                cargo: Cargo::Units { account: slot.account(terms.active.id), tokens },
            },
        );
        Some((to, self.peer_mut(to).ledger.end() - 1, Gift { tokens, ..Gift::default() }))
    }

    /// Takes in one transfer. One for a session that has ended, or for a book that is gone, is void.
    pub(super) fn credit(&mut self, now: Now, from: NodeId, cargo: Cargo) {
        match cargo {
            Cargo::Share { account, leased, session, returning, sent_at, mut gift } => {
                // A burst that was lowered and raised again while they were on their way would have clipped them.
                if sent_at < self.charter.in_force {
                    gift.tokens = Tokens::ZERO;
                }
                let current = self
                    .peer_mut(from)
                    .end(returning, leased)
                    .session
                    .clone()
                    .filter(|current| current.number == session);
                let Some(session) = current else { return };
                self.change_slot(now, account, true, |slot, terms| {
                    if session.until() > slot.updated {
                        slot.deposit(terms, &session, gift);
                    }
                });
            }
            Cargo::Units { account, tokens } => {
                self.change_slot(now, account, false, |slot, _| slot.send(from, -tokens.max(Tokens::ZERO)))
            }
            Cargo::Debt { account, owing } => {
                self.change_slot(now, account, false, |slot, _| slot.set_debtor(from, owing))
            }
            Cargo::Bequest(bequest) => self.limiter.inherit(now, from, bequest),
            Cargo::DoYouOwe { account } => self.tell_debt(now, from, account),
            Cargo::Donation { handover, .. } | Cargo::Donated { handover, .. } => {
                self.keep_piece(now, from, handover, cargo)
            }
        }
    }

    fn change_slot(&mut self, now: Now, account: Account, of_rate: bool, change: impl FnOnce(&mut Slot, &Terms)) {
        let Some(book) = self.books.get(&account.limit).filter(|_| !of_rate || account.window == 0) else { return };
        book.with_slot(&account.key, account.window, now.time, |slot, terms| {
            if terms.is_rate() == of_rate {
                change(slot, terms);
                self.limiter.start_signal(slot);
                if slot.is_recorded(terms) {
                    self.journal.append(|writes| slot.store(terms, writes));
                }
            }
        });
        // With nobody waiting there is no hurry.
        match self.dealings.get(&account).is_some_and(|dealing| !dealing.waiters.is_empty()) {
            true => self.dealings.wake(account, now.time),
            false => self.dealings.wake_soon(account, now.time),
        };
    }
}
