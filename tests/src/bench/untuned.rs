//! What nobody tuned, at its usual size and at ten times that, to find whatever grows faster than its work.

use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::ValueEnum;
use quotamesh::cli::output;
use quotamesh_protocol::Span;
use quotamesh_protocol::catalog::notation::parse_span;
use serde_json::Value;

use super::cases::{CONNECTIONS, KEYS, cost, per_minute};
use super::cores::Cores;
use super::driver::{Pace, Work};
use super::parse_scale;
use super::servers::mesh;
use super::wire::{ID, KEY, Keys, Template, check};
use crate::footprint::memory_bytes;
use crate::metering::complete_usage;
use crate::{Client, Cluster, Plan, Process, limit_text};

/// A figure that grows this much faster than its work is marked.
const SUSPECT: f64 = 2.0;

#[derive(clap::Args)]
pub struct Untuned {
    /// Which to run [default: all]
    names: Vec<Experiment>,
    /// How long each load lasts
    #[arg(long, default_value = "2s", value_parser = parse_span)]
    duration: Span,
    /// Multiplies the numbers of keys, reservations and limits with patterns
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    scale: f64,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Experiment {
    /// Every check is refused, over 100,000 keys
    Refusals,
    /// One key, from 50 connections
    HotKey,
    /// Each check matches five limits
    Matching,
    /// Each check matches one of 1,000 limits with patterns
    Patterns,
    /// A key of 400 bytes
    LongLabels,
    /// 100,000 keys borrow at once
    Borrowing,
    /// 100,000 open reservations, and so a million; a node refuses more than about three million
    Reservations,
    /// With 100,000 budgets in use: queries, ledger pages, commands, start-up, and a node that joins
    Stored,
}

/// A figure's name and value, and how many times as much work it stands for at ten times the size.
type Figure = (String, f64, f64);

fn flat(name: impl ToString, value: f64) -> Figure {
    (name.to_string(), value, 1.0)
}

fn linear(name: impl ToString, value: f64) -> Figure {
    (name.to_string(), value, 10.0)
}

async fn milliseconds(work: impl Future) -> f64 {
    let began = Instant::now();
    work.await;
    began.elapsed().as_secs_f64() * 1e3
}

/// The quickest of a few, so that a sync that happens to be under way does not count.
async fn query(client: &Client, path: &str) -> f64 {
    let mut quickest = f64::MAX;
    for _ in 0..3 {
        quickest = quickest.min(milliseconds(async { client.get(path).await.expect(200) }).await);
    }
    quickest
}

async fn restarts(node: &Process) -> [Figure; 3] {
    let (stop, start) = (milliseconds(node.stop()).await, milliseconds(node.start()).await);
    node.kill();
    let recovery = milliseconds(node.start()).await;
    [linear("ms to stop", stop), linear("ms to start", start), linear("ms to start after kill -9", recovery)]
}

struct Lab {
    cores: Cores,
    duration: Duration,
}

impl Lab {
    async fn alone(&self, limits: &str) -> anyhow::Result<Cluster> {
        mesh(self.cores, Plan { nodes: 1, limits, ..Plan::default() }).await
    }

    async fn cpu_of(&self, limits: &str, body: &Value, keys: u64, connections: usize) -> anyhow::Result<f64> {
        let cluster = self.alone(limits).await?;
        let work = Work::new(Template::post("/v1/check", body), Keys::Among(keys), connections);
        let load = |duration| work.drive(cluster[0].http.address, Pace::Closed, duration);
        load(self.duration / 2).await?;
        let (cpu, tally) = cost(cluster[0].id()?, load(self.duration)).await?;
        tally.all_admitted().map(|_| cpu)
    }

