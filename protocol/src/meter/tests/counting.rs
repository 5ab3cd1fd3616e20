use super::*;
use crate::limit::{Calendar, Period};

const ACME: &[(&str, &str)] = &[("tenant", "acme")];

fn commit(reservation: &'static str) -> impl FnOnce(&mut Event) {
    move |event| {
        (event.kind, event.id, event.reservation) = (EventKind::Commit, Some("r".into()), Some(reservation.into()))
    }
}

fn missing(cluster: &mut Cluster, host: usize) -> Vec<String> {
    let round = cluster.hosts[host].meter.begin_round(cluster.now);
    cluster.settle();
    cluster.view(host).missing(round).iter().map(|member| member.identity.name.clone()).collect()
}

#[test]
fn an_event_counts_once_wherever_it_is_sent_and_the_first_to_arrive_stands() {
    let mut cluster = Cluster::new(DAY_MS);
    cluster.isolate(0);
    let first = cloudevent(1, "acme", 5, START_MS);
    assert_eq!(cluster.post(2, &[first.clone(), first.clone()]), Ok(Ingested { stored: 1, duplicates: 1 }));
    assert_eq!(cluster.post(1, &[first]), Ok(Ingested { stored: 0, duplicates: 1 }));
    cluster.run(1);
    cluster.post(0, &[cloudevent(1, "acme", 7, START_MS)]).unwrap();
    assert_eq!((cluster.totals(), missing(&mut cluster, 1)), (vec![7, 5, 5], vec!["eu".to_owned()]));
    cluster.cut.clear();
    cluster.run(2);
    assert_eq!((cluster.totals(), missing(&mut cluster, 1)), (vec![5, 5, 5], vec![]));
}

#[test]
fn source_and_id_are_not_joined() {
    let mut cluster = Cluster::new(DAY_MS);
    let mut batch = [cloudevent("c", "acme", 1, START_MS), cloudevent("b_c", "acme", 1, START_MS)];
    (batch[0]["source"], batch[1]["source"]) = (json!("a_b"), json!("a"));
    assert_eq!(cluster.post(0, &batch).unwrap().stored, 2);
}

#[test]
fn an_event_whose_write_was_lost_is_not_acknowledged_and_counts_when_retried() {
    let (mut cluster, batch) = (Cluster::new(DAY_MS), [cloudevent(1, "acme", 5, START_MS)]);
    let answer = cluster.submit(0, &batch);
    (0..3).for_each(|_| cluster.poll(0));
    cluster.crash(0);
    assert!(answer.try_recv().is_err());
    assert_eq!(cluster.post(0, &batch).unwrap().stored, 1);
    assert_eq!(cluster.totals(), [5, 5, 5]);
}

#[test]
fn a_round_brings_in_what_another_node_has_only_just_acknowledged() {
    let mut cluster = Cluster::new(DAY_MS);
    cluster.charge(1, ACME, 3, |_| {});
    assert_eq!((missing(&mut cluster, 0), cluster.totals()[0]), (vec![], 3));
}

#[test]
fn a_retired_writers_events_arrive_through_a_third_node() {
    let mut cluster = Cluster::new(DAY_MS);
    cluster.cut.insert((0, 2));
    cluster.post(2, &[cloudevent(1, "acme", 5, START_MS)]).unwrap();
    cluster.isolate(2);
    cluster.log(charter::Entry::Retire { node: NodeId(2), wall_ms: START_MS });
    assert_eq!((missing(&mut cluster, 0), cluster.totals()[0]), (vec![], 5));
}

#[test]
fn a_flood_of_checks_is_a_few_events_and_survives_a_crash() {
    let mut cluster = Cluster::new(DAY_MS);
    for address in 0..1_000 {
        cluster.charge(0, &[("tenant", "acme"), ("address", &address.to_string())], 2, |_| {});
    }
    cluster.crash(0);
    cluster.run(1);
    let (events, _) = cluster.view(1).export(&mut Cursor::default(), 1_000);
    assert_eq!(events.len(), recorder::MAX_LABEL_SETS + 1);
    let filters = vec![("tenant".to_owned(), "acme".to_owned())];
    let usage = cluster.usage(1, UsageQuery { resource: Some("tokens".into()), filters, ..UsageQuery::default() });
    assert_eq!((usage.total, usage.events), (2_000, 1_000));
}

#[test]
fn a_request_committed_in_two_regions_is_billed_once_and_refunded_once() {
    let mut cluster = Cluster::new(DAY_MS);
    cluster.isolate(1);
    cluster.charge(2, ACME, 9, |event| (event.kind, event.outcome) = (EventKind::Cancel, Outcome::Cancelled));
    cluster.charge(0, ACME, 10, commit("at-eu"));
    cluster.run(1);
    cluster.charge(1, ACME, 10, commit("at-us"));
    cluster.cut.clear();
    for _ in 0..6 {
        cluster.run(2);
        cluster.crash(1);
    }
    cluster.run(3);
    assert_eq!((cluster.totals(), cluster.spent()), (vec![10, 10, 10], vec![10, 0, 0]));
    assert_eq!(cluster.reconcile(1, false, &[]).differences, []);
}

#[test]
fn an_event_that_names_a_reservation_gives_way_to_its_commit_in_either_order() {
    let mut cluster = Cluster::new(DAY_MS);
    let naming = |id| {
        let mut event = cloudevent(id, "acme", 7, START_MS);
        event["data"]["reservation"] = json!("at-eu");
        event
    };
    cluster.post(1, &[naming(1)]).unwrap();
    assert_eq!(cluster.totals(), [7, 7, 7]);
    cluster.charge(0, ACME, 10, commit("at-eu"));
    cluster.run(1);
    assert_eq!(cluster.post(2, &[naming(2)]).unwrap().duplicates, 1);
    assert_eq!(cluster.totals(), [10, 10, 10]);
}

