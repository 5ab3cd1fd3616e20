//! What one node asks of another on a caller's behalf. The mesh carries it, and takes each question in once.

use serde::{Deserialize, Serialize};

use super::adjust::{Instruction, Order, Part, Survey};
use super::list::Page;
use super::{Action, Failed, Reservation, ReservationId, Search};
use crate::limiter::Limiter;
use crate::limiter::check::Attempt;
use crate::limiter::home::heir_of;
use crate::limiter::owned::OwnedRequest;
use crate::limiter::submit::Arrival;
use crate::limiter::turns::Tenant;
use crate::request::{Decision, Invalid};
use crate::{NodeId, Now, Span, Time};

/// How long another node may take to answer, besides the time for which it may keep a request waiting.
pub(crate) const CALL_TIMEOUT: Span = Span::from_secs(3);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Question {
    Check(OwnedRequest),
    Act(ReservationId, Action),
    List(Search),
    Survey(Order),
    Adjust(Order, Instruction),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Response {
    Decided(Result<Decision, Invalid>),
    Acted(Result<Reservation, Failed>),
    /// Another node has the reservation, if any does.
    Elsewhere,
    Listed(Page),
    Surveyed(Result<Survey, Failed>),
    Adjusted(Result<Part, Failed>),
}

/// Names a question: the run of the node that asks, and a count.
pub(crate) type Ticket = (u64, u64);

/// For each node that was asked; `None` if it did not answer in time.
pub(crate) type Responses = Vec<(NodeId, Option<Response>)>;

type Then = Box<dyn FnOnce(&Limiter, Now, Responses) + Send>;

/// A question for some nodes, of which this one may be one.
pub(crate) struct Errand {
    pub tenant: Tenant,
    pub question: Question,
    pub responses: Responses,
    pub deadline: Time,
    then: Then,
}

impl Question {
    /// Whether a node that has restarted, and no longer knows if it was asked, may be asked again.
    pub fn may_be_repeated(&self) -> bool {
        !matches!(self, Question::Check(request) if !request.has_id())
    }
}

impl Errand {
    pub fn finish(self, limiter: &Limiter, now: Now) {
        limiter.turns.lock().stop_waiting(self.tenant);
        (self.then)(limiter, now, self.responses);
    }
}

impl Limiter {
    /// Asks `nodes` at once, and calls `then` when each has answered or is given up on.
    pub(crate) fn ask(
        &self,
        now: Now,
        tenant: Tenant,
        nodes: Vec<NodeId>,
        question: Question,
        patience: Span,
        then: impl FnOnce(&Limiter, Now, Responses) + Send + 'static,
    ) {
        let responses = nodes.into_iter().map(|node| (node, None)).collect();
        if !self.turns.lock().start_waiting(tenant) {
            return then(self, now, responses);
        }
        let deadline = now.time + patience + CALL_TIMEOUT;
        self.post(|inbox| inbox.errands.push(Errand { tenant, question, responses, deadline, then: Box::new(then) }));
    }

    /// Runs on the mesh's thread. `respond` is called once what it tells of is on disk.
    pub(crate) fn serve(&self, now: Now, question: Question, respond: impl FnOnce(Response) + Send + 'static) {
        let response = match question {
            Question::Check(request) => {
                let arrival = Arrival { attempt: Attempt::First, is_forwarded: true };
                return self.submit(now, request, arrival, Box::new(|outcome| respond(Response::Decided(outcome))));
            }
            Question::Act(id, action) => {
                let tenant = self.desk.lock().get(id).map(|record| record.tenant);
                match (tenant, action.validate()) {
                    (_, Err(invalid)) => Response::Acted(Err(invalid.into())),
                    (Some(tenant), _) => {
                        let done = Box::new(|outcome| respond(Response::Acted(outcome)));
                        return self.act_in_turn(now, tenant, id, action, done);
                    }
                    (None, _) if self.points_elsewhere(id) => Response::Elsewhere,
                    (None, _) => Response::Acted(Err(Failed::no_reservation())),
                }
            }
            Question::List(search) => Response::Listed(self.desk.lock().page(now, &search)),
            Question::Survey(order) => Response::Surveyed(self.survey(&order)),
            Question::Adjust(order, instruction) => Response::Adjusted(self.adjust_here(now, &order, &instruction)),
        };
        self.journal.after(self.journal.end(), || respond(response));
    }

    /// Whether this node has handed its records on, or knows that the reservation's own node has not.
    fn points_elsewhere(&self, id: ReservationId) -> bool {
        let charter = self.charter.load();
        let keeps_its_own = charter.present().any(|member| member.identity.id == id.node && !member.draining);
        heir_of(&charter, self.id).is_some() || (keeps_its_own && id.node != self.id)
    }

    pub(super) fn is_member(&self) -> bool {
        self.charter.load().members.contains_key(&self.id)
    }

    pub(super) fn members(&self) -> Vec<NodeId> {
        self.charter.load().present().map(|member| member.identity.id).collect()
    }

    pub(super) fn out_of_reach(&self, node: NodeId) -> Failed {
        let name = self.charter.load().members.get(&node).map_or(node.to_string(), |it| it.identity.name.clone());
        Failed::Unreachable(format!("the node {name:?} is needed, and did not answer; it is safe to try again"))
    }
}
