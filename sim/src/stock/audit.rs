//! Comparing the clients' record with the nodes, and proving that the last unit can be had.

use std::collections::BTreeSet;

use fastrand::Rng;
use quotamesh_protocol::charter::ActiveLimit;
use quotamesh_protocol::limit::{Kind, Period, Quantity};
use quotamesh_protocol::limiter::Holding;
use quotamesh_protocol::reservation::{Action, Adjustment, Change, Reservation, State};
use quotamesh_protocol::{Now, Span, Time};

use super::ORGS;
use super::limits::{BYTES, JOBS, STOCKS};
use super::record::{History, Judged, Record, ceiling, shares_key, stocks};
use super::wire::{Heard, Sent, What, Wire};
use crate::checks::Recovery;
use crate::fuzz::Dice;
use crate::world::World;

/// Long enough for what nodes have said of a key to be acted on.
const SETTLING: Span = Span::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// Adjustments are repeated until they are done.
    Finishing,
    /// Reservations are listed and cancelled until none is open, and then compared with the counters.
    Closing,
    /// What retired nodes held is recovered.
    Resetting,
    Resting(Time),
    /// So many reservations of the last-unit proof have been asked for.
    Proving(usize),
    Done,
}

pub struct Audit {
    random: Rng,
    stage: Stage,
    listing: Option<Vec<Reservation>>,
    /// The limit of the proof, and its amounts: all but one unit, the last, and one too many.
    limit: &'static str,
    amounts: Vec<u64>,
}

fn members(world: &World) -> Vec<usize> {
    world.places().filter(|node| world.is_member(*node)).collect()
}

/// What the members hold of a key, in the window of `wall_ms`; `None` unless all can say, under the same charter.
fn holdings(world: &World, active: &ActiveLimit, org: &str, wall_ms: i64) -> Option<Vec<Holding>> {
    let key = active.limit.key(|_| Some(org)).ok()?;
    let holding = |node: usize| {
        let mesh = world.hosts[node].mesh().filter(|mesh| mesh.charter().index == world.log.charter().index)?;
        mesh.limiter().holding(Now { wall_ms, ..world.now(node) }, active.id, &key)
    };
    members(world).into_iter().map(holding).collect()
}

/// Conservation: free and used units never add up to more than the limit, and `at_rest` to no less.
pub fn weigh(world: &World, record: &Record, at_rest: bool) -> Judged {
    let (charter, wall_ms) = (world.log.charter(), world.now(0).wall_ms);
    let is_whole = charter.fenced.is_empty();
    for active in stocks(charter).filter(|active| is_whole || !record.has_been_lowered(&active.limit)) {
        // Under a lowered limit a share on its way may be worth less than nothing.
        if !charter.handovers.is_empty() && record.has_been_lowered(&active.limit) {
            continue;
        }
        for (org, holdings) in ORGS.into_iter().filter_map(|org| Some((org, holdings(world, active, org, wall_ms)?))) {
            let total: f64 = holdings.iter().map(|it| it.balance.approximately() + it.used as f64).sum();
            let (most, name) = (ceiling(&active.limit) as f64, &active.limit.name);
            // A node that was drained in debt has handed on more usage than units.
            let is_blocked = !is_whole && holdings.iter().any(|it| !it.debtors.is_empty());
            if (total > most + 0.01 && !is_blocked) || (at_rest && is_whole && total < most - 0.01) {
                return Err(format!("P3: the nodes hold {total} of {name} for {org}, which has {most}: {holdings:?}"));
            }
        }
    }
    Ok(())
}

/// What the members have used of a key, over all windows.
fn used(world: &World, active: &ActiveLimit, org: &str) -> u64 {
    let key = active.limit.key(|_| Some(org));
    let at = |node: usize| Some(world.hosts[node].limiter()?.holdings(world.now(node), active.id, 0, usize::MAX).0);
    members(world).into_iter().filter_map(at).flatten().filter(|it| key.as_ref() == Ok(&it.key)).map(|it| it.used).sum()
}

