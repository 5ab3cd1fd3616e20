//! A key's total has reached a soft threshold.

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::Page;
use crate::limit::Window;
use crate::meter::View;
use crate::meter::index::{CounterId, Fields, Path, Section};
use crate::meter::log::{digest, hex};
use crate::{Key, LimitId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alert {
    pub limit: LimitId,
    pub name: SmolStr,
    pub key: Key,
    /// `None` for an allocation.
    pub window: Option<Window>,
    /// The threshold, in millionths of `size`.
    pub millionths: u32,
    pub size: u64,
    /// The mesh's total, less credits, when the alert was raised.
    pub used: i128,
    pub raised_ms: i64,
}

impl Alert {
    /// The same for one key, threshold and window, whichever leader raises it.
    pub fn id(&self) -> String {
        hex(&digest(&(&self.name, &self.path().0[..])))
    }

    /// Lower thresholds are delivered first.
    pub(super) fn queue_path(&self) -> Path {
        Section::Undelivered.path().bytes(&self.millionths.to_be_bytes()).record(self)
    }

    pub(super) fn path(&self) -> Path {
        let counter = CounterId { limit: self.limit, window: self.window.map(|w| w.number), key: self.key.clone() };
        Section::Alerts.path().counter(&counter).bytes(&self.millionths.to_be_bytes())
    }
}

impl View<'_> {
    /// Alerts by limit, window and key, each with whether a webhook has taken it.
    pub fn alerts(&self, name: Option<&str>, from: &[u8], most: usize) -> Page<(Alert, bool)> {
        Page::collect(self.sums(&Section::Alerts.path(), from), most, |key, _| {
            let mut fields = Fields::of(key);
            let alert: Alert = fields.counter().and(fields.fixed::<4>()).and(fields.record())?;
            let (place, is_wanted) = (alert.path().0.to_vec(), name.is_none_or(|name| alert.name == name));
            let is_delivered = is_wanted && self.sum(&alert.queue_path()).0 <= 0;
            Some((place, is_wanted.then_some((alert, is_delivered))))
        })
    }

    /// The alerts that no webhook has taken.
    pub fn undelivered(&self, from: &[u8], most: usize) -> Page<Alert> {
        Page::collect(self.sums(&Section::Undelivered.path(), from), most, |key, sum| {
            let mut fields = Fields::of(key);
            Some((key.to_vec(), fields.fixed::<4>().and(fields.record()).filter(|_| sum.0 > 0)))
        })
    }

    /// How many alerts each limit has raised.
    pub fn alert_counts(&self) -> Vec<(String, u64)> {
        let counts = self.sums(&Section::AlertCounts.path(), &[]);
        counts.filter_map(|(key, sum)| Some((Fields::of(&key).text()?.to_owned(), sum.0.try_into().ok()?))).collect()
    }
}
