//! Logging a change so that it cannot take effect without a trace in the audit trail.

use std::sync::atomic::Ordering;

use quotamesh_protocol::Index;
use quotamesh_protocol::catalog::{Proposal, Refused};
use quotamesh_protocol::charter::Entry;
use quotamesh_protocol::codec::{self, DecodeError};
use quotamesh_protocol::disk::Space;
use quotamesh_protocol::journal::Writes;
use quotamesh_protocol::meter::Audit;

use super::Editor;
use super::peers::lost_leader;
use crate::ProposeError;

/// Where the audit records of a proposal wait for its outcome.
fn intent_key(id: &[u8]) -> Vec<u8> {
    Space::Catalog.key(&[b"intent/", id])
}

fn unconfirmed(audits: Vec<Audit>) -> Vec<Audit> {
    audits.into_iter().map(|audit| Audit { action: format!("{}.unconfirmed", audit.action), ..audit }).collect()
}

impl Editor {
    pub(super) fn audit(&self, writes: &mut Writes<'_>, audits: Vec<Audit>) {
        audits.into_iter().for_each(|audit| self.node.limiter().recorder().audit(writes, audit));
    }

    fn conclude(&self, intent: Vec<u8>, audits: Vec<Audit>) {
        self.node.journal().append(|writes| {
            writes.erase(intent);
            self.audit(writes, audits);
        });
    }

    /// Records the proposals whose outcome a stop or a crash kept this node from learning.
    pub(super) fn audit_interrupted(&self) -> Result<(), DecodeError> {
        let mut intents = Vec::new();
        self.node.disk().read_each(&intent_key(&[]), |id, audits| intents.push((intent_key(id), audits)))?;
        intents.into_iter().for_each(|(intent, audits)| self.conclude(intent, unconfirmed(audits)));
        Ok(())
    }

    /// Logs the entry, and audits it. With nothing to log, gives the entry of the latest change.
    pub(super) async fn commit(&self, proposal: Option<Proposal>) -> Result<Index, Refused> {
        let Some(Proposal { entry, audits }) = proposal else { return Ok(self.node.charter().to_settle.catalog) };
        let intent = intent_key(&self.turns.proposals.fetch_add(1, Ordering::Relaxed).to_be_bytes());
        let record = codec::encode(&audits);
        self.node.synced(self.node.journal().append(|writes| writes.put_bytes(intent.clone(), record))).await;
        let source = if let Entry::Catalog(change) = &entry { Some(change.source.clone()) } else { None };
        let outcome = self.node.propose(entry).await;
        let charter = self.node.charter();
        let (audits, outcome) = match outcome {
            Ok(index) => (audits, Ok(index)),
            // A retry is rejected as stale when the first attempt was logged after all.
            Err(_) if source.as_ref() == Some(&charter.source) => (audits, Ok(charter.index)),
            Err(ProposeError::Rejected(why)) => (Vec::new(), Err(Refused::Contradicts(why.to_string()))),
            Err(ProposeError::NoLeader) => (unconfirmed(audits), Err(lost_leader())),
        };
        self.conclude(intent, audits);
        outcome
    }
}
