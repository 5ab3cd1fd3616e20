//! How checks call on the mesh: by flagging a key that runs low, or by handing over a request to wait.

use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::Limiter;
use super::check::Attempt;
use super::directory::Row;
use super::judge::Verdict;
use super::slot::{Account, Signal, Slot};
use super::terms::Terms;
use crate::request::{Charge, Reply, Request};
use crate::units::{Tokens, WHOLE};
use crate::{LimitId, Now, Span, Time};

/// Keys traded at once. Past it, further keys make do with their base share.
pub(crate) const MAX_TRADED_KEYS: usize = 500_000;
/// Requests waiting at one node, and for one key; past either, a shortage is refused at once.
const MAX_WAITERS: usize = 65_536;
const MAX_WAITERS_FOR_A_KEY: u32 = 1_024;

/// What checks have left for the mesh's thread.
#[derive(Default)]
pub(crate) struct Inbox {
    pub flagged: Vec<Account>,
    pub waiters: Vec<Waiter>,
}

/// A request that holds nothing, and is tried again when tokens arrive.
pub(crate) struct Waiter {
    pub request: OwnedRequest,
    pub reply: Reply,
    pub arrived: Now,
    pub deadline: Time,
    pub lacking: Vec<(Account, Tokens)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct OwnedRequest {
    charges: Vec<OwnedCharge>,
    max_wait: Option<Span>,
    request_id: Option<String>,
    config_version: Option<u64>,
    lenient: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct OwnedCharge {
    resource: String,
    labels: Vec<(String, String)>,
    amount: u64,
}

impl OwnedRequest {
    pub fn of(request: &Request<'_>) -> OwnedRequest {
        let own = |charge: &Charge<'_>| OwnedCharge {
            resource: charge.resource.to_owned(),
            labels: charge.labels.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect(),
            amount: charge.amount,
        };
        let &Request { charges, max_wait, request_id, config_version, lenient } = request;
        OwnedRequest {
            charges: charges.iter().map(own).collect(),
            max_wait,
            request_id: request_id.map(str::to_owned),
            config_version,
            lenient,
        }
    }

    pub fn with<T>(&self, act: impl FnOnce(&Request<'_>) -> T) -> T {
        let labels: Vec<Vec<(&str, &str)>> = self
            .charges
            .iter()
            .map(|charge| charge.labels.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect())
            .collect();
        let charges: Vec<Charge<'_>> = self
            .charges
            .iter()
            .zip(&labels)
            .map(|(charge, labels)| Charge { resource: &charge.resource, labels, amount: charge.amount })
            .collect();
        let &OwnedRequest { max_wait, config_version, lenient, .. } = self;
        act(&Request { charges: &charges, max_wait, request_id: self.request_id.as_deref(), config_version, lenient })
    }
}

impl Slot {
    /// Whether to start trading: early enough that a transfer can arrive before the key is dry.
    fn is_running_low(&self, terms: &Terms) -> bool {
        let (free, whole) = match terms.is_rate() {
            true => (self.balance, terms.rule(self).capacity(terms.own)),
            false => (self.free(terms), self.stock_share(terms, terms.own)),
        };
        free + free < whole
    }
}

impl Limiter {
    pub(super) fn note_demand(
        &self,
        row: &Row<'_>,
        verdict: Verdict,
        slot: &mut Slot,
        terms: &Terms,
        attempt: Attempt,
        is_allowed: bool,
    ) {
        let is_short = verdict == Verdict::Short;
        // A request that another limit refused would not have used this one.
        if row.amount == 0 || !(is_short || (is_allowed && verdict == Verdict::Fits)) {
            return;
        }
        if slot.signal().is_none() {
            let can_trade =
                self.has_peers.load(Ordering::Relaxed) && self.traded_keys.load(Ordering::Relaxed) < MAX_TRADED_KEYS;
            if !can_trade || !(is_short || slot.is_running_low(terms)) {
                return;
            }
            let spare = slot.idle_share(terms, WHOLE - terms.own).max(Tokens::whole(row.need));
            self.start_signal(slot).spare = spare;
        }
        let signal = slot.signal_mut().expect("it has one by now");
        let is_news = is_short != signal.refused.is_some();
        signal.refused = is_short.then(|| Tokens::whole(row.need));
        if attempt == Attempt::First {
            signal.asked += Tokens::whole(row.amount);
            if is_news || signal.asked >= signal.alarm {
                self.flag(row.book.id, slot);
            }
        }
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
        self.traded_keys.fetch_sub(extra.signal.take().into_iter().len(), Ordering::Relaxed);
        // A bucket refills, so what peers said of it goes out of date; stock stays used.
        extra.spent_elsewhere.take_if(|spent| terms.is_rate() || *spent == Tokens::ZERO);
        slot.tidy();
    }

    /// Has the mesh look at this key soon.
    pub(crate) fn flag(&self, limit: LimitId, slot: &mut Slot) {
        if !std::mem::replace(&mut self.start_signal(slot).flagged, true) {
            self.post(|inbox| inbox.flagged.push(slot.account(limit)));
        }
    }

    pub(super) fn post(&self, add: impl FnOnce(&mut Inbox)) {
        let mut inbox = self.inbox.lock();
        if inbox.flagged.is_empty() && inbox.waiters.is_empty() {
            (self.wake)();
        }
        add(&mut inbox);
    }

    pub(super) fn peers_may_cover(&self, slot: &Slot, terms: &Terms, need: u64, now: Time) -> bool {
        slot.signal().is_some_and(|signal| {
            let grown = Tokens::from_grains(signal.growth.saturating_mul((now - signal.as_of).0.into()));
            let spare = signal.spare + grown;
            (signal.waiting < MAX_WAITERS_FOR_A_KEY && self.waiters.load(Ordering::Relaxed) < MAX_WAITERS)
                && (spare > Tokens::ZERO && slot.free(terms) + spare >= Tokens::whole(need))
        })
    }
}
