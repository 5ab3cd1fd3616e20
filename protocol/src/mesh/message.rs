//! What meshes say to each other. Any message may be lost, repeated or overtaken.

use std::mem::take;

use serde::{Deserialize, Serialize};

pub use super::calls::Call;
use crate::charter::Settled;
use crate::journal::Position;
use crate::limiter::reshape::Donation;
use crate::limiter::{Account, Gift};
use crate::reservation::bequest::Bequest;
use crate::units::{Parts, Tokens};
use crate::{Epoch, Index, NodeId, Span, Time};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    Lease(Box<Signed>),
    Exchange(Box<Exchange>),
    /// A request that another node decides, or the answer.
    Call(Box<Call>),
}

/// Signed, because it may come through a third node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signed {
    pub signer: NodeId,
    pub body: LeaseMessage,
    pub signature: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LeaseMessage {
    Renewal(Renewal),
    Grant(Grant),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Renewal {
    pub incarnation: u64,
    pub number: u64,
    pub settled: Settled,
    /// The handovers that the holder has whole on disk, each with its donor's generation.
    pub received: Vec<(u64, u64)>,
}

/// One lease for every key of every limit, counted from when the renewal that it echoes was sent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub holder: NodeId,
    pub incarnation: u64,
    pub number: u64,
    pub generation: u64,
    pub epoch: Epoch,
}

/// Everything that one node has for another at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    /// How many times the sender has started, and how many writes its disk held at the last start.
    pub incarnation: u64,
    pub started_at: Position,
    pub durable: Position,
    /// The receiver's latest incarnation that the sender knows: it has ended all sessions with earlier ones.
    pub to_incarnation: u64,
    /// The receiver's disk holds fewer writes than it once did.
    pub went_back: bool,
    /// Counts the sender's exchanges, so that stale flags and reports are told from fresh ones.
    pub number: u64,
    /// On the sender's clock, and compared only with its other exchanges.
    pub sent: Time,
    pub flags: Flags,
    pub pulse: Option<Pulse>,
    pub answer: Option<Answer>,
    /// Loans and returns, which die with their sessions.
    pub loans: LaneBatch,
    /// Stock, debts and handovers, which are on disk until acknowledged.
    pub ledger: LaneBatch,
    pub reports: Vec<Report>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flags {
    pub leaving: bool,
    pub has_lease: bool,
    /// The sender wants back all that it has lent: of `keep` limits, and of those that need a lease.
    pub recalling: [bool; 2],
}

/// A borrower's heartbeat for its two sessions, indexed like [`Flags::recalling`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    pub sent: Time,
    pub holds: [Option<Hold>; 2],
}

/// Asks for a session to go on, and declares all earlier ones over.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub session: u64,
    /// The borrower has had an answer, so it would not turn a loan away.
    pub is_open: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub pulse_sent: Time,
    pub terms: [Option<Term>; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Term {
    Lasts { session: u64, span: Span },
    Over { session: u64 },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LaneBatch {
    /// How many of the receiver's transfers the sender has taken in.
    pub acknowledged: u64,
    pub first: u64,
    pub transfers: Vec<Transfer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    /// The log entry that the receiver must have applied first.
    pub version: Index,
    pub cargo: Cargo,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cargo {
    /// `sent_at` is the last log entry that the sender had applied.
    Share {
        account: Account,
        leased: bool,
        session: u64,
        returning: bool,
        sent_at: Index,
        gift: Gift,
    },
    Units {
        account: Account,
        tokens: Tokens,
    },
    /// While the sender owes, the key admits nothing anywhere.
    Debt {
        account: Account,
        owing: bool,
    },
    /// Asks for a `Debt`; sent by one who heard of the debt from a donor.
    DoYouOwe {
        account: Account,
    },
    Donation {
        handover: u64,
        donation: Donation,
    },
    Donated {
        handover: u64,
        generation: u64,
    },
    /// A draining node's usage and reservations.
    Bequest(Bequest),
}

/// How one key stands at the sender, in tokens. It is advice: no bound depends on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub account: Account,
    pub standing: KeyStanding,
    /// Written-off stock that adjustments have recovered, which a node that joined since cannot know of.
    pub restored: Tokens,
    pub wants_reply: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyStanding {
    pub balance: f64,
    /// Room in a bucket, or stock used.
    pub spent: f64,
    pub rate: Parts,
    /// Tokens asked for each second, refused ones included.
    pub demand: f32,
    pub claim: Option<Claim>,
    /// It has lately refused a request, so it has a use for the little that it holds.
    pub is_refusing: bool,
}

/// Tokens that a node needs in one piece, and that its own refill will not soon bring.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub tokens: f64,
    /// False when the request has been refused, and may be tried again.
    pub is_waiting: bool,
    pub since_ms: i64,
}

impl Cargo {
    pub fn account(&self) -> Option<&Account> {
        match self {
            Cargo::Share { account, .. }
            | Cargo::Units { account, .. }
            | Cargo::Debt { account, .. }
            | Cargo::DoYouOwe { account } => Some(account),
            Cargo::Donation { .. } | Cargo::Donated { .. } | Cargo::Bequest(_) => None,
        }
    }

    /// Roughly its encoded size.
    pub(super) fn weight(&self) -> usize {
        match self {
            Cargo::Donation { donation, .. } => {
                64 + donation.listed.iter().map(|listed| weight_of(&listed.key)).sum::<usize>()
            }
            Cargo::Bequest(bequest) => bequest.bytes(),
            cargo => cargo.account().map_or(16, |account| weight_of(&account.key)),
        }
    }
}

/// A heavier exchange may be sent as bulk, behind others.
const MAX_HEARTBEAT_WEIGHT: usize = 16 << 10;

impl Exchange {
    /// Takes the transfers and reports, as the next exchange, if they would hold up a heartbeat.
    pub(super) fn split_off_bulk(&mut self) -> Option<Exchange> {
        if (self.pulse.is_none() && self.answer.is_none()) || self.weight() <= MAX_HEARTBEAT_WEIGHT {
            return None;
        }
        let (loans, ledger, reports) = (take(&mut self.loans), take(&mut self.ledger), take(&mut self.reports));
        Some(Exchange { number: self.number + 1, pulse: None, answer: None, loans, ledger, reports, ..*self })
    }

    pub(super) fn weight(&self) -> usize {
        let transfers = self.loans.transfers.iter().chain(&self.ledger.transfers);
        let reports = self.reports.iter().map(|report| weight_of(&report.account.key));
        transfers.map(|transfer| transfer.cargo.weight()).chain(reports).sum()
    }
}

/// No list in one exchange weighs much more than this, so that no message holds up the next for long.
pub(super) const MAX_BATCH_WEIGHT: usize = 64 << 10;

pub(super) fn weight_of(key: &crate::Key) -> usize {
    key.as_bytes().len() + 48
}

/// How many of the first items make one batch: at least one, if there is any.
pub(super) fn batch_length(weights: impl Iterator<Item = usize>) -> usize {
    weights
        .scan(0, |total, weight| (std::mem::replace(total, *total + weight) < MAX_BATCH_WEIGHT).then_some(()))
        .count()
}
