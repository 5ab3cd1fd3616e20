//! Signatures on lease requests and grants, which may arrive through a third node.

use ed25519_dalek::{Signature, Signer as _, SigningKey, VerifyingKey};

pub type PublicKey = [u8; 32];

/// A trait so that a simulation, which has no forger, can use something cheaper than Ed25519.
pub trait Signer: Send {
    fn sign(&self, bytes: &[u8]) -> Vec<u8>;
    fn verify(&self, key: &PublicKey, bytes: &[u8], signature: &[u8]) -> bool;
}

pub struct Ed25519(SigningKey);

impl Ed25519 {
    pub fn from_secret(secret: &[u8; 32]) -> Ed25519 {
        Ed25519(SigningKey::from_bytes(secret))
    }

    pub fn public_key(&self) -> PublicKey {
        self.0.verifying_key().to_bytes()
    }
}

impl Signer for Ed25519 {
    fn sign(&self, bytes: &[u8]) -> Vec<u8> {
        self.0.sign(bytes).to_bytes().to_vec()
    }

    fn verify(&self, key: &PublicKey, bytes: &[u8], signature: &[u8]) -> bool {
        let (Ok(key), Ok(signature)) = (VerifyingKey::from_bytes(key), Signature::from_slice(signature)) else {
            return false;
        };
        key.verify_strict(bytes, &signature).is_ok()
    }
}
