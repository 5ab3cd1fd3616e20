use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use quotamesh_protocol::Span;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::transport::Channel;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::{ServerReflectionRequest, server_reflection_request::MessageRequest};
use tower::ServiceExt;

use super::messages::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use super::messages::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::Entry;
use super::messages::envoy::service::ratelimit::v3::rate_limit_response::Code::{Ok as Allowed, OverLimit};
use super::messages::envoy::service::ratelimit::v3::rate_limit_response::{Code, rate_limit::Unit};
use super::messages::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use super::{SERVICE, SHOULD_RATE_LIMIT, rate_limit, wire};
use crate::http::TlsPort;
use crate::http::fixture::{Fixture, READER_TOKEN, TOKEN, require_token};

const LIMITS: &str = r#"limit = [
    { name = "parent", resource = "edge", per = ["org"], rate = "10/day" },
    { name = "child", resource = "edge", per = ["user"], rate = "3/12h" },
    { name = "triple", resource = "edge", per = ["a", "b", "c"], rate = "1/day" },
    { name = "cost", resource = "edge", per = ["key"], budget = "100/year", charge_refused = true },
]"#;

/// From text such as `a=1 b=2`.
fn descriptor(entries: &str) -> RateLimitDescriptor {
    let entry = |(key, value): (&str, &str)| Entry { key: key.to_owned().into(), value: value.to_owned().into() };
    RateLimitDescriptor {
        entries: entries.split(' ').filter_map(|text| text.split_once('=')).map(entry).collect(),
        ..Default::default()
    }
}

fn costing(hits: u64, entries: &str) -> RateLimitDescriptor {
    RateLimitDescriptor { hits_addend: Some(hits), ..descriptor(entries) }
}

async fn connect(node: &Fixture) -> Channel {
    Channel::from_shared(format!("http://{}", node.addresses.grpc)).unwrap().connect().await.unwrap()
}

async fn call(node: &Fixture, request: RateLimitRequest) -> Result<RateLimitResponse, tonic::Code> {
    call_over(connect(node).await, &[], request).await
}

async fn call_over(
    channel: Channel,
    headers: &[(&str, &str)],
    request: RateLimitRequest,
) -> Result<RateLimitResponse, tonic::Code> {
    let body = tonic::body::Body::new(http_body_util::Full::new(wire::encode(&request)));
    let head =
        headers.iter().fold(http::Request::post(SHOULD_RATE_LIMIT), |head, &(name, value)| head.header(name, value));
    let response = channel.oneshot(head.body(body).unwrap()).await.map_err(|_| tonic::Code::Unavailable)?;
    if let Some(status) = tonic::Status::from_header_map(response.headers()) {
        return Err(status.code());
    }
    let body = response.into_body().collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["grpc-status"], "0");
    Ok(wire::decode(body.to_bytes()).unwrap())
}

/// The overall code, and each descriptor's code and what remains of its limit.
async fn ask(
    node: &Fixture,
    hits_addend: u32,
    descriptors: &[RateLimitDescriptor],
) -> (Code, Vec<(Code, Option<u32>)>) {
    let request = RateLimitRequest { domain: "edge".into(), descriptors: descriptors.to_vec(), hits_addend };
    let answer = call(node, request).await.unwrap();
    let statuses = answer
        .statuses
        .iter()
        .map(|status| (status.code(), status.current_limit.as_ref().and(Some(status.limit_remaining))));
    (answer.overall_code(), statuses.collect())
}

