//! Three catalogs and one log, driven by hand and then at random.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::*;
use crate::charter::{Charter, Identity, KeyOverride};
use crate::disk::MemoryDisk;
use crate::journal::Journal;
use crate::limit::{Limit, Quantity};
use crate::{Key, NodeId, Span};

struct Replica {
    disk: MemoryDisk,
    journal: Arc<Journal>,
    catalog: Catalog,
    /// It may lag behind the log.
    charter: Charter,
}

struct Mesh {
    nodes: Vec<Replica>,
    log: Charter,
    /// Each version as it was when it was active.
    versions: Vec<LimitsFile>,
    starts: u64,
}

fn by(name: &str) -> Author {
    Author { name: name.to_owned(), ..Author::default() }
}

fn file(sizes: &[(&str, u64)]) -> LimitsFile {
    let limit = |&(name, size)| Limit { adjustable: true, ..Limit::new(name, "r", Quantity::Allocation(size)) };
    LimitsFile { limits: sizes.iter().map(limit).collect(), reject_unmatched: Vec::new() }
}

impl Replica {
    fn open(disk: MemoryDisk, charter: Charter, seed: u64) -> Replica {
        let journal = Arc::new(Journal::open(&disk, Box::new(|| {})).unwrap());
        let catalog = Catalog::open(&disk, journal.clone(), NodeId(0), seed).unwrap();
        Replica { disk, journal, catalog, charter }
    }

    fn sync(&mut self) {
        self.disk.apply(self.journal.take().map(|batch| batch.writes).unwrap_or_default());
    }

    fn edit(&mut self, file: LimitsFile, reset: &[&str]) -> Result<Vec<Difference>, Refused> {
        let edit = Edit { file, reset: reset.iter().map(|name| name.to_string()).collect() };
        self.catalog.edit(&self.charter, &edit, &by("editor"), |_, _| {})
    }

    fn gossip_for(&mut self, peer: usize) -> Gossip {
        self.sync();
        self.catalog.gossip_for(NodeId(peer as u64))
    }

    fn review(&self) -> Review {
        self.catalog.review(&self.charter)
    }
}

impl Mesh {
    fn found(file: LimitsFile) -> Mesh {
        let (name, region, address) = Default::default();
        let members = vec![Identity { id: NodeId(0), name, region, address, public_key: [0; 32] }];
        let mut log = Charter::default();
        log.apply(1, 1, Entry::Found { lease: Span::from_secs(1), members, catalog: file.founding() }).unwrap();
        let mut nodes: Vec<_> = (0..3).map(|seed| Replica::open(MemoryDisk::default(), log.clone(), seed)).collect();
        nodes[0].catalog.record_founding(&log, by("founder"), |_, _| {});
        nodes[0].sync();
        Mesh { nodes, versions: vec![LimitsFile::active(&log)], log, starts: 3 }
    }

    fn crash(&mut self, node: usize) {
        self.starts += 1;
        self.nodes[node] = Replica::open(self.nodes[node].disk.clone(), self.nodes[node].charter.clone(), self.starts);
    }

    fn log(&mut self, proposal: Proposal) {
        match self.log.apply(self.log.index + 1, 1, proposal.entry) {
            Ok(()) if self.log.version > self.versions.len() as u64 => {
                self.versions.push(LimitsFile::active(&self.log))
            }
            Ok(()) | Err(crate::charter::Rejected::StaleVersion { .. }) => {}
            Err(other) => panic!("the leader proposed what it should have set aside: {other}"),
        }
    }

    fn proposal(&mut self, leader: usize) -> Option<Proposal> {
        let node = &mut self.nodes[leader];
        let proposal = node.catalog.activate(&node.charter, 0);
        node.sync();
        proposal
    }

    fn activate(&mut self, leader: usize) {
        self.nodes[leader].charter = self.log.clone();
        self.proposal(leader).into_iter().for_each(|proposal| self.log(proposal));
        self.nodes[leader].charter = self.log.clone();
    }

