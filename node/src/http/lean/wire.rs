//! The plain part of HTTP/1.1: which requests the lean loop takes, and how it writes their answers.

use std::io::Write;
use std::mem::MaybeUninit;
use std::time::{SystemTime, UNIX_EPOCH};

use httparse::{Header, Status};

use crate::http::Draft;
use crate::http::public::Route;

// Each is below hyper's limit, so that only hyper refuses a request for its size.
const MAX_HEADERS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// A full batch, with labels of ordinary length.
const MAX_BODY_BYTES: usize = 128 << 10;

pub(super) type HeaderSlots<'a> = [MaybeUninit<Header<'a>>; MAX_HEADERS];

pub(super) fn header_slots<'a>() -> HeaderSlots<'a> {
    [const { MaybeUninit::uninit() }; MAX_HEADERS]
}

/// A whole request, for a route that needs no router.
pub(super) struct Plain<'a, 'h> {
    pub route: Route<'a>,
    pub headers: &'h [Header<'a>],
    pub body: &'a [u8],
    /// Of the head and the body together.
    pub length: usize,
}

#[derive(Debug, PartialEq)]
pub(super) enum NotPlain {
    /// It may be yet, once there are this many bytes.
    Short(usize),
    /// Right or wrong, it is for hyper to judge.
    Unusual,
}

/// Reads the request at the start of `input`, with the parser that hyper uses.
pub(super) fn parse<'a, 'h>(input: &'a [u8], slots: &'h mut HeaderSlots<'a>) -> Result<Plain<'a, 'h>, NotPlain> {
    let mut head = httparse::Request::new(&mut []);
    let head_length = match head.parse_with_uninit_headers(&input[..input.len().min(MAX_HEAD_BYTES)], slots) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if input.len() < MAX_HEAD_BYTES => return Err(NotPlain::Short(input.len() + 1)),
        _ => return Err(NotPlain::Unusual),
    };
    let (Some(method), Some(target), Some(1)) = (head.method, head.path, head.version) else {
        return Err(NotPlain::Unusual);
    };
    let headers: &[Header] = head.headers;
    let route = path_of(target).and_then(|path| Route::of(method, path, &headers));
    let (route, length) = match (method, route, body_length(headers)) {
        ("POST", Some(route @ Route::Post(_)), Some(length @ ..=MAX_BODY_BYTES))
        | ("GET", Some(route @ Route::Auth(_)), Some(length @ 0)) => (route, head_length + length),
        _ => return Err(NotPlain::Unusual),
    };
    let body = input.get(head_length..length).ok_or(NotPlain::Short(length))?;
    Ok(Plain { route, headers, body, length })
}

/// What precedes the query, if the target has only characters that RFC 3986 allows there.
fn path_of(target: &str) -> Option<&str> {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'?'..=b'Z' | b'$'..=b';' | b'!' | b'=' | b'_' | b'~');
    let end = target.bytes().position(|byte| byte == b'?').unwrap_or(target.len());
    target.bytes().all(is_allowed).then(|| &target[..end])
}

/// `None` if anything but a single `Content-Length` has a say in the framing, or in what becomes of the connection.
fn body_length(headers: &[Header]) -> Option<usize> {
    let mut length = None;
    for Header { name, value } in headers {
        let is = |other: &str| name.eq_ignore_ascii_case(other);
        if is("content-length") {
            if length.is_some() || value.is_empty() {
                return None;
            }
            let append =
                |sum: usize, digit: &u8| sum.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)? as usize);
            length = Some(value.iter().try_fold(0, append)?);
        } else if is("transfer-encoding")
            || is("expect")
            || is("upgrade")
            || (is("connection") && !value.eq_ignore_ascii_case(b"keep-alive"))
        {
            return None;
        }
    }
    Some(length.unwrap_or(0))
}

/// The end of an answer's head, which changes once a second.
#[derive(Default)]
pub(super) struct DateLine {
    second: Option<u64>,
    text: Vec<u8>,
}

impl DateLine {
    fn now(&mut self) -> &[u8] {
        let now = SystemTime::now().max(UNIX_EPOCH);
        let second = now.duration_since(UNIX_EPOCH).ok().map(|since| since.as_secs());
        if std::mem::replace(&mut self.second, second) != second {
            self.text.clear();
            _ = write!(self.text, "\r\ndate: {}\r\n\r\n", httpdate::HttpDate::from(now));
        }
        &self.text
    }
}

/// Appends the bytes that hyper would send for `answer`.
pub(super) fn write(answer: &Draft, is_last: bool, date: &mut DateLine, output: &mut Vec<u8>) {
    let mut put = |bytes: &[u8]| output.extend_from_slice(bytes);
    put(b"HTTP/1.1 ");
    put(answer.status.as_str().as_bytes());
    put(b" ");
    put(answer.status.canonical_reason().unwrap_or_default().as_bytes());
    for (name, value) in answer.headers() {
        put(b"\r\n");
        put(name.as_bytes());
        put(b": ");
        put(value);
    }
    if is_last {
        put(b"\r\nconnection: close");
    }
    put(b"\r\ncontent-length: ");
    put(itoa::Buffer::new().format(answer.body().len()).as_bytes());
    put(date.now());
    put(answer.body());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn length(request: &str) -> Result<usize, NotPlain> {
        parse(request.as_bytes(), &mut header_slots()).map(|plain| plain.length)
    }

    #[test]
    fn a_request_is_short_until_its_last_byte() {
        let request = "POST /v1/check HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}";
        assert_eq!(length(&format!("{request}POST")), Ok(request.len()));
        for cut in 0..request.len() {
            let needed = if cut < request.len() - 2 { cut + 1 } else { request.len() };
            assert_eq!(length(&request[..cut]), Err(NotPlain::Short(needed)));
        }
    }

    #[test]
    fn nothing_is_awaited_past_a_limit() {
        let start = "POST /v1/check HTTP/1.1\r\n";
        for rest in [
            format!("content-length: {}\r\n\r\n", MAX_BODY_BYTES + 1),
            format!("cookie: {}", "x".repeat(MAX_HEAD_BYTES)),
            "a: b\r\n".repeat(MAX_HEADERS + 1),
        ] {
            assert_eq!(length(&format!("{start}{rest}")), Err(NotPlain::Unusual));
        }
    }

    #[test]
    fn every_target_that_is_taken_means_the_same_to_hyper() {
        for character in (0..=255).map(char::from) {
            for target in [format!("/a{character}b"), format!("/a?{character}b")] {
                if let Some(path) = path_of(&target) {
                    assert_eq!(target.parse::<http::Uri>().unwrap().path(), path);
                }
            }
        }
    }
}
