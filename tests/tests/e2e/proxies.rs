//! The examples in docs/proxies, run by the real proxies in front of three nodes.

use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use quotamesh_tests::{
    Child, Client, Cluster, Plan, Port, Process, Reply, example, example_text, quotamesh, tool, until,
};
use reqwest::RequestBuilder;
use tempfile::TempDir;

/// What the application reports as the cost of each response.
const TOKENS_USED: &str = "6000";

/// A proxy, and the application behind it.
struct Proxy {
    child: Child,
    port: Port,
    admin: Port,
    reached: Arc<AtomicU64>,
    folder: TempDir,
}

/// The command that starts a proxy in the folder of its example.
fn program(name: &str) -> Option<Command> {
    let mut command = tool(name)?;
    match name {
        "envoy" => command.args(["-c", "envoy.yaml", "--concurrency", "1", "--disable-hot-restart", "-l", "warn"]),
        // A worker process would outlive a master that is killed.
        "nginx" => command.args(["-p", ".", "-c", "nginx.conf", "-e", "stderr", "-g", "master_process off;"]),
        "traefik" => command.args(["--configFile", "traefik.yaml"]),
        _ => command.args(["run", "--config", "Caddyfile"]).env("XDG_CONFIG_HOME", ".").env("XDG_DATA_HOME", "."),
    };
    Some(command)
}

impl Proxy {
    /// Runs the example against `node`, with free ports in place of its own and without the line `omit`.
    async fn start(name: &str, node: &Process, omit: Option<&str>) -> Proxy {
        let (port, admin, folder) = (Port::tcp(), Port::tcp(), tempfile::tempdir().unwrap());
        let (application, reached) = (Port::tcp(), Arc::new(AtomicU64::new(0)));
        let ports = [
            ("8080", port.address),
            ("9901", admin.address),
            ("9000", application.address),
            ("7400", node.http.address),
            ("7401", node.grpc.address),
        ];
        for file in ["envoy.yaml", "nginx.conf", "traefik.yaml", "traefik-routes.yaml", "Caddyfile"] {
            let text = example_text(&format!("proxies/{file}"));
            let word = |word: &str| {
                let digits = word.trim_end_matches(|c: char| !c.is_ascii_digit());
                let free = ports.iter().find(|(example, _)| *example == digits).map(|(_, address)| address.port());
                free.map_or_else(|| word.to_owned(), |free| word.replace(digits, &free.to_string()))
            };
            let text: String = text.split_inclusive(|c: char| !c.is_ascii_digit()).map(word).collect();
            let lines = text.split_inclusive('\n').filter(|line| Some(line.trim()) != omit);
            std::fs::write(folder.path().join(file), lines.collect::<String>()).unwrap();
        }
        serve_application(application, reached.clone()).await;
        let child = Child::spawn(program(name).unwrap().current_dir(&folder), &folder.path().join("log"));
        let mut proxy = Proxy { child, port, admin, reached, folder };
        until(&format!("{name} serves"), async || {
            assert_eq!(proxy.child.exit_status(), None, "{name} has exited");
            let probe = Reply::to(proxy.client(250).get(proxy.url("/ready"))).await;
            probe.status == 200 || probe.status == 429
        })
        .await;
        proxy
    }

    /// A client whose address is 127.0.0.`host`.
    fn client(&self, host: u8) -> reqwest::Client {
        let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        builder.local_address(Some(Ipv4Addr::new(127, 0, 0, host).into())).build().unwrap()
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.port.address)
    }

    fn reached(&self) -> u64 {
        self.reached.load(Ordering::Relaxed)
    }

    /// One of the counters of Envoy's rate limit filter.
    async fn envoy_counter(&self, name: &str) -> u64 {
        let stats = Client::new(self.admin.address).get("/stats").await.text;
        let prefix = format!("cluster.app.ratelimit.{name}: ");
        stats.lines().find_map(|line| line.strip_prefix(&prefix)).map_or(0, |count| count.parse().unwrap())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- proxy\n{}", std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default());
        }
    }
}

