//! Requests on their way to nodes, and their answers.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::mpsc;

use quotamesh_protocol::request::{Charge, Decision, Invalid, Request};
use quotamesh_protocol::reservation::{Action, Adjusted, Adjustment, Failed, Listing, MAX_PAGE};
use quotamesh_protocol::reservation::{Reservation, ReservationId, Search};
use quotamesh_protocol::{Index, Span, Time};

use crate::world::World;

/// A check or a reservation, which may be sent many times.
#[derive(Debug)]
pub struct Job {
    pub number: usize,
    pub org: &'static str,
    pub amounts: Vec<(&'static str, u64)>,
    pub has_id: bool,
    pub ttl: Option<Span>,
    pub max_wait: Option<Span>,
    /// When it was first sent, and the last change of limits that was then in force.
    pub began: Time,
    pub in_force: Index,
}

#[derive(Clone, Debug)]
pub enum What {
    Job(Rc<Job>),
    Act(ReservationId, Action),
    Adjust(Adjustment),
    List,
}

#[derive(Debug)]
pub struct Sent {
    pub node: usize,
    /// On the node's wall clock.
    pub wall_ms: i64,
    pub what: What,
}

#[derive(Debug)]
pub enum Heard {
    Decided(Box<Result<Decision, Invalid>>),
    Acted(Result<Reservation, Failed>),
    Adjusted(Result<Adjusted, Failed>),
    Listed(Result<Listing, Failed>),
}

pub struct Wire {
    issued: u64,
    unanswered: BTreeMap<u64, Sent>,
    sender: mpsc::Sender<(u64, Heard)>,
    receiver: mpsc::Receiver<(u64, Heard)>,
}

impl Job {
    pub fn amount(&self, resource: &str) -> u64 {
        self.amounts.iter().find(|(name, _)| *name == resource).map_or(0, |(_, amount)| *amount)
    }
}

impl Wire {
    pub fn new() -> Wire {
        let (sender, receiver) = mpsc::channel();
        Wire { issued: 0, unanswered: BTreeMap::new(), sender, receiver }
    }

    /// False if the node is down or paused, and so never got it.
    pub fn send(&mut self, world: &mut World, node: usize, what: What) -> bool {
        let Some(limiter) = world.hosts[node].limiter().cloned() else { return false };
        self.issued += 1;
        let (now, ticket, sender) = (world.now(node), self.issued, self.sender.clone());
        let tell = move |heard| _ = sender.send((ticket, heard));
        world.note(format_args!("n{node} is asked {what:?}"));
        match what.clone() {
            What::Job(job) => {
                let (labels, id) = (&[("org", job.org)], job.number.to_string());
                let charges: Vec<_> =
                    job.amounts.iter().map(|&(resource, amount)| Charge { resource, labels, amount }).collect();
                let (request_id, reserve_for, max_wait) = (job.has_id.then_some(&*id), job.ttl, job.max_wait);
                let request = Request { charges: &charges, request_id, reserve_for, max_wait, ..Request::default() };
                let reply = move |outcome| tell(Heard::Decided(Box::new(outcome)));
                limiter.check(now, &request, || Box::new(reply.clone())).transpose().into_iter().for_each(reply);
            }
            What::Act(id, action) => limiter.act(now, id, action, Box::new(move |it| tell(Heard::Acted(it)))),
            What::Adjust(adjustment) => limiter.adjust(now, adjustment, Box::new(move |it| tell(Heard::Adjusted(it)))),
            What::List => {
                let search = Search { most: MAX_PAGE, ..Search::default() };
                limiter.list(now, search, Box::new(move |it| tell(Heard::Listed(it))));
            }
        }
        self.unanswered.insert(ticket, Sent { node, wall_ms: now.wall_ms, what });
        world.attend(node);
        true
    }

    pub fn next_answer(&mut self) -> Option<(Sent, Heard)> {
        while !self.unanswered.is_empty() {
            let (ticket, heard) = self.receiver.try_recv().ok()?;
            if let Some(sent) = self.unanswered.remove(&ticket) {
                return Some((sent, heard));
            }
        }
        None
    }

    /// A process's clients lose their connections with it.
    pub fn abandon(&mut self, node: usize) {
        self.unanswered.retain(|_, sent| sent.node != node);
    }

    pub fn oldest(&self) -> Option<&Sent> {
        self.unanswered.values().next()
    }
}
