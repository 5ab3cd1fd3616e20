//! The node's clock: it counts suspend, never goes back across restarts, and never runs ahead.

use std::cell::Cell;

use quotamesh_protocol::{Now, Time};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

#[cfg(target_os = "linux")]
const COUNTS_SUSPEND: ClockId = ClockId::Boottime;
#[cfg(not(target_os = "linux"))]
const COUNTS_SUSPEND: ClockId = ClockId::Monotonic;

/// How long a jump of the wall clock can go unnoticed.
const WALL_CLOCK_TRUSTED_MICROS: u64 = 1_000;

#[derive(Clone, Debug)]
pub struct Clock {
    boot: Option<String>,
    /// Added, wrapping, to the time since boot.
    offset: u64,
}

/// Stored with every batch, so that no stored reading is later than `last`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    boot: Option<String>,
    offset: u64,
    last: Time,
}

fn microseconds(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000 + time.tv_nsec / 1_000
}

fn since_boot() -> u64 {
    microseconds(COUNTS_SUSPEND) as u64
}

/// The wall clock keeps step with the other unless it is set, so most checks need not read both.
fn wall_at(reading: u64) -> i64 {
    thread_local! {
        /// The wall clock's lead, and until when that is believed.
        static LEAD: Cell<(i64, u64)> = const { Cell::new((0, 0)) };
    }
    if reading >= LEAD.get().1 {
        // In this order, a pause between the two cannot put later results ahead.
        let wall = microseconds(ClockId::Realtime);
        LEAD.set((wall - since_boot() as i64, reading + WALL_CLOCK_TRUSTED_MICROS));
        return wall;
    }
    reading as i64 + LEAD.get().0
}

impl Clock {
    pub fn resume(stored: Option<Reading>) -> Clock {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        Clock::resume_at(stored, boot, since_boot())
    }

    /// Within one boot the time spent stopped is known. Across a reboot it is not, and counts as none.
    fn resume_at(stored: Option<Reading>, boot: Option<String>, since_boot: u64) -> Clock {
        let offset = stored.map_or(0, |stored| {
            let resumed = stored.offset.wrapping_add(since_boot) as i64;
            let is_same_boot = boot.is_some() && boot == stored.boot && resumed >= stored.last.0 as i64;
            if is_same_boot { stored.offset } else { stored.last.0.wrapping_sub(since_boot) }
        });
        Clock { boot, offset }
    }

    pub fn now(&self) -> Now {
        let since_boot = since_boot();
        Now { time: Time(since_boot.wrapping_add(self.offset)), wall_ms: wall_at(since_boot).div_euclid(1_000) }
    }

    pub fn reading(&self) -> Reading {
        Reading { boot: self.boot.clone(), offset: self.offset, last: self.time() }
    }

    fn time(&self) -> Time {
        Time(since_boot().wrapping_add(self.offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resumed(boot: Option<&str>, since_boot: u64) -> u64 {
        let stored = Reading { boot: Some("first".into()), offset: 100, last: Time(5_000) };
        since_boot.wrapping_add(Clock::resume_at(Some(stored), boot.map(Into::into), since_boot).offset)
    }

    #[test]
    fn the_wall_clock_is_never_read_ahead_and_keeps_moving() {
        let (clock, system) = (Clock::resume(None), || jiff::Timestamp::now().as_millisecond());
        let end = system() + 20;
        loop {
            let read = clock.now().wall_ms;
            // Rounding both clocks to microseconds may carry into the next millisecond.
            assert!((end - 10_000..=system() + 1).contains(&read));
            if read >= end {
                break;
            }
        }
    }

    #[test]
    fn a_restart_counts_the_time_away_and_a_reboot_counts_none() {
        assert_eq!(resumed(Some("first"), 9_000), 9_100);
        assert_eq!(resumed(Some("second"), 7), 5_000);
        assert_eq!(resumed(Some("second"), 9_000), 5_000);
        assert_eq!(resumed(None, 9_000), 5_000);
        assert_eq!(resumed(Some("first"), 7), 5_000, "a boot clock that went back is not believed");
    }
}
