//! From limits to the text of a limits file.

use toml::Value;

use crate::catalog::notation::{price_text, span_text};
use crate::catalog::{QuantityFields, Scalar};
use crate::limit::{Limit, OnPartition, Over, Override, Pattern, Quantity, Selector};

struct Lines(String);

impl Lines {
    fn put(&mut self, name: &str, value: impl Into<Value>) {
        self.0 += &format!("{name} = {}\n", value.into());
    }

    fn put_some(&mut self, name: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.put(name, value);
        }
    }

    fn put_count(&mut self, name: &str, count: Option<u64>) {
        self.put_some(name, count.map(|count| i64::try_from(count).unwrap_or(i64::MAX)));
    }

    fn put_selector(&mut self, name: &str, selector: &Selector) {
        let text = |(Pattern::Exactly(text) | Pattern::Glob(text)): &Pattern| Value::from(text.as_str());
        let values = |patterns: &[Pattern]| match patterns {
            [only] => text(only),
            _ => Value::Array(patterns.iter().map(text).collect()),
        };
        let table: toml::Table = selector.0.iter().map(|(label, patterns)| (label.clone(), values(patterns))).collect();
        self.put_some(name, Some(table).filter(|table| !table.is_empty()));
    }

    fn put_quantity(&mut self, quantity: &Quantity, default: Option<&Quantity>) {
        for (name, value) in QuantityFields::of(quantity, default).given() {
            match value {
                Scalar::Number(count) => self.put_count(name, Some(*count)),
                Scalar::Text(text) => self.put(name, text.as_str()),
            }
        }
    }

    fn put_over(&mut self, over: &Over) {
        match over {
            Over::Reject => {}
            Over::Queue => self.put("over", "queue"),
            Over::Degrade => self.put("over", "degrade"),
            Over::Shadow => self.put("over", "shadow"),
            Over::Bill { overage_cap, authorized_by, price } => {
                self.put("over", "bill");
                self.put_count("overage_cap", Some(*overage_cap));
                self.put("authorized_by", authorized_by.as_str());
                self.put("price", price_text(price));
            }
        }
    }
}

pub(super) fn resource(name: &str) -> String {
    let mut lines = Lines("[[resource]]\n".to_owned());
    lines.put("name", name);
    lines.put("unmatched", "reject");
    lines.0
}

pub fn limit_text<'a>(limit: &Limit, overrides: impl IntoIterator<Item = &'a Override>) -> String {
    let usual = Limit::new("", "", limit.quantity.clone());
    let mut lines = Lines("[[limit]]\n".to_owned());
    lines.put("name", limit.name.as_str());
    lines.put("resource", limit.resource.as_str());
    lines.put_some("per", (!limit.per.is_empty()).then(|| limit.per.clone()));
    lines.put_selector("when", &limit.when);
    lines.put_selector("unless", &limit.unless);
    lines.put_quantity(&limit.quantity, None);
    match limit.on_partition {
        OnPartition::Auto => {}
        OnPartition::Keep => lines.put("on_partition", "keep"),
        OnPartition::Stop => lines.put("on_partition", "stop"),
    }
    lines.put_count("emergency", (limit.emergency != usual.emergency).then_some(limit.emergency));
    lines.put_some("max_wait", (limit.max_wait != usual.max_wait).then(|| span_text(limit.max_wait)));
    lines.put_over(&limit.over);
    lines.put_some("charge_refused", limit.charge_refused.then_some(true));
    lines.put_some("home", limit.home.as_deref());
    lines.put_count("max_keys", (limit.max_keys != usual.max_keys).then_some(limit.max_keys));
    lines.put_some("soft", (!limit.soft.is_empty()).then(|| limit.soft.clone()));
    lines.put_some("unit", limit.unit.as_deref());
    lines.put_some("adjustable", limit.adjustable.then_some(true));
    lines.put_count("auto_approve_up_to", limit.auto_approve_up_to);
    for rule in overrides {
        lines.0 += "\n[[limit.override]]\n";
        lines.put_selector("when", &rule.when);
        lines.put_quantity(&rule.quantity, Some(&limit.quantity));
    }
    lines.0
}
