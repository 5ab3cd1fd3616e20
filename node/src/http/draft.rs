//! An answer in one buffer, which either hyper or the lean loop can send.

use axum::response::Response;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::Serialize;
use smallvec::SmallVec;

/// Holds the headers and body of an answer with two limits, so that the buffer seldom grows.
const USUAL_BYTES: usize = 384;

/// A status, then headers, then a body, which must be written in that order. It starts as an empty 200.
pub(crate) struct Draft {
    pub status: StatusCode,
    /// Each header's name, and where its value ends in `bytes`.
    headers: SmallVec<[(&'static str, usize); 6]>,
    /// The headers' values, and then the body.
    bytes: Vec<u8>,
}

impl Default for Draft {
    fn default() -> Draft {
        Draft { status: StatusCode::OK, headers: SmallVec::new(), bytes: Vec::with_capacity(USUAL_BYTES) }
    }
}

impl Draft {
    /// Adds a header. `name` is in lower case, and `write` appends printable ASCII.
    #[inline]
    pub fn header_with(&mut self, name: &'static str, write: impl FnOnce(&mut Vec<u8>)) {
        debug_assert!(self.body().is_empty(), "headers come before the body");
        write(&mut self.bytes);
        self.headers.push((name, self.bytes.len()));
    }

    #[inline]
    pub fn header(&mut self, name: &'static str, value: &str) {
        self.header_with(name, |bytes| bytes.extend_from_slice(value.as_bytes()));
    }

    /// Starts an answer whose body is JSON.
    pub fn start_json(&mut self, status: StatusCode) {
        self.status = status;
        self.header("content-type", "application/json");
    }

    /// Appends to the body.
    #[inline]
    pub fn text(&mut self, text: &str) {
        self.bytes.extend_from_slice(text.as_bytes());
    }

    /// Appends to the body.
    #[inline]
    pub fn number(&mut self, number: u64) {
        self.text(itoa::Buffer::new().format(number));
    }

    /// Appends to the body.
    pub fn json(&mut self, value: &(impl Serialize + ?Sized)) {
        serde_json::to_writer(&mut self.bytes, value)
            .expect("an answer has only string keys, and a vector takes every write");
    }

    /// Makes room for `more` bytes.
    pub fn reserve(&mut self, more: usize) {
        self.bytes.reserve(more);
    }

    /// Starts again, with the same buffer unless it is larger than `most_kept`.
    pub fn clear(&mut self, most_kept: usize) {
        self.status = StatusCode::OK;
        self.headers.clear();
        self.bytes.clear();
        self.bytes.shrink_to(most_kept);
    }

    pub fn headers(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        let mut start = 0;
        self.headers.iter().map(move |&(name, end)| (name, &self.bytes[std::mem::replace(&mut start, end)..end]))
    }

    pub fn body(&self) -> &[u8] {
        &self.bytes[self.headers.last().map_or(0, |(_, end)| *end)..]
    }

    /// Passes each header to `take`, and gives the body. They all share the one allocation.
    pub fn split(self, mut take: impl FnMut(&'static str, Bytes)) -> Bytes {
        let (mut rest, mut start) = (Bytes::from(self.bytes), 0);
        for (name, end) in self.headers {
            take(name, rest.split_to(end - std::mem::replace(&mut start, end)));
        }
        rest
    }

    /// Inserts the headers into `headers`, and gives the body.
    pub fn split_into(self, headers: &mut HeaderMap) -> Bytes {
        self.split(|name, value| {
            let value = HeaderValue::from_maybe_shared(value).expect("only printable ASCII was written");
            headers.insert(HeaderName::from_static(name), value);
        })
    }

    /// Given the request's header map, which hyper then reuses for the next request, neither allocates one.
    pub fn into_response(self, mut spare: HeaderMap) -> Response {
        spare.clear();
        let status = self.status;
        let mut response = Response::new(self.split_into(&mut spare).into());
        (*response.status_mut(), *response.headers_mut()) = (status, spare);
        response
    }
}
