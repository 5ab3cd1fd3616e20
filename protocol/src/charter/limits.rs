//! The entries that decide which limits are active.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{CatalogChange, Charter, KeyOverride, Rejected};
use crate::limit::{
    Candidates, Kind, Limit, MAX_KEY_OVERRIDES, MAX_LIMITS, MAX_PATTERN_OVERRIDES, MAX_RATE_PERIOD, OnPartition,
    Override, Quantity, Sieve,
};
use crate::units::{MAX_AMOUNT, Parts, Tokens, WHOLE};
use crate::{Index, Key, LimitId, NodeId, Span};

/// Removed limits whose counters are kept in case the name returns. The oldest go first.
const MAX_TOMBSTONES: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActiveLimit {
    pub id: LimitId,
    pub limit: Arc<Declared>,
    /// Set one key at a time; they outrank the limit's own overrides.
    pub key_overrides: Arc<BTreeMap<Key, KeyOverride>>,
    pub removed: bool,
    /// The entry that last changed `limit`.
    pub changed: Index,
    /// Once it has been changed, the smallest size that it was made with. A node that first meets it
    /// then starts with no more, since a raised burst adds room and no tokens.
    pub first_size: Option<u64>,
    pub mode: Mode,
    /// The mode that `mode` becomes once every member has settled the entry given.
    pub next_mode: Option<(Mode, Index)>,
    pub write_offs: Vec<WriteOff>,
    /// The retired members whose stock has been freed.
    pub forgiven: BTreeSet<NodeId>,
    pub superseded: Superseded,
}

/// Larger sizes of a stock that some member may still obey. If it is retired, they bound what it has spent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Superseded {
    limits: Vec<Arc<Declared>>,
    keys: BTreeMap<Key, u64>,
    /// They are dropped once this entry is in force.
    by: Index,
}

/// What a limit's share depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Nothing: a holder keeps it when cut off.
    Keep,
    /// Between the other two, and safe beside either: it needs a lease, and has no cover.
    Changing,
    /// A live lease; the others cover a reclaimed holder.
    Stop,
}

/// Stock that retired members held, which counts as spent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WriteOff {
    pub retired: BTreeSet<NodeId>,
    pub parts: Parts,
    /// Windows that start later are whole again.
    pub wall_ms: i64,
    /// The sizes at that time: lowering a limit later must not shrink what may have been spent.
    pub sizes: Arc<ActiveLimit>,
}

impl WriteOff {
    pub(crate) fn covers(&self, key: &Key, window: i64) -> bool {
        match self.sizes.quantity_for(key) {
            Quantity::Budget { calendar, .. } => window <= calendar.window_at(self.wall_ms).number,
            _ => true,
        }
    }
}

/// A limit with its overrides sorted for look-up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Limit", into = "Limit")]
pub struct Declared {
    limit: Limit,
    named: BTreeMap<Key, usize>,
    patterns: Vec<usize>,
    pattern_sieve: Sieve,
}

impl From<Limit> for Declared {
    fn from(limit: Limit) -> Declared {
        let (mut named, mut patterns) = (BTreeMap::new(), Vec::new());
        for (position, rule) in limit.overrides.iter().enumerate() {
            match rule.when.single_key(&limit.per) {
                Some(key) => _ = named.entry(key).or_insert(position),
                None => patterns.push(position),
            }
        }
        let pattern_sieve = Sieve::new(patterns.iter().map(|&position| &limit.overrides[position].when));
        Declared { limit, named, patterns, pattern_sieve }
    }
}

impl From<Declared> for Limit {
    fn from(declared: Declared) -> Limit {
        declared.limit
    }
}

impl Deref for Declared {
    type Target = Limit;
    fn deref(&self) -> &Limit {
        &self.limit
    }
}

impl Declared {
    /// The overrides that match more than one key, in order.
    pub fn patterns(&self) -> impl ExactSizeIterator<Item = &Override> {
        self.patterns.iter().map(|&position| &self.overrides[position])
    }

    pub fn named_keys(&self) -> impl Iterator<Item = &Key> {
        self.named.keys()
    }

