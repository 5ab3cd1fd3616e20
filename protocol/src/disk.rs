//! What the protocol sees of storage: one ordered map, divided into spaces by the first byte of a key.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use serde::de::DeserializeOwned;

use crate::codec::{self, DecodeError};

/// The first byte of every stored key. The numbers are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Space {
    /// The node's identity, keys, clock and format version.
    Node = 0,
    Raft = 1,
    Journal = 2,
    Charter = 3,
    Limits = 4,
    Overrides = 5,
    /// What this node holds as a whole: incarnation, donations, peers' positions.
    Holder = 6,
    Books = 7,
    Balances = 8,
    Transfers = 9,
    Handovers = 10,
    Reservations = 11,
    Requests = 12,
    Catalog = 13,
    Logs = 14,
    Meter = 15,
    Pages = 16,
}

impl Space {
    pub fn key(self, pieces: &[&[u8]]) -> Vec<u8> {
        let mut key = Vec::with_capacity(1 + pieces.iter().map(|piece| piece.len()).sum::<usize>());
        key.push(self as u8);
        pieces.iter().for_each(|piece| key.extend_from_slice(piece));
        key
    }
}

/// A change to one key; `None` erases it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

pub type Visitor<'a> = dyn FnMut(&[u8], &[u8]) -> ControlFlow<()> + 'a;

/// Reads what has been written. An implementation that cannot read stops the node.
pub trait Disk {
    fn get(&self, key: &[u8]) -> Option<Vec<u8>>;

    /// Visits, in order, the keys that start with `prefix` and are not below `from`.
    fn scan(&self, prefix: &[u8], from: &[u8], visit: &mut Visitor<'_>);
}

impl dyn Disk + '_ {
    pub fn read<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>, DecodeError> {
        self.get(key).map(|bytes| codec::decode(&bytes)).transpose()
    }

    /// Visits every record under `prefix`, with the rest of its key.
    pub fn read_each<T: DeserializeOwned>(
        &self,
        prefix: &[u8],
        mut visit: impl FnMut(&[u8], T),
    ) -> Result<(), DecodeError> {
        let mut outcome = Ok(());
        self.scan(prefix, prefix, &mut |key, value| {
            outcome = codec::decode(value).map(|record| visit(&key[prefix.len()..], record));
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        outcome
    }
}

/// A disk for simulations and tests.
#[derive(Clone, Debug, Default)]
pub struct MemoryDisk(pub BTreeMap<Vec<u8>, Vec<u8>>);

impl MemoryDisk {
    pub fn apply(&mut self, writes: Vec<Write>) {
        for Write { key, value } in writes {
            match value {
                Some(value) => self.0.insert(key, value),
                None => self.0.remove(&key),
            };
        }
    }
}

impl Disk for MemoryDisk {
    fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.0.get(key).cloned()
    }

    fn scan(&self, prefix: &[u8], from: &[u8], visit: &mut Visitor<'_>) {
        let _ = (self.0.range(prefix.max(from).to_vec()..))
            .take_while(|(key, _)| key.starts_with(prefix))
            .try_for_each(|(key, value)| visit(key, value));
    }
}
