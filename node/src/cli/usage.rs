//! `quotamesh usage`, `statements` and `alerts`.

use std::io::IsTerminal;

use anyhow::ensure;
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};

use super::client::Admin;
use super::output;
use crate::meter::billing::{StatementBody, StatementPage};
use crate::meter::usage::UsageAnswer;
use crate::meter::{Table, escaped};

#[derive(Args, Serialize)]
pub struct Usage {
    #[command(flatten)]
    #[serde(skip)]
    admin: Admin,
    /// The resource [default: all]
    #[arg(long)]
    resource: Option<String>,
    /// Only events with this label; repeat it for more
    #[arg(long = "where", value_name = "LABEL:VALUE")]
    #[serde(skip)]
    filters: Vec<String>,
    /// Labels to group by, with commas between them; also kind, outcome, resource and unit
    #[arg(long)]
    by: Option<String>,
    /// A month, a date or an RFC 3339 time
    #[arg(long)]
    from: Option<String>,
    /// Not included
    #[arg(long)]
    to: Option<String>,
    /// minute, hour, day, week, month, quarter, year, or whole minutes such as 15min
    #[arg(long)]
    step: Option<String>,
    /// For calendar steps, and times without an offset [default: UTC]
    #[arg(long)]
    timezone: Option<String>,
    /// Count one kind of event, billed or not: check, commit, posted, cancel, expiry, release, adjustment, refund or correction
    #[arg(long)]
    kind: Option<String>,
    /// Count one outcome, billed or not: succeeded, failed, cancelled or expired
    #[arg(long)]
    outcome: Option<String>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    #[serde(skip)]
    csv: bool,
    /// Fail, and print nothing, if a node's events may be missing
    #[arg(long)]
    #[serde(skip)]
    require_complete: bool,
}

#[derive(Args, Serialize)]
pub struct Statements {
    #[command(flatten)]
    #[serde(skip)]
    admin: Admin,
    /// A budget's name
    #[arg(long)]
    limit: Option<String>,
    /// The values of its `per` labels, with commas between them
    #[arg(long, requires = "limit")]
    key: Option<String>,
    /// Only windows that end after this
    #[arg(long)]
    from: Option<String>,
    /// Only windows that start before this
    #[arg(long)]
    to: Option<String>,
    /// Show every version of a window, not only the latest
    #[arg(long)]
    #[serde(skip)]
    all_versions: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    #[serde(skip)]
    csv: bool,
    #[arg(skip)]
    cursor: Option<String>,
}

#[derive(Args, Serialize)]
pub struct Alerts {
    #[command(flatten)]
    #[serde(skip)]
    admin: Admin,
    /// A limit's name
    #[arg(long)]
    limit: Option<String>,
    #[arg(skip)]
    cursor: Option<String>,
}

pub(super) fn warn_of_missing(nodes: &[String]) {
    if !nodes.is_empty() {
        eprintln!("warning: this may be incomplete; not heard from: {}", output::printable(&nodes.join(", ")));
    }
}

fn print(table: Table, as_csv: bool) -> anyhow::Result<()> {
    match as_csv {
        false => output::table(&table.headings.iter().map(String::as_str).collect::<Vec<_>>(), table.rows),
        true => print_data(&table.csv()),
    }
}

/// Exactly as it is for a program, and with control characters spelled out for a terminal.
pub(super) fn print_data(text: &str) -> anyhow::Result<()> {
    if std::io::stdout().is_terminal() { text.lines().try_for_each(output::line) } else { output::print(text) }
}

impl Usage {
    pub async fn execute(self) -> anyhow::Result<()> {
        // `check` takes its labels as label=value, so that is read too.
        let with_colon = |filter: &String| match filter.find([':', '=']) {
            Some(at) => format!("{}:{}", &filter[..at], &filter[at + 1..]),
            None => filter.clone(),
        };
        let filters: Vec<_> = self.filters.iter().map(|filter| ("where", escaped(&with_colon(filter)))).collect();
        let request = self.admin.request(reqwest::Method::GET, &["v1", "usage"])?.query(&self).query(&filters);
        let answer: UsageAnswer = self.admin.fetch(request).await?;
        ensure!(
            answer.complete || !self.require_complete,
            "events may be missing from {}",
            answer.missing_nodes.join(", ")
        );
        warn_of_missing(&answer.missing_nodes);
        self.admin.show(&answer, |answer| {
            print(answer.table(), self.csv)?;
            if self.csv || answer.rows.is_empty() {
                Ok(())
            } else {
                output::line(format_args!("total: {}", answer.total))
            }
        })
    }
}

impl Statements {
    pub async fn execute(mut self) -> anyhow::Result<()> {
        let mut statements = Vec::<StatementBody>::new();
        loop {
            let page: StatementPage = self.admin.get(&["v1", "statements"], &self).await?;
            for statement in page.statements {
                statements.pop_if(|earlier| !self.all_versions && earlier.id == statement.id);
                statements.push(statement);
            }
            self.cursor = page.next;
            if self.cursor.is_none() {
                warn_of_missing(&page.missing_nodes);
                break;
            }
        }
        let headings = [
            "limit",
            "key",
            "window_start",
            "window_end",
            "version",
            "included",
            "used",
            "credited",
            "overage",
            "cost",
            "currency",
        ];
        let cells = |statement: &StatementBody| {
            let StatementBody {
                limit, key, window_start, window_end, version, included, used, credited, overage, ..
            } = statement;
            let figures: [&dyn ToString; 9] =
                [limit, key, window_start, window_end, version, included, used, credited, overage];
            let prices = [&statement.cost, &statement.currency].map(|text| text.clone().unwrap_or_default());
            figures.iter().map(|figure| figure.to_string()).chain(prices).collect()
        };
        self.admin.show(&statements, |statements| {
            print(
                Table { headings: headings.map(str::to_owned).to_vec(), rows: statements.iter().map(cells).collect() },
                self.csv,
            )
        })
    }
}

impl Alerts {
    pub async fn execute(mut self) -> anyhow::Result<()> {
        let mut alerts = Vec::new();
        loop {
            let page: Value = self.admin.get(&["v1", "alerts"], &self).await?;
            alerts.extend(page["alerts"].as_array().into_iter().flatten().cloned());
            self.cursor = page["next"].as_str().map(str::to_owned);
            if self.cursor.is_none() {
                let columns = ["raised_at", "limit", "key", "threshold", "used", "size", "window_start", "delivered"];
                return self.admin.show(&json!(alerts), |alerts| output::table_of(alerts, &columns));
            }
        }
    }
}
