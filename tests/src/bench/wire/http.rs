//! HTTP/1.1, with JSON bodies.

use std::sync::LazyLock;

use anyhow::{Context, ensure};
use memchr::memmem::Finder;
use serde_json::Value;

use super::{Protocol, Template};

static REFUSAL: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""allowed":false"#));

impl Template {
    pub fn post(path: &str, body: &Value) -> Template {
        let body = body.to_string();
        let head = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n");
        Template::new(Protocol::Http, format!("{head}content-length: {}\r\n\r\n{body}", body.len()).into())
    }

    pub fn get(path: &str, header: &str) -> Template {
        Template::new(Protocol::Http, format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n{header}\r\n\r\n").into())
    }
}

/// The length of the first response, and the refusals in it.
pub(super) fn read(input: &[u8]) -> anyhow::Result<Option<(usize, u64)>> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head) = response.parse(input)? else { return Ok(None) };
    let length = response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length: usize = std::str::from_utf8(length.context("a response has no content-length")?.value)?.parse()?;
    let Some(body) = input[head..].get(..length) else { return Ok(None) };
    let status = response.code.unwrap_or(0);
    ensure!([200, 201, 429].contains(&status), "the server answered {status}: {}", String::from_utf8_lossy(body));
    Ok(Some((head + length, REFUSAL.find_iter(body).count() as u64)))
}
