//! What gRPC routes get in place of `limits`, which would buffer their streams.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::middleware::{Next, from_fn_with_state, map_response};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;

use super::budget::Budget;
use super::observe::BODY_ERRORS_METRIC;
use super::{Problem, Settings, add_outer_layers, auth, get_caller_key};
use crate::shutdown::Shutdown;

/// UNKNOWN, INTERNAL and DATA_LOSS.
const SERVER_ERRORS: [&str; 3] = ["2", "13", "15"];
const UNAVAILABLE: &str = "14";

/// Prepares gRPC routes to be merged into the router. They are authenticated, logged, limited in
/// number and cancelled like the others, and must limit their own message sizes and time.
pub fn wrap_grpc_routes(
    routes: Router,
    settings: &Settings,
    verifier: Arc<auth::Verifier>,
    shutdown: &Shutdown,
) -> Router {
    // A gRPC client derives its status from an HTTP error, unless it takes the body for a message.
    let remove_error_body = async |response: Response| {
        if response.status().is_success() { response } else { response.status().into_response() }
    };
    let calls = Budget::new("grpc_calls", settings.max_requests as usize);
    let routes = routes
        .route_layer(from_fn_with_state((calls, shutdown.clone()), run_call))
        .route_layer(from_fn_with_state(verifier, auth::authenticate));
    add_outer_layers(routes, shutdown).layer(map_response(remove_error_body))
}

async fn run_call(
    State((calls, shutdown)): State<(Arc<Budget>, Shutdown)>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let permit = calls.try_acquire(get_caller_key(request.extensions().get()), 1)?;
    let path = format!("{:.200}", request.uri().path());
    let span = tracing::Span::current();
    // The HTTP status is 200 whatever happens. The call's own is in the headers or the trailers.
    let report_status = move |headers: &HeaderMap| {
        let get_header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let Some(code) = get_header("grpc-status") else { return };
        if SERVER_ERRORS.contains(&code) || (code == UNAVAILABLE && !shutdown.is_leaving()) {
            let error = get_header("grpc-message").unwrap_or_default();
            let error = percent_encoding::percent_decode_str(error).decode_utf8_lossy();
            span.in_scope(|| tracing::error!(path, code, %error, "gRPC call failed"));
            metrics::counter!(BODY_ERRORS_METRIC).increment(1);
        }
    };
    let response = next.run(request).await;
    report_status(response.headers());
    Ok(response.map(|body| {
        Body::new(body.inspect_frame(move |frame| {
            let _permit = &permit;
            if let Some(trailers) = frame.trailers_ref() {
                report_status(trailers);
            }
        }))
    }))
}
