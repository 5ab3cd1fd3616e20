//! Raft's state machine, which is the protocol's `Mesh`. Its snapshot is the charter.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, StoredMembership};
use parking_lot::Mutex;
use quotamesh_protocol::charter::{Charter, Entry};
use quotamesh_protocol::codec::DecodeError;
use quotamesh_protocol::disk::Disk;
use quotamesh_protocol::mesh::Mesh;
use quotamesh_protocol::{Index, Now};

use super::Types;
use super::log::Record;
use crate::driver::Driver;
use crate::store::Store;

pub type Snapshot = SnapshotOf<Types, Arc<Charter>>;

pub struct Machine {
    store: Arc<Store>,
    driver: Driver,
    /// Journalled after the charter, so a crash can only leave it behind; the mesh ignores what is then replayed.
    applied: SnapshotMetaOf<Types>,
    charter: Arc<Charter>,
    /// Never stored: the charter is, and a snapshot is only another reference to it.
    snapshot: Arc<Mutex<Option<Snapshot>>>,
    /// Raft then stops too, which is no failure of its own.
    pub mesh_has_ended: Arc<AtomicBool>,
}

pub struct Builder {
    built: Snapshot,
    current: Arc<Mutex<Option<Snapshot>>>,
}

impl Machine {
    pub fn open(store: Arc<Store>, driver: Driver) -> Result<Machine, DecodeError> {
        let disk: &dyn Disk = store.disk();
        let applied = disk.read(&Record::Applied.key())?.unwrap_or_default();
        let charter = driver.charter.borrow().clone();
        Ok(Machine { store, driver, applied, charter, snapshot: Arc::default(), mesh_has_ended: Arc::default() })
    }

    /// Runs a job that brings the charter up to `index`. A mesh that has ended ignores it, and then it
    /// must not count as applied.
    async fn advance<T: Send + 'static>(
        &mut self,
        index: Index,
        job: impl FnOnce(&mut Mesh, Now) -> T + Send + 'static,
    ) -> io::Result<T> {
        let done = self.driver.ask(move |mesh, now| (job(mesh, now), mesh.charter().clone())).await;
        let Some((outcome, charter)) = done.filter(|(_, charter)| charter.index >= index) else {
            self.mesh_has_ended.store(true, Ordering::Release);
            return Err(io::Error::other("the mesh has ended"));
        };
        self.charter = charter;
        Ok(outcome)
    }

    fn record_progress(&self) -> u64 {
        self.store.journal.append(|writes| writes.put(Record::Applied.key(), &self.applied))
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Arc<Charter>;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.applied.last_log_id, self.applied.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((logged, responder)) = entries.try_next().await? {
            let id = logged.log_id;
            let entry = match logged.payload {
                EntryPayload::Normal(command) => command.0,
                EntryPayload::Blank => Entry::Blank,
                EntryPayload::Membership(membership) => {
                    self.applied.last_membership = StoredMembership::new(Some(id), membership);
                    Entry::Blank
                }
            };
            let apply = move |mesh: &mut Mesh, now| mesh.handle_entry(now, id.index, id.leader_id.term, entry);
            let outcome = self.advance(id.index, apply).await?;
            self.applied.last_log_id = Some(id);
            self.record_progress();
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        let built = Snapshot { meta: self.applied.clone(), snapshot: self.charter.clone() };
        Builder { built, current: self.snapshot.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, charter: Arc<Charter>) -> io::Result<()> {
        self.advance(charter.index, move |mesh, now| mesh.handle_snapshot(now, Arc::unwrap_or_clone(charter))).await?;
        self.applied = meta.clone();
        *self.snapshot.lock() = Some(Snapshot { meta: meta.clone(), snapshot: self.charter.clone() });
        self.store.synced(self.record_progress()).await;
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.snapshot.lock().clone())
    }
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Arc<Charter>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let mut current = self.current.lock();
        // A later one may have been installed since this builder was made.
        if current.as_ref().is_none_or(|current| current.meta.last_log_id <= self.built.meta.last_log_id) {
            *current = Some(self.built.clone());
        }
        Ok(self.built.clone())
    }
}

#[cfg(test)]
mod tests {
    use openraft::StorageError;
    use openraft::testing::log::{StoreBuilder, Suite};
    use tempfile::TempDir;

    use super::super::log::Log;
    use super::*;
    use crate::life::Life;
    use crate::transport::Peers;

    struct RealStores;

    struct Guard(Driver, #[expect(dead_code, reason = "dropping it removes the directory")] TempDir);

    impl Drop for Guard {
        fn drop(&mut self) {
            self.0.close();
        }
    }

    impl StoreBuilder<Types, Log, Machine, Guard> for RealStores {
        async fn build(&self) -> Result<(Guard, Log, Machine), StorageError<Types>> {
            let (directory, life) = (tempfile::tempdir().unwrap(), Life::begin());
            let store = Arc::new(Store::open(directory.path(), Arc::new(|_| {})).unwrap());
            let (driver, engine) = Driver::open(&store).unwrap();
            engine.start(Peers::new(store.id, life.clone(), None, driver.charter.clone()), life).unwrap();
            let machine = Machine::open(store.clone(), driver.clone()).unwrap();
            Ok((Guard(driver, directory), Log::open(store).unwrap(), machine))
        }
    }

    #[tokio::test]
    async fn the_log_and_the_state_machine_pass_openrafts_storage_suite() {
        Suite::test_all(RealStores).await.unwrap();
    }
}
