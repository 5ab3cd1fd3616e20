//! The thread that owns the protocol's `Mesh`: it feeds it inputs, and acts on its outputs.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::{Condvar, Mutex};
use quotamesh_protocol::charter::{Charter, Entry};
use quotamesh_protocol::limiter::Limiter;
use quotamesh_protocol::mesh::{self, Mesh, Message, Output};
use quotamesh_protocol::signing::Ed25519;
use quotamesh_protocol::{Epoch, NodeId, Now, codec};
use tokio::sync::{mpsc, oneshot, watch};

use crate::life::Life;
use crate::store::Store;
use crate::transport::{Peers, Service};

/// Enough that request threads seldom meet on one lock.
const SHARDS: usize = 256;
/// Peers' messages are dropped while this many bytes of them wait; the protocol repeats what matters.
const MAX_QUEUED_BYTES: usize = 256 << 20;
/// What a queued message costs besides its own bytes.
const MESSAGE_OVERHEAD: usize = 512;
/// Jobs between two polls, so that a flood of messages cannot delay a deadline.
const JOBS_IN_A_TURN: usize = 64;
/// Orders that consensus has yet to take. The protocol asks again for any that are dropped.
const MAX_ORDERS: usize = 1_024;

type Job = Box<dyn FnOnce(&mut Mesh, Now) + Send>;

/// What the mesh asks of consensus.
pub enum Order {
    Propose(Box<Entry>),
    Confirm { round: u64, epoch: Epoch },
}

/// The way to the mesh's thread, from any other.
#[derive(Clone)]
pub struct Driver {
    inbox: Arc<Inbox>,
    pub limiter: Arc<Limiter>,
    pub charter: watch::Receiver<Arc<Charter>>,
    stopped: watch::Receiver<bool>,
}

/// The mesh, before its thread starts.
pub struct Engine {
    mesh: Mesh,
    store: Arc<Store>,
    inbox: Arc<Inbox>,
    charter: watch::Sender<Arc<Charter>>,
    stopped: watch::Sender<bool>,
}

#[derive(Default)]
struct Inbox {
    queue: Mutex<Queue>,
    signal: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<(Job, usize)>,
    bytes: usize,
    woken: bool,
    closed: bool,
}

impl Inbox {
    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        change(&mut queue);
        queue.woken = true;
        self.signal.notify_one();
    }

    /// `bytes` is 0 for the node's own jobs, which are never dropped while it runs.
    fn push(&self, job: Job, bytes: usize) {
        self.change(|queue| {
            if !queue.closed && (bytes == 0 || queue.bytes < MAX_QUEUED_BYTES) {
                queue.bytes += bytes;
                queue.jobs.push_back((job, bytes));
            }
        });
    }

    fn close(&self) {
        let mut abandoned = VecDeque::new();
        self.change(|queue| (queue.closed, abandoned) = (true, std::mem::take(&mut queue.jobs)));
    }
}

impl Driver {
    pub fn open(store: &Arc<Store>) -> anyhow::Result<(Driver, Engine)> {
        let inbox = Arc::new(Inbox::default());
        let to_wake = inbox.clone();
        let config = mesh::Config {
            id: store.id,
            signer: Box::new(Ed25519::from_secret(&store.secret_key)),
            shards: SHARDS,
            seed: crate::crypto::random(),
            wake: Box::new(move || to_wake.change(|_| {})),
        };
        let mesh = Mesh::open(config, store.disk(), store.journal.clone(), store.clock.now())?;
        let (charter, stopped) = (watch::Sender::new(mesh.charter().clone()), watch::Sender::new(false));
        let driver = Driver {
            inbox: inbox.clone(),
            limiter: mesh.limiter().clone(),
            charter: charter.subscribe(),
            stopped: stopped.subscribe(),
        };
        Ok((driver, Engine { mesh, store: store.clone(), inbox, charter, stopped }))
    }

    /// Jobs run in the order in which they were given.
    pub fn tell(&self, job: impl FnOnce(&mut Mesh, Now) + Send + 'static) {
        self.inbox.push(Box::new(job), 0);
    }

