//! Drafts, and which of them may become active.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::document::{Put, put, short_hash};
use super::history::Source;
use super::{Author, Catalog, LimitsFile};
use crate::charter::{ActiveLimit, Charter};
use crate::limit::{Limit, MAX_LIMITS};

/// A part of the catalog that is edited as a whole.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Subject {
    Limit(String),
    /// The list of resources that refuse unmatched requests.
    Resources,
}

/// The value that someone wants a subject to have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Draft {
    pub subject: Subject,
    /// The part of a limits file that declares the subject; empty to remove it.
    pub value: LimitsFile,
    /// Whether the limit starts again with new counters.
    pub reset: bool,
    /// The subject's revision when this was written. If it has moved on since, the author did not see that.
    pub revision: u64,
    pub author: Author,
}

/// Drafts that wait for a person. Meanwhile the active value stays.
#[derive(Clone, Debug, PartialEq)]
pub struct Conflict {
    pub subject: Subject,
    pub cause: String,
    pub active: LimitsFile,
    pub drafts: Vec<Draft>,
}

/// The drafts that differ from what is active.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Review {
    /// The leader may activate these together.
    pub ready: BTreeMap<Subject, Draft>,
    pub conflicts: BTreeMap<Subject, Conflict>,
}

/// A charter's limits by subject, removed ones included.
pub(super) struct Active<'a> {
    charter: &'a Charter,
    by_name: BTreeMap<&'a str, &'a ActiveLimit>,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.limit().unwrap_or("[[resource]]"))
    }
}

impl Subject {
    pub fn limit(&self) -> Option<&str> {
        match self {
            Subject::Limit(name) => Some(name),
            Subject::Resources => None,
        }
    }
}

impl LimitsFile {
    /// Each subject that the file declares, with its part of the file.
    pub(super) fn into_parts(self) -> BTreeMap<Subject, LimitsFile> {
        let resources = LimitsFile { limits: Vec::new(), reject_unmatched: self.reject_unmatched };
        let part = |limit: Limit| {
            (Subject::Limit(limit.name.clone()), LimitsFile { limits: vec![limit], reject_unmatched: Vec::new() })
        };
        let resources = (!resources.is_empty()).then_some((Subject::Resources, resources));
        self.limits.into_iter().map(part).chain(resources).collect()
    }

    pub(super) fn from_parts(parts: impl IntoIterator<Item = LimitsFile>) -> LimitsFile {
        parts.into_iter().fold(LimitsFile::default(), |mut whole, part| {
            whole.limits.extend(part.limits);
            whole.reject_unmatched.extend(part.reject_unmatched);
            whole
        })
    }

    pub fn is_empty(&self) -> bool {
        self.limits.is_empty() && self.reject_unmatched.is_empty()
    }
}

impl Draft {
    pub fn id(&self) -> String {
        short_hash(self)
    }

    pub(super) fn to_put(&self) -> Put {
        let key = self.subject.limit().map_or("draft/resources".to_owned(), |name| format!("draft/limit/{name}"));
        put(key, self)
    }
}

impl<'a> Active<'a> {
    pub fn of(charter: &'a Charter) -> Active<'a> {
        let by_name = charter.limits.values().map(|active| (active.limit.name.as_str(), &**active)).collect();
        Active { charter, by_name }
    }

    /// The limit whose counters this subject has, or would resume.
    pub fn counters(&self, subject: &Subject) -> Option<&'a ActiveLimit> {
        self.by_name.get(subject.limit()?).copied()
    }

    pub fn value(&self, subject: &Subject) -> LimitsFile {
        let live = self.counters(subject).filter(|active| !active.removed);
        let resources = (*subject == Subject::Resources).then(|| self.charter.reject_unmatched.clone());
        LimitsFile {
            limits: live.map(|active| Limit::clone(&active.limit)).into_iter().collect(),
            reject_unmatched: resources.unwrap_or_default(),
        }
    }

    /// A number that rises whenever the subject's active value is set.
    pub fn revision(&self, subject: &Subject) -> u64 {
        match subject {
            Subject::Limit(_) => self.counters(subject).map_or(0, |active| active.changed),
            Subject::Resources => Source::of(self.charter).resources_revision,
        }
    }

