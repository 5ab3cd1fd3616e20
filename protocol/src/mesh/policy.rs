//! What to give to whom. Every node works out the same targets from the same reports, and gives away
//! its own excess. Nothing here is needed for safety: escrow holds whatever is decided.

use super::market::{Market, Party, Scale};

/// The part of the tokens that is spread by base share rather than by demand, so that a node which
/// turns busy has something to go on with until a loan arrives.
const RESERVE: f64 = 0.6;

/// A node is sent tokens once it holds less than this much of its target.
const LOW_WATER: f64 = 0.6;

/// A node is sent empty capacity once it has less than this much of its part of all the room.
const LOW_ROOM: f64 = 0.4;

/// Rate earns nothing while it is in flight, so a node with room keeps an excess smaller than this
/// part of the whole rate, and passes on the tokens instead.
const RATE_SLACK: f64 = 0.2;

/// What to send to one party.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Plan {
    /// These travel with just the capacity that holds them.
    pub tokens: f64,
    /// Empty capacity besides.
    pub room: f64,
    pub rate: f64,
}

impl Scale {
    /// Seconds over which demand is smoothed.
    pub fn memory(&self) -> f64 {
        (self.fill_time() / 8.0).clamp(0.12, 10.0)
    }

    /// Seconds between looks at a key that is in use.
    pub fn interval(&self) -> f64 {
        (self.fill_time() / 16.0).clamp(0.025, 1.0)
    }

    /// Too few tokens to be worth taking from a node that has demand of its own.
    pub fn little(&self) -> f64 {
        self.size / 16.0
    }

    /// Less than this is a rounding error.
    pub fn trifle(&self) -> f64 {
        self.size * 1e-12
    }
}

/// What to send to the party at each place. Gifts are rounded up, so the last may come short: debts are
/// listed first, then claims in their order. A node that has `just_given` meets only those two.
pub(super) fn plan(market: &Market, just_given: bool) -> Vec<(usize, Plan)> {
    let mut plans = vec![Plan::default(); market.parties.len()];
    let claimants = rank_claimants(&market.parties);
    let (floors, left) = meet_claims(market, &claimants, &mut plans);
    if !just_given {
        share_the_rest(market, claimants.clone(), &floors, left, &mut plans);
    }
    let mut plans: Vec<_> = plans.into_iter().enumerate().filter(|(_, plan)| *plan != Plan::default()).collect();
    plans.sort_by_key(|(place, _)| {
        let is_debtor = market.scale.is_stock && market.parties[*place].balance < 0.0;
        (!is_debtor, claimants.iter().position(|(claimant, _)| claimant == place).unwrap_or(usize::MAX))
    });
    plans
}

fn share_the_rest(market: &Market, mut claimants: Vec<(usize, f64)>, floors: &[f64], left: f64, plans: &mut [Plan]) {
    let weights = weights(market);
    share_tokens(market, floors, left, &weights, plans);
    if !market.scale.is_stock {
        // Capacity must stay with the claims that tokens have gone to.
        claimants.sort_by_key(|(place, _)| floors[*place] == 0.0);
        let floors = share_capacity(market, &claimants, &weights, plans);
        share_rate(market, &floors, plans);
    }
}

/// Claims in the one order that all nodes use; without it each would end with a fraction of the last token.
fn rank_claimants(parties: &[Party]) -> Vec<(usize, f64)> {
    let mut claims: Vec<_> =
        parties.iter().enumerate().filter_map(|(place, party)| Some((place, party.id, party.claim?))).collect();
    // A refused client that has gone quiet keeps what has been gathered for it, and draws nothing more.
    claims.retain(|(place, _, claim)| *place == 0 || claim.is_waiting || parties[*place].demand > 0.0);
    claims.sort_by_key(|(_, id, claim)| (!claim.is_waiting, claim.since_ms, *id));
    claims.into_iter().map(|(place, _, claim)| (place, claim.tokens)).collect()
}

fn weights(market: &Market) -> Vec<f64> {
    let parties = &market.parties;
    // A node that is drained, or still joining, needs room like any other to use the rate that it borrows.
    let is_guest = |party: &Party| party.own == 0.0 && party.demand > 0.0 && !market.scale.is_stock;
    let standing = |party: &Party| if is_guest(party) { 1.0 / parties.len() as f64 } else { party.own };
    let own: f64 = parties.iter().map(standing).sum::<f64>().max(f64::MIN_POSITIVE);
    let demand: f64 = parties.iter().map(|party| party.demand).sum();
    let weight = |party: &Party| {
        let by_share = standing(party) / own;
        if demand > 0.0 { RESERVE * by_share + (1.0 - RESERVE) * party.demand / demand } else { by_share }
    };
    parties.iter().map(weight).collect()
}

