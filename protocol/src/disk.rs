//! What the protocol sees of storage: one ordered map, divided into spaces by the first byte of a key.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use serde::Serialize;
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

/// Writes in order, in one buffer. Each is the lengths of its key and value, in four little-endian bytes, and then
/// both. The layout is part of the stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    bytes: Vec<u8>,
    count: usize,
}

/// A key, and its value unless it is erased.
pub type Change<'a> = (&'a [u8], Option<&'a [u8]>);

/// Stands for the length of the value of a key that is erased.
const ERASED: u32 = u32::MAX;

fn length_of(bytes: usize) -> [u8; 4] {
    u32::try_from(bytes).ok().filter(|length| *length != ERASED).expect("no record reaches 4 GiB").to_le_bytes()
}

impl Changes {
    /// What comes before each key.
    pub const HEADER_BYTES: usize = 8;

    pub fn with_capacity(bytes: usize) -> Changes {
        Changes { bytes: Vec::with_capacity(bytes), count: 0 }
    }

    pub fn put<T: Serialize + ?Sized>(&mut self, key: impl AsRef<[u8]>, value: &T) {
        self.put_with(key.as_ref(), |bytes| codec::encode_onto(bytes, value));
    }

    pub fn put_bytes(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.put_with(key.as_ref(), |bytes| bytes.extend_from_slice(value.as_ref()));
    }

    pub fn erase(&mut self, key: impl AsRef<[u8]>) {
        let key = key.as_ref();
        self.bytes.extend_from_slice([length_of(key.len()), ERASED.to_le_bytes()].as_flattened());
        self.bytes.extend_from_slice(key);
        self.count += 1;
    }

    fn put_with(&mut self, key: &[u8], write_value: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        self.erase(key);
        let value_start = self.bytes.len();
        write_value(&mut self.bytes);
        let length = length_of(self.bytes.len() - value_start);
        self.bytes[start + 4..start + 8].copy_from_slice(&length);
    }

    pub fn append(&mut self, later: &Changes) {
        self.bytes.extend_from_slice(&later.bytes);
        self.count += later.count;
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The writes in what [`as_bytes`](Self::as_bytes) gave.
    pub fn parse(mut bytes: &[u8]) -> impl Iterator<Item = Change<'_>> {
        std::iter::from_fn(move || {
            let (key_length, rest) = bytes.split_first_chunk()?;
            let (value_length, rest) = rest.split_first_chunk()?;
            let (key, rest) = rest.split_at_checked(u32::from_le_bytes(*key_length) as usize)?;
            let value_length = Some(u32::from_le_bytes(*value_length)).filter(|length| *length != ERASED);
            let value;
            (value, bytes) = rest.split_at_checked(value_length.unwrap_or(0) as usize)?;
            Some((key, value_length.map(|_| value)))
        })
    }
}

impl From<Change<'_>> for Write {
    fn from((key, value): Change<'_>) -> Write {
        Write { key: key.to_vec(), value: value.map(<[u8]>::to_vec) }
    }
}

impl IntoIterator for Changes {
    type Item = Write;
    type IntoIter = std::vec::IntoIter<Write>;

    fn into_iter(self) -> Self::IntoIter {
        Changes::parse(&self.bytes).map(Write::from).collect::<Vec<_>>().into_iter()
    }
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
    pub fn apply(&mut self, writes: impl IntoIterator<Item = Write>) {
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
