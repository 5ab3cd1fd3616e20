//! How one key stands throughout the mesh, as far as this node can tell from reports.

use super::Mesh;
use super::dealings::Dealing;
use super::message::{Claim, KeyStanding};
use super::peer::Peer;
use crate::charter::Mode;
use crate::limiter::slot::Slot;
use crate::limiter::terms::Terms;
use crate::units::{Parts, Tokens, WHOLE};
use crate::{NodeId, Span, Time};

/// A node with demand reports at least this often, so one that has been silent for three times as long has none.
pub(super) const REFRESH: Span = Span::from_secs(2);

/// Stock that was freed is known only from a report, which may be lost. So nobody is refused on one this old.
pub(super) const STOCK_TRUST: Span = Span::from_millis(1_500);

/// Nodes closer than this trade no more eagerly, or they would fill their link with reports.
const LEAST_ROUND_TRIP: Span = Span::from_millis(50);

/// The sizes and times that a key's trade is scaled by. Stock has no rate.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scale {
    pub size: f64,
    /// Tokens a second.
    pub rate: f64,
    pub is_stock: bool,
    /// The longest round trip to a peer, in seconds.
    pub round_trip: f64,
}

/// One node's part in the key, in tokens and seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Party {
    pub id: NodeId,
    /// The fraction of the limit that is its own.
    pub own: f64,
    pub balance: f64,
    pub spent: f64,
    /// How much of `spent` is only a guess from its demand.
    pub drained: f64,
    pub rate: f64,
    pub demand: f64,
    pub claim: Option<Claim>,
    pub is_refusing: bool,
    /// False while its figures are only those of a key without state.
    pub has_reported: bool,
}

/// The nodes that can trade the key now; this node is the first.
pub(super) struct Market {
    pub scale: Scale,
    pub parties: Vec<Party>,
    /// What all other nodes have spent, reachable or not.
    pub spent_elsewhere: f64,
    /// Whether every member is among the parties.
    pub is_whole: bool,
    /// Of a stock, when the party that has been silent longest was heard; `None` if one is silent past `STOCK_TRUST`.
    pub known_since: Option<Time>,
    /// Of a stock, the most that there could be anywhere, whatever has been written off.
    pub ceiling: f64,
}

pub(super) fn fraction(parts: Parts) -> f64 {
    f64::from(parts) / f64::from(WHOLE)
}

impl Scale {
    /// How long an empty bucket takes to fill, in seconds.
    pub fn fill_time(&self) -> f64 {
        if self.rate > 0.0 { self.size / self.rate } else { 12.0 }
    }

    /// What `standing` will have become after `span`, if its demand stays as it is.
    pub fn project(&self, mut standing: KeyStanding, span: Span) -> KeyStanding {
        if span > REFRESH.scaled(3, 1) {
            (standing.demand, standing.claim) =
                (0.0, standing.claim.filter(|claim| !claim.is_waiting && span.as_secs_f64() < self.fill_time()));
        }
        if !self.is_stock {
            // A claimant cannot spend what it has.
            let drain = if standing.claim.is_some() { 0.0 } else { f64::from(standing.demand) };
            let change = (fraction(standing.rate) * self.rate - drain) * span.as_secs_f64();
            let change = change.min(standing.spent).max(-standing.balance.max(0.0));
            (standing.balance, standing.spent) = (standing.balance + change, standing.spent - change);
        }
        standing
    }

    pub fn party(&self, id: NodeId, own: Parts, standing: KeyStanding, has_reported: bool) -> Party {
        let KeyStanding { balance, spent, rate, demand, claim, is_refusing } = standing;
        Party {
            id,
            own: fraction(own),
            balance,
            spent,
            drained: 0.0,
            rate: fraction(rate) * self.rate,
            demand: demand.into(),
            claim,
            is_refusing,
            has_reported,
        }
    }
}

impl Party {
    pub fn capacity(&self) -> f64 {
        self.balance + self.spent
    }
}

impl Market {
    /// A node that turns requests away would spend its few tokens itself; waiting for them serves no more.
    fn is_dry(&self, party: &Party) -> bool {
        let claimed = party.claim.map_or(0.0, |claim| claim.tokens);
        party.is_refusing
            && party.demand > 0.0
            && !self.scale.is_stock
            && party.balance.max(claimed) < self.scale.little()
    }

    /// The tokens that peers may have for a waiter here. What no report accounts for is taken to be full
    /// and on its way; if some node is out of reach, only while capacity `is_moving`.
    pub fn spare(&self, is_moving: bool) -> f64 {
        if self.scale.is_stock && self.known_since.is_none() {
            // A waiter's claim has the peers asked, so it is refused on their word and never on a guess.
            return (self.ceiling - self.parties[0].capacity()).max(0.0);
        }
        let held =
            self.parties[1..].iter().filter(|party| !self.is_dry(party)).map(|party| party.balance + party.drained);
        let unseen: f64 = self.parties.iter().map(|party| party.own * self.scale.size - party.capacity()).sum();
        held.sum::<f64>() + if is_moving || self.is_whole { unseen.max(0.0) } else { 0.0 }
    }

