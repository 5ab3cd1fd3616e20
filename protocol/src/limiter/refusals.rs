//! The keys that a shard has refused lately. Noting one takes no lock but the shard's own, which the
//! check holds already, and allocates only at a shard's first refusal.

use std::cmp::Reverse;

use super::Limiter;
use crate::request::Refusal;
use crate::{Key, LimitId, Span, Time};

/// Keys that one shard remembers.
const PLACES: usize = 4;
/// Of a longer key only the start is kept, for display; its hash still tells it from others.
const KEPT_KEY_BYTES: usize = 96;
/// A key that has not been refused for this long gives up its place first, and its count starts again.
const RUN_GAP: Span = Span::from_secs(60);
/// How long a refusal is reported for.
const REFUSALS_KEPT_FOR: Span = Span::from_secs(15 * 60);

/// A run of refusals of one key, for one reason, at this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecentRefusal {
    pub key: Key,
    /// `key` is only the start of the real one.
    pub is_cut: bool,
    pub reason: Refusal,
    pub count: u64,
    pub first: Time,
    pub last: Time,
}

#[derive(Default)]
pub(crate) struct Refusals(Vec<Run>);

struct Run {
    hash: u64,
    reason: Refusal,
    count: u64,
    first: Time,
    last: Time,
    key_length: usize,
    key: [u8; KEPT_KEY_BYTES],
}

impl Run {
    fn new(hash: u64, key: &[u8], reason: Refusal, now: Time) -> Run {
        let mut run =
            Run { hash, reason, count: 1, first: now, last: now, key_length: key.len(), key: [0; KEPT_KEY_BYTES] };
        let kept = key.len().min(KEPT_KEY_BYTES);
        run.key[..kept].copy_from_slice(&key[..kept]);
        run
    }

    fn is_going_on(&self, now: Time) -> bool {
        now - self.last <= RUN_GAP
    }

    fn view(&self) -> RecentRefusal {
        let is_cut = self.key_length > KEPT_KEY_BYTES;
        let mut kept = &self.key[..self.key_length.min(KEPT_KEY_BYTES)];
        if is_cut {
            // The cut may have split a character.
            kept = &kept[..kept.iter().rposition(|byte| byte & 0xc0 != 0x80).unwrap_or(0)];
        }
        let Run { reason, count, first, last, .. } = *self;
        RecentRefusal { key: Key::from_bytes(kept), is_cut, reason, count, first, last }
    }
}

impl Refusals {
    pub fn note(&mut self, hash: u64, key: &Key, reason: Refusal, now: Time) {
        let runs = &mut self.0;
        let same = runs.iter().position(|run| run.hash == hash && run.reason == reason);
        if let Some(run) = same.map(|place| &mut runs[place]).filter(|run| run.is_going_on(now)) {
            (run.count, run.last) = (run.count + 1, run.last.max(now));
            return;
        }
        // Keys that are refused once each, however many, then push out only one another.
        let worth = |run: &Run| (if run.is_going_on(now) { run.count } else { 0 }, run.last);
        let least = || (0..runs.len()).min_by_key(|place| worth(&runs[*place])).filter(|_| runs.len() == PLACES);
        let run = Run::new(hash, key.as_bytes(), reason, now);
        match same.or_else(least) {
            Some(place) => runs[place] = run,
            None => runs.push(run),
        }
    }

    /// Those of the key with this hash, or of every key.
    pub fn recent(&self, hash: Option<u64>, now: Time) -> impl Iterator<Item = RecentRefusal> {
        let is_wanted =
            move |run: &&Run| hash.is_none_or(|hash| hash == run.hash) && now - run.last <= REFUSALS_KEPT_FOR;
        self.0.iter().filter(is_wanted).map(Run::view)
    }
}

impl Limiter {
    /// Up to `most` of a limit's recent refusals: runs that are going on first, and of those the longest.
    pub fn recent_refusals(&self, now: Time, limit: LimitId, most: usize) -> Vec<RecentRefusal> {
        let mut found = Vec::new();
        if let Some(book) = self.directory.load().books.get(&limit) {
            book.each_shard().for_each(|shard| found.extend(shard.refusals.recent(None, now)));
        }
        found.sort_by_key(|run| (now - run.last > RUN_GAP, Reverse(run.count), Reverse(run.last)));
        found.truncate(most);
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(refusals: &Refusals, hash: u64, now: Time) -> Vec<u64> {
        refusals.recent(Some(hash), now).map(|run| run.count).collect()
    }

    #[test]
    fn a_flood_of_other_keys_neither_grows_the_table_nor_hides_a_key_that_is_refused_again_and_again() {
        let (mut refusals, acme) = (Refusals::default(), Key::of(["acme"]));
        (0..2).for_each(|_| refusals.note(0, &acme, Refusal::OverLimit, Time(0)));
        for other in 1..100_000 {
            refusals.note(other, &Key::of([other.to_string().as_str()]), Refusal::TooManyKeys, Time(other));
        }
        assert_eq!(refusals.0.capacity(), PLACES);
        assert_eq!(counts(&refusals, 0, Time(100_000)), [2]);
        assert_eq!(counts(&refusals, 99_999, Time(100_000)), [1]);
    }

    #[test]
    fn a_run_starts_again_after_a_pause_and_is_forgotten_in_the_end() {
        let (mut refusals, key) = (Refusals::default(), Key::default());
        let later = Time(1) + RUN_GAP;
        [Time(0), Time(0), later].into_iter().for_each(|now| refusals.note(7, &key, Refusal::OverLimit, now));
        assert_eq!(counts(&refusals, 7, later), [1]);
        assert!(counts(&refusals, 7, later + REFUSALS_KEPT_FOR + Span(1)).is_empty());
    }

    #[test]
    fn a_long_key_is_cut_between_characters() {
        let key = Key::of(["a", "€".repeat(1_000).as_str()]);
        let shown = Run::new(1, key.as_bytes(), Refusal::OverLimit, Time(0)).view();
        assert_eq!((shown.is_cut, shown.key), (true, Key::of(["a", "€".repeat(31).as_str()])));
    }
}
