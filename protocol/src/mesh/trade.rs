//! One look at a traded key: measure its demand, give what the policy says, and report what is news.

use std::sync::atomic::Ordering;

use super::Mesh;
use super::dealings::{Dealing, StandingRefusal, View, restored};
use super::escrow::Sent;
use super::market::{Market, REFRESH, STOCK_TRUST, Scale};
use super::message::{Claim, KeyStanding, Report};
use super::policy::{self, Plan};
use super::waiters::Line;
use crate::limit::{Kind, Quantity};
use crate::limiter::Gift;
use crate::limiter::demand::MAX_TRADED_KEYS;
use crate::limiter::slot::Slot;
use crate::limiter::terms::Terms;
use crate::units::{Parts, Tokens, WHOLE};
use crate::{NodeId, Now, Span, Time};

/// Keys looked at, and waiters taken on, in one poll, so that leases and heartbeats are never held up for long.
const STEPS_AT_A_TIME: usize = 2_048;

/// How often a key is looked at when nothing is happening to it.
const QUIET_INTERVAL: Span = Span::from_secs(30);

/// How long a refused request keeps its claim past the time that it was told to come back.
const RETRY_GRACE: Span = Span::from_secs(3);

const EVERYTHING: Gift = Gift { rate: WHOLE, capacity: WHOLE, tokens: Tokens::from_grains(i128::MAX) };

/// The exchange that a report came in, and how many transfers of each lane its sender had taken.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub peer: NodeId,
    pub number: u64,
    /// When it would have come, had no later exchange overtaken it.
    pub heard: Time,
    pub loans: u64,
    pub ledger: u64,
}

/// What one look found.
struct Finding {
    /// When to look again; `None` ends the dealing.
    next: Option<Time>,
    obtainable: Tokens,
}

fn seconds(seconds: f64) -> Span {
    Span((seconds * 1e6) as u64)
}

impl Mesh {
    pub(super) fn handle_report(&mut self, now: Now, source: Source, report: Report) {
        let from = source.peer;
        let Report { account, standing, restored, wants_reply } = report;
        let (Some(active), Some(book)) = (self.charter.limits.get(&account.limit), self.books.get(&account.limit))
        else {
            return;
        };
        let has_room = book.live_keys() < active.limit.max_keys
            && self.limiter.traded_keys.load(Ordering::Relaxed) < MAX_TRADED_KEYS;
        let is_sane = [
            standing.balance,
            standing.spent,
            standing.demand.into(),
            standing.claim.map_or(0.0, |claim| claim.tokens),
        ]
        .iter()
        .all(|figure| figure.is_finite());
        if !is_sane || !(has_room || self.dealings.get(&account).is_some()) {
            return;
        }
        let acknowledged = if active.limit.quantity.kind() == Kind::Rate { source.loans } else { source.ledger };
        let incarnation = self.peers[&from].sighting.incarnation;
        let dealing = self.dealings.wake_soon(account, now.time);
        if wants_reply && !dealing.reply_to.contains(&from) {
            dealing.reply_to.push(from);
        }
        let order = (incarnation, source.number);
        if dealing.views.iter().any(|view| view.peer == from && view.order >= order) {
            return;
        }
        let earlier = dealing.views.extract_if(.., |view| view.peer == from).next();
        let capacity = |standing: &KeyStanding| standing.balance + standing.spent;
        if earlier.as_ref().is_none_or(|view| (capacity(&view.standing) - capacity(&standing)).abs() > 1e-6) {
            dealing.last_moved = now.time;
        }
        let mut on_the_way = earlier.map(|view| view.on_the_way).unwrap_or_default();
        on_the_way.retain(|(number, _)| *number >= acknowledged);
        dealing.views.push(View { peer: from, standing, restored, order, heard: source.heard, on_the_way });
    }

