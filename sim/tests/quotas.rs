//! Scripted runs of reservations, policies and adjustments, in a mesh with no faults but those named.

use std::sync::mpsc;

use quotamesh_protocol::catalog::LimitsFile;
use quotamesh_protocol::charter::Entry;
use quotamesh_protocol::limiter::{Counts, Limiter};
use quotamesh_protocol::mesh::Message;
use quotamesh_protocol::meter::Counter;
use quotamesh_protocol::request::{Charge, Decision, Invalid, Refusal, Request};
use quotamesh_protocol::reservation::{Action, Adjusted, Adjustment, Amounts, Change, Done, Failed};
use quotamesh_protocol::reservation::{Reservation, ReservationId, Search, State};
use quotamesh_protocol::{Key, Now, Span, Time};

use quotamesh_sim::Simulation;
use quotamesh_sim::world::Setup;

const MINUTE: Option<Span> = Some(Span::from_secs(60));

struct Story(Simulation);

type Coming<T> = mpsc::Receiver<T>;

impl Story {
    /// One limit named `it`, of the resource `it`, for each `org`.
    fn new(nodes: usize, fields: &str) -> Story {
        let file = format!("[[limit]]\nname = 'it'\nresource = 'it'\nper = ['org']\n{fields}");
        let limits = LimitsFile::parse(&file).unwrap().limits;
        let mut story = Story(Simulation::new(Setup::new(nodes, 1, limits), Vec::new()));
        story.pass(5_000);
        story
    }

    fn pass(&mut self, millis: u64) {
        self.0.run_for(Span::from_millis(millis)).unwrap();
    }

    fn wait_for<T>(&mut self, coming: &Coming<T>) -> T {
        let deadline = self.0.world.time() + Span::from_secs(60);
        loop {
            if let Ok(outcome) = coming.try_recv() {
                return outcome;
            }
            assert!(self.0.world.time() < deadline, "no answer");
            self.pass(1);
        }
    }

    fn limiter(&self, node: usize) -> &Limiter {
        self.0.world.hosts[node].limiter().unwrap()
    }

    fn begin(&mut self, node: usize, org: &str, amount: u64, rest: Request<'_>) -> Coming<Result<Decision, Invalid>> {
        let (sender, coming) = mpsc::channel();
        let reply = move |outcome| _ = sender.send(outcome);
        let request = Request { charges: &[Charge { resource: "it", labels: &[("org", org)], amount }], ..rest };
        let at_once = self.limiter(node).check(self.0.world.now(node), &request, || Box::new(reply.clone()));
        at_once.transpose().into_iter().for_each(reply);
        self.0.world.attend(node);
        coming
    }

    fn ask(&mut self, node: usize, amount: u64, rest: Request<'_>) -> Result<Decision, Invalid> {
        let coming = self.begin(node, "acme", amount, rest);
        self.wait_for(&coming)
    }

    fn check(&mut self, node: usize, amount: u64) -> Decision {
        self.ask(node, amount, Request::default()).unwrap()
    }

    fn reserve(&mut self, node: usize, id: &str, amount: u64) -> Option<ReservationId> {
        let request = Request { request_id: Some(id), reserve_for: MINUTE, ..Request::default() };
        self.ask(node, amount, request).unwrap().reservation.map(|reservation| reservation.id)
    }

