//! Recorded load: CSV files of requests, and the experiments made from them.

use std::io::Read;
use std::rc::Rc;

use anyhow::{Context, bail, ensure};
use fastrand::Rng;
use quotamesh_protocol::limit::{Limit, Quantity, Rate};
use quotamesh_protocol::units::MAX_AMOUNT;
use quotamesh_protocol::{Span, Time};

use super::geography::Geography;
use super::shapes::Spread;
use super::{Arrival, Shape};
use crate::world::Ask;

/// Every request of a trace is held in memory, at a few hundred bytes each.
pub const MAX_REQUESTS: usize = 10_000_000;
/// The mesh's heartbeats are simulated throughout, so a stray date would cost hours.
const MAX_DURATION: Span = Span::from_secs(7 * 86_400);
/// Unix seconds or seconds from any origin, far short of overflow.
const MAX_SECONDS: f64 = 1e11;

/// One file.
#[derive(Debug)]
pub struct Trace {
    requests: Vec<Recorded>,
    /// The regions that take its requests in turn. If there are none, each request names its own, or gets one at random.
    pub places: Vec<usize>,
}

#[derive(Debug)]
struct Recorded {
    micros: i64,
    place: Option<usize>,
    ask: Rc<Ask>,
}

enum Column {
    Time,
    Region,
    Resource,
    Amount,
    Label(String),
}

/// How traces are laid over the regions and the clock.
#[derive(Clone, Copy, Debug)]
pub struct Replay {
    /// How long each of a file's regions keeps its requests.
    pub turn: Span,
    /// Replaces the files' own regions.
    pub spread: Option<Spread>,
    pub speed: f64,
    pub seed: u64,
}

fn column(heading: &str) -> Column {
    match heading.to_lowercase().as_str() {
        "time" | "timestamp" => Column::Time,
        "region" => Column::Region,
        "resource" => Column::Resource,
        name if name == "amount" || name.ends_with("tokens") => Column::Amount,
        _ => Column::Label(heading.to_owned()),
    }
}

fn parse_time(text: &str) -> anyhow::Result<i64> {
    if let Ok(seconds) = text.parse::<f64>() {
        ensure!(seconds.abs() <= MAX_SECONDS, "the time {text:?} is out of range; it is read as seconds");
        return Ok((seconds * 1e6).round() as i64);
    }
    let as_utc = |_| text.parse::<jiff::civil::DateTime>().and_then(|civil| jiff::tz::Offset::UTC.to_timestamp(civil));
    let time = text.parse::<jiff::Timestamp>().or_else(as_utc);
    Ok(time.ok().with_context(|| format!("the time {text:?} is neither seconds nor a date and time"))?.as_microsecond())
}

impl Recorded {
    fn parse(
        columns: &[Column],
        row: &csv::StringRecord,
        resource: &str,
        geography: &Geography,
    ) -> anyhow::Result<Recorded> {
        let (mut micros, mut place, mut resource, mut amount, mut labels) =
            (0, None, resource, None::<u64>, Vec::new());
        for (column, text) in columns.iter().zip(row) {
            match column {
                Column::Time => micros = parse_time(text)?,
                Column::Region => place = Some(geography.place_of(text)?),
                Column::Resource => resource = text,
                Column::Amount => {
                    let part =
                        text.parse().ok().with_context(|| format!("the amount {text:?} is not a whole number"))?;
                    amount = Some(amount.unwrap_or(0).saturating_add(part));
                }
                Column::Label(name) => labels.push((name.clone(), text.to_owned())),
            }
        }
        ensure!(amount <= Some(MAX_AMOUNT), "an amount is at most {MAX_AMOUNT}");
        let amounts = vec![(resource.to_owned(), amount.unwrap_or(1))];
        Ok(Recorded { micros, place, ask: Rc::new(Ask { labels, amounts, max_wait: None }) })
    }
}

impl Trace {
    /// Requests with no `resource` column are for `resource`.
    pub fn read(file: impl Read, resource: &str, geography: &Geography) -> anyhow::Result<Trace> {
        let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).from_reader(file);
        let columns: Vec<_> = reader.headers()?.iter().map(column).collect();
        let times = columns.iter().filter(|column| matches!(column, Column::Time)).count();
        ensure!(times == 1, "the first line must name one column \"time\" or \"timestamp\"");
        let mut requests = Vec::new();
        for row in reader.records() {
            let row = row?;
            let line = || format!("line {}", row.position().map_or(0, csv::Position::line));
            ensure!(requests.len() < MAX_REQUESTS, "a trace holds at most {MAX_REQUESTS} requests");
            requests.push(Recorded::parse(&columns, &row, resource, geography).with_context(line)?);
        }
        ensure!(!requests.is_empty(), "it holds no requests");
        Ok(Trace { requests, places: Vec::new() })
    }
}

