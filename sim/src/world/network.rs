//! The links between nodes, and what they do to a message.

use fastrand::Rng;
use quotamesh_protocol::mesh::Message;
use quotamesh_protocol::{Span, Time};

/// The chance of each mishap, for every message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss: f32,
    pub duplication: f32,
    /// Up to this much is added to every delay, which reorders messages.
    pub jitter: Span,
    /// The chance of a further delay, of up to `longest_delay`.
    pub long_delay: f32,
    pub longest_delay: Span,
}

/// One direction between two nodes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Link {
    pub latency: Span,
    /// How many faults have cut it; faults overlap.
    pub cuts: u32,
    /// How many faults drop its messages and let consensus through.
    pub mutes: u32,
}

/// Picks messages, given their sender and receiver, to take off the network.
pub type Trap = Box<dyn FnMut(usize, usize, &Message) -> bool>;

pub struct Network {
    /// By sender, then receiver.
    pub links: Vec<Vec<Link>>,
    pub weather: Weather,
    /// Whether exchanges lose their reports, which are only advice. Without them nodes lend nothing of their own accord.
    pub drops_reports: bool,
    /// Whether links take no transfers or reports for the first half of every two seconds.
    pub is_congested: bool,
    pub trap: Option<Trap>,
    pub trapped: Vec<(usize, usize, Message)>,
    pub messages_sent: u64,
    /// Counted only when messages are encoded.
    pub bytes_sent: u64,
}

impl Network {
    pub(super) fn new(round_trips: &[Vec<Span>]) -> Network {
        let link = |round_trip: &Span| Link { latency: round_trip.scaled(1, 2), ..Link::default() };
        Network {
            links: round_trips.iter().map(|row| row.iter().map(link).collect()).collect(),
            weather: Weather::default(),
            drops_reports: false,
            is_congested: false,
            trap: None,
            trapped: Vec::new(),
            messages_sent: 0,
            bytes_sent: 0,
        }
    }

    pub fn is_open(&self, from: usize, to: usize) -> bool {
        from == to || self.links[from][to].cuts == 0
    }

    /// The bytes that a link can take when its sender's clock shows `time`.
    pub(super) fn room(&self, time: Time) -> usize {
        if self.is_congested && time.0 % 2_000_000 < 1_000_000 { 0 } else { usize::MAX }
    }

    /// Cuts the link between two nodes, both ways.
    pub fn cut(&mut self, one: usize, other: usize) {
        self.links[one][other].cuts += 1;
        self.links[other][one].cuts += 1;
    }

    pub fn isolate(&mut self, node: usize) {
        (0..self.links.len()).filter(|other| *other != node).for_each(|other| self.cut(node, other));
    }

    /// Mends every link, and calms the weather.
    pub fn heal(&mut self) {
        self.links.iter_mut().flatten().for_each(|link| (link.cuts, link.mutes) = (0, 0));
        (self.weather, self.drops_reports, self.is_congested) = (Weather::default(), false, false);
    }

    /// The delay of each copy that arrives.
    pub(super) fn delays(&self, random: &mut Rng, from: usize, to: usize) -> [Option<Span>; 2] {
        let (link, weather) = (self.links[from][to], self.weather);
        if link.cuts + link.mutes > 0 || random.f32() < weather.loss {
            return [None, None];
        }
        let is_repeated = random.f32() < weather.duplication;
        let mut delay = |chance_of_long: f32| {
            let long = if random.f32() < chance_of_long { random.u64(0..=weather.longest_delay.0) } else { 0 };
            Span(link.latency.0 + random.u64(0..=weather.jitter.0) + long)
        };
        // A copy does most harm when it comes long after the original.
        [Some(delay(weather.long_delay)), is_repeated.then(|| delay(0.3))]
    }
}
