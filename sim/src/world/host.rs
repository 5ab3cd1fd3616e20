//! One node: its disk and clock, which last, and its process, which is driven as the real node drives it.

use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use quotamesh_protocol::disk::MemoryDisk;
use quotamesh_protocol::journal::{Batch, Journal, Wake};
use quotamesh_protocol::limiter::Limiter;
use quotamesh_protocol::mesh::{Config, Mesh, Message, Output};
use quotamesh_protocol::{NodeId, Now, Span, Time};

use super::clock::Clock;
use super::log::{Follower, News};
use super::{CheapSigner, Event, Notice, World};

/// A node that asks to be polled this often without time passing never sleeps.
const MAX_POLLS_IN_A_ROW: u32 = 1_000;

pub struct Host {
    pub id: NodeId,
    pub clock: Clock,
    /// What has been synced.
    pub disk: MemoryDisk,
    /// A sync takes between half of this and all of it.
    pub sync_time: Span,
    /// Counts the starts of its process.
    pub life: u32,
    /// A destroyed node never starts again.
    pub destroyed: bool,
    /// When the last message that it has sent so far arrives.
    pub last_arrival: Time,
    /// Until then, messages from a process that has ended may still arrive.
    pub echoes_until: Time,
    paused_since: Time,
    pub(super) follower: Follower,
    pub(super) process: Option<Process>,
    /// The reading that went to disk with the last batch.
    stored_reading: Time,
}

pub(super) struct Process {
    pub mesh: Mesh,
    journal: Arc<Journal>,
    mesh_woken: Arc<AtomicBool>,
    writer_woken: Arc<AtomicBool>,
    syncing: Option<(Batch, Time)>,
    /// When the earliest `Input::Deadline` on the agenda is due.
    alarm: Option<Time>,
    overdue_polls: u32,
    pause: Option<Pause>,
    backlog: Vec<Input>,
    stopping: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Nothing runs, as under SIGSTOP.
    Process,
    /// The thread that drives the mesh is starved, while requests, syncs and consensus go on.
    MeshThread,
}

pub(super) enum Input {
    Message { from: usize, message: Message },
    Parcel { from: usize, owner: usize, content: Rc<dyn Any> },
    News(News),
    Deadline,
    Synced,
}

fn flag() -> (Arc<AtomicBool>, Wake) {
    let flag = Arc::new(AtomicBool::new(false));
    (flag.clone(), Box::new(move || flag.store(true, Ordering::Relaxed)))
}

fn lower(flag: &AtomicBool) -> bool {
    let was_raised = flag.load(Ordering::Relaxed);
    flag.store(false, Ordering::Relaxed);
    was_raised
}

impl Host {
    pub(super) fn new(random: &mut Rng, wall_ms: i64) -> Host {
        let reading = Time(random.u64(0..1 << 40));
        Host {
            id: NodeId(random.u64(..)),
            clock: Clock::new(reading, wall_ms),
            disk: MemoryDisk::default(),
            sync_time: Span::from_millis(1),
            life: 0,
            destroyed: false,
            last_arrival: Time(0),
            echoes_until: Time(0),
            paused_since: Time(0),
            follower: Follower::default(),
            process: None,
            stored_reading: reading,
        }
    }

    /// Its mesh, if its process exists, even if paused.
    pub fn mesh(&self) -> Option<&Mesh> {
        self.process.as_ref().map(|process| &process.mesh)
    }

    pub fn journal(&self) -> Option<&Arc<Journal>> {
        self.process.as_ref().map(|process| &process.journal)
    }

    /// Its limiter, if it can take a request now.
    pub fn limiter(&self) -> Option<&Arc<Limiter>> {
        self.mesh().filter(|_| self.is_running()).map(Mesh::limiter)
    }

    /// Whether its process exists and is not wholly paused.
    pub fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.pause != Some(Pause::Process))
    }

    pub fn pause(&self) -> Option<Pause> {
        self.process.as_ref()?.pause
    }

    pub fn is_stopping(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.stopping)
    }
}

impl World {
    /// What a node's clocks show.
    pub fn now(&self, node: usize) -> Now {
        self.hosts[node].clock.read(self.time)
    }

    pub fn set_clock_speed(&mut self, node: usize, speed: u64) {
        self.hosts[node].clock.set_speed(self.time, speed);
        self.set_alarm(node);
    }

