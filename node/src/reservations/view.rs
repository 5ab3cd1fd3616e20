//! A reservation as JSON.

use std::collections::BTreeMap;

use http::StatusCode;
use quotamesh_protocol::request::Decision;
use quotamesh_protocol::reservation::{Line, Reservation, State};
use serde::Serialize;
use utoipa::ToSchema;

use super::PATH;
use crate::http::headers::write_rate_headers;
use crate::http::{Answer, Draft, end_answer};
use crate::meter::timestamp;

/// An admitted reservation.
// It only describes what `write_reserved` writes.
#[derive(Serialize, ToSchema)]
pub(super) struct Reserved {
    id: String,
    /// `open`, unless this repeats a request whose reservation has moved on.
    state: &'static str,
    #[schema(format = DateTime)]
    expires_at: String,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Reservation)]
pub(super) struct View {
    id: String,
    request_id: String,
    /// `open`, `committed`, `cancelled`, `expired` or `released`.
    state: &'static str,
    labels: BTreeMap<String, String>,
    /// What was reserved of each resource.
    amounts: BTreeMap<String, u64>,
    /// The real amounts, once it is committed.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    committed: BTreeMap<String, u64>,
    /// What allocations still hold of those.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    held: BTreeMap<String, u64>,
    #[schema(format = DateTime)]
    created_at: String,
    /// Only while it is open, or once it has expired.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    expires_at: Option<String>,
}

/// 201, with a [`Reserved`].
pub(super) fn write_reserved(reservation: &Reservation, decision: &Decision, draft: &mut Draft) {
    let id = reservation.id.to_string();
    draft.start_json(StatusCode::CREATED);
    draft.header_with("location", |value| [PATH, "/", &id].iter().for_each(|part| value.extend(part.as_bytes())));
    write_rate_headers(decision, draft);
    for text in [r#"{"id":""#, &id, r#"","state":""#, reservation.state.as_str(), r#"","expires_at":"#] {
        draft.text(text);
    }
    draft.json(&timestamp(reservation.expires_ms));
    draft.text(",");
    end_answer(decision, draft);
}

impl From<Reservation> for View {
    fn from(reservation: Reservation) -> View {
        let Reservation { id, request_id, state, labels, lines, created_ms, expires_ms, .. } = reservation;
        let by_resource = |amount: fn(&Line) -> Option<u64>| {
            lines.iter().filter_map(|line| Some((line.resource.clone(), amount(line)?))).collect()
        };
        View {
            id: id.to_string(),
            request_id,
            state: state.as_str(),
            labels: labels.into_iter().collect(),
            amounts: by_resource(|line| Some(line.reserved)),
            committed: by_resource(|line| line.committed),
            held: by_resource(|line| Some(line.held).filter(|held| *held > 0)),
            created_at: timestamp(created_ms).to_string(),
            expires_at: matches!(state, State::Open | State::Expired).then(|| timestamp(expires_ms).to_string()),
        }
    }
}
