//! `quotamesh increases`: asking for more of a limit, and deciding such requests.

use clap::{Args, Subcommand};
use quotamesh_protocol::catalog::Scalar;
use serde_json::Value;

use super::client::Admin;
use super::limits::Note;
use super::output;
use crate::catalog::api::increases::{IncreaseBody, IncreaseFilter, IncreaseState, Numbers, VerdictBody};

#[derive(Args)]
pub struct Increases {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    admin: Admin,
}

#[derive(Subcommand)]
enum Action {
    /// Ask for more of an adjustable limit for one key
    Request {
        limit: String,
        /// The key: a value for each of the limit's `per` labels
        #[arg(value_name = "LABEL=VALUE", value_parser = pair)]
        labels: Vec<(String, String)>,
        /// The new numbers, such as budget=80M/month, burst=500 or expires_at=2030-01-31T00:00:00Z; may be repeated
        #[arg(long, required = true, value_name = "FIELD=VALUE", value_parser = pair)]
        to: Vec<(String, String)>,
        #[command(flatten)]
        note: Note,
    },
    /// List requests, the newest first
    List {
        #[arg(long)]
        state: Option<IncreaseState>,
        #[arg(long)]
        limit: Option<String>,
        /// Only requests older than this one
        #[arg(long, value_name = "ID")]
        before: Option<String>,
        #[arg(long, default_value_t = 50)]
        count: usize,
    },
    /// Approve someone else's request
    Approve(Decision),
    /// Deny a request
    Deny(Decision),
}

#[derive(Args)]
struct Decision {
    id: String,
    #[command(flatten)]
    note: Note,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("expected NAME=VALUE")
}

impl Increases {
    pub async fn execute(self) -> anyhow::Result<()> {
        let admin = &self.admin;
        let decide = async |verb, Decision { id, note }| {
            admin
                .post(&["v1", "increases", &id, verb], &VerdictBody { wait_ms: note.wait_ms(), reason: note.reason })
                .await
        };
        let answer: Value = match self.action {
            Action::Request { limit, labels, to, note } => {
                let numbers = Numbers(to.into_iter().map(|(name, value)| (name, Some(Scalar::Text(value)))).collect());
                let (labels, wait_ms) = (labels.into_iter().collect(), note.wait_ms());
                admin
                    .post(&["v1", "increases"], &IncreaseBody { limit, labels, reason: note.reason, wait_ms, numbers })
                    .await?
            }
            Action::List { state, limit, before, count } => {
                admin.get(&["v1", "increases"], &IncreaseFilter { state, limit, before, count: Some(count) }).await?
            }
            Action::Approve(decision) => decide("approve", decision).await?,
            Action::Deny(decision) => decide("deny", decision).await?,
        };
        admin.show(&answer, print)
    }
}

fn print(answer: &Value) -> anyhow::Result<()> {
    const FIELDS: [&str; 9] = ["id", "state", "limit", "labels", "from", "to", "requested_by", "decided_by", "reason"];
    let cell = |value: &Value| match value.as_object() {
        Some(fields) => {
            fields.iter().map(|(name, value)| format!("{name}={}", output::cell(value))).collect::<Vec<_>>().join(" ")
        }
        None => output::cell(value),
    };
    let increases = answer["increases"].as_array().map_or(std::slice::from_ref(answer), Vec::as_slice);
    output::table(&FIELDS, increases.iter().map(|increase| FIELDS.map(|field| cell(&increase[field])).to_vec()))?;
    match answer["waiting_for"].as_array() {
        Some(nodes) => {
            output::line(format_args!("Waiting for {}.", nodes.iter().map(output::cell).collect::<Vec<_>>().join(", ")))
        }
        None => Ok(()),
    }
}
