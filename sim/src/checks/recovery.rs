//! What "the whole limit is usable again" means, once the faults have stopped.

use std::collections::BTreeSet;

use quotamesh_protocol::charter::{ActiveLimit, Standing};
use quotamesh_protocol::limit::Quantity;
use quotamesh_protocol::units::WHOLE;
use quotamesh_protocol::{Key, Span};

use super::rates::{Total, judged_keys};
use crate::Workload;
use crate::world::{Ask, Notice, World};

/// Buckets that fill this quickly must also be seen full.
const QUICK_FILL: Span = Span::from_secs(5);

/// The log is settled, every share is in use, quick buckets are full, and clients get what the nodes show.
pub struct Recovery {
    tenants: Vec<String>,
    /// The checks that take every token, once they have been made.
    proof: Option<BTreeSet<u64>>,
}

impl Recovery {
    pub fn new(tenants: &[&str]) -> Recovery {
        Recovery { tenants: tenants.iter().map(|tenant| tenant.to_string()).collect(), proof: None }
    }

    /// What the mesh as a whole has yet to do.
    pub fn unsettled(world: &World) -> Option<String> {
        let charter = world.log.charter();
        for (&id, member) in &charter.members {
            let node = world.place_of(id).expect("members have places");
            let host = &world.hosts[node];
            if member.standing != Standing::Good || member.draining {
                return Some(format!("n{node} is {member:?}"));
            } else if host.is_stopping() || !host.limiter().is_some_and(|limiter| limiter.is_ready()) {
                return Some(format!("n{node} is not ready"));
            } else if host.mesh().is_some_and(|mesh| mesh.charter().index < charter.index) {
                return Some(format!("n{node} lags behind the log"));
            }
        }
        if !charter.handovers.is_empty() || !charter.covers.is_empty() {
            return Some(format!("shares are on the move: {:?} {:?}", charter.handovers, charter.covers));
        } else if charter.in_force < charter.to_settle.catalog || world.log.uncommitted().next().is_some() {
            return Some("a change is pending".to_owned());
        } else if let Some(active) = charter.live_limits().find(|active| active.next_mode.is_some()) {
            return Some(format!("the mode of {} is changing", active.limit.name));
        }
        world.oldest_unanswered().map(|asked| format!("a check made at {asked:?} has no answer"))
    }

    fn shortfall(world: &World, active: &ActiveLimit, key: &Key) -> Option<String> {
        let Quantity::Rate(rate) = active.quantity_for(key) else { return None };
        let total = Total::of(world, active.id, key);
        // Emergency tokens are repaid out of refill, which can take many times as long.
        let is_full =
            rate.fill_time() > QUICK_FILL || active.limit.emergency > 0 || total.tokens >= rate.burst as f64 * 0.999;
        let is_whole = total.rate == u64::from(WHOLE) && total.capacity == u64::from(WHOLE);
        (!is_whole || !is_full).then(|| format!("{} {key:?} has {total:?} of {rate:?}", active.limit.name))
    }

    fn take_everything(world: &mut World, active: &ActiveLimit, key: &Key) -> Vec<u64> {
        let places = world.places();
        let take = |node: usize| {
            let holding = world.hosts[node].limiter()?.holding(world.now(node), active.id, key)?;
            let amount = Some((holding.balance - holding.emergency_used).floor()).filter(|amount| *amount > 0)?;
            world.check(node, Ask::new(&active.limit.resource, &key.to_string(), amount))
        };
        places.filter_map(take).collect()
    }
}

impl Workload for Recovery {
    fn notice(&mut self, world: &mut World, notice: &Notice) {
        if let (Notice::Answered(answer), Some(proof)) = (notice, &mut self.proof)
            && proof.remove(&answer.ticket)
            && !answer.is_allowed()
        {
            world.fail(format!("a recovered node refuses tokens that it shows: {answer:?}"));
        }
    }

    fn unrecovered(&mut self, world: &mut World) -> Option<String> {
        if self.proof.is_none() {
            let charter = world.log.charter().clone();
            let keys = |active| judged_keys(active, &self.tenants).into_iter().map(move |key| (active, key));
            let counters: Vec<(&ActiveLimit, Key)> = charter.live_limits().flat_map(|active| keys(active)).collect();
            let shortfall = || counters.iter().find_map(|(active, key)| Recovery::shortfall(world, active, key));
            if let Some(what) = Recovery::unsettled(world).or_else(shortfall) {
                return Some(what);
            }
            // Where limits share a resource, what one of them shows is not all that a request needs.
            let is_alone = |active: &ActiveLimit| {
                charter.live_limits().filter(|other| other.limit.resource == active.limit.resource).count() == 1
            };
            let alone = counters.iter().filter(|(active, _)| is_alone(active) && active.limit.home.is_none());
            self.proof = Some(alone.flat_map(|(active, key)| Recovery::take_everything(world, active, key)).collect());
        }
        self.proof.as_ref().filter(|proof| !proof.is_empty()).map(|_| "the last checks have no answer".to_owned())
    }
}