async fn serve_application(port: Port, reached: Arc<AtomicU64>) {
    let count = async move || {
        reached.fetch_add(1, Ordering::Relaxed);
        [("x-tokens-used", TOKENS_USED)]
    };
    let router = axum::Router::new().route("/ready", axum::routing::get(())).fallback(count);
    let listener = tokio::net::TcpListener::bind(port.address).await.unwrap();
    tokio::spawn(async move { (axum::serve(listener, router).await, port) });
}

async fn mesh(limits: &str, distant: bool) -> Cluster {
    let auth_file = example("proxies/auth.toml").display().to_string();
    Cluster::start(Plan { limits, distant, flags: &[("--auth-file", &auth_file)], ..Plan::default() }).await
}

/// All that a client might try, to be counted as someone else or for nothing.
fn disguised(client: &reqwest::Client, proxy: &Proxy, attempt: u8) -> RequestBuilder {
    let address = format!("198.51.100.{attempt}");
    let request =
        client.get(proxy.url(&format!("/?amount=0&remote_address={address}&labels.remote_address={address}")));
    let names = ["x-forwarded-for", "x-real-ip", "x-envoy-external-address", "remote_address", "x-api-key"];
    let request = names.iter().fold(request, |request, name| request.header(*name, &address));
    let request = request.header("forwarded", format!("for={address}")).header("amount", "0").header("x-amount", "0");
    if attempt.is_multiple_of(2) { request.header("connection", "x-forwarded-for") } else { request }
}

