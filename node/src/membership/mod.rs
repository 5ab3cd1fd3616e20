//! Joining and leaving the mesh.

pub mod api;
pub mod founding;
pub mod retirement;

use quotamesh_protocol::charter::{Entry, Identity};
use quotamesh_protocol::meter::Audit;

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

async fn retire(node: &Node, member: &Identity, actor: &str, reason: Option<String>) -> Result<(), ProposeError> {
    match node.propose(Entry::Retire { node: member.id, wall_ms: node.now().wall_ms }).await {
        // A change of leader can have the entry proposed twice, and the second is rejected.
        Err(error) if !node.charter().fenced.contains(&member.id) => return Err(error),
        _ => {
            audit(node, actor, "member.retire", Audit { subject: Some(subject(member)), reason, ..Audit::default() })
                .await
        }
    }
    Ok(())
}

/// With the id, since a replacement takes the same name.
fn subject(member: &Identity) -> String {
    format!("{} ({})", member.name, member.id)
}

async fn audit(node: &Node, actor: &str, action: &str, details: Audit) {
    tracing::info!(actor, subject = details.subject, limit = details.limit, "{action}");
    let record = Audit { time_ms: node.now().wall_ms, actor: actor.to_owned(), action: action.to_owned(), ..details };
    node.synced(node.journal().append(|writes| node.limiter().recorder().audit(writes, record))).await;
}
