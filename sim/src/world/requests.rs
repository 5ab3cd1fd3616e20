//! Clients' checks, and their answers.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::mpsc;

use quotamesh_protocol::request::{Charge, Decision, Invalid, Request};
use quotamesh_protocol::{Span, Time};

use super::{Notice, World};

/// A check, as a client would post it.
#[derive(Clone, Debug, Default)]
pub struct Ask {
    pub labels: Vec<(String, String)>,
    /// Of each resource.
    pub amounts: Vec<(String, u64)>,
    pub max_wait: Option<Span>,
}

#[derive(Clone, Debug)]
pub struct Answer {
    /// What [`World::check`] gave.
    pub ticket: u64,
    pub node: usize,
    pub ask: Rc<Ask>,
    pub asked_at: Time,
    /// When the tokens were taken, in the world's time. A durable limit answers a sync later.
    pub decided_at: Time,
    pub outcome: Result<Decision, Invalid>,
}

struct Unanswered {
    node: usize,
    ask: Rc<Ask>,
    asked_at: Time,
}

type Late = (u64, Result<Decision, Invalid>);

pub(super) struct Requests {
    issued: u64,
    unanswered: BTreeMap<u64, Unanswered>,
    sender: mpsc::Sender<Late>,
    receiver: mpsc::Receiver<Late>,
}

impl Ask {
    pub fn new(resource: &str, tenant: &str, amount: u64) -> Ask {
        let labels = vec![("tenant".to_owned(), tenant.to_owned())];
        Ask { labels, amounts: vec![(resource.to_owned(), amount)], max_wait: None }
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.iter().find(|(label, _)| label == name).map(|(_, value)| value.as_str())
    }
}

impl Answer {
    pub fn is_allowed(&self) -> bool {
        self.outcome.as_ref().is_ok_and(Decision::is_allowed)
    }
}

impl Requests {
    pub fn new() -> Requests {
        let (sender, receiver) = mpsc::channel();
        Requests { issued: 0, unanswered: BTreeMap::new(), sender, receiver }
    }

    /// A process's clients lose their connections with it.
    pub fn abandon(&mut self, node: usize) {
        self.unanswered.retain(|_, request| request.node != node);
    }
}

impl World {
    /// Asks a node, unless it is down or paused. [`Notice::Answered`] will carry the ticket that this gives.
    pub fn check(&mut self, node: usize, ask: impl Into<Rc<Ask>>) -> Option<u64> {
        let ask: Rc<Ask> = ask.into();
        let limiter = self.hosts[node].limiter()?;
        let labels: Vec<_> = ask.labels.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let charges: Vec<_> = ask
            .amounts
            .iter()
            .map(|(resource, amount)| Charge { resource, labels: &labels, amount: *amount })
            .collect();
        let request = Request { charges: &charges, max_wait: ask.max_wait, ..Request::default() };
        let ticket = self.requests.issued;
        let outcome = limiter.check(self.now(node), &request, || {
            let sender = self.requests.sender.clone();
            Box::new(move |outcome| _ = sender.send((ticket, outcome)))
        });
        self.requests.issued += 1;
        let request = Unanswered { node, ask: ask.clone(), asked_at: self.time };
        match outcome.transpose() {
            Some(outcome) => self.answer(ticket, request, outcome),
            None => _ = self.requests.unanswered.insert(ticket, request),
        }
        self.attend(node);
        Some(ticket)
    }

    /// When the oldest check that still waits was made.
    pub fn oldest_unanswered(&self) -> Option<Time> {
        self.requests.unanswered.values().next().map(|request| request.asked_at)
    }

    pub(super) fn collect_answers(&mut self) {
        while !self.requests.unanswered.is_empty()
            && let Ok((ticket, outcome)) = self.requests.receiver.try_recv()
        {
            if let Some(request) = self.requests.unanswered.remove(&ticket) {
                self.answer(ticket, request, outcome);
            }
        }
    }

    fn answer(&mut self, ticket: u64, request: Unanswered, outcome: Result<Decision, Invalid>) {
        let Unanswered { node, ask, asked_at } = request;
        let taken = outcome.as_ref().ok().filter(|decision| decision.is_allowed());
        let decided_at = taken.map_or(self.time, |decision| self.hosts[node].clock.moment_of(decision.decided_at));
        if !(asked_at..=self.time).contains(&decided_at) {
            self.fail(format!("n{node} dates an admission outside its request: {outcome:?}"));
        }
        let verdict = outcome.as_ref().map(|decision| decision.refusal.map_or("allowed", |refusal| refusal.as_str()));
        self.note(format_args!("n{node} answers {:?} {:?}: {verdict:?}", ask.amounts, ask.labels));
        self.announce(Notice::Answered(Answer { ticket, node, ask, asked_at, decided_at, outcome }));
    }
}
