//! Applies one message, or stores it in `inbox_messages`.

use std::time::Duration;

use anyhow::{Context, anyhow};
use aws_lc_rs::digest::{self, SHA256};
use axum::body::Bytes;
use chrono::{DateTime, Utc};
use sqlx::PgPool;
use tokio::time::timeout;
use tracing::Instrument;
use uuid::Uuid;

use super::handlers::BoxedHandler;
use super::{Event, Handlers, PermanentError};
use crate::db::{self, WorkerPool};
use crate::queue::{self, retry};
use crate::shutdown::catch_panic;
use crate::telemetry::context;

const HANDLER_TIMEOUT: Duration = Duration::from_secs(10);
/// The SQLSTATE with which `inbox_store` reports another server than `Origin` names.
pub const SERVER_CHANGED: &str = "IB001";
/// A stored event type is cut to this length, which keeps it within Postgres's limit for an index.
const MAX_STORED_TYPE_CHARS: usize = 256;

pub struct Processor {
    pub pool: PgPool,
    handler_pool: WorkerPool,
    /// Empty for the default subscription.
    pub subscription: &'static str,
    pub handlers: Handlers,
    pub handled_types: Vec<&'static str>,
}

pub struct Message {
    pub payload: Bytes,
    pub ordering_key: Option<Uuid>,
    event: anyhow::Result<Event>,
    origin: Origin,
}

#[derive(Clone, Copy)]
pub struct Origin {
    /// The earlier messages of the key are processed on the server that started at this time. After
    /// a failover that may be untrue, so no other server accepts the message.
    pub server_started_at: DateTime<Utc>,
    /// Its id in `inbox_messages`; `None` if it comes from the broker.
    pub stored_id: Option<Uuid>,
    pub failing_for: Duration,
}

enum Outcome {
    Applied,
    Duplicate,
    Ignored,
    /// An earlier message of its key is in the table.
    Blocked,
    Unhandled,
    Failed(anyhow::Error),
}

impl Processor {
    pub fn new(
        pool: PgPool,
        handler_pool: WorkerPool,
        subscription: &'static str,
        handlers: Handlers,
    ) -> Self {
        let handled_types = handlers.by_type.keys().copied().collect();
        Self { pool, handler_pool, subscription, handlers, handled_types }
    }

    pub fn parse_message(&self, payload: Bytes, origin: Origin) -> Message {
        let event = Event::from_json(&payload);
        let ordering_key = event.as_ref().ok().and_then(|event| {
            Some(self.hash_pair(&event.source, event.subject.as_ref().filter(|s| !s.is_empty())?))
        });
        Message { payload, ordering_key, event, origin }
    }

    /// After an error, which comes from the database, the message must not be acknowledged.
    pub async fn process_message(&self, message: &Message) -> anyhow::Result<()> {
        let span = tracing::info_span!("process", otel.kind = "consumer");
        let traceparent = message.event.as_ref().ok().and_then(|e| e.traceparent.as_deref());
        context::continue_trace(&span, traceparent);
        let process = async {
            let outcome = self.run_handler(message).await;
            let label = self.record_outcome(message, outcome).await?;
            metrics::counter!("inbox_messages_total", "outcome" => label).increment(1);
            Ok(())
        };
        process.instrument(span).await
    }

    async fn run_handler(&self, message: &Message) -> Outcome {
        let event = match &message.event {
            Ok(event) => event,
            Err(error) => {
                let error = PermanentError::new(format!("not a CloudEvent: {error:#}"));
                return Outcome::Failed(error.into());
            }
        };
        match self.handlers.by_type.get(event.event_type.as_str()) {
            Some(handler) => {
                let apply = catch_panic(self.apply_event(message, event, handler));
                let result = timeout(HANDLER_TIMEOUT, apply).await;
                let result = result.with_context(|| format!("timed out after {HANDLER_TIMEOUT:?}"));
                result.flatten().map_err(db::report_error).unwrap_or_else(Outcome::Failed)
            }
            None if self.handlers.has_ignored_prefix(&event.event_type) => Outcome::Ignored,
            // During a rollout or after a rollback, another version may have a handler.
            None => Outcome::Unhandled,
        }
    }

