//! What runs on a node besides the mesh itself, and the routes that each part serves.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use quotamesh_protocol::charter::CatalogChange;

use crate::access::{Access, Port};
use crate::http::{self, Ports, with_problem_fallbacks};
use crate::{Config, Node, openapi};

/// The two route tables.
pub struct Routes {
    /// Served on `--http`.
    pub public: Router,
    /// Served on `--admin`.
    pub admin: Router,
    /// Both tables are behind it already; this is for checks that pass through neither.
    pub access: Arc<Access>,
    /// Reads usage, statements and alerts without passing through a route.
    pub meter: crate::Metering,
    pub(crate) ports: Ports,
}

/// Where the node listens, with any port 0 replaced by the one that was given out.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub http: SocketAddr,
    pub grpc: SocketAddr,
    pub admin: SocketAddr,
}

/// The catalog that this node would found a mesh with. It is worked out at every start that has no mesh yet.
pub(crate) fn founding_catalog(config: &Config) -> anyhow::Result<CatalogChange> {
    crate::catalog::limits_file::founding(config)
}

/// Runs before the node hears from any peer, and so possibly before it has a mesh.
pub(crate) fn start(node: &Node) -> anyhow::Result<Routes> {
    let access = Access::start(node)?;
    let public = http::checks::routes(node);
    let (editor, catalog) = crate::catalog::start(node)?;
    let admin = crate::inspect::routes(node)
        // For `quotamesh check`, which knows only the admin port.
        .merge(http::checks::routes(node))
        .merge(catalog)
        .merge(crate::dashboard::routes());
    let (meter, meter_public, meter_admin) = crate::meter::start(node)?;
    let metrics = crate::metrics::routes(crate::metrics::Sources { node: node.clone(), editor, meter: meter.clone() });
    let (public, admin) = (public.merge(meter_public), admin.merge(meter_admin).merge(metrics));
    let admin = admin.merge(crate::membership::api::routes(node, &meter)).merge(crate::backup::routes(node, &meter));
    let (reservations, adjustments) = crate::reservations::routes(node);
    let (public, admin) = (public.merge(reservations), admin.merge(adjustments));
    let finish = |port, router: Router| access.guard(port, with_problem_fallbacks(router.merge(openapi::route(port))));
    let (public, admin) = (finish(Port::Public, public), finish(Port::Admin, admin));
    Ok(Routes { public, admin, access, meter, ports: Ports::prepare(node)? })
}
