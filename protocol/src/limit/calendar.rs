//! The windows of a budget.

use jiff::civil::{Date, date};
use jiff::tz::{TimeZone, TimeZoneDatabase};
use jiff::{Timestamp, ToSpan};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    Second,
    Minute,
    Hour,
    Day,
    /// From Monday.
    Week,
    Month,
    Quarter,
    Year,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Calendar {
    pub period: Period,
    /// An IANA name; UTC when absent.
    pub timezone: Option<String>,
    /// The day on which a month, quarter or year starts, or the last day of a shorter month.
    pub anchor_day: u8,
}

/// One window. Its number does not depend on the anchor day, so a new billing day resets nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub number: i64,
    pub start_ms: i64,
    pub end_ms: i64,
}

/// 1 January 9000: a clock past it is read as this, so that date arithmetic cannot overflow.
const LATEST_MS: i64 = 221_845_392_000_000;
const A_MONDAY: Date = date(1970, 1, 5);
const IN_RANGE: &str = "the clock was clamped to years 1970 to 9000";

impl Calendar {
    pub fn utc(period: Period) -> Calendar {
        Calendar { period, timezone: None, anchor_day: 1 }
    }

    /// The zone, from the rules built into the binary so that all nodes agree; `None` for an unknown name.
    pub fn zone(&self) -> Option<TimeZone> {
        self.timezone.as_ref().map_or(Some(TimeZone::UTC), |name| TimeZoneDatabase::bundled().get(name).ok())
    }

    pub fn window_at(&self, wall_ms: i64) -> Window {
        let wall_ms = wall_ms.clamp(0, LATEST_MS);
        let zone = self.zone().unwrap_or(TimeZone::UTC);
        let instant = Timestamp::from_millisecond(wall_ms).expect(IN_RANGE);
        let today = zone.to_datetime(instant).date();
        let days = |length: i64| {
            let number = i64::from((today - A_MONDAY).get_days()).div_euclid(length);
            around(wall_ms, number, &zone, |number| A_MONDAY + (number * length).days())
        };
        let months = |length: i64| {
            let number = (i64::from(today.year()) * 12 + i64::from(today.month()) - 1) / length;
            around(wall_ms, number, &zone, |number| self.anchor_in(number * length))
        };
        let fixed = |length: i64| {
            let start_ms =
                wall_ms - (wall_ms + i64::from(zone.to_offset(instant).seconds()) * 1_000).rem_euclid(length);
            Window { number: start_ms.div_euclid(length), start_ms, end_ms: start_ms + length }
        };
        match self.period {
            Period::Second => fixed(1_000),
            Period::Minute => fixed(60_000),
            Period::Hour => fixed(3_600_000),
            Period::Day => days(1),
            Period::Week => days(7),
            Period::Month => months(1),
            Period::Quarter => months(3),
            Period::Year => months(12),
        }
    }

    fn anchor_in(&self, months_since_year_zero: i64) -> Date {
        let first = date((months_since_year_zero / 12) as i16, (months_since_year_zero % 12) as i8 + 1, 1);
        date(first.year(), first.month(), (self.anchor_day.clamp(1, 31) as i8).min(first.days_in_month()))
    }
}

/// The window that holds `wall_ms`, which is `guess` or next to it.
fn around(wall_ms: i64, guess: i64, zone: &TimeZone, first_day: impl Fn(i64) -> Date) -> Window {
    let start = |number| zone.to_timestamp(first_day(number).into()).expect(IN_RANGE).as_millisecond();
    let number = guess - i64::from(wall_ms < start(guess)) + i64::from(wall_ms >= start(guess + 1));
    Window { number, start_ms: start(number), end_ms: start(number + 1) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(period: Period, timezone: &str, anchor_day: u8, at: &str) -> String {
        let calendar = Calendar { period, timezone: Some(timezone.to_owned()), anchor_day };
        let window = calendar.window_at(at.parse::<Timestamp>().unwrap().as_millisecond());
        let text = |ms| Timestamp::from_millisecond(ms).unwrap();
        format!("{} {}", text(window.start_ms), text(window.end_ms))
    }

    #[test]
    fn a_month_ends_on_the_first_in_its_zone() {
        assert_eq!(
            window(Period::Month, "Asia/Tokyo", 1, "2026-12-31T14:59:59Z"),
            "2026-11-30T15:00:00Z 2026-12-31T15:00:00Z"
        );
    }

    #[test]
    fn an_anchor_on_the_31st_resets_on_30_june() {
        assert_eq!(
            window(Period::Month, "UTC", 31, "2027-06-29T12:00:00Z"),
            "2027-05-31T00:00:00Z 2027-06-30T00:00:00Z"
        );
    }

    #[test]
    fn a_day_has_23_hours_when_the_clocks_go_forward() {
        assert_eq!(
            window(Period::Day, "Europe/Berlin", 1, "2027-03-28T12:00:00Z"),
            "2027-03-27T23:00:00Z 2027-03-28T22:00:00Z"
        );
    }

    #[test]
    fn windows_follow_one_another_without_gaps() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let period =
                [Period::Minute, Period::Hour, Period::Day, Period::Week, Period::Month, Period::Quarter, Period::Year]
                    [random.usize(..7)];
            let timezone = ["America/Santiago", "Asia/Kolkata", "America/Havana"][random.usize(..3)];
            let calendar = Calendar { period, timezone: Some(timezone.to_owned()), anchor_day: random.u8(1..=31) };
            let at = random.i64(1_700_000_000_000..1_900_000_000_000);
            let window = calendar.window_at(at);
            let next = calendar.window_at(window.end_ms);
            assert!((window.start_ms..window.end_ms).contains(&at));
            assert_eq!((next.number, next.start_ms), (window.number + 1, window.end_ms), "{calendar:?} {at}");
        }
    }
}