    /// Starts a node's process, unless it is running or destroyed.
    pub fn start(&mut self, node: usize) {
        let (now, seed) = (self.now(node), self.random.u64(..));
        let host = &mut self.hosts[node];
        if host.process.is_some() || host.destroyed {
            return;
        }
        let ((mesh_woken, wake), (writer_woken, wake_writer)) = (flag(), flag());
        let config =
            Config { id: host.id, signer: Box::new(CheapSigner(host.id)), shards: self.setup.shards, seed, wake };
        let opened = Journal::open(&host.disk, wake_writer)
            .map(Arc::new)
            .and_then(|journal| Ok((Mesh::open(config, &host.disk, journal.clone(), now)?, journal)));
        let (mesh, journal) = match opened {
            Ok(opened) => opened,
            Err(error) => return self.fail(format!("n{node} cannot read its own disk: {error}")),
        };
        host.life += 1;
        host.process = Some(Process {
            mesh,
            journal,
            mesh_woken,
            writer_woken,
            syncing: None,
            alarm: None,
            overdue_polls: 0,
            pause: None,
            backlog: Vec::new(),
            stopping: false,
        });
        self.note(format_args!("n{node} starts"));
        self.announce(Notice::Opened(node));
        self.rejoin_log(node);
        self.with_mesh(node, |_, _| ());
    }

    /// Starts a node after a restart of its machine, whose clock has lost the time since the last write.
    pub fn boot(&mut self, node: usize) {
        let host = &mut self.hosts[node];
        if host.process.is_none() {
            host.clock.resume_from(self.time, host.stored_reading);
            self.note(format_args!("n{node} boots"));
            self.start(node);
        }
    }

    /// Ends a process at once. The batch being synced may have reached the disk; later writes have not.
    pub fn crash(&mut self, node: usize) {
        let host = &mut self.hosts[node];
        let Some(process) = host.process.take() else { return };
        if let Some((batch, reading)) = process.syncing.filter(|_| self.random.bool()) {
            host.disk.apply(batch.writes);
            host.stored_reading = reading;
        }
        self.note(format_args!("n{node} crashes"));
        self.close(node, false);
    }

    pub fn destroy(&mut self, node: usize) {
        self.crash(node);
        self.hosts[node].destroyed = true;
        self.note(format_args!("n{node} is destroyed"));
    }

    /// Begins a clean stop. [`Notice::Closed`] tells when it has ended.
    pub fn stop(&mut self, node: usize) {
        let is_able = |process: &&mut Process| process.pause.is_none() && !process.stopping;
        let Some(process) = self.hosts[node].process.as_mut().filter(is_able) else { return };
        process.stopping = true;
        self.note(format_args!("n{node} is told to stop"));
        self.with_mesh(node, |mesh, now| mesh.stop(now));
    }

    fn close(&mut self, node: usize, cleanly: bool) {
        let host = &mut self.hosts[node];
        (host.process, host.echoes_until) = (None, host.last_arrival);
        self.requests.abandon(node);
        self.announce(Notice::Closed { node, cleanly });
    }

    /// Whether messages from a process that has ended may be waiting for this node's pause to end.
    pub fn holds_echoes(&self, node: usize) -> bool {
        let host = &self.hosts[node];
        host.pause().is_some() && self.hosts.iter().any(|other| other.echoes_until >= host.paused_since)
    }

    pub fn pause(&mut self, node: usize, pause: Pause) {
        if self.hosts[node].pause().is_none() {
            self.hosts[node].paused_since = self.time();
        }
        if let Some(process) = &mut self.hosts[node].process {
            process.pause = Some(pause);
            self.note(format_args!("n{node} pauses: {pause:?}"));
        }
    }

    /// Ends a pause. What waited comes a moment later, so a request may get in first.
    pub fn resume(&mut self, node: usize) {
        if self.holds_echoes(node) {
            self.hosts[node].echoes_until = self.hosts[node].echoes_until.max(self.time() + Span(4));
        }
        let Some(process) = self.hosts[node].process.as_mut().filter(|process| process.pause.is_some()) else { return };
        (process.pause, process.alarm) = (None, None);
        for input in std::mem::take(&mut process.backlog).into_iter().chain([Input::Deadline]) {
            self.tell(node, Span(2), input);
        }
        self.note(format_args!("n{node} resumes"));
    }

    /// Acts on a node's mesh as its driver would, unless that is paused or gone, and then polls it.
    pub fn with_mesh<T>(&mut self, node: usize, act: impl FnOnce(&mut Mesh, Now) -> T) -> Option<T> {
        let now = self.now(node);
        let process = self.hosts[node].process.as_mut().filter(|process| process.pause.is_none())?;
        let outcome = act(&mut process.mesh, now);
        process.mesh_woken.store(true, Ordering::Relaxed);
        self.attend(node);
        Some(outcome)
    }

