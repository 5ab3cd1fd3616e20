//! The charter on disk, in pieces, so that one edit writes one record however large the catalog is.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{ActiveLimit, Charter, KeyOverride};
use crate::codec::DecodeError;
use crate::disk::{Disk, Space};
use crate::journal::Journal;
use crate::{Key, LimitId};

impl ActiveLimit {
    /// The keys whose entry in `key_overrides` differs from `old`'s.
    pub(crate) fn overrides_changed_since<'a>(&'a self, old: &'a ActiveLimit) -> Vec<&'a Key> {
        if Arc::ptr_eq(&self.key_overrides, &old.key_overrides) {
            return Vec::new();
        }
        let mut changed = Vec::new();
        let mut earlier = old.key_overrides.iter().peekable();
        for (key, rule) in self.key_overrides.iter() {
            changed.extend(std::iter::from_fn(|| earlier.next_if(|(old, _)| *old < key)).map(|(old, _)| old));
            if earlier.next_if(|(old, _)| *old == key).is_none_or(|(_, old)| old != rule) {
                changed.push(key);
            }
        }
        changed.extend(earlier.map(|(old, _)| old));
        changed
    }

    fn without_key_overrides(&self) -> ActiveLimit {
        ActiveLimit { key_overrides: Arc::default(), ..self.clone() }
    }
}

impl Charter {
    pub fn load(disk: &dyn Disk) -> Result<Charter, DecodeError> {
        let mut charter: Charter = disk.read(&Space::Charter.key(&[]))?.unwrap_or_default();
        let mut stored = Vec::new();
        disk.read_each(&Space::Limits.key(&[]), |_, active: ActiveLimit| stored.push(active))?;
        let mut limits = BTreeMap::new();
        for mut active in stored {
            let mut overrides = Vec::new();
            disk.read_each(&override_key(active.id, &Key::default()), |key, rule: KeyOverride| {
                overrides.push((Key::from_bytes(key), rule))
            })?;
            active.key_overrides = Arc::new(overrides.into_iter().collect());
            limits.insert(active.id, Arc::new(active));
        }
        charter.limits = Arc::new(limits);
        Ok(charter)
    }

    /// Writes what differs from `old`, which is what the disk holds.
    pub(crate) fn store(&self, old: &Charter, journal: &Journal) {
        journal
            .append(|writes| writes.put(Space::Charter.key(&[]), &Charter { limits: Arc::default(), ..self.clone() }));
        if Arc::ptr_eq(&self.limits, &old.limits) {
            return;
        }
        for (&id, gone) in old.limits.iter().filter(|(id, _)| !self.limits.contains_key(id)) {
            journal.append(|writes| {
                writes.erase(limit_key(id));
                gone.key_overrides.keys().for_each(|key| writes.erase(override_key(id, key)));
            });
        }
        for (&id, active) in self.limits.iter() {
            let earlier = old.limits.get(&id);
            if earlier.is_some_and(|earlier| Arc::ptr_eq(earlier, active)) {
                continue;
            }
            let bare = active.without_key_overrides();
            let is_same = earlier.is_some_and(|earlier| earlier.without_key_overrides() == bare);
            let changed = active.overrides_changed_since(earlier.map_or(&bare, |earlier| earlier));
            journal.append(|writes| {
                if !is_same {
                    writes.put(limit_key(id), &bare);
                }
                for key in changed {
                    match active.key_overrides.get(key) {
                        Some(rule) => writes.put(override_key(id, key), rule),
                        None => writes.erase(override_key(id, key)),
                    }
                }
            });
        }
    }
}

fn limit_key(id: LimitId) -> Vec<u8> {
    Space::Limits.key(&[&id.0.to_be_bytes()])
}

fn override_key(id: LimitId, key: &Key) -> Vec<u8> {
    Space::Overrides.key(&[&id.0.to_be_bytes(), key.as_bytes()])
}
