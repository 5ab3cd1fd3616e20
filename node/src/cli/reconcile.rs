//! `quotamesh reconcile`.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use jiff::tz::TimeZoneDatabase;
use serde::Deserialize;
use serde_json::Value;

use super::client::Admin;
use super::output;
use super::usage::warn_of_missing;
use crate::files::read_text;
use crate::meter::billed::parse_billed;
use crate::meter::reconcile::ReconcileBody;

const MAX_CSV_BYTES: usize = 256 << 20;

#[derive(Args)]
pub struct Reconcile {
    #[command(flatten)]
    admin: Admin,
    /// A billing system's figures, with the columns limit, key, window_start and used
    #[arg(long, value_name = "FILE")]
    billing_csv: Option<PathBuf>,
    /// The zone of the file's times that have no offset
    #[arg(long, default_value = "UTC")]
    timezone: String,
    /// Write audited compensating records, and rebuild the aggregates from the log
    #[arg(long)]
    fix: bool,
    /// Why, for the audit trail
    #[arg(long, requires = "fix")]
    reason: Option<String>,
}

impl Reconcile {
    pub async fn execute(self) -> anyhow::Result<()> {
        let zone = TimeZoneDatabase::bundled().get(&self.timezone).context("--timezone")?;
        let read =
            |path: &PathBuf| parse_billed(&read_text(path, MAX_CSV_BYTES)?, &zone).context(path.display().to_string());
        let billed = self.billing_csv.as_ref().map(read).transpose()?.unwrap_or_default();
        let body = ReconcileBody { fix: self.fix, reason: self.reason, billed };
        let report: Value = self.admin.post(&["v1", "reconcile"], &body).await?;
        let [found, fixed, busy] = ["found", "fixed", "busy_counters"].map(|field| report[field].as_u64().unwrap_or(0));
        warn_of_missing(&Vec::<String>::deserialize(&report["missing_nodes"])?);
        if busy > 0 {
            eprintln!("warning: {busy} counters of the ledger were changing, and were not compared");
        }
        self.admin.show(&report, |report| match found {
            0 => output::line("no differences"),
            _ => output::table_of(&report["differences"], &["store", "what", "expected", "found", "fix"]),
        })?;
        ensure!(found == fixed, "differences: {found} found, {fixed} fixed");
        Ok(())
    }
}
