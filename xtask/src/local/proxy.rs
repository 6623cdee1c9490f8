//! A TCP proxy: a load balancer that never retries, or a network that fails on demand.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

const MAX_CHUNK_BYTES: usize = 64 * 1024;
/// Bounds the memory of one direction of a delayed connection whose receiver does not read.
const MAX_QUEUED_CHUNKS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Carry,
    Cut,
    Stall,
}

pub struct Proxy {
    pub addr: SocketAddr,
    targets: Arc<Mutex<Vec<SocketAddr>>>,
    mode: watch::Sender<Mode>,
    /// Dropping it ends the proxy and its connections.
    _task: JoinSet<()>,
}

impl Proxy {
    pub async fn start(targets: Vec<SocketAddr>) -> anyhow::Result<Self> {
        Self::start_with_delay(targets, Duration::ZERO).await
    }

    /// Delays each chunk, and the FIN, by half of `round_trip` in each direction, without limiting
    /// throughput. The TCP handshake is not delayed.
    pub async fn start_with_delay(
        targets: Vec<SocketAddr>,
        round_trip: Duration,
    ) -> anyhow::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (addr, targets) = (listener.local_addr()?, Arc::new(Mutex::new(targets)));
        let mode = watch::Sender::new(Mode::Carry);
        let (mut task, choices, modes) = (JoinSet::new(), targets.clone(), mode.clone());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                let target = fastrand::choice(choices.lock().unwrap().iter().copied());
                connections.spawn(carry(client, target, round_trip / 2, modes.subscribe()));
            }
        });
        Ok(Self { addr, targets, mode, _task: task })
    }

    /// Where new connections go. Open ones are never moved.
    pub fn set_targets(&self, targets: Vec<SocketAddr>) {
        *self.targets.lock().unwrap() = targets;
    }

    /// Closes the open connections.
    pub fn cut(&self) {
        self.mode.send_replace(Mode::Cut);
    }

    /// Open connections, and new ones until `heal`, stay open and carry nothing ever again.
    pub fn stall(&self) {
        self.mode.send_replace(Mode::Stall);
    }

    pub fn heal(&self) {
        self.mode.send_if_modified(|mode| {
            *mode = Mode::Carry;
            false
        });
    }
}

async fn carry(
    mut client: TcpStream,
    target: Option<SocketAddr>,
    delay: Duration,
    mut mode: watch::Receiver<Mode>,
) -> Option<()> {
    let mut server = TcpStream::connect(target?).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    if *mode.borrow() != Mode::Stall {
        tokio::select! {
            _ = copy_both_directions(&mut client, &mut server, delay) => return None,
            _ = mode.changed() => {}
        }
    }
    if *mode.borrow() == Mode::Cut { None } else { std::future::pending().await }
}

async fn copy_both_directions(
    client: &mut TcpStream,
    server: &mut TcpStream,
    delay: Duration,
) -> io::Result<()> {
    if delay.is_zero() {
        return tokio::io::copy_bidirectional(client, server).await.map(drop);
    }
    let (client_reader, client_writer) = client.split();
    let (server_reader, server_writer) = server.split();
    tokio::try_join!(
        copy_with_delay(client_reader, server_writer, delay),
        copy_with_delay(server_reader, client_writer, delay),
    )?;
    Ok(())
}

/// A delay line: reading continues while earlier chunks wait for their delivery time. The end of
/// the stream and a read error are queued like data, so neither overtakes it.
async fn copy_with_delay(
    mut reader: ReadHalf<'_>,
    mut writer: WriteHalf<'_>,
    delay: Duration,
) -> io::Result<()> {
    let (sender, mut receiver) = mpsc::channel(MAX_QUEUED_CHUNKS);
    let enqueue_chunks = async move {
        let mut buffer = vec![0; MAX_CHUNK_BYTES];
        loop {
            let chunk = reader.read(&mut buffer).await.map(|length| buffer[..length].to_vec());
            let is_last = chunk.as_ref().map_or(true, Vec::is_empty);
            if sender.send((Instant::now() + delay, chunk)).await.is_err() || is_last {
                return Ok(());
            }
        }
    };
    let deliver_chunks = async move {
        while let Some((delivery_time, chunk)) = receiver.recv().await {
            sleep_until(delivery_time).await;
            writer.write_all(&chunk?).await?;
        }
        writer.shutdown().await
    };
    tokio::try_join!(enqueue_chunks, deliver_chunks).map(drop)
}