    /// Runs the threads that have been woken. Call it after using a node's limiter or journal directly.
    pub fn attend(&mut self, node: usize) {
        let now = self.now(node);
        for polls in 0.. {
            let Some(process) = &mut self.hosts[node].process else { return };
            if process.pause.is_some() || !lower(&process.mesh_woken) {
                break;
            }
            if polls > MAX_POLLS_IN_A_ROW {
                return self.fail(format!("n{node} wakes itself without end"));
            }
            process.mesh.measure_links(|_| self.network.room(now.time));
            for output in process.mesh.poll(now) {
                self.carry_out(node, output);
            }
        }
        self.start_sync(node, now);
        self.set_alarm(node);
        self.collect_answers();
        self.announce(Notice::Stepped(node));
    }

    fn carry_out(&mut self, node: usize, output: Output) {
        match output {
            Output::Send { to, message } => self.send(node, to, message),
            Output::Propose(entry) => self.propose(node, entry),
            Output::Confirm { round, epoch } => self.confirm(node, round, epoch),
            Output::Halt(why) => self.fail(format!("n{node} halts, though its disk is sound: {why}")),
            Output::Stopped => self.finish_stop(node),
        }
    }

    fn finish_stop(&mut self, node: usize) {
        let reading = self.now(node).time;
        let host = &mut self.hosts[node];
        let Some(process) = &mut host.process else { return };
        let syncing = process.syncing.take().map(|(batch, _)| batch);
        for batch in syncing.into_iter().chain(process.journal.take()) {
            host.disk.apply(batch.writes);
            process.journal.synced(batch.upto);
        }
        host.stored_reading = reading;
        self.collect_answers();
        self.note(format_args!("n{node} has stopped"));
        self.close(node, true);
    }

    fn start_sync(&mut self, node: usize, now: Now) {
        let host = &mut self.hosts[node];
        let Some(process) = host.process.as_mut().filter(|process| process.syncing.is_none()) else { return };
        if let Some(batch) = lower(&process.writer_woken).then(|| process.journal.take()).flatten() {
            process.syncing = Some((batch, now.time));
            let delay = Span(self.random.u64(host.sync_time.0 / 2..=host.sync_time.0));
            self.tell(node, delay, Input::Synced);
        }
    }

    fn set_alarm(&mut self, node: usize) {
        let host = &mut self.hosts[node];
        let Some(process) = host.process.as_mut().filter(|process| process.pause.is_none()) else { return };
        let Some(due) = process.mesh.deadline().map(|deadline| host.clock.moment_of(deadline)) else { return };
        process.overdue_polls = if due <= self.time { process.overdue_polls + 1 } else { 0 };
        if process.overdue_polls > MAX_POLLS_IN_A_ROW {
            return self.fail(format!("n{node}'s deadline stays in the past"));
        }
        let due = due.max(self.time + Span(2));
        if process.alarm.is_none_or(|alarm| due < alarm) {
            process.alarm = Some(due);
            self.tell(node, due - self.time, Input::Deadline);
        }
    }

    /// Schedules an input for the present run of a node's process.
    pub(super) fn tell(&mut self, node: usize, delay: Span, input: Input) {
        self.schedule(delay, Event::Input { node, life: Some(self.hosts[node].life), input });
    }

    pub(super) fn receive(&mut self, node: usize, life: Option<u32>, input: Input) {
        let host = &mut self.hosts[node];
        let Some(process) = host.process.as_mut().filter(|_| life.is_none_or(|life| life == host.life)) else { return };
        match (process.pause, &input) {
            (None, _) | (Some(Pause::MeshThread), Input::Synced) => {}
            (Some(_), Input::Deadline) => return,
            (Some(_), _) => return process.backlog.push(input),
        }
        match input {
            Input::Message { from, message } => {
                self.note(format_args!("n{node} <- n{from} {message:?}"));
                let from = self.hosts[from].id;
                self.with_mesh(node, |mesh, now| mesh.handle_message(now, from, message));
            }
            Input::Parcel { from, owner, content } => {
                self.notices.push_back((Some(owner), Notice::Parcel { from, to: node, content }));
            }
            Input::News(news) => self.learn(node, news),
            Input::Deadline if process.alarm.is_some_and(|alarm| alarm > self.time) => {}
            Input::Deadline => {
                process.alarm = None;
                self.with_mesh(node, |_, _| ());
            }
            Input::Synced => {
                let (batch, reading) = process.syncing.take().expect("a sync was started");
                host.disk.apply(batch.writes);
                host.stored_reading = reading;
                process.journal.synced(batch.upto);
                self.attend(node);
            }
        }
    }
}
