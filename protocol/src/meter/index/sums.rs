//! The keys of the aggregates. Every value is a pair of sums, so the order of events does not matter.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::codec::Sink;
use crate::meter::table::{Bytes, Cell};
use crate::meter::{Counter, Event, EventKind, Outcome};
use crate::{Key, LimitId, codec};

/// UTF-8 holds neither byte, and a [`Key`] only the first.
const END_OF_TEXT: u8 = 0xff;
const END_OF_LIST: u8 = 0xfe;
/// Label sets up to this size are listed under each label. Listing larger ones would cost the square of their
/// size, so they lie apart, where every query looks.
const MAX_LISTED_BYTES: usize = 1_024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sum(pub i128, pub i128);

/// The first byte of a key. The numbers are part of the stored format.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Section {
    /// Resource, whether wide, labels, kind, outcome, unit, minute: amount and events.
    Usage = 0,
    /// Resource, a label that is not the first of its set, the set: events.
    Labels = 1,
    /// Counter, terms: used and credited that no statement holds yet.
    Unstated = 2,
    /// Counter: what this node's ledger was charged, and the overage in that.
    Ledger = 3,
    /// A refund's event: how many of it this node owes its ledger.
    Refunds = 4,
    /// Limit name, key, limit, window, version, statement.
    Statements = 5,
    /// Counter, threshold, alert.
    Alerts = 6,
    /// Threshold, alert: times raised less times delivered.
    Undelivered = 7,
    /// Limit name: alerts raised.
    AlertCounts = 8,
    /// Counter: used and credited that statements hold.
    Stated = 9,
}

/// Builds a key, field by field.
#[derive(Clone)]
pub(crate) struct Path(pub Bytes);

/// Takes a key apart again.
pub(crate) struct Fields<'a>(&'a [u8]);

/// One key of a limit in one window.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CounterId {
    pub limit: LimitId,
    pub window: Option<i64>,
    pub key: Key,
}

/// A key of [`Section::Usage`], without its minute.
pub(crate) struct Series<'a> {
    pub resource: &'a str,
    pub labels: Vec<(&'a str, &'a str)>,
    pub kind: EventKind,
    pub outcome: Outcome,
    pub unit: Option<String>,
}

impl Sum {
    pub const ONE: Sum = Sum(1, 0);
    pub const MINUS_ONE: Sum = Sum(-1, 0);

    pub fn is_zero(&self) -> bool {
        *self == Sum(0, 0)
    }
}

impl Cell for Sum {
    const HASHED: bool = false;
    const TYPICAL_BYTES: usize = 6;

    fn combine(&mut self, other: Sum) {
        *self = Sum(self.0.wrapping_add(other.0), self.1.wrapping_add(other.1));
    }

    fn prune(&mut self, _: i64) -> bool {
        !self.is_zero()
    }
}

impl Section {
    pub fn path(self) -> Path {
        Path(Bytes::from_slice(&[self as u8]))
    }
}

impl Sink for Path {
    #[inline(always)]
    fn add(&mut self, bytes: &[u8]) {
        match bytes {
            [byte] => self.0.push(*byte),
            _ => self.0.extend_from_slice(bytes),
        }
    }
}

impl Path {
    #[inline]
    pub fn bytes(mut self, bytes: &[u8]) -> Path {
        self.add(bytes);
        self
    }

    pub fn text(self, text: &str) -> Path {
        self.bytes(text.as_bytes()).bytes(&[END_OF_TEXT])
    }

    pub fn key(self, key: &Key) -> Path {
        self.bytes(key.as_bytes()).bytes(&[END_OF_LIST])
    }

    pub fn window(self, limit: LimitId, window: Option<i64>) -> Path {
        self.bytes(&limit.0.to_be_bytes()).bytes(&(window.unwrap_or(i64::MIN) ^ i64::MIN).to_be_bytes())
    }

    pub fn counter(self, counter: &CounterId) -> Path {
        self.window(counter.limit, counter.window).key(&counter.key)
    }

