//! Which keys a change would leave above their limit.

use std::sync::Arc;

use crate::Key;
use crate::charter::{ActiveLimit, Charter};
use crate::limit::{Kind, Limit};

/// A stock limit as it is and as it would be, where that may be smaller for some key.
pub struct Lowering {
    pub old: Arc<ActiveLimit>,
    new: ActiveLimit,
}

impl Lowering {
    /// `None` for a rate, whose saved tokens are simply cut to the new burst.
    pub fn of(charter: &Charter, limit: Limit) -> Option<Lowering> {
        let old = charter.limit(&limit.name)?.clone();
        let may_shrink = limit.quantity.size() < old.limit.quantity.size() || limit.overrides != old.limit.overrides;
        let carries_usage = limit.quantity.kind() != Kind::Rate && old.limit.counts_like(&limit);
        let new = |limit: Limit| ActiveLimit { limit: Arc::new(limit.into()), ..(*old).clone() };
        (may_shrink && carries_usage).then(|| Lowering { new: new(limit), old: old.clone() })
    }

    /// The key's new size, if that is lower than now and less than `used`.
    pub fn exceeded_by(&self, key: &Key, used: u64) -> Option<u64> {
        Some(self.new.quantity_for(key).size()).filter(|size| *size < used.min(self.old.quantity_for(key).size()))
    }
}
