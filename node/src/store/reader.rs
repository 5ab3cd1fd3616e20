//! Reading what has been synced: the layers that the log holds, over the database.

use std::io;
use std::iter::Peekable;
use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;
use quotamesh_protocol::disk::{Change, Disk, Visitor};

use super::database::{self, Stored, TREES, tree_of};
use super::layer::{Entry, Layer};

pub type OnError = Box<dyn Fn(&io::Error) + Send + Sync>;

pub struct Reader {
    /// Newest first. One leaves only once the database holds all of it, so a read must take these first.
    pub layers: Mutex<Vec<Arc<Layer>>>,
    pub database: database::Reader,
    pub on_failure: OnError,
}

enum Found {
    Logged(Entry),
    Stored(Stored, Stored),
}

type Source<'a> = Peekable<Box<dyn Iterator<Item = Found> + 'a>>;

impl Found {
    fn change(&self) -> Change<'_> {
        match self {
            Found::Logged(entry) => (entry.key(), entry.value()),
            Found::Stored(key, value) => (key, Some(value)),
        }
    }
}

fn source<'a>(found: impl Iterator<Item = Found> + 'a) -> Source<'a> {
    (Box::new(found) as Box<dyn Iterator<Item = Found>>).peekable()
}

/// The lowest key that any source has, from the first source that has it.
fn take_lowest(sources: &mut [Source<'_>]) -> Option<Found> {
    let keys = sources.iter_mut().enumerate().filter_map(|(place, source)| Some((source.peek()?.change().0, place)));
    let (_, place) = keys.min()?;
    let lowest = sources[place].next()?;
    for older in &mut sources[place + 1..] {
        older.next_if(|found| found.change().0 == lowest.change().0);
    }
    Some(lowest)
}

impl Reader {
    fn must<T>(&self, read: io::Result<T>) -> T {
        read.inspect_err(&self.on_failure).unwrap_or_else(|error| panic!("cannot read the data directory: {error}"))
    }
}

impl Disk for Reader {
    fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        let layers = self.layers.lock().clone();
        match layers.iter().find_map(|layer| layer.get(key)) {
            Some(entry) => entry.value().map(<[u8]>::to_vec),
            None => self.must(self.database.get(key)).map(|value| value.to_vec()),
        }
    }

    /// Each key is seen as it was at some moment of the scan. No lock is held during a visit.
    fn scan(&self, prefix: &[u8], from: &[u8], visit: &mut Visitor<'_>) {
        let (start, layers) = (prefix.max(from), self.layers.lock().clone());
        for tree in tree_of(start)..=if prefix.is_empty() { TREES - 1 } else { tree_of(prefix) } {
            let logged = layers.iter().map(|layer| source(layer.entries(tree, start).map(Found::Logged)));
            let stored = self.database.records(tree, start).map(|record| self.must(record));
            let mut sources: Vec<_> =
                logged.chain([source(stored.map(|(key, value)| Found::Stored(key, value)))]).collect();
            while let Some(found) = take_lowest(&mut sources) {
                let (key, value) = found.change();
                if !key.starts_with(prefix) || value.is_some_and(|value| visit(key, value) == ControlFlow::Break(())) {
                    return;
                }
            }
        }
    }
}
