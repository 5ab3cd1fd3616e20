//! Consensus, played as an adversary that does anything that Raft allows.
//!
//! There is one true leader and one committed log. What each node *believes* lags behind by any
//! amount, so deposed leaders go on proposing and asking for confirmations. Elections, commits and
//! confirmations need a majority of the voters, running and linked both ways.

use std::sync::Arc;

use quotamesh_protocol::charter::{Charter, Entry, Rejected};
use quotamesh_protocol::{Epoch, Index, Span, Time};

use super::host::Input;
use super::{Event, Notice, World};

const MAX_VOTERS: usize = 5;
const TICK: Span = Span::from_millis(250);
/// How long a leader is missed before another stands.
const ELECTION_TIMEOUT: Span = Span::from_millis(1_500);

/// How badly the log behaves. The default is prompt and reliable.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conduct {
    /// The chance that a proposal, commit, confirmation or replication is late, by up to `longest_delay`.
    pub lateness: f32,
    pub longest_delay: Span,
    /// The chance that a proposal is dropped.
    pub loss: f32,
    /// The chance that a node catches up by a snapshot.
    pub snapshots: f32,
    /// Whether a node that has lost touch with the leader never doubts what it last heard.
    pub stubborn: bool,
    /// Whether commits are held back, while confirmations go on.
    pub holds_commits: bool,
    /// Whether the leader's proposals are kept from the log until it has been elected again.
    pub shelves_proposals: bool,
}

pub struct Committed {
    pub epoch: Epoch,
    pub entry: Entry,
    pub outcome: Result<(), Rejected>,
    /// With this entry applied.
    pub charter: Arc<Charter>,
}

#[derive(Default)]
pub struct Log {
    pub conduct: Conduct,
    committed: Vec<Committed>,
    /// Logged by the leader, and not yet committed.
    tail: Vec<(Epoch, Entry)>,
    leader: Option<usize>,
    epoch: Epoch,
    voters: Vec<usize>,
    quorum_seen: Time,
    is_committing: bool,
}

/// One node's side of consensus.
#[derive(Default)]
pub(super) struct Follower {
    /// How many faults keep the log from reaching it.
    starved: u32,
    /// The leader and epoch that it knows of. Raft stores the epoch, so that survives a crash.
    belief: (Option<usize>, Epoch),
    /// The rest describes its present process.
    sent: (Epoch, Index),
    shelved: Vec<Entry>,
}

/// What consensus hands to a node's mesh.
pub(super) enum News {
    Leader(Option<usize>, Epoch),
    Entries(Index),
    Confirmed { round: u64, committed: Index },
}

pub(super) enum Step {
    Tick,
    Append { node: usize, life: u32, entry: Entry },
    Commit { epoch: Epoch, count: usize },
    Vouch { node: usize, life: u32, round: u64, epoch: Epoch, committed: Index },
}

impl Log {
    /// What all committed entries add up to. No node need know it yet.
    pub fn charter(&self) -> &Arc<Charter> {
        &self.committed.last().expect("the founding entry comes first").charter
    }

    /// Entry `index` is at `index - 1`.
    pub fn committed(&self) -> &[Committed] {
        &self.committed
    }

    pub fn uncommitted(&self) -> impl Iterator<Item = &Entry> {
        self.tail.iter().map(|(_, entry)| entry)
    }

    /// The charter in which the catalog reached `version`.
    pub fn at_version(&self, version: u64) -> Option<&Arc<Charter>> {
        let first = self.committed.partition_point(|committed| committed.charter.version < version);
        self.committed.get(first).map(|committed| &committed.charter)
    }

    pub fn leader(&self) -> Option<usize> {
        self.leader
    }

    pub fn voters(&self) -> &[usize] {
        &self.voters
    }

    fn end(&self) -> Index {
        self.committed.len() as Index
    }
}

impl World {
    pub(super) fn found(&mut self, entry: Entry) {
        self.commit(0, entry);
        if let Err(rejected) = &self.log.committed[0].outcome {
            self.fail(format!("the mesh cannot be founded: {rejected}"));
        }
        self.schedule(Span::ZERO, Event::Log(Step::Tick));
    }

    /// Whether the committed log lists the node, and has not retired it.
    pub fn is_member(&self, node: usize) -> bool {
        let (charter, id) = (self.log.charter(), self.hosts[node].id);
        charter.members.contains_key(&id) && !charter.fenced.contains(&id)
    }

    /// Logs an operator's entry, if there is a leader to take it. It may still be lost with that leader.
    pub fn submit(&mut self, entry: Entry) -> bool {
        let has_leader = self.log.leader.is_some_and(|leader| self.hosts[leader].is_running());
        if has_leader {
            self.log.tail.push((self.log.epoch, entry));
            self.replicate();
        }
        has_leader
    }

