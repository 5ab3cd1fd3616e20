//! The check path: the state of every key, which request threads reach without passing through the mesh.

mod arrears;
pub(crate) mod book;
mod bucket;
mod charge;
pub(crate) mod check;
mod counter;
pub(crate) mod demand;
pub(crate) mod directory;
pub(crate) mod evict;
mod foresee;
pub(crate) mod home;
mod index;
mod inspect;
mod judge;
pub(crate) mod owned;
mod refusals;
pub(crate) mod reshape;
pub(crate) mod slot;
mod slots;
pub(crate) mod stored;
pub(crate) mod submit;
pub(crate) mod table;
pub(crate) mod tally;
pub(crate) mod terms;
pub(crate) mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use arc_swap::ArcSwap;
pub use bucket::Gift;
pub use foresee::{Forecast, Outlook, Prospect};
pub use inspect::{Counts, Holding, Load, LoanView};
use parking_lot::Mutex;
pub use refusals::RecentRefusal;
pub use slot::Account;

use self::book::Book;
use self::demand::{Inbox, TENANT_BINS};
use self::directory::Directory;
use self::turns::Turns;
use crate::charter::Charter;
use crate::journal::{Journal, Wake};
use crate::meter::Recorder;
use crate::reservation::desk::Desk;
use crate::{LimitId, NodeId, Time};

/// Decides requests, from any number of threads. A [`Mesh`](crate::mesh::Mesh) owns it and keeps its shares.
pub struct Limiter {
    pub(crate) id: NodeId,
    pub(crate) journal: Arc<Journal>,
    pub(crate) directory: ArcSwap<Directory>,
    /// Every book, before the directory shows it to checks.
    pub(crate) books: ArcSwap<BTreeMap<LimitId, Arc<Book>>>,
    pub(crate) charter: ArcSwap<Charter>,
    pub(crate) lease_until: AtomicU64,
    pub(crate) is_ready: AtomicBool,
    pub(crate) has_peers: AtomicBool,
    pub(crate) traded_keys: AtomicUsize,
    traded_by_tenant: Box<[AtomicUsize; TENANT_BINS]>,
    /// Whether any peer is out of reach.
    pub(crate) is_cut_off: AtomicBool,
    pub(crate) turns: Mutex<Turns>,
    pub(crate) desk: Mutex<Desk>,
    pub(crate) inbox: Mutex<Inbox>,
    pub(crate) wake: Wake,
    recorder: Recorder,
}

impl Limiter {
    pub(crate) fn new(
        id: NodeId,
        journal: Arc<Journal>,
        charter: Arc<Charter>,
        wake: Wake,
        recorder: Recorder,
    ) -> Limiter {
        Limiter {
            id,
            journal,
            books: ArcSwap::default(),
            directory: ArcSwap::default(),
            charter: ArcSwap::new(charter),
            lease_until: 0.into(),
            is_ready: false.into(),
            has_peers: false.into(),
            traded_keys: 0.into(),
            traded_by_tenant: Box::new([const { AtomicUsize::new(0) }; TENANT_BINS]),
            is_cut_off: false.into(),
            turns: Mutex::default(),
            desk: Mutex::default(),
            inbox: Mutex::default(),
            wake,
            recorder,
        }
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
