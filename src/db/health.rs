//! What errors say about the server, and which sessions are stale.
//!
//! The state is process-wide, because a handler's error reaches `Problem` without its pool.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use sqlx::postgres::PgDatabaseError;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::{Settings, configure_session, connect};

/// A stale session is kept this long, which limits reconnects while the cause lasts.
const MIN_SESSION_AGE: Duration = Duration::from_secs(1);
/// sqlx counts a connection's age from just after `configure_session`.
const STALE_MARGIN: Duration = Duration::from_millis(50);
const DIAGNOSIS_INTERVAL: Duration = Duration::from_secs(2);

pub struct ServerState {
    /// How long the first connection took to open.
    pub connect_time: Duration,
    pub is_transaction_pooled: bool,
    /// Sessions that were opened earlier are replaced.
    stale_before: Option<Instant>,
    /// Why the pools time out, while they do.
    diagnosis: Option<String>,
}

static SERVER_STATE: Mutex<ServerState> = Mutex::new(ServerState {
    connect_time: Duration::ZERO,
    is_transaction_pooled: false,
    stale_before: None,
    diagnosis: None,
});
static POOL_TIMED_OUT: Notify = Notify::const_new();

pub fn lock_server_state() -> MutexGuard<'static, ServerState> {
    SERVER_STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn mark_sessions_stale() {
    lock_server_state().stale_before = Some(Instant::now() + STALE_MARGIN);
}

pub fn is_session_stale(age: Duration) -> bool {
    age >= MIN_SESSION_AGE
        && lock_server_state().stale_before.is_some_and(|before| Instant::now() < before + age)
}

/// Has the sessions replaced if `error` shows that they are stale, and adds a pool timeout's cause.
pub fn report_error(error: anyhow::Error) -> anyhow::Error {
    if is_stale_session_error(&error) {
        mark_sessions_stale();
    }
    if !matches!(find_sqlx_error(&error), Some(sqlx::Error::PoolTimedOut)) {
        return error;
    }
    POOL_TIMED_OUT.notify_one();
    match lock_server_state().diagnosis.clone() {
        Some(diagnosis) => error.context(diagnosis),
        None => error,
    }
}

/// Logs why the pools time out. sqlx retries a refused connection, and reports only the timeout.
pub async fn diagnose_pool_timeouts(settings: Settings) -> anyhow::Result<()> {
    loop {
        POOL_TIMED_OUT.notified().await;
        let open_session = async {
            let mut connection = connect(&settings.options()?).await?;
            let configure = configure_session(&mut connection, settings.statement_timeout);
            anyhow::Ok(timeout(DIAGNOSIS_INTERVAL, configure).await??)
        };
        let cause = match open_session.await {
            Ok(()) => "Postgres accepts connections, and those of a pool are all busy".to_owned(),
            Err(error) => format!("{error:#}"),
        };
        tracing::error!(error = cause, "no database connection is available");
        lock_server_state().diagnosis = Some(cause);
        sleep(DIAGNOSIS_INTERVAL).await;
        lock_server_state().diagnosis = None;
    }
}

/// Whether the same request may well succeed in a moment.
pub fn is_outage(error: &anyhow::Error) -> bool {
    use sqlx::Error::{Io, PoolClosed, PoolTimedOut, Protocol, Tls};
    let is_unreachable = matches!(
        find_sqlx_error(error),
        Some(Io(_) | Tls(_) | Protocol(_) | PoolTimedOut | PoolClosed)
    );
    // Connection, idle timeout, login, database, deadlock, resources, lock, and operator or timeout.
    let classes = ["08", "25P03", "28", "3D", "40", "53", "55", "57"];
    is_unreachable
        || is_stale_session_error(error)
        || get_sqlstate(error).is_some_and(|code| classes.iter().any(|c| code.starts_with(c)))
}

/// The session is read-only, or has prepared a statement whose result type has since changed.
fn is_stale_session_error(error: &anyhow::Error) -> bool {
    find_postgres_error(error).is_some_and(|error| {
        matches!(
            (error.code(), error.routine()),
            ("25006", _) | ("0A000", Some("RevalidateCachedQuery"))
        )
    })
}

pub fn get_sqlstate(error: &anyhow::Error) -> Option<&str> {
    find_postgres_error(error).map(PgDatabaseError::code)
}

fn find_postgres_error(error: &anyhow::Error) -> Option<&PgDatabaseError> {
    find_sqlx_error(error)?.as_database_error()?.try_downcast_ref()
}

fn find_sqlx_error(error: &anyhow::Error) -> Option<&sqlx::Error> {
    error.chain().find_map(|cause| cause.downcast_ref())
}