/// This node's part of what `place` lacks, when all that have too much give in proportion.
fn my_part(gaps: &[f64], place: usize) -> f64 {
    let lacking: f64 = gaps.iter().map(|gap| gap.max(0.0)).sum();
    let spare: f64 = gaps.iter().map(|gap| (-gap).max(0.0)).sum();
    if gaps[0] < 0.0 && gaps[place] > 0.0 { -gaps[0] * gaps[place] / lacking.max(spare) } else { 0.0 }
}

/// Gives the tokens that each claimant is due, and how many are left.
fn meet_claims(market: &Market, claimants: &[(usize, f64)], plans: &mut [Plan]) -> (Vec<f64>, f64) {
    let (scale, parties) = (market.scale, &market.parties);
    let mut left: f64 = parties.iter().map(|party| party.balance.max(0.0)).sum();
    let mut floors = vec![0.0; parties.len()];
    let mut mine = parties[0].balance.max(0.0);
    // Debts come first, then claims. Every node gives the whole shortfall if it can: some may not have heard.
    for (place, party) in parties.iter().enumerate().skip(1).filter(|(_, party)| scale.is_stock && party.balance < 0.0)
    {
        plans[place].tokens = (scale.trifle() - party.balance).min(mine);
        (mine, left) = (mine - plans[place].tokens, (left + party.balance).max(0.0));
    }
    for &(place, claim) in claimants {
        let is_waiting = parties[place].claim.is_some_and(|claim| claim.is_waiting);
        if !is_waiting && claim > left + scale.trifle() {
            continue;
        }
        floors[place] = claim.min(left);
        left -= floors[place];
        let gift = match place {
            0 => claim,
            // A report cannot show that the last crumb is missing.
            _ if claim + scale.trifle() > parties[place].balance => claim - parties[place].balance + scale.trifle(),
            _ => 0.0,
        };
        plans[place].tokens += gift.min(mine);
        mine -= gift.min(mine);
    }
    plans[0].tokens = 0.0;
    (floors, left)
}

fn share_tokens(market: &Market, floors: &[f64], left: f64, weights: &[f64], plans: &mut [Plan]) {
    let (scale, parties) = (market.scale, &market.parties);
    let my_claim = parties[0].claim.map_or(0.0, |claim| claim.tokens);
    let mut mine = (parties[0].balance - my_claim - plans.iter().map(|plan| plan.tokens).sum::<f64>()).max(0.0);
    let targets: Vec<f64> = floors.iter().zip(weights).map(|(floor, weight)| floor + left * weight).collect();
    let gaps: Vec<f64> = targets.iter().zip(parties).map(|(target, party)| target - party.balance).collect();
    // A node without demand is topped up only from tokens beyond this node's own full share.
    let mut surplus = if scale.is_stock { 0.0 } else { (parties[0].balance - parties[0].own * scale.size).max(0.0) };
    for (place, party) in
        parties.iter().enumerate().skip(1).filter(|(place, party)| party.balance < LOW_WATER * targets[*place])
    {
        let is_wanted = party.demand > 0.0 || party.claim.is_some_and(|claim| claim.is_waiting);
        let more = (my_part(&gaps, place) - plans[place].tokens).min(if is_wanted { mine } else { surplus.min(mine) });
        let least = if scale.is_stock { 1.0 } else { scale.size / 512.0 };
        if more >= least || (more > 0.0 && plans[place].tokens > 0.0) {
            plans[place].tokens += more;
            (mine, surplus) = (mine - more, (surplus - more).max(0.0));
        }
    }
}

/// Sends empty capacity to a node that has too little to save up for its claim or to use its rate.
/// Gives the capacity that each claimant is due.
fn share_capacity(market: &Market, claimants: &[(usize, f64)], weights: &[f64], plans: &mut [Plan]) -> Vec<f64> {
    let (scale, parties) = (market.scale, &market.parties);
    let mut left: f64 = parties.iter().map(|party| party.own * scale.size).sum();
    let mut floors = vec![0.0; parties.len()];
    let mut mine = parties[0].capacity() - plans.iter().map(|plan| plan.tokens).sum::<f64>();
    for &(place, claim) in claimants {
        // A large request that keeps being refused must not starve smaller ones elsewhere.
        let is_smaller = |party: &Party| party.demand > 0.0 && party.claim.is_none_or(|other| other.tokens < claim);
        let starves = claim > scale.size / 2.0
            && parties.iter().enumerate().any(|(other, party)| other != place && is_smaller(party));
        if claim > left + scale.trifle() || (starves && parties[place].claim.is_some_and(|claim| !claim.is_waiting)) {
            continue;
        }
        (floors[place], left) = (claim, left - claim);
        let lack = claim - parties[place].capacity() - plans[place].tokens;
        let gift = if place == 0 {
            claim.min(mine)
        } else if lack > scale.trifle() {
            (lack + scale.trifle()).min(mine)
        } else {
            0.0
        };
        mine -= gift;
        plans[place].room = if place == 0 { 0.0 } else { gift.max(0.0) };
    }
    let room = |place: usize| parties[place].spent + plans[place].room;
    let all_room = (0..parties.len()).map(|place| parties[place].spent).sum::<f64>().min(left.max(0.0));
    let gaps: Vec<f64> = (0..parties.len()).map(|place| all_room * weights[place] - room(place)).collect();
    for (place, party) in parties.iter().enumerate().skip(1) {
        let more = my_part(&gaps, place).min(mine);
        if (party.demand > 0.0 || party.rate > 0.0)
            && party.spent < LOW_ROOM * all_room * weights[place]
            && more > scale.size / 64.0
        {
            plans[place].room += more;
            mine -= more;
        }
    }
    floors
}

