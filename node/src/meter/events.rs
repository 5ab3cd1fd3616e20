//! `POST /v1/events`.

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use quotamesh_protocol::meter::{BadEvent, Event, MAX_BATCH_EVENTS, NotStored, parse_cloudevents};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::Metering;
use crate::Node;
use crate::http::{Json, MAX_BODY_BYTES, PROBLEM_MEDIA_TYPE, Problem, parse_json, read_body};

/// A larger body is parsed off the threads that serve checks.
const MAX_INLINE_BYTES: usize = 8 << 10;
/// Bad events that an answer lists. It counts them all.
const MAX_LISTED: usize = 1_000;

#[derive(Serialize, ToSchema)]
struct EventsStored {
    /// Events that were new to this node.
    stored: usize,
    /// Events that it had already.
    duplicates: usize,
}

type Parsed = Result<Vec<Event>, Vec<BadEvent>>;

/// Record usage, as one CloudEvent or a batch. All of a batch is stored, or none.
#[utoipa::path(post, path = "/v1/events",
    request_body(content((Object = "application/cloudevents+json"), (Vec<Object> = "application/cloudevents-batch+json"))),
    responses((status = 202, description = "The events are on disk", body = EventsStored)))]
pub(super) async fn post_events(State(meter): State<Metering>, body: Body) -> Result<Response, Problem> {
    let busy = || {
        Problem::unavailable(
            "events are arriving faster than they can be stored; none of these was, so send them again",
        )
    };
    let bytes = read_body(body, MAX_BODY_BYTES).await?;
    meter.require_mesh()?;
    if meter.node.charter().is_drained(meter.node.id()) {
        return Err(Problem::unavailable("the node has been drained, and may be retired at any moment; use another"));
    }
    let _room = meter.posted_bytes.try_acquire_many(bytes.len() as u32).map_err(|_| busy())?;
    let (is_batch, events) = if bytes.len() <= MAX_INLINE_BYTES {
        parse(&meter.node, &bytes)?
    } else {
        let node = meter.node.clone();
        tokio::task::spawn_blocking(move || parse(&node, &bytes)).await.map_err(Problem::unavailable)??
    };
    let outcome = match events {
        Ok(events) => {
            meter.ask(|meter, _, reply| meter.handle_events(events, |outcome| _ = reply.send(outcome))).await?
        }
        Err(bad) => Err(NotStored::Bad(bad)),
    };
    match outcome {
        Ok(batch) => {
            Ok((StatusCode::ACCEPTED, Json(EventsStored { stored: batch.stored, duplicates: batch.duplicates }))
                .into_response())
        }
        Err(NotStored::Bad(bad)) => Ok(refusal(is_batch, &bad)),
        Err(NotStored::Busy) => Err(busy()),
    }
}

fn parse(node: &Node, body: &[u8]) -> Result<(bool, Parsed), Problem> {
    let value: Value = parse_json(body)?;
    let batch = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
    if batch.len() > MAX_BATCH_EVENTS {
        return Err(Problem::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format_args!("a batch holds at most {MAX_BATCH_EVENTS} events"),
        ));
    }
    Ok((value.is_array(), parse_cloudevents(batch, &node.charter(), node.now().wall_ms)))
}

fn refusal(is_batch: bool, bad: &[BadEvent]) -> Response {
    let BadEvent { position, field, detail } = &bad[0];
    let mut document = json!(match is_batch {
        true => Problem::bad_request(
            format!("[{position}].{field}").trim_end_matches('.'),
            format_args!("event {position}: {detail}; none of the batch was stored"),
        ),
        false => Problem::bad_request(field, detail),
    });
    document["stored"] = json!(0);
    document["rejected"] = json!(bad.len());
    document["errors"] = json!(bad[..bad.len().min(MAX_LISTED)]);
    (StatusCode::BAD_REQUEST, [(CONTENT_TYPE, PROBLEM_MEDIA_TYPE)], document.to_string()).into_response()
}
