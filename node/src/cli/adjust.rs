//! `quotamesh adjust`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use quotamesh_protocol::catalog::notation::parse_count;
use serde_json::{Value, json};

use super::client::Admin;
use super::inspect::parse_label;
use super::output;
use crate::files::read_text;
use crate::reservations::adjustments::{
    AdjustmentAction, AdjustmentBatch, AdjustmentBody, AdjustmentResult, AdjustmentResults, MAX_ADJUSTMENTS,
};
use crate::reservations::sheet::{Defaults, parse_adjustments};

const MAX_CSV_BYTES: usize = 64 << 20;

#[derive(Args)]
pub struct Adjust {
    action: AdjustmentAction,
    /// A budget, allocation or concurrency limit
    #[arg(required_unless_present = "file")]
    limit: Option<String>,
    /// The limit's `per` labels
    #[arg(value_name = "LABEL=VALUE", value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// Such as 1200, 50M or 3GiB
    #[arg(long, value_parser = parse_count)]
    amount: Option<u64>,
    /// A CSV file with the columns limit, amount and one for each label; also action, reason and request_id if
    /// they differ by row. It is safe to run again
    #[arg(long, conflicts_with_all = ["limit", "amount"])]
    file: Option<PathBuf>,
    /// Why, for the audit trail
    #[arg(long, required_unless_present = "file")]
    reason: Option<String>,
    /// A repeat with the same id changes nothing. By default it is new, or for a file made from the reason
    #[arg(long)]
    request_id: Option<String>,
    /// Show what the file says, and change nothing
    #[arg(long, requires = "file", conflicts_with = "limit")]
    dry_run: bool,
    #[command(flatten)]
    admin: Admin,
}

impl Adjust {
    pub async fn execute(self) -> anyhow::Result<()> {
        if let Some(path) = &self.file {
            return self.adjust_from(path).await;
        }
        let count = self.labels.len();
        let body = AdjustmentBody {
            request_id: self.request_id.unwrap_or_else(|| format!("{:016x}", crate::crypto::random())),
            limit: self.limit.unwrap_or_default(),
            labels: self.labels.into_iter().collect(),
            action: self.action,
            amount: self.amount,
            reason: self.reason.unwrap_or_default(),
        };
        ensure!(body.labels.len() == count, "a label is given twice");
        body.change()?;
        let retry = || format!("not done, or not known to be; a retry is safe with --request-id {}", body.request_id);
        let mut answer: Value = self.admin.post(&["v1", "adjustments"], &body).await.with_context(retry)?;
        answer["request_id"] = json!(body.request_id);
        let fields = ["amount", "recovered", "repeated", "request_id"];
        self.admin.show(&answer, |answer| output::table_of(&json!([answer]), &fields))
    }

    /// The `per` labels of every limit.
    async fn labels_by_limit(&self) -> anyhow::Result<BTreeMap<String, Vec<String>>> {
        let answer: Value = self.admin.get(&["v1", "limits"], &()).await?;
        let entry = |limit: &Value| {
            let per = serde_json::from_value(limit["per"].clone()).unwrap_or_default();
            Some((limit["name"].as_str()?.to_owned(), per))
        };
        Ok(answer["limits"].as_array().into_iter().flatten().filter_map(entry).collect())
    }

    async fn adjust_from(&self, path: &Path) -> anyhow::Result<()> {
        let text = read_text(path, MAX_CSV_BYTES)?;
        let (reason, request_id) = (self.reason.as_deref(), self.request_id.as_deref());
        let defaults = Defaults { action: self.action, reason, request_id };
        let rows = parse_adjustments(&text, &defaults, &self.labels_by_limit().await?);
        let rows = rows.with_context(|| path.display().to_string())?;
        if self.dry_run {
            let bodies = json!(rows.iter().map(|(_, body)| body).collect::<Vec<_>>());
            let fields = ["action", "limit", "labels", "amount", "reason"];
            return self.admin.show(&bodies, |bodies| output::table_of(bodies, &fields));
        }
        let (mut done, mut repeated, mut failures) = (0, 0, Vec::new());
        for batch in rows.chunks(MAX_ADJUSTMENTS) {
            let body = AdjustmentBatch { adjustments: batch.iter().map(|(_, body)| body.clone()).collect() };
            let stopped = || format!("stopped at line {}; it is safe to run the file again", batch[0].0);
            let answer: AdjustmentResults =
                self.admin.post(&["v1", "adjustments", "batch"], &body).await.with_context(stopped)?;
            for ((line, _), result) in batch.iter().zip(answer.results) {
                match result {
                    AdjustmentResult::Done(adjusted) if adjusted.repeated => repeated += 1,
                    AdjustmentResult::Done(_) => done += 1,
                    AdjustmentResult::Failed { error } => failures.push(json!({"line": line, "error": error.detail})),
                }
            }
        }
        self.admin.show(&json!({"done": done, "repeated": repeated, "failed": failures}), |summary| {
            output::line(format_args!("{done} done, {repeated} done before, {} failed", failures.len()))?;
            if failures.is_empty() { Ok(()) } else { output::table_of(&summary["failed"], &["line", "error"]) }
        })?;
        ensure!(failures.is_empty(), "some rows failed; it is safe to run the file again");
        Ok(())
    }
}
