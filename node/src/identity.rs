//! A node's id, which follows from its key, so that nobody can claim it without the key.

use quotamesh_protocol::NodeId;
use quotamesh_protocol::signing::PublicKey;
use sha2::{Digest, Sha256};

pub fn id_of(key: &PublicKey) -> NodeId {
    NodeId(u64::from_be_bytes(*Sha256::digest(key).first_chunk().expect("a digest has 32 bytes")))
}
