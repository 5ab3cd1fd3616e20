//! The values of a limit's `per` labels, joined so that no two lists collide.

use std::fmt;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// UTF-8 never holds this byte, so it cannot occur inside a value.
const SEPARATOR: u8 = 0xff;

/// Names one counter of a limit. Up to 16 bytes need no allocation.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(SmallVec<[u8; 16]>);

impl Key {
    pub fn of<'a>(values: impl IntoIterator<Item = &'a str>) -> Key {
        let mut key = Key::default();
        for (position, value) in values.into_iter().enumerate() {
            key.push(position, value);
        }
        key
    }

    /// Adds the value of the `position`th label.
    #[inline]
    pub(crate) fn push(&mut self, position: usize, value: &str) {
        if position > 0 {
            self.0.push(SEPARATOR);
        }
        self.0.extend_from_slice(value.as_bytes());
    }

    pub fn from_bytes(bytes: &[u8]) -> Key {
        Key(SmallVec::from_slice(bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The value of the label `name`, if it is one of `per`.
    pub(crate) fn value_of(&self, per: &[String], name: &str) -> Option<&str> {
        self.values().nth(per.iter().position(|label| label == name)?)
    }

    /// The values in the order of `per`; one empty value for a limit without `per`.
    pub fn values(&self) -> impl Iterator<Item = &str> {
        self.0.split(|byte| *byte == SEPARATOR).map(|value| std::str::from_utf8(value).unwrap_or_default())
    }
}

/// The values with commas between them, for people; [`Key::values`] is unambiguous.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.values().collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.values()).finish()
    }
}