/// P6: every reservation that was acknowledged is there as it was last seen, and no other that was refused.
fn compare_reservations(record: &Record, listing: &[Reservation], has_lost_a_disk: bool) -> Judged {
    for (id, known) in &record.reservations {
        let found = listing.iter().find(|reservation| reservation.id == *id);
        let committed = |it: &Reservation| it.lines.iter().map(|line| line.committed).collect::<Vec<_>>();
        let is_kept = found.map_or(has_lost_a_disk, |found| match known.seen.state {
            State::Open | State::Expired => true,
            State::Cancelled | State::Released => found.state == known.seen.state,
            State::Committed => committed(found) == committed(&known.seen),
        });
        if !is_kept {
            return Err(format!("P6: {:?} was acknowledged, and the mesh now has {found:?}", known.seen));
        }
    }
    let mut made = BTreeSet::new();
    for reservation in listing {
        let history = reservation.request_id.parse().ok().and_then(|number: usize| record.jobs.get(number));
        let was_refused = history.is_none_or(|history| history.unrefused.values().all(|tries| *tries == 0));
        let is_second = !made.insert((&reservation.request_id, reservation.id.node)) && !record.members_changed;
        if was_refused || is_second {
            return Err(format!("P4, P6: {reservation:?} was refused, or has been made twice"));
        }
    }
    Ok(())
}

/// P4 and P6: each counter is the sum of what was admitted, each once, and of nothing that was refused.
fn compare_counter(world: &World, record: &Record, listing: &[Reservation], active: &ActiveLimit, org: &str) -> Judged {
    let (limit, mut least, mut most) = (&active.limit, 0, 0);
    let mut refundable = 0;
    for reservation in listing.iter().filter(|it| shares_key(limit, org, &it.labels[0].1)) {
        for line in reservation.lines.iter().filter(|line| line.resource == limit.resource) {
            let amount = match limit.quantity.kind() {
                Kind::Budget => i128::from(line.committed.unwrap_or(0)),
                _ => i128::from(line.held),
            };
            least += amount;
            if reservation.request_id.parse().is_ok_and(|job| record.may_be_refunded(limit, job)) {
                refundable += amount;
            }
        }
    }
    for (adjustment, amount) in record.adjustments.values() {
        if adjustment.limit == limit.name && adjustment.labels[0].1 == org {
            let sign = if matches!(adjustment.change, Change::Import(_)) { 1 } else { -1 };
            least += sign * i128::from(amount.unwrap_or(0));
            // One that was never acknowledged may have been carried out in part.
            match adjustment.change {
                _ if amount.is_some() => {}
                Change::Import(asked) => most += i128::from(asked),
                Change::Credit(asked) => refundable += i128::from(asked),
                Change::Reset => refundable += i128::from(u64::MAX),
            }
        }
    }
    (least, most) = (least - refundable, most + least);
    for History { job, unrefused, admitted, .. } in record.jobs.iter().filter(|it| it.job.ttl.is_none()) {
        let amount = i128::from(job.amount(&limit.resource) * u64::from(shares_key(limit, org, job.org)));
        let at_one_node = |tries: &u64| if record.members_changed { *tries } else { (*tries).min(1) };
        least += amount * i128::from(!admitted.is_empty());
        most += amount * i128::from(unrefused.values().map(at_one_node).sum::<u64>());
    }
    let is_short = |period| matches!(period, Period::Second | Period::Minute);
    let may_forget = matches!(&limit.quantity, Quantity::Budget { calendar, .. } if is_short(calendar.period));
    let used = i128::from(used(world, active, org));
    match may_forget || (least..=most).contains(&used) {
        true => Ok(()),
        false => Err(format!("P4, P6: {used} of {} is used for {org}, not {least} to {most}", limit.name)),
    }
}

impl Audit {
    pub fn new(mut random: Rng) -> Audit {
        let limit = random.pick(&[BYTES, JOBS]);
        Audit { random, stage: Stage::Finishing, listing: None, limit, amounts: Vec::new() }
    }

    pub fn hear(&mut self, sent: &Sent, heard: Heard) -> Judged {
        match (self.stage, heard) {
            (_, Heard::Listed(Ok(listing))) if listing.missing.is_empty() => {
                // Other workloads reserve too.
                let is_ours = |reservation: &Reservation| STOCKS.contains(&&*reservation.lines[0].resource);
                self.listing = Some(listing.reservations.into_iter().filter(is_ours).collect());
            }
            (Stage::Proving(asked), Heard::Decided(outcome))
                if (*outcome).as_ref().is_ok_and(|decision| decision.is_allowed()) != (asked < self.amounts.len()) =>
            {
                return Err(format!("of the last units {:?}, {sent:?} gets {outcome:?}", self.amounts));
            }
            (Stage::Resting(_), Heard::Adjusted(Err(_))) => self.stage = Stage::Resetting,
            _ => {}
        }
        Ok(())
    }

