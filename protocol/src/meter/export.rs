//! Reading the raw events by cursor.

use super::log::{Stream, hex};
use super::{Cursor, Event, View};

/// Events in one page, past which it ends.
const MAX_PAGE_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Exported {
    /// Its place in its writer's log.
    pub record: String,
    pub node: String,
    pub written_ms: i64,
    /// Shared by the events of which only one counts.
    pub identity: Option<String>,
    pub event: Event,
}

impl View<'_> {
    /// Whole blocks after `cursor`, which it moves on, until there are `most` events; and whether there are more.
    pub fn export(&self, cursor: &mut Cursor, most: usize) -> (Vec<Exported>, bool) {
        let (mut exported, mut bytes) = (Vec::new(), 0);
        loop {
            // A block from each log in turn, so that a busy writer holds up no other.
            let behind: Vec<_> =
                self.logs.of_stream(Stream::Usage).filter(|(log, head)| cursor.of(*log) < head.blocks).collect();
            if behind.is_empty() || exported.len() >= most || bytes >= MAX_PAGE_BYTES {
                return (exported, !behind.is_empty());
            }
            for (log, _) in behind {
                let number = cursor.of(log);
                cursor.0.insert(log.writer, number + 1);
                let Some(block) = self.logs.read(self.disk, log, number) else { continue };
                bytes += block.events().iter().map(Event::size).sum::<usize>();
                exported.extend(block.events().iter().enumerate().map(|(position, event)| Exported {
                    record: format!("{}-{number}-{position}", log.writer),
                    node: self.name_of(log.writer),
                    written_ms: block.written_ms,
                    identity: event.identities().first().map(|(identity, _)| hex(identity)),
                    event: event.clone(),
                }));
            }
        }
    }
}
