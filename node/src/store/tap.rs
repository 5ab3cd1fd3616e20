//! A copy of the writes that reach the disk while a backup is being read.

use std::sync::Arc;

use parking_lot::Mutex;
use quotamesh_protocol::disk::{Changes, Write};

/// Past this the backup fails, rather than the node.
const MAX_BYTES: usize = 512 << 20;

/// The writer holds this lock through each commit, so a tap opens and closes between batches.
pub(super) type Socket = Arc<Mutex<Option<Copied>>>;

pub(super) struct Copied {
    wants: fn(&[u8]) -> bool,
    writes: Vec<Write>,
    bytes: usize,
}

pub struct Tap(Socket);

impl Copied {
    pub fn add(&mut self, batch: &Changes) {
        for write in Changes::parse(batch.as_bytes()).filter(|(key, _)| (self.wants)(key)).map(Write::from) {
            self.bytes += size_of::<Write>() + write.key.len() + write.value.as_ref().map_or(0, Vec::len);
            if self.bytes > MAX_BYTES {
                return self.writes = Vec::new();
            }
            self.writes.push(write);
        }
    }
}

impl Tap {
    pub(super) fn open(socket: &Socket, wants: fn(&[u8]) -> bool) -> Option<Tap> {
        let mut copied = socket.lock();
        copied.is_none().then(|| {
            *copied = Some(Copied { wants, writes: Vec::new(), bytes: 0 });
            Tap(socket.clone())
        })
    }

    /// The writes since the tap was opened, unless there were too many.
    pub fn close(self) -> Option<Vec<Write>> {
        let mut copied = self.0.lock();
        copied.as_mut().filter(|copied| copied.bytes <= MAX_BYTES).map(|copied| std::mem::take(&mut copied.writes))
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        *self.0.lock() = None;
    }
}
