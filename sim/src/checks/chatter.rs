//! A mesh with a handful of keys has no reason to flood its links.

use quotamesh_protocol::{Span, Time};

use super::{Bound, Bucket};
use crate::Workload;
use crate::world::{Notice, World};

const LOOK_EVERY: Span = Span::from_millis(250);
/// The messages allowed on each link, averaged over the links: several times the most that honest trade needs.
const ALLOWANCE: Bound = Bound { per_second: 150.0, burst: 300.0 };

/// Catches nodes that pass something to and fro as fast as the link allows.
pub struct Chatter {
    counted: u64,
    allowance: Bucket,
}

impl Default for Chatter {
    fn default() -> Chatter {
        Chatter { counted: 0, allowance: Bucket::full(ALLOWANCE, Time(0)) }
    }
}

impl Workload for Chatter {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        if matches!(notice, Notice::Began | Notice::Timer(_)) {
            let sent = world.network.messages_sent - std::mem::replace(&mut self.counted, world.network.messages_sent);
            let links = (world.hosts.len() * (world.hosts.len() - 1)).max(1);
            self.allowance.refill(world.time()).tokens -= sent as f64 / links as f64;
            if self.allowance.tokens < 0.0 {
                world.fail(format!("the links are flooded, with {sent} messages in {} s", LOOK_EVERY.as_secs_f64()));
            }
            world.set_timer(LOOK_EVERY, 0);
        }
    }
}
