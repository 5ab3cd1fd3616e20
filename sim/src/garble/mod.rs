//! Seeded mutation of everything that the protocol decodes or parses. The only failure is a panic.
//!
//! Binary input is taken from a run of the fuzzer, and what still decodes is fed back to that run's
//! nodes. Nodes are trusted, so garbage may break a promise there, but it may not end a process.

mod binary;
mod mutate;
mod replicas;
mod text;

/// Inputs for each seed.
const TRIES: usize = 200;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub tried: u64,
    pub accepted: u64,
}

pub type Target = fn(u64) -> Tally;

pub const TARGETS: &[(&str, Target)] = &[
    ("message", binary::messages),
    ("entry", binary::entries),
    ("snapshot", binary::snapshots),
    ("disk", binary::disks),
    ("document", replicas::documents),
    ("meter-message", replicas::meter_messages),
    ("limits-file", text::limits_files),
    ("notation", text::notations),
    ("cloudevents", text::cloudevents),
    ("trace", text::traces),
];

impl Tally {
    fn count<T, E>(&mut self, outcome: Result<T, E>) -> Option<T> {
        self.tried += 1;
        self.accepted += u64::from(outcome.is_ok());
        outcome.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_mutation_panics_and_every_target_gets_both_good_and_bad_input() {
        for (name, target) in TARGETS {
            let tallies: Vec<_> = (0..12).map(target).collect();
            assert!(tallies.iter().any(|tally| (1..tally.tried).contains(&tally.accepted)), "{name}: {tallies:?}");
        }
    }
}
