//! The QUIC endpoint. TLS proves which key each end holds; the greeting then proves the mesh secret.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Connection, Endpoint, TransportConfig, VarInt};
use quotamesh_protocol::signing::PublicKey;
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::congestion::Floored;

pub const PROTOCOL: &str = "quotamesh";

/// What precedes the 32 bytes of an Ed25519 key in DER (RFC 8410).
const PRIVATE_KEY_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const PUBLIC_KEY_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// Streams of each kind that a peer may have open.
pub const MAX_STREAMS: u32 = 1_024;
/// All that a stranger can make this node buffer.
const STRANGER_WINDOW: u32 = 4 << 10;
/// Connections that wait to be accepted, and the bytes that they may hold between them.
const MAX_INCOMING: usize = 1_024;
const MAX_INCOMING_BYTES: u64 = 4 << 20;

pub fn bind(address: SocketAddr, secret_key: &[u8; 32]) -> anyhow::Result<Endpoint> {
    let provider = Arc::new(crate::crypto::provider());
    let der = PrivatePkcs8KeyDer::from([PRIVATE_KEY_PREFIX, secret_key].concat());
    let key = provider.key_provider.load_private_key(der.into())?;
    let public = key.public_key().context("the node's key has no public half")?.to_vec();
    let key = Arc::new(CertifiedKey::new(vec![public.into()], key));
    let verifier = Arc::new(AnyKey(provider.signature_verification_algorithms));

    let mut server = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(verifier.clone())
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key.clone())));
    server.alpn_protocols = vec![PROTOCOL.into()];
    server.send_tls13_tickets = 0;
    let mut client = rustls::ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key)));
    client.alpn_protocols = vec![PROTOCOL.into()];

    let transport = Arc::new(transport());
    let mut server = quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server)?));
    server
        .transport_config(transport.clone())
        .max_incoming(MAX_INCOMING)
        .incoming_buffer_size_total(MAX_INCOMING_BYTES);
    let mut client = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(client)?));
    client.transport_config(transport);
    let mut endpoint =
        Endpoint::server(server, address).with_context(|| format!("cannot listen on --mesh {address}"))?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

/// Room for one greeting, until [`trust`] is called.
fn transport() -> TransportConfig {
    let mut transport = TransportConfig::default();
    transport
        .max_concurrent_bidi_streams(1u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .receive_window(STRANGER_WINDOW.into())
        .datagram_receive_buffer_size(Some(STRANGER_WINDOW as usize))
        .datagram_send_buffer_size(STRANGER_WINDOW as usize)
        // Streams are bounded one by one. A shared window would let large ones block small ones.
        .send_window(u64::MAX)
        // Without it quinn finishes a stream that it has begun, whatever the priorities.
        .send_fairness(true)
        .initial_rtt(Duration::from_millis(100))
        .congestion_controller_factory(Arc::new(Floored::default()));
    transport
}

pub fn trust(connection: &Connection) {
    connection.set_max_concurrent_bi_streams(MAX_STREAMS.into());
    connection.set_max_concurrent_uni_streams(MAX_STREAMS.into());
    connection.set_receive_window(VarInt::from_u32(u32::MAX));
}

pub fn peer_key(connection: &Connection) -> Option<PublicKey> {
    let keys = connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?;
    keys.first()?.strip_prefix(PUBLIC_KEY_PREFIX)?.try_into().ok()
}

/// Accepts any raw Ed25519 key (RFC 7250) whose holder signed the handshake.
#[derive(Debug)]
struct AnyKey(WebPkiSupportedAlgorithms);

/// rustls has one trait for each side, with these methods in common.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &self.0)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyKey {
    verify_signatures!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for AnyKey {
    verify_signatures!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}
