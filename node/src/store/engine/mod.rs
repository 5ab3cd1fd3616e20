//! Commits go to the log. Checkpoints move the log into the database, on a thread of their own.
//!
//! A checkpoint need not be atomic: the database's mark moves only at its end, and replaying the log from the old mark
//! sets every key that the checkpoint may have touched.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use quotamesh_protocol::codec;
use quotamesh_protocol::disk::Changes;

use super::layer::{self, Layer};
use super::log::{Log, Mark};
use super::reader::{OnError, Reader};
use super::{DATABASE, database};

#[derive(Clone, Copy)]
pub struct Limits {
    /// A turn of the log ends at this size. Memory, the log's files and a replay each hold up to two turns.
    pub turn_bytes: usize,
    /// Or at this age, so that a quiet node holds little.
    pub age: Duration,
    /// A checkpoint flushes after this many keys or bytes, which bounds what sled serialises at once.
    pub slice_keys: usize,
    pub slice_bytes: usize,
    /// The database is reopened after a checkpoint, once it holds this much that it cannot evict.
    pub pinned_bytes: usize,
}

pub struct Engine {
    limits: Limits,
    log: Log,
    layer: Arc<Layer>,
    turn_began: Instant,
    reader: Arc<Reader>,
    checkpoints: mpsc::Sender<(Arc<Layer>, Mark, Next)>,
    reports: mpsc::Receiver<Progress>,
    progress: Progress,
    checkpointer: JoinHandle<()>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    /// The fraction of the checkpoint's keys that are in the database.
    Partial(f64),
    Done,
}

/// What follows a checkpoint.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Turn,
    Stop,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            turn_bytes: 64 << 20,
            age: Duration::from_secs(30),
            slice_keys: 8_192,
            slice_bytes: 4 << 20,
            pinned_bytes: 96 << 20,
        }
    }
}

/// Writes `batches` to the database, and then `mark`.
fn checkpoint(
    database: &mut database::Writer,
    (batches, mark): (&[Bytes], Mark),
    limits: Limits,
    mut report: impl FnMut(f64) -> io::Result<()>,
) -> io::Result<()> {
    let (changes, mut start, mut bytes) = (layer::latest(batches), 0, 0);
    for (end, (key, value)) in changes.iter().enumerate() {
        if end - start >= limits.slice_keys || bytes >= limits.slice_bytes {
            database.apply(&changes[start..end])?;
            database.flush()?;
            report(end as f64 / changes.len() as f64)?;
            (start, bytes) = (end, 0);
        }
        bytes += key.len() + value.map_or(0, <[u8]>::len);
    }
    database.apply(&changes[start..])?;
    database.set_mark(&codec::encode(&mark))?;
    database.flush()
}

/// Brings the database up to date with the log, which is made if the database is new.
fn recover(directory: &Path, database: database::Writer, limits: Limits) -> io::Result<(Log, database::Writer)> {
    let mark = match database.mark()? {
        Some(mark) => codec::decode(&mark).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?,
        None => Log::create(directory)?,
    };
    let (mut log, batches) = Log::open(directory, mark)?;
    let database = finish_checkpoint(database, (&batches, log.switch()), limits, |_| Ok(()))?;
    Ok((log, database))
}

fn finish_checkpoint(
    mut database: database::Writer,
    turn: (&[Bytes], Mark),
    limits: Limits,
    report: impl FnMut(f64) -> io::Result<()>,
) -> io::Result<database::Writer> {
    match checkpoint(&mut database, turn, limits, report) {
        Ok(()) => Ok(database),
        Err(error) => {
            database.abandon();
            Err(error)
        }
    }
}

/// Makes each checkpoint that falls `due`, until the engine has gone.
fn checkpoint_each(
    due: mpsc::Receiver<(Arc<Layer>, Mark, Next)>,
    mut database: database::Writer,
    (reader, limits): (&Reader, Limits),
    reports: &mpsc::Sender<Progress>,
) -> io::Result<()> {
    for (layer, mark, next) in due {
        database = finish_checkpoint(database, (&layer.batches(), mark), limits, |done| {
            let _ = reports.send(Progress::Partial(done));
            Ok(())
        })?;
        reader.layers.lock().pop();
        // The last reference, so that readers do not wait while it is freed.
        drop(layer);
        let _ = reports.send(Progress::Done);
        if next == Next::Turn {
            database = database.unpin(limits.pinned_bytes)?;
        }
    }
    Ok(())
}

