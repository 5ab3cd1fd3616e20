//! What is done once under a `request_id`: reservations, checks that carry one, and adjustments.
//!
//! A reservation is made by [`Limiter::check`](crate::limiter::Limiter::check) with
//! [`reserve_for`](crate::request::Request::reserve_for). Its record lives at the node that made it, beside the
//! counters that it holds, and other nodes forward to that one. Locks are taken in this order: the desk,
//! shards, the journal.

mod act;
mod adjust;
pub(crate) mod bequest;
pub(crate) mod call;
pub(crate) mod desk;
mod life;
mod list;
mod once;

use std::fmt;
use std::str::FromStr;

pub use adjust::{Adjusted, Adjustment, Change, MAX_REASON_BYTES};
pub use list::{Listing, MAX_PAGE, Search};
pub(crate) use once::Memo;
use serde::{Deserialize, Serialize};

use crate::limit::{Kind, Window};
use crate::request::Invalid;
use crate::{Key, LimitId, NodeId, Span};

pub const DEFAULT_TTL: Span = Span::from_secs(300);
pub const MAX_TTL: Span = Span::from_secs(30 * 86_400);
pub const MAX_REQUEST_ID_BYTES: usize = 256;

/// How long an id is remembered once its request holds nothing.
pub const RETENTION: Span = Span::from_secs(86_400);
/// The same for an expired reservation, which may yet be committed, and for an adjustment.
pub const LONG_RETENTION: Span = Span::from_secs(30 * 86_400);

/// Written as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReservationId {
    /// The node that made it.
    pub node: NodeId,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub id: ReservationId,
    pub request_id: String,
    pub state: State,
    pub labels: Vec<(String, String)>,
    pub lines: Vec<Line>,
    pub created_ms: i64,
    /// While it is open, it does not expire before this.
    pub expires_ms: i64,
    pub ttl: Span,
}

/// One resource of a reservation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Line {
    pub resource: String,
    pub reserved: u64,
    pub committed: Option<u64>,
    /// What an allocation still holds of the committed amount.
    pub held: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Open,
    Committed,
    Cancelled,
    Expired,
    /// Its allocations have been given back in full.
    Released,
}

/// One counter that a line was charged to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hold {
    pub line: u8,
    pub limit: LimitId,
    pub key: Key,
    pub window: Option<Window>,
    pub kind: Kind,
}

/// What can be done with a reservation. Each may be repeated.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Read,
    /// A resource that is not named is committed as reserved. Work that `failed` is billed all the same.
    Commit {
        amounts: Amounts,
        failed: bool,
    },
    Cancel,
    /// Keeps it open for this long from now, or for its own ttl. It never shortens a reservation.
    Extend(Option<Span>),
    /// A release of less than everything needs an id.
    Release {
        amounts: Amounts,
        request_id: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Amounts {
    All,
    /// Of the only resource that the action can mean.
    One(u64),
    Each(Vec<(String, u64)>),
}

/// Why an action or an adjustment was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Failed {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    Unknown(String),
    /// It contradicts the reservation's state.
    #[error("{0}")]
    Conflict(String),
    /// It may have been done or not, and is safe to repeat.
    #[error("{0}")]
    Unreachable(String),
}

/// Receives an outcome, from any thread. It only hands it on. One that is dropped means that the node has stopped.
pub type Done<T> = Box<dyn FnOnce(Result<T, Failed>) + Send>;

impl State {
    pub const ALL: [State; 5] = [State::Open, State::Committed, State::Cancelled, State::Expired, State::Released];

    pub fn as_str(self) -> &'static str {
        ["open", "committed", "cancelled", "expired", "released"][self as usize]
    }
}

impl Failed {
    pub fn no_reservation() -> Failed {
        Failed::Unknown("no reservation has this id, or it has been forgotten".to_owned())
    }

    fn not_a_member() -> Failed {
        Failed::Unreachable("this node has yet to join its mesh; try again, or at another".to_owned())
    }

    pub fn busy() -> Failed {
        Failed::Unreachable("the node is stopping, or has too many requests waiting; try again".to_owned())
    }
}

impl fmt::Display for ReservationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:016x}", self.node, self.number)
    }
}

impl FromStr for ReservationId {
    type Err = Failed;

    fn from_str(text: &str) -> Result<ReservationId, Failed> {
        let is_well_formed = text.len() == 32 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        let whole =
            u128::from_str_radix(text, 16).ok().filter(|_| is_well_formed).ok_or_else(Failed::no_reservation)?;
        Ok(ReservationId { node: NodeId((whole >> 64) as u64), number: whole as u64 })
    }
}

fn validate_id(request_id: &str) -> Result<(), Invalid> {
    match request_id.len() {
        1..=MAX_REQUEST_ID_BYTES => Ok(()),
        _ => Err(Invalid::field("request_id", format!("an id has 1 to {MAX_REQUEST_ID_BYTES} bytes"))),
    }
}

fn validate_ttl(ttl: Span) -> Result<(), Invalid> {
    match Span::ZERO < ttl && ttl <= MAX_TTL {
        true => Ok(()),
        false => Err(Invalid::field("ttl_ms", format!("a ttl is 1 to {} ms", MAX_TTL.millis_rounded_up()))),
    }
}
