//! The limits as people write, edit and approve them, on their way to the log.
//!
//! Any node writes *drafts* into an Automerge document, one value for each limit. The leader reads the
//! merged document against the charter, and logs the drafts that nothing contradicts as the next version.
//! Only the charter says what is active, so a node whose document lags can delay an edit but never undo one.

mod document;
mod draft;
mod edit;
mod file;
mod history;
mod increase;
mod lowering;
pub mod notation;
pub mod overrides;
mod quantity;
pub mod table;
#[cfg(test)]
mod tests;
pub mod worst_case;

pub use document::{Catalog, Gossip};
pub use draft::{Conflict, Draft, Review, Subject};
pub use edit::{Difference, Edit, Effect};
pub use file::{LimitsFile, MAX_FILE_BYTES};
pub use history::Version;
pub use increase::{Increase, Verdict};
pub use lowering::Lowering;
pub use quantity::{FieldError, QuantityFields, Scalar};
use serde::{Deserialize, Serialize};

use crate::charter::Entry;
use crate::meter::Audit;

/// Who made a change, when and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author {
    pub name: String,
    pub reason: Option<String>,
    pub time_ms: i64,
}

/// An entry for the log, and what the audit trail should say once it is logged.
#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    pub entry: Entry,
    pub audits: Vec<Audit>,
}

/// Why a change was not made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refused {
    /// The request is wrong whatever the catalog holds.
    #[error("{field}: {problem}")]
    Invalid { field: String, problem: String },
    /// It names a limit, version, conflict or request that does not exist.
    #[error("{0}")]
    Unknown(String),
    /// It contradicts the catalog as it stands.
    #[error("{0}")]
    Contradicts(String),
    /// Someone else must do it.
    #[error("{0}")]
    Forbidden(String),
    /// It needs a node that cannot be reached.
    #[error("{0}")]
    Unavailable(String),
}

impl Author {
    fn audit(&self, action: &str, limit: Option<&str>) -> Audit {
        Audit {
            time_ms: self.time_ms,
            actor: self.name.clone(),
            action: action.to_owned(),
            limit: limit.map(str::to_owned),
            reason: self.reason.clone(),
            ..Audit::default()
        }
    }
}

impl Refused {
    pub fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Refused {
        Refused::Invalid { field: field.into(), problem: problem.into() }
    }
}

impl From<FieldError> for Refused {
    fn from(error: FieldError) -> Refused {
        Refused::invalid(error.field, error.problem)
    }
}
