//! Messages between nodes.

use serde::{Deserialize, Serialize};

/// The most that one message, call or answer may hold.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Who a message is for. New services go last: the order is part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Service {
    Mesh,
    Raft,
    Membership,
    Catalog,
    Meter,
    Reservations,
    Inspect,
}

/// Why a call has no answer. Except for `TooLarge`, the peer may have acted on it all the same.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum CallError {
    #[error("the node cannot be reached")]
    Unreachable,
    #[error("the message is over {MAX_MESSAGE_BYTES} bytes")]
    TooLarge,
    #[error("the node's answer cannot be read")]
    Garbled,
}
