//! The probes, and the admin port's views of the mesh and of this node's ledger.

pub(crate) mod explain;
pub mod ledger;
pub mod mesh;
mod overview;
mod quotas;
pub(crate) mod survey;
pub(crate) mod verdict;

use axum::Router;
use axum::extract::State;
use axum::routing::get;

use crate::Node;
use crate::http::Problem;

#[derive(utoipa::OpenApi)]
#[openapi(paths(healthz, readyz, mesh::show, ledger::show, explain::show, overview::show, quotas::show))]
pub(crate) struct AdminApi;

pub(crate) fn routes(node: &Node) -> Router {
    survey::serve(node);
    Router::new()
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .route("/debug/mesh", get(mesh::show))
        .route("/debug/ledger", get(ledger::show))
        .route("/debug/explain", get(explain::show))
        .route("/debug/overview", get(overview::show))
        .route("/debug/quotas", get(quotas::show))
        .with_state(node.clone())
}

/// Whether the process is alive
#[utoipa::path(get, path = "/healthz", responses((status = 200, description = "It is", body = String)))]
async fn healthz() -> &'static str {
    "ok\n"
}

/// Whether the node holds its share and the catalog; it stays so when the node is cut off
#[utoipa::path(get, path = "/readyz", responses((status = 200, description = "It does", body = String)))]
async fn readyz(State(node): State<Node>) -> Result<&'static str, Problem> {
    // The probe is open to all, so the reason, which names peers, is left to /debug/mesh.
    let not_yet = || Problem::unavailable("the node does not hold its share; `quotamesh status` says why");
    node.is_ready().then_some("ready\n").ok_or_else(not_yet)
}
