//! The sessions between two nodes, timed like leases. One that has lapsed at either end never resumes.

use std::sync::Arc;

use super::message::{Hold, Term};
use crate::limiter::slot::Session;
use crate::{NodeId, Span, Time};

/// How long a heartbeat keeps a session alive: long enough to ride out three lost ones, and well inside a lease.
pub(super) fn session_span(lease: Span) -> Span {
    lease.scaled(2, 5).clamp(Span::from_secs(1), Span::from_secs(4))
}

/// One end of the current session of one kind. Numbers start again when either node does.
#[derive(Debug, Default)]
pub(super) struct End {
    number: u64,
    pub session: Option<Arc<Session>>,
    /// At the lender: the borrower has the session too.
    is_open: bool,
}

/// What became of sessions during one call.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Changes {
    /// Traded keys need another look: loans have ended or been recalled, or the peer is back.
    pub affects_trade: bool,
    /// The lender should hear of it at once.
    pub needs_pulse: bool,
}

impl End {
    pub fn is(&self, session: &Arc<Session>) -> bool {
        self.session.as_ref().is_some_and(|current| Arc::ptr_eq(current, session))
    }

    pub fn open_session(&self) -> Option<&Arc<Session>> {
        self.session.as_ref().filter(|_| self.is_open)
    }

    pub fn has_loans(&self) -> bool {
        self.session.as_ref().is_some_and(Session::has_loans)
    }

    pub fn close(&mut self, now: Time, changes: &mut Changes) {
        let Some(session) = self.session.take() else { return };
        session.end(now);
        changes.affects_trade |= session.has_loans();
        changes.needs_pulse |= !session.lending;
        (self.number, self.is_open) = (self.number + 1, false);
    }

    pub fn expire(&mut self, now: Time, changes: &mut Changes) {
        if self.session.as_ref().is_some_and(|session| session.until() <= now) {
            self.close(now, changes);
        }
    }

    /// The borrower's heartbeat.
    pub fn hold(&self) -> Hold {
        Hold { session: self.number, is_open: self.is_open }
    }

    /// The lender promises `span` from the heartbeat's sending, and waits ρ times as long from now.
    pub fn handle_hold(
        &mut self,
        now: Time,
        peer: NodeId,
        leased: bool,
        hold: Hold,
        span: Span,
        changes: &mut Changes,
    ) -> Option<Term> {
        if hold.session < self.number {
            return Some(Term::Over { session: hold.session });
        }
        if hold.session > self.number {
            self.close(now, changes);
            self.number = hold.session.min(u64::MAX / 2);
        }
        if span == Span::ZERO {
            return None;
        }
        self.session
            .get_or_insert_with(|| Session::new(peer, true, leased, hold.session, now))
            .extend(now + span.outlasting());
        self.is_open |= hold.is_open;
        Some(Term::Lasts { session: hold.session, span })
    }

    /// The borrower counts from when it sent the heartbeat.
    pub fn handle_term(
        &mut self,
        now: Time,
        peer: NodeId,
        leased: bool,
        sent: Time,
        term: Term,
        changes: &mut Changes,
    ) {
        match term {
            Term::Lasts { session, span } if session == self.number && sent + span > now => {
                self.session.get_or_insert_with(|| Session::new(peer, false, leased, session, now)).extend(sent + span);
                changes.needs_pulse |= !std::mem::replace(&mut self.is_open, true);
            }
            Term::Over { session } if session == self.number => {
                self.close(now, changes);
                (self.number, changes.needs_pulse) = (session + 1, true);
            }
            _ => {}
        }
    }
}
