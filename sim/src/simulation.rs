//! A world, and the workloads that act on it and judge it.

use std::any::Any;

use quotamesh_protocol::{Span, Time};

use crate::world::{Failure, Notice, Setup, World};

/// Clients, faults or a checker: anything that lives outside the nodes and keeps its own record.
///
/// A workload acts through the [`World`] that it is handed, keeps itself going with
/// [`World::set_timer`], and reports a broken promise with [`World::fail`].
pub trait Workload: Any {
    fn notice(&mut self, world: &mut World, notice: &Notice);

    /// What has yet to recover. It is asked again and again once the faults have stopped, until
    /// no workload has an answer; the run fails if that takes too long.
    fn unrecovered(&mut self, _world: &mut World) -> Option<String> {
        None
    }

    /// Judges the whole record, at the end of the run.
    fn verdict(&mut self, _world: &mut World) -> Result<(), Failure> {
        Ok(())
    }
}

pub struct Simulation {
    pub world: World,
    workloads: Vec<Box<dyn Workload>>,
}

impl Simulation {
    /// Starts the founders.
    pub fn new(setup: Setup, workloads: Vec<Box<dyn Workload>>) -> Simulation {
        let mut simulation = Simulation { world: World::new(setup), workloads };
        simulation.pass_on_notices();
        (0..simulation.world.setup().founders).for_each(|node| simulation.world.start(node));
        simulation
    }

    /// The first workload of that type.
    pub fn workload<W: Workload>(&mut self) -> Option<&mut W> {
        self.workloads.iter_mut().find_map(|workload| (workload.as_mut() as &mut dyn Any).downcast_mut())
    }

    pub fn run_for(&mut self, span: Span) -> Result<(), Failure> {
        self.run_until(self.world.time() + span)
    }

    pub fn run_until(&mut self, until: Time) -> Result<(), Failure> {
        loop {
            self.pass_on_notices();
            if let Some(failure) = &self.world.failure {
                return Err(failure.clone());
            }
            if !self.world.step(until) {
                return Ok(());
            }
        }
    }

    /// Runs until every workload has recovered, and gives the time that took, to a quarter of a second.
    pub fn recover_within(&mut self, allowed: Span) -> Result<Span, Failure> {
        let began = self.world.time();
        while let Some(what) = self.each(|workload, world| workload.unrecovered(world)).into_iter().flatten().next() {
            if self.world.time() - began >= allowed {
                self.world.fail(format!("not recovered {} s after the faults stopped: {what}", allowed.as_secs_f64()));
            }
            self.run_for(Span::from_millis(250))?;
        }
        Ok(self.world.time() - began)
    }

    /// The earliest failure that the run or any workload's record shows.
    pub fn verdict(&mut self) -> Result<(), Failure> {
        self.pass_on_notices();
        let judged = self.each(|workload, world| workload.verdict(world));
        let failures = self.world.failure.clone().into_iter().chain(judged.into_iter().filter_map(Result::err));
        failures.min_by_key(|failure| failure.at).map_or(Ok(()), Err)
    }

    /// What has happened since this was last called, if the setup asked for a trace.
    pub fn take_trace(&mut self) -> Vec<(Time, String)> {
        std::mem::take(&mut self.world.trace)
    }

    fn each<T>(&mut self, mut ask: impl FnMut(&mut dyn Workload, &mut World) -> T) -> Vec<T> {
        let ask = |(position, workload): (usize, &mut Box<dyn Workload>)| {
            self.world.acting = position;
            ask(workload.as_mut(), &mut self.world)
        };
        self.workloads.iter_mut().enumerate().map(ask).collect()
    }

    fn pass_on_notices(&mut self) {
        while let Some((owner, notice)) = self.world.notices.pop_front() {
            for position in owner.map_or(0..self.workloads.len(), |owner| owner..owner + 1) {
                self.world.acting = position;
                self.workloads[position].notice(&mut self.world, &notice);
            }
        }
    }
}
