//! Budgets, allocations, concurrency and reservations under faults: P3, P4 and P6.
//!
//! Clients repeat, misdirect and reorder their requests, and keep a [`Record`] of what they were
//! told. Each admission is judged against that record as it is answered. Once the faults are over, an
//! [`Audit`] compares the record with the nodes, and then takes a quota's last unit.

mod audit;
mod clients;
mod limits;
mod record;
mod wire;

use fastrand::Rng;
use quotamesh_protocol::Span;

use self::audit::Audit;
use self::clients::Clients;
use self::record::Record;
use self::wire::Wire;
use crate::Workload;
use crate::fuzz::Dice;
use crate::world::{Notice, Setup, World};

const ORGS: [&str; 2] = ["acme", "zeta"];

const ACT: u64 = 0;
const WEIGH: u64 = 1;
const WEIGH_EVERY: Span = Span::from_millis(1_500);

struct Stock {
    wire: Wire,
    record: Record,
    clients: Clients,
    audit: Audit,
}

pub fn build(random: &mut Rng, setup: &mut Setup) -> Vec<Box<dyn Workload>> {
    setup.limits.extend(limits::some_limits(random));
    let (clients, audit) = (Clients::new(random.fork()), Audit::new(random.fork()));
    vec![Box::new(Stock { wire: Wire::new(), record: Record::default(), clients, audit })]
}

impl Stock {
    fn hear(&mut self, world: &mut World) {
        while let Some((sent, heard)) = self.wire.next_answer() {
            world.note(format_args!("n{} answers {:?}: {heard:?}", sent.node, sent.what));
            let judged = self.record.hear(world, &sent, &heard).and_then(|()| self.audit.hear(&sent, heard));
            judged.unwrap_or_else(|what| world.fail(what));
        }
    }
}

impl Workload for Stock {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        match *notice {
            Notice::Began => [ACT, WEIGH].into_iter().for_each(|token| world.set_timer(Span::from_millis(200), token)),
            Notice::Stepped(_) => self.hear(world),
            Notice::Closed { node, .. } => {
                self.hear(world);
                self.wire.abandon(node);
            }
            Notice::Committed(_) => self.record.note_charter(world.log.charter()),
            Notice::Timer(ACT) if !world.is_calm() => {
                self.clients.act(world, &mut self.wire, &mut self.record);
                world.set_timer(self.clients.random.gap(self.clients.mean_gap), ACT);
            }
            Notice::Timer(WEIGH) => {
                audit::weigh(world, &self.record, false).unwrap_or_else(|what| world.fail(what));
                world.set_timer(WEIGH_EVERY, WEIGH);
            }
            _ => {}
        }
    }

    fn unrecovered(&mut self, world: &mut World) -> Option<String> {
        self.audit.advance(world, &mut self.wire, &mut self.record).unwrap_or_else(|what| {
            world.fail(what);
            Some("the audit has failed".to_owned())
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::fuzz::{self, Options};

    #[test]
    fn stock_keeps_its_promises_under_faults() {
        for seed in 0..16 {
            let outcome = fuzz::run(seed, Options { only: Some("stock"), ..Options::default() });
            assert_eq!(outcome.result.err(), None, "seed {seed}");
        }
    }
}
