//! How much of what one central bucket would serve a healthy mesh serves.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use quotamesh_protocol::Span;
use quotamesh_protocol::catalog::notation::parse_span;
use quotamesh_protocol::limit::Limit;
use quotamesh_sim::compare::geography::Geography;
use quotamesh_sim::compare::shapes::Spread;
use quotamesh_sim::compare::trace::{self, Trace, fitted_limits};
use quotamesh_sim::compare::{Arrival, Shape};

use super::{Length, arrivals};
use crate::{Counter, Findings, admitted_centrally};

const SHARE_WANTED: f64 = 0.98;
/// Half of the shortest round trip: an answer this quick cannot have waited out an exchange with a peer.
const LOCAL: Duration = Duration::from_millis(35);
const TURN: Span = Span::from_secs(300);
const HEADROOM: f64 = 1.5;
const BURST_SECONDS: f64 = 12.0;

pub(super) async fn shifting(length: Length) -> Findings {
    let terms = length.pick("rate = '50/s'; burst = 50", "rate = '500/s'; burst = 500");
    let counter = Counter::parse("api", &format!("{terms}; max_wait = '0s'"));
    let load = arrivals(&counter, 0.9, Spread::Jumping(length.seconds(2, 10).into()), length.seconds(6, 60));
    against_central_bucket(length, &counter, &load).await
}

async fn against_central_bucket(length: Length, counter: &Counter, load: &[Arrival]) -> Findings {
    let cluster = length.cluster(&[counter], &[]).await;
    let lag = counter.play(&cluster.nodes, load).await;
    let (mut findings, samples) = (Findings::default(), counter.samples());
    findings.punctual(lag);
    let answered = samples.iter().filter(|sample| sample.status != 0).count();
    let quick = samples.iter().filter(|sample| sample.answered - sample.sent < LOCAL).count();
    let quick = 100.0 * quick as f64 / load.len() as f64;
    let text = format!("{answered} of {} requests answered, {quick:.1}% within {LOCAL:?}", load.len());
    findings.promise(answered == load.len(), text);
    let central = admitted_centrally(&samples, counter.bound());
    let share = counter.admitted() as f64 / central as f64;
    let text = format!("served {:.2}% of a central bucket's {central} (at least 98%)", 100.0 * share);
    findings.target(share >= SHARE_WANTED, text);
    findings.bound(&[counter], 0);
    findings
}

#[derive(clap::Args)]
pub struct Replay {
    /// A CSV file of requests (a time, and an amount or token counts) that arrive in the first region
    pub steady: PathBuf,
    /// One whose requests alternate between the other two regions, every five minutes of the trace
    pub alternating: PathBuf,
    /// Play the traces this many times faster, under a limit that much higher. Round trips stay as they are
    #[arg(long, default_value_t = 1.0)]
    pub speed: f64,
    /// The limit's max_wait
    #[arg(long, default_value = "500ms", value_parser = parse_span)]
    pub max_wait: Span,
}

impl Replay {
    /// The limit is 1.5 times the traces' mean rate, with a burst of 12 seconds of the traces at that rate.
    pub async fn run(&self, length: Length) -> anyhow::Result<Findings> {
        ensure!((0.1..=1_000.0).contains(&self.speed), "--speed is between 0.1 and 1000");
        let (geography, mut traces) = (Geography::default(), Vec::new());
        for (path, places) in [(&self.steady, vec![0]), (&self.alternating, vec![1, 2])] {
            let read = || Trace::read(std::fs::File::open(path)?, "tokens", &geography);
            let mut trace = read().with_context(|| format!("cannot read {}", path.display()))?;
            trace.places = places;
            traces.push(trace);
        }
        let replay = trace::Replay { turn: TURN, spread: None, speed: self.speed, seed: 0 };
        let arrivals = replay.arrivals(&traces, &geography)?;
        let shape = Shape { name: String::new(), limits: Vec::new(), geography, arrivals };
        let burst = Duration::from_secs_f64(BURST_SECONDS / self.speed);
        let [limit] = &fitted_limits(&shape, HEADROOM, burst.into())?[..] else {
            anyhow::bail!("the traces name more than one resource");
        };
        let counter = Counter::new(Limit { max_wait: self.max_wait, ..limit.clone() });
        let (bound, seconds) = (counter.bound(), shape.duration().as_secs_f64());
        println!("{seconds:.0} s under {:.0} tokens a second, with a burst of {}", bound.per_second, bound.burst);
        Ok(against_central_bucket(length, &counter, &shape.arrivals).await)
    }
}
