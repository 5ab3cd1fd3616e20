//! Adds up the aggregates that a query selects.

use std::collections::BTreeMap;
use std::ops::Range;

use super::event::MINUTE_MS;
use super::index::{Path, Section, Series, listing_of, split_minute, usage_of};
use super::table::Bytes;
use super::{EventKind, Outcome, View};
use crate::limit::Calendar;

/// The memory that an answer may take: about 400,000 rows with short labels.
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// Entries that are read of each filter, to find the one that selects least.
const PROBE_ENTRIES: usize = 512;
/// A seek costs about as much as passing over this many entries.
const SEEK_COST: usize = 128;

#[derive(Clone, Debug, Default)]
pub struct UsageQuery {
    pub resource: Option<String>,
    /// Labels that must have these values.
    pub filters: Vec<(String, String)>,
    /// Labels to group by. `kind`, `outcome`, `resource` and `unit` stand for those where there is no such label.
    pub by: Vec<String>,
    pub from_ms: Option<i64>,
    pub to_ms: Option<i64>,
    pub step: Option<Step>,
    /// With neither of these, only what is billed is counted.
    pub kind: Option<EventKind>,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Counted from 1970.
    Minutes(std::num::NonZeroU32),
    Calendar(Calendar),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    pub total: i128,
    pub events: i128,
    /// The query's times, widened to whole minutes.
    pub from_ms: Option<i64>,
    pub to_ms: Option<i64>,
    /// By time, then group. There are none without `by` or `step`.
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub start_ms: Option<i64>,
    /// In the order of `by`.
    pub group: Vec<Option<String>>,
    pub resource: String,
    pub unit: Option<String>,
    pub amount: i128,
    pub events: i128,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the answer has too many rows; narrow `where`, `from` and `to`, or take a longer `step`")]
pub struct TooManyRows;

type Group = (Vec<Option<String>>, String, Option<String>);

/// Reads a slice at a time, so that a query of everything holds up no other.
pub struct UsageScan {
    query: UsageQuery,
    minutes: Range<u32>,
    /// Prefixes that are still to be read, of usage or of a listing, and where to go on in each.
    ranges: Vec<(Path, Bytes)>,
    usage: Usage,
    /// Numbered as they are met.
    groups: BTreeMap<Group, usize>,
    /// By number: what a row of that group takes.
    sizes: Vec<usize>,
    sums: BTreeMap<(Option<i64>, usize), (i128, i128)>,
    bytes: usize,
    /// The step that the last entry fell in.
    step_ms: Range<i64>,
}

impl UsageScan {
    pub fn new(view: &View<'_>, query: UsageQuery) -> UsageScan {
        let minute = |ms: i64| ms.div_euclid(MINUTE_MS).clamp(0, u32::MAX.into()) as u32;
        let from = query.from_ms.map(minute);
        let to = query.to_ms.map(|ms| minute(ms.saturating_add(MINUTE_MS - 1)));
        let in_ms = |minute| i64::from(minute) * MINUTE_MS;
        UsageScan {
            ranges: plan(view, &query).into_iter().map(|prefix| (prefix, Bytes::new())).collect(),
            minutes: from.unwrap_or(0)..to.unwrap_or(u32::MAX),
            usage: Usage { from_ms: from.map(in_ms), to_ms: to.map(in_ms), ..Usage::default() },
            query,
            groups: BTreeMap::new(),
            sizes: Vec::new(),
            sums: BTreeMap::new(),
            bytes: 0,
            step_ms: 0..0,
        }
    }

    /// Gives the answer once it has read all.
    pub fn advance(&mut self, view: &View<'_>) -> Option<Result<Usage, TooManyRows>> {
        let mut left = view.config.slice() * 16;
        while left > 0 && self.bytes <= MAX_ANSWER_BYTES {
            let Some((prefix, from)) = self.ranges.pop() else { return Some(Ok(self.finish())) };
            let next = match prefix.0[0] == Section::Labels as u8 {
                true => self.read_listing(view, &prefix, &from),
                false => self.read_usage(view, &prefix, &from, &mut left),
            };
            self.ranges.splice(0..0, next.map(|from| (prefix, from)));
            left = left.saturating_sub(SEEK_COST);
        }
        (self.bytes > MAX_ANSWER_BYTES).then_some(Err(TooManyRows))
    }

    fn read_listing(&mut self, view: &View<'_>, prefix: &Path, from: &[u8]) -> Option<Bytes> {
        let (resource, mut sets) = (self.query.resource.as_deref()?, view.sums(prefix, from));
        for (key, _) in sets.by_ref().take(PROBE_ENTRIES) {
            self.ranges.push((usage_of(resource, false).bytes(&key[prefix.0.len()..]), Bytes::new()));
        }
        sets.next().map(|(key, _)| key)
    }

