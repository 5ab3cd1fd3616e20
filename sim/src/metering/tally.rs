//! The clients' own record of what they were told, against which every node is judged.
//!
//! A client whose node crashed does not know whether it was charged, and a destroyed node takes its last events
//! with it. So each *line* of usage carries a label of its own: the nodes say which lines they count, the tally
//! says whether they may, and all other totals must then follow from those lines.

use std::collections::{BTreeMap, BTreeSet};

use quotamesh_protocol::meter::{Alert, Statement, StatementQuery, UsageQuery, View};
use quotamesh_protocol::{Key, LimitId};

use super::RESOURCE;
use super::meters::usage;
use crate::world::World;

/// A limit, a window's number and a key.
pub(super) type Counter = (LimitId, i64, Key);

/// One version of some usage. A resend that differs, or that meets another catalog, is another line.
#[derive(Clone, Debug)]
pub(super) struct Line {
    /// Of the lines of one deed, at most one counts.
    pub deed: usize,
    pub counter: Counter,
    pub end_ms: i64,
    /// Whether the ledger was charged, as it is not for a posted event.
    pub is_charged: bool,
    /// Whether its attempts add up, as checks without an id do, rather than count once.
    pub adds_up: bool,
    pub attempts: Vec<Attempt>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Attempt {
    pub node: usize,
    pub amount: u64,
    pub fate: Fate,
    /// Answered from a record that a drained node handed on. The event is in the log of the node that was asked first.
    pub is_repeat: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Unanswered,
    Refused,
    /// As the how-manieth of all acknowledgements.
    Acknowledged(u64),
}

#[derive(Default)]
pub(super) struct Tally {
    pub lines: Vec<Line>,
    pub acknowledged: u64,
    /// Every statement that any node has shown, by id and version.
    statements: BTreeMap<(String, u32), Statement>,
}

/// What a counter adds up to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Total {
    pub used: i128,
    pub charged: i128,
    pub end_ms: i64,
}

pub(super) fn has_lost_a_node(world: &World) -> bool {
    world.hosts.iter().any(|host| host.destroyed)
}

impl Tally {
    /// Each line's amount at a node which says that it has the first `acknowledged` acknowledgements.
    pub fn counted(&self, world: &World, view: &View<'_>, acknowledged: u64) -> Result<Vec<i128>, String> {
        let mut counted = vec![0; self.lines.len()];
        let query =
            UsageQuery { resource: Some(RESOURCE.to_owned()), by: vec!["line".to_owned()], ..UsageQuery::default() };
        for row in usage(view, query).rows {
            let line = row.group[0].as_ref().and_then(|line| counted.get_mut(line.parse::<usize>().ok()?));
            *line.ok_or_else(|| format!("{row:?} was never sent"))? += row.amount;
        }
        let is_gone = |attempt: &Attempt| world.hosts[attempt.node].destroyed;
        let (mut owed, mut paid) = (BTreeSet::new(), BTreeSet::new());
        for (line, &amount) in self.lines.iter().zip(&counted) {
            let is_certain = |attempt: &&Attempt| {
                let may_be_lost = if attempt.is_repeat { line.attempts.iter().any(is_gone) } else { is_gone(attempt) };
                matches!(attempt.fate, Fate::Acknowledged(number) if number < acknowledged) && !may_be_lost
            };
            let possible =
                || line.attempts.iter().filter(|attempt| attempt.fate != Fate::Refused).map(|a| i128::from(a.amount));
            let certain =
                line.attempts.iter().filter(is_certain).map(|attempt| i128::from(attempt.amount)).sum::<i128>();
            let is_right = match line.adds_up {
                true => (certain..=possible().sum()).contains(&amount),
                false => amount == 0 || (possible().any(|sent| sent == amount) && !paid.contains(&line.deed)),
            };
            if !is_right {
                return Err(format!("it counts {amount} for {line:?}"));
            }
            owed.extend((certain > 0).then_some(line.deed));
            paid.extend((amount > 0).then_some(line.deed));
        }
        let lost = owed
            .difference(&paid)
            .next()
            .map(|deed| self.lines.iter().filter(|line| line.deed == *deed).collect::<Vec<_>>());
        lost.map_or(Ok(counted), |lines| Err(format!("it has lost {lines:?}")))
    }

    pub fn totals(&self, counted: &[i128]) -> BTreeMap<Counter, Total> {
        let mut totals = BTreeMap::<Counter, Total>::new();
        for (line, &amount) in self.lines.iter().zip(counted) {
            let total = totals.entry(line.counter.clone()).or_default();
            total.used += amount;
            total.charged += if line.is_charged { amount } else { 0 };
            total.end_ms = total.end_ms.max(line.end_ms);
        }
        totals
    }

    /// A node's latest statement of each counter, once it is seen that none has changed or been issued twice.
    /// A leader that is destroyed may take its last statements with it.
    pub fn stated(&mut self, world: &World, view: &View<'_>) -> Result<BTreeMap<Counter, Statement>, String> {
        let mut latest = BTreeMap::new();
        for statement in view.statements(&StatementQuery::default(), &[], usize::MAX).items {
            let first = self.statements.entry((statement.id(), statement.version)).or_insert_with(|| statement.clone());
            if *first != statement && !has_lost_a_node(world) {
                return Err(format!("{first:?} has become {statement:?}"));
            }
            latest.insert((statement.limit, statement.terms.window.number, statement.key.clone()), statement);
        }
        Ok(latest)
    }

    /// Why a node's alerts are not one for each threshold reached. A duplicate may have raised one before it was
    /// known to be a duplicate, so the most that can be asked of an alert is that the attempts add up to it.
    pub fn wrong_alert(&self, view: &View<'_>, totals: &BTreeMap<Counter, Total>) -> Option<String> {
        let alerts = view.alerts(None, &[], usize::MAX).items;
        let counter = |alert: &Alert| (alert.limit, alert.window.map_or(0, |window| window.number), alert.key.clone());
        let mut raised = BTreeSet::new();
        for (alert, is_delivered) in alerts.iter().filter(|(alert, _)| alert.name == RESOURCE) {
            let attempts =
                self.lines.iter().filter(|line| line.counter == counter(alert)).flat_map(|line| &line.attempts);
            let most: u64 = attempts.map(|attempt| attempt.amount).sum();
            if !is_delivered
                || most * 1_000_000 < u64::from(alert.millionths) * alert.size
                || !raised.insert((counter(alert), alert.millionths))
            {
                return Some(format!("{alert:?} is undelivered, unfounded or repeated"));
            }
        }
        totals.iter().find_map(|(counter, total)| {
            let active = view.charter.limits.get(&counter.0)?;
            let is_missing = |soft: &&f64| {
                total.used as f64 >= **soft * active.quantity_for(&counter.2).size() as f64
                    && !raised.contains(&(counter.clone(), (**soft * 1e6) as u32))
            };
            active
                .limit
                .soft
                .iter()
                .find(is_missing)
                .map(|soft| format!("{counter:?} has {total:?} and no alert at {soft}"))
        })
    }
}
