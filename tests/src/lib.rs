//! Runs real `quotamesh` processes on loopback, joined by a relay that delays, loses and cuts their traffic.
//!
//! Its helpers panic, with the reason, where a test should fail.

mod binary;
mod child;
mod client;
mod cluster;
mod load;
pub mod metering;
pub mod overrides;
mod port;
mod process;
mod tool;
mod wait;

pub use binary::{Printed, binary, quotamesh};
pub use child::Child;
pub use client::{Client, Reply};
pub use cluster::{Cluster, Plan, SECRET};
pub use load::{Load, Sample, excess};
pub use port::Port;
pub use process::Process;
pub use tool::{example, example_text, tool};
pub use wait::{PATIENCE, eventually, until};
