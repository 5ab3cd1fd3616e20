//! Statements and alerts, which the leader writes to its log.

mod alert;
mod statement;
mod sweep;

pub use alert::Alert;
use serde::{Deserialize, Serialize};
pub(super) use statement::statements_of;
pub use statement::{Entry, Statement, StatementQuery, Terms};
pub(super) use sweep::{Balance, Sweep, balances};

use super::index::{Index, Section, Sum};

/// Entries that one page may pass over, so that a filter which matches little does not hold up the meter.
const MAX_SCANNED: usize = 20_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Billing {
    Statement(Statement),
    Raised(Alert),
    Delivered(Alert),
}

/// Part of a list. It may be empty and still have a `next`.
#[derive(Debug)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<Vec<u8>>,
}

impl Billing {
    pub fn apply(&self, index: &mut Index) {
        match self {
            Billing::Statement(statement) => {
                index.add(statement.path(), Sum::ONE);
                for entry in &statement.entries {
                    let stated = Sum(entry.used.wrapping_neg(), entry.credited.wrapping_neg());
                    index.add(Section::Stated.path().counter(&statement.counter()), Sum(entry.used, entry.credited));
                    index.add(entry.terms.path(&statement.counter()), stated);
                }
            }
            Billing::Raised(alert) => {
                index.add(alert.path().record(alert), Sum::ONE);
                index.add(alert.queue_path(), Sum::ONE);
                index.add(Section::AlertCounts.path().text(&alert.name), Sum::ONE);
            }
            Billing::Delivered(alert) => index.add(alert.queue_path(), Sum::MINUS_ONE),
        }
    }
}

impl<T> Page<T> {
    /// `read` gives an entry's place, which starts its key, and its item if it is wanted. Of entries with one
    /// place, only the first is kept.
    fn collect(
        entries: impl Iterator<Item = (super::table::Bytes, Sum)>,
        most: usize,
        mut read: impl FnMut(&[u8], Sum) -> Option<(Vec<u8>, Option<T>)>,
    ) -> Page<T> {
        let (mut items, mut last) = (Vec::new(), Vec::new());
        for (scanned, (key, sum)) in entries.enumerate() {
            let Some((place, item)) = read(&key, sum).filter(|(place, _)| *place != last) else { continue };
            if items.len() >= most || scanned >= MAX_SCANNED {
                return Page { items, next: Some(place) };
            }
            items.extend(item);
            last = place;
        }
        Page { items, next: None }
    }
}
