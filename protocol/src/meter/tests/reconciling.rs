use super::super::index::Section;
use super::super::log::{Block, Body, Head, LogId, hash};
use super::*;
use crate::codec;

fn summary(report: &Report) -> Vec<(Store, i128, i128, bool)> {
    report.differences.iter().map(|found| (found.store, found.expected, found.found, found.fix.is_some())).collect()
}

fn logs(cluster: &Cluster, host: usize) -> BTreeSet<(Vec<u8>, Vec<u8>)> {
    cluster.hosts[host].disk.0.clone().into_iter().filter(|(key, _)| key[0] == crate::disk::Space::Logs as u8).collect()
}

/// Forty tenants, so that every comparison takes several slices.
fn busy_cluster() -> Cluster {
    let mut cluster = Cluster::new(DAY_MS);
    (0..40).for_each(|tenant| cluster.charge(0, &[("tenant", &tenant.to_string())], 10, |_| {}));
    cluster.run(2);
    assert_eq!(cluster.reconcile(0, true, &[]), Report::default());
    cluster
}

/// Adds `amount` to the first entry of a section, in memory, as a fault in the index would.
fn plant(cluster: &mut Cluster, section: Section, amount: i128) {
    let (key, _) = cluster.view(0).sums(&section.path(), &[]).next().unwrap();
    cluster.hosts[0].meter.index_mut().sums.add(key, index::Sum(amount, 0));
}

#[test]
fn a_wrong_aggregate_is_found_and_rebuilt() {
    let mut cluster = busy_cluster();
    plant(&mut cluster, Section::Usage, 3);
    assert_eq!(summary(&cluster.reconcile(0, false, &[])), [(Store::Aggregates, 10, 13, false)]);
    assert_eq!(cluster.totals(), [403, 400, 400]);
    assert_eq!(summary(&cluster.reconcile(0, true, &[])), [(Store::Aggregates, 10, 13, true)]);
    cluster.crash(0);
    cluster.run(1);
    assert_eq!((cluster.totals(), cluster.audited(1)), (vec![400; 3], vec!["reconcile.rebuild".to_owned()]));
}

#[test]
fn a_wrong_statement_is_kept_and_followed_by_a_right_one() {
    let mut cluster = busy_cluster();
    plant(&mut cluster, Section::Unstated, -4);
    cluster.run(70);
    let history = logs(&cluster, 1);
    let report = cluster.reconcile(0, true, &[]);
    assert_eq!(summary(&report), [(Store::Aggregates, 4, 0, true), (Store::Statements, 10, 6, true)]);
    cluster.run(8);
    let versions: Vec<_> =
        cluster.statements(1).iter().take(3).map(|statement| (statement.version, statement.used)).collect();
    assert_eq!(versions, [(1, 6), (2, 10), (1, 10)]);
    assert!(logs(&cluster, 1).is_superset(&history));
    assert_eq!(cluster.reconcile(2, false, &[]), Report::default());
}

#[test]
fn a_wrong_ledger_is_fixed_by_an_audited_adjustment_and_a_charge_still_in_the_inbox_is_no_difference() {
    let mut cluster = busy_cluster();
    let mut spent = cluster.hosts[0].books.spent.lock();
    let (counter, _) = spent.pop_first().unwrap();
    spent.insert(CounterId { key: Key::of(["nobody"]), ..counter }, 7);
    drop(spent);
    cluster.charge(0, &[("tenant", "5")], 1, |_| {});
    assert_eq!(summary(&cluster.reconcile(0, true, &[])), [(Store::Ledger, 10, 0, true), (Store::Ledger, 0, 7, true)]);
    assert_eq!(cluster.reconcile(0, false, &[]), Report::default());
    assert_eq!((cluster.spent()[0], cluster.totals()), (401, vec![401; 3]));
    assert_eq!(cluster.audited(2), ["reconcile.adjust"; 2]);
}

#[test]
fn a_billing_systems_wrong_and_missing_rows_each_get_one_correction() {
    let mut cluster = busy_cluster();
    cluster.run(70);
    let row =
        |key: i32, used| Billed { limit: "tokens".to_owned(), key: key.to_string(), window_start_ms: START_MS, used };
    let mut billed: Vec<Billed> = (1..40).map(|key| row(key, 10)).chain([row(99, 10)]).collect();
    let perhaps_misspelt = [(Store::Billing, 10, 0, false), (Store::Billing, 0, 10, false)];
    assert_eq!(summary(&cluster.reconcile(1, true, &billed)), perhaps_misspelt);
    billed[39] = row(1, 2);
    for _ in 0..2 {
        let expected = [(Store::Billing, 10, 0, true), (Store::Billing, 10, 12, true)];
        assert_eq!(summary(&cluster.reconcile(1, true, &billed)), expected);
    }
    let (events, _) = cluster.view(0).export(&mut Cursor::default(), 1_000);
    let corrections = events.iter().filter(|exported| exported.event.kind == EventKind::Correction);
    assert_eq!(corrections.map(|exported| exported.event.amount).collect::<Vec<_>>(), [10, -2]);
    assert_eq!(cluster.totals(), [400; 3]);
}

#[test]
fn a_changed_removed_or_rechained_audit_record_is_evident() {
    let mut cluster = Cluster::new(DAY_MS);
    let (books, log) = (&cluster.hosts[0].books, LogId { stream: Stream::Audit, writer: NodeId(0) });
    for action in ["limit.add", "limit.change", "increase.approve"] {
        books
            .journal
            .append(|writes| books.recorder.audit(writes, Audit { action: action.to_owned(), ..Audit::default() }));
    }
    cluster.run(3);
    let verify = |cluster: &Cluster| {
        let view = cluster.view(1);
        let mut verifier = Verifier::new(&view, &[Stream::Audit]);
        std::iter::repeat_with(|| verifier.advance(&view)).flatten().next().unwrap().remove(0)
    };
    assert_eq!((verify(&cluster).fault, verify(&cluster).confirmed_by), (None, vec!["eu".to_owned(), "ap".to_owned()]));
    let query = AuditQuery { action: Some("limit".to_owned()), ..AuditQuery::default() };
    assert_eq!(cluster.view(1).audit(&query, &mut Cursor::default(), 10).0.len(), 2);

    let sound = cluster.hosts[1].disk.clone();
    let forged = |number| {
        let block: Block = codec::decode(&sound.0[&log.key(number)]).unwrap();
        codec::encode(&Block { body: Body::Audit(Audit::default()), ..block })
    };
    let head = codec::encode(&(log, Head { blocks: 3, hash: Some(hash(&forged(2))) }));
    let rechained = vec![(log.key(2), Some(forged(2))), (keys::Shelf::Heads.key(&codec::encode(&log)), Some(head))];
    for (changes, fault) in [
        (vec![(log.key(1), Some(forged(1)))], "record 1 was changed"),
        (vec![(log.key(2), Some(forged(2)))], "record 2 was changed"),
        (vec![(log.key(0), None)], "record 0 is missing"),
        (rechained, "the copy at eu differs"),
    ] {
        cluster.hosts[1].disk = sound.clone();
        cluster.hosts[1].disk.apply(changes.into_iter().map(|(key, value)| crate::disk::Write { key, value }));
        cluster.crash(1);
        cluster.run(2);
        assert!(verify(&cluster).fault.unwrap().starts_with(fault), "{fault}");
        let report = cluster.reconcile(1, true, &[]);
        assert_eq!((report.differences[0].store, report.fixed), (Store::Log, 0));
    }
}
