//! A request's headers, whether hyper or the lean loop has read them.

use http::{HeaderMap, HeaderValue};

/// The headers of a request.
pub trait Fields: Sync {
    /// Each value of the header `name`, in the order sent.
    fn all(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]>;

    fn first(&self, name: &str) -> Option<&[u8]> {
        self.all(name).next()
    }
}

impl Fields for HeaderMap {
    fn all(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.get_all(name).into_iter().map(HeaderValue::as_bytes)
    }
}

impl Fields for &[httparse::Header<'_>] {
    fn all(&self, name: &str) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.iter().filter(move |header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
    }
}
