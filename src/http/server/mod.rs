//! An accept loop that loses no request at shutdown.
//!
//! `axum::serve` has no deadline, closes idle connections while their next request is on its way,
//! and resets those in the kernel's accept queue. This one takes part in each phase instead.
//! It needs only `crate::shutdown`, so the two can be copied into another project.

mod activity;
mod body;
mod connection;
mod frames;
mod registry;
mod request;
mod socket;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

pub use activity::{Charge, Client};
use axum::Router;
use axum::http::HeaderValue;
use hyper_util::rt::TokioExecutor;
use hyper_util::server::conn::auto;
use registry::Registry;
pub use request::cancel_at_shutdown;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::shutdown::{Phase, Shutdown};

const MAX_HEAD_BYTES: u32 = 32 * 1024;
/// How much of an HTTP/2 request's body a client can send before the handler reads it.
const STREAM_WINDOW_BYTES: u32 = 64 * 1024;
/// With the rest of the process, it fits a container of 512 MiB.
const MIN_MEMORY_BYTES: usize = 200 * 1024 * 1024;
/// What the memory budget leaves for requests when all allowed connections are open and idle.
const MIN_REQUEST_MEMORY_BYTES: usize = 12 * 1024 * 1024;
/// The advertised keep-alive timeout ends at least this long before `propagation` does.
const KEEP_ALIVE_MARGIN: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Past it, idle connections are evicted, or else the new one is closed.
    pub connections: usize,
    /// For all connections, requests and unsent responses. Past it, connections are evicted.
    pub memory_bytes: usize,
    /// For a whole request head, from its first byte or from the accept.
    pub header_timeout: Duration,
    /// For a used connection that is idle, or whose client does not read. Set it above the load
    /// balancer's idle timeout, or the balancer can reuse a closed connection and return 502.
    pub idle_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self::for_connections(12_000)
    }
}

impl Limits {
    /// The defaults, with enough memory for that many idle connections.
    pub fn for_connections(connections: usize) -> Self {
        let idle_bytes = connections * activity::IDLE_CONNECTION_BYTES;
        Self {
            connections,
            memory_bytes: (idle_bytes + MIN_REQUEST_MEMORY_BYTES).max(MIN_MEMORY_BYTES),
            header_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(620),
        }
    }
}

/// Like `TcpListener::bind`, whose backlog of 128 is too short for a burst of connections.
/// `[::]` accepts IPv4 too, and only IPv4 on a kernel without IPv6.
pub fn bind(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = match addr {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => match TcpSocket::new_v6() {
            Ok(socket) => SockRef::from(&socket).set_only_v6(false).map(|()| socket)?,
            Err(_) if addr.ip() == Ipv6Addr::UNSPECIFIED => {
                return bind((Ipv4Addr::UNSPECIFIED, addr.port()).into());
            }
            Err(error) => return Err(error),
        },
    };
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    socket.listen(4096)
}

/// Serves HTTP/1 and h2c in the background, until `drain` ends.
///
/// Handlers can extract `ConnectInfo<SocketAddr>`. Put [`cancel_at_shutdown`] on the router, or a
/// request that outlasts `drain` loses its connection instead of getting a 503.
pub fn serve(listener: TcpListener, router: Router, limits: Limits, shutdown: &Shutdown) {
    let mut protocols = auto::Builder::new(TokioExecutor::new());
    protocols.http1().max_buf_size(MAX_HEAD_BYTES as usize).header_read_timeout(None);
    protocols
        .http2()
        .max_header_list_size(MAX_HEAD_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .max_send_buf_size(STREAM_WINDOW_BYTES as usize);
    let keep_alive = shutdown.budgets().of(Phase::Propagation).min(limits.idle_timeout);
    let keep_alive_seconds = keep_alive.saturating_sub(KEEP_ALIVE_MARGIN).as_secs();
    let server = Server {
        // Builds each route's service once, rather than for each request.
        router: router.with_state(()),
        protocols,
        registry: Arc::new(Registry::new(limits, shutdown.clone())),
        keep_alive: HeaderValue::try_from(format!("timeout={keep_alive_seconds}"))
            .ok()
            .filter(|_| keep_alive_seconds > 0),
        limits,
        shutdown: shutdown.clone(),
    };
    shutdown.serving().spawn(Arc::new(server).accept(listener));
}

struct Server {
    router: Router,
    protocols: auto::Builder<TokioExecutor>,
    registry: Arc<Registry>,
    /// The `Keep-Alive` header. A client that honours it has dropped a connection that was idle
    /// through `propagation`, so it cannot send a request just as `drain` closes that connection.
    keep_alive: Option<HeaderValue>,
    limits: Limits,
    shutdown: Shutdown,
}

impl Server {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let draining = self.shutdown.draining();
        while let Some(accepted) = draining.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, peer)) => self.open(stream, peer),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Most likely out of file descriptors, which closing connections will mend.
                Err(error) => {
                    tracing::error!(%error, "accept failed");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
        if let Err(error) = self.accept_queued_and_close(listener) {
            tracing::error!(%error, "emptying the accept queue failed");
        }
    }

    /// Closing a listener resets the connections in its queue, whose clients have already sent
    /// their requests. Asks the kernel itself, since the runtime may not have heard of them yet.
    fn accept_queued_and_close(self: &Arc<Self>, listener: TcpListener) -> io::Result<()> {
        let listener = listener.into_std()?;
        let queued: Vec<_> = std::iter::from_fn(|| listener.accept().ok()).collect();
        drop(listener);
        for (stream, peer) in queued {
            stream.set_nonblocking(true)?;
            self.open(TcpStream::from_std(stream)?, peer);
        }
        Ok(())
    }

    fn open(self: &Arc<Self>, stream: TcpStream, peer: SocketAddr) {
        let Some(activity) = self.registry.admit_connection() else { return };
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let socket = socket::Socket::new(stream, activity);
        self.shutdown.serving().spawn(connection::run(self.clone(), socket, peer));
    }
}