fn checkpointer_failed<E>(_: E) -> io::Error {
    io::Error::other("a checkpoint has failed")
}

impl Engine {
    /// `on_write_failure` is told at once if a checkpoint fails. [`Engine::make_room`] then fails before the log
    /// is written over.
    pub fn open(
        directory: &Path,
        limits: Limits,
        on_read_failure: OnError,
        on_write_failure: OnError,
    ) -> io::Result<(Arc<Reader>, Engine)> {
        // The database's own lock is let go whenever it is reopened.
        let lock = File::open(directory)?;
        lock.try_lock()?;
        let (stored, database) = database::open(&directory.join(DATABASE))?;
        let (log, database) = recover(directory, database, limits)?;
        let layer = Arc::new(Layer::default());
        let layers = Mutex::new(vec![layer.clone()]);
        let reader = Arc::new(Reader { layers, database: stored, on_failure: on_read_failure });
        let ((checkpoints, due), (reporter, reports)) = (mpsc::channel(), mpsc::channel());
        let checkpointer = std::thread::Builder::new().name("checkpointer".to_owned()).spawn({
            let reader = reader.clone();
            move || {
                if let Err(error) = checkpoint_each(due, database, (&reader, limits), &reporter) {
                    on_write_failure(&error);
                }
                drop(lock);
            }
        })?;
        let (turn_began, progress) = (Instant::now(), Progress::Done);
        let engine = Engine {
            limits,
            log,
            layer,
            turn_began,
            reader: reader.clone(),
            checkpoints,
            reports,
            progress,
            checkpointer,
        };
        Ok((reader, engine))
    }

    /// Writes all or nothing, and returns once it would survive a loss of power. Only then do readers see it.
    pub fn commit(&mut self, changes: &Changes) -> io::Result<()> {
        self.log.append(changes.as_bytes())?;
        self.layer.push(Bytes::copy_from_slice(changes.as_bytes()));
        Ok(())
    }

    /// Called between commits. It starts a checkpoint if one is due, and waits if commits are outrunning the last.
    pub fn make_room(&mut self) -> io::Result<()> {
        // Room is given as the checkpoint advances, so a slow one holds commits up often and briefly, not once for long.
        let full = self.log.turn_bytes() as f64 / self.limits.turn_bytes as f64;
        self.await_checkpoint(|done| full < 0.5 + done / 2.0)?;
        let is_old = full > 0.0 && self.turn_began.elapsed() >= self.limits.age;
        if self.progress == Progress::Done && (full >= 1.0 || is_old) { self.end_turn(Next::Turn) } else { Ok(()) }
    }

    fn await_checkpoint(&mut self, is_enough: impl Fn(f64) -> bool) -> io::Result<()> {
        while let Progress::Partial(done) = self.progress {
            self.progress = match self.reports.try_recv() {
                Err(mpsc::TryRecvError::Empty) if is_enough(done) => break,
                Err(_) => self.reports.recv().map_err(checkpointer_failed)?,
                Ok(progress) => progress,
            };
        }
        Ok(())
    }

    fn end_turn(&mut self, next: Next) -> io::Result<()> {
        let ended = std::mem::take(&mut self.layer);
        self.reader.layers.lock().insert(0, self.layer.clone());
        (self.turn_began, self.progress) = (Instant::now(), Progress::Partial(0.0));
        self.checkpoints.send((ended, self.log.switch(), next)).map_err(checkpointer_failed)
    }

    /// Moves everything into the database, and empties the log.
    pub fn close(mut self) -> io::Result<()> {
        self.await_checkpoint(|_| false)?;
        self.end_turn(Next::Stop)?;
        self.await_checkpoint(|_| false)?;
        drop(self.checkpoints);
        self.checkpointer.join().map_err(checkpointer_failed)?;
        self.log.close()
    }
}

#[cfg(test)]
mod tests;
