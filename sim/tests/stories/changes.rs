//! Limits that change while the mesh runs.

use quotamesh_protocol::Key;
use quotamesh_protocol::charter::{CatalogChange, Entry, KeyOverride, Mode};
use quotamesh_protocol::mesh::Message;
use quotamesh_protocol::request::{Charge, Request};

use crate::story::{KEEP, STOP, Story, THIRD, limits};

#[test]
fn a_raised_burst_adds_room_and_no_tokens() {
    let mut story = Story::of("rate = '1/day'\nburst = 60");
    story.change("rate = '1/day'\nburst = 600");
    story.settle();
    assert!(!story.admits(0, 61) && story.admits(0, 60));
}

#[test]
fn a_key_that_sleeps_through_many_changes_ends_as_one_that_was_looked_at_after_each() {
    let mut story = Story::with_nodes(1, KEEP);
    let spend = |story: &mut Story, tenant, amount| {
        story.tenant = tenant;
        assert!(story.admits(0, amount));
    };
    spend(&mut story, "ann", 58);
    spend(&mut story, "bob", 58);
    for (rate, burst) in [(120, 60), (6, 3), (30, 30), (60, 50)].into_iter().cycle().take(40) {
        story.change(&format!("rate = '{rate}/min'\nburst = {burst}"));
        story.wait(0.05);
        spend(&mut story, "bob", 0);
        let looked_at = story.holding(0).balance;
        story.tenant = "ann";
        assert_eq!(story.holding(0).balance, looked_at);
    }
    assert!(story.tokens(0) < 4.0, "the burst of three has left no trace");
}

#[test]
fn a_node_that_learns_of_a_limit_and_its_raise_together_starts_with_the_first_burst() {
    let mut story = Story::of(KEEP);
    story.log.conduct.snapshots = 1.0;
    story.starve(2, true);
    let (put, reset) = (limits("rate = '1/day'\nburst = 60"), vec!["api".to_owned()]);
    story.commit(Entry::Catalog(CatalogChange { base_version: 1, put, reset, ..CatalogChange::default() }));
    story.change("rate = '1/day'\nburst = 600");
    story.starve(2, false);
    story.settle();
    assert_eq!(story.holding(2).balance.floor(), 20);
}

#[test]
fn tokens_that_are_in_flight_while_a_burst_is_lowered_and_raised_do_not_outlive_the_lowering() {
    let mut story = Story::of(KEEP);
    story.network.drops_reports = true;
    story.trap(|_, _, message| matches!(message, Message::Exchange(exchange) if !exchange.loans.transfers.is_empty()));
    story.offer(2, 1, THIRD);
    story.change("rate = '3/min'");
    story.settle();
    story.change(KEEP);
    story.wait(0.2);
    story.release();
    assert_eq!(story.holding(1).capacity, 2 * THIRD);
    assert!(story.total().tokens < 4.0);
}

#[test]
fn a_lowering_is_pending_until_a_cut_off_node_obeys_it() {
    let mut story = Story::of(KEEP);
    story.network.isolate(2);
    story.change("rate = '6/min'");
    let logged = story.log.charter().index;
    story.wait(20.0);
    assert_eq!(
        story.log.charter().waiting_for(logged).iter().map(|member| &member.identity.name).collect::<Vec<_>>(),
        ["n2"]
    );
    story.network.heal();
    story.settle();
    assert!(story.total().tokens <= 6.0);
}

#[test]
fn a_limit_that_is_removed_and_returns_resumes_its_counters() {
    let mut story = Story::of(KEEP);
    assert!(story.admits(0, 60));
    story.commit(Entry::Catalog(CatalogChange {
        base_version: 1,
        remove: vec!["api".to_owned()],
        ..CatalogChange::default()
    }));
    story.wait(2.0);
    story.change(KEEP);
    story.settle();
    assert!(story.total().tokens < 6.0);
}

#[test]
fn a_key_keeps_its_balance_when_its_override_comes_and_goes() {
    let (slow, fast) = ("rate = '3/day'", "rate = '3000/day'");
    let mut story = Story::of(&format!("{fast}\n[[limit.override]]\nwhen = {{ tenant = 'a*' }}\n{slow}"));
    story.change(fast);
    story.wait(12.0);
    assert!(story.total().tokens < 4.0);
    story.tenant = "bob";
    for quantity in [Some(limits(slow).remove(0).quantity), None] {
        let changes = vec![(Key::of(["bob"]), quantity.map(|quantity| KeyOverride { quantity, expires_ms: None }))];
        story.commit(Entry::Overrides { limit: "api".to_owned(), changes });
        story.wait(12.0);
        assert!((3.0..4.0).contains(&story.total().tokens));
    }
}

#[test]
fn no_cover_is_given_while_a_cut_off_node_still_thinks_that_it_may_keep_its_share() {
    let mut story = Story::of(KEEP);
    story.network.isolate(2);
    story.change(STOP);
    story.wait_until(|story| story.is_reclaimed(2));
    story.wait(2.0);
    assert_eq!(story.log.charter().limit("api").unwrap().mode, Mode::Changing);
    assert_eq!([0, 1, 2].map(|node| story.holding(node).rate), [THIRD; 3]);
    story.network.heal();
    story.wait_until(|story| story.log.charter().limit("api").unwrap().mode == Mode::Stop);
}

#[test]
fn a_limit_that_becomes_durable_keeps_what_was_spent_through_a_crash() {
    let mut story = Story::of(KEEP);
    assert_eq!(story.refusal(2, 9), None);
    story.change("rate = '60/day'");
    story.settle();
    story.crash(2);
    story.start_again(2);
    assert_eq!(story.holding(2).balance.floor(), 11);
}

#[test]
fn a_rate_that_has_just_become_volatile_answers_only_once_the_change_is_on_disk() {
    let mut story = Story::with_nodes(1, "rate = '60/h'");
    let change = CatalogChange { base_version: 1, put: limits("rate = '60/min'"), ..CatalogChange::default() };
    let answered_at_once = story.with_mesh(0, |mesh, now| {
        let (index, epoch) = (mesh.charter().index + 1, mesh.charter().epoch);
        mesh.handle_entry(now, index, epoch, Entry::Catalog(change)).unwrap();
        let charges = [Charge { resource: "api", labels: &[("tenant", "eve")], amount: 60 }];
        mesh.limiter().check(now, &Request { charges: &charges, ..Request::default() }, || Box::new(drop)).unwrap()
    });
    assert_eq!(answered_at_once, Some(None));
}
