//! The gRPC port: Envoy's rate limit service, health and reflection.

mod descriptors;
pub(crate) mod import;
mod rate_limit;
#[cfg(test)]
mod tests;
mod wire;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::Response;
use http::{Request, StatusCode};
use hyper::body::Incoming;
use tonic::Status;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};

use crate::Node;
use crate::access::Access;
use crate::http::{Handler, read_body};

#[allow(clippy::all, reason = "generated")]
mod messages {
    include!(concat!(env!("OUT_DIR"), "/messages.rs"));
}

const SERVICE: &str = "envoy.service.ratelimit.v3.RateLimitService";
const SHOULD_RATE_LIMIT: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const REFLECTION: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/reflection.bin"));
/// Several times the 60 KiB of headers from which Envoy builds a call.
const MAX_CALL_BYTES: usize = 256 << 10;
const HEALTH_INTERVAL: Duration = Duration::from_millis(200);

/// Serves `ShouldRateLimit` itself, which spares each call tonic's router and buffers.
pub(crate) struct Grpc {
    node: Node,
    access: Arc<Access>,
    others: Router,
}

impl Grpc {
    pub fn new(node: &Node, access: Arc<Access>) -> anyhow::Result<Grpc> {
        let (reporter, health) = health_reporter();
        node.spawn(report_health(node.clone(), reporter));
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(REFLECTION)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let others =
            Routes::new(health).add_service(reflection().build_v1()?).add_service(reflection().build_v1alpha()?);
        Ok(Grpc { node: node.clone(), access, others: others.prepare().into_axum_router() })
    }

    async fn should_rate_limit(&self, request: Request<Incoming>) -> Result<Response, Status> {
        let (head, body) = request.into_parts();
        self.access.authorize_check(&head.headers).map_err(|problem| match problem.status {
            401 => Status::unauthenticated(problem.detail),
            _ => Status::permission_denied(problem.detail),
        })?;
        let max_wait = wire::timeout(&head.headers).map(rate_limit::wait_within);
        let answer = match read_body(body, MAX_CALL_BYTES).await {
            Ok(frame) => rate_limit::decide(&self.node, &wire::decode(frame)?, max_wait).await?,
            Err(problem) if problem.status == StatusCode::PAYLOAD_TOO_LARGE => rate_limit::refuse_unjudged(0),
            Err(problem) => return Err(Status::invalid_argument(problem.detail)),
        };
        Ok(wire::respond(head.headers, &answer))
    }
}

impl Handler for Grpc {
    async fn handle(&self, request: Request<Incoming>, peer: IpAddr) -> Response {
        if request.uri().path() != SHOULD_RATE_LIMIT {
            return self.others.handle(request, peer).await;
        }
        self.should_rate_limit(request).await.unwrap_or_else(Status::into_http)
    }
}

/// Follows `/readyz`, for the whole server and for the service.
async fn report_health(node: Node, reporter: HealthReporter) {
    let mut reported = None;
    loop {
        let status = if node.limiter().is_ready() { ServingStatus::Serving } else { ServingStatus::NotServing };
        if reported.replace(status) != Some(status) {
            reporter.set_service_status("", status).await;
            reporter.set_service_status(SERVICE, status).await;
        }
        tokio::time::sleep(HEALTH_INTERVAL).await;
    }
}