    /// Makes a node the leader, if a majority can vote for it. It keeps up to `inherited` uncommitted entries.
    pub fn elect(&mut self, node: usize, inherited: usize) -> bool {
        if !self.log.voters.contains(&node) || self.quorum_round_trip(node).is_none() {
            return false;
        }
        let epoch = self.log.epoch + 1;
        let log = &mut self.log;
        (log.leader, log.epoch, log.quorum_seen, log.is_committing) = (Some(node), epoch, self.time, false);
        log.tail.truncate(inherited);
        log.tail.push((epoch, Entry::Blank));
        log.tail.extend(self.hosts[node].follower.shelved.drain(..).map(|entry| (epoch, entry)));
        self.note(format_args!("log: n{node} is elected in epoch {epoch}"));
        self.replicate();
        self.spread();
        true
    }

    /// Keeps news of the log from a node, or lets it through again. Its vote still counts.
    pub fn starve(&mut self, node: usize, is_starved: bool) {
        let starved = &mut self.hosts[node].follower.starved;
        *starved = if is_starved { *starved + 1 } else { starved.saturating_sub(1) };
    }

    /// How long a majority takes to answer a node; `None` if none can.
    fn quorum_round_trip(&self, node: usize) -> Option<Span> {
        let mut trips = [Span(u64::MAX); MAX_VOTERS];
        for (trip, &voter) in trips.iter_mut().zip(&self.log.voters) {
            if self.hosts[voter].is_running() && self.network.is_open(node, voter) && self.network.is_open(voter, node)
            {
                *trip = self.latency(node, voter) + self.latency(voter, node);
            }
        }
        trips.sort_unstable();
        Some(trips[self.log.voters.len() / 2]).filter(|trip| trip.0 < u64::MAX && self.hosts[node].is_running())
    }

    fn latency(&self, from: usize, to: usize) -> Span {
        if from == to { Span::ZERO } else { self.network.links[from][to].latency }
    }

    fn lateness(&mut self) -> Span {
        let Conduct { lateness, longest_delay, .. } = self.log.conduct;
        if self.random.f32() < lateness { Span(self.random.u64(0..=longest_delay.0)) } else { Span::ZERO }
    }

    pub(super) fn propose(&mut self, node: usize, entry: Entry) {
        self.note(format_args!("n{node} proposes {entry:?}"));
        if self.random.f32() >= self.log.conduct.loss {
            let delay = self.lateness();
            self.schedule(delay, Event::Log(Step::Append { node, life: self.hosts[node].life, entry }));
        }
    }

    pub(super) fn confirm(&mut self, node: usize, round: u64, epoch: Epoch) {
        if let Some(trip) = self.quorum_round_trip(node) {
            let step = Step::Vouch { node, life: self.hosts[node].life, round, epoch, committed: self.log.end() };
            self.schedule(trip.scaled(1, 2), Event::Log(step));
        }
    }

    /// A leader that restarts must be elected again, in a later epoch.
    pub(super) fn rejoin_log(&mut self, node: usize) {
        let follower = &mut self.hosts[node].follower;
        *follower = Follower { starved: follower.starved, belief: (None, follower.belief.1), ..Follower::default() };
        self.log.leader.take_if(|leader| *leader == node);
    }

    pub(super) fn step_log(&mut self, step: Step) {
        match step {
            Step::Tick => self.tick_log(),
            Step::Append { node, life, .. } | Step::Vouch { node, life, .. } if self.hosts[node].life != life => {}
            Step::Append { node, entry, .. } => {
                if self.log.leader == Some(node) && !self.log.conduct.shelves_proposals {
                    self.submit(entry);
                } else if self.log.conduct.shelves_proposals || self.random.bool() {
                    self.hosts[node].follower.shelved.push(entry);
                }
            }
            Step::Commit { epoch, .. } if epoch != self.log.epoch => {}
            Step::Commit { count, .. } => {
                self.log.is_committing = false;
                let has_quorum = self.log.leader.and_then(|leader| self.quorum_round_trip(leader)).is_some();
                if has_quorum && !self.log.conduct.holds_commits {
                    for (epoch, entry) in self.log.tail.drain(..count).collect::<Vec<_>>() {
                        self.commit(epoch, entry);
                    }
                    self.replicate();
                    self.spread();
                }
            }
            Step::Vouch { node, round, epoch, committed, .. } => {
                let is_leader = (self.log.leader, self.log.epoch) == (Some(node), epoch);
                if let Some(trip) = self.quorum_round_trip(node).filter(|_| is_leader) {
                    let delay = trip.scaled(1, 2) + self.lateness();
                    self.tell(node, delay, Input::News(News::Confirmed { round, committed }));
                }
            }
        }
    }