    /// Gives the key to go on from, if it stops early or can skip far.
    fn read_usage(&mut self, view: &View<'_>, prefix: &Path, from: &[u8], left: &mut usize) -> Option<Bytes> {
        let (mut current, mut group, mut passed) = (Bytes::new(), None, 0);
        for (key, sum) in view.sums(prefix, from) {
            if *left == 0 {
                return Some(key);
            }
            *left -= 1;
            let Some((series, minute)) = split_minute(&key) else { continue };
            if *series != *current {
                (current, group, passed) = (Bytes::from_slice(series), self.group_of(series), 0);
            }
            match group.filter(|_| self.minutes.contains(&minute)) {
                Some(group) => self.add(group, minute, sum.0, sum.1),
                None if passed < SEEK_COST => passed += 1,
                None => {
                    let next =
                        if group.is_some() && minute < self.minutes.start { self.minutes.start } else { u32::MAX };
                    return Some(Path(current).bytes(&next.to_be_bytes()).0);
                }
            }
        }
        None
    }

    /// `None` if the query does not select the series.
    fn group_of(&mut self, series: &[u8]) -> Option<usize> {
        let (series, query) = (Series::parse(series)?, &self.query);
        let is_counted = match (query.kind, query.outcome) {
            (None, None) => series.kind.is_billed() && series.outcome.is_billed(),
            (None, Some(outcome)) => series.outcome == outcome && (series.kind.is_billed() || !outcome.is_billed()),
            (Some(kind), outcome) => series.kind == kind && outcome.is_none_or(|outcome| series.outcome == outcome),
        };
        if !is_counted || !query.filters.iter().all(|(name, value)| series.label(name) == Some(value)) {
            return None;
        }
        let field = |name: &String| match (series.label(name), name.as_str()) {
            (Some(value), _) => Some(value.to_owned()),
            (None, "kind") => Some(format!("{:?}", series.kind).to_lowercase()),
            (None, "outcome") => Some(format!("{:?}", series.outcome).to_lowercase()),
            (None, "resource") => Some(series.resource.to_owned()),
            (None, "unit") => series.unit.clone(),
            (None, _) => None,
        };
        let (group, known): (Group, _) = (
            (query.by.iter().map(field).collect(), series.resource.to_owned(), series.unit.clone()),
            self.groups.len(),
        );
        let bytes = size_of_group(&group);
        let number = *self.groups.entry(group).or_insert(known);
        self.bytes += if number == known { bytes } else { 0 };
        self.sizes.resize(self.groups.len(), bytes);
        Some(number)
    }

    fn add(&mut self, group: usize, minute: u32, amount: i128, events: i128) {
        self.usage.total = self.usage.total.saturating_add(amount);
        self.usage.events = self.usage.events.saturating_add(events);
        if self.query.step.is_none() && self.query.by.is_empty() {
            return;
        }
        let at_ms = i64::from(minute) * MINUTE_MS;
        if let Some(step) = self.query.step.as_ref().filter(|_| !self.step_ms.contains(&at_ms)) {
            self.step_ms = step.around(at_ms);
        }
        let (start_ms, rows) = (self.query.step.as_ref().map(|_| self.step_ms.start), self.sums.len());
        let sums = self.sums.entry((start_ms, group)).or_default();
        *sums = (sums.0.saturating_add(amount), sums.1.saturating_add(events));
        self.bytes += (self.sums.len() - rows) * self.sizes[group];
    }

    fn finish(&mut self) -> Usage {
        let mut groups: Vec<_> = self.groups.iter().collect();
        groups.sort_by_key(|(_, number)| **number);
        let sums = self.sums.iter().filter(|(_, sums)| **sums != (0, 0));
        let row = |(&(start_ms, number), &(amount, events)): (&(Option<i64>, usize), &(i128, i128))| {
            let (group, resource, unit) = groups[number].0.clone();
            Row { start_ms, group, resource, unit, amount, events }
        };
        let mut rows: Vec<Row> = sums.map(row).collect();
        rows.sort_by(|a, b| {
            (a.start_ms, &a.group, &a.resource, &a.unit).cmp(&(b.start_ms, &b.group, &b.resource, &b.unit))
        });
        Usage { rows, ..self.usage }
    }
}

impl Step {
    fn around(&self, at_ms: i64) -> Range<i64> {
        match self {
            Step::Minutes(minutes) => {
                let length = i64::from(minutes.get()) * MINUTE_MS;
                at_ms - at_ms % length..at_ms - at_ms % length + length
            }
            Step::Calendar(calendar) => {
                let window = calendar.window_at(at_ms);
                window.start_ms..window.end_ms
            }
        }
    }
}

fn size_of_group((values, resource, unit): &Group) -> usize {
    let texts = values.iter().chain([unit]).map(|text| 24 + text.as_ref().map_or(0, String::len));
    64 + resource.len() + texts.sum::<usize>()
}

/// The prefixes that hold all that `query` selects, and each entry once.
fn plan(view: &View<'_>, query: &UsageQuery) -> Vec<Path> {
    let Some(resource) = &query.resource else { return vec![Section::Usage.path()] };
    let ways = query
        .filters
        .iter()
        .map(|(name, value)| vec![usage_of(resource, false).text(name).text(value), listing_of(resource, name, value)]);
    let cost = |way: &Vec<Path>| match query.filters.len() {
        1 => 0,
        _ => way.iter().map(|prefix| view.sums(prefix, &[]).take(PROBE_ENTRIES).count()).sum::<usize>(),
    };
    let mut prefixes = ways.min_by_key(cost).unwrap_or_else(|| vec![usage_of(resource, false)]);
    prefixes.push(usage_of(resource, true));
    prefixes
}
