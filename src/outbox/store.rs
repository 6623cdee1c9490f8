//! The relay's SQL. `migrations/0008_outbox_relay.sql` has the functions that it calls.

use std::ops::Range;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::value::RawValue;
use sqlx::PgConnection;
use sqlx::types::Json;
use uuid::Uuid;

use super::deferred::{KeyUpdate, RetryState};
use crate::broker::{CloudEvent, Data};
use crate::queue::retry;

/// The SQLSTATE with which Postgres reports that the relay's state in memory is out of date.
pub const STALE_STATE: &str = "OB001";
/// How many rows one scan reads, skipped ones included.
const MAX_SCAN_ROWS: i32 = 16_384;

/// The unit of ordering.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Key {
    /// Empty for the default topic.
    pub topic: String,
    pub key: String,
}

pub struct StoredEvent {
    pub seq: i64,
    pub id: Uuid,
    pub is_parked: bool,
    pub event: CloudEvent,
}

impl StoredEvent {
    pub fn get_size(&self) -> usize {
        self.event.data.as_bytes().len()
    }
}

/// The result of a scan or a load.
#[derive(Default)]
pub struct Batch {
    pub events: Vec<(Key, StoredEvent)>,
    /// Of every row read, skipped ones included.
    pub seqs: Vec<i64>,
    /// Whether a limit ended the read.
    pub is_truncated: bool,
}

struct Row {
    seq: Option<i64>,
    id: Option<Uuid>,
    topic: Option<String>,
    key: Option<String>,
    r#type: Option<String>,
    data: Option<Json<Box<RawValue>>>,
    traceparent: Option<String>,
    created_at: Option<DateTime<Utc>>,
    is_parked: Option<bool>,
    is_truncated: Option<bool>,
}

impl Row {
    /// Returns `None` for a skipped row.
    fn into_event(self) -> Option<(Key, StoredEvent)> {
        let id = self.id?;
        let key = Key { topic: self.topic?, key: self.key? };
        let event = CloudEvent {
            id: id.to_string(),
            source: concat!("/", env!("CARGO_PKG_NAME")).to_owned(),
            event_type: self.r#type?,
            subject: Some(key.key.clone()),
            time: self.created_at,
            data_content_type: Some("application/json".to_owned()),
            traceparent: self.traceparent,
            data: Data::Json(self.data?.0),
            ..CloudEvent::default()
        };
        Some((key, StoredEvent { seq: self.seq?, id, is_parked: self.is_parked?, event }))
    }
}

impl From<Vec<Row>> for Batch {
    fn from(rows: Vec<Row>) -> Self {
        Self {
            is_truncated: rows.last().is_some_and(|row| row.is_truncated == Some(true)),
            seqs: rows.iter().filter_map(|row| row.seq).collect(),
            events: rows.into_iter().filter_map(Row::into_event).collect(),
        }
    }
}

/// `query_as!` for the columns of a `Row`, followed by the rest of the statement.
macro_rules! select_rows {
    ($rest:tt, $($argument:expr),* $(,)?) => {
        sqlx::query_as!(
            Row,
            r#"SELECT seq, id, topic, key, type, data AS "data: _", traceparent, created_at,
                      is_parked, is_truncated "# + $rest,
            $($argument),*
        )
    };
}

/// Reads the events in `ranges`, skipping deferred keys and `skipped_keys`.
pub async fn scan_events(
    connection: &mut PgConnection,
    epoch: &str,
    ranges: &[Range<i64>],
    skipped_keys: &[&Key],
    max_events: usize,
    max_bytes: usize,
) -> sqlx::Result<Batch> {
    let rows = select_rows!(
        "FROM outbox_scan($1, $2, $3, $4, $5, $6, $7, $8)",
        epoch,
        collect_column(ranges, |range| range.start) as _,
        collect_column(ranges, |range| range.end) as _,
        collect_column(skipped_keys, |key| &key.topic) as _,
        collect_column(skipped_keys, |key| &key.key) as _,
        MAX_SCAN_ROWS,
        max_events as i32,
        max_bytes as i64,
    );
    Ok(rows.fetch_all(connection).await?.into())
}

pub struct LoadRequest {
    pub key: Key,
    pub first_seq: i64,
    pub max_events: usize,
}

/// Reads the oldest events of each key, in the order of `requests`.
pub async fn load_events(
    connection: &mut PgConnection,
    epoch: &str,
    requests: &[LoadRequest],
    max_key_bytes: usize,
    max_bytes: usize,
) -> sqlx::Result<Batch> {
    let rows = select_rows!(
        "FROM outbox_load($1, $2, $3, $4, $5, $6, $7)",
        epoch,
        collect_column(requests, |request| &request.key.topic) as _,
        collect_column(requests, |request| &request.key.key) as _,
        collect_column(requests, |request| request.first_seq) as _,
        collect_column(requests, |request| request.max_events as i64) as _,
        max_key_bytes as i64,
        max_bytes as i64,
    );
    Ok(rows.fetch_all(connection).await?.into())
}

