//! Requests to raise one key's limit, which a second person or a rule approves.

use serde::{Deserialize, Serialize};

use super::document::put;
use super::notation::quoted;
use super::overrides::{self, describe, find_limit};
use super::{Author, Catalog, Proposal, QuantityFields, Refused};
use crate::charter::{ActiveLimit, Charter, KeyOverride};
use crate::journal::Writes;
use crate::limit::Quantity;
use crate::meter::Audit;
use crate::{Key, LimitId, Span};

/// Requests that await a decision.
const MAX_PENDING: usize = 10_000;
/// The name under which a limit's own rule approves.
const RULE: &str = "auto_approve_up_to";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Increase {
    pub id: String,
    pub limit: String,
    /// A reset limit is another limit, for which nobody asked.
    pub limit_id: LimitId,
    /// The limit's `per` labels, with their values.
    pub labels: Vec<(String, String)>,
    pub from: Quantity,
    pub to: KeyOverride,
    pub requester: Author,
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub approved: bool,
    pub by: Author,
}

/// Whether `new` allows more than `old` in some way and less in none, over the same windows.
fn raises(old: &Quantity, new: &Quantity) -> bool {
    match (old, new) {
        (Quantity::Rate(old), Quantity::Rate(new)) => {
            let times = |count: u64, period: Span| u128::from(count) * u128::from(period.0);
            let (old_pace, new_pace) = (times(old.count, new.period), times(new.count, old.period));
            new_pace >= old_pace && new.burst >= old.burst && (new_pace, new.burst) != (old_pace, old.burst)
        }
        (Quantity::Budget { calendar, .. }, Quantity::Budget { calendar: other, .. }) if calendar != other => false,
        _ => old.kind() == new.kind() && new.size() > old.size(),
    }
}

impl Increase {
    /// Orders requests by age, and never equally.
    pub fn rank(&self) -> (i64, String) {
        (self.requester.time_ms, self.id.clone())
    }

    fn key(&self) -> Key {
        Key::of(self.labels.iter().map(|(_, value)| value.as_str()))
    }

    fn audit(&self, action: &str, author: &Author) -> Audit {
        Audit {
            subject: Some(self.id.clone()),
            before: Some(format!("{:?}: {}", self.key(), QuantityFields::of(&self.from, None))),
            after: Some(format!("{:?}: {}", self.key(), describe(&self.to))),
            ..author.audit(action, Some(&self.limit))
        }
    }

    fn is_granted(&self, charter: &Charter) -> bool {
        charter.limits.get(&self.limit_id).is_some_and(|active| active.key_overrides.get(&self.key()) == Some(&self.to))
    }

    /// The limit, if this can still be granted.
    fn check<'a>(&self, charter: &'a Charter, time_ms: i64) -> Result<&'a ActiveLimit, Refused> {
        let active = find_limit(charter, &self.limit)?;
        let current = active.quantity_for(&self.key());
        let problem = if active.id != self.limit_id {
            "the limit has been reset since this was requested".to_owned()
        } else if !active.limit.adjustable {
            format!("the limit {:?} does not say `adjustable = true`", self.limit)
        } else if self.to.expires_ms.is_some_and(|ms| ms <= time_ms) {
            "the increase would have expired already".to_owned()
        } else if !raises(current, &self.to.quantity) {
            format!("that is no increase over the key's {}", QuantityFields::of(current, None))
        } else {
            return Ok(active);
        };
        Err(Refused::Contradicts(problem))
    }

    /// The approval that the limit's `auto_approve_up_to` gives. A rate is measured over the limit's own period.
    pub fn verdict_by_rule(&self, charter: &Charter) -> Option<Verdict> {
        let limit = &charter.limit(&self.limit)?.limit;
        let most = limit.auto_approve_up_to?;
        let is_too_fast = matches!((&self.to.quantity, &limit.quantity), (Quantity::Rate(new), Quantity::Rate(usual))
            if u128::from(new.count) * u128::from(usual.period.0) > u128::from(most) * u128::from(new.period.0));
        let by = Author { name: RULE.to_owned(), reason: Some(format!("within {most}")), ..self.requester };
        (self.to.quantity.size() <= most && !is_too_fast).then_some(Verdict { approved: true, by })
    }

    /// What must be logged before `verdict` is recorded.
    pub fn grant(&self, charter: &Charter, verdict: &Verdict) -> Result<Option<Proposal>, Refused> {
        if verdict.approved && verdict.by.name == self.requester.name {
            return Err(Refused::Forbidden(format!(
                "{:?} made this request, and nobody approves their own; it needs another holder's token",
                verdict.by.name
            )));
        }
        match &self.verdict {
            Some(Verdict { approved, by }) if *approved != verdict.approved => {
                let decided = if *approved { "approved" } else { "denied" };
                Err(Refused::Contradicts(format!("the request was {decided} by {:?}", by.name)))
            }
            // An approval that was cut short may have granted it already.
            None if verdict.approved && !self.is_granted(charter) => {
                let author = Author { reason: Some(format!("increase {}", self.id)), ..verdict.by.clone() };
                let change = vec![(self.key(), Some(self.to.clone()))];
                Ok(overrides::propose(self.check(charter, verdict.by.time_ms)?, change, &author, "override.set"))
            }
            _ => Ok(None),
        }
    }
}

