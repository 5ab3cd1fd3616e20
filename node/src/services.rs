//! What runs on a node besides the mesh itself, and the routes that each part serves.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::routing::get;
use quotamesh_protocol::charter::CatalogChange;
use tokio::net::TcpListener;

use crate::access::{Access, Port};
use crate::{Config, Node, Running};

/// The two route tables.
pub struct Routes {
    /// Served on `--http`.
    pub public: Router,
    /// Served on `--admin`.
    pub admin: Router,
    /// Both tables are behind it already; this is for checks that pass through neither.
    pub access: Arc<Access>,
}

/// Where the node listens, with any port 0 replaced by the one that was given out.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub http: SocketAddr,
    pub admin: SocketAddr,
}

/// The catalog that this node would found a mesh with. It is worked out at every start that has no mesh yet.
pub(crate) fn founding_catalog(_config: &Config) -> anyhow::Result<CatalogChange> {
    Ok(CatalogChange::default())
}

/// Runs before the node hears from any peer, and so possibly before it has a mesh.
pub(crate) fn start(node: &Node) -> anyhow::Result<Routes> {
    let access = Access::start(node)?;
    let public = Router::new();
    let admin = Router::new().route("/healthz", get("ok\n"));
    Ok(Routes { public: access.guard(Port::Public, public), admin: access.guard(Port::Admin, admin), access })
}

impl Running {
    /// Opens the node's HTTP, admin and gRPC ports.
    pub async fn listen(&self) -> anyhow::Result<Addresses> {
        let serve = async |flag: &str, address: SocketAddr, router: Router| {
            let listener =
                TcpListener::bind(address).await.with_context(|| format!("cannot listen on {flag} {address}"))?;
            let bound = listener.local_addr()?;
            self.node.spawn(async { _ = axum::serve(listener, router).await });
            anyhow::Ok(bound)
        };
        Ok(Addresses {
            http: serve("--http", self.node.config().http, self.routes.public.clone()).await?,
            admin: serve("--admin", self.node.config().admin, self.routes.admin.clone()).await?,
        })
    }
}
