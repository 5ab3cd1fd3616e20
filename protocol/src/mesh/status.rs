//! Looking at the mesh without changing it.

use super::message::Cargo;
use super::{Lease, Mesh};
use crate::limiter::Gift;
use crate::units::{Parts, Tokens};
use crate::{Epoch, Key, LimitId, NodeId, Now, Span};

#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    pub leader: Option<NodeId>,
    pub epoch: Epoch,
    pub incarnation: u64,
    pub base: Parts,
    pub cover: Parts,
    /// After a crash: no rate refills until earlier loans are certainly over.
    pub frozen: bool,
    /// The latest lease, which may have ended.
    pub lease: Option<Lease>,
    pub peers: Vec<PeerStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PeerStatus {
    pub id: NodeId,
    pub reachable: bool,
    pub round_trip: Span,
}

/// A transfer that this node has deducted, and its peer has not yet acknowledged.
#[derive(Clone, Debug, PartialEq)]
pub struct TransferView {
    pub peer: NodeId,
    pub number: u64,
    pub limit: LimitId,
    /// Empty for a handover, which covers every key.
    pub key: Key,
    /// `loan`, `return`, `units`, `debt` or `handover`.
    pub kind: &'static str,
    /// `queued` or `sent`.
    pub state: &'static str,
    pub rate: Parts,
    pub capacity: Parts,
    pub tokens: Tokens,
}

impl Mesh {
    pub fn status(&self, now: Now) -> Status {
        let peers = self.peers.values().map(|peer| PeerStatus {
            id: peer.id,
            reachable: peer.is_reachable(now.time),
            round_trip: peer.round_trip(),
        });
        Status {
            leader: self.leader,
            epoch: self.epoch,
            incarnation: self.record.incarnation,
            base: self.share.base,
            cover: self.share.cover,
            frozen: self.share.frozen,
            lease: self.holder.lease,
            peers: peers.collect(),
        }
    }

    pub fn transfers(&self) -> impl Iterator<Item = TransferView> {
        let lanes = self.peers.values().flat_map(|peer| [(peer.id, &peer.loans), (peer.id, &peer.ledger)]);
        lanes.flat_map(|(peer, lane)| {
            lane.unacknowledged.iter().enumerate().filter_map(move |(place, transfer)| {
                let (kind, gift) = match &transfer.cargo {
                    Cargo::Share { returning, gift, .. } => (if *returning { "return" } else { "loan" }, *gift),
                    Cargo::Units { tokens, .. } => ("units", Gift { tokens: *tokens, ..Gift::default() }),
                    Cargo::Debt { .. } => ("debt", Gift::default()),
                    Cargo::Donation { .. } => ("handover", Gift::default()),
                    Cargo::DoYouOwe { .. } | Cargo::Donated { .. } | Cargo::Bequest(_) => return None,
                };
                let (limit, key) = match &transfer.cargo {
                    Cargo::Donation { donation, .. } => (donation.limit, Key::default()),
                    cargo => cargo.account().map(|account| (account.limit, account.key.clone()))?,
                };
                let state = if place < lane.sent { "sent" } else { "queued" };
                let Gift { rate, capacity, tokens } = gift;
                Some(TransferView {
                    peer,
                    number: lane.first + place as u64,
                    limit,
                    key,
                    kind,
                    state,
                    rate,
                    capacity,
                    tokens,
                })
            })
        })
    }
}
