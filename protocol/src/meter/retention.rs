//! Old events lose their ids and are rolled up where they lie, so the log still adds up to the same totals.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::index::{Claim, Role};
use super::keys::Staged;
use super::log::{Block, Body, LogId, Stream};
use super::{Event, EventKind, View};
use crate::NodeId;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Retention {
    /// The index's checkpoint holds every rival of an event whose id stood only until before this.
    horizon_ms: i64,
    /// The horizon up to which all blocks have been folded.
    folded_ms: i64,
    folded: BTreeMap<NodeId, u64>,
    /// Claims that ended before this are needed by no block that is still to be folded.
    pub forget_ms: i64,
    /// Just after the latest event whose id may have been forgotten.
    pub floor_ms: i64,
}

impl Retention {
    /// Whether a checkpoint is worth making only to move the horizon.
    pub fn is_stale(&self, view: &View<'_>) -> bool {
        view.complete_ms().is_some_and(|now_ms| now_ms.saturating_sub(self.horizon_ms) > 2 * view.config.slack_ms())
    }

    pub fn checkpointed(&mut self, view: &View<'_>) {
        self.horizon_ms =
            view.complete_ms().map_or(self.horizon_ms, |now_ms| now_ms.saturating_sub(view.config.slack_ms()));
    }

    /// Folds a slice of the blocks that are past the horizon, and says whether there may be more.
    pub fn advance(&mut self, view: &View<'_>, staged: &mut Staged) -> bool {
        if self.folded_ms == self.horizon_ms {
            return false;
        }
        let (mut left, mut oldest_raw_ms) = (view.config.slice(), self.horizon_ms);
        for (log, head) in view.logs.of_stream(Stream::Usage) {
            for number in self.folded.get(&log.writer).copied().unwrap_or(0)..head.blocks {
                if left == 0 {
                    return true;
                }
                if let Some(block) = view.logs.read(view.disk, log, number) {
                    if !self.fold(view, staged, log, number, &block) {
                        oldest_raw_ms = oldest_raw_ms.min(block.written_ms);
                        break;
                    }
                    left = left.saturating_sub(block.weight());
                }
                self.folded.insert(log.writer, number + 1);
            }
        }
        (self.folded_ms, self.forget_ms) = (self.horizon_ms, oldest_raw_ms.saturating_sub(view.config.slack_ms()));
        false
    }

    /// An event that has a rival stays as it is, since a node that reads the log afresh may get the two from
    /// different copies. So does a refund, which must match its duplicate.
    fn fold(&mut self, view: &View<'_>, staged: &mut Staged, log: LogId, number: u64, block: &Block) -> bool {
        let Body::Events { until_ms, ref events } = block.body else { return true };
        if until_ms >= self.horizon_ms {
            return false;
        }
        let (mut kept, mut places) = (Vec::<Event>::new(), BTreeMap::<Vec<u8>, usize>::new());
        for (position, event) in events.iter().enumerate() {
            let written_ms = block.written_ms;
            let at = Claim { role: Role::Bar, written_ms, writer: log.writer, block: number, position, until_ms };
            if event.kind == EventKind::Posted {
                self.floor_ms = self.floor_ms.max(event.time_ms.saturating_add(1));
            }
            if event.amount < 0 || view.index.is_contested(view.disk, &event.identities(), at) {
                kept.push(event.clone());
            } else if !places.get(&event.likeness()).is_some_and(|&place| kept[place].absorb(event)) {
                places.insert(event.likeness(), kept.len());
                kept.push(Event { id: None, source: None, reservation: None, ..event.clone() });
            }
        }
        if kept != *events {
            staged.put(log.key(number), &Block { body: Body::Events { until_ms, events: kept }, ..*block });
        }
        true
    }
}
