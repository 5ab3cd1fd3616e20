//! Which members vote, and which of them leads next.

use std::collections::{BTreeMap, BTreeSet};

use quotamesh_protocol::NodeId;

/// More voters would slow every decision and survive little more.
const MAX_VOTERS: usize = 5;

#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    pub id: NodeId,
    pub region: &'a str,
    pub votes: bool,
    pub draining: bool,
}

/// Up to five, spread over the regions as evenly as can be; ties go to those who vote already.
pub fn choose(candidates: &[Candidate<'_>]) -> BTreeSet<NodeId> {
    let staying = candidates.iter().filter(|candidate| !candidate.draining).count();
    // A draining node keeps its vote only as the third: two voters survive the loss of neither.
    let wanted = if staying == 2 { 3 } else { staying.clamp(1, MAX_VOTERS) };
    let (mut chosen, mut in_region) = (BTreeSet::new(), BTreeMap::<&str, usize>::new());
    while chosen.len() < wanted {
        let rank = |next: &&Candidate| (next.draining, in_region.get(next.region).copied(), !next.votes, next.id);
        let Some(next) = candidates.iter().filter(|next| !chosen.contains(&next.id)).min_by_key(rank) else { break };
        chosen.insert(next.id);
        *in_region.entry(next.region).or_default() += 1;
    }
    chosen
}

/// The next after `leader` in the order of ids, so that each takes its turn.
pub fn successor(leader: NodeId, able: impl Iterator<Item = NodeId>) -> Option<NodeId> {
    able.filter(|id| *id != leader).min_by_key(|id| id.0.wrapping_sub(leader.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a region, then `*` for a voter and `-` for a draining node. Ids count from 0.
    fn chosen(members: &str) -> Vec<u64> {
        let candidate = |(id, word): (usize, &'static str)| Candidate {
            id: NodeId(id as u64),
            region: &word[..2],
            votes: word.contains('*'),
            draining: word.contains('-'),
        };
        let candidates: Vec<_> = String::leak(members.to_owned()).split(' ').enumerate().map(candidate).collect();
        choose(&candidates).into_iter().map(|id| id.0).collect()
    }

    #[test]
    fn five_voters_are_spread_over_regions_and_change_no_more_than_they_must() {
        assert_eq!(chosen("eu eu eu eu us us ap"), [0, 1, 4, 5, 6]);
        assert_eq!(chosen("eu eu* eu* eu* eu* eu*"), [1, 2, 3, 4, 5]);
        assert_eq!(chosen("eu* eu* eu* eu* eu* us"), [0, 1, 2, 3, 5]);
    }

    #[test]
    fn a_draining_node_votes_only_as_the_third() {
        assert_eq!(chosen("eu* us*-"), [0]);
        assert_eq!(chosen("eu* us* ap*-"), [0, 1, 2]);
        assert_eq!(chosen("eu* us* ap*- eu"), [0, 1, 3]);
    }

    #[test]
    fn leadership_goes_round() {
        let next = |leader| successor(NodeId(leader), [3, 5, 9].map(NodeId).into_iter()).unwrap().0;
        assert_eq!([next(3), next(5), next(9)], [5, 9, 3]);
        assert_eq!(successor(NodeId(3), [NodeId(3)].into_iter()), None);
    }
}
