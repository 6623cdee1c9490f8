//! The outbox's metrics and operator commands.

use serde::Serialize;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::queue::Queue;

/// The `outbox` table as a [`Queue`].
pub struct Outbox;

#[derive(Serialize)]
pub struct Backlog {
    /// Includes parked events.
    pub events: i64,
    pub parked: i64,
    /// Excludes parked events and those behind them.
    pub oldest_age_seconds: f64,
    /// Keys that wait for a retry.
    pub failing_keys: i64,
}

impl Queue for Outbox {
    type Backlog = Backlog;

    async fn measure_backlog(
        connection: &mut PgConnection,
        max_count: i64,
    ) -> sqlx::Result<Backlog> {
        sqlx::query_as!(
            Backlog,
            r#"SELECT outbox_count($1) AS "events!",
                      (SELECT count(*) FROM outbox WHERE parked_at IS NOT NULL) AS "parked!",
                      (SELECT count(error) FROM outbox_deferred_keys WHERE retry_at IS NOT NULL)
                          AS "failing_keys!",
                      greatest(extract(epoch FROM clock_timestamp() - outbox_oldest_created_at()), 0)::float8
                          AS "oldest_age_seconds!""#,
            max_count,
        )
        .fetch_one(connection)
        .await
    }

    fn record_metrics(backlog: &Backlog) {
        metrics::gauge!("outbox_backlog_events").set(backlog.events as f64);
        metrics::gauge!("outbox_parked_events").set(backlog.parked as f64);
        metrics::gauge!("outbox_failing_keys").set(backlog.failing_keys as f64);
        metrics::gauge!("outbox_oldest_event_age_seconds").set(backlog.oldest_age_seconds);
    }

    async fn list_parked(connection: &mut PgConnection, limit: i64) -> sqlx::Result<Vec<String>> {
        sqlx::query_scalar!(
            r#"SELECT row_to_json(parked)::text AS "line!" FROM (
                   SELECT id, topic, type, key, parked_at, error FROM outbox
                   WHERE parked_at IS NOT NULL ORDER BY seq LIMIT $1
               ) parked"#,
            limit,
        )
        .fetch_all(connection)
        .await
    }

    /// Without an `id`, it also ends a pause that the receiver asked for. Revoking the lease makes
    /// the relay read the checkpoint again.
    async fn retry_parked(connection: &mut PgConnection, id: Option<Uuid>) -> sqlx::Result<u64> {
        let update = sqlx::query!(
            "WITH resumed AS (
                 UPDATE outbox_checkpoint SET paused_during = NULL
                 WHERE $1::uuid IS NULL AND paused_during @> now() RETURNING 1
             ), revoked AS (
                 UPDATE leases SET holder = NULL FROM resumed WHERE name = 'outbox'
             )
             UPDATE outbox SET parked_at = NULL, error = NULL
             WHERE parked_at IS NOT NULL AND id = coalesce($1, id)",
            id,
        );
        Ok(update.execute(connection).await?.rows_affected())
    }

    async fn discard_parked(
        connection: &mut PgConnection,
        id: Option<Uuid>,
    ) -> sqlx::Result<Vec<String>> {
        sqlx::query_scalar!(
            r#"DELETE FROM outbox WHERE parked_at IS NOT NULL AND id = coalesce($1, id)
               RETURNING row_to_json(outbox)::text AS "row!""#,
            id,
        )
        .fetch_all(connection)
        .await
    }
}

/// Describes a pause that the receiver asked for, or else the failure of one deferred key.
pub async fn describe_failure(connection: &mut PgConnection) -> sqlx::Result<Option<String>> {
    sqlx::query_scalar!(
        "SELECT coalesce(
             (SELECT 'the outbox relay is paused: ' || pause_reason FROM outbox_checkpoint
              WHERE paused_during @> now()),
             (SELECT 'outbox events are failing: ' || error FROM outbox_deferred_keys
              WHERE retry_at IS NOT NULL AND error IS NOT NULL LIMIT 1)
         )"
    )
    .fetch_one(connection)
    .await
}