    pub(super) fn trade(&mut self, now: Now) {
        if self.dealings.is_resting(now.time) {
            return self.expire_waiters(now, now.time);
        }
        let (flagged, waiters) = self.limiter.take_demand(STEPS_AT_A_TIME);
        flagged.into_iter().for_each(|account| _ = self.dealings.wake_soon(account, now.time));
        waiters.into_iter().for_each(|waiter| self.enlist(now.time, waiter));
        self.expire_waiters(now, now.time);
        for step in 0..STEPS_AT_A_TIME {
            let Some((account, mut dealing)) = self.dealings.take_due(now.time) else {
                return if step > 0 {
                    self.dealings.rest(now.time)
                };
            };
            self.review_debt(now, &account);
            self.serve_line(now, &account, &mut dealing, None);
            let line = self.waiters.line(&account, &dealing);
            let book = self.books.get(&account.limit).cloned();
            let look = |slot: &mut Slot, terms: &Terms| self.look(now, slot, terms, &mut dealing, line);
            let finding = book.and_then(|book| book.with_slot(&account.key, account.window, now.time, look));
            let Finding { next, obtainable } = finding.unwrap_or(Finding { next: None, obtainable: Tokens::ZERO });
            if line.is_some_and(|line| line.first_need > obtainable) {
                self.serve_line(now, &account, &mut dealing, Some(obtainable));
            }
            if let Some(next) = next {
                self.dealings.put_back(account, dealing, next);
            }
        }
    }

    fn look(&mut self, now: Now, slot: &mut Slot, terms: &Terms, dealing: &mut Dealing, line: Option<Line>) -> Finding {
        let scale = self.scale(slot, terms, dealing, now.time);
        self.measure_demand(now, slot, terms, dealing, scale);
        if slot.drop_loans(terms, |session| !self.is_current(session)) {
            // What was in flight is void, and the peer's share is not what it said.
            dealing.views.iter_mut().for_each(|view| view.on_the_way.clear());
            dealing.told = None;
        }
        if line.is_none() && dealing.refusal.is_some() && dealing.last_asked == Some(now.time) {
            dealing.last_refused = Some(now.time);
        }
        dealing.last_refused.take_if(|last| now.time - *last > seconds(scale.memory()));
        let claim = claim(slot, terms, dealing, line, scale);
        let mut me = standing(slot, terms, dealing, claim);
        let mut market = self.survey(slot, terms, dealing, scale, me, now.time);
        let is_busy = line.is_some() || market.parties.iter().any(|party| party.demand > 0.0 || party.claim.is_some());
        if is_busy || dealing.stepped.is_none() {
            dealing.last_busy = now.time;
        }
        let is_full = scale.is_stock || market.parties.iter().all(|party| party.spent <= scale.trifle());
        let linger = seconds(if slot.loans().is_empty() { 2.0 } else { scale.fill_time().max(2.0) });
        let is_idle = now.time - dealing.last_busy >= linger;
        let pause = dealing.last_given.map_or(Span::ZERO, |given| given + seconds(0.5 * scale.round_trip) - now.time);
        let mut sent = self.return_unwanted(now.time, slot, terms, is_idle);
        let has_debtor = scale.is_stock && market.parties.iter().any(|party| party.balance < 0.0);
        let turn = dealing.wait_for_turn(now.time);
        let has_turn = turn == Span::ZERO;
        if has_turn && sent.is_empty() && (!is_idle || has_debtor) && market.parties.len() > 1 {
            sent = self.carry_out(slot, terms, &market, policy::plan(&market, pause > Span::ZERO));
        }
        let has_given = !sent.is_empty();
        if has_given {
            note_sent(dealing, sent, now.time);
            me = standing(slot, terms, dealing, claim);
            market = self.survey(slot, terms, dealing, scale, me, now.time);
        }
        if has_turn && (self.report(now.time, slot, terms, dealing, &market, me) || has_given) {
            dealing.take_turn(now.time);
        }
        dealing.stepped = Some(now.time);

        let is_moving = now.time - dealing.last_moved < seconds(3.0 * scale.round_trip + 0.05);
        let spare = Tokens::about(market.spare(is_moving) + scale.trifle() * f64::from(market.parties.len() > 1));
        let obtainable = slot.free(terms) + spare + Tokens::about(market.parties[0].rate * scale.round_trip);
        if !dealing.views.is_empty() {
            slot.extra_mut().spent_elsewhere = Some(match scale.is_stock {
                true => Tokens::whole(market.spent_elsewhere.round() as u64) - dealing.restored_elsewhere(slot, terms),
                false => Tokens::about(market.spent_elsewhere),
            });
        }
        let is_clear = slot.loans().is_empty() && (!slot.is_indebted(terms) || is_long_over(slot, terms, now));
        if is_idle && is_clear && has_turn {
            self.limiter.end_signal(slot, terms);
            return Finding { next: None, obtainable };
        }
        let alarm = slot.free(terms).portion(1, 8).max(Tokens::about(scale.rate * scale.round_trip / 8.0));
        let signal = self.limiter.start_signal(slot);
        signal.spare = spare - line.map_or(Tokens::ZERO, |line| line.total_need);
        signal.growth = Tokens::about(market.growth() / 1e6).grains();
        (signal.as_of, signal.waiting) = (now.time, line.map_or(0, |line| line.length));
        signal.alarm = if dealing.demand > 0.0 { alarm } else { Tokens::ZERO };
        let mut wait = match (is_busy, is_full) {
            (true, _) => seconds(scale.interval()),
            _ if is_idle => QUIET_INTERVAL,
            (false, false) => seconds(scale.fill_time() / 8.0).clamp(seconds(scale.interval()), QUIET_INTERVAL),
            (false, true) => (dealing.last_busy + linger - now.time).min(QUIET_INTERVAL),
        };
        // What checks are told of a stock must not outlive the reports that it rests on.
        let known_since = market.known_since.filter(|_| market.parties.len() > 1);
        let until = |age: Span| known_since.map_or(Span::ZERO, |since| since + age - now.time);
        let inquiry = if claim.is_some() { until(inquiry_age(scale)) } else { Span::ZERO };
        let timers = [pause, turn, inquiry, until(STOCK_TRUST)];
        wait = timers.into_iter().filter(|timer| *timer > Span::ZERO).fold(wait, Span::min);
        if let Some(line) = line {
            let own_refill = terms.is_rate().then(|| slot.time_to_hold(terms, line.first_need)).flatten();
            wait = wait.min(seconds(scale.round_trip + 0.02)).min(own_refill.unwrap_or(wait));
        }
        Finding { next: Some(now.time + wait.max(self.waiters.least_timer())), obtainable }
    }

