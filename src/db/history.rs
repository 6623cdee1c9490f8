//! Shutdowns, kept where they outlive the process.
//!
//! A value observed just before the exit is never scraped, and a Pushgateway overwrites instead of
//! adding up. So each process stores its report, and every live one exposes the totals. A heartbeat
//! catches the process that dies without a word.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures_util::TryFutureExt;
use sqlx::{Connection, PgConnection, PgExecutor, PgPool};
use tokio::sync::oneshot;

use uuid::Uuid;

use super::totals;
use crate::shutdown::{Shutdown, ShutdownReport};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
/// A process is dead when its heartbeat is this old...
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(60);
/// ...and it has missed this many while the database was reachable.
const MAX_MISSED_HEARTBEATS: i32 = 10;
const REPORTS_KEPT: i64 = 1000;

/// The fleet's totals in Prometheus's text format; empty until they have been read.
#[derive(Clone, Default)]
pub struct FleetMetrics(Arc<Mutex<String>>);

impl FleetMetrics {
    pub fn text(&self) -> MutexGuard<'_, String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Process {
    id: Uuid,
    host: String,
    pool: PgPool,
    metrics: FleetMetrics,
}

/// Starts the heartbeat, and has the report stored.
pub async fn join(pool: &PgPool, metrics: FleetMetrics, shutdown: &Shutdown) -> anyhow::Result<()> {
    let process = Arc::new(Process {
        id: Uuid::now_v7(),
        host: gethostname::gethostname().to_string_lossy().into_owned(),
        pool: pool.clone(),
        metrics,
    });

    // The pool is closed by the time of the report. Connecting then would delay the exit, and so
    // would the statement's first run on a new connection.
    let (connected, connection) = oneshot::channel();
    let (leaving, pool) = (shutdown.leaving(), pool.clone());
    shutdown.background("report connection", async move {
        leaving.cancelled().await;
        let mut connection = super::connect(&pool.connect_options()).await;
        if let Ok(connection) = &mut connection {
            _ = count(connection, None, "", None).await;
        }
        _ = connected.send(connection);
        Ok(())
    });
    let this = process.clone();
    shutdown.on_report(async move |report| {
        if let Ok(Ok(connection)) = connection.await
            && this.store(connection, &report).await.is_ok()
        {
            return Ok(());
        }
        // Postgres may have restarted since.
        this.store(super::connect(&this.pool.connect_options()).await?, &report).await
    });

    process.write_heartbeat().await?;
    // A write every few seconds also detects stale sessions on a replica that serves no request.
    shutdown.housekeeping("heartbeat", HEARTBEAT_INTERVAL, move || {
        process.clone().tick().map_err(super::report_error)
    });
    Ok(())
}

impl Process {
    async fn tick(self: Arc<Self>) -> anyhow::Result<()> {
        self.write_heartbeat().await?;
        self.record_expired_heartbeats().await?;
        let rows = sqlx::query!("SELECT series, value FROM shutdown_totals").fetch_all(&self.pool);
        let stored = rows.await?.into_iter().map(|row| (row.series, row.value)).collect();
        *self.metrics.text() = totals::render(&stored);
        Ok(())
    }

    async fn write_heartbeat(&self) -> sqlx::Result<()> {
        // A process that was frozen may have been listed as dead. Its real end must count too.
        sqlx::query!(
            "WITH revived AS (DELETE FROM shutdown_reports WHERE process = $1 AND report IS NULL)
             INSERT INTO heartbeats (process, host) VALUES ($1, $2)
             ON CONFLICT (process) DO UPDATE SET seen_at = now()",
            self.id,
            self.host,
        )
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    async fn record_expired_heartbeats(&self) -> sqlx::Result<()> {
        // The rate of misses does not grow with the number of replicas that count them.
        let expired = sqlx::query!(
            "WITH missed AS (
                 UPDATE heartbeats SET missed_at = now(),
                     missed_count = CASE WHEN missed_at < seen_at THEN 1 ELSE missed_count + 1 END
                 WHERE process IN (
                     SELECT process FROM heartbeats
                     WHERE seen_at < now() - 2 * $1::interval AND missed_at < now() - 0.8 * $1
                     FOR UPDATE SKIP LOCKED
                 )
                 RETURNING process, host, seen_at, missed_count
             )
             SELECT process, host FROM missed WHERE seen_at < now() - $2::interval AND missed_count >= $3",
            HEARTBEAT_INTERVAL as _,
            HEARTBEAT_TIMEOUT as _,
            MAX_MISSED_HEARTBEATS,
        );
        for dead in expired.fetch_all(&self.pool).await? {
            if count(&self.pool, Some(dead.process), &dead.host, None).await? {
                tracing::warn!(host = dead.host, "a replica died without a report");
            }
        }
        Ok(())
    }

    async fn store(&self, mut own: PgConnection, report: &ShutdownReport) -> anyhow::Result<()> {
        count(&mut own, Some(self.id), &self.host, Some(report)).await?;
        _ = own.close().await;
        Ok(())
    }
}

/// Removes a process's heartbeat and counts its end, in one step. False if it was counted before.
/// With no process, it changes nothing.
async fn count(
    database: impl PgExecutor<'_>,
    process: Option<Uuid>,
    host: &str,
    report: Option<&ShutdownReport>,
) -> sqlx::Result<bool> {
    let added = totals::increments(report).into_iter().filter(|(_, value)| *value > 0.0);
    let (series, values): (Vec<_>, Vec<_>) = added.unzip();
    sqlx::query_scalar!(
        r#"WITH stopped AS (
               DELETE FROM heartbeats WHERE process = $1
           ), listed AS (
               INSERT INTO shutdown_reports AS old (process, host, report)
               SELECT $1, $2, $3::text::json WHERE $1 IS NOT NULL
               ON CONFLICT (process) DO UPDATE SET report = excluded.report, ended_at = now()
               WHERE old.report IS NULL AND excluded.report IS NOT NULL
               RETURNING 1
           ), counted AS (
               INSERT INTO shutdown_totals AS old
               SELECT added.* FROM listed, unnest($4::text[], $5::float8[]) AS added (series, value)
               ORDER BY series
               ON CONFLICT (series) DO UPDATE SET value = old.value + excluded.value
           ), pruned AS (
               DELETE FROM shutdown_reports WHERE process IN (
                   SELECT process FROM shutdown_reports WHERE process <> $1
                   ORDER BY ended_at DESC OFFSET $6
               )
           )
           SELECT EXISTS (SELECT FROM listed) AS "is_new!" "#,
        process,
        host,
        report.map(ShutdownReport::to_json),
        &series,
        &values,
        REPORTS_KEPT - 1,
    )
    .fetch_one(database)
    .await
}

pub struct Stored {
    pub host: String,
    pub ended_at: DateTime<Utc>,
    pub report: Option<serde_json::Value>,
}

pub async fn recent(connection: &mut PgConnection, limit: i64) -> sqlx::Result<Vec<Stored>> {
    sqlx::query_as!(
        Stored,
        "SELECT host, ended_at, report FROM shutdown_reports ORDER BY ended_at DESC LIMIT $1",
        limit,
    )
    .fetch_all(connection)
    .await
}
