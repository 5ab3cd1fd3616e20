//! Replication, and knowing when nothing is missing.
//!
//! Nodes tell each other how long their copy of each log is, and ask whoever has more. Each also
//! numbers *rounds*. A peer answers a round only after it has moved its inbox into its log, so once
//! this node has all that the answer lists, it has every event acknowledged there before the round began.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};

use super::log::{Head, LogId, Logs};
use crate::disk::Disk;
use crate::journal::Position;
use crate::{Epoch, NodeId, Span, Time};

/// One answer is in flight for a log, so this sets its pace: 10 MB a second over a 200 ms round trip.
const MAX_ANSWER_BYTES: usize = 2 << 20;
/// Three for each node that has ever been a member.
const MAX_LOGS: usize = 30_000;
/// Answers of one peer that wait for blocks. A later one replaces the last.
const MAX_WAITING_ANSWERS: usize = 4;
/// Intervals of silence after which a peer is not waited for, nor asked for blocks.
const SILENT_INTERVALS: u64 = 3;

/// Never used twice. The clock alone would not do, since a reboot sets it back to its reading at the last write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Round {
    /// The end of the journal when the meter was opened.
    life: Position,
    time: Time,
}

/// It may be lost, repeated or overtaken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Message(pub(super) Content);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Content {
    Have(Have),
    Want { log: LogId, first: u64 },
    Blocks { log: LogId, first: u64, blocks: Vec<Vec<u8>> },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Have {
    round: Round,
    /// Someone waits for the answer, so it should not wait for the interval.
    is_urgent: bool,
    answer: Option<Sealed>,
    /// The latest that the sender has heard of. It stops an earlier leader from writing statements.
    epoch: Epoch,
    heads: BTreeMap<LogId, Head>,
}

/// A node's log holds all that it acknowledged before `round` reached it, when its clock read `wall_ms`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Sealed {
    pub round: Round,
    pub wall_ms: i64,
    /// How many nodes it had fenced, and so would take no more blocks from.
    pub fenced: usize,
}

/// This node is one of its own peers, since it too must seal before it can answer.
#[derive(Default)]
pub(super) struct Peer {
    heard: Option<Time>,
    pub heads: BTreeMap<LogId, Head>,
    /// Its latest round, on the way to being answered: received, then being sealed for, then answered.
    asked: Option<Round>,
    sealing: Option<Sealed>,
    answer: Option<Sealed>,
    /// Its latest urgent round, until that has been answered.
    urgent: Option<Round>,
    waiting: VecDeque<(Sealed, BTreeMap<LogId, Head>)>,
    /// The latest of this node's rounds that it has answered, and for which every block is here.
    pub complete: Option<Sealed>,
}

pub(super) struct Peers {
    me: NodeId,
    interval: Span,
    opened: Time,
    pub peers: BTreeMap<NodeId, Peer>,
    round: Round,
    pub epoch: Epoch,
    /// Whether every peer is to be sent the heads, and if so whether urgently.
    broadcast: Option<bool>,
    /// For each log that is being fetched: when to ask again, and how many times that has happened.
    fetching: BTreeMap<LogId, (Time, usize)>,
    wanted: BTreeMap<(NodeId, LogId), u64>,
    /// The blocks that come next in each log.
    pub received: BTreeMap<LogId, Vec<Vec<u8>>>,
}

impl Peers {
    pub fn new(me: NodeId, interval: Span, life: Position, opened: Time) -> Peers {
        Peers {
            me,
            interval,
            opened,
            peers: BTreeMap::new(),
            round: Round { life, time: opened },
            epoch: 0,
            broadcast: None,
            fetching: BTreeMap::new(),
            wanted: BTreeMap::new(),
            received: BTreeMap::new(),
        }
    }

    pub fn begin_round(&mut self, now: Time, is_urgent: bool) -> Round {
        self.round.time = now.max(self.round.time + Span(1));
        self.broadcast = self.broadcast.max(Some(is_urgent));
        self.peers.entry(self.me).or_default().ask(self.round, is_urgent);
        self.round
    }

    pub fn round_before(&self, now: Time, span: Span) -> Round {
        Round { time: Time(now.0.saturating_sub(span.0)), ..self.round }
    }

    pub fn announce(&mut self) {
        self.broadcast = self.broadcast.max(Some(false));
    }

