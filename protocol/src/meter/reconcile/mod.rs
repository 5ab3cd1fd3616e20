//! Replays the log into a second index, and compares every other store with that.

mod billed;
mod ledger;
mod stores;

use std::mem::take;

use billed::BilledCheck;
pub use billed::{Billed, MAX_BILLED_ROWS};
use ledger::LedgerCheck;
use serde::Serialize;

use super::index::{Checkpoint, Index};
use super::table::Bytes;
use super::{Audit, Event, Ledger, Round, Stream, Verifier, View};

/// Differences that a report lists. It counts them all.
const MAX_LISTED: usize = 1_000;

#[derive(Clone, Debug, Default)]
pub struct Reconcile {
    pub fix: bool,
    /// For the audit trail.
    pub actor: String,
    pub reason: Option<String>,
    /// What a billing system holds.
    pub billed: Vec<Billed>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Store {
    Log,
    Aggregates,
    Statements,
    Ledger,
    Billing,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    pub store: Store,
    pub what: String,
    /// What the log adds up to, and what the store holds.
    pub expected: i128,
    pub found: i128,
    /// What was done about it.
    pub fix: Option<&'static str>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    pub differences: Vec<Difference>,
    /// How many there are, listed or not, and how many of them were fixed.
    pub found: u64,
    pub fixed: u64,
    /// Counters of the ledger that changed while they were being compared, and so were not.
    pub busy_counters: u64,
    /// The members whose latest events may not have been here.
    pub missing_nodes: Vec<String>,
}

/// The report so far, and what is to be written.
struct Findings {
    request: Reconcile,
    report: Report,
    events: Vec<Event>,
    audits: Vec<Audit>,
}

enum Phase {
    Begin,
    Verify(Verifier),
    Aggregates(Bytes),
    Statements(Bytes),
    Ledger(LedgerCheck),
    Billing(BilledCheck),
    Done,
}

pub(super) struct Reconciler {
    phase: Phase,
    findings: Findings,
    /// The latest round that it asked for, unless it needs a new one.
    round: Option<Round>,
    replay: Option<Index>,
    reply: Box<dyn FnOnce(Report) + Send>,
}

impl Findings {
    /// Lists a difference, with its `fix` if fixes were asked for. It says whether they were.
    fn note(&mut self, store: Store, what: String, (expected, found): (i128, i128), fix: Option<&'static str>) -> bool {
        let fix = fix.filter(|_| self.request.fix);
        self.report.found += 1;
        self.report.fixed += u64::from(fix.is_some());
        if self.report.differences.len() < MAX_LISTED {
            self.report.differences.push(Difference { store, what, expected, found, fix });
        }
        fix.is_some()
    }

    /// Nothing is brought into line with a log that is itself damaged.
    fn note_damage(&mut self, what: String) {
        self.request.fix = false;
        self.note(Store::Log, what, (0, 0), None);
    }

    fn audit(&self, view: &View<'_>, action: &str, before: impl ToString, after: impl ToString) -> Audit {
        Audit {
            time_ms: view.now.wall_ms,
            actor: self.request.actor.clone(),
            action: action.to_owned(),
            reason: self.request.reason.clone().or_else(|| Some("reconcile found a difference".to_owned())),
            before: Some(before.to_string()),
            after: Some(after.to_string()),
            ..Audit::default()
        }
    }
}

impl Reconciler {
    pub fn new(request: Reconcile, reply: Box<dyn FnOnce(Report) + Send>) -> Reconciler {
        let findings = Findings { request, report: Report::default(), events: Vec::new(), audits: Vec::new() };
        Reconciler { phase: Phase::Begin, findings, round: None, replay: None, reply }
    }

    pub fn needs_round(&self) -> bool {
        self.round.is_none()
    }

    pub fn wait_for(&mut self, round: Round) {
        self.round = Some(round);
    }

    pub fn replay(&mut self) -> Option<&mut Index> {
        self.replay.as_mut()
    }

    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    pub fn answer(self) {
        (self.reply)(self.findings.report);
    }

    /// The index that is to replace the live one, and the records that are to be appended.
    pub fn take_fixes(&mut self) -> (Option<Index>, Vec<Event>, Vec<Audit>) {
        let is_done = self.is_done();
        let rebuilt = self.replay.take_if(|_| is_done).filter(|_| self.findings.request.fix);
        (rebuilt, take(&mut self.findings.events), take(&mut self.findings.audits))
    }

    /// For its own inbox to be sealed and, at first and for a few intervals, for the other members' events.
    pub fn is_waiting(&self, live: &View<'_>) -> bool {
        self.round.is_some_and(|round| {
            let is_sealed = live.peers.complete(live.config.id).is_some_and(|sealed| sealed.round >= round);
            let is_gathering = matches!(self.phase, Phase::Begin) && live.recent_round() < round;
            !is_sealed || (is_gathering && live.is_worth_waiting(round))
        })
    }

    /// Does a slice of the work.
    pub fn advance(&mut self, live: View<'_>, ledger: &dyn Ledger) {
        let Some(round) = self.round.filter(|_| !self.is_done() && !self.is_waiting(&live)) else { return };
        let replay = self.replay.get_or_insert_with(|| Index::open(live.config.id, live.disk, &Checkpoint::default()));
        replay.catch_up(live.disk, live.logs, live.config.slice() * 4);
        if !replay.is_current(live.logs) {
            return;
        }
        let (view, findings) = (View { index: replay, ..live }, &mut self.findings);
        let next = match &mut self.phase {
            Phase::Begin => {
                findings.report.missing_nodes = live.missing(round).iter().map(|m| m.identity.name.clone()).collect();
                Some(Phase::Verify(Verifier::new(&live, &[Stream::Billing, Stream::Audit])))
            }
            Phase::Verify(verifier) => verifier.advance(&live).map(|chains| {
                stores::note_damage(&view, &chains, findings);
                Phase::Aggregates(Bytes::new())
            }),
            Phase::Aggregates(from) => {
                stores::compare_aggregates(&view, &live, from, findings).then(|| Phase::Statements(Bytes::new()))
            }
            Phase::Statements(from) => {
                stores::compare_statements(&view, from, findings).then(|| Phase::Ledger(LedgerCheck::default()))
            }
            Phase::Ledger(check) => {
                let is_done = check.advance(&view, ledger, findings, &mut self.round);
                is_done.then(|| Phase::Billing(BilledCheck::new(take(&mut findings.request.billed))))
            }
            Phase::Billing(check) => check.advance(&view, findings).then_some(Phase::Done),
            Phase::Done => None,
        };
        if let Some(next) = next {
            self.phase = next;
        }
    }
}
