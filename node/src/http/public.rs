//! The public port. Checks are served here, ahead of the router, whose matching and layers cost more than a check.

use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use axum::Router;
use axum::response::{IntoResponse, Response};
use http::header::{ALLOW, ORIGIN};
use http::{Method, Request};
use hyper::body::Incoming;

use super::forward_auth::forward_auth;
use super::mapping::Mappings;
use super::{Handler, MAX_BODY_BYTES, Problem, checks, read_body};
use crate::Node;
use crate::access::Access;

const AUTH_PREFIX: &str = "/v1/auth/";

pub(super) struct Public {
    pub node: Node,
    pub access: Arc<Access>,
    pub mappings: Arc<ArcSwap<Mappings>>,
    pub router: Router,
}

enum Route {
    Check,
    Batch,
    Auth,
}

fn route_of(request: &Request<Incoming>) -> Option<Route> {
    // A browser names an origin with every POST, and the router's guard decides which pages may call.
    let is_direct_post = || request.method() == Method::POST && !request.headers().contains_key(ORIGIN);
    match request.uri().path() {
        checks::CHECK => is_direct_post().then_some(Route::Check),
        checks::BATCH => is_direct_post().then_some(Route::Batch),
        path => path.starts_with(AUTH_PREFIX).then_some(Route::Auth),
    }
}

impl Handler for Public {
    async fn handle(&self, request: Request<Incoming>, peer: IpAddr) -> Response {
        let Some(route) = route_of(&request) else { return self.router.handle(request, peer).await };
        let (head, body) = request.into_parts();
        let served = async move {
            self.access.authorize_check(&head.headers)?;
            match route {
                Route::Check => checks::check(&self.node, head.headers, &read_body(body, MAX_BODY_BYTES).await?).await,
                Route::Batch => {
                    Box::pin(checks::batch(&self.node, head.headers, &read_body(body, MAX_BODY_BYTES).await?)).await
                }
                Route::Auth if matches!(head.method, Method::GET | Method::HEAD) => {
                    let name = &head.uri.path()[AUTH_PREFIX.len()..];
                    let answer = forward_auth(&self.node, &self.mappings.load(), name, head.headers, peer)?;
                    answer.await
                }
                Route::Auth => Ok(([(ALLOW, "GET,HEAD")], Problem::wrong_method(&head.method)).into_response()),
            }
        };
        served.await.unwrap_or_else(IntoResponse::into_response)
    }
}
