//! The entries that decide who holds which fraction of the limits.

use std::collections::BTreeSet;

use super::{
    CatalogChange, Charter, Cover, Done, Handover, Identity, MAX_MEMBERS, Member, Rejected, Settled, Standing,
};
use crate::units::{Parts, WHOLE};
use crate::{Epoch, NodeId, Span};

/// The `position`th of `count` shares that sum to `total`.
fn equal_share(total: Parts, count: usize, position: usize) -> Parts {
    total / count as Parts + Parts::from((position as Parts) < total % count as Parts)
}

impl Member {
    fn new(identity: Identity, base: Parts) -> Member {
        Member {
            identity,
            base,
            draining: false,
            drain_index: 0,
            standing: Standing::Good,
            generation: 0,
            settled: Settled::default(),
        }
    }
}

impl Charter {
    /// With fewer than three members no majority can form without the holder, so nothing is reclaimed.
    pub fn can_reclaim(&self) -> bool {
        self.present().count() >= 3
    }

    /// Whether a draining member has handed over all of its share.
    pub fn is_drained(&self, node: NodeId) -> bool {
        self.members
            .get(&node)
            .is_some_and(|member| member.draining && member.base == 0 && member.settled.catalog >= member.drain_index)
            && self.handovers.values().all(|handover| handover.from != node && handover.to != node)
    }

    fn member_mut(&mut self, node: NodeId) -> Result<&mut Member, Rejected> {
        self.members.get_mut(&node).filter(|_| !self.fenced.contains(&node)).ok_or(Rejected::UnknownMember(node))
    }

    pub(super) fn found(
        &mut self,
        lease: Span,
        members: Vec<Identity>,
        catalog: CatalogChange,
    ) -> Result<(), Rejected> {
        let count = members.len();
        if self.is_founded() {
            return Err(Rejected::Overtaken);
        }
        if !(1..=MAX_MEMBERS).contains(&count)
            || members.iter().map(|member| member.id).collect::<BTreeSet<_>>().len() != count
        {
            return Err(Rejected::Refused(format!("a mesh is founded by 1 to {MAX_MEMBERS} different nodes")));
        }
        let mut founded = Charter { lease, ..self.clone() };
        for (position, identity) in members.into_iter().enumerate() {
            founded.members.insert(identity.id, Member::new(identity, equal_share(WHOLE, count, position)));
        }
        founded.change_catalog(catalog)?;
        *self = founded;
        Ok(())
    }

    pub(super) fn join(&mut self, identity: Identity) -> Result<(), Rejected> {
        let refuse = |why: String| Err(Rejected::Refused(why));
        if self.fenced.contains(&identity.id) {
            return refuse("this node was retired; start it with an empty data directory".to_owned());
        }
        if self.present().any(|member| member.identity.name == identity.name && member.identity.id != identity.id) {
            return refuse(format!(
                "another node is named {:?}; retire it first, or choose another --name",
                identity.name
            ));
        }
        let is_full = self.members.len() >= MAX_MEMBERS;
        match self.members.get_mut(&identity.id) {
            Some(member) if member.identity.public_key != identity.public_key => {
                return refuse("the node's key has changed".to_owned());
            }
            Some(member) => member.identity = identity,
            None if is_full => return refuse(format!("a mesh has at most {MAX_MEMBERS} members")),
            None => {
                self.members.insert(identity.id, Member::new(identity, 0));
                // A pending change now needs debts to be declared to the newcomer too.
                (self.last_reshuffle, self.to_settle.catalog) = (self.index, self.index);
            }
        }
        Ok(())
    }

    fn require_another(&self, node: NodeId) -> Result<(), Rejected> {
        match self.present().any(|member| member.identity.id != node && !member.draining) {
            true => Ok(()),
            false => Err(Rejected::Refused("no other member could take its share".to_owned())),
        }
    }

    pub(super) fn drain(&mut self, node: NodeId) -> Result<(), Rejected> {
        self.require_another(node)?;
        let index = self.index;
        let member = self.member_mut(node)?;
        if !member.draining {
            (member.draining, member.drain_index) = (true, index);
        }
        self.to_settle.catalog = index;
        Ok(())
    }

