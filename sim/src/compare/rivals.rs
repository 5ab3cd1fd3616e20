//! Plain models of the usual ways to share a limit between regions.

use std::collections::VecDeque;

use quotamesh_protocol::{Span, Time};

use super::{Demand, Run, Shape};
use crate::checks::Bucket;

/// What a rival sends about one counter: a short key and a number or two, with no framing.
const BYTES_PER_COUNTER: u64 = 24;
const RELEASE_EVERY: Span = Span::from_secs(2);
/// The share of a limit that a coordinator splits evenly, so that a quiet region can begin to serve.
const RESERVE: f64 = 0.06;
const GOSSIP_EVERY: Span = Span::from_millis(100);

type RoundTrips = [Vec<Span>];

/// One counter, under one design. The first region holds whatever is central.
trait Design {
    fn new(whole: Bucket, nodes: usize) -> Self;

    /// The bucket that decides a request for `amount` at `node`. Messages are added to `sent`.
    fn consult(&mut self, at: Time, node: usize, amount: f64, trips: &RoundTrips, sent: &mut u64) -> &mut Bucket;

    fn take(&mut self, at: Time, node: usize, amount: f64, trips: &RoundTrips, sent: &mut u64);

    fn is_local(_node: usize) -> bool {
        true
    }
}

/// Every request crosses to one bucket. It is the yardstick, so the crossing takes no time.
struct Central(Bucket);

impl Design for Central {
    fn new(whole: Bucket, _: usize) -> Central {
        Central(whole)
    }

    fn consult(&mut self, at: Time, node: usize, _: f64, _: &RoundTrips, sent: &mut u64) -> &mut Bucket {
        *sent += if Central::is_local(node) { 0 } else { 2 };
        self.0.refill(at)
    }

    fn take(&mut self, _: Time, _: usize, amount: f64, _: &RoundTrips, _: &mut u64) {
        self.0.tokens -= amount;
    }

    fn is_local(node: usize) -> bool {
        node == 0
    }
}

struct EvenSplit(Vec<Bucket>);

impl Design for EvenSplit {
    fn new(whole: Bucket, nodes: usize) -> EvenSplit {
        EvenSplit(vec![Bucket::full(whole.bound.scaled(1.0 / nodes as f64), Time(0)); nodes])
    }

    fn consult(&mut self, at: Time, node: usize, _: f64, _: &RoundTrips, _: &mut u64) -> &mut Bucket {
        self.0[node].refill(at)
    }

    fn take(&mut self, _: Time, node: usize, amount: f64, _: &RoundTrips, _: &mut u64) {
        self.0[node].tokens -= amount;
    }
}

/// Regions report their demand, and a round trip later get shares in proportion to it.
struct Coordinator {
    whole: Bucket,
    shares: EvenSplit,
    period: u64,
    demand: Vec<f64>,
    /// For each region, the share that is on its way.
    granted: Vec<Option<(Time, f64)>>,
}

impl Coordinator {
    fn apply_grants(&mut self, at: Time) {
        for (bucket, granted) in self.shares.0.iter_mut().zip(&mut self.granted) {
            if let Some((from, share)) = granted.take_if(|(from, _)| *from <= at) {
                bucket.refill(from).bound = self.whole.bound.scaled(share);
            }
        }
    }
}

impl Design for Coordinator {
    fn new(whole: Bucket, nodes: usize) -> Coordinator {
        let shares = EvenSplit::new(whole, nodes);
        Coordinator { whole, shares, period: 0, demand: vec![0.0; nodes], granted: vec![None; nodes] }
    }

