//! The configuration files of envoyproxy/ratelimit.

use anyhow::bail;
use quotamesh_protocol::Span;
use quotamesh_protocol::limit::Period;
use serde::{Deserialize, Deserializer};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Domain {
    pub domain: String,
    #[serde(default, deserialize_with = "list_or_nothing")]
    pub descriptors: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Rule {
    pub key: String,
    value: Option<String>,
    pub rate_limit: Option<RateLimit>,
    #[serde(default, deserialize_with = "list_or_nothing")]
    pub descriptors: Vec<Rule>,
    #[serde(default)]
    pub shadow_mode: bool,
    #[serde(default)]
    pub share_threshold: bool,
    #[serde(default)]
    pub quota_mode: bool,
    #[serde(default)]
    pub detailed_metric: bool,
    #[serde(default)]
    pub value_to_metric: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RateLimit {
    /// Left out, it is 0, which blocks.
    #[serde(default)]
    pub requests_per_unit: u32,
    unit: Option<String>,
    #[serde(default)]
    unlimited: bool,
    #[expect(dead_code, reason = "only `replaces` refers to it")]
    name: Option<String>,
    #[serde(default, deserialize_with = "list_or_nothing")]
    pub replaces: Vec<Replaced>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Replaced {
    pub name: String,
}

/// A key whose items have all been deleted or commented out is null, which envoyproxy/ratelimit accepts.
fn list_or_nothing<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl Rule {
    /// `None` for a bare key, which matches any value.
    pub fn value(&self) -> Option<&str> {
        self.value.as_deref().filter(|value| !value.is_empty())
    }
}

impl RateLimit {
    /// The window, and its length in envoyproxy/ratelimit; `None` when unlimited.
    pub fn window(&self) -> anyhow::Result<Option<(Period, Span)>> {
        let (period, seconds) = match (self.unit.as_deref().unwrap_or_default().to_lowercase().as_str(), self.unlimited)
        {
            ("", true) => return Ok(None),
            (_, true) => bail!("an unlimited rule has no unit"),
            ("second", _) => (Period::Second, 1),
            ("minute", _) => (Period::Minute, 60),
            ("hour", _) => (Period::Hour, 3_600),
            ("day", _) => (Period::Day, 86_400),
            ("week", _) => (Period::Week, 7 * 86_400),
            ("month", _) => (Period::Month, 30 * 86_400),
            ("year", _) => (Period::Year, 365 * 86_400),
            (unit, _) => bail!("the unit is {unit:?}; write second, minute, hour, day, week, month or year"),
        };
        Ok(Some((period, Span::from_secs(seconds))))
    }
}
