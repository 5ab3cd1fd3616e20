use std::time::Duration;

use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::checks::MAX_BATCH;
use super::fixture::{Fixture, TOKEN, require_token};
use super::*;

const LIMITS: &str = r#"
    [[limit]]
    name = "tenant-api"
    resource = "api"
    per = ["tenant"]
    rate = "2/day"

    [[limit]]
    name = "tokens"
    resource = "tokens"
    budget = "1000/year"
"#;
const CHECK_TOKENS: &str =
    "POST /v1/check HTTP/1.1\r\nhost: localhost\r\ncontent-length: 21\r\n\r\n{\"resource\":\"tokens\"}";

async fn send(request: RequestBuilder) -> (u16, http::HeaderMap, Value) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.headers().clone(), response.json().await.unwrap_or_default())
}

async fn post(node: &Fixture, path: &str, body: Value) -> (u16, http::HeaderMap, Value) {
    send(Client::new().post(node.url(path)).body(body.to_string())).await
}

fn api(tenant: &str) -> Value {
    json!({"resource": "api", "labels": {"tenant": tenant}})
}

/// The start of the next answer, or nothing if the node closes the connection.
async fn status_line(stream: &mut TcpStream) -> String {
    let mut buffer = [0; 4_096];
    let length = stream.read(&mut buffer).await.unwrap_or(0);
    String::from_utf8_lossy(&buffer[..length.min(12)]).into_owned()
}

