//! Turning drafts into the next version, and reading earlier ones.
//!
//! Before it proposes a version, the leader writes into the document what that version replaces. The
//! charter names the last such record, and each names the one before, so a record whose proposal failed
//! is in nobody's history. An old version is the active one with the later records undone.

use serde::{Deserialize, Serialize};

use super::document::put;
use super::draft::Active;
use super::{Author, Catalog, Difference, Effect, LimitsFile, Proposal, Refused, Subject};
use crate::charter::{CatalogChange, Charter, Entry};
use crate::codec;
use crate::journal::Writes;
use crate::meter::Audit;

/// The id of the first version's record.
const FOUNDING: &str = "founding";

/// What the charter keeps for the catalog.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Source {
    /// The active version's record.
    record: String,
    pub resources_revision: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub number: u64,
    pub time_ms: i64,
    pub authors: Vec<Author>,
    pub changes: Vec<(Subject, Effect)>,
    id: String,
    previous: Option<String>,
}

impl Source {
    pub fn of(charter: &Charter) -> Source {
        codec::decode(&charter.source).unwrap_or(Source { record: FOUNDING.to_owned(), resources_revision: 0 })
    }
}

fn version_key(id: &str) -> String {
    format!("version/{id}")
}

fn replaced_key(id: &str) -> String {
    format!("replaced/{id}")
}

fn change_audit(difference: &Difference, author: &Author, version: u64, time_ms: i64) -> Audit {
    let audit = difference.audit(&format!("limit.{}", difference.effect.as_str()), author);
    Audit { time_ms, subject: Some(format!("version {version}")), ..audit }
}

impl Catalog {
    fn version(&self, id: &str) -> Option<Version> {
        self.values(&version_key(id)).pop()
    }

    /// Whether this node has the record of the active version.
    pub fn knows(&self, charter: &Charter) -> bool {
        self.version(&Source::of(charter).record).is_some()
    }

    /// On the leader: gives the founding limits, which no draft made, their place in the history.
    pub fn record_founding(
        &mut self,
        charter: &Charter,
        author: Author,
        also: impl FnOnce(&mut Writes<'_>, Vec<Audit>),
    ) {
        if charter.version != 1 || self.knows(charter) {
            return;
        }
        let nothing = Charter::default();
        let added = |(subject, value)| Difference::new(&Active::of(&nothing), subject, value, false);
        let added: Vec<Difference> = LimitsFile::active(charter).into_parts().into_iter().map(added).collect();
        let audits = added.iter().map(|difference| change_audit(difference, &author, 1, author.time_ms)).collect();
        let version = Version {
            number: 1,
            time_ms: author.time_ms,
            authors: vec![author],
            changes: added.into_iter().map(|difference| (difference.subject, difference.effect)).collect(),
            id: FOUNDING.to_owned(),
            previous: None,
        };
        self.write(vec![put(version_key(FOUNDING), &version)], |writes| also(writes, audits));
    }

    /// On the leader: the next version, if any draft is ready. It is proposed once the journal has synced.
    pub fn activate(&mut self, charter: &Charter, time_ms: i64) -> Option<Proposal> {
        let ready = Some(self.review(charter).ready).filter(|ready| !ready.is_empty())?;
        let (active, mut source, number) = (Active::of(charter), Source::of(charter), charter.version + 1);
        let previous = Some(std::mem::replace(&mut source.record, self.fresh_id()));
        let id = source.record.clone();
        let mut version = Version { number, time_ms, authors: Vec::new(), changes: Vec::new(), id, previous };
        let mut change = CatalogChange { base_version: charter.version, ..CatalogChange::default() };
        let (mut replaced, mut audits) = (Vec::new(), Vec::new());
        for (subject, draft) in ready {
            let difference = Difference::new(&active, subject.clone(), draft.value, draft.reset);
            audits.push(change_audit(&difference, &draft.author, number, time_ms));
            match (&subject, difference.effect) {
                (Subject::Resources, _) => {
                    change.reject_unmatched = Some(difference.after.reject_unmatched);
                    source.resources_revision = number;
                }
                (Subject::Limit(name), Effect::Remove) => change.remove.push(name.clone()),
                (Subject::Limit(name), Effect::Reset) => change.reset.push(name.clone()),
                (Subject::Limit(_), _) => {}
            }
            change.put.extend(difference.after.limits);
            if !version.authors.contains(&draft.author) {
                version.authors.push(draft.author);
            }
            version.changes.push((subject.clone(), difference.effect));
            replaced.push((subject, difference.before));
        }
        self.write(vec![put(version_key(&version.id), &version), put(replaced_key(&version.id), &replaced)], |_| {});
        change.source = codec::encode(&source);
        Some(Proposal { entry: Entry::Catalog(change), audits })
    }

    /// From the active version back, as far as this node has heard.
    pub fn history(&self, charter: &Charter) -> impl Iterator<Item = Version> {
        let earlier =
            |later: &Version| self.version(later.previous.as_ref()?).filter(|earlier| earlier.number < later.number);
        std::iter::successors(self.version(&Source::of(charter).record), earlier)
    }

    /// The catalog as it was at version `number`.
    pub fn file_at(&self, charter: &Charter, number: u64) -> Result<LimitsFile, Refused> {
        if !(1..=charter.version).contains(&number) {
            return Err(Refused::Unknown(format!("there is no version {number}; the latest is {}", charter.version)));
        }
        let (mut parts, mut reached) = (LimitsFile::active(charter).into_parts(), charter.version);
        for version in self.history(charter).take_while(|version| version.number > number) {
            let Some(replaced) = self.values::<Vec<(Subject, LimitsFile)>>(&replaced_key(&version.id)).pop() else {
                break;
            };
            parts.extend(replaced);
            reached = version.number - 1;
        }
        match reached == number {
            true => Ok(LimitsFile::from_parts(parts.into_values())),
            false => Err(Refused::Unavailable(format!("this node has yet to receive version {reached}; ask another"))),
        }
    }
}
