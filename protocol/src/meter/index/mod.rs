//! What the logs add up to: which events count, and the aggregates.
//!
//! The index is derived. A crash loses what was added since its last checkpoint, and the logs supply that again.

mod claims;
mod sums;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use claims::{Claim, Role};
use claims::{Claims, Identity};
use serde::{Deserialize, Serialize};
pub(super) use sums::{CounterId, Fields, Path, Section, Series, Sum, listing_of, split_minute, usage_of};

use super::billing::Terms;
use super::log::{Block, Body, LogId, Logs, Stream};
use super::table::{Bytes, Pen, RunInfo, Table};
use super::{Event, EventKind};
use crate::NodeId;
use crate::disk::Disk;

/// About what an event adds to the tables, so that a restart replays a bounded number even if they all add up.
const BYTES_PER_EVENT: usize = 128;

pub(super) struct Index {
    me: NodeId,
    applied: BTreeMap<LogId, u64>,
    /// `applied`, as of the last checkpoint.
    saved: BTreeMap<LogId, u64>,
    unsaved_events: usize,
    claims: Table<Claims>,
    pub sums: Table<Sum>,
    /// The earliest end of a window whose balance has changed, since the sweep last took this.
    pub first_end_ms: i64,
    /// Blocks that were missing or could not be decoded: how many, and the first.
    pub unreadable: Option<(u64, LogId, u64)>,
    /// Duplicates tend to come in the order of their originals.
    last_displaced: Option<((NodeId, u64), Arc<Block>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    applied: BTreeMap<LogId, u64>,
    claims: Vec<RunInfo>,
    sums: Vec<RunInfo>,
}

impl Index {
    pub fn open(me: NodeId, disk: &dyn Disk, checkpoint: &Checkpoint) -> Index {
        Index {
            me,
            applied: checkpoint.applied.clone(),
            saved: checkpoint.applied.clone(),
            unsaved_events: 0,
            claims: Table::open(disk, &checkpoint.claims),
            sums: Table::open(disk, &checkpoint.sums),
            first_end_ms: i64::MIN,
            unreadable: None,
            last_displaced: None,
        }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { applied: self.saved.clone(), claims: self.claims.runs(), sums: self.sums.runs() }
    }

    pub fn runs_in_use(&self) -> impl Iterator<Item = u64> {
        self.claims.runs_in_use().chain(self.sums.runs_in_use())
    }

    pub fn unsaved_bytes(&self) -> usize {
        (self.claims.recent_bytes() + self.sums.recent_bytes()).max(self.unsaved_events * BYTES_PER_EVENT)
    }

    /// Ends a step with a slice of merging and, if `save`, a checkpoint. It says whether there was any merging.
    pub fn maintain(&mut self, disk: &dyn Disk, pen: &mut Pen<'_>, save: bool) -> bool {
        let merged = self.claims.merge(disk, pen) | self.sums.merge(disk, pen);
        if save {
            self.claims.flush(pen);
            self.sums.flush(pen);
            (self.saved, self.unsaved_events) = (self.applied.clone(), 0);
        }
        merged
    }

    pub fn is_current(&self, logs: &Logs) -> bool {
        logs.heads.iter().all(|(log, head)| self.applied.get(log).is_some_and(|applied| *applied >= head.blocks))
    }

    /// Applies about `most` of the events that it has not had yet.
    pub fn catch_up(&mut self, disk: &dyn Disk, logs: &Logs, mut most: usize) {
        for (&log, head) in &logs.heads {
            let mut number = self.applied.get(&log).copied().unwrap_or(0);
            while number < head.blocks && most > 0 {
                let block = logs.read(disk, log, number);
                match &block {
                    Some(block) => self.apply(disk, logs, log.writer, number, block),
                    None => self.unreadable.get_or_insert((0, log, number)).0 += 1,
                }
                most = most.saturating_sub(block.map_or(1, |block| block.weight()));
                number += 1;
            }
            self.applied.insert(log, number);
        }
        self.last_displaced = None;
    }

    /// Whether another event claims any of these identities, were this one to make the claim `at`.
    pub fn is_contested(&self, disk: &dyn Disk, identities: &[(Identity, Role)], at: Claim) -> bool {
        identities.iter().any(|&(identity, role)| self.claims.get(disk, &identity).contest(&Claim { role, ..at }))
    }

    pub fn add(&mut self, path: Path, sum: Sum) {
        self.sums.add(path.0, sum);
    }

