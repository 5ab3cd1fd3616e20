//! Random kills, pauses, partitions and loss under greedy clients, with their history judged against the bounds.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use quotamesh_protocol::Span;
use quotamesh_protocol::catalog::notation::{parse_span, span_text};
use quotamesh_protocol::limit::Kind;
use tokio::time::sleep;

use crate::{Cluster, Counter, Findings, Plan, Process, until};

const LIMITS: [(&str, &str); 5] = [
    ("keep", "rate = '600/min'; burst = 120; on_partition = 'keep'"),
    ("stop", "rate = '600/min'; burst = 120; on_partition = 'stop'"),
    ("emergency", "rate = '60/min'; burst = 60; on_partition = 'stop'; emergency = 10"),
    ("durable", "rate = '600/h'; burst = 300"),
    ("budget", "budget = '300/month'"),
];
/// Tokens that a fault wastes would hide any that it mints. So besides one key that is drained everywhere all the
/// time, each limit has young keys, which are raided from a few nodes at a time while their history is tight.
const KEYS_UNDER_RAID: usize = 3;
const RAIDS_AT_ONCE: usize = 3;
const RAID_EVERY: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, clap::Args)]
pub struct Chaos {
    /// Picks the faults and the raids. Timing is the machine's, so a seed repeats a run only roughly
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// How long faults go on
    #[arg(long, default_value = "20m", value_parser = parse_span)]
    pub duration: Span,
    /// How many nodes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(2..=9))]
    pub nodes: u8,
    /// The mesh's lease. A fault lasts a few of them, so a short one packs more faults into a run
    #[arg(long, default_value = "5s", value_parser = parse_span)]
    pub lease: Span,
    /// How long a greedy client rests after a refusal; raise it for a lighter load
    #[arg(long, default_value = "100ms", value_parser = parse_span)]
    pub pause: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Stop,
    Pause,
    Isolate,
    Cut,
    CutOneWay,
    Loss,
}

const FAULTS: [Fault; 7] =
    [Fault::Kill, Fault::Stop, Fault::Pause, Fault::Isolate, Fault::Cut, Fault::CutOneWay, Fault::Loss];

#[derive(Clone, Copy, PartialEq)]
enum State {
    Up,
    Paused,
    Down,
}

/// Brings faults about, several at a time, and mends them.
struct Nemesis<'a> {
    cluster: &'a Cluster,
    random: Rng,
    states: Vec<State>,
    /// Faults are dealt from a shuffled deck, so that even a short run meets most kinds.
    deck: Vec<Fault>,
    counts: BTreeMap<Fault, usize>,
    began: Instant,
}

impl Nemesis<'_> {
    fn log(&self, text: &str) {
        println!("{:7.1}s {text}", self.began.elapsed().as_secs_f64());
    }

    async fn strike(&mut self) {
        if self.deck.is_empty() {
            self.deck.extend(FAULTS);
            self.random.shuffle(&mut self.deck);
        }
        let (count, relay) = (self.states.len(), &self.cluster.relay);
        let (fault, number) = (self.deck.pop().expect("it has just been filled"), self.random.usize(..count));
        let (node, other) = (&self.cluster[number], (number + self.random.usize(1..count)) % count);
        match (fault, self.states[number]) {
            (Fault::Kill, State::Up | State::Paused) => {
                assert_alive(node);
                node.kill();
                self.states[number] = State::Down;
            }
            (Fault::Stop, State::Up) => {
                // A process that has only just started does not yet handle the signal.
                node.ready().await;
                node.stop().await;
                self.states[number] = State::Down;
            }
            (Fault::Pause, State::Up) => {
                node.pause();
                self.states[number] = State::Paused;
            }
            (Fault::Kill | Fault::Stop | Fault::Pause, _) => return,
            (Fault::Isolate, _) => relay.isolate(number),
            (Fault::Cut, _) => relay.cut(number, other),
            (Fault::CutOneWay, _) => relay.cut_one_way(number, other),
            (Fault::Loss, _) => relay.set_loss(0.3 * self.random.f64()),
        }
        *self.counts.entry(fault).or_default() += 1;
        self.log(&match fault {
            Fault::Loss => "Loss".to_owned(),
            Fault::Cut | Fault::CutOneWay => format!("{fault:?} {} to {}", node.name, self.cluster[other].name),
            _ => format!("{fault:?} {}", node.name),
        });
    }

    /// Mends the network, and each node, with this chance.
    fn mend(&mut self, chance: f64) {
        if self.random.f64() < chance {
            self.cluster.relay.heal();
            self.cluster.relay.set_loss(0.0);
            self.log("Heal");
        }
        for (number, node) in self.cluster.nodes.iter().enumerate() {
            match (self.states[number], self.random.f64() < chance) {
                (State::Up, _) => assert_alive(node),
                (_, false) => {}
                (state, true) => {
                    if state == State::Paused {
                        node.resume()
                    } else {
                        node.spawn()
                    }
                    self.states[number] = State::Up;
                    self.log(&format!("Revive {}", node.name));
                }
            }
        }
    }

    async fn rage(&mut self, duration: Duration, lease: Duration) {
        while self.began.elapsed() < duration {
            for _ in 0..self.random.u8(1..=2) {
                self.strike().await;
            }
            // Mostly brief, and now and then long enough for a lease to be reclaimed.
            sleep(lease.mul_f64(0.05 + 2.0 * self.random.f64().powi(2))).await;
            self.mend(0.6);
            sleep(lease.mul_f64(self.random.f64().powi(2))).await;
        }
        self.mend(1.0);
    }
}