#[tokio::test]
async fn a_check_is_allowed_and_then_refused_with_a_time_to_retry() {
    let node = Fixture::start(LIMITS).await;
    let (status, headers, body) = post(&node, "/v1/check", api("acme")).await;
    let limits = json!([{"name": "tenant-api", "limit": 2, "remaining": 1}]);
    assert_eq!((status, body), (200, json!({"allowed": true, "config_version": 1, "limits": limits})));
    assert_eq!(headers["ratelimit-policy"], r#""tenant-api";q=2;w=86400"#);
    assert!(!headers.contains_key("retry-after"));

    post(&node, "/v1/check", api("acme")).await;
    let (status, headers, body) = post(&node, "/v1/check", api("acme")).await;
    assert_eq!((status, &body["reason"], &body["refused_by"]), (429, &json!("over_limit"), &json!(["tenant-api"])));
    let seconds = body["retry_after_ms"].as_u64().unwrap().div_ceil(1_000);
    assert!((43_000..=43_200).contains(&seconds));
    assert_eq!(headers["retry-after"], seconds.to_string());
    assert_eq!(headers["ratelimit"], format!(r#""tenant-api";r=0;t={seconds}"#));

    let (status, headers, body) = post(&node, "/v1/check", json!({"resource": "tokens", "amount": 1_001})).await;
    assert_eq!((status, &body["reason"], headers.get("retry-after")), (429, &json!("never_fits"), None));
    node.stop().await;
}

#[tokio::test]
async fn each_error_is_a_problem_that_names_its_field() {
    let node = Fixture::start(LIMITS).await;
    for (body, expected, field) in [
        (json!({"resource": "api"}), 400, "labels.tenant"),
        (api(&"x".repeat(4_097)), 400, "labels.tenant"),
        (json!({"resource": "tokens", "ttl_ms": 5}), 400, "ttl_ms"),
        (json!({"resource": "nothing"}), 404, "resource"),
        (json!({"resource": "tokens", "config_version": 9}), 409, "config_version"),
    ] {
        let (status, headers, problem) = post(&node, "/v1/check", body).await;
        assert_eq!((status, &problem["status"], &problem["field"]), (expected, &json!(expected), &json!(field)));
        assert_eq!(headers["content-type"], PROBLEM_MEDIA_TYPE);
    }
    let (status, headers, problem) = send(Client::new().get(node.url("/v1/check"))).await;
    assert_eq!((status, &problem["status"], headers["allow"].to_str().unwrap()), (405, &json!(405), "POST"));
    assert_eq!(post(&node, "/v1/chek", json!({})).await.2["status"], 404);
    node.stop().await;
}

#[tokio::test]
async fn a_batch_answers_each_check_in_order() {
    let node = Fixture::start(LIMITS).await;
    let checks = json!([api("a"), {"resource": "nothing"}, api("a"), api("a"), api("b")]);
    let (status, _, body) = post(&node, "/v1/check/batch", json!({"checks": checks})).await;
    let allowed: Vec<&Value> = body["results"].as_array().unwrap().iter().map(|result| &result["allowed"]).collect();
    assert_eq!((status, json!(allowed)), (200, json!([true, false, true, false, true])));
    assert_eq!(body["results"][1]["error"]["status"], 404);

    let (status, _, problem) = post(&node, "/v1/check/batch", json!({"checks": vec![api("c"); MAX_BATCH + 1]})).await;
    assert_eq!((status, &problem["field"]), (400, &json!("checks")));
    assert_eq!(post(&node, "/v1/check", api("c")).await.2["limits"][0]["remaining"], 1, "nothing was charged");
    node.stop().await;
}

#[tokio::test]
async fn the_fast_routes_keep_out_other_sites_and_callers_without_a_token() {
    let node = Fixture::start(LIMITS).await;
    let from = |origin: &str| Client::new().post(node.url("/v1/check")).header("origin", origin).json(&api("a"));
    assert_eq!(send(from("https://other.example")).await.0, 403);
    assert_eq!(send(from(&node.url(""))).await.0, 200);
    node.stop().await;

    let node = Fixture::start_with(LIMITS, require_token).await;
    for request in [
        Client::new().post(node.url("/v1/check")).json(&api("a")),
        Client::new().post(node.url("/v1/check/batch")).json(&json!({"checks": []})),
        Client::new().get(node.url("/v1/auth/tokens")),
    ] {
        assert_eq!(send(request.try_clone().unwrap()).await.0, 401);
        assert_eq!(send(request.bearer_auth(TOKEN)).await.0, 200);
    }
    node.stop().await;
}

#[tokio::test]
async fn forward_authentication_follows_the_mapping_file_as_it_changes() {
    let mapping = "[auth.api]\nlabels.tenant.header = 'X-Tenant'\n";
    let node = Fixture::start_with(LIMITS, |config, folder| {
        std::fs::write(config.listen.auth_file.insert(folder.join("auth.toml")), mapping).unwrap();
    })
    .await;
    let status =
        async |query: &str| send(Client::new().get(node.url("/v1/auth/api") + query).header("x-tenant", "a")).await.0;
    assert_eq!([status("").await, status("?amount=0").await, status("?tenant=b").await], [200, 200, 429]);

    std::fs::write(node.folder.path().join("auth.toml"), format!("{mapping}refusal_status = 403")).unwrap();
    node.running.node.reload();
    let changed = async { while status("").await != 403 {} };
    tokio::time::timeout(Duration::from_secs(30), changed).await.unwrap();
    node.stop().await;
}

#[tokio::test]
async fn only_the_chosen_ports_speak_tls() {
    let (node, certificate) = Fixture::start_with_tls(LIMITS, TlsPort::Http).await;
    let trusted = reqwest::Certificate::from_der(&certificate).unwrap();
    let client = Client::builder().tls_certs_only([trusted]).build().unwrap();
    assert_eq!(send(client.post(format!("https://{}/v1/check", node.addresses.http)).json(&api("a"))).await.0, 200);
    assert!(client.post(node.url("/v1/check")).json(&api("a")).send().await.is_err());
    assert_eq!(send(client.get(format!("http://{}/healthz", node.addresses.admin))).await.0, 200);
    drop(client);
    node.stop().await;
}

#[tokio::test]
async fn what_is_too_large_or_too_many_is_refused_at_once() {
    let node = Fixture::start_with(LIMITS, |config, _| config.listen.max_connections = 1).await;
    let mut first = TcpStream::connect(node.addresses.http).await.unwrap();
    let mut second = TcpStream::connect(node.addresses.http).await.unwrap();
    _ = second.write_all(CHECK_TOKENS.as_bytes()).await;
    assert_eq!(status_line(&mut second).await, "");
    first.write_all(CHECK_TOKENS.replace("21", &(MAX_BODY_BYTES + 1).to_string()).as_bytes()).await.unwrap();
    assert_eq!(status_line(&mut first).await, "HTTP/1.1 413");
    node.stop().await;
}

#[tokio::test]
async fn a_stop_lets_a_request_in_progress_finish() {
    let node = Fixture::start(LIMITS).await;
    let (head, body) = CHECK_TOKENS.split_once("\r\n\r\n").unwrap();
    let mut stream = TcpStream::connect(node.addresses.http).await.unwrap();
    stream.write_all(format!("{head}\r\nexpect: 100-continue\r\n\r\n").as_bytes()).await.unwrap();
    assert_eq!(status_line(&mut stream).await, "HTTP/1.1 100");
    let finish = async {
        tokio::task::yield_now().await;
        stream.write_all(body.as_bytes()).await.unwrap();
        status_line(&mut stream).await
    };
    assert_eq!(tokio::join!(node.stop(), finish).1, "HTTP/1.1 200");
}

#[tokio::test]
async fn a_batch_of_checks_that_wait_lets_other_tasks_run_before_it_has_started_them_all() {
    let fixture = Fixture::start(LIMITS).await;
    let (node, mut draft) = (&fixture.running.node, Draft::default());
    let body = json!({"checks": vec![json!({"resource": "tokens"}); MAX_BATCH]}).to_string();
    let tokens = node.charter().limit("tokens").unwrap().id;
    let mut batch = Box::pin(checks::batch(node, body.as_bytes(), &mut draft));
    assert!(futures_util::FutureExt::now_or_never(&mut batch).is_none());
    assert!((1..100).contains(&node.limiter().counts(tokens).allowed));
    assert!(batch.await.is_ok());
    assert_eq!(node.limiter().counts(tokens).allowed, MAX_BATCH as u64);
    fixture.stop().await;
}
