//! `quotamesh backup` and `restore`.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::Admin;
use super::output::{self, cell, line};
use crate::backup;
use crate::inspect::mesh::name_of;
use crate::membership::founding::Restored;

#[derive(Args)]
pub struct Backup {
    /// The file to write; an earlier one is replaced only once the new one has been checked
    file: PathBuf,
    #[command(flatten)]
    admin: Admin,
}

#[derive(Args)]
pub struct Restore {
    /// A file that `quotamesh backup` wrote
    file: PathBuf,
    /// The data directory to make; it must be empty or absent
    #[arg(long, env = "QUOTAMESH_DATA_DIR", default_value = "./quotamesh-data")]
    data_dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn summary(restored: &Restored) -> Value {
    let charter = &restored.charter;
    json!({
        "node": name_of(charter, restored.predecessor),
        "config_version": charter.version,
        "limits": charter.live_limits().count(),
    })
}

fn in_words(summary: &Value) -> String {
    format!("{} (limits: {}, config version: {})", cell(&summary["node"]), summary["limits"], summary["config_version"])
}

impl Backup {
    pub async fn execute(self) -> anyhow::Result<()> {
        ensure!(
            !self.file.exists() || self.file.is_file(),
            "{} is not a plain file, so the backup could not be checked",
            self.file.display()
        );
        let unfinished = self.file.with_added_extension(format!("{}.part", std::process::id()));
        let taken = self.download(&unfinished).await.inspect_err(|_| _ = fs::remove_file(&unfinished))?;
        fs::rename(unfinished, &self.file)?;
        self.admin
            .show(&summary(&taken), |taken| line(format!("backed up {} to {}", in_words(taken), self.file.display())))
    }

    async fn download(&self, path: &Path) -> anyhow::Result<Restored> {
        let cannot_write = || format!("cannot write {}", self.file.display());
        let mut file =
            OpenOptions::new().write(true).create_new(true).mode(0o600).open(path).with_context(cannot_write)?;
        let mut response = self.admin.send(self.admin.request(Method::POST, &["v1", "backup"])?).await?;
        while let Some(piece) = response.chunk().await.context("the node broke off the backup; its log says why")? {
            file.write_all(&piece).with_context(cannot_write)?;
        }
        file.sync_all().with_context(cannot_write)?;
        backup::verify(path).await.context("the backup that arrived is no good")
    }
}

impl Restore {
    pub async fn execute(self) -> anyhow::Result<()> {
        let restored = summary(&backup::restore(&self.file, &self.data_dir).await?);
        if self.json {
            return output::json(&restored);
        }
        line(format!("restored {} into {}", in_words(&restored), self.data_dir.display()))?;
        line(
            "Start it with `quotamesh run`. It is a new node: if its seeds have a mesh, it joins in the old node's place;",
        )?;
        line("if not, the first seed founds one from the backup. What the old nodes held counts as spent.")
    }
}
