//! Lets concurrent requests share one statement and one commit.
//!
//! Nothing waits for a batch to fill: a batch is whatever arrived while the last one ran, so a lone
//! request goes at once. Each caller waits for the commit, and the shutdown waits for the callers.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sqlx::{PgConnection, PgPool};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use crate::db;
use crate::shutdown::Shutdown;

const MAX_ROWS: usize = 256;
/// Keeping the connection for the next batch saves the pool's pings...
const LINGER: Duration = Duration::from_millis(2);
/// ...but others get their turn.
const MAX_HOLD: Duration = Duration::from_millis(200);

/// One row of a statement that takes many.
pub trait Row: Send + Sync + Sized + 'static {
    type Output: Send;

    /// Returns an output for each row, in order. It must be safe to repeat: if a shared statement
    /// fails, even after its commit, each row is run again alone.
    fn run(
        connection: &mut PgConnection,
        rows: &[Arc<Self>],
        company: Company,
    ) -> impl Future<Output = sqlx::Result<Vec<Self::Output>>> + Send;
}

pub enum Company {
    /// Others wait for this statement, so it must not wait long for a lock.
    Shared,
    Alone,
}

enum Reply<T> {
    Done(T),
    TryAlone,
    NoConnection(String),
}

type Job<R> = (Arc<R>, oneshot::Sender<Reply<<R as Row>::Output>>);

pub struct Batcher<R: Row> {
    pool: PgPool,
    /// Bounded in effect by the limits on requests and streams.
    queue: mpsc::UnboundedSender<Job<R>>,
}

impl<R: Row> Batcher<R> {
    pub fn start(name: &'static str, pool: &PgPool, shutdown: &Shutdown) -> Self {
        let (queue, jobs) = mpsc::unbounded_channel();
        shutdown.background(name, serve(pool.clone(), jobs, shutdown.leaving()));
        Self { pool: pool.clone(), queue }
    }

    pub async fn run(&self, row: Arc<R>) -> sqlx::Result<R::Output> {
        let (reply, replied) = oneshot::channel();
        _ = self.queue.send((row.clone(), reply));
        match replied.await {
            Ok(Reply::Done(output)) => Ok(output),
            Ok(Reply::NoConnection(error)) => Err(io::Error::other(error).into()),
            // A bad or blocked row now fails or holds up only its own request.
            Ok(Reply::TryAlone) | Err(_) => {
                let mut connection = self.pool.acquire().await?;
                let mut outputs = R::run(&mut connection, &[row], Company::Alone).await?;
                outputs.pop().ok_or(sqlx::Error::RowNotFound)
            }
        }
    }
}

async fn serve<R: Row>(
    pool: PgPool,
    mut queue: mpsc::UnboundedReceiver<Job<R>>,
    leaving: tokio_util::sync::CancellationToken,
) -> anyhow::Result<()> {
    let mut jobs = Vec::new();
    while queue.recv_many(&mut jobs, MAX_ROWS).await > 0 {
        let mut connection = match pool.acquire().await {
            Ok(connection) => connection,
            Err(error) => {
                let error = format!("{:#}", db::report_error(error.into()));
                for (_, reply) in jobs.drain(..).chain(std::iter::from_fn(|| queue.try_recv().ok()))
                {
                    _ = reply.send(Reply::NoConnection(error.clone()));
                }
                continue;
            }
        };
        let acquired = Instant::now();
        while run_batch(&mut connection, &mut jobs).await && acquired.elapsed() < MAX_HOLD {
            if !matches!(timeout(LINGER, queue.recv_many(&mut jobs, MAX_ROWS)).await, Ok(1..)) {
                break;
            }
        }
    }
    // The routes are gone, which alone is no reason to shut down.
    leaving.cancelled().await;
    Ok(())
}

/// Returns whether the connection is fit for another batch.
async fn run_batch<R: Row>(connection: &mut PgConnection, jobs: &mut Vec<Job<R>>) -> bool {
    let wanted = jobs.drain(..).filter(|(_, reply)| !reply.is_closed());
    let (rows, mut replies): (Vec<_>, Vec<_>) = wanted.unzip();
    let all_gave_up = async {
        for reply in &mut replies {
            reply.closed().await;
        }
    };
    let result = tokio::select! {
        biased;
        // Or a dead connection would hold the queue for ever.
        () = all_gave_up => return false,
        result = R::run(connection, &rows, Company::Shared) => result,
    };
    let succeeded = result.is_ok();
    let mut outputs = result.unwrap_or_default().into_iter();
    for reply in replies {
        _ = reply.send(outputs.next().map_or(Reply::TryAlone, Reply::Done));
    }
    succeeded
}
