//! How checks call on the mesh: by flagging a key that runs low, or by handing over a request to wait.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use super::Limiter;
use super::check::{Attempt, Case, Locked, Outcome};
use super::directory::Row;
use super::judge::Verdict;
use super::owned::OwnedRequest;
use super::slot::{Account, Signal, Slot};
use super::terms::Terms;
use super::turns::{Tenant, has_room};
use crate::limit::{Over, Window};
use crate::request::Reply;
use crate::reservation::call::{Errand, Response, Ticket};
use crate::units::{Tokens, WHOLE};
use crate::{LimitId, NodeId, Now, Span, Time};

/// Keys traded at once. Past it, further keys make do with their base share.
pub(crate) const MAX_TRADED_KEYS: usize = 500_000;
/// Tenants' traded keys are counted in this many bins, which needs no lock.
pub(super) const TENANT_BINS: usize = 256;
/// Requests waiting for one key; past it, a shortage is refused at once.
const MAX_WAITERS_FOR_A_KEY: u32 = 1_024;

/// What checks have left for the mesh's thread.
#[derive(Default)]
pub(crate) struct Inbox {
    pub flagged: VecDeque<Account>,
    pub waiters: VecDeque<Waiter>,
    pub errands: Vec<Errand>,
    pub responses: Vec<(NodeId, Ticket, Response)>,
    /// The mesh has ended. What is posted is dropped, which tells its caller so.
    pub is_closed: bool,
}

/// A request that holds nothing, and is tried again when tokens arrive.
pub(crate) struct Waiter {
    pub request: OwnedRequest,
    pub reply: Reply,
    pub tenant: Tenant,
    pub arrived: Now,
    pub deadline: Time,
    pub lacking: Vec<Lack>,
}

/// What a waiter needs of one key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lack {
    pub account: Account,
    pub need: Tokens,
    /// It waits its turn even if no peer has anything to give.
    pub is_queued: bool,
}

impl Slot {
    /// Whether to start trading: early enough that a transfer can arrive before the key is dry.
    pub fn is_running_low(&self, terms: &Terms) -> bool {
        let (free, whole) = match terms.is_rate() {
            true => (self.balance, terms.rule(self).capacity(terms.own)),
            false => (self.free(terms), self.stock_share(terms, terms.own)),
        };
        free + free < whole
    }

    /// Whether a new request must go behind those that wait.
    pub fn has_queue(&self, row: &Row<'_>) -> bool {
        self.signal().is_some_and(|signal| signal.waiting > 0 && row.need > 0 && row.limit.over == Over::Queue)
    }

    fn peers_may_cover(&self, terms: &Terms, need: Tokens, now: Time) -> bool {
        // A debt that the mesh can pay is cleared in a round trip or two.
        let is_payable = !self.debtors().is_empty() && self.remaining(terms) >= need;
        self.signal().is_some_and(|signal| {
            let grown = Tokens::from_grains(signal.growth.saturating_mul((now - signal.as_of).0.into()));
            let spare = signal.spare + grown;
            is_payable || (spare > Tokens::ZERO && self.free(terms) + spare >= need)
        })
    }

    /// Whether `need` may come within `patience`: by refill, a new window, or the end of a reservation.
    fn may_come_back(&self, terms: &Terms, need: Tokens, window: Option<Window>, now: Now, patience: Span) -> bool {
        match window {
            _ if terms.is_rate() => self.remaining(terms) + terms.rule(self).earned(WHOLE, patience) >= need,
            Some(window) => self.reserved() > 0 || window.end_ms <= now.wall_after(patience),
            None => true,
        }
    }
}

impl Limiter {
    /// Counts the request as demand on the rows that have this verdict.
    #[inline(always)]
    pub(super) fn note_demand(&self, locked: &mut Locked<'_, '_>, case: Case<'_>, verdict: Verdict) {
        let (rows, is_short) = (locked.rows, verdict == Verdict::Short);
        locked.each(|row, opened, slot, terms| {
            if row.amount == 0 || opened.verdict != verdict {
                return;
            }
            if slot.signal().is_none() {
                let is_wanted = self.has_peers.load(Ordering::Relaxed) && (is_short || slot.is_running_low(terms));
                if !is_wanted || !self.start_trading(slot, Tenant::of(case.request, rows)) {
                    return;
                }
                let spare = slot.idle_share(terms, WHOLE - terms.own).max(Tokens::whole(row.need));
                self.start_signal(slot).spare = spare;
                // On a waiter's retry too: only a look replaces that guess, or ever ends the signal.
                self.flag(row.book.id, slot);
            }
            let signal = slot.signal_mut().expect("it has one by now");
            let is_news = is_short != signal.refused.is_some();
            signal.refused = is_short.then(|| Tokens::whole(row.need));
            if case.attempt.is_first() {
                signal.asked += Tokens::whole(row.amount);
                if is_news || signal.asked >= signal.alarm {
                    self.flag(row.book.id, slot);
                }
            }
        });
    }

    /// Gives the key a signal, unless too many are traded, in all or for this tenant.
    fn start_trading(&self, slot: &mut Slot, tenant: Tenant) -> bool {
        let bin = (tenant.0 % TENANT_BINS as u64) as u8;
        let (all, own) = (&self.traded_keys, &self.traded_by_tenant[usize::from(bin)]);
        let may_trade = has_room(all.load(Ordering::Relaxed), own.load(Ordering::Relaxed), MAX_TRADED_KEYS);
        if may_trade {
            own.fetch_add(1, Ordering::Relaxed);
            self.start_signal(slot).tenant_bin = Some(bin);
        }
        may_trade
    }

