//! Real `Mesh`es on simulated clocks, links, disks and consensus.
//!
//! A node is known by its place, from 0. The world's time is that of the fastest possible clock.
//! The world does nothing wrong by itself: workloads bring the requests and the faults.

mod agenda;
pub mod clock;
mod host;
mod log;
mod network;
mod requests;
mod signer;

use std::any::Any;
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;

use fastrand::Rng;
use quotamesh_protocol::charter::{CatalogChange, Entry, Identity};
use quotamesh_protocol::limit::Limit;
use quotamesh_protocol::mesh::Message;
use quotamesh_protocol::{Index, NodeId, Span, Time, codec};

use self::agenda::Agenda;
use self::host::Input;
pub use self::host::{Host, Pause};
pub use self::log::{Committed, Conduct, Log};
pub use self::network::{Link, Network, Weather};
pub use self::requests::{Answer, Ask};
pub use self::signer::CheapSigner;

/// The mesh at time zero.
#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    /// The first places found the mesh. The others are spares, which may join.
    pub founders: usize,
    /// Between each pair of places.
    pub round_trips: Vec<Vec<Span>>,
    pub lease: Span,
    pub limits: Vec<Limit>,
    pub shards: usize,
    /// Every wall clock at time zero, in Unix milliseconds.
    pub wall_ms: i64,
    /// Whether messages pass through the codec, which is slower, and counts their bytes.
    pub encode: bool,
    pub trace: bool,
}

impl Setup {
    /// `founders` nodes and `spares`, all 100 ms apart, with the default lease.
    pub fn new(founders: usize, spares: usize, limits: Vec<Limit>) -> Setup {
        let places = founders + spares;
        Setup {
            seed: 0,
            founders,
            round_trips: vec![vec![Span::from_millis(100); places]; places],
            lease: Span::from_secs(10),
            limits,
            shards: 1,
            // 1 January 2027.
            wall_ms: 1_798_761_600_000,
            encode: true,
            trace: false,
        }
    }
}

/// What workloads are told. Timers and parcels go to the workload that made them; the rest go to all.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "few are queued at once, and answers are too common to box")]
pub enum Notice {
    /// The first notice, before any node has started.
    Began,
    /// A node's process has started, for the first time or again.
    Opened(usize),
    /// A node's process has ended, and with it all that was not on its disk.
    Closed {
        node: usize,
        cleanly: bool,
    },
    /// A node has handled something, or finished a sync, so its state may have changed.
    Stepped(usize),
    /// Consensus has committed the entry. Nodes apply it later, each in its own time.
    Committed(Index),
    Answered(Answer),
    Timer(u64),
    /// What [`World::post`] sent, at a node that is running.
    Parcel {
        from: usize,
        to: usize,
        content: Rc<dyn Any>,
    },
}

/// A broken promise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub at: Time,
    pub what: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at {:.6} s: {}", Span(self.at.0).as_secs_f64(), self.what)
    }
}

impl std::error::Error for Failure {}

enum Event {
    /// `life` is set on what is meant for one run of the node's process.
    Input {
        node: usize,
        life: Option<u32>,
        input: Input,
    },
    Log(log::Step),
    Timer {
        owner: usize,
        token: u64,
    },
}

pub struct World {
    pub hosts: Vec<Host>,
    pub network: Network,
    pub log: Log,
    /// From this time no workload starts a fault, so that the mesh can recover.
    pub calm_from: Option<Time>,
    /// Whether failures are ignored, for runs that look only for panics.
    pub is_lenient: bool,
    setup: Setup,
    time: Time,
    random: Rng,
    agenda: Agenda<Event>,
    requests: requests::Requests,
    /// With the workload that each is for, if only one.
    pub(crate) notices: VecDeque<(Option<usize>, Notice)>,
    /// The workload that is acting.
    pub(crate) acting: usize,
    pub(crate) failure: Option<Failure>,
    pub(crate) trace: Vec<(Time, String)>,
}

impl World {
    pub(crate) fn new(setup: Setup) -> World {
        let mut random = Rng::with_seed(setup.seed);
        let mut world = World {
            hosts: (0..setup.round_trips.len()).map(|_| Host::new(&mut random, setup.wall_ms)).collect(),
            network: Network::new(&setup.round_trips),
            log: Log::default(),
            calm_from: None,
            is_lenient: false,
            setup,
            time: Time(0),
            random,
            agenda: Agenda::new(),
            requests: requests::Requests::new(),
            notices: VecDeque::from([(None, Notice::Began)]),
            acting: 0,
            failure: None,
            trace: Vec::new(),
        };
        let members = (0..world.setup.founders).map(|node| world.identity(node)).collect();
        let catalog = CatalogChange { put: world.setup.limits.clone(), ..CatalogChange::default() };
        world.found(Entry::Found { lease: world.setup.lease, members, catalog });
        world
    }

