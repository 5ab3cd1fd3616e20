//! quotamesh beside its peers and the do-nothing floors, in one run. `docs/performance.md` gives the method.

mod cases;
mod cores;
mod driver;
mod floors;
mod in_process;
mod many_keys;
mod report;
mod servers;
mod soak;
mod untuned;
mod wire;

use std::path::PathBuf;

use anyhow::Context;
use clap::ValueEnum;
pub use floors::Floor;
use quotamesh_protocol::Span;
use quotamesh_protocol::catalog::notation::parse_span;
pub use soak::Soak;
pub use untuned::Untuned;

use self::cases::Case;
use self::cores::Cores;
use self::report::{Figures, Group};
use self::servers::Missing;
use crate::Findings;

#[derive(clap::Args)]
pub struct Bench {
    /// Which to run [default: all]
    rows: Vec<Row>,
    /// How long each server is saturated. Warming it up and timing its latency take as long again
    #[arg(long, default_value = "2s", value_parser = parse_span)]
    duration: Span,
    /// How often a row's servers are measured, in turn. Each one's median round is shown
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Multiplies the one and the ten million keys of in-process, memory and tail
    #[arg(long, default_value_t = 1.0, value_parser = parse_scale)]
    scale: f64,
    /// Draw an SVG chart in this file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// A path, or a name on PATH. It is skipped if it is missing
    #[arg(long, default_value = "throttlecrab-server", value_name = "PROGRAM")]
    throttlecrab: PathBuf,
    /// Likewise
    #[arg(long, default_value = "redis-server", value_name = "PROGRAM")]
    redis: PathBuf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Row {
    /// POST /v1/check over 100,000 keys
    Check,
    /// Batches and pipelines
    Batch,
    /// Envoy's gRPC, by connections x streams
    Grpc,
    /// Forward authentication
    Auth,
    /// In process, a million keys
    InProcess,
    /// Synced to disk before the answer, 256 connections
    Durable,
    /// A node in a busy mesh
    Mesh,
    /// Memory for each live key
    Memory,
    /// p99.9 at half load, with ten million keys
    Tail,
}

/// What ours should be, beside another.
#[derive(Clone, Copy)]
enum Target {
    /// At most so many percent more CPU for each decision.
    Within(f64),
    /// At least so many times as many decisions for the same CPU.
    Cheaper(f64),
    /// At least so many times as many decisions a second.
    Faster(f64),
}

fn parse_scale(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|scale| (0.001..=10.0).contains(scale)).ok_or("expected 0.001 to 10".to_owned())
}

impl Row {
    fn comparisons(self) -> Vec<(Case, Case, Target)> {
        use Case::*;
        use Target::*;
        match self {
            Row::Check => {
                vec![
                    (Check, AxumFloor, Within(15.0)),
                    (Check, Throttlecrab, Cheaper(1.3)),
                    (Check, Redis, Cheaper(1.8)),
                ]
            }
            Row::Batch => vec![
                (Batch, Throttlecrab, Cheaper(10.0)),
                (Batch, ThrottlecrabPipelined, Cheaper(3.0)),
                (Batch, RedisPipelined, Cheaper(3.0)),
            ],
            Row::Grpc => {
                vec![(Grpc(4, 64), TonicFloor(4, 64), Within(20.0)), (Grpc(50, 1), TonicFloor(50, 1), Within(20.0))]
            }
            Row::Auth => vec![(Auth, Check, Within(0.0))],
            Row::Durable => vec![(Budget, RedisDurable, Faster(1.5)), (Reservation, RedisDurable, Faster(1.5))],
            Row::Mesh => vec![(BusyMesh, Check, Within(10.0))],
            Row::InProcess | Row::Memory | Row::Tail => Vec::new(),
        }
    }
}

impl Target {
    fn judge(self, ours: &Figures, other: &Figures, findings: &mut Findings) {
        let (cheaper, faster) = (other.cpu / ours.cpu, ours.per_second / other.per_second);
        let dearer = 100.0 * (1.0 / cheaper - 1.0);
        let (holds, figure) = match self {
            Target::Within(most) => (dearer <= most, format!("{dearer:+.0}% CPU (at most +{most}%)")),
            Target::Cheaper(least) => (cheaper >= least, format!("{cheaper:.2}x for the same CPU (at least {least}x)")),
            Target::Faster(least) => (faster >= least, format!("{faster:.2}x the throughput (at least {least}x)")),
        };
        findings.target(holds, format!("{} against {}: {figure}", ours.name, other.name));
    }
}

struct Run<'a> {
    bench: &'a Bench,
    cores: Cores,

    findings: Findings,
    failures: usize,
}

