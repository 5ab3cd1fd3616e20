//! Reads CloudEvents 1.0 in their JSON form.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use smallvec::SmallVec;

use super::{Counter, Event, EventKind, Outcome};
use crate::charter::{ActiveLimit, Charter};
use crate::limit::Quantity;
use crate::request::{Charge, MAX_LABEL_BYTES, MAX_LABELS};
use crate::units::MAX_AMOUNT;

pub const MAX_BATCH_EVENTS: usize = 50_000;
/// An id, source, type, unit, reservation or label name.
const MAX_TEXT_BYTES: usize = 1_024;
const DATA_FIELDS: [&str; 5] = ["amount", "labels", "unit", "outcome", "reservation"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct BadEvent {
    /// In its batch, from 0.
    pub position: usize,
    pub field: String,
    pub detail: String,
}

type Fault = (String, String);
type Limits<'a> = BTreeMap<&'a str, Vec<&'a ActiveLimit>>;

fn fault(field: &str, detail: impl Display) -> Fault {
    (field.to_owned(), detail.to_string())
}

/// Every event, with the budgets whose statements it belongs in; or every bad one.
pub fn parse_cloudevents(batch: &[Value], charter: &Charter, arrival_ms: i64) -> Result<Vec<Event>, Vec<BadEvent>> {
    let mut limits = Limits::new();
    charter.live_limits().for_each(|active| limits.entry(&active.limit.resource).or_default().push(active));
    let (mut events, mut bad) = (Vec::with_capacity(batch.len()), Vec::new());
    for (position, value) in batch.iter().enumerate() {
        match parse(value, &limits, arrival_ms) {
            Ok(event) => events.push(event),
            Err((field, detail)) => bad.push(BadEvent { position, field, detail }),
        }
    }
    if bad.is_empty() { Ok(events) } else { Err(bad) }
}

fn parse(value: &Value, limits: &Limits<'_>, arrival_ms: i64) -> Result<Event, Fault> {
    let envelope = value.as_object().ok_or_else(|| fault("", "an event is a JSON object"))?;
    let required = |field| text(envelope, field)?.ok_or_else(|| fault(field, "it is required"));
    if required("specversion")? != "1.0" {
        return Err(fault("specversion", "only \"1.0\" is understood"));
    }
    let (id, source, resource) = (required("id")?, required("source")?, required("type")?);
    let time_ms = text(envelope, "time")?.map_or(Ok(arrival_ms), |time| {
        let not_a_time = |_| fault("time", "expected RFC 3339 with an offset, such as 2027-01-31T12:00:00Z");
        time.parse().map(jiff::Timestamp::as_millisecond).map_err(not_a_time)
    })?;
    let data = envelope.get("data").and_then(Value::as_object);
    let data = data.ok_or_else(|| fault("data", r#"expected an object such as {"amount": 5, "labels": {}}"#))?;
    if let Some(unknown) = data.keys().find(|field| !DATA_FIELDS.contains(&field.as_str())) {
        let unknown = &unknown[..unknown.floor_char_boundary(MAX_TEXT_BYTES)];
        return Err(fault(
            &format!("data.{unknown}"),
            format_args!("unknown field; expected {}", DATA_FIELDS.join(", ")),
        ));
    }
    let charge = Charge { resource, labels: &labels(data)?, amount: amount(data)? };
    let mut event = Event::new(EventKind::Posted, time_ms, &charge);
    (event.id, event.source) = (Some(id.into()), Some(source.into()));
    event.unit = text(data, "data.unit")?.map(Into::into);
    event.reservation = text(data, "data.reservation")?.map(Into::into);
    if let Some(outcome) = data.get("outcome").filter(|outcome| !outcome.is_null()) {
        let unknown = |_| fault("data.outcome", "expected succeeded, failed, cancelled or expired");
        event.outcome = Outcome::deserialize(outcome).map_err(unknown)?;
    }
    limits.get(resource).into_iter().flatten().for_each(|active| attribute(&mut event, &charge, active));
    Ok(event)
}

/// An event that lacks one of a budget's `per` labels is usage all the same, and in none of its statements.
fn attribute(event: &mut Event, charge: &Charge<'_>, active: &ActiveLimit) {
    let label = |name: &str| charge.label(name);
    let Some(key) = active.limit.key(label).ok().filter(|_| active.limit.applies(label)) else { return };
    event.take_unit(active);
    if let Quantity::Budget { calendar, .. } = active.quantity_for(&key) {
        event.counters.push(Counter::new(active, &key, Some(calendar.window_at(event.time_ms))));
    }
}

/// The text under the last name in `path`.
fn text<'a>(object: &'a Map<String, Value>, path: &str) -> Result<Option<&'a str>, Fault> {
    match object.get(path.strip_prefix("data.").unwrap_or(path)) {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) if (1..=MAX_TEXT_BYTES).contains(&text.len()) => Ok(Some(text)),
        Some(_) => Err(fault(path, format_args!("expected a string of 1 to {MAX_TEXT_BYTES} bytes"))),
    }
}

