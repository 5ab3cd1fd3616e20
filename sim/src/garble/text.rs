//! What people and their programs write.

use fastrand::Rng;
use quotamesh_protocol::Span;
use quotamesh_protocol::catalog::{LimitsFile, notation};
use quotamesh_protocol::meter::parse_cloudevents;

use super::{TRIES, Tally, mutate};
use crate::Simulation;
use crate::compare::geography::{DEFAULT_ROUND_TRIPS, Geography};
use crate::compare::trace::{Replay, Trace};
use crate::fuzz::Dice;
use crate::world::{Ask, Setup};

pub(super) const LIMITS: &str = r#"
[[resource]]
name = "api"
unmatched = "reject"

[[limit]]
name = "tenant-api"
resource = "api"
per = ["tenant"]
when = { tenant = ["a*", "bob"] }
rate = "10/30s"
burst = 20
on_partition = "stop"
emergency = 2
max_wait = "250ms"
max_keys = 1000

[[limit.override]]
when = { tenant = "ann" }
rate = "60000/min"

[[limit]]
name = "org-tokens"
resource = "tokens"
per = ["tenant"]
budget = "50000/month"
timezone = "Asia/Tokyo"
anchor_day = 31
soft = [0.8, 0.95]
over = "bill"
overage_cap = 100
authorized_by = "finance"
price = "0.002 USD/1000"

[[limit]]
name = "storage"
resource = "bytes"
allocation = "100GiB"
adjustable = true
auto_approve_up_to = "200GiB"
"#;

const EVENTS: &str = r#"[{"specversion": "1.0", "id": "e-1", "source": "gateway", "type": "tokens",
    "time": "2027-01-01T00:00:00Z", "data": {"amount": 5, "labels": {"tenant": "ann"}}}]"#;

const TRACE: &str = "time,region,tenant,amount\n1798761600.25,eu,ann,3\n2027-01-01 00:00:02,us,\"b,c\",4\n";

fn mutations(seed: u64, samples: &[&str], mut try_one: impl FnMut(&mut Tally, &str)) -> Tally {
    let (mut random, mut tally) = (Rng::with_seed(seed), Tally::default());
    for _ in 0..TRIES {
        let sample = random.pick(samples);
        try_one(&mut tally, &mutate::text(&mut random, sample));
    }
    tally
}

/// A file that is accepted must mean the same when written out again, and a mesh must be able to run it.
pub fn limits_files(seed: u64) -> Tally {
    mutations(seed, &[LIMITS], |tally, text| {
        let Some(file) = tally.count(LimitsFile::parse(text).map_err(|error| error.to_string())) else { return };
        let again = LimitsFile::parse(&file.to_toml()).map(|again| again.founding()).map_err(|error| error.to_string());
        assert_eq!(again, Ok(file.clone().founding()), "{text}");
        let mut simulation = Simulation::new(Setup::new(2, 0, file.limits.clone()), Vec::new());
        for amount in [1, 1, 1 << 20] {
            simulation.run_for(Span::from_millis(400)).unwrap_or_else(|failure| panic!("{failure}: {text}"));
            file.limits
                .iter()
                .for_each(|limit| _ = simulation.world.check(0, Ask::new(&limit.resource, "amy", amount)));
        }
    })
}

pub fn notations(seed: u64) -> Tally {
    mutations(
        seed,
        &["1.5GiB", "30,000", "500ms", "10/30s", "5000/month", "0.002 USD/1000", DEFAULT_ROUND_TRIPS],
        |tally, text| {
            tally.count(notation::parse_count(text));
            tally.count(notation::parse_budget(text));
            tally.count(Geography::parse(text));
            if let Some(span) = tally.count(notation::parse_span(text)) {
                assert_eq!(notation::parse_span(&notation::span_text(span)), Ok(span));
            }
            if let Some((count, period)) = tally.count(notation::parse_rate(text)) {
                assert_eq!(notation::parse_rate(&notation::rate_text(count, period)), Ok((count, period)));
            }
            if let Some(price) = tally.count(notation::parse_price(text)) {
                assert_eq!(notation::parse_price(&notation::price_text(&price)), Ok(price));
            }
        },
    )
}

pub fn cloudevents(seed: u64) -> Tally {
    let setup = Setup::new(1, 0, LimitsFile::parse(LIMITS).expect("the sample is valid").limits);
    let (arrival_ms, charter) = (setup.wall_ms, Simulation::new(setup, Vec::new()).world.log.charter().clone());
    mutations(seed, &[EVENTS], |tally, text| {
        if let Ok(batch) = serde_json::from_str::<Vec<serde_json::Value>>(text) {
            tally.count(parse_cloudevents(&batch, &charter, arrival_ms));
        }
    })
}

pub fn traces(seed: u64) -> Tally {
    let (geography, replay) =
        (Geography::default(), Replay { turn: Span::from_secs(1), spread: None, speed: 1.0, seed });
    mutations(seed, &[TRACE], |tally, text| {
        tally.count(
            Trace::read(text.as_bytes(), "api", &geography).and_then(|trace| replay.arrivals(&[trace], &geography)),
        );
    })
}
