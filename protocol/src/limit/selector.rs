//! A `when` table: which labels a limit or an override applies to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Key;

/// Every named label must be present and match one of its patterns.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Selector(pub BTreeMap<String, Vec<Pattern>>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pattern {
    Exactly(String),
    /// Text in which each `*` stands for any run of characters.
    Glob(String),
}

impl Pattern {
    pub fn parse(text: &str) -> Pattern {
        if text.contains('*') { Pattern::Glob(text.to_owned()) } else { Pattern::Exactly(text.to_owned()) }
    }

    pub fn matches(&self, value: &str) -> bool {
        let glob = match self {
            Pattern::Exactly(text) => return text == value,
            Pattern::Glob(glob) => glob,
        };
        let mut pieces = glob.split('*');
        let Some(rest) = pieces.next().and_then(|first| value.strip_prefix(first)) else { return false };
        let Some(last) = pieces.next_back() else { return rest.is_empty() };
        let Some(middle) = rest.strip_suffix(last) else { return false };
        pieces.try_fold(middle, |rest, piece| rest.find(piece).map(|at| &rest[at + piece.len()..])).is_some()
    }
}

impl Selector {
    /// For each named label, whether it is present and matches.
    pub(super) fn tests<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> impl Iterator<Item = bool> {
        self.0.iter().map(move |(name, patterns)| {
            label(name).is_some_and(|value| patterns.iter().any(|pattern| pattern.matches(value)))
        })
    }

    pub fn matches<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.tests(label).all(|passes| passes)
    }

    pub fn matches_key(&self, per: &[String], key: &Key) -> bool {
        self.matches(|name| key.value_of(per, name))
    }

    /// The one key that this selects, if it gives one exact value for every label of `per`.
    pub fn single_key(&self, per: &[String]) -> Option<Key> {
        let exact = |name| match self.0.get(name)?.as_slice() {
            [Pattern::Exactly(value)] => Some(value.as_str()),
            _ => None,
        };
        per.iter().map(exact).collect::<Option<Vec<_>>>().map(Key::of)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plainly(glob: &[u8], value: &[u8]) -> bool {
        match glob {
            [] => value.is_empty(),
            [b'*', rest @ ..] => (0..=value.len()).any(|skip| plainly(rest, &value[skip..])),
            [first, rest @ ..] => value.first() == Some(first) && plainly(rest, &value[1..]),
        }
    }

    #[test]
    fn patterns_agree_with_a_backtracking_matcher() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |letters: &[char]| -> String {
            (0..random.usize(0..6)).map(|_| letters[random.usize(..letters.len())]).collect()
        };
        for _ in 0..5_000 {
            let (glob, value) = (text(&['a', 'b', '*']), text(&['a', 'b']));
            assert_eq!(
                Pattern::parse(&glob).matches(&value),
                plainly(glob.as_bytes(), value.as_bytes()),
                "{glob} {value}"
            );
        }
    }
}
