//! What becomes of a request that is not decided at once.

use std::sync::Arc;

use super::Limiter;
use super::check::{Attempt, Case, Outcome};
use super::demand::Waiter;
use super::owned::OwnedRequest;
use super::turns::Tenant;
use crate::journal::Position;
use crate::request::{Decision, Invalid, Refusal, Reply, Request};
use crate::reservation::call::{Question, Response};
use crate::{NodeId, Now, Span};

/// How a request has come to be tried.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub attempt: Attempt,
    /// Another node sent it here. It is not sent on, so that two that disagree cannot pass it to and fro.
    pub is_forwarded: bool,
}

impl Limiter {
    /// `Ok(Some)` is the answer. On `Ok(None)`, `later` has been called, and its [`Reply`] gets the
    /// answer after a sync, a transfer or another node's decision, from any thread. A reply that is
    /// dropped means that the node has stopped.
    #[inline]
    pub fn check(
        &self,
        now: Now,
        request: &Request<'_>,
        later: impl FnOnce() -> Reply,
    ) -> Result<Option<Decision>, Invalid> {
        let mut decision = Decision::default();
        match self.attempt(Case { now, request, attempt: Attempt::First }, &mut decision)? {
            Outcome::Decided(None) => return Ok(Some(decision)),
            Outcome::Decided(position) => self.answer(later(), decision, position),
            outcome => {
                let arrival = Arrival { attempt: Attempt::First, is_forwarded: false };
                self.pursue(now, OwnedRequest::of(request), arrival, outcome, decision, later());
            }
        }
        Ok(None)
    }

    pub(crate) fn submit(&self, now: Now, request: OwnedRequest, arrival: Arrival, reply: Reply) {
        let mut decision = Decision::default();
        match request.with(|request| self.attempt(Case { now, request, attempt: arrival.attempt }, &mut decision)) {
            Ok(outcome) => self.pursue(now, request, arrival, outcome, decision, reply),
            Err(invalid) => reply(Err(invalid)),
        }
    }

    pub(crate) fn pursue(
        &self,
        now: Now,
        request: OwnedRequest,
        arrival: Arrival,
        outcome: Outcome,
        decision: Decision,
        reply: Reply,
    ) {
        match outcome {
            Outcome::Decided(position) => self.answer(reply, decision, position),
            Outcome::Wait(lacking, patience, tenant) => {
                let waiter = Waiter { request, reply, tenant, arrived: now, deadline: now.time + patience, lacking };
                self.post(|inbox| inbox.waiters.push_back(waiter));
            }
            Outcome::Deferred(tenant) => {
                let mut held = Some((request, reply));
                self.defer(tenant, || {
                    let (request, reply) = held.take().expect("a job is made once");
                    let arrival = Arrival { attempt: Attempt::InTurn, ..arrival };
                    Box::new(move |limiter, now| limiter.submit(now, request, arrival, reply))
                });
                held.into_iter().for_each(|(_, reply)| reply(Ok(self.unreachable(now))));
            }
            Outcome::Elsewhere(..) if arrival.is_forwarded => reply(Ok(self.unreachable(now))),
            Outcome::Elsewhere(node, patience, tenant) => self.forward(now, request, (node, patience, tenant), reply),
        }
    }

    fn forward(&self, now: Now, request: OwnedRequest, (node, patience, tenant): (NodeId, Span, Tenant), reply: Reply) {
        self.ask(now, tenant, vec![node], Question::Check(request), patience, |limiter, now, mut responses| {
            let outcome = match responses.pop() {
                Some((_, Some(Response::Decided(outcome)))) => outcome,
                _ => Ok(limiter.unreachable(now)),
            };
            reply(outcome.map(|decision| Decision { decided_at: now.time, waited: true, ..decision }));
        });
    }

    pub(crate) fn unreachable(&self, now: Now) -> Decision {
        let (refusal, config_version) = (Some(Refusal::ShareUnreachable), self.directory.load().version);
        Decision { refusal, config_version, decided_at: now.time, ..Decision::default() }
    }

    fn answer(&self, reply: Reply, decision: Decision, after: Option<Position>) {
        self.journal.after(after.unwrap_or(0), move || reply(Ok(decision)));
    }

    pub(crate) fn wake_after(self: &Arc<Limiter>, position: Position) {
        let limiter = Arc::downgrade(self);
        self.journal.after(position, move || limiter.upgrade().into_iter().for_each(|limiter| (limiter.wake)()));
    }
}
