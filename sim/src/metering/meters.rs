//! A real `Meter` at each node, driven as the node's thread drives it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use quotamesh_protocol::meter::{Config, Context, Message, Meter, Output, Usage, UsageQuery, UsageScan, View};
use quotamesh_protocol::{Now, Span, Time};

use crate::world::World;

/// A meter that is still busy after this many polls in one instant never rests.
const MAX_POLLS: usize = 100_000;

pub(super) struct Meters {
    config: Config,
    /// Short retentions assume wall clocks that are roughly right, so with one the meters are spared the jumps.
    has_true_clocks: bool,
    running: Vec<Option<Running>>,
}

struct Running {
    meter: Meter,
    woken: Arc<AtomicBool>,
    /// When the earliest timer that has been set is due.
    alarm: Option<Time>,
}

impl Meters {
    pub fn new(config: Config, has_true_clocks: bool, places: usize) -> Meters {
        Meters { config, has_true_clocks, running: (0..places).map(|_| None).collect() }
    }

    pub fn now(&self, world: &World, node: usize) -> Now {
        let now = world.now(node);
        if self.has_true_clocks { Now { wall_ms: true_ms(world) + node as i64 * 100, ..now } } else { now }
    }

    pub fn open(&mut self, world: &mut World, node: usize) {
        let (host, woken) = (&world.hosts[node], Arc::new(AtomicBool::new(true)));
        let (Some(journal), flag) = (host.journal(), woken.clone()) else { return };
        let (config, wake) =
            (Config { id: host.id, ..self.config.clone() }, move || flag.store(true, Ordering::Relaxed));
        match Meter::open(config, &host.disk, journal.clone(), self.now(world, node), Arc::new(wake)) {
            Ok(meter) => self.running[node] = Some(Running { meter, woken, alarm: None }),
            Err(error) => world.fail(format!("n{node}'s meter cannot read its own disk: {error}")),
        }
    }

    pub fn close(&mut self, node: usize) {
        self.running[node] = None;
    }

    /// Gives a running meter an input, and polls it.
    pub fn tell<T>(&mut self, world: &mut World, node: usize, tell: impl FnOnce(&mut Meter, Now) -> T) -> Option<T> {
        let now = self.now(world, node);
        let running = self.running[node].as_mut().filter(|_| world.hosts[node].is_running())?;
        let told = tell(&mut running.meter, now);
        self.attend(world, node);
        Some(told)
    }

    pub fn receive(&mut self, world: &mut World, from: usize, to: usize, message: &Message) {
        let from = world.hosts[from].id;
        // The transport takes nothing from a retired node.
        if world.hosts[to].mesh().is_some_and(|mesh| !mesh.charter().fenced.contains(&from)) {
            self.tell(world, to, |meter, now| meter.handle_message(now, from, message.clone()));
        }
    }

    /// Polls a meter that has been woken or is due, and sets a timer, whose token is `node`, for its deadline.
    pub fn attend(&mut self, world: &mut World, node: usize) {
        let now = self.now(world, node);
        let (Some(running), host) = (&mut self.running[node], &world.hosts[node]) else { return };
        let (Some(limiter), Some(mesh), Some(journal)) = (host.limiter(), host.mesh(), host.journal()) else { return };
        let is_due = |running: &Running| {
            running.woken.swap(false, Ordering::Relaxed) || running.meter.deadline().is_some_and(|at| at <= now.time)
        };
        if is_due(running) {
            let (status, written) = (mesh.status(now), journal.end());
            let cx = Context { now, disk: &host.disk, charter: mesh.charter(), ledger: &**limiter };
            running.meter.handle_leader(now, status.leader, status.epoch);
            let (mut outputs, mut polls) = (running.meter.poll(cx), 0);
            while is_due(running) && polls < MAX_POLLS {
                outputs.extend(running.meter.poll(cx));
                polls += 1;
            }
            let has_written = journal.end() > written;
            outputs.extend((polls == MAX_POLLS).then(|| Output::Halt("it never rests".to_owned())));
            outputs.into_iter().for_each(|output| carry_out(world, node, output));
            if has_written {
                world.attend(node);
            }
        }
        let Some(due) = running.meter.deadline().map(|deadline| world.hosts[node].clock.moment_of(deadline)) else {
            return;
        };
        if running.alarm.is_none_or(|alarm| alarm <= world.time() || due < alarm) {
            let delay = (due - world.time()).max(Span(2));
            running.alarm = Some(world.time() + delay);
            world.set_timer(delay, node as u64);
        }
    }

    /// `None` if the node is down, or its meter is in the middle of a step.
    pub fn view<'a>(&'a self, world: &'a World, node: usize) -> Option<View<'a>> {
        let (host, now) = (&world.hosts[node], self.now(world, node));
        let cx = Context { now, disk: &host.disk, charter: host.mesh()?.charter(), ledger: &**host.limiter()? };
        self.running[node].as_ref()?.meter.view(cx)
    }
}

fn carry_out(world: &mut World, node: usize, output: Output) {
    match output {
        Output::Send { to, message } => {
            world.place_of(to).into_iter().for_each(|to| world.post(node, to, message.clone()))
        }
        Output::Halt(why) => world.fail(format!("n{node}'s meter halts: {why}")),
    }
}

pub(super) fn true_ms(world: &World) -> i64 {
    world.setup().wall_ms + (world.time().0 / 1_000) as i64
}

pub(super) fn usage(view: &View<'_>, query: UsageQuery) -> Usage {
    let mut scan = UsageScan::new(view, query);
    std::iter::repeat_with(|| scan.advance(view)).flatten().next().and_then(Result::ok).unwrap_or_default()
}
