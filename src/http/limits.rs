//! What one request may use. Past a limit comes a refusal, never a queue.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::budget::{Budget, Permit};
use super::server::{Charge, Client};
use super::{Problem, Settings, get_caller_key};
use crate::shutdown::catch_panic;

/// For all request bodies together, unless two of the largest need more.
const BODY_MEMORY_BYTES: usize = 16 * 1024 * 1024;
/// For all large JSON responses that clients have yet to read.
const RESPONSE_MEMORY_BYTES: usize = 64 * 1024 * 1024;
const SMALL_RESPONSE_BYTES: u64 = 16 * 1024;

/// Authenticated and public routes have one each, so that neither can exhaust the other's.
pub struct RequestLimiter {
    settings: Settings,
    requests: Arc<Budget>,
    bodies: Arc<Budget>,
    responses: Arc<Budget>,
}

impl RequestLimiter {
    pub fn new(settings: &Settings) -> Self {
        let body_memory_bytes = BODY_MEMORY_BYTES.max(2 * settings.max_body_bytes as usize);
        Self {
            requests: Budget::new("requests", settings.max_requests as usize),
            bodies: Budget::new("bodies", body_memory_bytes),
            responses: Budget::new("responses", RESPONSE_MEMORY_BYTES),
            settings: settings.clone(),
        }
    }

    /// Memory is charged as bytes arrive, so that announcing a large body reserves nothing.
    async fn read_body(
        &self,
        body: Body,
        caller_key: u64,
        mut connection_memory: Option<&mut Charge>,
    ) -> Result<(Vec<u8>, Permit), Problem> {
        let limit = self.settings.max_body_bytes as usize;
        let too_large = || {
            Problem::new(StatusCode::PAYLOAD_TOO_LARGE, format!("The body is over {limit} bytes."))
        };
        if body.size_hint().lower() > limit as u64 {
            return Err(too_large());
        }
        let mut bytes = Vec::new();
        let mut memory = self.bodies.try_acquire(caller_key, 0)?;
        let mut chunks = body.into_data_stream();
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| {
                Problem::new(StatusCode::BAD_REQUEST, "The body broke off.").because(error)
            })?;
            if bytes.len() + chunk.len() > limit {
                return Err(too_large());
            }
            memory.try_grow(chunk.len())?;
            bytes.extend_from_slice(&chunk);
            if let Some(charge) = &mut connection_memory {
                charge.grow_to(bytes.capacity());
            }
        }
        Ok((bytes, memory))
    }

    /// Charges a large JSON response until it has been sent or dropped. Only the server's own
    /// memory budget covers other responses, by eviction.
    async fn charge_response(
        &self,
        response: Response,
        caller_key: u64,
    ) -> Result<Response, Problem> {
        struct ChargedBytes {
            bytes: Bytes,
            _memory: Permit,
        }
        impl AsRef<[u8]> for ChargedBytes {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }

        let size = response.body().size_hint().exact().unwrap_or(0);
        let is_json = response.headers().get(CONTENT_TYPE).is_some_and(|v| v == "application/json");
        if size <= SMALL_RESPONSE_BYTES || !is_json {
            return Ok(response);
        }
        let memory = self.responses.try_acquire(caller_key, size as usize)?;
        let (head, body) = response.into_parts();
        let bytes = ChargedBytes { bytes: to_bytes(body, usize::MAX).await?, _memory: memory };
        Ok(Response::from_parts(head, Bytes::from_owner(bytes).into()))
    }
}

pub async fn enforce(
    State(limiter): State<Arc<RequestLimiter>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let Settings { body_timeout, request_timeout, .. } = limiter.settings;
    let caller_key = get_caller_key(request.extensions().get());
    let client = request.extensions().get::<Client>();
    let received_at = client.map_or_else(Instant::now, |client| client.received_at);
    let mut connection_memory = client.map(|client| client.charge_memory(0));
    let is_read = request.method().is_safe();

    // The body comes first, so that slow senders do not hold the slots of working requests.
    let (head, body) = request.into_parts();
    let read_body = limiter.read_body(body, caller_key, connection_memory.as_mut());
    let (body, _memory) = timeout_at(received_at + body_timeout, read_body)
        .await
        .map_err(|_| Problem::new(StatusCode::REQUEST_TIMEOUT, "The body came too slowly."))??;
    let _request_permit = limiter.requests.try_acquire(caller_key, 1)?;

    // The body's time counts, so that the two timeouts together fit `drain`.
    let handler_timeout = request_timeout - received_at.elapsed().min(request_timeout / 2);
    let handler = catch_panic(async { Ok(next.run(Request::from_parts(head, body.into())).await) });
    let response = timeout(handler_timeout, handler).await.map_err(|_| {
        Problem::unavailable("The request took too long, and may or may not have taken effect.")
            .because(format_args!("exceeded APP_HTTP__REQUEST_TIMEOUT ({request_timeout:?})"))
    })??;
    // A write has taken effect by now, so its response is never refused.
    if is_read { limiter.charge_response(response, caller_key).await } else { Ok(response) }
}
