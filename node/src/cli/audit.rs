//! `quotamesh audit`.

use anyhow::ensure;
use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::client::Admin;
use super::output;
use super::usage::warn_of_missing;

#[derive(Args, Serialize)]
pub struct Audit {
    #[command(flatten)]
    #[serde(skip)]
    admin: Admin,
    /// Check that no record has been changed or removed, rather than list them
    #[arg(long, conflicts_with_all = ["actor", "action", "limit", "subject", "from", "to"])]
    #[serde(skip)]
    verify: bool,
    /// The name of a token
    #[arg(long)]
    actor: Option<String>,
    /// A whole action, such as limit.change, or the part before the dot
    #[arg(long)]
    action: Option<String>,
    /// A limit's name
    #[arg(long)]
    limit: Option<String>,
    /// A key, or the id of an increase request
    #[arg(long)]
    subject: Option<String>,
    /// A month, a date or an RFC 3339 time
    #[arg(long)]
    from: Option<String>,
    /// Not included
    #[arg(long)]
    to: Option<String>,
    #[arg(skip)]
    cursor: Option<String>,
}

#[derive(Deserialize)]
struct Page {
    records: Vec<Value>,
    cursor: String,
    more: bool,
    missing_nodes: Vec<String>,
}

impl Audit {
    pub async fn execute(mut self) -> anyhow::Result<()> {
        if self.verify {
            return verify(&self.admin).await;
        }
        let mut records = Vec::new();
        loop {
            let page: Page = self.admin.get(&["v1", "audit"], &self).await?;
            if self.cursor.replace(page.cursor).is_none() {
                warn_of_missing(&page.missing_nodes);
            }
            records.extend(page.records);
            if !page.more {
                let columns = ["time", "actor", "action", "limit", "subject", "reason", "before", "after"];
                return self.admin.show(&json!(records), |records| output::table_of(records, &columns));
            }
        }
    }
}

async fn verify(admin: &Admin) -> anyhow::Result<()> {
    let answer: Value = admin.get(&["v1", "audit", "verify"], &()).await?;
    warn_of_missing(&Vec::<String>::deserialize(&answer["missing_nodes"])?);
    admin.show(&answer, |answer| {
        output::table_of(&answer["chains"], &["node", "records", "confirmed_by", "fault", "hash"])
    })?;
    ensure!(answer["intact"] == true, "the audit trail has been changed");
    Ok(())
}
