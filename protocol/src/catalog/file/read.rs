//! From the tables of a limits file to limits.

use std::collections::{BTreeMap, BTreeSet};

use super::LimitsFile;
use crate::catalog::notation::{parse_count, parse_price, parse_span, quoted, span_text};
use crate::catalog::table::{Fault, Field, Table, check_name};
use crate::catalog::{QuantityFields, Scalar};
use crate::limit::{
    Kind, Limit, MAX_LIMITS, MAX_PATTERN_OVERRIDES, OnPartition, Over, Override, Pattern, Quantity, Selector,
};
use crate::request::{MAX_LABEL_BYTES, MAX_LABELS, MAX_WAIT};

/// Values of one label in a `when`; a request is compared with each.
const MAX_WHEN_VALUES: usize = 1_000;
const MAX_SOFT_THRESHOLDS: usize = 16;

#[rustfmt::skip]
const LIMIT_FIELDS: &[&str] = &[
    "name", "resource", "per", "when", "unless", "rate", "burst", "budget", "timezone", "anchor_day", "allocation",
    "concurrent", "override", "on_partition", "emergency", "max_wait", "over", "overage_cap", "authorized_by", "price",
    "charge_refused", "home", "max_keys", "soft", "unit", "adjustable", "auto_approve_up_to",
];
const OVERRIDE_FIELDS: &[&str] =
    &["when", "rate", "burst", "budget", "timezone", "anchor_day", "allocation", "concurrent"];

pub(super) fn file(top: Table<'_>, faults: &mut Vec<Fault>) -> Result<LimitsFile, Fault> {
    let entries = top.items("limit");
    if let Some(extra) = entries.get(MAX_LIMITS) {
        return Err(extra.fault(format!("a file holds at most {MAX_LIMITS} limits; use `per` and overrides")));
    }
    let (mut limits, mut names, mut homes) = (Vec::new(), BTreeSet::new(), BTreeMap::new());
    for entry in entries {
        let outcome = entry.table(LIMIT_FIELDS, |_| None).and_then(|table| {
            let limit = limit(table, faults)?;
            if !names.insert(limit.name.clone()) {
                return Err(table.fault("name", format!("an earlier limit is named {:?}; rename one", limit.name)));
            }
            match limit.home.as_ref().map(|home| (home, homes.entry(limit.resource.clone()).or_insert(home.clone()))) {
                Some((home, other)) if home != other => Err(table.fault(
                    "home",
                    format!("an earlier limit on {:?} has the home {other:?}; give them the same one", limit.resource),
                )),
                _ => Ok(limit),
            }
        });
        match outcome {
            Ok(limit) => limits.push(limit),
            Err(fault) => faults.push(fault),
        }
    }
    // A resource's limits may be among those that failed.
    let reject_unmatched = if faults.is_empty() { rejecting_resources(top, &limits)? } else { Vec::new() };
    Ok(LimitsFile { limits, reject_unmatched })
}

fn rejecting_resources(top: Table<'_>, limits: &[Limit]) -> Result<Vec<String>, Fault> {
    let limited: BTreeSet<&String> = limits.iter().map(|limit| &limit.resource).collect();
    let mut rejects = BTreeMap::new();
    for entry in top.items("resource") {
        let table = entry.table(&["name", "unmatched"], |_| None)?;
        let name = table.require("name")?.as_name()?;
        if !limited.contains(&name) {
            return Err(table.fault("name", format!("no limit has the resource {name:?}; check its spelling")));
        }
        if rejects.insert(name, table.require("unmatched")?.choice(&[("allow", false), ("reject", true)])?).is_some() {
            return Err(table.fault("name", "an earlier [[resource]] has this name; remove one"));
        }
    }
    Ok(rejects.into_iter().filter_map(|(name, rejects)| rejects.then_some(name)).collect())
}

