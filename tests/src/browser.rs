//! Headless Chromium, driven over WebDriver.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use base64::Engine;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Child, Client, PATIENCE, Port, eventually, tool, until};

/// WebDriver's name for the field that identifies an element.
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

const FLAGS: &[&str] = &[
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    // It exits when this pipe closes, and so never outlives its driver.
    "--remote-debugging-pipe",
];

pub struct Browser {
    driver: Client,
    session: String,
    _child: Child,
    _port: Port,
    _directory: TempDir,
}

impl Browser {
    /// `None`, having said so, if Chromium or its driver is missing.
    pub async fn start() -> Option<Browser> {
        let (chromium, mut command) = (tool("chromium")?, tool("chromedriver")?);
        let (directory, port) = (tempfile::tempdir().expect("cannot make a temporary directory"), Port::tcp());
        command.arg(format!("--port={}", port.address.port())).env("TMPDIR", directory.path());
        let child = Child::spawn(&mut command, &directory.path().join("log"));
        let driver = Client::new(port.address);
        until("chromedriver answers", async || driver.get("/status").await.status == 200).await;
        let mut flags = FLAGS.to_vec();
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"binary": chromium.get_program().to_string_lossy(), "args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        }}});
        let opened = driver.post("/session", &wanted).await.expect(200);
        let session = format!("/session/{}", opened["value"]["sessionId"].as_str().expect("a session has an id"));
        let browser = Browser { driver, session, _child: child, _port: port, _directory: directory };
        browser.emulate(1280, false).await;
        Some(browser)
    }

    async fn attempt(&self, command: &str, body: Value) -> Result<Value, String> {
        let mut reply = self.driver.post(&format!("{}/{command}", self.session), &body).await;
        if reply.status == 200 { Ok(reply.body["value"].take()) } else { Err(reply.text) }
    }

    async fn command(&self, command: &str, body: Value) -> Value {
        self.attempt(command, body).await.unwrap_or_else(|why| panic!("{command} failed: {why}"))
    }

    async fn devtools(&self, method: &str, parameters: Value) -> Value {
        self.command("goog/cdp/execute", json!({"cmd": method, "params": parameters})).await
    }

    pub async fn open(&self, url: &str) {
        self.command("url", json!({"url": url})).await;
    }

    /// The value of a JavaScript expression, or null while a page is loading.
    pub async fn evaluate(&self, expression: &str) -> Value {
        self.attempt("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
            .unwrap_or_default()
    }

    /// What a person sees in the first element that matches; nothing if there is none, or it is hidden.
    pub async fn text(&self, selector: &str) -> String {
        let element = format!("document.querySelector({})", json!(selector));
        let text = self.evaluate(&format!("{element}?.checkVisibility() ? {element}.innerText : ''")).await;
        text.as_str().unwrap_or_default().to_owned()
    }

    /// Waits until the element shows `wanted`, and gives all of its text.
    pub async fn sees(&self, selector: &str, wanted: &str) -> String {
        let began = std::time::Instant::now();
        eventually(wanted, async || {
            let text = self.text(selector).await;
            if began.elapsed() > PATIENCE * 9 / 10 {
                panic!("{selector} never showed {wanted:?}; the page shows:\n{}", self.text("body").await);
            }
            text.contains(wanted).then_some(text)
        })
        .await
    }

    /// Sends a command to an element as soon as it exists and takes it.
    async fn act(&self, selector: &str, action: &str, body: Value) {
        let act = async || {
            let found = self.attempt("element", json!({"using": "css selector", "value": selector})).await.ok()?;
            self.attempt(&format!("element/{}/{action}", found[ELEMENT].as_str()?), body.clone()).await.ok()
        };
        eventually(&format!("{selector} takes a {action}"), act).await;
    }

    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    /// Replaces what a field holds, key by key.
    pub async fn fill(&self, selector: &str, text: &str) {
        self.act(selector, "clear", json!({})).await;
        self.act(selector, "value", json!({"text": text})).await;
    }

    pub async fn emulate(&self, width: u32, is_dark: bool) {
        let screen = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen).await;
        let scheme = json!({"name": "prefers-color-scheme", "value": if is_dark { "dark" } else { "light" }});
        self.devtools("Emulation.setEmulatedMedia", json!({"features": [scheme]})).await;
    }

    /// Saves the whole page as a PNG.
    pub async fn screenshot(&self, path: &Path) {
        let clip = "{x: 0, y: 0, scale: 1, width: innerWidth, height: document.documentElement.scrollHeight}";
        let wanted = json!({"captureBeyondViewport": true, "clip": self.evaluate(clip).await});
        let taken = self.devtools("Page.captureScreenshot", wanted).await;
        let png = base64::engine::general_purpose::STANDARD.decode(taken["data"].as_str().unwrap_or_default());
        std::fs::write(path, png.expect("a screenshot is base64")).expect("cannot save a screenshot");
    }

    /// Uncaught exceptions and breaches of the content security policy, since the last call.
    pub async fn errors(&self) -> Vec<Value> {
        let Value::Array(mut entries) = self.command("se/log", json!({"type": "browser"})).await else {
            return Vec::new();
        };
        entries.retain(|entry| entry["level"] == "SEVERE" && entry["source"] != "network");
        entries
    }
}

/// Ends the session, so that Chromium has gone before its profile is removed.
impl Drop for Browser {
    fn drop(&mut self) {
        let _ = TcpStream::connect(self.driver.address).and_then(|mut driver| {
            driver.set_read_timeout(Some(PATIENCE))?;
            driver.write_all(format!("DELETE {} HTTP/1.1\r\nhost: localhost\r\n\r\n", self.session).as_bytes())?;
            driver.read(&mut [0])
        });
    }
}