    fn heal(&mut self) {
        for _ in 0..3 {
            for (from, to) in [(0, 1), (1, 0), (1, 2), (2, 1), (2, 0), (0, 2)].repeat(2) {
                let gossip = self.nodes[from].gossip_for(to);
                self.nodes[to].catalog.handle_gossip(NodeId(from as u64), gossip).unwrap();
            }
            self.activate(0);
        }
        self.nodes.iter_mut().for_each(|node| node.charter = self.log.clone());
    }

    fn active(&self) -> LimitsFile {
        LimitsFile::active(&self.log)
    }
}

#[test]
fn concurrent_edits_of_different_limits_merge_and_equal_ones_agree() {
    let mut mesh = Mesh::found(file(&[("a", 1), ("b", 1)]));
    mesh.nodes[0].edit(file(&[("a", 2), ("b", 1)]), &[]).unwrap();
    mesh.nodes[1].edit(file(&[("a", 2), ("b", 1)]), &[]).unwrap();
    mesh.nodes[2].edit(file(&[("a", 1), ("c", 3)]), &[]).unwrap();
    mesh.heal();
    assert_eq!((mesh.active(), mesh.log.version), (file(&[("a", 2), ("c", 3)]), 2));
    assert_eq!(mesh.nodes[1].review(), Review::default());
}

#[test]
fn a_conflict_leaves_the_active_value_blocks_no_other_edit_and_waits_for_a_person() {
    let mut mesh = Mesh::found(file(&[("a", 1)]));
    mesh.nodes[1].edit(file(&[("a", 2)]), &[]).unwrap();
    mesh.nodes[2].edit(file(&[("a", 3), ("b", 1)]), &[]).unwrap();
    mesh.heal();
    assert_eq!(mesh.active(), file(&[("a", 1), ("b", 1)]));
    let node = &mut mesh.nodes[1];
    let drafts = node.review().conflicts.pop_first().unwrap().1.drafts;
    assert_eq!(drafts.len(), 2);
    let keep = drafts.iter().find(|draft| draft.value == file(&[("a", 3)])).unwrap().id();
    node.catalog.settle(&node.charter, "a", Some(&keep), &by("judge"), |_, _| {}).unwrap();
    mesh.heal();
    assert_eq!((mesh.active(), mesh.nodes[2].review()), (file(&[("a", 3), ("b", 1)]), Review::default()));
}

#[test]
fn a_held_edit_never_overwrites_a_change_that_its_author_did_not_see() {
    let mut mesh = Mesh::found(file(&[("a", 1)]));
    mesh.nodes[2].edit(file(&[("a", 9)]), &[]).unwrap();
    mesh.nodes[0].edit(file(&[("a", 2)]), &[]).unwrap();
    mesh.activate(0);
    // The holder then leads, with a document that lacks the other edit.
    mesh.activate(2);
    mesh.heal();
    assert_eq!((mesh.active(), mesh.nodes[0].review().conflicts.len()), (file(&[("a", 2)]), 1));
    let node = &mut mesh.nodes[0];
    node.catalog.settle(&node.charter, "a", None, &by("judge"), |_, _| {}).unwrap();
    mesh.heal();
    assert_eq!((mesh.log.version, mesh.nodes[2].review()), (2, Review::default()));
}

#[test]
fn a_held_edit_is_withdrawn_by_applying_the_active_file() {
    let mut mesh = Mesh::found(file(&[("a", 1)]));
    mesh.nodes[2].edit(file(&[("b", 9)]), &[]).unwrap();
    assert!(mesh.nodes[2].edit(file(&[("a", 1)]), &[]).unwrap().iter().all(|made| made.effect == Effect::Withdraw));
    mesh.heal();
    assert_eq!(mesh.log.version, 1);
}

#[test]
fn edits_that_give_one_resource_two_homes_conflict() {
    let mut mesh = Mesh::found(file(&[("a", 1), ("b", 1)]));
    for (node, home) in ["eu", "us"].into_iter().enumerate() {
        let mut homed = mesh.active();
        homed.limits[node].home = Some(home.to_owned());
        mesh.nodes[node].edit(homed, &[]).unwrap();
    }
    mesh.heal();
    assert_eq!((mesh.log.version, mesh.nodes[2].review().conflicts.len()), (1, 2));
}

