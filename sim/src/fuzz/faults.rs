//! Everything that goes wrong with links, processes, disks, clocks and consensus.

use fastrand::Rng;
use quotamesh_protocol::Span;

use super::{Dice, STORM};
use crate::Workload;
use crate::world::clock::{FASTEST, SLOWEST};
use crate::world::{Conduct, Notice, Pause, Setup, Weather, World};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Isolate,
    Split,
    OneWay,
    OneLink,
    Flap,
    /// The mesh's messages are lost, and consensus gets through.
    Mute,
    Pause,
    Crash,
    Restart,
    SlowDisk,
    ClockSpeed,
    WallJump,
    Elect,
    Starve,
    HoldLog,
}

/// Faults that hide most are listed twice.
const FAULTS: [Fault; 19] = {
    use Fault::*;
    [
        Isolate, Isolate, Split, OneWay, OneLink, Flap, Mute, Mute, Pause, Crash, Crash, Restart, Restart, SlowDisk,
        ClockSpeed, WallJump, Elect, Starve, HoldLog,
    ]
};

/// What a timer stands for.
#[derive(Clone, Debug)]
enum Due {
    Strike,
    Calm,
    Cut { links: Vec<(usize, usize)>, mute: bool, is_mended: bool },
    Resume(usize),
    Crash(usize),
    Start(usize),
    SyncTime(usize, Span),
    Feed(usize),
    ReleaseLog,
}

/// Each seed uses only some kinds of fault, so that one kind does not always mask another, and aims
/// most of them at one node, so that they pile up.
pub(super) struct Faults {
    random: Rng,
    kinds: Vec<Fault>,
    mean_gap: Span,
    victim: usize,
    lease: Span,
    timers: Vec<Due>,
}

impl Faults {
    pub fn new(mut random: Rng, setup: &Setup) -> Faults {
        let variety = random.pick(&[0.2, 0.4, 0.7, 1.0]);
        let mut kinds: Vec<_> = FAULTS.into_iter().filter(|_| random.chance(variety)).collect();
        kinds.push(random.pick(&FAULTS));
        let mean_gap = Span::from_millis(random.pick(&[1_000, 2_500, 5_000, 10_000]));
        let victim = random.usize(..setup.founders);
        Faults { random, kinds, mean_gap, victim, lease: setup.lease, timers: Vec::new() }
    }

    fn after(&mut self, world: &mut World, delay: Span, due: Due) {
        world.set_timer(delay, self.timers.len() as u64);
        self.timers.push(due);
    }

    /// A blink, a stumble, about as long as a lease, or much longer.
    fn duration(&mut self) -> Span {
        match self.random.u8(..4) {
            0 => self.random.up_to(Span::from_millis(300)),
            1 => self.random.up_to(self.lease.scaled(1, 2)),
            2 => self.lease.scaled(3, 4) + self.random.up_to(self.lease.scaled(3, 4)),
            _ => self.random.up_to(self.lease.scaled(3, 1)),
        }
    }

    fn begin(&mut self, world: &mut World) {
        let random = &mut self.random;
        let longest_delay = random.pick(&[Span::from_secs(1), self.lease, self.lease.scaled(2, 1)]);
        world.network.weather = Weather {
            loss: random.pick(&[0.0, 0.0, 0.02, 0.1, 0.3]),
            duplication: random.pick(&[0.0, 0.02, 0.2]),
            jitter: Span::from_millis(random.pick(&[0, 5, 100, 400])),
            long_delay: random.pick(&[0.0, 0.0, 0.02, 0.2]),
            longest_delay,
        };
        world.log.conduct = Conduct {
            lateness: random.pick(&[0.0, 0.0, 0.05, 0.3]),
            longest_delay: longest_delay.scaled(1, 2),
            loss: random.pick(&[0.0, 0.0, 0.2]),
            snapshots: random.pick(&[0.0, 0.1, 0.6]),
            stubborn: random.bool(),
            ..Conduct::default()
        };
        // Left to itself the policy soon undoes a random loan, before a fault can find it.
        world.network.drops_reports = random.chance(0.35);
        world.network.is_congested = world.setup().seed % 8 == 5;
        let skews = random.chance(0.7);
        for node in world.places() {
            world.hosts[node].sync_time = Span::from_millis(self.random.pick(&[1, 1, 10, 100]));
            if skews {
                self.set_some_speed(world, node);
                world.hosts[node].clock.wall_offset_ms += self.random.i64(-2_000..=2_000);
            }
        }
        let (weather, conduct) = (world.network.weather, world.log.conduct);
        world.note(format_args!("faults: {:?}, mostly at n{}, {weather:?}, {conduct:?}", self.kinds, self.victim));
        self.after(world, STORM, Due::Calm);
        let delay = self.random.gap(self.mean_gap);
        self.after(world, delay, Due::Strike);
    }

    fn set_some_speed(&mut self, world: &mut World, node: usize) {
        let between = self.random.u64(SLOWEST..=FASTEST);
        let speed = self.random.pick(&[SLOWEST, SLOWEST, FASTEST, FASTEST, between]);
        world.note(format_args!("n{node}'s clock runs at {speed}/{FASTEST}"));
        world.set_clock_speed(node, speed);
    }

