//! What one QUIC stream carries: pieces, each after its length.

use bytes::Bytes;
use quinn::{RecvStream, SendStream};
use quotamesh_protocol::{NodeId, codec};
use serde::{Deserialize, Serialize};

use super::{CallError, MAX_MESSAGE_BYTES, MeshId, Service};

const MAX_HEADER_BYTES: usize = 64;
/// Longer messages go last, whatever their service.
const BULK_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Header {
    pub mesh: Option<MeshId>,
    pub from: NodeId,
    /// If this is not the receiver, it is asked to pass the message on.
    pub to: NodeId,
    pub service: Service,
}

impl Service {
    /// Loans and leases go first, then consensus, then the rest.
    pub(super) fn priority(self, bytes: usize) -> i32 {
        match self {
            Service::Mesh if bytes <= BULK_BYTES => 4,
            Service::Raft if bytes <= BULK_BYTES => 3,
            _ if bytes <= BULK_BYTES => 2,
            Service::Mesh | Service::Raft => 1,
            _ => 0,
        }
    }
}

/// The length matters even on the last piece: a stream that is dropped half written ends as if it were whole.
pub async fn write_piece(stream: &mut SendStream, piece: Vec<u8>) -> Result<(), CallError> {
    if piece.len() > MAX_MESSAGE_BYTES {
        return Err(CallError::TooLarge);
    }
    let mut chunks = [Bytes::copy_from_slice(&(piece.len() as u32).to_be_bytes()), piece.into()];
    stream.write_all_chunks(&mut chunks).await.map_err(|_| CallError::Unreachable)
}

/// Memory grows with the bytes that arrive, not with the length that is claimed.
pub async fn read_piece(stream: &mut RecvStream, limit: usize) -> Result<Vec<u8>, CallError> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).await.map_err(|_| CallError::Unreachable)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > limit {
        return Err(CallError::TooLarge);
    }
    let mut piece = Vec::new();
    while piece.len() < length {
        let chunk = stream.read_chunk(length - piece.len(), true).await;
        piece.extend_from_slice(&chunk.ok().flatten().ok_or(CallError::Unreachable)?.bytes);
    }
    Ok(piece)
}

/// Reads the end of the stream too, so that the sender is not told to stop.
pub async fn read_last_piece(mut stream: RecvStream, limit: usize) -> Result<Vec<u8>, CallError> {
    let piece = read_piece(&mut stream, limit).await?;
    let _ = stream.read_to_end(0).await;
    Ok(piece)
}

pub async fn write_message(mut stream: SendStream, header: Header, body: Vec<u8>) -> Result<(), CallError> {
    let _ = stream.set_priority(header.service.priority(body.len()));
    write_piece(&mut stream, codec::encode(&header)).await?;
    write_piece(&mut stream, body).await
}

pub async fn read_message(mut stream: RecvStream) -> Result<(Header, Vec<u8>), CallError> {
    let header = codec::decode(&read_piece(&mut stream, MAX_HEADER_BYTES).await?).map_err(|_| CallError::Garbled)?;
    Ok((header, read_last_piece(stream, MAX_MESSAGE_BYTES).await?))
}
