//! Reservations under `kill -9`, the sync before each answer, and fairness between tenants.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Subcommand;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{Child, Client, Cluster, Reply, binary, eventually, until};

const LIMITS: &str = "
    [[limit]]
    name = 'tokens'
    resource = 'tokens'
    per = ['tenant']
    budget = '1000000000000/year'

    [[limit]]
    name = 'jobs'
    resource = 'jobs'
    per = ['tenant']
    concurrent = 1
    over = 'queue'
    max_wait = '1s'
";

#[derive(Subcommand)]
pub enum Run {
    /// Kill a node under load, again and again; no acknowledged reservation may be lost or repeated
    Kill {
        #[arg(long, default_value_t = 100)]
        rounds: usize,
    },
    /// Trace a node's system calls with strace; each reservation must be synced before it is answered
    Syncs,
    /// Time a quiet tenant's reservations on an idle node, and while another tenant floods it
    Fairness {
        /// Connections that the flood keeps busy with reservations, and as many again with waiters
        #[arg(long, default_value_t = 256)]
        connections: usize,
        /// Of each of the five rounds, idle and flooded
        #[arg(long, default_value_t = 4)]
        seconds: u64,
    },
}

impl Run {
    pub async fn execute(self) -> anyhow::Result<()> {
        match self {
            Run::Kill { rounds } => println!("{rounds} kills; {} reservations, each there once", kill(rounds).await?),
            Run::Syncs => println!("{} answers, each after a sync of its own", syncs().await?),
            Run::Fairness { connections, seconds } => fairness(connections, Duration::from_secs(seconds)).await,
        }
        Ok(())
    }
}

async fn reserve(client: &Client, resource: &str, tenant: &str, request_id: &str) -> Reply {
    let labels = json!({"tenant": tenant});
    let body = json!({"resource": resource, "labels": labels, "request_id": request_id, "ttl_ms": 86_400_000});
    client.post("/v1/reservations", &body).await
}

/// Reserves until the node is gone. Gives the acknowledged ids by `request_id`, and the request left unanswered.
async fn reserve_until_killed(client: Client, name: String) -> (Vec<(String, Value)>, String) {
    let mut acknowledged = Vec::new();
    loop {
        let request_id = format!("{name}-{}", acknowledged.len());
        match reserve(&client, "tokens", "acme", &request_id).await {
            Reply { status: 0, .. } => return (acknowledged, request_id),
            reply => acknowledged.push((request_id, reply.expect(201)["id"].take())),
        }
    }
}

/// Gives the number of reservations made.
pub async fn kill(rounds: usize) -> anyhow::Result<usize> {
    let (cluster, mut random) = (Cluster::three(LIMITS).await, fastrand::Rng::with_seed(1));
    let mut made = BTreeMap::new();
    for round in 0..rounds {
        let node = &cluster[round % 3];
        let clients = (0..8).map(|client| reserve_until_killed(node.http.clone(), format!("{round}-{client}")));
        let clients: JoinSet<_> = clients.collect();
        tokio::time::sleep(Duration::from_millis(random.u64(50..300))).await;
        node.kill();
        let outcomes = clients.join_all().await;
        node.start().await;
        for (acknowledged, unanswered) in outcomes {
            // The last before the kill is the likeliest to have been lost.
            if let Some((request_id, id)) = acknowledged.last() {
                let again = reserve(&node.http, "tokens", "acme", request_id).await.expect(201);
                ensure!(again["id"] == *id, "round {round}: {request_id} was {id}, and is now {again}");
            }
            let id = reserve(&node.http, "tokens", "acme", &unanswered).await.expect(201)["id"].take();
            made.extend(acknowledged.into_iter().chain([(unanswered, id)]));
        }
    }
    let (mut listed, mut cursor) = (BTreeMap::new(), Some("0".repeat(32)));
    while let Some(from) = &cursor {
        let path = format!("/v1/reservations?count=1000&cursor={from}");
        let whole = async || Some(cluster[0].http.get(&path).await.body).filter(|page| page["complete"] == true);
        let page = eventually("every node lists its reservations", whole).await;
        for reservation in page["reservations"].as_array().context("a page has reservations")? {
            let request_id = reservation["request_id"].as_str().unwrap_or_default().to_owned();
            ensure!(listed.insert(request_id, reservation["id"].clone()).is_none(), "{reservation} was made twice");
        }
        cursor = page["next"].as_str().map(str::to_owned);
    }
    ensure!(listed == made, "{} reservations were acknowledged, and {} are there", made.len(), listed.len());
    let mut used = 0;
    for node in &cluster.nodes {
        let ledger = node.admin.get("/debug/ledger?limit=tokens&key=acme").await.expect(200);
        used += ledger["shares"][0]["used"].as_u64().context("the ledger shows what is used")?;
    }
    ensure!(used == made.len() as u64, "{} reservations of 1 have used {used}", made.len());
    Ok(made.len())
}

