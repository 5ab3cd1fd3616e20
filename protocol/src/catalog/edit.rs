//! From a whole limits file to the drafts that would bring it about.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::draft::Active;
use super::file::limit_text;
use super::{Author, Catalog, Draft, LimitsFile, Refused, Subject};
use crate::charter::Charter;
use crate::journal::Writes;
use crate::limit::Override;
use crate::meter::Audit;

/// What the catalog should become.
#[derive(Clone, Debug, Default)]
pub struct Edit {
    pub file: LimitsFile,
    /// Limits that start again with new counters, and without the overrides set through the API.
    pub reset: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Add,
    Change,
    Reset,
    Remove,
    /// Takes back a draft that is not active yet.
    Withdraw,
}

/// What an edit does to one subject.
#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    pub subject: Subject,
    pub effect: Effect,
    pub before: LimitsFile,
    pub after: LimitsFile,
    /// It changes what is counted, and no reset was asked for.
    pub needs_reset: bool,
}

impl Effect {
    pub fn as_str(self) -> &'static str {
        match self {
            Effect::Add => "add",
            Effect::Change => "change",
            Effect::Reset => "reset",
            Effect::Remove => "remove",
            Effect::Withdraw => "withdraw",
        }
    }
}

impl Difference {
    pub(super) fn new(active: &Active<'_>, subject: Subject, after: LimitsFile, reset: bool) -> Difference {
        let before = active.value(&subject);
        let effect = match () {
            () if reset && active.counters(&subject).is_some() => Effect::Reset,
            () if before == after => Effect::Withdraw,
            () if before.is_empty() => Effect::Add,
            () if after.is_empty() => Effect::Remove,
            () => Effect::Change,
        };
        Difference { needs_reset: !reset && active.needs_reset(&subject, &after), subject, effect, before, after }
    }

    /// Both values as TOML, without the overrides that they share, which may be very many.
    pub fn excerpts(&self) -> [Option<String>; 2] {
        let [before, after] =
            [&self.before, &self.after].map(|file| file.limits.first().map_or(&[][..], |limit| &limit.overrides));
        let start = before.iter().zip(after).take_while(|(old, new)| old == new).count();
        let (before, after) = (&before[start..], &after[start..]);
        let end = before.iter().rev().zip(after.iter().rev()).take_while(|(old, new)| old == new).count();
        let (before, after) = (&before[..before.len() - end], &after[..after.len() - end]);
        let [gone, come] = [only_in(before, after), only_in(after, before)];
        let is_reordered = gone.is_empty() && come.is_empty();
        let shown = if is_reordered { [before.iter().collect(), after.iter().collect()] } else { [gone, come] };
        let excerpt = |file: &LimitsFile, overrides: &[&Override]| match file.limits.first() {
            Some(limit) => Some(limit_text(limit, overrides.iter().copied())),
            None => (!file.is_empty()).then(|| file.to_toml()),
        };
        [excerpt(&self.before, &shown[0]), excerpt(&self.after, &shown[1])]
    }

    pub(super) fn audit(&self, action: &str, author: &Author) -> Audit {
        let [before, after] = self.excerpts();
        Audit { before, after, ..author.audit(action, self.subject.limit()) }
    }
}

fn only_in<'a>(these: &'a [Override], others: &[Override]) -> Vec<&'a Override> {
    let others: BTreeMap<_, _> = others.iter().map(|rule| (&rule.when, rule)).collect();
    these.iter().filter(|rule| others.get(&rule.when) != Some(rule)).collect()
}