    fn call<T: Send + 'static>(&mut self, node: usize, call: impl FnOnce(&Limiter, Now, Done<T>)) -> Result<T, Failed> {
        let (sender, coming) = mpsc::channel();
        call(self.limiter(node), self.0.world.now(node), Box::new(move |outcome| _ = sender.send(outcome)));
        self.0.world.attend(node);
        self.wait_for(&coming)
    }

    fn act(&mut self, node: usize, id: ReservationId, action: Action) -> Result<Reservation, Failed> {
        self.call(node, |limiter, now, done| limiter.act(now, id, action, done))
    }

    fn adjust(&mut self, node: usize, id: &str, change: Change) -> Result<Adjusted, Failed> {
        let (labels, [request_id, limit, reason, actor]) =
            (vec![("org".into(), "acme".into())], [id, "it", "a test", "operator"].map(String::from));
        let adjustment = Adjustment { request_id, limit, labels, change, reason, actor };
        self.call(node, |limiter, now, done| limiter.adjust(now, adjustment, done))
    }

    fn used(&self) -> u64 {
        let (world, key) = (&self.0.world, Key::of(["acme"]));
        let limit = world.log.charter().limit("it").unwrap().id;
        let holding = |node: usize| world.hosts[node].limiter()?.holding(world.now(node), limit, &key);
        world.places().filter_map(holding).map(|holding| holding.used).sum()
    }

    fn counts(&self, node: usize) -> Counts {
        self.limiter(node).counts(self.0.world.log.charter().limit("it").unwrap().id)
    }

    /// Takes one unit at a time, round the nodes, until one is refused.
    fn exhaust(&mut self, nodes: &[usize]) -> usize {
        nodes.iter().cycle().take(1_000).take_while(|node| self.check(**node, 1).is_allowed()).count()
    }

    fn retire(&mut self, node: usize) {
        let entry = Entry::Retire { node: self.0.world.hosts[node].id, wall_ms: self.0.world.now(node).wall_ms };
        self.0.world.destroy(node);
        while self.0.world.is_member(node) {
            self.0.world.submit(entry.clone());
            self.pass(2_000);
        }
        self.pass(15_000);
    }
}

fn commit(amount: u64) -> Action {
    Action::Commit { amounts: Amounts::One(amount), failed: false }
}

#[test]
fn a_commit_after_expiry_and_above_the_estimate_is_charged_in_full_and_once() {
    let mut story = Story::new(3, "budget = '90/month'");
    let id = story.reserve(0, "job", 10).unwrap();
    story.pass(61_000);
    assert_eq!((story.act(1, id, Action::Read).unwrap().state, story.used()), (State::Expired, 0));
    for node in [2, 0] {
        assert_eq!(story.act(node, id, commit(70)).unwrap().state, State::Committed);
    }
    for contradiction in [commit(71), Action::Cancel, Action::Extend(None)] {
        assert!(matches!(story.act(1, id, contradiction), Err(Failed::Conflict(_))));
    }
    assert_eq!((story.used(), story.exhaust(&[0, 1, 2])), (70, 20));
}

#[test]
fn a_restart_does_not_expire_a_job_whose_heartbeats_it_missed() {
    let mut story = Story::new(1, "concurrent = 1");
    let id = story.reserve(0, "job", 1).unwrap();
    story.0.world.crash(0);
    story.pass(100_000);
    story.0.world.start(0);
    story.pass(50_000);
    assert_eq!(story.reserve(0, "job", 1), Some(id));
    assert_eq!(story.act(0, id, Action::Extend(None)).unwrap().state, State::Open);
    assert_eq!(story.reserve(0, "next", 1), None);
    story.pass(61_000);
    assert!(story.reserve(0, "next", 1).is_some());
}

#[test]
fn a_repeat_waits_for_the_first_sync_and_other_amounts_are_an_error() {
    let mut story = Story::new(1, "budget = '90/month'");
    let request = Request { request_id: Some("once"), ..Request::default() };
    let coming = [(); 2].map(|()| story.begin(0, "acme", 5, request));
    assert!(coming.iter().all(|coming| coming.try_recv().is_err()));
    assert_eq!(coming.map(|coming| story.wait_for(&coming).unwrap().is_repeat), [false, true]);
    assert_eq!((story.ask(0, 6, request), story.used()), (Err(Invalid::ReusedId), 5));
    story.0.world.hosts[0].clock.wall_offset_ms -= 86_400_000;
    story.pass(86_401_000);
    assert_eq!(story.limiter(0).load().remembered_ids, 0);
}

