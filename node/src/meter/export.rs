//! `GET /v1/usage/export`.

use std::collections::BTreeMap;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::HeaderName;
use http::header::CONTENT_TYPE;
use quotamesh_protocol::meter::{Counter, Exported};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::IntoParams;

use super::Metering;
use super::text::{page_size, parse_cursor, timestamp};
use crate::http::{Problem, Query};

pub(crate) const CURSOR_HEADER: HeaderName = HeaderName::from_static("quotamesh-cursor");
pub(crate) const MORE_HEADER: HeaderName = HeaderName::from_static("quotamesh-more");

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct ExportParameters {
    /// The `Quotamesh-Cursor` of the page before, from any node.
    cursor: Option<String>,
    /// About how many events; 1,000 if absent.
    count: Option<usize>,
}

/// Read every node's events, a line each.
#[utoipa::path(get, path = "/v1/usage/export", params(ExportParameters),
    responses((status = 200, description = "A page of events", content_type = "application/x-ndjson", body = String,
        headers(("Quotamesh-Cursor" = String), ("Quotamesh-More" = bool)))))]
pub(super) async fn export(
    State(meter): State<Metering>,
    Query(parameters): Query<ExportParameters>,
) -> Result<Response, Problem> {
    let (start, count) = (parse_cursor(&parameters.cursor)?, page_size(parameters.count)?);
    if parameters.cursor.is_none() {
        meter.missing_nodes(true).await?;
    }
    let page = meter.read(move |view| {
        let mut cursor = start.clone();
        Some((view.export(&mut cursor, count), cursor))
    });
    let ((events, more), cursor) = page.await?;
    let lines = tokio::task::spawn_blocking(move || {
        events.iter().map(|event| line(event).to_string() + "\n").collect::<String>()
    });
    let headers = [
        (CONTENT_TYPE, "application/x-ndjson".to_owned()),
        (CURSOR_HEADER, cursor.to_string()),
        (MORE_HEADER, more.to_string()),
    ];
    Ok((headers, lines.await.map_err(Problem::unavailable)?).into_response())
}

fn line(Exported { record, node, written_ms, identity, event }: &Exported) -> Value {
    let limit = |counter: &Counter| {
        let window_start = counter.window.map(|window| timestamp(window.start_ms));
        json!({"limit": counter.name, "key": counter.key.to_string(), "window_start": window_start, "overage": counter.overage})
    };
    json!({
        "record": record, "node": node, "written_at": timestamp(*written_ms), "identity": identity,
        "kind": event.kind, "outcome": event.outcome, "billed": event.is_billed(), "time": timestamp(event.time_ms),
        "resource": event.resource, "labels": event.labels.iter().cloned().collect::<BTreeMap<_, _>>(),
        "amount": event.amount, "unit": event.unit, "count": event.count,
        "id": event.id, "source": event.source, "reservation": event.reservation,
        "limits": event.counters.iter().map(limit).collect::<Vec<_>>(),
    })
}
