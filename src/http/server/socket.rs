//! A connection's socket: reports its reads and writes, and closes without losing data.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::activity::Activity;

/// Without a limit, the kernel buffers megabytes for each client that does not read.
const MAX_UNSENT_BYTES: u32 = 64 * 1024;
/// This much fits TCP's initial window, so the kernel has sent it at once.
const INITIAL_WINDOW_BYTES: usize = 8 * 1024;
/// Unsent bytes count as a blocked write after this long.
const SEND_GRACE_TIME: Duration = Duration::from_millis(50);

/// Held by hyper and by the connection's task. The last to drop it closes the socket.
#[derive(Clone)]
pub struct Socket(Arc<Shared>);

struct Shared {
    stream: Mutex<TcpStream>,
    activity: Arc<Activity>,
}

impl Socket {
    pub fn new(stream: TcpStream, activity: Arc<Activity>) -> Self {
        // It fails only on a connection that is already broken.
        _ = stream.set_nodelay(true);
        limit_unsent_bytes(&stream, MAX_UNSENT_BYTES);
        Self(Arc::new(Shared { stream: Mutex::new(stream), activity }))
    }

    pub fn activity(&self) -> &Arc<Activity> {
        &self.0.activity
    }

    /// Asks the kernel, which knows before the runtime does.
    pub fn has_unread_bytes(&self) -> bool {
        SockRef::from(&*self.stream()).peek(&mut [MaybeUninit::uninit()]).is_ok_and(|n| n > 0)
    }

    /// Makes the close a reset, which no client mistakes for the end of a body.
    pub fn reset_on_close(&self) {
        _ = self.stream().set_zero_linger();
    }

    /// Waits until the kernel has sent all that was written. The rest would be lost with the pod's
    /// network, which goes when the process exits.
    pub async fn wait_until_sent(&self) -> io::Result<()> {
        if self.activity().state().bytes_written <= INITIAL_WINDOW_BYTES {
            return Ok(());
        }
        limit_unsent_bytes(&self.stream(), 1);
        // tokio caches readiness, so only a new registration sees the new limit.
        let stream = loop {
            match self.duplicate_stream() {
                Ok(stream) => break stream,
                // Out of file descriptors, until other connections have closed.
                Err(_) => sleep(SEND_GRACE_TIME).await,
            }
        };
        if timeout(SEND_GRACE_TIME, stream.writable()).await.is_err() {
            self.activity().record_blocked_write();
            stream.writable().await?;
            self.activity().record_write(0);
            self.activity().record_flush();
        }
        Ok(())
    }

    /// Ends a connection that hyper has finished with.
    pub async fn close(&self) -> io::Result<()> {
        self.wait_until_sent().await?;
        SockRef::from(&*self.stream()).shutdown(std::net::Shutdown::Write)?;
        // An HTTP/2 client sends WINDOW_UPDATE while it reads. A closed socket would answer with a
        // reset, and the client would discard the responses that it has yet to read.
        if self.activity().state().is_http2 {
            tokio::io::copy(&mut self.clone(), &mut tokio::io::sink()).await?;
        }
        Ok(())
    }

    fn duplicate_stream(&self) -> io::Result<TcpStream> {
        TcpStream::from_std(SockRef::from(&*self.stream()).try_clone()?.into())
    }

    fn stream(&self) -> MutexGuard<'_, TcpStream> {
        self.0.stream.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The socket is then writable only while the kernel holds less than `byte_count` unsent.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
fn limit_unsent_bytes(stream: &TcpStream, byte_count: u32) {
    #[cfg(target_os = "linux")]
    let _ = SockRef::from(stream).set_tcp_notsent_lowat(byte_count);
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.activity.registry.remove_connection(&self.activity);
        let mut state = self.activity.state();
        state.write_blocked_since = None;
        state.unflushed_responses.clear();
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let old_length = buf.filled().len();
        let polled = Pin::new(&mut *self.stream()).poll_read(cx, buf);
        if buf.filled().len() > old_length {
            self.activity().record_read(&buf.filled()[old_length..]);
        } else {
            self.activity().state().frames.end_burst();
        }
        polled
    }
}

impl AsyncWrite for Socket {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut *self.stream()).poll_write_vectored(cx, bufs);
        match polled {
            Poll::Ready(Ok(byte_count)) => self.activity().record_write(byte_count),
            Poll::Ready(Err(_)) => {}
            Poll::Pending => self.activity().record_blocked_write(),
        }
        polled
    }

    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this once its own buffer is empty. A `TcpStream` has nothing to flush.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.activity().record_flush();
        Poll::Ready(Ok(()))
    }

    /// Left to [`Socket::close`], unless a handler has taken over the connection.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.activity().state().is_upgraded {
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut *self.stream()).poll_shutdown(cx)
    }
}
