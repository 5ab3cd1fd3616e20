//! Runs of the meter that are small in the tests and large on the command line.

mod bench;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Context;
use jiff::Timestamp;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{Cluster, Plan, Process, Reply, eventually, until};

#[derive(clap::Subcommand)]
pub enum Run {
    /// Send events to three nodes, a third of them twice, through a partition and kill -9, and check the totals
    Resend {
        #[arg(long, default_value_t = 1_000_000)]
        events: u64,
    },
    /// Send traces (TIMESTAMP,ContextTokens,GeneratedTokens) as events, and check the totals against the files
    Traces {
        #[arg(required = true)]
        files: Vec<PathBuf>,
    },
    /// Measure one node's ingestion, queries, memory and disk, at a tenth of the events and at all of them
    Bench {
        #[arg(long, default_value_t = 10_000_000)]
        events: u64,
        #[arg(long, default_value_t = 100_000)]
        tenants: u64,
    },
}

impl Run {
    pub async fn execute(self) -> anyhow::Result<()> {
        match self {
            Run::Resend { events } => println!("every node has the exact total, {}", resend(events).await),
            Run::Traces { files } => {
                for (file, tokens) in files.iter().zip(traces(&files).await?) {
                    println!("{}: {tokens} tokens in the file and at every node", file.display());
                }
            }
            Run::Bench { events, tenants } => bench::bench(events, tenants).await?,
        }
        Ok(())
    }
}

/// A CloudEvent of `tokens`, as JSON text.
pub fn event(
    id: impl std::fmt::Display,
    tenant: impl std::fmt::Display,
    amount: u64,
    time: Option<Timestamp>,
) -> String {
    let time = time.map(|time| format!(r#""time":"{time}","#)).unwrap_or_default();
    format!(
        r#"{{"specversion":"1.0","source":"gateway","id":"{id}","type":"tokens",{time}"data":{{"amount":{amount},"labels":{{"tenant":"{tenant}"}}}}}}"#
    )
}

pub async fn post(node: &Process, events: &[String]) -> Reply {
    let request =
        node.http.request(Method::POST, "/v1/events").header("content-type", "application/cloudevents-batch+json");
    Reply::to(request.body(format!("[{}]", events.join(",")))).await
}

/// As a careful client does: it tries one node after another until one acknowledges.
async fn deliver(nodes: &[Arc<Process>], first: u64, events: &[String]) {
    let began = std::time::Instant::now();
    for node in nodes.iter().cycle().skip(first as usize % nodes.len()) {
        let reply = post(node, events).await;
        if reply.status == 202 {
            return;
        }
        assert!([0, 503].contains(&reply.status) && began.elapsed() < crate::PATIENCE, "{}", reply.text);
    }
}

/// The first answer to a query of `tokens` that says it is complete. It must then be right.
pub async fn complete_usage(node: &Process, query: &str) -> Value {
    eventually(&format!("{} has every node's events", node.name), async || {
        Some(node.http.get(&format!("/v1/usage?resource=tokens{query}")).await.body)
            .filter(|usage| usage["complete"] == true)
    })
    .await
}

/// Gives the total, once every node has shown it.
pub async fn resend(events: u64) -> u64 {
    let cluster =
        Cluster::three("[[limit]]\nname = 'tokens'\nresource = 'tokens'\nper = ['tenant']\nbudget = '1000/month'")
            .await;
    let (size, began) = ((events / 100).clamp(1, 500), Timestamp::now());
    let amount = |id: u64| fastrand::Rng::with_seed(id).u64(1..5_000);
    let (batches, next, mut senders) = (events.div_ceil(size), Arc::new(AtomicU64::new(0)), JoinSet::new());
    // Senders may run only this far, so that each fault meets traffic however fast the nodes are.
    let (allow, allowed) = tokio::sync::watch::channel(0);
    for _ in 0..3 {
        let (nodes, next, mut allowed) = (cluster.nodes.clone(), next.clone(), allowed.clone());
        senders.spawn(async move {
            while let Some(batch) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|batch| *batch < batches) {
                allowed.wait_for(|allowed| batch < *allowed).await.expect("the run outlives its senders");
                let one = |id: u64| event(id, id % 1_000, amount(id), id.is_multiple_of(2).then_some(began));
                let ids = batch * size..events.min((batch + 1) * size);
                deliver(&nodes, batch, &ids.clone().map(one).collect::<Vec<_>>()).await;
                deliver(
                    &nodes,
                    batch + 1 + batch % 2,
                    &ids.rev().filter(|id| id % 3 == 0).map(one).collect::<Vec<_>>(),
                )
                .await;
            }
        });
    }
    let reach = async |percent: u64| {
        allow.send_replace(batches * (percent + 10) / 100);
        until("the senders move on", async || next.load(Ordering::Relaxed) >= batches * percent / 100).await;
    };
    reach(15).await;
    cluster.relay.isolate(2);
    reach(30).await;
    assert_eq!(cluster[0].http.get("/v1/usage").await.expect(200)["complete"], false);
    reach(45).await;
    cluster[0].kill();
    reach(55).await;
    cluster[0].start().await;
    reach(70).await;
    cluster.relay.heal();
    reach(85).await;
    cluster[2].kill();
    reach(100).await;
    cluster[2].start().await;
    senders.join_all().await;
    let total: u64 = (0..events).map(amount).sum();
    for node in &cluster.nodes {
        let usage = complete_usage(node, "").await;
        assert_eq!((&usage["total"], &usage["events"]), (&json!(total), &json!(events)), "at {}", node.name);
        let tenant = complete_usage(node, "&where=tenant:7").await;
        assert_eq!(tenant["total"], (7..events).step_by(1_000).map(amount).sum::<u64>(), "at {}", node.name);
        assert_eq!(node.cli(&["reconcile"]).await.ok(), "no differences\n");
    }
    total
}

/// Sends each request at its own time, spread over three nodes, and gives each file's tokens.
pub async fn traces(files: &[PathBuf]) -> anyhow::Result<Vec<u64>> {
    let cluster = Cluster::start(Plan { flags: &[("--event-retention", "10000day")], ..Plan::default() }).await;
    let mut totals = Vec::new();
    for (number, file) in files.iter().enumerate() {
        let (mut events, mut total) = (Vec::new(), 0);
        for (line, row) in
            csv::Reader::from_path(file).with_context(|| file.display().to_string())?.deserialize().enumerate()
        {
            let (time, context, generated): (String, u64, u64) = row.with_context(|| file.display().to_string())?;
            events.push(event(
                format_args!("{number}-{line}"),
                number,
                context + generated,
                Some(format!("{time}Z").parse()?),
            ));
            total += context + generated;
        }
        for (batch, events) in (0..).zip(events.chunks(500)) {
            deliver(&cluster.nodes, batch, events).await;
        }
        for node in &cluster.nodes {
            let usage = complete_usage(node, &format!("&where=tenant:{number}&step=minute")).await;
            let rows = usage["rows"].as_array().into_iter().flatten().filter_map(|row| row["amount"].as_u64());
            assert_eq!((&usage["total"], rows.sum::<u64>()), (&json!(total), total), "at {}", node.name);
        }
        totals.push(total);
    }
    Ok(totals)
}