#[test]
fn a_change_of_what_is_counted_needs_a_reset_which_happens_once() {
    let mut mesh = Mesh::found(file(&[("a", 1)]));
    let mut per_tenant = mesh.active();
    per_tenant.limits[0].per = vec!["tenant".to_owned()];
    assert!(matches!(mesh.nodes[1].edit(per_tenant.clone(), &[]), Err(Refused::Contradicts(_))));
    assert!(matches!(mesh.nodes[1].edit(per_tenant.clone(), &["b"]), Err(Refused::Invalid { .. })));
    mesh.nodes[1].edit(per_tenant.clone(), &["a"]).unwrap();
    mesh.heal();
    assert_eq!((mesh.active(), mesh.log.version, mesh.log.limit("a").unwrap().id.0), (per_tenant, 2, 2));
}

#[test]
fn a_difference_shows_only_the_overrides_that_differ() {
    let with = |rules: &[(&str, u64)]| {
        let rule = |(org, size): &(&str, u64)| format!("[[limit.override]]\nwhen.org = '{org}'\nallocation = {size}\n");
        let rules: String = rules.iter().map(rule).collect();
        LimitsFile::parse(&format!("[[limit]]\nname = 'a'\nresource = 'r'\nper = 'org'\nallocation = 9\n{rules}"))
            .unwrap()
    };
    let shown = |after| {
        let mut mesh = Mesh::found(with(&[("p*", 1), ("q*", 2), ("r*", 3), ("s*", 4)]));
        let initials = |text: String| text.split("org = \"").skip(1).map(|rest| &rest[..1]).collect::<String>();
        mesh.nodes[0].edit(after, &[]).unwrap()[0].excerpts().map(|text| initials(text.unwrap()))
    };
    assert_eq!(shown(with(&[("p*", 1), ("q*", 7), ("r*", 3), ("t*", 4)])), ["qs", "qt"]);
    assert_eq!(shown(with(&[("p*", 1), ("r*", 3), ("q*", 2), ("s*", 4)])), ["qr", "rq"]);
}

#[test]
fn an_increase_needs_a_second_person_or_the_rule() {
    let mut limits = file(&[("a", 10)]);
    limits.limits[0].auto_approve_up_to = Some(20);
    let mut mesh = Mesh::found(limits);
    let to = |size| (Key::default(), KeyOverride { quantity: Quantity::Allocation(size), expires_ms: Some(50) });
    let mut ask = |size| mesh.nodes[0].catalog.request_increase(&mesh.log, "a", to(size), by("support"), |_, _| {});
    assert!(matches!(ask(10), Err(Refused::Contradicts(_))));
    let (small, large) = (ask(20).unwrap(), ask(21).unwrap());
    assert_eq!(ask(21).unwrap().id, large.id);
    assert!(small.verdict_by_rule(&mesh.log).is_some() && large.verdict_by_rule(&mesh.log).is_none());

    let approval = |name| Verdict { approved: true, by: by(name) };
    assert!(matches!(large.grant(&mesh.log, &approval("support")), Err(Refused::Forbidden(_))));
    mesh.log(large.grant(&mesh.log, &approval("finance")).unwrap().unwrap());
    mesh.nodes[0].catalog.decide_increase(large.clone(), approval("finance"), |_, _| {});
    mesh.heal();
    let decided = mesh.nodes[2].catalog.increase(&large.id).unwrap();
    assert_eq!(decided.grant(&mesh.log, &approval("finance")), Ok(None));
    assert!(decided.grant(&mesh.log, &Verdict { approved: false, by: by("finance") }).is_err());
    assert!(small.grant(&mesh.log, &approval("finance")).is_err(), "it would now be a lowering");

    assert_eq!((overrides::next_expiry(&mesh.log), overrides::expire(&mesh.log, 49)), (Some(50), None));
    mesh.log(overrides::expire(&mesh.log, 50).unwrap());
    assert_eq!(mesh.log.limit("a").unwrap().quantity_for(&Key::default()).size(), 10);
}

