//! Reads a request's body, query and path, and refuses with a problem that names the field at fault.

use std::time::Duration;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::FutureExt;
use http::StatusCode;
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::Body;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Problem;

/// Room for a full batch of checks or events with labels of ordinary length.
pub const MAX_BODY_BYTES: usize = 4 << 20;
/// How long a client may take over a body.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A JSON body of at most `LIMIT` bytes, whatever its content type.
pub struct Json<T, const LIMIT: usize = MAX_BODY_BYTES>(pub T);

/// The parameters after the `?`.
pub struct Query<T>(pub T);

/// The parameters in the path.
pub struct Path<T>(pub T);

/// The whole of a body, which must arrive within [`BODY_TIMEOUT`].
pub fn read_body<B>(body: B, limit: usize) -> impl Future<Output = Result<Bytes, Problem>>
where
    B: Body<Data = Bytes, Error: std::fmt::Display> + Unpin,
{
    read_within(body, limit, BODY_TIMEOUT)
}

async fn read_within<B>(mut body: B, limit: usize, timeout: Duration) -> Result<Bytes, Problem>
where
    B: Body<Data = Bytes, Error: std::fmt::Display> + Unpin,
{
    let too_large = || Problem::new(StatusCode::PAYLOAD_TOO_LARGE, format_args!("a body holds at most {limit} bytes"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let (mut whole, mut joined, mut deadline) = (Bytes::new(), Vec::new(), None);
    while !body.is_end_stream() {
        // Most bodies arrive with their headers, and so need neither a timer nor a copy.
        let frame = match body.frame().now_or_never() {
            Some(frame) => frame,
            None => {
                let deadline = *deadline.get_or_insert_with(|| tokio::time::Instant::now() + timeout);
                Box::pin(tokio::time::timeout_at(deadline, body.frame())).await.map_err(|_| {
                    Problem::new(StatusCode::REQUEST_TIMEOUT, format_args!("the body took more than {timeout:?}"))
                })?
            }
        };
        let Some(frame) = frame else { break };
        let frame =
            frame.map_err(|error| Problem::new(StatusCode::BAD_REQUEST, format_args!("unreadable body: {error}")))?;
        let Ok(data) = frame.into_data() else { continue };
        if whole.len() + joined.len() + data.len() > limit {
            return Err(too_large());
        }
        if whole.is_empty() && joined.is_empty() {
            whole = data;
        } else if !data.is_empty() {
            joined.extend_from_slice(&std::mem::take(&mut whole));
            joined.extend_from_slice(&data);
        }
    }
    Ok(if joined.is_empty() { whole } else { joined.into() })
}

/// Parses JSON, borrowing from `body`. An empty body is read as `{}`.
pub fn parse_json<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Problem> {
    let not_json = |error: &dyn std::fmt::Display| {
        Problem::new(StatusCode::BAD_REQUEST, format_args!("the body is not JSON: {error}"))
    };
    // One pass over the whole text is cheaper than one for each string in it.
    let text = std::str::from_utf8(body).map_err(|error| not_json(&error))?;
    let text = if text.is_empty() { "{}" } else { text.strip_prefix('\u{feff}').unwrap_or(text) };
    serde_json::from_str(text).map_err(|error| {
        // Tracking the path costs, so only a body that has failed pays for it.
        match serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(text)) {
            Err(located) if error.is_data() => Problem::malformed(located.path(), error),
            _ => not_json(&error),
        }
    })
}

impl<S: Sync, T: DeserializeOwned, const LIMIT: usize> FromRequest<S> for Json<T, LIMIT> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        parse_json(&read_body(request.into_body(), LIMIT).await?).map(Json)
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        let pairs = form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes());
        serde_path_to_error::deserialize(serde_urlencoded::Deserializer::new(pairs))
            .map(Query)
            .map_err(|error| Problem::malformed(error.path(), error.inner()))
    }
}

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(axum::extract::Path(value)) => Ok(Path(value)),
            Err(rejection) => Err(Problem::new(rejection.status(), rejection.body_text())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;

    use super::*;

    #[derive(Debug, Deserialize, PartialEq)]
    #[serde(deny_unknown_fields)]
    struct Order {
        items: Vec<Item>,
    }

    #[derive(Debug, Deserialize, PartialEq)]
    struct Item {
        count: u8,
    }

    #[test]
    fn a_rejection_names_the_field_at_fault() {
        let field = |body: &str| parse_json::<Order>(body.as_bytes()).unwrap_err().field;
        assert_eq!(field(r#"{"items": [{"count": -1}]}"#).unwrap(), "items[0].count");
        assert_eq!(field(r#"{"items": [{}]}"#).unwrap(), "items[0].count");
        assert_eq!(field(r#"{"itmes": []}"#).unwrap(), "itmes");
        assert_eq!(field("").unwrap(), "items");
        assert_eq!(field(r#"{"items": []} and more"#), None);
    }

    #[tokio::test]
    async fn a_body_in_pieces_is_joined_up_to_the_limit() {
        let pieces = || axum::body::Body::from_stream(stream::iter(["ab", "", "cd", "e"].map(Ok::<_, Infallible>)));
        assert_eq!(read_body(pieces(), 5).await.unwrap(), "abcde");
        assert_eq!(read_body(pieces(), 4).await.unwrap_err().status, 413);
    }

    #[tokio::test]
    async fn a_body_that_stalls_times_out() {
        let stalled = axum::body::Body::from_stream(stream::pending::<Result<Bytes, Infallible>>());
        assert_eq!(read_within(stalled, 5, Duration::from_millis(1)).await.unwrap_err().status, 408);
    }
}
