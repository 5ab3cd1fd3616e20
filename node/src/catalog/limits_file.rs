//! `--limits`: read at founding, and again at each start and SIGHUP.

use std::path::Path;

use anyhow::Context;
use quotamesh_protocol::catalog::{Author, Edit, LimitsFile, MAX_FILE_BYTES};
use quotamesh_protocol::charter::CatalogChange;
use quotamesh_protocol::disk::Space;
use sha2::{Digest, Sha256};

use super::editing::Conditions;
use super::{Editor, aside};
use crate::Config;
use crate::files::read_text;

pub(crate) fn load(path: &Path) -> anyhow::Result<LimitsFile> {
    LimitsFile::parse(&read_text(path, MAX_FILE_BYTES)?).with_context(|| path.display().to_string())
}

/// The catalog that this node would found a mesh with.
pub(crate) fn founding(config: &Config) -> anyhow::Result<CatalogChange> {
    Ok(config.limits.as_deref().map(load).transpose().context("--limits")?.unwrap_or_default().founding())
}

/// Where the digest of the file as last read is kept. It belongs to this node, so no backup holds it.
fn digest_key() -> Vec<u8> {
    Space::Node.key(&[b"limits-file"])
}

/// Of what the file means: a new comment proposes nothing.
fn digest(file: &LimitsFile) -> [u8; 32] {
    Sha256::digest(file.to_toml()).into()
}

impl Editor {
    pub(super) fn file_author(&self) -> String {
        format!("--limits at {}", self.node.identity().name)
    }

    async fn read_limits_file(&self) -> anyhow::Result<LimitsFile> {
        let path = self.node.config().limits.clone();
        aside(move || Ok(path.as_deref().map(load).transpose()?.unwrap_or_default().sorted())).await
    }

    pub(super) async fn follow_limits_file(self) {
        let mut reloads = self.node.watch_reloads();
        let mut last_read = self.node.disk().read(&digest_key()).ok().flatten();
        let mut file = self.read_limits_file().await;
        // A joining node replays the versions from before its own entry.
        let _ = self.node.watch_charter().wait_for(|charter| charter.members.contains_key(&self.node.id())).await;
        loop {
            match async { self.consider(file?, last_read).await }.await {
                Ok(digest) => {
                    last_read = Some(digest);
                    self.node.journal().append(|writes| writes.put(digest_key(), &digest));
                }
                Err(error) => tracing::error!("--limits changes nothing: {error:#}"),
            }
            if reloads.changed().await.is_err() {
                return;
            }
            file = self.read_limits_file().await;
        }
    }

    /// Proposes `file` if it has changed, and gives the digest to remember.
    async fn consider(&self, file: LimitsFile, last_read: Option<[u8; 32]>) -> anyhow::Result<[u8; 32]> {
        let digest = digest(&file);
        if self.node.config().limits.is_none() {
            return Ok(last_read.unwrap_or(digest));
        }
        if last_read.is_none_or(|last_read| last_read == digest) {
            if file != LimitsFile::active(&self.node.charter()) {
                tracing::warn!("--limits differs from the mesh's limits, which stay; see `quotamesh limits diff`");
            }
            return Ok(digest);
        }
        let author = Author { name: self.file_author(), reason: None, time_ms: self.node.now().wall_ms };
        let conditions = Conditions { hold: true, ..Conditions::default() };
        let edited = self.apply(conditions, author, |_, _| Ok(Edit { file, ..Edit::default() })).await?;
        let (changes, held) = (edited.differences.len(), edited.index.is_none());
        tracing::info!(changes, held, "proposed the changed --limits file");
        Ok(digest)
    }
}