    /// Tokens a second by which [`spare`](Self::spare) grows.
    pub fn growth(&self) -> f64 {
        let net = |party: &Party| if party.claim.is_some() { party.rate } else { (party.rate - party.demand).max(0.0) };
        self.parties[1..].iter().filter(|party| party.spent > 0.0 && !self.is_dry(party)).map(net).sum()
    }
}

impl Mesh {
    fn can_trade_with(&self, peer: &Peer, terms: &Terms, now: Time) -> bool {
        let leased = terms.needs_lease();
        let is_linked = !terms.is_rate() || peer.end(false, leased).session.is_some();
        is_linked
            && peer.is_reachable(now)
            && !peer.flags.leaving
            && (!leased || peer.flags.has_lease)
            && !self.charter.fenced.contains(&peer.id)
    }

    pub(super) fn scale(&self, slot: &Slot, terms: &Terms, dealing: &Dealing, now: Time) -> Scale {
        let round_trip = self
            .peers
            .values()
            .filter(|peer| peer.is_reachable(now))
            .map(Peer::round_trip)
            .fold(LEAST_ROUND_TRIP, Span::max)
            .as_secs_f64();
        if !terms.is_rate() {
            let size = (slot.stock(terms) + dealing.restored_elsewhere(slot, terms)).approximately();
            return Scale { size, rate: 0.0, is_stock: true, round_trip };
        }
        let rate = terms.rule(slot).rate;
        Scale {
            size: rate.burst as f64,
            rate: rate.count as f64 / rate.period.as_secs_f64(),
            is_stock: false,
            round_trip,
        }
    }

    pub(super) fn survey(
        &self,
        slot: &Slot,
        terms: &Terms,
        dealing: &Dealing,
        scale: Scale,
        me: KeyStanding,
        now: Time,
    ) -> Market {
        let mut market = Market {
            scale,
            parties: vec![scale.party(self.id, terms.own, me, true)],
            spent_elsewhere: 0.0,
            is_whole: true,
            known_since: scale.is_stock.then_some(now),
            ceiling: if scale.is_stock { terms.active.ceiling(&slot.key) as f64 } else { scale.size },
        };
        let can_trade = !self.flags.leaving && !terms.frozen && (!terms.needs_lease() || self.limiter.has_lease(now));
        // A retired peer is kept until its sessions lapse, but its stock has been written off or handed on.
        for peer in self.peers.values().filter(|peer| !scale.is_stock || self.charter.members.contains_key(&peer.id)) {
            let cover = if terms.active.mode == Mode::Stop { self.charter.cover_held_by(peer.id) } else { 0 };
            let own = self.charter.members.get(&peer.id).map_or(0, |member| member.base) + cover;
            let view = dealing.views.iter().find(|view| view.peer == peer.id);
            let mut drained = 0.0;
            let standing = match view {
                Some(view) => {
                    let age = now - view.heard + peer.round_trip().scaled(1, 2);
                    let mut standing = scale.project(view.standing, age);
                    // Smoothed demand is no proof that a token is gone, unless the peer is refusing.
                    if !standing.is_refusing || view.standing.balance >= scale.little() {
                        drained = (view.standing.balance - standing.balance).max(0.0);
                    }
                    for (_, gift) in &view.on_the_way {
                        let tokens = gift.tokens.approximately();
                        standing.balance += tokens;
                        standing.spent += (fraction(gift.capacity) * scale.size - tokens).max(0.0);
                        standing.rate = standing.rate.saturating_add(gift.rate);
                    }
                    standing
                }
                None => {
                    // A write-off may exceed a lowered limit. But a debtor reports, and a guessed debt would only
                    // hold back what claims are due.
                    let balance = slot.idle_share(terms, own).max(Tokens::ZERO);
                    let spent = if scale.is_stock { Tokens::ZERO } else { terms.rule(slot).capacity(own) - balance };
                    KeyStanding {
                        balance: balance.approximately(),
                        spent: spent.approximately(),
                        rate: own,
                        ..KeyStanding::default()
                    }
                }
            };
            market.spent_elsewhere += standing.spent - drained;
            if can_trade && self.can_trade_with(peer, terms, now) {
                market.parties.push(Party { drained, ..scale.party(peer.id, own, standing, view.is_some()) });
                let heard = view.map(|view| view.heard).filter(|heard| now - *heard < STOCK_TRUST);
                market.known_since = market.known_since.min(heard);
            } else {
                market.is_whole = false;
            }
        }
        market
    }
}
