//! The HTTP interface: listeners, checks, and the parts that every route shares.

mod answer;
pub(crate) mod checks;
mod draft;
mod extract;
mod fields;
#[cfg(test)]
pub(crate) mod fixture;
pub(crate) mod forward_auth;
pub(crate) mod headers;
mod lean;
mod listener;
mod mapping;
mod ports;
mod problem;
mod public;
mod request;
#[cfg(test)]
mod tests;
mod tls;

pub use answer::{Answer, Standing, respond};
pub(crate) use answer::{end_answer, write_decision};
pub(crate) use draft::Draft;
pub use extract::{Json, MAX_BODY_BYTES, Path, Query, parse_json, read_body};
pub use fields::Fields;
pub use headers::add_rate_headers;
pub(crate) use listener::Handler;
pub(crate) use ports::Ports;
pub use ports::{ListenOptions, TlsPort};
pub(crate) use problem::with_problem_fallbacks;
pub use problem::{PROBLEM_MEDIA_TYPE, Problem};
pub(crate) use public::Post;
pub use request::CheckBody;
pub(crate) use request::Pairs;

/// Tells a proxy's upstream that a request was allowed only by `over = "degrade"`.
pub(crate) const DEGRADED: &str = "quotamesh-degraded";