#[test]
fn past_the_retention_ids_go_and_totals_stay_even_at_a_new_node() {
    let mut cluster = Cluster::new(10_000);
    let batch: Vec<Value> = (0..40).map(|id| cloudevent(id, "acme", 1, START_MS)).collect();
    cluster.isolate(0);
    cluster.post(0, &batch).unwrap();
    cluster.post(1, &batch[..5]).unwrap();
    cluster.cut.clear();
    cluster.run(70);
    let (events, _) = cluster.view(2).export(&mut Cursor::default(), 1_000);
    assert_eq!(events.iter().filter(|exported| exported.event.id.is_some()).count(), 10, "only rivals keep their ids");
    let Err(NotStored::Bad(bad)) = cluster.post(2, &batch[39..]) else { panic!("it is too old") };
    assert!(bad[0].detail.starts_with("too old"));
    cluster.log(charter::Entry::Join(identity(3)));
    cluster.hosts.push(cluster.open(3, MemoryDisk::default()));
    cluster.run(3);
    assert_eq!(cluster.totals(), [40; 4]);
    assert_eq!(cluster.reconcile(0, false, &[]).differences, []);
}

#[test]
fn a_backup_restored_under_a_new_id_keeps_the_totals() {
    let mut cluster = Cluster::new(DAY_MS);
    (0..50).for_each(|id| cluster.charge(2, ACME, 1, |event| event.id = Some(id.to_string().into())));
    cluster.run(1);
    cluster.charge(2, ACME, 1, |_| {});
    let mut backup = cluster.hosts[2].disk.clone();
    backup.0.retain(|key, _| !is_left_out_of_backups(key));
    cluster.log(charter::Entry::Join(identity(3)));
    cluster.hosts.push(cluster.open(3, backup));
    cluster.run(2);
    assert_eq!((cluster.totals(), cluster.reconcile(3, false, &[]).differences), (vec![51; 4], vec![]));
}

#[test]
fn a_node_whose_disk_went_back_in_time_halts() {
    let mut cluster = Cluster::new(DAY_MS);
    let earlier = cluster.hosts[1].disk.clone();
    cluster.post(1, &[cloudevent(1, "acme", 5, START_MS)]).unwrap();
    cluster.hosts[1] = cluster.open(1, earlier);
    cluster.run(1);
    assert!(cluster.halts[0].contains("gone back in time"));
}

#[test]
fn decisions_are_counted_by_the_minute_and_stay_at_their_node() {
    let mut cluster = Cluster::new(DAY_MS);
    for decisions in [(5, 1), (8, 4)] {
        cluster.hosts[0].books.decisions = decisions;
        cluster.run(11);
    }
    let rows = |host| cluster.view(host).decisions(0, i64::MAX, 10).0;
    assert_eq!(rows(0), [Decisions { start_ms: START_MS, limit: "tokens".to_owned(), allowed: 8, refused: 4 }]);
    assert_eq!(rows(1), []);
}

#[test]
fn queries_agree_with_adding_up_the_events() {
    let (mut cluster, mut random, wide) = (Cluster::new(DAY_MS), fastrand::Rng::with_seed(1), "w".repeat(2_000));
    let mut events = Vec::new();
    for id in 0..1_500 {
        let (time_ms, amount) = (START_MS - random.i64(0..36_000_000), random.u64(..100));
        let mut event = cloudevent(id, ["a", "ab"][random.usize(..2)], amount, time_ms);
        match random.u8(..40) {
            0 => event["data"]["labels"]["note"] = json!(wide),
            1..10 => event["data"]["labels"]["model"] = json!(["x", "y"][random.usize(..2)]),
            _ => {}
        }
        events.push((event, time_ms));
    }
    cluster.post(0, &events.iter().map(|(event, _)| event.clone()).collect::<Vec<_>>()).unwrap();
    for _ in 0..40 {
        let filters = [("tenant", "a"), ("model", "x")].into_iter().filter(|_| random.bool());
        let filters: Vec<_> = filters.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let from_ms = START_MS - random.i64(0..600) * 60_000;
        let to_ms = from_ms + random.i64(0..200) * 60_000;
        let mut expected = BTreeMap::<_, (i128, i128)>::new();
        for (event, time_ms) in events.iter().filter(|(_, time_ms)| (from_ms..to_ms).contains(time_ms)) {
            let (labels, amount) = (&event["data"]["labels"], event["data"]["amount"].as_i64().unwrap());
            if filters.iter().all(|(name, value)| labels[name] == *value) {
                let group = vec![labels["model"].as_str().map(str::to_owned)];
                let sums = expected.entry((Some(time_ms - time_ms % 3_600_000), group)).or_default();
                *sums = (sums.0 + i128::from(amount), sums.1 + 1);
            }
        }
        let step = if random.bool() {
            Step::Minutes(60.try_into().unwrap())
        } else {
            Step::Calendar(Calendar::utc(Period::Hour))
        };
        let (resource, by) = (random.bool().then(|| "tokens".to_owned()), vec!["model".to_owned()]);
        let (from_ms, to_ms, step) = (Some(from_ms), Some(to_ms), Some(step));
        let usage =
            cluster.usage(1, UsageQuery { resource, filters, by, from_ms, to_ms, step, ..UsageQuery::default() });
        let rows: Vec<_> =
            usage.rows.into_iter().map(|row| ((row.start_ms, row.group), (row.amount, row.events))).collect();
        assert_eq!(rows, expected.into_iter().collect::<Vec<_>>());
    }
}
