//! `ShouldRateLimit`. Envoy lets a request through on an error or a late answer, so whatever its client can
//! cause is a prompt `OVER_LIMIT`.

use bytes::Bytes;
use quotamesh_protocol::Span;
use quotamesh_protocol::request::{Charge, Decision, LimitStatus, MAX_CHARGES, MAX_LABELS, Request};
use smallvec::SmallVec;
use tonic::Status;

use super::descriptors;
use super::messages::envoy::config::core::v3::HeaderValue;
use super::messages::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use super::messages::envoy::service::ratelimit::v3::rate_limit_response::rate_limit::Unit;
use super::messages::envoy::service::ratelimit::v3::rate_limit_response::{Code, DescriptorStatus, RateLimit};
use super::messages::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use crate::check::{Labels, borrowed};
use crate::http::headers::{tightness, write_rate_headers};
use crate::http::{DEGRADED, Draft};
use crate::{Node, Verdict};

/// Kept back from a deadline for the way to and from Envoy, and for a busy machine.
const DEADLINE_MARGIN: Span = Span::from_millis(50);
const DAY: u64 = 86_400;

/// The longest wait for a loan that still answers well within `timeout`: none at Envoy's default of 20 ms.
pub(super) fn wait_within(timeout: Span) -> Span {
    Span(timeout.0.saturating_sub(DEADLINE_MARGIN.0)).scaled(3, 4)
}

pub(super) async fn decide(
    node: &Node,
    call: &RateLimitRequest,
    max_wait: Option<Span>,
) -> Result<RateLimitResponse, Status> {
    if call.domain.is_empty() {
        return Err(Status::invalid_argument("domain is empty: set it to the name of a resource"));
    }
    if call.descriptors.is_empty() {
        return Err(Status::invalid_argument("descriptors is empty"));
    }
    let count = call.descriptors.len();
    if count > MAX_CHARGES || call.descriptors.iter().any(|descriptor| descriptor.entries.len() >= MAX_LABELS) {
        return Ok(refuse_unjudged(count));
    }
    Ok(match start(node, call, max_wait).await {
        Ok(decision) => answer(call, &decision),
        Err(invalid) => {
            tracing::debug!(%invalid, "refused a call from Envoy that cannot be judged");
            refuse_unjudged(count)
        }
    })
}

/// For a call that is past a limit on sizes.
pub(super) fn refuse_unjudged(descriptors: usize) -> RateLimitResponse {
    let status = DescriptorStatus { code: Code::OverLimit.into(), ..DescriptorStatus::default() };
    RateLimitResponse { overall_code: status.code, statuses: vec![status; descriptors], ..RateLimitResponse::default() }
}

/// A refund would make tokens, so a descriptor that asks for one is neither charged nor judged.
fn is_charged(descriptor: &RateLimitDescriptor) -> bool {
    !descriptor.is_negative_hits
}

fn start(node: &Node, call: &RateLimitRequest, max_wait: Option<Span>) -> Verdict {
    let text = String::from_utf8_lossy;
    let charged = || call.descriptors.iter().filter(|descriptor| is_charged(descriptor));
    let owned: SmallVec<[Labels; 2]> = charged()
        .map(|descriptor| {
            descriptors::labels(descriptor.entries.iter().map(|entry| (text(&entry.key), text(&entry.value))))
        })
        .collect();
    let labels: SmallVec<[_; 2]> = owned.iter().map(borrowed).collect();
    let (resource, default_amount) = (text(&call.domain), u64::from(call.hits_addend.max(1)));
    let charges: SmallVec<[Charge; 2]> = (charged().zip(&labels))
        .map(|(descriptor, labels)| Charge {
            resource: &resource,
            labels,
            amount: descriptor.hits_addend.unwrap_or(default_amount),
        })
        .collect();
    if charges.is_empty() {
        return Ok(Decision::default()).into();
    }
    node.check(&Request { charges: &charges, max_wait, lenient: true, ..Request::default() })
}

fn answer(call: &RateLimitRequest, decision: &Decision) -> RateLimitResponse {
    let mut next_charge = 0;
    let status = |descriptor| {
        let charge = is_charged(descriptor).then_some(next_charge);
        next_charge += u8::from(charge.is_some());
        let tightest =
            decision.limits.iter().filter(|limit| Some(limit.charge) == charge).min_by_key(|limit| tightness(limit));
        let unlimited = DescriptorStatus { code: Code::Ok.into(), ..DescriptorStatus::default() };
        tightest.map_or(unlimited, |limit| status_of(limit, decision))
    };
    let header = |key: &'static str, value: Bytes| HeaderValue { key: key.into(), value };
    let (mut draft, mut response_headers_to_add) = (Draft::default(), Vec::new());
    write_rate_headers(decision, &mut draft);
    draft.split(|name, value| response_headers_to_add.push(header(name, value)));
    RateLimitResponse {
        overall_code: code(!decision.is_allowed()),
        statuses: call.descriptors.iter().map(status).collect(),
        response_headers_to_add,
        request_headers_to_add: decision.degraded.then(|| header(DEGRADED, "true".into())).into_iter().collect(),
    }
}

fn code(is_refused: bool) -> i32 {
    if is_refused { Code::OverLimit } else { Code::Ok }.into()
}

fn status_of(limit: &LimitStatus, decision: &Decision) -> DescriptorStatus {
    let (count, unit) = per_unit(limit.quota, limit.window);
    let saturated = |count| u32::try_from(count).unwrap_or(u32::MAX);
    let name = Bytes::copy_from_slice(limit.name.as_bytes());
    DescriptorStatus {
        code: code(!decision.is_allowed() && limit.refusal.is_some()),
        current_limit: Some(RateLimit { requests_per_unit: saturated(count), unit: unit.into(), name }),
        limit_remaining: saturated(limit.remaining),
        // Envoy drops the fraction of a second, and a client would then come back early.
        duration_until_reset: limit
            .reset
            .map(|reset| prost_types::Duration { seconds: reset.secs_rounded_up() as i64, nanos: 0 }),
    }
}

/// `quota` in each `window`, in one of Envoy's units: `10/30s` is 20 a minute.
fn per_unit(quota: u64, window: Option<Span>) -> (u64, Unit) {
    let Some(window) = window.filter(|window| *window > Span::ZERO) else { return (quota, Unit::Unknown) };
    // A calendar's days, weeks, months and years vary in length, so each unit has a shortest and a longest.
    let units = [
        (Unit::Second, 1, 1),
        (Unit::Minute, 60, 60),
        (Unit::Hour, 3_600, 3_600),
        (Unit::Day, DAY - 3_600, DAY + 3_600),
        (Unit::Week, 7 * DAY - 3_600, 7 * DAY + 3_600),
        (Unit::Month, 28 * DAY - 3_600, 31 * DAY + 3_600),
        (Unit::Year, 365 * DAY - 3_600, 366 * DAY + 3_600),
    ];
    let Some((unit, shortest, longest)) = units.into_iter().find(|(.., longest)| window <= Span::from_secs(*longest))
    else {
        return (quota, Unit::Unknown);
    };
    if window >= Span::from_secs(shortest) {
        return (quota, unit);
    }
    let scaled = u128::from(quota) * u128::from(Span::from_secs(shortest.midpoint(longest)).0) / u128::from(window.0);
    (u64::try_from(scaled).unwrap_or(u64::MAX), unit)
}