impl Run<'_> {
    /// One server's trouble does not end the run.
    fn survive<T>(&mut self, name: &str, outcome: anyhow::Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => eprintln!("measured {name}"),
            Err(error) if error.is::<Missing>() => println!("skipped {name}: {error}"),
            Err(error) => {
                self.failures += 1;
                println!("FAILED {name}: {error:#}");
            }
        }
        outcome.ok()
    }

    /// A machine's speed drifts, so the cases take turns. One that fails or is missing is left out.
    async fn in_turn(&mut self, cases: Vec<Case>) -> Vec<(Case, Figures)> {
        let mut rounds: Vec<(Case, Vec<Figures>)> = cases.into_iter().map(|case| (case, Vec::new())).collect();
        for round in 0..usize::from(self.bench.rounds) {
            for (case, figures) in rounds.iter_mut().filter(|(_, figures)| figures.len() == round) {
                let outcome = case.measure(self.bench, self.cores).await;
                figures.extend(self.survive(&case.name(), outcome));
            }
        }
        rounds.into_iter().filter_map(|(case, figures)| Some((case, median(figures)?))).collect()
    }

    async fn in_process(&mut self, keys: u64) -> anyhow::Result<Vec<Figures>> {
        let mut rounds: [Vec<Figures>; 3] = Default::default();
        for round in 0..usize::from(self.bench.rounds) {
            let ours = in_process::ours(self.cores, keys).await?;
            let is_there = rounds[2].len() == round;
            let governor = is_there.then(|| self.survive("governor", in_process::governor(self.cores, keys)));
            rounds.iter_mut().zip(ours.into_iter().chain(governor.flatten())).for_each(|(all, one)| all.push(one));
        }
        let group: Vec<Figures> = rounds.into_iter().filter_map(median).collect();
        if let Some(governor) = group.get(2) {
            Target::Faster(1.0).judge(&group[0], governor, &mut self.findings);
        }
        Target::Faster(1.7).judge(&group[1], &group[0], &mut self.findings);
        Ok(group)
    }

    async fn row(&mut self, row: Row) -> anyhow::Result<Vec<Figures>> {
        let (cores, million) = (self.cores, (1e6 * self.bench.scale) as u64);
        match row {
            Row::InProcess => return self.in_process(million).await,
            Row::Memory => {
                many_keys::memory(cores, million, true, &mut self.findings).await?;
                many_keys::memory(cores, 10 * million, false, &mut self.findings).await?;
            }
            Row::Tail => many_keys::tail(cores, 10 * million, self.bench.duration.into(), &mut self.findings).await?,
            _ => {}
        }
        let mut cases = Vec::new();
        for case in row.comparisons().into_iter().flat_map(|(ours, other, _)| [ours, other]) {
            cases.extend(Some(case).filter(|case| !cases.contains(case)));
        }
        let measured = self.in_turn(cases).await;
        let figures = |wanted| measured.iter().find(|(case, _)| *case == wanted).map(|(_, figures)| figures);
        for (ours, other, target) in row.comparisons() {
            if let (Some(ours), Some(other)) = (figures(ours), figures(other)) {
                target.judge(ours, other, &mut self.findings);
            }
        }
        Ok(measured.into_iter().map(|(_, figures)| figures).collect())
    }
}

/// The round whose throughput was in the middle.
fn median(mut rounds: Vec<Figures>) -> Option<Figures> {
    rounds.sort_by(|one, other| one.per_second.total_cmp(&other.per_second));
    let middle = rounds.len() / 2;
    rounds.into_iter().nth(middle)
}

impl Bench {
    /// A missed target is printed. Only a measurement that could not be taken is a failure.
    pub async fn execute(self) -> anyhow::Result<()> {
        anyhow::ensure!(self.duration >= Span::from_millis(100), "--duration is at least 100ms");
        if cfg!(debug_assertions) {
            println!("This is a debug build, so its figures mean nothing.");
        }

        let (mut run, mut groups) =
            (Run { bench: &self, cores: Cores::claim()?, findings: Findings::default(), failures: 0 }, vec![]);
        for row in if self.rows.is_empty() { Row::value_variants() } else { &self.rows } {
            let value = row.to_possible_value().expect("no row is hidden");
            let (title, outcome) = (value.get_help().cloned().unwrap_or_default().to_string(), run.row(*row).await);
            let figures = run.survive(&format!("the row {}", value.get_name()), outcome).unwrap_or_default();
            groups.push(Group { title, figures });
        }
        report::print_table(&groups)?;
        print!("\n{}", run.findings);
        if let Some(path) = &self.chart {
            std::fs::write(path, report::chart(&groups)).with_context(|| format!("cannot write {}", path.display()))?;
        }
        anyhow::ensure!(run.failures == 0, "{} measurements failed", run.failures);
        Ok(())
    }
}
