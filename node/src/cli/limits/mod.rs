//! `quotamesh limits`: checking, changing and reading the catalog.

mod change;
mod import;
mod read;
mod validate;

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::client::Admin;

#[derive(Args)]
pub struct Limits {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    admin: Admin,
}

#[derive(Subcommand)]
enum Action {
    /// Check a limits file, and print the most that each limit can admit; needs no node
    Validate {
        file: PathBuf,
        /// The size of the mesh, to warn of shares under one token
        #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
        nodes: Option<u64>,
    },
    /// Show what applying a file would change, and the keys that already use more than it allows
    Diff {
        file: PathBuf,
        #[command(flatten)]
        resets: change::Resets,
    },
    /// Replace the mesh's limits with a file's
    Apply {
        file: PathBuf,
        #[command(flatten)]
        options: change::Options,
    },
    /// Bring back an earlier version's limits, as a new version
    Rollback {
        /// [default: the one before the active version]
        version: Option<u64>,
        #[command(flatten)]
        options: change::Options,
    },
    /// Print the active limits, or an earlier version, as a limits file
    Show { version: Option<u64> },
    /// List the versions, the newest first
    History {
        /// Only versions older than this one
        #[arg(long)]
        before: Option<u64>,
        #[arg(long, default_value_t = 50)]
        count: usize,
    },
    /// Print a limits file that decides as another limiter's configuration does; needs no node
    Import(import::Import),
    /// Show conflicting edits side by side
    Conflicts,
    /// End a conflict
    Settle {
        /// The limit in conflict
        name: String,
        /// `active`, or the id of the edit to activate
        #[arg(long)]
        keep: String,
        #[command(flatten)]
        note: change::Note,
    },
}

pub(super) use change::Note;

impl Limits {
    pub async fn execute(self) -> anyhow::Result<()> {
        let admin = &self.admin;
        match self.action {
            Action::Validate { file, nodes } => validate::validate(admin, &file, nodes),
            Action::Diff { file, resets } => change::diff(admin, &file, resets).await,
            Action::Apply { file, options } => change::apply(admin, &file, options).await,
            Action::Rollback { version, options } => change::rollback(admin, version, options).await,
            Action::Show { version } => read::show(admin, version).await,
            Action::History { before, count } => read::history(admin, before, count).await,
            Action::Import(import) => import.execute(admin),
            Action::Conflicts => read::conflicts(admin).await,
            Action::Settle { name, keep, note } => change::settle(admin, name, keep, note).await,
        }
    }
}
