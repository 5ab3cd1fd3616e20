//! Overrides of single keys. They go straight into the log, since there may be a million of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::notation::quoted;
use super::table::suggest;
use super::{Author, Proposal, QuantityFields, Refused};
use crate::Key;
use crate::charter::{ActiveLimit, Charter, Entry, KeyOverride};
use crate::limit::{Limit, Quantity};
use crate::meter::{Audit, MAX_AUDIT_TEXT_BYTES};
use crate::request::MAX_LABEL_BYTES;

/// Changes in one call, and so in one entry of the log.
pub const MAX_CHANGES: usize = 100_000;
/// Up to this many changes get an audit record each; more are listed together.
const MAX_AUDITED_SINGLY: usize = 100;

/// A key's new override; `None` removes it.
pub type Change = (Key, Option<KeyOverride>);

pub fn find_limit<'a>(charter: &'a Charter, name: &str) -> Result<&'a Arc<ActiveLimit>, Refused> {
    charter.limit(name).ok_or_else(|| Refused::Unknown(format!("no limit is named {}", quoted(name))))
}

/// The key that `labels` name. They must be exactly the limit's `per` labels.
pub fn key_of(limit: &Limit, labels: &BTreeMap<String, String>) -> Result<Key, Refused> {
    for (label, value) in labels {
        if !limit.per.contains(label) {
            let per: Vec<&str> = limit.per.iter().map(String::as_str).collect();
            let mend =
                if per.is_empty() { "it has one counter, so give none".to_owned() } else { suggest(label, &per) };
            return Err(Refused::invalid(label, format!("the limit does not count per this label; {mend}")));
        }
        if value.len() > MAX_LABEL_BYTES {
            return Err(Refused::invalid(label, format!("a label's value has at most {MAX_LABEL_BYTES} bytes")));
        }
    }
    (limit.key(|label| labels.get(label).map(String::as_str)))
        .map_err(|label| Refused::invalid(label, "the limit counts per this label, so give its value"))
}

pub fn labels_of(limit: &Limit, key: &Key) -> BTreeMap<String, String> {
    limit.per.iter().cloned().zip(key.values().map(str::to_owned)).collect()
}

/// `budget 500/month, until 2027-03-01T00:00:00Z`.
pub fn describe(rule: &KeyOverride) -> String {
    let until = rule.expires_ms.and_then(|ms| Timestamp::from_millisecond(ms).ok());
    let until = until.map(|until| format!(", until {until}")).unwrap_or_default();
    format!("{}{until}", QuantityFields::of(&rule.quantity, None))
}

/// What the limits file gives `key`, whatever override the API has set.
pub fn declared(active: &ActiveLimit, key: &Key) -> Quantity {
    ActiveLimit { key_overrides: Arc::default(), ..active.clone() }.quantity_for(key).clone()
}

fn standing(active: &ActiveLimit, key: &Key, rule: Option<&KeyOverride>) -> String {
    rule.map_or_else(|| format!("no override ({})", QuantityFields::of(&declared(active, key), None)), describe)
}

/// The entry that makes `changes`, unless they are all so already.
pub fn propose(active: &ActiveLimit, mut changes: Vec<Change>, author: &Author, action: &str) -> Option<Proposal> {
    changes.retain(|(key, rule)| active.key_overrides.get(key) != rule.as_ref());
    let is_bulk = changes.len() > MAX_AUDITED_SINGLY;
    let mut audits: Vec<Audit> = Vec::new();
    for (key, rule) in &changes {
        let texts = [active.key_overrides.get(key), rule.as_ref()].map(|rule| standing(active, key, rule));
        let [before, after] = texts.map(|text| if is_bulk { format!("{key:?}: {text}\n") } else { text });
        let fits = |text: &str, more: &str| text.len() + more.len() <= MAX_AUDIT_TEXT_BYTES;
        match audits.last_mut() {
            Some(Audit { before: Some(befores), after: Some(afters), .. })
                if is_bulk && fits(befores, &before) && fits(afters, &after) =>
            {
                befores.push_str(&before);
                afters.push_str(&after);
            }
            _ => audits.push(Audit {
                subject: (!is_bulk).then(|| key.to_string()),
                before: Some(before),
                after: Some(after),
                ..author.audit(action, Some(&active.limit.name))
            }),
        }
    }
    let limit = active.limit.name.clone();
    (!changes.is_empty()).then_some(Proposal { entry: Entry::Overrides { limit, changes }, audits })
}

/// When the next override runs out, in Unix milliseconds.
pub fn next_expiry(charter: &Charter) -> Option<i64> {
    charter.live_limits().flat_map(|active| active.key_overrides.values()).filter_map(|rule| rule.expires_ms).min()
}

/// On the leader: the removal of one limit's overrides that have run out.
pub fn expire(charter: &Charter, time_ms: i64) -> Option<Proposal> {
    let author = Author { name: "expiry".to_owned(), reason: None, time_ms };
    charter.live_limits().find_map(|active| {
        let expired = active.key_overrides.iter().filter(|(_, rule)| rule.is_expired(time_ms));
        let keys: Vec<Key> = expired.map(|(key, _)| key.clone()).take(MAX_CHANGES).collect();
        let removal =
            propose(active, keys.iter().map(|key| (key.clone(), None)).collect(), &author, "override.expire")?;
        Some(Proposal { entry: Entry::Expire { limit: active.limit.name.clone(), keys, wall_ms: time_ms }, ..removal })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::charter::{CatalogChange, Identity};
    use crate::{NodeId, Span};

    #[test]
    fn an_override_renewed_while_its_expiry_is_on_the_way_stays() {
        let founder = Identity {
            id: NodeId(1),
            name: String::new(),
            region: String::new(),
            address: String::new(),
            public_key: [0; 32],
        };
        let limit = Limit { per: vec!["org".to_owned()], ..Limit::new("seats", "seats", Quantity::Allocation(5)) };
        let catalog = CatalogChange { put: vec![limit], ..CatalogChange::default() };
        let set = |org, expires_ms| {
            let rule = KeyOverride { quantity: Quantity::Allocation(9), expires_ms: Some(expires_ms) };
            Entry::Overrides { limit: "seats".to_owned(), changes: vec![(Key::of([org]), Some(rule))] }
        };
        let mut charter = Charter::default();
        charter.apply(1, 1, Entry::Found { lease: Span::ZERO, members: vec![founder], catalog }).unwrap();
        charter.apply(2, 1, set("lapsed", 100)).unwrap();
        charter.apply(3, 1, set("renewed", 100)).unwrap();
        let expiry = expire(&charter, 100).unwrap().entry;
        charter.apply(4, 2, set("renewed", 900)).unwrap();
        charter.apply(5, 2, expiry).unwrap();
        assert_eq!(charter.limit("seats").unwrap().key_overrides.keys().collect::<Vec<_>>(), [&Key::of(["renewed"])]);
    }
}
