//! Holds the nodes to the tally: now and then during the faults, and in full after them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc;

use quotamesh_protocol::meter::{Ledger, Reconcile, Report, Round, Store, View};
use quotamesh_protocol::{Span, Time};

use super::meters::{Meters, true_ms};
use super::tally::{Counter, Tally, Total, has_lost_a_node};
use super::{GRACE_MS, Mailbox};
use crate::world::World;

/// Judging in full costs more than a simulated second does.
const JUDGE_EVERY: Span = Span::from_secs(2);

pub(super) struct Judge {
    /// By node: a round that it began, and how many acknowledgements there had been by then.
    probes: BTreeMap<usize, (Round, u64)>,
    reports: Mailbox<(usize, Report)>,
    next_judgement: Time,
    complaint: String,
    /// The windows that had ended by this time must close. It is fixed, so that the goal stays still.
    closed_by_ms: Option<i64>,
    /// Once all else agrees: the nodes whose last `reconcile` is still to be passed.
    unreconciled: Option<BTreeSet<usize>>,
    pub is_satisfied: bool,
}

impl Default for Judge {
    fn default() -> Judge {
        Judge {
            probes: BTreeMap::new(),
            reports: mpsc::channel(),
            next_judgement: Time::default(),
            complaint: String::new(),
            closed_by_ms: None,
            unreconciled: None,
            is_satisfied: false,
        }
    }
}

impl Judge {
    pub fn probe(&mut self, world: &mut World, meters: &mut Meters, node: usize, acknowledged: u64) {
        let round = meters.tell(world, node, |meter, now| meter.begin_round(now));
        self.probes.extend(round.map(|round| (node, (round, acknowledged))));
    }

    pub fn forget(&mut self, node: usize) {
        self.probes.remove(&node);
    }

    pub fn reconcile(&mut self, world: &mut World, meters: &mut Meters, node: usize, fix: bool) {
        let (request, sender) = (Reconcile { fix, ..Reconcile::default() }, self.reports.0.clone());
        meters.tell(world, node, |meter, _| {
            meter.handle_reconcile(request, move |report| _ = sender.send((node, report)))
        });
    }

    /// Plays a webhook that takes what `node` has waiting.
    pub fn deliver_alerts(&mut self, world: &mut World, meters: &mut Meters, node: usize) {
        let alerts = meters.view(world, node).map(|view| view.undelivered(&[], usize::MAX).items).unwrap_or_default();
        meters.tell(world, node, |meter, _| alerts.into_iter().for_each(|alert| meter.handle_delivered(alert)));
    }

    /// Judges the probes that have completed, and the reports that have come.
    pub fn watch(&mut self, world: &mut World, meters: &Meters, tally: &mut Tally) {
        let mut failure = None;
        self.probes.retain(|&node, &mut (round, acknowledged)| {
            let Some(view) = meters.view(world, node).filter(|view| view.missing(round).is_empty()) else {
                return true;
            };
            // A node cannot answer for a member of whose joining it has not heard.
            if world.log.charter().present().all(|member| view.charter.members.contains_key(&member.identity.id)) {
                let judged = tally.counted(world, &view, acknowledged).and_then(|_| tally.stated(world, &view));
                failure =
                    judged.err().map(|why| format!("n{node} calls its usage complete, and {why}")).or(failure.take());
            }
            false
        });
        for (node, report) in self.reports.1.try_iter() {
            // A statement may be waiting for its next version.
            let difference = report.differences.iter().find(|difference| difference.store != Store::Statements);
            failure = difference.map(|difference| format!("reconcile at n{node} finds {difference:?}")).or(failure);
            if let Some(unreconciled) = self.unreconciled.as_mut().filter(|_| report == Report::default()) {
                unreconciled.remove(&node);
            }
        }
        failure.into_iter().for_each(|failure| world.fail(failure));
    }