    /// 0 for the limit's own quantity, or one more than the first pattern that matches.
    pub(crate) fn class_of(&self, key: &Key) -> usize {
        let space = &mut Candidates::new();
        let candidates = self.pattern_sieve.candidates(|name| key.value_of(&self.per, name), space);
        let matches = |position: &usize| self.overrides[self.patterns[*position]].when.matches_key(&self.per, key);
        candidates.iter().map(|position| *position as usize).find(matches).map_or(0, |position| position + 1)
    }

    pub(crate) fn class_quantity(&self, class: usize) -> &Quantity {
        class.checked_sub(1).map_or(&self.quantity, |position| &self.overrides[self.patterns[position]].quantity)
    }

    fn quantity_for(&self, key: &Key) -> &Quantity {
        let named = self.named.get(key).map(|&position| &self.overrides[position].quantity);
        named.unwrap_or_else(|| self.class_quantity(self.class_of(key)))
    }

    /// False only if no key has more under `self` than under `other`.
    fn may_exceed(&self, other: &Declared) -> bool {
        self.quantity.size() > other.quantity.size()
            || self.over.overage_cap() > other.over.overage_cap()
            || self.overrides != other.overrides
    }

    fn validate(&self) -> Result<(), Rejected> {
        if self.patterns.len() > MAX_PATTERN_OVERRIDES || self.named.len() > MAX_KEY_OVERRIDES {
            return Err(Rejected::Refused(format!("the limit {:?} has too many overrides", self.name)));
        }
        self.overrides
            .iter()
            .map(|rule| &rule.quantity)
            .chain([&self.quantity])
            .try_for_each(|quantity| self.admit(quantity))
    }

    /// The last guard before arithmetic that relies on these ranges; parsers give the better messages.
    fn admit(&self, quantity: &Quantity) -> Result<(), Rejected> {
        let in_range = quantity.size() <= MAX_AMOUNT
            && match quantity {
                Quantity::Rate(rate) => {
                    rate.count <= MAX_AMOUNT && (Span::from_millis(1)..=MAX_RATE_PERIOD).contains(&rate.period)
                }
                _ => true,
            };
        match in_range && quantity.can_override(&self.quantity) {
            true => Ok(()),
            false => Err(Rejected::Refused(format!("the limit {:?} cannot take {quantity:?}", self.name))),
        }
    }
}

impl ActiveLimit {
    fn least_first_size(&self) -> u64 {
        let sizes = self.limit.overrides.iter().map(|rule| rule.quantity.size());
        self.first_size.unwrap_or_else(|| sizes.fold(self.limit.quantity.size(), u64::min))
    }

    /// The override that names this very key.
    pub fn own_quantity(&self, key: &Key) -> Option<&Quantity> {
        let declared = || self.limit.named.get(key).map(|&position| &self.limit.overrides[position].quantity);
        self.key_overrides.get(key).map(|rule| &rule.quantity).or_else(declared)
    }

    pub fn quantity_for(&self, key: &Key) -> &Quantity {
        self.key_overrides.get(key).map_or_else(|| self.limit.quantity_for(key), |rule| &rule.quantity)
    }

    /// The most of a stock that the mesh may admit for a key: its size, and what may be billed beyond that.
    pub fn ceiling(&self, key: &Key) -> u64 {
        self.quantity_for(key).size() + self.limit.over.overage_cap()
    }

    /// The largest ceiling that any member may be obeying.
    fn highest_ceiling(&self, key: &Key) -> u64 {
        let own = self.key_overrides.get(key).map(|rule| &rule.quantity);
        let ceiling =
            |limit: &Arc<Declared>| own.unwrap_or_else(|| limit.quantity_for(key)).size() + limit.over.overage_cap();
        let earlier = self.superseded.limits.iter().map(ceiling).chain(self.superseded.keys.get(key).copied());
        earlier.fold(self.ceiling(key), u64::max)
    }

