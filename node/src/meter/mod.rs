//! Usage, statements, alerts and the audit trail: the meter's thread, its routes and its webhook.

pub(crate) mod audit;
pub(crate) mod billed;
pub(crate) mod billing;
mod driver;
mod events;
pub(crate) mod export;
pub(crate) mod reconcile;
mod text;
pub(crate) mod usage;
mod webhook;

use std::path::PathBuf;

use axum::Router;
use axum::routing::{get, post};
use clap::Args;
pub use driver::Metering;
use quotamesh_protocol::Span;
use quotamesh_protocol::catalog::notation::parse_span;
pub(crate) use text::{Table, escaped, parse_where, timestamp, unguarded};
use utoipa::OpenApi;

use crate::Node;

#[derive(Clone, Debug, Args)]
#[group(id = "meter")]
pub struct MeterOptions {
    /// How long raw events and their ids are kept; an older event is refused
    #[arg(long, env = "QUOTAMESH_EVENT_RETENTION", default_value = "90day", value_parser = parse_retention)]
    pub event_retention: Span,
    /// How long after its end a billing window stays open for late events
    #[arg(long, env = "QUOTAMESH_STATEMENT_GRACE", default_value = "1h", value_parser = parse_span)]
    pub statement_grace: Span,
    /// Post each soft alert to this URL; give it to every node
    #[arg(long, env = "QUOTAMESH_ALERT_WEBHOOK", hide_env_values = true, value_name = "URL")]
    pub alert_webhook: Option<String>,
    /// The secret that signs alerts, 32 characters or more; needed with --alert-webhook
    #[arg(long, env = "QUOTAMESH_ALERT_SECRET_FILE")]
    pub alert_secret_file: Option<PathBuf>,
}

/// On both ports.
#[derive(OpenApi)]
#[openapi(paths(usage::usage, usage::decisions, billing::statements, billing::alerts, export::export))]
pub(crate) struct SharedApi;

#[derive(OpenApi)]
#[openapi(paths(events::post_events))]
pub(crate) struct Api;

#[derive(OpenApi)]
#[openapi(paths(audit::audit, audit::verify, reconcile::reconcile))]
pub(crate) struct AdminApi;

fn parse_retention(text: &str) -> Result<Span, String> {
    Some(parse_span(text)?)
        .filter(|span| *span >= Span::from_secs(60))
        .ok_or_else(|| "it must be at least 1min".to_owned())
}

/// Gives the routes of the public port and of the admin port.
pub(crate) fn start(node: &Node) -> anyhow::Result<(Metering, Router, Router)> {
    let webhook = webhook::Webhook::from_options(&node.config().meter)?;
    let meter = Metering::start(node)?;
    if let Some(webhook) = webhook {
        node.spawn(webhook.deliver_all(meter.clone()));
    }
    let shared = Router::new()
        .route("/v1/usage", get(usage::usage))
        .route("/v1/usage/decisions", get(usage::decisions))
        .route("/v1/usage/export", get(export::export))
        .route("/v1/statements", get(billing::statements))
        .route("/v1/alerts", get(billing::alerts));
    let public = shared.clone().route("/v1/events", post(events::post_events));
    let admin = shared
        .route("/v1/audit", get(audit::audit))
        .route("/v1/audit/verify", get(audit::verify))
        .route("/v1/reconcile", post(reconcile::reconcile));
    Ok((meter.clone(), public.with_state(meter.clone()), admin.with_state(meter)))
}