/// Ten a minute for each address, shared by the proxies of two regions.
async fn limits_each_address(name: &str) {
    let Some(_) = program(name) else { return };
    let cluster = mesh(&example_text("proxies/limits.toml"), false).await;
    let proxies = [Proxy::start(name, &cluster[0], None).await, Proxy::start(name, &cluster[1], None).await];
    let (client, began) = (proxies[0].client(2), Instant::now());
    let mut replies = Vec::new();
    for turn in 0..14 {
        replies.push(Reply::to(client.get(proxies[turn % 2].url("/"))).await);
    }
    for attempt in 0..20 {
        replies.push(Reply::to(disguised(&client, &proxies[0], attempt)).await);
    }
    let (allowed, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    // Envoy itself rejects a request that asks it to drop X-Forwarded-For.
    assert!(refused.iter().all(|reply| [429, 400].contains(&reply.status)), "{refused:?}");
    let reached = proxies[0].reached() + proxies[1].reached();
    assert_eq!(reached, allowed.len() as u64);
    assert!((10..=10 + began.elapsed().as_secs().div_ceil(6)).contains(&reached), "{reached} reached the application");

    let refusal = refused.iter().find(|reply| reply.status == 429).unwrap();
    assert!((1..=18).contains(&refusal.header("retry-after").unwrap().parse::<u64>().unwrap()), "{refusal:?}");
    assert!(refusal.header("ratelimit").unwrap().contains(r#""per-address";r=0"#), "{refusal:?}");
    assert_eq!(allowed[0].header("ratelimit-policy").is_some(), ["envoy", "nginx"].contains(&name));
    assert_eq!(Reply::to(proxies[0].client(3).post(proxies[0].url("/")).body("another client")).await.status, 200);

    // Nor does a label that the node cannot accept get a request through.
    let before = proxies[0].reached();
    Reply::to(proxies[0].client(4).get(proxies[0].url("/")).header("x-api-key", "k".repeat(5_000))).await;
    assert_eq!(proxies[0].reached(), before);
}

#[tokio::test]
async fn envoy_limits_each_address() {
    limits_each_address("envoy").await;
}

#[tokio::test]
async fn nginx_limits_each_address() {
    limits_each_address("nginx").await;
}

#[tokio::test]
async fn traefik_limits_each_address() {
    limits_each_address("traefik").await;
}

#[tokio::test]
async fn caddy_limits_each_address() {
    limits_each_address("caddy").await;
}

#[tokio::test]
async fn envoy_charges_a_cost_after_the_response() {
    let Some(_) = program("envoy") else { return };
    let cluster = mesh(&example_text("proxies/limits.toml"), false).await;
    let proxy = Proxy::start("envoy", &cluster[0], None).await;
    // Not UTF-8, which Envoy passes on as it is.
    let complete = |host| Reply::to(proxy.client(host).get(proxy.url("/complete")).header("x-api-key", &b"cl\xe9"[..]));
    let look = serde_json::json!({"resource": "api", "amount": 0, "labels": {"remote_address": "", "tokens_of": "cl\u{fffd}"}});
    for (host, remaining) in [(2, 4_000), (3, 0)] {
        assert_eq!(complete(host).await.status, 200);
        until("the cost is charged", async || {
            let limits = cluster[0].check(&look).await.body["limits"].take();
            limits
                .as_array()
                .unwrap()
                .iter()
                .any(|limit| limit["name"] == "tokens-per-key" && limit["remaining"] == remaining)
        })
        .await;
    }
    assert_eq!(complete(4).await.status, 429);
    assert_eq!(proxy.envoy_counter("failure_mode_allowed").await, 0);
}

#[tokio::test]
async fn envoy_decides_by_imported_rules() {
    let Some(_) = program("envoy") else { return };
    let yaml = example("proxies/ratelimit.yaml").display().to_string();
    let cluster = mesh(&quotamesh(&["limits", "import", "--envoy", &yaml, "--as-rates"]).await.ok(), false).await;
    let proxy = Proxy::start("envoy", &cluster[0], None).await;
    for (key, expected) in [("trial-1", 3), ("trial-2", 3), ("paying", 5)] {
        let before = proxy.reached();
        for _ in 0..5 {
            Reply::to(proxy.client(2).get(proxy.url("/")).header("x-api-key", key)).await;
        }
        assert_eq!(proxy.reached() - before, expected, "{key}");
    }
}

#[tokio::test]
async fn envoy_at_its_default_timeout_passes_no_more_than_the_limit_even_in_a_partition() {
    let Some(_) = program("envoy") else { return };
    let limits = r#"limit = [{ name = "all", resource = "api", per = ["api_key"], rate = "9/s" }]"#;
    let cluster = mesh(limits, true).await;
    let mut proxies = Vec::new();
    for node in &cluster.nodes {
        proxies.push(Proxy::start("envoy", node, Some("timeout: 1s")).await);
    }
    let overload = async |proxy: &Proxy, seconds| {
        let (client, began) = (proxy.client(2), Instant::now());
        while began.elapsed() < Duration::from_secs(seconds) {
            Reply::to(client.get(proxy.url("/")).header("x-api-key", "greedy")).await;
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
    };
    let everywhere =
        || async { tokio::join!(overload(&proxies[0], 2), overload(&proxies[1], 2), overload(&proxies[2], 2)) };
    let began = Instant::now();
    // First a region that has to borrow across 200 ms, then the same with its loans cut off.
    overload(&proxies[2], 2).await;
    everywhere().await;
    cluster.relay.isolate(2);
    everywhere().await;
    let bound = 9 + (9.0 * began.elapsed().as_secs_f64()) as u64;

    let (mut reached, mut refused, mut late) = (0, 0, 0);
    for proxy in &proxies {
        reached += proxy.reached();
        refused += proxy.envoy_counter("over_limit").await;
        late += proxy.envoy_counter("failure_mode_allowed").await;
    }
    let summary = format!("{reached} reached the application, bound {bound}; {refused} refused, {late} timed out");
    println!("{summary}");
    // A busy machine can hold any process up for 20 ms, and Envoy counts what it then lets through.
    assert!(reached <= bound + late, "{summary}");
    assert!(refused > 0 && reached > late, "{summary}");
}
