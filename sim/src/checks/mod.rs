//! The judges of rate limits. They stand outside the nodes, keep their own record, and use none of
//! the protocol's arithmetic.

mod chatter;
mod rates;
mod recovery;
mod reference;

pub use chatter::Chatter;
pub use rates::{RateChecker, Total};
pub use recovery::Recovery;
pub use reference::{Bound, Bucket};
