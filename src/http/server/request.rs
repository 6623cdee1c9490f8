//! One request: run to its end whatever the client does, and cancelled with an answer.

use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Version};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::Instant;
use tower::ServiceExt;

use super::activity::{Activity, Client, REQUEST_BYTES};
use super::body::{InFlight, TrackedBody};
use super::{STREAM_WINDOW_BYTES, Server};
use crate::shutdown::Shutdown;

const GRPC: &str = "application/grpc";
/// What a `HeaderMap` needs for an entry, besides its name and value.
const HEADER_OVERHEAD_BYTES: usize = 128;

/// Middleware that answers 503, or gRPC's `UNAVAILABLE`, for a handler that outlasts `drain`. Put it
/// inside the layer that opens the request's span, so that its log line carries the trace id.
pub async fn cancel_at_shutdown(
    State(shutdown): State<Shutdown>,
    request: Request,
    next: Next,
) -> Response {
    let is_grpc = has_content_type(request.headers(), GRPC);
    tokio::select! {
        // The report has counted this request by now, so the cancellation wins a tie.
        biased;
        () = shutdown.cancelled() => {}
        response = next.run(request) => return response,
    }
    tracing::warn!(cause = shutdown.cause(), "request cancelled");
    if is_grpc {
        return ([(CONTENT_TYPE, GRPC)], build_grpc_unavailable()).into_response();
    }
    let detail = "The service is shutting down, and the request may or may not have taken effect.";
    (StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, "1")], detail).into_response()
}

pub(super) fn build_grpc_unavailable() -> HeaderMap {
    let mut headers = HeaderMap::new();
    headers.insert("grpc-status", HeaderValue::from_static("14"));
    headers.insert("grpc-message", HeaderValue::from_static("the service is shutting down"));
    headers
}

/// An error makes hyper reset the stream or close the connection.
pub(super) fn start(
    server: &Arc<Server>,
    activity: &Arc<Activity>,
    peer: SocketAddr,
    request: Request<Incoming>,
) -> impl Future<Output = Result<Response<TrackedBody>, axum::BoxError>> + use<> {
    let (version, is_connect) = (request.version(), request.method() == Method::CONNECT);
    let is_persistent = version == Version::HTTP_11
        && !request
            .headers()
            .get(CONNECTION)
            .is_some_and(|v| v.as_bytes().eq_ignore_ascii_case(b"close"));
    let name = format!("{} {:.80}", request.method(), request.uri().path());
    let in_flight = InFlight::new(activity, name, estimate_head_bytes(&request));
    let mut request = request.map(|body| charge_window(body, version, activity));
    request.extensions_mut().insert(ConnectInfo(peer));
    let client = Client { activity: activity.clone(), received_at: Instant::now() };
    request.extensions_mut().insert(client);

    // hyper drops its future when the client hangs up. In a task of its own the handler still
    // runs to its end, and `drain` still waits for it.
    let is_evicted = !activity.state().is_registered;
    #[expect(clippy::disallowed_methods, reason = "`in_flight` makes the shutdown wait")]
    let task = (!is_evicted).then(|| {
        let handler = AssertUnwindSafe(server.router.clone().oneshot(request)).catch_unwind();
        tokio::spawn(async move { (handler.await, in_flight) })
    });
    let server = server.clone();
    async move {
        let (response, in_flight) = task.ok_or("the connection is evicted")?.await?;
        let mut response = match response {
            Ok(Ok(response)) => response,
            Err(_panic) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        };
        let status = response.status();
        let headers = response.headers_mut();
        if version == Version::HTTP_2 {
            // GOAWAY retires the connection.
        } else if status == StatusCode::SWITCHING_PROTOCOLS || (is_connect && status.is_success()) {
            in_flight.activity.update(|state| state.is_upgraded = true);
        } else if server.shutdown.is_leaving() {
            headers.insert(CONNECTION, HeaderValue::from_static("close"));
        } else if let Some(keep_alive) = &server.keep_alive
            && is_persistent
            && !headers.contains_key(CONNECTION)
        {
            headers.insert(CONNECTION, HeaderValue::from_static("keep-alive"));
            headers.insert("keep-alive", keep_alive.clone());
        }
        if has_content_type(headers, "text/event-stream") {
            // nginx would otherwise buffer the events.
            headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        }
        let is_grpc = has_content_type(headers, GRPC);
        Ok(response.map(|body| TrackedBody::new(body, is_grpc, in_flight)))
    }
}

fn has_content_type(headers: &HeaderMap, prefix: &str) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(prefix.as_bytes()))
}

fn estimate_head_bytes(request: &Request<Incoming>) -> usize {
    let headers = request.headers().iter();
    let headers = headers.map(|(name, value)| name.as_str().len() + value.len());
    let target_bytes = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
    REQUEST_BYTES + target_bytes + headers.map(|size| size + HEADER_OVERHEAD_BYTES).sum::<usize>()
}

/// HTTP/2 buffers up to a window of a body that its handler has not read.
fn charge_window(body: Incoming, version: Version, activity: &Arc<Activity>) -> Body {
    if version != Version::HTTP_2 || body.is_end_stream() {
        return Body::new(body);
    }
    let size = body.size_hint().upper().unwrap_or(u64::MAX).min(STREAM_WINDOW_BYTES.into());
    let charge = activity.charge_memory(size as usize);
    // The closure makes the body own the charge.
    Body::new(body.map_err(move |error| {
        let _charge = &charge;
        error
    }))
}
