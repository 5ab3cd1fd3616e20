//! Who may call which route.

mod browser;
#[cfg(test)]
mod tests;
mod tokens;

use std::sync::Arc;

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use axum::Router;
use axum::extract::{FromRequestParts, Request};
use axum::middleware::{Next, from_fn};
use http::StatusCode;
use http::request::Parts;
pub use tokens::{Holder, Role, Tokens};

use crate::http::{Fields, Problem};
use crate::{Config, Node};

/// Takes the place of `Authorization` where a proxy fills that with its own client's credentials.
pub const TOKEN_HEADER: &str = "quotamesh-token";

/// The name of the caller's token, for the audit trail. Handlers take it as an extractor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Actor(pub Arc<str>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Public,
    Admin,
}

pub struct Access {
    tokens: Option<ArcSwap<Tokens>>,
    open_checks: bool,
    /// The ports that listen beyond loopback.
    exposed: Vec<Port>,
}

impl Actor {
    /// Every caller of a node that has no tokens.
    pub const ANONYMOUS: &str = "anonymous";

    pub fn name(&self) -> &str {
        &self.0
    }
}

impl<S: Sync> FromRequestParts<S> for Actor {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Actor, Problem> {
        Ok(parts.extensions.get().cloned().unwrap_or_else(|| Actor(Actor::ANONYMOUS.into())))
    }
}

/// The role that a route needs; `None` if it is open to all. A new route is closed until it is named here.
fn role_for(port: Port, request: &Parts) -> Option<Role> {
    let segments: Vec<&str> = request.uri.path().split('/').skip(1).collect();
    match (port, request.method.is_safe(), segments.as_slice()) {
        // The dashboard's own files hold no data: the page asks for a token.
        (_, true, ["healthz" | "readyz" | "openapi.json"]) | (Port::Admin, true, [""] | ["assets", ..]) => None,
        (_, _, ["v1", "check", ..]) | (Port::Public, _, ["v1", "auth" | "reservations" | "events", ..]) => {
            Some(Role::Check)
        }
        (_, true, _) | (Port::Admin, _, ["v1", "catalog", "diff"]) => Some(Role::Read),
        (Port::Admin, _, ["v1", "increases", _, "approve" | "deny"]) => Some(Role::Approve),
        _ => Some(Role::Edit),
    }
}

fn presented(headers: &impl Fields) -> Option<&[u8]> {
    let bearer = || {
        let (scheme, token) = headers.first("authorization")?.split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)
    };
    headers.first(TOKEN_HEADER).or_else(bearer).map(<[u8]>::trim_ascii)
}

fn forbidden(detail: impl std::fmt::Display) -> Problem {
    Problem::new(StatusCode::FORBIDDEN, detail)
}

impl Access {
    /// Reads `--tokens-file` now and at each SIGHUP.
    pub(crate) fn start(node: &Node) -> anyhow::Result<Arc<Access>> {
        let access = Arc::new(Access::open(node.config())?);
        let (reloaded, path, mut reloads) = (access.clone(), node.config().tokens_file.clone(), node.watch_reloads());
        node.spawn(async move {
            let Some((tokens, path)) = reloaded.tokens.as_ref().zip(path) else { return };
            while reloads.changed().await.is_ok() {
                match Tokens::load(&path) {
                    Ok(loaded) => {
                        tracing::info!(tokens = loaded.holders().count(), "read --tokens-file again");
                        tokens.store(Arc::new(loaded));
                    }
                    Err(error) => tracing::error!("the earlier tokens stay in force: {error:#}"),
                }
            }
        });
        Ok(access)
    }

    fn open(config: &Config) -> anyhow::Result<Access> {
        let tokens = config.tokens_file.as_deref().map(Tokens::load).transpose().context("--tokens-file")?;
        let mut exposed = Vec::new();
        for (flag, address, port) in [
            ("--http", config.http, Some(Port::Public)),
            ("--grpc", config.grpc, None),
            ("--admin", config.admin, Some(Port::Admin)),
        ] {
            if !address.ip().to_canonical().is_loopback() {
                ensure!(
                    tokens.is_some() || config.open_checks,
                    "{flag} {address} listens beyond loopback: give --tokens-file (see `quotamesh token new`), \
                     or --open-checks to let anyone who can reach it spend limits"
                );
                exposed.extend(port);
            }
        }
        Ok(Access { tokens: tokens.map(ArcSwap::from_pointee), open_checks: config.open_checks, exposed })
    }

    /// For checks that pass no [`guard`](Self::guard). It allocates nothing, and is free without tokens.
    #[inline]
    pub fn authorize_check(&self, headers: &impl Fields) -> Result<(), Problem> {
        match &self.tokens {
            Some(tokens) if !self.open_checks => holder(&tokens.load(), headers, Role::Check).map(drop),
            _ => Ok(()),
        }
    }

    /// Puts every route of `router`, and its fallback, behind the role that it needs.
    pub fn guard(self: &Arc<Access>, port: Port, router: Router) -> Router {
        let access = self.clone();
        router.layer(from_fn(move |request: Request, next: Next| {
            let (mut parts, body) = request.into_parts();
            let admitted = access.admit(port, &mut parts);
            async move {
                admitted?;
                Ok::<_, Problem>(next.run(Request::from_parts(parts, body)).await)
            }
        }))
    }

    fn admit(&self, port: Port, request: &mut Parts) -> Result<(), Problem> {
        let Some(role) = role_for(port, request) else { return Ok(()) };
        if let Some(tokens) = self.tokens.as_ref().filter(|_| role != Role::Check || !self.open_checks) {
            let actor = holder(&tokens.load(), &request.headers, role)?.actor.clone();
            request.extensions.insert(actor);
            return Ok(());
        }
        if role != Role::Check && self.exposed.contains(&port) {
            return Err(forbidden("beyond loopback, this route needs a token; start the node with --tokens-file"));
        }
        // A proxy copies its own client's headers, a browser's among them, into forward authentication.
        let is_forwarded = port == Port::Public && request.uri.path().starts_with("/v1/auth/");
        if !is_forwarded && browser::is_from_another_site(request, role == Role::Check) {
            return Err(forbidden(
                "without a token, other sites' pages and host names are refused; \
                 call localhost or an IP address, or start the node with --tokens-file",
            ));
        }
        Ok(())
    }
}

fn holder<'a>(tokens: &'a Tokens, headers: &impl Fields, role: Role) -> Result<&'a Holder, Problem> {
    let unauthorized = |detail| Problem::new(StatusCode::UNAUTHORIZED, detail);
    let token =
        presented(headers).ok_or_else(|| unauthorized("send `Authorization: Bearer TOKEN`, or give --token"))?;
    match tokens.holder_of(token) {
        Some(holder) if holder.may(role) => Ok(holder),
        Some(holder) => Err(forbidden(format_args!("the token {:?} lacks the role `{role}`", holder.actor.name()))),
        None => Err(unauthorized("the token is not in this node's --tokens-file")),
    }
}
