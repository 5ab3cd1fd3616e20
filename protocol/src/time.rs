//! Time as one node reads it. Two nodes' readings are never compared.

use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Microseconds on a node's own clock, which counts suspend and never goes back, even across restarts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(pub u64);

/// A length of time in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span(pub u64);

/// Both of a node's clocks, read together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    pub time: Time,
    /// Unix milliseconds. It picks calendar windows and ranks waiters, and may jump.
    pub wall_ms: i64,
}

impl Now {
    /// What the wall clock should show after `span`.
    pub fn wall_after(self, span: Span) -> i64 {
        self.wall_ms.saturating_add_unsigned(span.millis_rounded_up())
    }
}

impl Span {
    pub const ZERO: Span = Span(0);

    pub const fn from_millis(millis: u64) -> Span {
        Span(millis.saturating_mul(1_000))
    }

    pub const fn from_secs(seconds: u64) -> Span {
        Span(seconds.saturating_mul(1_000_000))
    }

    pub const fn millis_rounded_up(self) -> u64 {
        self.0.div_ceil(1_000)
    }

    pub const fn secs_rounded_up(self) -> u64 {
        self.0.div_ceil(1_000_000)
    }

    pub fn as_secs_f64(self) -> f64 {
        self.0 as f64 / 1e6
    }

    pub const fn scaled(self, numerator: u64, denominator: u64) -> Span {
        Span(self.0.saturating_mul(numerator) / denominator)
    }

    /// How long to wait here to be sure that `self` has passed on every clock: × ρ, with ρ = 1.25.
    /// The extra microseconds cover both clocks' rounding.
    pub const fn outlasting(self) -> Span {
        Span(self.0.saturating_add(self.0.div_ceil(4)).saturating_add(4))
    }

    /// A span that, on any clock, ends before `self` has passed here: ÷ ρ, rounded down.
    pub const fn within(self) -> Span {
        Span((self.0 / 5 * 4).saturating_sub(4))
    }
}

impl Add<Span> for Time {
    type Output = Time;
    fn add(self, span: Span) -> Time {
        Time(self.0.saturating_add(span.0))
    }
}

impl Add for Span {
    type Output = Span;
    fn add(self, other: Span) -> Span {
        Span(self.0.saturating_add(other.0))
    }
}

/// Zero when `earlier` is later: threads read the clock before they take a lock.
impl Sub for Time {
    type Output = Span;
    fn sub(self, earlier: Time) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Span {
        Span(u64::try_from(duration.as_micros()).unwrap_or(u64::MAX))
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Duration {
        Duration::from_micros(span.0)
    }
}
