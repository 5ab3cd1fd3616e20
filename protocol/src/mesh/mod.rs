//! One node's dealings with the others: the log, its lease, loans, stock transfers and handovers.

mod adopt;
mod calls;
mod dealings;
mod debts;
mod escrow;
mod exchange;
mod handover;
mod holder;
mod issuer;
mod lane;
mod market;
pub mod message;
mod outbox;
mod peer;
mod policy;
mod sessions;
mod status;
mod stored;
mod sweep;
mod trade;
mod waiters;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

pub use holder::Lease;
pub use message::Message;
pub use status::{PeerStatus, Status, TransferView};

use self::message::Flags;
use self::peer::Peer;
use crate::charter::{Charter, Entry, Rejected, Settled};
use crate::codec::DecodeError;
use crate::disk::Disk;
use crate::journal::{Journal, Position, Wake};
pub use crate::limiter::Gift;
use crate::limiter::book::{Book, window_number};
use crate::limiter::demand::Inbox;
use crate::limiter::directory::Directory;
use crate::limiter::table::Hasher;
use crate::limiter::terms::Share;
use crate::limiter::{Account, Limiter};
use crate::meter::Recorder;
use crate::signing::Signer;
use crate::{Epoch, Index, Key, LimitId, NodeId, Now, Span, Time};

/// How long a clean stop waits for loans to come back.
const LEAVING_TIME: Span = Span::from_secs(3);

const RETIRED: &str = "this node has been retired from its mesh; to join again, start it with an empty data directory";

pub struct Config {
    pub id: NodeId,
    pub signer: Box<dyn Signer>,
    /// The most shards for a limit that has `per` labels.
    pub shards: usize,
    /// Keys the hash of keys.
    pub seed: u64,
    /// Asks for [`Mesh::poll`] to be called soon; from any thread.
    pub wake: Wake,
}

/// What the driver must do. The writes that each one depends on are already durable.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Send {
        to: NodeId,
        message: Message,
    },
    /// Append to this node's own log, if it still leads. It may be lost.
    Propose(Entry),
    /// Confirm with a quorum, starting now, that this node leads in `epoch`; apply all that is
    /// committed; then call [`Mesh::handle_confirmed`]. On failure, do nothing.
    Confirm {
        round: u64,
        epoch: Epoch,
    },
    /// The node must not go on, for this reason. It already serves nothing.
    Halt(String),
    /// A clean stop is complete.
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Running,
    Leaving {
        since: Time,
        deadline: Time,
    },
    /// Every input is ignored, log entries too: the next run takes them from `charter().index` on.
    Ended,
}

/// A state machine, driven by one thread: call any `handle_*`, then [`poll`](Self::poll); poll also
/// when woken, and at the [`deadline`](Self::deadline). The writes of one call are one batch on disk.
pub struct Mesh {
    id: NodeId,
    signer: Box<dyn Signer>,
    shards: usize,
    hasher: Hasher,
    journal: Arc<Journal>,
    limiter: Arc<Limiter>,
    phase: Phase,
    record: stored::Record,
    started_at: Position,

    charter: Arc<Charter>,
    books: BTreeMap<LimitId, Arc<Book>>,
    /// Each waits for the position beside it.
    directories: VecDeque<(Position, Directory)>,
    share: Share,
    frozen_until: Option<Time>,
    ready_by: Option<Time>,
    /// Whether loans must come back before the node can settle: see [`Flags::recalling`].
    recalling: [bool; 2],
    settled: Settled,
    incoming: BTreeMap<u64, handover::Incoming>,

    leader: Option<NodeId>,
    epoch: Epoch,
    holder: holder::Holder,
    issuer: issuer::Issuer,
    confirmations: u64,

    peers: BTreeMap<NodeId, Peer>,
    /// As last sent.
    flags: Flags,
    exchanges: u64,
    dealings: dealings::Dealings,
    waiters: waiters::Waiters,
    calls: calls::Calls,
    sweep: sweep::Sweep,

    /// What the next output must wait for.
    barrier: Position,
    /// The latest position at which the journal will wake the driver.
    watched: Position,
    outputs: VecDeque<(Position, Output)>,
}