    fn measure_demand(&self, now: Now, slot: &mut Slot, terms: &Terms, dealing: &mut Dealing, scale: Scale) {
        let signal = self.limiter.start_signal(slot);
        signal.flagged = false;
        let (asked, refused) = (std::mem::take(&mut signal.asked), signal.refused);
        let (memory, elapsed) =
            (scale.memory(), dealing.stepped.map_or(0.0, |stepped| (now.time - stepped).as_secs_f64()));
        // After a quiet spell, what was asked came just now, not over the whole spell.
        let elapsed = if dealing.demand > 0.0 { elapsed } else { 0.0 };
        dealing.demand = (dealing.demand * memory + asked.approximately()) / (memory + elapsed);
        if asked > Tokens::ZERO {
            dealing.last_asked = Some(now.time);
        } else if dealing.last_asked.is_none_or(|last| now.time - last > seconds(3.0 * memory)) {
            dealing.demand = 0.0;
        }
        dealing.refusal = match refused {
            Some(need) if asked > Tokens::ZERO => {
                // A sliver of the rate would promise a far-off time, but the claim draws the rest of it here.
                let earn = || {
                    let soonest = terms.rule(slot).time_to_earn(WHOLE, need)?;
                    Some(slot.time_to_hold(terms, need).map_or(soonest, |promised| promised.min(soonest.scaled(4, 1))))
                };
                let until = now.time + terms.is_rate().then(earn).flatten().unwrap_or_default() + RETRY_GRACE;
                Some(StandingRefusal {
                    need,
                    since_ms: dealing.refusal.map_or(now.wall_ms, |earlier| earlier.since_ms),
                    until,
                })
            }
            Some(_) => dealing.refusal.filter(|refusal| now.time < refusal.until),
            None => None,
        };
    }