    /// A whole record, as the last field.
    pub fn record(mut self, record: &impl Serialize) -> Path {
        codec::encode_onto(&mut self, record);
        self
    }
}

impl<'a> Fields<'a> {
    pub fn of(key: &'a [u8]) -> Fields<'a> {
        Fields(key.get(1..).unwrap_or_default())
    }

    pub fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    pub fn text(&mut self) -> Option<&'a str> {
        std::str::from_utf8(self.until(END_OF_TEXT)?).ok()
    }

    pub fn key(&mut self) -> Option<Key> {
        self.until(END_OF_LIST).map(Key::from_bytes)
    }

    pub fn window(&mut self) -> Option<(LimitId, Option<i64>)> {
        let (limit, number) = (u32::from_be_bytes(self.fixed()?), i64::from_be_bytes(self.fixed()?) ^ i64::MIN);
        Some((LimitId(limit), (number != i64::MIN).then_some(number)))
    }

    pub fn counter(&mut self) -> Option<CounterId> {
        let (limit, window) = self.window()?;
        Some(CounterId { limit, window, key: self.key()? })
    }

    pub fn record<T: DeserializeOwned>(&self) -> Option<T> {
        codec::decode(self.0).ok()
    }

    fn until(&mut self, end: u8) -> Option<&'a [u8]> {
        let (field, rest) = self.0.split_at(self.0.iter().position(|byte| *byte == end)?);
        self.0 = &rest[1..];
        Some(field)
    }
}

impl Counter {
    pub(crate) fn id(&self) -> CounterId {
        CounterId { limit: self.limit, window: self.window.map(|window| window.number), key: self.key.clone() }
    }
}

/// Where a resource's usage starts: its wide label sets, or the others.
pub(crate) fn usage_of(resource: &str, is_wide: bool) -> Path {
    Section::Usage.path().text(resource).bytes(&[is_wide.into()])
}

/// Where the label sets that hold a label are listed.
pub(crate) fn listing_of(resource: &str, name: &str, value: &str) -> Path {
    Section::Labels.path().text(resource).text(name).text(value)
}

/// The entries that `event` adds to the usage, `sign` times.
pub(super) fn usage_entries(event: &Event, sign: i128, mut add: impl FnMut(Path, Sum)) {
    let set = event.labels.iter().fold(Path(Bytes::new()), |set, (name, value)| set.text(name).text(value));
    let set = set.bytes(&[END_OF_LIST]).0;
    let (is_wide, count) = (set.len() > MAX_LISTED_BYTES, sign * i128::from(event.count));
    for (name, value) in event.labels.iter().skip(1).filter(|_| !is_wide) {
        add(listing_of(&event.resource, name, value).bytes(&set), Sum(0, count));
    }
    let series = usage_of(&event.resource, is_wide).bytes(&set).record(&(event.kind, event.outcome, &event.unit));
    add(series.bytes(&event.minute().to_be_bytes()), Sum(sign * i128::from(event.amount), count));
}

/// Splits a key of [`Section::Usage`] into its series and its minute.
pub(crate) fn split_minute(key: &[u8]) -> Option<(&[u8], u32)> {
    key.split_last_chunk().map(|(series, minute)| (series, u32::from_be_bytes(*minute)))
}

impl<'a> Series<'a> {
    pub fn parse(series: &'a [u8]) -> Option<Series<'a>> {
        let mut fields = Fields::of(series);
        let (resource, _is_wide, mut labels) = (fields.text()?, fields.fixed::<1>()?, Vec::new());
        let mut set = Fields(fields.until(END_OF_LIST)?);
        while !set.0.is_empty() {
            labels.push((set.text()?, set.text()?));
        }
        let (kind, outcome, unit) = fields.record()?;
        Some(Series { resource, labels, kind, outcome, unit })
    }

    pub fn label(&self, name: &str) -> Option<&'a str> {
        self.labels.iter().find(|(label, _)| *label == name).map(|(_, value)| *value)
    }
}
