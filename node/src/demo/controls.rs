//! `/demo`: the dashboard's switches. Only the demo adds these routes to a node.

use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::extract::State;
use axum::routing::{get, post};
use axum::{Extension, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::traffic::{TENANT, Traffic};
use super::{Demo, REGIONS};
use crate::Routes;
use crate::access::Port;
use crate::http::{Json, Problem};

/// How long a stopped leader stays down: long enough to see another elected.
const DOWN_TIME: Duration = Duration::from_secs(15);
const MAX_PER_SECOND: u32 = 5_000;

/// Present in every admin request to a node of the demo.
#[derive(Clone, Copy)]
pub(crate) struct InDemo;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TrafficChange {
    per_second: Option<u32>,
    /// A region, or `roam`.
    busy: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cut {
    /// Without one, every link is mended.
    region: Option<String>,
}

pub(super) fn add_to(routes: &mut Routes, demo: &Arc<Demo>) {
    let controls = Router::new()
        .route("/demo", get(async |State(demo): State<Weak<Demo>>| Ok::<_, Problem>(state(&*running(&demo)?))))
        .route("/demo/traffic", post(move_traffic))
        .route("/demo/cut", post(cut))
        .route("/demo/stop-leader", post(stop_leader))
        .with_state(Arc::downgrade(demo));
    routes.admin = routes.access.guard(Port::Admin, controls).merge(routes.admin.clone()).layer(Extension(InDemo));
}

fn running(demo: &Weak<Demo>) -> Result<Arc<Demo>, Problem> {
    demo.upgrade().ok_or_else(|| Problem::unavailable("the demo is stopping"))
}

fn region_named(field: &str, name: &str) -> Result<usize, Problem> {
    let number = REGIONS.iter().position(|region| *region == name);
    number.ok_or_else(|| Problem::bad_request(field, format_args!("the regions are {}", REGIONS.join(", "))))
}

fn state(demo: &Demo) -> Json<Value> {
    let region = |(number, name): (usize, &str)| {
        let is_cut_off = (0..REGIONS.len()).all(|other| other == number || demo.relay.is_cut(number, other));
        json!({"name": name, "admin_port": demo.addresses(number).admin.port(),
            "running": demo.node(number).is_some(), "cut_off": is_cut_off})
    };
    let limit = demo
        .rate_in_force()
        .map(|rate| json!({"rate": rate.count as f64 / rate.period.as_secs_f64(), "burst": rate.burst}));
    let regions: Vec<Value> = REGIONS.into_iter().enumerate().map(region).collect();
    Json(json!({"tenant": TENANT, "limit": limit, "traffic": demo.traffic(), "regions": regions,
        "history": *demo.history.lock()}))
}

async fn move_traffic(
    State(demo): State<Weak<Demo>>,
    Json(change): Json<TrafficChange>,
) -> Result<Json<Value>, Problem> {
    let demo = running(&demo)?;
    let mut traffic = demo.traffic();
    traffic.per_second = change.per_second.unwrap_or(traffic.per_second);
    if traffic.per_second > MAX_PER_SECOND {
        return Err(Problem::bad_request("per_second", format_args!("the demo sends at most {MAX_PER_SECOND}")));
    }
    demo.set_traffic(match change.busy.as_deref() {
        None => traffic,
        Some("roam") => Traffic { roams: true, ..traffic },
        Some(name) => Traffic { busy: region_named("busy", name)?, roams: false, ..traffic },
    });
    Ok(state(&demo))
}

async fn cut(State(demo): State<Weak<Demo>>, Json(cut): Json<Cut>) -> Result<Json<Value>, Problem> {
    let (demo, region) = (running(&demo)?, cut.region.map(|name| region_named("region", &name)).transpose()?);
    demo.relay.heal();
    region.into_iter().for_each(|region| demo.relay.isolate(region));
    Ok(state(&demo))
}

async fn stop_leader(State(demo): State<Weak<Demo>>) -> Result<Json<Value>, Problem> {
    let demo = running(&demo)?;
    if demo.nodes().len() < REGIONS.len() {
        return Err(Problem::conflict("a node is down already, and will soon be back"));
    }
    let leader = demo.leader().ok_or_else(|| Problem::conflict("there is no leader at the moment"))?;
    // It outlives the node that serves this request, which may be the leader itself.
    tokio::spawn(async move {
        let stopped = demo.stop_node(leader).await;
        tokio::time::sleep(DOWN_TIME).await;
        if let Err(error) = stopped.and(demo.start_node(leader).await) {
            tracing::error!("{} did not restart: {error:#}", REGIONS[leader]);
        }
    });
    Ok(Json(json!({"stopped": REGIONS[leader]})))
}