#[test]
fn the_audit_of_a_bulk_change_lists_every_key() {
    let mesh = Mesh::found(file(&[("a", 10)]));
    let rule = KeyOverride { quantity: Quantity::Allocation(7), expires_ms: None };
    let changes = (0..5_000).map(|key| (Key::of([key.to_string().as_str()]), Some(rule.clone()))).collect();
    let audits = overrides::propose(mesh.log.limit("a").unwrap(), changes, &by("billing"), "x").unwrap().audits;
    let befores: Vec<&str> = audits.iter().filter_map(|audit| audit.before.as_deref()).collect();
    assert!(befores.len() < 10 && befores.iter().all(|text| text.len() <= crate::meter::MAX_AUDIT_TEXT_BYTES));
    assert_eq!(befores.concat().matches("no override (allocation 10)").count(), 5_000);
}

/// Every size is written once, so a size names its edit and, through `saw`, the value that its author replaced.
fn run_at_random(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut mesh = Mesh::found(file(&[("a", 0), ("b", 0)]));
    let (mut in_flight, mut proposals, mut saw) = (Vec::new(), Vec::new(), BTreeMap::new());
    let size_of = |file: &LimitsFile, name: &str| {
        file.limits.iter().find(|limit| limit.name == name).map(|limit| limit.quantity.size())
    };
    for step in 1..150 {
        let (node, other) = (random.usize(..3), random.usize(..3));
        match random.u8(..12) {
            0 | 1 => {
                let (mut next, name) = (LimitsFile::active(&mesh.nodes[node].charter), ["a", "b", "c"][other]);
                saw.insert(step, size_of(&next, name));
                next.limits.retain(|limit| limit.name != name);
                next.limits.extend(file(&[(name, step)]).limits.into_iter().filter(|_| random.u8(..5) > 0));
                next.reject_unmatched = vec!["r".to_owned(); random.usize(..2)];
                mesh.nodes[node].edit(next, &[]).unwrap();
            }
            2..=4 if node != other => in_flight.push((node, other, mesh.nodes[node].gossip_for(other))),
            5..=7 if !in_flight.is_empty() => {
                let at = random.usize(..in_flight.len());
                let (from, to, gossip) = if random.bool() { in_flight.swap_remove(at) } else { in_flight[at].clone() };
                mesh.nodes[to].catalog.handle_gossip(NodeId(from as u64), gossip).unwrap();
            }
            8 => proposals.extend(mesh.proposal(node)),
            9 => proposals.pop().into_iter().for_each(|proposal| mesh.log(proposal)),
            10 => mesh.crash(node),
            _ => mesh.nodes[node].charter = mesh.log.clone(),
        }
    }
    mesh.heal();
    for (pair, name) in mesh.versions.windows(2).flat_map(|pair| ["a", "b", "c"].map(|name| (pair, name))) {
        let (old, new) = (size_of(&pair[0], name), size_of(&pair[1], name));
        assert!(
            new.is_none_or(|size| new == old || saw[&size] == old),
            "seed {seed}: an unseen change was overwritten"
        );
    }
    for node in &mesh.nodes {
        assert_eq!(node.review(), mesh.nodes[0].review(), "seed {seed}");
        assert!(node.review().ready.is_empty(), "seed {seed}");
        assert_eq!(node.catalog.history(&mesh.log).count(), mesh.versions.len(), "seed {seed}");
        for (number, file) in (1..).zip(&mesh.versions) {
            assert_eq!(node.catalog.file_at(&mesh.log, number).as_ref(), Ok(file), "seed {seed}");
        }
    }
    let node = &mut mesh.nodes[1];
    for (subject, conflict) in node.review().conflicts {
        let keep = random.bool().then(|| conflict.drafts[0].id());
        node.catalog.settle(&node.charter, &subject.to_string(), keep.as_deref(), &by("judge"), |_, _| {}).unwrap();
    }
    mesh.heal();
    assert!(mesh.nodes.iter().all(|node| node.review() == Review::default()), "seed {seed}");
}

#[test]
fn catalogs_converge_under_concurrent_edits_loss_and_crashes() {
    (0..100).for_each(run_at_random);
}
