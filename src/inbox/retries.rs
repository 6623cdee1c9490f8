//! Applies the messages in `inbox_messages` when they are due. Every replica does this.

use std::sync::Arc;
use std::time::Duration;

use sqlx::PgPool;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::processor::{Message, Origin, Processor};
use crate::queue::{self, retry};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a claimed message is hidden from other replicas. It exceeds the handler's timeout.
const CLAIM_DURATION: Duration = Duration::from_secs(15);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// Each row that a sweep removes takes a slot of Postgres's lock table.
const SWEEP_BATCH_ROWS: i64 = 500;

/// Runs until `stop_token` is cancelled, and then finishes the messages that it has claimed.
pub async fn run(processor: &Arc<Processor>, concurrency: usize, stop_token: &CancellationToken) {
    let mut tasks = JoinSet::new();
    let poll = async {
        loop {
            // A finished message may have made the next one of its key due. Waiting first also
            // keeps this poll out of the start-up, where each concurrent query opens a connection.
            let has_free_slot = tasks.len() < concurrency;
            tokio::select! {
                Some(_) = tasks.join_next() => while tasks.try_join_next().is_some() {},
                () = sleep(POLL_INTERVAL), if has_free_slot => {}
            }
            let claim = claim_due_messages(processor, concurrency - tasks.len());
            // The reader reports a database outage. Here it only means another poll.
            for message in queue::run_with_timeout(claim).await.unwrap_or_default() {
                let processor = processor.clone();
                // After an error, the message is due again when its claim expires.
                tasks.spawn(async move { _ = processor.process_message(&message).await });
            }
        }
    };
    stop_token.run_until_cancelled(poll).await;
    while tasks.join_next().await.is_some() {}
}

/// Claims only the types that have a handler here, so that other messages cost nothing, and those
/// with an empty type, which must be parsed first.
async fn claim_due_messages(processor: &Processor, limit: usize) -> sqlx::Result<Vec<Message>> {
    let claim = sqlx::query!(
        r#"UPDATE inbox_messages SET retry_at = now() + $4 WHERE id = ANY (ARRAY(
             SELECT due.id FROM unnest($2::text[] || ''::text) AS handled (event_type), LATERAL (
                 SELECT id, retry_at FROM inbox_messages
                 WHERE subscription = $1 AND event_type = handled.event_type AND retry_at <= now()
                 ORDER BY retry_at LIMIT $3 FOR UPDATE SKIP LOCKED
             ) due
             ORDER BY due.retry_at LIMIT $3
         ))
         RETURNING id, payload, failing_seconds, pg_postmaster_start_time() AS "server_started_at!""#,
        processor.subscription,
        &processor.handled_types as _,
        limit as i64,
        CLAIM_DURATION as _,
    );
    let rows = claim.fetch_all(&processor.pool).await?.into_iter();
    let messages = rows.map(|row| {
        let origin = Origin {
            server_started_at: row.server_started_at,
            stored_id: Some(row.id),
            failing_for: Duration::from_secs_f64(row.failing_seconds),
        };
        processor.parse_message(row.payload.into(), origin)
    });
    Ok(messages.collect())
}

/// Deals with the messages that no claim reaches.
pub async fn sweep_periodically(pool: &PgPool, processors: &[Arc<Processor>]) -> ! {
    loop {
        sleep(SWEEP_INTERVAL).await;
        let sweep = async {
            while queue::run_with_timeout(sweep_once(pool, processors)).await? > 0 {}
            anyhow::Ok(())
        };
        if let Err(error) = sweep.await {
            tracing::warn!(error = format!("{error:#}"), "inbox sweep failed");
        }
    }
}

/// Returns how many rows it changed.
async fn sweep_once(pool: &PgPool, processors: &[Arc<Processor>]) -> sqlx::Result<u64> {
    let mut ignored_count = 0;
    for processor in processors.iter().filter(|p| !p.handlers.ignored_prefixes.is_empty()) {
        // Never a message that failed in the handler of another version.
        let delete = sqlx::query!(
            "DELETE FROM inbox_messages WHERE id = ANY (ARRAY(
                 SELECT id FROM inbox_messages
                 WHERE subscription = $1 AND retry_at IS NOT NULL AND is_unhandled
                   AND event_type <> ALL ($2::text[] || ''::text) AND event_type ^@ ANY ($3)
                 LIMIT $4 FOR UPDATE SKIP LOCKED
             ))",
            processor.subscription,
            &processor.handled_types as _,
            &processor.handlers.ignored_prefixes as _,
            SWEEP_BATCH_ROWS,
        );
        ignored_count += delete.execute(pool).await?.rows_affected();
    }
    metrics::counter!("inbox_messages_total", "outcome" => "ignored").increment(ignored_count);

    let (subscriptions, event_types): (Vec<_>, Vec<_>) = (processors.iter())
        .flat_map(|p| p.handled_types.iter().chain(&[""]).map(|&t| (p.subscription, t)))
        .unzip();
    let counts = sqlx::query!(
        r#"WITH parked AS (
               UPDATE inbox_messages SET retry_at = NULL, failing_seconds = 0 WHERE id = ANY (ARRAY(
                   SELECT id FROM inbox_messages
                   WHERE retry_at < now() - $3::interval
                     AND (subscription, event_type) NOT IN (SELECT * FROM unnest($1::text[], $2::text[]))
                   LIMIT $5 FOR UPDATE SKIP LOCKED
               )) RETURNING 1
           ), rescheduled AS (
               UPDATE inbox_messages SET retry_at = now()
               WHERE retry_at > now() + $4::interval AND retry_at < 'infinity'
           )
           SELECT count(*) AS "parked_count!" FROM parked"#,
        &subscriptions as _,
        &event_types as _,
        retry::PARK_AFTER as _,
        retry::CLOCK_STEP_THRESHOLD as _,
        SWEEP_BATCH_ROWS,
    );
    let parked_count = counts.fetch_one(pool).await?.parked_count as u64;
    if parked_count > 0 {
        tracing::error!(parked_count, "messages parked: no replica has had a handler for an hour");
        metrics::counter!("inbox_messages_total", "outcome" => "parked").increment(parked_count);
    }
    Ok(ignored_count + parked_count)
}
