//! Finds the keys whose usage, summed over the mesh, already exceeds a lowered limit.
//!
//! A sum above the limit needs some node above its even part of it. So each node first names only such
//! keys, and then all are asked for their usage of those: no node sends every key that it has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use quotamesh_protocol::catalog::{Difference, Effect, Lowering, overrides};
use quotamesh_protocol::charter::Identity;
use quotamesh_protocol::limit::Limit;
use quotamesh_protocol::{Key, LimitId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use utoipa::ToSchema;

use super::Editor;
use super::peers::Request;

/// Keys that one node names for one limit, the heaviest first.
const MAX_SUSPECTS: usize = 1_000;
const PAGE_KEYS: usize = 4_096;
const PEER_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct Overdrawn {
    /// The furthest above their new limit first. They keep what they have, and get no more.
    pub keys: Vec<OverdrawnKey>,
    /// Whether there may be more such keys than are listed.
    pub truncated: bool,
    /// Nodes that did not answer, whose usage is not counted.
    pub missing_nodes: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct OverdrawnKey {
    pub limit: String,
    pub labels: BTreeMap<String, String>,
    /// Used or reserved.
    pub used: u64,
    pub new_limit: u64,
}

impl Editor {
    pub(super) fn suspects(&self, limit: Limit) -> Vec<Key> {
        let charter = self.node.charter();
        let Some(lowering) = Lowering::of(&charter, limit) else { return Vec::new() };
        let (nodes, mut heaviest, mut cursor) = (charter.present().count() as u64, BTreeSet::new(), Some(0));
        while let Some(from) = cursor {
            let page;
            (page, cursor) = self.node.limiter().holdings(self.node.now(), lowering.old.id, from, PAGE_KEYS);
            for holding in page {
                if lowering.exceeded_by(&holding.key, holding.used.saturating_mul(nodes)).is_some() {
                    heaviest.insert((holding.used, holding.key));
                }
                if heaviest.len() > MAX_SUSPECTS {
                    heaviest.pop_first();
                }
            }
        }
        heaviest.into_iter().map(|(_, key)| key).collect()
    }

    pub(super) fn usage(&self, limit: LimitId, keys: &[Key]) -> Vec<u64> {
        let used = |key| self.node.limiter().holding(self.node.now(), limit, key).map_or(0, |holding| holding.used);
        keys.iter().map(used).collect()
    }

    /// The answers of `nodes`, from which it drops those that give none.
    async fn ask_all<T: DeserializeOwned>(&self, nodes: &mut Vec<&Identity>, request: Request) -> Vec<T> {
        let asked = nodes.iter().map(|node| timeout(PEER_PATIENCE, self.ask(node.id, &request)));
        let answers = join_all(asked.collect::<Vec<_>>()).await.into_iter().map(|answer| answer.ok()?.ok());
        let answered;
        (*nodes, answered) = nodes.iter().zip(answers).filter_map(|(node, answer)| Some((*node, answer?))).unzip();
        answered
    }

    pub(super) async fn overdrawn(&self, differences: &[Difference]) -> Overdrawn {
        let (charter, mut found) = (self.node.charter(), Overdrawn::default());
        let mut nodes: Vec<&Identity> = charter.present().map(|member| &member.identity).collect();
        for difference in differences.iter().filter(|difference| difference.effect == Effect::Change) {
            let Some(limit) = difference.after.limits.first() else { continue };
            let Some(lowering) = Lowering::of(&charter, limit.clone()) else { continue };
            let named: Vec<Vec<Key>> = self.ask_all(&mut nodes, Request::Suspects(Box::new(limit.clone()))).await;
            found.truncated |= named.iter().any(|keys| keys.len() >= MAX_SUSPECTS);
            let keys: Vec<Key> = named.into_iter().flatten().collect::<BTreeSet<_>>().into_iter().collect();
            let usages: Vec<Vec<u64>> = self.ask_all(&mut nodes, Request::Usage(lowering.old.id, keys.clone())).await;
            found.keys.extend(keys.iter().enumerate().filter_map(|(at, key)| {
                let used =
                    usages.iter().filter_map(|usage| usage.get(at)).fold(0_u64, |sum, used| sum.saturating_add(*used));
                let (new_limit, labels) = (lowering.exceeded_by(key, used)?, overrides::labels_of(limit, key));
                Some(OverdrawnKey { limit: limit.name.clone(), labels, used, new_limit })
            }));
        }
        found.keys.sort_by_key(|key| std::cmp::Reverse(key.used - key.new_limit));
        let silent = charter.present().map(|member| &member.identity).filter(|node| !nodes.contains(node));
        Overdrawn { missing_nodes: silent.map(|node| node.name.clone()).collect(), ..found }
    }
}
