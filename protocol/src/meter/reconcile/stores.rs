//! The meter's own stores against the replayed log.

use super::{Findings, Store};
use crate::meter::billing::{Statement, balances, statements_of};
use crate::meter::event::MINUTE_MS;
use crate::meter::index::{Fields, Path, Section, Series, Sum, split_minute};
use crate::meter::table::Bytes;
use crate::meter::{Chain, View};

pub(super) fn time_text(ms: i64) -> jiff::Timestamp {
    jiff::Timestamp::from_millisecond(ms).unwrap_or_default()
}

pub(super) fn note_damage(view: &View<'_>, chains: &[Chain], findings: &mut Findings) {
    for chain in chains {
        if let Some(fault) = &chain.fault {
            findings.note_damage(format!("the {:?} log of {}: {fault}", chain.stream, chain.node));
        }
    }
    if let Some((count, log, number)) = view.index.unreadable {
        let (stream, node) = (log.stream, view.name_of(log.writer));
        findings
            .note_damage(format!("{count} blocks cannot be read, from block {number} of the {stream:?} log of {node}"));
    }
}

/// Compares a slice from `from`, which it moves on, and says whether it has reached the end.
pub(super) fn compare_aggregates(
    replayed: &View<'_>,
    live: &View<'_>,
    from: &mut Bytes,
    findings: &mut Findings,
) -> bool {
    let everything = Path(Bytes::new());
    let (mut expected, mut found) = (replayed.sums(&everything, from), live.sums(&everything, from));
    for left in (0..=live.config.slice() * 4).rev() {
        let next = [expected.peek(), found.peek()].into_iter().flatten().map(|(key, _)| key).min();
        let Some(key) = next.cloned() else { break };
        if left == 0 {
            *from = key;
            return false;
        }
        let [expected, found] = [&mut expected, &mut found]
            .map(|sums| sums.next_if(|(next, _)| *next == key).map_or(Sum(0, 0), |(_, sum)| sum));
        if expected != found {
            let amounts = if expected.0 == found.0 { (expected.1, found.1) } else { (expected.0, found.0) };
            findings.note(Store::Aggregates, describe(live, &key), amounts, Some("rebuilt from the log"));
        }
    }
    // Only aggregates have been fixed so far.
    if findings.report.fixed > 0 {
        let before = format!("{} aggregates differ from the log", findings.report.fixed);
        let audit = findings.audit(live, "reconcile.rebuild", before, "rebuilt");
        findings.audits.push(audit);
    }
    true
}

fn describe(view: &View<'_>, key: &[u8]) -> String {
    let is_in = |section: Section| key.first() == Some(&(section as u8));
    let usage = || {
        let (series, minute) = split_minute(key).filter(|_| is_in(Section::Usage))?;
        let series = Series::parse(series)?;
        let labels: Vec<String> = series.labels.iter().map(|(name, value)| format!("{name}:{value}")).collect();
        Some(format!(
            "usage of {} [{}] at {}",
            series.resource,
            labels.join(","),
            time_text(i64::from(minute) * MINUTE_MS)
        ))
    };
    let counter = || {
        let counter = Fields::of(key).counter().filter(|_| is_in(Section::Unstated) || is_in(Section::Ledger))?;
        let name = &view.charter.limits.get(&counter.limit)?.limit.name;
        Some(format!(
            "{} total of {name} [{}]",
            if is_in(Section::Ledger) { "this node's" } else { "the open" },
            counter.key
        ))
    };
    let statement =
        || Statement::from_key(key).filter(|_| is_in(Section::Statements)).map(|s| format!("copy of {}", title(&s)));
    usage().or_else(counter).or_else(statement).unwrap_or_else(|| format!("index entry {}", key.escape_ascii()))
}

fn title(statement: &Statement) -> String {
    let (terms, version) = (&statement.terms, statement.version);
    format!(
        "statement of {} [{}] from {}, version {version}",
        terms.name,
        statement.key,
        time_text(terms.window.start_ms)
    )
}

/// Finds the closed windows whose latest statement is not what the log adds up to. With the index sound, the
/// leader's next pass takes in the difference, exactly as it takes in a late event.
pub(super) fn compare_statements(view: &View<'_>, from: &mut Bytes, findings: &mut Findings) -> bool {
    let mut left = view.config.slice();
    for (start, balance) in balances(view, from) {
        if left == 0 {
            *from = start;
            return false;
        }
        left -= 1;
        if balance.end_ms().is_none_or(|end_ms| end_ms > view.now.wall_ms) {
            continue;
        }
        left = left.saturating_sub(15);
        let Some(last) = statements_of(view, &balance).pop() else { continue };
        let found = last.used.saturating_sub(last.credited);
        let (expected, fix) = (found.saturating_add(balance.net), Some("the leader issues the next version"));
        if findings.note(Store::Statements, title(&last), (expected, found), fix) {
            let mut audit =
                findings.audit(view, "reconcile.restate", format!("used {found}"), format!("used {expected}"));
            (audit.limit, audit.subject) = (Some(last.terms.name.to_string()), Some(last.key.to_string()));
            findings.audits.push(audit);
        }
    }
    true
}
