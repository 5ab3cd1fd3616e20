//! `/debug/quotas`: the keys that are nearest to their budget, allocation or concurrency.

use std::collections::{BTreeMap, BTreeSet};

use axum::extract::State;
use quotamesh_protocol::limit::{Kind, Quantity};
use quotamesh_protocol::limiter::Holding;
use quotamesh_protocol::{Key, LimitId};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::explain::{labels_of, quantity_text};
use super::overview::{MAX_LIMITS, Search, named};
use super::survey::{Question, ask_all, silent};
use crate::Node;
use crate::http::{Json, Query};

const MAX_QUOTAS: usize = 20;
/// Keys that one node looks at for one answer, shared among the limits.
const MAX_SCANNED: usize = 100_000;
/// Checks wait for a shard while its keys are read.
const SCAN_STEP: usize = 250;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Counter(LimitId, Key);

/// The keys of which one node has used most.
#[derive(Serialize, Deserialize)]
pub(super) struct Fullest {
    counters: Vec<Counter>,
    is_partial: bool,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Quotas {
    /// Up to 20, the fullest first.
    quotas: Vec<Quota>,
    /// Some node has too many keys to look at them all, so a fuller key may be missing.
    partial: bool,
    /// What these have used is not counted.
    unreachable_nodes: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct Quota {
    limit: String,
    resource: String,
    key: String,
    labels: BTreeMap<String, String>,
    quantity: String,
    size: u64,
    /// Summed over the nodes, open reservations included; of a budget, in its present window.
    used: u64,
    soft: Vec<f64>,
}

fn keep_fullest<T>(rows: &mut Vec<T>, used_of: impl Fn(&T) -> (u64, u64)) {
    let fullness = |row: &T| used_of(row).0 as f64 / used_of(row).1.max(1) as f64;
    rows.sort_by(|one, other| fullness(other).total_cmp(&fullness(one)));
    rows.truncate(MAX_QUOTAS);
}

pub(super) fn fullest(node: &Node, limits: &[String]) -> Fullest {
    let (charter, now) = (node.charter(), node.now());
    let is_present = |holding: &Holding| match &holding.quantity {
        Quantity::Budget { calendar, .. } => holding.window == Some(calendar.window_at(now.wall_ms).number),
        _ => true,
    };
    let (mut found, mut is_partial) = (Vec::new(), false);
    for active in named(&charter, limits) {
        let mut cursor = Some(0);
        for _ in 0..(MAX_SCANNED / SCAN_STEP).div_ceil(limits.len()) {
            let Some(from) = cursor else { break };
            let (page, next) = node.limiter().holdings(now, active.id, from, SCAN_STEP);
            let in_use = page.into_iter().filter(|holding| holding.used > 0 && is_present(holding));
            found.extend(in_use.map(|holding| (active.id, holding)));
            keep_fullest(&mut found, |(_, holding)| (holding.used, holding.quantity.size()));
            cursor = next;
        }
        is_partial |= cursor.is_some();
    }
    Fullest { counters: found.into_iter().map(|(limit, holding)| Counter(limit, holding.key)).collect(), is_partial }
}

pub(super) fn used(node: &Node, counters: &[Counter]) -> Vec<u64> {
    let holding = |Counter(limit, key): &Counter| node.limiter().holding(node.now(), *limit, key);
    counters.iter().map(|counter| holding(counter).map_or(0, |holding| holding.used)).collect()
}

/// The keys that are nearest to their budget, allocation or concurrency
#[utoipa::path(get, path = "/debug/quotas", params(Search),
    responses((status = 200, description = "Usage against quota", body = Quotas)))]
pub(super) async fn show(State(node): State<Node>, Query(search): Query<Search>) -> Json<Quotas> {
    let charter = node.charter();
    let stock = search.limits(&charter).filter(|active| active.limit.quantity.kind() != Kind::Rate);
    let mut limits: Vec<_> = stock.take(MAX_LIMITS + 1).map(|active| active.limit.name.clone()).collect();
    let is_cut = limits.len() > MAX_LIMITS;
    limits.truncate(MAX_LIMITS);
    // Each node names its fullest keys, and then all say how much of those they have used.
    let named = ask_all::<Fullest>(&node, &Question::Fullest { limits }).await;
    let named = || named.iter().filter_map(|(_, answer)| answer.as_ref().ok());
    let counters = Vec::from_iter(BTreeSet::from_iter(named().flat_map(|fullest| fullest.counters.iter().cloned())));
    let answers = ask_all::<Vec<u64>>(&node, &Question::Used { counters: counters.clone() }).await;
    let quota = |(place, Counter(limit, key)): (usize, &Counter)| {
        let active = charter.limits.get(limit)?;
        let (limit, quantity) = (&active.limit, active.quantity_for(key));
        let used = answers.iter().filter_map(|(_, used)| used.as_ref().ok()?.get(place));
        Some(Quota {
            limit: limit.name.clone(),
            resource: limit.resource.clone(),
            key: key.to_string(),
            labels: labels_of(limit, key),
            quantity: quantity_text(quantity),
            size: quantity.size(),
            used: used.fold(0, |sum, used| used.saturating_add(sum)),
            soft: limit.soft.clone(),
        })
    };
    let mut quotas: Vec<_> = counters.iter().enumerate().filter_map(quota).collect();
    keep_fullest(&mut quotas, |quota| (quota.used, quota.size));
    let partial = is_cut || named().any(|fullest| fullest.is_partial);
    Json(Quotas { quotas, partial, unreachable_nodes: silent(&answers) })
}