    pub fn setup(&self) -> &Setup {
        &self.setup
    }

    pub fn time(&self) -> Time {
        self.time
    }

    pub fn is_calm(&self) -> bool {
        self.calm_from.is_some_and(|from| self.time >= from)
    }

    /// Every place, whether or not its node is running or a member.
    pub fn places(&self) -> std::ops::Range<usize> {
        0..self.hosts.len()
    }

    pub fn place_of(&self, id: NodeId) -> Option<usize> {
        self.hosts.iter().position(|host| host.id == id)
    }

    /// Places take the regions `r0`, `r1` and `r2` in turn.
    pub fn identity(&self, node: usize) -> Identity {
        let id = self.hosts[node].id;
        Identity {
            id,
            name: format!("n{node}"),
            region: format!("r{}", node % 3),
            address: format!("n{node}:7403"),
            public_key: CheapSigner(id).public_key(),
        }
    }

    /// Ends the run. The first failure is the one reported.
    pub fn fail(&mut self, what: String) {
        if !self.is_lenient {
            self.failure.get_or_insert(Failure { at: self.time, what });
        }
    }

    /// Adds a line to the trace. Nothing is formatted unless the run is traced.
    pub fn note(&mut self, line: fmt::Arguments<'_>) {
        if self.setup.trace {
            self.trace.push((self.time, line.to_string()));
        }
    }

    /// Gives the acting workload [`Notice::Timer`] with `token`, after `delay`.
    pub fn set_timer(&mut self, delay: Span, token: u64) {
        self.schedule(delay, Event::Timer { owner: self.acting, token });
    }

    /// Sends a message of the acting workload's own, which meets the same faults as the mesh's.
    pub fn post(&mut self, from: usize, to: usize, content: impl Any) {
        let content: Rc<dyn Any> = Rc::new(content);
        for delay in self.network.delays(&mut self.random, from, to).into_iter().flatten() {
            self.carry(from, to, delay, Input::Parcel { from, owner: self.acting, content: content.clone() });
        }
    }

    /// Hands a message to a node at once, whatever the state of the link.
    pub fn deliver(&mut self, from: usize, to: usize, message: Message) {
        self.carry(from, to, Span::ZERO, Input::Message { from, message });
    }

    fn send(&mut self, from: usize, to: NodeId, mut message: Message) {
        let Some(to) = self.place_of(to) else { return };
        self.network.messages_sent += 1;
        if let (true, Message::Exchange(exchange)) = (self.network.drops_reports, &mut message) {
            exchange.reports.clear();
        }
        if self.setup.encode {
            let bytes = codec::encode(&message);
            self.network.bytes_sent += bytes.len() as u64;
            match codec::decode(&bytes) {
                Ok(decoded) => message = decoded,
                Err(error) => return self.fail(format!("n{from} sent {message:?}: {error}")),
            }
        }
        if self.network.trap.as_mut().is_some_and(|trap| trap(from, to, &message)) {
            return self.network.trapped.push((from, to, message));
        }
        let [first, second] = self.network.delays(&mut self.random, from, to);
        if let Some(delay) = second {
            self.carry(from, to, delay, Input::Message { from, message: message.clone() });
        }
        if let Some(delay) = first {
            self.carry(from, to, delay, Input::Message { from, message });
        }
    }

    fn carry(&mut self, from: usize, to: usize, delay: Span, input: Input) {
        let sender = &mut self.hosts[from];
        sender.last_arrival = sender.last_arrival.max(clock::on_the_beat(self.time + delay));
        self.schedule(delay, Event::Input { node: to, life: None, input });
    }

    fn schedule(&mut self, delay: Span, event: Event) {
        self.agenda.push(clock::on_the_beat(self.time + delay), event);
    }

    fn announce(&mut self, notice: Notice) {
        self.notices.push_back((None, notice));
    }

    /// Lets the next thing happen; or, if it is later than `until`, only lets the time pass, and gives false.
    pub(crate) fn step(&mut self, until: Time) -> bool {
        let Some((at, event)) = self.agenda.pop(until) else {
            self.time = self.time.max(clock::on_the_beat(until));
            return false;
        };
        self.time = self.time.max(at);
        match event {
            Event::Input { node, life, input } => self.receive(node, life, input),
            Event::Log(step) => self.step_log(step),
            Event::Timer { owner, token } => self.notices.push_back((Some(owner), Notice::Timer(token))),
        }
        true
    }
}
