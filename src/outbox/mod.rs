//! Outgoing events: written in the transaction that causes them, and delivered afterwards.
//!
//! Delivery is at least once, with a stable id, and the first deliveries of a key are in commit
//! order. That holds because every relay sends a key's events oldest first, one at a time, and
//! deletes a row only after its acknowledgement.
//!
//! The cost of a poll depends only on what it returns, because the relay scans each row once:
//!
//! | Module | Job |
//! |---|---|
//! | `relay` | When to poll, and how to stop |
//! | `cursor` | Which `seq` values the scan has not seen yet |
//! | `dispatcher` | One poll: records finished deliveries, and starts new ones |
//! | `keys` | The keys that the relay has in memory, and their limits |
//! | `publisher` | Delivers the events of one key |
//! | `pause` | Holds all deliveries during an outage of the whole broker |
//! | `deferred` | Keys that have failed. The scan skips them, and they are read by key when due. |
//! | `store` | The relay's SQL |

mod backlog;
mod cursor;
mod deferred;
mod dispatcher;
mod keys;
mod pause;
mod publisher;
mod relay;
mod store;

use anyhow::{anyhow, ensure};
pub use backlog::{Outbox, describe_failure};
pub use relay::Relay;
use serde::Serialize;
use sqlx::PgTransaction;

use crate::telemetry::context;
use crate::{broker, queue};

const MAX_KEY_BYTES: usize = 1024;
/// The SQLSTATE for "out of shared memory".
const LOCK_TABLE_FULL: &str = "53200";

/// Adds an event for the default topic to a transaction: the two commit together or not at all.
///
/// Events with the same `key` are delivered in commit order. To that end this locks the key until
/// the transaction ends, so take several keys in a fixed order, as you would rows.
pub async fn enqueue(
    transaction: &mut PgTransaction<'_>,
    event_type: &'static str,
    key: &str,
    data: &impl Serialize,
) -> anyhow::Result<()> {
    insert_event(transaction, "", event_type, key, data).await
}

/// Like [`enqueue`], for a named topic. A key's events are in order within each topic.
pub async fn enqueue_to(
    transaction: &mut PgTransaction<'_>,
    topic: &'static str,
    event_type: &'static str,
    key: &str,
    data: &impl Serialize,
) -> anyhow::Result<()> {
    broker::validate_name("`topic`", topic)?;
    insert_event(transaction, topic, event_type, key, data).await
}

async fn insert_event(
    transaction: &mut PgTransaction<'_>,
    topic: &str,
    event_type: &str,
    key: &str,
    data: &impl Serialize,
) -> anyhow::Result<()> {
    // It becomes part of a NATS subject.
    broker::validate_name("`event_type`", event_type)?;
    ensure!(
        (1..=MAX_KEY_BYTES).contains(&key.len()),
        "`key` must have 1 to {MAX_KEY_BYTES} bytes, got {}",
        key.len()
    );
    let insert = sqlx::query!(
        "WITH key_lock AS (SELECT pg_advisory_xact_lock(hashtextextended($1, 0)))
         INSERT INTO outbox (key, topic, type, data, traceparent)
         SELECT $1, $2, $3, $4::text::json, $5 FROM key_lock",
        key,
        topic,
        event_type,
        serde_json::to_string(data)?,
        context::traceparent(),
    );
    match insert.execute(&mut **transaction).await.map_err(anyhow::Error::from) {
        Ok(_) => Ok(()),
        // A new error without the SQLSTATE, which would classify it as an outage worth retrying.
        Err(error) if queue::has_sqlstate(&error, LOCK_TABLE_FULL) => Err(anyhow!(
            "too many distinct event keys in one transaction: each takes a slot of Postgres's lock \
             table, which holds max_locks_per_transaction * max_connections (6,400 by default). \
             Split the transaction, or raise max_locks_per_transaction ({error})"
        )),
        Err(error) => Err(error),
    }
}