fn assert_alive(node: &Process) {
    assert!(node.is_running(), "{} exited of its own accord", node.name);
}

fn months_since_year_zero() -> u64 {
    let today = Timestamp::now().to_zoned_datetime(TimeZone::UTC);
    today.year() as u64 * 12 + today.month() as u64
}

impl Chaos {
    pub async fn run(&self) -> Findings {
        let mut keys = LIMITS.map(|(name, terms)| vec![Counter::parse(name, terms)]);
        let (limits, lease) = (Counter::limits_file(keys.iter().flatten()), span_text(self.lease));
        let flags = [("--lease", lease.as_str()), ("--rotate-every", "20s")];
        let plan = Plan { nodes: self.nodes.into(), limits: &limits, flags: &flags, distant: true };
        let (cluster, first_month) = (Cluster::start(plan).await, months_since_year_zero());
        let (mut random, states) = (Rng::with_seed(self.seed), vec![State::Up; plan.nodes]);
        let (counts, began) = (BTreeMap::new(), Instant::now());
        let mut nemesis = Nemesis { cluster: &cluster, random: random.fork(), states, deck: Vec::new(), counts, began };
        let clients = keys.each_ref().map(|keys| keys[0].greedy(&cluster.nodes, 3 * Duration::from(self.pause)));
        tokio::select! {
            () = nemesis.rage(self.duration.into(), self.lease.into()) => {}
            () = self.raid(&cluster, &mut keys, random) => {}
        }
        let (mut findings, mended) = (Findings::default(), Instant::now());
        recover(&cluster, &keys).await;
        drop(clients);
        let (recovery, faults) = (mended.elapsed(), &nemesis.counts);
        findings
            .promise(!faults.is_empty(), format!("every limit serves at every node {recovery:.1?} after {faults:?}"));
        for keys in &keys {
            let limit = &keys[0].limit;
            let allowance = match limit.quantity.kind() {
                Kind::Budget => limit.quantity.size() * (months_since_year_zero() - first_month),
                _ => limit.emergency * u64::from(self.nodes),
            };
            findings.bound(&keys.iter().collect::<Vec<_>>(), allowance);
        }
        findings
    }

    /// Adds to each limit's keys, and never returns.
    async fn raid(&self, cluster: &Cluster, keys: &mut [Vec<Counter>], mut random: Rng) {
        let mut raids = VecDeque::new();
        loop {
            let keys = &mut keys[random.usize(..keys.len())];
            if keys.len() == 1 || random.u8(..4) == 0 {
                keys.push(keys[0].of_tenant(keys.len()));
            }
            let key = &keys[random.usize(keys.len().saturating_sub(KEYS_UNDER_RAID).max(1)..keys.len())];
            let mut nodes = cluster.nodes.clone();
            random.shuffle(&mut nodes);
            let nodes = &nodes[..random.usize(1..=nodes.len())];
            // A nibble leaves tokens behind, for a fault to lose or to double.
            raids.push_back(if random.bool() {
                key.greedy(nodes, self.pause.into())
            } else {
                let (key, node, amount) = (key.clone(), nodes[0].clone(), random.u64(1..key.limit.quantity.size() / 2));
                [async move { _ = key.ask(&node, amount).await }].into_iter().collect()
            });
            if raids.len() > RAIDS_AT_ONCE {
                raids.pop_front();
            }
            sleep(RAID_EVERY).await;
        }
    }
}

/// Waits until every node admits a request for a new key of every limit.
async fn recover(cluster: &Cluster, keys: &[Vec<Counter>]) {
    cluster.settled(cluster.nodes.len()).await;
    for (node, keys) in cluster.nodes.iter().flat_map(|node| keys.iter().map(move |keys| (node, keys))) {
        let key = keys[0].of_tenant(format!("after-{}", node.name));
        let is_served = async || key.ask(node, 1).await.is_admitted();
        until(&format!("{} serves {} again", node.name, key.limit.name), is_served).await;
    }
}
