//! The leader's pass over the open windows, which raises alerts and closes those that are due.

use super::{Alert, Billing, Entry, Statement, statements_of};
use crate::meter::index::{CounterId, Fields, Section, Sum};
use crate::meter::table::Bytes;
use crate::meter::view::Sums;
use crate::meter::{Audit, Config, View};
use crate::{Index, Span, Time};

/// The pause after a pass, for each counter in it, which keeps passes to about a tenth of a core.
const REST_PER_COUNTER: Span = Span(20);
/// Late events gather for the grace period, or this long if that is less, before a new version takes them in.
const MAX_RESTATE_AFTER_MS: i64 = 60_000;
const MILLION: i128 = 1_000_000;

/// Reads a section whose keys start with a counter, in step with the pass, so that it seeks once for each window.
struct Beside<'a> {
    section: Section,
    reading: Option<(Bytes, Sums<'a>)>,
}

#[derive(Default)]
pub(crate) struct Sweep {
    /// Where the pass that is under way goes on.
    from: Option<Bytes>,
    counters: u64,
    next_pass: Time,
    /// The blocks, and the charter, that the last pass began with. Until either changes there is nothing new to alert of.
    seen: (u64, Index),
    /// No open window is due before this.
    first_due_ms: i64,
}

/// What no statement holds yet of one counter.
pub(crate) struct Balance {
    pub counter: CounterId,
    /// Empty for an allocation.
    pub entries: Vec<Entry>,
    /// Used less credited.
    pub net: i128,
}

/// The balances from `from` on, with the key at which each starts. Some are empty.
pub(crate) fn balances<'a>(view: &View<'a>, from: &[u8]) -> impl Iterator<Item = (Bytes, Balance)> + use<'a> {
    let mut sums = view.sums(&Section::Unstated.path(), from);
    std::iter::from_fn(move || {
        let counter = sums.peek().and_then(|(key, _)| Fields::of(key).counter())?;
        let start = Section::Unstated.path().counter(&counter).0;
        let mut balance = Balance { counter, entries: Vec::new(), net: 0 };
        while let Some((key, sum)) = sums.next_if(|(key, _)| key.starts_with(&start)) {
            balance.net = balance.net.saturating_add(sum.0.saturating_sub(sum.1));
            if !sum.is_zero() && balance.counter.window.is_some() {
                let terms = crate::codec::decode(&key[start.len()..]).ok();
                balance.entries.extend(terms.map(|terms| Entry { terms, used: sum.0, credited: sum.1 }));
            }
        }
        Some((start, balance))
    })
}

impl Balance {
    /// When the window ends. A change of billing day gives it two ends, and it closes after the later.
    pub fn end_ms(&self) -> Option<i64> {
        self.entries.iter().map(|entry| entry.terms.window.end_ms).max()
    }
}

impl Sweep {
    pub fn is_under_way(&self) -> bool {
        self.from.is_some()
    }

    /// Notes that a window which ends at `end_ms` may be open.
    pub fn expect(&mut self, end_ms: i64, config: &Config) {
        self.first_due_ms = self.first_due_ms.min(end_ms.saturating_add(config.grace_ms));
    }

    fn begin_pass(&mut self, view: &View<'_>, complete_ms: Option<i64>) -> bool {
        let seen = (view.logs.heads.values().map(|head| head.blocks).sum(), view.charter.index);
        let may_alert = || seen != self.seen && view.charter.live_limits().any(|active| !active.limit.soft.is_empty());
        let has_work = may_alert() || complete_ms.is_some_and(|now_ms| now_ms >= self.first_due_ms);
        let begins = has_work && view.now.time >= self.next_pass;
        if begins {
            (self.seen, self.first_due_ms) = (seen, i64::MAX);
        }
        begins
    }

