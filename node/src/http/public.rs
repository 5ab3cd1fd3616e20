//! The public port. Checks are served here, ahead of the router, whose matching and layers cost more than a check.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use arc_swap::ArcSwap;
use axum::Router;
use axum::extract::State;
use axum::response::Response;
use axum::routing::{MethodRouter, post};
use http::{HeaderMap, Request};
use hyper::body::Incoming;

use super::forward_auth::forward_auth;
use super::mapping::Mappings;
use super::{Draft, Fields, Handler, MAX_BODY_BYTES, Problem, checks, read_body};
use crate::access::Access;
use crate::{Node, reservations};

const AUTH_PREFIX: &str = "/v1/auth/";

pub(crate) struct Public {
    pub(super) node: Node,
    pub(super) access: Arc<Access>,
    pub(super) mappings: Arc<ArcSwap<Mappings>>,
    pub(super) router: Router,
}

/// What is served without the router.
#[derive(Clone, Copy)]
pub(super) enum Route<'a> {
    Post(Post),
    /// With the rest of the path.
    Auth(&'a str),
    /// With a method that forward authentication does not take.
    WrongMethod(&'a str),
}

/// A route that decides what its body asks.
#[derive(Clone, Copy)]
pub(crate) enum Post {
    Check,
    Batch,
    Reserve,
}

impl<'a> Route<'a> {
    pub fn of(method: &'a str, path: &'a str, headers: &impl Fields) -> Option<Route<'a>> {
        let post = match path {
            checks::CHECK => Post::Check,
            checks::BATCH => Post::Batch,
            reservations::PATH if headers.first("sec-fetch-site").is_none() => Post::Reserve,
            _ => {
                let name = path.strip_prefix(AUTH_PREFIX)?;
                let is_allowed = matches!(method, "GET" | "HEAD");
                return Some(if is_allowed { Route::Auth(name) } else { Route::WrongMethod(method) });
            }
        };
        // A browser names an origin with every POST, and the router's guard decides which pages may call.
        (method == "POST" && headers.first("origin").is_none()).then_some(Route::Post(post))
    }
}

impl Post {
    async fn answer(self, node: &Node, body: &[u8], draft: &mut Draft) -> Result<(), Problem> {
        match self {
            Post::Check => checks::check(node, body, draft).await,
            Post::Batch => checks::batch(node, body, draft).await,
            Post::Reserve => reservations::reserve(node, body, draft).await,
        }
    }

    /// For browsers, the admin port and an embedding program.
    pub fn routed(self) -> MethodRouter<Node> {
        post(async move |State(node): State<Node>, body: axum::body::Body| {
            let mut draft = Draft::default();
            self.answer(&node, &read_body(body, MAX_BODY_BYTES).await?, &mut draft).await?;
            Ok::<_, Problem>(draft.into_response(HeaderMap::new()))
        })
    }
}

impl Public {
    /// Fills an empty `draft`. The body is not awaited for a caller who may not check.
    pub(super) async fn answer(
        &self,
        route: Route<'_>,
        headers: &impl Fields,
        body: impl Future<Output = Result<impl Deref<Target = [u8]>, Problem>>,
        peer: IpAddr,
        draft: &mut Draft,
    ) {
        let answered = async {
            self.access.authorize_check(headers)?;
            match route {
                Route::Post(post) => post.answer(&self.node, &body.await?, draft).await,
                Route::Auth(name) => forward_auth(&self.node, &self.mappings, name, headers, peer, draft).await,
                Route::WrongMethod(method) => {
                    draft.header("allow", "GET,HEAD");
                    Err(Problem::wrong_method(method))
                }
            }
        };
        if let Err(problem) = answered.await {
            problem.write(draft);
        }
    }
}

impl Handler for Public {
    async fn handle(&self, request: Request<Incoming>, peer: IpAddr) -> Response {
        let (head, body) = request.into_parts();
        let Some(route) = Route::of(head.method.as_str(), head.uri.path(), &head.headers) else {
            return self.router.handle(Request::from_parts(head, body), peer).await;
        };
        let mut draft = Draft::default();
        self.answer(route, &head.headers, read_body(body, MAX_BODY_BYTES), peer, &mut draft).await;
        draft.into_response(head.headers)
    }

    fn as_public(&self) -> Option<&Public> {
        Some(self)
    }
}