fn limit(table: Table<'_>, faults: &mut Vec<Fault>) -> Result<Limit, Fault> {
    let name = table.require("name")?.as_name()?;
    if !name.is_ascii() {
        return Err(table.fault("name", "it is sent in HTTP headers, which hold only ASCII; respell it"));
    }
    let usual = Limit::new(&name, &table.require("resource")?.as_name()?, quantity(table, None)?);
    let count = |name| table.optional(name, |field| field.parse(parse_count));
    let partitions = [("auto", OnPartition::Auto), ("keep", OnPartition::Keep), ("stop", OnPartition::Stop)];
    let mut limit = Limit {
        per: per(table)?,
        when: table.optional("when", selector)?.unwrap_or_default(),
        unless: table.optional("unless", selector)?.unwrap_or_default(),
        on_partition: table.optional("on_partition", |field| field.choice(&partitions))?.unwrap_or_default(),
        emergency: count("emergency")?.unwrap_or(usual.emergency),
        max_wait: table.optional("max_wait", |field| field.parse(parse_span))?.unwrap_or(usual.max_wait),
        over: over(table)?,
        charge_refused: table.optional("charge_refused", Field::flag)?.unwrap_or(usual.charge_refused),
        home: table.optional("home", Field::as_name)?,
        max_keys: count("max_keys")?.unwrap_or(usual.max_keys),
        soft: soft(table)?,
        unit: table.optional("unit", Field::as_caption)?,
        adjustable: table.optional("adjustable", Field::flag)?.unwrap_or(usual.adjustable),
        auto_approve_up_to: count("auto_approve_up_to")?,
        ..usual
    };
    check_together(table, &limit)?;
    limit.overrides = overrides(table, &limit, faults);
    Ok(limit)
}

fn check_together(table: Table<'_>, limit: &Limit) -> Result<(), Fault> {
    let for_rates = ["on_partition", "emergency"].into_iter().find(|name| table.get(name).is_some());
    if let Some(name) = for_rates.filter(|_| limit.quantity.kind() != Kind::Rate) {
        return Err(
            table.fault(name, "it is for rates only, since a cut-off node spends the stock it holds; remove it")
        );
    }
    if !limit.soft.is_empty() && matches!(limit.quantity.kind(), Kind::Rate | Kind::Concurrent) {
        return Err(table.fault("soft", "it alerts on metered usage, so only on a budget or an allocation; remove it"));
    }
    if limit.max_wait > MAX_WAIT {
        return Err(table.fault("max_wait", format!("no request waits longer than {}; lower it", span_text(MAX_WAIT))));
    }
    if limit.max_keys == 0 {
        return Err(table.fault("max_keys", "0 would refuse every key; write 1 or more, or remove it"));
    }
    if limit.auto_approve_up_to.is_some() && !limit.adjustable {
        return Err(table.fault("auto_approve_up_to", "no increase can be requested; add `adjustable = true`"));
    }
    Ok(())
}

fn quantity(table: Table<'_>, default: Option<&Quantity>) -> Result<Quantity, Fault> {
    QuantityFields::gather(|name| table.optional(name, |field| field.text().map(Scalar::Text)))?
        .resolve(default)
        .map_err(|error| table.fault(error.field, error.problem))
}

fn per(table: Table<'_>) -> Result<Vec<String>, Fault> {
    let mut labels = Vec::new();
    for item in table.items("per") {
        let label = item.as_name()?;
        if label.contains(',') {
            return Err(item.fault("a comma is inside the quotes; write a list, as in [\"org\", \"project\"]"));
        }
        if labels.contains(&label) || labels.len() == MAX_LABELS {
            return Err(item.fault(format!("it takes up to {MAX_LABELS} labels, each once; remove {label:?}")));
        }
        labels.push(label);
    }
    Ok(labels)
}