impl Catalog {
    /// What `edit` would do. A conflict over a subject that it leaves as it is stays open.
    pub fn differences(&self, charter: &Charter, edit: &Edit) -> Result<Vec<Difference>, Refused> {
        let (active, waiting) = (Active::of(charter), self.review(charter).ready);
        let mut parts = edit.file.clone().into_parts();
        if let Some(name) = edit.reset.iter().find(|name| !parts.contains_key(&Subject::Limit((*name).clone()))) {
            return Err(Refused::invalid("reset", format!("the file has no limit named {name:?}")));
        }
        let live = charter.live_limits().map(|active| Subject::Limit(active.limit.name.clone()));
        for subject in live.chain(waiting.keys().cloned()).chain([Subject::Resources]) {
            parts.entry(subject).or_default();
        }
        let difference = |(subject, after): (Subject, LimitsFile)| {
            let is_named = subject.limit().is_some_and(|name| edit.reset.contains(name));
            // Applying a held file again must not ask for its reset again.
            let is_held = waiting.get(&subject).is_some_and(|draft| draft.reset && draft.value == after);
            Difference::new(&active, subject, after, is_named || is_held)
        };
        let matters = |found: &Difference| found.effect != Effect::Withdraw || waiting.contains_key(&found.subject);
        Ok(parts.into_iter().map(difference).filter(matters).collect())
    }

    /// Writes the drafts of `edit` as one change, together with whatever `also` writes.
    /// It is given the audit records of a held edit; one that is activated at once needs none of its own.
    pub fn edit(
        &mut self,
        charter: &Charter,
        edit: &Edit,
        author: &Author,
        also: impl FnOnce(&mut Writes<'_>, Vec<Audit>),
    ) -> Result<Vec<Difference>, Refused> {
        let differences = self.differences(charter, edit)?;
        if let Some(Difference { subject, .. }) = differences.iter().find(|difference| difference.needs_reset) {
            return Err(Refused::Contradicts(format!(
                "the limit {:?} changes its kind, `per` or window, so its usage cannot carry over; \
                 name it in `reset` (--reset) to start it afresh, or give it a new name",
                subject.to_string()
            )));
        }
        self.draft(charter, &differences, author, "limit.hold", also);
        Ok(differences)
    }

    /// Ends the conflict over `subject`, in favour of the draft with the id `keep`, or else of the active value.
    pub fn settle(
        &mut self,
        charter: &Charter,
        subject: &str,
        keep: Option<&str>,
        author: &Author,
        also: impl FnOnce(&mut Writes<'_>, Vec<Audit>),
    ) -> Result<Difference, Refused> {
        let conflict = (self.review(charter).conflicts.into_values())
            .find(|conflict| conflict.subject.to_string() == subject)
            .ok_or_else(|| Refused::Unknown(format!("there is no conflict over {subject:?}")))?;
        let (value, reset) = match keep.map(|id| conflict.drafts.into_iter().find(|draft| draft.id() == id)) {
            None => (conflict.active, false),
            Some(Some(draft)) => (draft.value, draft.reset),
            Some(None) => return Err(Refused::invalid("keep", "it is neither \"active\" nor one of the edits' ids")),
        };
        let difference = Difference::new(&Active::of(charter), conflict.subject, value, reset);
        if difference.needs_reset {
            let why = "that edit counts differently from the active limit; apply it as a file, with a reset";
            return Err(Refused::Contradicts(why.to_owned()));
        }
        self.draft(charter, std::slice::from_ref(&difference), author, "conflict.settle", also);
        Ok(difference)
    }

    fn draft(
        &mut self,
        charter: &Charter,
        differences: &[Difference],
        author: &Author,
        action: &str,
        also: impl FnOnce(&mut Writes<'_>, Vec<Audit>),
    ) {
        let active = Active::of(charter);
        let draft = |difference: &Difference| Draft {
            subject: difference.subject.clone(),
            value: difference.after.clone(),
            reset: difference.effect == Effect::Reset,
            revision: active.revision(&difference.subject),
            author: author.clone(),
        };
        let puts = differences.iter().map(|difference| draft(difference).to_put()).collect();
        let audits = differences.iter().map(|difference| difference.audit(action, author)).collect();
        self.write(puts, |writes| also(writes, audits));
    }
}
