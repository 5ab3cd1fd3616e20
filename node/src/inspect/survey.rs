//! Asking every member the same question, and naming those that do not answer.

use std::time::Duration;

use futures_util::future::join_all;
use quotamesh_protocol::charter::Member;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::to_vec;
use utoipa::ToSchema;

use super::ledger::Grant;
use super::mesh::MeshView;
use super::{explain, overview, quotas};
use crate::catalog::aside;
use crate::http::Problem;
use crate::{Node, Service};

/// Several of the longest round trips, and short enough for a person who is waiting.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// Questions and answers are JSON, as the views in them are.
#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    Explain(explain::Asked),
    Activity { limits: Vec<String> },
    Fullest { limits: Vec<String> },
    Used { counters: Vec<quotas::Counter> },
}

/// Where a node stands, by its own account.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Footing {
    pub mesh: MeshView,
    pub grant: Option<Grant>,
    /// After a crash: no rate refills until the loans of its last run are certainly over.
    pub recovering: bool,
}

impl Footing {
    pub(super) async fn of(node: &Node) -> Result<Footing, Problem> {
        let status = node.with_mesh(|mesh, now| (mesh.status(now), now)).await;
        let (status, now) = status.ok_or_else(|| Problem::unavailable("the node is stopping"))?;
        Ok(Footing { mesh: MeshView::of(node), grant: Grant::of(&status, now), recovering: status.frozen })
    }

    /// Directly, or through a third node.
    pub(super) fn reaches(&self, peer: &str) -> bool {
        self.mesh.members.iter().any(|member| member.name == peer && member.reachable)
    }
}

pub(super) fn serve(node: &Node) {
    let answering = node.clone();
    node.serve(Service::Inspect, move |_, bytes| answer(answering.clone(), bytes));
}

async fn answer(node: Node, bytes: Vec<u8>) -> Vec<u8> {
    let encoded = match serde_json::from_slice(&bytes) {
        Ok(Question::Explain(asked)) => to_vec(&explain::Report::of(&node, &asked).await),
        Ok(Question::Activity { limits }) => to_vec(&overview::Activity::of(&node, limits).await),
        Ok(Question::Fullest { limits }) => {
            to_vec(&Ok::<_, Problem>(aside(move || quotas::fullest(&node, &limits)).await))
        }
        Ok(Question::Used { counters }) => {
            to_vec(&Ok::<_, Problem>(aside(move || quotas::used(&node, &counters)).await))
        }
        Err(_) => to_vec(&Err::<(), _>(Problem::unavailable("it does not know the question; is it another release?"))),
    };
    encoded.unwrap_or_default()
}

/// Every member, this node too, in order of name, with its answer or the reason that there is none.
pub(super) async fn ask_all<A: DeserializeOwned>(node: &Node, question: &Question) -> Vec<(Member, Result<A, String>)> {
    let bytes = to_vec(question).expect("a question is plain data");
    let mut members: Vec<Member> = node.charter().present().cloned().collect();
    members.sort_by(|one, other| one.identity.name.cmp(&other.identity.name));
    let ask = async |member: &Member| {
        let call = node.call(member.identity.id, Service::Inspect, bytes.clone());
        let answered = tokio::time::timeout(ANSWER_TIMEOUT, call).await;
        let bytes =
            answered.map_err(|_| format!("no answer came in {ANSWER_TIMEOUT:?}"))?.map_err(|why| why.to_string())?;
        let answer: Result<A, Problem> = serde_json::from_slice(&bytes).map_err(|_| "its answer cannot be read")?;
        answer.map_err(|problem| problem.detail)
    };
    let answers = join_all(members.iter().map(ask)).await;
    members.into_iter().zip(answers).collect()
}

/// The names of the members that gave no answer.
pub(super) fn silent<A>(answers: &[(Member, Result<A, String>)]) -> Vec<String> {
    answers.iter().filter(|(_, answer)| answer.is_err()).map(|(member, _)| member.identity.name.clone()).collect()
}
