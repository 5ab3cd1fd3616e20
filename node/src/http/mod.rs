//! The HTTP interface: listeners, checks, and the parts that every route shares.

mod extract;
mod problem;

pub use extract::{Json, MAX_BODY_BYTES, Path, Query, parse_json, read_body};
pub use problem::Problem;
