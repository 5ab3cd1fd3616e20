//! The data directory: the node's key, its log and database, and the thread that drains the journal into them.

mod database;
mod engine;
mod layer;
mod log;
mod reader;
mod tap;

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Write as _};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use parking_lot::Mutex;
use quotamesh_protocol::NodeId;
use quotamesh_protocol::codec::STORED_FORMAT;
use quotamesh_protocol::disk::{Disk, Space};
use quotamesh_protocol::journal::{Journal, Position};
use quotamesh_protocol::signing::Ed25519;
use tokio::sync::oneshot;

use self::engine::{Engine, Limits};
use self::reader::Reader;
pub use self::tap::Tap;
use crate::clock::Clock;

/// Holds the stored format's number as text, so that it can be read before the database is touched.
const FORMAT_FILE: &str = "format";
const KEY_FILE: &str = "node.key";
const DATABASE: &str = "db";

/// With this many answers in a sync, the next waits for more: a sync costs as much CPU as several requests.
/// One tenant's flood, held to 16 at a time, stays under it, so that a quiet tenant never waits on its account.
const CROWD: usize = 48;
/// It waits no longer than this, and the rest of another thread's time slice.
const MAX_LINGER: Duration = Duration::from_millis(1);

/// Told why the disk can no longer be trusted.
pub type OnFailure = Arc<dyn Fn(String) + Send + Sync>;

/// What a node stores about itself. The numbers are part of the stored format.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Fact {
    Id = 0,
    Allegiance = 1,
    Restored = 2,
    Retired = 3,
    /// Present until a restore has written everything.
    Restoring = 4,
}

impl Fact {
    pub fn key(self) -> Vec<u8> {
        Space::Node.key(&[&[self as u8]])
    }
}

pub struct Store {
    /// Nobody may be told it until the journal has first synced.
    pub id: NodeId,
    pub journal: Arc<Journal>,
    pub clock: Clock,
    /// The node's Ed25519 secret key.
    pub secret_key: [u8; 32],
    reader: Arc<Reader>,
    tap: tap::Socket,
    signals: mpsc::Sender<Signal>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

enum Signal {
    Write,
    Close,
}

fn clock_key() -> Vec<u8> {
    // Beside the journal's position, which every batch writes too.
    Space::Journal.key(&[b"clock"])
}

impl Store {
    pub fn open(directory: &Path, on_failure: OnFailure) -> anyhow::Result<Store> {
        Store::try_open(directory, on_failure)
            .with_context(|| format!("cannot open the data directory {}", directory.display()))
    }

    fn try_open(directory: &Path, on_failure: OnFailure) -> anyhow::Result<Store> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        check_format(directory)?;
        let report = |action: &'static str| {
            let (on_failure, directory) = (on_failure.clone(), directory.to_owned());
            move |error: &io::Error| on_failure(format!("cannot {action} {}: {error}", directory.display()))
        };
        let opened = Engine::open(directory, Limits::default(), Box::new(report("read")), Box::new(report("write to")));
        let (reader, engine) = match opened {
            Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("another process is using it"),
            opened => opened?,
        };
        let disk: &dyn Disk = &*reader;
        ensure!(
            disk.get(&Fact::Restoring.key()).is_none(),
            "a restore into it did not finish; empty it and restore again"
        );
        let stored_id = disk.read(&Fact::Id.key())?;
        let secret_key = load_key(&directory.join(KEY_FILE), stored_id.is_none())?;
        let id = crate::identity::id_of(&Ed25519::from_secret(&secret_key).public_key());
        ensure!(stored_id.is_none_or(|stored| id == stored), "its {KEY_FILE} is another node's");
        let clock = Clock::resume(disk.read(&clock_key())?);
        let (signals, signalled) = mpsc::channel();
        let wake = signals.clone();
        let journal = Arc::new(Journal::open(disk, Box::new(move || _ = wake.send(Signal::Write)))?);
        journal.append(|writes| writes.put(Fact::Id.key(), &id));
        let tap = tap::Socket::default();
        let writer = std::thread::Builder::new().name("writer".to_owned()).spawn({
            let (journal, clock, tap, report) = (journal.clone(), clock.clone(), tap.clone(), report("write to"));
            move || {
                if let Err(error) = drain(&journal, &clock, &tap, engine, &signalled) {
                    report(&error);
                }
            }
        })?;
        Ok(Store { id, journal, clock, secret_key, reader, tap, signals, writer: Mutex::new(Some(writer)) })
    }

    pub fn disk(&self) -> &(dyn Disk + Send + Sync) {
        &*self.reader
    }

    /// Returns once `position` is durable: never, if the disk fails first.
    pub async fn synced(&self, position: Position) {
        if position > self.journal.durable() {
            let (sender, synced) = oneshot::channel();
            self.journal.after(position, move || _ = sender.send(()));
            synced.await.expect("the journal keeps a follower until it has run, and outlives this call");
        }
    }

    /// Begins copying the writes whose keys it `wants`. `None` if another tap is open.
    pub fn tap(&self, wants: fn(&[u8]) -> bool) -> Option<Tap> {
        Tap::open(&self.tap, wants)
    }

    /// Writes what is queued, and ends the writer. It blocks.
    pub fn close(&self) {
        let _ = self.signals.send(Signal::Close);
        if let Some(writer) = self.writer.lock().take() {
            let _ = writer.join();
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let _ = self.signals.send(Signal::Close);
    }
}

