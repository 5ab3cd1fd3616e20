//! Joining and leaving the mesh.

pub mod founding;

use quotamesh_protocol::charter::{Entry, Identity};

use crate::store::Fact;
use crate::{Node, ProposeError};

pub const RETIRED: &str = "this node has been retired; to join again, start it with an empty data directory";

/// Stops the node, for good, once it learns that it has been retired.
pub async fn obey_retirement(node: Node) {
    let mut charter = node.watch_charter();
    tokio::select! {
        () = node.peers().told_retired() => {}
        true = async { charter.wait_for(|charter| charter.fenced.contains(&node.id())).await.is_ok() } => {}
    }
    // Otherwise a restart out of its peers' reach would spend a share that they have taken over.
    node.synced(node.journal().append(|writes| writes.put(Fact::Retired.key(), &()))).await;
    node.fail(RETIRED.to_owned());
}

async fn retire(node: &Node, member: &Identity, _actor: &str, _reason: Option<String>) -> Result<(), ProposeError> {
    node.propose(Entry::Retire { node: member.id, wall_ms: node.now().wall_ms }).await.map(drop)
}
