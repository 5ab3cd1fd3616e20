use super::*;
use crate::charter::KeyOverride;
use crate::limit::{Calendar, Period, Window};

const ACME: &[(&str, &str)] = &[("tenant", "acme")];

fn figures(statements: &[Statement]) -> Vec<(u32, i128, i128, i128)> {
    statements
        .iter()
        .map(|statement| (statement.version, statement.used, statement.credited, statement.overage()))
        .collect()
}

#[test]
fn a_window_closes_after_its_grace_and_a_late_event_goes_into_the_next_version() {
    let mut cluster = Cluster::new(DAY_MS);
    cluster.charge(1, ACME, 120, |event| event.counters[0].overage = 20);
    cluster.charge(2, ACME, 0, |event| (event.kind, event.amount) = (EventKind::Adjustment, -8));
    cluster.run(63);
    assert_eq!(cluster.statements(0), []);
    cluster.run(5);
    let first = cluster.statements(2);
    assert_eq!((figures(&first), first[0].cost()), (vec![(1, 120, 8, 12)], Some(3_000_000_000)));
    cluster.post(2, &[cloudevent(1, "acme", 5, START_MS)]).unwrap();
    cluster.run(8);
    let both = cluster.statements(1);
    assert_eq!((figures(&both), &both[0]), (vec![(1, 120, 8, 12), (2, 125, 8, 17)], &first[0]));
    assert_eq!((both[1].entries[0].used, both[1].earlier_overage), (5, 12));
    assert_eq!(cluster.audited(1), ["overage.begin", "overage.close", "statement.compensate"]);
}

#[test]
fn a_window_stays_open_while_a_node_is_missing_and_two_leaders_close_it_once() {
    let mut cluster = Cluster::new(DAY_MS);
    cluster.isolate(0);
    cluster.elect(1, &[1, 2]);
    cluster.charge(0, ACME, 3, |_| {});
    cluster.charge(1, ACME, 4, |_| {});
    cluster.run(80);
    assert_eq!((cluster.statements(0), cluster.statements(1)), (vec![], vec![]));
    cluster.cut.clear();
    cluster.run(12);
    (0..3).for_each(|host| assert_eq!(figures(&cluster.statements(host)), [(1, 7, 0, 0)]));
}

#[test]
fn lowering_a_budget_does_not_turn_earlier_use_into_overage() {
    let mut cluster = Cluster::new(DAY_MS);
    cluster.charge(0, ACME, 90, |_| {});
    let quantity = Quantity::Budget { amount: 10, calendar: Calendar::utc(Period::Minute) };
    let changes = vec![(Key::of(["acme"]), Some(KeyOverride { quantity, expires_ms: None }))];
    cluster.log(charter::Entry::Overrides { limit: "tokens".to_owned(), changes });
    cluster.post(0, &[cloudevent(1, "acme", 5, START_MS)]).unwrap();
    cluster.run(70);
    assert_eq!(figures(&cluster.statements(0)), [(1, 95, 0, 0)]);
}

#[test]
fn each_threshold_of_the_mesh_total_alerts_once_and_waits_for_delivery_through_a_change_of_leader() {
    let mut cluster = Cluster::new(DAY_MS);
    let waiting = |cluster: &Cluster, host| cluster.view(host).undelivered(&[], 10).items;
    cluster.charge(1, ACME, 25, |_| {});
    cluster.charge(2, ACME, 24, |_| {});
    cluster.run(3);
    assert_eq!(waiting(&cluster, 0), []);
    cluster.charge(2, ACME, 31, |_| {});
    cluster.run(3);
    let raised = waiting(&cluster, 0);
    assert_eq!(
        raised.iter().map(|alert| (alert.millionths, alert.used)).collect::<Vec<_>>(),
        [(500_000, 80), (800_000, 80)]
    );
    cluster.hosts[0].meter.handle_delivered(raised[0].clone());
    cluster.run(1);
    cluster.crash(0);
    cluster.elect(1, &[0, 1, 2]);
    cluster.run(70);
    assert_eq!(waiting(&cluster, 1), raised[1..]);
    assert_eq!(cluster.view(2).alerts(None, &[], 10).items, [(raised[0].clone(), true), (raised[1].clone(), false)]);
}

#[test]
fn a_closed_window_that_a_new_billing_day_reopens_alerts_on_its_whole_total() {
    let mut cluster = Cluster::new(DAY_MS);
    let first = Calendar::utc(Period::Minute).window_at(START_MS);
    cluster.charge(0, ACME, 40, |_| {});
    cluster.run(70);
    cluster.charge(0, ACME, 15, |event| event.counters[0].window = Some(Window { end_ms: START_MS + DAY_MS, ..first }));
    cluster.run(3);
    assert_eq!(cluster.view(1).undelivered(&[], 10).items.iter().map(|alert| alert.used).collect::<Vec<_>>(), [55]);
}
