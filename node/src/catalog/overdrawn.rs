//! Finds the keys whose usage, summed over the mesh, already exceeds a lowered limit.
//!
//! A sum above the limit needs some node above its even part of it. So each node first names only such
//! keys, and then all are asked for their usage of those: no node sends every key that it has.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use quotamesh_protocol::catalog::{Lowering, overrides};
use quotamesh_protocol::charter::Identity;
use quotamesh_protocol::limit::Limit;
use quotamesh_protocol::{Key, LimitId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use utoipa::ToSchema;

use super::peers::Request;
use super::{Editor, aside};

/// Keys that one node names. It keeps those that use the most for their size.
const MAX_SUSPECTS: usize = 5_000;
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
    pub(super) fn suspects(&self, limits: Vec<Limit>) -> Vec<(LimitId, Key)> {
        let charter = self.node.charter();
        let (nodes, mut heaviest) = (charter.present().count() as u64, BTreeSet::new());
        for (id, lowering) in Lowering::among(&charter, limits) {
            let mut cursor = Some(0);
            while let Some(from) = cursor {
                let page;
                (page, cursor) = self.node.limiter().holdings(self.node.now(), id, from, PAGE_KEYS);
                for holding in page {
                    if let Some(size) = lowering.exceeded_by(&holding.key, holding.used.saturating_mul(nodes)) {
                        heaviest.insert((u128::from(holding.used) * 1_000 / u128::from(size.max(1)), id, holding.key));
                    }
                    if heaviest.len() > MAX_SUSPECTS {
                        heaviest.pop_first();
                    }
                }
            }
        }
        heaviest.into_iter().map(|(_, id, key)| (id, key)).collect()
    }

    pub(super) fn usage(&self, keys: &[(LimitId, Key)]) -> Vec<u64> {
        let holdings = keys.iter().map(|(id, key)| self.node.limiter().holding(self.node.now(), *id, key));
        holdings.map(|holding| holding.map_or(0, |holding| holding.used)).collect()
    }

    /// The answers of `nodes`, from which it drops those that give none.
    async fn ask_all<T: DeserializeOwned>(&self, nodes: &mut Vec<&Identity>, request: Request) -> Vec<T> {
        let asked = nodes.iter().map(|node| timeout(PEER_PATIENCE, self.ask(node.id, &request)));
        let answers = join_all(asked.collect::<Vec<_>>()).await.into_iter().map(|answer| answer.ok()?.ok());
        let answered;
        (*nodes, answered) = nodes.iter().zip(answers).filter_map(|(node, answer)| Some((*node, answer?))).unzip();
        answered
    }

    /// `changed` are limits as an edit would leave them.
    pub(super) async fn overdrawn(&self, changed: Vec<Limit>) -> Overdrawn {
        let charter = self.node.charter();
        let active = charter.clone();
        let lowerings = aside(move || Lowering::among(&active, changed)).await;
        if lowerings.is_empty() {
            return Overdrawn::default();
        }
        let members = || charter.present().map(|member| &member.identity);
        let mut nodes: Vec<&Identity> = members().collect();
        let limits = lowerings.values().map(|lowering| Limit::clone(&lowering.new.limit)).collect();
        let named: Vec<Vec<(LimitId, Key)>> = self.ask_all(&mut nodes, Request::Suspects(limits)).await;
        let truncated = named.iter().any(|keys| keys.len() >= MAX_SUSPECTS);
        let suspects = Vec::from_iter(named.into_iter().flatten().collect::<BTreeSet<_>>());
        let usages: Vec<Vec<u64>> = self.ask_all(&mut nodes, Request::Usage(suspects.clone())).await;
        let confirmed = |(at, (id, key)): (usize, &(LimitId, Key))| {
            let used = usages.iter().filter_map(|usage| usage.get(at).copied()).fold(0, u64::saturating_add);
            let lowering = lowerings.get(id)?;
            let (limit, new_limit) = (&lowering.new.limit, lowering.exceeded_by(key, used)?);
            Some(OverdrawnKey { limit: limit.name.clone(), labels: overrides::labels_of(limit, key), used, new_limit })
        };
        let mut keys: Vec<OverdrawnKey> = suspects.iter().enumerate().filter_map(confirmed).collect();
        keys.sort_by_key(|key| std::cmp::Reverse(key.used - key.new_limit));
        let missing_nodes = members().filter(|node| !nodes.contains(node)).map(|node| node.name.clone()).collect();
        Overdrawn { keys, truncated, missing_nodes }
    }
}
