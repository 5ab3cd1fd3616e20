//! What a caller asks, and what it is told.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use smol_str::SmolStr;

use crate::limit::Kind;
use crate::reservation::Reservation;
use crate::{Span, Time};

pub const MAX_LABELS: usize = 64;
pub const MAX_LABEL_BYTES: usize = 4_096;
/// Resources, or Envoy descriptors, in one request.
pub const MAX_CHARGES: usize = 64;
/// The longest that any request waits.
pub const MAX_WAIT: Span = Span::from_secs(300);

/// Charges that are made together or not at all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request<'a> {
    pub charges: &'a [Charge<'a>],
    /// Shortens the limits' own `max_wait`.
    pub max_wait: Option<Span>,
    /// A repeat with the same id and labels gets the first answer, and charges nothing.
    pub request_id: Option<&'a str>,
    /// Makes it a reservation, which expires after this long. It needs a `request_id`.
    pub reserve_for: Option<Span>,
    pub config_version: Option<u64>,
    /// Envoy's reading: an unknown resource, or a limit whose `per` label is missing, does not apply.
    pub lenient: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Charge<'a> {
    pub resource: &'a str,
    pub labels: &'a [(&'a str, &'a str)],
    pub amount: u64,
}

impl Request<'_> {
    /// The longest that the caller will wait.
    pub(crate) fn patience(&self) -> Span {
        self.max_wait.unwrap_or(MAX_WAIT).min(MAX_WAIT)
    }
}

impl<'a> Charge<'a> {
    #[inline]
    pub fn label(&self, name: &str) -> Option<&'a str> {
        self.labels.iter().find(|(label, _)| *label == name).map(|(_, value)| *value)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Decision {
    pub refusal: Option<Refusal>,
    /// Allowed only because a limit says `over = "degrade"`.
    pub degraded: bool,
    /// The earliest time that this node can stand behind; `None` when unknown.
    pub retry_after: Option<Span>,
    pub config_version: u64,
    pub limits: SmallVec<[LimitStatus; 2]>,
    /// When the tokens were taken, on the deciding node's clock.
    pub decided_at: Time,
    /// Whether the request waited for another node, or in a queue.
    pub waited: bool,
    /// The answer that its `request_id` was first given; nothing was charged now.
    pub is_repeat: bool,
    /// What an admitted reservation has made, as it now stands.
    pub reservation: Option<Box<Reservation>>,
}

/// Where one matching limit stands after the decision.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitStatus {
    /// The position, in the request, of the charge that it matched.
    pub charge: u8,
    pub name: SmolStr,
    pub kind: Kind,
    /// The burst of a rate, or the whole of a stock.
    pub limit: u64,
    /// An estimate for the whole mesh, exact for a key used at one node.
    pub remaining: u64,
    /// The policy: `quota` in each `window`. Allocations and concurrency have no window.
    pub quota: u64,
    pub window: Option<Span>,
    /// When more becomes available, if this node knows.
    pub reset: Option<Span>,
    /// Set on the limits that refused.
    pub refusal: Option<Refusal>,
}

/// Why a request is refused. Where limits disagree, the latest in this list is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Refusal {
    /// The node is starting or stopping, or cannot keep up with its disk; or the units are held out of reach.
    ShareUnreachable,
    /// A `stop` limit, at a node whose lease has ended.
    NoLease,
    /// A new key, past the limit's `max_keys`; or a new reservation at a node that has no room for it.
    TooManyKeys,
    OverLimit,
    /// More than the whole limit.
    NeverFits,
}

/// A request that cannot be judged. Nothing is charged.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Invalid {
    #[error("no limit names the resource {0:?}")]
    UnknownResource(String),
    #[error("the limit {limit:?} counts per {label:?}, and the request has no such label")]
    MissingLabel { limit: String, label: String },
    #[error("config_version is {asked}, but the active version is {active}")]
    ConfigVersion { asked: u64, active: u64 },
    #[error("this request_id has been used already, with other amounts")]
    ReusedId,
    #[error("{field}: {problem}")]
    Field { field: String, problem: String },
}

/// Receives a decision that had to wait for a peer or the disk. It only hands the decision on.
pub type Reply = Box<dyn FnOnce(Result<Decision, Invalid>) + Send>;

impl Invalid {
    pub fn field(field: &str, problem: impl Into<String>) -> Invalid {
        Invalid::Field { field: field.to_owned(), problem: problem.into() }
    }
}

impl Decision {
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.refusal.is_none()
    }
}

impl Refusal {
    pub fn as_str(self) -> &'static str {
        match self {
            Refusal::ShareUnreachable => "share_unreachable",
            Refusal::NoLease => "no_lease",
            Refusal::TooManyKeys => "too_many_keys",
            Refusal::OverLimit => "over_limit",
            Refusal::NeverFits => "never_fits",
        }
    }
}
