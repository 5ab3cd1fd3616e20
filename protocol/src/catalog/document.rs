//! The Automerge document: a flat map of encoded values, stored and exchanged change by change.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use automerge::transaction::Transactable;
use automerge::{ActorId, Automerge, Change, ChangeHash, ROOT, ReadDoc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Review;
use crate::NodeId;
use crate::codec::{self, DecodeError};
use crate::disk::{Disk, Space};
use crate::journal::{Journal, Writes};

/// A message stops taking changes once it holds this much; the rest follow in the next.
const GOSSIP_BYTES: usize = 8 << 20;

/// How many changes of each writer a document holds.
type Progress = BTreeMap<Vec<u8>, u64>;

/// One node's copy of the document. Every change is journalled as it is made or received.
pub struct Catalog {
    document: Automerge,
    journal: Arc<Journal>,
    /// Each writer's changes, in order.
    written: BTreeMap<Vec<u8>, Vec<ChangeHash>>,
    count: u64,
    /// What each peer last said that it holds.
    peers: BTreeMap<NodeId, Progress>,
    /// By `count` and the charter's version. A review decodes every limit, and each scrape of metrics wants one.
    pub(super) last_review: RefCell<Option<((u64, u64), Review)>>,
}

/// What one node holds, and what it thinks the receiver lacks. It may be lost, repeated or reordered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gossip {
    progress: Progress,
    changes: Vec<Vec<u8>>,
}

/// A key's new value, which replaces every value that this node has seen there; `None` deletes.
pub(super) type Put = (String, Option<Vec<u8>>);

pub(super) fn put(key: String, value: &impl Serialize) -> Put {
    (key, Some(codec::encode(value)))
}

fn change_key(number: &[u8]) -> Vec<u8> {
    Space::Catalog.key(&[b"change/", number])
}

fn undecodable(error: impl ToString) -> DecodeError {
    DecodeError(error.to_string())
}

/// Automerge does not verify a lone change's checksum, and panics when it applies one that is damaged.
fn read_change(bytes: Vec<u8>) -> Result<Change, DecodeError> {
    // Four magic bytes, then the first four of the hash of the rest.
    match bytes.split_at_checked(8) {
        Some((header, rest)) if header[4..] == Sha256::digest(rest)[..4] => {
            Change::from_bytes(bytes).map_err(undecodable)
        }
        _ => Err(undecodable("a change to the catalog does not match its checksum")),
    }
}

impl Catalog {
    /// `seed` must differ at each start: a writer that forgot a change in a crash, and wrote another
    /// under the same number, would split the document for good.
    pub fn open(disk: &dyn Disk, journal: Arc<Journal>, node: NodeId, seed: u64) -> Result<Catalog, DecodeError> {
        let writer = ActorId::from([node.0.to_be_bytes(), seed.to_be_bytes()].concat());
        let document = Automerge::new().with_actor(writer);
        let (written, peers, last_review) = Default::default();
        let mut catalog = Catalog { document, journal, written, count: 0, peers, last_review };
        let mut stored = Vec::new();
        disk.read_each(&change_key(&[]), |_, bytes| stored.push(read_change(bytes)))?;
        let changes: Vec<Change> = stored.into_iter().collect::<Result<_, _>>()?;
        changes.iter().for_each(|change| catalog.note(change));
        catalog.document.apply_changes(changes).map_err(undecodable)?;
        Ok(catalog)
    }

    /// Rises with every change.
    pub fn change_count(&self) -> u64 {
        self.count
    }

    fn note(&mut self, change: &Change) {
        self.written.entry(change.actor_id().to_bytes().to_vec()).or_default().push(change.hash());
        self.count += 1;
    }

