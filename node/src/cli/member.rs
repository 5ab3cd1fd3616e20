//! `quotamesh member`: listing, draining and retiring.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::client::Admin;
use super::inspect::{member_table, percent};
use super::output::{line, table};
use crate::config::parse_duration;
use crate::inspect::mesh::{MemberState, MemberView, MeshView};
use crate::membership::retirement::Retirement;

const POLL_EVERY: Duration = Duration::from_millis(200);

#[derive(Args)]
pub struct Member {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    admin: Admin,
}

#[derive(Subcommand)]
enum Action {
    /// List the members
    List,
    /// Hand all of a member's share to the others, and wait until that is done
    Drain {
        /// The member's name or id
        member: String,
        /// How long to wait; the drain goes on regardless
        #[arg(long, default_value = "60s", value_parser = parse_duration)]
        timeout: Duration,
        /// For the audit trail
        #[arg(long)]
        reason: Option<String>,
    },
    /// Remove a member for good. Unless it is drained, this shows what would be lost and needs --confirm
    Retire {
        /// The member's name or id
        member: String,
        /// Your word that the member is destroyed
        #[arg(long)]
        confirm: bool,
        /// For the audit trail
        #[arg(long)]
        reason: Option<String>,
    },
    /// Free the stock of a limit that retired members held
    Forgive {
        limit: String,
        /// For the audit trail
        #[arg(long)]
        reason: String,
    },
}

impl Member {
    pub async fn execute(self) -> anyhow::Result<()> {
        let admin = &self.admin;
        match self.action {
            Action::List => {
                let mesh: MeshView = admin.get(&["debug", "mesh"], &()).await?;
                admin.show(&json!({"members": mesh.members}), |_| member_table(&mesh.members, mesh.leader.as_deref()))
            }
            Action::Drain { member, timeout, reason } => drain(admin, &member, timeout, reason).await,
            Action::Retire { member, confirm, reason } => retire(admin, &member, confirm, reason).await,
            Action::Forgive { limit, reason } => {
                let answer: Value =
                    admin.post(&["v1", "limits", &limit, "forgive"], &json!({"reason": reason})).await?;
                admin.show(&answer, |_| line(format!("what retired members held of {limit} is free again")))
            }
        }
    }
}

async fn drain(admin: &Admin, name: &str, timeout: Duration, reason: Option<String>) -> anyhow::Result<()> {
    let MemberView { id, name, .. } = admin.post(&["v1", "members", name, "drain"], &json!({"reason": reason})).await?;
    let began = Instant::now();
    loop {
        let mesh: MeshView = admin.get(&["debug", "mesh"], &()).await?;
        let member = mesh.members.iter().find(|member| member.id == id).context("it was retired while it drained")?;
        if member.state == MemberState::Drained {
            let advice = format!("{name} is drained; `quotamesh member retire {name}` now loses no share");
            return admin.show(member, |_| line(advice));
        }
        let down: Vec<&str> = mesh.members.iter().filter(|other| !other.reachable).map(|other| &*other.name).collect();
        ensure!(
            began.elapsed() < timeout,
            "{name} is still draining, with {} left{}",
            percent(member.share),
            if down.is_empty() { String::new() } else { format!("; it waits for {}", down.join(", ")) }
        );
        tokio::time::sleep(POLL_EVERY).await;
    }
}

async fn retire(admin: &Admin, name: &str, confirm: bool, reason: Option<String>) -> anyhow::Result<()> {
    let plan: Retirement = admin.get(&["v1", "members", name, "retirement"], &()).await?;
    let may_go_on = confirm || !plan.needs_confirmation;
    if plan.needs_confirmation && !(admin.json && may_go_on) {
        admin.show(&plan, describe)?;
    }
    ensure!(may_go_on, "nothing has changed; if {} is destroyed, run this again with --confirm", plan.name);
    // By id, so that a namesake that has joined meanwhile is not the one retired.
    let body = json!({"confirm": confirm, "reason": reason});
    let done: Retirement = admin.post(&["v1", "members", &plan.id, "retire"], &body).await?;
    admin.show(&done, |done| line(format!("{} is retired", done.name)))
}

fn describe(plan: &Retirement) -> anyhow::Result<()> {
    line(format!("{} ({}) holds {} of every limit.", plan.name, plan.id, percent(plan.share)))?;
    for (heading, points) in [("Unknown:", &plan.unknown), ("Worst case:", &plan.worst_case)] {
        line("")?;
        line(heading)?;
        points.iter().try_for_each(|point| line(format!("  - {point}")))?;
    }
    if !plan.write_offs.is_empty() {
        line("")?;
        let rows = (plan.write_offs.iter())
            .map(|lost| vec![lost.limit.clone(), lost.size.to_string(), lost.base.to_string(), lost.until.clone()]);
        table(&["limit", "size", "counts as spent", "until"], rows)?;
    }
    line("")
}
