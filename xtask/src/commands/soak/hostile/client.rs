//! What every hostile client shares: its socket options and its load's counters.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpSocket;
use tokio::time::{Instant, sleep};

use crate::commands::soak::fixture::Fixture;
use crate::wire::{Connection, Response};

/// Ethernet's. With loopback's 64 KiB, the service's send buffer starts at over 2 MB and holds
/// the unread responses that would otherwise stay in its heap.
const MAX_SEGMENT_BYTES: u32 = 1460;
const RECEIVE_BUFFER_BYTES: u32 = 16 * 1024;
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Client {
    /// Below the load's `connection_count`. The replacement of a connection has the same index.
    pub index: usize,
    /// When the load's first cycle started.
    pub started: Instant,
    pub fixture: Arc<Fixture>,
    pub counters: Arc<Counters>,
}

#[derive(Default)]
pub struct Counters {
    opened: AtomicUsize,
    open: AtomicUsize,
    peak_open: AtomicUsize,
    requests: AtomicUsize,
    /// Only the HTTP/1 clients that read their responses count this and `non_2xx`.
    successes: AtomicUsize,
    non_2xx: AtomicUsize,
}

/// A connection that counts as open until it is dropped.
pub struct CountedConnection<'a> {
    pub inner: Connection,
    counters: &'a Counters,
}

impl Client {
    pub async fn connect(&self) -> Result<CountedConnection<'_>> {
        let socket = TcpSocket::new_v4()?;
        SockRef::from(&socket).set_tcp_mss(MAX_SEGMENT_BYTES)?;
        socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
        let stream = socket.connect(self.fixture.addr).await?;
        // Closing sends RST, so that sockets in TIME_WAIT do not exhaust the ephemeral ports.
        stream.set_zero_linger()?;
        let inner = Connection::from_stream(stream)?;
        let counters = &*self.counters;
        counters.opened.fetch_add(1, Relaxed);
        counters.peak_open.fetch_max(counters.open.fetch_add(1, Relaxed) + 1, Relaxed);
        Ok(CountedConnection { inner, counters })
    }
}

impl CountedConnection<'_> {
    /// Writes `bytes`, which start `request_count` requests.
    pub async fn send(&mut self, bytes: impl AsRef<[u8]>, request_count: usize) -> Result<()> {
        self.counters.requests.fetch_add(request_count, Relaxed);
        Ok(self.inner.stream.write_all(bytes.as_ref()).await?)
    }

    pub async fn read_response(&mut self) -> Result<Response> {
        let response = self.inner.response().await?;
        match response.status {
            200..300 => self.counters.successes.fetch_add(1, Relaxed),
            _ => self.counters.non_2xx.fetch_add(1, Relaxed),
        };
        Ok(response)
    }

    /// Waits for the service to close the connection, without reading. Its FIN is queued behind
    /// the unread data, so this writes `probe`, to which a closed socket responds with RST.
    pub async fn probe_until_closed(&mut self, probe: &[u8]) -> Result<()> {
        loop {
            sleep(PROBE_INTERVAL).await;
            self.send(probe, 0).await?;
        }
    }
}

impl Drop for CountedConnection<'_> {
    fn drop(&mut self) {
        self.counters.open.fetch_sub(1, Relaxed);
    }
}

impl Counters {
    pub fn format_header() -> String {
        let names = ["connections", "peak open", "requests", "2xx read", "non-2xx read"];
        names.map(|name| format!("{name:>13}")).concat()
    }

    pub fn format_row(&self) -> String {
        [&self.opened, &self.peak_open, &self.requests, &self.successes, &self.non_2xx]
            .map(|counter| format!("{:>13}", counter.load(Relaxed)))
            .concat()
    }
}
