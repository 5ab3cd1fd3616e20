//! Joining, draining and retiring.

use quotamesh_protocol::charter::{CatalogChange, Entry};
use quotamesh_protocol::mesh::Message;
use quotamesh_protocol::units::WHOLE;

use crate::story::{KEEP, STOP, Story, THIRD, limits};

/// Durable, and so slow that refill does not blur the counts.
const SLOW: &str = "rate = '1/day'\nburst = 60";

#[test]
fn a_join_loses_no_tokens_and_gives_a_drained_key_none() {
    let mut story = Story::of(SLOW);
    assert!(story.admits(0, 60));
    story.join(3);
    story.settle();
    story.wait_for_the_whole_limit();
    assert!(story.total().tokens < 0.1);
    story.tenant = "bob";
    assert_eq!([0, 1, 2, 3].map(|node| story.holding(node).balance.floor()), [15; 4]);
}

#[test]
fn a_drain_hands_over_every_token() {
    let mut story = Story::of(SLOW);
    assert!(story.admits(2, 5));
    story.commit(Entry::Drain(story.hosts[2].id));
    story.wait_until(|story| story.log.charter().is_drained(story.hosts[2].id));
    story.destroy(2);
    story.wait(1.0);
    assert!(story.admits(0, 55) && !story.admits(1, 1));
}

#[test]
fn a_donor_has_its_loans_back_before_it_gives_anything_up() {
    let mut story = Story::of(KEEP);
    story.lend_all(2, 1);
    story.network.links[1][2].mutes += 1;
    story.join(3);
    story.wait(3.0);
    assert!(story.holding(3).rate < WHOLE / 4);
    story.network.heal();
    story.wait_until(|story| story.holding(3).rate == WHOLE / 4);
}

#[test]
fn a_recipient_uses_nothing_until_the_log_says_that_it_is_done() {
    let mut story = Story::of(KEEP);
    story.starve(2, true);
    story.join(3);
    story.wait(5.0);
    assert_eq!([2, 3].map(|node| story.holding(node).rate), [THIRD, WHOLE / 6]);
    story.starve(2, false);
    story.wait_until(|story| story.holding(3).rate == WHOLE / 4);
}

#[test]
fn a_handover_waits_while_its_donor_is_covered_and_then_brings_no_tokens() {
    let mut story = Story::of(STOP);
    story.trap(|from, to, _| (from, to) == (2, 3));
    story.network.drops_reports = true;
    story.join(3);
    story.wait_until(|story| story.holding(2).rate == WHOLE / 4);
    story.wait(3.0);
    (0..2).for_each(|other| story.network.cut(2, other));
    story.wait_until(|story| story.is_reclaimed(2));
    story.trap(|from, to, message| (from, to) == (2, 3) && matches!(message, Message::Lease(_)));
    story.press(&[0, 1, 3], 10);
    assert_eq!(story.log.charter().members[&story.hosts[2].id].base, THIRD);
    story.release();
    story.network.heal();
    story.network.drops_reports = true;
    story.wait_until(|story| story.log.charter().handovers.is_empty());
    assert!(story.tokens(3) < 3.0, "the donor's five tokens are void, and it has {}", story.tokens(3));
}

#[test]
fn a_share_that_is_on_its_way_when_the_burst_is_raised_does_not_arrive_full() {
    let mut story = Story::of(SLOW);
    story.trap(|from, to, _| (from, to) == (2, 3));
    story.join(3);
    story.wait_until(|story| story.holding(2).rate == WHOLE / 4);
    story.change("rate = '1/day'\nburst = 600");
    story.release();
    story.settle();
    assert!(story.total().tokens < 60.1);
}

#[test]
fn a_limit_made_during_a_handover_starts_full_only_once() {
    let mut story = Story::of(KEEP);
    story.starve(3, true);
    story.join(3);
    story.wait(1.0);
    let (put, reset) = (limits(SLOW), vec!["api".to_owned()]);
    story.commit(Entry::Catalog(CatalogChange { base_version: 1, put, reset, ..CatalogChange::default() }));
    story.wait(1.0);
    let before: u64 = (0..3).map(|node| story.empty(node)).sum();
    story.log.conduct.snapshots = 1.0;
    story.starve(3, false);
    story.settle();
    assert!((45..=60).contains(&(before + story.empty(3))), "{before}");
}

#[test]
fn a_destroyed_nodes_share_passes_to_the_others_without_tokens() {
    let mut story = Story::of(SLOW);
    story.lend_all(2, 1);
    story.destroy(2);
    story.commit(Entry::Retire { node: story.hosts[2].id, wall_ms: story.now(0).wall_ms });
    story.wait_until(|story| [0, 1].map(|node| story.holding(node).rate) == [WHOLE / 2; 2]);
    assert!(story.total().tokens < 40.1);
}
