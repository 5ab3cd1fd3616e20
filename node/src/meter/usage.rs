//! `GET /v1/usage`, and the counts of decisions.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, HeaderName};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use quotamesh_protocol::catalog::notation::parse_span;
use quotamesh_protocol::limit::{Calendar, Period};
use quotamesh_protocol::meter::{EventKind, Outcome, Step, Usage, UsageQuery, UsageScan};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{IntoParams, ToSchema};

use super::text::{page_size, parse_labels, parse_range, parse_where, timestamp};
use super::{Metering, Table};
use crate::http::{Json, Problem, Query, parse_json};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct UsageParameters {
    /// Every resource if absent.
    resource: Option<String>,
    /// `label:value`. Repeat it, or use commas, for more; all must match.
    r#where: Option<String>,
    /// Labels to group by, or `kind`, `outcome`, `resource` or `unit`.
    by: Option<String>,
    /// Rounded down to a minute.
    from: Option<String>,
    /// Not included. Rounded up to a minute.
    to: Option<String>,
    /// `minute`, `hour`, `day`, `week`, `month`, `quarter`, `year`, or whole minutes such as `15min`.
    step: Option<String>,
    /// An IANA name, for calendar steps and for times without an offset. UTC if absent.
    timezone: Option<String>,
    /// Count this kind of event, whether or not it is billed.
    #[param(value_type = Option<String>)]
    kind: Option<EventKind>,
    /// Count events with this outcome, whether or not it is billed.
    #[param(value_type = Option<String>)]
    outcome: Option<Outcome>,
    /// `false` answers without asking the other nodes for their last few seconds.
    fresh: Option<String>,
    /// `json` or `csv`.
    format: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct UsageAnswer {
    pub total: i128,
    pub events: i128,
    /// Whether every event that any member acknowledged before the query is counted.
    pub complete: bool,
    pub missing_nodes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub from: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub to: Option<Timestamp>,
    /// Empty without `by` or `step`.
    pub rows: Vec<UsageRow>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct UsageRow {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    start: Option<Timestamp>,
    resource: String,
    /// Those named in `by`; null where the events lack one.
    labels: BTreeMap<String, Option<String>>,
    unit: Option<String>,
    amount: i128,
    events: i128,
}

/// Add up usage over the whole mesh.
#[utoipa::path(get, path = "/v1/usage", params(UsageParameters),
    responses((status = 200, description = "The total, and its rows", content((UsageAnswer = "application/json"), (String = "text/csv")))))]
