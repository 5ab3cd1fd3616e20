//! Turns envoyproxy/ratelimit's YAML into limits that make the same decisions.
//!
//! There, a descriptor walks down a tree and only the rule at which it ends applies. Here every limit that matches
//! applies. So each rule becomes a limit that asks for its exact list of keys, and that steps aside, through
//! `unless`, for the siblings that would have been chosen first at each level.

#[cfg(test)]
mod tests;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, anyhow, ensure};
use quotamesh_protocol::catalog::LimitsFile;
use quotamesh_protocol::limit::{
    Calendar, Limit, MAX_LIMITS, MAX_RATE_PERIOD, Over, Override, Pattern, Period, Quantity, Rate, Selector,
};
use quotamesh_protocol::request::MAX_LABELS;
use serde::Serialize;
use serde_saphyr::UserMessageFormatter;
use yaml::{Domain, Rule};

use super::descriptors::{self, KEYS_LABEL};

/// Leaves room in a limit's name for a number that makes it unique.
const MAX_NAME_BYTES: usize = 100;

/// What a fixed window becomes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Windows {
    /// The same decisions, at the cost of a disk write for each.
    Budgets,
    /// The same average, decided in memory.
    Rates,
}

#[derive(Serialize)]
pub(crate) struct Imported {
    pub limits_file: String,
    /// What could not be carried over.
    pub notes: Vec<String>,
}

/// Reads files, each given as its name and text. Those of one domain are merged.
pub(crate) fn import(files: &[(String, String)], windows: Windows) -> anyhow::Result<Imported> {
    let mut domains: BTreeMap<String, Vec<Rule>> = BTreeMap::new();
    for (name, text) in files {
        let file: Domain = serde_saphyr::from_str(text).map_err(|error| {
            anyhow!("{name}: {}", error.without_snippet().render_with_formatter(&UserMessageFormatter))
        })?;
        ensure!(!file.domain.is_empty(), "{name}: the domain is empty");
        domains.entry(file.domain).or_default().extend(file.descriptors);
    }
    let mut importer = Importer { windows, limits: Vec::new(), names: BTreeSet::new(), notes: Vec::new() };
    for (domain, rules) in &domains {
        importer.walk(domain, &mut Vec::new(), rules)?;
    }
    let limits_file = LimitsFile { limits: importer.limits, ..LimitsFile::default() }.to_toml();
    LimitsFile::parse(&limits_file).context("the rules make a limits file that is not valid")?;
    Ok(Imported { limits_file, notes: importer.notes })
}

struct Importer {
    windows: Windows,
    limits: Vec<Limit>,
    names: BTreeSet<String>,
    notes: Vec<String>,
}

/// A rule on the way down, and the siblings that are tried before it.
struct Step<'a> {
    rule: &'a Rule,
    outranked_by: Vec<&'a Rule>,
}

fn pattern_of(rule: &Rule) -> Pattern {
    Pattern::parse(rule.value().unwrap_or("*"))
}

fn is_exact(rule: &Rule) -> bool {
    rule.value().is_some_and(|value| !value.contains('*'))
}

/// As envoyproxy/ratelimit names a rule in its statistics.
fn name_of(domain: &str, path: &[Step]) -> String {
    path.iter().fold(domain.to_owned(), |name, Step { rule, .. }| match rule.value() {
        Some(value) => format!("{name}.{}_{value}", rule.key),
        None => format!("{name}.{}", rule.key),
    })
}

