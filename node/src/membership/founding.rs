//! How a node comes to be a member: by founding a mesh with the other seeds, or by joining one.
//!
//! A node gives its allegiance to one mesh id, durably and for good. The first seed founds a mesh
//! only when every other seed has given it, so no two meshes can each hold the whole of the limits.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail, ensure};
use futures_util::future::join_all;
use quotamesh_protocol::charter::{CatalogChange, Charter, Entry, Identity};
use quotamesh_protocol::{NodeId, codec};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::store::Fact;
use crate::transport::MeshId;
use crate::{Node, Service};

const RETRY_EVERY: Duration = Duration::from_millis(100);
/// Nodes that start together should not complain of each other.
const COMPLAIN_AFTER: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Allegiance {
    mesh: MeshId,
    /// Whether this node drew the id. Nobody else may begin that mesh's log.
    is_founder: bool,
    /// The founders, once all have promised. They are fixed before the log begins.
    founders: Vec<Identity>,
}

/// What `restore` leaves for the node's first start.
#[derive(Serialize, Deserialize)]
pub struct Restored {
    pub predecessor: NodeId,
    pub charter: Charter,
}

#[derive(Serialize, Deserialize)]
enum Question {
    /// Answered with a [`Status`].
    Status,
    /// Asks for allegiance, and is answered with the [`Status`] that follows.
    Promise { mesh: MeshId, seeds: Vec<String> },
    /// Answered with `Result<(), String>`.
    Join { mesh: MeshId, identity: Identity, replaces: Option<NodeId> },
}

#[derive(Debug, Serialize, Deserialize)]
struct Status {
    identity: Identity,
    seeds: Vec<String>,
    mesh: Option<MeshId>,
    is_founded: bool,
    is_restored: bool,
}

pub struct Founding {
    node: Node,
    catalog: CatalogChange,
    restored: Option<Restored>,
    allegiance: Mutex<Option<Allegiance>>,
}

/// `catalog` is used only if this node turns out to be the founder.
pub fn start(node: &Node, catalog: CatalogChange) -> anyhow::Result<()> {
    let allegiance: Option<Allegiance> = node.disk().read(&Fact::Allegiance.key())?;
    if let Some(allegiance) = &allegiance {
        node.peers().belong_to(allegiance.mesh);
    }
    let restored = node.disk().read(&Fact::Restored.key())?;
    let founding = Arc::new(Founding { node: node.clone(), catalog, restored, allegiance: Mutex::new(allegiance) });
    let answering = founding.clone();
    node.peers().serve(Service::Membership, move |from, bytes| {
        let founding = answering.clone();
        async move { founding.answer(from, codec::decode(&bytes).ok()?).await }
    });
    node.spawn(async move { founding.become_member().await });
    Ok(())
}

fn lists(charter: &Charter, identity: &Identity) -> bool {
    charter.present().any(|member| member.identity == *identity)
}

impl Founding {
    async fn become_member(&self) {
        let (began, mut last_complaint) = (Instant::now(), String::new());
        while !lists(&self.node.charter(), self.node.identity()) {
            if let Err(obstacle) = self.step().await {
                let complaint = obstacle.to_string();
                if began.elapsed() > COMPLAIN_AFTER && complaint != last_complaint {
                    tracing::warn!("not yet a member: {complaint}");
                    last_complaint.clone_from(&complaint);
                }
                self.node.set_obstacle(Some(complaint));
            }
            let mut charter = self.node.watch_charter();
            // The longer it has taken, the less a quick retry is worth.
            let pause = RETRY_EVERY.max(began.elapsed() / 20).min(10 * RETRY_EVERY);
            tokio::select! {
                () = sleep(pause) => {}
                _ = charter.wait_for(|charter| lists(charter, self.node.identity())) => {}
            }
        }
        self.node.set_obstacle(None);
        if self.restored.is_some()
            && let Err(error) = self.finish_restore().await
        {
            return self.node.fail(format!("cannot found a mesh from the backup: {error:#}"));
        }
        tracing::info!(members = self.node.charter().present().count(), "a member of the mesh");
    }

    async fn finish_restore(&self) -> anyhow::Result<()> {
        let founders = self.allegiance.lock().await.clone().map(|held| held.founders).unwrap_or_default();
        // A crash may have come between storing the charter and beginning the log.
        if !founders.is_empty() {
            self.node.consensus().found_from(Charter::clone(&self.node.charter()), &founders).await?;
        }
        self.node.journal().append(|writes| writes.erase(Fact::Restored.key()));
        Ok(())
    }

