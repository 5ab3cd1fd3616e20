//! An operator's change to one key's usage, wherever in the mesh that usage sits.
//!
//! Every member is first asked what it has done under the id. Then they are visited in the order of their
//! ids, and each does its part once and remembers it. So a repeat, at any node and even at the same time,
//! finishes what is left and adds nothing. Usage moves when members change, so after that each may do another part.

use serde::{Deserialize, Serialize};

use super::call::{Question, Response, Responses};
use super::desk::{Body, Desk, Digest, Record};
use super::{Done, Failed, LONG_RETENTION, validate_id};
use crate::charter::{Charter, Member};
use crate::limit::{Kind, Quantity, Window};
use crate::limiter::slot::Slot;
use crate::limiter::tally::RECOVERED;
use crate::limiter::terms::Terms;
use crate::limiter::turns::Tenant;
use crate::limiter::{Account, Limiter};
use crate::meter::{Audit, Event, EventKind, digest};
use crate::request::{Charge, Invalid, MAX_LABEL_BYTES};
use crate::units::{MAX_AMOUNT, Tokens};
use crate::{Key, LimitId, NodeId, Now, Span};

pub const MAX_REASON_BYTES: usize = 1_024;

/// Shares of a stock with a write-off are rounded down by a grain or so each. This, under 10⁻¹⁵ of a unit,
/// makes the last unit whole again.
const ROUNDING: Tokens = Tokens::from_grains(1 << 20);

/// Adjustments share their bounds with no caller's requests.
const OPERATOR: Tenant = Tenant(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adjustment {
    /// Together with the limit and the key, it names the adjustment.
    pub request_id: String,
    pub limit: String,
    /// Exactly the limit's `per` labels.
    pub labels: Vec<(String, String)>,
    pub change: Change,
    pub reason: String,
    pub actor: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Adds usage from elsewhere, as debt if need be.
    Import(u64),
    /// Takes back up to this much: of what is used, and then of what was lost with retired members.
    Credit(u64),
    /// Takes back all of both. Open reservations keep what they hold.
    Reset,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Adjusted {
    /// The usage that was imported or taken back.
    pub amount: u64,
    /// Whole units that were lost with retired members, and are free again.
    pub recovered: u64,
    /// It had been done before, and nothing changed now.
    pub is_repeat: bool,
}

/// An adjustment, with the counter that its first node took it to mean.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Order {
    adjustment: Adjustment,
    limit: LimitId,
    key: Key,
    window: Option<Window>,
    /// Figures from different nodes add up only if they agree on the members and the write-offs.
    roll: Digest,
}

/// What has been done at one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Part {
    amount: u64,
    recovered: u64,
    is_last: bool,
}

