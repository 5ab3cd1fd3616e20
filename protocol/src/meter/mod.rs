//! Usage events and the audit trail: an append-only log from each writer, merged by union.
//!
//! The ledger writes to the [`Recorder`]'s inbox. The [`Meter`] moves that, and posted events, into
//! this node's logs, copies the other nodes' logs, and derives an index from them all. Only the
//! logs are facts: the index can be thrown away and built again.

mod audit;
mod billing;
mod cloudevents;
mod decisions;
mod event;
mod export;
mod index;
mod intake;
mod keys;
mod ledger;
mod log;
mod machine;
mod peers;
mod reconcile;
mod recorder;
mod retention;
mod table;
#[cfg(test)]
mod tests;
mod usage;
mod verify;
mod view;

pub use audit::{Audit, AuditQuery, Audited, MAX_AUDIT_TEXT_BYTES};
pub use billing::{Alert, Entry, Page, Statement, StatementQuery, Terms};
pub use cloudevents::{BadEvent, MAX_BATCH_EVENTS, parse_cloudevents};
pub use decisions::Decisions;
pub use event::{Counter, Event, EventKind, Outcome};
pub use export::Exported;
pub use intake::{Ingested, NotStored};
pub use keys::is_left_out_of_backups;
pub(crate) use log::digest;
pub use log::{Cursor, Stream};
pub use machine::Meter;
pub use peers::{Message, Round};
pub use reconcile::{Billed, Difference, MAX_BILLED_ROWS, Reconcile, Report, Store};
pub use recorder::Recorder;
pub use usage::{Row, Step, TooManyRows, Usage, UsageQuery, UsageScan};
pub use verify::{Chain, Verifier};
pub use view::View;

use crate::charter::Charter;
use crate::disk::Disk;
use crate::journal::Writes;
use crate::{Key, LimitId, NodeId, Now, Span};

const DAY_MS: i64 = 86_400_000;

#[derive(Clone, Debug)]
pub struct Config {
    pub id: NodeId,
    /// How long an event's id is remembered, and its raw form kept.
    pub retention_ms: i64,
    /// How long after its end a window stays open.
    pub grace_ms: i64,
    /// How often checks are rolled up and peers are told what this node has.
    pub interval: Span,
    /// How much of the index gathers in memory before it is written. Every slice of work is sized from it.
    pub buffer_bytes: usize,
}

/// What the meter reads at each call.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub now: Now,
    pub disk: &'a dyn Disk,
    pub charter: &'a Charter,
    pub ledger: &'a dyn Ledger,
}

/// What the meter needs of this node's admission ledger. It changes it only to refund a request that was
/// charged twice, and when `reconcile` is told to.
pub trait Ledger {
    fn recorder(&self) -> &Recorder;

    /// Adds `delta` to what is used of each counter that is still kept, and calls `also` in the same append.
    /// False, with neither done, if the node is stopping. A refund is then still owed in its next run.
    fn amend(&self, now: Now, counters: &[Counter], delta: i64, also: &mut dyn FnMut(&mut Writes<'_>)) -> bool;

    /// What is used here, without open reservations; `None` if that window is not kept.
    fn spent(&self, now: Now, limit: LimitId, key: &Key, window: Option<i64>) -> Option<i64>;

    /// A page of the limit's live keys, each with its current window, and the cursor of the next.
    fn keys(&self, now: Now, limit: LimitId, cursor: u64, count: usize) -> (Vec<(Key, Option<i64>)>, Option<u64>);

    /// Requests allowed and refused since the node started.
    fn decisions(&self, limit: LimitId) -> (u64, u64);
}

#[derive(Debug)]
pub enum Output {
    /// Already ordered after the writes that it needs.
    Send { to: NodeId, message: Message },
    /// Stop the node, and say this.
    Halt(String),
}

impl Config {
    pub fn new(id: NodeId) -> Config {
        Config {
            id,
            retention_ms: 90 * DAY_MS,
            grace_ms: 3_600_000,
            interval: Span::from_secs(1),
            buffer_bytes: 8 << 20,
        }
    }

    /// How far an event's time may be ahead of the clock, and a clock may step back, with no effect on totals.
    fn slack_ms(&self) -> i64 {
        self.retention_ms.min(DAY_MS)
    }

    /// Entries or events in one slice of background work: a millisecond or two.
    fn slice(&self) -> usize {
        (self.buffer_bytes / 2_048).max(8)
    }

    /// The disk reads and caches some dozens of neighbours with each block, so they are kept small.
    fn block_bytes(&self) -> usize {
        (self.buffer_bytes / 8).min(4_096)
    }
}
