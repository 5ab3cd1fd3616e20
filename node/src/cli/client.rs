//! How commands talk to a node.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use clap::Args;
use reqwest::{Certificate, Method, RequestBuilder, Response, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::output;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a request may wait at a node.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(330);

/// The flags of every command that talks to a node. It is not `Debug`, since it holds a token.
#[derive(Args, Clone)]
pub struct Admin {
    /// The admin address of a node
    #[arg(long, global = true, env = "QUOTAMESH_ADMIN", value_name = "URL", default_value = "http://127.0.0.1:7402")]
    pub admin: String,
    /// A bearer token from the node's --tokens-file
    #[arg(long, global = true, env = "QUOTAMESH_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Trust these PEM certificates, and no others, for an https address
    #[arg(long, global = true, env = "QUOTAMESH_CA_FILE")]
    pub ca_file: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Admin {
    /// A request to the path made of `segments`, each of which is escaped.
    pub fn request(&self, method: Method, segments: &[&str]) -> anyhow::Result<RequestBuilder> {
        let base = if self.admin.contains("://") { self.admin.clone() } else { format!("http://{}", self.admin) };
        let not_a_url = || anyhow!("--admin {:?} is not a URL", self.admin);
        let mut url = Url::parse(&base).map_err(|_| not_a_url())?;
        url.path_segments_mut().map_err(|()| not_a_url())?.pop_if_empty().extend(segments);
        let request = self.client(&url)?.request(method, url);
        Ok(match &self.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        })
    }

    fn client(&self, url: &Url) -> anyhow::Result<reqwest::Client> {
        let _ = crate::crypto::provider().install_default();
        let mut client = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).read_timeout(SILENCE_TIMEOUT);
        if let Some(path) = &self.ca_file {
            let pem = std::fs::read(path).with_context(|| format!("cannot read --ca-file {}", path.display()))?;
            client = client.tls_certs_only(Certificate::from_pem_bundle(&pem)?);
        } else if url.scheme() == "http" {
            // A small container has no system certificates to load.
            client = client.tls_certs_only([]);
        }
        Ok(client.no_proxy().build()?)
    }

    /// Sends `request`, whatever status comes back.
    pub async fn exchange(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        request.send().await.map_err(|error| {
            let error = anyhow::Error::from(error);
            anyhow!("no answer from a node at {} ({}); is one running there?", self.admin, error.root_cause())
        })
    }

    /// Sends `request`, and turns a problem document into an error.
    pub async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        successful(self.exchange(request).await?).await
    }

    pub async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> anyhow::Result<T> {
        self.send(request).await?.json().await.with_context(|| format!("{} did not answer as a node does", self.admin))
    }

    pub async fn get<T: DeserializeOwned>(&self, segments: &[&str], query: &impl Serialize) -> anyhow::Result<T> {
        self.fetch(self.request(Method::GET, segments)?.query(query)).await
    }

    pub async fn post<T: DeserializeOwned>(&self, segments: &[&str], body: &impl Serialize) -> anyhow::Result<T> {
        self.fetch(self.request(Method::POST, segments)?.json(body)).await
    }

    /// Prints `answer` as JSON with `--json`, and otherwise as `for_people` does.
    pub fn show<T: Serialize>(
        &self,
        answer: &T,
        for_people: impl FnOnce(&T) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        if self.json { output::json(answer) } else { for_people(answer) }
    }
}

/// `response`, or the problem that it reports.
pub async fn successful(response: Response) -> anyhow::Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = response.text().await.unwrap_or_default();
    let problem: Value = serde_json::from_str(&body).unwrap_or_default();
    bail!("{} ({status})", problem["detail"].as_str().or(problem["title"].as_str()).unwrap_or(body.trim()))
}