#[test]
fn an_allocation_is_released_in_parts_each_once() {
    let mut story = Story::new(3, "allocation = 100");
    assert!(matches!(story.ask(0, 1, Request::default()), Err(Invalid::Field { .. })));
    let id = story.reserve(0, "file", 80).unwrap();
    story.act(1, id, commit(70)).unwrap();
    let release = |amount, id: &str| Action::Release { amounts: Amounts::One(amount), request_id: Some(id.into()) };
    for (node, id_of_release) in [(0, "a"), (2, "a"), (1, "b")] {
        story.act(node, id, release(20, id_of_release)).unwrap();
    }
    story.pass(200_000);
    assert_eq!(story.used(), 30);
    assert!(matches!(story.act(0, id, release(31, "c")), Err(Failed::Conflict(_))));
    let everything = Action::Release { amounts: Amounts::All, request_id: None };
    assert_eq!(story.act(2, id, everything).unwrap().state, State::Released);
    story.pass(500);
    assert!(story.reserve(2, "all", 100).is_some());
}

#[test]
fn a_home_decides_every_repeat_and_is_refused_for_when_out_of_reach() {
    let mut story = Story::new(3, "budget = '90/month'\nhome = 'r1'");
    let ids = [0, 1, 2].map(|node| story.reserve(node, "job", 10));
    assert!(ids[0].is_some_and(|id| id.node == story.0.world.hosts[1].id) && ids == [ids[0]; 3]);
    story.0.world.network.weather.duplication = 1.0;
    assert!(story.check(0, 1).is_allowed());
    story.0.world.network.isolate(1);
    assert_eq!(story.check(0, 1).refusal, Some(Refusal::ShareUnreachable));
    assert!(matches!(story.act(2, ids[0].unwrap(), Action::Cancel), Err(Failed::Unreachable(_))));
    assert_eq!(story.used(), 11);
}

#[test]
fn a_queue_serves_in_order_of_arrival_and_a_small_request_does_not_jump_it() {
    let mut story = Story::new(1, "rate = '10/s'\nover = 'queue'\nmax_wait = '2s'");
    story.check(0, 10);
    let large = story.begin(0, "acme", 8, Request::default());
    story.pass(300);
    let rest = [1, 10, 10].map(|amount| story.begin(0, "acme", amount, Request::default()));
    let decisions: Vec<Decision> = [&large].into_iter().chain(&rest).map(|it| story.wait_for(it).unwrap()).collect();
    assert_eq!(decisions.iter().map(Decision::is_allowed).collect::<Vec<_>>(), [true, true, true, false]);
    assert!(decisions.is_sorted_by_key(|decision| decision.decided_at));
}

#[test]
fn a_freed_slot_goes_to_the_region_that_has_queued_longest() {
    let mut story = Story::new(3, "concurrent = 1\nover = 'queue'\nmax_wait = '20s'");
    let first = story.reserve(0, "first", 1).unwrap();
    let mut queue = |node, id| {
        let coming =
            story.begin(node, "acme", 1, Request { request_id: Some(id), reserve_for: MINUTE, ..Request::default() });
        story.pass(1_000);
        coming
    };
    let (far, near) = (queue(1, "far"), queue(0, "near"));
    story.act(0, first, Action::Cancel).unwrap();
    let second = story.wait_for(&far).unwrap().reservation.unwrap();
    assert!(near.try_recv().is_err());
    story.act(2, second.id, commit(1)).unwrap();
    assert!(story.wait_for(&near).unwrap().is_allowed());
}

#[test]
fn billing_admits_the_cap_and_no_more_even_when_cut_off() {
    let billed = "over = 'bill'\noverage_cap = 15\nauthorized_by = 'sales'\nprice = '1 USD'";
    for quantity in ["budget = '30/month'", "rate = '30/day'"] {
        let mut story = Story::new(3, &format!("{quantity}\n{billed}"));
        assert_eq!(story.check(0, 0).limits[0].remaining, 30);
        story.0.world.network.isolate(2);
        story.pass(5_000);
        assert_eq!((story.exhaust(&[2]), story.exhaust(&[0])), (15, 30), "{quantity}");
    }
}

#[test]
fn degrade_and_shadow_never_refuse_and_raise_an_alert_when_cut_off() {
    for (policy, is_marked) in [("degrade", true), ("shadow", false)] {
        let mut story = Story::new(3, &format!("budget = '30/month'\nover = '{policy}'"));
        assert!(!story.check(0, 25).degraded);
        story.pass(1_000);
        let over = story.check(1, 25);
        assert_eq!((over.is_allowed(), over.degraded, story.used()), (true, is_marked, 50));
        assert_eq!((story.counts(1).waived, story.counts(1).waived_cut_off), (1, 0));
        story.0.world.network.isolate(2);
        story.pass(5_000);
        assert!(story.check(2, 100).is_allowed() && story.counts(2).waived_cut_off == 1);
    }
}

