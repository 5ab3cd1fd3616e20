//! Where the meter's small records lie on the disk. Blocks and pages have spaces of their own.

use crate::disk::{Changes, Space};

/// The second byte of the meter's keys. The numbers are part of the stored format.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Shelf {
    /// What the [`Recorder`](super::Recorder) wrote and the log does not hold yet.
    Inbox = 0,
    Heads = 1,
    Manifest = 2,
    Decisions = 3,
}

impl Shelf {
    pub fn key(self, rest: &[u8]) -> Vec<u8> {
        Space::Meter.key(&[&[self as u8], rest])
    }
}

/// Whether a backup should leave a record out. The node goes on to move its inbox into its log, so a restored
/// copy that did the same would count those events twice.
pub fn is_left_out_of_backups(key: &[u8]) -> bool {
    key.starts_with(&[Space::Meter as u8, Shelf::Inbox as u8])
}

/// The writes of one step, encoded outside the journal's lock.
pub(super) type Staged = Changes;
