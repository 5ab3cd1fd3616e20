//! The append-only logs. Each node writes one of each stream, and holds a copy of all the others.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::billing::Billing;
use super::keys::{Shelf, Staged};
use super::{Audit, Event};
use crate::NodeId;
use crate::codec::{self, DecodeError};
use crate::disk::{Disk, Space};

pub type Hash = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// Events. Its old blocks are folded, so they are not chained.
    Usage,
    /// Statements and alerts.
    Billing,
    Audit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogId {
    pub stream: Stream,
    pub writer: NodeId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub blocks: u64,
    /// SHA-256 of the last block of a chained stream.
    pub hash: Option<Hash>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Block {
    /// The hash of the block before, in a chained stream.
    pub previous: Option<Hash>,
    /// The writer's wall clock.
    pub written_ms: i64,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Body {
    /// Their ids stand until `until_ms`. It is the writer's to say, so that all nodes count alike.
    Events {
        until_ms: i64,
        events: Vec<Event>,
    },
    Billing(Vec<Billing>),
    Audit(Audit),
}

pub(super) struct Logs {
    pub heads: BTreeMap<LogId, Head>,
    /// Blocks of this step, which the disk does not show yet.
    unwritten: BTreeMap<(LogId, u64), Arc<Block>>,
}

/// How many blocks of each writer's log a reader has had. It means the same at every node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cursor(pub(super) BTreeMap<NodeId, u64>);

impl LogId {
    pub(super) fn key(self, number: u64) -> Vec<u8> {
        Space::Logs.key(&[&[self.stream as u8], &self.writer.0.to_be_bytes(), &number.to_be_bytes()])
    }
}

impl Body {
    fn stream(&self) -> Stream {
        match self {
            Body::Events { .. } => Stream::Usage,
            Body::Billing(_) => Stream::Billing,
            Body::Audit(_) => Stream::Audit,
        }
    }
}

impl Block {
    pub fn events(&self) -> &[Event] {
        if let Body::Events { events, .. } = &self.body { events } else { &[] }
    }

    /// A measure of the work that the block takes.
    pub fn weight(&self) -> usize {
        if let Body::Billing(records) = &self.body { records.len() } else { self.events().len() }.max(1)
    }
}

pub(super) fn hash(bytes: &[u8]) -> Hash {
    Sha256::digest(bytes).into()
}

/// The first half of the hash of `value`'s encoding, in which no two lists of fields collide.
pub(crate) fn digest(value: &impl Serialize) -> [u8; 16] {
    let mut bytes = Vec::with_capacity(128);
    codec::encode_onto(&mut bytes, value);
    *hash(&bytes).first_chunk().expect("a hash is 32 bytes")
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

impl Logs {
    pub fn open(disk: &dyn Disk) -> Result<Logs, DecodeError> {
        let mut heads = BTreeMap::new();
        disk.read_each(&Shelf::Heads.key(&[]), |_, (log, head)| _ = heads.insert(log, head))?;
        Ok(Logs { heads, unwritten: BTreeMap::new() })
    }

    pub fn head(&self, log: LogId) -> Head {
        self.heads.get(&log).copied().unwrap_or_default()
    }

    pub fn has_grown(&self) -> bool {
        !self.unwritten.is_empty()
    }

    pub fn of_stream(&self, stream: Stream) -> impl Iterator<Item = (LogId, Head)> {
        self.heads.iter().filter(move |(log, _)| log.stream == stream).map(|(log, head)| (*log, *head))
    }

    /// `None` if it is missing or cannot be decoded.
    pub fn read(&self, disk: &dyn Disk, log: LogId, number: u64) -> Option<Arc<Block>> {
        self.unwritten.get(&(log, number)).cloned().or_else(|| disk.read(&log.key(number)).ok()?.map(Arc::new))
    }

    pub fn append(&mut self, staged: &mut Staged, writer: NodeId, written_ms: i64, body: Body) {
        let log = LogId { stream: body.stream(), writer };
        let block = Block { previous: self.head(log).hash, written_ms, body };
        let mut bytes = Vec::with_capacity(block.events().iter().map(Event::size).sum::<usize>() + 64);
        codec::encode_onto(&mut bytes, &block);
        self.push(staged, log, bytes, block);
    }

    /// Adds a peer's copy of the next block, unless it does not belong there.
    pub fn extend(&mut self, staged: &mut Staged, log: LogId, bytes: Vec<u8>) -> bool {
        let fits = |block: &Block| block.body.stream() == log.stream && block.previous == self.head(log).hash;
        let Some(block) = codec::decode(&bytes).ok().filter(fits) else { return false };
        self.push(staged, log, bytes, block);
        true
    }

    fn push(&mut self, staged: &mut Staged, log: LogId, bytes: Vec<u8>, block: Block) {
        let number = self.head(log).blocks;
        let head = Head { blocks: number + 1, hash: (log.stream != Stream::Usage).then(|| hash(&bytes)) };
        staged.put_bytes(log.key(number), bytes);
        self.heads.insert(log, head);
        self.unwritten.insert((log, number), Arc::new(block));
    }

    /// Writes the heads that have moved, and gives their logs.
    pub fn end_step(&mut self, staged: &mut Staged) -> Vec<LogId> {
        let mut moved: Vec<LogId> = std::mem::take(&mut self.unwritten).into_keys().map(|(log, _)| log).collect();
        moved.dedup();
        moved.iter().for_each(|log| staged.put(Shelf::Heads.key(&codec::encode(log)), &(log, self.head(*log))));
        moved
    }
}

impl Cursor {
    pub(super) fn of(&self, log: LogId) -> u64 {
        self.0.get(&log.writer).copied().unwrap_or(0)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("c")?;
        self.0.iter().try_for_each(|(writer, blocks)| write!(f, "-{writer}.{blocks}"))
    }
}

impl FromStr for Cursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Cursor, Self::Err> {
        let place = |text: &str| {
            let (writer, blocks) = text.split_once('.')?;
            Some((NodeId(u64::from_str_radix(writer, 16).ok()?), blocks.parse().ok()?))
        };
        let mut pieces = text.split('-');
        let places = pieces.next().filter(|first| *first == "c").and_then(|_| pieces.map(place).collect());
        places.map(Cursor).ok_or("not a cursor that a node gave out")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_survives_being_written_out() {
        for cursor in [Cursor::default(), Cursor([(NodeId(7), 3), (NodeId(u64::MAX), 0)].into())] {
            assert_eq!(cursor.to_string().parse(), Ok(cursor));
        }
        assert!(["", "x", "c-", "c-7", "c-7.x"].iter().all(|text| text.parse::<Cursor>().is_err()));
    }
}
