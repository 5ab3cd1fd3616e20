//! Keeps web pages away from a port that has no tokens, which the operator's browser could reach for them.

use std::net::IpAddr;

use http::header::{HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;

/// Whether a page from somewhere else made this request. With `any_host`, callers that are plainly
/// not browsers may use any name for this node.
pub(super) fn is_from_another_site(request: &Parts, any_host: bool) -> bool {
    let header = |name: &str| request.headers.get(name).map(|value| value.to_str().unwrap_or("?"));
    let host = header(HOST.as_str()).or(request.uri.authority().map(Authority::as_str));
    let (origin, site) = (header(ORIGIN.as_str()), header("sec-fetch-site"));
    let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, authority)| Some(authority) == host);
    let checks_host = !any_host || origin.is_some() || site.is_some();
    site.is_some_and(|site| !["same-origin", "none"].contains(&site))
        || origin.is_some_and(|origin| !is_own(origin))
        || (checks_host && host.is_some_and(could_be_rebound))
}

/// A page can point its own host name at loopback, and then looks like this node's own page.
fn could_be_rebound(host: &str) -> bool {
    let Ok(authority) = host.parse::<Authority>() else { return true };
    let name = authority.host().trim_matches(['[', ']']);
    !name.eq_ignore_ascii_case("localhost") && name.parse::<IpAddr>().is_err()
}
