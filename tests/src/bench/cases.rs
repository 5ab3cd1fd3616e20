//! Each server and workload that is timed over the network.

use std::time::Duration;

use serde_json::json;
use tokio::task::JoinSet;

use super::Bench;
use super::cores::Cores;
use super::driver::{Pace, Tally, Work};
use super::report::Figures;
use super::servers::{Server, mesh};
use super::wire::{ID, KEY, Keys, Template, check};
use crate::footprint::cpu_time;
use crate::{Cluster, Plan, limit_text};

pub const KEYS: u64 = 100_000;
pub const CONNECTIONS: usize = 50;
const DURABLE_CONNECTIONS: usize = 256;
/// A durable load lasts this many times as long, so that it pays for its checkpoints and its metering.
const DURABLE_STRETCH: u32 = 4;
const BATCH: usize = 100;
const PIPELINE: usize = 32;
/// Tokens a minute, and the burst. Each is about as fast as its load asks for a key, so that keys stay live and
/// nothing is refused.
const SLOW: u64 = 60;
const FAST: u64 = 600;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Case {
    Check,
    Batch,
    Auth,
    /// Connections, and streams on each.
    Grpc(usize, usize),
    Budget,
    Reservation,
    BusyMesh,
    AxumFloor,
    TonicFloor(usize, usize),
    Throttlecrab,
    ThrottlecrabPipelined,
    Redis,
    RedisPipelined,
    RedisDurable,
}

pub fn per_minute(tokens: u64) -> String {
    limit_text("api", &format!("rate = '{tokens}/min'"))
}

impl Case {
    pub fn name(self) -> String {
        match self {
            Case::Check => "quotamesh /v1/check".into(),
            Case::Batch => format!("quotamesh batch of {BATCH}"),
            Case::Auth => "quotamesh /v1/auth".into(),
            Case::Grpc(connections, streams) => format!("quotamesh gRPC {connections} x {streams}"),
            Case::Budget => "quotamesh budget check".into(),
            Case::Reservation => "quotamesh reservation".into(),
            Case::BusyMesh => "quotamesh in a busy mesh".into(),
            Case::AxumFloor => "axum, doing nothing".into(),
            Case::TonicFloor(connections, streams) => format!("tonic, doing nothing, {connections} x {streams}"),
            Case::Throttlecrab => "throttlecrab HTTP".into(),
            Case::ThrottlecrabPipelined => format!("throttlecrab RESP x {PIPELINE}"),
            Case::Redis => "Redis with Lua".into(),
            Case::RedisPipelined => format!("Redis with Lua x {PIPELINE}"),
            Case::RedisDurable => "Redis with Lua, appendfsync always".into(),
        }
    }

    fn is_durable(self) -> bool {
        matches!(self, Case::Budget | Case::Reservation | Case::RedisDurable)
    }

    fn work(self, request: Template) -> Work {
        let (connections, depth) = match self {
            Case::Grpc(connections, streams) | Case::TonicFloor(connections, streams) => (connections, streams),
            _ if self.is_durable() => (DURABLE_CONNECTIONS, 1),
            Case::ThrottlecrabPipelined | Case::RedisPipelined => (CONNECTIONS, PIPELINE),
            _ => (CONNECTIONS, 1),
        };
        Work { request, keys: Keys::Among(KEYS), connections, depth }
    }

