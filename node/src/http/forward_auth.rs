//! `GET /v1/auth/{resource}`: the check that nginx, Traefik and Caddy make.

use std::net::IpAddr;

use axum::response::Response;
use http::{HeaderMap, StatusCode};
use percent_encoding::percent_decode_str;
use quotamesh_protocol::Span;
use quotamesh_protocol::request::{Charge, Request};
use utoipa::OpenApi;

use super::answer::respond_reusing;
use super::mapping::Mappings;
use super::{Answer, Problem, add_rate_headers};
use crate::Node;
use crate::check::borrowed;

#[derive(OpenApi)]
#[openapi(paths(forward_auth))]
pub(crate) struct Api;

/// Check a request on behalf of a proxy
///
/// The labels and the amount come from the node's `--auth-file`. The query is ignored.
#[utoipa::path(get, path = "/v1/auth/{resource}", params(("resource" = String, Path, example = "api")), responses(
    (status = 200, description = "Allowed"),
    (status = 403, description = "Refused, where `refusal_status = 403`", body = Answer),
    (status = 429, description = "Refused", body = Answer),
))]
pub(super) fn forward_auth(
    node: &Node,
    mappings: &Mappings,
    name: &str,
    mut headers: HeaderMap,
    peer: IpAddr,
) -> Result<impl Future<Output = Result<Response, Problem>> + use<>, Problem> {
    let name = percent_decode_str(name).decode_utf8_lossy();
    let mapping = mappings.get(&name);
    let verdict = {
        let values = mapping.labels(&headers, peer)?;
        let labels = borrowed(&values);
        let resource = mapping.resource.as_deref().unwrap_or(&name);
        let charges = [Charge { resource, labels: &labels, amount: mapping.amount(&headers)? }];
        let max_wait = mapping.max_wait_ms.map(Span::from_millis);
        node.check(&Request { charges: &charges, max_wait, ..Request::default() })
    };
    let refusal_status: StatusCode = mapping.refusal_status.0;
    Ok(async move {
        let decision = verdict.await?;
        if !decision.is_allowed() {
            let mut response = respond_reusing(headers, &decision);
            *response.status_mut() = refusal_status;
            return Ok(response);
        }
        // No proxy reads the body of an allowed check, and some drop a connection that has one.
        let mut response = Response::default();
        headers.clear();
        add_rate_headers(&decision, &mut headers);
        if decision.degraded {
            headers.insert(super::DEGRADED, const { http::HeaderValue::from_static("true") });
        }
        *response.headers_mut() = headers;
        Ok(response)
    })
}
