//! Three regions on one machine.

mod relay;

pub use relay::Relay;
