//! The fields that give a limit or an override its numbers, in a file or in a request.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::notation::{parse_budget, parse_count, parse_rate, quoted, rate_text, window_text};
use crate::limit::{Calendar, Period, Quantity, Rate};

/// A number, or text such as `"100GiB"`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a whole number that is not negative, or text such as \"100GiB\"")]
pub enum Scalar {
    Number(u64),
    Text(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct QuantityFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<Scalar>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burst: Option<Scalar>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<Scalar>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timezone: Option<Scalar>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub anchor_day: Option<Scalar>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation: Option<Scalar>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrent: Option<Scalar>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct FieldError {
    pub field: &'static str,
    pub problem: String,
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Scalar::Number(number) => number.fmt(f),
            Scalar::Text(text) => text.fmt(f),
        }
    }
}

fn fail<T>(field: &'static str, problem: impl Into<String>) -> Result<T, FieldError> {
    Err(FieldError { field, problem: problem.into() })
}

fn read<T>(
    field: &'static str,
    value: &Option<Scalar>,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, FieldError> {
    value.as_ref().map(|value| parse(&value.to_string()).or_else(|problem| fail(field, problem))).transpose()
}

impl QuantityFields {
    pub const NAMES: [&str; 7] = ["rate", "burst", "budget", "timezone", "anchor_day", "allocation", "concurrent"];

    /// Collects the fields from wherever they are written.
    pub fn gather<E>(mut field: impl FnMut(&'static str) -> Result<Option<Scalar>, E>) -> Result<QuantityFields, E> {
        let [rate, burst, budget, timezone, anchor_day, allocation, concurrent] = Self::NAMES.map(&mut field);
        Ok(QuantityFields {
            rate: rate?,
            burst: burst?,
            budget: budget?,
            timezone: timezone?,
            anchor_day: anchor_day?,
            allocation: allocation?,
            concurrent: concurrent?,
        })
    }

    /// The fields that are set, with their names.
    pub fn given(&self) -> impl Iterator<Item = (&'static str, &Scalar)> {
        let QuantityFields { rate, burst, budget, timezone, anchor_day, allocation, concurrent } = self;
        let values = [rate, burst, budget, timezone, anchor_day, allocation, concurrent];
        Self::NAMES.into_iter().zip(values).filter_map(|(name, value)| Some((name, value.as_ref()?)))
    }

    /// The quantity of a limit, or of an override of `default`, from which it takes what it leaves out.
    pub fn resolve(&self, default: Option<&Quantity>) -> Result<Quantity, FieldError> {
        let kind_of = |field| match field {
            "burst" => "rate",
            "timezone" | "anchor_day" => "budget",
            kind => kind,
        };
        let own_kind = || self.given().map(|(field, _)| field).find(|field| kind_of(field) == *field);
        let Some(kind) = default.map(kind_name).or_else(own_kind) else {
            return fail("limit", "it has no size; give it one of `rate`, `budget`, `allocation` and `concurrent`");
        };
        if let Some((field, _)) = self.given().find(|(field, _)| kind_of(field) != kind) {
            return fail(field, format!("this limit is set by `{kind}`, and has one kind only; remove `{field}`"));
        }
        if self.given().next().is_none() {
            return fail(kind, format!("the override changes nothing; give it `{kind}`"));
        }
        if let Some(size) = read("allocation", &self.allocation, parse_count)? {
            return Ok(Quantity::Allocation(size));
        }
        if let Some(size) = read("concurrent", &self.concurrent, parse_count)? {
            return Ok(Quantity::Concurrent(size));
        }
        if kind == "rate" { self.resolve_rate(default) } else { self.resolve_budget(default) }
    }

    fn resolve_rate(&self, default: Option<&Quantity>) -> Result<Quantity, FieldError> {
        let (count, period) = match (read("rate", &self.rate, parse_rate)?, default) {
            (Some(rate), _) => rate,
            (None, Some(Quantity::Rate(rate))) => (rate.count, rate.period),
            (None, _) => return fail("rate", "it is missing; write it as in \"100/min\""),
        };
        match read("burst", &self.burst, parse_count)?.unwrap_or(count) {
            0 if count > 0 => fail("burst", "0 would admit nothing; write 1 to space requests evenly"),
            burst => Ok(Quantity::Rate(Rate { count, period, burst })),
        }
    }

    fn resolve_budget(&self, default: Option<&Quantity>) -> Result<Quantity, FieldError> {
        let (amount, mut calendar) = match (read("budget", &self.budget, parse_budget)?, default) {
            (Some((_, period)), Some(Quantity::Budget { calendar, .. })) if period != calendar.period => {
                let window = window_text(calendar.period);
                return fail("budget", format!("an override keeps its limit's window; write \".../{window}\""));
            }
            (own, Some(Quantity::Budget { amount, calendar })) => (own.map_or(*amount, |own| own.0), calendar.clone()),
            (Some((amount, period)), _) => (amount, Calendar::utc(period)),
            (None, _) => return fail("budget", "it is missing; write it as in \"1000/month\""),
        };
        if let Some(name) = self.timezone.as_ref().map(Scalar::to_string) {
            calendar.timezone = Some(name.trim().to_owned());
            let Some(zone) = calendar.zone().filter(|zone| !zone.is_unknown()) else {
                return fail("timezone", format!("{} is not an IANA zone such as \"Europe/Berlin\"", quoted(&name)));
            };
            // One spelling for each zone, so that respelling it never asks for a reset.
            calendar.timezone = zone.iana_name().filter(|name| *name != "UTC").map(str::to_owned);
        }
        match read("anchor_day", &self.anchor_day, parse_count)? {
            None => {}
            Some(_) if !matches!(calendar.period, Period::Month | Period::Quarter | Period::Year) => {
                return fail("anchor_day", "only a month, quarter or year starts on a day of the month; remove it");
            }
            Some(day @ 1..=31) => calendar.anchor_day = day as u8,
            Some(day) => return fail("anchor_day", format!("{day} is not a day of the month; write 1 to 31")),
        }
        Ok(Quantity::Budget { amount, calendar })
    }

    /// The fewest fields that [`resolve`](Self::resolve) reads back as `quantity`.
    pub fn of(quantity: &Quantity, default: Option<&Quantity>) -> QuantityFields {
        let mut fields = QuantityFields::default();
        match quantity {
            Quantity::Rate(rate) => {
                fields.rate = Some(Scalar::Text(rate_text(rate.count, rate.period)));
                fields.burst = (rate.burst != rate.count).then_some(Scalar::Number(rate.burst));
            }
            Quantity::Budget { amount, calendar } => {
                let usual = match default {
                    Some(Quantity::Budget { calendar, .. }) => calendar,
                    _ => &Calendar::utc(calendar.period),
                };
                fields.budget = Some(Scalar::Text(format!("{amount}/{}", window_text(calendar.period))));
                fields.timezone = (calendar.timezone != usual.timezone)
                    .then(|| Scalar::Text(calendar.timezone.as_deref().unwrap_or("UTC").to_owned()));
                fields.anchor_day =
                    (calendar.anchor_day != usual.anchor_day).then_some(Scalar::Number(calendar.anchor_day.into()));
            }
            Quantity::Allocation(size) => fields.allocation = Some(Scalar::Number(*size)),
            Quantity::Concurrent(size) => fields.concurrent = Some(Scalar::Number(*size)),
        }
        fields
    }
}

/// On one line: `rate 100/min, burst 10`.
impl fmt::Display for QuantityFields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.given().map(|(name, value)| format!("{name} {value}")).collect::<Vec<_>>().join(", "))
    }
}

/// The field that gives a quantity of this kind.
pub(super) fn kind_name(quantity: &Quantity) -> &'static str {
    match quantity {
        Quantity::Rate(_) => "rate",
        Quantity::Budget { .. } => "budget",
        Quantity::Allocation(_) => "allocation",
        Quantity::Concurrent(_) => "concurrent",
    }
}
