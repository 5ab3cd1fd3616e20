//! What only the leader does: activating drafts, expiring overrides and deciding increases.

use std::sync::Arc;
use std::time::Duration;

use quotamesh_protocol::Index;
use quotamesh_protocol::catalog::{Author, Increase, Refused, Verdict, overrides};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::peers::Task;
use super::{Editor, aside};

/// How often the leader looks for drafts that came by gossip, and for overrides that have run out.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Each attempt adds to the document, so one that the log rejects is not repeated at once.
const PAUSE_AFTER_REJECTION: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub(super) struct Done {
    /// The entry that must come into force.
    pub index: Index,
    pub increase: Option<Increase>,
}

impl Editor {
    pub(super) async fn lead(&self, task: Task) -> Result<Done, Refused> {
        match task {
            Task::Activate => Ok(Done { index: self.activate().await?, increase: None }),
            Task::Override { limit, id, changes, author } => {
                let _turn = self.turns.overriding.read().await;
                let active = overrides::find_limit(&self.node.charter(), &limit)?.clone();
                if active.id != id {
                    return Err(Refused::Contradicts(format!("the limit {limit:?} has just been reset")));
                }
                let action =
                    if changes.iter().all(|(_, rule)| rule.is_none()) { "override.remove" } else { "override.set" };
                let proposal = aside(move || overrides::propose(&active, changes, &author, action)).await;
                Ok(Done { index: self.commit(proposal).await?, increase: None })
            }
            Task::RequestIncrease { limit, to, author } => {
                let editor = self.clone();
                let increase = self.with(move |catalog, charter| {
                    catalog.request_increase(charter, &limit, to, author, |writes, audits| editor.audit(writes, audits))
                });
                let increase = increase.await?;
                if let Some(verdict) = increase.verdict_by_rule(&self.node.charter()) {
                    return self.decide(increase.id, verdict).await;
                }
                self.spread().await;
                Ok(Done { index: 0, increase: Some(increase) })
            }
            Task::DecideIncrease { id, verdict } => {
                // An earlier leader may have taken or decided this request.
                self.spread().await;
                self.decide(id, verdict).await
            }
        }
    }

    async fn decide(&self, id: String, verdict: Verdict) -> Result<Done, Refused> {
        let turn = self.turns.overriding.write().await;
        let increase = self.with(move |catalog, _| catalog.increase(&id)).await?;
        let index = self.commit(increase.grant(&self.node.charter(), &verdict)?).await?;
        let editor = self.clone();
        let decided = self.with(move |catalog, _| {
            catalog.decide_increase(increase, verdict, |writes, audits| editor.audit(writes, audits))
        });
        let increase = Some(decided.await);
        drop(turn);
        self.spread().await;
        Ok(Done { index, increase })
    }

    async fn activate(&self) -> Result<Index, Refused> {
        let _turn = self.turns.activating.lock().await;
        let (editor, time_ms) = (self.clone(), self.node.now().wall_ms);
        let proposal = self.with(move |catalog, charter| {
            let founder = Author { name: editor.file_author(), reason: Some("founding".to_owned()), time_ms };
            catalog.record_founding(charter, founder, |writes, audits| editor.audit(writes, audits));
            catalog.activate(charter, time_ms)
        });
        let proposal = proposal.await;
        if proposal.is_some() {
            // So that the next leader has this version's history.
            self.spread().await;
        }
        self.commit(proposal).await
    }

    pub(super) async fn keep_activating(self) {
        let (mut reviewed, mut charters) = (None, self.node.watch_charter());
        loop {
            let _ = timeout(LOOK_EVERY, charters.changed()).await;
            if !self.node.is_leader() || !self.node.charter().is_founded() {
                continue;
            }
            let look = self.with(move |catalog, charter| {
                let state = Some((charter.version, catalog.change_count()));
                let is_unrecorded = || charter.version == 1 && !catalog.knows(charter);
                (state, state != reviewed && (is_unrecorded() || !catalog.review(charter).ready.is_empty()))
            });
            match look.await {
                (state, false) => reviewed = state,
                (_, true) if self.confirm_leader().await.is_err() => sleep(LOOK_EVERY).await,
                (_, true) => {
                    if let Err(error) = self.activate().await {
                        tracing::warn!("an edit of the limits could not be activated yet: {error}");
                        sleep(PAUSE_AFTER_REJECTION).await;
                    }
                }
            }
        }
    }

    pub(super) async fn keep_expiring(self) {
        let (mut scanned, mut next) = (Arc::default(), None);
        loop {
            sleep(LOOK_EVERY).await;
            let charter = self.node.charter();
            if !self.node.is_leader() {
                continue;
            }
            if !Arc::ptr_eq(&scanned, &charter.limits) {
                scanned = charter.limits.clone();
                next = aside(move || overrides::next_expiry(&charter)).await;
            }
            if next.is_some_and(|due| due <= self.node.now().wall_ms) {
                let _turn = self.turns.overriding.write().await;
                // A deposed leader's charter may lack the renewal of an override.
                if self.confirm_leader().await.is_ok() && self.node.is_leader() {
                    let (charter, now) = (self.node.charter(), self.node.now().wall_ms);
                    let _ = self.commit(aside(move || overrides::expire(&charter, now)).await).await;
                }
            }
        }
    }
}
