//! Fairness between tenants: none may fill the queue to the disk, or the room for waiters.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};

use super::Limiter;
use super::directory::Row;
use crate::journal::Position;
use crate::request::Request;
use crate::{Now, Span, Time};

/// Requests waiting at one node: for units, for their turn to write, or for another node's answer.
const MAX_WAITERS: usize = 262_144;

/// One tenant's unsynced requests while others write too. It keeps a batch, and so everyone's sync, short.
const WRITES_IN_COMPANY: usize = 16;
/// The same for a tenant that has had the disk to itself for [`COMPANY_LASTS`].
const WRITES_ALONE: usize = 1_024;
const COMPANY_LASTS: Span = Span::from_secs(5);

/// Deferred requests run in one poll, so that leases and heartbeats are never held up for long.
const JOBS_AT_A_TIME: usize = 512;

/// Whom a request is counted against, as a hash. A collision only makes two tenants share their bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Tenant(pub u64);

/// A request whose turn has yet to come. Dropping it drops its reply.
pub(crate) type Job = Box<dyn FnOnce(&Limiter, Now) + Send>;

#[derive(Default)]
pub(crate) struct Turns {
    waiting: Shares,
    writing: Shares,
    unsynced: VecDeque<(Position, Tenant)>,
    deferred: BTreeMap<Tenant, VecDeque<Job>>,
    /// Where the round of deferred tenants has got to.
    served: Tenant,
    last_writer: Option<Tenant>,
    company_until: Time,
    /// The sync at which the mesh will be woken.
    watched: Position,
    is_closed: bool,
}

/// How much of something bounded each tenant has.
#[derive(Default)]
pub(crate) struct Shares {
    by_tenant: BTreeMap<Tenant, usize>,
    pub total: usize,
}

/// Anyone may use the first half of `most`. The second is kept for tenants that have under a sixteenth.
pub(crate) fn has_room(total: usize, own: usize, most: usize) -> bool {
    total < most / 2 || (total < most && own < most / 16)
}

impl Tenant {
    pub fn named(name: &str) -> Tenant {
        Tenant(FixedState::with_seed(0).hash_one(name))
    }

    /// The label `tenant`, or else the first `per` label of the broadest limit that has any.
    pub fn of(request: &Request<'_>, rows: &[Row<'_>]) -> Tenant {
        let keyed = rows.iter().filter(|row| !row.limit.per.is_empty());
        let broadest = || keyed.min_by_key(|row| row.limit.per.len())?.key.values().next();
        let labelled = request.charges.iter().find_map(|charge| charge.label("tenant"));
        Tenant::named(labelled.or_else(broadest).unwrap_or_default())
    }
}

impl Shares {
    pub fn of(&self, tenant: Tenant) -> usize {
        self.by_tenant.get(&tenant).copied().unwrap_or(0)
    }

    pub fn has_room(&self, tenant: Tenant, most: usize) -> bool {
        has_room(self.total, self.of(tenant), most)
    }

    pub fn add(&mut self, tenant: Tenant, amount: usize) {
        *self.by_tenant.entry(tenant).or_default() += amount;
        self.total += amount;
    }

    pub fn remove(&mut self, tenant: Tenant, amount: usize) {
        let own = self.by_tenant.get_mut(&tenant).expect("only what was added is removed");
        (*own, self.total) = (*own - amount, self.total - amount);
        if *own == 0 {
            self.by_tenant.remove(&tenant);
        }
    }
}

impl Turns {
    pub fn waiters(&self) -> usize {
        self.waiting.total
    }

    /// Counts one more waiter, if the tenant may have it.
    pub fn start_waiting(&mut self, tenant: Tenant) -> bool {
        let may_wait = !self.is_closed && self.waiting.has_room(tenant, MAX_WAITERS);
        if may_wait {
            self.waiting.add(tenant, 1);
        }
        may_wait
    }

