//! What a decision charges, and the one batch in which that reaches the disk with its events and its id.

use std::sync::atomic::Ordering;

use super::Limiter;
use super::check::{Attempt, Case, Locked, Opened, Outcome};
use super::directory::Row;
use super::judge::Verdict;
use super::slot::Slot;
use super::terms::Terms;
use super::turns::Tenant;
use crate::journal::{Journal, Position, Writes};
use crate::limit::{Calendar, Kind, Period};
use crate::meter::{Audit, Counter, Event, EventKind};
use crate::request::{Charge, Decision, Refusal, Request};
use crate::reservation::{Hold, Memo};
use crate::units::Tokens;
use crate::{Now, Span};

/// The least time between two alerts that a limit lets requests pass while the node is cut off.
const ALERT_INTERVAL: Span = Span::from_secs(60);

/// What a rate's billed overage is metered as, after its resource's name. A rate's own traffic is not usage.
const OVERAGE_SUFFIX: &str = ".overage";

fn is_stored(row: &Row<'_>, opened: &Opened, slot: &Slot, terms: &Terms) -> bool {
    opened.is_charged && row.amount > 0 && (opened.verdict == Verdict::Emergency || terms.is_durable(slot))
}

impl Locked<'_, '_> {
    /// Marks the rows to charge, and says whether the answer must wait for the disk.
    #[inline(always)]
    pub fn choose_charges(&mut self, request: &Request<'_>, is_allowed: bool, journal: &Journal) -> bool {
        let is_reservation = request.reserve_for.is_some();
        let mut is_written = is_allowed && is_reservation;
        self.each(|row, opened, slot, terms| {
            let is_reported_cost = || row.limit.charge_refused && !is_reservation && row.amount > 0;
            // Stock that is let through is counted. A rate stays as a refusal would have left it.
            opened.is_charged =
                (is_allowed && (!opened.verdict.is_lacking() || !terms.is_rate())) || is_reported_cost();
            let is_unsynced = || terms.waits_for > 0 && terms.waits_for > journal.durable();
            let may_be_billed = || slot.overage(terms, row.need, Tokens::whole(row.need)) > 0;
            is_written |=
                is_stored(row, opened, slot, terms) || (opened.is_charged && (may_be_billed() || is_unsynced()));
        });
        is_written
    }

    fn holds(&mut self) -> Vec<Hold> {
        let mut holds = Vec::with_capacity(self.rows.len());
        self.each(|row, opened, _, terms| {
            let (line, limit, key) = (row.charge, row.book.id, row.key.clone());
            holds.push(Hold { line, limit, key, window: opened.window, kind: terms.kind });
        });
        holds
    }

    /// One event for each resource that charged a budget, and one for each rate that billed.
    fn events(&mut self, Case { now, request, .. }: Case<'_>) -> Vec<Event> {
        let mut events: Vec<(Option<u8>, Event)> = Vec::new();
        let event = |charge: &Charge<'_>| Event {
            id: request.request_id.map(Into::into),
            ..Event::new(EventKind::Check, now.wall_ms, charge)
        };
        self.each(|row, opened, slot, terms| {
            let charge = &request.charges[usize::from(row.charge)];
            if !opened.is_charged || row.amount == 0 {
                return;
            }
            let overage = slot.overage(terms, row.amount, Tokens::ZERO);
            if terms.kind == Kind::Budget && request.reserve_for.is_none() {
                let place = events.iter().position(|(charge, _)| *charge == Some(row.charge)).unwrap_or_else(|| {
                    events.push((Some(row.charge), event(charge)));
                    events.len() - 1
                });
                events[place].1.charge(&terms.active, &row.key, opened.window, overage);
            } else if terms.is_rate() && overage > 0 {
                let resource = &format!("{}{OVERAGE_SUFFIX}", charge.resource);
                let mut billed = event(&Charge { resource, amount: overage, ..*charge });
                let month = Calendar::utc(Period::Month).window_at(now.wall_ms);
                let counter = Counter::new(&terms.active, &row.key, Some(month));
                billed.counters.push(Counter { overage, included: 0, ..counter });
                events.push((None, billed));
            }
        });
        events.into_iter().map(|(_, event)| event).collect()
    }
}

impl Limiter {
    pub(super) fn obstacle_to_writing(
        &self,
        case: Case<'_>,
        rows: &[Row<'_>],
        decision: &mut Decision,
    ) -> Option<Outcome> {
        if self.journal.is_backlogged() {
            return Some(decision.refuse(Refusal::ShareUnreachable));
        }
        let tenant = Tenant::of(case.request, rows);
        (case.attempt == Attempt::First && !self.has_turn(tenant, case.now.time)).then_some(Outcome::Deferred(tenant))
    }

    /// Remembers the decision under its id, and writes what is durable. Gives the position if there is any.
    pub(super) fn write(
        &self,
        locked: &mut Locked<'_, '_>,
        case: Case<'_>,
        is_written: bool,
        memo: Option<Memo<'_>>,
        decision: &mut Decision,
    ) -> Option<Position> {
        let tenant = Tenant::of(case.request, locked.rows);
        let record = memo.and_then(|memo| memo.remember(self, case, tenant, is_written, decision, || locked.holds()));
        if !is_written {
            return None;
        }
        let events = locked.events(case);
        let position = self.journal.append(|writes| {
            locked.each(|row, opened, slot, terms| {
                if is_stored(row, opened, slot, terms) {
                    slot.store(terms, writes);
                }
            });
            events.into_iter().for_each(|event| self.recorder.record(writes, event));
            record.into_iter().for_each(|(key, value)| writes.put_bytes(key, value));
        });
        self.note_write(tenant, position, case.now.time);
        Some(position)
    }

    /// Follows up what was charged or let through although it did not fit: a debt, and perhaps an alert.
    pub(super) fn attend_to_excess(&self, locked: &mut Locked<'_, '_>, now: Now, is_allowed: bool) {
        locked.each(|row, opened, slot, terms| {
            if !opened.verdict.is_lacking() {
                return;
            }
            if opened.is_charged && slot.is_indebted(terms) {
                self.flag(row.book.id, slot);
            }
            if is_allowed && self.is_cut_off.load(Ordering::Relaxed) {
                row.book.waived_cut_off.fetch_add(1, Ordering::Relaxed);
                let next = |due: u64| (due <= now.time.0).then_some((now.time + ALERT_INTERVAL).0);
                if row.book.next_alert.try_update(Ordering::Relaxed, Ordering::Relaxed, next).is_ok() {
                    self.journal.append(|writes| self.raise_alert(writes, now, row));
                }
            }
        });
    }

    fn raise_alert(&self, writes: &mut Writes<'_>, now: Now, row: &Row<'_>) {
        let audit = Audit {
            time_ms: now.wall_ms,
            actor: "quotamesh".to_owned(),
            action: "alert.cut_off".to_owned(),
            limit: Some(row.limit.name.clone()),
            subject: Some(row.key.to_string()),
            reason: Some("a peer is out of reach, and requests pass beyond this node's share".to_owned()),
            ..Audit::default()
        };
        self.recorder.audit(writes, audit);
    }
}
