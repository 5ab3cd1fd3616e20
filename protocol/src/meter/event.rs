//! One fact about usage.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

use crate::charter::ActiveLimit;
use crate::codec::{self, Blob};
use crate::limit::{Kind, Over, Price, Window};
use crate::request::Charge;
use crate::{Key, LimitId};

pub(super) const MINUTE_MS: i64 = 60_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub kind: EventKind,
    pub outcome: Outcome,
    /// When it happened, in Unix milliseconds.
    pub time_ms: i64,
    pub resource: SmolStr,
    /// Sorted by name.
    pub labels: Vec<(SmolStr, SmolStr)>,
    /// Negative only for a credit, a refund or a correction.
    pub amount: i64,
    pub unit: Option<SmolStr>,
    /// How many events were rolled up into this one.
    pub count: u64,
    pub counters: SmallVec<[Counter; 1]>,
    /// The `request_id`, or a CloudEvent's `id`.
    pub id: Option<SmolStr>,
    /// A CloudEvent's `source`.
    pub source: Option<SmolStr>,
    pub reservation: Option<SmolStr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    /// An admitted check against a budget.
    Check,
    /// The real amount of a reservation.
    Commit,
    /// Sent to `/v1/events`. It never moves a limit.
    Posted,
    Cancel,
    Expiry,
    /// Units of an allocation given back.
    Release,
    /// An operator's change to a key's usage: positive imports, negative credits.
    Adjustment,
    /// Gives the ledger back the second charge of a request that two nodes admitted.
    Refund,
    /// Brings a ledger or a billing system into line with the log. It changes no total.
    Correction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Succeeded,
    /// The work failed, and is billed all the same.
    Failed,
    Cancelled,
    Expired,
}

/// One key of a budget in one window, or of an allocation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    pub limit: LimitId,
    #[serde(with = "key_at_once")]
    pub key: Key,
    /// `None` for an allocation.
    pub window: Option<Window>,
    /// How much of the event's amount was admitted past the limit, under `over = "bill"`.
    pub overage: u64,
    /// The limit's name, the key's size and the price at that time, which a statement needs after they have changed.
    pub name: SmolStr,
    pub included: u64,
    pub price: Option<Price>,
}

/// The same encoding as a key's own, without a call for each byte.
mod key_at_once {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::Key;

    pub fn serialize<S: Serializer>(key: &Key, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(key.as_bytes())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Key, D::Error> {
        crate::codec::Blob::<smallvec::SmallVec<[u8; 64]>>::deserialize(deserializer).map(|it| Key::from_bytes(&it.0))
    }
}

impl EventKind {
    pub fn is_billed(self) -> bool {
        matches!(self, EventKind::Check | EventKind::Commit | EventKind::Posted)
    }
}

impl Outcome {
    pub fn is_billed(self) -> bool {
        matches!(self, Outcome::Succeeded | Outcome::Failed)
    }
}

impl Counter {
    pub fn new(active: &ActiveLimit, key: &Key, window: Option<Window>) -> Counter {
        Counter {
            limit: active.id,
            key: key.clone(),
            window,
            overage: 0,
            name: active.limit.name.as_str().into(),
            included: active.quantity_for(key).size(),
            price: if let Over::Bill { price, .. } = &active.limit.over { Some(price.clone()) } else { None },
        }
    }
}

impl Event {
    /// An event with the outcome that its kind implies, no ids and no counters.
    pub fn new(kind: EventKind, time_ms: i64, charge: &Charge<'_>) -> Event {
        let mut labels: Vec<(SmolStr, SmolStr)> =
            charge.labels.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        labels.sort_by(|one, other| one.0.cmp(&other.0));
        labels.dedup_by(|later, earlier| later.0 == earlier.0);
        Event {
            kind,
            outcome: match kind {
                EventKind::Cancel => Outcome::Cancelled,
                EventKind::Expiry => Outcome::Expired,
                _ => Outcome::Succeeded,
            },
            time_ms,
            resource: charge.resource.into(),
            labels,
            amount: i64::try_from(charge.amount).unwrap_or(i64::MAX),
            unit: None,
            count: 1,
            counters: SmallVec::new(),
            id: None,
            source: None,
            reservation: None,
        }
    }

    /// Notes a limit that the event charged. Rates and concurrency lend only their unit.
    pub fn charge(&mut self, active: &ActiveLimit, key: &Key, window: Option<Window>, overage: u64) {
        self.take_unit(active);
        let window = match active.limit.quantity.kind() {
            Kind::Budget => window,
            Kind::Allocation => None,
            Kind::Rate | Kind::Concurrent => return,
        };
        self.counters.push(Counter { overage, ..Counter::new(active, key, window) });
    }

    pub(super) fn take_unit(&mut self, active: &ActiveLimit) {
        if self.unit.is_none() {
            self.unit = active.limit.unit.as_deref().map(SmolStr::from);
        }
    }

    /// Whether it is usage, if it is not a duplicate.
    pub fn is_billed(&self) -> bool {
        self.kind.is_billed() && self.outcome.is_billed()
    }

    /// The event that gives back what this one took from budgets.
    pub(super) fn refund(&self) -> Option<Event> {
        if !matches!(self.kind, EventKind::Check | EventKind::Commit) || self.amount == 0 {
            return None;
        }
        let budgets = self.counters.iter().filter(|counter| counter.window.is_some());
        let counters: SmallVec<_> = budgets.map(|counter| Counter { overage: 0, ..counter.clone() }).collect();
        let amount = self.amount.saturating_neg();
        (!counters.is_empty()).then(|| Event { kind: EventKind::Refund, amount, counters, ..self.clone() })
    }

    /// About the size of its encoding.
    pub(super) fn size(&self) -> usize {
        let labels = self.labels.iter().flat_map(|(name, value)| [name, value]);
        let texts = labels.chain([&self.resource]).chain(&self.id).chain(&self.source).chain(&self.reservation);
        let counters = self.counters.iter().map(|counter| 48 + counter.key.as_bytes().len());
        24 + texts.map(|text| text.len() + 1).chain(counters).sum::<usize>()
    }

    /// Equal for events that may be rolled up into one: they differ only in amount, and in time within a minute.
    pub(super) fn likeness(&self) -> Vec<u8> {
        let mut likeness = Vec::with_capacity(128);
        self.write_likeness(&mut likeness);
        likeness
    }

    pub(super) fn write_likeness(&self, bytes: &mut Vec<u8>) {
        let Event { kind, outcome, resource, labels, unit, counters, .. } = self;
        codec::encode_onto(bytes, &(kind, outcome, self.minute(), resource, labels, unit, counters.len()));
        for Counter { limit, key, window, included, price, .. } in counters {
            codec::encode_onto(bytes, &(limit, Blob(key.as_bytes()), window, included, price));
        }
    }

    /// Adds an event of the same [`likeness`](Self::likeness), unless the sum would overflow.
    pub(super) fn absorb(&mut self, other: &Event) -> bool {
        let Some(amount) = self.amount.checked_add(other.amount) else { return false };
        (self.amount, self.count) = (amount, self.count.saturating_add(other.count));
        for (counter, other) in self.counters.iter_mut().zip(&other.counters) {
            counter.overage = counter.overage.saturating_add(other.overage);
        }
        true
    }

    /// Minutes since 1970, the grain of the aggregates.
    pub(super) fn minute(&self) -> u32 {
        (self.time_ms / MINUTE_MS).clamp(0, i64::from(u32::MAX - 1)) as u32
    }
}