    async fn apply_event(
        &self,
        message: &Message,
        event: &Event,
        handler: &BoxedHandler,
    ) -> anyhow::Result<Outcome> {
        let (mut transaction, _permit) =
            self.handler_pool.acquire_with(|pool| async move { pool.begin().await }).await?;
        let state = sqlx::query!(
            r#"WITH recorded AS (INSERT INTO inbox (id) VALUES ($1) ON CONFLICT DO NOTHING RETURNING 1)
               SELECT EXISTS (SELECT FROM recorded) AS "is_new!",
                      inbox_must_wait($2, $3, $4) AS "must_wait!",
                      pg_postmaster_start_time() AS "server_started_at!""#,
            self.hash_pair(&event.source, &event.id),
            message.origin.stored_id,
            message.ordering_key,
            &self.handled_types as _,
        );
        let state = state.fetch_one(&mut *transaction).await?;
        // On another server, storing the message then fails with `SERVER_CHANGED`.
        let is_other_server = state.server_started_at != message.origin.server_started_at;
        if is_other_server || (state.is_new && state.must_wait) {
            return Ok(Outcome::Blocked);
        }
        if state.is_new {
            handler(&mut transaction, event).await?;
        }
        // If the handler swallowed a database error, COMMIT alone would roll back without an error.
        match message.origin.stored_id {
            Some(id) => delete_message(&mut *transaction, id).await?,
            None => _ = sqlx::raw_sql("SELECT").execute(&mut *transaction).await?,
        }
        transaction.commit().await?;
        if !state.is_new {
            return Ok(Outcome::Duplicate);
        }
        tracing::info!(id = event.id, event_type = event.event_type, "message applied");
        Ok(Outcome::Applied)
    }

    /// Updates the table as `outcome` requires, and returns its label for the metrics.
    async fn record_outcome(
        &self,
        message: &Message,
        outcome: Outcome,
    ) -> anyhow::Result<&'static str> {
        let Origin { server_started_at, stored_id, failing_for } = message.origin;
        let (error, delay) = match outcome {
            Outcome::Applied => return Ok("applied"),
            Outcome::Duplicate => return Ok("duplicate"),
            Outcome::Ignored => {
                if let Some(id) = stored_id {
                    queue::run_with_timeout(async {
                        let (mut connection, _permit) =
                            self.handler_pool.acquire_with(|pool| pool.acquire()).await?;
                        delete_message(&mut *connection, id).await
                    })
                    .await?;
                }
                return Ok("ignored");
            }
            Outcome::Blocked => (
                anyhow!("an earlier message with its subject waits for a retry"),
                Some(Duration::ZERO),
            ),
            Outcome::Unhandled => {
                let event_type = message.get_stored_type();
                (anyhow!("{event_type:?} has no handler, and is not ignored"), Some(Duration::ZERO))
            }
            Outcome::Failed(error) => {
                let should_park = error.is::<PermanentError>() || failing_for >= retry::PARK_AFTER;
                (error, (!should_park).then(|| retry::get_delay(failing_for)))
            }
        };

        let error = queue::format_error(&error);

        let message_id = stored_id.unwrap_or_else(|| self.hash_bytes(&message.payload));
        let store = sqlx::query!(
            "SELECT FROM inbox_store($1, $2, $3, $4, $5, $6, $7, $8, make_interval(secs => $9), $10)",
            server_started_at,
            message_id,
            self.subscription,
            message.get_stored_type(),
            message.ordering_key,
            &self.handled_types as _,
            stored_id.is_none().then_some(&message.payload[..]),
            error,
            delay.map(|delay| delay.as_secs_f64()),
            // A parked message starts from zero when an operator retries it.
            delay.map_or(0.0, |delay| (failing_for + delay).as_secs_f64()),
        );
        queue::run_with_timeout(async {
            let (mut connection, _permit) =
                self.handler_pool.acquire_with(|pool| pool.acquire()).await?;
            store.execute(&mut *connection).await
        })
        .await?;
        if delay.is_some() {
            tracing::info!(%message_id, error, "message deferred");
            Ok("deferred")
        } else {
            tracing::error!(%message_id, error, "message parked");
            Ok("parked")
        }
    }

    fn hash_pair(&self, first: &str, second: &str) -> Uuid {
        self.hash_bytes(&serde_json::to_vec(&[first, second]).expect("strings serialize"))
    }

    /// The first 16 bytes of SHA-256, over the subscription's name and a NUL if it has one, and then
    /// `bytes`. Stored ids depend on this format.
    fn hash_bytes(&self, bytes: &[u8]) -> Uuid {
        let mut hasher = digest::Context::new(&SHA256);
        if !self.subscription.is_empty() {
            hasher.update(self.subscription.as_bytes());
            hasher.update(b"\0");
        }
        hasher.update(bytes);
        Uuid::from_slice(&hasher.finish().as_ref()[..16]).expect("16 bytes")
    }
}

impl Message {
    fn get_stored_type(&self) -> String {
        let event_type = self.event.as_ref().map_or("", |event| &event.event_type);
        format!("{:.MAX_STORED_TYPE_CHARS$}", event_type.replace('\0', "\\0"))
    }
}

async fn delete_message(database: impl sqlx::PgExecutor<'_>, id: Uuid) -> sqlx::Result<()> {
    sqlx::query!("DELETE FROM inbox_messages WHERE id = $1", id).execute(database).await.map(drop)
}