impl Mesh {
    pub fn open(config: Config, disk: &dyn Disk, journal: Arc<Journal>, now: Now) -> Result<Mesh, DecodeError> {
        let charter = Arc::new(Charter::load(disk)?);
        let mut mesh = Mesh {
            id: config.id,
            signer: config.signer,
            shards: config.shards,
            hasher: Hasher::new(config.seed),
            limiter: Arc::new(Limiter::new(
                config.id,
                journal.clone(),
                charter.clone(),
                config.wake,
                Recorder::open(disk, config.seed),
            )),
            phase: Phase::Running,
            record: stored::Record::default(),
            started_at: journal.durable(),
            journal: journal.clone(),
            charter,
            books: BTreeMap::new(),
            directories: VecDeque::new(),
            share: Share::default(),
            frozen_until: None,
            ready_by: None,
            recalling: [false; 2],
            settled: Settled::default(),
            incoming: BTreeMap::new(),
            leader: None,
            epoch: 0,
            holder: holder::Holder::default(),
            issuer: issuer::Issuer::default(),
            confirmations: 0,
            peers: BTreeMap::new(),
            flags: Flags::default(),
            exchanges: 0,
            dealings: dealings::Dealings::default(),
            waiters: waiters::Waiters::default(),
            calls: calls::Calls::default(),
            sweep: sweep::Sweep::default(),
            barrier: 0,
            watched: 0,
            outputs: VecDeque::new(),
        };
        journal.atomically(|| mesh.recover(disk, now))?;
        Ok(mesh)
    }

    pub fn limiter(&self) -> &Arc<Limiter> {
        &self.limiter
    }

    pub fn charter(&self) -> &Arc<Charter> {
        &self.charter
    }

    /// Runs one input, unless the run has ended, with all its writes in one batch.
    fn step<T>(&mut self, input: impl FnOnce(&mut Mesh) -> T) -> Option<T> {
        (self.phase != Phase::Ended).then(|| self.journal.clone().atomically(|| input(self)))
    }

    pub fn handle_message(&mut self, now: Now, from: NodeId, message: Message) {
        self.step(|mesh| match message {
            Message::Lease(signed) => mesh.handle_lease_message(now.time, from, signed),
            Message::Exchange(exchange) => mesh.handle_exchange(now, from, *exchange),
            Message::Call(call) => mesh.handle_call(now, from, *call),
        });
    }

    /// Applies a committed entry. Entries come in order; one already applied is ignored.
    pub fn handle_entry(&mut self, now: Now, index: Index, epoch: Epoch, entry: Entry) -> Result<(), Rejected> {
        if index <= self.charter.index {
            return Ok(());
        }
        let mut charter = Charter::clone(&self.charter);
        let outcome = charter.apply(index, epoch, entry);
        self.handle_snapshot(now, charter);
        outcome
    }

    pub fn handle_snapshot(&mut self, now: Now, charter: Charter) {
        if charter.index > self.charter.index {
            self.step(|mesh| mesh.adopt(now, charter));
        }
    }

    pub fn handle_leader(&mut self, now: Now, leader: Option<NodeId>, epoch: Epoch) {
        if (leader, epoch) == (self.leader, self.epoch) {
            return;
        }
        // Within one epoch the issuer must remember the reclaims that it has proposed.
        if epoch != self.epoch {
            self.issuer = issuer::Issuer::default();
        }
        (self.leader, self.epoch) = (leader, epoch);
        if leader.is_some() {
            self.holder.next_renewal = now.time;
        }
    }

    pub fn handle_confirmed(&mut self, now: Now, round: u64) {
        self.step(|mesh| mesh.grant_confirmed(now.time, round));
    }

    /// Begins a clean stop, which ends in [`Output::Stopped`].
    pub fn stop(&mut self, now: Now) {
        if self.phase == Phase::Running {
            self.phase = Phase::Leaving { since: now.time, deadline: now.time + LEAVING_TIME };
            self.step(|mesh| mesh.send_exchanges(now.time));
            self.dealings.wake_all(now.time);
        }
    }