#[test]
fn a_cost_reported_after_the_response_is_owed() {
    let mut story = Story::new(1, "rate = '10/s'\ncharge_refused = true");
    assert_eq!(story.check(0, 30).refusal, Some(Refusal::NeverFits));
    story.pass(1_900);
    assert!(!story.check(0, 0).is_allowed());
    story.pass(300);
    assert!(story.check(0, 1).is_allowed());
}

#[test]
fn the_debts_of_windows_long_past_are_forgotten() {
    let mut story = Story::new(3, "budget = '3/s'\ncharge_refused = true");
    story.check(0, 50);
    story.pass(90_000);
    assert_eq!([0, 1, 2].map(|node| story.counts(node).live_keys), [0; 3]);
}

#[test]
fn adjustments_reach_usage_at_every_node_and_count_once() {
    let mut story = Story::new(3, "budget = '90/month'");
    assert_eq!(story.adjust(0, "in", Change::Import(70)).unwrap().amount, 70);
    assert!(story.adjust(1, "in", Change::Import(70)).unwrap().is_repeat);
    assert_eq!(story.adjust(1, "in", Change::Import(7)), Err(Invalid::ReusedId.into()));
    story.reserve(2, "open", 5).unwrap();
    assert_eq!(story.exhaust(&[0, 1, 2]), 15);
    assert_eq!(story.adjust(2, "back", Change::Credit(50)).unwrap().amount, 50);
    assert_eq!((story.adjust(0, "all", Change::Reset).unwrap().amount, story.used()), (35, 5));
    story.0.world.network.isolate(2);
    assert!(matches!(story.adjust(0, "cut", Change::Reset), Err(Failed::Unreachable(_))));
}

/// Has the member with the lowest id do its part of an adjustment, and the other none. Gives the two, in that order.
fn adjust_partly(story: &mut Story, change: Change) -> [usize; 2] {
    let mut places = [0, 1];
    places.sort_by_key(|place| story.0.world.hosts[*place].id);
    let is_instruction = |_, _, message: &Message| format!("{message:?}").contains("Instruction");
    story.0.world.network.trap = Some(Box::new(is_instruction));
    assert!(matches!(story.adjust(places[0], "it", change), Err(Failed::Unreachable(_))));
    story.0.world.network.trap = None;
    places
}

#[test]
fn an_adjustment_that_was_partly_done_is_finished_whichever_node_is_drained() {
    let changes = [(Change::Import(70), 70, 80), (Change::Credit(8), 8, 2), (Change::Reset, 10, 0)];
    for ((change, asked, used), leaver) in changes.into_iter().flat_map(|change| [(change, 0), (change, 1)]) {
        let mut story = Story::new(2, "budget = '90/month'");
        assert!(story.check(0, 5).is_allowed() && story.check(1, 5).is_allowed());
        let places = adjust_partly(&mut story, change);
        assert!(![10, used].contains(&story.used()));
        story.0.world.submit(Entry::Drain(story.0.world.hosts[places[leaver]].id));
        story.pass(5_000);
        let heir = places[1 - leaver];
        assert_eq!((story.adjust(heir, "it", change).unwrap().amount, story.used()), (asked, used), "{change:?}");
        assert!(story.adjust(heir, "it", change).unwrap().is_repeat);
    }
}

#[test]
fn an_import_that_meets_a_drain_on_its_way_is_whole_or_fails() {
    for (leaver, head_start) in (0..2).flat_map(|leaver| (0..300).step_by(20).map(move |millis| (leaver, millis))) {
        let mut story = Story::new(2, "budget = '90/month'");
        let places = adjust_partly(&mut story, Change::Import(70));
        story.0.world.submit(Entry::Drain(story.0.world.hosts[places[leaver]].id));
        story.pass(head_start);
        match story.adjust(places[1 - leaver], "it", Change::Import(70)) {
            Ok(adjusted) => assert_eq!(adjusted.amount, 70, "{head_start} ms after the drain"),
            Err(failed) => assert!(matches!(failed, Failed::Unreachable(_)), "{failed:?}"),
        }
    }
}