    fn strike(&mut self, world: &mut World) {
        let anyone = self.random.usize(world.places());
        let node = self.random.pick(&[self.victim, self.victim, anyone, world.log.leader().unwrap_or(anyone)]);
        let (fault, duration) = (self.random.pick(&self.kinds), self.duration());
        world.note(format_args!("fault: {fault:?} at n{node}, for {} s", duration.as_secs_f64()));
        match fault {
            Fault::Isolate | Fault::Split | Fault::OneWay | Fault::OneLink | Fault::Flap | Fault::Mute => {
                self.cut(world, fault, node, duration);
            }
            Fault::Pause => {
                world.pause(node, self.random.pick(&[Pause::Process, Pause::MeshThread]));
                self.after(world, duration, Due::Resume(node));
            }
            Fault::Crash => world.crash(node),
            Fault::Restart => world.stop(node),
            Fault::SlowDisk => {
                let usual = world.hosts[node].sync_time.min(Span::from_millis(100));
                world.hosts[node].sync_time = duration.scaled(1, 2);
                self.after(world, duration, Due::SyncTime(node, usual));
            }
            Fault::ClockSpeed => self.set_some_speed(world, node),
            Fault::WallJump => {
                let farthest = self.random.pick(&[5_000, 3_600_000, 40 * 86_400_000]);
                world.hosts[node].clock.wall_offset_ms += self.random.i64(-farthest..=farthest);
            }
            Fault::Elect => _ = world.elect(anyone, self.random.pick(&[0, 1, usize::MAX])),
            Fault::Starve => {
                world.starve(node, true);
                self.after(world, duration, Due::Feed(node));
            }
            Fault::HoldLog => {
                let conduct = &mut world.log.conduct;
                *(if self.random.bool() { &mut conduct.holds_commits } else { &mut conduct.shelves_proposals }) = true;
                self.after(world, duration, Due::ReleaseLog);
            }
        }
    }

    fn cut(&mut self, world: &mut World, fault: Fault, node: usize, duration: Span) {
        let (other, outward) = (self.random.usize(world.places()), self.random.bool());
        let sides: Vec<bool> = world.places().map(|_| self.random.bool()).collect();
        let is_cut = |&(from, to): &(usize, usize)| match fault {
            Fault::Split => sides[from] != sides[to],
            Fault::OneWay => node == if outward { from } else { to },
            Fault::OneLink => (from, to) == (node, other) || (to, from) == (node, other),
            _ => from == node || to == node,
        };
        let pairs = world.places().flat_map(|from| world.places().map(move |to| (from, to)));
        let links: Vec<_> = pairs.filter(|(from, to)| from != to).filter(is_cut).collect();
        let (mute, rounds) = (matches!(fault, Fault::Mute), if matches!(fault, Fault::Flap) { 6 } else { 1 });
        let mut delay = Span::ZERO;
        for _ in 0..rounds {
            self.after(world, delay, Due::Cut { links: links.clone(), mute, is_mended: false });
            delay = delay + duration;
            self.after(world, delay, Due::Cut { links: links.clone(), mute, is_mended: true });
            delay = delay + self.random.up_to(Span::from_secs(2));
        }
    }

    /// Clocks keep their speeds, which the promises allow at any time.
    fn calm(&mut self, world: &mut World) {
        world.note(format_args!("the faults stop"));
        world.network.heal();
        world.log.conduct = Conduct::default();
        for due in std::mem::take(&mut self.timers) {
            if let Due::Feed(node) = due {
                world.starve(node, false);
            }
        }
        for node in world.places() {
            world.hosts[node].sync_time = Span::from_millis(1);
            world.hosts[node].clock.wall_offset_ms = world.setup().wall_ms;
            world.resume(node);
            if world.hosts[node].life > 0 {
                world.start(node);
            }
        }
    }

    fn carry_out(&mut self, world: &mut World, due: Due) {
        match due {
            Due::Strike => {
                self.strike(world);
                let delay = self.random.gap(self.mean_gap);
                self.after(world, delay, Due::Strike);
            }
            Due::Calm => self.calm(world),
            Due::Cut { links, mute, is_mended } => {
                let change = if is_mended {
                    "mended"
                } else if mute {
                    "muted"
                } else {
                    "cut"
                };
                world.note(format_args!("links {change}: {links:?}"));
                for (from, to) in links {
                    let link = &mut world.network.links[from][to];
                    let count = if mute { &mut link.mutes } else { &mut link.cuts };
                    *count = if is_mended { *count - 1 } else { *count + 1 };
                }
            }
            Due::Resume(node) => world.resume(node),
            Due::Crash(node) => world.crash(node),
            Due::Start(node) => {
                if self.random.chance(0.3) {
                    world.boot(node)
                } else {
                    world.start(node)
                }
                // What a start has not yet made durable is most at risk just after it.
                if self.random.chance(0.15) {
                    let delay = self.random.up_to(Span::from_millis(500));
                    self.after(world, delay, Due::Crash(node));
                }
            }
            Due::SyncTime(node, usual) => world.hosts[node].sync_time = usual,
            Due::Feed(node) => world.starve(node, false),
            Due::ReleaseLog => (world.log.conduct.holds_commits, world.log.conduct.shelves_proposals) = (false, false),
        }
    }
}

impl Workload for Faults {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        match *notice {
            Notice::Began => self.begin(world),
            Notice::Timer(token) => {
                if let Some(due) = self.timers.get(token as usize).cloned() {
                    self.carry_out(world, due);
                }
            }
            Notice::Closed { node, .. } if world.is_calm() => world.start(node),
            Notice::Closed { node, .. } => {
                let delay = self.duration();
                self.after(world, delay, Due::Start(node));
            }
            _ => {}
        }
    }
}
