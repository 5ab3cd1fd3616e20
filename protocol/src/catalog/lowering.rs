//! Which keys a change would leave above their limit.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::charter::{ActiveLimit, Charter};
use crate::limit::{Kind, Limit};
use crate::{Key, LimitId};

/// A stock limit as it is and as it would be, where that may be smaller for some key.
pub struct Lowering {
    old: Arc<ActiveLimit>,
    pub new: ActiveLimit,
}

impl Lowering {
    /// Those among `limits`. A rate is never one, since its saved tokens are simply cut to the new burst.
    pub fn among(charter: &Charter, limits: Vec<Limit>) -> BTreeMap<LimitId, Lowering> {
        let live: BTreeMap<&String, _> = charter.live_limits().map(|active| (&active.limit.name, active)).collect();
        let lowering = |limit: Limit| {
            let old = Arc::clone(live.get(&limit.name)?);
            let may_shrink =
                limit.quantity.size() < old.limit.quantity.size() || limit.overrides != old.limit.overrides;
            let carries_usage = limit.quantity.kind() != Kind::Rate && old.limit.counts_like(&limit);
            (may_shrink && carries_usage).then(|| {
                (old.id, Lowering { new: ActiveLimit { limit: Arc::new(limit.into()), ..(*old).clone() }, old })
            })
        };
        limits.into_iter().filter_map(lowering).collect()
    }

    /// The key's new size, if that is lower than now and less than `used`.
    pub fn exceeded_by(&self, key: &Key, used: u64) -> Option<u64> {
        Some(self.new.quantity_for(key).size()).filter(|size| *size < used.min(self.old.quantity_for(key).size()))
    }
}
