//! Carries questions between nodes: each is sent until it is answered or given up on, and taken in once.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::message::{Cargo, Message, Transfer};
use super::{Mesh, Output};
use crate::limiter::home::heir_of;
use crate::reservation::call::{Errand, Question, Response, Ticket};
use crate::{NodeId, Now, Span, Time};

/// Answers kept for one peer's resends. Past it, its oldest question is no longer taken in.
const MAX_KEPT_ANSWERS: usize = 65_536;

/// How often an errand is looked at when only this node has yet to answer it.
const LOCAL_PATIENCE: Span = Span::from_millis(250);

/// How often a drained node looks for what has reached it since.
const BEQUEST_INTERVAL: Span = Span::from_secs(1);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call(Speech);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Speech {
    Question {
        ticket: Ticket,
        /// The sender has done with every earlier ticket.
        floor: Ticket,
        /// The run of the receiver that it is meant for: a later one would not know if it had been asked.
        to_incarnation: u64,
        question: Question,
    },
    Response(Ticket, Response),
}

#[derive(Default)]
pub(super) struct Calls {
    issued: u64,
    pending: BTreeMap<u64, Pending>,
    agenda: BTreeSet<(Time, u64)>,
    heard: BTreeMap<NodeId, Heard>,
    next_bequest: Time,
}

struct Pending {
    errand: Errand,
    due: Time,
    /// The nodes that may yet answer, each with the run in which it was first asked.
    awaited: Vec<(NodeId, Option<u64>)>,
}

/// One node's questions, with the answers given so far.
#[derive(Default)]
struct Heard {
    floor: Ticket,
    answers: BTreeMap<Ticket, Option<Response>>,
}

impl Calls {
    pub fn deadline(&self) -> Option<Time> {
        self.agenda.first().map(|(due, _)| *due)
    }
}

impl Mesh {
    /// Everything that requests have left for this thread, other than trade.
    pub(super) fn attend_to_requests(&mut self, now: Now) {
        let is_lost =
            |peer: &super::peer::Peer| !peer.is_reachable(now.time) && !self.charter.fenced.contains(&peer.id);
        self.limiter.is_cut_off.store(self.peers.values().any(is_lost), Ordering::Relaxed);
        self.limiter.take_turns(now);
        self.limiter.expire_records(now);
        let (errands, responses) = self.limiter.take_calls();
        for (to, ticket, response) in responses {
            if let Some(kept) = self.calls.heard.get_mut(&to).and_then(|heard| heard.answers.get_mut(&ticket)) {
                *kept = Some(response.clone());
            }
            self.say(now, to, Speech::Response(ticket, response));
        }
        for errand in errands {
            self.calls.issued += 1;
            let awaited = errand.responses.iter().map(|(node, _)| (*node, None)).collect();
            self.calls.pending.insert(self.calls.issued, Pending { errand, due: now.time, awaited });
            self.calls.agenda.insert((now.time, self.calls.issued));
        }
        while let Some(&(_, number)) = self.calls.agenda.first().filter(|(due, _)| *due <= now.time) {
            self.calls.agenda.pop_first();
            self.press(now, number);
        }
    }

    pub(super) fn request_deadline(&self) -> Option<Time> {
        self.limiter.desk.lock().set_alarm().into_iter().chain(self.calls.deadline()).min()
    }

    /// Asks those who have not answered, for the first time or again, and gives up on those who cannot.
    fn press(&mut self, now: Now, number: u64) {
        let (own_run, first) = (self.record.incarnation, self.calls.pending.keys().next().copied());
        let Some(Pending { errand, due, awaited }) = self.calls.pending.get_mut(&number) else { return };
        let (mut patience, mut asked) = (LOCAL_PATIENCE, Vec::new());
        awaited.retain_mut(|(node, first_run)| {
            let run = match self.peers.get_mut(node).filter(|peer| peer.is_reachable(now.time)) {
                Some(peer) => {
                    patience = patience.max(peer.patience());
                    // A pulse finds out soon whether the peer is still there.
                    peer.next_pulse = if first_run.is_some() { now.time } else { peer.next_pulse };
                    peer.sighting.incarnation
                }
                None if *node == self.id => own_run,
                None => return false,
            };
            let may_ask = *first_run.get_or_insert(run) == run || errand.question.may_be_repeated();
            asked.extend((may_ask && now.time < errand.deadline).then_some((*node, run)));
            may_ask
        });
        if asked.is_empty() {
            return self.finish_errand(now, number);
        }
        *due = (now.time + patience).min(errand.deadline);
        self.calls.agenda.insert((*due, number));
        let (question, ticket, floor) =
            (errand.question.clone(), (own_run, number), (own_run, first.unwrap_or(number)));
        for (to, to_incarnation) in asked {
            self.say(now, to, Speech::Question { ticket, floor, to_incarnation, question: question.clone() });
        }
    }