    /// Returns the loans that a lender has recalled, or that this node cannot or need not use.
    fn return_unwanted(&mut self, now: Time, slot: &mut Slot, terms: &Terms, is_idle: bool) -> Vec<Sent> {
        let wants_none = is_idle || self.flags.leaving || (terms.needs_lease() && !self.limiter.has_lease(now));
        let borrowed = slot.loans().iter().map(|loan| &loan.session).filter(|session| !session.lending);
        let unwanted: Vec<_> = borrowed
            .filter(|session| wants_none || self.peers[&session.peer].flags.recalling[usize::from(session.leased)])
            .cloned()
            .collect();
        // Only the tokens that no longer fit go back, unless the node is leaving.
        let wish = Gift { tokens: if self.flags.leaving { EVERYTHING.tokens } else { Tokens::ZERO }, ..EVERYTHING };
        unwanted.iter().filter_map(|session| self.send_share(slot, terms, session, wish)).collect()
    }

    fn carry_out(&mut self, slot: &mut Slot, terms: &Terms, market: &Market, plans: Vec<(usize, Plan)>) -> Vec<Sent> {
        let (scale, mut sent) = (market.scale, Vec::new());
        for (place, plan) in plans.into_iter().filter(|(place, _)| market.parties[*place].has_reported) {
            // Rounded up, so that "all that is here" leaves no crumb behind.
            let mut wish = Gift {
                tokens: Tokens::about(plan.tokens + if plan.tokens > 0.0 { scale.trifle() } else { 0.0 }),
                ..Gift::default()
            };
            if terms.is_rate() {
                let rule = terms.rule(slot);
                let carrier = wish.tokens.min(slot.balance).parts_to_hold(rule.rate.burst);
                wish.tokens = rule.capacity(carrier);
                wish.capacity = carrier + Tokens::about(plan.room).parts_to_hold(rule.rate.burst);
                wish.rate = (plan.rate / scale.rate * f64::from(WHOLE)).ceil() as Parts;
            }
            sent.extend(self.give(slot, terms, market.parties[place].id, wish, true));
        }
        sent
    }

    /// Tells peers how the key stands if they could not work it out from the last report. True if any was told.
    fn report(
        &mut self,
        now: Time,
        slot: &Slot,
        terms: &Terms,
        dealing: &mut Dealing,
        market: &Market,
        me: KeyStanding,
    ) -> bool {
        let scale = market.scale;
        let is_wanted = me.demand > 0.0 || me.claim.is_some() || me.balance < 0.0;
        let (is_waiting, patience) = (me.claim.is_some_and(|claim| claim.is_waiting), seconds(2.0 * scale.round_trip));
        let is_inquiry = scale.is_stock
            && me.claim.is_some()
            && market.known_since.is_none_or(|since| now - since >= inquiry_age(scale))
            && dealing.last_inquiry.is_none_or(|last| now - last >= patience);
        if is_inquiry {
            dealing.last_inquiry = Some(now);
        }
        let is_news = is_inquiry
            || dealing.told.is_none_or(|(at, told)| {
                let is_due = now - at >= if is_waiting { patience } else { REFRESH };
                (is_wanted && is_due) || differs(scale, scale.project(told, now - at), me)
            });
        // A bucket's figures can be projected; stock that was freed is known only from a report.
        let trust = if scale.is_stock { REFRESH.scaled(1, 2) } else { REFRESH.scaled(2, 1) };
        let is_first = dealing.told.is_none() && dealing.reply_to.is_empty();
        if is_news {
            dealing.told = Some((now, me));
        }
        let reply_to = std::mem::take(&mut dealing.reply_to);
        for peer in
            self.peers.values_mut().filter(|peer| peer.is_reachable(now) && (is_news || reply_to.contains(&peer.id)))
        {
            let view = dealing.views.iter().find(|view| view.peer == peer.id);
            let is_stale = view.is_none_or(|view| now - view.heard > if is_waiting { patience } else { trust });
            let wants_reply =
                is_news && (is_wanted || is_first) && (is_stale || is_inquiry) && !reply_to.contains(&peer.id);
            let (account, restored) = (slot.account(terms.active.id), restored(slot));
            peer.reports.push(Report { account, standing: me, restored, wants_reply });
        }
        is_news || !reply_to.is_empty()
    }
}

