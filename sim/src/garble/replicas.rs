//! What nodes replicate beside the log: the catalog's document, and the meters' records.

use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use quotamesh_protocol::catalog::{Author, Catalog, Edit, LimitsFile};
use quotamesh_protocol::charter::{Charter, KeyOverride};
use quotamesh_protocol::disk::MemoryDisk;
use quotamesh_protocol::journal::Journal;
use quotamesh_protocol::limit::Quantity;
use quotamesh_protocol::{Key, NodeId, codec, meter};

use super::text::LIMITS;
use super::{TRIES, Tally, mutate};
use crate::fuzz::{Dice, STORM};
use crate::world::{Notice, Setup, World};
use crate::{Simulation, Workload};

const WRITER: NodeId = NodeId(1);
const READER: NodeId = NodeId(2);

fn open_catalog(disk: &MemoryDisk, node: NodeId) -> (Catalog, Arc<Journal>) {
    let journal = Arc::new(Journal::open(disk, Box::new(|| ())).expect("only the catalog has written to it"));
    (Catalog::open(disk, journal.clone(), node, 0).expect("a catalog can read what it has stored"), journal)
}

/// A document with two versions, a draft and a request, as it is sent to a node that has none of it.
fn whole_document() -> (Vec<u8>, Charter) {
    let parse = |text: &str| LimitsFile::parse(text).expect("the sample is valid");
    let mut charter =
        Charter::clone(Simulation::new(Setup::new(1, 0, parse(LIMITS).limits), Vec::new()).world.log.charter());
    let (mut catalog, author) = (open_catalog(&MemoryDisk::default(), WRITER).0, Author::default());
    let edit = |burst: &str| Edit { file: parse(&LIMITS.replace("burst = 20", burst)), reset: Default::default() };
    catalog.record_founding(&charter, author.clone(), |_, _| ());
    catalog.edit(&charter, &edit("burst = 30"), &author, |_, _| ()).expect("a burst may change");
    let proposal = catalog.activate(&charter, 0).expect("the draft is ready");
    charter.apply(charter.index + 1, 1, proposal.entry).expect("nothing has overtaken it");
    catalog.edit(&charter, &edit("burst = 40"), &author, |_, _| ()).expect("a burst may change");
    let more = (Key::of([]), KeyOverride { quantity: Quantity::Allocation(1 << 40), expires_ms: None });
    catalog.request_increase(&charter, "storage", more, author, |_, _| ()).expect("the limit is adjustable");
    catalog.handle_gossip(READER, Default::default()).expect("it holds no change");
    (codec::encode(&catalog.gossip_for(READER)), charter)
}

/// What a catalog takes in, it must be able to show, pass on, and read again after a restart.
pub fn documents(seed: u64) -> Tally {
    let (mut random, mut tally, (bytes, charter)) = (Rng::with_seed(seed), Tally::default(), whole_document());
    for _ in 0..TRIES {
        let mut disk = MemoryDisk::default();
        let (mut catalog, journal) = open_catalog(&disk, READER);
        let gossip = codec::decode(&mutate::binary(&mut random, &bytes));
        if tally.count(gossip.and_then(|gossip| catalog.handle_gossip(WRITER, gossip))).is_none() {
            continue;
        }
        catalog.gossip_for(WRITER);
        let _ = (catalog.history(&charter).count(), catalog.file_at(&charter, 1));
        catalog.increases(false).iter().for_each(|increase| _ = increase.verdict_by_rule(&charter));
        catalog.activate(&charter, 0);
        disk.apply(journal.take().map(|batch| batch.writes).unwrap_or_default());
        open_catalog(&disk, WRITER);
    }
    tally
}

/// The metering workload, with a mutated copy of some messages arriving just before the true one.
struct Forger {
    metering: Box<dyn Workload>,
    random: Rng,
    tally: Tally,
}

impl Workload for Forger {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        if let Notice::Parcel { from, to, content } = notice {
            let bytes = codec::encode(content.downcast_ref::<meter::Message>().expect("the meters post nothing else"));
            let forged = self.tally.count(codec::decode::<meter::Message>(&mutate::binary(&mut self.random, &bytes)));
            // A meter halts when told that it has lost records, and then reads no more.
            if let Some(forged) = forged.filter(|_| self.random.chance(0.3)) {
                self.metering.notice(world, &Notice::Parcel { from: *from, to: *to, content: Rc::new(forged) });
            }
        }
        self.metering.notice(world, notice);
    }
}

pub fn meter_messages(seed: u64) -> Tally {
    let (mut random, mut setup) = (Rng::with_seed(seed), Setup { seed, ..Setup::new(3, 0, Vec::new()) });
    let metering = crate::metering::build(&mut random, &mut setup).remove(0);
    let mut simulation = Simulation::new(setup, vec![Box::new(Forger { metering, random, tally: Tally::default() })]);
    simulation.world.is_lenient = true;
    let _ = simulation.run_for(STORM.scaled(1, 2));
    simulation.workload::<Forger>().expect("it is the only one").tally
}
