//! HTTP requests to one port of one node.

use std::net::SocketAddr;

use reqwest::header::HeaderMap;
use reqwest::{Method, RequestBuilder};
use serde_json::Value;

#[derive(Clone)]
pub struct Client {
    pub address: SocketAddr,
    http: reqwest::Client,
    token: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Reply {
    /// 0 if there was no answer, and then `text` says why.
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    /// Null if the body is not JSON.
    pub body: Value,
}

impl Client {
    pub fn new(address: SocketAddr) -> Client {
        let _ = quotamesh::tls_provider().install_default();
        let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(crate::PATIENCE);
        Client { address, http: builder.build().expect("the settings are fixed"), token: None }
    }

    pub fn with_token(&self, token: &str) -> Client {
        Client { token: Some(token.to_owned()), ..self.clone() }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// For what the other methods cannot say; [`Reply::to`] sends it.
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.token.iter().fold(self.http.request(method, self.url(path)), RequestBuilder::bearer_auth)
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::to(self.request(Method::POST, path).json(body)).await
    }

    pub async fn put(&self, path: &str, body: &Value) -> Reply {
        Reply::to(self.request(Method::PUT, path).json(body)).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::DELETE, path)).await
    }
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Reply {
        let exchange = async {
            let response = request.send().await?;
            let (status, headers) = (response.status().as_u16(), response.headers().clone());
            let text = response.text().await?;
            reqwest::Result::Ok(Reply { status, headers, body: serde_json::from_str(&text).unwrap_or_default(), text })
        };
        exchange.await.unwrap_or_else(|error| Reply { text: format!("{error:?}"), ..Reply::default() })
    }

    /// The body of a reply that must have `status`.
    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        self.body
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}
