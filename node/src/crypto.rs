//! The one choice of TLS library, for the mesh, the listeners and the command line.

use rustls::crypto::CryptoProvider;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds with only a C compiler")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub(crate) fn random() -> u64 {
    getrandom::u64().expect("the system gave this node its key, so it has randomness")
}
