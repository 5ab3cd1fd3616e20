//! `fuzz` and `replay`.

use std::cell::Cell;
use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::time::Instant;

use anyhow::ensure;
use clap::builder::PossibleValuesParser;
use quotamesh_protocol::{Span, Time};

use crate::fuzz::{self, Options, WORKLOADS};
use crate::garble::{TARGETS, Tally};

thread_local! {
    static RUNNING: Cell<Option<u64>> = const { Cell::new(None) };
}

#[derive(clap::Args)]
pub(super) struct Seeds {
    /// The seeds to run, from A up to but not including B
    #[arg(long, value_name = "A..B", default_value = "0..300", value_parser = parse_range)]
    pub seeds: Range<u64>,
    /// Threads [default: one for each core]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1_024))]
    jobs: Option<u16>,
}

#[derive(clap::Args)]
struct Choice {
    /// Run this workload alone in every seed, instead of those that the seed draws
    #[arg(long, value_parser = PossibleValuesParser::new(WORKLOADS.iter().map(|(name, ..)| *name)))]
    workload: Option<String>,
}

#[derive(clap::Args)]
pub(super) struct Fuzz {
    #[command(flatten)]
    seeds: Seeds,
    #[command(flatten)]
    choice: Choice,
    /// Stop after this many seeds have failed
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    max_failures: u64,
}

#[derive(clap::Args)]
pub(super) struct Replay {
    seed: u64,
    #[command(flatten)]
    choice: Choice,
}

#[derive(clap::Args)]
pub(super) struct Garble {
    #[command(flatten)]
    seeds: Seeds,
    /// Try only this decoder or parser
    #[arg(long, value_parser = PossibleValuesParser::new(TARGETS.iter().map(|(name, _)| *name)))]
    target: Option<String>,
}

fn parse_range(text: &str) -> Result<Range<u64>, String> {
    let ends = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    ends.filter(|range| !range.is_empty()).ok_or_else(|| "expected a range such as 0..1000".to_owned())
}

impl Seeds {
    /// Hands each seed's result to `collect`, in the order in which they finish, until it gives false.
    pub fn run_each<T: Send>(
        &self,
        run: impl Fn(u64) -> T + Sync,
        mut collect: impl FnMut(u64, T) -> anyhow::Result<bool>,
    ) -> anyhow::Result<()> {
        // A release build ends the process at a panic, so the seed must be told on the way out.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            RUNNING.get().inspect(|seed| eprintln!("seed {seed} panics"));
            report(panic);
        }));
        let jobs = self.jobs.map_or_else(|| std::thread::available_parallelism().map_or(1, usize::from), usize::from);
        let next = AtomicU64::new(self.seeds.start);
        let claim = || {
            next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |seed| (seed < self.seeds.end).then(|| seed + 1))
        };
        std::thread::scope(|scope| {
            let (sender, results) = mpsc::sync_channel(1_024);
            for sender in std::iter::repeat_n(sender, jobs) {
                let (run, claim) = (&run, &claim);
                scope.spawn(move || {
                    while let Ok(seed) = claim() {
                        RUNNING.set(Some(seed));
                        if sender.send((seed, run(seed))).is_err() {
                            break;
                        }
                    }
                });
            }
            for (seed, result) in results {
                if !collect(seed, result)? {
                    break;
                }
            }
            Ok(())
        })
    }
}

impl Fuzz {
    pub fn run(&self, out: &mut dyn Write) -> anyhow::Result<()> {
        let (options, began) = (Options { only: self.choice.workload.as_deref(), trace: false }, Instant::now());
        let (mut recoveries, mut failed, mut simulated) = (Vec::new(), 0, Span::ZERO);
        self.seeds.run_each(
            |seed| fuzz::run(seed, options),
            |seed, outcome| {
                simulated = simulated + outcome.simulated;
                match outcome.result {
                    Ok(recovery) => recoveries.push((recovery, seed)),
                    Err(failure) => {
                        failed += 1;
                        writeln!(out, "seed {seed} fails {failure}")?;
                    }
                }
                Ok(failed < self.max_failures)
            },
        )?;
        let (passed, seconds) = (recoveries.len() as u64, began.elapsed().as_secs_f64());
        let (speed, hours) = ((passed + failed) as f64 / seconds, simulated.as_secs_f64() / 3_600.0);
        writeln!(
            out,
            "{passed} seeds passed and {failed} failed: {hours:.1} simulated hours in {seconds:.1} s, {speed:.0} seeds a second"
        )?;
        recoveries.sort_unstable();
        if let Some((longest, seed)) = recoveries.last() {
            let [median, most] = [50, 99].map(|percent| recoveries[recoveries.len() * percent / 100].0.as_secs_f64());
            writeln!(
                out,
                "recovery took {median} s at the median, {most} s at the 99th percentile, and at most {} s (seed {seed})",
                longest.as_secs_f64()
            )?;
        }
        let flag = options.only.map(|name| format!(" --workload {name}")).unwrap_or_default();
        ensure!(failed == 0, "a promise was broken; `quotamesh-sim replay SEED{flag}` shows how");
        Ok(())
    }
}

impl Replay {
    pub fn run(&self, out: &mut dyn Write) -> anyhow::Result<()> {
        let outcome = fuzz::run(self.seed, Options { only: self.choice.workload.as_deref(), trace: true });
        // A record is judged when the run ends, so the failure may be well before that.
        let end = outcome.result.as_ref().map_or_else(|failure| failure.at, |_| Time(u64::MAX));
        for (at, line) in outcome.trace.iter().take_while(|(at, _)| *at <= end) {
            writeln!(out, "{:10.6} {line}", Span(at.0).as_secs_f64())?;
        }
        if let Ok(recovery) = outcome.result {
            writeln!(out, "seed {} passes, and recovers in {} s", self.seed, recovery.as_secs_f64())?;
        }
        out.flush()?;
        Ok(outcome.result.map(drop)?)
    }
}

impl Garble {
    /// A failure is a panic, which names its seed.
    pub fn run(&self, out: &mut dyn Write) -> anyhow::Result<()> {
        for (name, target) in TARGETS.iter().filter(|(name, _)| self.target.as_ref().is_none_or(|only| only == name)) {
            write!(out, "{name}: ")?;
            out.flush()?;
            let mut total = Tally::default();
            self.seeds.run_each(target, |_, tally| {
                total = Tally { tried: total.tried + tally.tried, accepted: total.accepted + tally.accepted };
                Ok(true)
            })?;
            writeln!(out, "{} inputs, of which {} were accepted, and no panic", total.tried, total.accepted)?;
        }
        Ok(())
    }
}
