//! Three meters on memory disks, with a ledger that only adds up.

mod billing;
mod counting;
mod reconciling;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::index::CounterId;
use super::*;
use crate::Time;
use crate::catalog::LimitsFile;
use crate::charter::{self, Identity};
use crate::disk::MemoryDisk;
use crate::journal::Journal;
use crate::limit::Quantity;
use crate::request::Charge;

/// The start of a minute.
const START_MS: i64 = 1_800_000_000_000;
const LIMITS: &str = r#"
[[limit]]
name = "tokens"
resource = "tokens"
per = ["tenant"]
budget = "100/min"
soft = [0.5, 0.8]
over = "bill"
overage_cap = 1000
authorized_by = "finance"
price = "0.25 USD"
"#;

struct Books {
    journal: Arc<Journal>,
    recorder: Recorder,
    spent: Mutex<BTreeMap<CounterId, i64>>,
    decisions: (u64, u64),
}

struct Host {
    meter: Meter,
    disk: MemoryDisk,
    books: Books,
}

struct Cluster {
    hosts: Vec<Host>,
    charter: Charter,
    now: Now,
    retention_ms: i64,
    /// Pairs of hosts that cannot talk, lower first.
    cut: BTreeSet<(usize, usize)>,
    halts: Vec<String>,
}

impl Ledger for Books {
    fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    fn amend(&self, _: Now, counters: &[Counter], delta: i64, also: &mut dyn FnMut(&mut Writes<'_>)) -> bool {
        counters.iter().for_each(|counter| *self.spent.lock().entry(counter.id()).or_default() += delta);
        self.journal.append(also);
        true
    }

    fn spent(&self, _: Now, limit: LimitId, key: &Key, window: Option<i64>) -> Option<i64> {
        Some(self.spent.lock().get(&CounterId { limit, window, key: key.clone() }).copied().unwrap_or(0))
    }

    fn keys(&self, _: Now, _: LimitId, _: u64, _: usize) -> (Vec<(Key, Option<i64>)>, Option<u64>) {
        (self.spent.lock().keys().map(|counter| (counter.key.clone(), counter.window)).collect(), None)
    }

    fn decisions(&self, _: LimitId) -> (u64, u64) {
        self.decisions
    }
}

fn identity(host: usize) -> Identity {
    let name = ["eu", "us", "ap", "sa"][host].to_owned();
    Identity { id: NodeId(host as u64), region: name.clone(), address: name.clone(), name, public_key: [0; 32] }
}

fn cloudevent(id: impl ToString, tenant: &str, amount: u64, time_ms: i64) -> Value {
    json!({"specversion": "1.0", "source": "app", "id": id.to_string(), "type": "tokens",
        "time": jiff::Timestamp::from_millisecond(time_ms).unwrap(), "data": {"amount": amount, "labels": {"tenant": tenant}}})
}

impl Cluster {
    fn new(retention_ms: i64) -> Cluster {
        let (now, charter) = (Now { time: Time(1), wall_ms: START_MS }, Charter::default());
        let mut cluster =
            Cluster { hosts: Vec::new(), charter, now, retention_ms, cut: BTreeSet::new(), halts: Vec::new() };
        let (members, catalog) = ((0..3).map(identity).collect(), LimitsFile::parse(LIMITS).unwrap().founding());
        cluster.log(charter::Entry::Found { lease: Span::from_secs(10), members, catalog });
        cluster.hosts = (0..3).map(|host| cluster.open(host, MemoryDisk::default())).collect();
        cluster.elect(0, &[0, 1, 2]);
        cluster.run(1);
        cluster
    }

    fn log(&mut self, entry: charter::Entry) {
        self.charter.apply(self.charter.index + 1, self.charter.epoch, entry).unwrap();
    }

    fn elect(&mut self, leader: usize, told: &[usize]) {
        self.charter.epoch += 1;
        for &host in told {
            self.hosts[host].meter.handle_leader(self.now, Some(NodeId(leader as u64)), self.charter.epoch);
        }
    }

    fn open(&self, host: usize, disk: MemoryDisk) -> Host {
        let (retention_ms, id) = (self.retention_ms, NodeId(host as u64));
        let config = Config { retention_ms, grace_ms: 5_000, buffer_bytes: 2_048, ..Config::new(id) };
        let journal = Arc::new(Journal::open(&disk, Box::new(|| {})).unwrap());
        let meter = Meter::open(config, &disk, journal.clone(), self.now, Arc::new(|| {})).unwrap();
        let books = Books { journal, recorder: Recorder::open(&disk, 0), spent: Mutex::default(), decisions: (0, 0) };
        Host { meter, disk, books }
    }

    /// Loses what is not on the disk.
    fn crash(&mut self, host: usize) {
        self.now.time = self.now.time + Span::from_millis(1);
        let reopened = self.open(host, self.hosts[host].disk.clone());
        let old = std::mem::replace(&mut self.hosts[host], reopened);
        self.hosts[host].books.spent = old.books.spent;
    }