    pub fn stop_waiting(&mut self, tenant: Tenant) {
        self.waiting.remove(tenant, 1);
    }

    fn forget_synced(&mut self, durable: Position) {
        while let Some((_, tenant)) = self.unsynced.pop_front_if(|(position, _)| *position <= durable) {
            self.writing.remove(tenant, 1);
        }
    }

    fn may_write(&self, tenant: Tenant, now: Time) -> bool {
        self.writing.of(tenant) < if now < self.company_until { WRITES_IN_COMPANY } else { WRITES_ALONE }
    }

    /// The next deferred tenant that may write, going round from the last one served.
    fn next_in_turn(&self, now: Time) -> Option<Tenant> {
        let later = self.deferred.range(self.served..).filter(|(tenant, _)| **tenant != self.served);
        let round = later.chain(self.deferred.range(..=self.served));
        round.map(|(tenant, _)| *tenant).find(|tenant| self.may_write(*tenant, now))
    }

    fn take_job(&mut self, now: Time) -> Option<Job> {
        let tenant = self.next_in_turn(now)?;
        let jobs = self.deferred.get_mut(&tenant)?;
        let job = jobs.pop_front();
        if jobs.is_empty() {
            self.deferred.remove(&tenant);
        }
        self.served = tenant;
        self.stop_waiting(tenant);
        job
    }
}

impl Limiter {
    pub(crate) fn has_turn(&self, tenant: Tenant, now: Time) -> bool {
        let mut turns = self.turns.lock();
        turns.forget_synced(self.journal.durable());
        turns.may_write(tenant, now) && !turns.deferred.contains_key(&tenant)
    }

    pub(crate) fn note_write(&self, tenant: Tenant, position: Position, now: Time) {
        let mut turns = self.turns.lock();
        turns.forget_synced(self.journal.durable());
        turns.unsynced.push_back((position, tenant));
        turns.writing.add(tenant, 1);
        if turns.last_writer.replace(tenant).is_some_and(|last| last != tenant) {
            turns.company_until = now + COMPANY_LASTS;
        }
    }

    /// Queues the job that `make` gives for the tenant's turn. False, without calling it, if there is no room.
    pub(crate) fn defer(&self, tenant: Tenant, make: impl FnOnce() -> Job) -> bool {
        let mut turns = self.turns.lock();
        if !turns.start_waiting(tenant) {
            return false;
        }
        let jobs = turns.deferred.entry(tenant).or_default();
        if jobs.is_empty() {
            (self.wake)();
        }
        jobs.push_back(make());
        true
    }

    /// Runs deferred requests, one from each tenant in turn, and has the mesh woken when more can run.
    pub(crate) fn take_turns(self: &Arc<Limiter>, now: Now) {
        for _ in 0..JOBS_AT_A_TIME {
            let mut turns = self.turns.lock();
            turns.forget_synced(self.journal.durable());
            if let Some(job) = turns.take_job(now.time) {
                drop(turns);
                job(self, now);
                continue;
            }
            let next_sync = turns.unsynced.front().map(|(position, _)| *position);
            if let Some(position) = next_sync.filter(|next| !turns.deferred.is_empty() && *next != turns.watched) {
                turns.watched = position;
                self.wake_after(position);
            }
            return;
        }
        (self.wake)();
    }

    /// Lets nothing more wait, and gives the jobs that do.
    pub(crate) fn close_turns(&self) -> Vec<Job> {
        let mut turns = self.turns.lock();
        turns.is_closed = true;
        std::mem::take(&mut turns.deferred).into_values().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_waiters_leaves_room_for_another_tenant() {
        let mut turns = Turns::default();
        let admitted = (0..MAX_WAITERS).filter(|_| turns.start_waiting(Tenant::named("hot"))).count();
        assert_eq!(admitted, MAX_WAITERS / 2);
        assert!(turns.start_waiting(Tenant::named("quiet")));
    }
}
