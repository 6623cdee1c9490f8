//! Keeps a request in flight until the last byte of its response is written.
//!
//! hyper drops a body as soon as it has queued the last chunk, however long the client then takes
//! to read it. So each chunk holds the request's guard too.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes, HttpBody};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::{Buf, Frame, SizeHint};
use tokio::time::Instant;

use super::activity::{Activity, Charge};
use super::request::build_grpc_unavailable;
use crate::shutdown::Work;

/// A body up to this size is assumed to be in memory, such as that of a cancellation's 503.
const SMALL_BODY_BYTES: u64 = 16 * 1024;
/// What hyper needs to queue a chunk.
const CHUNK_OVERHEAD_BYTES: usize = 256;

/// Held by the handler's task, and then by the response's body and chunks.
pub struct InFlight {
    pub activity: Arc<Activity>,
    /// `None` only during `drop`.
    work: Option<Work>,
    _head_memory: Charge,
}

impl InFlight {
    pub fn new(activity: &Arc<Activity>, name: String, head_bytes: usize) -> Self {
        activity.update(|state| {
            if state.is_http2 && state.peak_request_count == 0 {
                activity.http2_used.notify_one();
            }
            state.request_count += 1;
            state.peak_request_count = state.peak_request_count.max(state.request_count);
            state.bytes_read_since_request = 0;
            state.awaiting_head_since = None;
            state.last_progress = Instant::now();
        });
        Self {
            activity: activity.clone(),
            work: Some(activity.registry.shutdown.admit_request(name)),
            _head_memory: activity.charge_memory(head_bytes),
        }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let Some(work) = self.work.take() else { return };
        self.activity.update(|state| {
            state.request_count -= 1;
            state.last_progress = Instant::now();
            if let Some(reason) = state.abort_reason {
                work.abandon(reason);
            } else if state.write_blocked_since.is_some() {
                state.unflushed_responses.push(work);
            }
        });
    }
}

pub struct Chunk {
    bytes: Bytes,
    in_flight: Arc<InFlight>,
    _memory: Charge,
}

impl Chunk {
    fn new(bytes: Bytes, in_flight: &Arc<InFlight>) -> Self {
        let memory = in_flight.activity.charge_memory(bytes.len() + CHUNK_OVERHEAD_BYTES);
        let mut state = in_flight.activity.state();
        if state.unsent_chunk_count == 0 {
            state.last_progress = Instant::now();
        }
        state.unsent_chunk_count += 1;
        Self { bytes, in_flight: in_flight.clone(), _memory: memory }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.in_flight.activity.state().unsent_chunk_count -= 1;
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, byte_count: usize) {
        self.bytes.advance(byte_count);
        self.in_flight.activity.state().last_progress = Instant::now();
    }
}

/// Fails in `cancel`, which makes hyper abort the response rather than end it.
pub struct TrackedBody {
    body: Body,
    is_grpc: bool,
    cancelled: Option<BoxFuture<'static, ()>>,
    in_flight: Arc<InFlight>,
}

impl TrackedBody {
    pub fn new(body: Body, is_grpc: bool, in_flight: InFlight) -> Self {
        let is_small = body.size_hint().exact().is_some_and(|size| size <= SMALL_BODY_BYTES);
        let cancelled = (!is_small).then(|| {
            let shutdown = in_flight.activity.registry.shutdown.clone();
            async move { shutdown.cancelled().await }.boxed()
        });
        Self { body, is_grpc, cancelled, in_flight: Arc::new(in_flight) }
    }
}

impl HttpBody for TrackedBody {
    type Data = Chunk;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, axum::Error>>> {
        if self.cancelled.take_if(|cancelled| cancelled.poll_unpin(cx).is_ready()).is_some() {
            self.body = Body::empty();
            return Poll::Ready(Some(if self.is_grpc {
                Ok(Frame::trailers(build_grpc_unavailable()))
            } else {
                Err(axum::Error::new("the service is shutting down"))
            }));
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)?);
        let track = |bytes| Chunk::new(bytes, &self.in_flight);
        Poll::Ready(frame.map(|frame| Ok(frame.map_data(track))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