fn amount(data: &Map<String, Value>) -> Result<u64, Fault> {
    let whole = |amount: &Value| {
        amount
            .as_u64()
            .or_else(|| amount.as_f64().filter(|float| *float >= 0.0 && float.fract() == 0.0).map(|f| f as u64))
    };
    let amount = data.get("amount").and_then(whole).filter(|amount| *amount <= MAX_AMOUNT);
    amount.ok_or_else(|| fault("data.amount", format_args!("expected a whole number from 0 to {MAX_AMOUNT}")))
}

fn labels(data: &Map<String, Value>) -> Result<SmallVec<[(&str, &str); 8]>, Fault> {
    let labels = match data.get("labels") {
        None | Some(Value::Null) => return Ok(SmallVec::new()),
        Some(Value::Object(labels)) if labels.len() <= MAX_LABELS => labels,
        Some(_) => return Err(fault("data.labels", format_args!("expected an object of at most {MAX_LABELS} labels"))),
    };
    let labels = labels.iter().map(|(name, value)| match value.as_str() {
        _ if name.len() > MAX_TEXT_BYTES => {
            Err(fault("data.labels", format_args!("a name is over {MAX_TEXT_BYTES} bytes")))
        }
        Some(value) if value.len() <= MAX_LABEL_BYTES => Ok((name.as_str(), value)),
        _ => Err(fault(
            &format!("data.labels.{name}"),
            format_args!("expected a string of at most {MAX_LABEL_BYTES} bytes"),
        )),
    });
    labels.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn changed(pointer: &str, value: Value) -> Value {
        let mut event = json!({"specversion": "1.0", "id": "1", "source": "app", "type": "tokens", "time": null,
            "traceparent": "an extension", "data": {"amount": 5, "labels": {"tenant": "acme"}, "outcome": null}});
        *event.pointer_mut(pointer).unwrap() = value;
        event
    }

    #[test]
    fn time_is_read_with_its_offset_and_defaults_to_arrival() {
        let batch = [changed("/time", json!("1970-01-01T01:00:01.5+01:00")), changed("/data/amount", json!(5.0))];
        let events = parse_cloudevents(&batch, &Charter::default(), 77).unwrap();
        assert_eq!(events.iter().map(|event| (event.time_ms, event.amount)).collect::<Vec<_>>(), [(1_500, 5), (77, 5)]);
    }

    #[test]
    fn each_bad_event_is_named_by_position_and_field() {
        let cases = [
            ("", json!([]), ""),
            ("/specversion", json!("0.3"), "specversion"),
            ("/id", json!(""), "id"),
            ("/source", json!(null), "source"),
            ("/type", json!(7), "type"),
            ("/time", json!("2027-01-01 12:00"), "time"),
            ("/data", json!("{}"), "data"),
            ("/data", json!({"amonut": 1}), "data.amonut"),
            ("/data/amount", json!(-1), "data.amount"),
            ("/data/amount", json!(0.5), "data.amount"),
            ("/data/amount", json!(1e30), "data.amount"),
            ("/data/labels/tenant", json!("x".repeat(4_097)), "data.labels.tenant"),
            ("/data/outcome", json!("fine"), "data.outcome"),
        ];
        for (pointer, value, field) in cases {
            let batch = [changed("/id", json!("good")), changed(pointer, value)];
            let bad = parse_cloudevents(&batch, &Charter::default(), 0).unwrap_err();
            assert_eq!(bad.iter().map(|bad| (bad.position, bad.field.as_str())).collect::<Vec<_>>(), [(1, field)]);
        }
    }
}