    async fn step(&self) -> anyhow::Result<()> {
        let node = &self.node;
        if node.charter().members.contains_key(&node.id()) {
            // Its name, region or address has changed.
            return Ok(node.propose(Entry::Join(node.identity().clone())).await.map(drop)?);
        }
        let asked = node.peers().linked().into_iter().map(|peer| self.ask(peer, &Question::Status));
        let known: Vec<Status> = join_all(asked).await.into_iter().flatten().collect();
        let members: Vec<&Status> = known.iter().filter(|status| status.is_founded).collect();
        if members.is_empty() {
            return self.found(&known).await;
        }
        ensure!(members.iter().all(|other| other.mesh == members[0].mesh), "the seeds belong to different meshes");
        // One that is cut off from the leader must not be asked for ever.
        self.join(members[crate::crypto::random() as usize % members.len()]).await
    }

    async fn ask(&self, peer: NodeId, question: &Question) -> Option<Status> {
        let status: Status =
            timeout(ANSWER_TIMEOUT, self.node.peers().ask(peer, Service::Membership, question)).await.ok()?.ok()?;
        (status.identity.id == peer).then_some(status)
    }

    /// Stores the allegiance that `change` leaves, and only then acts on it.
    async fn pledge(&self, change: impl FnOnce(&mut Option<Allegiance>) -> &mut Allegiance) -> Allegiance {
        let mut held = self.allegiance.lock().await;
        let allegiance = change(&mut held).clone();
        self.node.synced(self.node.journal().append(|writes| writes.put(Fact::Allegiance.key(), &allegiance))).await;
        self.node.peers().belong_to(allegiance.mesh);
        allegiance
    }

    /// Gives allegiance to `mesh` if it has not been given.
    async fn follow(&self, mesh: MeshId) {
        if self.node.peers().mesh().is_none() {
            self.pledge(|held| held.get_or_insert(Allegiance { mesh, is_founder: false, founders: Vec::new() })).await;
        }
    }

    async fn join(&self, member: &Status) -> anyhow::Result<()> {
        let mesh = member.mesh.ok_or_else(|| anyhow!("{} names no mesh", member.identity.name))?;
        self.follow(mesh).await;
        ensure!(self.node.peers().mesh() == Some(mesh), "this data directory is promised to another mesh");
        let replaces = self.restored.as_ref().map(|restored| restored.predecessor);
        let question = Question::Join { mesh, identity: self.node.identity().clone(), replaces };
        let answer = self.node.peers().ask::<Result<(), String>>(member.identity.id, Service::Membership, &question);
        answer.await?.map_err(|why| anyhow!("{} answers: {why}", member.identity.name))
    }

    async fn found(&self, known: &[Status]) -> anyhow::Result<()> {
        let held = self.allegiance.lock().await.clone();
        let founders = match held {
            Some(held) if !held.founders.is_empty() => held.founders,
            Some(held) if !held.is_founder => bail!("waiting for a member, or the founder, to answer"),
            _ => self.gather_promises(known).await?,
        };
        let consensus = self.node.consensus();
        if let Some(restored) = &self.restored {
            return consensus.found_from(succeed(restored.charter.clone(), &founders)?, &founders).await;
        }
        consensus.found(&founders).await?;
        let lease = self.node.config().lease.into();
        let entry = Entry::Found { lease, members: founders, catalog: self.catalog.clone() };
        consensus.rehearse(&entry)?;
        self.node.propose(entry).await?;
        Ok(())
    }

    async fn gather_promises(&self, known: &[Status]) -> anyhow::Result<Vec<Identity>> {
        let others = self.other_seeds(known)?;
        let drawn = Allegiance { mesh: MeshId(crate::crypto::random()), is_founder: true, founders: Vec::new() };
        let Allegiance { mesh, is_founder, .. } = self.pledge(|held| held.get_or_insert(drawn)).await;
        ensure!(is_founder, "another node is founding the mesh");
        let question = Question::Promise { mesh, seeds: self.node.config().seeds.clone() };
        let mut founders = vec![self.node.identity().clone()];
        for (seed, status) in others.iter().zip(join_all(others.iter().map(|seed| self.ask(seed.id, &question))).await)
        {
            let promised = status.filter(|status| status.mesh == Some(mesh));
            founders.push(promised.ok_or_else(|| anyhow!("{} has not promised itself", seed.name))?.identity);
        }
        let fixed = self.pledge(|held| held.insert(Allegiance { mesh, is_founder, founders })).await;
        tracing::info!(nodes = fixed.founders.len(), "founding a mesh");
        Ok(fixed.founders)
    }