    pub fn needs_reset(&self, subject: &Subject, value: &LimitsFile) -> bool {
        self.counters(subject).zip(value.limits.first()).is_some_and(|(old, new)| !old.limit.counts_like(new))
    }

    /// Drafts that are sound alone, but not beside the other limits, with the cause.
    fn clashes(&self, ready: &BTreeMap<Subject, Draft>) -> Vec<(Subject, String)> {
        let drafted: BTreeSet<&str> = ready.keys().filter_map(Subject::limit).collect();
        let kept = self.charter.live_limits().map(|active| &**active.limit);
        let kept = kept.filter(|limit| !drafted.contains(limit.name.as_str()));
        let (mut homes, mut count) = (BTreeMap::<&str, BTreeSet<&str>>::new(), 0);
        for limit in kept.chain(ready.values().flat_map(|draft| &draft.value.limits)) {
            homes.entry(&limit.resource).or_default().extend(limit.home.as_deref());
            count += 1;
        }
        let cause = |draft: &Draft| {
            let limit = draft.value.limits.first()?;
            if limit.home.is_some() && homes[limit.resource.as_str()].len() > 1 {
                Some(format!("another limit on {:?} has a different home", limit.resource))
            } else if count > MAX_LIMITS && self.counters(&draft.subject).is_none_or(|old| old.removed) {
                Some(format!("the catalog would hold more than {MAX_LIMITS} limits"))
            } else {
                (!draft.reset && self.needs_reset(&draft.subject, &draft.value))
                    .then(|| "it changes the limit's kind, `per` or window without a reset".to_owned())
            }
        };
        ready.values().filter_map(|draft| Some((draft.subject.clone(), cause(draft)?))).collect()
    }
}

impl Catalog {
    /// Reads the drafts against `charter`. Nodes with the same document and charter get the same answer.
    pub fn review(&self, charter: &Charter) -> Review {
        let state = (self.change_count(), charter.version);
        let mut last = self.last_review.borrow_mut();
        last.take_if(|(reviewed, _)| *reviewed != state);
        last.get_or_insert_with(|| (state, self.review_afresh(charter))).1.clone()
    }

    fn review_afresh(&self, charter: &Charter) -> Review {
        let (active, mut review) = (Active::of(charter), Review::default());
        for key in self.keys_in("draft") {
            let mut drafts: Vec<Draft> = self.values(&key);
            let Some(subject) = drafts.first().map(|draft| draft.subject.clone()) else { continue };
            let (value, revision) = (active.value(&subject), active.revision(&subject));
            // A draft that keeps the active value asks for nothing by itself, but it does contradict another.
            let is_contested = drafts.iter().any(|draft| draft.revision >= revision && draft.is_idle(&value));
            drafts.retain(|draft| draft.value != value || (draft.reset && draft.revision >= revision));
            let Some(first) = drafts.first() else { continue };
            let cause = if drafts.iter().any(|draft| draft.revision > revision) {
                // The author had a newer charter than this one.
                continue;
            } else if drafts.iter().any(|draft| draft.revision < revision) {
                "it was edited without sight of the change that is now active"
            } else if is_contested
                || drafts.iter().any(|draft| (&draft.value, draft.reset) != (&first.value, first.reset))
            {
                "it was edited in different ways at the same time"
            } else {
                review.ready.insert(subject, drafts.swap_remove(0));
                continue;
            };
            let conflict = Conflict { subject: subject.clone(), cause: cause.to_owned(), active: value, drafts };
            review.conflicts.insert(subject, conflict);
        }
        // Setting a draft aside brings back the active value, which may clash with another draft.
        while let clashes = active.clashes(&review.ready)
            && !clashes.is_empty()
        {
            for (subject, cause) in clashes {
                let drafts = review.ready.remove(&subject).into_iter().collect();
                let conflict = Conflict { subject: subject.clone(), cause, active: active.value(&subject), drafts };
                review.conflicts.insert(subject, conflict);
            }
        }
        review
    }
}

impl Draft {
    fn is_idle(&self, active: &LimitsFile) -> bool {
        self.value == *active && !self.reset
    }
}
