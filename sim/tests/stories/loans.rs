//! Loans, and the sessions that they ride on.

use quotamesh_protocol::Span;
use quotamesh_protocol::mesh::Message;
use quotamesh_protocol::units::WHOLE;
use quotamesh_sim::world::clock::SLOWEST;
use quotamesh_sim::world::{Ask, Pause};

use crate::story::{KEEP, STOP, Story, THIRD};

#[test]
fn a_duplicated_loan_and_a_duplicated_return_each_count_once() {
    let mut story = Story::of(KEEP);
    let tape = story.record();
    story.lend_all(2, 1);
    story.play(&tape);
    assert_eq!((story.holding(1).rate, story.tokens(1)), (2 * THIRD, 40.0));
    story.offer(1, 2, THIRD);
    story.wait(0.2);
    story.lend_all(2, 1);
    story.play(&tape);
    assert_eq!([1, 2].map(|node| story.tokens(node)), [40.0, 0.0]);
}

#[test]
fn a_lender_outwaits_the_slowest_borrower_and_has_its_share_back_without_tokens() {
    let mut story = Story::of(KEEP);
    story.set_clock_speed(1, SLOWEST);
    story.lend_all(2, 1);
    story.wait(3.0);
    story.network.cut(1, 2);
    story.wait_until(|story| story.holding(2).rate == THIRD);
    assert_eq!((story.holding(1).rate, story.tokens(1)), (THIRD, 20.0));
    assert!(story.tokens(2) < 0.1);
}

#[test]
fn a_loan_that_arrives_after_its_session_has_lapsed_is_void() {
    let mut story = Story::of(KEEP);
    story.network.drops_reports = true;
    story.trap(|from, to, _| (from, to) == (2, 1));
    story.offer(2, 1, THIRD);
    story.network.cut(1, 2);
    story.wait_until(|story| story.holding(2).rate == THIRD);
    let late = std::mem::take(&mut story.network.trapped);
    story.release();
    story.trap(|from, to, message| {
        (from, to) == (2, 1) && matches!(message, Message::Exchange(exchange) if !exchange.loans.transfers.is_empty())
    });
    story.network.heal();
    story.network.drops_reports = true;
    // The lender earns the tokens again, and they are spent.
    story.wait(60.0);
    assert_eq!([0, 1, 2].map(|node| story.empty(node)), [20; 3]);
    story.network.trapped.extend(late);
    story.release();
    story.wait(1.0);
    assert_eq!(story.total().rate, u64::from(WHOLE));
}

#[test]
fn a_loan_from_an_earlier_run_of_the_lender_is_void() {
    let mut story = Story::of(KEEP);
    let tape = story.record();
    story.lend_all(2, 1);
    story.network.trap = None;
    story.crash(2);
    story.start(2);
    story.wait(3.0);
    story.play(&tape);
    assert_eq!([1, 2].map(|node| story.holding(node).rate), [THIRD; 2]);
}

#[test]
fn a_loan_to_an_earlier_run_of_the_borrower_is_void() {
    let mut story = Story::of(KEEP);
    let tape = story.record();
    story.lend_all(2, 1);
    story.network.trap = None;
    story.crash(1);
    story.start(1);
    story.wait(3.0);
    story.play(&tape);
    assert_eq!([1, 2].map(|node| story.holding(node).rate), [THIRD; 2]);
}

#[test]
fn a_loan_of_a_stop_limit_ends_before_its_lenders_lease() {
    let mut story = Story::of(STOP);
    story.set_clock_speed(1, SLOWEST);
    story.lend_all(2, 1);
    story.trap(|from, to, message| (from == 2 || to == 2) && matches!(message, Message::Lease(_)));
    story.starve(2, true);
    story.wait_until(|story| !story.holding(2).usable);
    assert_eq!(story.holding(1).rate, THIRD);
    story.offer(2, 1, THIRD);
    story.wait_until(|story| story.is_reclaimed(2));
    story.wait(1.0);
    assert_eq!(story.holding(1).rate, WHOLE / 2);
}

