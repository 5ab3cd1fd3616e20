//! `POST /v1/reconcile`.

use axum::extract::State;
use quotamesh_protocol::meter::{Billed, MAX_BILLED_ROWS, Reconcile, Report};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Metering;
use crate::access::Actor;
use crate::http::{Json, Problem};

/// Room for [`MAX_BILLED_ROWS`] with keys of ordinary length.
const MAX_BYTES: usize = 128 << 20;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReconcileBody {
    /// Write compensating records, rather than only report.
    #[serde(default)]
    pub fix: bool,
    /// For the audit trail.
    pub reason: Option<String>,
    /// A billing system's rows: `limit`, `key`, `window_start_ms` and `used`.
    #[serde(default)]
    #[schema(value_type = Vec<Object>)]
    pub billed: Vec<Billed>,
}

/// Replay the log, and compare this node's aggregates, statements and ledger with it.
#[utoipa::path(post, path = "/v1/reconcile", request_body = ReconcileBody,
    responses((status = 200, description = "The differences", body = Object)))]
pub(super) async fn reconcile(
    State(meter): State<Metering>,
    actor: Actor,
    Json(ReconcileBody { fix, reason, billed }): Json<ReconcileBody, MAX_BYTES>,
) -> Result<Json<Report>, Problem> {
    meter.require_mesh()?;
    if billed.len() > MAX_BILLED_ROWS {
        return Err(Problem::bad_request("billed", format_args!("it takes at most {MAX_BILLED_ROWS} rows")));
    }
    let (request, (sender, report)) =
        (Reconcile { fix, actor: actor.name().to_owned(), reason, billed }, tokio::sync::oneshot::channel());
    let began =
        meter.ask(|meter, _, began| _ = began.send(meter.handle_reconcile(request, |report| _ = sender.send(report))));
    if !began.await? {
        return Err(Problem::conflict("another reconcile is under way at this node"));
    }
    report.await.map(Json).map_err(|_| Problem::unavailable("the node is stopping"))
}