    /// What retired members held of a key's stock in the window of that number.
    pub fn written_off(&self, key: &Key, window: i64) -> Tokens {
        self.write_offs.iter().filter(|write_off| write_off.covers(key, window)).fold(
            Tokens::ZERO,
            |lost, write_off| {
                let left = Tokens::whole(write_off.sizes.highest_ceiling(key)) - lost;
                lost + left.max(Tokens::ZERO).portion(write_off.parts, WHOLE)
            },
        )
    }
}

impl Charter {
    fn mode_for(&self, limit: &Limit) -> Mode {
        let is_tiny = (1..self.present().count() as u64).contains(&limit.quantity.size());
        let stops = limit.on_partition == OnPartition::Stop || (limit.on_partition == OnPartition::Auto && is_tiny);
        if stops && limit.quantity.kind() == Kind::Rate && self.can_reclaim() { Mode::Stop } else { Mode::Keep }
    }

    fn limit_mut(&mut self, name: &str) -> Result<&mut ActiveLimit, Rejected> {
        let id = self.limit(name).ok_or_else(|| Rejected::UnknownLimit(name.to_owned()))?.id;
        self.to_settle.catalog = self.index;
        Ok(self.active_mut(id))
    }

    fn active_mut(&mut self, id: LimitId) -> &mut ActiveLimit {
        Arc::make_mut(Arc::make_mut(&mut self.limits).get_mut(&id).expect("callers have just found it"))
    }

    pub(super) fn change_catalog(&mut self, change: CatalogChange) -> Result<(), Rejected> {
        if change.base_version != self.version {
            return Err(Rejected::StaleVersion { base: change.base_version, active: self.version });
        }
        let mut by_name: BTreeMap<String, Arc<ActiveLimit>> =
            self.limits.values().map(|active| (active.limit.name.clone(), active.clone())).collect();
        let resets: BTreeSet<&String> = change.reset.iter().collect();
        let mut next_limit = self.next_limit;
        for name in &change.remove {
            if let Some(active) = by_name.get_mut(name).map(Arc::make_mut) {
                (active.removed, active.changed) = (true, self.index);
            }
        }
        for limit in change.put {
            let limit = Arc::new(Declared::from(limit));
            limit.validate()?;
            let active = match by_name.get(&limit.name).filter(|_| !resets.contains(&limit.name)) {
                Some(old) if old.limit.counts_like(&limit) => {
                    let first_size = Some(old.least_first_size());
                    let mut active =
                        ActiveLimit { limit, removed: false, changed: self.index, first_size, ..(**old).clone() };
                    if old.limit.quantity.kind() != Kind::Rate && old.limit.may_exceed(&active.limit) {
                        active.superseded.limits.push(old.limit.clone());
                        active.superseded.by = self.index;
                    }
                    active
                }
                Some(_) => return Err(Rejected::NeedsReset(limit.name.clone())),
                None => {
                    next_limit += 1;
                    let (id, mode, key_overrides) = (LimitId(next_limit), self.mode_for(&limit), Arc::default());
                    ActiveLimit {
                        id,
                        limit,
                        key_overrides,
                        removed: false,
                        changed: self.index,
                        first_size: None,
                        mode,
                        next_mode: None,
                        write_offs: Vec::new(),
                        forgiven: BTreeSet::new(),
                        superseded: Superseded::default(),
                    }
                }
            };
            by_name.insert(active.limit.name.clone(), Arc::new(active));
        }
        let (mut tombstones, live): (Vec<_>, Vec<_>) = by_name.into_values().partition(|active| active.removed);
        if live.len() > MAX_LIMITS {
            return Err(Rejected::Refused(format!("a catalog holds at most {MAX_LIMITS} limits")));
        }
        tombstones.sort_by_key(|active| std::cmp::Reverse(active.changed));
        tombstones.truncate(MAX_TOMBSTONES);
        self.limits = Arc::new(live.into_iter().chain(tombstones).map(|active| (active.id, active)).collect());
        if let Some(resources) = change.reject_unmatched {
            self.reject_unmatched = resources;
        }
        (self.next_limit, self.source, self.to_settle.catalog) = (next_limit, change.source, self.index);
        self.version += 1;
        Ok(())
    }

