//! The table `inbox_positions`: how far each topic has been processed.
//!
//! A NATS reader starts from it. On every broker, it also identifies a processed message whose id
//! has been pruned, which a renamed consumer group would otherwise apply again.

use chrono::{DateTime, Utc};
use sqlx::PgPool;

use super::DEDUPLICATION_RETENTION_DAYS;
use crate::broker::Position;

/// A topic's positions, and the state of the server that they were read from.
pub struct StoredPositions {
    pub positions: Vec<Position>,
    pub server_started_at: DateTime<Utc>,
    /// The id of a message that was published before this time may have been pruned.
    ids_kept_since: DateTime<Utc>,
}

impl StoredPositions {
    pub async fn load(pool: &PgPool, subscription: &str, topic: &str) -> sqlx::Result<Self> {
        // The day of margin allows for the broker's clock, and for pruning until the next load.
        let rows = sqlx::query!(
            r#"SELECT partition AS "partition?", last_offset AS "offset?", published_at AS "published_at?",
                      pg_postmaster_start_time() AS "server_started_at!",
                      greatest(
                          now() - make_interval(days => $3 - 1),
                          coalesce((SELECT min(applied_at) FROM inbox), now())
                      ) AS "ids_kept_since!"
               FROM (SELECT) server LEFT JOIN inbox_positions ON subscription = $1 AND topic = $2"#,
            subscription,
            topic,
            DEDUPLICATION_RETENTION_DAYS,
        );
        let rows = rows.fetch_all(pool).await?;
        let positions = rows.iter().filter_map(|row| {
            Some(Position {
                partition: row.partition?,
                offset: row.offset?,
                published_at: row.published_at?,
            })
        });
        Ok(Self {
            positions: positions.collect(),
            server_started_at: rows[0].server_started_at,
            ids_kept_since: rows[0].ids_kept_since,
        })
    }

    /// Whether the message at `position` was processed so long ago that its id may be gone.
    pub fn is_expired_duplicate(&self, position: Position) -> bool {
        position.published_at < self.ids_kept_since
            && self.positions.iter().any(|stored| {
                stored.partition == position.partition
                    && stored.offset >= position.offset
                    && stored.published_at >= position.published_at
            })
    }

    /// Stores those of `positions` that have changed, unless the server has changed too.
    pub async fn store(
        &self,
        pool: &PgPool,
        subscription: &str,
        topic: &str,
        mut positions: Vec<Position>,
    ) -> sqlx::Result<()> {
        positions.retain(|position| !self.positions.contains(position));
        if positions.is_empty() {
            return Ok(());
        }
        // A lower offset replaces the stored one only with a later timestamp: the topic is new.
        sqlx::query!(
            "INSERT INTO inbox_positions AS old
             SELECT $1, $2, * FROM unnest($3::integer[], $4::bigint[], $5::timestamptz[])
             WHERE pg_postmaster_start_time() = $6 ORDER BY 3
             ON CONFLICT (subscription, topic, partition) DO UPDATE SET
                 last_offset = excluded.last_offset,
                 published_at = greatest(old.published_at, excluded.published_at)
             WHERE excluded.last_offset > old.last_offset OR excluded.published_at > old.published_at",
            subscription,
            topic,
            &positions.iter().map(|position| position.partition).collect::<Vec<_>>(),
            &positions.iter().map(|position| position.offset).collect::<Vec<_>>(),
            &positions.iter().map(|position| position.published_at).collect::<Vec<_>>(),
            self.server_started_at,
        )
        .execute(pool)
        .await?;
        Ok(())
    }
}