    /// The other seeds, if this node is the first and they are all free to found a mesh with it.
    fn other_seeds(&self, known: &[Status]) -> anyhow::Result<Vec<Identity>> {
        let (node, seeds) = (&self.node, &self.node.config().seeds);
        let (mut others, mut names) = (Vec::<Identity>::new(), BTreeSet::from([&node.identity().name]));
        for (position, seed) in seeds.iter().enumerate() {
            let id = node.peers().at(seed).ok_or_else(|| anyhow!("waiting for the seed {seed} to answer"))?;
            if id == node.id() || others.iter().any(|other| other.id == id) {
                continue;
            }
            let status = known.iter().find(|status| status.identity.id == id);
            let status = status.ok_or_else(|| anyhow!("waiting for the seed {seed} to answer"))?;
            ensure!(position > 0, "waiting for the first seed, {seed}, to found the mesh");
            ensure!(status.seeds == *seeds, "{seed} has other --seeds; founders need the same list, in the same order");
            ensure!(
                status.mesh.is_none() || status.mesh == node.peers().mesh(),
                "{seed} is promised to a mesh that was never founded; empty its data directory"
            );
            ensure!(
                self.restored.is_some() || !status.is_restored,
                "{seed} was restored from a backup; restore the first seed too, since it founds the mesh"
            );
            let name = &status.identity.name;
            ensure!(names.insert(name), "two seeds are named {name:?}; give each its own --name");
            others.push(status.identity.clone());
        }
        Ok(others)
    }

    async fn answer(&self, from: NodeId, question: Question) -> Option<Vec<u8>> {
        let node = &self.node;
        match question {
            Question::Status => {}
            Question::Promise { mesh, seeds } if seeds == node.config().seeds => self.follow(mesh).await,
            Question::Promise { .. } => {}
            Question::Join { mesh, identity, replaces } => {
                let is_genuine = identity.id == from && crate::identity::id_of(&identity.public_key) == from;
                (is_genuine && node.peers().mesh() == Some(mesh)).then_some(())?;
                return Some(codec::encode(&self.admit(identity, replaces).await.map_err(|why| why.to_string())));
            }
        }
        Some(codec::encode(&Status {
            identity: node.identity().clone(),
            seeds: node.config().seeds.clone(),
            mesh: node.peers().mesh(),
            is_founded: node.charter().is_founded(),
            is_restored: self.restored.is_some(),
        }))
    }

    async fn admit(&self, identity: Identity, replaces: Option<NodeId>) -> anyhow::Result<()> {
        let (node, charter) = (&self.node, self.node.charter());
        if let Some(old) = charter.present().map(|member| &member.identity).find(|old| Some(old.id) == replaces) {
            let is_running = old.id == node.id() || node.peers().route(old.id).is_some();
            ensure!(!is_running, "the backup was taken from {}, which is still running; stop it first", old.name);
            super::retire(node, old, "restore", None).await?;
        }
        if !lists(&charter, &identity) {
            let entry = Entry::Join(identity);
            // A node that is refused keeps asking, which must not fill the log.
            node.consensus().rehearse(&entry)?;
            node.propose(entry).await?;
        }
        Ok(())
    }
}

/// The backed-up charter with `founders` in place of its members. Those are retired, so that all
/// they held counts as spent.
fn succeed(mut charter: Charter, founders: &[Identity]) -> anyhow::Result<Charter> {
    let wall_ms = jiff::Timestamp::now().as_millisecond();
    // The old members still hold their names, and the last of them cannot retire until another has joined.
    let heir = Identity { name: founders[0].id.to_string(), ..founders[0].clone() };
    let retirements: Vec<_> = charter.present().map(|old| Entry::Retire { node: old.identity.id, wall_ms }).collect();
    for entry in [Entry::Join(heir)].into_iter().chain(retirements).chain(founders.iter().cloned().map(Entry::Join)) {
        charter.apply(charter.index + 1, charter.epoch, entry)?;
    }
    Ok(charter)
}
