//! A signature that costs almost nothing: the simulation has no forger.

use quotamesh_protocol::NodeId;
use quotamesh_protocol::signing::{PublicKey, Signer};

/// As long as an Ed25519 signature, so that counts of bytes are true.
const SIGNATURE_BYTES: usize = 64;

/// Signs with a checksum of the signer and the bytes, so a wrong key or changed bytes still fail.
pub struct CheapSigner(pub NodeId);

impl CheapSigner {
    pub fn public_key(&self) -> PublicKey {
        let mut key = PublicKey::default();
        key[..8].copy_from_slice(&self.0.0.to_le_bytes());
        key
    }
}

fn checksum(key: &PublicKey, bytes: &[u8]) -> [u8; 8] {
    let mix = |sum: u64, byte: &u8| (sum.rotate_left(5) ^ u64::from(*byte)).wrapping_mul(0x517c_c1b7_2722_0a95);
    key[..8].iter().chain(bytes).fold(0, mix).to_le_bytes()
}

impl Signer for CheapSigner {
    fn sign(&self, bytes: &[u8]) -> Vec<u8> {
        let mut signature = vec![0; SIGNATURE_BYTES];
        signature[..8].copy_from_slice(&checksum(&self.public_key(), bytes));
        signature
    }

    fn verify(&self, key: &PublicKey, bytes: &[u8], signature: &[u8]) -> bool {
        signature.len() == SIGNATURE_BYTES && signature.starts_with(&checksum(key, bytes))
    }
}
