//! Partitions, failovers, and the leases that make cover safe.

use quotamesh_protocol::Span;
use quotamesh_protocol::charter::{Entry, Standing};
use quotamesh_protocol::mesh::Message;
use quotamesh_protocol::request::Refusal;
use quotamesh_protocol::units::WHOLE;
use quotamesh_sim::world::Setup;
use quotamesh_sim::world::clock::SLOWEST;

use crate::story::{KEEP, STOP, Story, THIRD, limits};

fn wait_for_a_logged_reclaim(story: &mut Story) {
    story.wait_until(|story| story.log.uncommitted().any(|entry| matches!(entry, Entry::Reclaim { .. })));
}

#[test]
fn under_keep_a_cut_off_node_goes_on_at_its_share_and_nobody_takes_it() {
    let mut story = Story::of(KEEP);
    story.network.isolate(2);
    story.wait_until(|story| story.is_reclaimed(2));
    assert_eq!([0, 1, 2].map(|node| story.holding(node).rate), [THIRD; 3]);
    assert_eq!(story.empty(2), 20);
    assert_eq!(story.press(&[2], 30), 10);
}

#[test]
fn under_stop_the_majority_covers_a_cut_off_node_until_it_is_back() {
    let mut story = Story::of(STOP);
    story.network.isolate(2);
    assert!(story.wait_until(|story| !story.holding(2).usable) <= 10.0);
    assert_eq!(story.refusal(2, 1), Some(Refusal::NoLease));
    assert!(story.wait_for_the_whole_limit() <= 3.5);
    assert_eq!([0, 1].map(|node| story.holding(node).rate), [WHOLE / 2; 2]);
    assert!(story.total().tokens < 41.0, "cover brings no tokens");
    story.network.heal();
    story.wait_until(|story| story.holding(2).usable);
    assert_eq!([0, 1, 2].map(|node| story.holding(node).rate), [THIRD; 3]);
}

#[test]
fn a_failover_refuses_nothing() {
    let mut story = Story::of("rate = '60/s'\non_partition = 'stop'");
    story.crash(0);
    for _ in 0..200 {
        assert_eq!([1, 2].map(|node| story.refusal(node, 1)), [None; 2]);
        story.wait(0.1);
    }
    assert!(story.is_reclaimed(0) && !story.is_reclaimed(1) && !story.is_reclaimed(2));
}

#[test]
fn a_lease_gets_round_a_broken_link_through_a_third_node() {
    let mut story = Story::of(STOP);
    story.network.cut(0, 2);
    for _ in 0..60 {
        story.wait(0.5);
        assert!(story.holding(2).usable);
    }
}

#[test]
fn the_issuer_outwaits_the_slowest_clock() {
    let mut story = Story::of(STOP);
    story.set_clock_speed(2, SLOWEST);
    story.wait(5.0);
    story.network.isolate(2);
    story.wait_until(|story| story.is_reclaimed(2));
    assert!(!story.holding(2).usable);
}

#[test]
fn a_lease_counts_from_its_request_however_late_the_grant() {
    let mut story = Story::of(STOP);
    story.trap(|_, to, message| to == 2 && matches!(message, Message::Lease(_)));
    story.wait(3.0);
    story.network.isolate(2);
    story.wait(8.0);
    story.release();
    story.wait_until(|story| story.is_reclaimed(2));
    assert!(!story.holding(2).usable);
}

#[test]
fn an_old_grant_does_not_answer_a_later_renewal() {
    let mut story = Story::of(STOP);
    let tape = story.record();
    story.wait(5.0);
    story.network.isolate(2);
    story.wait(10.0);
    tape.borrow_mut().retain(|(_, to, _)| *to == 2);
    story.play(&tape);
    assert!(!story.holding(2).usable);
}

#[test]
fn a_grant_to_an_earlier_run_is_ignored() {
    let mut story = Story::of(STOP);
    let tape = story.record();
    story.wait(5.0);
    story.network.isolate(2);
    story.crash(2);
    story.start(2);
    story.wait(10.0);
    tape.borrow_mut().retain(|(_, to, _)| *to == 2);
    story.play(&tape);
    assert!(!story.holding(2).usable);
}

#[test]
fn a_deposed_leader_renews_nobody_not_even_itself() {
    let mut story = Story::of(STOP);
    story.log.conduct.stubborn = true;
    story.network.isolate(0);
    story.wait_until(|story| story.is_reclaimed(0));
    assert_eq!(story.hosts[0].mesh().unwrap().status(story.now(0)).leader, Some(story.hosts[0].id));
    assert!(!story.holding(0).usable);
}

#[test]
fn a_new_leader_takes_every_lease_as_just_renewed() {
    let mut story = Story::of(STOP);
    story.network.isolate(2);
    assert!(story.elect(1, usize::MAX));
    assert!(story.wait_until(|story| story.is_reclaimed(2)) >= 12.5);
}

