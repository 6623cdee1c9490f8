//! Errors as RFC 9457 problem details, with one message for the caller and another for the log.

use std::borrow::Cow;
use std::fmt::Display;

use axum::body::{Body, to_bytes};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::db;

/// What a handler returns when it fails. Any other error becomes one with `?`: a 503 if the
/// database is out, or else a 500 that tells the caller nothing.
#[derive(Clone, Debug)]
pub struct Problem {
    status: StatusCode,
    detail: Cow<'static, str>,
    field: Option<String>,
    /// For the log only.
    cause: Option<String>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Into<Cow<'static, str>>) -> Self {
        Self { status, detail: detail.into(), field: None, cause: None }
    }

    pub fn invalid(field: impl Into<String>, detail: impl Into<Cow<'static, str>>) -> Self {
        Self { field: Some(field.into()), ..Self::new(StatusCode::UNPROCESSABLE_ENTITY, detail) }
    }

    pub fn not_found(detail: &'static str) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    pub fn unavailable(detail: &'static str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }

    pub(super) fn busy(limit: &'static str, usage: impl Display) -> Self {
        metrics::counter!("http_server_refused_total", "limit" => limit).increment(1);
        Self::unavailable("The service is at capacity.")
            .because(format_args!("too many {limit}: {usage}"))
    }

    /// Adds the message for the log.
    pub fn because(self, cause: impl Display) -> Self {
        Self { cause: Some(format!("{cause:#}")), ..self }
    }

    /// Gives an error response its body, and returns the message for the log. It comes last, so
    /// that the framework's errors look like ours and all of them get the request's id.
    pub(super) async fn render(response: &mut Response, request_id: &str) -> Option<String> {
        let problem = match response.extensions_mut().remove::<Self>() {
            Some(problem) => problem,
            None => Self::from_plain(response).await?,
        };
        let details = Details {
            r#type: "about:blank",
            title: problem.status.canonical_reason().unwrap_or("Error"),
            status: problem.status.as_u16(),
            detail: &problem.detail,
            field: problem.field.as_deref(),
            request_id,
        };
        // `(StatusCode::CREATED, Json(..))` sets its status even if the JSON became a problem.
        *response.status_mut() = problem.status;
        *response.body_mut() = serde_json::to_vec(&details).ok()?.into();
        let headers = response.headers_mut();
        headers.remove(CONTENT_LENGTH);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        Some(problem.cause.unwrap_or_else(|| problem.detail.into_owned()))
    }

    /// An error with an empty or plain-text body, as axum makes them.
    async fn from_plain(response: &mut Response) -> Option<Self> {
        let status = response.status();
        let content_type = response.headers().get(CONTENT_TYPE);
        let plain = content_type.is_none_or(|value| value.as_bytes().starts_with(b"text/plain"));
        if status.as_u16() < 400 || !plain {
            return None;
        }
        let body = std::mem::replace(response.body_mut(), Body::empty());
        let body = to_bytes(body, 4096).await.unwrap_or_default();
        Some(match String::from_utf8_lossy(&body).into_owned() {
            text if status == StatusCode::INTERNAL_SERVER_ERROR => anyhow::anyhow!(text).into(),
            text if text.is_empty() => Self::new(status, status.canonical_reason().unwrap_or("")),
            text => Self::new(status, text),
        })
    }
}

impl<E: Into<anyhow::Error>> From<E> for Problem {
    fn from(error: E) -> Self {
        let error = db::report_error(error.into());
        let problem = if db::is_outage(&error) {
            Self::unavailable("The database is unavailable.")
        } else {
            Self::new(StatusCode::INTERNAL_SERVER_ERROR, "Something went wrong on our side.")
        };
        problem.because(format_causes(&error))
    }
}

/// Like `{:#}`, without the causes that the error before them has already printed, as sqlx's do.
pub(super) fn format_causes(error: &anyhow::Error) -> String {
    let mut causes: Vec<_> = error.chain().map(ToString::to_string).collect();
    causes.dedup_by(|cause, previous| previous.ends_with(cause.as_str()));
    causes.join(": ")
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let header = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some([(RETRY_AFTER, "1")]),
            StatusCode::UNAUTHORIZED => Some([(WWW_AUTHENTICATE, "Bearer")]),
            _ => None,
        };
        (self.status, header, axum::Extension(self), ()).into_response()
    }
}

/// An error, as in RFC 9457.
#[derive(Serialize, ToSchema)]
#[schema(as = Problem)]
pub(super) struct Details<'a> {
    r#type: &'a str,
    title: &'a str,
    status: u16,
    detail: &'a str,
    /// The offending body field, parameter or header, such as `items[0].quantity`.
    #[serde(skip_serializing_if = "Option::is_none")]
    field: Option<&'a str>,
    /// Also in the `X-Request-Id` header and in the service's log.
    request_id: &'a str,
}