/// Deletes the events with the given `seq` and `id`.
pub async fn delete_events(
    connection: &mut PgConnection,
    events: &[(i64, Uuid)],
) -> sqlx::Result<()> {
    let (seqs, ids): (Vec<i64>, Vec<Uuid>) = events.iter().copied().unzip();
    sqlx::query!("SELECT FROM outbox_delete($1, $2)", &seqs, &ids).execute(connection).await?;
    Ok(())
}

pub async fn count_events(connection: &mut PgConnection, max_count: i64) -> sqlx::Result<i64> {
    sqlx::query_scalar!(r#"SELECT outbox_count($1) AS "count!""#, max_count)
        .fetch_one(connection)
        .await
}

/// Returns the ids of the other transactions that hold a write lock on the outbox.
pub async fn list_writers(connection: &mut PgConnection) -> sqlx::Result<Vec<String>> {
    sqlx::query_scalar!(
        r#"SELECT virtualtransaction AS "id!" FROM pg_locks
           WHERE relation = 'outbox'::regclass AND mode = 'RowExclusiveLock'
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"#
    )
    .fetch_all(connection)
    .await
}

/// Returns deferred keys that are due, each with its `next_seq`.
pub async fn list_due_keys(
    connection: &mut PgConnection,
    limit: usize,
    newest_first: bool,
) -> sqlx::Result<Vec<(Key, i64, RetryState)>> {
    let rows = sqlx::query!(
        r#"SELECT topic AS "topic!", key AS "key!", next_seq AS "next_seq!", error,
                  failing_seconds AS "failing_seconds!", is_bad_request AS "is_bad_request!"
           FROM outbox_due_keys($1, $2, $3)"#,
        limit as i64,
        retry::CLOCK_STEP_THRESHOLD as _,
        newest_first,
    );
    let rows = rows.map(|row| {
        let state = RetryState {
            error: row.error,
            failing_seconds: row.failing_seconds,
            is_bad_request: row.is_bad_request,
        };
        (Key { topic: row.topic, key: row.key }, row.next_seq, state)
    });
    rows.fetch_all(connection).await
}

pub async fn update_keys(
    connection: &mut PgConnection,
    lease_expires_at: DateTime<Utc>,
    epoch: &str,
    updates: &[KeyUpdate],
) -> anyhow::Result<()> {
    sqlx::query!(
        "SELECT FROM outbox_update_keys($1, $2, $3::text::json)",
        lease_expires_at,
        epoch,
        serde_json::to_string(updates)?,
    )
    .execute(connection)
    .await?;
    Ok(())
}

/// The row of `outbox_checkpoint`, as it applies to the server now.
pub struct Checkpoint {
    pub epoch: String,
    pub first_seq: i64,
    /// What remains of a pause that the receiver asked for.
    pub pause_seconds: f64,
}

pub async fn repair_sequence(connection: &mut PgConnection) -> sqlx::Result<()> {
    sqlx::query!("SELECT FROM outbox_repair_sequence()").execute(connection).await.map(drop)
}

pub async fn read_checkpoint(connection: &mut PgConnection) -> sqlx::Result<Checkpoint> {
    sqlx::query_as!(
        Checkpoint,
        r#"SELECT outbox_epoch() AS "epoch!", outbox_first_seq() AS "first_seq!",
                  CASE WHEN paused_during @> now()
                       THEN extract(epoch FROM upper(paused_during) - now())::float8
                       ELSE 0 END AS "pause_seconds!"
           FROM outbox_checkpoint"#
    )
    .fetch_one(connection)
    .await
}

pub async fn write_checkpoint(
    connection: &mut PgConnection,
    epoch: &str,
    first_seq: i64,
) -> sqlx::Result<()> {
    sqlx::query!("UPDATE outbox_checkpoint SET epoch = $1, first_seq = $2", epoch, first_seq)
        .execute(connection)
        .await?;
    Ok(())
}

pub async fn write_pause(
    connection: &mut PgConnection,
    remaining: Duration,
    reason: &str,
) -> sqlx::Result<()> {
    sqlx::query!(
        "UPDATE outbox_checkpoint
         SET paused_during = tstzrange(now(), now() + make_interval(secs => $1)), pause_reason = $2",
        remaining.as_secs_f64(),
        reason,
    )
    .execute(connection)
    .await?;
    Ok(())
}

fn collect_column<'a, R, T>(rows: &'a [R], get_field: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(get_field).collect()
}
