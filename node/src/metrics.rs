//! `/metrics`: this node's own figures, read at each scrape. No series is ever labelled with a key.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use axum::Router;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use http::header::CONTENT_TYPE;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use quotamesh_protocol::Now;
use quotamesh_protocol::charter::Charter;
use quotamesh_protocol::limiter::Load;
use quotamesh_protocol::mesh::Status;
use serde_json::json;

use crate::catalog::backlog::Backlog;
use crate::catalog::{Editor, aside};
use crate::cli::output::cell;
use crate::http::Problem;
use crate::inspect::mesh::{MemberState, MeshView, fraction};
use crate::{Metering, Node};

#[derive(utoipa::OpenApi)]
#[openapi(paths(show))]
pub(crate) struct AdminApi;

#[derive(Clone)]
pub(crate) struct Sources {
    pub node: Node,
    pub editor: Editor,
    pub meter: Metering,
}

type Labels = Vec<(&'static str, String)>;

/// One scrape's metrics.
struct Sheet(Registry);

impl Sheet {
    fn gauges(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        series.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
        self.0.register(name, help, family);
    }

    fn counters(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        series.into_iter().for_each(|(labels, count)| _ = family.get_or_create(&labels).inc_by(count));
        self.0.register(name, help, family);
    }

    fn gauge(&mut self, name: &str, help: &str, value: impl Into<f64>) {
        self.gauges(name, help, [(Vec::new(), value.into())]);
    }

    fn mesh(&mut self, mesh: &MeshView) {
        let about = [("node", &mesh.node), ("region", &mesh.region), ("version", &mesh.version)];
        self.gauges("node_info", "Always 1", [(about.map(|(name, value)| (name, value.clone())).into(), 1.0)]);
        self.gauge("ready", "Whether the node holds its share and the catalog", mesh.ready);
        self.gauge("has_leader", "Whether the node hears from a leader with a majority", mesh.leader.is_some());
        self.gauge("is_leader", "Whether the node leads", mesh.leader.as_ref() == Some(&mesh.node));
        self.gauge("epoch", "The leader's term of office", mesh.epoch as f64);
        self.gauge("log_index", "The last entry of the mesh's log that the node has applied", mesh.log_index as f64);
        self.gauge("config_version", "The active version of the limits", mesh.config_version as f64);
        self.gauge("handovers", "Moves of base share that are under way", mesh.handovers.len() as f64);
        let in_state = |state: MemberState| {
            let count = mesh.members.iter().filter(|member| member.state == state).count();
            (vec![("state", cell(&json!(state)))], count as f64)
        };
        use MemberState::*;
        let states = [Active, Joining, Unreachable, Reclaimed, Returning, Draining, Drained, Retired];
        self.gauges("members", "Members by state, as this node sees them", states.map(in_state));

        let peers = || {
            let peers = mesh.members.iter().filter(|member| member.id != mesh.id && member.state != Retired);
            peers.map(|member| (vec![("peer", member.name.clone())], member))
        };
        let reachable = peers().map(|(labels, peer)| (labels, peer.reachable.into()));
        self.gauges("peer_reachable", "Whether there is a way to the peer, even through a third node", reachable);
        let linked = peers().map(|(labels, peer)| (labels, peer.round_trip_ms.is_some().into()));
        self.gauges("peer_linked", "Whether the direct link to the peer is up", linked);
        let round_trips = peers().filter_map(|(labels, peer)| Some((labels, peer.round_trip_ms? / 1e3)));
        self.gauges("peer_round_trip_seconds", "The round trip of the direct link", round_trips);
    }

    fn share(&mut self, status: &Status, transfers: usize, now: Now) {
        let left = status.lease.map_or(0.0, |lease| (lease.end - now.time).as_secs_f64());
        self.gauge("lease_remaining_seconds", "How long the node's lease lasts unless it is renewed", left);
        self.gauge("base_share_ratio", "The node's base share of every limit", fraction(status.base));
        self.gauge("cover_ratio", "What the node holds of stop limits for absent members", fraction(status.cover));
        self.gauge("recovering", "Whether refills are paused after a crash", status.frozen);
        self.gauge("transfers_unacknowledged", "Transfers that a peer has yet to acknowledge", transfers as f64);
    }

    fn load(&mut self, load: Load) {
        self.gauge("waiting_requests", "Requests that wait for a loan, a turn or another node", load.waiters as f64);
        self.gauge("reservations", "Reservations that are open or hold an allocation", load.reservations as f64);
        self.gauge("remembered_request_ids", "Ids kept so that a repeat is charged once", load.remembered_ids as f64);
    }

    fn journal(&mut self, node: &Node) {
        let (durable, end) = (node.journal().durable(), node.journal().end());
        self.counters("journal_writes", "Writes that have reached the disk", [(Vec::new(), durable)]);
        self.gauge("journal_backlog", "Writes that wait for the disk", end.saturating_sub(durable) as f64);
        if let Ok(disk) = rustix::fs::statvfs(&node.config().data_dir) {
            let free = disk.f_bavail as f64 * disk.f_frsize as f64;
            self.gauge("disk_available_bytes", "Free space on the data directory's file system", free);
        }
    }

    fn changes(&mut self, backlog: &Backlog) {
        let behind = backlog.waiting_for.len();
        self.gauge("change_waiting_nodes", "Members that have yet to confirm the last change of limits", behind as f64);
        self.gauge("edits_held", "Limits with an edit that the leader has not activated", backlog.held.len() as f64);
        self.gauge("edit_conflicts", "Limits with a conflict for a person to settle", backlog.conflicts.len() as f64);
        self.gauge("increases_pending", "Requests for an increase that await a decision", backlog.increases as f64);
    }

    fn limits(&mut self, node: &Node, charter: &Charter, alerts: Vec<(String, u64)>) {
        let alerts = BTreeMap::from_iter(alerts);
        let limits: Vec<_> = charter.live_limits().map(|active| (active, node.limiter().counts(active.id))).collect();
        let each =
            || limits.iter().map(|(active, counts)| (vec![("limit", active.limit.name.clone())], active, counts));
        let about = each().map(|(mut labels, active, _)| {
            let limit = &active.limit;
            labels.extend([("resource", limit.resource.clone()), ("kind", cell(&json!(limit.quantity.kind())))]);
            (labels, 1.0)
        });
        self.gauges("limit_info", "Always 1", about);
        let allowed = each().map(|(labels, _, counts)| (labels, counts.allowed));
        self.counters("limit_allowed", "Requests that met the limit and were allowed", allowed);
        let refused = each().map(|(labels, _, counts)| (labels, counts.refused));
        self.counters("limit_refused", "Requests that the limit refused", refused);
        let waived = each().map(|(labels, _, counts)| (labels, counts.waived));
        self.counters("limit_waived", "Requests over the limit that degrade or shadow let pass", waived);
        let blind = each().map(|(labels, _, counts)| (labels, counts.waived_cut_off));
        self.counters("limit_waived_cut_off", "Requests let pass beyond the node's share while it was cut off", blind);
        let live = each().map(|(labels, _, counts)| (labels, counts.live_keys as f64));
        self.gauges("limit_live_keys", "Keys for which the node keeps state", live);
        let most = each().map(|(labels, active, _)| (labels, active.limit.max_keys as f64));
        self.gauges("limit_max_keys", "Live keys past which new ones are refused", most);
        let alerting = each().filter(|(_, active, _)| !active.limit.soft.is_empty());
        let raised = alerting.map(|(labels, active, _)| (labels, alerts.get(&active.limit.name).copied().unwrap_or(0)));
        self.counters("limit_alerts", "Soft thresholds that keys have reached, in the whole mesh", raised);
    }
}

pub(crate) fn routes(sources: Sources) -> Router {
    Router::new().route("/metrics", get(show)).with_state(sources)
}

/// This node's metrics, in Prometheus's text format
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "The metrics", body = String)))]
async fn show(State(Sources { node, editor, meter }): State<Sources>) -> Result<impl IntoResponse, Problem> {
    let (share, backlog, alerts, missing) = tokio::join!(
        node.with_mesh(|mesh, now| (mesh.status(now), mesh.transfers().count(), now)),
        editor.backlog(),
        meter.read(|view| Some(view.alert_counts())),
        meter.read(|view| Some(view.missing(view.recent_round()).len())),
    );
    let (status, transfers, now) = share.ok_or_else(|| Problem::unavailable("the node is stopping"))?;
    let (alerts, missing) = (alerts?, missing?);
    let text = aside(move || {
        let (mut sheet, charter) = (Sheet(Registry::with_prefix("quotamesh")), node.charter());
        sheet.mesh(&MeshView::of(&node));
        sheet.share(&status, transfers, now);
        sheet.load(node.limiter().load());
        sheet.journal(&node);
        sheet.changes(&backlog);
        sheet.gauge("usage_missing_nodes", "Members whose latest usage events are not here", missing as f64);
        sheet.limits(&node, &charter, alerts);
        let mut text = String::new();
        prometheus_text::encode(&mut text, &sheet.0).expect("a string takes every write");
        text
    });
    Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text.await))
}