/// Gives the number of answers seen. Requests go one at a time, so a sync between one's arrival and its
/// answer that follows a write of its id is its own.
async fn syncs() -> anyhow::Result<usize> {
    const REQUESTS: usize = 50;
    let cluster = Cluster::one(LIMITS).await;
    let (node, trace) = (&cluster[0], cluster.directory.path().join("trace"));
    node.stop().await;
    let mut strace = Command::new("strace");
    // With -D the node is this process's own child, and strace ends when it does.
    strace.args(["-D", "-f", "-s", "1000000", "-e", "trace=write,writev,pwrite64,sendto,fsync,fdatasync", "-o"]);
    let mut traced = Child::spawn(strace.arg(&trace).arg(binary()).args(node.arguments()), &node.directory.join("log"));
    until("the traced node is ready", async || node.is_ready().await).await;
    for number in 0..REQUESTS {
        reserve(&node.http, "tokens", "acme", &format!("traced-{number}")).await.expect(201);
    }
    traced.signal(Signal::TERM);
    eventually("the traced node exits", async || traced.exit_status()).await;
    let (mut answers, mut is_written, mut is_synced) = (0, false, false);
    for line in String::from_utf8_lossy(&std::fs::read(&trace)?).lines() {
        if line.contains("HTTP/1.1 201") {
            ensure!(is_synced, "answer {answers} was sent with no sync before it");
            (answers, is_written, is_synced) = (answers + 1, false, false);
        } else if line.contains("write") && !line.contains("HTTP/1.1") {
            is_written |= line.contains("pwrite64(") || line.len() > 200;
        } else if line.contains("sync") && line.ends_with("= 0") {
            is_synced |= is_written;
        }
    }
    ensure!(answers == REQUESTS, "the trace shows {answers} answers of {REQUESTS}");
    Ok(answers)
}

/// Latencies of reservations that are sent one at a time, 5 ms apart.
async fn quiet_latencies(client: &Client, name: &str, length: Duration) -> Vec<Duration> {
    let (began, mut latencies) = (Instant::now(), Vec::new());
    while began.elapsed() < length {
        let sent = Instant::now();
        reserve(client, "tokens", "quiet", &format!("{name}-{}", latencies.len())).await.expect(201);
        latencies.push(sent.elapsed());
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    latencies
}

/// Runs on a thread of its own, so that the quiet client does not queue behind it here. Gives the answers it got.
#[tokio::main(flavor = "current_thread")]
async fn flood(client: Client, round: usize, connections: usize, is_over: Arc<AtomicBool>) -> u64 {
    let mut senders = JoinSet::new();
    for (connection, resource) in (0..connections).flat_map(|number| [(number, "tokens"), (number, "jobs")]) {
        let (client, is_over) = (client.clone(), is_over.clone());
        senders.spawn(async move {
            let mut answers = 0;
            while !is_over.load(Ordering::Relaxed) {
                let reply =
                    reserve(&client, resource, "hot", &format!("{round}-{resource}-{connection}-{answers}")).await;
                assert!(matches!(reply.status, 201 | 429), "{}", reply.text);
                answers += 1;
            }
            answers
        });
    }
    senders.join_all().await.into_iter().sum()
}

/// Idle and flooded rounds alternate, so that a change in the machine's load falls on both. The flood is made on this
/// machine and takes its cores, so a node that is not flooded is timed at the same moments, to show what that costs.
async fn fairness(connections: usize, length: Duration) {
    const ROUNDS: usize = 5;
    const WARM_UP: Duration = Duration::from_millis(500);
    let (cluster, bystander) = tokio::join!(Cluster::one(LIMITS), Cluster::one(LIMITS));
    let (client, mut latencies, mut answers) = (&cluster[0].http, <[Vec<Duration>; 3]>::default(), 0);
    for round in 0..ROUNDS {
        latencies[0].extend(quiet_latencies(client, &format!("idle-{round}"), length).await);
        let (hot, is_over) = (Client::new(client.address), Arc::new(AtomicBool::new(false)));
        let stop = is_over.clone();
        let flooding = std::thread::spawn(move || flood(hot, round, connections, is_over));
        tokio::time::sleep(WARM_UP).await;
        let name = &format!("flooded-{round}");
        let (flooded, beside) =
            tokio::join!(quiet_latencies(client, name, length), quiet_latencies(&bystander[0].http, name, length));
        latencies[1].extend(flooded);
        latencies[2].extend(beside);
        stop.store(true, Ordering::Relaxed);
        answers += flooding.join().expect("the flood met an unexpected answer");
        tokio::time::sleep(WARM_UP).await;
    }
    let [idle, flooded, beside] = latencies.map(|mut latencies| {
        latencies.sort_unstable();
        [50, 99].map(|percent| latencies[latencies.len() * percent / 100])
    });
    for (name, [median, p99]) in [("idle", idle), ("flooded", flooded), ("an idle node beside it", beside)] {
        println!("{name}: p50 {median:.2?}, p99 {p99:.2?}");
    }
    let rate = answers as f64 / ((length + WARM_UP) * ROUNDS as u32).as_secs_f64();
    let [of_idle, of_beside] = [idle, beside].map(|[_, p99]| flooded[1].div_duration_f64(p99));
    println!("p99 is {of_idle:.2} times its idle value, and {of_beside:.2} times that of the node beside it");
    println!("the flood got {rate:.0} answers a second");
}
