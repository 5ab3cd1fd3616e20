//! Which limits a request meets.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::fast::FixedState;
use hashbrown::HashMap;
use smallvec::SmallVec;

use super::book::Book;
use crate::charter::{Charter, Declared};
use crate::limit::{Candidates, Quantity, Sieve};
use crate::request::{Charge, Invalid, MAX_CHARGES, MAX_LABEL_BYTES, MAX_LABELS, Request};
use crate::units::MAX_AMOUNT;
use crate::{Key, LimitId};

/// The catalog as checks see it. It is published only once its books are safely started on disk.
#[derive(Default)]
pub(crate) struct Directory {
    /// 0 until the node has a catalog.
    pub version: u64,
    pub books: BTreeMap<LimitId, Arc<Book>>,
    resources: HashMap<String, Resource, FixedState>,
}

#[derive(Default)]
struct Resource {
    limits: Vec<(Arc<Declared>, Arc<Book>)>,
    sieve: Sieve,
    rejects_unmatched: bool,
}

/// One charge on one limit.
pub(crate) struct Row<'a> {
    pub limit: &'a Declared,
    pub book: &'a Book,
    pub key: Key,
    pub hash: u64,
    pub charge: u8,
    pub amount: u64,
    /// `amount`, with those of the request's other charges on the same key.
    pub need: u64,
}

pub(crate) type Rows<'a> = SmallVec<[Row<'a>; 3]>;

impl Row<'_> {
    pub fn is_rate(&self) -> bool {
        matches!(self.limit.quantity, Quantity::Rate(_))
    }

    /// Whether another node may be the one to decide: its home, or the heir of a node that is draining.
    pub fn may_go_elsewhere(&self) -> bool {
        self.limit.home.is_some() || !self.is_rate()
    }
}

impl Directory {
    pub fn new(charter: &Charter, books: BTreeMap<LimitId, Arc<Book>>) -> Directory {
        let mut resources: HashMap<String, Resource, FixedState> = HashMap::default();
        for active in charter.live_limits() {
            resources
                .entry_ref(&active.limit.resource)
                .or_default()
                .limits
                .push((active.limit.clone(), books[&active.id].clone()));
        }
        for resource in resources.values_mut() {
            resource.sieve = Sieve::new(resource.limits.iter().map(|(limit, _)| &limit.when));
        }
        for resource in &charter.reject_unmatched {
            resources.entry_ref(resource).or_default().rejects_unmatched = true;
        }
        Directory { version: charter.version, books, resources }
    }

    /// Fills `rows` in the order in which their shards are locked. False if a resource rejects the
    /// request because no limit matches it.
    #[inline(always)]
    pub fn find_rows<'a>(&'a self, request: &Request<'_>, rows: &mut Rows<'a>) -> Result<bool, Invalid> {
        if let Some(asked) = request.config_version.filter(|asked| *asked != self.version) {
            return Err(Invalid::ConfigVersion { asked, active: self.version });
        }
        if request.charges.len() > MAX_CHARGES {
            return Err(Invalid::field("amounts", format!("a request charges at most {MAX_CHARGES} resources")));
        }
        let mut is_matched = true;
        for (position, charge) in request.charges.iter().enumerate() {
            validate(charge)?;
            let resource = match self.resources.get(charge.resource) {
                Some(resource) => resource,
                None if request.lenient => continue,
                None => return Err(Invalid::UnknownResource(charge.resource.to_owned())),
            };
            let before = rows.len();
            let label = |name: &str| charge.label(name);
            let space = &mut Candidates::new();
            let candidates = resource.sieve.candidates(label, space);
            let limits = candidates.iter().map(|position| &resource.limits[*position as usize]);
            for (limit, book) in limits.filter(|(limit, _)| limit.applies(label)) {
                match limit.key(label) {
                    Ok(key) => {
                        let (hash, amount) = (book.hasher.hash(&key), charge.amount);
                        rows.push(Row { limit, book, key, hash, charge: position as u8, amount, need: amount });
                    }
                    Err(_) if request.lenient => {}
                    Err(label) => {
                        return Err(Invalid::MissingLabel { limit: limit.name.clone(), label: label.to_owned() });
                    }
                }
            }
            is_matched &= rows.len() > before || !resource.rejects_unmatched;
        }
        if request.charges.len() > 1 {
            rows.sort_by(|a, b| {
                (a.book.id, a.book.shard_of(a.hash), &a.key).cmp(&(b.book.id, b.book.shard_of(b.hash), &b.key))
            });
            for same in rows.chunk_by_mut(|a, b| a.book.id == b.book.id && a.key == b.key) {
                let need = same.iter().map(|row| row.amount).sum();
                same.iter_mut().for_each(|row| row.need = need);
            }
        }
        Ok(is_matched)
    }
}

fn validate(charge: &Charge<'_>) -> Result<(), Invalid> {
    if charge.amount > MAX_AMOUNT {
        return Err(Invalid::field("amount", format!("an amount is at most {MAX_AMOUNT}")));
    }
    if charge.labels.len() > MAX_LABELS {
        return Err(Invalid::field("labels", format!("a request has at most {MAX_LABELS} labels")));
    }
    match charge.labels.iter().find(|(_, value)| value.len() > MAX_LABEL_BYTES) {
        Some((name, _)) => Err(Invalid::field(
            &format!("labels.{name}"),
            format!("a label's value is at most {MAX_LABEL_BYTES} bytes"),
        )),
        None => Ok(()),
    }
}