pub(super) async fn usage(
    State(meter): State<Metering>,
    headers: HeaderMap,
    Query(pairs): Query<Vec<(String, String)>>,
) -> Result<Response, Problem> {
    let parameters = UsageParameters::from_pairs(pairs)?;
    let accepts_csv = headers.get(ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/csv"));
    let is_csv = choice("format", &parameters.format, ["json", "csv"])?.unwrap_or(accepts_csv);
    let (is_fresh, query) =
        (choice("fresh", &parameters.fresh, ["false", "true"])?.unwrap_or(true), parameters.query()?);
    let missing_nodes = meter.missing_nodes(is_fresh).await?;
    let (by, mut scan) = (query.by.clone(), None);
    let usage = meter.read(move |view| scan.get_or_insert_with(|| UsageScan::new(view, query.clone())).advance(view));
    let usage = usage.await?.map_err(|error| Problem::bad_request("by", error))?;
    let is_small = usage.rows.len() < 1_000;
    let render = move || UsageAnswer::new(usage, &by, missing_nodes).respond(is_csv);
    if is_small { Ok(render()) } else { tokio::task::spawn_blocking(render).await.map_err(Problem::unavailable) }
}

/// Whether a parameter is the second of its two values.
fn choice(field: &str, value: &Option<String>, [first, second]: [&str; 2]) -> Result<Option<bool>, Problem> {
    match value {
        Some(value) if value != first && value != second => {
            Err(Problem::bad_request(field, format_args!("expected {first} or {second}")))
        }
        _ => Ok(value.as_ref().map(|value| value == second)),
    }
}

impl UsageParameters {
    fn from_pairs(pairs: Vec<(String, String)>) -> Result<UsageParameters, Problem> {
        let mut joined = BTreeMap::<String, Vec<String>>::new();
        for (name, value) in pairs {
            if joined.contains_key(&name) && name != "where" && name != "by" {
                return Err(Problem::bad_request(name, "it is given twice"));
            }
            joined.entry(name).or_default().push(value);
        }
        let object: Value = joined.into_iter().map(|(name, values)| (name, values.join(","))).collect();
        parse_json(object.to_string().as_bytes())
    }

    fn query(self) -> Result<UsageQuery, Problem> {
        let calendar = Calendar { timezone: self.timezone, ..Calendar::utc(Period::Day) };
        let zone =
            calendar.zone().ok_or_else(|| Problem::bad_request("timezone", "expected a name such as Europe/Berlin"))?;
        let (from_ms, to_ms) = parse_range(&self.from, &self.to, &zone)?;
        Ok(UsageQuery {
            resource: self.resource,
            filters: parse_where(&self.r#where)?,
            by: parse_labels("by", &self.by)?,
            from_ms,
            to_ms,
            step: self.step.map(|step| parse_step(&step, calendar)).transpose()?,
            kind: self.kind,
            outcome: self.outcome,
        })
    }
}

fn parse_step(text: &str, calendar: Calendar) -> Result<Step, Problem> {
    const MINUTE: u64 = 60_000_000;
    let period = Period::deserialize(json!(text)).ok().filter(|period| *period != Period::Second);
    let span = parse_span(text).or_else(|_| parse_span(&format!("1{text}"))).ok().filter(|span| span.0 % MINUTE == 0);
    match (period, span.and_then(|span| NonZeroU32::new((span.0 / MINUTE).try_into().ok()?))) {
        (Some(period), _) => Ok(Step::Calendar(Calendar { period, ..calendar })),
        (None, Some(minutes)) => Ok(Step::Minutes(minutes)),
        _ => Err(Problem::bad_request(
            "step",
            "expected minute, hour, day, week, month, quarter, year, or whole minutes such as 15min",
        )),
    }
}

impl UsageAnswer {
    fn new(usage: Usage, by: &[String], missing_nodes: Vec<String>) -> UsageAnswer {
        let rows = usage.rows.into_iter().map(|row| UsageRow {
            start: row.start_ms.map(timestamp),
            resource: row.resource,
            labels: by.iter().cloned().zip(row.group).collect(),
            unit: row.unit,
            amount: row.amount,
            events: row.events,
        });
        let (from, to, complete) = (usage.from_ms.map(timestamp), usage.to_ms.map(timestamp), missing_nodes.is_empty());
        UsageAnswer {
            total: usage.total,
            events: usage.events,
            complete,
            missing_nodes,
            from,
            to,
            rows: rows.collect(),
        }
    }

    fn respond(self, is_csv: bool) -> Response {
        if !is_csv {
            return Json(self).into_response();
        }
        let headers = [
            (CONTENT_TYPE, "text/csv; charset=utf-8".to_owned()),
            (HeaderName::from_static("quotamesh-complete"), self.complete.to_string()),
            (
                HeaderName::from_static("quotamesh-missing-nodes"),
                self.missing_nodes.join(" ").escape_default().to_string(),
            ),
        ];
        (headers, self.table().csv()).into_response()
    }

    /// The rows; or, if there are none, the total.
    pub fn table(&self) -> Table {
        let Some(first) = self.rows.first() else {
            let headings = ["amount", "events"].map(str::to_owned).to_vec();
            return Table { headings, rows: vec![vec![self.total.to_string(), self.events.to_string()]] };
        };
        let headings = (first.start.map(|_| "start").into_iter().chain(["resource"]))
            .chain(first.labels.keys().map(String::as_str))
            .chain(["unit", "amount", "events"]);
        let cells = |row: &UsageRow| {
            let texts = row.labels.values().chain([&row.unit]).map(|text| text.clone().unwrap_or_default());
            let place = row.start.map(|start| start.to_string()).into_iter().chain([row.resource.clone()]);
            place.chain(texts).chain([row.amount.to_string(), row.events.to_string()]).collect()
        };
        Table { headings: headings.map(str::to_owned).collect(), rows: self.rows.iter().map(cells).collect() }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct DecisionParameters {
    limit: Option<String>,
    from: Option<String>,
    to: Option<String>,
    /// About how many rows to read; 1,000 if absent.
    count: Option<usize>,
}

/// How many requests each limit allowed and refused at this node, by the minute.
#[utoipa::path(get, path = "/v1/usage/decisions", params(DecisionParameters),
    responses((status = 200, description = "`rows`, and `next`: the `from` of the next page", body = Object)))]
pub(super) async fn decisions(
    State(meter): State<Metering>,
    Query(parameters): Query<DecisionParameters>,
) -> Result<Json<Value>, Problem> {
    let ((from, to), count) =
        (parse_range(&parameters.from, &parameters.to, &TimeZone::UTC)?, page_size(parameters.count)?);
    meter.tell(|meter, _| meter.sample_decisions());
    let (mut rows, next) =
        meter.read(move |view| Some(view.decisions(from.unwrap_or(0), to.unwrap_or(i64::MAX), count))).await?;
    rows.retain(|row| parameters.limit.as_ref().is_none_or(|limit| row.limit == *limit));
    let rows: Vec<Value> = (rows.iter())
        .map(|row| json!({"start": timestamp(row.start_ms), "limit": row.limit, "allowed": row.allowed, "refused": row.refused}))
        .collect();
    Ok(Json(json!({"node": meter.node.identity().name, "rows": rows, "next": next.map(timestamp)})))
}
