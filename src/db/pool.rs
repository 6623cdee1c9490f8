//! The pools. They divide `max_connections`, so that no kind of work can starve another.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select_ok};
use sqlx::pool::PoolConnectionMetadata;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, PgConnection, PgPool};
use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::{sleep, timeout};

use super::{Settings, health, session};

/// A connection that is silent for this long is dead, or busy with a query that nobody awaits.
const PING_TIMEOUT: Duration = Duration::from_millis(500);
/// A connection that answered more recently needs no ping.
const MAX_IDLE_TIME_WITHOUT_PING: Duration = Duration::from_secs(1);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// How long a worker waits for the request pool before it also asks its reserve.
const RESERVE_DELAY: Duration = Duration::from_millis(50);
/// How long closing waits for abandoned queries. Postgres ends them once their sockets close.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(50);

tokio::task_local! {
    /// Notified when the task gets a connection from any pool.
    pub static CONNECTION_ACQUIRED: Arc<Notify>;
}

#[derive(Clone)]
pub struct Pools {
    /// For handlers, and for the tasks and periodic jobs that you add.
    pub requests: PgPool,
    pub consumer: WorkerPool,
    /// For the short statements of the relay, leases, heartbeat and backlog metrics.
    pub background: PgPool,
    /// Each distinct pool, with its label in metrics.
    all: Vec<(&'static str, PgPool)>,
}

impl Pools {
    /// Call it after [`super::start`], which measures the server.
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        let (background_size, reserve_size) = match settings.max_connections {
            ..5 => (1, 0),
            5..8 => (1, 1),
            8.. => (2, 1),
        };
        let mut all = Vec::new();
        let mut add_pool = |name, max_connections| {
            let pool = pool(&Settings { max_connections, ..settings.clone() })?;
            all.push((name, pool.clone()));
            anyhow::Ok(pool)
        };
        let requests =
            add_pool("requests", settings.max_connections - background_size - reserve_size)?;
        let background = add_pool("background", background_size)?;
        let reserve =
            if reserve_size > 0 { add_pool("consumer", reserve_size)? } else { requests.clone() };
        let consumer = WorkerPool::new(requests.clone(), reserve);
        metrics::gauge!("db_pool_max_connections").set(settings.max_connections);
        Ok(Self { requests, consumer, background, all })
    }

    pub fn record_usage(&self) {
        let (mut idle_total, mut busy_total) = (0.0, 0.0);
        for (name, pool) in &self.all {
            let idle_count = pool.num_idle() as f64;
            let busy_count = (f64::from(pool.size()) - idle_count).max(0.0);
            let utilization = busy_count / f64::from(pool.options().get_max_connections());
            metrics::gauge!("db_pool_utilization", "pool" => *name).set(utilization);
            idle_total += idle_count;
            busy_total += busy_count;
        }
        metrics::gauge!("db_pool_connections", "state" => "idle").set(idle_total);
        metrics::gauge!("db_pool_connections", "state" => "busy").set(busy_total);
    }

    pub async fn close(self) -> anyhow::Result<()> {
        let closing = self.all.into_iter().map(|(_, pool)| close(pool));
        futures_util::future::try_join_all(closing).await.map(drop)
    }
}

/// Borrows up to half of the request pool, and has a reserve for when that is busy.
#[derive(Clone)]
pub struct WorkerPool {
    pub shared: PgPool,
    shared_permits: Arc<Semaphore>,
    reserve: PgPool,
}

impl WorkerPool {
    pub fn new(shared: PgPool, reserve: PgPool) -> Self {
        let permit_count = shared.options().get_max_connections().div_ceil(2) as usize;
        Self { shared, shared_permits: Arc::new(Semaphore::new(permit_count)), reserve }
    }

