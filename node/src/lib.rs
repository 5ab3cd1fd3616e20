//! A quotamesh node: the sockets, threads, disk and clock around `quotamesh-protocol`.

pub mod access;
mod backup;
mod catalog;
mod check;
pub mod cli;
mod clock;
mod config;
mod consensus;
mod crypto;
mod dashboard;
pub mod demo;
mod driver;
mod files;
mod grpc;
pub mod http;
mod identity;
pub mod inspect;
mod layer;
mod life;
mod membership;
mod meter;
mod metrics;
mod node;
mod openapi;
mod reservations;
mod services;
mod sheet;
mod store;
mod transport;

pub use check::Verdict;
pub use config::Config;
pub use consensus::{Leadership, ProposeError};
pub use layer::{RateLimitLayer, RateLimited};
pub use meter::{MeterOptions, Metering};
pub use node::{Node, Running};
pub use quotamesh_protocol::Span;
pub use quotamesh_protocol::request::{Charge, Decision, Invalid, LimitStatus, Refusal, Request};
pub use quotamesh_protocol::reservation::{Action, Amounts, Failed, Reservation, ReservationId};
pub use services::{Addresses, Routes};
#[doc(hidden)]
pub use store::Store;
pub use transport::{CallError, Service};
#[doc(hidden)]
pub use {crypto::provider as tls_provider, store::write_private};
