//! A node of its own, with open ports, for the tests of HTTP, gRPC and the layer.

use std::net::SocketAddr;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::TlsPort;
use crate::{Addresses, Config, Node, Running};

/// Has the role `check`.
pub(crate) const TOKEN: &str = "0123456789abcdef0123456789abcdef";
/// Has only the role `read`.
pub(crate) const READER_TOKEN: &str = "fedcba9876543210fedcba9876543210";

pub(crate) fn require_token(config: &mut Config, folder: &Path) {
    let entries = [(TOKEN, "check"), (READER_TOKEN, "read")].map(|(token, role)| {
        format!("[[token]]\nname = '{role}'\nsha256 = '{}'\nroles = ['{role}']\n", hex::encode(Sha256::digest(token)))
    });
    std::fs::write(config.tokens_file.insert(folder.join("tokens.toml")), entries.concat()).unwrap();
}

pub(crate) struct Fixture {
    pub running: Running,
    pub addresses: Addresses,
    pub folder: TempDir,
}

impl Fixture {
    pub async fn start(limits: &str) -> Fixture {
        Fixture::start_with(limits, |_, _| {}).await
    }

    /// `configure` is given a folder for any files that it names.
    pub async fn start_with(limits: &str, configure: impl FnOnce(&mut Config, &Path)) -> Fixture {
        _ = crate::crypto::provider().install_default();
        let folder = tempfile::tempdir().unwrap();
        let (data_dir, limits_file) = (folder.path().join("data"), folder.path().join("limits.toml"));
        std::fs::write(&limits_file, limits).unwrap();
        let any = SocketAddr::from(([127, 0, 0, 1], 0));
        let mut config =
            Config { data_dir, limits: Some(limits_file), http: any, grpc: any, admin: any, ..Config::default() };
        configure(&mut config, folder.path());
        let running = Node::start(config).await.unwrap();
        running.node.ready().await;
        Fixture { addresses: running.listen().await.unwrap(), running, folder }
    }

    /// Also gives the certificate, which is for 127.0.0.1.
    pub async fn start_with_tls(limits: &str, port: TlsPort) -> (Fixture, CertificateDer<'static>) {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let pem = |label: &str, der: &[u8]| {
            format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", BASE64_STANDARD.encode(der))
        };
        let node = Fixture::start_with(limits, |config, folder| {
            let (certificate, key) =
                (pem("CERTIFICATE", issued.cert.der()), pem("PRIVATE KEY", &issued.signing_key.serialize_der()));
            std::fs::write(config.listen.tls_cert.insert(folder.join("cert.pem")), certificate).unwrap();
            std::fs::write(config.listen.tls_key.insert(folder.join("key.pem")), key).unwrap();
            config.listen.tls_ports = vec![port];
        });
        (node.await, issued.cert.der().clone())
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.addresses.http)
    }

    pub async fn stop(self) {
        self.running.stop().await.unwrap();
    }
}
