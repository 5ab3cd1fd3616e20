//! `compare` and `traffic`.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use quotamesh_protocol::Span;
use quotamesh_protocol::catalog::LimitsFile;
use quotamesh_protocol::catalog::notation::{parse_span, span_text};
use quotamesh_protocol::limit::{DEFAULT_MAX_WAIT, Limit, OnPartition, Over, Quantity};
use quotamesh_protocol::request::MAX_WAIT;

use super::table;
use crate::compare::geography::{DEFAULT_ROUND_TRIPS, Geography};
use crate::compare::shapes::{Load, Spread, usual_limits};
use crate::compare::trace::{Replay, Trace, fitted_limits};
use crate::compare::{Score, Shape, chart, faults, traffic};

#[derive(clap::Args)]
pub(super) struct Compare {
    /// A limits file, whose rate limits are tried [default: 500/s with bursts of 500 and 6000, or one fitted to the trace]
    #[arg(long, value_name = "FILE")]
    limits: Option<PathBuf>,
    /// The regions, by the round trip between each pair
    #[arg(long, default_value = DEFAULT_ROUND_TRIPS, value_parser = Geography::parse)]
    round_trips: Geography,
    /// A CSV file of requests, and the regions that take them in turn; may be repeated [default: made-up load]
    #[arg(long, value_name = "FILE[@REGION,..]")]
    trace: Vec<String>,
    /// How long each of a trace's regions keeps its requests
    #[arg(long, default_value = "5m", value_parser = parse_positive_span, requires = "trace")]
    turn: Span,
    /// Play the traces this many times faster
    #[arg(long, default_value_t = 1.0, value_parser = parse_factor, requires = "trace")]
    speed: f64,
    /// The rate of a fitted limit, as a multiple of the traces' mean
    #[arg(long, default_value_t = 1.5, value_parser = parse_factor, requires = "trace", conflicts_with = "limits")]
    headroom: f64,
    /// The burst of a fitted limit, as a time at its rate
    #[arg(long, default_value = "12s", value_parser = parse_positive_span, requires = "trace", conflicts_with = "limits")]
    burst: Span,
    /// Also try the traces with other splits and speeds, and tighter limits
    #[arg(long, requires = "trace", conflicts_with = "limits")]
    variations: bool,
    /// Replaces every limit's max_wait
    #[arg(long, value_parser = parse_span)]
    max_wait: Option<Span>,
    /// Picks the made-up arrivals
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Print one line for each shape, with quotamesh's figures only
    #[arg(long)]
    brief: bool,
    /// Draw an SVG chart of each shape in this directory
    #[arg(long, value_name = "DIR")]
    charts: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct Traffic {
    /// How many quiet keys
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    keys: u32,
}

fn parse_factor(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|factor| (0.001..=1_000.0).contains(factor)).ok_or("expected 0.001 to 1000".to_owned())
}

fn parse_positive_span(text: &str) -> Result<Span, String> {
    Some(parse_span(text)?).filter(|span| *span > Span::ZERO).ok_or("it cannot be zero".to_owned())
}

fn figures(name: &str, score: &Score) -> Vec<String> {
    let percent = |share: f64| format!("{:.2}%", 100.0 * share);
    let overshoot = if score.overshoot > 0.0 { percent(score.overshoot.max(0.000_1)) } else { "0".to_owned() };
    vec![
        name.to_owned(),
        percent(score.served),
        overshoot,
        percent(score.local),
        format!("{:.0}", score.bytes_per_second),
    ]
}

impl Compare {
    pub fn run(&self, out: &mut dyn Write) -> anyhow::Result<()> {
        ensure!(self.max_wait <= Some(MAX_WAIT), "--max-wait is at most {}", span_text(MAX_WAIT));
        let limits =
            self.limits.as_ref().map(|path| read_limits(path).with_context(|| format!("{path:?}"))).transpose()?;
        let headings = |first| [first, "served", "worst overshoot", "decided locally", "bytes/s"];
        let (mut brief, mut count) = (Vec::new(), 0);
        let mut report = |mut shape: Shape| -> anyhow::Result<()> {
            shape.limits.iter_mut().for_each(|limit| limit.max_wait = self.max_wait.unwrap_or(limit.max_wait));
            let wait = shape.limits.iter().map(|limit| limit.max_wait).max().filter(|wait| *wait > Span::ZERO);
            shape.name += &wait.map_or(", no waiting".to_owned(), |wait| format!(", waiting {}", span_text(wait)));
            let scores = shape.scores()?;
            if self.brief {
                brief.extend(scores.last().map(|score| figures(&shape.name, score)));
            } else {
                writeln!(out, "{} ({} requests)\n", shape.name, shape.arrivals.len())?;
                table(
                    out,
                    &headings("design"),
                    &scores.iter().map(|score| figures(score.design, score)).collect::<Vec<_>>(),
                )?;
                writeln!(out)?;
            }
            count += 1;
            let Some(directory) = &self.charts else { return Ok(()) };
            let words = shape.name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
            let path = directory.join(format!("{count}-{:.100}.svg", words.collect::<Vec<_>>().join("-")));
            fs::create_dir_all(directory)
                .and_then(|()| fs::write(&path, chart::draw(&shape, &scores)))
                .with_context(|| format!("{path:?}"))
        };
        if self.trace.is_empty() {
            for limit in limits.unwrap_or_else(usual_limits) {
                let Quantity::Rate(rate) = limit.quantity else { continue };
                Load::usual(rate)
                    .iter()
                    .try_for_each(|load| report(load.shape(&limit, &self.round_trips, self.seed)))?;
            }
        } else {
            self.replay_traces(limits, &mut report)?;
        }
        if self.brief {
            table(out, &headings("shape"), &brief)?;
        }
        Ok(())
    }

