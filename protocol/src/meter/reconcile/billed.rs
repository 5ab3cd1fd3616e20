//! A billing system's rows against the statements.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::stores::time_text;
use super::{Findings, Store};
use crate::meter::index::Section;
use crate::meter::intake::Sieve;
use crate::meter::table::Bytes;
use crate::meter::{Event, EventKind, Statement, View};
use crate::request::Charge;

pub const MAX_BILLED_ROWS: usize = 1_000_000;

/// What a billing system holds of one key in one window. Rows for the same one are added up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Billed {
    pub limit: String,
    /// The values of `per`, with commas between them.
    pub key: String,
    pub window_start_ms: i64,
    pub used: i64,
}

/// Limit, window start and key.
type Place = (String, i64, String);

pub(super) struct BilledCheck {
    /// The limits and windows that the rows speak of. A statement of another is not missed.
    windows: BTreeSet<(String, i64)>,
    /// Stated and billed.
    totals: BTreeMap<Place, (i128, i128)>,
    /// Where the statements are still to be read from.
    from: Option<Bytes>,
    /// Windows with a row that matches no statement. It may be a missing row under a misspelt key.
    doubtful: BTreeSet<(String, i64)>,
}

impl BilledCheck {
    pub fn new(rows: Vec<Billed>) -> BilledCheck {
        let (mut windows, mut totals) = (BTreeSet::new(), BTreeMap::<Place, (i128, i128)>::new());
        for Billed { limit, key, window_start_ms, used } in rows {
            windows.insert((limit.clone(), window_start_ms));
            totals.entry((limit, window_start_ms, key)).or_default().1 += i128::from(used);
        }
        BilledCheck { from: (!windows.is_empty()).then(Bytes::new), windows, totals, doubtful: BTreeSet::new() }
    }

    /// Says whether it has finished.
    pub fn advance(&mut self, view: &View<'_>, findings: &mut Findings) -> bool {
        if let Some(from) = self.from.take() {
            let mut keys = view.sums(&Section::Statements.path(), &from).map(|(key, _)| key);
            keys.by_ref()
                .take(view.config.slice())
                .filter_map(|key| Statement::from_key(&key))
                .for_each(|s| self.add(&s));
            self.from = keys.next();
            if self.from.is_none() {
                let strays = self.totals.iter().filter(|(_, (stated, billed))| *stated == 0 && *billed != 0);
                self.doubtful = strays.map(|((limit, start_ms, _), _)| (limit.clone(), *start_ms)).collect();
            }
            return false;
        }
        let mut sieve = Sieve::new(*view);
        for (place, totals) in std::iter::from_fn(|| self.totals.pop_first()).take(view.config.slice()) {
            let what = || format!("{} [{}] from {}", place.0, place.2, time_text(place.1));
            let remark = match totals {
                (stated, billed) if stated == billed => continue,
                // The window may only be still open, so there is nothing yet to correct it to.
                (0, _) => "has no statement",
                (_, 0) if self.doubtful.contains(&(place.0.clone(), place.1)) => "has no row, unless one is misspelt",
                _ => {
                    compensate(view, findings, &mut sieve, what(), place, totals);
                    continue;
                }
            };
            findings.note(Store::Billing, format!("{} {remark}", what()), totals, None);
        }
        self.totals.is_empty()
    }

    fn add(&mut self, statement: &Statement) {
        let window = (statement.terms.name.to_string(), statement.terms.window.start_ms);
        if self.windows.contains(&window) {
            let (stated, _) = self.totals.entry((window.0, window.1, statement.key.to_string())).or_default();
            *stated = statement.entries.iter().map(|entry| entry.used).fold(*stated, i128::saturating_add);
        }
    }
}

/// The billing system is not ours to write to. The correction reaches it through the export, once for each
/// pair of figures.
fn compensate(
    view: &View<'_>,
    findings: &mut Findings,
    sieve: &mut Sieve<'_>,
    what: String,
    place: Place,
    totals: (i128, i128),
) {
    let ((limit, start_ms, key), (stated, billed)) = (place, totals);
    let (start, amount) = (time_text(start_ms), i64::try_from(stated.saturating_sub(billed)).ok());
    let is_fixing = findings.note(Store::Billing, what, totals, amount.map(|_| "a correction is in the export"));
    let Some(amount) = amount.filter(|_| is_fixing) else { return };
    let resource = view.charter.limit(&limit).map_or(limit.as_str(), |active| &active.limit.resource);
    let labels = [("limit", limit.as_str()), ("key", &key), ("window_start", &start.to_string())];
    let event = Event {
        amount,
        source: Some("billing".into()),
        id: Some(format!("{limit:?} {key:?} {start} {billed} to {stated}").into()),
        ..Event::new(EventKind::Correction, view.now.wall_ms, &Charge { resource, labels: &labels, amount: 0 })
    };
    if sieve.is_new(&event) {
        let mut audit = findings.audit(view, "reconcile.rebill", format!("used {billed}"), format!("used {stated}"));
        (audit.limit, audit.subject) = (Some(limit), Some(key));
        findings.audits.push(audit);
        findings.events.push(event);
    }
}