    async fn start(self, bench: &Bench, cores: Cores) -> anyhow::Result<(Server, Template)> {
        let single = Template::post("/v1/check", &check("api", 1));
        let budget = limit_text("api", "budget = '1000000/month'");
        let alone = async |limits: &str| {
            let cluster = mesh(cores, Plan { nodes: 1, limits, ..Plan::default() }).await?;
            let address =
                if matches!(self, Case::Grpc(..)) { cluster[0].grpc.address } else { cluster[0].http.address };
            Server::node(cluster, address, ())
        };
        let tokens = &if self.work(single.clone()).depth > 1 { FAST } else { SLOW }.to_string();
        Ok(match self {
            Case::Check => (alone(&per_minute(SLOW)).await?, single),
            Case::Batch => (alone(&per_minute(FAST)).await?, Template::batch(&check("api", 1), BATCH)),
            Case::Auth => (alone(&per_minute(SLOW)).await?, Template::get("/v1/auth/api", &format!("x-tenant: {KEY}"))),
            Case::Grpc(..) => (alone(&per_minute(SLOW)).await?, Template::should_rate_limit("api")),
            Case::Budget => (alone(&budget).await?, single),
            Case::Reservation => {
                let mut body = check("api", 1);
                body["request_id"] = ID.into();
                (alone(&budget).await?, Template::post("/v1/reservations", &body))
            }
            Case::BusyMesh => (busy_mesh(cores).await?, single),
            Case::AxumFloor => (Server::floor(cores, "axum").await?, single),
            Case::TonicFloor(..) => (Server::floor(cores, "tonic").await?, Template::should_rate_limit("api")),
            Case::Throttlecrab => {
                let body = json!({"key": KEY, "max_burst": SLOW, "count_per_period": SLOW, "period": 60});
                (Server::throttlecrab(cores, &bench.throttlecrab, "http").await?, Template::post("/throttle", &body))
            }
            Case::ThrottlecrabPipelined => {
                let command = Template::command(&["THROTTLE", KEY, tokens, tokens, "60"]);
                (Server::throttlecrab(cores, &bench.throttlecrab, "redis").await?, command)
            }
            Case::Redis | Case::RedisPipelined | Case::RedisDurable => {
                let (server, digest) = Server::redis(cores, &bench.redis, self == Case::RedisDurable).await?;
                (server, Template::command(&["EVALSHA", &digest, "1", KEY, tokens, tokens]))
            }
        })
    }

    /// Saturates the server for its cost and throughput, and then offers half of that for its latency.
    pub async fn measure(self, bench: &Bench, cores: Cores) -> anyhow::Result<Figures> {
        let (server, request) = self.start(bench, cores).await?;
        let duration = Duration::from(bench.duration) * if self.is_durable() { DURABLE_STRETCH } else { 1 };
        let work = self.work(request);
        work.drive(server.address, Pace::Closed, duration / 3).await?;
        let (cpu, closed) = cost(server.pid, work.drive(server.address, Pace::Closed, duration)).await?;
        let per_second = closed.all_admitted()?.per_second();
        let open = work.drive(server.address, Pace::Open(per_second / 2.0), duration * 2 / 3).await?.all_admitted()?;
        let latency = Some([0.5, 0.99, 0.999].map(|quantile| open.latency_at(quantile)));
        Ok(Figures { name: self.name(), cpu, per_second, latency })
    }
}

/// The microseconds of a process's CPU that each decision of `load` takes.
pub async fn cost(pid: u32, load: impl Future<Output = anyhow::Result<Tally>>) -> anyhow::Result<(f64, Tally)> {
    let before = cpu_time(pid)?;
    let tally = load.await?;
    Ok(((cpu_time(pid)? - before).as_secs_f64() * 1e6 / tally.decisions.max(1) as f64, tally))
}

/// Three distant nodes. While the first is measured, the others take turns at borrowing from it.
async fn busy_mesh(cores: Cores) -> anyhow::Result<Server> {
    const BORROWERS: u64 = 500;
    const TURN: Duration = Duration::from_secs(1);
    // Three times the rate, so that the node's own share is what it has when alone.
    let limits = per_minute(3 * SLOW) + &limit_text("shifting", "rate = '10/s'; max_wait = '0s'");
    let cluster: Cluster = mesh(cores, Plan { limits: &limits, distant: true, ..Plan::default() }).await?;
    let work = Work::new(Template::batch(&check("shifting", 1), 20), Keys::Among(BORROWERS), 4);
    let (address, peers) = (cluster[0].http.address, [1, 2].map(|number| cluster[number].http.address));
    let mut background = JoinSet::new();
    background.spawn(async move {
        for peer in peers.into_iter().cycle() {
            work.drive(peer, Pace::Background(8.0 * BORROWERS as f64), TURN).await.expect("the peers answer");
        }
    });
    Server::node(cluster, address, background)
}
