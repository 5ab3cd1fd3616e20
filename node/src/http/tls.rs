//! The certificate that the HTTP, gRPC and admin ports present.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::files::read_text;

const MAX_PEM_BYTES: usize = 1 << 20;

pub(super) fn load(certificate: &Path, key: &Path) -> anyhow::Result<ServerConfig> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(read_text(certificate, MAX_PEM_BYTES)?.as_bytes())
        .collect::<Result<_, _>>()
        .unwrap_or_default();
    ensure!(!chain.is_empty(), "--tls-cert {} holds no PEM certificate", certificate.display());
    // The parser's own error may quote the file.
    let key = PrivateKeyDer::from_pem_slice(read_text(key, MAX_PEM_BYTES)?.as_bytes())
        .map_err(|_| anyhow!("--tls-key {} holds no unencrypted PEM private key", key.display()))?;
    let mut config = ServerConfig::builder_with_provider(Arc::new(crate::crypto::provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .context("--tls-key does not go with --tls-cert")?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}