#[test]
fn a_borrower_without_a_lease_returns_a_loan_without_tokens() {
    let mut story = Story::of(STOP);
    story.lend_all(1, 2);
    story.trap(|from, to, message| (from == 2 || to == 2) && matches!(message, Message::Lease(_)));
    story.starve(2, true);
    story.wait_until(|story| !story.holding(2).usable);
    story.offer(2, 1, THIRD);
    story.wait_until(|story| story.holding(1).rate == THIRD);
    assert!(story.tokens(1) < 1.0);
}

#[test]
fn a_lender_that_crashes_earns_nothing_while_its_loan_may_be_alive() {
    let mut story = Story::of(KEEP);
    story.set_clock_speed(1, SLOWEST);
    story.lend_all(2, 1);
    story.wait(3.0);
    story.network.cut(1, 2);
    story.crash(2);
    story.start_again(2);
    story.wait_until(|story| story.holding(1).rate == THIRD);
    assert_eq!(story.tokens(2), 0.0);
    assert!(story.wait_for_the_whole_limit() < 5.0);
}

#[test]
fn a_lender_that_stops_without_getting_its_loan_back_earns_nothing_either() {
    let mut story = Story::of(KEEP);
    story.set_clock_speed(1, SLOWEST);
    story.lend_all(2, 1);
    story.wait(3.0);
    story.network.isolate(2);
    story.restart_cleanly(2);
    assert_eq!([1, 2].map(|node| story.holding(node).rate), [2 * THIRD, 0]);
}

#[test]
fn a_borrowed_rate_stops_at_the_lapse_and_not_when_that_is_noticed() {
    let mut story = Story::of(KEEP);
    story.lend_all(2, 1);
    assert_eq!(story.empty(1), 40);
    story.pause(1, Pause::MeshThread);
    story.wait(24.0);
    // Its own third for 24 s, and the borrowed third for no more than the 4 s of the session.
    assert!((8.0..10.0).contains(&story.tokens(1)), "{}", story.tokens(1));
}

#[test]
fn tokens_go_when_their_capacity_does() {
    let mut story = Story::of(KEEP);
    story.lend_all(2, 1);
    story.pause(1, Pause::MeshThread);
    story.wait_until(|story| story.holding(1).capacity == THIRD);
    assert_eq!(story.empty(1), 20);
}

#[test]
fn a_heartbeat_does_not_travel_with_the_reports_of_many_keys() {
    let mut story = Story::of(KEEP);
    story.network.is_congested = true;
    let tape = story.record();
    for key in 0..1_000 {
        story.check(0, Ask::new("api", &key.to_string(), 15));
    }
    story.wait(5.0);
    let loads = |(.., message): &(usize, usize, Message)| match message {
        Message::Exchange(exchange) => {
            Some((exchange.pulse.is_some() || exchange.answer.is_some(), exchange.reports.len()))
        }
        _ => None,
    };
    let loads: Vec<_> = tape.borrow().iter().filter_map(loads).collect();
    assert!(loads.iter().any(|(_, reports)| *reports > 500));
    assert!(loads.iter().all(|(is_heartbeat, reports)| !is_heartbeat || *reports < 500));
}

#[test]
fn a_full_link_passes_heartbeats_and_then_one_report_for_all_that_it_held_back() {
    let mut story = Story::of("rate = '60/min'\nmax_wait = '5s'");
    story.wait_until(|story| story.now(0).time.0 % 2_000_000 < 100_000);
    story.network.is_congested = true;
    let (began, tape) = (story.now(0).time, story.record());
    assert!(story.admits(0, 55));
    assert!(story.now(0).time - began > Span::from_millis(900));
    let reports = |(from, to, message): &(usize, usize, Message)| match message {
        Message::Exchange(exchange) if (*from, *to) == (0, 1) => Some(exchange.reports.len()),
        _ => None,
    };
    let mut counts: Vec<usize> = tape.borrow().iter().filter_map(reports).collect();
    counts.dedup();
    assert_eq!(counts[..2], [0, 1]);
}
