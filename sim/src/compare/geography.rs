//! The regions of an experiment, with one node each, and the round trips between them.

use anyhow::{Context, anyhow, ensure};
use quotamesh_protocol::Span;
use quotamesh_protocol::catalog::notation::parse_span;
use quotamesh_protocol::charter::MAX_MEMBERS;
use quotamesh_protocol::limit::Limit;

use crate::world::Setup;

pub const DEFAULT_ROUND_TRIPS: &str = "eu:us=70ms,us:ap=140ms,eu:ap=200ms";
/// Beyond this the default lease could not be renewed in time.
const MAX_ROUND_TRIP: Span = Span::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub struct Geography {
    pub regions: Vec<String>,
    pub round_trips: Vec<Vec<Span>>,
}

impl Default for Geography {
    fn default() -> Geography {
        Geography::parse(DEFAULT_ROUND_TRIPS).expect("the default is well formed")
    }
}

impl Geography {
    /// Reads `eu:us=70ms,us:ap=140ms,eu:ap=200ms`. Regions are in order of first mention.
    pub fn parse(text: &str) -> anyhow::Result<Geography> {
        let (mut regions, mut trips) = (Vec::<String>::new(), std::collections::BTreeMap::new());
        for item in text.split(',').map(str::trim) {
            let pair = item.split_once('=').and_then(|(pair, trip)| Some((pair.split_once(':')?, trip)));
            let ((one, other), trip) = pair.with_context(|| format!("{item:?} is not like eu:us=70ms"))?;
            let trip = parse_span(trip).map_err(|problem| anyhow!("{item:?}: {problem}"))?;
            ensure!(trip <= MAX_ROUND_TRIP, "{item:?}: a round trip is at most 2s");
            ensure!(one != other && !one.is_empty() && !other.is_empty(), "{item:?} does not name two regions");
            let [one, other] = [one, other].map(|name| {
                regions.iter().position(|region| region == name).unwrap_or_else(|| {
                    regions.push(name.to_owned());
                    regions.len() - 1
                })
            });
            ensure!(regions.len() <= MAX_MEMBERS, "a mesh has at most {MAX_MEMBERS} members");
            ensure!(trips.insert((one.min(other), one.max(other)), trip).is_none(), "{item:?} repeats a pair");
        }
        let between = |from: usize, to: usize| match trips.get(&(from.min(to), from.max(to))) {
            None if from != to => {
                Err(anyhow!("the round trip from {:?} to {:?} is missing", regions[from], regions[to]))
            }
            trip => Ok(trip.copied().unwrap_or_default()),
        };
        let row = |from| (0..regions.len()).map(|to| between(from, to)).collect();
        let round_trips = (0..regions.len()).map(row).collect::<anyhow::Result<_>>()?;
        Ok(Geography { regions, round_trips })
    }

    /// `count` regions, all `round_trip` apart.
    pub fn uniform(count: usize, round_trip: Span) -> Geography {
        let row = |from| (0..count).map(|to| if from == to { Span::ZERO } else { round_trip }).collect();
        Geography {
            regions: (0..count).map(|place| format!("r{place}")).collect(),
            round_trips: (0..count).map(row).collect(),
        }
    }

    /// A mesh with one founder in each region.
    pub fn setup(&self, limits: Vec<Limit>) -> Setup {
        Setup { round_trips: self.round_trips.clone(), ..Setup::new(self.regions.len(), 0, limits) }
    }

    pub fn place_of(&self, region: &str) -> anyhow::Result<usize> {
        let place = self.regions.iter().position(|known| known == region);
        place.with_context(|| format!("the region {region:?} is not one of {:?}; see --round-trips", self.regions))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trips_are_symmetric_and_every_pair_is_needed() {
        let geography = Geography::default();
        assert_eq!(geography.regions, ["eu", "us", "ap"]);
        assert_eq!(geography.round_trips[2], [Span::from_millis(200), Span::from_millis(140), Span::ZERO]);
        for (text, problem) in
            [("a:b=1ms,b:c=1ms", "missing"), ("a:b=1ms,b:a=2ms", "repeats"), ("a=1ms", "is not like")]
        {
            assert!(Geography::parse(text).unwrap_err().to_string().contains(problem), "{text}");
        }
    }
}