impl Importer {
    fn walk<'a>(&mut self, domain: &str, path: &mut Vec<Step<'a>>, rules: &'a [Rule]) -> anyhow::Result<()> {
        ensure!(path.len() < MAX_LABELS, "{}: rules nest at most {} deep", name_of(domain, path), MAX_LABELS - 1);
        let mut by_key: BTreeMap<&str, Vec<&Rule>> = BTreeMap::new();
        let mut seen = BTreeSet::new();
        for rule in rules {
            ensure!(!rule.key.is_empty(), "{}: a descriptor has an empty key", name_of(domain, path));
            let (key, value) = (rule.key.as_str(), rule.value());
            let value_text = value.unwrap_or_default();
            ensure!(
                seen.insert((key, value)),
                "{}: two descriptors have the key {key:?} and the value {value_text:?}",
                name_of(domain, path)
            );
            by_key.entry(key).or_default().push(rule);
        }
        for mut siblings in by_key.into_values() {
            // The order in which they are tried: exact values, then patterns as written, then the bare key.
            siblings.sort_by_key(|rule| (!is_exact(rule), rule.value().is_none()));
            let overriding = overriding(&siblings);
            for (position, &rule) in siblings.iter().enumerate() {
                let pattern = pattern_of(rule);
                let overlaps = |other: &&Rule| !is_exact(other) || pattern.matches(other.value().unwrap_or_default());
                let earlier = if is_exact(rule) { &[] } else { &siblings[..position] };
                path.push(Step { rule, outranked_by: earlier.iter().copied().filter(overlaps).collect() });
                let name = name_of(domain, path);
                self.note_losses(&name, rule);
                if !overriding.contains(&rule.value()) {
                    let overrides = if rule.value().is_none() { &overriding } else { &BTreeSet::new() };
                    self.add_limit(domain, path, overrides).context(name)?;
                }
                self.walk(domain, path, &rule.descriptors)?;
                path.pop();
            }
        }
        Ok(())
    }

    fn add_limit(&mut self, domain: &str, path: &[Step], overrides: &BTreeSet<Option<&str>>) -> anyhow::Result<()> {
        let last = path.last().expect("a rule is on its own path").rule;
        let Some(quantity) = self.quantity(last)? else { return Ok(()) };
        ensure!(self.limits.len() < MAX_LIMITS, "a catalog holds at most {MAX_LIMITS} limits");
        let mut limit = Limit::new(&self.unique_name(&name_of(domain, path)), domain, quantity);
        limit.over = if last.shadow_mode { Over::Shadow } else { Over::Reject };
        let labels = descriptors::labels(path.iter().map(|step| (step.rule.key.as_str().into(), "".into())));
        limit.when.0.insert(KEYS_LABEL.to_owned(), vec![Pattern::Exactly(labels[0].1.to_string())]);
        for (depth, (step, (label, _))) in path.iter().zip(&labels[1..]).enumerate() {
            let is_pattern = step.rule.value().is_some() && !is_exact(step.rule);
            ensure!(is_pattern || !step.rule.share_threshold, "share_threshold needs a value with a *");
            if step.rule.value().is_some() {
                limit.when.0.insert(label.to_string(), vec![pattern_of(step.rule)]);
            }
            if !is_exact(step.rule) && !step.rule.share_threshold {
                limit.per.push(label.to_string());
            }
            let mut exceptions = Vec::new();
            for &other in &step.outranked_by {
                if depth + 1 == path.len() && overrides.contains(&other.value()) {
                    let when = Selector([(label.to_string(), vec![pattern_of(other)])].into());
                    limit.overrides.extend(self.quantity(other)?.map(|quantity| Override { when, quantity }));
                } else {
                    exceptions.push(pattern_of(other));
                }
            }
            if !exceptions.is_empty() {
                limit.unless.0.insert(label.to_string(), exceptions);
            }
        }
        self.limits.push(limit);
        Ok(())
    }

    fn quantity(&self, rule: &Rule) -> anyhow::Result<Option<Quantity>> {
        let Some(rate_limit) = &rule.rate_limit else { return Ok(None) };
        let count = u64::from(rate_limit.requests_per_unit);
        Ok(rate_limit.window()?.map(|(period, length)| match self.windows {
            Windows::Rates if length <= MAX_RATE_PERIOD => Quantity::Rate(Rate { count, period: length, burst: count }),
            _ => Quantity::Budget { amount: count, calendar: Calendar::utc(period) },
        }))
    }

    fn unique_name(&mut self, name: &str) -> String {
        let stem: String =
            name.chars().take(MAX_NAME_BYTES).map(|c| if c.is_ascii_graphic() { c } else { '_' }).collect();
        let name = if self.names.contains(&stem) { format!("{stem}-{}", self.names.len()) } else { stem };
        self.names.insert(name.clone());
        name
    }

    fn note_losses(&mut self, name: &str, rule: &Rule) {
        let mut note = |text: &str| self.notes.push(format!("{name}: {text}"));
        if rule.quota_mode {
            note("`quota_mode` is not carried over: a request is refused as soon as this limit is used up");
        }
        if rule.detailed_metric || rule.value_to_metric {
            note("metrics for each value are not carried over: there are series only for each limit");
        }
        for replaced in rule.rate_limit.iter().flat_map(|rate_limit| &rate_limit.replaces) {
            note(&format!("`replaces` is not carried over: the rule named {:?} applies as well", replaced.name));
        }
        match (period_of(rule), self.windows) {
            (Some(Period::Week), Windows::Budgets) => note("the week now starts on Monday, not Thursday"),
            (Some(Period::Month), Windows::Budgets) => note("the window is now a calendar month, not 30 days"),
            (Some(Period::Year), _) => note("the window is now a calendar year, not 365 days"),
            _ => {}
        }
    }
}

fn period_of(rule: &Rule) -> Option<Period> {
    rule.rate_limit.as_ref()?.window().ok()?.map(|(period, _)| period)
}

/// The exact values that differ from their bare key only in number. As its overrides they cost one look-up in all.
fn overriding<'a>(siblings: &[&'a Rule]) -> BTreeSet<Option<&'a str>> {
    let Some((bare, others)) = siblings.split_last().filter(|(bare, _)| bare.value().is_none()) else {
        return BTreeSet::new();
    };
    let patterns: Vec<Pattern> = others.iter().filter(|rule| !is_exact(rule)).map(|rule| pattern_of(rule)).collect();
    let is_alike = |rule: &&Rule| {
        is_exact(rule)
            && period_of(rule).is_some_and(|period| period_of(bare) == Some(period))
            && rule.shadow_mode == bare.shadow_mode
            && !patterns.iter().any(|pattern| pattern.matches(rule.value().unwrap_or_default()))
    };
    others.iter().copied().filter(is_alike).map(Rule::value).collect()
}
