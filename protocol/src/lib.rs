//! Every decision that a quotamesh node makes, with no socket, file, task, clock or unseeded randomness.
//!
//! The node and the simulator drive the same code. `docs/architecture.md` is the map, and
//! `docs/guarantees.md` holds the safety argument.

pub mod catalog;
pub mod charter;
pub mod codec;
pub mod disk;
mod ids;
pub mod journal;
mod key;
pub mod limit;
pub mod limiter;
pub mod mesh;
pub mod meter;
pub mod request;
pub mod reservation;
pub mod signing;
mod time;
pub mod units;

pub use ids::{Epoch, Index, LimitId, NodeId};
pub use key::Key;
pub use time::{Now, Span, Time};
