//! What a connection is doing and how much memory it holds, neither of which hyper reports.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;
use tokio::time::Instant;

use super::MAX_HEAD_BYTES;
use super::frames::FrameScanner;
use super::registry::Registry;
use crate::shutdown::Work;

// Estimates of resident memory, measured with hyper 1.13.
const HTTP1_CONNECTION_BYTES: usize = 15 * 1024;
const HTTP2_CONNECTION_BYTES: usize = 36 * 1024;
pub const REQUEST_BYTES: usize = 10 * 1024;
/// What h2 keeps for each stream that a connection has ever had open at the same time.
const STREAM_SLOT_BYTES: usize = 1024;

/// An HTTP/1 connection after a request with a token.
pub const IDLE_CONNECTION_BYTES: usize = 16 * 1024;
/// The kernel's send and receive buffers, which fill when a client does not read.
const BLOCKED_SOCKET_BYTES: usize = 256 * 1024;

/// Shared by a connection's socket and its requests, which may outlive the socket.
pub struct Activity {
    pub id: u64,
    pub registry: Arc<Registry>,
    state: Mutex<State>,
    /// Notified by the first request of an HTTP/2 connection.
    pub http2_used: Notify,
    pub evicted: Notify,
}

pub struct State {
    /// Identifies the last authenticated caller.
    pub owner: Option<u64>,
    pub is_http2: bool,
    /// Handed over to another protocol, such as WebSocket.
    pub is_upgraded: bool,
    /// False once it is evicted or closed.
    pub is_registered: bool,
    /// Why the server dropped the connection, if it did so during the shutdown.
    pub abort_reason: Option<&'static str>,
    pub peak_request_count: usize,
    pub request_count: usize,
    /// Response chunks that wait for the client. HTTP/2 can stall one and block no write.
    pub unsent_chunk_count: usize,
    /// Responses that hyper has buffered whole, behind a blocked write.
    pub unflushed_responses: Vec<Work>,
    /// The sum of the connection's `Charge`s.
    charged_bytes: usize,
    read_buffer_bytes: usize,
    pub frames: FrameScanner,
    pub bytes_read_since_request: usize,
    pub bytes_written: usize,
    /// Since when a request head is due: the accept, or its first byte.
    pub awaiting_head_since: Option<Instant>,
    /// Since when the client has taken none of the bytes that wait for it.
    pub write_blocked_since: Option<Instant>,
    /// When a request last started or ended, or a response last moved.
    pub last_progress: Instant,
    pub last_read: Instant,
}

impl State {
    pub fn estimate_memory(&self) -> usize {
        if !self.is_registered || self.is_upgraded {
            return 0;
        }
        let base = if self.is_http2 {
            HTTP2_CONNECTION_BYTES
                + self.peak_request_count * STREAM_SLOT_BYTES
                + self.frames.estimate_memory()
        } else {
            HTTP1_CONNECTION_BYTES
        };
        base + self.read_buffer_bytes
            + self.charged_bytes
            + self.unflushed_responses.len() * REQUEST_BYTES
            + self.write_blocked_since.map_or(0, |_| BLOCKED_SOCKET_BYTES)
    }

    /// Whether the server waits for the client to read.
    pub fn is_sending(&self) -> bool {
        self.unsent_chunk_count > 0 || self.write_blocked_since.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.request_count == 0 && self.write_blocked_since.is_none()
    }
}

impl Activity {
    pub fn new(id: u64, registry: Arc<Registry>) -> Self {
        let now = Instant::now();
        let state = State {
            owner: None,
            is_http2: false,
            is_upgraded: false,
            is_registered: false,
            abort_reason: None,
            peak_request_count: 0,
            frames: FrameScanner::new(),
            request_count: 0,
            unsent_chunk_count: 0,
            unflushed_responses: Vec::new(),
            charged_bytes: 0,
            read_buffer_bytes: 0,
            bytes_read_since_request: 0,
            bytes_written: 0,
            awaiting_head_since: Some(now),
            write_blocked_since: None,
            last_progress: now,
            last_read: now,
        };
        let (http2_used, evicted) = (Notify::new(), Notify::new());
        Self { id, registry, state: Mutex::new(state), http2_used, evicted }
    }

