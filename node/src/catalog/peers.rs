//! What nodes ask of each other about the catalog. Every call and answer also carries gossip.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use quotamesh_protocol::catalog::overrides::Change;
use quotamesh_protocol::catalog::{Author, Gossip, Refused, Verdict};
use quotamesh_protocol::charter::{Entry, KeyOverride};
use quotamesh_protocol::limit::Limit;
use quotamesh_protocol::{Index, Key, LimitId, NodeId, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::leader::Done;
use super::{Editor, aside};
use crate::Service;

/// An edit is refused when the leader has not answered in this time. It spans an election.
const LEADER_PATIENCE: Duration = Duration::from_secs(5);
/// How long a change waits for a majority to store its history, before it goes on without.
const SPREAD_PATIENCE: Duration = Duration::from_secs(1);
const GOSSIP_EVERY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Messages in one exchange; a peer that is further behind catches up over several.
const MAX_ROUNDS: usize = 16;

/// Each names the type of its answer.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Request {
    /// `()`.
    Gossip,
    /// `Vec<(LimitId, Key)>`: keys that could be above these limits, going by the node's own usage.
    Suspects(Vec<Limit>),
    /// `Vec<u64>`: the node's usage of each key.
    Usage(Vec<(LimitId, Key)>),
    /// `Option<Done>`: `None` from a node that does not lead.
    Leader(Task),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Task {
    Activate,
    Override { limit: String, id: LimitId, changes: Vec<Change>, author: Author },
    RequestIncrease { limit: String, to: (Key, KeyOverride), author: Author },
    DecideIncrease { id: String, verdict: Verdict },
}

type Answer = (Gossip, Result<Vec<u8>, Refused>);

pub(super) fn lost_leader() -> Refused {
    Refused::Unavailable(
        "the leader was lost before it confirmed the change, which may yet be made; repeat it".to_owned(),
    )
}

fn no_leader() -> Refused {
    Refused::Unavailable("this node cannot reach the leader, so nothing was changed; try another node".to_owned())
}

fn unanswered(cause: impl std::fmt::Display) -> Refused {
    Refused::Unavailable(format!("a peer did not answer: {cause}"))
}

impl Editor {
    pub(super) fn serve_peers(&self) {
        let editor = self.clone();
        self.node.serve(Service::Catalog, move |from, bytes| {
            let editor = editor.clone();
            async move {
                let outcome = editor.detach(editor.clone().answer(from, bytes)).await;
                let answer: Answer = (editor.gossip_for(from).await, outcome);
                codec::encode(&answer)
            }
        });
    }

    async fn answer(self, from: NodeId, bytes: Vec<u8>) -> Result<Vec<u8>, Refused> {
        let (gossip, request) = codec::decode(&bytes).map_err(unanswered)?;
        self.hear(from, gossip).await?;
        Ok(match request {
            Request::Gossip => codec::encode(&()),
            Request::Suspects(limits) => codec::encode(&aside(move || self.suspects(limits)).await),
            Request::Usage(keys) => codec::encode(&aside(move || self.usage(&keys)).await),
            Request::Leader(task) if self.node.is_leader() => codec::encode(&Some(self.lead(task).await?)),
            Request::Leader(_) => codec::encode(&None::<()>),
        })
    }

    async fn gossip_for(&self, peer: NodeId) -> Gossip {
        let gossip = self.with(move |catalog, _| catalog.gossip_for(peer)).await;
        self.synced().await;
        gossip
    }

    async fn hear(&self, from: NodeId, gossip: Gossip) -> Result<(), Refused> {
        if from == self.node.id() {
            return Ok(());
        }
        self.with(move |catalog, _| catalog.handle_gossip(from, gossip)).await.map_err(unanswered)
    }

    /// A peer that does not answer may or may not have acted.
    async fn call(&self, peer: NodeId, request: &Request) -> Result<Answer, Refused> {
        let call = codec::encode(&(self.gossip_for(peer).await, request));
        match self.node.call(peer, Service::Catalog, call).await {
            Ok(bytes) => codec::decode(&bytes).map_err(unanswered),
            Err(error) => {
                self.with(move |catalog, _| catalog.forget(peer)).await;
                Err(if matches!(request, Request::Leader(_)) { lost_leader() } else { unanswered(error) })
            }
        }
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, peer: NodeId, request: &Request) -> Result<T, Refused> {
        let (gossip, outcome) = self.call(peer, request).await?;
        self.hear(peer, gossip).await?;
        codec::decode(&outcome?).map_err(unanswered)
    }

    /// Gossips until both documents are the same.
    async fn exchange(&self, peer: NodeId) -> Result<(), Refused> {
        for _ in (0..MAX_ROUNDS).filter(|_| peer != self.node.id()) {
            self.ask::<()>(peer, &Request::Gossip).await?;
            if self.with(move |catalog, _| catalog.agrees_with(peer)).await {
                break;
            }
        }
        Ok(())
    }

    /// Fetches what the leader's document holds, if the leader answers soon.
    pub(super) async fn refresh(&self) {
        if let Some(leader) = self.node.leadership().leader {
            let editor = self.clone();
            let _ = timeout(GOSSIP_EVERY, self.detach(async move { editor.exchange(leader).await })).await;
        }
    }

    fn peers(&self) -> Vec<NodeId> {
        self.node.charter().present().map(|member| member.identity.id).filter(|id| *id != self.node.id()).collect()
    }

    /// Gossips with every peer, and waits a moment for enough of them to make a majority.
    pub(super) async fn spread(&self) {
        let peers = self.peers();
        let exchange = |&peer: &NodeId| {
            let editor = self.clone();
            self.detach(async move { editor.exchange(peer).await })
        };
        let exchanges: FuturesUnordered<_> = peers.iter().map(exchange).collect();
        let majority = exchanges.filter(|outcome| std::future::ready(outcome.is_ok())).take(peers.len().div_ceil(2));
        let _ = timeout(SPREAD_PATIENCE, majority.count()).await;
    }

    pub(super) async fn keep_gossiping(self) {
        let _ = self.node.watch_charter().wait_for(|charter| charter.is_founded()).await;
        loop {
            self.spread().await;
            sleep(GOSSIP_EVERY).await;
        }
    }

    /// Proves that a leader with a majority is in reach, and brings this node's charter up to date.
    pub(super) async fn confirm_leader(&self) -> Result<Index, Refused> {
        if !self.node.charter().is_founded() {
            return Err(Refused::Unavailable("this node has not yet joined a mesh".to_owned()));
        }
        timeout(LEADER_PATIENCE, self.node.propose(Entry::Blank)).await.ok().and_then(Result::ok).ok_or_else(no_leader)
    }

    /// Has the leader carry out `task`, and returns once this node's charter shows the result.
    pub(super) async fn ask_leader(&self, task: Task) -> Result<Done, Refused> {
        let request = Request::Leader(task);
        for _ in 0..LEADER_PATIENCE.div_duration_f32(RETRY_AFTER) as u32 {
            if let Some(leader) = self.node.leadership().leader
                && let Some(done) = self.ask::<Option<Done>>(leader, &request).await?
            {
                let mut charter = self.node.watch_charter();
                let _ = timeout(LEADER_PATIENCE, charter.wait_for(|charter| charter.index >= done.index)).await;
                return Ok(done);
            }
            sleep(RETRY_AFTER).await;
        }
        Err(no_leader())
    }
}
