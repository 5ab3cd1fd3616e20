//! A quotamesh node: the sockets, threads, disk and clock around `quotamesh-protocol`.

pub mod access;
pub mod cli;
mod clock;
mod config;
mod crypto;
mod files;
pub mod http;
mod node;
mod services;
mod store;
mod transport;

pub use config::Config;
pub use node::{Leadership, Node, ProposeError, Running};
pub use services::{Addresses, Routes};
pub use transport::{CallError, Service};
