//! The identifiers that nodes exchange and store.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The random id of a data directory. A replaced disk is a new node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// One set of counters. A limit keeps its id through every change but an explicit reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LimitId(pub u32);

/// A leader's term of office.
pub type Epoch = u64;

/// A position in the mesh's log.
pub type Index = u64;

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
