//! Usage events and the audit trail: an append-only log from each writer, merged by union.

mod audit;
mod event;
mod keys;
mod recorder;

pub use audit::Audit;
pub use event::{Counter, Event, EventKind, Outcome};
pub use recorder::Recorder;