/// Whether n2 gets a lease if it is heard again, after `meanwhile`, while its reclaim is logged and not committed.
fn is_renewed_during_its_reclaim(meanwhile: impl FnOnce(&mut Story)) -> bool {
    let mut story = Story::of(STOP);
    story.log.conduct.holds_commits = true;
    story.network.isolate(2);
    wait_for_a_logged_reclaim(&mut story);
    meanwhile(&mut story);
    story.network.heal();
    story.wait(3.0);
    let is_renewed = story.holding(2).usable;
    story.log.conduct.holds_commits = false;
    story.settle();
    is_renewed
}

#[test]
fn a_new_leader_renews_nothing_until_it_knows_what_the_last_one_logged() {
    assert!(!is_renewed_during_its_reclaim(|story| assert!(story.elect(1, usize::MAX))));
}

#[test]
fn a_lease_is_not_renewed_between_the_proposal_of_its_reclaim_and_the_commit() {
    assert!(!is_renewed_during_its_reclaim(|_| ()));
}

#[test]
fn unanswered_renewals_of_a_short_lease_back_off_and_a_grant_ends_that() {
    let mut story = Story::set_up(Setup { lease: Span::from_secs(1), ..Setup::new(3, 1, limits(STOP)) });
    story.trap(|from, to, message| (from, to) == (2, 0) && matches!(message, Message::Lease(_)));
    story.network.cut(1, 2);
    story.wait(20.0);
    assert!((20..30).contains(&story.network.trapped.len()), "{}", story.network.trapped.len());
    story.network.trap = None;
    story.network.heal();
    assert!(story.wait_until(|story| story.holding(2).usable) < 2.5);
    for _ in 0..100 {
        story.wait(0.05);
        assert!(story.holding(2).usable);
    }
}

#[test]
fn a_reclaim_that_is_logged_in_a_later_epoch_is_void() {
    let mut story = Story::of(STOP);
    story.log.conduct.shelves_proposals = true;
    story.network.isolate(2);
    story.wait(14.0);
    story.log.conduct.shelves_proposals = false;
    assert!(story.elect(1, 0));
    story.network.heal();
    story.wait_until(|story| story.holding(2).usable);
    story.network.isolate(2);
    assert!(story.elect(0, 0));
    story.wait(1.0);
    assert!(story.log.committed().iter().any(|committed| matches!(committed.entry, Entry::Reclaim { .. })));
    assert!(!story.is_reclaimed(2) && story.holding(2).usable);
}

#[test]
fn a_node_that_was_covered_comes_back_empty() {
    let mut story = Story::of(STOP);
    story.network.isolate(2);
    story.press(&[0, 1], 30);
    story.network.heal();
    story.wait_until(|story| story.holding(2).usable);
    assert!(story.tokens(2) < 1.0);
}

#[test]
fn a_grant_of_a_new_generation_is_no_use_until_the_node_has_learned_that_it_was_covered() {
    let mut story = Story::of(STOP);
    story.starve(2, true);
    story.network.isolate(2);
    story.press(&[0, 1], 20);
    story.network.heal();
    story.wait_until(|story| *story.standing(2) == Standing::Good);
    story.wait(3.0);
    assert_eq!(story.refusal(2, 1), Some(Refusal::NoLease));
}

#[test]
fn renewals_that_come_by_every_route_make_one_entry() {
    let mut story = Story::with_nodes(5, STOP);
    story.network.isolate(2);
    story.wait_until(|story| story.is_reclaimed(2));
    story.network.heal();
    story.settle();
    assert_eq!(story.log.committed().iter().filter(|committed| matches!(committed.entry, Entry::Return(_))).count(), 1);
}

#[test]
fn a_lease_that_lapses_without_a_reclaim_keeps_its_balance() {
    let mut story = Story::of(STOP);
    (0..3).for_each(|node| story.network.isolate(node));
    story.wait(11.0);
    assert_eq!(story.refusal(1, 1), Some(Refusal::NoLease));
    story.network.heal();
    story.wait_for_the_whole_limit();
    assert_eq!(story.total().tokens, 60.0);
}

#[test]
fn a_flapping_link_does_not_multiply_the_emergency_allowance() {
    let mut story = Story::of("rate = '3/h'\non_partition = 'stop'\nemergency = 5");
    let flap = |_| {
        story.network.isolate(2);
        story.wait(11.0);
        let admitted = story.empty(2);
        story.crash(2);
        story.start_again(2);
        story.network.heal();
        story.wait_until(|story| story.holding(2).usable);
        admitted
    };
    // The node's one real token repays one of the five.
    assert_eq!([0, 1, 2].map(flap), [5, 1, 0]);
}