#[tokio::test]
async fn a_refused_child_does_not_drain_its_parent() {
    let node = Fixture::start(LIMITS).await;
    let both = [descriptor("org=o"), descriptor("user=u")];
    for _ in 0..3 {
        assert_eq!(ask(&node, 0, &both).await.0, Allowed);
    }
    for _ in 0..2 {
        assert_eq!(ask(&node, 0, &both).await, (OverLimit, vec![(Allowed, Some(7)), (OverLimit, Some(0))]));
    }
    let request = RateLimitRequest { domain: "edge".into(), descriptors: vec![descriptor("user=u")], hits_addend: 0 };
    let answer = call(&node, request).await.unwrap();
    let limit = answer.statuses[0].current_limit.as_ref().unwrap();
    assert_eq!((&limit.name[..], limit.requests_per_unit, limit.unit()), (&b"child"[..], 6, Unit::Day));
    let headers: Vec<&Bytes> = answer.response_headers_to_add.iter().map(|header| &header.key).collect();
    assert_eq!(headers, ["ratelimit-policy", "ratelimit", "retry-after"]);
    node.stop().await;
}

#[tokio::test]
async fn descriptors_are_not_merged_and_their_values_do_not_collide() {
    let node = Fixture::start(LIMITS).await;
    assert_eq!(ask(&node, 9, &[descriptor("c=1"), descriptor("a=1 b=1")]).await, (Allowed, vec![(Allowed, None); 2]));
    assert_eq!(ask(&node, 0, &[descriptor("a=x_y b=z c=1")]).await.0, Allowed);
    assert_eq!(ask(&node, 0, &[descriptor("a=x b=y_z c=1")]).await.0, Allowed);
    assert_eq!(ask(&node, 0, &[descriptor("c=1 extra=1 b=y_z a=x")]).await.0, OverLimit);
    assert_eq!(ask(&node, 2, &[descriptor("user=u"), descriptor("user=u")]).await.0, OverLimit, "charges add up");
    node.stop().await;
}

#[tokio::test]
async fn a_descriptors_own_amount_wins_and_looking_or_refunding_changes_nothing() {
    let node = Fixture::start(LIMITS).await;
    assert_eq!(
        ask(&node, 2, &[descriptor("org=a"), costing(5, "org=b")]).await.1,
        [(Allowed, Some(8)), (Allowed, Some(5))]
    );
    let refund = RateLimitDescriptor { is_negative_hits: true, ..costing(5, "org=b") };
    for _ in 0..10 {
        assert_eq!(
            ask(&node, 2, &[refund.clone(), costing(0, "org=b")]).await.1,
            [(Allowed, None), (Allowed, Some(5))]
        );
    }
    assert_eq!(ask(&node, 0, &[refund]).await, (Allowed, vec![(Allowed, None)]));
    node.stop().await;
}

#[tokio::test]
async fn a_cost_reported_after_the_response_is_charged_even_past_the_limit() {
    let node = Fixture::start(LIMITS).await;
    assert_eq!(ask(&node, 0, &[costing(70, "key=k")]).await.0, Allowed);
    assert_eq!(ask(&node, 0, &[costing(0, "key=k")]).await.0, Allowed);
    assert_eq!(ask(&node, 0, &[costing(70, "key=k")]).await.0, OverLimit);
    assert_eq!(ask(&node, 0, &[costing(0, "key=k")]).await, (OverLimit, vec![(OverLimit, Some(0))]));
    node.stop().await;
}

#[tokio::test]
async fn only_a_mistake_in_envoys_own_configuration_is_an_error() {
    let node = Fixture::start(LIMITS).await;
    let request =
        |domain: &'static str, descriptors| RateLimitRequest { domain: domain.into(), descriptors, hits_addend: 0 };
    assert_eq!(call(&node, request("", vec![descriptor("org=o")])).await, Err(tonic::Code::InvalidArgument));
    assert_eq!(call(&node, request("edge", vec![])).await, Err(tonic::Code::InvalidArgument));
    assert_eq!(call(&node, request("other", vec![descriptor("org=o")])).await.unwrap().overall_code(), Allowed);

    let latin1 = RateLimitDescriptor {
        entries: vec![Entry { key: "user".into(), value: vec![0xe9].into() }],
        ..Default::default()
    };
    assert_eq!(ask(&node, 0, &[latin1]).await.1, [(Allowed, Some(2))]);
    for length in [5_000, 300_000] {
        assert_eq!(ask(&node, 0, &[descriptor(&format!("user={}", "x".repeat(length)))]).await.0, OverLimit);
    }
    assert_eq!(ask(&node, 0, &[costing(u64::MAX, "org=o")]).await.0, OverLimit);
    assert_eq!(ask(&node, 0, &vec![descriptor("z=1"); 65]).await.0, OverLimit);
    node.stop().await;
}

