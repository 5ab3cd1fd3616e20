//! `/debug/overview`: what every node is doing, for the dashboard.

use std::collections::{BTreeMap, BTreeSet};

use axum::Extension;
use axum::extract::State;
use quotamesh_protocol::Key;
use quotamesh_protocol::charter::{ActiveLimit, Charter};
use quotamesh_protocol::limit::Kind;
use quotamesh_protocol::limiter::Counts;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::explain::{Refused, labels_of, quantity_text};
use super::ledger::Transfer;
use super::mesh::MeshView;
use super::survey::{Footing, Question, ask_all};
use crate::Node;
use crate::catalog::aside;
use crate::demo::InDemo;
use crate::http::{Json, Problem, Query};

/// Limits in one answer; `search` finds the others.
pub(super) const MAX_LIMITS: usize = 50;
/// Each node's, of refusals and of transfers.
const MAX_ROWS: usize = 10;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Search {
    /// Only limits with this text in their name or resource.
    search: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Overview {
    /// As the node that was asked sees it.
    mesh: MeshView,
    /// The first 50 that match.
    limits: Vec<LimitRow>,
    limit_count: usize,
    nodes: Vec<NodeRow>,
    /// Whether `/demo` is served.
    demo: bool,
}

#[derive(Serialize, ToSchema)]
struct LimitRow {
    name: String,
    resource: String,
    #[schema(value_type = String)]
    kind: Kind,
    quantity: String,
    per: Vec<String>,
    /// Labels that a request needs in order to meet it.
    labels: BTreeMap<String, String>,
    /// Its last change is not yet in force.
    pending: bool,
}

#[derive(Serialize, ToSchema)]
struct NodeRow {
    name: String,
    activity: Option<Activity>,
    /// Why there is no `activity`.
    silence: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct Activity {
    #[serde(flatten)]
    footing: Footing,
    /// When `counts` were read, on a clock of the node's own that never goes back.
    clock_ms: u64,
    counts: Vec<Decided>,
    refusals: Vec<Refused>,
    transfers: Vec<Transfer>,
    transfer_count: usize,
}

/// Since the node started.
#[derive(Serialize, Deserialize, ToSchema)]
struct Decided {
    limit: String,
    allowed: u64,
    refused: u64,
    live_keys: u64,
}

impl Search {
    pub(super) fn limits<'a>(&'a self, charter: &'a Charter) -> impl Iterator<Item = &'a ActiveLimit> {
        let text = self.search.as_deref().unwrap_or_default();
        let limits = charter.live_limits().map(|active| &**active);
        limits.filter(move |active| active.limit.name.contains(text) || active.limit.resource.contains(text))
    }
}

/// The live limits with these names.
pub(super) fn named<'a>(charter: &'a Charter, names: &[String]) -> Vec<&'a ActiveLimit> {
    let names: BTreeSet<&String> = names.iter().take(MAX_LIMITS).collect();
    charter.live_limits().map(|active| &**active).filter(|active| names.contains(&active.limit.name)).collect()
}

impl Activity {
    pub(super) async fn of(node: &Node, limits: Vec<String>) -> Result<Activity, Problem> {
        let footing = Footing::of(node).await?;
        let moving = node.with_mesh(|mesh, _| {
            let charter = mesh.charter();
            let shown = mesh.transfers().take(MAX_ROWS);
            let shown = shown.filter_map(|view| Some(Transfer::of(charter, charter.limits.get(&view.limit)?, &view)));
            (shown.collect(), mesh.transfers().count())
        });
        let ((transfers, transfer_count), node) = (moving.await.unwrap_or_default(), node.clone());
        let activity = aside(move || {
            let (charter, now, limiter) = (node.charter(), node.now(), node.limiter());
            let (mut counts, mut refusals) = (Vec::new(), Vec::new());
            for ActiveLimit { id, limit, .. } in named(&charter, &limits) {
                let Counts { allowed, refused, live_keys, .. } = limiter.counts(*id);
                counts.push(Decided { limit: limit.name.clone(), allowed, refused, live_keys });
                let runs = limiter.recent_refusals(now.time, *id, MAX_ROWS);
                refusals.extend(runs.iter().map(|run| Refused::of(&node, limit, run, now)));
            }
            refusals.sort_by_key(|run| (run.last_ms_ago / 60_000, std::cmp::Reverse(run.count)));
            refusals.truncate(MAX_ROWS);
            Activity { footing, clock_ms: now.time.0 / 1_000, counts, refusals, transfers, transfer_count }
        });
        Ok(activity.await)
    }
}

/// Every node's decisions, recent refusals, lease and transfers
#[utoipa::path(get, path = "/debug/overview", params(Search),
    responses((status = 200, description = "The mesh at work", body = Overview)))]
pub(super) async fn show(
    State(node): State<Node>,
    demo: Option<Extension<InDemo>>,
    Query(search): Query<Search>,
) -> Json<Overview> {
    let charter = node.charter();
    let row = |ActiveLimit { limit, changed, .. }: &ActiveLimit| LimitRow {
        name: limit.name.clone(),
        resource: limit.resource.clone(),
        kind: limit.quantity.kind(),
        quantity: quantity_text(&limit.quantity),
        per: limit.per.clone(),
        labels: labels_of(limit, &Key::of(limit.per.iter().map(|_| ""))),
        pending: !charter.waiting_for(*changed).is_empty(),
    };
    let limits: Vec<_> = search.limits(&charter).take(MAX_LIMITS).map(row).collect();
    let question = Question::Activity { limits: limits.iter().map(|limit| limit.name.clone()).collect() };
    let nodes = ask_all(&node, &question).await.into_iter().map(|(member, answer)| NodeRow {
        name: member.identity.name,
        silence: answer.as_ref().err().cloned(),
        activity: answer.ok(),
    });
    Json(Overview {
        mesh: MeshView::of(&node),
        limits,
        limit_count: search.limits(&charter).count(),
        nodes: nodes.collect(),
        demo: demo.is_some(),
    })
}
