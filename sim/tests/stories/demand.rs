//! The limit follows demand.

use quotamesh_protocol::Span;
use quotamesh_sim::world::{Ask, Setup};

use crate::story::{Story, limits};

#[test]
fn when_all_demand_moves_to_another_region_the_whole_rate_follows_within_two_seconds() {
    let mut story = Story::of("rate = '100/s'\nburst = 200");
    story.press(&[0], 5);
    story.press(&[2], 2);
    let admitted = story.press(&[2], 10);
    assert!(admitted >= 950, "{admitted}");
}

#[test]
fn ten_a_minute_admits_exactly_ten_at_one_node() {
    let mut story = Story::of("rate = '10/min'");
    assert_eq!((0..15).filter(|_| story.admits(1, 1)).count(), 10);
}

#[test]
fn one_a_minute_admits_one() {
    let mut story = Story::of("rate = '1/min'");
    assert_eq!((0..5).filter(|_| story.admits(2, 1)).count(), 1);
}

#[test]
fn of_three_rivals_for_the_last_token_exactly_one_wins() {
    let mut story = Story::of("rate = '1/min'");
    let tickets = [0, 1, 2].map(|node| story.check(node, Ask::new("api", "ann", 1)).unwrap());
    assert_eq!(tickets.into_iter().filter(|ticket| story.answer_to(*ticket).is_allowed()).count(), 1);
}

#[test]
fn nodes_that_disagree_on_whose_claim_is_first_do_not_flood_their_link() {
    let setup = Setup::new(3, 1, limits("rate = '60/min'\nburst = 6000\nover = 'queue'\nmax_wait = '3s'"));
    let mut story = Story::set_up(Setup { round_trips: vec![vec![Span::from_millis(1); 4]; 4], ..setup }); // n2 hears only n1's claim and lends to it. n1 returns the loan, for n2 to pass on to n0.
    story.network.cut(0, 2);
    story.wait(3.0);
    let before = story.network.messages_sent;
    for node in 0..3 {
        story.check(node, Ask::new("api", "ann", 4_670)).unwrap();
        story.wait(0.001);
    }
    story.wait(3.0);
    assert!(story.network.messages_sent - before < 900, "{}", story.network.messages_sent - before);
}

#[test]
fn three_tokens_serve_one_request_in_each_region_in_turn() {
    let mut story = Story::of("rate = '1/day'\nburst = 3\nmax_wait = '30s'");
    for node in 0..3 {
        assert!(story.admits(node, 1), "at n{node}");
        story.wait(0.5);
    }
    assert!(!story.admits(0, 1));
}

#[test]
fn a_request_that_its_share_covers_is_answered_at_once_with_every_link_cut() {
    let mut story = Story::of("rate = '60/min'");
    (0..3).for_each(|node| story.network.isolate(node));
    let asked = story.time();
    assert!(story.admits(1, 20));
    assert_eq!(story.time(), asked);
}

#[test]
fn a_loan_goes_home_once_the_key_is_idle_and_full() {
    let mut story = Story::of("rate = '30/s'");
    story.press(&[1], 3);
    assert!(!story.holding(1).loans.is_empty());
    story.wait_until(|story| (0..3).all(|node| story.holding(node).loans.is_empty()));
    story.wait(1.0);
    assert_eq!([0, 1, 2].map(|node| story.holding(node).balance.floor()), [10; 3]);
}
