//! One node's clocks, as functions of the world's time.

use quotamesh_protocol::{Now, Time};

/// Speeds are in thousandths of the world's time, which is therefore the fastest clock.
pub const FASTEST: u64 = 1_000;
/// [`FASTEST`] ÷ ρ.
pub const SLOWEST: u64 = 800;

/// Things happen only on even microseconds, so that even the slowest clock reads each moment differently.
pub(super) fn on_the_beat(time: Time) -> Time {
    Time(time.0.saturating_add(time.0 & 1))
}

#[derive(Clone, Copy)]
struct Stretch {
    from: Time,
    /// In thousandths of a microsecond, so that a change of speed loses no fraction.
    reading: u64,
    speed: u64,
}

pub struct Clock {
    /// Every stretch of one speed since the last boot.
    stretches: Vec<Stretch>,
    /// The wall clock at the world's time zero.
    pub wall_offset_ms: i64,
}

impl Clock {
    pub(super) fn new(reading: Time, wall_offset_ms: i64) -> Clock {
        Clock {
            stretches: vec![Stretch { from: Time(0), reading: reading.0 * FASTEST, speed: FASTEST }],
            wall_offset_ms,
        }
    }

    fn current(&self) -> Stretch {
        *self.stretches.last().expect("a clock has a speed")
    }

    fn exactly(&self, time: Time) -> u64 {
        let stretch = self.current();
        stretch.reading + (time - stretch.from).0 * stretch.speed
    }

    pub fn read(&self, time: Time) -> Now {
        Now { time: Time(self.exactly(time) / FASTEST), wall_ms: self.wall_offset_ms + (time.0 / 1_000) as i64 }
    }

    /// The first moment of the world at which this clock shows `reading`, or will at its present speed.
    pub fn moment_of(&self, reading: Time) -> Time {
        let exact = reading.0.saturating_mul(FASTEST);
        let stretch = self.stretches.iter().rfind(|stretch| stretch.reading <= exact).unwrap_or(&self.stretches[0]);
        on_the_beat(Time(stretch.from.0 + exact.saturating_sub(stretch.reading).div_ceil(stretch.speed)))
    }

    pub(super) fn set_speed(&mut self, time: Time, speed: u64) {
        assert!((SLOWEST..=FASTEST).contains(&speed), "clocks differ in speed by at most ρ");
        self.stretches.push(Stretch { from: time, reading: self.exactly(time), speed });
    }

    /// After a reboot the clock goes on from a stored reading, and the time between is lost.
    pub(super) fn resume_from(&mut self, time: Time, reading: Time) {
        self.stretches = vec![Stretch { from: time, reading: reading.0 * FASTEST, speed: self.current().speed }];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reading_leads_back_to_its_moment_and_no_clock_outruns_the_world() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut clock = Clock::new(Time(77), 0);
        let mut seen = vec![(Time(0), Time(77))];
        for _ in 0..2_000 {
            let (last_time, last_reading) = seen[seen.len() - 1];
            let time = Time(last_time.0 + 2 * random.u64(1..4));
            let reading = clock.read(time).time;
            assert!(reading > last_reading && reading - last_reading <= time - last_time);
            seen.push((time, reading));
            clock.set_speed(time, random.u64(SLOWEST..=FASTEST));
        }
        assert!(seen.iter().all(|&(time, reading)| clock.moment_of(reading) == time));
    }
}
