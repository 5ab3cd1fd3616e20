//! `quotamesh run`: one node, its logs and its signals.

use std::io::IsTerminal;

use anyhow::Context;
use clap::{Args, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::{Config, Node};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    config: Config,
    /// What to log: a level, or directives such as `info,quotamesh::transport=debug`
    #[arg(long, env = "QUOTAMESH_LOG", default_value = "info")]
    log: String,
    /// How to write log lines, which go to standard error
    #[arg(long, env = "QUOTAMESH_LOG_FORMAT", value_enum, default_value_t)]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub(super) enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Run {
    pub async fn execute(self) -> anyhow::Result<()> {
        start_logging(&self.log, self.log_format)?;
        allow_many_connections();
        let mut stop = std::pin::pin!(stop_requested()?);
        let mut hangup = signal(SignalKind::hangup())?;
        let running = Node::start(self.config).await?;
        if let Err(error) = running.listen().await {
            running.node.fail(format!("{error:#}"));
        }
        loop {
            tokio::select! {
                _ = hangup.recv() => running.node.reload(),
                () = &mut stop => break,
                () = running.node.failed() => break,
            }
        }
        tracing::info!("stopping");
        // Whoever asked for JSON reads nothing else.
        let is_json = matches!(self.log_format, LogFormat::Json);
        running.stop().await.inspect_err(|error| _ = is_json.then(|| tracing::error!("{error:#}")))
    }
}

/// Ends at SIGTERM or SIGINT. Both are caught from the call onward.
pub(super) fn stop_requested() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// The usual soft limit of 1,024 open files is far below --max-connections.
fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

pub(super) fn start_logging(directives: &str, format: LogFormat) -> anyhow::Result<()> {
    // Libraries report every lost packet and missed heartbeat; they speak only when asked for by name.
    let filter =
        EnvFilter::try_new(format!("openraft=off,quinn=off,quinn_proto=off,quinn_udp=off,sled=error,{directives}"))
            .context("--log takes a level such as `debug`, or a list of TARGET=LEVEL")?;
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).with_target(false).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    Ok(())
}
