//! All that a node keeps for one limit, in shards that request threads lock directly.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};

use super::arrears::Arrears;
use super::counter::Forgotten;
use super::refusals::Refusals;
use super::slot::Slot;
use super::table::{Hasher, Table};
use super::terms::Terms;
use crate::limit::{Quantity, Window};
use crate::request::Refusal;
use crate::{Key, LimitId, Time};

pub(crate) struct Book {
    pub id: LimitId,
    pub hasher: Hasher,
    pub shards: Box<[Padded]>,
    live_keys: AtomicU64,
    /// Requests let pass while a peer was out of reach, and when that may next raise an alert.
    pub waived_cut_off: AtomicU64,
    pub next_alert: AtomicU64,
    /// Locked last, and never with the journal held by the same thread.
    pub forgotten: Mutex<Forgotten>,
}

/// Keeps two shards' locks off one cache line.
#[repr(align(64))]
pub(crate) struct Padded(pub Mutex<Shard>);

pub(crate) struct Shard {
    /// Changed one shard at a time.
    pub terms: Arc<Terms>,
    /// A rate's slots may be behind the terms: reach them by [`Book::open`], [`Shard::slot`] or [`Shard::copy_at`].
    pub table: Table,
    pub arrears: Arrears,
    /// Set once the balances have been saved or erased: nothing more may be spent.
    pub closed: bool,
    /// A key was as good as new only from then on, whatever an older reading of the clock says.
    pub last_eviction: Time,
    pub allowed: u64,
    pub refused: u64,
    pub waived: u64,
    pub refusals: Refusals,
    /// The last window of the limit's own calendar that was worked out.
    window: Window,
}

impl Book {
    pub fn new(terms: Terms, shards: usize, hasher: Hasher) -> Book {
        let (id, terms) = (terms.active.id, Arc::new(terms));
        let count = if terms.active.limit.per.is_empty() { 1 } else { shards.next_power_of_two() };
        let shard = |_| {
            let table = Table::new(hasher.clone());
            Padded(Mutex::new(Shard {
                terms: terms.clone(),
                table,
                arrears: Arrears::default(),
                closed: false,
                last_eviction: Time::default(),
                allowed: 0,
                refused: 0,
                waived: 0,
                refusals: Refusals::default(),
                window: Window::default(),
            }))
        };
        Book {
            id,
            shards: (0..count).map(shard).collect(),
            hasher,
            live_keys: 0.into(),
            waived_cut_off: 0.into(),
            next_alert: 0.into(),
            forgotten: Mutex::default(),
        }
    }

    /// Uses bits that the table's own index does not.
    pub fn shard_of(&self, hash: u64) -> usize {
        (hash >> 40) as usize & (self.shards.len() - 1)
    }

    pub fn lock(&self, shard: usize) -> MutexGuard<'_, Shard> {
        self.shards[shard].0.lock()
    }

    pub fn each_shard(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.shards.iter().map(|shard| shard.0.lock())
    }

    pub fn terms(&self) -> Arc<Terms> {
        self.lock(0).terms.clone()
    }

    pub fn live_keys(&self) -> u64 {
        self.live_keys.load(Ordering::Relaxed)
    }

    pub fn insert(&self, shard: &mut Shard, slot: Slot) -> usize {
        self.live_keys.fetch_add(1, Ordering::Relaxed);
        shard.table.insert(Slot { era: shard.arrears.era, ..slot })
    }

    pub fn remove(&self, shard: &mut Shard, place: usize) -> Slot {
        self.live_keys.fetch_sub(1, Ordering::Relaxed);
        shard.table.remove(place)
    }

    /// The place of a key's slot, or `None` if it has none and one may be started.
    #[inline]
    pub fn locate(
        &self,
        shard: &Shard,
        hash: u64,
        key: &Key,
        window: u32,
        max_keys: u64,
    ) -> Result<Option<usize>, Refusal> {
        match shard.table.find(hash, key, window) {
            _ if shard.closed => Err(Refusal::ShareUnreachable),
            None if self.live_keys() >= max_keys => Err(Refusal::TooManyKeys),
            None if !shard.terms.is_rate() && self.forgotten.lock().contains(window) => Err(Refusal::ShareUnreachable),
            place => Ok(place),
        }
    }

    /// Finds a key's slot, or starts one if the limit has fewer than `max_keys`, and brings it up to `now`.
    #[inline]
    pub fn open(
        &self,
        shard: &mut Shard,
        hash: u64,
        key: &Key,
        window: u32,
        now: Time,
        max_keys: u64,
    ) -> Result<usize, Refusal> {
        let Some(place) = self.locate(shard, hash, key, window, max_keys)? else {
            return Ok(self.insert(shard, shard.terms.fresh(key.clone(), window, now.max(shard.last_eviction))));
        };
        let (slot, terms) = shard.slot(place);
        match terms.is_rate() {
            true => slot.refill(terms, now),
            false => slot.updated = slot.updated.max(now),
        }
        Ok(place)
    }

    /// Runs `act` on a key's slot, as [`open`](Self::open) gives it, however many keys there are.
    pub fn with_slot<T>(
        &self,
        key: &Key,
        window: u32,
        now: Time,
        act: impl FnOnce(&mut Slot, &Terms) -> T,
    ) -> Option<T> {
        let hash = self.hasher.hash(key);
        let shard = &mut *self.lock(self.shard_of(hash));
        let place = self.open(shard, hash, key, window, now, u64::MAX).ok()?;
        Some(act(&mut shard.table.slots[place], &shard.terms))
    }
}

impl Shard {
    /// A slot, under the shard's present terms.
    #[inline]
    pub fn slot(&mut self, place: usize) -> (&mut Slot, &Terms) {
        let slot = &mut self.table.slots[place];
        self.arrears.catch_up(slot);
        (slot, &self.terms)
    }

    /// A copy of the key's slot, or of the one that it would be given.
    pub fn copy_of(&self, hash: u64, key: &Key, window: u32, now: Time) -> Slot {
        let place = self.table.find(hash, key, window);
        place.map_or_else(|| self.terms.fresh(key.clone(), window, now), |place| self.copy_at(place))
    }

    pub fn copy_at(&self, place: usize) -> Slot {
        let mut slot = self.table.slots[place].clone();
        self.arrears.catch_up(&mut slot);
        slot
    }

    /// The window that a budget's key is in at `wall_ms`.
    #[inline]
    pub fn window_at(&mut self, key: &Key, wall_ms: i64) -> Option<Window> {
        let active = &self.terms.active;
        let Quantity::Budget { calendar: usual, .. } = &active.limit.quantity else { return None };
        match active.quantity_for(key) {
            Quantity::Budget { calendar, .. } if calendar != usual => return Some(calendar.window_at(wall_ms)),
            _ if (self.window.start_ms..self.window.end_ms).contains(&wall_ms) => {}
            _ => self.window = usual.window_at(wall_ms),
        }
        Some(self.window)
    }
}

/// A window's number as slots hold it. Numbers past either end share a counter, which serves less.
pub(crate) fn window_number(window: Option<Window>) -> u32 {
    window.map_or(0, |window| window.number.clamp(0, u32::MAX.into()) as u32)
}
