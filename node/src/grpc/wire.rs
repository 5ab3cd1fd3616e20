//! A unary gRPC call's framing, deadline and trailers.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::response::Response;
use bytes::{Buf, BufMut, Bytes};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};
use hyper::body::{Body, Frame};
use prost::Message;
use quotamesh_protocol::Span;
use tonic::Status;

/// A compression flag and a length.
const PREFIX_BYTES: usize = 5;
static TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
static STATUS: HeaderName = HeaderName::from_static("grpc-status");

pub(super) fn decode<M: Message + Default>(mut frame: Bytes) -> Result<M, Status> {
    match (frame.try_get_u8(), frame.try_get_u32()) {
        (Ok(0), Ok(length)) if length as usize == frame.len() => {
            M::decode(frame).map_err(|error| Status::invalid_argument(error.to_string()))
        }
        (Ok(1), _) => Err(Status::unimplemented("send messages uncompressed")),
        _ => Err(Status::invalid_argument("the body is not one gRPC message")),
    }
}

pub(super) fn encode(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut frame = Vec::with_capacity(PREFIX_BYTES + length);
    frame.put_u8(0);
    frame.put_u32(length as u32);
    message.encode(&mut frame).expect("a vector grows as needed");
    frame.into()
}

/// How long the caller will wait. One that cannot be read leaves no time.
pub(super) fn timeout(headers: &HeaderMap) -> Option<Span> {
    let read = |text: &[u8]| {
        let (unit, digits) = text.split_last()?;
        let count: u64 = std::str::from_utf8(digits).ok()?.parse().ok()?;
        Some(match unit {
            b'H' => Span::from_secs(count.saturating_mul(3_600)),
            b'M' => Span::from_secs(count.saturating_mul(60)),
            b'S' => Span::from_secs(count),
            b'm' => Span::from_millis(count),
            b'u' => Span(count),
            b'n' => Span(count / 1_000),
            _ => return None,
        })
    };
    headers.get(&TIMEOUT).map(|value| read(value.as_bytes()).unwrap_or(Span::ZERO))
}

/// Takes over the request's header map, to save allocating one.
pub(super) fn respond(mut headers: HeaderMap, message: &impl Message) -> Response {
    headers.clear();
    headers.insert(CONTENT_TYPE, const { HeaderValue::from_static("application/grpc") });
    let mut response = Response::new(axum::body::Body::new(Success { frame: Some(encode(message)), ended: false }));
    *response.headers_mut() = headers;
    response
}

/// One message, then the trailer that says OK.
struct Success {
    frame: Option<Bytes>,
    ended: bool,
}

impl Body for Success {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let trailers = || HeaderMap::from_iter([(STATUS.clone(), const { HeaderValue::from_static("0") })]);
        Poll::Ready(match self.frame.take() {
            Some(frame) => Some(Ok(Frame::data(frame))),
            None if std::mem::replace(&mut self.ended, true) => None,
            None => Some(Ok(Frame::trailers(trailers()))),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_in_each_unit() {
        let read =
            |text: &'static str| timeout(&HeaderMap::from_iter([(TIMEOUT.clone(), HeaderValue::from_static(text))]));
        for text in ["1H", "60M", "3600S", "3600000m", "3600000000u", "3600000000000n"] {
            assert_eq!(read(text), Some(Span::from_secs(3_600)), "{text}");
        }
        assert_eq!([read(""), read("5"), read("-1S")], [Some(Span::ZERO); 3]);
        assert_eq!(timeout(&HeaderMap::new()), None);
    }

    #[test]
    fn only_a_whole_frame_decodes() {
        let frame = encode(&"text".to_owned());
        assert_eq!(decode::<String>(frame.clone()).unwrap(), "text");
        for length in 0..frame.len() {
            assert!(decode::<String>(frame.slice(..length)).is_err());
        }
    }
}
