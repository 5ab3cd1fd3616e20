//! This node's admission ledger against the events that this node wrote.
//!
//! The ledger runs ahead of the log by whatever is in the inbox. So a counter that differs is only a
//! suspect: it is a difference if it still does after a seal, and has not moved meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use super::{Findings, Store};
use crate::LimitId;
use crate::charter::ActiveLimit;
use crate::limit::{Kind, Quantity, Window};
use crate::meter::index::{CounterId, Fields, Section};
use crate::meter::table::Bytes;
use crate::meter::{Audit, Counter, Event, EventKind, Ledger, Round, View, digest};
use crate::request::Charge;

#[derive(Default)]
pub(super) struct LedgerCheck {
    source: Source,
    /// With what the ledger said.
    suspects: BTreeMap<CounterId, i64>,
    /// Digests of the ledger's counters that have been compared. Looking each up again would take a read of every run.
    compared: BTreeSet<u128>,
}

/// Either side may have a counter that the other lacks, so both are listed.
enum Source {
    Log(Bytes),
    Ledger(LimitId, u64),
    Exhausted,
}

impl Default for Source {
    fn default() -> Source {
        Source::Log(Bytes::new())
    }
}

fn digest_of(counter: &CounterId) -> u128 {
    u128::from_be_bytes(digest(&(counter.limit, counter.window, &counter.key)))
}

fn logged(view: &View<'_>, counter: &CounterId) -> i128 {
    view.sum(&Section::Ledger.path().counter(counter)).0
}

impl LedgerCheck {
    /// Says whether it has finished. It clears `round` when it needs a seal before it is called again.
    pub fn advance(
        &mut self,
        view: &View<'_>,
        ledger: &dyn Ledger,
        findings: &mut Findings,
        round: &mut Option<Round>,
    ) -> bool {
        let spent = |counter: &CounterId| ledger.spent(view.now, counter.limit, &counter.key, counter.window);
        for (counter, before) in std::mem::take(&mut self.suspects) {
            let expected = logged(view, &counter);
            if spent(&counter) != Some(before) {
                findings.report.busy_counters += 1;
            } else if expected != before.into() {
                settle(view, ledger, findings, &counter, expected, before);
            }
        }
        let Some(counters) = self.next_counters(view, ledger) else { return true };
        for (counter, expected) in counters {
            let Some(found) = spent(&counter) else { continue };
            if self.compared.insert(digest_of(&counter)) && expected != i128::from(found) {
                self.suspects.insert(counter, found);
                *round = None;
            }
        }
        false
    }

    fn next_counters(&mut self, view: &View<'_>, ledger: &dyn Ledger) -> Option<Vec<(CounterId, i128)>> {
        let slice = view.config.slice();
        let first_limit = |from: u32| {
            let mut stocks = view.charter.limits.range(LimitId(from)..).filter(|(_, active)| !active.removed);
            let next =
                stocks.find(|(_, active)| matches!(active.limit.quantity.kind(), Kind::Budget | Kind::Allocation));
            next.map_or(Source::Exhausted, |(id, _)| Source::Ledger(*id, 0))
        };
        match &self.source {
            Source::Log(from) => {
                let mut sums = view.sums(&Section::Ledger.path(), from);
                let counters = sums.by_ref().take(slice).filter(|(_, sum)| sum.0 != 0);
                let counters = counters.filter_map(|(key, sum)| Some((Fields::of(&key).counter()?, sum.0))).collect();
                self.source = sums.next().map_or_else(|| first_limit(0), |(key, _)| Source::Log(key));
                Some(counters)
            }
            &Source::Ledger(limit, cursor) => {
                let (keys, next) = ledger.keys(view.now, limit, cursor, slice.div_ceil(16));
                self.source = next.map_or_else(|| first_limit(limit.0 + 1), |cursor| Source::Ledger(limit, cursor));
                let counters = keys.into_iter().map(|(key, window)| CounterId { limit, window, key });
                let unseen = counters.filter(|counter| !self.compared.contains(&digest_of(counter)));
                Some(unseen.filter(|counter| logged(view, counter) == 0).map(|counter| (counter, 0)).collect())
            }
            Source::Exhausted => None,
        }
    }
}

fn settle(
    view: &View<'_>,
    ledger: &dyn Ledger,
    findings: &mut Findings,
    counter: &CounterId,
    expected: i128,
    found: i64,
) {
    let Some(active) = view.charter.limits.get(&counter.limit).filter(|active| !active.removed) else { return };
    let what = format!("{} [{}] at {}", active.limit.name, counter.key, view.name_of(view.config.id));
    let is_adjusted = findings.request.fix && adjust(view, ledger, findings, (active, counter), expected, found);
    findings.note(Store::Ledger, what, (expected, found.into()), is_adjusted.then_some("adjusted"));
}

/// The adjustment, its event and its audit record are one write. It says whether that was made.
fn adjust(
    view: &View<'_>,
    ledger: &dyn Ledger,
    findings: &Findings,
    (active, counter): (&ActiveLimit, &CounterId),
    expected: i128,
    found: i64,
) -> bool {
    let Ok(amount) = i64::try_from(expected.saturating_sub(found.into())) else { return false };
    let window = counter.window.map(|number| match active.quantity_for(&counter.key) {
        Quantity::Budget { calendar, .. } if calendar.window_at(view.now.wall_ms).number == number => {
            calendar.window_at(view.now.wall_ms)
        }
        _ => Window { number, ..Window::default() },
    });
    let labels: Vec<_> = active.limit.per.iter().map(String::as_str).zip(counter.key.values()).collect();
    let charge = Charge { resource: &active.limit.resource, labels: &labels, amount: 0 };
    let counters = [Counter::new(active, &counter.key, window)].into();
    let event = Event { amount, counters, ..Event::new(EventKind::Correction, view.now.wall_ms, &charge) };
    let audit = Audit {
        limit: Some(active.limit.name.clone()),
        subject: Some(counter.key.to_string()),
        ..findings.audit(view, "reconcile.adjust", format!("used {found}"), format!("used {expected}"))
    };
    ledger.amend(view.now, &event.counters, amount, &mut |writes| {
        ledger.recorder().record(writes, event.clone());
        ledger.recorder().audit(writes, audit.clone());
    })
}
