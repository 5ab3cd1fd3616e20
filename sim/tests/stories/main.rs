//! Scripted scenarios. The fuzzer's checkers watch each one, so a story need only reach the danger:
//! P1, P2 and conservation are judged at every step whether or not it mentions them.

mod changes;
mod demand;
mod handovers;
mod leases;
mod loans;
mod requests;
mod restarts;
mod retirements;
mod seeds;
mod story;
