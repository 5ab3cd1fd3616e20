//! A deterministic simulator that runs quotamesh's real protocol code, judges it from outside, and
//! measures it against rival designs. `docs/simulator.md` is the manual.

pub mod checks;
pub mod cli;
pub mod compare;
pub mod fuzz;
pub mod garble;
mod metering;
mod simulation;
mod stock;
pub mod world;

pub use simulation::{Simulation, Workload};
