//! What goes into this node's logs: the recorder's inbox, and posted events.

use std::collections::{BTreeSet, VecDeque};
use std::ops::ControlFlow;

use super::index::{Claim, Role, Section};
use super::keys::{Shelf, Staged};
use super::recorder::{Recorded, slot_key};
use super::{Audit, BadEvent, Config, Event, View};
use crate::codec;

/// Posted events that wait for their turn. Past it, a batch is refused.
const MAX_QUEUED_BYTES: usize = 32 << 20;

/// A batch that is on the disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ingested {
    pub stored: usize,
    /// Those that this node had already.
    pub duplicates: usize,
}

/// Why none of a batch was stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NotStored {
    Bad(Vec<BadEvent>),
    /// The disk is not keeping up.
    Busy,
}

pub(super) type Reply = Box<dyn FnOnce(Result<Ingested, NotStored>) + Send>;

#[derive(Default)]
pub(super) struct Intake {
    queue: VecDeque<(Vec<Event>, usize, Reply)>,
    queued_bytes: usize,
    /// Answers that wait for this step's sync.
    pub answers: Vec<(Reply, Ingested)>,
    /// The inbox is empty below this slot.
    pub sealed: u64,
}

/// Drops the events that are here already, or earlier in the step.
pub(super) struct Sieve<'a> {
    view: View<'a>,
    seen: BTreeSet<[u8; 16]>,
}

impl Config {
    /// An event may be ahead of the clock that first takes it, and is then taken again until it is too old.
    pub(super) fn until_ms(&self, written_ms: i64) -> i64 {
        written_ms.saturating_add(self.retention_ms).saturating_add(self.slack_ms() + 1)
    }
}

impl Intake {
    pub fn enqueue(&mut self, events: Vec<Event>, reply: Reply) {
        if self.queued_bytes > MAX_QUEUED_BYTES {
            return reply(Err(NotStored::Busy));
        }
        let bytes = events.iter().map(|event| size_of::<Event>() + event.size()).sum::<usize>() + size_of::<Event>();
        self.queued_bytes += bytes;
        self.queue.push_back((events, bytes, reply));
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// The new events of the first few batches. Those from before `floor_ms` may have been forgotten.
    pub fn take_posted(&mut self, view: View<'_>, floor_ms: i64) -> Vec<Event> {
        let (mut new, mut sieve, mut taken) = (Vec::new(), Sieve::new(view), 0);
        while let Some((events, bytes, reply)) = self.queue.pop_front_if(|_| taken < view.config.slice() * 2) {
            (self.queued_bytes, taken) = (self.queued_bytes - bytes, taken + events.len());
            let untimely = untimely(&view, floor_ms, &events);
            if !untimely.is_empty() {
                reply(Err(NotStored::Bad(untimely)));
                continue;
            }
            let (sent, before) = (events.len(), new.len());
            new.extend(events.into_iter().filter(|event| sieve.is_new(event)));
            let stored = new.len() - before;
            self.answers.push((reply, Ingested { stored, duplicates: sent - stored }));
        }
        new
    }

    /// Moves a slice of the inbox, below the slot `upto`, out of it. `sealed` is `upto` once it has all gone.
    pub fn take_recorded(&mut self, view: View<'_>, staged: &mut Staged, upto: u64) -> (Vec<Event>, Vec<Audit>) {
        let (mut events, mut audits, mut left) = (Vec::new(), Vec::new(), view.config.slice() * 2);
        let from = slot_key(std::mem::replace(&mut self.sealed, upto));
        view.disk.scan(&Shelf::Inbox.key(&[]), &from, &mut |key, value| {
            let slot = key.last_chunk().map_or(u64::MAX, |slot| u64::from_be_bytes(*slot));
            if slot >= upto || left == 0 {
                self.sealed = slot.min(upto);
                return ControlFlow::Break(());
            }
            match codec::decode(value) {
                Ok(Recorded::Event(event)) => events.push(event),
                Ok(Recorded::Audit(audit)) => audits.push(audit),
                // It stays where it is, and `reconcile` shows the ledger to be ahead of the log.
                Err(_) => return ControlFlow::Continue(()),
            }
            staged.erase(key);
            left -= 1;
            ControlFlow::Continue(())
        });
        audits.extend(first_overages(&view, &events));
        (events, audits)
    }
}

impl<'a> Sieve<'a> {
    pub fn new(view: View<'a>) -> Sieve<'a> {
        Sieve { view, seen: BTreeSet::new() }
    }

    pub fn is_new(&mut self, event: &Event) -> bool {
        let View { config, now, disk, index, .. } = self.view;
        let (written_ms, until_ms) = (now.wall_ms, config.until_ms(now.wall_ms));
        let at = Claim { role: Role::Posted, written_ms, writer: config.id, block: u64::MAX, position: 0, until_ms };
        let identities = event.identities();
        let is_new = !identities.iter().any(|(identity, _)| self.seen.contains(identity))
            && !index.is_contested(disk, &identities, at);
        self.seen.extend(identities.iter().filter(|_| is_new).map(|(identity, _)| identity));
        is_new
    }
}

fn untimely(view: &View<'_>, floor_ms: i64, events: &[Event]) -> Vec<BadEvent> {
    let oldest = view.now.wall_ms.saturating_sub(view.config.retention_ms).max(floor_ms);
    let newest = view.now.wall_ms.saturating_add(view.config.slack_ms());
    let text = |ms| jiff::Timestamp::from_millisecond(ms).unwrap_or_default();
    let bad = events.iter().enumerate().filter(|(_, event)| !(oldest..=newest).contains(&event.time_ms));
    bad.map(|(position, event)| BadEvent {
        position,
        field: "time".to_owned(),
        detail: match event.time_ms < oldest {
            true => format!("too old to de-duplicate: the oldest time that is taken is {}", text(oldest)),
            false => format!("too far in the future: the latest time that is taken is {}", text(newest)),
        },
    })
    .collect()
}

/// The audit trail gets the moment at which a key first goes past its limit at this node. The amount is in
/// each event, and the total is audited when the window closes.
fn first_overages(view: &View<'_>, events: &[Event]) -> Vec<Audit> {
    let (mut audits, mut seen) = (Vec::new(), BTreeSet::new());
    for (event, counter) in events.iter().flat_map(|event| event.counters.iter().map(move |counter| (event, counter))) {
        if counter.overage > 0
            && seen.insert(counter.id())
            && view.sum(&Section::Ledger.path().counter(&counter.id())).1 == 0
        {
            let actor = match view.charter.limits.get(&counter.limit).map(|active| &active.limit.over) {
                Some(crate::limit::Over::Bill { authorized_by, .. }) => authorized_by.clone(),
                _ => "meter".to_owned(),
            };
            audits.push(Audit {
                time_ms: event.time_ms,
                actor,
                action: "overage.begin".to_owned(),
                limit: Some(counter.name.to_string()),
                subject: Some(counter.key.to_string()),
                reason: Some(format!("admitted past the limit of {}", counter.included)),
                before: Some("overage 0".to_owned()),
                after: Some(format!("overage {}", counter.overage)),
            });
        }
    }
    audits
}
