//! Narrows many selectors to the few that may match, at a cost that does not grow with their number.

use std::collections::BTreeMap;

use foldhash::fast::FixedState;
use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{Pattern, Selector};

/// Positions in the list that a [`Sieve`] was made from, in order.
pub(crate) type Candidates = SmallVec<[u32; 4]>;

/// Each selector is filed under the one of its labels whose fixed text the fewest others share.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Sieve {
    unconditional: Candidates,
    drawers: Vec<Drawer>,
}

/// The selectors that fix the same stretch of the same label, by the text that they fix it to.
#[derive(Clone, Debug, PartialEq)]
struct Drawer {
    label: String,
    stretch: Stretch,
    selectors: HashMap<Vec<u8>, Vec<u32>, FixedState>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stretch {
    Whole,
    FirstBytes(usize),
    LastBytes(usize),
}

/// Text that a label must have, in that stretch of it, to match one pattern.
type Clue<'a> = (&'a str, Stretch, &'a str);

impl Stretch {
    fn of(self, value: &[u8]) -> Option<&[u8]> {
        match self {
            Stretch::Whole => Some(value),
            Stretch::FirstBytes(count) => value.get(..count),
            Stretch::LastBytes(count) => value.get(value.len().checked_sub(count)?..),
        }
    }
}

fn clues<'a>(label: &'a str, pattern: &'a Pattern) -> Vec<Clue<'a>> {
    match pattern {
        Pattern::Exactly(text) => vec![(label, Stretch::Whole, text)],
        Pattern::Glob(glob) => {
            let [first, last] = [glob.split('*').next(), glob.rsplit('*').next()].map(Option::unwrap_or_default);
            vec![(label, Stretch::FirstBytes(first.len()), first), (label, Stretch::LastBytes(last.len()), last)]
        }
    }
}

impl Sieve {
    pub fn new<'a>(selectors: impl Iterator<Item = &'a Selector> + Clone) -> Sieve {
        let mut shared_by: BTreeMap<Clue<'_>, usize> = BTreeMap::new();
        for (label, patterns) in selectors.clone().flat_map(|selector| &selector.0) {
            let all = patterns.iter().flat_map(|pattern| clues(label, pattern));
            all.for_each(|clue| *shared_by.entry(clue).or_default() += 1);
        }
        // Empty text at one end lets every value through.
        let crowd = |clue: &Clue<'_>| if clue.2.is_empty() { usize::MAX } else { shared_by[clue] };
        let rarest = |(label, patterns): (&'a String, &'a Vec<Pattern>)| -> Vec<Clue<'a>> {
            patterns.iter().filter_map(|pattern| clues(label, pattern).into_iter().min_by_key(crowd)).collect()
        };
        let (mut unconditional, mut drawers) = (Candidates::new(), BTreeMap::<_, HashMap<_, Vec<u32>, _>>::new());
        for (position, selector) in (0..).zip(selectors) {
            let chosen = selector.0.iter().map(rarest).min_by_key(|clues| clues.iter().map(crowd).max());
            unconditional.extend(chosen.is_none().then_some(position));
            for (label, stretch, text) in chosen.into_iter().flatten() {
                drawers.entry((label, stretch)).or_default().entry(text.into()).or_default().push(position);
            }
        }
        let drawer = |((label, stretch), selectors): ((&str, _), _)| Drawer { label: label.into(), stretch, selectors };
        Sieve { unconditional, drawers: drawers.into_iter().map(drawer).collect() }
    }

    /// Every selector that matches is among these, and some that do not may be. `found` is empty space to use.
    #[inline]
    pub fn candidates<'a, 'b>(
        &'b self,
        label: impl Fn(&str) -> Option<&'a str>,
        found: &'b mut Candidates,
    ) -> &'b [u32] {
        if self.drawers.is_empty() {
            return &self.unconditional;
        }
        found.extend_from_slice(&self.unconditional);
        for drawer in &self.drawers {
            let text = label(&drawer.label).and_then(|value| drawer.stretch.of(value.as_bytes()));
            found.extend_from_slice(text.and_then(|text| drawer.selectors.get(text)).map_or(&[], Vec::as_slice));
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(random: &mut fastrand::Rng, letters: &[char]) -> String {
        (0..random.usize(..4)).map(|_| letters[random.usize(..letters.len())]).collect()
    }

    #[test]
    fn a_sieve_finds_what_trying_every_selector_finds() {
        let random = &mut fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let mut selectors = vec![Selector::default(); 12];
            for (selector, name) in (0..20).map(|_| (random.usize(..12), random.usize(..2))).collect::<Vec<_>>() {
                let patterns = selectors[selector].0.entry(["x", "y"][name].to_owned()).or_default();
                patterns.push(Pattern::parse(&text(random, &['a', 'é', '*'])));
            }
            let sieve = Sieve::new(selectors.iter());
            for _ in 0..30 {
                let [x, y] = [(); 2].map(|()| Some(text(random, &['a', 'é'])).filter(|_| random.u8(..8) > 0));
                let label = |name: &str| if name == "x" { x.as_deref() } else { y.as_deref() };
                let matches = |position: &u32| selectors[*position as usize].matches(label);
                let sieved: Vec<u32> =
                    sieve.candidates(label, &mut Candidates::new()).iter().copied().filter(matches).collect();
                assert_eq!(sieved, (0..12).filter(matches).collect::<Vec<_>>(), "{selectors:?} {x:?} {y:?}");
            }
        }
    }

    #[test]
    fn a_label_or_an_end_that_all_share_is_not_what_they_are_filed_under() {
        for glob in ["/api/N/*", "/api/*/N"] {
            let selector = |number: u32| {
                let when = [("method", "GET".to_owned()), ("path", glob.replace('N', &number.to_string()))];
                Selector(when.map(|(label, text)| (label.to_owned(), vec![Pattern::parse(&text)])).into())
            };
            let sieve = Sieve::new((0..1_000).map(selector).collect::<Vec<_>>().iter());
            assert_eq!(
                sieve
                    .candidates(|name| Some(if name == "path" { "/api/77/77" } else { "GET" }), &mut Candidates::new()),
                [77]
            );
        }
    }
}
