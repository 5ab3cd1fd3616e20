//! Opens and closes the node's three TCP ports.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use arc_swap::ArcSwap;
use clap::{Args, ValueEnum};
use rustls::ServerConfig;
use tokio::net::TcpSocket;
use tokio::sync::watch;

use super::listener::Listener;
use super::mapping::Mappings;
use super::public::Public;
use super::tls;
use crate::files::read_text;
use crate::grpc::Grpc;
use crate::{Addresses, Node, Running};

const MAX_AUTH_FILE_BYTES: usize = 4 << 20;
/// A restarted proxy opens all of its connections at once.
const BACKLOG: u32 = 4_096;
/// How long a stop waits for answers in progress: several times the default wait for a loan.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Args)]
pub struct ListenOptions {
    /// How /v1/auth reads labels from a proxy's request; read again on SIGHUP
    #[arg(long, env = "QUOTAMESH_AUTH_FILE")]
    pub auth_file: Option<PathBuf>,
    /// Serve TLS with this PEM certificate chain; read again on SIGHUP
    #[arg(long, env = "QUOTAMESH_TLS_CERT")]
    pub tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert
    #[arg(long, env = "QUOTAMESH_TLS_KEY")]
    pub tls_key: Option<PathBuf>,
    /// The ports that serve TLS [default: all, given --tls-cert]
    #[arg(long, env = "QUOTAMESH_TLS_PORTS", value_enum, value_delimiter = ',')]
    pub tls_ports: Vec<TlsPort>,
    /// The most connections to each port; past it a new one is closed at once
    #[arg(long, env = "QUOTAMESH_MAX_CONNECTIONS", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_connections: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TlsPort {
    Http,
    Grpc,
    Admin,
}

/// What the ports share.
#[derive(Clone)]
pub(crate) struct Ports {
    mappings: Arc<ArcSwap<Mappings>>,
    tls: Option<Arc<ArcSwap<ServerConfig>>>,
    closing: watch::Sender<bool>,
}

impl ListenOptions {
    fn mappings(&self) -> anyhow::Result<Mappings> {
        let Some(path) = &self.auth_file else { return Ok(Mappings::default()) };
        Mappings::parse(&read_text(path, MAX_AUTH_FILE_BYTES)?)
            .with_context(|| format!("--auth-file {}", path.display()))
    }

    fn tls(&self) -> anyhow::Result<Option<ServerConfig>> {
        match (&self.tls_cert, &self.tls_key) {
            (Some(certificate), Some(key)) => tls::load(certificate, key).map(Some),
            (None, None) if self.tls_ports.is_empty() => Ok(None),
            _ => bail!("TLS needs both --tls-cert and --tls-key"),
        }
    }
}

impl Ports {
    /// Reads the ports' files now and at each SIGHUP. Nothing listens until [`Running::listen`].
    pub fn prepare(node: &Node) -> anyhow::Result<Ports> {
        let options = node.config().listen.clone();
        let ports = Ports {
            mappings: Arc::new(ArcSwap::from_pointee(options.mappings()?)),
            tls: options.tls()?.map(|config| Arc::new(ArcSwap::from_pointee(config))),
            closing: watch::Sender::default(),
        };
        let (reloaded, mut reloads) = (ports.clone(), node.watch_reloads());
        node.spawn(async move {
            while reloads.changed().await.is_ok() {
                reloaded.reload(&options);
            }
        });
        Ok(ports)
    }

    fn reload(&self, options: &ListenOptions) {
        match options.mappings() {
            Ok(mappings) => self.mappings.store(Arc::new(mappings)),
            Err(error) => tracing::error!("the earlier mappings stay in force: {error:#}"),
        }
        match (options.tls(), &self.tls) {
            (Ok(Some(config)), Some(tls)) => tls.store(Arc::new(config)),
            (Err(error), _) => tracing::error!("the earlier certificate stays in force: {error:#}"),
            _ => {}
        }
    }

    /// Stops accepting, and waits a short while for the answers in progress to be sent.
    pub async fn drain(&self) {
        self.closing.send_replace(true);
        _ = tokio::time::timeout(DRAIN_TIMEOUT, self.closing.closed()).await;
    }

    fn bind(&self, options: &ListenOptions, port: TlsPort, address: SocketAddr) -> std::io::Result<Listener> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(Listener {
            socket: socket.listen(BACKLOG)?,
            tls: self.tls.clone().filter(|_| options.tls_ports.is_empty() || options.tls_ports.contains(&port)),
            max_connections: options.max_connections as usize,
            closing: self.closing.subscribe(),
        })
    }
}

impl Running {
    pub(super) fn public(&self) -> Public {
        let (access, mappings) = (self.routes.access.clone(), self.routes.ports.mappings.clone());
        Public { node: self.node.clone(), access, mappings, router: self.routes.public.clone() }
    }

    /// Opens the node's HTTP, gRPC and admin ports.
    pub async fn listen(&self) -> anyhow::Result<Addresses> {
        let (node, routes, config) = (&self.node, &self.routes, self.node.config());
        let bind = |flag: &str, port, address| {
            routes
                .ports
                .bind(&config.listen, port, address)
                .with_context(|| format!("cannot listen on {flag} {address}"))
        };
        let http = bind("--http", TlsPort::Http, config.http)?;
        let grpc = bind("--grpc", TlsPort::Grpc, config.grpc)?;
        let admin = bind("--admin", TlsPort::Admin, config.admin)?;
        let addresses = Addresses {
            http: http.socket.local_addr()?,
            grpc: grpc.socket.local_addr()?,
            admin: admin.socket.local_addr()?,
        };
        node.spawn(grpc.serve(Grpc::new(node, routes.access.clone())?));
        node.spawn(http.serve(self.public()));
        node.spawn(admin.serve(routes.admin.clone()));
        tracing::info!(http = %addresses.http, grpc = %addresses.grpc, admin = %addresses.admin, "listening");
        Ok(addresses)
    }
}
