//! One connection, from the accept to its close, through each phase of the shutdown.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::socket::Socket;
use super::{Server, request};
use crate::shutdown::Phase;

/// In `drain`, how long a connection with no request in flight gets to send one or to close.
const IDLE_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// The share of `drain` after which an idle connection is closed, whatever it sends.
const IDLE_DRAIN_SHARE: f64 = 0.9;
const IDLE_CHECKS_PER_TIMEOUT: u32 = 20;

pub(super) async fn run(server: Arc<Server>, socket: Socket, peer: SocketAddr) {
    let activity = socket.activity();
    let service = service_fn(|request| request::start(&server, activity, peer, request));
    let io = TokioIo::new(socket.clone());
    let mut connection = pin!(server.protocols.serve_connection_with_upgrades(io, service));

    let retire = Notify::new();
    // A set polls only what was woken, which keeps the timers and tokens off each request's path.
    let mut watcher = FuturesUnordered::from_iter([watch(&server, &socket, &retire)]);
    let serve = async {
        let result = loop {
            tokio::select! {
                biased;
                result = connection.as_mut() => break result,
                () = retire.notified() => connection.as_mut().graceful_shutdown(),
            }
        };
        match result {
            Ok(()) if activity.state().is_upgraded => {}
            Ok(()) => _ = Box::pin(socket.close()).await,
            // The response's body failed.
            Err(error) if error.downcast_ref().is_some_and(hyper::Error::is_user) => {
                socket.reset_on_close();
            }
            Err(_) => {}
        }
    };
    let reason = tokio::select! {
        biased;
        Some(reason) = watcher.next() => reason,
        () = serve => return,
    };
    if !activity.state().is_idle() {
        socket.reset_on_close();
        if server.shutdown.is_leaving() {
            activity.abandon_requests(reason);
        }
    }
}

/// Notifies `retire` when hyper should take no further request. Returns the reason to drop the
/// connection.
async fn watch(server: &Server, socket: &Socket, retire: &Notify) -> &'static str {
    let shutdown = &server.shutdown;
    // Closing an idle HTTP/1 connection races with its next request, so that is retired by its
    // next response. HTTP/2's GOAWAY has no such race. It follows the first request, because a
    // client that waits for our SETTINGS could otherwise send none.
    let send_goaway = async {
        socket.activity().http2_used.notified().await;
        shutdown.leaving().cancelled().await;
        retire.notify_one();
        std::future::pending().await
    };
    let drain = async {
        shutdown.draining().cancelled().await;
        let drain = Box::pin(drain(server, socket, retire));
        shutdown.dropping().run_until_cancelled(drain).await;
    };
    tokio::select! {
        never = send_goaway => never,
        () = drain => "the drain ended",
        () = wait_for_timeout(server, socket) => "its client stopped reading",
        () = socket.activity().evicted.notified() => "its connection was evicted",
    }
}

async fn wait_for_timeout(server: &Server, socket: &Socket) {
    let limits = server.limits;
    loop {
        let next_check = Instant::now() + limits.header_timeout.min(limits.idle_timeout);
        let deadline = {
            let state = socket.activity().state();
            match (state.write_blocked_since, state.awaiting_head_since) {
                (Some(since), _) => since + limits.idle_timeout,
                _ if state.is_sending() => state.last_progress + limits.idle_timeout,
                _ if state.request_count > 0 => next_check,
                (_, Some(since)) => since + limits.header_timeout,
                (_, None) => state.last_progress + limits.idle_timeout,
            }
        };
        if deadline <= Instant::now() {
            return;
        }
        sleep_until(deadline.min(next_check)).await;
    }
}

/// Usually the connection ends first, by itself. This returns for one that stays open and idle.
async fn drain(server: &Server, socket: &Socket, retire: &Notify) {
    let budget = server.shutdown.budgets().of(Phase::Drain);
    let idle_timeout = IDLE_DRAIN_TIMEOUT.min(budget / 2);
    let idle_deadline = Instant::now() + budget.mul_f64(IDLE_DRAIN_SHARE);
    // Returns the time of the last progress, if the connection has been idle for too long.
    let check_timeout = || {
        let state = socket.activity().state();
        // An HTTP/2 client that sends frames may still be reading its responses.
        let last_frame = state.is_http2.then_some(state.last_read);
        let idle_since = last_frame.map_or(state.last_progress, |at| at.max(state.last_progress));
        let has_timed_out = Instant::now() >= idle_deadline.min(idle_since + idle_timeout);
        (state.is_idle() && has_timed_out).then_some(state.last_progress)
    };

    let has_partial_head = socket.activity().state().awaiting_head_since.is_some();
    // hyper would close such a connection at once, unread. Its response will retire it.
    if !has_partial_head && !socket.has_unread_bytes() {
        retire.notify_one();
    }
    sleep(idle_timeout).await;
    loop {
        let first_check = check_timeout();
        // hyper may have queued a response without a body, which it writes during this sleep.
        sleep(idle_timeout / IDLE_CHECKS_PER_TIMEOUT).await;
        if first_check.is_some() && check_timeout() == first_check {
            _ = socket.wait_until_sent().await;
            if check_timeout() == first_check {
                return;
            }
        }
    }
}