    pub fn disagreement(&mut self, world: &mut World, meters: &mut Meters, tally: &mut Tally) -> Option<String> {
        let members: Vec<usize> =
            world.places().filter(|node| world.is_member(*node) && !world.hosts[*node].destroyed).collect();
        self.is_satisfied |=
            self.unreconciled.as_ref().is_some_and(|left| members.iter().all(|node| !left.contains(node)));
        if !self.is_satisfied && world.time() >= self.next_judgement {
            let closed_by_ms = *self.closed_by_ms.get_or_insert(true_ms(world) - GRACE_MS / 2);
            if members.iter().any(|node| meters.view(world, *node).is_none()) {
                return Some("a meter is down or busy".to_owned());
            }
            self.next_judgement = world.time() + JUDGE_EVERY;
            match compare(world, meters, tally, &members, closed_by_ms) {
                Ok(()) => {
                    self.complaint = "reconcile has not passed at every node".to_owned();
                    let left = self.unreconciled.get_or_insert_with(|| members.iter().copied().collect()).clone();
                    left.into_iter().for_each(|node| self.reconcile(world, meters, node, false));
                }
                Err(complaint) => {
                    self.complaint = complaint;
                    world.log.leader().into_iter().for_each(|leader| self.deliver_alerts(world, meters, leader));
                }
            }
        }
        (!self.is_satisfied).then(|| self.complaint.clone())
    }
}

fn compare(
    world: &World,
    meters: &Meters,
    tally: &mut Tally,
    members: &[usize],
    closed_by_ms: i64,
) -> Result<(), String> {
    let mut agreed = None;
    for &node in members {
        let view = meters.view(world, node).ok_or("a meter is down")?;
        let at_node = |why| format!("at n{node}, {why}");
        if !view.missing(view.recent_round()).is_empty() {
            return Err(at_node("events are missing".to_owned()));
        }
        let counted = tally.counted(world, &view, u64::MAX).map_err(at_node)?;
        if *agreed.get_or_insert_with(|| counted.clone()) != counted {
            return Err(at_node(format!("the lines are {counted:?}, not {agreed:?}")));
        }
        let totals = tally.totals(&counted);
        compare_statements(world, &view, tally, &totals, closed_by_ms).map_err(at_node)?;
        tally.wrong_alert(&view, &totals).map_or(Ok(()), Err).map_err(at_node)?;
    }
    compare_ledgers(world, members, &tally.totals(&agreed.unwrap_or_default()))
}

fn compare_statements(
    world: &World,
    view: &View<'_>,
    tally: &mut Tally,
    totals: &BTreeMap<Counter, Total>,
    closed_by_ms: i64,
) -> Result<(), String> {
    let stated = tally.stated(world, view)?;
    for (counter, total) in totals.iter().filter(|(_, total)| total.end_ms <= closed_by_ms) {
        let statement = stated.get(counter);
        if statement.map_or(0, |statement| statement.used) != total.used {
            return Err(format!("{counter:?} has {total:?} and the statement {statement:?}"));
        }
    }
    let stray = stated
        .iter()
        .find(|(counter, statement)| statement.terms.name == super::RESOURCE && !totals.contains_key(counter));
    stray.map_or(Ok(()), |(_, statement)| Err(format!("nothing was used of {statement:?}")))
}

/// The ledgers together hold each request once. What a lost node held is judged by `reconcile` alone.
fn compare_ledgers(world: &World, members: &[usize], totals: &BTreeMap<Counter, Total>) -> Result<(), String> {
    for ((limit, window, key), total) in totals.iter().filter(|_| !has_lost_a_node(world)) {
        let spent = |node: &usize| {
            Ledger::spent(&**world.hosts[*node].limiter()?, world.now(*node), *limit, key, Some(*window))
        };
        if let Some(spent) =
            members.iter().map(spent).sum::<Option<i64>>().filter(|spent| i128::from(*spent) != total.charged)
        {
            return Err(format!("the ledgers hold {spent} of {key:?} in window {window}, and the tally {total:?}"));
        }
    }
    Ok(())
}