    pub(super) fn retire(&mut self, node: NodeId, wall_ms: i64) -> Result<(), Rejected> {
        self.require_another(node)?;
        let is_drained = self.is_drained(node);
        self.member_mut(node)?.standing = Standing::Retired { since: self.index, wall_ms };
        self.drained.extend(is_drained.then_some(node));
        self.to_settle.catalog = self.index;
        self.fenced.insert(node);
        self.former_names.insert(node, self.name_of(node));
        // Its loans of cover may still be alive, until their borrowers settle this entry.
        for member in self.members.values_mut() {
            if let Standing::Returning { since } = &mut member.standing {
                *since = self.index;
            }
        }
        self.covers.retain(|cover| cover.absent != node && cover.holder != node);
        self.to_settle.shares = self.index;
        let involved = |_: &u64, handover: &mut Handover| {
            handover.to == node || (handover.from == node && handover.done.is_none())
        };
        for (_, handover) in self.handovers.extract_if(.., involved).collect::<Vec<_>>() {
            // The donor may have sent it already, so it is lost with the recipient.
            if handover.to == node && handover.done.is_none() {
                self.move_base(&handover);
            }
        }
        Ok(())
    }

    fn move_base(&mut self, handover: &Handover) {
        const PLANNED: &str = "a handover is planned between members, from what its donor holds";
        let donor = self.members.get_mut(&handover.from).expect(PLANNED);
        donor.base = donor.base.checked_sub(handover.parts).expect(PLANNED);
        self.members.get_mut(&handover.to).expect(PLANNED).base += handover.parts;
    }

    pub(super) fn reclaim(&mut self, node: NodeId, generation: u64, epoch: Epoch) -> Result<(), Rejected> {
        // A later leader may have renewed the lease that an earlier one saw run out.
        let is_current = epoch == self.epoch && self.can_reclaim();
        let member = self.member_mut(node)?;
        if !is_current || member.generation != generation || member.standing != Standing::Good {
            return Err(Rejected::Overtaken);
        }
        member.standing = Standing::Reclaimed;
        member.generation += 1;
        let mut uncovered = vec![Cover { absent: node, holder: node, parts: member.base }];
        uncovered.extend(self.covers.extract_if(.., |cover| cover.holder == node));
        let holders: Vec<NodeId> = (self.members.values())
            .filter(|member| member.standing == Standing::Good && !member.draining)
            .map(|member| member.identity.id)
            .collect();
        for cover in uncovered {
            for (position, &holder) in holders.iter().enumerate() {
                let parts = equal_share(cover.parts, holders.len(), position);
                match self.covers.iter_mut().find(|held| (held.absent, held.holder) == (cover.absent, holder)) {
                    Some(held) => held.parts += parts,
                    None => self.covers.push(Cover { holder, parts, ..cover }),
                }
            }
        }
        Ok(())
    }

    pub(super) fn begin_return(&mut self, node: NodeId) -> Result<(), Rejected> {
        if self.member_mut(node)?.standing != Standing::Reclaimed {
            return Err(Rejected::Overtaken);
        }
        self.covers.retain(|cover| cover.absent != node);
        self.member_mut(node)?.standing = Standing::Returning { since: self.index };
        self.to_settle.shares = self.index;
        Ok(())
    }

    pub(super) fn settle(&mut self, node: NodeId, settled: Settled) -> Result<(), Rejected> {
        let index = self.index;
        let known = &mut self.member_mut(node)?.settled;
        if settled.shares >= known.shares {
            known.wall_ms = settled.wall_ms;
        }
        known.shares = known.shares.max(settled.shares.min(index));
        known.catalog = known.catalog.max(settled.catalog.min(index));
        Ok(())
    }

    pub(super) fn finish_handover(&mut self, id: u64, donor_generation: u64) -> Result<(), Rejected> {
        let mut handover =
            self.handovers.get(&id).filter(|handover| handover.done.is_none()).ok_or(Rejected::Overtaken)?.clone();
        let donor = self.member_mut(handover.from)?;
        // While the donor is away, others cover this very share.
        if donor.standing != Standing::Good {
            return Err(Rejected::Overtaken);
        }
        let leased_tokens = donor.generation == donor_generation;
        handover.done = Some(Done { index: self.index, leased_tokens });
        self.move_base(&handover);
        self.handovers.insert(id, handover);
        self.to_settle.shares = self.index;
        Ok(())
    }

    /// Takes every step that the last entry has made possible.
    pub(super) fn conclude_shares(&mut self) {
        // A member out of good standing has no lease to use cover under.
        let good = self.members.values().filter(|member| member.standing == Standing::Good);
        let settled = good.map(|member| member.settled.shares).min().unwrap_or(self.index);
        for member in self.members.values_mut() {
            if matches!(member.standing, Standing::Returning { since } if since <= settled) {
                member.standing = Standing::Good;
            }
        }
        let members = &self.members;
        self.handovers
            .retain(|_, handover| handover.done.is_none_or(|done| members[&handover.to].settled.shares < done.index));
        if self.handovers.is_empty() {
            self.bequeath();
            self.rebalance();
        }
    }

