//! The `quotamesh` command.

mod adjust;
mod audit;
mod backup;
pub mod client;
mod demo;
mod explain;
mod export;
mod increases;
mod inspect;
mod limits;
mod member;
pub mod output;
mod reconcile;
mod run;
mod token;
mod usage;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

#[derive(Parser)]
#[command(name = "quotamesh", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run three regions on this machine, with sample limits and traffic
    Demo(demo::RunDemo),
    /// Run a node
    Run(Box<run::Run>),
    /// Show a node's view of the mesh
    Status(inspect::Status),
    /// Show a node's lease, shares, loans and transfers
    Ledger(inspect::ShowLedger),
    /// Say what every node would do with a request, and why; it spends nothing
    Explain(explain::Explain),
    /// Charge a resource's limits once; it fails if they refuse
    Check(inspect::Check),
    /// List, drain and retire the members of the mesh
    Member(member::Member),
    /// Copy a running node's catalog, usage and audit trail to a file
    Backup(backup::Backup),
    /// Make a new data directory from a backup
    Restore(backup::Restore),
    /// Check, change and read the limits
    Limits(limits::Limits),
    /// Ask for more of a limit, and approve or deny such requests
    Increases(increases::Increases),
    /// Import, credit or reset a key's usage
    Adjust(adjust::Adjust),
    /// Add up usage over the whole mesh
    Usage(usage::Usage),
    /// List closed billing windows
    Statements(usage::Statements),
    /// List soft alerts
    Alerts(usage::Alerts),
    /// Print usage events as NDJSON, from a cursor
    Export(export::Export),
    /// Compare a node's ledger, aggregates and statements, and a billing system's figures, with the event log
    Reconcile(reconcile::Reconcile),
    /// List or verify the audit trail
    Audit(audit::Audit),
    /// Make and list the tokens of a --tokens-file
    Token(token::Token),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    async fn execute(self) -> anyhow::Result<()> {
        match self {
            Command::Demo(command) => command.execute().await,
            Command::Run(command) => command.execute().await,
            Command::Status(command) => command.execute().await,
            Command::Ledger(command) => command.execute().await,
            Command::Explain(command) => command.execute().await,
            Command::Check(command) => command.execute().await,
            Command::Member(command) => command.execute().await,
            Command::Backup(command) => command.execute().await,
            Command::Restore(command) => command.execute().await,
            Command::Limits(command) => command.execute().await,
            Command::Increases(command) => command.execute().await,
            Command::Adjust(command) => command.execute().await,
            Command::Usage(command) => command.execute().await,
            Command::Statements(command) => command.execute().await,
            Command::Alerts(command) => command.execute().await,
            Command::Export(command) => command.execute().await,
            Command::Reconcile(command) => command.execute().await,
            Command::Audit(command) => command.execute().await,
            Command::Token(command) => command.execute(),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "quotamesh", &mut script);
                output::print(&String::from_utf8(script)?)
            }
        }
    }
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command.execute());
        // A name look-up that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let message = format!("{error:#}");
            eprintln!("error: {}", message.lines().map(output::printable).collect::<Vec<_>>().join("\n"));
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_of_a_command_clash() {
        Cli::command().debug_assert();
    }
}
