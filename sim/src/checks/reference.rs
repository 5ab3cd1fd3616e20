//! The record of one counter, judged against two plain buckets.
//!
//! The first gets every refill and pays for every admission. It stays above zero exactly when every
//! interval admitted at most B + R·t, which is P1. But tokens that the mesh wastes pile up in it and
//! would hide minted ones. So the second also loses whatever the mesh has lost for good, and must
//! always cover what the mesh could spend: that is conservation.

use quotamesh_protocol::Time;
use quotamesh_protocol::limit::Rate;

/// Covers the rounding of floats, relative to the burst. The protocol's own arithmetic is exact.
const TOLERANCE: f64 = 1e-9;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bound {
    pub per_second: f64,
    pub burst: f64,
}

/// One central token bucket, which may be overdrawn.
#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    pub bound: Bound,
    pub tokens: f64,
    at: Time,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Fact {
    /// What the nodes could spend, all told.
    Spendable(f64),
    Admitted {
        node: usize,
        amount: u64,
    },
    /// No more than this is left anywhere, spendable or not.
    AtMost(f64),
    Bound(Bound),
}

pub(super) struct Record {
    opening: Bucket,
    facts: Vec<(Time, Fact)>,
}

impl Bound {
    pub fn of(rate: Rate) -> Bound {
        Bound { per_second: rate.count as f64 / rate.period.as_secs_f64(), burst: rate.burst as f64 }
    }

    pub fn scaled(self, fraction: f64) -> Bound {
        Bound { per_second: self.per_second * fraction, burst: self.burst * fraction }
    }

    pub(super) fn larger(self, other: Bound) -> Bound {
        Bound { per_second: self.per_second.max(other.per_second), burst: self.burst.max(other.burst) }
    }

    pub fn tolerance(self) -> f64 {
        TOLERANCE * (1.0 + self.burst)
    }
}

impl Bucket {
    pub fn full(bound: Bound, at: Time) -> Bucket {
        Bucket { bound, tokens: bound.burst, at }
    }

    pub fn refill(&mut self, at: Time) -> &mut Bucket {
        self.tokens = (self.tokens + self.bound.per_second * (at - self.at).as_secs_f64()).min(self.bound.burst);
        self.at = self.at.max(at);
        self
    }

    pub fn covers(&self, amount: f64) -> bool {
        amount <= self.tokens + self.bound.tolerance()
    }
}

impl Fact {
    /// A late answer's place within its moment is unknown, so a moment's facts are taken in the
    /// order that can raise no false alarm.
    fn rank(&self) -> u8 {
        match self {
            Fact::Spendable(_) => 0,
            Fact::Admitted { .. } => 1,
            Fact::AtMost(_) => 2,
            Fact::Bound(_) => 3,
        }
    }
}

impl Record {
    pub fn new(bound: Bound, at: Time) -> Record {
        Record { opening: Bucket::full(bound, at), facts: Vec::new() }
    }

    pub fn add(&mut self, at: Time, fact: Fact) {
        self.facts.push((at, fact));
    }

    /// The first broken promise, and when it broke.
    pub fn judge(&mut self) -> Result<(), (Time, String)> {
        self.facts.sort_by_key(|(at, fact)| (*at, fact.rank()));
        let (mut plain, mut lossy) = (self.opening, self.opening);
        for &(at, fact) in &self.facts {
            plain.refill(at);
            lossy.refill(at);
            match fact {
                Fact::Bound(bound) => (plain.bound, lossy.bound) = (bound, bound),
                Fact::AtMost(left) => lossy.tokens = lossy.tokens.min(left),
                Fact::Spendable(held) if lossy.covers(held) => {}
                Fact::Spendable(held) => {
                    return Err((at, format!("conservation: {held} tokens can be spent, and {} exist", lossy.tokens)));
                }
                Fact::Admitted { node, amount } => {
                    for (promise, bucket) in [("P1", &mut plain), ("conservation", &mut lossy)] {
                        if !bucket.covers(amount as f64) {
                            return Err((at, format!("{promise}: n{node} admits {amount} of {} left", bucket.tokens)));
                        }
                        bucket.tokens -= amount as f64;
                    }
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOUND: Bound = Bound { per_second: 4.0, burst: 10.0 };

    #[test]
    fn the_plain_bucket_agrees_with_trying_every_interval() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut broken = 0;
        for _ in 0..2_000 {
            let mut admissions: Vec<_> = (0..8).map(|_| (random.u64(0..32) * 250_000, random.u64(1..6))).collect();
            admissions.sort_unstable();
            let is_within = |first: usize, last: usize| {
                let admitted: u64 = admissions[first..=last].iter().map(|(_, amount)| amount).sum();
                admitted <= 10 + (admissions[last].0 - admissions[first].0) / 250_000
            };
            let holds = (0..8).all(|last| (0..=last).all(|first| is_within(first, last)));
            let mut record = Record::new(BOUND, Time(0));
            admissions.iter().for_each(|&(at, amount)| record.add(Time(at), Fact::Admitted { node: 0, amount }));
            assert_eq!(record.judge().is_ok(), holds, "{admissions:?}");
            broken += usize::from(!holds);
        }
        assert!((200..1_800).contains(&broken), "both outcomes are tried");
    }

    #[test]
    fn a_token_that_was_lost_may_not_come_back() {
        let mut record = Record::new(BOUND, Time(0));
        record.add(Time(1_000_000), Fact::AtMost(2.0));
        record.add(Time(2_000_000), Fact::Spendable(6.0));
        assert_eq!(record.judge(), Ok(()));
        record.add(Time(2_250_000), Fact::Spendable(7.5));
        assert!(record.judge().unwrap_err().1.starts_with("conservation"));
    }
}
