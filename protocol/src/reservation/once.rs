//! A request with an id: a repeat gets the first answer, and charges nothing.

use smallvec::SmallVec;

use super::desk::{Body, Desk, Digest, Record, Stored};
use super::{Hold, Line, RETENTION, Reservation, State, validate_id, validate_ttl};
use crate::Span;
use crate::limiter::Limiter;
use crate::limiter::check::{Case, Outcome};
use crate::limiter::turns::Tenant;
use crate::meter::digest;
use crate::request::{Charge, Decision, Invalid, MAX_CHARGES, Request};

/// The desk, locked from the look-up of an id until its record is in the journal.
pub(crate) struct Memo<'a> {
    desk: &'a mut Desk,
    identity: Digest,
    content: Digest,
}

/// A request is known by its id and labels, so tenants need not agree on ids.
fn digests(request: &Request<'_>, id: &str) -> (Digest, Digest) {
    let sorted = |charge: &Charge<'_>| {
        let mut labels = SmallVec::<[_; 8]>::from_slice(charge.labels);
        labels.sort_unstable();
        digest(&labels)
    };
    let mut charges: SmallVec<[_; 2]> =
        request.charges.iter().map(|one| (sorted(one), one.resource, one.amount)).collect();
    charges.sort_unstable();
    let mut labels: SmallVec<[Digest; 2]> = charges.iter().map(|(labels, ..)| *labels).collect();
    labels.dedup();
    let kind = if request.reserve_for.is_some() { "reservation" } else { "check" };
    (digest(&(kind, id, labels)), digest(&charges))
}

fn validate_reservation(request: &Request<'_>, ttl: Span) -> Result<(), Invalid> {
    let charges = &request.charges[..request.charges.len().min(MAX_CHARGES)];
    let is_sound = |(place, charge): (usize, &Charge<'_>)| {
        charge.labels == charges[0].labels && charges[..place].iter().all(|other| other.resource != charge.resource)
    };
    if charges.is_empty() || !charges.iter().enumerate().all(is_sound) {
        return Err(Invalid::field("amounts", "a reservation names each resource once, under one set of labels"));
    }
    validate_ttl(ttl)
}

impl Limiter {
    pub(crate) fn attempt_once(&self, case: Case<'_>, decision: &mut Decision) -> Result<Outcome, Invalid> {
        let Case { now, request, .. } = case;
        let lacks_id = || Invalid::field("request_id", "a reservation needs one, so that a retry is charged once");
        let id = request.request_id.ok_or_else(lacks_id)?;
        validate_id(id)?;
        request.reserve_for.map_or(Ok(()), |ttl| validate_reservation(request, ttl))?;
        let (identity, content) = digests(request, id);
        let mut desk = self.desk.lock();
        if let Some(record) = desk.find(identity).next() {
            let reservation = record.view(now).map(Box::new);
            return match record.body {
                Body::Check(first) | Body::Reservation(first, ..) if record.content == content => {
                    *decision = Decision { reservation, decided_at: now.time, is_repeat: true, ..first };
                    // The first answer may still be waiting for its sync.
                    Ok(Outcome::Decided(record.is_stored.then(|| self.journal.end())))
                }
                _ => Err(Invalid::ReusedId),
            };
        }
        self.route(case, Some(Memo { desk: &mut desk, identity, content }), decision)
    }
}

impl Memo<'_> {
    /// Keeps the decision, and adds to it the reservation that was asked for.
    pub fn remember(
        self,
        limiter: &Limiter,
        Case { now, request, .. }: Case<'_>,
        tenant: Tenant,
        is_stored: bool,
        decision: &mut Decision,
        holds: impl FnOnce() -> Vec<Hold>,
    ) -> Option<Stored> {
        let Memo { desk, identity, content } = self;
        let (id, first) = (desk.next_id(), decision.clone());
        let line = |charge: &Charge<'_>| Line {
            resource: charge.resource.to_owned(),
            reserved: charge.amount,
            committed: None,
            held: 0,
        };
        let reservation = request.reserve_for.map(|ttl| Reservation {
            id,
            request_id: request.request_id.unwrap_or_default().to_owned(),
            state: State::Open,
            labels: request.charges[0].labels.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            lines: request.charges.iter().map(line).collect(),
            created_ms: now.wall_ms,
            expires_ms: now.wall_after(ttl),
            ttl,
        });
        let body = match reservation {
            Some(reservation) => Body::Reservation(first, reservation, holds()),
            None => Body::Check(first),
        };
        let due = Some(now.time + request.reserve_for.unwrap_or(RETENTION));
        let record = Record { id, identity, content, tenant, due, is_stored, body };
        let stored = limiter.keeping_deadline(desk, |desk| desk.add(&record));
        if let Body::Reservation(_, reservation, _) = record.body {
            decision.reservation = Some(Box::new(reservation));
        }
        stored
    }

    /// Whether the tenant may open another reservation.
    pub fn has_room(&self, tenant: Tenant) -> bool {
        self.desk.has_room(tenant)
    }
}
