//! A limit as its author declared it, after parsing.

mod calendar;
mod selector;
mod sieve;

pub use calendar::{Calendar, Period, Window};
pub use selector::{Pattern, Selector};
use serde::{Deserialize, Serialize};
pub(crate) use sieve::{Candidates, Sieve};

use crate::{Key, Span};

/// Longer periods lose precision in refill; a budget serves them better.
pub const MAX_RATE_PERIOD: Span = Span::from_secs(31 * 86_400);
/// Live limits in a catalog.
pub const MAX_LIMITS: usize = 10_000;
/// Overrides of one limit that match by pattern, list or some labels only.
pub const MAX_PATTERN_OVERRIDES: usize = 1_000;
/// Overrides of one limit that each name one key.
pub const MAX_KEY_OVERRIDES: usize = 1_000_000;
pub const DEFAULT_MAX_KEYS: u64 = 20_000_000;
pub const DEFAULT_MAX_WAIT: Span = Span::from_millis(500);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub name: String,
    pub resource: String,
    pub per: Vec<String>,
    pub when: Selector,
    /// The limit does not apply if any one of these labels matches.
    pub unless: Selector,
    pub quantity: Quantity,
    /// One that names a single key wins; otherwise the first that matches.
    pub overrides: Vec<Override>,
    pub on_partition: OnPartition,
    pub emergency: u64,
    pub max_wait: Span,
    pub over: Over,
    /// A refused request is charged all the same: for costs that are reported after the response.
    pub charge_refused: bool,
    pub home: Option<String>,
    pub max_keys: u64,
    /// Fractions of the limit at which to alert.
    pub soft: Vec<f64>,
    pub unit: Option<String>,
    pub adjustable: bool,
    pub auto_approve_up_to: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Quantity {
    Rate(Rate),
    Budget { amount: u64, calendar: Calendar },
    Allocation(u64),
    Concurrent(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Rate,
    Budget,
    Allocation,
    Concurrent,
}

/// `count` tokens each `period`, saved up to `burst`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub count: u64,
    pub period: Span,
    pub burst: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Override {
    /// On labels of `per` only.
    pub when: Selector,
    /// Of the limit's own kind and, for a budget, its period.
    pub quantity: Quantity,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnPartition {
    #[default]
    Auto,
    Keep,
    Stop,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Over {
    #[default]
    Reject,
    Queue,
    Degrade,
    Bill {
        overage_cap: u64,
        authorized_by: String,
        price: Price,
    },
    Shadow,
}

/// `billionths` of `currency` for each `per` units.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Price {
    pub billionths: u64,
    pub per: u64,
    pub currency: Option<String>,
}

impl Limit {
    /// A limit with one counter and every default.
    pub fn new(name: &str, resource: &str, quantity: Quantity) -> Limit {
        Limit {
            name: name.to_owned(),
            resource: resource.to_owned(),
            per: Vec::new(),
            when: Selector::default(),
            unless: Selector::default(),
            quantity,
            overrides: Vec::new(),
            on_partition: OnPartition::Auto,
            emergency: 0,
            max_wait: DEFAULT_MAX_WAIT,
            over: Over::Reject,
            charge_refused: false,
            home: None,
            max_keys: DEFAULT_MAX_KEYS,
            soft: Vec::new(),
            unit: None,
            adjustable: false,
            auto_approve_up_to: None,
        }
    }

    #[inline]
    pub fn applies<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        let is_excepted = || !self.unless.0.is_empty() && self.unless.tests(&label).any(|passes| passes);
        (self.when.0.is_empty() || self.when.matches(&label)) && !is_excepted()
    }

    /// The counter that `label` picks, or the name of the first `per` label that it lacks.
    #[inline]
    pub fn key<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> Result<Key, &str> {
        let mut key = Key::default();
        for (position, name) in self.per.iter().enumerate() {
            key.push(position, label(name).ok_or(name.as_str())?);
        }
        Ok(key)
    }

    /// Whether counters kept for `self` mean the same under `other`. If not, the change needs a reset.
    pub fn counts_like(&self, other: &Limit) -> bool {
        self.per == other.per
            && match (&self.quantity, &other.quantity) {
                (Quantity::Budget { calendar, .. }, Quantity::Budget { calendar: other, .. }) => calendar == other,
                (quantity, other) => quantity.kind() == other.kind(),
            }
    }
}

impl Over {
    /// False for the policies that let a request pass whatever is left.
    pub fn refuses(&self) -> bool {
        !matches!(self, Over::Degrade | Over::Shadow)
    }

    /// What may be admitted beyond the limit, and billed.
    pub fn overage_cap(&self) -> u64 {
        if let Over::Bill { overage_cap, .. } = self { (*overage_cap).min(crate::units::MAX_AMOUNT) } else { 0 }
    }
}

impl Quantity {
    pub fn kind(&self) -> Kind {
        match self {
            Quantity::Rate(_) => Kind::Rate,
            Quantity::Budget { .. } => Kind::Budget,
            Quantity::Allocation(_) => Kind::Allocation,
            Quantity::Concurrent(_) => Kind::Concurrent,
        }
    }

    /// The most that one request can take: the burst of a rate, or the whole of a stock.
    pub fn size(&self) -> u64 {
        match *self {
            Quantity::Rate(Rate { burst: size, .. })
            | Quantity::Budget { amount: size, .. }
            | Quantity::Allocation(size)
            | Quantity::Concurrent(size) => size,
        }
    }

    /// Whether `self` may override `default`.
    pub fn can_override(&self, default: &Quantity) -> bool {
        match (self, default) {
            (Quantity::Budget { calendar, .. }, Quantity::Budget { calendar: default, .. }) => {
                calendar.period == default.period
            }
            _ => self.kind() == default.kind(),
        }
    }
}

impl Rate {
    /// How long an empty bucket takes to fill, rounded up.
    pub fn fill_time(&self) -> Span {
        let micros = (u128::from(self.burst) * u128::from(self.period.0)).div_ceil(self.count.max(1).into());
        Span(u64::try_from(micros).unwrap_or(u64::MAX))
    }

    /// A bucket that refills within a minute loses little by starting empty, so its spending is not written.
    pub fn is_durable(&self) -> bool {
        self.fill_time() > Span::from_secs(60)
    }
}