/// After a failure nothing more is reported synced, so nothing that waits for a write is ever acknowledged.
fn drain(
    journal: &Journal,
    clock: &Clock,
    tap: &tap::Socket,
    mut engine: Engine,
    signals: &mpsc::Receiver<Signal>,
) -> io::Result<()> {
    let mut answered = 0;
    loop {
        let signal = signals.recv_timeout(Limits::default().age);
        if answered + journal.waiting() >= CROWD {
            linger(journal);
        }
        answered = journal.waiting();
        if let Some(mut batch) = journal.take() {
            batch.writes.put(clock_key(), &clock.reading());
            let mut copied = tap.lock();
            copied.iter_mut().for_each(|copied| copied.add(&batch.writes));
            engine.commit(&batch.writes)?;
            drop(copied);
            journal.synced(batch.upto);
        }
        match signal {
            Ok(Signal::Write) | Err(mpsc::RecvTimeoutError::Timeout) => engine.make_room()?,
            _ => return engine.close(),
        }
    }
}

/// Lets the threads that share this core take the requests that are ready. With a core to spare it returns at once.
fn linger(journal: &Journal) {
    let began = Instant::now();
    loop {
        let before = journal.waiting();
        std::thread::yield_now();
        if journal.waiting() == before || began.elapsed() >= MAX_LINGER {
            return;
        }
    }
}

fn check_format(directory: &Path) -> anyhow::Result<()> {
    let path = directory.join(FORMAT_FILE);
    match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound && !directory.join(DATABASE).exists() => {
            // The directory may be new too. One that this user cannot read was not made by it.
            for parent in directory.canonicalize()?.ancestors().skip(1) {
                let _ = File::open(parent).and_then(|parent| parent.sync_all());
            }
            Ok(write_private(&path, format!("{STORED_FORMAT}\n").as_bytes())?)
        }
        text => {
            let format: u32 = (text.ok().and_then(|text| text.trim().parse().ok()))
                .with_context(|| format!("{} does not give its format", path.display()))?;
            ensure!(
                format <= STORED_FORMAT,
                "it has format {format}, and this quotamesh reads up to format {STORED_FORMAT}; run a newer release"
            );
            Ok(())
        }
    }
}

/// An empty database always gets a new key, and so a new id: it must not pass for the node that it was.
fn load_key(path: &Path, is_new: bool) -> anyhow::Result<[u8; 32]> {
    let mut key = [0; 32];
    if is_new {
        getrandom::fill(&mut key)?;
        write_private(path, hex::encode(key).as_bytes())?;
    }
    let text = fs::read_to_string(path).with_context(|| format!("cannot read the node's key, {}", path.display()))?;
    // Kubernetes widens the mode of every file on a volume when it mounts it.
    if fs::metadata(path)?.permissions().mode() & 0o077 != 0 {
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    }
    ensure!(hex::decode_to_slice(text.trim(), &mut key).is_ok(), "{} is not a node's key", path.display());
    Ok(key)
}

/// Durably makes a file that only its owner can read; a crash leaves all of it or none.
pub fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    let unfinished = path.with_extension("new");
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
    file.write_all(contents)?;
    file.sync_all()?;
    fs::rename(unfinished, path)?;
    File::open(path.parent().expect("it is inside the data directory"))?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(directory: &Path) -> anyhow::Result<Store> {
        Store::open(directory, Arc::new(|failure| panic!("{failure}")))
    }

    fn complaint(directory: &Path) -> String {
        format!("{:#}", open(directory).err().expect("it must not open"))
    }

    #[tokio::test]
    async fn writes_the_key_and_the_clock_outlast_a_restart() {
        let directory = tempfile::tempdir().unwrap();
        let store = open(directory.path()).unwrap();
        let (key, before) = (store.secret_key, store.clock.now());
        store.synced(store.journal.append(|writes| writes.put_bytes(vec![7, 1], vec![2]))).await;
        assert!(complaint(directory.path()).contains("another process"));
        store.close();
        drop(store);

        let store = open(directory.path()).unwrap();
        assert_eq!((store.disk().get(&[7, 1]), store.secret_key), (Some(vec![2]), key));
        assert!(store.clock.now().time >= before.time);
        assert_eq!(fs::metadata(directory.path().join(KEY_FILE)).unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_lost_database_is_refused_beside_its_log_and_is_a_new_node_beside_the_old_key() {
        let directory = tempfile::tempdir().unwrap();
        let id_after_opening = || open(directory.path()).inspect(Store::close).unwrap().id;
        let first = id_after_opening();
        fs::remove_dir_all(directory.path().join(DATABASE)).unwrap();
        assert!(complaint(directory.path()).contains("its database is missing or damaged"));
        log::FILES.iter().for_each(|name| fs::remove_file(directory.path().join(name)).unwrap());
        assert_ne!(id_after_opening(), first);
    }

    #[test]
    fn a_newer_format_is_refused_before_anything_is_touched() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(FORMAT_FILE), "2\n").unwrap();
        assert!(complaint(directory.path()).contains("has format 2"));
        assert!(!directory.path().join(DATABASE).exists());
    }
}