    async fn run(&self, experiment: Experiment, size: u64) -> anyhow::Result<Vec<Figure>> {
        const EACH: &str = "µs of CPU a check";
        let mut body = check("api", 1);
        let on_api = |number, terms: &str| {
            format!("[[limit]]\nname = 'l{number}'\nresource = 'api'\nper = ['tenant']\nrate = '60/min'\n{terms}\n")
        };
        Ok(match experiment {
            Experiment::Refusals => vec![flat(EACH, self.refusals(size).await?)],
            Experiment::HotKey => vec![flat(EACH, self.cpu_of(&per_minute(1 << 30), &body, 1, size as usize).await?)],
            Experiment::Matching => {
                let limits: String = (0..size).map(|number| on_api(number, "")).collect();
                vec![linear(EACH, self.cpu_of(&limits, &body, KEYS, CONNECTIONS).await?)]
            }
            Experiment::Patterns => {
                let limit = |number| on_api(number, &format!("when = {{ path = '/api/{number}/*' }}"));
                body["labels"]["path"] = format!("/api/{}/orders", size / 2).into();
                vec![flat(
                    EACH,
                    self.cpu_of(&(0..size).map(limit).collect::<String>(), &body, KEYS, CONNECTIONS).await?,
                )]
            }
            Experiment::LongLabels => {
                body["labels"]["tenant"] = format!("{KEY:x>width$}", width = size as usize).into();
                vec![linear(EACH, self.cpu_of(&per_minute(60), &body, KEYS, CONNECTIONS).await?)]
            }
            Experiment::Borrowing => self.borrowing(size).await?,
            Experiment::Reservations => self.reservations(size).await?,
            Experiment::Stored => self.stored(size).await?,
        })
    }

    async fn refusals(&self, keys: u64) -> anyhow::Result<f64> {
        let cluster = self.alone(&per_minute(60)).await?;
        let (address, everything) = (cluster[0].http.address, check("api", 60));
        Work::new(Template::batch(&everything, 100), Keys::Each(0..keys), 4).pass(address).await?;
        let work = Work::new(Template::post("/v1/check", &everything), Keys::Among(keys), CONNECTIONS);
        let (cpu, tally) = cost(cluster[0].id()?, work.drive(address, Pace::Closed, self.duration)).await?;
        ensure!(tally.refusals == tally.decisions, "some checks were admitted");
        Ok(cpu)
    }

    async fn borrowing(&self, keys: u64) -> anyhow::Result<Vec<Figure>> {
        let limits = limit_text("api", "rate = '60/min'; max_wait = '30s'");
        let cluster = mesh(self.cores, Plan { limits: &limits, distant: true, ..Plan::default() }).await?;
        let (pid, connections) = (cluster[0].id()?, keys.div_ceil(1_000).min(100) as usize);
        let empty = memory_bytes(pid, "VmHWM")? as f64;
        let work = Work::new(Template::batch(&check("api", 50), 1_000), Keys::Each(0..keys), connections);
        let (cpu, tally) = cost(pid, work.pass(cluster[0].http.address)).await?;
        Ok(vec![
            flat("µs of the borrower's CPU a key", cpu),
            linear("ms until all are answered", tally.elapsed.as_secs_f64() * 1e3),
            flat("% refused", 100.0 * tally.refusals as f64 / tally.decisions as f64),
            flat("bytes a key at the peak", (memory_bytes(pid, "VmHWM")? as f64 - empty) / tally.decisions as f64),
        ])
    }

    async fn reservations(&self, count: u64) -> anyhow::Result<Vec<Figure>> {
        let cluster = self.alone(&limit_text("api", "concurrent = 10")).await?;
        let (node, pid, mut body) = (&cluster[0], cluster[0].id()?, check("api", 1));
        let empty = memory_bytes(pid, "VmRSS")? as f64;
        (body["request_id"], body["ttl_ms"]) = (ID.into(), 3_600_000.into());
        let work = Work::new(Template::post("/v1/reservations", &body), Keys::Each(0..count), 256);
        let (cpu, tally) = cost(pid, work.pass(node.http.address)).await?;
        tally.all_admitted()?;
        let mut figures = vec![
            flat("µs of CPU each", cpu),
            flat("bytes each", (memory_bytes(pid, "VmRSS")? as f64 - empty) / count as f64),
            flat("ms to list a page", query(&node.http, "/v1/reservations").await),
        ];
        figures.extend(restarts(node).await);
        Ok(figures)
    }

