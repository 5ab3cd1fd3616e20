//! `limits diff`, `apply`, `rollback` and `settle`.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use quotamesh_protocol::catalog::{LimitsFile, MAX_FILE_BYTES};
use serde_json::{Value, json};

use crate::catalog::api::ChangeState;
use crate::catalog::api::edits::{Applied, ChangeView, Diff, EditBody, SettleBody};
use crate::cli::client::Admin;
use crate::cli::output;
use crate::config::parse_duration;
use crate::files::read_text;

/// `--json` lists them all.
const MAX_KEYS_SHOWN: usize = 50;

#[derive(Args)]
pub struct Resets {
    /// Start this limit again, with no usage and no overrides set through the API; may be repeated
    #[arg(long, value_name = "LIMIT")]
    reset: Vec<String>,
}

#[derive(Args)]
pub struct Note {
    /// Why, for the history and the audit trail
    #[arg(long)]
    pub reason: Option<String>,
    /// How long to wait for the change to be in force at every node
    #[arg(long, default_value = "10s", value_parser = parse_duration)]
    wait: Duration,
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    resets: Resets,
    #[command(flatten)]
    note: Note,
    /// If the node cannot reach the leader, keep the edit there until it can
    #[arg(long)]
    hold: bool,
    /// Refuse the edit unless this is still the active version
    #[arg(long, value_name = "VERSION")]
    if_version: Option<u64>,
    /// Accept a file that removes every limit
    #[arg(long)]
    allow_empty: bool,
}

impl Note {
    pub fn wait_ms(&self) -> Option<u64> {
        self.wait.as_millis().try_into().ok()
    }
}

/// Names the file, and lists all of its mistakes, if they are why the node refused it. A large file
/// takes a while to parse, so a good one is left to the node.
fn explained(path: &Path, text: &str, outcome: anyhow::Result<()>) -> anyhow::Result<()> {
    outcome.or_else(|error| LimitsFile::parse(text).with_context(|| path.display().to_string()).and(Err(error)))
}

pub(super) async fn diff(admin: &Admin, path: &Path, resets: Resets) -> anyhow::Result<()> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    let body = EditBody { file: Some(text.clone()), reset: resets.reset, ..EditBody::default() };
    let diff = admin.post(&["v1", "catalog", "diff"], &body).await;
    explained(path, &text, diff.and_then(|diff| admin.show(&diff, print_diff)))
}

pub(super) async fn apply(admin: &Admin, path: &Path, options: Options) -> anyhow::Result<()> {
    let text = read_text(path, MAX_FILE_BYTES)?;
    explained(path, &text, submit(admin, EditBody { file: Some(text.clone()), ..EditBody::default() }, options).await)
}

pub(super) async fn rollback(admin: &Admin, mut version: Option<u64>, mut options: Options) -> anyhow::Result<()> {
    if version.is_none() {
        let limits: Value = admin.get(&["v1", "limits"], &()).await?;
        let active = limits["config_version"].as_u64().unwrap_or(0);
        ensure!(active > 1, "there is no earlier version");
        (version, options.if_version) = (Some(active - 1), options.if_version.or(Some(active)));
    }
    submit(admin, EditBody { version, ..EditBody::default() }, options).await
}

async fn submit(admin: &Admin, target: EditBody, options: Options) -> anyhow::Result<()> {
    let body = EditBody {
        reset: options.resets.reset,
        wait_ms: options.note.wait_ms(),
        reason: options.note.reason,
        config_version: options.if_version,
        hold: options.hold,
        allow_empty: options.allow_empty,
        ..target
    };
    let diff: Diff = admin.post(&["v1", "catalog", "diff"], &body).await?;
    if !admin.json {
        // A reader that has gone, as `head` does, must not stop the change and pass for success.
        let _ = print_diff(&diff);
    }
    let applied: Applied = admin.post(&["v1", "catalog", "apply"], &body).await?;
    let mut answer = json!(applied);
    (answer["overdrawn"], answer["warnings"]) = (json!(diff.overdrawn), json!(diff.warnings));
    admin.show(&answer, |_| print_progress(&applied))
}

pub(super) async fn settle(admin: &Admin, name: String, keep: String, note: Note) -> anyhow::Result<()> {
    let body = SettleBody { name, keep, wait_ms: note.wait_ms(), reason: note.reason };
    admin.show(&admin.post(&["v1", "catalog", "settle"], &body).await?, print_progress)
}

fn print_progress(Applied { progress, .. }: &Applied) -> anyhow::Result<()> {
    let version = progress.config_version;
    output::line(match progress.state {
        ChangeState::InForce => format!("Version {version} is in force at every node."),
        ChangeState::Pending => {
            format!("Version {version} is pending: waiting for {}.", progress.waiting_for.join(", "))
        }
        ChangeState::Held => format!("The edit is held, waiting for the leader. Version {version} stays active."),
    })
}

fn print_diff(diff: &Diff) -> anyhow::Result<()> {
    if diff.changes.is_empty() {
        return output::line(format_args!("No change from version {}.", diff.config_version));
    }
    diff.changes.iter().flat_map(change_lines).try_for_each(output::line)?;
    diff.warnings.iter().try_for_each(|warning| output::line(format_args!("warning: {warning}")))?;
    let overdrawn = &diff.overdrawn;
    if !overdrawn.keys.is_empty() {
        let at_least = if overdrawn.truncated { "at least " } else { "" };
        output::line(format_args!(
            "Keys already above the new limit, which get no more: {at_least}{}",
            overdrawn.keys.len()
        ))?;
        let rows = overdrawn.keys.iter().take(MAX_KEYS_SHOWN).map(|key| {
            let labels: Vec<String> = key.labels.iter().map(|(label, value)| format!("{label}={value}")).collect();
            vec![key.limit.clone(), labels.join(" "), key.used.to_string(), key.new_limit.to_string()]
        });
        output::table(&["limit", "key", "used or reserved", "new limit"], rows)?;
    }
    if !overdrawn.missing_nodes.is_empty() {
        output::line(format_args!("Usage at {} is unknown.", overdrawn.missing_nodes.join(", ")))?;
    }
    Ok(())
}

/// The limit's own fields that differ, then each override that differs, whole.
fn change_lines(change: &ChangeView) -> Vec<String> {
    let [before, after] = [&change.before, &change.after].map(|text| {
        let text = text.as_deref().unwrap_or_default();
        text.split_once("\n\n").unwrap_or((text, ""))
    });
    let mut lines = vec![format!("{} {}", change.effect.as_str(), change.name)];
    for (sign, (fields, overrides), (other, _)) in [('-', before, after), ('+', after, before)] {
        let shared: BTreeSet<&str> = other.lines().collect();
        let differing = fields.lines().filter(|line| !shared.contains(line)).chain(overrides.lines());
        lines.extend(differing.filter(|line| !line.is_empty()).map(|line| format!("  {sign} {line}")));
    }
    if change.needs_reset {
        lines.push(format!("  needs --reset {}: its kind, `per` or window changes, so its usage is lost", change.name));
    }
    lines.push(String::new());
    lines
}
