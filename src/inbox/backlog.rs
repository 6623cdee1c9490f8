//! The inbox's metrics and operator commands.

use serde::Serialize;
use sqlx::PgConnection;
use uuid::Uuid;

use super::Inbox;
use crate::queue::Queue;

#[derive(Serialize)]
pub struct Backlog {
    /// Messages that wait for a retry, for an earlier message or for a handler.
    pub deferred: i64,
    pub parked: i64,
}

impl Queue for Inbox {
    type Backlog = Backlog;

    async fn measure_backlog(
        connection: &mut PgConnection,
        max_count: i64,
    ) -> sqlx::Result<Backlog> {
        sqlx::query_as!(
            Backlog,
            r#"SELECT (SELECT count(*) FROM (
                          SELECT FROM inbox_messages WHERE retry_at IS NOT NULL LIMIT $1
                      ) capped) AS "deferred!",
                      (SELECT count(*) FROM inbox_messages WHERE retry_at IS NULL) AS "parked!""#,
            max_count,
        )
        .fetch_one(connection)
        .await
    }

    fn record_metrics(backlog: &Backlog) {
        metrics::gauge!("inbox_deferred_messages").set(backlog.deferred as f64);
        metrics::gauge!("inbox_parked_messages").set(backlog.parked as f64);
    }

    async fn list_parked(connection: &mut PgConnection, limit: i64) -> sqlx::Result<Vec<String>> {
        sqlx::query_scalar!(
            r#"SELECT row_to_json(parked)::text AS "line!" FROM (
                   SELECT id, subscription, event_type, first_failed_at, error,
                          encode(substring(payload FOR 300), 'escape') AS payload_start
                   FROM inbox_messages WHERE retry_at IS NULL ORDER BY first_failed_at LIMIT $1
               ) parked"#,
            limit,
        )
        .fetch_all(connection)
        .await
    }

    async fn retry_parked(connection: &mut PgConnection, id: Option<Uuid>) -> sqlx::Result<u64> {
        let update = sqlx::query!(
            "UPDATE inbox_messages SET retry_at = now(), first_failed_at = now()
             WHERE retry_at IS NULL AND id = coalesce($1, id)",
            id,
        );
        Ok(update.execute(connection).await?.rows_affected())
    }

    async fn discard_parked(
        connection: &mut PgConnection,
        id: Option<Uuid>,
    ) -> sqlx::Result<Vec<String>> {
        let delete = sqlx::query_scalar!(
            "DELETE FROM inbox_messages WHERE retry_at IS NULL AND id = coalesce($1, id)
             RETURNING payload",
            id,
        );
        let payloads = delete.fetch_all(connection).await?;
        Ok(payloads.into_iter().map(String::from_utf8_lossy_owned).collect())
    }
}
