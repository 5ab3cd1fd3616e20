//! A quotamesh node: the sockets, threads, disk and clock around `quotamesh-protocol`.

pub mod access;
mod check;
pub mod cli;
mod clock;
mod config;
mod crypto;
mod files;
mod grpc;
pub mod http;
mod layer;
mod node;
mod openapi;
mod services;
mod store;
mod transport;

pub use check::Verdict;
pub use config::Config;
pub use layer::{RateLimitLayer, RateLimited};
pub use node::{Leadership, Node, ProposeError, Running};
pub use quotamesh_protocol::Span;
pub use quotamesh_protocol::request::{Charge, Decision, Invalid, LimitStatus, Refusal, Request};
pub use services::{Addresses, Routes};
pub use transport::{CallError, Service};
