//! The routes of reservations and adjustments. Every decision is the protocol's.

pub(crate) mod adjustments;
mod routes;
pub(crate) mod sheet;
mod view;

use axum::Router;
use axum::routing::{get, post};
use quotamesh_protocol::reservation::{Action, Done, Failed, Reservation, ReservationId};
use tokio::sync::oneshot;
use utoipa::OpenApi;

pub(crate) use self::routes::reserve;
use crate::Node;
use crate::http::{Post, Problem};

pub(crate) const PATH: &str = "/v1/reservations";

#[derive(OpenApi)]
#[openapi(paths(
    routes::reserve,
    routes::list,
    routes::read,
    routes::commit,
    routes::cancel,
    routes::extend,
    routes::release
))]
pub(crate) struct Api;

#[derive(OpenApi)]
#[openapi(paths(adjustments::adjust, adjustments::batch))]
pub(crate) struct AdminApi;

/// The public routes, and the admin port's.
pub(crate) fn routes(node: &Node) -> (Router, Router) {
    let public = Router::new()
        .route(PATH, Post::Reserve.routed().get(routes::list))
        .route("/v1/reservations/{id}", get(routes::read))
        .route("/v1/reservations/{id}/commit", post(routes::commit))
        .route("/v1/reservations/{id}/cancel", post(routes::cancel))
        .route("/v1/reservations/{id}/extend", post(routes::extend))
        .route("/v1/reservations/{id}/release", post(routes::release));
    let admin = Router::new()
        .route("/v1/adjustments", post(adjustments::adjust))
        .route("/v1/adjustments/batch", post(adjustments::batch));
    (public.with_state(node.clone()), admin.with_state(node.clone()))
}

/// Starts what `begin` does at once, and gives its outcome to be awaited.
fn outcome_of<T: Send + 'static>(begin: impl FnOnce(Done<T>)) -> impl Future<Output = Result<T, Failed>> + 'static {
    let (sender, receiver) = oneshot::channel();
    begin(Box::new(move |outcome| _ = sender.send(outcome)));
    async { receiver.await.unwrap_or_else(|_| Err(Failed::busy())) }
}

impl Node {
    /// Reads, commits, cancels, extends or releases a reservation, whichever node has it. One is made by
    /// [`check`](Node::check), with `reserve_for` and a `request_id`.
    pub async fn act_on(&self, id: ReservationId, action: Action) -> Result<Reservation, Failed> {
        outcome_of(|done| self.limiter().act(self.now(), id, action, done)).await
    }
}

impl From<Failed> for Problem {
    fn from(failed: Failed) -> Problem {
        match failed {
            Failed::Invalid(invalid) => invalid.into(),
            Failed::Unknown(detail) => Problem::not_found(detail),
            Failed::Conflict(detail) => Problem::conflict(detail),
            Failed::Unreachable(detail) => Problem::unavailable(detail),
        }
    }
}
