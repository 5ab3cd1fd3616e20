//! A tower layer that checks each request in process.

use std::sync::Arc;
use std::task::{Context, Poll};

use axum::response::{IntoResponse, Response};
use futures_util::future::BoxFuture;
use http::request::Parts;
use quotamesh_protocol::request::{Charge, Request};
use tower::{Layer, Service};

use crate::check::borrowed;
use crate::http::{Problem, add_rate_headers, respond};
use crate::{Node, Verdict};

type Reader<T> = Arc<dyn Fn(&Parts) -> T + Send + Sync>;

/// Charges each request to a resource, and answers a refusal itself, as `POST /v1/check` would.
///
/// An allowed request reaches the inner service with its [`Decision`](crate::Decision) as an extension, and its
/// response gains the `RateLimit` headers.
///
/// ```no_run
/// # fn limit(app: axum::Router, node: quotamesh::Node) -> axum::Router {
/// let per_path = quotamesh::RateLimitLayer::new(node, "api").label("path", |request| Some(request.uri.path().into()));
/// app.layer(per_path)
/// # }
/// ```
#[derive(Clone)]
pub struct RateLimitLayer(Arc<Rules>);

#[derive(Clone)]
struct Rules {
    node: Node,
    resource: String,
    labels: Vec<(String, Reader<Option<String>>)>,
    amount: Reader<u64>,
}

/// The service that [`RateLimitLayer`] makes.
#[derive(Clone)]
pub struct RateLimited<S> {
    rules: Arc<Rules>,
    inner: S,
}

impl RateLimitLayer {
    /// Charges 1 to `resource`, with no labels.
    pub fn new(node: Node, resource: impl Into<String>) -> RateLimitLayer {
        RateLimitLayer(Arc::new(Rules { node, resource: resource.into(), labels: Vec::new(), amount: Arc::new(|_| 1) }))
    }

    /// Reads a label from each request. Without one that a limit counts by, the request is answered 400.
    pub fn label(
        mut self,
        name: impl Into<String>,
        read: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).labels.push((name.into(), Arc::new(read)));
        self
    }

    /// Reads each request's cost.
    pub fn amount(mut self, read: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).amount = Arc::new(read);
        self
    }
}

impl Rules {
    fn check(&self, head: &Parts) -> Verdict {
        let values = self.labels.iter().filter_map(|(name, read)| Some((name.into(), read(head)?.into()))).collect();
        let labels = borrowed(&values);
        let charges = [Charge { resource: &self.resource, labels: &labels, amount: (self.amount)(head) }];
        self.node.check(&Request { charges: &charges, ..Request::default() })
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimited<S>;

    fn layer(&self, inner: S) -> RateLimited<S> {
        RateLimited { rules: self.0.clone(), inner }
    }
}

impl<S, B> Service<http::Request<B>> for RateLimited<S>
where
    S: Service<http::Request<B>, Response: IntoResponse, Future: Send> + Clone + Send + 'static,
    B: Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response, S::Error>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        // It is this service that was polled ready, not its clone.
        let clone = self.inner.clone();
        let mut inner = std::mem::replace(&mut self.inner, clone);
        let (mut head, body) = request.into_parts();
        let verdict = self.rules.check(&head);
        Box::pin(async move {
            let decision = match verdict.await {
                Ok(decision) if decision.is_allowed() => decision,
                Ok(refusal) => return Ok(respond(&refusal)),
                Err(invalid) => return Ok(Problem::from(invalid).into_response()),
            };
            head.extensions.insert(decision.clone());
            let mut response = inner.call(http::Request::from_parts(head, body)).await?.into_response();
            add_rate_headers(&decision, response.headers_mut());
            Ok(response)
        })
    }
}

#[cfg(test)]
mod tests {
    use axum::body::Body;
    use axum::{Extension, Router, routing};
    use tower::ServiceExt;

    use super::*;
    use crate::Decision;
    use crate::http::fixture::Fixture;

    #[tokio::test]
    async fn the_layer_charges_each_request_and_answers_refusals_itself() {
        let node =
            Fixture::start(r#"limit = [{ name = "l", resource = "api", per = ["user"], rate = "4/day" }]"#).await;
        let layer = RateLimitLayer::new(node.running.node.clone(), "api")
            .label("user", |request| request.uri.query().map(Into::into))
            .amount(|_| 2);
        let remaining = async |Extension(decision): Extension<Decision>| [("left", decision.limits[0].remaining)];
        let app = Router::new().route("/", routing::get(remaining)).layer(layer);
        let get = async |uri| app.clone().oneshot(http::Request::get(uri).body(Body::empty()).unwrap()).await.unwrap();

        let allowed = get("/?ann").await;
        assert_eq!(allowed.headers()["left"], "2");
        assert_eq!(allowed.headers()["ratelimit-policy"], r#""l";q=4;w=86400"#);
        assert_eq!(get("/?ann").await.status(), 200);
        let refused = get("/?ann").await;
        assert_eq!((refused.status().as_u16(), refused.headers().get("left")), (429, None));
        assert!(refused.headers().contains_key("retry-after"));
        assert_eq!([get("/?bob").await.status(), get("/").await.status()], [200, 400]);
        node.stop().await;
    }
}