fn one_hit() -> RateLimitRequest {
    RateLimitRequest { domain: "edge".into(), descriptors: vec![descriptor("org=o")], hits_addend: 0 }
}

#[tokio::test]
async fn a_call_needs_a_token_that_may_check_and_health_needs_none() {
    let node = Fixture::start_with(LIMITS, require_token).await;
    let remaining = async |headers: &[(&str, &str)]| {
        call_over(connect(&node).await, headers, one_hit()).await.map(|answer| answer.statuses[0].limit_remaining)
    };
    assert_eq!(remaining(&[]).await, Err(tonic::Code::Unauthenticated));
    assert_eq!(remaining(&[("authorization", "Bearer unknown")]).await, Err(tonic::Code::Unauthenticated));
    assert_eq!(remaining(&[("quotamesh-token", READER_TOKEN)]).await, Err(tonic::Code::PermissionDenied));
    assert_eq!(remaining(&[("authorization", &format!("Bearer {TOKEN}"))]).await, Ok(9), "nothing was charged before");
    assert_eq!(remaining(&[("quotamesh-token", TOKEN)]).await, Ok(8));
    HealthClient::new(connect(&node).await).check(HealthCheckRequest::default()).await.unwrap();
    node.stop().await;
}

#[tokio::test]
async fn with_tls_the_port_offers_http2_and_answers_nothing_in_the_clear() {
    let (node, certificate) = Fixture::start_with_tls(LIMITS, TlsPort::Grpc).await;
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate).unwrap();
    let mut config = rustls::ClientConfig::builder_with_provider(Arc::new(crate::crypto::provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".to_vec()];
    let (address, connector) = (node.addresses.grpc, TlsConnector::from(Arc::new(config)));
    let open = tower::service_fn(move |_| {
        let connector = connector.clone();
        async move {
            let stream = connector.connect(address.ip().into(), TcpStream::connect(address).await?).await?;
            assert_eq!(stream.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
            Ok::<_, std::io::Error>(TokioIo::new(stream))
        }
    });
    let endpoint = Channel::from_shared(format!("http://{address}")).unwrap();
    assert_eq!(call_over(endpoint.connect_lazy(), &[], one_hit()).await, Err(tonic::Code::Unavailable));
    let answer = call_over(endpoint.connect_with_connector(open).await.unwrap(), &[], one_hit()).await.unwrap();
    assert_eq!((answer.overall_code(), answer.statuses[0].limit_remaining), (Allowed, 9));
    node.stop().await;
}

#[test]
fn envoys_default_timeout_leaves_no_time_for_a_loan() {
    assert_eq!(rate_limit::wait_within(Span::from_millis(20)), Span::ZERO);
    assert!((Span::from_millis(500)..Span::from_millis(800)).contains(&rate_limit::wait_within(Span::from_secs(1))));
}

#[tokio::test]
async fn health_and_reflection_know_the_service() {
    let node = Fixture::start(LIMITS).await;
    let health = HealthClient::new(connect(&node).await).check(HealthCheckRequest { service: SERVICE.into() }).await;
    assert_eq!(health.unwrap().get_ref().status(), ServingStatus::Serving);

    let message_request = Some(MessageRequest::FileContainingSymbol(SERVICE.into()));
    let question = futures_util::stream::iter([ServerReflectionRequest { host: String::new(), message_request }]);
    let mut answers = ServerReflectionClient::new(connect(&node).await).server_reflection_info(question).await.unwrap();
    assert!(format!("{:?}", answers.get_mut().message().await.unwrap()).contains("FileDescriptorResponse"));
    node.stop().await;
}
