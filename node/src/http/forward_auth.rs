//! `GET /v1/auth/{resource}`: the check that nginx, Traefik and Caddy make.

use std::net::IpAddr;

use arc_swap::ArcSwap;
use percent_encoding::percent_decode_str;
use quotamesh_protocol::Span;
use quotamesh_protocol::request::{Charge, Request};
use utoipa::OpenApi;

use super::headers::write_rate_headers;
use super::mapping::Mappings;
use super::{Answer, DEGRADED, Draft, Fields, Problem, write_decision};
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
pub(super) async fn forward_auth(
    node: &Node,
    mappings: &ArcSwap<Mappings>,
    name: &str,
    headers: &impl Fields,
    peer: IpAddr,
    draft: &mut Draft,
) -> Result<(), Problem> {
    let (verdict, refusal_status) = {
        let (name, mappings) = (percent_decode_str(name).decode_utf8_lossy(), mappings.load());
        let mapping = mappings.get(&name);
        let values = mapping.labels(headers, peer)?;
        let labels = borrowed(&values);
        let resource = mapping.resource.as_deref().unwrap_or(&name);
        let charges = [Charge { resource, labels: &labels, amount: mapping.amount(headers)? }];
        let max_wait = mapping.max_wait_ms.map(Span::from_millis);
        (node.check(&Request { charges: &charges, max_wait, ..Request::default() }), mapping.refusal_status.0)
    };
    let decision = verdict.await?;
    if !decision.is_allowed() {
        write_decision(&decision, draft);
        draft.status = refusal_status;
        return Ok(());
    }
    // No proxy reads the body of an allowed check, and some drop a connection that has one.
    write_rate_headers(&decision, draft);
    if decision.degraded {
        draft.header(DEGRADED, "true");
    }
    Ok(())
}
