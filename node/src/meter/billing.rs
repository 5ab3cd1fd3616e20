//! `GET /v1/statements` and `GET /v1/alerts`.

use axum::extract::State;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use quotamesh_protocol::Key;
use quotamesh_protocol::catalog::notation::price_text;
use quotamesh_protocol::meter::{Alert, Statement, StatementQuery};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Metering;
use super::text::{page_size, parse_range, split_list, timestamp};
use crate::http::{Json, Problem, Query};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct StatementParameters {
    /// A budget's name.
    limit: Option<String>,
    /// The values of its `per` labels, with commas between them. Needs `limit`.
    key: Option<String>,
    /// Only windows that overlap `from` and `to`.
    from: Option<String>,
    to: Option<String>,
    /// The `next` of the page before.
    cursor: Option<String>,
    /// 1,000 if absent.
    count: Option<usize>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct AlertParameters {
    limit: Option<String>,
    /// The `next` of the page before.
    cursor: Option<String>,
    /// 1,000 if absent.
    count: Option<usize>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct StatementPage {
    pub statements: Vec<StatementBody>,
    /// Null on the last page.
    pub next: Option<String>,
    /// No window closes until these members have been heard from.
    pub missing_nodes: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct StatementBody {
    /// Shared by the versions of one key's window.
    pub id: String,
    pub version: u32,
    pub limit: String,
    pub resource: String,
    pub key: String,
    pub key_values: Vec<String>,
    #[schema(value_type = String)]
    pub window_start: Timestamp,
    #[schema(value_type = String)]
    pub window_end: Timestamp,
    #[schema(value_type = String)]
    pub closed_at: Timestamp,
    pub included: u64,
    pub used: i128,
    pub credited: i128,
    pub overage: i128,
    /// As the limit gives it; null unless `over = "bill"`.
    pub price: Option<String>,
    /// Of the overage, as an exact decimal.
    pub cost: Option<String>,
    pub currency: Option<String>,
    /// From version 2: what this version adds to the one before.
    pub compensation: Option<Compensation>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Compensation {
    used: i128,
    credited: i128,
    overage: i128,
    cost: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct AlertPage {
    alerts: Vec<AlertBody>,
    /// Null on the last page.
    next: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct AlertBody {
    /// The same for one key, threshold and window.
    pub id: String,
    limit: String,
    key: String,
    key_values: Vec<String>,
    threshold: f64,
    size: u64,
    used: i128,
    #[schema(value_type = Option<String>)]
    window_start: Option<Timestamp>,
    #[schema(value_type = Option<String>)]
    window_end: Option<Timestamp>,
    #[schema(value_type = String)]
    raised_at: Timestamp,
    /// Whether the webhook has taken it. The webhook itself is not sent this.
    #[serde(skip_serializing_if = "Option::is_none")]
    delivered: Option<bool>,
}

fn parse_place(cursor: &Option<String>) -> Result<Vec<u8>, Problem> {
    hex::decode(cursor.as_deref().unwrap_or_default())
        .map_err(|_| Problem::bad_request("cursor", "not a cursor that a node gave out"))
}

/// Page through closed billing windows, by limit, key, window and version.
#[utoipa::path(get, path = "/v1/statements", params(StatementParameters),
    responses((status = 200, description = "A page of statements", body = StatementPage)))]
pub(super) async fn statements(
    State(meter): State<Metering>,
    Query(parameters): Query<StatementParameters>,
) -> Result<Json<StatementPage>, Problem> {
    if parameters.key.is_some() && parameters.limit.is_none() {
        return Err(Problem::bad_request("key", "it needs `limit`"));
    }
    let (from_ms, to_ms) = parse_range(&parameters.from, &parameters.to, &TimeZone::UTC)?;
    let key = parameters.key.map(|key| Key::of(split_list(&key).iter().map(String::as_str)));
    let query = StatementQuery { name: parameters.limit, key, from_ms, to_ms };
    let (from, count) = (parse_place(&parameters.cursor)?, page_size(parameters.count)?);
    let missing_nodes = meter.missing_nodes(false).await?;
    let page = meter.read(move |view| Some(view.statements(&query, &from, count))).await?;
    let statements = page.items.iter().map(StatementBody::of).collect();
    Ok(Json(StatementPage { statements, next: page.next.map(hex::encode), missing_nodes }))
}

/// Page through soft alerts, by limit, window and key.
#[utoipa::path(get, path = "/v1/alerts", params(AlertParameters),
    responses((status = 200, description = "A page of alerts", body = AlertPage)))]
pub(super) async fn alerts(
    State(meter): State<Metering>,
    Query(parameters): Query<AlertParameters>,
) -> Result<Json<AlertPage>, Problem> {
    let (from, count) = (parse_place(&parameters.cursor)?, page_size(parameters.count)?);
    let page = meter.read(move |view| Some(view.alerts(parameters.limit.as_deref(), &from, count))).await?;
    let alerts =
        page.items.iter().map(|(alert, delivered)| AlertBody { delivered: Some(*delivered), ..AlertBody::of(alert) });
    Ok(Json(AlertPage { alerts: alerts.collect(), next: page.next.map(hex::encode) }))
}

/// At least two decimals, and no more than are needed.
fn decimal(billionths: i128) -> String {
    let (sign, size) = (if billionths < 0 { "-" } else { "" }, billionths.unsigned_abs());
    let fraction = format!("{:09}", size % 1_000_000_000);
    format!("{sign}{}.{:0<2}", size / 1_000_000_000, fraction.trim_end_matches('0'))
}

impl StatementBody {
    fn of(statement: &Statement) -> StatementBody {
        let (terms, overage, entries) = (&statement.terms, statement.overage(), &statement.entries);
        let compensation = Compensation {
            used: entries.iter().map(|entry| entry.used).fold(0, i128::saturating_add),
            credited: entries.iter().map(|entry| entry.credited).fold(0, i128::saturating_add),
            overage: overage - statement.earlier_overage,
            cost: statement.cost().map(|cost| decimal(cost - statement.earlier_cost)),
        };
        StatementBody {
            id: statement.id(),
            version: statement.version,
            limit: terms.name.to_string(),
            resource: terms.resource.to_string(),
            key: statement.key.to_string(),
            key_values: statement.key.values().map(str::to_owned).collect(),
            window_start: timestamp(terms.window.start_ms),
            window_end: timestamp(terms.window.end_ms),
            closed_at: timestamp(statement.closed_ms),
            included: terms.included,
            used: statement.used,
            credited: statement.credited,
            overage,
            price: terms.price.as_ref().map(price_text),
            cost: statement.cost().map(decimal),
            currency: terms.price.as_ref().and_then(|price| price.currency.clone()),
            compensation: (statement.version > 1).then_some(compensation),
        }
    }
}

impl AlertBody {
    pub fn of(alert: &Alert) -> AlertBody {
        AlertBody {
            id: alert.id(),
            limit: alert.name.to_string(),
            key: alert.key.to_string(),
            key_values: alert.key.values().map(str::to_owned).collect(),
            threshold: f64::from(alert.millionths) / 1e6,
            size: alert.size,
            used: alert.used,
            window_start: alert.window.map(|window| timestamp(window.start_ms)),
            window_end: alert.window.map(|window| timestamp(window.end_ms)),
            raised_at: timestamp(alert.raised_ms),
            delivered: None,
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cost_is_written_exactly() {
        assert_eq!(
            [0, 1, -2_500_000_000, 12_345_000_000].map(super::decimal),
            ["0.00", "0.000000001", "-2.50", "12.345"]
        );
    }
}
