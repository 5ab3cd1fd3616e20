//! `quotamesh status`, `ledger` and `check`.

use std::collections::BTreeMap;

use anyhow::ensure;
use clap::Args;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::client::{Admin, successful};
use super::output::{cell, line, table, table_of};
use crate::inspect::ledger::{Filter, Ledger, Share};
use crate::inspect::mesh::{MemberView, MeshView};

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    admin: Admin,
}

#[derive(Args)]
pub struct ShowLedger {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    admin: Admin,
}

#[derive(Args)]
pub struct Check {
    resource: String,
    /// The request's labels
    #[arg(value_name = "LABEL=VALUE", value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// How much to charge; 0 only looks
    #[arg(long, default_value_t = 1)]
    amount: u64,
    /// Repeating a request with the same id charges a budget once
    #[arg(long)]
    request_id: Option<String>,
    #[command(flatten)]
    admin: Admin,
}

pub(super) fn parse_label(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("expected LABEL=VALUE, such as tenant=acme")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub(super) fn percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}

pub(super) fn member_table(members: &[MemberView], leader: Option<&str>) -> anyhow::Result<()> {
    let row = |member: &MemberView| {
        let role = if member.voter { "voter" } else { "learner" };
        let link = match (&member.via, member.round_trip_ms) {
            (Some(via), _) => format!("via {via}"),
            (None, Some(round_trip)) => format!("{round_trip} ms"),
            (None, None) => if member.reachable { "this node" } else { "down" }.to_owned(),
        };
        let cover = if member.cover > 0.0 { format!(" + {} cover", percent(member.cover)) } else { String::new() };
        vec![
            member.name.clone(),
            member.region.clone(),
            cell(&json!(member.state)),
            if leader == Some(&member.name) { "leader" } else { role }.to_owned(),
            percent(member.share) + &cover,
            link,
            member.address.clone(),
            member.id.clone(),
        ]
    };
    table(&["name", "region", "state", "role", "share", "link", "address", "id"], members.iter().map(row))
}

impl Status {
    pub async fn execute(self) -> anyhow::Result<()> {
        self.admin.show(&self.admin.get(&["debug", "mesh"], &()).await?, |mesh: &MeshView| {
            let leader = mesh.leader.as_ref().map_or("no leader".to_owned(), |leader| format!("leader {leader}"));
            let ready = if mesh.ready { "ready" } else { "not ready" };
            line(format!(
                "{} is {ready}: {leader}, epoch {}, config version {}",
                mesh.node, mesh.epoch, mesh.config_version
            ))?;
            if let Some(obstacle) = &mesh.waiting_for {
                line(format!("not yet a member: {obstacle}"))?;
            }
            if !mesh.members.is_empty() {
                line("")?;
                member_table(&mesh.members, mesh.leader.as_deref())?;
            }
            (mesh.handovers.iter()).try_for_each(|moving| {
                line(format!("{} is handing {} to {}", moving.from, percent(moving.share), moving.to))
            })
        })
    }
}

pub(super) fn loans_text(share: &Share) -> String {
    let loans = share.loans.iter().map(|loan| {
        let way = if loan.direction == "lent" { "to" } else { "from" };
        format!("{:.1}/s {way} {}", loan.rate, loan.peer)
    });
    loans.collect::<Vec<_>>().join(", ")
}

fn share_row(share: &Share) -> Vec<String> {
    vec![
        share.limit.clone(),
        share.key.clone(),
        if share.rate > 0.0 { format!("{:.3}", share.rate) } else { "-".to_owned() },
        format!("{:.1}", share.burst),
        format!("{:.1}{}", share.balance, if share.usable { "" } else { " (blocked)" }),
        share.used.to_string(),
        loans_text(share),
    ]
}

impl ShowLedger {
    pub async fn execute(self) -> anyhow::Result<()> {
        self.admin.show(&self.admin.get(&["debug", "ledger"], &self.filter).await?, |ledger: &Ledger| {
            match ledger.grants.first() {
                None => line(format!("{} has no lease", ledger.node))?,
                Some(grant) => line(format!(
                    "{} holds {} of every limit; lease {} of epoch {} {} at {}",
                    ledger.node,
                    percent(grant.share),
                    grant.lease.id,
                    grant.lease.epoch,
                    if grant.live { "ends" } else { "ended" },
                    grant.lease.end
                ))?,
            }
            line("")?;
            table(
                &["limit", "key", "rate/s", "burst", "balance", "used", "loans"],
                ledger.shares.iter().map(share_row),
            )?;
            if let Some(cursor) = &ledger.next_cursor {
                line(format!("more: --cursor {cursor}"))?;
            }
            if ledger.transfers.is_empty() {
                return Ok(());
            }
            line("")?;
            line(format!("{} transfers are not yet acknowledged", ledger.transfer_count))?;
            let columns = ["peer", "number", "limit", "key", "kind", "state", "rate", "burst", "tokens"];
            table_of(&json!(ledger.transfers), &columns)
        })
    }
}

impl Check {
    pub async fn execute(self) -> anyhow::Result<()> {
        let labels: BTreeMap<_, _> = self.labels.iter().cloned().collect();
        ensure!(labels.len() == self.labels.len(), "a label is given twice");
        let mut body = json!({"resource": self.resource, "labels": labels, "amount": self.amount});
        if let Some(id) = self.request_id {
            body["request_id"] = id.into();
        }
        let response = self.admin.exchange(self.admin.request(Method::POST, &["v1", "check"])?.json(&body)).await?;
        let is_refused = response.status() == StatusCode::TOO_MANY_REQUESTS;
        let answer: Value = if is_refused { response } else { successful(response).await? }.json().await?;
        self.admin.show(&answer, |answer| {
            line(if is_refused { "refused" } else { "allowed" })?;
            table_of(&answer["limits"], &["name", "limit", "remaining"])
        })?;
        let retry = answer["retry_after_ms"].as_u64().map(|wait| format!("; retry in {wait} ms"));
        ensure!(!is_refused, "{}{}", cell(&answer["reason"]), retry.unwrap_or_default());
        Ok(())
    }
}
