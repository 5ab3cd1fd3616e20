//! A mesh with real Ed25519 keys takes a lease only from a fresh grant that a member has signed.

use std::sync::Arc;

use quotamesh_protocol::catalog::LimitsFile;
use quotamesh_protocol::charter::{Entry, Identity};
use quotamesh_protocol::disk::MemoryDisk;
use quotamesh_protocol::journal::Journal;
use quotamesh_protocol::mesh::message::{Grant, LeaseMessage, Signed};
use quotamesh_protocol::mesh::{Config, Lease, Mesh, Message, Output};
use quotamesh_protocol::request::{Charge, Refusal, Request};
use quotamesh_protocol::signing::{Ed25519, Signer};
use quotamesh_protocol::{NodeId, Now, Span, codec};

const HOLDER: NodeId = NodeId(1);
const LEADER: NodeId = NodeId(2);
const THIRD: NodeId = NodeId(3);
const STRANGER: NodeId = NodeId(4);
const LEASE: Span = Span::from_secs(10);
const LIMITS: &str = "[[limit]]\nname = 'api'\nresource = 'api'\nrate = '300/s'\non_partition = 'stop'";

fn key_of(node: NodeId) -> Ed25519 {
    Ed25519::from_secret(&[node.0 as u8; 32])
}

/// `grant` in the name of `signer`, signed with the key of `key`.
fn signed(grant: &Grant, signer: NodeId, key: NodeId) -> Signed {
    let body = LeaseMessage::Grant(grant.clone());
    Signed { signer, signature: key_of(key).sign(&codec::encode(&(signer, &body))), body }
}

/// One member of three; the test plays the others.
struct Holder {
    mesh: Mesh,
    journal: Arc<Journal>,
    disk: MemoryDisk,
    now: Now,
}

impl Holder {
    fn start(disk: MemoryDisk, now: Now) -> Holder {
        let journal = Arc::new(Journal::open(&disk, Box::new(|| {})).unwrap());
        let config = Config { id: HOLDER, signer: Box::new(key_of(HOLDER)), shards: 1, seed: 1, wake: Box::new(|| {}) };
        let mut mesh = Mesh::open(config, &disk, journal.clone(), now).unwrap();
        let identity = |id: NodeId| Identity {
            id,
            name: id.to_string(),
            region: "eu".to_owned(),
            address: String::new(),
            public_key: key_of(id).public_key(),
        };
        let (members, catalog) =
            ([HOLDER, LEADER, THIRD].map(identity).into(), LimitsFile::parse(LIMITS).unwrap().founding());
        mesh.handle_entry(now, 1, 1, Entry::Found { lease: LEASE, members, catalog }).unwrap();
        mesh.handle_leader(now, Some(LEADER), 1);
        Holder { mesh, journal, disk, now }
    }

    /// Lets time pass, and gives the grant that would answer the latest renewal.
    fn wait(&mut self, span: Span) -> Option<Grant> {
        self.now.time = self.now.time + span;
        let mut outputs = self.mesh.poll(self.now);
        while let Some(batch) = self.journal.take() {
            self.disk.apply(batch.writes);
            self.journal.synced(batch.upto);
            outputs.extend(self.mesh.poll(self.now));
        }
        outputs.into_iter().rev().find_map(|output| {
            let Output::Send { message: Message::Lease(signed), .. } = output else { return None };
            let LeaseMessage::Renewal(renewal) = signed.body else { return None };
            Some(Grant {
                holder: HOLDER,
                incarnation: renewal.incarnation,
                number: renewal.number,
                generation: 0,
                epoch: 1,
            })
        })
    }

    fn deliver(&mut self, signed: Signed) -> Option<Lease> {
        self.mesh.handle_message(self.now, THIRD, Message::Lease(Box::new(signed)));
        self.mesh.status(self.now).lease
    }

    #[track_caller]
    fn assert_ignores(&mut self, signed: Signed) {
        let before = (self.mesh.status(self.now), self.journal.end());
        self.deliver(signed);
        assert_eq!((self.mesh.status(self.now), self.journal.end()), before);
        assert_eq!(self.refusal(), Some(Refusal::NoLease));
    }

    fn refusal(&self) -> Option<Refusal> {
        let request = Request { charges: &[Charge { resource: "api", labels: &[], amount: 1 }], ..Request::default() };
        self.mesh.limiter().check(self.now, &request, || panic!("it never waits")).unwrap().unwrap().refusal
    }
}

#[test]
fn a_forged_or_altered_grant_gives_no_lease_and_the_real_one_still_does() {
    let mut holder = Holder::start(MemoryDisk::default(), Now::default());
    let grant = holder.wait(Span::ZERO).unwrap();
    let real = signed(&grant, LEADER, LEADER);
    holder.assert_ignores(signed(&grant, LEADER, STRANGER));
    holder.assert_ignores(signed(&grant, LEADER, THIRD));
    holder.assert_ignores(signed(&grant, STRANGER, STRANGER));
    holder.assert_ignores(Signed { signature: Vec::new(), ..real.clone() });
    for other in [Grant { holder: THIRD, ..grant }, Grant { epoch: 2, ..grant }, Grant { number: 9, ..grant }] {
        holder.assert_ignores(Signed { signature: signed(&other, LEADER, LEADER).signature, ..real.clone() });
    }
    for byte in 0..real.signature.len() {
        let mut damaged = real.clone();
        damaged.signature[byte] ^= 1;
        holder.assert_ignores(damaged);
    }
    assert!(holder.deliver(real).is_some());
    holder.wait(Span::from_secs(1));
    assert_eq!(holder.refusal(), None);
}

#[test]
fn a_replayed_grant_neither_extends_a_lease_nor_brings_one_back_after_a_restart() {
    let mut holder = Holder::start(MemoryDisk::default(), Now::default());
    let grant = holder.wait(Span::ZERO).unwrap();
    let real = signed(&grant, LEADER, LEADER);
    let lease = holder.deliver(real.clone()).unwrap();
    holder.wait(LEASE.scaled(1, 2));
    assert_eq!(holder.deliver(real.clone()), Some(lease));
    holder.wait(LEASE);
    holder.assert_ignores(real.clone());

    let mut holder = Holder::start(holder.disk, holder.now);
    assert_eq!(holder.wait(Span::ZERO).unwrap().number, grant.number, "only the incarnation tells them apart");
    holder.assert_ignores(real);
}

#[test]
fn a_grant_that_was_held_back_runs_from_when_it_was_asked_for() {
    let mut holder = Holder::start(MemoryDisk::default(), Now::default());
    let grant = holder.wait(Span::ZERO).unwrap();
    holder.wait(LEASE);
    holder.deliver(signed(&grant, LEADER, LEADER));
    assert_eq!(holder.refusal(), Some(Refusal::NoLease));
}