    /// `acquire` gets a connection or a transaction from a pool. Keep the permit as long as that.
    pub async fn acquire_with<T, F: Future<Output = sqlx::Result<T>>>(
        &self,
        acquire: impl Fn(PgPool) -> F,
    ) -> sqlx::Result<(T, Option<SemaphorePermit<'_>>)> {
        let can_borrow = self.shared_permits.available_permits() > 0;
        let borrow = pin!(async {
            let permit = self.shared_permits.acquire().await.ok();
            Ok::<_, sqlx::Error>((acquire(self.shared.clone()).await?, permit))
        });
        let use_reserve = pin!(async {
            if can_borrow {
                sleep(RESERVE_DELAY + get_connect_allowance()).await;
            }
            Ok::<_, sqlx::Error>((acquire(self.reserve.clone()).await?, None))
        });
        Ok(select_ok([Either::Left(borrow), Either::Right(use_reserve)]).await?.0)
    }
}

/// A pool that connects on first use, replaces dead and stale connections, and reads rotated
/// credentials.
pub fn pool(settings: &Settings) -> anyhow::Result<PgPool> {
    let statement_timeout = settings.statement_timeout;
    let pool = PgPoolOptions::new()
        .max_connections(settings.max_connections)
        // sqlx's timeout includes connecting, which takes several round trips.
        .acquire_timeout(settings.acquire_timeout + get_connect_allowance())
        .after_connect(move |connection, _| {
            notify_acquired();
            Box::pin(session::configure_session(connection, statement_timeout))
        })
        .test_before_acquire(false)
        .before_acquire(|connection, metadata| {
            notify_acquired();
            Box::pin(is_usable(connection, metadata))
        })
        // sqlx's ping on release would wait for an abandoned query without limit, and keep the
        // pool's permit. `flush` returns at once unless there is such a query.
        .after_release(|connection, _| Box::pin(run_with_ping_timeout(connection.flush())))
        .connect_lazy_with(settings.options()?);
    let (mut closed, reload) = (pool.close_event(), reload_options(pool.clone(), settings.clone()));
    #[expect(
        clippy::disallowed_methods,
        reason = "it has nothing to finish, and ends with the pool"
    )]
    tokio::spawn(async move { closed.do_until(reload).await });
    Ok(pool)
}

pub async fn close(pool: PgPool) -> anyhow::Result<()> {
    _ = timeout(CLOSE_TIMEOUT, pool.close()).await;
    Ok(())
}

fn notify_acquired() {
    _ = CONNECTION_ACQUIRED.try_with(|acquired| acquired.notify_one());
}

fn get_connect_allowance() -> Duration {
    2 * health::lock_server_state().connect_time
}

async fn is_usable(
    connection: &mut PgConnection,
    metadata: PoolConnectionMetadata,
) -> sqlx::Result<bool> {
    if health::is_session_stale(metadata.age) {
        if health::lock_server_state().is_transaction_pooled {
            // The stale session is the pooler's, and would outlive our connection to it.
            let terminate = sqlx::raw_sql("SELECT pg_terminate_backend(pg_backend_pid())");
            _ = run_with_ping_timeout(terminate.execute(connection)).await;
        }
        return Ok(false);
    }
    Ok(metadata.idle_for < MAX_IDLE_TIME_WITHOUT_PING
        || run_with_ping_timeout(connection.ping()).await?)
}

async fn run_with_ping_timeout<T>(
    call: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<bool> {
    let result = timeout(PING_TIMEOUT + get_connect_allowance(), call).await;
    result.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?.map(|_| true)
}

/// New options also make sqlx read the certificate and password files again.
async fn reload_options(pool: PgPool, settings: Settings) {
    let mut has_failed = false;
    loop {
        sleep(RELOAD_INTERVAL).await;
        let result = settings.options();
        if !has_failed && let Err(error) = &result {
            tracing::error!(error = format!("{error:#}"), "keeping the last valid database URL");
        }
        has_failed = result.is_err();
        let Ok(options) = result else { continue };
        let has_moved = get_target(&pool.connect_options()) != get_target(&options);
        pool.set_connect_options(options);
        if has_moved {
            health::mark_sessions_stale();
        }
    }
}

fn get_target(options: &PgConnectOptions) -> impl PartialEq {
    (options.get_host(), options.get_port(), options.get_database(), options.get_username())
}
