//! What nodes send and store.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use quotamesh_protocol::charter::{Charter, Entry};
use quotamesh_protocol::journal::Journal;
use quotamesh_protocol::mesh::{Config, Mesh, Message};
use quotamesh_protocol::signing::Signer;
use quotamesh_protocol::{Span, codec};

use super::{TRIES, Tally, mutate};
use crate::Simulation;
use crate::fuzz::{self, Dice, Options, STORM};
use crate::world::CheapSigner;

/// The fuzzer's run for the seed, some way in.
fn under_way(seed: u64, random: &mut Rng) -> Simulation {
    let mut simulation = fuzz::simulation(seed, Options::default());
    let _ = simulation.run_for(Span::from_secs(1) + random.up_to(STORM.scaled(1, 2)));
    simulation
}

/// The fuzzer's run for the seed, which goes on whatever is broken.
fn unjudged(seed: u64) -> Simulation {
    let mut simulation = fuzz::simulation(seed, Options { only: Some("changes"), trace: false });
    simulation.world.is_lenient = true;
    simulation
}

pub fn messages(seed: u64) -> Tally {
    let (mut random, mut tally, mut simulation) = (Rng::with_seed(seed), Tally::default(), unjudged(seed));
    let overheard = Rc::new(RefCell::new(Vec::new()));
    let ear = overheard.clone();
    simulation.world.network.trap = Some(Box::new(move |from, to, message| {
        ear.borrow_mut().push((from, to, codec::encode(message)));
        false
    }));
    for _ in 0..TRIES {
        let _ = simulation.run_for(Span::from_millis(200));
        for (from, to, bytes) in overheard.take() {
            let Some(mut message) = tally.count(codec::decode(&mutate::binary(&mut random, &bytes))) else { continue };
            if let Message::Lease(signed) = &mut message {
                signed.signature = CheapSigner(signed.signer).sign(&codec::encode(&(signed.signer, &signed.body)));
            }
            // Too much garbage leaves no session alive to be misled.
            if random.chance(if bytes.len() > 80 { 0.5 } else { 0.05 }) {
                simulation.world.deliver(from, to, message);
            }
        }
    }
    tally
}

pub fn entries(seed: u64) -> Tally {
    let (mut random, mut tally, mut simulation) = (Rng::with_seed(seed), Tally::default(), unjudged(seed));
    for _ in 0..TRIES {
        let _ = simulation.run_for(Span::from_millis(200));
        let world = &mut simulation.world;
        let mut entry = random.choice(world.log.committed()).expect("the mesh was founded").entry.clone();
        if let Entry::Found { catalog, .. } | Entry::Catalog(catalog) = &mut entry {
            catalog.base_version = world.log.charter().version;
            entry = Entry::Catalog(catalog.clone());
        }
        if let Some(entry) = tally.count(codec::decode(&mutate::binary(&mut random, &codec::encode(&entry)))) {
            world.submit(entry);
        }
    }
    tally
}

pub fn snapshots(seed: u64) -> Tally {
    let (mut random, mut tally) = (Rng::with_seed(seed), Tally::default());
    let bytes = codec::encode(under_way(seed, &mut random).world.log.charter());
    for _ in 0..TRIES {
        tally.count(codec::decode::<Charter>(&mutate::binary(&mut random, &bytes)));
    }
    tally
}

/// One record is damaged or missing. The node must refuse to start, or start.
pub fn disks(seed: u64) -> Tally {
    let (mut random, mut tally) = (Rng::with_seed(seed), Tally::default());
    let world = under_way(seed, &mut random).world;
    for _ in 0..TRIES {
        let node = random.usize(world.places());
        let (id, now, mut disk) = (world.hosts[node].id, world.now(node), world.hosts[node].disk.clone());
        let Some(key) = random.choice(disk.0.keys()).cloned() else { continue };
        let value = disk.0.remove(&key).filter(|_| random.chance(0.9));
        disk.0.extend(value.map(|value| (key, mutate::binary(&mut random, &value))));
        let config = Config { id, signer: Box::new(CheapSigner(id)), shards: 1, seed, wake: Box::new(|| ()) };
        let opened =
            Journal::open(&disk, Box::new(|| ())).and_then(|journal| Mesh::open(config, &disk, Arc::new(journal), now));
        if let Some(mut mesh) = tally.count(opened) {
            mesh.poll(now);
        }
    }
    tally
}