    fn consult(&mut self, at: Time, node: usize, amount: f64, trips: &RoundTrips, sent: &mut u64) -> &mut Bucket {
        let (period, total) = (at.0 / RELEASE_EVERY.0, self.demand.iter().sum::<f64>());
        if period > self.period && total > 0.0 {
            let (ended, nodes) = (Time((self.period + 1) * RELEASE_EVERY.0), self.demand.len());
            self.apply_grants(ended);
            for (place, demand) in self.demand.iter_mut().enumerate() {
                let share = RESERVE / nodes as f64 + (1.0 - RESERVE) * std::mem::take(demand) / total;
                self.granted[place] = Some((ended + trips[0][place], share));
            }
            *sent += 2 * (nodes as u64 - 1);
        }
        self.period = period;
        self.apply_grants(at);
        self.demand[node] += amount;
        self.shares.consult(at, node, amount, trips, sent)
    }

    fn take(&mut self, at: Time, node: usize, amount: f64, trips: &RoundTrips, sent: &mut u64) {
        self.shares.take(at, node, amount, trips, sent);
    }
}

/// Every region has the whole bucket, and deducts the others' spending when it hears of it.
struct Gossip {
    buckets: Vec<Bucket>,
    /// For each region, what it will hear and when, in order.
    news: Vec<VecDeque<(Time, f64)>>,
    /// For each region, the last round in which it had something to tell.
    told: Vec<u64>,
}

impl Design for Gossip {
    fn new(whole: Bucket, nodes: usize) -> Gossip {
        Gossip { buckets: vec![whole; nodes], news: vec![VecDeque::new(); nodes], told: vec![0; nodes] }
    }

    fn consult(&mut self, at: Time, node: usize, _: f64, _: &RoundTrips, _: &mut u64) -> &mut Bucket {
        while let Some((heard, spent)) = self.news[node].pop_front_if(|(heard, _)| *heard <= at) {
            self.buckets[node].refill(heard).tokens -= spent;
        }
        self.buckets[node].refill(at)
    }

    fn take(&mut self, at: Time, node: usize, amount: f64, trips: &RoundTrips, sent: &mut u64) {
        self.buckets[node].tokens -= amount;
        let round = at.0 / GOSSIP_EVERY.0 + 1;
        let is_first = std::mem::replace(&mut self.told[node], round) != round;
        for (peer, news) in self.news.iter_mut().enumerate().filter(|(peer, _)| *peer != node) {
            let heard = Time(round * GOSSIP_EVERY.0) + trips[node][peer].scaled(1, 2);
            let place = news.partition_point(|(earlier, _)| *earlier < heard);
            match news.get_mut(place).filter(|(same, _)| *same == heard) {
                Some((_, spent)) => *spent += amount,
                None => news.insert(place, (heard, amount)),
            }
            *sent += u64::from(is_first);
        }
    }
}

fn run<D: Design>(shape: &Shape, demand: &Demand) -> Run {
    let trips = &shape.geography.round_trips;
    let mut counters: Vec<D> = demand.full_buckets().map(|whole| D::new(whole, trips.len())).collect();
    let (mut run, mut sent) = (Run::default(), 0);
    for (position, (arrival, charges)) in shape.arrivals.iter().zip(&demand.charges).enumerate() {
        let mut fits = true;
        for &(counter, amount) in charges {
            fits &= counters[counter].consult(arrival.at, arrival.node, amount, trips, &mut sent).covers(amount);
        }
        if fits {
            for &(counter, amount) in charges {
                counters[counter].take(arrival.at, arrival.node, amount, trips, &mut sent);
            }
            run.admitted.push((arrival.at, position));
        }
        run.decided_locally += usize::from(D::is_local(arrival.node));
    }
    Run { bytes: sent * BYTES_PER_COUNTER, ..run }
}

pub(super) fn run_all(shape: &Shape, demand: &Demand) -> Vec<(&'static str, Run)> {
    vec![
        ("central bucket", run::<Central>(shape, demand)),
        ("even split", run::<EvenSplit>(shape, demand)),
        ("coordinator, 2 s", run::<Coordinator>(shape, demand)),
        ("gossip, 100 ms", run::<Gossip>(shape, demand)),
    ]
}