    /// Lends, returns or gives what it can of `gift`, whatever the policy would do.
    pub fn offer(&mut self, now: Now, limit: LimitId, key: &Key, to: NodeId, gift: Gift) {
        self.step(|mesh| {
            mesh.expire_sessions(now.time);
            let book = mesh.books.get(&limit)?.clone();
            let window = window_number(book.lock(0).window_at(key, now.wall_ms));
            book.with_slot(key, window, now.time, |slot, terms| {
                mesh.limiter.start_signal(slot);
                mesh.give(slot, terms, to, gift, false)
            });
            mesh.dealings.wake(Account { limit, key: key.clone(), window }, now.time);
            Some(())
        });
    }

    /// Says how many more bytes each link can take without making a queue. Transfers and reports wait for room;
    /// until this is called there is always some.
    pub fn measure_links(&mut self, room: impl Fn(NodeId) -> usize) {
        self.peers.values_mut().for_each(|peer| peer.room = Some(room(peer.id)));
        // The link has yet to see what waits for a sync.
        for (_, output) in &self.outputs {
            if let Output::Send { to, message: Message::Exchange(exchange) } = output
                && let Some(peer) = self.peers.get_mut(to)
            {
                peer.take_room_for(exchange);
            }
        }
    }

    pub fn poll(&mut self, now: Now) -> Vec<Output> {
        self.step(|mesh| {
            mesh.publish_directory();
            mesh.expire_sessions(now.time);
            mesh.thaw(now);
            mesh.attend_to_requests(now);
            mesh.trade(now);
            mesh.evict_idle_keys(now);
            if mesh.is_member() {
                mesh.settle(now);
                mesh.renew_lease(now.time);
                mesh.lead(now.time);
                mesh.become_ready(now.time);
                mesh.send_exchanges(now.time);
            }
            mesh.finish_leaving(now);
        });
        let durable = self.journal.durable();
        let ready = std::iter::from_fn(|| self.outputs.pop_front_if(|(after, _)| *after <= durable))
            .map(|(_, output)| output)
            .collect();
        let waits = [self.outputs.front().map(|(after, _)| *after), self.directories.front().map(|(after, _)| *after)];
        if let Some(next) = waits.into_iter().flatten().min() {
            self.watch(next);
        }
        ready
    }

    fn watch(&mut self, position: Position) {
        if std::mem::replace(&mut self.watched, position) != position {
            self.limiter.wake_after(position);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        let leaving = match self.phase {
            Phase::Running => None,
            Phase::Leaving { deadline, .. } => Some(deadline),
            Phase::Ended => return None,
        };
        let renewal = self.is_member().then_some(self.holder.next_renewal);
        let reclaim = self.issuer.deadline().filter(|_| self.leader == Some(self.id));
        let timers = [renewal, reclaim, leaving, self.frozen_until, self.ready_by, Some(self.sweep.due)];
        timers
            .into_iter()
            .chain([self.peer_deadline(), self.dealings.deadline(), self.waiters.deadline(), self.request_deadline()])
            .flatten()
            .min()
    }

    fn is_member(&self) -> bool {
        self.charter.members.contains_key(&self.id)
    }

    fn peer_mut(&mut self, id: NodeId) -> &mut Peer {
        self.peers.get_mut(&id).expect("messages from strangers are dropped, and sessions end before their peer is")
    }

    /// Holds back every later output until all that has been written so far is durable.
    fn send_after_writes(&mut self) {
        self.barrier = self.journal.end();
    }

    fn emit(&mut self, output: Output) {
        self.outputs.push_back((self.barrier, output));
    }

    fn halt(&mut self, reason: &str) {
        self.books.values().for_each(|book| book.each_shard().for_each(|mut shard| shard.closed = true));
        self.limiter.close_turns();
        self.outputs = [(0, Output::Halt(reason.to_owned()))].into();
        self.end();
    }

    fn end(&mut self) {
        let abandoned =
            std::mem::replace(&mut *self.limiter.inbox.lock(), Inbox { is_closed: true, ..Inbox::default() });
        drop(abandoned);
        self.directories.clear();
        self.phase = Phase::Ended;
    }
}