    /// Fails if the sender holds more of this node's own log than this node does.
    pub fn handle(&mut self, now: Time, logs: &Logs, from: NodeId, message: Message) -> Result<(), LogId> {
        let peer = self.peers.entry(from).or_default();
        peer.heard = Some(now);
        match message.0 {
            Content::Have(have) if have.heads.len() <= MAX_LOGS => {
                let mut mine = have.heads.iter().filter(|(log, _)| log.writer == self.me);
                if let Some((log, _)) = mine.find(|(log, head)| head.blocks > logs.head(**log).blocks) {
                    return Err(*log);
                }
                self.epoch = self.epoch.max(have.epoch);
                peer.take_in(have);
            }
            Content::Want { log, first } if first < logs.head(log).blocks => _ = self.wanted.insert((from, log), first),
            Content::Blocks { log, first, blocks } if log.writer != self.me && logs.heads.len() < MAX_LOGS => {
                let known = logs.head(log).blocks.checked_sub(first).filter(|known| *known < blocks.len() as u64);
                self.received.extend(known.map(|known| (log, blocks.into_iter().skip(known as usize).collect())));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn is_seal_urgent(&self) -> bool {
        self.peers.values().any(|peer| peer.urgent.is_some() && peer.asked.is_some())
    }

    pub fn begin_seal(&mut self, wall_ms: i64, fenced: usize) {
        for peer in self.peers.values_mut() {
            peer.sealing = peer.asked.take().map(|round| Sealed { round, wall_ms, fenced });
        }
    }

    pub fn end_seal(&mut self) {
        self.peers.values_mut().for_each(|peer| peer.answer = peer.sealing.take().or(peer.answer));
    }

    pub fn fetched(&mut self, log: LogId) {
        self.fetching.remove(&log);
    }

    pub fn complete(&self, node: NodeId) -> Option<Sealed> {
        self.peers.get(&node)?.complete
    }

    pub fn is_silent(&self, now: Time, node: NodeId) -> bool {
        let heard = self.peers.get(&node).and_then(|peer| peer.heard).unwrap_or(self.opened);
        node != self.me && now - heard > self.interval.scaled(SILENT_INTERVALS, 1)
    }

    /// Notes which rounds are complete, and gives what is to be sent. All of `logs` must be durable and applied.
    pub fn poll(&mut self, now: Time, disk: &dyn Disk, logs: &Logs, members: &[NodeId]) -> Vec<(NodeId, Content)> {
        self.peers.retain(|id, _| *id == self.me || members.contains(id));
        let (mut sends, broadcast) = (Vec::new(), self.broadcast.take());
        for &id in members {
            let peer = self.peers.entry(id).or_default();
            let has_all =
                |heads: &BTreeMap<LogId, Head>| heads.iter().all(|(log, head)| logs.head(*log).blocks >= head.blocks);
            while let Some((sealed, _)) = peer.waiting.pop_front_if(|(_, heads)| has_all(heads)) {
                peer.complete = Some(sealed);
            }
            let answered = peer.answer.map(|answer| answer.round);
            let is_owed = peer.urgent.take_if(|urgent| Some(*urgent) <= answered).is_some();
            if id == self.me {
                peer.complete = peer.answer;
            } else if is_owed || broadcast.is_some() {
                let (round, epoch, is_urgent) = (self.round, self.epoch, broadcast == Some(true));
                let have = Have { round, is_urgent, answer: peer.answer, epoch, heads: logs.heads.clone() };
                sends.push((id, Content::Have(have)));
            }
        }
        for ((to, log), first) in std::mem::take(&mut self.wanted) {
            sends.push((to, Content::Blocks { log, first, blocks: read_blocks(disk, log, first) }));
        }
        self.fetch(now, logs, &mut sends);
        sends
    }

    /// Asks a log's writer first, and then each other holder in turn.
    fn fetch(&mut self, now: Time, logs: &Logs, sends: &mut Vec<(NodeId, Content)>) {
        let mut holders: BTreeMap<LogId, Vec<NodeId>> = BTreeMap::new();
        for (&id, peer) in self.peers.iter().filter(|(id, _)| !self.is_silent(now, **id)) {
            let ahead = peer.heads.iter().filter(|(log, head)| head.blocks > logs.head(**log).blocks);
            ahead.for_each(|(log, _)| holders.entry(*log).or_default().push(id));
        }
        for (log, mut holders) in holders {
            let (again, attempts) = self.fetching.entry(log).or_default();
            if *again <= now && !self.received.contains_key(&log) {
                holders.sort_by_key(|holder| *holder != log.writer);
                sends.push((holders[*attempts % holders.len()], Content::Want { log, first: logs.head(log).blocks }));
                (*again, *attempts) = (now + self.interval, *attempts + 1);
            }
        }
    }
}

impl Peer {
    fn ask(&mut self, round: Round, is_urgent: bool) {
        if self.asked.or(self.sealing.or(self.answer).map(|sealed| sealed.round)) < Some(round) {
            self.asked = Some(round);
        }
        self.urgent = self.urgent.max(is_urgent.then_some(round));
    }

    fn take_in(&mut self, have: Have) {
        self.ask(have.round, have.is_urgent);
        for (log, head) in &have.heads {
            if self.heads.get(log).map_or(self.heads.len() < MAX_LOGS, |known| known.blocks <= head.blocks) {
                self.heads.insert(*log, *head);
            }
        }
        let latest = self.waiting.back().map(|(sealed, _)| *sealed).or(self.complete).map(|sealed| sealed.round);
        if let Some(answer) = have.answer.filter(|answer| Some(answer.round) > latest) {
            self.waiting.truncate(MAX_WAITING_ANSWERS - 1);
            self.waiting.push_back((answer, have.heads));
        }
    }
}

/// Stops at a gap, which the asker fills from another node.
fn read_blocks(disk: &dyn Disk, log: LogId, first: u64) -> Vec<Vec<u8>> {
    let (start, mut blocks, mut bytes) = (log.key(first), Vec::new(), 0);
    disk.scan(&start[..start.len() - size_of::<u64>()], &start, &mut |key, block| {
        if bytes >= MAX_ANSWER_BYTES || key != log.key(first + blocks.len() as u64) {
            return ControlFlow::Break(());
        }
        bytes += block.len();
        blocks.push(block.to_vec());
        ControlFlow::Continue(())
    });
    blocks
}
