//! Listing the whole mesh's reservations by label, a page at a time.

use serde::{Deserialize, Serialize};

use super::call::{Question, Response, Responses};
use super::desk::{Desk, Tag};
use super::{Done, Failed, Reservation, ReservationId, State};
use crate::limiter::Limiter;
use crate::limiter::turns::Tenant;
use crate::request::{Invalid, MAX_LABELS};
use crate::{NodeId, Now, Span};

pub const MAX_PAGE: usize = 1_000;
/// Look-ups in the index, and text, past which a node ends its page early.
const MAX_SEEKS: usize = 8_192;
const MAX_PAGE_BYTES: usize = 1 << 20;

/// Everything that is given must match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Search {
    pub labels: Vec<(String, String)>,
    pub resource: Option<String>,
    pub state: Option<State>,
    /// The `next` of the page before.
    pub from: ReservationId,
    pub most: usize,
}

/// In the order of ids. A page may be short although more follow.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    pub reservations: Vec<Reservation>,
    pub next: Option<ReservationId>,
    /// The members that did not answer.
    pub missing: Vec<NodeId>,
}

/// One node's matches below `next`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    reservations: Vec<Reservation>,
    next: Option<ReservationId>,
}

impl Search {
    /// The index holds hashes, which may collide.
    fn matches(&self, reservation: &Reservation) -> bool {
        self.labels.iter().all(|label| reservation.labels.contains(label))
            && self.resource.iter().all(|resource| reservation.lines.iter().any(|line| line.resource == *resource))
    }
}

impl Desk {
    /// Each tag in turn moves the candidate on to its own next member, so a rare tag skips most of a common one.
    pub(super) fn page(&self, now: Now, search: &Search) -> Page {
        let labels = search.labels.iter().map(|(name, value)| Tag::Label(name, value));
        let mut tags: Vec<u64> =
            labels.chain(search.resource.as_deref().map(Tag::Resource)).map(|tag| tag.hashed()).collect();
        tags.extend(tags.is_empty().then(|| Tag::Any.hashed()));
        let states = search.state.as_ref().map_or(&State::ALL[..], std::slice::from_ref);
        let (mut reservations, mut bytes) = (Vec::new(), 0);
        let (mut candidate, mut agreeing) = (search.from, 0);
        for tag in tags.iter().cycle().take(MAX_SEEKS) {
            let Some(found) = self.seek(*tag, states, candidate) else { return Page { reservations, next: None } };
            (agreeing, candidate) = (if found == candidate { agreeing + 1 } else { 1 }, found);
            if agreeing < tags.len() {
                continue;
            } else if reservations.len() >= search.most.min(MAX_PAGE) || bytes > MAX_PAGE_BYTES {
                break;
            }
            if let Some(reservation) = self.get(found).and_then(|it| it.view(now)).filter(|it| search.matches(it)) {
                bytes += reservation.labels.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
                reservations.push(reservation);
            }
            (candidate.number, agreeing) = (found.number.saturating_add(1), 0);
        }
        Page { reservations, next: Some(candidate) }
    }
}

fn merge(responses: Responses, most: usize) -> Listing {
    let mut listing = Listing::default();
    for (node, response) in responses {
        match response {
            Some(Response::Listed(page)) => {
                listing.reservations.extend(page.reservations);
                listing.next = listing.next.into_iter().chain(page.next).min();
            }
            _ => listing.missing.push(node),
        }
    }
    let Listing { reservations, next, .. } = &mut listing;
    reservations.sort_by_key(|reservation| reservation.id);
    reservations.dedup_by_key(|reservation| reservation.id);
    *next = next.iter().copied().chain(reservations.get(most).map(|reservation| reservation.id)).min();
    reservations.retain(|reservation| next.is_none_or(|next| reservation.id < next));
    listing
}

impl Limiter {
    pub fn list(&self, now: Now, search: Search, done: Done<Listing>) {
        let most = search.most;
        if !(1..=MAX_PAGE).contains(&most) {
            return done(Err(Invalid::field("count", format!("a page holds 1 to {MAX_PAGE}")).into()));
        } else if search.labels.len() > MAX_LABELS {
            return done(Err(Invalid::field("where", format!("name at most {MAX_LABELS} labels")).into()));
        } else if !self.is_member() {
            return done(Err(Failed::not_a_member()));
        }
        let then = move |_: &Limiter, _, responses| done(Ok(merge(responses, most)));
        self.ask(now, Tenant::default(), self.members(), Question::List(search), Span::ZERO, then);
    }
}
