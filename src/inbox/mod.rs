//! Incoming events: each is applied once, in the transaction that records its id.
//!
//! Events with the same topic, `source` and `subject` form a key, and are applied in the broker's
//! order. Every reader goes through a key's messages one at a time from a point before which all
//! are processed, and the recorded ids turn whatever two readers both see into duplicates.
//!
//! A message that fails moves to the table `inbox_messages` and is acknowledged, so it blocks
//! nothing at the broker. Later messages of its key follow it there, and leave in the same order.
//!
//! | Module | Job |
//! |---|---|
//! | `handlers` | The handlers of one subscription |
//! | `reader` | Reads one topic from the broker |
//! | `window` | Which received messages can start, and how far the topic is processed |
//! | `processor` | Applies one message, or stores it |
//! | `retries` | Applies stored messages when they are due |
//! | `positions` | The stored position of each topic |

mod backlog;
mod handlers;
mod positions;
mod processor;
mod reader;
mod retries;
mod window;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::ensure;
use futures_util::future::join_all;
pub use handlers::{Handler, Handlers, StatefulHandler};
use processor::Processor;
use sqlx::{PgPool, PgTransaction};
use tokio_util::sync::CancellationToken;

pub use crate::broker::CloudEvent as Event;
use crate::broker::{self, Broker, Source};
use crate::db::{Pools, WorkerPool};
pub use crate::queue::PermanentError;

/// The messages that all readers together process at once, and as many retries. Each holds a
/// connection of the pool.
const TOTAL_CONCURRENCY: usize = 4;
/// Each subscription has a share of its own, so that one with slow handlers delays no other.
const MIN_SUBSCRIPTION_CONCURRENCY: usize = 2;
/// How long the id of an applied event is kept.
const DEDUPLICATION_RETENTION_DAYS: i32 = 30;

pub type Transaction = PgTransaction<'static>;

/// The service's subscriptions. A service has one `Inbox`.
pub struct Inbox {
    /// For leases, positions and claims.
    pool: PgPool,
    handler_pool: WorkerPool,
    /// By name, which is empty for `APP_BROKER__CONSUME_TOPIC`.
    subscriptions: BTreeMap<&'static str, Handlers>,
}

impl Inbox {
    pub fn new(pool: PgPool) -> Self {
        let handler_pool = WorkerPool::new(pool.clone(), pool.clone());
        Self { pool, handler_pool, subscriptions: BTreeMap::new() }
    }

    /// Uses the connections that `pools` reserves, so that requests cannot starve the consumer.
    pub fn with_pools(self, pools: &Pools) -> Self {
        Self { pool: pools.background.clone(), handler_pool: pools.consumer.clone(), ..self }
    }

    /// [`Handlers::on`] for the default subscription.
    pub fn on(self, event_type: &'static str, handler: impl for<'a> Handler<'a>) -> Self {
        self.change_default(|handlers| handlers.on(event_type, handler))
    }

    /// [`Handlers::on_with_state`] for the default subscription.
    pub fn on_with_state<S: Clone + Send + Sync + 'static>(
        self,
        event_type: &'static str,
        state: S,
        handler: impl for<'a> StatefulHandler<'a, S>,
    ) -> Self {
        self.change_default(|handlers| handlers.on_with_state(event_type, state, handler))
    }

    /// [`Handlers::ignore`] for the default subscription.
    pub fn ignore(self, prefix: &'static str) -> Self {
        self.change_default(|handlers| handlers.ignore(prefix))
    }

    /// Consumes the topic `name`, or the one that `APP_BROKER__TOPICS__NAME` gives. Stored messages
    /// and applied ids belong to `name`, so it must not change.
    pub fn subscribe(mut self, name: &'static str, handlers: Handlers) -> Self {
        broker::validate_name("a subscription's name", name).expect("invalid subscription");
        assert!(self.subscriptions.insert(name, handlers).is_none(), "{name} is subscribed twice");
        self
    }

    fn change_default(mut self, change: impl FnOnce(Handlers) -> Handlers) -> Self {
        let handlers = self.subscriptions.remove("").unwrap_or_default();
        self.subscriptions.insert("", change(handlers));
        self
    }

    /// Returns the consumed topics. Fails if two subscriptions have the same one.
    pub fn list_sources(&self, settings: &broker::Settings) -> anyhow::Result<Vec<Source>> {
        let active = self.subscriptions.iter().filter(|(_, handlers)| !handlers.is_empty());
        let sources: Vec<_> = active.map(|(name, _)| settings.resolve_source(name)).collect();
        let mut topics = HashSet::new();
        for Source { topic, .. } in &sources {
            ensure!(topics.insert(topic), "two subscriptions consume the topic {topic}");
        }
        Ok(sources)
    }

    /// Consumes until `stop_token` is cancelled, and finishes the messages that are being applied.
    /// `on_returned` gets the count of the messages that each reader hands back to the broker.
    pub async fn consume(
        self,
        broker: Arc<dyn Broker>,
        stop_token: CancellationToken,
        on_returned: &(dyn Fn(usize) + Sync),
    ) -> anyhow::Result<()> {
        let topic_count = self.list_sources(broker.get_settings())?.len();
        if topic_count == 0 || broker.get_reader_mode().is_none() {
            stop_token.cancelled().await;
            return Ok(());
        }
        let concurrency = (TOTAL_CONCURRENCY / topic_count).max(MIN_SUBSCRIPTION_CONCURRENCY);
        let active = self.subscriptions.into_iter().filter(|(_, handlers)| !handlers.is_empty());
        let processors: Vec<_> = active
            .map(|(name, handlers)| {
                Arc::new(Processor::new(
                    self.pool.clone(),
                    self.handler_pool.clone(),
                    name,
                    handlers,
                ))
            })
            .collect();
        let readers = processors
            .iter()
            .map(|p| reader::run(p, &*broker, concurrency, &stop_token, on_returned));
        let retries = processors.iter().map(|p| retries::run(p, concurrency, &stop_token));
        tokio::join!(
            join_all(readers.collect::<Vec<_>>()),
            join_all(retries.collect::<Vec<_>>()),
            stop_token.run_until_cancelled(retries::sweep_periodically(
                &self.handler_pool.shared,
                &processors
            )),
        );
        Ok(())
    }
}

/// Deletes the ids that are older than `DEDUPLICATION_RETENTION_DAYS`.
pub async fn prune(pool: PgPool) -> anyhow::Result<()> {
    loop {
        let delete = sqlx::query!(
            "DELETE FROM inbox WHERE id = ANY (ARRAY(
                 SELECT id FROM inbox WHERE applied_at < now() - make_interval(days => $1)
                 LIMIT 10000 FOR UPDATE SKIP LOCKED
             ))",
            DEDUPLICATION_RETENTION_DAYS,
        );
        if delete.execute(&pool).await?.rows_affected() == 0 {
            return Ok(());
        }
    }
}