    fn apply(&mut self, disk: &dyn Disk, logs: &Logs, writer: NodeId, number: u64, block: &Block) {
        self.unsaved_events += block.weight();
        match &block.body {
            Body::Events { until_ms, events } => {
                let (written_ms, until_ms) = (block.written_ms, *until_ms);
                for (position, event) in events.iter().enumerate() {
                    self.add_ledger_change(writer, event);
                    let at = Claim { role: Role::Bar, written_ms, writer, block: number, position, until_ms };
                    self.judge(disk, logs, event, at);
                }
            }
            Body::Billing(records) => {
                self.first_end_ms = i64::MIN;
                records.iter().for_each(|record| record.apply(self));
            }
            Body::Audit(_) => {}
        }
    }

    /// Counts `event` unless a rival precedes it, and takes back the events that it precedes.
    fn judge(&mut self, disk: &dyn Disk, logs: &Logs, event: &Event, at: Claim) {
        let (mut counts, mut is_added) = (true, false);
        for (identity, role) in event.identities() {
            let (claim, effect) = (Claim { role, ..at }, if role == Role::Posted { event.effect() } else { 0 });
            let earlier = self.claims.get(disk, &identity);
            counts &= role == Role::Bar || !earlier.beat(&claim);
            let displaced = earlier.0.iter().filter(|(other, _)| other.role != Role::Bar && claim.beats(other));
            for (other, other_effect) in displaced.filter(|(other, _)| !earlier.beat(other)) {
                // A plain resend adds what it displaces, so the other's block need not be read.
                if role == Role::Posted && counts && !is_added && effect == *other_effect {
                    is_added = true;
                } else if let Some(loser) = self.event_of(disk, logs, other) {
                    self.add_usage(&loser, -1);
                    self.owe_refund(other.writer, &loser);
                }
            }
            self.claims.add(Bytes::from_slice(&identity), Claims([(claim, effect)].into()));
        }
        if !counts {
            self.owe_refund(at.writer, event);
        } else if !is_added {
            self.add_usage(event, 1);
        }
    }

    fn event_of(&mut self, disk: &dyn Disk, logs: &Logs, claim: &Claim) -> Option<Event> {
        let place = (claim.writer, claim.block);
        if self.last_displaced.as_ref().is_none_or(|(cached, _)| *cached != place) {
            let log = LogId { stream: Stream::Usage, writer: claim.writer };
            self.last_displaced = logs.read(disk, log, claim.block).map(|block| (place, block));
        }
        self.last_displaced.as_ref()?.1.events().get(claim.position).cloned()
    }

    fn add_usage(&mut self, event: &Event, sign: i128) {
        sums::usage_entries(event, sign, |path, sum| self.add(path, sum));
        let amount = i128::from(event.amount);
        let sum = match event.kind {
            EventKind::Adjustment if amount < 0 => Sum(0, -sign * amount),
            _ if event.kind == EventKind::Adjustment || event.is_billed() => Sum(sign * amount, 0),
            _ => return,
        };
        for counter in event.counters.iter().filter(|counter| counter.window.is_some()) {
            let terms = Terms::of(event, counter);
            // What is taken back may leave a balance with an earlier end than it had.
            self.first_end_ms = self.first_end_ms.min(if sign > 0 { terms.window.end_ms } else { i64::MIN });
            self.add(terms.path(&counter.id()), sum);
        }
    }

    /// A ledger holds what it was charged, whether or not the charge was a duplicate.
    fn add_ledger_change(&mut self, writer: NodeId, event: &Event) {
        for counter in &event.counters {
            let change = match event.kind {
                EventKind::Check | EventKind::Commit | EventKind::Adjustment | EventKind::Refund => event.amount.into(),
                EventKind::Release if counter.window.is_none() => -i128::from(event.amount),
                _ => continue,
            };
            if counter.window.is_none() {
                self.add(Section::Unstated.path().counter(&counter.id()), Sum(change, 0));
            }
            if writer == self.me {
                self.add(Section::Ledger.path().counter(&counter.id()), Sum(change, counter.overage.into()));
            }
        }
        if writer == self.me && event.kind == EventKind::Refund {
            self.add(Section::Refunds.path().record(event), Sum::MINUS_ONE);
        }
    }

    fn owe_refund(&mut self, writer: NodeId, duplicate: &Event) {
        if let Some(refund) = duplicate.refund().filter(|_| writer == self.me) {
            self.add(Section::Refunds.path().record(&refund), Sum::ONE);
        }
    }
}
