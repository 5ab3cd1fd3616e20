//! `quotamesh explain`.

use clap::Args;
use serde_json::json;

use super::client::Admin;
use super::inspect::{loans_text, parse_label};
use super::output::{cell, line, table};
use crate::inspect::explain::{Explanation, Held, LABEL_PREFIX, Matched, NodeVerdict, Refused};
use crate::inspect::verdict::{number, span};

#[derive(Args)]
pub struct Explain {
    resource: String,
    /// The request's labels
    #[arg(value_name = "LABEL=VALUE", value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// How much the request would charge
    #[arg(long, default_value_t = 1)]
    amount: u64,
    #[command(flatten)]
    admin: Admin,
}

impl Explain {
    pub async fn execute(self) -> anyhow::Result<()> {
        let mut query = vec![("resource".to_owned(), self.resource), ("amount".to_owned(), self.amount.to_string())];
        query.extend(self.labels.into_iter().map(|(name, value)| (format!("{LABEL_PREFIX}{name}"), value)));
        self.admin.show(&self.admin.get(&["debug", "explain"], &query).await?, |explanation: &Explanation| {
            line(&explanation.verdict)?;
            line("")?;
            for NodeVerdict { node, outcome, reason, verdict, .. } in &explanation.nodes {
                let reason = reason.map(|reason| format!(", {}", reason.as_str())).unwrap_or_default();
                line(format!("{node} ({}{reason}): {verdict}", cell(&json!(outcome))))?;
            }
            explanation.limits.iter().try_for_each(print_limit)?;
            if !explanation.skipped.is_empty() {
                line("")?;
            }
            explanation.skipped.iter().try_for_each(|limit| line(format!("skipped {}: {}", limit.name, limit.why)))
        })
    }
}

fn print_limit(limit: &Matched) -> anyhow::Result<()> {
    line("")?;
    line(format!("limit {}, key {:?}: {}", limit.name, limit.key, limit.quantity))?;
    if let Some(winner) = &limit.r#override {
        let until = winner.expires_at.as_ref().map(|time| format!(", until {time}")).unwrap_or_default();
        line(format!(
            "set by the {} override for {}, instead of {}{until}",
            winner.source, winner.when, winner.instead_of
        ))?;
    }
    let held = |Held { node, share, outcome, .. }: &Held| {
        let amounts = match limit.rate {
            Some(_) => [share.rate, share.burst, share.balance],
            None => [share.burst, share.used as f64, share.balance],
        };
        [vec![node.clone(), cell(&json!(outcome))], amounts.map(number).into(), vec![loans_text(share)]].concat()
    };
    let headings = match limit.rate {
        Some(_) => ["node", "would", "rate/s", "burst", "tokens", "loans"],
        None => ["node", "would", "base", "used", "free", ""],
    };
    table(&headings, limit.nodes.iter().map(held))?;
    limit.recent_refusals.iter().try_for_each(|Refused { node, reason, count, first_at, last_ms_ago, .. }| {
        line(format!("{node} refused {count} since {first_at}, last {} ago: {}", span(*last_ms_ago), reason.as_str()))
    })
}