    fn store(&mut self, changes: &[Change], also: impl FnOnce(&mut Writes<'_>)) {
        let records: Vec<_> = changes.iter().map(|change| codec::encode(change.raw_bytes())).collect();
        self.journal.append(|writes| {
            for (number, record) in (self.count..).zip(records) {
                writes.put_bytes(change_key(&number.to_be_bytes()), record);
            }
            also(writes);
        });
        changes.iter().for_each(|change| self.note(change));
    }

    /// Makes one change, which reaches the disk together with what `also` writes.
    pub(super) fn write(&mut self, puts: Vec<Put>, also: impl FnOnce(&mut Writes<'_>)) {
        let mut transaction = self.document.transaction();
        for (key, value) in puts {
            let outcome = match value {
                Some(bytes) => transaction.put(ROOT, key, bytes),
                None => transaction.delete(ROOT, key),
            };
            outcome.expect("the root is a map");
        }
        let change = transaction.commit().0.and_then(|hash| self.document.get_change_by_hash(&hash));
        self.store(change.as_slice(), also);
    }

    /// A name that no other change, here or elsewhere, has been given.
    pub(super) fn fresh_id(&self) -> String {
        short_hash(&(self.document.get_actor().to_bytes(), self.count))
    }

    /// The key's value; several if they were written concurrently, in the same order at every node.
    pub(super) fn values<T: DeserializeOwned>(&self, key: &str) -> Vec<T> {
        let values = self.document.get_all(ROOT, key).unwrap_or_default();
        values.iter().filter_map(|(value, _)| codec::decode(value.as_bytes()?).ok()).collect()
    }

    /// The keys that start with `folder` and a slash.
    pub(super) fn keys_in(&self, folder: &str) -> Vec<String> {
        let range = format!("{folder}/")..format!("{folder}0");
        self.document.map_range(ROOT, range).map(|item| item.key.to_string()).collect()
    }

    fn progress(&self) -> Progress {
        self.written.iter().map(|(writer, hashes)| (writer.clone(), hashes.len() as u64)).collect()
    }

    /// Whether `peer` last said that it holds exactly what this node holds now.
    pub fn agrees_with(&self, peer: NodeId) -> bool {
        self.peers.get(&peer) == Some(&self.progress())
    }

    /// Sends `peer` no more changes until it is heard from.
    pub fn forget(&mut self, peer: NodeId) {
        self.peers.remove(&peer);
    }

    /// A message for `peer`. It tells the peer that this node holds these changes durably, so it
    /// leaves only after the journal has synced.
    pub fn gossip_for(&self, peer: NodeId) -> Gossip {
        let mut gossip = Gossip { progress: self.progress(), changes: Vec::new() };
        let Some(theirs) = self.peers.get(&peer).filter(|theirs| **theirs != gossip.progress) else { return gossip };
        let last_shared = |(writer, count): (&Vec<u8>, &u64)| {
            self.written.get(writer)?.iter().take(usize::try_from(*count).ok()?).next_back().copied()
        };
        let mut bytes = 0;
        for change in self.document.get_changes(&theirs.iter().filter_map(last_shared).collect::<Vec<_>>()) {
            if bytes < GOSSIP_BYTES {
                bytes += change.raw_bytes().len();
                gossip.changes.push(change.raw_bytes().to_vec());
            }
        }
        gossip
    }

    pub fn handle_gossip(&mut self, from: NodeId, gossip: Gossip) -> Result<(), DecodeError> {
        let (mut fresh, mut taken, mut progress) = (Vec::new(), BTreeSet::new(), self.progress());
        for bytes in gossip.changes {
            let change = read_change(bytes)?;
            let held = progress.entry(change.actor_id().to_bytes().to_vec()).or_default();
            let is_known = |hash| taken.contains(hash) || self.document.get_change_meta_by_hash(hash).is_some();
            // One that came early is sent again, so nothing waits in memory for its turn.
            if change.seq() == *held + 1 && change.deps().iter().all(is_known) {
                *held += 1;
                taken.insert(change.hash());
                fresh.push(change);
            }
        }
        if !fresh.is_empty() {
            self.document.apply_changes(fresh.clone()).map_err(undecodable)?;
            self.store(&fresh, |_| {});
        }
        self.peers.insert(from, gossip.progress);
        Ok(())
    }
}

/// Twelve hex digits: few enough to type.
pub(super) fn short_hash(value: &impl Serialize) -> String {
    Sha256::digest(codec::encode(value))[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}
