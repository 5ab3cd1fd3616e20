//! Where the meter's records lie on the disk.

use crate::disk::Space;

/// The second byte of the meter's keys. The numbers are part of the stored format.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Shelf {
    /// What the [`Recorder`](super::Recorder) wrote and the log does not hold yet.
    Inbox = 0,
}

impl Shelf {
    pub fn key(self, rest: &[u8]) -> Vec<u8> {
        Space::Meter.key(&[&[self as u8], rest])
    }
}
