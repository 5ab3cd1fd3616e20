//! Runs real `quotamesh` processes on loopback, joined by a relay that delays, loses and cuts their traffic.
//!
//! Its helpers panic, with the reason, where a test should fail.

pub mod bench;
mod binary;
mod browser;
pub mod chaos;
mod child;
mod client;
mod cluster;
mod counter;
mod findings;
pub mod footprint;
mod history;
mod load;
pub mod metering;
pub mod overrides;
mod port;
mod process;
pub mod quotas;
pub mod sample_data;
pub mod scenarios;
mod tool;
mod wait;

pub use binary::{Printed, binary, quotamesh};
pub use browser::Browser;
pub use child::Child;
pub use client::{Client, Reply};
pub use cluster::{Cluster, Plan, SECRET};
pub use counter::{Clients, Counter, limit_text};
pub use findings::Findings;
pub use history::{Sample, admitted, admitted_centrally, excess};
pub use load::Load;
pub use port::Port;
pub use process::Process;
pub use tool::{example, example_text, tool};
pub use wait::{PATIENCE, eventually, until};