fn selector(field: &Field<'_>) -> Result<Selector, Fault> {
    let entries = field.entries()?;
    if entries.len() > MAX_LABELS {
        return Err(field.fault(format!("a request has at most {MAX_LABELS} labels, so this would never match")));
    }
    let pattern = |text: &str| match text.len() {
        ..=MAX_LABEL_BYTES => Ok(Pattern::parse(text)),
        _ => Err(format!("a label's value has at most {MAX_LABEL_BYTES} bytes, so this would never match")),
    };
    let condition = |entry: Field<'_>| {
        check_name(entry.name).map_err(|problem| field.fault(problem))?;
        let values = entry.items();
        if !(1..=MAX_WHEN_VALUES).contains(&values.len()) {
            return Err(entry.fault(format!("list 1 to {MAX_WHEN_VALUES} values, or write \"*\" for any")));
        }
        Ok((entry.name.to_owned(), values.iter().map(|value| value.parse(pattern)).collect::<Result<_, _>>()?))
    };
    entries.into_iter().map(condition).collect::<Result<_, _>>().map(Selector)
}

fn over(table: Table<'_>) -> Result<Over, Fault> {
    let policies = [
        ("reject", Some(Over::Reject)),
        ("queue", Some(Over::Queue)),
        ("degrade", Some(Over::Degrade)),
        ("bill", None),
        ("shadow", Some(Over::Shadow)),
    ];
    let Some(policy) = table.optional("over", |field| field.choice(&policies))?.unwrap_or(Some(Over::Reject)) else {
        let need =
            |name| table.get(name).ok_or_else(|| table.fault("over", format!("\"bill\" needs `{name}`; add it")));
        return Ok(Over::Bill {
            overage_cap: need("overage_cap")?.parse(parse_count)?,
            authorized_by: need("authorized_by")?.as_caption()?,
            price: need("price")?.parse(parse_price)?,
        });
    };
    match ["overage_cap", "authorized_by", "price"].into_iter().find_map(|name| table.get(name)) {
        Some(stray) => Err(stray.fault("it has no effect without `over = \"bill\"`; add that, or remove it")),
        None => Ok(policy),
    }
}

fn soft(table: Table<'_>) -> Result<Vec<f64>, Fault> {
    let fraction = |text: &str| {
        let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
        (number.trim().parse::<f64>().ok().map(|number| number / whole))
            .filter(|fraction| *fraction > 0.0 && *fraction <= 1.0)
            .ok_or_else(|| format!("{} is not a fraction of the limit; write 0.8 or \"80%\"", quoted(text)))
    };
    let mut fractions = table.items("soft").iter().map(|item| item.parse(fraction)).collect::<Result<Vec<_>, _>>()?;
    fractions.sort_by(f64::total_cmp);
    fractions.dedup();
    match fractions.len() {
        ..=MAX_SOFT_THRESHOLDS => Ok(fractions),
        _ => Err(table.fault("soft", format!("it takes at most {MAX_SOFT_THRESHOLDS} thresholds; remove some"))),
    }
}

fn overrides(table: Table<'_>, limit: &Limit, faults: &mut Vec<Fault>) -> Vec<Override> {
    let (mut seen, mut patterns) = (BTreeSet::new(), 0);
    let misplaced = |name: &str| {
        LIMIT_FIELDS.contains(&name).then_some("it belongs to the limit, so move it above the first [[limit.override]]")
    };
    let mut read = |entry: &Field<'_>| {
        let table = entry.table(OVERRIDE_FIELDS, misplaced)?;
        let when = selector(&table.require("when")?)?;
        if let Some(label) = when.0.keys().find(|label| !limit.per.contains(label)) {
            let problem = format!("{label:?} is not in the limit's `per`; add it there, or write a second limit");
            return Err(table.fault("when", problem));
        }
        if when.0.is_empty() {
            return Err(table.fault("when", "it names no label; change the limit itself, or name one from `per`"));
        }
        if !seen.insert(when.clone()) {
            return Err(table.fault("when", "an earlier override has the same labels; remove one"));
        }
        patterns += usize::from(when.single_key(&limit.per).is_none());
        if patterns > MAX_PATTERN_OVERRIDES {
            let problem = format!("at most {MAX_PATTERN_OVERRIDES} overrides may match several keys; name single keys");
            return Err(table.fault("when", problem));
        }
        Ok(Override { when, quantity: quantity(table, Some(&limit.quantity))? })
    };
    table.items("override").iter().filter_map(|entry| read(entry).map_err(|fault| faults.push(fault)).ok()).collect()
}
