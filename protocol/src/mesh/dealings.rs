//! The keys that are being traded: what the mesh remembers of each, and when it looks again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::message::KeyStanding;
use crate::limiter::slot::Slot;
use crate::limiter::terms::Terms;
use crate::limiter::{Account, Gift};
use crate::units::Tokens;
use crate::{NodeId, Span, Time};

/// However busy a key is, checks and reports have it looked at no more often than this.
const LEAST_INTERVAL: Span = Span::from_millis(15);

/// A node gives or reports on one key once in this long, and may save up a few turns. Nodes whose views
/// disagree can then pass a share to and fro no faster, however short their link and however many requests wait.
const TURN: Span = Span::from_millis(25);
const SAVED_TURNS: u64 = 8;

/// Among many keys, looks and what they send go in batches: a wake-up and a packet cost more than a look.
const REST_FOR_EACH_KEY: Span = Span(16);
const LONGEST_REST: Span = Span::from_millis(8);
const SHORTEST_REST: Span = Span::from_millis(1);

#[derive(Debug, Default)]
pub(super) struct Dealing {
    due: Option<Time>,
    pub stepped: Option<Time>,
    /// Tokens asked for each second, smoothed.
    pub demand: f64,
    pub last_asked: Option<Time>,
    pub last_refused: Option<Time>,
    /// When anyone last had demand for the key, or its capacity last moved.
    pub last_busy: Time,
    pub last_moved: Time,
    pub last_given: Option<Time>,
    pub refusal: Option<StandingRefusal>,
    /// The last report sent.
    pub told: Option<(Time, KeyStanding)>,
    pub reply_to: Vec<NodeId>,
    /// When peers were last asked to renew their reports of a stock.
    pub last_inquiry: Option<Time>,
    /// When the turns taken so far will have been paid for.
    turns_until: Time,
    pub views: Vec<View>,
    /// In order of arrival; some may have been answered since.
    pub waiters: VecDeque<u64>,
}

/// A refused request, which keeps its claim until a little after it was told to come back.
#[derive(Clone, Copy, Debug)]
pub(super) struct StandingRefusal {
    pub need: Tokens,
    pub since_ms: i64,
    pub until: Time,
}

/// A peer's last report.
#[derive(Debug)]
pub(super) struct View {
    pub peer: NodeId,
    pub standing: KeyStanding,
    pub restored: Tokens,
    /// The peer's run, and the number of the exchange.
    pub order: (u64, u64),
    pub heard: Time,
    /// What was sent to it that the report does not show, by number in the lane.
    pub on_the_way: Vec<(u64, Gift)>,
}

#[derive(Debug, Default)]
pub(super) struct Dealings {
    by_account: BTreeMap<Account, Box<Dealing>>,
    agenda: BTreeSet<(Time, Account)>,
    resting_until: Option<Time>,
}

impl Dealing {
    pub fn wait_for_turn(&self, now: Time) -> Span {
        self.turns_until - (now + TURN.scaled(SAVED_TURNS, 1))
    }

    pub fn take_turn(&mut self, now: Time) {
        self.turns_until = self.turns_until.max(now) + TURN;
    }

    /// The write-off that peers know to have been recovered, and this node does not.
    pub fn restored_elsewhere(&self, slot: &Slot, terms: &Terms) -> Tokens {
        let Some(most) = self.views.iter().map(|view| view.restored).max() else { return Tokens::ZERO };
        let written_off = Tokens::whole(terms.active.ceiling(&slot.key)) - slot.stock(terms);
        (most - restored(slot)).min(written_off).max(Tokens::ZERO)
    }
}

pub(super) fn restored(slot: &Slot) -> Tokens {
    slot.tally().map_or(Tokens::ZERO, |tally| tally.restored)
}

impl Dealings {
    pub fn accounts(&self) -> impl Iterator<Item = &Account> {
        self.by_account.keys()
    }

    pub fn get(&self, account: &Account) -> Option<&Dealing> {
        self.by_account.get(account).map(Box::as_ref)
    }

    /// Has the key looked at by `at`, starting a dealing if there is none.
    pub fn wake(&mut self, account: Account, at: Time) -> &mut Dealing {
        let dealing = self.by_account.entry(account.clone()).or_default();
        if dealing.due.is_none_or(|due| at < due) {
            if let Some(due) = dealing.due.replace(at) {
                self.agenda.remove(&(due, account.clone()));
            }
            self.agenda.insert((at, account));
        }
        dealing
    }

    /// As [`wake`](Self::wake), but no sooner than `LEAST_INTERVAL` after the last look.
    pub fn wake_soon(&mut self, account: Account, now: Time) -> &mut Dealing {
        let stepped = self.get(&account).and_then(|dealing| dealing.stepped);
        self.wake(account, stepped.map_or(now, |stepped| now.max(stepped + LEAST_INTERVAL)))
    }

    pub fn wake_all(&mut self, at: Time) {
        let due = |(account, dealing): (&Account, &mut Box<Dealing>)| {
            (*dealing.due.insert(dealing.due.map_or(at, |due| due.min(at))), account.clone())
        };
        self.agenda = self.by_account.iter_mut().map(due).collect();
    }

    /// Forgets what was said of a key whose terms have changed, so that no refusal outlives its cause.
    pub fn start_afresh(&mut self, account: Account, at: Time) {
        let dealing = self.wake(account, at);
        dealing.views.clear();
        (dealing.told, dealing.refusal) = (None, None);
    }

    /// Removes the dealing that is most overdue; [`put_back`](Self::put_back) resumes it.
    pub fn take_due(&mut self, now: Time) -> Option<(Account, Box<Dealing>)> {
        self.deadline().filter(|due| *due <= now)?;
        self.by_account.remove_entry(&self.agenda.pop_first()?.1)
    }

    pub fn put_back(&mut self, account: Account, mut dealing: Box<Dealing>, mut due: Time) {
        if let Some(Dealing { due: Some(woken), waiters, .. }) = self.by_account.remove(&account).map(|woken| *woken) {
            self.agenda.remove(&(woken, account.clone()));
            due = due.min(woken);
            dealing.waiters.extend(waiters);
        }
        dealing.due = Some(due);
        self.agenda.insert((due, account.clone()));
        self.by_account.insert(account, dealing);
    }

    pub fn rest(&mut self, now: Time) {
        let rest = REST_FOR_EACH_KEY.scaled(self.by_account.len() as u64, 1).min(LONGEST_REST);
        self.resting_until = (rest >= SHORTEST_REST).then_some(now + rest);
    }

    pub fn is_resting(&mut self, now: Time) -> bool {
        self.resting_until.take_if(|until| *until <= now);
        self.resting_until.is_some()
    }

    /// A rest always ends in a poll, which takes what checks have posted meanwhile.
    pub fn deadline(&self) -> Option<Time> {
        self.resting_until.or(self.agenda.first().map(|(due, _)| *due))
    }
}