    /// Use [`update`](Self::update) for a change that affects `estimate_memory`.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and charges the difference in memory to the server's budget.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let old_bytes = state.estimate_memory();
        let result = change(&mut state);
        let new_bytes = state.estimate_memory();
        drop(state);
        self.registry.adjust_memory(new_bytes.cast_signed() - old_bytes.cast_signed());
        result
    }

    pub fn charge_memory(self: &Arc<Self>, byte_count: usize) -> Charge {
        let mut charge = Charge { activity: self.clone(), byte_count: 0 };
        charge.grow_to(byte_count);
        charge
    }

    pub fn record_read(&self, bytes: &[u8]) {
        self.update(|state| {
            if state.is_http2 || state.peak_request_count == 0 {
                state.frames.scan(bytes);
            }
            state.last_read = Instant::now();
            if state.request_count == 0 && !state.is_http2 {
                state.awaiting_head_since.get_or_insert(state.last_read);
            }
            state.bytes_read_since_request += bytes.len();
            // hyper's read buffer grows by doubling, up to the size of a head, and is kept.
            let buffer_bytes = state.bytes_read_since_request.min(MAX_HEAD_BYTES as usize) * 3 / 2;
            state.read_buffer_bytes = state.read_buffer_bytes.max(buffer_bytes);
        });
    }

    pub fn record_write(&self, byte_count: usize) {
        self.update(|state| {
            state.bytes_written += byte_count;
            state.write_blocked_since = None;
            // Only HTTP/2's SETTINGS, or the response to a malformed request, precede any request.
            state.is_http2 |= state.peak_request_count == 0;
        });
    }

    pub fn record_blocked_write(&self) {
        self.update(|state| {
            state.write_blocked_since.get_or_insert_with(Instant::now);
            let is_counted = state.request_count > 0 || !state.unflushed_responses.is_empty();
            if !is_counted && !state.is_upgraded {
                let work = self.registry.shutdown.admit_request("a buffered response".to_owned());
                state.unflushed_responses.push(work);
            }
        });
    }

    pub fn record_flush(&self) {
        self.update(|state| {
            if state.write_blocked_since.is_none() {
                state.unflushed_responses = Vec::new();
            }
        });
    }

    /// Counts the connection's requests as abandoned, each when it ends.
    pub fn abandon_requests(&self, reason: &'static str) {
        let mut state = self.state();
        state.abort_reason = Some(reason);
        state.unflushed_responses.iter().for_each(|work| work.abandon(reason));
    }
}

/// Memory that counts against its connection until this is dropped.
pub struct Charge {
    activity: Arc<Activity>,
    byte_count: usize,
}

impl Charge {
    /// Raises the charge to `byte_count`.
    pub fn grow_to(&mut self, byte_count: usize) {
        // One body may be larger than the whole budget.
        let byte_count = byte_count.min(self.activity.registry.limits.memory_bytes / 4);
        let added = byte_count.saturating_sub(self.byte_count);
        if added > 0 {
            self.byte_count += added;
            self.activity.update(|state| state.charged_bytes += added);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.byte_count > 0 {
            self.activity.update(|state| state.charged_bytes -= self.byte_count);
        }
    }
}

/// An extension of each request: the connection that it came on.
#[derive(Clone)]
pub struct Client {
    pub(super) activity: Arc<Activity>,
    /// When the request's head had arrived.
    pub received_at: Instant,
}

impl Client {
    /// Counts memory that is held for this request against its connection.
    pub fn charge_memory(&self, byte_count: usize) -> Charge {
        self.activity.charge_memory(byte_count)
    }

    /// Attributes the connection to an authenticated caller. Under overload, the server evicts
    /// connections without an owner first, and then those of the owner that holds the most.
    pub fn set_owner(&self, owner: u64) {
        self.activity.state().owner = Some(owner);
    }
}
