use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::response::Response;
use hyper::body::Incoming;
use tokio::io::DuplexStream;
use tokio::sync::watch;
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{sleep, timeout};

use super::*;
use crate::http::Handler;
use crate::http::fixture::{Fixture, TOKEN, require_token};
use crate::http::listener::{Patience, converse};

const LIMITS: &str = r#"limit = [
    { name = "api", resource = "api", per = ["tenant"], rate = "5/day" },
    { name = "soft", resource = "soft", per = ["tenant"], rate = "1/day", over = "degrade" },
    { name = "disk", resource = "disk", per = ["tenant"], budget = "100/year" },
    { name = "seats", resource = "seats", concurrent = 1, over = "queue", max_wait = "5m" },
]"#;
const MAPPINGS: &str = r#"
    auth.api = { labels.tenant.header = "X-Tenant", amount_header = "X-Cost", refusal_status = 403 }
    auth.soft = { labels.tenant.header = "X-Tenant", amount = 2 }
"#;
/// Stands for a key that no earlier conversation has used.
const KEY: &str = "@@@@@@";
const API: &str = r#"{"resource":"api","labels":{"tenant":"@@@@@@"}}"#;
const LAST: &str = "GET /v1/auth/last HTTP/1.1\r\nconnection: close\r\n\r\n";
const LONG: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(20);
const PATIENT: Patience = Patience { opening: LONG, idle: LONG, closing: LONG, gathering: LONG };

/// The public port, which counts the requests that reach hyper.
struct Port {
    public: Public,
    is_lean: bool,
    through_hyper: AtomicUsize,
    closing: watch::Sender<bool>,
}

impl Handler for Port {
    async fn handle(&self, request: http::Request<Incoming>, peer: IpAddr) -> Response {
        self.through_hyper.fetch_add(1, Ordering::Relaxed);
        self.public.handle(request, peer).await
    }

    fn as_public(&self) -> Option<&Public> {
        self.is_lean.then_some(&self.public)
    }
}

impl Port {
    fn new(node: &Fixture, is_lean: bool) -> Arc<Port> {
        let (through_hyper, closing) = Default::default();
        Arc::new(Port { public: node.running.public(), is_lean, through_hyper, closing })
    }

    async fn send(self: &Arc<Port>, text: &str, patience: Patience) -> (DuplexStream, JoinHandle<()>) {
        let (mut ours, theirs) = tokio::io::duplex(1 << 20);
        ours.write_all(text.as_bytes()).await.unwrap();
        let client = Client::new(self.clone(), [127, 0, 0, 1].into());
        (ours, tokio::spawn(converse(theirs, client, self.closing.subscribe(), patience)))
    }

    /// All that comes back for `text`, when the server reads it in two pieces.
    async fn exchange(self: &Arc<Port>, text: &str, cut: usize, patience: Patience) -> String {
        static KEYS: AtomicUsize = AtomicUsize::new(0);
        let text = text.replace(KEY, &format!("{:06}", KEYS.fetch_add(1, Ordering::Relaxed)));
        let (mut stream, _) = self.send(&text[..cut], patience).await;
        settle().await;
        // The server may have closed by now.
        _ = stream.write_all(&text.as_bytes()[cut..]).await;
        rest_of(stream).await
    }
}

/// Lets the server's tasks, which are on this thread, do all that they can.
async fn settle() {
    for _ in 0..4 {
        yield_now().await;
    }
}

/// What arrives until the connection closes, without the parts that depend on the time.
async fn rest_of(mut stream: DuplexStream) -> String {
    let mut text = String::new();
    timeout(LONG / 2, stream.read_to_string(&mut text)).await.expect("the connection is closed").unwrap();
    for mark in ["date: ", ";t=", "retry-after: ", "retry_after_ms\":"] {
        let mut parts = text.split(mark);
        let first = parts.next().unwrap().to_owned();
        text = parts.fold(first, |text, part| text + mark + &part[part.find(['\r', '"']).unwrap()..]);
    }
    text
}