impl Replay {
    /// The files share one clock, which starts at the earliest request of any.
    pub fn arrivals(&self, traces: &[Trace], geography: &Geography) -> anyhow::Result<Vec<Arrival>> {
        let start = traces.iter().flat_map(|trace| &trace.requests).map(|request| request.micros).min().unwrap_or(0);
        let (mut random, count, mut arrivals) = (Rng::with_seed(self.seed), geography.regions.len(), Vec::new());
        for trace in traces {
            for request in &trace.requests {
                let recorded = Time(request.micros.abs_diff(start));
                let at = Time((recorded.0 as f64 / self.speed) as u64);
                ensure!(at.0 <= MAX_DURATION.0, "the requests span more than a week; cut the trace, or raise --speed");
                let node = match (self.spread, &trace.places[..], request.place) {
                    (Some(spread), ..) => spread.place(&mut random, at, count),
                    (None, [], Some(place)) => place,
                    (None, [], None) => Spread::Even.place(&mut random, at, count),
                    (None, places, _) => places[Spread::Jumping(self.turn).place(&mut random, recorded, places.len())],
                };
                arrivals.push(Arrival { at, node, ask: request.ask.clone() });
            }
        }
        arrivals.sort_by_key(|arrival| arrival.at);
        Ok(arrivals)
    }
}

/// One counter for each resource, at `headroom` times its mean rate, with a burst of `burst` of that.
pub fn fitted_limits(shape: &Shape, headroom: f64, burst: Span) -> anyhow::Result<Vec<Limit>> {
    let mut totals = std::collections::BTreeMap::<&str, f64>::new();
    for (resource, amount) in shape.arrivals.iter().flat_map(|arrival| &arrival.ask.amounts) {
        *totals.entry(resource).or_default() += *amount as f64;
    }
    let limit = |(resource, total): (&str, f64)| {
        let per_second = headroom * total / shape.duration().as_secs_f64();
        let [count, burst] =
            [3_600.0, burst.as_secs_f64()].map(|seconds| (per_second * seconds).round().max(1.0) as u64);
        if count.max(burst) > MAX_AMOUNT {
            bail!("a limit fitted to {resource:?} would be larger than {MAX_AMOUNT}");
        }
        Ok(Limit::new(resource, resource, Quantity::Rate(Rate { count, period: Span::from_secs(3_600), burst })))
    };
    totals.into_iter().map(limit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> anyhow::Result<Trace> {
        Trace::read(text.as_bytes(), "api", &Geography::default())
    }

    #[test]
    fn files_share_a_clock_and_take_turns_between_their_regions() {
        let dated = "\u{feff}TIMESTAMP,InTokens,OutTokens\r\n2027-01-01 00:00:12.5000000,4,3\r\n2027-01-01T01:00:01+01:00,1,1\r\n";
        let dated = Trace { places: vec![1, 2], ..read(dated).unwrap() };
        let labelled = read("time, region, tenant\n1798761600, eu, acme\n").unwrap();
        let replay = Replay { turn: Span::from_secs(10), spread: None, speed: 2.0, seed: 0 };
        let arrivals = replay.arrivals(&[dated, labelled], &Geography::default()).unwrap();
        let seen: Vec<_> = arrivals.iter().map(|arrival| (arrival.at.0, arrival.node, arrival.tokens())).collect();
        assert_eq!(seen, [(0, 0, 1.0), (500_000, 1, 2.0), (6_250_000, 2, 7.0)]);
        assert_eq!(arrivals[0].ask.label("tenant"), Some("acme"));
    }

    #[test]
    fn a_bad_file_is_refused_with_the_line_and_the_cause() {
        for (text, problem) in [
            ("when,amount\n1,1\n", "the first line must name"),
            ("time\n", "no requests"),
            ("time,amount\n1,1\n2,-1\n", "line 3: the amount \"-1\""),
            ("time,region\n1,mars\n", "line 2: the region \"mars\""),
            ("time\nNaN\n", "line 2: the time \"NaN\" is out of range"),
        ] {
            let error = format!("{:#}", read(text).unwrap_err());
            assert!(error.contains(problem), "{error}");
        }
    }
}