    fn tick_log(&mut self) {
        self.schedule(TICK, Event::Log(Step::Tick));
        let leader = self.log.leader.filter(|leader| self.log.voters.contains(leader));
        if leader.and_then(|leader| self.quorum_round_trip(leader)).is_some() {
            self.log.quorum_seen = self.time;
        } else if self.log.epoch == 0 {
            self.elect(0, 0);
        }
        if self.time - self.log.quorum_seen > ELECTION_TIMEOUT {
            let candidate = self.log.voters[self.random.usize(..self.log.voters.len())];
            let inherited = self.random.usize(0..=2 * self.log.tail.len());
            self.elect(candidate, inherited);
        }
        self.replicate();
        self.spread();
    }

    fn replicate(&mut self) {
        let trip = self.log.leader.and_then(|leader| self.quorum_round_trip(leader));
        if let Some(trip) = trip.filter(|_| !self.log.tail.is_empty() && !self.log.is_committing) {
            self.log.is_committing = true;
            let delay = trip + self.lateness();
            self.schedule(delay, Event::Log(Step::Commit { epoch: self.log.epoch, count: self.log.tail.len() }));
        }
    }

    fn commit(&mut self, epoch: Epoch, entry: Entry) {
        let index = self.log.end() + 1;
        let mut charter = self.log.committed.last().map(|last| (*last.charter).clone()).unwrap_or_default();
        let outcome = charter.apply(index, epoch, entry.clone());
        self.note(format_args!("log: {index} in epoch {epoch} is {entry:?}: {outcome:?}"));
        self.log.committed.push(Committed { epoch, entry, outcome, charter: Arc::new(charter) });
        self.log.voters = self.places().filter(|&node| self.is_member(node)).take(MAX_VOTERS).collect();
        self.announce(Notice::Committed(index));
    }

    /// Sends each member what it has not been sent, and lets those out of touch begin to doubt.
    fn spread(&mut self) {
        let (epoch, end) = (self.log.epoch, self.log.end());
        let leader = self.log.leader.filter(|&leader| self.hosts[leader].is_running());
        for node in self.places() {
            let Follower { starved, sent, belief, .. } = self.hosts[node].follower;
            if starved > 0 || !self.hosts[node].is_running() {
                continue;
            }
            match leader.filter(|&leader| self.network.is_open(leader, node)) {
                Some(leader) if sent != (epoch, end) && self.is_member(node) => {
                    self.hosts[node].follower.sent = (epoch, end);
                    for news in [News::Leader(Some(leader), epoch), News::Entries(end)] {
                        let delay = self.latency(leader, node) + self.lateness();
                        self.tell(node, delay, Input::News(news));
                    }
                }
                // A leader steps down only for a later epoch, and never resumes the one that it left.
                None if belief.0.is_some()
                    && !self.log.conduct.stubborn
                    && self.random.u8(..8) == 0
                    && (belief.0 != Some(node) || belief.1 < epoch) =>
                {
                    self.hosts[node].follower.sent = (0, 0);
                    self.tell(node, Span::ZERO, Input::News(News::Leader(None, epoch)));
                }
                _ => {}
            }
        }
    }

    pub(super) fn learn(&mut self, node: usize, news: News) {
        match news {
            News::Leader(leader, epoch) => {
                let follower = &mut self.hosts[node].follower;
                if epoch >= follower.belief.1 && follower.belief != (leader, epoch) {
                    follower.belief = (leader, epoch);
                    self.note(format_args!("n{node} believes that {leader:?} leads epoch {epoch}"));
                    let leader = leader.map(|leader| self.hosts[leader].id);
                    self.with_mesh(node, |mesh, now| mesh.handle_leader(now, leader, epoch));
                }
            }
            News::Entries(upto) => self.catch_up(node, upto),
            News::Confirmed { round, committed } => {
                self.catch_up(node, committed);
                self.with_mesh(node, |mesh, now| mesh.handle_confirmed(now, round));
            }
        }
    }

    fn catch_up(&mut self, node: usize, upto: Index) {
        let applied = self.hosts[node].mesh().map_or(upto, |mesh| mesh.charter().index);
        if applied < upto && self.random.f32() < self.log.conduct.snapshots {
            let charter = (*self.log.committed[upto as usize - 1].charter).clone();
            self.note(format_args!("n{node} installs a snapshot at {upto}"));
            self.with_mesh(node, |mesh, now| mesh.handle_snapshot(now, charter));
            return;
        }
        for index in applied + 1..=upto {
            // A node that has finished stopping takes no more.
            if self.hosts[node].mesh().is_none_or(|mesh| mesh.charter().index + 1 != index) {
                return;
            }
            let Committed { epoch, entry, outcome, .. } = &self.log.committed[index as usize - 1];
            let (epoch, entry, expected) = (*epoch, entry.clone(), outcome.clone());
            self.note(format_args!("n{node} applies {index}"));
            let outcome = self.with_mesh(node, |mesh, now| mesh.handle_entry(now, index, epoch, entry));
            if outcome.as_ref().is_some_and(|outcome| *outcome != expected) {
                self.fail(format!("n{node} made {outcome:?} of entry {index}, and others {expected:?}"));
            }
        }
    }
}
