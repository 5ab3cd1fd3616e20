//! Faults that users of other rate limiters have reported, and the right answer to each.

use quotamesh_protocol::Span;
use quotamesh_protocol::request::{Charge, Refusal, Request};
use quotamesh_sim::world::Ask;

use crate::story::Story;

fn labelled(resource: &str, labels: &[(&str, &str)]) -> Ask {
    let labels = labels.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Ask { labels, ..Ask::new(resource, "", 1) }
}

#[test]
fn a_second_node_does_not_admit_again() {
    let mut story = Story::with_nodes(2, "rate = '1/30s'");
    assert_eq!((0..30).filter(|request| story.admits(request % 2, 1)).count(), 1);
}

#[test]
fn there_is_no_fresh_burst_each_period() {
    let mut story = Story::of("rate = '3/s'");
    let request = |request: usize| {
        story.wait(0.1);
        story.check(request % 3, Ask::new("api", "ann", 1)).unwrap()
    };
    let tickets: Vec<_> = (0..100).map(request).collect();
    let admitted = tickets.into_iter().filter(|ticket| story.answer_to(*ticket).is_allowed()).count();
    assert!((25..=33).contains(&admitted), "{admitted}");
}

#[test]
fn refusals_do_not_drain_the_parent() {
    let mut story = Story::of("rate = '3/min'\n[[limit]]\nname = 'parent'\nresource = 'api'\nrate = '10/min'");
    assert_eq!((0..5).filter(|_| story.admits(0, 1)).count(), 3);
    let others = ["b", "c", "d"].into_iter().flat_map(|tenant| [tenant; 3]);
    assert_eq!(others.filter(|tenant| story.decide(0, Ask::new("api", tenant, 1)).is_allowed()).count(), 7);
}

#[test]
fn looking_spends_nothing() {
    let mut story = Story::of("rate = '5/min'");
    for _ in 0..10 {
        let decision = story.decide(0, Ask::new("api", "ann", 0));
        assert_eq!((decision.refusal, decision.limits[0].remaining), (None, 5));
    }
    assert!(story.admits(0, 5));
}

#[test]
fn retry_after_is_neither_early_nor_late() {
    let mut story = Story::with_nodes(1, "rate = '1/2s'");
    assert!(story.admits(0, 1));
    for (pause, exactly) in [(0.0, 2_000), (0.6, 1_400)] {
        story.wait(pause);
        let retry_after = story.decide(0, Ask::new("api", "ann", 1)).retry_after.unwrap();
        assert_eq!((retry_after, retry_after.secs_rounded_up()), (Span::from_millis(exactly), 2));
    }
    story.wait(1.4);
    assert!(story.admits(0, 1));
}

#[test]
fn more_than_can_ever_fit_is_refused_for_good_and_charges_nothing() {
    let mut story = Story::of("rate = '1/min'");
    let decision = story.decide(0, Ask::new("api", "ann", 2));
    assert_eq!((decision.refusal, decision.retry_after), (Some(Refusal::NeverFits), None));
    assert!(story.admits(0, 1));
}

#[test]
fn a_new_key_in_every_request_does_not_make_memory_grow() {
    let mut story = Story::of("rate = '30/s'");
    let limit = story.log.charter().limit("api").unwrap().id;
    for address in 0..3_000 {
        assert!(story.decide(0, Ask::new("api", &format!("ip-{address}"), 1)).is_allowed());
        story.wait(0.02);
        assert!(story.hosts[0].limiter().unwrap().counts(limit).live_keys <= 600);
    }
}

#[test]
fn nobody_waits_for_a_peer_that_has_stopped() {
    let mut story = Story::of("rate = '9/h'");
    story.stop(2);
    story.wait(4.0);
    assert_eq!((0..6).filter(|_| story.admits(0, 1)).count(), 6);
    story.wait(1.0);
    let asked = story.time();
    assert!(!story.admits(0, 1) && !story.admits(1, 1));
    assert_eq!(story.time(), asked);
}

#[test]
fn a_limit_needs_all_of_its_labels_together() {
    let other = "[[limit]]\nname = 'abc'\nresource = 'other'\nrate = '1/min'\nwhen = { a = '*', b = '*', c = '*' }";
    let mut story = Story::with_nodes(1, &format!("rate = '1/min'\n{other}"));
    for (labels, matches) in
        [(&[("c", "3")][..], 0), (&[("a", "1"), ("b", "2")], 0), (&[("a", "1"), ("b", "2"), ("c", "3")], 1)]
    {
        assert_eq!(story.decide(0, labelled("other", labels)).limits.len(), matches);
    }
}

#[test]
fn labels_that_would_join_alike_count_apart() {
    let mut story =
        Story::of("rate = '1/min'\n[[limit]]\nname = 'pair'\nresource = 'other'\nper = ['x', 'y']\nrate = '1/min'");
    for (x, y, is_allowed) in [("a_b", "c", true), ("a", "b_c", true), ("a_b", "c", false)] {
        assert_eq!(story.decide(0, labelled("other", &[("x", x), ("y", y)])).is_allowed(), is_allowed);
    }
}

#[test]
fn an_old_reading_of_the_clock_does_not_refill_an_evicted_key_early() {
    let mut story = Story::with_nodes(1, "rate = '100/s'");
    let stale = story.now(0);
    let limiter = story.hosts[0].limiter().unwrap().clone();
    let admits = |now| {
        let charges = [Charge { resource: "api", labels: &[("tenant", "eve")], amount: 100 }];
        let request = Request { charges: &charges, ..Request::default() };
        limiter.check(now, &request, || Box::new(drop)).unwrap().unwrap().is_allowed()
    };
    assert!(admits(stale));
    let limit = limiter.charter().limit("api").unwrap().id;
    story.wait_until(|_| limiter.counts(limit).live_keys == 0);
    assert!(admits(stale) && !admits(story.now(0)));
}
