//! What a disk remembers.

use quotamesh_protocol::Span;
use quotamesh_protocol::charter::{CatalogChange, Entry};
use quotamesh_protocol::request::Refusal;
use quotamesh_sim::world::Ask;

use crate::story::{KEEP, STOP, Story, limits};

#[test]
fn a_clean_restart_neither_makes_nor_loses_tokens() {
    for (limit, restarted) in [(KEEP, 1), (KEEP, 2), (STOP, 1), (STOP, 0)] {
        let mut story = Story::of(limit);
        story.network.drops_reports = true;
        // Far enough from full that nothing overflows meanwhile.
        assert_eq!([0, 1, 2].map(|node| story.refusal(node, 15)), [None; 3]);
        let spent_at = story.time();
        story.lend_all(2, 1);
        story.restart_cleanly(restarted);
        story.wait_for_the_whole_limit();
        let expected = 15.0 + (story.time() - spent_at).as_secs_f64();
        // A loaned rate earns nothing while it crosses the network.
        let lost = expected - story.total().tokens;
        assert!((-1e-6..0.1).contains(&lost), "{lost} lost by n{restarted} under {limit}");
    }
}

#[test]
fn a_node_that_stops_cleanly_is_not_covered_while_it_restarts() {
    let mut story = Story::of(STOP);
    story.stop(2);
    story.wait(30.0);
    story.start_again(2);
    story.wait_for_the_whole_limit();
    assert_eq!(story.total().tokens, 60.0);
}

#[test]
fn saved_balances_are_spent_only_once() {
    let mut story = Story::of(KEEP);
    story.network.drops_reports = true;
    assert_eq!(story.refusal(2, 1), None);
    story.restart_cleanly(2);
    assert_eq!(story.empty(2), 19);
    story.crash(2);
    story.start_again(2);
    assert_eq!(story.tokens(2), 0.0);
    // By now the key has been evicted, so this stop saves nothing over the old record.
    story.wait(15.0);
    story.restart_cleanly(2);
    assert!(story.tokens(2) < 6.0);
}

#[test]
fn a_second_restart_does_not_credit_the_time_for_which_a_crash_had_frozen_the_node() {
    let mut story = Story::of(KEEP);
    story.lend_all(2, 1);
    story.network.cut(1, 2);
    story.crash(2);
    story.start(2);
    story.wait(2.0);
    story.restart_cleanly(2);
    assert_eq!(story.tokens(2), 0.0);
}

#[test]
fn nothing_is_served_until_the_start_of_a_run_is_on_disk() {
    let mut story = Story::of(KEEP);
    story.hosts[2].sync_time = Span::from_secs(1);
    story.restart_cleanly(2);
    assert_eq!(story.refusal(2, 20), Some(Refusal::ShareUnreachable));
    story.wait(1.0);
    assert_eq!(story.refusal(2, 20), None);
}

#[test]
fn a_new_limit_is_not_served_until_its_start_is_on_disk() {
    let mut story = Story::of(KEEP);
    story.network.drops_reports = true;
    assert_eq!(story.refusal(2, 20), None);
    story.hosts[2].sync_time = Span::from_secs(2);
    let (put, reset) = (limits(KEEP), vec!["api".to_owned()]);
    story.commit(Entry::Catalog(CatalogChange { base_version: 1, put, reset, ..CatalogChange::default() }));
    story.wait(0.5);
    assert!(story.refusal(2, 20).is_some());
    story.wait(4.0);
    assert_eq!(story.refusal(2, 20), None);
}

#[test]
fn a_durable_rate_answers_only_what_a_crash_will_not_forget() {
    let mut story = Story::of("rate = '60/day'");
    assert!(story.admits(2, 8));
    story.hosts[2].sync_time = Span::from_secs(1);
    story.check(2, Ask::new("api", "ann", 1));
    assert!(story.oldest_unanswered().is_some());
    story.crash(2);
    story.start(2);
    story.wait(2.0);
    assert!((11..=12).contains(&story.holding(2).balance.floor()));
}

#[test]
fn a_reboot_earns_nothing_for_the_time_that_the_machine_was_off() {
    let mut story = Story::with_nodes(1, "rate = '600/h'");
    assert!(story.admits(0, 600));
    story.crash(0);
    story.wait(50.0);
    story.boot(0);
    story.wait(1.0);
    assert!(story.tokens(0) < 1.0);
}

#[test]
#[should_panic(expected = "has gone back in time")]
fn a_node_whose_disk_has_gone_back_in_time_halts() {
    let mut story = Story::of("rate = '60/day'");
    let backup = story.hosts[2].disk.clone();
    assert!(story.admits(2, 5));
    story.wait(3.0);
    story.crash(2);
    story.hosts[2].disk = backup;
    story.start(2);
    story.wait(3.0);
}