/// Rate follows demand, fairly when there is too little. The rest goes where there is room to store it.
fn share_rate(market: &Market, floors: &[f64], plans: &mut [Plan]) {
    let (scale, parties) = (market.scale, &market.parties);
    let whole: f64 = parties.iter().map(|party| party.own * scale.rate).sum();
    let want = |(party, floor): (&Party, &f64)| match party.claim {
        Some(_) if *floor == 0.0 => 0.0,
        Some(claim) if party.balance < claim.tokens => whole,
        _ => party.demand,
    };
    let wants: Vec<f64> = parties.iter().zip(floors).map(want).collect();
    let mut targets = fair_shares(whole, &wants);
    let unwanted = (whole - targets.iter().sum::<f64>()).max(0.0);
    let room = |party: &Party| party.spent.max(0.0) + party.own * scale.size / 200.0;
    let all_room = parties.iter().map(room).sum::<f64>().max(f64::MIN_POSITIVE);
    targets.iter_mut().zip(parties).for_each(|(target, party)| *target += unwanted * room(party) / all_room);
    let gaps: Vec<f64> = targets.iter().zip(parties).map(|(target, party)| target - party.rate).collect();
    let me = &parties[0];
    let room_left = me.spent - plans.iter().map(|plan| plan.room).sum::<f64>();
    let would_overflow = (me.rate - wants[0]) * (scale.round_trip / 2.0 + 2.0 * scale.interval()) > room_left;
    for (place, party) in parties.iter().enumerate().skip(1) {
        let part = my_part(&gaps, place);
        let is_short = party.balance < party.demand * scale.round_trip && party.rate < 0.85 * targets[place];
        // A rate that roughly matches this node's demand stays: the next wobble of demand would call it back.
        let is_matched = (0.25 * me.rate..=me.rate).contains(&wants[0]);
        let is_starved = is_short && (party.rate < party.own * scale.rate || !is_matched);
        let least = match () {
            _ if wants[place] >= whole && wants[0] == 0.0 => 0.0,
            _ if would_overflow => 0.005,
            _ if is_starved => 0.03,
            _ => RATE_SLACK,
        };
        if part > least * whole {
            plans[place].rate = part;
        }
    }
}

/// Max-min fairness: nobody gets more than it wants, nor less than another that is also short.
fn fair_shares(mut left: f64, wants: &[f64]) -> Vec<f64> {
    let mut order: Vec<usize> = (0..wants.len()).collect();
    order.sort_by(|a, b| wants[*a].total_cmp(&wants[*b]));
    let mut shares = vec![0.0; wants.len()];
    for (served, place) in order.into_iter().enumerate() {
        shares[place] = wants[place].min(left / (wants.len() - served) as f64);
        left -= shares[place];
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeId;
    use crate::mesh::message::{Claim, KeyStanding};
    use crate::units::WHOLE;

    #[test]
    fn the_first_claim_is_met_first_however_little_it_lacks() {
        let scale = Scale { size: 6_000.0, rate: 1.0, is_stock: false, round_trip: 0.05 };
        let party = |id, balance, since_ms| {
            let claim = Some(Claim { tokens: 4_670.0, is_waiting: true, since_ms });
            scale.party(NodeId(id), WHOLE / 3, KeyStanding { balance, claim, ..KeyStanding::default() }, true)
        };
        let parties = vec![party(0, 0.008, 3), party(1, 1_329.995, 2), party(2, 4_669.997, 1)];
        let market =
            Market { scale, parties, spent_elsewhere: 0.0, is_whole: true, known_since: None, ceiling: scale.size };
        assert_eq!(plan(&market, true).iter().map(|(place, _)| *place).collect::<Vec<_>>(), [2, 1]);
    }
}