#[test]
fn what_a_lost_node_may_have_done_of_an_adjustment_is_not_done_again_by_its_replacement() {
    for (change, shown) in [(Change::Import(70), "50 of this import"), (Change::Credit(12), "10 of this credit")] {
        let mut story = Story::new(3, "budget = '90/month'");
        assert!((0..3).all(|node| story.check(node, 5).is_allowed()));
        assert!(!story.adjust(0, "it", change).unwrap().is_repeat);
        story.retire((0..3).max_by_key(|node| story.0.world.hosts[*node].id).unwrap());
        story.0.world.start(3);
        assert!(story.0.world.submit(Entry::Join(story.0.world.identity(3))));
        story.pass(10_000);
        let outcome = story.adjust(3, "it", change);
        assert!(matches!(&outcome, Err(Failed::Conflict(why)) if why.contains(shown)), "{outcome:?}");
    }
}

#[test]
fn a_reset_recovers_what_a_lost_node_held_and_lifts_its_debt_but_only_once() {
    let mut story = Story::new(3, "budget = '90/month'");
    let id = story.reserve(2, "job", 10).unwrap();
    story.act(2, id, commit(200)).unwrap();
    story.pass(2_000);
    story.retire(2);
    assert_eq!(story.exhaust(&[0, 1]), 0);
    assert_eq!(story.adjust(0, "lost", Change::Reset).unwrap().recovered, 90);
    story.0.world.submit(Entry::Forgive("it".to_owned()));
    story.pass(5_000);
    assert_eq!(story.exhaust(&[0, 1]), 90);
}

#[test]
fn a_node_that_joins_after_a_reset_can_have_all_that_was_recovered() {
    let mut story = Story::new(3, "budget = '90/month'");
    story.retire(2);
    assert_eq!(story.adjust(0, "lost", Change::Reset).unwrap().recovered, 30);
    story.0.world.start(3);
    assert!(story.0.world.submit(Entry::Join(story.0.world.identity(3))));
    story.pass(10_000);
    let decision = story.check(3, 89);
    assert_eq!((decision.refusal, decision.limits[0].remaining), (None, 1));
    assert_eq!(story.exhaust(&[3]), 1);
}

#[test]
fn a_rush_of_waiters_is_taken_on_in_parts_and_all_are_served() {
    const KEYS: usize = 5_000;
    let mut story = Story::new(2, "rate = '60/min'\nmax_wait = '10s'");
    let (sender, outcomes) = mpsc::channel::<Result<Decision, Invalid>>();
    for key in 0..KEYS {
        let (org, sender) = (key.to_string(), sender.clone());
        let charges = &[Charge { resource: "it", labels: &[("org", &org)], amount: 50 }];
        let reply = || Box::new(move |outcome| _ = sender.send(outcome)) as _;
        let at_once = story.limiter(0).check(story.0.world.now(0), &Request { charges, ..Request::default() }, reply);
        assert_eq!(at_once, Ok(None));
    }
    story.0.world.attend(0);
    story.pass(1_000);
    assert_eq!(outcomes.try_iter().filter(|outcome| outcome.as_ref().is_ok_and(Decision::is_allowed)).count(), KEYS);
}

#[test]
fn a_lost_report_of_freed_units_is_not_believed_for_long() {
    for tries in (10..40).step_by(3) {
        let mut story = Story::new(3, "concurrent = 7");
        let [_, freed] = [("kept", 4), ("freed", 3)].map(|(id, amount)| story.reserve(1, id, amount).unwrap());
        for _ in 0..tries {
            story.pass(100);
            assert_eq!(story.reserve(0, "all", 7), None);
        }
        story.0.world.network.drops_reports = true;
        story.act(1, freed, Action::Cancel).unwrap();
        story.pass(100);
        story.0.world.network.heal();
        story.pass(1_500);
        assert!(story.reserve(0, "rest", 3).is_some(), "after {tries} tries");
    }
}

