//! What clients have asked and been told, and what must follow from that alone.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use quotamesh_protocol::charter::{ActiveLimit, Charter};
use quotamesh_protocol::limit::{Kind, Limit, Over, Quantity};
use quotamesh_protocol::request::{Decision, Refusal};
use quotamesh_protocol::reservation::{Action, Adjustment, Amounts, Change, Failed, Reservation, ReservationId, State};
use quotamesh_protocol::{Index, NodeId, Span, Time};

use super::limits::{PARENT, STOCKS};
use super::wire::{Heard, Job, Sent, What};
use crate::world::World;

pub type Judged = Result<(), String>;

#[derive(Default)]
pub struct Record {
    pub jobs: Vec<History>,
    pub reservations: BTreeMap<ReservationId, Known>,
    /// By id, each with the amount that it was said to come to.
    pub adjustments: BTreeMap<String, (Adjustment, Option<u64>)>,
    /// What may be sent again, with the node that it went to.
    pub repeatable: Vec<(usize, What)>,
    /// Checks that were decided as they were asked, so that their window is known.
    checks: Vec<(Rc<Job>, i64)>,
    /// Every ceiling that each limit has had, with the entry that set it.
    ceilings: BTreeMap<String, Vec<(Index, u64)>>,
    /// After a join, a drain or a retirement, another node may decide a repeat.
    pub members_changed: bool,
    /// The nodes that have handed everything on, so that retiring them loses nothing.
    pub drained: BTreeSet<NodeId>,
}

pub struct History {
    pub job: Rc<Job>,
    /// For each node, the tries that it has not been heard to refuse.
    pub unrefused: BTreeMap<usize, u64>,
    /// The nodes that have admitted it, with the reservation that each gave.
    pub admitted: BTreeMap<usize, Option<ReservationId>>,
    /// The admissions that were not repeats.
    pub charges: u64,
}

pub struct Known {
    pub job: Rc<Job>,
    pub order: usize,
    /// The furthest that it has been seen to get.
    pub seen: Reservation,
    /// Everything that has been asked of it, answered or not.
    asked: Vec<Action>,
}

pub fn ceiling(limit: &Limit) -> u64 {
    limit.quantity.size() + if let Over::Bill { overage_cap, .. } = limit.over { overage_cap } else { 0 }
}

pub fn stocks(charter: &Charter) -> impl Iterator<Item = &ActiveLimit> {
    STOCKS.into_iter().filter_map(|name| charter.limit(name).map(|active| &**active))
}

/// Whether a job of `org` counts on the same key of the limit as one of `other`.
pub fn shares_key(limit: &Limit, org: &str, other: &str) -> bool {
    limit.name == PARENT || org == other
}

fn window(limit: &Limit, wall_ms: i64) -> Option<i64> {
    if let Quantity::Budget { calendar, .. } = &limit.quantity {
        Some(calendar.window_at(wall_ms).number)
    } else {
        None
    }
}

fn is_final(reservation: &Reservation) -> bool {
    !matches!(reservation.state, State::Open | State::Expired)
}

impl Known {
    /// The least that it can be holding of what it was admitted with. A late commit was admitted with nothing.
    fn least_held(&self, limit: &Limit, now: Time) -> u64 {
        let reserved = self.job.amount(&limit.resource);
        let after = |action: &Action| match (action, limit.quantity.kind()) {
            (Action::Cancel, _) | (Action::Commit { .. }, Kind::Concurrent) => 0,
            (Action::Release { .. }, Kind::Allocation) => 0,
            (Action::Commit { amounts: Amounts::Each(each), .. }, _) if each[0].0 == limit.resource => each[0].1,
            _ => reserved,
        };
        let may_have_expired = self.job.ttl.is_some_and(|ttl| now >= self.job.began + ttl);
        if may_have_expired { 0 } else { self.asked.iter().map(after).fold(reserved, u64::min) }
    }

