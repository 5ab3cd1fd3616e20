//! The dashboard, in headless Chromium. With `QUOTAMESH_SCREENSHOTS=FOLDER` the tests save what they see.

use std::path::PathBuf;
use std::process::Command;

use quotamesh_tests::{Browser, Child, Client, Cluster, Plan, binary, eventually, quotamesh, until};
use serde_json::json;

const LIMITS: &str = r#"
[[limit]]
name = "tenant-api"
resource = "api"
per = ["tenant"]
rate = "30/day"

[[limit]]
name = "<b>tokens</b>"
resource = "tokens"
per = ["tenant"]
budget = "900/year"
soft = [0.1]
adjustable = true
"#;

const FITS: &str = "[...document.querySelectorAll('html, .list, #refusals .scroll')].every((box) => box.scrollWidth <= box.clientWidth)";

const MARKUP: [&str; 3] = ["<script>", "=1+1", r#""><img src=x onerror="document.title='run'">"#];

/// At a laptop's and a phone's width, light and dark, the page fits and has its colours.
async fn look_at(browser: &Browser, scene: &str) {
    let mut backgrounds = Vec::new();
    for (device, width) in [("phone", 390), ("laptop", 1280)] {
        for (theme, is_dark) in [("dark", true), ("light", false)] {
            browser.emulate(width, is_dark).await;
            if let Some(folder) = std::env::var_os("QUOTAMESH_SCREENSHOTS").map(PathBuf::from) {
                browser.screenshot(&folder.join(format!("{scene}-{device}-{theme}.png"))).await;
            }
            let fits = browser.evaluate(FITS).await;
            assert_eq!(fits, true, "{scene} is wider than a {device}");
            backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor").await);
        }
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    assert_eq!(browser.errors().await, [json!(null); 0]);
}

#[tokio::test]
async fn it_says_why_acme_is_refused_in_a_region_that_is_cut_off_from_either_side() {
    let Some(browser) = Browser::start().await else { return };
    let cluster = Cluster::three(LIMITS).await;
    browser.open(&cluster[0].admin.url("/")).await;
    browser.sees("#status", "healthy").await;
    browser.sees("#limits", "rate 30/day, for each tenant").await;
    browser.fill("#resource", "api").await;
    browser.fill("#labels", "tenant=acme").await;
    browser.click("#question button").await;
    browser.sees(".verdict", "Every node would allow this request").await;
    assert_eq!(browser.text("#demo").await, "");
    assert_eq!(cluster[0].admin.post("/demo/stop-leader", &json!({})).await.status, 404);

    cluster.relay.isolate(2);
    browser.sees("#attention", "eu cannot reach ap").await;
    browser.sees("[data-node=ap]", "it serves only its own 33.3% of tenant-api").await;
    let acme = json!({"resource": "api", "labels": {"tenant": "acme"}});
    until("ap refuses", async || cluster[2].check(&acme).await.status == 429).await;

    browser.open(&cluster[2].admin.url("/")).await;
    browser.sees("#refusals", "acme").await;
    browser.click("#refusals a").await;
    browser.sees(".verdict", "ap would refuse this request; eu and us did not answer").await;
    browser.sees("[data-node=ap]", "cannot reach eu and us to get more").await;
    look_at(&browser, "partition").await;

    cluster.relay.heal();
    browser.sees("#status", "healthy").await;
    browser.sees(".verdict", "Every node would allow this request").await;
    until("ap borrows", async || cluster[2].check(&acme).await.status == 200).await;
    browser.sees(".matched tbody", "/h from").await;
    cluster[2].kill();
    browser.sees("#failure", "the node does not answer").await;
}

#[tokio::test]
async fn it_asks_for_a_token_loads_nothing_from_elsewhere_and_shows_markup_as_text() {
    let Some(browser) = Browser::start().await else { return };
    let cluster = Cluster::prepare(Plan { nodes: 1, limits: LIMITS, ..Plan::default() });
    let (node, file) = (&cluster[0], cluster.directory.path().join("tokens.toml").display().to_string());
    let token = quotamesh(&["token", "new", "ops", "--roles", "check,read,edit", "--tokens-file", &file]).await.ok();
    node.set_flag("--tokens-file", &file);
    node.start().await;
    let (http, admin) = (node.http.with_token(token.trim()), node.admin.with_token(token.trim()));
    for tenant in MARKUP {
        let check = json!({"resource": "tokens", "labels": {"tenant": tenant}, "amount": 600});
        http.post("/v1/check", &check).await.expect(200);
        http.post("/v1/check", &check).await.expect(429);
        let more =
            json!({"limit": "<b>tokens</b>", "labels": {"tenant": tenant}, "budget": "5000/year", "reason": tenant});
        assert!(admin.post("/v1/increases", &more).await.status < 300);
    }

    browser.open(&node.admin.url("/")).await;
    browser.fill("#token", "wrong").await;
    browser.click("#sign-in button").await;
    browser.sees("#sign-in-problem", "not in this node's --tokens-file").await;
    assert_eq!(browser.text("main").await, "");
    browser.fill("#token", token.trim()).await;
    browser.click("#sign-in button").await;
    for panel in ["#refusals", "#quotas", "#alerts", "#changes", "#audit"] {
        for text in MARKUP.into_iter().chain(["<b>tokens</b>"]) {
            browser.sees(panel, text).await;
        }
    }
    browser.fill("#resource", "tokens").await;
    for tenant in MARKUP {
        browser.fill("#labels", &format!("tenant={}", json!(tenant))).await;
        browser.click("#question button").await;
        browser.sees(".matched h3", tenant).await;
    }
    assert_eq!(browser.evaluate("document.querySelectorAll('main script, main img, main b').length").await, 0);
    assert_eq!(browser.evaluate("document.title").await, "eu · quotamesh");
    let foreign = "performance.getEntriesByType('resource').filter((file) => !file.name.startsWith(origin)).length";
    assert_eq!(browser.evaluate(foreign).await, 0);
    look_at(&browser, "markup").await;
    let parses_markup = "(() => { try { document.body.innerHTML = '<i>'; return true } catch { return false } })()";
    assert_eq!(browser.evaluate(parses_markup).await, false);
}

/// The demo's own count of what it admitted over the chart's time is within the limit.
async fn assert_within_the_limit(browser: &Browser) {
    let read = "['admitted', 'bound'].map((name) => Number(document.getElementById('demo-total').dataset[name]))";
    let [admitted, bound] = eventually("the chart has traffic", async || {
        serde_json::from_value::<[u64; 2]>(browser.evaluate(read).await).ok().filter(|[admitted, _]| *admitted > 0)
    })
    .await;
    assert!(admitted <= bound, "{admitted} > {bound}");
}

#[tokio::test]
async fn the_demo_moves_its_traffic_cuts_off_a_region_and_stops_its_leader() {
    let Some(browser) = Browser::start().await else { return };
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    let _demo =
        Child::spawn(Command::new(binary()).args(["demo", "--port", "0"]).env("TMPDIR", directory.path()), &log);
    let dashboard = eventually("the demo names its dashboard", async || {
        let printed = std::fs::read_to_string(&log).ok()?;
        printed.lines().map(str::trim).find(|line| line.starts_with("http://")).map(str::to_owned)
    });
    let dashboard = dashboard.await;
    // A rate that the demo's traffic exceeds, however slow the machine.
    let admin = Client::new(dashboard["http://".len()..].trim_end_matches('/').parse().unwrap());
    let lower = json!({"rate": "15/s", "burst": 15});
    until("it is lowered", async || {
        admin.put("/v1/limits/tenant-api/overrides?tenant=acme", &lower).await.status == 200
    })
    .await;
    browser.open(&dashboard).await;
    browser.sees("#demo-chart", "limit 15/s").await;
    let press = async |body: &str| browser.click(&format!("button[data-body='{body}']")).await;

    press(r#"{"busy":"ap"}"#).await;
    browser.sees("[aria-label='Send most traffic to'] [aria-pressed=true]", "ap").await;
    assert_eq!(admin.get("/demo").await.body["traffic"], json!({"per_second": 450, "busy": 2, "roams": false}));
    browser.sees("#quotas", "84%").await;
    press(r#"{"region":"ap"}"#).await;
    browser.sees("#attention", "eu cannot reach ap").await;
    browser.click("[aria-label='Look from'] a:last-child").await;
    browser.sees("[data-fact=node]", "ap").await;
    browser.sees("#refusals", "acme").await;
    browser.sees("[data-node=ap]", "cannot reach eu and us to get more").await;
    assert_within_the_limit(&browser).await;
    look_at(&browser, "demo").await;

    browser.click("[aria-label='Cut off'] button:last-child").await;
    browser.sees("#status", "healthy").await;
    // From the leader's own page, which must move to another node.
    let leader = browser.text("[data-fact=leader] b").await;
    let place = ["eu", "us", "ap"].iter().position(|region| *region == leader).unwrap_or(0);
    browser.click(&format!("[aria-label='Look from'] a:nth-child({})", place + 1)).await;
    until("a node is stopped", async || {
        browser.click("button[data-path=stop-leader]").await;
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        browser.text("#demo-controls").await.contains("is stopped")
    })
    .await;
    browser.sees("#attention", "cannot reach").await;
    browser.sees("#status", "healthy").await;
    assert_within_the_limit(&browser).await;
    assert_eq!(browser.errors().await, [json!(null); 0]);
}
