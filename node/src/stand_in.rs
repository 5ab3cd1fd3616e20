//! Temporary: the shape of the protocol's `Mesh` and `Limiter`, which only keeps the charter.
#![allow(unused, missing_docs)]
use quotamesh_protocol::charter::*;
use quotamesh_protocol::disk::*;
use quotamesh_protocol::journal::*;
use quotamesh_protocol::*;
use std::sync::Arc;
pub struct Limiter;
pub type Message = ();
pub struct Config {
    pub id: NodeId,
    pub signer: Box<dyn signing::Signer>,
    pub shards: usize,
    pub seed: u64,
    pub wake: Wake,
}
pub enum Output {
    Send { to: NodeId, message: Message },
    Propose(Entry),
    Confirm { round: u64, epoch: Epoch },
    Halt(String),
    Stopped,
}
pub struct Mesh(Arc<Charter>, Arc<Journal>, Arc<Limiter>, Vec<Output>);
impl Mesh {
    pub fn open(_: Config, disk: &dyn Disk, journal: Arc<Journal>, _: Now) -> Result<Mesh, codec::DecodeError> {
        Ok(Mesh(disk.read(&[6])?.unwrap_or_default(), journal, Arc::new(Limiter), Vec::new()))
    }
    pub fn limiter(&self) -> &Arc<Limiter> {
        &self.2
    }
    pub fn charter(&self) -> &Arc<Charter> {
        &self.0
    }
    pub fn handle_message(&mut self, _: Now, _: NodeId, _: Message) {}
    pub fn handle_entry(&mut self, now: Now, index: Index, epoch: Epoch, entry: Entry) -> Result<(), Rejected> {
        if index <= self.0.index {
            return Ok(());
        }
        let mut charter = Charter::clone(&self.0);
        let outcome = charter.apply(index, epoch, entry);
        self.handle_snapshot(now, charter);
        outcome
    }
    pub fn handle_snapshot(&mut self, _: Now, charter: Charter) {
        self.1.append(|writes| writes.put(vec![6], &charter));
        self.0 = Arc::new(charter);
    }
    pub fn handle_leader(&mut self, _: Now, _: Option<NodeId>, _: Epoch) {}
    pub fn handle_confirmed(&mut self, _: Now, _: u64) {}
    pub fn stop(&mut self, _: Now) {
        self.3.push(Output::Stopped)
    }
    pub fn poll(&mut self, _: Now) -> Vec<Output> {
        std::mem::take(&mut self.3)
    }
    pub fn deadline(&self) -> Option<Time> {
        None
    }
}
