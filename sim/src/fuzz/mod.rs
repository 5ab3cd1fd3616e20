//! One seed's run: the seed picks the mesh, the limits, the load and the faults.

mod changes;
mod clients;
mod dice;
mod faults;
mod members;

use fastrand::Rng;
use quotamesh_protocol::{Span, Time};

pub use self::dice::Dice;
use crate::checks::{Chatter, RateChecker, Recovery};
use crate::world::{Failure, Setup};
use crate::{Simulation, Workload};

/// How long the faults go on.
pub const STORM: Span = Span::from_secs(60);
/// How long after the faults stop everything must have recovered.
pub const RECOVERY: Span = Span::from_secs(60);

/// The tenants that rate limits count. Clients favour the first, and seldom name the last.
const TENANTS: [&str; 3] = ["ann", "bob", "amy"];

/// Adds its limits to the setup, and gives its clients and checkers.
pub type Builder = fn(&mut Rng, &mut Setup) -> Vec<Box<dyn Workload>>;

/// Each workload, with the share of seeds that run it when none is named.
pub const WORKLOADS: &[(&str, f32, Builder)] = &[
    ("rates", 1.0, |random, setup| rates(random, setup, 0.6)),
    ("changes", 0.0, |random, setup| rates(random, setup, 1.0)),
    ("metering", 1.0, crate::metering::build),
    ("stock", 1.0, crate::stock::build),
];

#[derive(Clone, Copy, Debug, Default)]
pub struct Options<'a> {
    /// The one workload to run, under the seed's faults.
    pub only: Option<&'a str>,
    pub trace: bool,
}

pub struct Outcome {
    /// How long recovery took, or the first broken promise.
    pub result: Result<Span, Failure>,
    pub simulated: Span,
    pub trace: Vec<(Time, String)>,
}

fn rates(random: &mut Rng, setup: &mut Setup, chance_of_changes: f32) -> Vec<Box<dyn Workload>> {
    let limits: Vec<_> = (0..random.usize(1..=2)).map(|position| changes::some_limit(random, position)).collect();
    setup.limits.extend(limits.iter().cloned());
    let tenants = &TENANTS[..random.usize(2..=3)];
    let mut workloads: Vec<Box<dyn Workload>> = vec![
        Box::new(RateChecker::new(tenants)),
        Box::new(Recovery::new(tenants)),
        Box::new(clients::Clients::new(random.fork(), tenants)),
    ];
    if random.chance(chance_of_changes) {
        workloads.push(Box::new(changes::Changes::new(random.fork(), tenants, limits)));
    }
    workloads
}

fn some_setup(random: &mut Rng) -> Setup {
    // Three nodes show nearly every fault, and the work grows with the square of the count.
    let founders = match random.u8(..100) {
        0..6 => 1,
        6..16 => 2,
        16..86 => 3,
        86..94 => 4,
        94..98 => 5,
        _ => random.usize(6..=9),
    };
    let spares = random.pick(&[0, 0, 0, 0, 0, 1, 1, 2]).min(9 - founders);
    let mut setup = Setup::new(founders, spares, Vec::new());
    let farthest = Span::from_millis(random.pick(&[2, 60, 200, 200, 400]));
    for from in 0..founders + spares {
        for to in 0..from {
            let round_trip = Span(100) + random.up_to(farthest);
            (setup.round_trips[from][to], setup.round_trips[to][from]) = (round_trip, round_trip);
        }
    }
    setup.seed = random.u64(..);
    setup.lease = Span::from_secs(random.pick(&[4, 6, 10, 10]));
    setup.shards = random.pick(&[1, 2]);
    // Just before midnight, so that calendar windows turn during the run.
    setup.wall_ms -= random.i64(0..60_000);
    setup.encode = random.chance(0.05);
    setup
}

/// The world and the workloads that a seed stands for, at time zero.
pub fn simulation(seed: u64, options: Options<'_>) -> Simulation {
    let mut random = Rng::with_seed(seed);
    // Neighbouring seeds start alike, and a fork does not.
    let mut random = random.fork();
    let mut setup = Setup { trace: options.trace, ..some_setup(&mut random) };
    let mut workloads: Vec<Box<dyn Workload>> = vec![
        Box::new(faults::Faults::new(random.fork(), &setup)),
        Box::new(members::Members::new(random.fork())),
        Box::new(Chatter::default()),
    ];
    for (name, share, build) in WORKLOADS {
        let mut random = random.fork();
        let is_drawn = random.chance(*share);
        if options.only.map_or(is_drawn, |only| only == *name) {
            workloads.extend(build(&mut random, &mut setup));
        }
    }
    let mut simulation = Simulation::new(setup.clone(), workloads);
    simulation.world.note(format_args!("seed {seed} is {setup:?}"));
    simulation.world.calm_from = Some(Time(0) + STORM);
    simulation
}

pub fn run(seed: u64, options: Options<'_>) -> Outcome {
    let mut simulation = simulation(seed, options);
    let recovered = simulation.run_for(STORM).and_then(|()| simulation.recover_within(RECOVERY));
    Outcome {
        result: simulation.verdict().and(recovered),
        simulated: simulation.world.time() - Time(0),
        trace: simulation.take_trace(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_always_gives_the_same_run_whether_or_not_it_is_traced() {
        for seed in 0..4 {
            let [first, second, quiet] = [true, true, false].map(|trace| run(seed, Options { only: None, trace }));
            assert!(first.trace.len() > 100 && first.trace == second.trace, "seed {seed}");
            assert_eq!((first.result, first.simulated), (quiet.result, quiet.simulated), "seed {seed}");
        }
    }

    #[test]
    fn the_first_seeds_keep_every_promise_while_limits_change() {
        for seed in 0..20 {
            let outcome = run(seed, Options { only: Some("changes"), trace: false });
            assert!(outcome.result.is_ok() && outcome.simulated >= STORM, "seed {seed}: {:?}", outcome.result);
        }
    }
}
