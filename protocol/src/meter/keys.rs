//! Where the meter's small records lie on the disk. Blocks and pages have spaces of their own.

use serde::Serialize;

use crate::codec;
use crate::disk::{Space, Write};
use crate::journal::{Journal, Position};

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
#[derive(Default)]
pub(super) struct Staged(pub Vec<Write>);

impl Staged {
    pub fn put<T: Serialize + ?Sized>(&mut self, key: Vec<u8>, value: &T) {
        self.put_bytes(key, codec::encode(value));
    }

    pub fn put_bytes(&mut self, key: Vec<u8>, value: Vec<u8>) {
        self.0.push(Write { key, value: Some(value) });
    }

    pub fn erase(&mut self, key: Vec<u8>) {
        self.0.push(Write { key, value: None });
    }

    /// Appends them all together, if there are any.
    pub fn commit(self, journal: &Journal) -> Option<Position> {
        (!self.0.is_empty()).then(|| {
            journal.append(|writes| {
                for Write { key, value } in self.0 {
                    match value {
                        Some(value) => writes.put_bytes(key, value),
                        None => writes.erase(key),
                    }
                }
            })
        })
    }
}