    fn isolate(&mut self, host: usize) {
        self.cut.extend((0..self.hosts.len()).map(|other| (other.min(host), other.max(host))));
    }

    fn sync(&mut self, host: usize) {
        let Host { disk, books, .. } = &mut self.hosts[host];
        if let Some(batch) = books.journal.take() {
            disk.apply(batch.writes);
            books.journal.synced(batch.upto);
        }
    }

    fn poll(&mut self, host: usize) {
        let Host { meter, disk, books } = &mut self.hosts[host];
        for output in meter.poll(Context { now: self.now, disk, charter: &self.charter, ledger: books }) {
            match output {
                Output::Send { to, .. } if self.cut.contains(&(host.min(to.0 as usize), host.max(to.0 as usize))) => {}
                Output::Send { to, message } => {
                    let message = crate::codec::decode(&crate::codec::encode(&message)).unwrap();
                    self.hosts[to.0 as usize].meter.handle_message(self.now, NodeId(host as u64), message);
                }
                Output::Halt(reason) => self.halts.push(reason),
            }
        }
    }

    /// Runs until nothing is left to do at this instant.
    fn settle(&mut self) {
        let is_idle = |host: &Host, now: Now| host.meter.deadline().is_some_and(|deadline| deadline > now.time);
        while self.halts.is_empty() && !self.hosts.iter().all(|host| is_idle(host, self.now)) {
            for host in 0..self.hosts.len() {
                self.poll(host);
                self.sync(host);
            }
        }
    }

    fn run(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.settle();
            self.now = Now { time: self.now.time + Span::from_secs(1), wall_ms: self.now.wall_ms + 1_000 };
        }
        self.settle();
    }

    fn view(&self, host: usize) -> View<'_> {
        let Host { meter, disk, books } = &self.hosts[host];
        meter.view(Context { now: self.now, disk, charter: &self.charter, ledger: books }).unwrap()
    }

    fn submit(&mut self, host: usize, batch: &[Value]) -> mpsc::Receiver<Result<Ingested, NotStored>> {
        let (events, (sender, answer)) = (parse_cloudevents(batch, &self.charter, self.now.wall_ms), mpsc::channel());
        self.hosts[host].meter.handle_events(events.unwrap(), move |answer| _ = sender.send(answer));
        answer
    }

    fn post(&mut self, host: usize, batch: &[Value]) -> Result<Ingested, NotStored> {
        let answer = self.submit(host, batch);
        self.settle();
        answer.try_recv().unwrap()
    }

    /// Charges the ledger and records it, as the limiter does.
    fn charge(&mut self, host: usize, labels: &[(&str, &str)], amount: u64, change: impl FnOnce(&mut Event)) {
        let (active, charge) = (self.charter.limit("tokens").unwrap(), Charge { resource: "tokens", labels, amount });
        let Quantity::Budget { calendar, .. } = &active.limit.quantity else { unreachable!() };
        let mut event = Event::new(EventKind::Check, self.now.wall_ms, &charge);
        event.charge(active, &Key::of(charge.label("tenant")), Some(calendar.window_at(self.now.wall_ms)), 0);
        change(&mut event);
        let (books, delta) = (&self.hosts[host].books, if event.outcome.is_billed() { event.amount } else { 0 });
        books.amend(self.now, &event.counters, delta, &mut |writes| books.recorder.record(writes, event.clone()));
        self.sync(host);
    }

    fn usage(&self, host: usize, query: UsageQuery) -> Usage {
        let view = self.view(host);
        let mut scan = UsageScan::new(&view, query);
        std::iter::repeat_with(|| scan.advance(&view)).flatten().next().unwrap().unwrap()
    }

    fn totals(&self) -> Vec<i128> {
        (0..self.hosts.len()).map(|host| self.usage(host, UsageQuery::default()).total).collect()
    }

    fn spent(&self) -> Vec<i64> {
        self.hosts.iter().map(|host| host.books.spent.lock().values().sum()).collect()
    }

    /// Read in pages of one.
    fn statements(&self, host: usize) -> Vec<Statement> {
        let page = |from: &[u8]| self.view(host).statements(&StatementQuery::default(), from, 1);
        std::iter::successors(Some(page(&[])), |last| last.next.as_deref().map(page))
            .flat_map(|page| page.items)
            .collect()
    }

    fn audited(&self, host: usize) -> Vec<String> {
        let (records, _) = self.view(host).audit(&AuditQuery::default(), &mut Cursor::default(), 100);
        records.into_iter().map(|record| record.audit.action).collect()
    }

    fn reconcile(&mut self, host: usize, fix: bool, billed: &[Billed]) -> Report {
        let (request, (sender, report)) =
            (Reconcile { fix, billed: billed.to_vec(), ..Reconcile::default() }, mpsc::channel());
        assert!(self.hosts[host].meter.handle_reconcile(request, move |report| _ = sender.send(report)));
        self.settle();
        report.try_recv().unwrap()
    }
}