    pub(super) fn change_overrides(
        &mut self,
        name: &str,
        changes: Vec<(Key, Option<KeyOverride>)>,
    ) -> Result<(), Rejected> {
        let index = self.index;
        let active = self.limit_mut(name)?;
        let mut added = 0;
        for (key, rule) in changes.iter().filter_map(|(key, rule)| Some((key, rule.as_ref()?))) {
            active.limit.admit(&rule.quantity)?;
            added += usize::from(!active.key_overrides.contains_key(key));
        }
        if active.key_overrides.len() + added > MAX_KEY_OVERRIDES {
            return Err(Rejected::Refused(format!("a limit holds at most {MAX_KEY_OVERRIDES} overrides")));
        }
        active.first_size = Some(active.least_first_size());
        let is_stock = active.limit.quantity.kind() != Kind::Rate;
        for (key, rule) in changes {
            let before = is_stock.then(|| active.highest_ceiling(&key));
            let overrides = Arc::make_mut(&mut active.key_overrides);
            match rule {
                Some(rule) => overrides.insert(key.clone(), rule),
                None => overrides.remove(&key),
            };
            if let Some(before) = before.filter(|before| *before > active.ceiling(&key)) {
                active.superseded.keys.insert(key, before);
                active.superseded.by = index;
            }
        }
        Ok(())
    }

    pub(super) fn expire_overrides(&mut self, name: &str, keys: Vec<Key>, wall_ms: i64) -> Result<(), Rejected> {
        let overrides = &self.limit_mut(name)?.key_overrides;
        let expired = keys.into_iter().filter(|key| overrides.get(key).is_some_and(|rule| rule.is_expired(wall_ms)));
        let changes = expired.map(|key| (key, None)).collect();
        self.change_overrides(name, changes)
    }

    pub(super) fn write_off(&mut self, parts: Parts, wall_ms: i64, retired: &BTreeSet<NodeId>) {
        // It may leave the others in debt, which a pending lowering must wait for.
        (self.last_reshuffle, self.to_settle.catalog) = (self.index, self.index);
        for active in
            Arc::make_mut(&mut self.limits).values_mut().filter(|active| active.limit.quantity.kind() != Kind::Rate)
        {
            let sizes = Arc::new(ActiveLimit { write_offs: Vec::new(), ..(**active).clone() });
            Arc::make_mut(active).write_offs.push(WriteOff { retired: retired.clone(), parts, wall_ms, sizes });
        }
    }

    pub(super) fn forgive(&mut self, name: &str) -> Result<(), Rejected> {
        let gone = self.fenced.iter().copied().filter(|node| !self.members.contains_key(node)).collect();
        let active = self.limit_mut(name)?;
        (active.write_offs, active.forgiven) = (Vec::new(), gone);
        Ok(())
    }

    /// Moves modes on, and notes what has come into force.
    pub(super) fn conclude_limits(&mut self) {
        let shares_settled = self.present().map(|member| member.settled.shares).min().unwrap_or(0);
        let step = |active: &Arc<ActiveLimit>| {
            let wanted = self.mode_for(&active.limit);
            match active.next_mode {
                None if active.mode == wanted => None,
                Some((next, since)) if next == wanted => (since <= shares_settled).then_some((active.id, wanted, None)),
                _ => Some((active.id, Mode::Changing, Some((wanted, self.index)))),
            }
        };
        for (id, mode, next_mode) in self.limits.values().filter_map(step).collect::<Vec<_>>() {
            let active = self.active_mut(id);
            (active.mode, active.next_mode) = (mode, next_mode);
            if next_mode.is_some() {
                self.to_settle.shares = self.index;
            }
        }
        // A retired member counts until what it may have spent has been written off.
        let catalog_settled = self.members.values().map(|member| member.settled.catalog).min().unwrap_or(0);
        if catalog_settled >= self.last_reshuffle {
            self.in_force = self.in_force.max(catalog_settled);
        }
        let is_outdated = |active: &&Arc<ActiveLimit>| (1..=self.in_force).contains(&active.superseded.by);
        for id in self.limits.values().filter(is_outdated).map(|active| active.id).collect::<Vec<_>>() {
            self.active_mut(id).superseded = Superseded::default();
        }
    }
}