impl Catalog {
    /// Records a request, or finds the same one pending, so that a retry asks once.
    pub fn request_increase(
        &mut self,
        charter: &Charter,
        limit: &str,
        (key, to): (Key, KeyOverride),
        requester: Author,
        also: impl FnOnce(&mut Writes<'_>, Vec<Audit>),
    ) -> Result<Increase, Refused> {
        let active = find_limit(charter, limit)?;
        let increase = Increase {
            id: self.fresh_id(),
            limit: limit.to_owned(),
            limit_id: active.id,
            labels: active.limit.per.iter().cloned().zip(key.values().map(str::to_owned)).collect(),
            from: active.quantity_for(&key).clone(),
            to,
            requester,
            verdict: None,
        };
        increase.check(charter, increase.requester.time_ms)?;
        let pending = self.increases(true);
        let gist = |one: &Increase| (one.limit_id, one.key(), one.to.clone(), one.requester.name.clone());
        if let Some(same) = pending.iter().find(|earlier| gist(earlier) == gist(&increase)) {
            return Ok(same.clone());
        }
        if pending.len() >= MAX_PENDING {
            return Err(Refused::Contradicts(format!("{MAX_PENDING} requests are pending; decide some first")));
        }
        let audits = vec![increase.audit("increase.request", &increase.requester)];
        self.write(vec![put(format!("pending/{}", increase.id), &increase)], |writes| also(writes, audits));
        Ok(increase)
    }

    /// Records `verdict`, once [`Increase::grant`] has allowed it. The first verdict stands.
    pub fn decide_increase(
        &mut self,
        mut increase: Increase,
        verdict: Verdict,
        also: impl FnOnce(&mut Writes<'_>, Vec<Audit>),
    ) -> Increase {
        if increase.verdict.is_none() {
            let audit =
                increase.audit(if verdict.approved { "increase.approve" } else { "increase.deny" }, &verdict.by);
            increase.verdict = Some(verdict);
            let puts =
                vec![(format!("pending/{}", increase.id), None), put(format!("decided/{}", increase.id), &increase)];
            self.write(puts, |writes| also(writes, vec![audit]));
        }
        increase
    }

    pub fn increase(&self, id: &str) -> Result<Increase, Refused> {
        (self.increase_at(&format!("decided/{id}")).or_else(|| self.increase_at(&format!("pending/{id}"))))
            .ok_or_else(|| Refused::Unknown(format!("no increase request has the id {}", quoted(id))))
    }

    /// If two leaders decided differently, the approval is what took effect.
    fn increase_at(&self, key: &str) -> Option<Increase> {
        let is_approved = |increase: &Increase| increase.verdict.as_ref().is_some_and(|verdict| verdict.approved);
        self.values(key).into_iter().max_by_key(is_approved)
    }

    /// The newest first.
    pub fn increases(&self, only_pending: bool) -> Vec<Increase> {
        let decided = if only_pending { Vec::new() } else { self.keys_in("decided") };
        let keys = self.keys_in("pending").into_iter().chain(decided);
        let mut increases: Vec<Increase> = keys.filter_map(|key| self.increase_at(&key)).collect();
        increases.sort_by_cached_key(|increase| std::cmp::Reverse(increase.rank()));
        increases
    }
}
