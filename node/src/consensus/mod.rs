//! The mesh's log, agreed through Raft. A term is an epoch.

mod log;
mod machine;
mod network;
mod office;
mod voters;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::impls::leader_id_std::LeaderId;
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf};
use openraft::{EmptyNode, Instant, Membership, Raft, ReadPolicy, SnapshotPolicy, StoredMembership, Vote};
use parking_lot::Mutex;
use quotamesh_protocol::charter::{Charter, Entry, Identity, Rejected};
use quotamesh_protocol::{Epoch, Index, NodeId, codec};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use self::log::Log;
use self::machine::{Machine, Snapshot};
use self::network::{Arriving, Call, Network};
use crate::driver::{Driver, Order};
use crate::life::Life;
use crate::store::Store;
use crate::transport::{MAX_MESSAGE_BYTES, Peers, Service};

/// Leaves room in one message for what Raft wraps around an entry.
const MAX_ENTRY_BYTES: usize = MAX_MESSAGE_BYTES - (1 << 20);
/// Outlasts an election. A large entry gets a second more for each 128 KiB.
const PROPOSE_TIMEOUT: Duration = Duration::from_secs(10);
const PROPOSE_RETRY: Duration = Duration::from_millis(100);
/// A snapshot costs nothing to take, so the log is kept to between one and two times this.
const ENTRIES_KEPT: u64 = 128;
/// The leader that a restored mesh is taken to have had before its first election.
const NOBODY: u64 = 0;

openraft::declare_raft_types!(
    pub Types:
        D = Command,
        R = Result<(), Rejected>,
        Node = EmptyNode,
        // At most one leader in a term, so that the term alone can be the epoch.
        LeaderId = LeaderId<u64, u64>,
);