    /// Spreads retired members' shares in proportion, so that, with the write-off, nobody's stock grows.
    fn bequeath(&mut self) {
        let settled = self.present().map(|member| member.settled.shares.min(member.settled.catalog)).min().unwrap_or(0);
        let mut lost: Parts = 0;
        let mut latest_ms = i64::MIN;
        for member in self.members.values() {
            match member.standing {
                Standing::Retired { since, .. } if since > settled => return,
                Standing::Retired { wall_ms, .. } => (lost, latest_ms) = (lost + member.base, latest_ms.max(wall_ms)),
                Standing::Good => latest_ms = latest_ms.max(member.settled.wall_ms),
                // Cover for it may include a share that it was handing to the retired member.
                Standing::Reclaimed | Standing::Returning { .. } => return,
            }
        }
        let retired = self.members.extract_if(.., |id, _| self.fenced.contains(id)).map(|(id, _)| id).collect();
        if lost == 0 {
            return;
        }
        for member in self.members.values_mut() {
            member.base =
                (u64::from(member.base) * u64::from(WHOLE)).checked_div((WHOLE - lost).into()).unwrap_or(0) as Parts;
        }
        let remainder = WHOLE - self.members.values().map(|member| member.base).sum::<Parts>();
        self.members.values_mut().max_by_key(|member| member.base).expect("the last member is never retired").base +=
            remainder;
        self.write_off((lost + remainder * self.members.len() as Parts).min(WHOLE), latest_ms, &retired);
    }

    /// Plans the handovers that leave equal shares with the members that stay.
    fn rebalance(&mut self) {
        if self.present().count() != self.members.len() {
            return;
        }
        let staying = self.members.values().filter(|member| !member.draining).count() as Parts;
        let fair = WHOLE / staying;
        let mut spare = WHOLE % staying;
        let (mut over, mut under) = (Vec::new(), Vec::new());
        for (&id, member) in &self.members {
            let extra = if member.draining { 0 } else { member.base.saturating_sub(fair).min(spare) };
            spare -= extra;
            let target = if member.draining { 0 } else { fair + extra };
            over.extend((member.base > target).then(|| (id, member.base - target)));
            under.extend((!member.draining).then(|| (id, target.saturating_sub(member.base))));
        }
        under[0].1 += spare;
        for (from, mut excess) in over {
            for (to, lack) in &mut under {
                let parts = excess.min(*lack);
                if parts > 0 {
                    (excess, *lack) = (excess - parts, *lack - parts);
                    self.next_handover += 1;
                    self.handovers
                        .insert(self.next_handover, Handover { from, to: *to, parts, planned: self.index, done: None });
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::charter::Entry;

    fn log(charter: &mut Charter, entry: Entry) {
        charter.apply(charter.index + 1, 1, entry).unwrap();
    }

    fn settle(charter: &mut Charter, nodes: &[u64]) {
        for &node in nodes {
            log(
                charter,
                Entry::Settle(NodeId(node), Settled { shares: charter.index, catalog: charter.index, wall_ms: 0 }),
            );
        }
    }

    #[test]
    fn a_returning_member_waits_for_the_loans_of_a_coverer_that_is_retired() {
        let identity = |id: u64| Identity {
            id: NodeId(id),
            name: id.to_string(),
            region: String::new(),
            address: String::new(),
            public_key: [0; 32],
        };
        let charter = &mut Charter::default();
        log(
            charter,
            Entry::Found {
                lease: Span::from_secs(10),
                members: (1..=4).map(identity).collect(),
                catalog: CatalogChange::default(),
            },
        );
        log(charter, Entry::Reclaim { node: NodeId(1), generation: 0, epoch: 1 });
        log(charter, Entry::Return(NodeId(1)));
        settle(charter, &[2, 3]);
        log(charter, Entry::Retire { node: NodeId(4), wall_ms: 0 });
        assert!(matches!(charter.members[&NodeId(1)].standing, Standing::Returning { .. }));
        settle(charter, &[1, 2, 3]);
        assert_eq!(charter.members[&NodeId(1)].standing, Standing::Good);
        assert_eq!(charter.members.values().map(|member| member.base).collect::<Vec<_>>(), [WHOLE / 3; 3]);
    }
}