    fn finish_errand(&mut self, now: Now, number: u64) {
        if let Some(pending) = self.calls.pending.remove(&number) {
            self.calls.agenda.remove(&(pending.due, number));
            pending.errand.finish(&self.limiter, now);
        }
    }

    fn say(&mut self, now: Now, to: NodeId, speech: Speech) {
        match to == self.id {
            true => self.handle_call(now, to, Call(speech)),
            false => self.emit(Output::Send { to, message: Message::Call(Box::new(Call(speech))) }),
        }
    }

    pub(super) fn handle_call(&mut self, now: Now, from: NodeId, Call(speech): Call) {
        if !self.charter.members.contains_key(&from) || self.charter.fenced.contains(&from) {
            return;
        }
        match speech {
            Speech::Question { to_incarnation, .. } if to_incarnation != self.record.incarnation => {}
            Speech::Question { ticket, floor, question, .. } => self.take_question(now, from, ticket, floor, question),
            Speech::Response((run, _), _) if run != self.record.incarnation => {}
            Speech::Response((_, number), response) => {
                let Some(Pending { errand, awaited, .. }) = self.calls.pending.get_mut(&number) else { return };
                if let Some((_, answer)) = errand.responses.iter_mut().find(|(node, _)| *node == from) {
                    answer.get_or_insert(response);
                }
                awaited.retain(|(node, _)| *node != from);
                if awaited.is_empty() {
                    self.finish_errand(now, number);
                }
            }
        }
    }

    fn take_question(&mut self, now: Now, from: NodeId, ticket: Ticket, floor: Ticket, question: Question) {
        // While records are on their way neither end can speak for them; the question comes again.
        if !matches!(question, Question::Check(_)) && self.is_bequeathing() {
            return;
        }
        let heard = self.calls.heard.entry(from).or_default();
        heard.floor = heard.floor.max(floor);
        while let Some(&(run, count)) = heard.answers.keys().next()
            && ((run, count) < heard.floor || heard.answers.len() >= MAX_KEPT_ANSWERS)
        {
            heard.answers.pop_first();
            heard.floor = heard.floor.max((run, count.saturating_add(1)));
        }
        match heard.answers.get(&ticket).cloned() {
            Some(Some(response)) => self.say(now, from, Speech::Response(ticket, response)),
            None if ticket >= heard.floor => {
                heard.answers.insert(ticket, None);
                let limiter = Arc::downgrade(&self.limiter);
                self.limiter.serve(now, question, move |response| {
                    if let Some(limiter) = limiter.upgrade() {
                        limiter.post(|inbox| inbox.responses.push((from, ticket, response)));
                    }
                });
            }
            _ => {}
        }
    }

    /// Answers everything that still waits for this thread, and lets nothing more wait.
    pub(super) fn abandon_requests(&mut self, now: Now) {
        self.limiter.close_turns().into_iter().for_each(|job| job(&self.limiter, now));
        let late = self.limiter.take_calls().0;
        let pending = std::mem::take(&mut self.calls).pending.into_values().map(|pending| pending.errand);
        pending.chain(late).for_each(|errand| errand.finish(&self.limiter, now));
    }

    pub(super) fn is_bequeathing(&self) -> bool {
        let mut unacknowledged = self.peers.values().flat_map(|peer| &peer.ledger.unacknowledged);
        heir_of(&self.charter, self.id).is_some()
            && unacknowledged.any(|transfer| matches!(transfer.cargo, Cargo::Bequest(_)))
    }

    /// A draining node hands its usage and records to one of `recipients`, ahead of its share on the same
    /// lane. So once the log says that it is drained, they are on the heir's disk.
    pub(super) fn bequeath(&mut self, now: Now, recipients: &[NodeId]) {
        let Some(natural) = heir_of(&self.charter, self.id) else { return };
        let heir = match recipients {
            [] if self.share.base > 0 || now.time < self.calls.next_bequest => return,
            [first, ..] if !recipients.contains(&natural) => *first,
            _ => natural,
        };
        self.calls.next_bequest = now.time + if recipients.is_empty() { BEQUEST_INTERVAL } else { Span::ZERO };
        for piece in self.limiter.bequeath(now, heir) {
            self.post(heir, Transfer { version: self.charter.index, cargo: Cargo::Bequest(piece) });
        }
    }
}
