//! Raft's calls between nodes, and proposals on their way to the leader.

use std::sync::Arc;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotMetaOf, VoteOf};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use quotamesh_protocol::charter::{Charter, Entry};
use quotamesh_protocol::{NodeId, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::machine::Snapshot;
use super::{Consensus, Types};
use crate::transport::{Peers, Service};

/// A charter can be larger than one message.
const SNAPSHOT_PIECE_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub enum Call {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    TransferLeader(TransferLeaderRequest<Types>),
    SnapshotPiece { transfer: u64, offset: usize, bytes: Vec<u8> },
    SnapshotEnd { transfer: u64, vote: VoteOf<Types>, meta: SnapshotMetaOf<Types> },
    Propose(Box<Entry>),
}

/// The pieces of one snapshot. A new transfer replaces an unfinished one.
#[derive(Default)]
pub struct Arriving {
    transfer: u64,
    bytes: Vec<u8>,
}

pub struct Network(pub Arc<Peers>);

pub struct Peer {
    peers: Arc<Peers>,
    id: NodeId,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, target: u64, _: &EmptyNode) -> Peer {
        Peer { peers: self.0.clone(), id: NodeId(target) }
    }
}

impl Peer {
    async fn ask<A: DeserializeOwned>(&self, call: Call) -> Result<A, Unreachable<Types>> {
        self.peers.ask(self.id, Service::Raft, &call).await.map_err(|error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Arc<Charter>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        Ok(self.ask::<StreamAppendResult<Types>>(Call::Append(request)).await?.map_err(Into::into))
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.ask(Call::Vote(request)).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.ask(Call::PreVote(request)).await?)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.ask(Call::TransferLeader(request)).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let send = async {
            // Raft retries a dead peer several times a second, and encoding a charter can be costly.
            self.peers.route(self.id).ok_or_else(|| Unreachable::from_string("no route"))?;
            let (transfer, encoded) = (crate::crypto::random(), codec::encode(&snapshot.snapshot));
            for (number, piece) in encoded.chunks(SNAPSHOT_PIECE_BYTES).enumerate() {
                let offset = number * SNAPSHOT_PIECE_BYTES;
                self.ask::<()>(Call::SnapshotPiece { transfer, offset, bytes: piece.to_vec() }).await?;
            }
            self.ask(Call::SnapshotEnd { transfer, vote, meta: snapshot.meta }).await
        };
        tokio::select! {
            sent = send => Ok(sent?),
            closed = cancel => Err(closed.into()),
        }
    }
}

impl Consensus {
    pub(super) async fn answer(&self, bytes: Vec<u8>) -> Option<Vec<u8>> {
        let raft = &self.raft;
        Some(match codec::decode(&bytes).ok()? {
            Call::Append(request) => {
                let appended: StreamAppendResult<Types> = raft.append_entries(request).await.ok()?.map_err(Into::into);
                codec::encode(&appended)
            }
            Call::Vote(request) => codec::encode(&raft.vote(request).await.ok()?),
            Call::PreVote(request) => codec::encode(&raft.pre_vote(request).await.ok()?),
            Call::TransferLeader(request) => codec::encode(&raft.handle_transfer_leader(request).await.ok()?),
            Call::SnapshotPiece { transfer, offset, bytes } => {
                codec::encode(&self.arriving.lock().add(transfer, offset, &bytes)?)
            }
            Call::SnapshotEnd { transfer, vote, meta } => {
                let arrived = std::mem::take(&mut *self.arriving.lock());
                let snapshot = codec::decode(&arrived.bytes).ok().filter(|_| arrived.transfer == transfer)?;
                codec::encode(&raft.install_full_snapshot(vote, Snapshot { meta, snapshot }).await.ok()?)
            }
            Call::Propose(entry) => codec::encode(&self.write(*entry).await),
        })
    }
}

impl Arriving {
    fn add(&mut self, transfer: u64, offset: usize, piece: &[u8]) -> Option<()> {
        if offset == 0 {
            *self = Arriving { transfer, bytes: Vec::new() };
        }
        let follows = (transfer, offset) == (self.transfer, self.bytes.len());
        (follows && offset + piece.len() <= codec::MAX_DECODED_BYTES).then(|| self.bytes.extend_from_slice(piece))
    }
}
