//! An edit's way from this node into force.

use std::time::Duration;

use quotamesh_protocol::Index;
use quotamesh_protocol::catalog::{Author, Catalog, Difference, Edit, Refused, Subject};
use quotamesh_protocol::charter::Charter;
use tokio::time::timeout;

use super::Editor;
use super::peers::Task;

/// Attempts to hand drafts to the leader before they are left to gossip.
const MAX_HANDOVERS: usize = 3;

pub(super) struct Edited {
    pub differences: Vec<Difference>,
    /// The entry that must come into force; `None` while the edit is held.
    pub index: Option<Index>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Conditions {
    /// Keep the edit until the leader can be reached, rather than refuse it.
    pub hold: bool,
    /// Accept a file that removes every limit, which is more often a truncated one.
    pub allow_empty: bool,
    pub config_version: Option<u64>,
}

/// The names of the members that the change logged at `index` waits for.
pub(super) fn waiting_for(charter: &Charter, index: Index) -> Vec<String> {
    // A change of `on_partition` also waits for every member to give up the old kind of share.
    let changed = charter.live_limits().filter(|active| active.changed >= index);
    let since = changed.filter_map(|active| Some(active.next_mode?.1)).max().unwrap_or(0);
    let behind = charter.waiting_for(index);
    let members = charter.present().filter(|member| member.settled.shares < since || behind.contains(member));
    members.map(|member| member.identity.name.clone()).collect()
}

impl Editor {
    /// Brings the charter and the document up to date, or finds that the leader is out of reach.
    pub(super) async fn catch_up(&self) -> Result<(), Refused> {
        tokio::join!(self.confirm_leader(), self.refresh()).0.map(drop)
    }

    /// `edit` is given the catalog once it is up to date, since a rollback is worked out from it.
    pub(super) async fn apply(
        &self,
        conditions: Conditions,
        author: Author,
        edit: impl FnOnce(&Catalog, &Charter) -> Result<Edit, Refused> + Send + 'static,
    ) -> Result<Edited, Refused> {
        let is_held = match self.catch_up().await {
            Err(_) if conditions.hold && self.node.charter().is_founded() => true,
            Err(refused) => return Err(Refused::Unavailable(format!("{refused}, or hold the edit here (--hold)"))),
            Ok(()) => false,
        };
        let editor = self.clone();
        self.write(is_held, move |catalog, charter| {
            if let Some(expected) = conditions.config_version.filter(|expected| *expected != charter.version) {
                return Err(Refused::Contradicts(format!(
                    "the catalog is at version {}, not {expected}",
                    charter.version
                )));
            }
            let edit = edit(catalog, charter)?;
            if edit.file.is_empty() && charter.live_limits().next().is_some() && !conditions.allow_empty {
                let why = "that would remove every limit; if it is meant, say `allow_empty` (--allow-empty)";
                return Err(Refused::Contradicts(why.to_owned()));
            }
            catalog.edit(charter, &edit, &author, |writes, audits| {
                editor.audit(writes, if is_held { audits } else { Vec::new() })
            })
        })
        .await
    }

    pub(super) async fn settle(&self, name: String, keep: Option<String>, author: Author) -> Result<Edited, Refused> {
        self.catch_up().await?;
        let editor = self.clone();
        self.write(false, move |catalog, charter| {
            let settled =
                catalog.settle(charter, &name, keep.as_deref(), &author, |writes, audits| editor.audit(writes, audits));
            settled.map(|difference| vec![difference])
        })
        .await
    }

    /// Writes drafts durably and, unless they are to be held, has the leader activate them.
    async fn write(
        &self,
        is_held: bool,
        draft: impl FnOnce(&mut Catalog, &Charter) -> Result<Vec<Difference>, Refused> + Send + 'static,
    ) -> Result<Edited, Refused> {
        let _turn = self.turns.editing.lock().await;
        let differences = self.with(draft).await?;
        self.synced().await;
        let subjects: Vec<&Subject> = differences.iter().map(|difference| &difference.subject).collect();
        if subjects.is_empty() {
            return Ok(Edited { differences, index: Some(self.node.charter().to_settle.catalog) });
        }
        for _ in (0..MAX_HANDOVERS).filter(|_| !is_held) {
            let outcome = self.ask_leader(Task::Activate).await;
            let review = self.with(|catalog, charter| catalog.review(charter)).await;
            if let Some(conflict) = subjects.iter().find_map(|subject| review.conflicts.get(subject)) {
                return Err(Refused::Contradicts(format!(
                    "{:?} stays as it is, because {}; the rest of the edit goes ahead. See `quotamesh limits conflicts`",
                    conflict.subject.to_string(),
                    conflict.cause
                )));
            }
            if !subjects.iter().any(|subject| review.ready.contains_key(subject)) {
                let index = outcome.map_or_else(|_| self.node.charter().to_settle.catalog, |done| done.index);
                return Ok(Edited { differences, index: Some(index) });
            }
            if self.catch_up().await.is_err() {
                break;
            }
        }
        Ok(Edited { differences, index: None })
    }

    /// Waits up to `patience` for the change at `index` to be in force, and names the members that still lack it.
    pub(super) async fn await_force(&self, index: Index, patience: Duration) -> Vec<String> {
        let mut charter = self.node.watch_charter();
        tokio::select! {
            _ = timeout(patience, charter.wait_for(|charter| waiting_for(charter, index).is_empty())) => {}
            () = self.node.stopping() => {}
        }
        waiting_for(&self.node.charter(), index)
    }
}
