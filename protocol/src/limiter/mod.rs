//! The check path: the state of every key, which request threads reach without passing through the mesh.

pub(crate) mod book;
mod bucket;
pub(crate) mod check;
mod counter;
pub(crate) mod demand;
pub(crate) mod directory;
pub(crate) mod evict;
mod foresee;
mod inspect;
mod judge;
mod refusals;
pub(crate) mod reshape;
pub(crate) mod slot;
pub(crate) mod stored;
pub(crate) mod table;
pub(crate) mod terms;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use arc_swap::ArcSwap;
pub use bucket::Gift;
pub use foresee::{Outlook, Prospect};
pub use inspect::{Counts, Holding, LoanView};
use parking_lot::Mutex;
pub use refusals::RecentRefusal;
pub use slot::Account;

use self::check::{Attempt, Outcome};
use self::demand::{Inbox, OwnedRequest, Waiter};
use self::directory::Directory;
use crate::charter::Charter;
use crate::journal::{Journal, Position, Wake};
use crate::meter::Recorder;
use crate::request::{Decision, Invalid, Reply, Request};
use crate::{Now, Time};

/// Decides requests, from any number of threads. A [`Mesh`](crate::mesh::Mesh) owns it and keeps its shares.
pub struct Limiter {
    pub(crate) journal: Arc<Journal>,
    pub(crate) directory: ArcSwap<Directory>,
    pub(crate) charter: ArcSwap<Charter>,
    pub(crate) lease_until: AtomicU64,
    pub(crate) is_ready: AtomicBool,
    pub(crate) has_peers: AtomicBool,
    pub(crate) traded_keys: AtomicUsize,
    pub(crate) waiters: AtomicUsize,
    pub(crate) inbox: Mutex<Inbox>,
    pub(crate) wake: Wake,
    recorder: Recorder,
}

impl Limiter {
    pub(crate) fn new(journal: Arc<Journal>, charter: Arc<Charter>, wake: Wake, recorder: Recorder) -> Limiter {
        Limiter {
            journal,
            directory: ArcSwap::default(),
            charter: ArcSwap::new(charter),
            lease_until: 0.into(),
            is_ready: false.into(),
            has_peers: false.into(),
            traded_keys: 0.into(),
            waiters: 0.into(),
            inbox: Mutex::default(),
            wake,
            recorder,
        }
    }

    /// `Ok(Some)` is the answer. On `Ok(None)`, `later` has been called, and its [`Reply`] gets the
    /// answer after a sync or a transfer, from any thread.
    pub fn check(
        &self,
        now: Now,
        request: &Request<'_>,
        later: impl FnOnce() -> Reply,
    ) -> Result<Option<Decision>, Invalid> {
        match self.attempt(now, request, Attempt::First)? {
            Outcome::Decided(decision, None) => return Ok(Some(decision)),
            Outcome::Decided(decision, position) => self.answer(later(), decision, position),
            Outcome::Wait(lacking, patience) => {
                let waiter = Waiter {
                    request: OwnedRequest::of(request),
                    reply: later(),
                    arrived: now,
                    deadline: now.time + patience,
                    lacking,
                };
                self.waiters.fetch_add(1, Ordering::Relaxed);
                self.post(|inbox| inbox.waiters.push(waiter));
            }
        }
        Ok(None)
    }

    pub(crate) fn answer(&self, reply: Reply, decision: Decision, after: Option<Position>) {
        self.journal.after(after.unwrap_or(0), move || reply(Ok(decision)));
    }

    /// Whether the node holds its share and the catalog. Once true, it stays so.
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Acquire)
    }

    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    pub fn charter(&self) -> Arc<Charter> {
        self.charter.load_full()
    }

    pub(crate) fn has_lease(&self, now: Time) -> bool {
        now.0 < self.lease_until.load(Ordering::Acquire)
    }
}
