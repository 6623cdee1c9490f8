//! Gives each request an id, a span, a log line and a place in the histogram.

use std::time::Instant;

use axum::body::{Body, HttpBody};
use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use tracing::field::Empty;
use tracing::{Instrument, Level, Span};

use super::problem::{Problem, format_causes};
use crate::telemetry::context;

pub const BODY_ERRORS_METRIC: &str = "http_server_body_errors_total";
const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

pub async fn observe(request: Request, next: Next) -> Response {
    let started = Instant::now();
    // Labels come from fixed sets, or callers could make series without end.
    let known = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];
    let method = known.into_iter().find(|known| request.method() == *known).unwrap_or("_OTHER");
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or("unmatched", MatchedPath::as_str);
    let headers = request.headers();
    let header = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let request_id = header(REQUEST_ID.as_str())
        .filter(|id| (1..=128).contains(&id.len()))
        .map_or_else(|| format!("{:016x}", fastrand::u64(..)), str::to_owned);
    let uri = request.uri().clone();

    let span = tracing::info_span!(
        "request",
        otel.name = format!("{method} {route}"),
        otel.kind = "server",
        otel.status_code = Empty,
        http.request.method = method,
        http.route = route,
        http.response.status_code = Empty,
    );
    context::continue_trace(&span, header("traceparent"));
    let (mut response, error) = async {
        let mut response = next.run(request).await;
        let error = Problem::render(&mut response, &request_id).await;
        (response, error)
    }
    .instrument(span.clone())
    .await;

    let status = response.status();
    let elapsed = started.elapsed();
    span.record("http.response.status_code", i64::from(status.as_u16()));
    if status.is_server_error() {
        span.record("otel.status_code", "error");
    }
    // A macro, because tracing wants each level as a constant.
    macro_rules! log {
        ($level:expr) => {
            tracing::event!(
                $level,
                method,
                path = &uri.path()[..uri.path().floor_char_boundary(200)],
                status = status.as_u16(),
                duration_ms = elapsed.as_micros() as f64 / 1e3,
                request_id,
                error,
                "request"
            )
        };
    }
    span.in_scope(|| if status.is_server_error() { log!(Level::ERROR) } else { log!(Level::INFO) });
    metrics::histogram!(
        "http_server_request_duration_seconds",
        "method" => method,
        "route" => route.to_owned(),
        "status" => status.as_str().to_owned(),
    )
    .record(elapsed);
    if let Ok(request_id) = HeaderValue::try_from(&request_id) {
        response.headers_mut().insert(REQUEST_ID, request_id);
    }
    if response.body().size_hint().exact().is_some() {
        return response;
    }
    let stream = StreamedResponse { span, method, route: route.to_owned(), request_id, started };
    response.map(|body| Body::new(body.map_err(move |error| stream.report_error(error))))
}

/// A streamed body can fail after its status has been sent and logged.
struct StreamedResponse {
    span: Span,
    method: &'static str,
    route: String,
    request_id: String,
    started: Instant,
}

impl StreamedResponse {
    fn report_error(&self, error: axum::Error) -> anyhow::Error {
        let Self { span, method, route, request_id, started } = self;
        let error = anyhow::Error::from_boxed(error.into_inner());
        let duration_ms = started.elapsed().as_micros() as f64 / 1e3;
        span.record("otel.status_code", "error");
        span.in_scope(|| {
            let error = format_causes(&error);
            tracing::error!(method, route, duration_ms, request_id, error, "response body failed");
        });
        metrics::counter!(BODY_ERRORS_METRIC).increment(1);
        error
    }
}