    /// For a key that no request is waiting on, which has the lesser claim.
    pub(super) fn has_room_to_trade(&self) -> bool {
        self.traded_keys.load(Ordering::Relaxed) < MAX_TRADED_KEYS / 2
    }

    /// How long the request may wait for a row that is short; zero if that would be in vain.
    fn patience_for(case: Case<'_>, row: &Row<'_>, window: Option<Window>, slot: &Slot, terms: &Terms) -> Span {
        let (need, patience) = (Tokens::whole(row.need), case.request.patience().min(row.limit.max_wait));
        let is_queued = || row.limit.over == Over::Queue && slot.may_come_back(terms, need, window, case.now, patience);
        let may_wait = row.limit.over != Over::Shadow
            && (case.attempt == Attempt::Again
                || (slot.signal().is_none_or(|signal| signal.waiting < MAX_WAITERS_FOR_A_KEY)
                    && (slot.peers_may_cover(terms, need, case.now.time) || is_queued())));
        if may_wait { patience } else { Span::ZERO }
    }

    /// Waits only if every shortage that would refuse the request may be made up.
    pub(super) fn try_to_wait(&self, locked: &mut Locked<'_, '_>, case: Case<'_>) -> Option<Outcome> {
        let is_final = |row: &Row<'_>, verdict| matches!(verdict, Verdict::Refused(_)) && row.limit.over.refuses();
        if case.attempt == Attempt::Last || locked.any(is_final) {
            return None;
        }
        // A limit that would only degrade the answer does not cut short the wait for one that would refuse.
        let (mut to_pass, mut to_improve, mut lacking) = (None, None, Vec::new());
        locked.each(|row, opened, slot, terms| {
            if opened.verdict != Verdict::Short {
                return;
            }
            let patience = Limiter::patience_for(case, row, opened.window, slot, terms);
            if row.limit.over.refuses() || patience > Span::ZERO {
                let least: &mut Option<Span> = if row.limit.over.refuses() { &mut to_pass } else { &mut to_improve };
                *least = Some(least.map_or(patience, |least| least.min(patience)));
            }
            if patience > Span::ZERO {
                let (account, is_queued) = (slot.account(row.book.id), row.limit.over == Over::Queue);
                lacking.push(Lack { account, need: Tokens::whole(row.need), is_queued });
            }
        });
        let patience = to_pass.or(to_improve).filter(|patience| *patience > Span::ZERO)?;
        let tenant = Tenant::of(case.request, locked.rows);
        lacking.dedup();
        if case.attempt.is_first() {
            self.turns.lock().start_waiting(tenant).then_some(())?;
            locked.each(|row, _, slot, _| {
                if let Some(lack) = lacking.iter().find(|lack| lack.account == slot.account(row.book.id)) {
                    let signal = self.start_signal(slot);
                    (signal.spare, signal.waiting) = (signal.spare - lack.need, signal.waiting + 1);
                }
            });
        }
        Some(Outcome::Wait(lacking, patience, tenant))
    }

    pub(crate) fn start_signal<'a>(&self, slot: &'a mut Slot) -> &'a mut Signal {
        let as_of = slot.updated;
        slot.extra_mut().signal.get_or_insert_with(|| {
            self.traded_keys.fetch_add(1, Ordering::Relaxed);
            Box::new(Signal { as_of, ..Signal::default() })
        })
    }

    pub(crate) fn end_signal(&self, slot: &mut Slot, terms: &Terms) {
        let extra = slot.extra_mut();
        if let Some(signal) = extra.signal.take() {
            let of_tenant = signal.tenant_bin.map(|bin| &self.traded_by_tenant[usize::from(bin)]);
            of_tenant.into_iter().chain([&self.traded_keys]).for_each(|keys| _ = keys.fetch_sub(1, Ordering::Relaxed));
        }
        // A bucket refills, so what peers said of it goes out of date; stock stays used.
        extra.spent_elsewhere.take_if(|spent| terms.is_rate() || *spent == Tokens::ZERO);
        slot.tidy();
    }

    /// Has the mesh look at this key soon.
    pub(crate) fn flag(&self, limit: LimitId, slot: &mut Slot) {
        if !std::mem::replace(&mut self.start_signal(slot).flagged, true) {
            self.post(|inbox| inbox.flagged.push_back(slot.account(limit)));
        }
    }

    /// The oldest, up to `most` of each. The mesh is woken again for the rest.
    pub(crate) fn take_demand(&self, most: usize) -> (VecDeque<Account>, VecDeque<Waiter>) {
        fn oldest<T>(queue: &mut VecDeque<T>, most: usize) -> VecDeque<T> {
            if queue.len() > most { queue.drain(..most).collect() } else { std::mem::take(queue) }
        }
        let mut inbox = self.inbox.lock();
        if inbox.flagged.len().max(inbox.waiters.len()) > most {
            (self.wake)();
        }
        (oldest(&mut inbox.flagged, most), oldest(&mut inbox.waiters, most))
    }

    pub(crate) fn take_calls(&self) -> (Vec<Errand>, Vec<(NodeId, Ticket, Response)>) {
        let mut inbox = self.inbox.lock();
        (std::mem::take(&mut inbox.errands), std::mem::take(&mut inbox.responses))
    }

    pub(crate) fn post(&self, add: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox.lock();
        if inbox.is_closed {
            return;
        }
        let kinds = |inbox: &Inbox| {
            [
                inbox.flagged.is_empty() && inbox.waiters.is_empty(),
                inbox.errands.is_empty() && inbox.responses.is_empty(),
            ]
        };
        let before = kinds(&inbox);
        add(&mut inbox);
        // The mesh takes each kind at a different point of its poll, so each needs its own wake.
        if kinds(&inbox) != before {
            (self.wake)();
        }
    }
}
