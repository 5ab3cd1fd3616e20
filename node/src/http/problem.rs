//! Errors as RFC 9457 problem documents.

use std::fmt::{self, Display};

use axum::Router;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, Method, StatusCode, Uri};
use quotamesh_protocol::request::Invalid;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Draft;

pub const PROBLEM_MEDIA_TYPE: &str = "application/problem+json";
/// A detail may quote the request, and an error should not be as large as its cause.
const MAX_TEXT_BYTES: usize = 2_000;

/// Why a request was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    /// The HTTP status.
    pub status: u16,
    /// The standard name of that status.
    pub title: String,
    /// The cause, for a person.
    pub detail: String,
    /// The field or parameter at fault, such as `labels.tenant`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Display) -> Problem {
        let title = status.canonical_reason().unwrap_or("Error").to_owned();
        Problem { status: status.as_u16(), title, detail: shortened(detail), field: None }
    }

    /// Names the field at fault.
    pub fn at(self, field: impl Display) -> Problem {
        Problem { field: Some(shortened(field)), ..self }
    }

    pub fn bad_request(field: impl Display, detail: impl Display) -> Problem {
        Problem::new(StatusCode::BAD_REQUEST, detail).at(field)
    }

    pub fn not_found(detail: impl Display) -> Problem {
        Problem::new(StatusCode::NOT_FOUND, detail)
    }

    pub fn conflict(detail: impl Display) -> Problem {
        Problem::new(StatusCode::CONFLICT, detail)
    }

    /// Never the answer to a check: callers read a 5xx as leave to proceed.
    pub fn unavailable(detail: impl Display) -> Problem {
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }

    pub(super) fn wrong_method(method: &str) -> Problem {
        Problem::new(StatusCode::METHOD_NOT_ALLOWED, format_args!("this path takes no {method}; see the Allow header"))
    }

    pub(super) fn write(&self, draft: &mut Draft) {
        draft.status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::BAD_REQUEST);
        draft.header("content-type", PROBLEM_MEDIA_TYPE);
        if draft.status == StatusCode::UNAUTHORIZED {
            draft.header("www-authenticate", "Bearer");
        }
        draft.json(self);
    }

    /// A 400 for input that serde rejected at `path`.
    pub(super) fn malformed(path: &serde_path_to_error::Path, error: impl Display) -> Problem {
        let detail = error.to_string();
        let parent = path.iter().next().map(|_| path.to_string());
        // serde reports a missing or repeated field at the object that should hold it once.
        let child = ["missing field `", "duplicate field `"]
            .iter()
            .find_map(|start| Some(detail.strip_prefix(start)?.split_once('`')?.0));
        let field = match (parent, child) {
            (Some(parent), Some(child)) => Some(format!("{parent}.{child}")),
            (parent, child) => parent.or(child.map(str::to_owned)),
        };
        Problem { field: field.map(shortened), ..Problem::new(StatusCode::BAD_REQUEST, &detail) }
    }
}

/// Answers an unknown path or method with a problem too.
pub(crate) fn with_problem_fallbacks(router: Router) -> Router {
    router
        .fallback(async |uri: Uri| {
            Problem::not_found(format_args!("this port has no {}; /openapi.json lists its routes", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method| Problem::wrong_method(method.as_str()))
}

fn shortened(text: impl Display) -> String {
    let mut text = text.to_string();
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
    text
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.field {
            Some(field) => write!(f, "{field}: {}", self.detail),
            None => f.write_str(&self.detail),
        }
    }
}

impl std::error::Error for Problem {}

impl From<Invalid> for Problem {
    fn from(invalid: Invalid) -> Problem {
        match &invalid {
            Invalid::UnknownResource(_) => Problem::not_found(&invalid).at("resource"),
            Invalid::MissingLabel { label, .. } => Problem::bad_request(format_args!("labels.{label}"), &invalid),
            Invalid::ConfigVersion { .. } => Problem::conflict(&invalid).at("config_version"),
            Invalid::ReusedId => Problem::new(StatusCode::UNPROCESSABLE_ENTITY, &invalid).at("request_id"),
            Invalid::Field { field, problem } => Problem::bad_request(field, problem),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut draft = Draft::default();
        self.write(&mut draft);
        draft.into_response(HeaderMap::new())
    }
}
