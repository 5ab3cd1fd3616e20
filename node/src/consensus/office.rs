//! The leader's chores: keeping Raft's membership in step with the charter, and handing over.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, EmptyNode, RaftMetrics};
use quotamesh_protocol::NodeId;
use quotamesh_protocol::charter::Charter;
use tokio::time::{sleep, timeout};

use super::voters::{self, Candidate};
use super::{Consensus, Types};

const REVIEW_EVERY: Duration = Duration::from_millis(250);
/// A change of voters that takes longer goes on in Raft, and is looked at again.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(5);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);
/// A node this many entries behind counts as having caught up.
const MAX_LAG: u64 = 8;

impl Consensus {
    pub(super) async fn hold_office(&self, rotate_every: Duration) {
        let mut term = (self.leadership(), Instant::now());
        let mut charter = self.driver.charter.clone();
        loop {
            tokio::select! {
                () = sleep(REVIEW_EVERY) => {}
                Ok(()) = charter.changed() => {}
            }
            if term.0 != self.leadership() {
                term = (self.leadership(), Instant::now());
            }
            if term.0.leader != Some(self.id) {
                continue;
            }
            let _one_change_at_a_time = self.changing.lock().await;
            self.align_membership(None).await;
            if !rotate_every.is_zero() && term.1.elapsed() >= rotate_every {
                self.hand_over().await;
            }
        }
    }

    fn metrics(&self) -> RaftMetrics<Types> {
        self.raft.metrics().borrow_watched().clone()
    }

    fn has_caught_up(&self, metrics: &RaftMetrics<Types>, node: NodeId) -> bool {
        let matched = metrics.replication.as_ref().and_then(|progress| *progress.get(&node.0)?);
        let is_close = matched.is_some_and(|matched| Some(matched.index + MAX_LAG) >= metrics.last_log_index);
        node == self.id || (is_close && self.peers.route(node).is_some())
    }

    /// Takes one step toward the membership that the charter calls for, with no vote for `leaving`.
    pub(super) async fn align_membership(&self, leaving: Option<NodeId>) {
        let (charter, metrics) = (self.driver.charter.borrow().clone(), self.metrics());
        // Until the leader has applied its whole log, the charter may lack a member that Raft has.
        if !charter.is_founded() || charter.epoch != metrics.current_term {
            return;
        }
        let membership = metrics.membership_config.membership();
        let present: BTreeSet<u64> = charter.present().map(|member| member.identity.id.0).collect();
        let known: BTreeSet<u64> = membership.nodes().map(|(id, _)| *id).collect();
        let voting: BTreeSet<u64> = membership.voter_ids().collect();
        let wanted = self.wanted_voters(&charter, &metrics, leaving);
        let able = wanted.iter().filter(|id| self.has_caught_up(&metrics, NodeId(**id))).count();

        let change = if !present.is_subset(&known) {
            ChangeMembers::AddNodes(
                present.difference(&known).map(|id| (*id, EmptyNode {})).collect::<BTreeMap<_, _>>(),
            )
        } else if !wanted.contains(&self.id.0) && voting.iter().any(|id| wanted.contains(id)) {
            return self.hand_over().await;
        } else if (wanted != voting || membership.get_joint_config().len() > 1) && 2 * able > wanted.len() {
            ChangeMembers::ReplaceAllVoters(wanted)
        } else if known.iter().any(|id| !present.contains(id) && !voting.contains(id)) {
            ChangeMembers::RemoveNodes(&(&known - &present) - &voting)
        } else {
            return;
        };
        if let Ok(Err(error)) = timeout(CHANGE_TIMEOUT, self.raft.change_membership(change, true)).await {
            tracing::debug!("the voters did not change: {error}");
        }
    }

    fn wanted_voters(&self, charter: &Charter, metrics: &RaftMetrics<Types>, leaving: Option<NodeId>) -> BTreeSet<u64> {
        let candidates: Vec<_> = (charter.present())
            .map(|member| Candidate {
                id: member.identity.id,
                region: &member.identity.region,
                votes: metrics.membership_config.voter_ids().any(|id| id == member.identity.id.0),
                draining: member.draining,
            })
            .filter(|candidate| Some(candidate.id) != leaving)
            .filter(|candidate| candidate.votes || self.has_caught_up(metrics, candidate.id))
            .collect();
        voters::choose(&candidates).into_iter().map(|id| id.0).collect()
    }

    /// If this node leads, passes the office to the next voter that can take it at once.
    pub async fn hand_over(&self) {
        let (charter, metrics) = (self.driver.charter.borrow().clone(), self.metrics());
        let wanted = self.wanted_voters(&charter, &metrics, None);
        let able = (metrics.membership_config.voter_ids().filter(|id| wanted.contains(id)).map(NodeId))
            .filter(|id| self.has_caught_up(&metrics, *id));
        let Some(next) = voters::successor(self.id, able).filter(|_| self.raft.is_leader()) else { return };
        let mut leadership = self.leadership.subscribe();
        let handed = async {
            let _ = self.raft.trigger().transfer_leader(next.0).await;
            let _ = leadership.wait_for(|now| now.leader.is_some_and(|leader| leader != self.id)).await;
        };
        let _ = timeout(HANDOVER_TIMEOUT, handed).await;
    }
}