    fn read_trace(&self, argument: &str, resource: &str) -> anyhow::Result<Trace> {
        let whole = (argument, "");
        let (path, regions) =
            if fs::exists(argument).unwrap_or(false) { whole } else { argument.rsplit_once('@').unwrap_or(whole) };
        let mut trace = Trace::read(fs::File::open(path)?, resource, &self.round_trips)?;
        let regions = regions.split(',').filter(|region| !region.is_empty());
        trace.places = regions.map(|region| self.round_trips.place_of(region)).collect::<Result<_, _>>()?;
        Ok(trace)
    }

    fn replay_traces(
        &self,
        limits: Option<Vec<Limit>>,
        report: &mut dyn FnMut(Shape) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let resource = limits.as_ref().map_or("tokens", |limits| &limits[0].resource);
        let read = |argument: &String| self.read_trace(argument, resource).with_context(|| format!("{argument:?}"));
        let traces = self.trace.iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
        let mut try_one = |spread: Option<Spread>, speed: f64, headroom: f64, max_wait: Span| {
            let (geography, replay) =
                (self.round_trips.clone(), Replay { turn: self.turn, spread, speed, seed: self.seed });
            let split = spread.map_or("as given".to_owned(), |spread| spread.to_string());
            let (name, arrivals) = (format!("trace {split}, speed x{speed}"), replay.arrivals(&traces, &geography)?);
            let mut shape = Shape { name, limits: limits.clone().unwrap_or_default(), geography, arrivals };
            if limits.is_none() {
                let fitted = fitted_limits(&shape, headroom, self.burst)?;
                shape.limits = fitted.into_iter().map(|limit| Limit { max_wait, ..limit }).collect();
                shape.name += &format!(", limit {headroom} x mean");
            }
            report(shape)
        };
        if limits.is_none() && self.max_wait.is_none() {
            try_one(None, self.speed, self.headroom, Span::ZERO)?;
        }
        try_one(None, self.speed, self.headroom, DEFAULT_MAX_WAIT)?;
        let spreads = [None, Some(Spread::Even), Some(Spread::Skewed), Some(Spread::Jumping(Span::from_secs(30)))];
        for spread in spreads.into_iter().filter(|_| self.variations) {
            for (speed, headroom) in [(1.0, 1.2), (1.0, 1.0), (5.0, 1.2), (20.0, 1.0)] {
                try_one(spread, speed, headroom, DEFAULT_MAX_WAIT)?;
            }
        }
        Ok(())
    }
}

/// The file's rate limits, each made to refuse what it does not cover, as the rivals do.
fn read_limits(path: &PathBuf) -> anyhow::Result<Vec<Limit>> {
    let mut limits = LimitsFile::parse(&fs::read_to_string(path)?)?.limits;
    for other in limits.extract_if(.., |limit| !matches!(limit.quantity, Quantity::Rate(rate) if rate.count > 0)) {
        eprintln!("{:?} is left out: only rates above zero are compared", other.name);
    }
    ensure!(!limits.is_empty(), "it has no rate limit");
    Ok(limits
        .into_iter()
        .map(|limit| Limit { over: Over::Reject, charge_refused: false, home: None, ..limit })
        .collect())
}

impl Traffic {
    pub fn run(&self, out: &mut dyn Write) -> anyhow::Result<()> {
        let (idle, quiet) = (traffic::when_idle(3)?, traffic::with_quiet_keys(3, self.keys as usize)?);
        let seconds = traffic::DURATION.as_secs_f64();
        writeln!(
            out,
            "In {seconds} s, three nodes send {idle} bytes when idle, and {quiet} with {} quiet keys.\n",
            self.keys
        )?;
        let row = |nodes: usize| -> anyhow::Result<Vec<String>> {
            let bytes = [traffic::when_idle(nodes)? as f64, traffic::for_each_borrower(nodes)?];
            Ok([nodes.to_string()].into_iter().chain(bytes.map(|bytes| format!("{:.0}", bytes / seconds))).collect())
        };
        let rows = [3, 5, 7, 9].into_iter().map(row).collect::<anyhow::Result<Vec<_>>>()?;
        Ok(table(out, &["nodes", "idle, bytes/s", "each key that borrows, bytes/s"], &rows)?)
    }
}

pub(super) fn faults(out: &mut dyn Write) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for fault in faults::FAULTS {
        let mut row = vec![fault.name.to_owned()];
        for policy in [OnPartition::Keep, OnPartition::Stop] {
            let cost = fault.measure(policy).with_context(|| fault.name)?;
            let (wasted, recovery) = (cost.wasted.as_secs_f64(), cost.recovery.as_secs_f64());
            row.extend([
                format!("{:.0}%", 100.0 * cost.admitted),
                format!("{wasted:.1} s"),
                format!("{recovery:.1} s"),
            ]);
        }
        rows.push(row);
    }
    Ok(table(out, &["fault", "keep: admitted", "wasted", "recovery", "stop: admitted", "wasted", "recovery"], &rows)?)
}
