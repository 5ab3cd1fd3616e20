//! What each fault costs, on its own, in a mesh that is asked for more than its limit.

use quotamesh_protocol::charter::Entry;
use quotamesh_protocol::limit::{Limit, OnPartition, Quantity, Rate};
use quotamesh_protocol::{Span, Time};

use super::WARM_UP;
use super::geography::Geography;
use super::shapes::{Load, Spread};
use crate::Workload;
use crate::checks::RateChecker;
use crate::world::clock::{FASTEST, SLOWEST};
use crate::world::{Failure, Notice, Pause, Setup, World};

const RATE: Rate = Rate { count: 100, period: Span::from_secs(1), burst: 100 };
const BEFORE: Span = Span::from_secs(10);
const DURING: Span = Span::from_secs(30);
const AFTER: Span = Span::from_secs(40);
/// The mesh has recovered once every second admits this much of the rate.
const RECOVERED: f64 = 0.9;

/// The first node leads and has most of the demand, the second has some, and the third has little.
const BUSY: usize = 0;
const QUIET: usize = 2;
const SPARE: usize = 3;

#[derive(Clone, Copy)]
pub struct Fault {
    pub name: &'static str,
    /// Whether it lasts 30 s, after which every link is mended and every node runs again; or is one event.
    lasts: bool,
    strike: fn(&mut World),
}

pub struct Cost {
    /// In the 30 s from the fault's start, as a share of the limit's rate.
    pub admitted: f64,
    /// All that could have been admitted and was not, as a time at the limit's rate.
    pub wasted: Span,
    /// From the fault's end to the start of a run of seconds that are all nearly full.
    pub recovery: Span,
}

const fn lasting(name: &'static str, strike: fn(&mut World)) -> Fault {
    Fault { name, lasts: true, strike }
}

const fn once(name: &'static str, strike: fn(&mut World)) -> Fault {
    Fault { name, lasts: false, strike }
}

pub const FAULTS: [Fault; 18] = [
    once("none", |_| ()),
    lasting("20% of messages lost", |world| world.network.weather.loss = 0.2),
    lasting("messages repeated and reordered", |world| {
        (world.network.weather.duplication, world.network.weather.jitter) = (0.3, Span::from_millis(300));
    }),
    lasting("one link cut", |world| world.network.cut(BUSY, QUIET)),
    lasting("quiet node cut off", |world| world.network.isolate(QUIET)),
    lasting("busy leader cut off", |world| world.network.isolate(BUSY)),
    lasting("every link cut", |world| world.places().for_each(|node| world.network.isolate(node))),
    lasting("quiet node paused", |world| world.pause(QUIET, Pause::Process)),
    lasting("quiet node down", |world| world.crash(QUIET)),
    lasting("busy leader down", |world| world.crash(BUSY)),
    once("quiet node killed and restarted", |world| world.crash(QUIET)),
    once("busy leader killed and restarted", |world| world.crash(BUSY)),
    once("busy leader restarted cleanly", |world| world.stop(BUSY)),
    once("leadership handed over", |world| _ = world.elect(QUIET, usize::MAX)),
    lasting("busy node's clock 20% slow", |world| world.set_clock_speed(BUSY, SLOWEST)),
    once("wall clock jumps a day", |world| world.hosts[BUSY].clock.wall_offset_ms += 86_400_000),
    once("a node joins", |world| {
        world.start(SPARE);
        world.submit(Entry::Join(world.identity(SPARE)));
    }),
    once("quiet node drained", |world| _ = world.submit(Entry::Drain(world.hosts[QUIET].id))),
];

impl Workload for Fault {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        match *notice {
            Notice::Began => world.set_timer(WARM_UP + BEFORE, 0),
            Notice::Timer(0) => {
                (self.strike)(world);
                world.set_timer(DURING, 1);
            }
            Notice::Timer(_) => {
                world.network.heal();
                for node in 0..SPARE {
                    world.set_clock_speed(node, FASTEST);
                    world.resume(node);
                    world.start(node);
                }
            }
            Notice::Closed { node, .. } if !self.lasts => world.start(node),
            _ => {}
        }
    }
}

impl Fault {
    /// The checkers watch throughout, so a cost is given only for a run that kept the promises.
    pub fn measure(self, on_partition: OnPartition) -> Result<Cost, Failure> {
        let limit = Limit { on_partition, max_wait: Span::ZERO, ..Limit::new("api", "api", Quantity::Rate(RATE)) };
        // Any two nodes are asked for more than the whole limit.
        let load = Load { share_of_limit: 6.0, spread: Spread::Skewed, duration: BEFORE + DURING + AFTER };
        let shape = load.shape(&limit, &Geography::uniform(SPARE, Span::ZERO), 1);
        let setup =
            Setup { founders: SPARE, ..Geography::uniform(SPARE + 1, Span::from_millis(140)).setup(vec![limit]) };
        let run = shape.run_mesh(setup, vec![Box::new(self), Box::new(RateChecker::new(&[]))])?;
        let share_of_rate = |from: Span, span: Span| {
            let before = |at: Span| run.admitted.partition_point(|(admitted, _)| *admitted < Time(0) + at);
            (before(from + span) - before(from)) as f64 / (RATE.count as f64 * span.as_secs_f64())
        };
        let (ended, second, tenth) =
            (if self.lasts { BEFORE + DURING } else { BEFORE }, Span::from_secs(1), Span::from_millis(100));
        let starts =
            (0..).map(|step| tenth.scaled(step, 1)).take_while(|since| ended + *since + second <= load.duration);
        let last_short = starts.filter(|since| share_of_rate(ended + *since, second) < RECOVERED).last();
        Ok(Cost {
            admitted: share_of_rate(BEFORE, DURING),
            wasted: Span(((1.0 - share_of_rate(BEFORE, DURING + AFTER)) * (DURING + AFTER).0 as f64) as u64),
            recovery: last_short.map_or(Span::ZERO, |since| since + tenth),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drained_node_that_still_gets_requests_wastes_almost_nothing() {
        let drain = FAULTS.into_iter().find(|fault| fault.name.ends_with("drained")).unwrap();
        let cost = drain.measure(OnPartition::Keep).unwrap();
        assert!(cost.admitted > 0.95 && cost.wasted < Span::from_secs(3), "{} {:?}", cost.admitted, cost.wasted);
    }
}