/// A node that is short of a stock has reports renewed at this age, so that its refusals need not wait for them.
fn inquiry_age(scale: Scale) -> Span {
    seconds(STOCK_TRUST.as_secs_f64() - 2.0 * scale.round_trip).max(STOCK_TRUST.scaled(1, 2))
}

/// Whether the slot's window ended a whole window ago, so that its debts no longer matter.
fn is_long_over(slot: &Slot, terms: &Terms, now: Now) -> bool {
    let Quantity::Budget { calendar, .. } = terms.active.quantity_for(&slot.key) else { return false };
    i64::from(slot.window) + 1 < calendar.window_at(now.wall_ms).number
}

/// This node's claim, unless its own refill is as quick as a loan.
fn claim(slot: &Slot, terms: &Terms, dealing: &Dealing, line: Option<Line>, scale: Scale) -> Option<Claim> {
    let (need, is_waiting, since_ms) = match (line, dealing.refusal) {
        (Some(line), _) => (line.total_need, true, line.since_ms),
        (None, Some(refusal)) => (refusal.need, false, refusal.since_ms),
        (None, None) => return None,
    };
    let claim = Claim { tokens: need.approximately().min(scale.size), is_waiting, since_ms };
    let earned_soon = terms.is_rate()
        && need <= slot.capacity(terms)
        && need <= terms.rule(slot).earned(terms.own, seconds(scale.round_trip));
    // Among busy nodes, small refusals are plain demand.
    let is_contested = || dealing.views.iter().any(|view| view.standing.demand > 0.0);
    let is_routine = !is_waiting
        && terms.is_rate()
        && claim.tokens < scale.little()
        && need <= slot.capacity(terms)
        && is_contested();
    (!earned_soon && !is_routine).then_some(claim)
}

fn standing(slot: &Slot, terms: &Terms, dealing: &Dealing, claim: Option<Claim>) -> KeyStanding {
    let rate = if terms.is_rate() { slot.held(terms).rate } else { 0 };
    KeyStanding {
        balance: slot.free(terms).approximately(),
        spent: slot.spent(terms).approximately(),
        rate,
        demand: dealing.demand as f32,
        claim,
        is_refusing: dealing.last_refused.is_some(),
    }
}

fn note_sent(dealing: &mut Dealing, sent: Vec<Sent>, now: Time) {
    (dealing.last_moved, dealing.last_given) = (now, Some(now));
    for (to, number, gift) in sent {
        if let Some(view) = dealing.views.iter_mut().find(|view| view.peer == to) {
            view.on_the_way.push((number, gift));
        }
    }
}

fn differs(scale: Scale, expected: KeyStanding, actual: KeyStanding) -> bool {
    let capacity = |standing: KeyStanding| standing.balance + standing.spent;
    let (demand, old_demand) = (f64::from(actual.demand), f64::from(expected.demand));
    let tolerance = match scale.is_stock {
        true => expected.balance.min(actual.balance) / 8.0,
        false => {
            (expected.balance.max(actual.balance) / 4.0).min(scale.size / 16.0).max(scale.rate * scale.round_trip / 8.0)
        }
    };
    // Past the whole rate, more demand changes nothing.
    let demand_gap = (demand.min(scale.rate) - old_demand.min(scale.rate)).abs();
    (expected.claim, expected.is_refusing) != (actual.claim, actual.is_refusing)
        || expected.rate.abs_diff(actual.rate) > WHOLE / 50
        || (!scale.is_stock && (capacity(expected) - capacity(actual)).abs() > scale.size / 32.0)
        || (scale.is_stock && (actual.spent < expected.spent || actual.spent - expected.spent > tolerance.max(0.5)))
        || (expected.balance - actual.balance).abs() > tolerance.max(1e3 * scale.trifle())
        || (demand > 0.0) != (old_demand > 0.0)
        // Room without rate is never filled, however little it is.
        || (expected.rate > 0 && actual.rate == 0)
        || demand_gap > 0.05 * scale.rate + 0.15 * old_demand.min(scale.rate)
}
