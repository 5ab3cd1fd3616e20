//! Numbered transfers between two nodes: each is taken in once, in order, and kept until acknowledged.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::message::{LaneBatch, Transfer, batch_length};
use crate::{Index, Span, Time};

/// Transfers on the wire at once, and so the most that a receiver keeps out of order.
const WINDOW: usize = 16_384;

/// Past this many unacknowledged transfers, the peer is given nothing more that can wait.
const MAX_BACKLOG: usize = 4 * WINDOW;

/// Everything behind a lost transfer waits for it, so backing off stops here.
const MAX_RESEND_WAIT: Span = Span::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Lane {
    /// The number of the first transfer in `unacknowledged`.
    pub first: u64,
    pub unacknowledged: VecDeque<Transfer>,
    /// How many of those are on the wire.
    pub sent: usize,
    pub resend_at: Option<Time>,
    /// Resends in a row, which back off.
    resends: u32,
    pub received: u64,
    early: BTreeMap<u64, Transfer>,
    pub owes_acknowledgement: bool,
}

impl Lane {
    pub fn resuming(first: u64, received: u64) -> Lane {
        Lane { first, received, ..Lane::default() }
    }

    pub fn end(&self) -> u64 {
        self.first + self.unacknowledged.len() as u64
    }

    pub fn is_backlogged(&self) -> bool {
        self.unacknowledged.len() >= MAX_BACKLOG
    }

    /// Takes in a batch, and gives the numbers that it acknowledges for the first time.
    pub fn handle(&mut self, batch: LaneBatch) -> Range<u64> {
        self.owes_acknowledgement |= !batch.transfers.is_empty();
        let wanted = self.received..self.received + WINDOW as u64;
        let numbered = batch
            .transfers
            .into_iter()
            .enumerate()
            .map(|(offset, transfer)| (batch.first.saturating_add(offset as u64), transfer));
        self.early.extend(numbered.filter(|(number, _)| wanted.contains(number)));
        let done = self.first..batch.acknowledged.clamp(self.first, self.end());
        if !done.is_empty() {
            let count = (done.end - done.start) as usize;
            self.unacknowledged.drain(..count);
            (self.first, self.sent, self.resend_at, self.resends) =
                (done.end, self.sent.saturating_sub(count), None, 0);
        }
        done
    }

    /// The next transfer in order, unless it needs a later log entry than `applied`.
    pub fn take(&mut self, applied: Index) -> Option<Transfer> {
        let next =
            self.early.first_entry().filter(|next| *next.key() == self.received && next.get().version <= applied)?;
        self.received += 1;
        self.owes_acknowledgement = true;
        Some(next.remove())
    }

    /// Starts again from the first unacknowledged transfer if the acknowledgement is overdue.
    pub fn watch(&mut self, now: Time, patience: Span) {
        if self.resend_at.is_some_and(|at| at <= now) {
            (self.sent, self.resend_at, self.resends) = (0, None, (self.resends + 1).min(2));
        }
        if self.sent > 0 && self.resend_at.is_none() {
            self.resend_at = Some(now + patience.scaled(1 << self.resends, 1).min(MAX_RESEND_WAIT));
        }
    }

    pub fn has_news(&self) -> bool {
        self.owes_acknowledgement || self.sent < self.unacknowledged.len().min(WINDOW)
    }

    pub fn poll(&mut self) -> LaneBatch {
        let unsent = self.unacknowledged.range(self.sent..self.unacknowledged.len().min(WINDOW));
        let count = batch_length(unsent.clone().map(|transfer| transfer.cargo.weight()));
        let batch = LaneBatch {
            acknowledged: self.received,
            first: self.first + self.sent as u64,
            transfers: unsent.take(count).cloned().collect(),
        };
        (self.sent, self.owes_acknowledgement) = (self.sent + count, false);
        batch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mesh::message::Cargo;

    #[test]
    fn transfers_arrive_once_and_in_order_through_loss_repeats_and_reordering() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut lanes, mut wire, mut taken) = ([Lane::default(), Lane::default()], Vec::new(), Vec::new());
        for step in 0..4_000 {
            if step < 200 {
                lanes[0]
                    .unacknowledged
                    .push_back(Transfer { version: step, cargo: Cargo::Donated { handover: 0, generation: 0 } });
            }
            for (from, lane) in lanes.iter_mut().enumerate() {
                lane.watch(Time(step), Span(10));
                if lane.has_news() {
                    wire.extend(std::iter::repeat_n((1 - from, lane.poll()), random.usize(0..3)));
                }
            }
            if !wire.is_empty() {
                let (to, batch) = wire.swap_remove(random.usize(..wire.len()));
                lanes[to].handle(batch);
            }
            taken.extend(std::iter::from_fn(|| lanes[1].take(Index::MAX)).map(|transfer| transfer.version));
        }
        assert_eq!(taken, (0..200).collect::<Vec<_>>());
        assert!(lanes[0].unacknowledged.is_empty());
    }
}