#[test]
fn a_quota_that_is_used_up_goes_on_refusing_without_a_wait() {
    let mut story = Story::new(3, "budget = '30/month'");
    assert_eq!(story.exhaust(&[0, 1, 2]), 30);
    story.pass(1_000);
    for _ in 0..500 {
        story.pass(20);
        let decision = story.check(0, 1);
        assert_eq!((decision.refusal, decision.waited), (Some(Refusal::OverLimit), false));
    }
}

#[test]
fn a_node_that_has_closed_its_books_logs_no_refund_that_it_cannot_make() {
    let mut story = Story::new(1, "budget = '90/month'");
    let (world, mut is_logged) = (&mut story.0.world, false);
    let active = world.log.charter().limit("it").unwrap();
    let counters = [Counter::new(active, &Key::of(["acme"]), None)];
    let limiter = world.hosts[0].mesh().unwrap().limiter().clone();
    world.stop(0);
    story.pass(1_000);
    assert!(!limiter.amend(story.0.world.now(0), &counters, -1, &mut |_| is_logged = true));
    assert!(!is_logged);
}

#[test]
fn a_drained_node_hands_on_its_reservations_and_usage() {
    let mut story = Story::new(3, "allocation = 90");
    let [kept, open] = [("kept", 40), ("open", 20)].map(|(id, amount)| story.reserve(2, id, amount).unwrap());
    story.act(2, kept, commit(40)).unwrap();
    let leaver = story.0.world.hosts[2].id;
    story.0.world.submit(Entry::Drain(leaver));
    story.pass(5_000);
    assert!(story.0.world.log.charter().is_drained(leaver));
    assert_eq!(story.reserve(2, "open", 20), Some(open));
    story.retire(2);
    story.act(0, open, Action::Cancel).unwrap();
    story.act(1, kept, Action::Release { amounts: Amounts::All, request_id: None }).unwrap();
    story.pass(500);
    let all = story.ask(1, 90, Request { request_id: Some("all"), reserve_for: MINUTE, ..Request::default() });
    assert!(all.as_ref().is_ok_and(Decision::is_allowed), "{all:?}");
}

#[test]
fn a_listing_pages_through_every_node_and_skips_other_labels() {
    let mut story = Story::new(3, "concurrent = 3000");
    let ids: Vec<String> = (0..300).map(|number| number.to_string()).collect();
    for (number, id) in ids.iter().enumerate() {
        let request = Request { request_id: Some(id), reserve_for: MINUTE, ..Request::default() };
        story.begin(number % 3, if number % 10 == 0 { "rare" } else { "acme" }, 1, request);
    }
    story.pass(100);
    let (mut from, mut found) = (Some(ReservationId::default()), Vec::new());
    while let Some(start) = from {
        let (labels, resource) = (vec![("org".into(), "rare".into())], Some("it".to_owned()));
        let search = Search { labels, resource, state: Some(State::Open), from: start, most: 7 };
        let listing = story.call(1, |limiter, now, done| limiter.list(now, search, done)).unwrap();
        found.extend(listing.reservations.iter().map(|it| it.request_id.parse::<usize>().unwrap()));
        from = listing.next;
    }
    found.sort_unstable();
    assert_eq!(found, (0..300).step_by(10).collect::<Vec<_>>());
}

#[test]
fn a_quiet_tenant_is_answered_ahead_of_a_flood_of_writes() {
    let mut story = Story::new(1, "budget = '1000000/month'");
    story.check(0, 1);
    let flood: Vec<_> = (0..2_000).map(|_| story.begin(0, "hot", 1, Request::default())).collect();
    let asked: Time = story.0.world.time();
    assert_eq!(story.check(0, 1).decided_at, story.0.world.hosts[0].clock.read(asked).time);
    assert!(story.limiter(0).load().waiters > 1_900);
    let decisions: Vec<Decision> = flood.iter().map(|coming| story.wait_for(coming).unwrap()).collect();
    assert!(decisions.iter().all(Decision::is_allowed) && decisions.is_sorted_by_key(|it| it.decided_at));
}