    /// Does a slice of a pass. `complete_ms` is given if this node may close windows: no node holds an
    /// event from before that time which this one lacks, and no other node is writing statements.
    pub fn advance(&mut self, view: &View<'_>, complete_ms: Option<i64>) -> (Vec<Billing>, Vec<Audit>) {
        let (mut records, mut audits, config) = (Vec::new(), Vec::new(), view.config);
        if self.from.is_none() && !self.begin_pass(view, complete_ms) {
            return (records, audits);
        }
        let mut left = config.slice().div_ceil(4);
        let [mut stated, mut raised] =
            [Section::Stated, Section::Alerts].map(|section| Beside { section, reading: None });
        for (start, balance) in balances(view, &self.from.take().unwrap_or_default()) {
            if left == 0 {
                self.from = Some(start);
                return (records, audits);
            }
            (left, self.counters) = (left - 1, self.counters + 1);
            let due_ms = balance.end_ms().map_or(i64::MAX, |end_ms| end_ms.saturating_add(config.grace_ms));
            self.first_due_ms = self.first_due_ms.min(due_ms);
            let is_new = |alert: &Alert| raised.find(view, &balance.counter, &alert.millionths.to_be_bytes()).is_none();
            records.extend(reached(view, &balance, &mut stated).into_iter().filter(is_new).map(Billing::Raised));
            if let Some(now_ms) = complete_ms.filter(|now_ms| due_ms <= *now_ms) {
                // Looking up earlier versions costs as much as passing many counters.
                left = left.saturating_sub(7);
                let statement = close(view, &balance, now_ms);
                audits.extend(statement.as_ref().and_then(audit_of));
                records.extend(statement.map(Billing::Statement));
            }
        }
        let rest = REST_PER_COUNTER.scaled(std::mem::take(&mut self.counters), 1);
        self.next_pass = view.now.time + rest.max(config.interval.scaled(1, 2));
        (records, audits)
    }
}

fn close(view: &View<'_>, balance: &Balance, now_ms: i64) -> Option<Statement> {
    let earlier = statements_of(view, balance);
    let pause_ms = view.config.grace_ms.min(MAX_RESTATE_AFTER_MS);
    let is_too_soon = earlier.last().is_some_and(|last| now_ms.abs_diff(last.closed_ms) < pause_ms.unsigned_abs());
    if is_too_soon { None } else { Statement::next(&earlier, balance, now_ms) }
}

/// Overage that is billed, and every later version, goes into the audit trail.
fn audit_of(statement: &Statement) -> Option<Audit> {
    let is_billed = statement.terms.price.is_some() && statement.overage() > 0;
    (is_billed || statement.version > 1).then(|| Audit {
        time_ms: statement.closed_ms,
        actor: "meter".to_owned(),
        action: if statement.version > 1 { "statement.compensate" } else { "overage.close" }.to_owned(),
        limit: Some(statement.terms.name.to_string()),
        subject: Some(statement.key.to_string()),
        reason: Some(format!("statement {} version {}", statement.id(), statement.version)),
        before: Some(format!("overage {}", statement.earlier_overage)),
        after: Some(format!(
            "overage {}, used {}, credited {}",
            statement.overage(),
            statement.used,
            statement.credited
        )),
    })
}

/// An alert for each threshold that the counter has reached, lowest first. A window that has closed goes on
/// counting, through late events or a change of billing day.
fn reached<'a>(view: &View<'a>, balance: &Balance, stated: &mut Beside<'a>) -> Vec<Alert> {
    let CounterId { limit, key, .. } = &balance.counter;
    let active = view.charter.limits.get(limit).filter(|active| !active.removed && !active.limit.soft.is_empty());
    let Some(active) = active.filter(|_| balance.net > 0) else { return Vec::new() };
    let stated = stated.find(view, &balance.counter, &[]).unwrap_or_default();
    let (used, size) = (balance.net.saturating_add(stated.0).saturating_sub(stated.1), active.quantity_for(key).size());
    let mut thresholds: Vec<u32> = active.limit.soft.iter().map(|soft| (soft * 1e6).round() as u32).collect();
    thresholds.retain(|millionths| used.saturating_mul(MILLION) >= i128::from(*millionths) * i128::from(size));
    thresholds.sort_unstable();
    thresholds.dedup();
    let alert = |millionths| Alert {
        limit: *limit,
        name: active.limit.name.as_str().into(),
        key: key.clone(),
        window: balance.entries.last().map(|entry| entry.terms.window),
        millionths,
        size,
        used,
        raised_ms: view.now.wall_ms,
    };
    thresholds.into_iter().map(alert).collect()
}

impl<'a> Beside<'a> {
    /// The first entry that starts with `counter` and then `rest`. These must rise from call to call.
    fn find(&mut self, view: &View<'a>, counter: &CounterId, rest: &[u8]) -> Option<Sum> {
        let window = self.section.path().window(counter.limit, counter.window);
        let start = self.section.path().counter(counter).bytes(rest).0;
        self.reading.take_if(|(reading, _)| *reading != window.0);
        let (_, sums) = self.reading.get_or_insert_with(|| (window.0.clone(), view.sums(&window, &start)));
        while sums.next_if(|(key, _)| *key < start).is_some() {}
        sums.peek().filter(|(key, _)| key.starts_with(&start)).map(|(_, sum)| *sum)
    }
}
