//! The reports that wait for room on the link to one peer. However long they wait, a key has only one.

use std::collections::VecDeque;

use foldhash::fast::RandomState;
use hashbrown::HashMap;

use super::message::{Report, batch_length, weight_of};
use crate::limiter::Account;
use crate::limiter::demand::MAX_TRADED_KEYS;

#[derive(Debug, Default)]
pub(super) struct Outbox {
    waiting: VecDeque<Report>,
    /// Each waiting report's number, where the first has `taken`. Clients choose the keys, so the hash is secret; it is
    /// never iterated, so that changes no run.
    numbers: HashMap<Account, u64, RandomState>,
    taken: u64,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// A later report takes the earlier one's place in the queue.
    pub fn push(&mut self, report: Report) {
        if let Some(number) = self.numbers.get(&report.account) {
            let earlier = &mut self.waiting[(number - self.taken) as usize];
            *earlier = Report { wants_reply: report.wants_reply || earlier.wants_reply, ..report };
        } else if self.waiting.len() < MAX_TRADED_KEYS {
            self.numbers.insert(report.account.clone(), self.taken + self.waiting.len() as u64);
            self.waiting.push_back(report);
        }
    }

    pub fn take_batch(&mut self) -> Vec<Report> {
        let count = batch_length(self.waiting.iter().map(|report| weight_of(&report.account.key)));
        let batch: Vec<Report> = self.waiting.drain(..count).collect();
        self.taken += count as u64;
        match self.waiting.is_empty() {
            true => *self = Outbox::default(),
            false => batch.iter().for_each(|report| _ = self.numbers.remove(&report.account)),
        }
        batch
    }
}
