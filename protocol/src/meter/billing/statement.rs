//! What one key used in one window of a budget.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::{Balance, Page};
use crate::limit::{Price, Window};
use crate::meter::index::{CounterId, Fields, Path, Section};
use crate::meter::log::{digest, hex};
use crate::meter::{Counter, Event, View};
use crate::{Key, LimitId};

/// It never changes. Whatever comes later goes into the next version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statement {
    pub limit: LimitId,
    pub key: Key,
    /// From 1.
    pub version: u32,
    pub closed_ms: i64,
    /// Of all the terms under which the window's events were recorded, those that include the most.
    pub terms: Terms,
    /// The window's totals, this version's entries included.
    pub used: i128,
    pub credited: i128,
    /// What this version adds to the one before.
    pub entries: Vec<Entry>,
    /// The overage and the cost that the version before gave.
    pub earlier_overage: i128,
    pub earlier_cost: i128,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub terms: Terms,
    pub used: i128,
    pub credited: i128,
}

/// What a budget said about a key when an event was recorded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    pub name: SmolStr,
    pub resource: SmolStr,
    pub window: Window,
    pub included: u64,
    pub price: Option<Price>,
}

#[derive(Clone, Debug, Default)]
pub struct StatementQuery {
    /// A limit's name.
    pub name: Option<String>,
    /// Needs `name`.
    pub key: Option<Key>,
    /// Only windows that overlap these times.
    pub from_ms: Option<i64>,
    pub to_ms: Option<i64>,
}

impl Terms {
    pub(crate) fn of(event: &Event, counter: &Counter) -> Terms {
        Terms {
            name: counter.name.clone(),
            resource: event.resource.clone(),
            window: counter.window.unwrap_or_default(),
            included: counter.included,
            price: counter.price.clone(),
        }
    }

    pub(crate) fn path(&self, counter: &CounterId) -> Path {
        Section::Unstated.path().counter(counter).record(self)
    }
}

impl Statement {
    /// The version that follows `earlier` and takes in `balance`; `None` if that is an allocation's.
    pub(crate) fn next(earlier: &[Statement], balance: &Balance, closed_ms: i64) -> Option<Statement> {
        let entries = || earlier.iter().flat_map(|statement| &statement.entries).chain(&balance.entries);
        // Lowering a budget never turns work that was within it into overage.
        let terms = entries().map(|entry| &entry.terms);
        let terms = terms.max_by_key(|terms| (terms.included, terms.price.is_some(), terms.window.end_ms))?;
        Some(Statement {
            limit: balance.counter.limit,
            key: balance.counter.key.clone(),
            version: earlier.last().map_or(1, |last| last.version.saturating_add(1)),
            closed_ms,
            terms: terms.clone(),
            used: entries().map(|entry| entry.used).fold(0, i128::saturating_add),
            credited: entries().map(|entry| entry.credited).fold(0, i128::saturating_add),
            entries: balance.entries.clone(),
            earlier_overage: earlier.last().map_or(0, Statement::overage),
            earlier_cost: earlier.last().and_then(Statement::cost).unwrap_or(0),
        })
    }

    /// Names the window; its versions share it.
    pub fn id(&self) -> String {
        hex(&digest(&window_path(&self.terms.name, &self.counter()).0[..].to_vec()))
    }

    pub fn overage(&self) -> i128 {
        self.used.saturating_sub(self.credited).saturating_sub(self.terms.included.into()).max(0)
    }

    /// What the overage costs, in billionths of the currency, rounded down.
    pub fn cost(&self) -> Option<i128> {
        let price = self.terms.price.as_ref()?;
        Some(self.overage().saturating_mul(price.billionths.into()) / i128::from(price.per.max(1)))
    }

    pub(super) fn counter(&self) -> CounterId {
        CounterId { limit: self.limit, window: Some(self.terms.window.number), key: self.key.clone() }
    }

    pub(super) fn path(&self) -> Path {
        window_path(&self.terms.name, &self.counter()).bytes(&self.version.to_be_bytes()).record(self)
    }

    pub(crate) fn from_key(key: &[u8]) -> Option<Statement> {
        let mut fields = Fields::of(key);
        fields.text().and(fields.key()).and(fields.window()).and(fields.fixed::<4>()).and(fields.record())
    }
}

fn window_path(name: &str, counter: &CounterId) -> Path {
    Section::Statements.path().text(name).key(&counter.key).window(counter.limit, counter.window)
}

/// The versions so far of the statement that `balance` belongs in.
pub(crate) fn statements_of(view: &View<'_>, balance: &Balance) -> Vec<Statement> {
    let Some(entry) = balance.entries.first() else { return Vec::new() };
    let versions = view.sums(&window_path(&entry.terms.name, &balance.counter), &[]);
    versions.filter_map(|(key, _)| Statement::from_key(&key)).collect()
}

impl View<'_> {
    /// Statements by limit, key, window and version.
    pub fn statements(&self, query: &StatementQuery, from: &[u8], most: usize) -> Page<Statement> {
        let prefix = match (&query.name, &query.key) {
            (None, _) => Section::Statements.path(),
            (Some(name), None) => Section::Statements.path().text(name),
            (Some(name), Some(key)) => Section::Statements.path().text(name).key(key),
        };
        let overlaps = |statement: &Statement| {
            let window = statement.terms.window;
            query.from_ms.is_none_or(|from| window.end_ms > from) && query.to_ms.is_none_or(|to| window.start_ms < to)
        };
        Page::collect(self.sums(&prefix, from), most, |key, _| {
            Some((key.to_vec(), Statement::from_key(key).filter(overlaps)))
        })
    }
}
