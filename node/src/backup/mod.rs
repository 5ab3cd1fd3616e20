//! Backups: the charter, the catalog, usage and the audit trail. Never a key, and never the ledger,
//! since a ledger that went back in time would spend again.

mod format;
mod restore;

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use quotamesh_protocol::disk::Space;
use quotamesh_protocol::meter::is_left_out_of_backups;
pub use restore::{restore, verify};
use tokio::sync::mpsc;

use self::format::Encoder;
use crate::http::Problem;
use crate::store::Tap;
use crate::{Metering, Node};

const CHARTER: [Space; 3] = [Space::Charter, Space::Limits, Space::Overrides];
const RECORDS: [Space; 4] = [Space::Catalog, Space::Logs, Space::Meter, Space::Pages];
const PIECE_BYTES: usize = 256 << 10;
/// How long the meter may take to move into its log the events that it had when the backup began.
const METER_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that stops reading must not keep others from taking a backup.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(utoipa::OpenApi)]
#[openapi(paths(download))]
pub(crate) struct AdminApi;

pub(crate) fn routes(node: &Node, meter: &Metering) -> Router {
    Router::new().route("/v1/backup", post(download)).with_state((node.clone(), meter.clone()))
}

fn is_in(spaces: &[Space], key: &[u8]) -> bool {
    spaces.iter().any(|space| key.first() == Some(&(*space as u8)))
}

fn is_backed_up(key: &[u8]) -> bool {
    is_in(&CHARTER, key) || (is_in(&RECORDS, key) && !is_left_out_of_backups(key))
}

/// A backup, taken while the node goes on serving
#[utoipa::path(post, path = "/v1/backup",
    responses((status = 200, description = "The file", content_type = "application/octet-stream")))]
async fn download(State((node, meter)): State<(Node, Metering)>) -> Result<Response, Problem> {
    if !node.charter().is_founded() {
        return Err(Problem::conflict("this node is not yet a member of a mesh, so it has nothing to back up"));
    }
    let missing = meter.missing_nodes(true).await?;
    if !missing.is_empty() {
        tracing::warn!(?missing, "the backup may lack the latest usage of members that cannot be reached");
    }
    node.synced(node.journal().end()).await;
    let tap = node.store().tap(is_backed_up).ok_or_else(|| Problem::conflict("a backup is being taken already"))?;
    let (sender, mut pieces) = mpsc::channel::<anyhow::Result<Vec<u8>>>(4);
    let runtime = tokio::runtime::Handle::current();
    tokio::task::spawn_blocking(move || {
        let send = |piece| runtime.block_on(sender.send_timeout(piece, CLIENT_TIMEOUT)).ok();
        if let Err(error) = copy(&node, tap, |piece| send(Ok(piece)).context("the client stopped reading")) {
            tracing::error!("a backup failed: {error:#}");
            send(Err(error));
        }
    });
    let body = Body::from_stream(futures_util::stream::poll_fn(move |context| pieces.poll_recv(context)));
    Ok(([(CONTENT_TYPE, "application/octet-stream")], body).into_response())
}

/// A scan sees each record at a different moment. Followed by every write made since it began, it
/// gives the disk as it was at one moment, when the tap was closed.
fn copy(node: &Node, tap: Tap, mut send: impl FnMut(Vec<u8>) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let mut encoder = Encoder::new(node.id());
    let mut add = |key: &[u8], value: Option<&[u8]>| {
        encoder.add(key, value);
        if encoder.pending() < PIECE_BYTES { Ok(()) } else { send(encoder.take()) }
    };
    let (mut last_left_out, mut outcome) = (None, Ok(()));
    for space in CHARTER.into_iter().chain(RECORDS) {
        node.disk().scan(&space.key(&[]), &[], &mut |key, value| {
            if is_backed_up(key) {
                outcome = add(key, Some(value));
            } else {
                last_left_out = Some(key.to_vec());
            }
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        std::mem::replace(&mut outcome, Ok(()))?;
    }
    let began = Instant::now();
    while last_left_out.as_ref().is_some_and(|key| node.disk().get(key).is_some()) {
        ensure!(began.elapsed() < METER_TIMEOUT, "the meter is too far behind");
        std::thread::sleep(Duration::from_millis(20));
    }
    let since = tap.close().context("too much was written while it was being read; use a faster connection")?;
    since.iter().try_for_each(|write| add(&write.key, write.value.as_deref()))?;
    send(encoder.finish())
}