fn statuses(answers: &str) -> Vec<&str> {
    answers.split("HTTP/1.").skip(1).map(|answer| &answer[2..5]).collect()
}

fn post(path: &str, headers: &str, body: &str) -> String {
    format!("POST {path} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())
}

fn get(path: &str, headers: &str) -> String {
    format!("GET {path} HTTP/1.1\r\n{headers}\r\n")
}

async fn start() -> Fixture {
    Fixture::start_with(LIMITS, |config, folder| {
        std::fs::write(config.listen.auth_file.insert(folder.join("auth.toml")), MAPPINGS).unwrap();
    })
    .await
}

/// Puts `request` between two checks, and cuts it at every byte. Gives how many of the three reached hyper.
async fn compare(node: &Fixture, request: &str, status: &str) -> usize {
    let (hyper, check) = (Port::new(node, false), post("/v1/check", "", API));
    let text = [&check, request, &check, LAST].concat();
    let expected = hyper.exchange(&text, text.len(), PATIENT).await;
    assert_eq!(statuses(&expected)[1], status, "{request}\n{expected}");
    let mut most = 0;
    for cut in (check.len() - 1..=check.len() + request.len() + 1).chain([text.len()]) {
        let lean = Port::new(node, true);
        assert_eq!(lean.exchange(&text, cut, PATIENT).await, expected, "{request:?}, cut at {cut}");
        most = most.max(lean.through_hyper.load(Ordering::Relaxed) - usize::from(expected.contains(r#"\"last\""#)));
    }
    most
}

#[tokio::test]
async fn plain_requests_get_hypers_answers_without_hyper_wherever_they_are_cut() {
    let node = start().await;
    let disk = API.replace("api", "disk");
    let reservation = post("/v1/reservations", "", r#"{"resource":"disk","labels":{"tenant":"t"},"request_id":"r"}"#);
    // From then on it is a repeat, whose id and expiry stay the same.
    Port::new(&node, true).exchange(&format!("{reservation}{LAST}"), 0, PATIENT).await;
    for (request, status) in [
        (post("/v1/check?a=b", "Host: x\r\nConnection: Keep-Alive\r\n", API), "200"),
        (post("/v1/check", "", &API.replace("}}", r#"},"amount":5}"#)), "429"),
        (post("/v1/check", "", &disk), "200"),
        (post("/v1/check", "", "{"), "400"),
        ("\r\nPOST /v1/check HTTP/1.1\ncontent-length:  002 \n\n{}".into(), "400"),
        ("POST /v1/check HTTP/1.1\r\n\r\n".into(), "400"),
        (post("/v1/check/batch", "", &format!(r#"{{"checks":[{API},{disk},{{}},{API}]}}"#)), "200"),
        (reservation, "201"),
        (get("/v1/auth/%61pi?x", "x-TENANT: @@@@@@\r\n"), "200"),
        (get("/v1/auth/api", "X-Tenant: @@@@@@\r\nX-Cost: 5\r\n"), "403"),
        (get("/v1/auth/api", "X-Tenant: a\r\nx-tenant: b\r\n"), "400"),
        (get("/v1/auth/soft", "X-Tenant: @@@@@@\r\n"), "200"),
        (get("/v1/auth/nothing", ""), "404"),
    ] {
        assert_eq!(compare(&node, &request, status).await, 0, "{request}");
    }
    node.stop().await;
}

#[tokio::test]
async fn any_other_request_is_left_to_hyper_wherever_it_is_cut() {
    let node = start().await;
    let check = |headers: &str| post("/v1/check", headers, "{}");
    let framed = |headers: &str| format!("POST /v1/check HTTP/1.1\r\n{headers}\r\n\r\n2\r\n{{}}\r\n0\r\n\r\n");
    for (request, status) in [
        (framed("Transfer-Encoding: chunked"), "400"),
        (framed("Content-Length: 3\r\nTransfer-Encoding: chunked"), "400"),
        (framed("Transfer-Encoding: identity\r\nContent-Length: 12"), "400"),
        (framed("Content-Length: +12"), "400"),
        (framed("Content-Length: 12, 12"), "400"),
        (framed("Content-Length:"), "400"),
        (framed("Content-Length : 12"), "400"),
        (framed("Content-Length: 18446744073709551628"), "400"),
        (check("Content-Length: 2\r\n"), "400"),
        (check("Content-Length: 1\r\n"), "400"),
        (check("Connection: keep-alive, close\r\n"), "400"),
        (check("Upgrade: h2c\r\n"), "400"),
        (check("A: b\r\n c\r\n"), "400"),
        (check("").replace("1.1", "1.0"), "400"),
        (post("http://localhost/v1/check", "", API), "200"),
        (post("/v1/check", "Origin: https://other.example\r\n", ""), "403"),
        (post("/v1/reservations", "Sec-Fetch-Site: cross-site\r\n", ""), "403"),
        (post("/v1/auth/api", "", ""), "405"),
        (get("/v1/check", ""), "405"),
        (get("/v1/auth/a#b", ""), "404"),
        (get("/v1/auth/api", "").replace("GET", "HEAD"), "400"),
    ] {
        let parsed = wire::parse(request.as_bytes(), &mut wire::header_slots()).err();
        assert_eq!(parsed, Some(NotPlain::Unusual), "{request}");
        compare(&node, &request, status).await;
    }
    node.stop().await;
}

#[tokio::test]
async fn http2_is_spoken_only_from_the_start() {
    const PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    const SETTINGS: u8 = 4;
    let node = start().await;
    let port = Port::new(&node, true);
    let (mut stream, _) = port.send(PREFACE, PATIENT).await;
    assert_eq!(stream.read_u32().await.unwrap().to_be_bytes()[3], SETTINGS);
    let late = port.exchange(&(post("/v1/check", "", API) + PREFACE), 0, PATIENT).await;
    assert!(statuses(&late) == ["200"] && late.ends_with('}'), "{late}");
    drop(stream);
    node.stop().await;
}

#[tokio::test]
async fn tokens_are_asked_for_alike() {
    let node = Fixture::start_with(LIMITS, require_token).await;
    for (headers, status) in [
        (format!("Authorization: bearer {TOKEN}\r\n"), "200"),
        (format!("Authorization: Basic x\r\nQuotamesh-Token: {TOKEN}\r\n"), "200"),
        (format!("Authorization: Bearer x\r\nAuthorization: Bearer {TOKEN}\r\n"), "401"),
    ] {
        let (lean, hyper) = (Port::new(&node, true), Port::new(&node, false));
        let text = post("/v1/check", &headers, API) + &post("/v1/reservations", "", API) + LAST;
        let answers = lean.exchange(&text, text.len(), PATIENT).await;
        assert_eq!(answers, hyper.exchange(&text, text.len(), PATIENT).await);
        assert_eq!((statuses(&answers), lean.through_hyper.load(Ordering::Relaxed)), (vec![status, "401", "401"], 1));
    }
    node.stop().await;
}

#[tokio::test]
async fn hyper_takes_over_a_request_that_is_slow_or_large() {
    let node = start().await;
    let (port, check) = (Port::new(&node, true), post("/v1/check", "", API));
    let (mut stream, _) = port.send(&check[..check.len() - 1], Patience { gathering: MOMENT, ..PATIENT }).await;
    let handed_over = async {
        while port.through_hyper.load(Ordering::Relaxed) == 0 {
            sleep(MOMENT).await;
        }
    };
    timeout(LONG, handed_over).await.unwrap();
    stream.write_all(format!("}}{LAST}").as_bytes()).await.unwrap();
    assert_eq!(statuses(&rest_of(stream).await), ["200", "404"]);

    for (padding, through_hyper) in [(100_000, 1), (200_000, 2)] {
        let (port, text) = (Port::new(&node, true), post("/v1/check", "", &(" ".repeat(padding) + API)) + LAST);
        assert_eq!(statuses(&port.exchange(&text, 50_000, PATIENT).await), ["200", "404"]);
        assert_eq!(port.through_hyper.load(Ordering::Relaxed), through_hyper);
    }
    node.stop().await;
}

#[tokio::test]
async fn a_client_that_falls_silent_or_reads_nothing_is_cut_off() {
    let node = start().await;
    let (port, check) = (Port::new(&node, true), post("/v1/check", "", API));
    let hasty = Patience { opening: MOMENT, idle: MOMENT, closing: MOMENT, ..PATIENT };
    for text in [String::new(), check[..20].into(), check.clone(), check.repeat(7_000)] {
        let (_stream, conversation) = port.send(&text, hasty).await;
        timeout(LONG / 2, conversation).await.expect("the connection is closed").unwrap();
    }
    node.stop().await;
}

#[tokio::test]
async fn a_request_that_waits_outlasts_idleness_and_a_stop_but_not_its_client() {
    let node = start().await;
    let seat = |id: &str| post("/v1/reservations", "", &format!(r#"{{"resource":"seats","request_id":"{id}"}}"#));
    let (port, taking) = (Port::new(&node, true), seat("first") + LAST);
    let taken = port.exchange(&taking, taking.len(), PATIENT).await;
    let id = &taken.split_once("/v1/reservations/").unwrap().1[..32];

    let hasty = Patience { opening: MOMENT, idle: MOMENT, closing: MOMENT, ..PATIENT };
    let (mut idling, idling_task) = port.send(&(get("/v1/auth/nothing", "") + &seat("second")), hasty).await;
    assert_eq!(idling.read_u8().await.unwrap(), b'H', "an earlier answer is not held back");
    let (mut stopping, _) = port.send(&seat("third"), PATIENT).await;
    let (leaving, leaving_task) = port.send(&seat("fourth"), PATIENT).await;
    sleep(10 * MOMENT).await;
    assert!(!idling_task.is_finished() && !leaving_task.is_finished());
    drop(leaving);
    timeout(LONG / 2, leaving_task).await.expect("the connection is dropped").unwrap();

    let free = |id: &str| node.running.node.act_on(id.parse().unwrap(), crate::Action::Cancel);
    idling.write_all(LAST.as_bytes()).await.unwrap();
    settle().await;
    free(id).await.unwrap();
    let second = rest_of(idling).await;
    assert_eq!(statuses(&second), ["201", "404"], "what was sent meanwhile is kept");

    let (idle, _) = port.send("", PATIENT).await;
    stopping.write_all(LAST.as_bytes()).await.unwrap();
    port.closing.send_replace(true);
    assert_eq!(rest_of(idle).await, "");
    free(&second.split_once("/v1/reservations/").unwrap().1[..32]).await.unwrap();
    let third = rest_of(stopping).await;
    assert!(statuses(&third) == ["201"] && third.contains("connection: close"), "{third}");
    node.stop().await;
}

#[tokio::test]
async fn a_flood_on_one_connection_leaves_room_for_another() {
    let node = start().await;
    let (port, check) = (Port::new(&node, true), post("/v1/check", "", API));
    let (flood, _) = port.send(&(check.repeat(2_000) + LAST), PATIENT).await;
    let (mut other, _) = port.send(&check, PATIENT).await;
    other.read_u8().await.unwrap();
    let limit = node.running.node.charter().live_limits().find(|active| active.limit.name == "api").unwrap().id;
    assert!(node.running.node.limiter().counts(limit).refused < 10 * u64::from(TURN));
    assert_eq!(statuses(&rest_of(flood).await).len(), 2_001);
    node.stop().await;
}