    /// Takes the next step once the last is answered, and says what is left.
    pub fn advance(
        &mut self,
        world: &mut World,
        wire: &mut Wire,
        record: &mut Record,
    ) -> Result<Option<String>, String> {
        let unanswered = || wire.oldest().map(|sent| format!("{sent:?} has no answer"));
        if self.stage == Stage::Done {
            return Ok(None);
        } else if let Some(what) = Recovery::unsettled(world).or_else(unanswered) {
            return Ok(Some(what));
        }
        let requests = self.step(world, record)?;
        for what in requests {
            let node = self.random.pick(&members(world));
            wire.send(world, node, what.clone());
            record.note_sent(node, &what);
        }
        Ok(Some(format!("the audit of stock is at {:?}", self.stage)))
    }

    fn step(&mut self, world: &World, record: &mut Record) -> Result<Vec<What>, String> {
        let charter = world.log.charter();
        let Some(active) = charter.limit(self.limit) else { return Err(format!("{} is gone", self.limit)) };
        match self.stage {
            Stage::Finishing => {
                let undone = record.adjustments.values().filter(|(_, amount)| amount.is_none());
                let undone: Vec<What> = undone.map(|(adjustment, _)| What::Adjust(adjustment.clone())).collect();
                // A node whose clock has jumped may have forgotten a short window for good.
                let is_hopeless =
                    record.repeatable.iter().rev().take(8).all(|(_, what)| matches!(what, What::Adjust(_)));
                if !undone.is_empty() && !is_hopeless {
                    return Ok(undone);
                }
                self.stage = Stage::Closing;
            }
            Stage::Closing => {
                let Some(listing) = self.listing.take() else { return Ok(vec![What::List]) };
                let open = listing.iter().filter(|reservation| reservation.state == State::Open);
                let cancels: Vec<What> = open.map(|reservation| What::Act(reservation.id, Action::Cancel)).collect();
                if !cancels.is_empty() {
                    return Ok(cancels);
                }
                Audit::compare(world, record, &listing)?;
                self.stage = Stage::Resetting;
            }
            Stage::Resetting => {
                self.stage = Stage::Resting(world.time() + SETTLING);
                let (request_id, limit) = ("reset".to_owned(), self.limit.to_owned());
                let (labels, reason) = (vec![("org".to_owned(), ORGS[0].to_owned())], "a node was lost".to_owned());
                let reset =
                    Adjustment { request_id, limit, labels, change: Change::Reset, reason, actor: String::new() };
                return Ok(Vec::from_iter((!charter.fenced.is_empty()).then_some(What::Adjust(reset))));
            }
            Stage::Resting(until) => {
                let is_moving = |node: &usize| {
                    let mut transfers = world.hosts[*node].mesh().into_iter().flat_map(|mesh| mesh.transfers());
                    transfers.any(|transfer| transfer.kind == "units")
                };
                if world.time() >= until && !members(world).iter().any(is_moving) {
                    weigh(world, record, true)?;
                    let left = ceiling(&active.limit).saturating_sub(used(world, active, ORGS[0]));
                    self.amounts = [left.saturating_sub(1), left.min(1), 1].into_iter().filter(|it| *it > 0).collect();
                    self.stage = Stage::Proving(0);
                }
            }
            Stage::Proving(asked) if asked < self.amounts.len() => {
                self.stage = Stage::Proving(asked + 1);
                let (amounts, ttl) = (vec![(self.limit, self.amounts[asked])], Some(Span::from_secs(600)));
                let max_wait = (asked + 1 == self.amounts.len()).then_some(Span::from_millis(900));
                // It is the reset that allows these, so they are not judged against the clients' record.
                record.reservations.clear();
                return Ok(vec![What::Job(record.new_job(world, ORGS[0], amounts, true, ttl, max_wait))]);
            }
            Stage::Proving(_) | Stage::Done => self.stage = Stage::Done,
        }
        Ok(Vec::new())
    }

    fn compare(world: &World, record: &Record, listing: &[Reservation]) -> Judged {
        let has_lost_a_disk =
            world.places().any(|node| world.hosts[node].destroyed && !record.drained.contains(&world.hosts[node].id));
        compare_reservations(record, listing, has_lost_a_disk)?;
        let mut counters = stocks(world.log.charter()).flat_map(|active| ORGS.map(|org| (active, org)));
        match has_lost_a_disk {
            true => Ok(()),
            false => counters.try_for_each(|(active, org)| compare_counter(world, record, listing, active, org)),
        }
    }
}
