//! The limits file.

mod read;
#[cfg(test)]
mod tests;
mod write;

use serde::{Deserialize, Serialize};
pub(super) use write::limit_text;

use super::table::{FileError, read_file};
use crate::charter::{CatalogChange, Charter};
use crate::limit::Limit;

/// Room for about a quarter of a million overrides. The API takes more.
pub const MAX_FILE_BYTES: usize = 16 << 20;

/// Everything that a limits file declares.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LimitsFile {
    pub limits: Vec<Limit>,
    /// The resources that refuse a request which no limit matches, sorted.
    pub reject_unmatched: Vec<String>,
}

impl LimitsFile {
    pub fn parse(text: &str) -> Result<LimitsFile, FileError> {
        read_file(text, MAX_FILE_BYTES, &["limit", "resource"], read::file)
    }

    /// The active limits, by name. Overrides set through the API are not part of a file.
    pub fn active(charter: &Charter) -> LimitsFile {
        let limits = charter.live_limits().map(|active| Limit::clone(&active.limit)).collect();
        LimitsFile { limits, reject_unmatched: charter.reject_unmatched.clone() }.sorted()
    }

    /// The order of limits means nothing, so files are compared in this one.
    pub fn sorted(mut self) -> LimitsFile {
        self.limits.sort_by(|one, other| one.name.cmp(&other.name));
        self
    }

    /// Text that [`parse`](Self::parse) reads back as `self`. Defaults are left out.
    pub fn to_toml(&self) -> String {
        let resources = self.reject_unmatched.iter().map(|name| write::resource(name));
        resources
            .chain(self.limits.iter().map(|limit| limit_text(limit, &limit.overrides)))
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// The first version of a mesh's catalog.
    pub fn founding(self) -> CatalogChange {
        CatalogChange { put: self.limits, reject_unmatched: Some(self.reject_unmatched), ..CatalogChange::default() }
    }
}