/// A part as its node remembers it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Receipt {
    part: Part,
    roll: Digest,
    /// How many members had been lost by then.
    losses: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Survey {
    /// With the parts of the nodes that it took over from.
    done: Option<Part>,
    /// Under the present roll.
    has_done_its_own: bool,
    /// A member has been lost since one of those parts, and with it any record of what it did.
    is_in_doubt: bool,
    settled: u64,
    sent_to_retired: Tokens,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Instruction {
    /// What is left to do.
    most: u64,
    /// What should be left of that for lost units, once all usage has been taken back.
    beyond_usage: u64,
    /// For the first node, which writes the audit record: what the whole mesh had used.
    used_before: Option<u64>,
    /// For the last node, which recovers what was lost: what the others have sent to retired members.
    others_sent: Option<Tokens>,
}

/// An adjustment on its way through the members.
struct Walk {
    order: Order,
    /// Last first.
    ahead: Vec<NodeId>,
    used_before: Option<u64>,
    beyond_usage: u64,
    others_sent: Tokens,
    adjusted: Adjusted,
    done: Done<Adjusted>,
}

fn roll(charter: &Charter, limit: LimitId) -> Digest {
    let write_offs = charter.limits.get(&limit).map(|active| active.write_offs.len());
    let members: Vec<_> = charter.members.iter().map(|(id, member)| (id, member.draining)).collect();
    digest(&(members, &charter.fenced, write_offs))
}

fn losses(charter: &Charter) -> usize {
    charter.fenced.len() - charter.drained.len()
}

impl Change {
    fn most(self) -> u64 {
        match self {
            Change::Import(amount) | Change::Credit(amount) => amount,
            Change::Reset => u64::MAX,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Change::Import(_) => "import",
            Change::Credit(_) => "credit",
            Change::Reset => "reset",
        }
    }
}

impl Part {
    fn plus(self, other: Part) -> Part {
        Part {
            amount: self.amount.saturating_add(other.amount),
            recovered: self.recovered.saturating_add(other.recovered),
            is_last: self.is_last || other.is_last,
        }
    }
}

impl Adjustment {
    fn validate(&self) -> Result<(), Invalid> {
        validate_id(&self.request_id)?;
        if self.reason.trim().is_empty() || self.reason.len() > MAX_REASON_BYTES {
            return Err(Invalid::field("reason", format!("say why, in at most {MAX_REASON_BYTES} bytes")));
        } else if self.change != Change::Reset && self.change.most() > MAX_AMOUNT {
            return Err(Invalid::field("amount", format!("an amount is at most {MAX_AMOUNT}")));
        } else if self.labels.iter().any(|(_, value)| value.len() > MAX_LABEL_BYTES) {
            return Err(Invalid::field("labels", format!("a label's value is at most {MAX_LABEL_BYTES} bytes")));
        }
        Ok(())
    }

    fn resolve(self, charter: &Charter, now: Now) -> Result<Order, Failed> {
        self.validate()?;
        let name = &self.limit;
        let active = charter.limit(name).ok_or_else(|| Failed::Unknown(format!("no limit is named {name:?}")))?;
        match (active.limit.quantity.kind(), self.change) {
            (Kind::Rate, _) => Err(Invalid::field("limit", format!("{name:?} is a rate, which keeps no usage")))?,
            (Kind::Concurrent, Change::Import(_)) => {
                Err(Invalid::field("action", format!("{name:?} counts open reservations, so reserve instead")))?
            }
            _ => {}
        }
        if let Some((stray, _)) = self.labels.iter().find(|(label, _)| !active.limit.per.contains(label)) {
            let problem = format!("{name:?} counts per {:?}, and takes no other label", active.limit.per);
            Err(Invalid::field(&format!("labels.{stray}"), problem))?;
        }
        let label = |wanted: &str| self.labels.iter().find(|(label, _)| label == wanted).map(|(_, value)| &**value);
        let lacking = |label: &str| Invalid::MissingLabel { limit: name.clone(), label: label.to_owned() };
        let key = active.limit.key(label).map_err(lacking)?;
        let window = match active.quantity_for(&key) {
            Quantity::Budget { calendar, .. } => Some(calendar.window_at(now.wall_ms)),
            _ => None,
        };
        Ok(Order { adjustment: self, limit: active.id, key, window, roll: roll(charter, active.id) })
    }
}

impl Order {
    fn account(&self) -> Account {
        Account::new(self.limit, &self.key, self.window)
    }

    fn digests(&self) -> (Digest, Digest) {
        let Adjustment { request_id, change, .. } = &self.adjustment;
        (digest(&("adjustment", request_id, self.limit, &self.key)), digest(change))
    }

    /// What has been done here already, by this node and by those that it took over from, with who did it.
    fn done_at(&self, desk: &Desk, charter: &Charter) -> Result<Vec<(NodeId, Receipt)>, Failed> {
        // A part that is on its way to an heir could be counted twice, or not at all.
        let is_handing_on = |member: &Member| member.draining && !charter.is_drained(member.identity.id);
        if self.roll != roll(charter, self.limit)
            || charter.present().count() != charter.members.len()
            || charter.present().any(is_handing_on)
        {
            return Err(members_changing());
        }
        let (identity, content) = self.digests();
        let receipt = |record: Record| match record.body {
            Body::Adjustment(receipt) if record.content == content => Ok((record.id.node, receipt)),
            _ => Err(Invalid::ReusedId.into()),
        };
        desk.find(identity).map(receipt).collect()
    }

    fn own_part(&self, receipts: &[(NodeId, Receipt)], node: NodeId) -> Option<Part> {
        receipts.iter().find(|(by, receipt)| *by == node && receipt.roll == self.roll).map(|(_, receipt)| receipt.part)
    }

    /// Does this node's part. Gives it, and the change in usage.
    fn apply(&self, charter: &Charter, instruction: &Instruction, slot: &mut Slot, terms: &Terms) -> (Part, i64) {
        let mut part = Part { is_last: instruction.others_sent.is_some(), ..Part::default() };
        if let Change::Import(_) = self.adjustment.change {
            // Each node gives what it has free, so that none goes on serving units that are spoken for.
            part.amount = instruction.most.min(if part.is_last { MAX_AMOUNT } else { slot.free(terms).floor() });
            slot.settle(part.amount as i64);
            return (part, part.amount as i64);
        }
        part.amount = instruction.most.min(slot.settled());
        slot.settle(-(part.amount as i64));
        let is_retired = |node: NodeId| !charter.members.contains_key(&node);
        let written_off = terms.active.written_off(&slot.key, slot.window.into());
        let tally = slot.tally_mut();
        tally.restored = (tally.restored + Tokens::whole(instruction.beyond_usage)).min(written_off);
        if let Some(others_sent) = instruction.others_sent {
            let rounding = if written_off > Tokens::ZERO { ROUNDING } else { Tokens::ZERO };
            // Negative if a retired member handed on more usage than it had units for.
            let lost = written_off + rounding + others_sent + slot.sent_to(is_retired);
            let recovered = lost.min(Tokens::whole(instruction.most - part.amount));
            slot.send(RECOVERED, -recovered);
            part.recovered = recovered.floor();
        }
        slot.extra_mut().debtors.retain(|debtor| !is_retired(*debtor));
        // What peers said is out of date.
        slot.extra_mut().spent_elsewhere = None;
        (part, -(part.amount as i64))
    }

    fn event(&self, now: Now, terms: &Terms, amount: i64) -> Event {
        let labels: Vec<_> = self.adjustment.labels.iter().map(|(name, value)| (&**name, &**value)).collect();
        let charge = Charge { resource: &terms.active.limit.resource, labels: &labels, amount: 0 };
        let id = Some(self.adjustment.request_id.as_str().into());
        let mut event = Event { amount, id, ..Event::new(EventKind::Adjustment, now.wall_ms, &charge) };
        event.charge(&terms.active, &self.key, self.window, 0);
        event
    }

    fn audit(&self, now: Now, before: u64) -> Audit {
        let Adjustment { request_id, limit, change, reason, actor, .. } = self.adjustment.clone();
        let after = match change {
            Change::Import(amount) => before.saturating_add(amount),
            _ => before.saturating_sub(change.most()),
        };
        Audit {
            time_ms: now.wall_ms,
            actor,
            action: format!("adjustment.{}", change.as_str()),
            limit: Some(limit),
            subject: Some(self.key.to_string()),
            reason: Some(reason),
            before: Some(format!("used {before}")),
            after: Some(format!("used {after}, by request {request_id}")),
        }
    }
}

fn is_draining(charter: &Charter, node: NodeId) -> bool {
    charter.members.get(&node).is_some_and(|member| member.draining)
}

fn members_changing() -> Failed {
    Failed::Unreachable("the mesh's members are changing; it is safe to try again".to_owned())
}

fn window_gone() -> Failed {
    Failed::Unreachable("a node no longer keeps this window; check the clocks, and try again".to_owned())
}

impl Limiter {
    /// Adjusts a key in its current window. Every member must be within reach.
    pub fn adjust(&self, now: Now, adjustment: Adjustment, done: Done<Adjusted>) {
        if !self.is_member() {
            return done(Err(Failed::not_a_member()));
        }
        let order = match adjustment.resolve(&self.charter.load(), now) {
            Ok(order) => order,
            Err(failed) => return done(Err(failed)),
        };
        self.survey_all(now, order, false, done);
    }

    fn survey_all(&self, now: Now, order: Order, is_finished: bool, done: Done<Adjusted>) {
        let question = Question::Survey(order.clone());
        self.ask(now, OPERATOR, self.members(), question, Span::ZERO, move |limiter, now, responses| {
            let has_ended = |(_, survey): &(NodeId, Survey)| survey.done.is_some_and(|part| part.is_last);
            match limiter.surveys(responses) {
                // Another copy of the request may have ended meanwhile, after some nodes had answered.
                Ok(surveys) if !is_finished && surveys.iter().any(has_ended) => {
                    limiter.survey_all(now, order, true, done)
                }
                Ok(mut surveys) => {
                    // Every copy of the request must plan the same walk, so from the members that were surveyed.
                    let charter = limiter.charter.load();
                    if order.roll != roll(&charter, order.limit) {
                        return done(Err(members_changing()));
                    }
                    surveys.sort_by_key(|(node, _)| !is_draining(&charter, *node));
                    limiter.set_out(now, Walk::after(order, &surveys, &charter, done), &surveys);
                }
                Err(failed) => done(Err(failed)),
            }
        });
    }

    fn surveys(&self, responses: Responses) -> Result<Vec<(NodeId, Survey)>, Failed> {
        let survey = |(node, response)| match response {
            Some(Response::Surveyed(survey)) => Ok((node, survey?)),
            _ => Err(self.out_of_reach(node)),
        };
        responses.into_iter().map(survey).collect()
    }

    fn set_out(&self, now: Now, walk: Walk, surveys: &[(NodeId, Survey)]) {
        let (shown, change) = (walk.adjusted.amount, walk.order.adjustment.change);
        if !walk.adjusted.is_repeat && shown < change.most() && surveys.iter().any(|(_, survey)| survey.is_in_doubt) {
            return (walk.done)(Err(Failed::Conflict(format!(
                "the members show {shown} of this {}, and one that may have done the rest has been lost; \
                 check the key's usage, and adjust what is missing under a new id",
                change.as_str()
            ))));
        }
        self.walk(now, walk);
    }

    fn walk(&self, now: Now, mut walk: Walk) {
        let Some(node) = walk.ahead.pop() else { return (walk.done)(Ok(walk.adjusted)) };
        let instruction = Instruction {
            most: walk.order.adjustment.change.most().saturating_sub(walk.adjusted.amount),
            beyond_usage: walk.beyond_usage,
            used_before: walk.used_before.take(),
            others_sent: walk.ahead.is_empty().then_some(walk.others_sent),
        };
        let question = Question::Adjust(walk.order.clone(), instruction);
        self.ask(now, OPERATOR, vec![node], question, Span::ZERO, move |limiter, now, mut responses| {
            match responses.pop() {
                Some((_, Some(Response::Adjusted(Ok(part))))) => {
                    walk.adjusted.amount = walk.adjusted.amount.saturating_add(part.amount);
                    walk.adjusted.recovered = walk.adjusted.recovered.saturating_add(part.recovered);
                    limiter.walk(now, walk);
                }
                Some((_, Some(Response::Adjusted(Err(failed))))) => (walk.done)(Err(failed)),
                _ => (walk.done)(Err(limiter.out_of_reach(node))),
            }
        });
    }

    pub(super) fn survey(&self, order: &Order) -> Result<Survey, Failed> {
        let charter = self.charter.load();
        let receipts = order.done_at(&self.desk.lock(), &charter)?;
        let is_retired = |node: NodeId| !charter.members.contains_key(&node);
        let read = |slot: &Slot| Survey {
            done: receipts.iter().map(|(_, receipt)| receipt.part).reduce(Part::plus),
            has_done_its_own: order.own_part(&receipts, self.id).is_some(),
            is_in_doubt: receipts.iter().any(|(_, receipt)| receipt.losses != losses(&charter)),
            settled: slot.settled(),
            sent_to_retired: slot.sent_to(is_retired),
        };
        self.peek(&order.account(), read).ok_or_else(window_gone)
    }

    pub(super) fn adjust_here(&self, now: Now, order: &Order, instruction: &Instruction) -> Result<Part, Failed> {
        let (charter, mut desk) = (self.charter.load(), self.desk.lock());
        let receipts = order.done_at(&desk, &charter)?;
        if let Some(part) = order.own_part(&receipts, self.id) {
            return Ok(part);
        }
        // Its first part has counted the lost units already.
        let is_second = receipts.iter().any(|(node, _)| *node == self.id);
        let instruction =
            &Instruction { beyond_usage: if is_second { 0 } else { instruction.beyond_usage }, ..*instruction };
        let mut done = None;
        let changed = self.change_counters(now.time, &[order.account()], |counters, writes| {
            let Some((slot, terms)) = counters.get(0) else { return };
            let (part, amount) = order.apply(&charter, instruction, slot, terms);
            if amount != 0 {
                self.recorder().record(writes, order.event(now, terms, amount));
            }
            instruction.used_before.into_iter().for_each(|used| self.recorder().audit(writes, order.audit(now, used)));
            let ((identity, content), id, due) = (order.digests(), desk.next_id(), Some(now.time + LONG_RETENTION));
            let body =
                Body::Adjustment(Receipt { part: *done.insert(part), roll: order.roll, losses: losses(&charter) });
            desk.store(&Record { id, identity, content, tenant: OPERATOR, due, is_stored: true, body }, writes);
        });
        changed.ok_or_else(Failed::busy).and(done.ok_or_else(window_gone))
    }
}

impl Walk {
    fn after(order: Order, surveys: &[(NodeId, Survey)], charter: &Charter, done: Done<Adjusted>) -> Walk {
        let so_far = surveys.iter().filter_map(|(_, survey)| survey.done).reduce(Part::plus);
        let Part { amount, recovered, is_last: is_repeat } = so_far.unwrap_or_default();
        // Usage that is added to a draining node might come too late to be passed on.
        let is_spared = |node| matches!(order.adjustment.change, Change::Import(_)) && is_draining(charter, node);
        let is_ahead = |(node, survey): &&(NodeId, Survey)| !is_repeat && !survey.has_done_its_own && !is_spared(*node);
        let ahead: Vec<NodeId> = surveys.iter().rev().filter(is_ahead).map(|(node, _)| *node).collect();
        let others = surveys.iter().filter(|(node, _)| Some(node) != ahead.first());
        let used = surveys.iter().fold(0, |used: u64, (_, survey)| used.saturating_add(survey.settled));
        Walk {
            others_sent: others.map(|(_, survey)| survey.sent_to_retired).sum(),
            beyond_usage: order.adjustment.change.most().saturating_sub(amount).saturating_sub(used),
            used_before: so_far.is_none().then_some(used),
            adjusted: Adjusted { amount, recovered, is_repeat },
            order,
            ahead,
            done,
        }
    }
}