    /// `None` once the mesh's thread has ended.
    pub async fn ask<T: Send + 'static>(&self, job: impl FnOnce(&mut Mesh, Now) -> T + Send + 'static) -> Option<T> {
        let (sender, answer) = oneshot::channel();
        self.tell(move |mesh, now| _ = sender.send(job(mesh, now)));
        answer.await.ok()
    }

    pub fn hear(&self, peers: &Peers) {
        let driver = self.clone();
        peers.serve(Service::Mesh, move |from, bytes| {
            driver.deliver(from, &bytes);
            std::future::ready(None)
        });
    }

    fn deliver(&self, from: NodeId, bytes: &[u8]) {
        match codec::decode::<Message>(bytes) {
            Ok(message) => {
                let job = move |mesh: &mut Mesh, now| mesh.handle_message(now, from, message);
                self.inbox.push(Box::new(job), bytes.len() + MESSAGE_OVERHEAD);
            }
            Err(error) => tracing::debug!(%from, "dropped a message: {error}"),
        }
    }

    /// Returns once loans are settled and balances saved.
    pub async fn stop_cleanly(&self) {
        self.tell(|mesh, now| mesh.stop(now));
        let _ = self.stopped.clone().wait_for(|stopped| *stopped).await;
    }

    /// Ends the thread after the job that it is running.
    pub fn close(&self) {
        self.inbox.close();
    }
}

impl Engine {
    pub fn start(self, peers: Arc<Peers>, life: Life) -> std::io::Result<(JoinHandle<()>, mpsc::Receiver<Order>)> {
        let (sender, orders) = mpsc::channel(MAX_ORDERS);
        let thread = std::thread::Builder::new().name("mesh".to_owned()).spawn(move || {
            let inbox = self.inbox.clone();
            let run = std::panic::AssertUnwindSafe(|| self.run(&peers, &sender));
            let outcome = std::panic::catch_unwind(run).unwrap_or_else(|_| Err("the mesh broke an invariant".into()));
            inbox.close();
            outcome.unwrap_or_else(|reason| life.fail(reason));
        })?;
        Ok((thread, orders))
    }

    fn run(mut self, peers: &Peers, orders: &mpsc::Sender<Order>) -> Result<(), String> {
        loop {
            self.mesh.measure_links(|peer| peers.room_toward(peer));
            for output in self.mesh.poll(self.store.clock.now()) {
                match output {
                    Output::Send { to, message } => peers.post(to, codec::encode(&message)),
                    Output::Propose(entry) => _ = orders.try_send(Order::Propose(Box::new(entry))),
                    Output::Confirm { round, epoch } => _ = orders.try_send(Order::Confirm { round, epoch }),
                    Output::Halt(reason) => return Err(reason),
                    Output::Stopped => _ = self.stopped.send_replace(true),
                }
            }
            let Some(jobs) = self.next_jobs() else { return Ok(()) };
            for job in jobs {
                job(&mut self.mesh, self.store.clock.now());
                if !Arc::ptr_eq(&self.charter.borrow(), self.mesh.charter()) {
                    self.charter.send_replace(self.mesh.charter().clone());
                }
            }
        }
    }

    /// Sleeps until there is a job, a wake-up or the mesh's deadline.
    fn next_jobs(&self) -> Option<Vec<Job>> {
        let deadline = self.mesh.deadline();
        let mut queue = self.inbox.queue.lock();
        if !queue.woken && queue.jobs.is_empty() {
            match deadline {
                Some(at) => _ = self.inbox.signal.wait_for(&mut queue, (at - self.store.clock.now().time).into()),
                None => self.inbox.signal.wait(&mut queue),
            }
        }
        queue.woken = false;
        let count = queue.jobs.len().min(JOBS_IN_A_TURN);
        let (jobs, bytes): (Vec<Job>, Vec<usize>) = queue.jobs.drain(..count).unzip();
        queue.bytes -= bytes.iter().sum::<usize>();
        (!queue.closed).then_some(jobs)
    }
}