    async fn stored(&self, keys: u64) -> anyhow::Result<Vec<Figure>> {
        let mut cluster = self.alone(&limit_text("tokens", "budget = '1000/month'")).await?;
        let (node, tenant) = (cluster[0].clone(), format!("{:016x}", keys / 2));
        let work = Work::new(Template::batch(&check("tokens", 7), 100), Keys::Each(0..keys), 16);
        let (cpu, tally) = cost(node.id()?, work.pass(node.http.address)).await?;
        let total = 7 * tally.all_admitted()?.decisions;
        let counted = async |node: &Process| {
            crate::until("all usage is counted", async || complete_usage(node, "").await["total"] == total).await;
        };
        let usage = async |filter: &str| query(&node.http, &format!("/v1/usage?resource=tokens{filter}")).await;
        let mut figures = vec![
            flat("µs of CPU a check", cpu),
            linear("ms until it is all counted", milliseconds(counted(&node)).await),
            linear("ms for the total usage", usage("").await),
            flat("ms for one tenant's usage", usage(&format!("&where=tenant:{tenant}")).await),
            flat("ms for a ledger page", query(&node.admin, "/debug/ledger").await),
            flat("ms for one key's ledger", query(&node.admin, &format!("/debug/ledger?key={tenant}")).await),
        ];
        let file = node.directory.join("limits.toml").display().to_string();
        let backup = node.directory.join("backup").display().to_string();
        for (command, growth) in COMMANDS {
            let words = command.split(' ').map(|word| word.replace("FILE", &file).replace("BACKUP", &backup));
            let words: Vec<_> = words.map(|word| word.replace("KEY", &tenant)).collect();
            let words: Vec<_> = words.iter().map(String::as_str).collect();
            let time = milliseconds(async { node.cli(&words).await.ok() }).await;
            figures.push((format!("ms for `{command}`"), time, growth));
        }
        figures.extend(restarts(&node).await);
        let join = async {
            let joined = cluster.grow().await;
            cluster.settled(2).await;
            counted(&joined).await;
        };
        figures.push(linear("ms for a new node to catch up", milliseconds(join).await));
        Ok(figures)
    }
}

/// Each command that talks to a node, and how much more it has to read when the node holds ten times as much.
const COMMANDS: [(&str, f64); 15] = [
    ("status", 1.0),
    ("ledger", 1.0),
    ("explain tokens tenant=KEY", 1.0),
    ("member list", 1.0),
    ("limits show", 1.0),
    ("limits history", 1.0),
    ("limits diff FILE", 10.0),
    ("limits apply FILE", 10.0),
    ("usage --resource tokens", 10.0),
    ("statements", 1.0),
    ("alerts", 1.0),
    ("audit", 1.0),
    ("reconcile", 10.0),
    ("export", 10.0),
    ("backup BACKUP", 10.0),
];

impl Untuned {
    fn usual_size(&self, experiment: Experiment) -> u64 {
        let scaled = |size: f64| (size * self.scale) as u64;
        match experiment {
            Experiment::HotKey => 50,
            Experiment::Matching => 5,
            Experiment::LongLabels => 400,
            Experiment::Patterns => scaled(1e3),
            Experiment::Refusals | Experiment::Borrowing | Experiment::Reservations | Experiment::Stored => scaled(1e5),
        }
    }

    pub async fn execute(self) -> anyhow::Result<()> {
        let (lab, mut failures) = (Lab { cores: Cores::claim()?, duration: self.duration.into() }, 0);
        for &experiment in if self.names.is_empty() { Experiment::value_variants() } else { &self.names } {
            let size = self.usual_size(experiment);
            let both = async { anyhow::Ok((lab.run(experiment, size).await?, lab.run(experiment, 10 * size).await?)) };
            let value = experiment.to_possible_value().expect("no experiment is hidden");
            match both.await {
                Ok((usual, large)) => print(value.get_name(), size, &usual, &large)?,
                Err(error) => {
                    failures += 1;
                    println!("FAILED {}: {error:#}\n", value.get_name());
                }
            }
        }
        ensure!(failures == 0, "{failures} experiments failed");
        Ok(())
    }
}

fn print(name: &str, size: u64, usual: &[Figure], large: &[Figure]) -> anyhow::Result<()> {
    let row = |((name, usual, work), (_, large, _)): (&Figure, &Figure)| {
        let mark = if *large > SUSPECT * work * usual { "faster than its work" } else { "" };
        let growth = if *usual > 0.0 { format!("{:.1}x", large / usual) } else { "-".to_owned() };
        vec![name.clone(), format!("{usual:.1}"), format!("{large:.1}"), growth, mark.to_owned()]
    };
    let headings = [name, &format!("at {size}"), &format!("at {}", 10 * size), "growth", ""];
    output::table(&headings, usual.iter().zip(large).map(row))?;
    output::line("")
}