    /// Answers may overtake each other, so an earlier state is no fault; two different ends are.
    fn see(&mut self, shown: &Reservation) -> Judged {
        let end = |it: &Reservation| it.lines.iter().map(|line| line.committed).collect::<Vec<_>>();
        let is_cancelled = |it: &Reservation| it.state == State::Cancelled;
        let seen = &self.seen;
        if is_final(seen) && is_final(shown) && (end(seen), is_cancelled(seen)) != (end(shown), is_cancelled(shown)) {
            return Err(format!("P6: a reservation has ended twice: {seen:?}, then {shown:?}"));
        } else if !is_final(seen) && shown.state != State::Open {
            self.seen = shown.clone();
        }
        Ok(())
    }
}

impl Record {
    pub fn new_job(
        &mut self,
        world: &World,
        org: &'static str,
        amounts: Vec<(&'static str, u64)>,
        has_id: bool,
        ttl: Option<Span>,
        max_wait: Option<Span>,
    ) -> Rc<Job> {
        let (number, began, in_force) = (self.jobs.len(), world.time(), world.log.charter().in_force);
        let job = Rc::new(Job { number, org, amounts, has_id, ttl, max_wait, began, in_force });
        self.jobs.push(History { job: job.clone(), unrefused: BTreeMap::new(), admitted: BTreeMap::new(), charges: 0 });
        job
    }

    pub fn note_charter(&mut self, charter: &Charter) {
        self.members_changed |= !charter.handovers.is_empty()
            || !charter.fenced.is_empty()
            || charter.members.values().any(|member| member.draining || member.base == 0);
        self.drained
            .extend(charter.members.keys().filter(|id| charter.is_drained(**id) && !charter.fenced.contains(id)));
        for active in stocks(charter) {
            let ceilings = self.ceilings.entry(active.limit.name.clone()).or_default();
            ceilings.push((active.changed, ceiling(&active.limit)));
            ceilings.dedup();
        }
    }

    pub fn has_been_lowered(&self, limit: &Limit) -> bool {
        self.ceilings.get(&limit.name).is_some_and(|all| all.array_windows().any(|[(_, old), (_, new)]| new < old))
    }

    pub fn note_sent(&mut self, node: usize, what: &What) {
        match what {
            What::Job(job) => *self.jobs[job.number].unrefused.entry(node).or_default() += 1,
            What::Act(id, action) => {
                self.reservations.get_mut(id).into_iter().for_each(|it| it.asked.push(action.clone()))
            }
            What::Adjust(it) => _ = self.adjustments.entry(it.request_id.clone()).or_insert((it.clone(), None)),
            What::List => {}
        }
        if !matches!(what, What::Job(job) if !job.has_id) {
            self.repeatable.push((node, what.clone()));
        }
    }

    pub fn hear(&mut self, world: &World, sent: &Sent, heard: &Heard) -> Judged {
        match (&sent.what, heard) {
            (What::Job(job), Heard::Decided(outcome)) => match &**outcome {
                Ok(decision) => self.hear_decision(world, sent, job, decision),
                Err(invalid) => Err(format!("{job:?} is called invalid: {invalid}")),
            },
            (What::Act(id, _), Heard::Acted(Ok(shown))) => {
                self.reservations.get_mut(id).map_or(Ok(()), |it| it.see(shown))
            }
            (What::Act(id, _), Heard::Acted(Err(Failed::Unknown(_)))) if !self.members_changed => {
                Err(format!("P6: n{} knows nothing of the reservation {id}", sent.node))
            }
            (What::Adjust(adjustment), Heard::Adjusted(Ok(adjusted))) => {
                let Some((_, amount)) = self.adjustments.get_mut(&adjustment.request_id) else { return Ok(()) };
                match amount.replace(adjusted.amount) {
                    Some(earlier) if earlier != adjusted.amount && !self.members_changed => {
                        Err(format!("{adjustment:?} came to {earlier}, and then to {adjusted:?}"))
                    }
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    fn hear_decision(&mut self, world: &World, sent: &Sent, job: &Rc<Job>, decision: &Decision) -> Judged {
        let history = &mut self.jobs[job.number];
        if let Some(refusal) = decision.refusal {
            // A request that was sent on, and not answered in time, may have been admitted all the same.
            if refusal != Refusal::ShareUnreachable || !decision.limits.is_empty() {
                history.unrefused.entry(sent.node).and_modify(|tries| *tries -= 1);
            }
            return Ok(());
        }
        let id = decision.reservation.as_ref().map(|reservation| reservation.id);
        let has_home = |name: &str| world.log.charter().limit(name).is_some_and(|active| active.limit.home.is_some());
        let is_decided_at_home = job.amounts.iter().any(|(resource, _)| has_home(resource));
        let earlier: BTreeSet<_> = history
            .admitted
            .iter()
            .filter(|(node, _)| is_decided_at_home || **node == sent.node)
            .map(|it| *it.1)
            .collect();
        history.admitted.insert(sent.node, id);
        history.charges += u64::from(!decision.is_repeat);
        let deciders = if is_decided_at_home { 1 } else { history.admitted.len() as u64 };
        if !self.members_changed && (history.charges > deciders || earlier.iter().any(|earlier| *earlier != id)) {
            return Err(format!("P6: {job:?} is admitted a second time: {decision:?}"));
        }
        match decision.reservation.as_deref() {
            Some(shown) => {
                let (job, order, seen) = (job.clone(), self.reservations.len(), shown.clone());
                self.reservations
                    .entry(shown.id)
                    .or_insert(Known { job, order, seen, asked: Vec::new() })
                    .see(shown)?;
            }
            None if decision.waited || decision.is_repeat => return Ok(()),
            None => self.checks.push((job.clone(), sent.wall_ms)),
        }
        let wall_ms = decision.reservation.as_ref().map_or(sent.wall_ms, |reservation| reservation.created_ms);
        stocks(world.log.charter())
            .filter(|active| job.amount(&active.limit.resource) > 0 && active.limit.over.refuses())
            .try_for_each(|active| self.judge_admission(world, &active.limit, job, wall_ms))
    }

    /// Whether two nodes may have charged the job to this budget, so that a meter refunds one of them.
    pub fn may_be_refunded(&self, limit: &Limit, job: usize) -> bool {
        let tries = &self.jobs[job].unrefused;
        let has_two_deciders = tries.len() > 1 || (self.members_changed && tries.values().any(|tries| *tries > 1));
        limit.quantity.kind() == Kind::Budget && has_two_deciders
    }

    /// P3. Of all that is certainly held now, the last to be admitted was admitted since `job` began.
    fn judge_admission(&self, world: &World, limit: &Limit, job: &Job, wall_ms: i64) -> Judged {
        let here = window(limit, wall_ms);
        let counts = |other: &Job, wall_ms| {
            !self.may_be_refunded(limit, other.number)
                && other.amount(&limit.resource) > 0
                && shares_key(limit, job.org, other.org)
                && window(limit, wall_ms) == here
        };
        let held_by = |known: &Known| known.least_held(limit, world.time());
        let own = self.reservations.values().filter(|known| known.job.number == job.number).map(held_by).min();
        let reserved = self.reservations.values().filter(|known| counts(&known.job, known.seen.created_ms));
        let checked = self.checks.iter().filter(|(other, wall_ms)| counts(other, *wall_ms));
        let held = reserved.map(held_by).chain(checked.map(|(other, _)| other.amount(&limit.resource))).sum::<u64>();
        let credit = |(adjustment, _): &(Adjustment, _)| match adjustment.change {
            Change::Credit(amount) if adjustment.limit == limit.name => amount,
            _ => 0,
        };
        // A retired node may have owed under a lowered limit, and never said so.
        let in_force = if world.log.charter().fenced.is_empty() { job.in_force } else { 0 };
        let ceilings = &self.ceilings[&limit.name];
        let first = ceilings.iter().rposition(|(changed, _)| *changed <= in_force).unwrap_or(0);
        let most = ceilings[first..].iter().map(|(_, ceiling)| *ceiling).max().unwrap_or(0);
        match own == Some(0) || held <= most + self.adjustments.values().map(credit).sum::<u64>() {
            true => Ok(()),
            false => Err(format!("P3: with {job:?}, clients hold {held} of {}, which allows {most}", limit.name)),
        }
    }
}
