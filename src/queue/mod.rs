//! What the durable queues in Postgres share: leases, retry delays, and the operator's commands.

mod error;
pub mod lease;
pub mod retry;

use std::time::Duration;

use anyhow::Context;
pub use error::PermanentError;
use serde::Serialize;
use sqlx::PgConnection;
use uuid::Uuid;

/// A query that takes longer is assumed to be on a connection that a failover left dead.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ERROR_CHARS: usize = 1000;

/// A queue as an operator sees it. An `id` of `None` selects every parked item.
#[expect(async_fn_in_trait, reason = "it is only called on concrete types")]
pub trait Queue {
    /// What the queue's command prints without an action.
    type Backlog: Serialize;

    /// Counts the items. It may stop at `max_count`.
    async fn measure_backlog(
        connection: &mut PgConnection,
        max_count: i64,
    ) -> sqlx::Result<Self::Backlog>;

    /// Sets the queue's gauges.
    fn record_metrics(backlog: &Self::Backlog);

    /// Returns the oldest parked items, each as one line of JSON.
    async fn list_parked(connection: &mut PgConnection, limit: i64) -> sqlx::Result<Vec<String>>;

    /// Makes parked items due, and returns their count.
    async fn retry_parked(connection: &mut PgConnection, id: Option<Uuid>) -> sqlx::Result<u64>;

    /// Deletes parked items, and returns their content, which may be the last copy.
    async fn discard_parked(
        connection: &mut PgConnection,
        id: Option<Uuid>,
    ) -> sqlx::Result<Vec<String>>;
}

/// Measures a queue and sets its gauges.
pub async fn refresh_metrics<Q: Queue>(connection: &mut PgConnection) -> sqlx::Result<()> {
    /// Limits the load that measuring a backlog adds to it.
    const MAX_COUNT: i64 = 1_000_000;
    Q::record_metrics(&Q::measure_backlog(connection, MAX_COUNT).await?);
    Ok(())
}

/// Runs `query` for at most `QUERY_TIMEOUT`.
pub async fn run_with_timeout<T>(
    query: impl Future<Output = sqlx::Result<T>>,
) -> anyhow::Result<T> {
    let result = tokio::time::timeout(QUERY_TIMEOUT, query).await;
    Ok(result.with_context(|| format!("the query timed out after {QUERY_TIMEOUT:?}"))??)
}

/// Whether `error` is a Postgres error with the SQLSTATE `code`.
pub fn has_sqlstate(error: &anyhow::Error, code: &str) -> bool {
    let database_error = error.downcast_ref().and_then(sqlx::Error::as_database_error);
    database_error.and_then(|error| error.code()).is_some_and(|actual| actual == code)
}

/// Formats `error` and its causes for a `text` column, which cannot hold NUL.
pub fn format_error(error: &anyhow::Error) -> String {
    format!("{:.MAX_ERROR_CHARS$}", format!("{error:#}").replace('\0', "\\0"))
}
