//! Usage metering under every fault: duplicated, late and reordered events, changes of window, and replays.
//!
//! Throughout, a node that calls its usage complete must count all that was acknowledged, once; no statement
//! may change; and `reconcile` must find nothing. After healing, the aggregates, statements, alerts and
//! ledger of every node must agree with the clients' [`Tally`](tally::Tally).

mod clients;
mod judge;
mod meters;
mod tally;

use std::sync::mpsc;

use fastrand::Rng;
use quotamesh_protocol::charter::{CatalogChange, Entry, KeyOverride};
use quotamesh_protocol::limit::{Calendar, Limit, Period, Quantity};
use quotamesh_protocol::meter::{Config, Message};
use quotamesh_protocol::{Key, NodeId, Span};

use self::clients::Clients;
use self::judge::Judge;
use self::meters::Meters;
use crate::Workload;
use crate::fuzz::Dice;
use crate::world::{Notice, Setup, World};

/// The name of the budget and of its resource.
const RESOURCE: &str = "metered";
/// A second budget, which only operators change.
const ADJUSTED: &str = "adjusted";
const TENANTS: [&str; 2] = ["ann", "bob"];
const GRACE_MS: i64 = 3_000;
/// The timers below it are the meters'.
const ACT: u64 = u64::MAX;

/// Answers come through callbacks that must be `Send`.
type Mailbox<T> = (mpsc::Sender<T>, mpsc::Receiver<T>);

struct Metering {
    random: Rng,
    mean_gap: Span,
    meters: Meters,
    clients: Clients,
    judge: Judge,
}

fn some_budget(random: &mut Rng) -> Limit {
    let (period, amount) =
        random.pick(&[(Period::Second, 60), (Period::Minute, 300), (Period::Minute, 2_000), (Period::Day, 500)]);
    let limit = Limit::new(RESOURCE, RESOURCE, Quantity::Budget { amount, calendar: Calendar::utc(period) });
    Limit { per: vec!["org".to_owned()], soft: vec![0.25, 0.5], ..limit }
}

pub fn build(random: &mut Rng, setup: &mut Setup) -> Vec<Box<dyn Workload>> {
    let adjusted = Quantity::Budget { amount: 100, calendar: Calendar::utc(Period::Minute) };
    setup.limits.extend([some_budget(random), Limit::new(ADJUSTED, ADJUSTED, adjusted)]);
    let (usual, has_long_retention) = (Config::new(NodeId::default()), random.chance(0.7));
    let config = Config {
        retention_ms: if has_long_retention { usual.retention_ms } else { 7_000 },
        grace_ms: GRACE_MS,
        interval: Span::from_secs(2),
        buffer_bytes: random.pick(&[1_024, 4_096, 1 << 20]),
        ..usual
    };
    vec![Box::new(Metering {
        mean_gap: Span::from_millis(random.pick(&[600, 1_500, 3_000])),
        meters: Meters::new(config, !has_long_retention, setup.round_trips.len()),
        clients: Clients::new(random.fork(), has_long_retention),
        judge: Judge::default(),
        random: random.fork(),
    })]
}

impl Metering {
    fn act(&mut self, world: &mut World) {
        let node = self.random.usize(world.places());
        let is_able =
            world.hosts[node].mesh().is_some_and(|mesh| mesh.charter().members.contains_key(&world.hosts[node].id));
        match self.random.u8(..100) {
            _ if !is_able => {}
            0..4 => self.change_windows(world),
            4..6 => self.clients.replay(world, &mut self.meters, node),
            6..9 => self.judge.reconcile(world, &mut self.meters, node, self.random.bool()),
            9..19 => self.judge.probe(world, &mut self.meters, node, self.clients.tally.acknowledged),
            19..29 => self.judge.deliver_alerts(world, &mut self.meters, node),
            _ => self.clients.act(world, &mut self.meters, node),
        }
    }

    /// Starts the budget again with another period, or moves one key's day to another zone.
    fn change_windows(&mut self, world: &mut World) {
        let charter = world.log.charter();
        let Some(Quantity::Budget { amount, calendar }) = charter.limit(RESOURCE).map(|active| &active.limit.quantity)
        else {
            return;
        };
        let entry = if calendar.period == Period::Day && self.random.chance(0.7) {
            let timezone = Some(self.random.pick(&["Etc/GMT+1", "Etc/GMT-1", "UTC"]).to_owned());
            let quantity = Quantity::Budget { amount: *amount, calendar: Calendar { timezone, ..calendar.clone() } };
            let changes =
                vec![(Key::of([self.random.pick(&TENANTS)]), Some(KeyOverride { quantity, expires_ms: None }))];
            Entry::Overrides { limit: RESOURCE.to_owned(), changes }
        } else {
            let (put, reset) = (vec![some_budget(&mut self.random)], vec![RESOURCE.to_owned()]);
            Entry::Catalog(CatalogChange { base_version: charter.version, put, reset, ..CatalogChange::default() })
        };
        world.submit(entry);
    }
}

impl Workload for Metering {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        match notice {
            _ if self.judge.is_satisfied => return,
            Notice::Began | Notice::Timer(ACT) if !world.is_calm() => {
                self.act(world);
                world.set_timer(self.random.gap(self.mean_gap), ACT);
            }
            Notice::Opened(node) => self.meters.open(world, *node),
            Notice::Closed { node, .. } => {
                self.meters.close(*node);
                self.judge.forget(*node);
            }
            Notice::Stepped(node) => self.meters.attend(world, *node),
            Notice::Timer(node) if *node != ACT => self.meters.attend(world, *node as usize),
            Notice::Parcel { from, to, content } => {
                let message = content.downcast_ref::<Message>().expect("the meters post nothing else");
                self.meters.receive(world, *from, *to, message);
            }
            _ => return,
        }
        self.clients.collect_answers();
        self.judge.watch(world, &self.meters, &mut self.clients.tally);
    }

    fn unrecovered(&mut self, world: &mut World) -> Option<String> {
        self.judge.disagreement(world, &mut self.meters, &mut self.clients.tally)
    }
}

#[cfg(test)]
mod tests {
    use crate::fuzz::{self, Options};

    #[test]
    fn every_node_agrees_with_the_tally_after_healing() {
        for seed in 0..16 {
            let outcome = fuzz::run(seed, Options { only: Some("metering"), ..Options::default() });
            assert!(outcome.result.is_ok(), "seed {seed}: {:?}", outcome.result);
        }
    }
}