/// An entry that Raft's logging does not spell out, since it may hold a million overrides.
#[derive(Clone, Serialize, Deserialize)]
pub struct Command(Entry);

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", std::mem::discriminant(&self.0))
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Who leads, as far as this node knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    pub leader: Option<NodeId>,
    pub epoch: Epoch,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum ProposeError {
    /// The entry changed nothing.
    #[error(transparent)]
    Rejected(#[from] Rejected),
    /// The entry may yet be logged.
    #[error("no leader could be reached; a majority of the voters must be up")]
    NoLeader,
}

/// Where an entry was logged and what came of it; `None` if the node asked could not log it.
type Written = Option<(Index, Result<(), Rejected>)>;

pub struct Consensus {
    id: NodeId,
    raft: Raft<Types, Machine>,
    peers: Arc<Peers>,
    driver: Driver,
    pub leadership: watch::Sender<Leadership>,
    arriving: Mutex<Arriving>,
    mesh_has_ended: Arc<AtomicBool>,
    /// Held while the voters change.
    changing: tokio::sync::Mutex<()>,
}

/// A follower waits out one longest timeout and then a random one. With the default lease that is 2.1
/// to 2.6 s: several lost heartbeats on a 200 ms path, and time left for a second election.
fn raft_config(lease: Duration) -> anyhow::Result<openraft::Config> {
    let shortest = (lease.as_millis() as u64 / 10).clamp(400, 800);
    let config = openraft::Config {
        heartbeat_interval: shortest / 4,
        election_timeout_min: shortest,
        election_timeout_max: shortest * 13 / 8,
        enable_pre_vote: Some(true),
        // A node whose disk went back in time stops itself; it must not take the leader with it.
        allow_log_reversion: Some(true),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(ENTRIES_KEPT),
        max_in_snapshot_log_to_keep: ENTRIES_KEPT,
        install_snapshot_timeout: 3_600_000,
        backoff: Some("50ms 100ms ...200ms".to_owned()),
        ..Default::default()
    };
    Ok(config.validate()?)
}

/// Raft's first membership: every founder, of whom up to five vote.
fn first_membership(founders: &[Identity]) -> Membership<u64, EmptyNode> {
    let candidates: Vec<_> = (founders.iter().enumerate())
        .map(|(seed, node)| voters::Candidate { id: node.id, region: &node.region, votes: seed == 0, draining: false })
        .collect();
    let voters = voters::choose(&candidates).into_iter().map(|id| id.0).collect();
    Membership::new_with_defaults(vec![voters], founders.iter().map(|node| node.id.0))
}

impl Consensus {
    pub async fn open(
        store: &Arc<Store>,
        driver: &Driver,
        peers: &Arc<Peers>,
        lease: Duration,
    ) -> anyhow::Result<Arc<Consensus>> {
        let charter = driver.charter.borrow().clone();
        let config = raft_config(if charter.is_founded() { charter.lease.into() } else { lease })?;
        let (log, machine) = (Log::open(store.clone())?, Machine::open(store.clone(), driver.clone())?);
        Ok(Arc::new(Consensus {
            id: store.id,
            mesh_has_ended: machine.mesh_has_ended.clone(),
            raft: Raft::new(store.id.0, Arc::new(config), Network(peers.clone()), log, machine).await?,
            peers: peers.clone(),
            driver: driver.clone(),
            leadership: watch::Sender::default(),
            arriving: Mutex::default(),
            changing: tokio::sync::Mutex::default(),
        }))
    }

    pub fn start(self: &Arc<Self>, life: &Life, orders: mpsc::Receiver<Order>, rotate_every: Duration) {
        let this = self.clone();
        self.peers.serve(Service::Raft, move |_, bytes| {
            let this = this.clone();
            async move { this.answer(bytes).await }
        });
        let (this, own_life) = (self.clone(), life.clone());
        life.spawn(async move {
            tokio::select! {
                () = this.follow_leadership() => {}
                // The mesh's thread has ended, and has said why.
                () = this.obey(orders, &own_life) => return,
                () = this.hold_office(rotate_every) => {}
            }
            if this.mesh_has_ended.load(Ordering::Acquire) {
                return;
            }
            let cause = this.raft.metrics().borrow_watched().running_state.clone().err();
            own_life.fail(cause.map_or("consensus has stopped".into(), |cause| format!("consensus failed: {cause}")));
        });
    }

    pub async fn shut_down(&self) {
        let _ = self.raft.shutdown().await;
    }

    /// Begins a new log. It does nothing if one has begun.
    pub async fn found(&self, founders: &[Identity]) -> anyhow::Result<()> {
        if !self.raft.is_initialized().await? {
            self.raft.initialize(first_membership(founders)).await?;
        }
        Ok(())
    }

    /// Begins a new log that carries on from `charter`, as if an earlier leader had sent it as a snapshot.
    /// It does nothing if one has begun.
    pub async fn found_from(&self, charter: Charter, founders: &[Identity]) -> anyhow::Result<()> {
        if self.raft.with_raft_state(|state| state.local_committed().is_some()).await? {
            return Ok(());
        }
        let last = Some(LogIdOf::<Types>::new_term_index(charter.epoch, charter.index));
        let meta = SnapshotMetaOf::<Types> {
            last_log_id: last,
            last_membership: StoredMembership::new(last, first_membership(founders)),
        };
        let vote = Vote::new_committed(charter.epoch, NOBODY);
        self.raft.install_full_snapshot(vote, Snapshot { meta, snapshot: Arc::new(charter) }).await?;
        Ok(self.raft.trigger().elect(false).await?)
    }

    pub fn leadership(&self) -> Leadership {
        *self.leadership.borrow()
    }

    /// The leader, unless it has been silent, or without its majority, for so long that it may be gone.
    pub fn live_leader(&self) -> Option<NodeId> {
        let leader = self.leadership().leader?;
        let metrics = self.raft.metrics().borrow_watched().clone();
        let heard = if leader == self.id { metrics.last_quorum_acked } else { metrics.last_leader_contact };
        let patience = Duration::from_millis(2 * self.raft.config().election_timeout_max);
        let is_alone = leader == self.id && metrics.membership_config.voter_ids().count() == 1;
        (is_alone || heard.is_some_and(|at| at.into_inner().elapsed() < patience)).then_some(leader)
    }

    pub fn voters(&self) -> BTreeSet<NodeId> {
        self.raft.voter_ids().map(NodeId).collect()
    }

    async fn follow_leadership(&self) {
        let mut metrics = self.raft.server_metrics();
        loop {
            let seen = {
                let metrics = metrics.borrow_watched();
                let leader = metrics.current_leader.filter(|leader| *leader != NOBODY).map(NodeId);
                Leadership { leader, epoch: metrics.vote.leader_id.term }
            };
            if seen != self.leadership() {
                self.driver.tell(move |mesh, now| mesh.handle_leader(now, seen.leader, seen.epoch));
                self.leadership.send_replace(seen);
                if let Some(leader) = seen.leader {
                    tracing::info!(leader = self.peers.name_of(leader), epoch = seen.epoch, "new leader");
                }
            }
            if metrics.changed().await.is_err() {
                return;
            }
        }
    }

    async fn obey(self: &Arc<Self>, mut orders: mpsc::Receiver<Order>, life: &Life) {
        while let Some(order) = orders.recv().await {
            match order {
                Order::Propose(entry) => _ = self.raft.client_write_ff(Command(*entry), None).await,
                Order::Confirm { round, epoch } => life.spawn(self.clone().confirm(round, epoch)),
            }
        }
    }

    /// ReadIndex asks a quorum after it is called, and waits until all that is committed has been applied.
    async fn confirm(self: Arc<Self>, round: u64, epoch: Epoch) {
        let confirmed = self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await;
        if confirmed.is_ok_and(|read| read.committed_leader_id().term == epoch) {
            self.driver.tell(move |mesh, now| mesh.handle_confirmed(now, round));
        }
    }

    pub async fn propose(&self, entry: Entry) -> Result<Index, ProposeError> {
        let call = codec::encode(&Call::Propose(Box::new(entry)));
        if call.len() > MAX_ENTRY_BYTES {
            let limit = MAX_ENTRY_BYTES >> 20;
            return Err(Rejected::Refused(format!("the change is over {limit} MiB; make it in parts")).into());
        }
        let attempts = async {
            loop {
                if let Some((index, outcome)) = self.forward(&call).await {
                    let _ = self.driver.charter.clone().wait_for(|charter| charter.index >= index).await;
                    return outcome.map(|()| index);
                }
                sleep(PROPOSE_RETRY).await;
            }
        };
        let allowed = PROPOSE_TIMEOUT + Duration::from_secs(call.len() as u64 >> 17);
        Ok(timeout(allowed, attempts).await.map_err(|_| ProposeError::NoLeader)??)
    }

    async fn forward(&self, call: &[u8]) -> Written {
        let mut leadership = self.leadership.subscribe();
        let leader = leadership.wait_for(|now| now.leader.is_some()).await.ok()?.leader?;
        codec::decode(&self.peers.call(leader, Service::Raft, call.to_vec()).await.ok()?).ok()?
    }

    /// Logs `entry` if this node leads.
    async fn write(&self, entry: Entry) -> Written {
        // An entry that is told "no leader" should not take effect minutes later, when a partition heals.
        self.live_leader().filter(|leader| *leader == self.id)?;
        let mut _voters_held = None;
        if let Entry::Retire { node, .. } = entry {
            if let Err(rejected) = self.rehearse(&entry) {
                return Some((0, Err(rejected)));
            }
            // Nobody hears a retired node, so it must give up its vote while that vote still counts.
            _voters_held = Some(self.changing.lock().await);
            self.align_membership(Some(node)).await;
            (!self.voters().contains(&node)).then_some(())?;
        }
        let written = self.raft.client_write(Command(entry)).await.ok()?;
        Some((written.log_id.index, written.data))
    }

    /// What would come of `entry` if it were logged next.
    pub fn rehearse(&self, entry: &Entry) -> Result<(), Rejected> {
        let mut charter = Charter::clone(&self.driver.charter.borrow());
        charter.apply(charter.index + 1, charter.epoch, entry.clone())
    }
}
