//! Changes that are repeated, as a user would repeat them, when a loaded machine has hidden the leader for a while.

use quotamesh_tests::{Client, Printed, Process, Reply, eventually};
use reqwest::Method;
use serde_json::Value;

const NO_LEADER: &str = "nothing was changed";

pub async fn change(client: &Client, method: Method, path: &str, body: &Value) -> Reply {
    let attempt = async || Reply::to(client.request(method.clone(), path).json(body)).await;
    eventually("the leader is reached", async || Some(attempt().await).filter(|reply| !reply.text.contains(NO_LEADER)))
        .await
}

pub async fn command(node: &Process, arguments: &[&str]) -> Printed {
    let attempt = async || Some(node.cli(arguments).await).filter(|printed| !printed.stderr.contains(NO_LEADER));
    eventually("the leader is reached", attempt).await
}
