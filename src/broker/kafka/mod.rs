//! Kafka, through librdkafka. An event goes to its topic, partitioned by its key.

mod check;
mod config;
mod detached;
mod health;
mod subscription;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail};
use async_trait::async_trait;
pub use config::Config;
use detached::Detached;
use health::Health;
use rdkafka::client::Client;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, ClientContext};
use tokio::task::spawn_blocking;

use super::cache::LookupCache;
use super::{
    Broker, CloudEvent, FailureKind, Finding, Position, PublishError, ReaderMode,
    STRUCTURED_CONTENT_TYPE, Settings, Source, Subscription,
};

/// How long a topic is assumed to still exist.
const TOPIC_CACHE_AGE: Duration = Duration::from_secs(30);

pub struct Kafka {
    config: Config,
    health: Health,
    producer: LazyProducer,
    /// Sends each event in a batch of its own, to find which event of a batch Kafka refused.
    unbatched_producer: LazyProducer,
    /// librdkafka holds an event for a missing topic until its timeout, which would take the
    /// delivery slots of other topics. So the topic is looked up first.
    existing_topics: LookupCache<()>,
}

struct LazyProducer {
    config: ClientConfig,
    /// Emptied after a fatal error, from which an idempotent producer does not recover.
    client: Mutex<Option<FutureProducer<Health>>>,
}

impl LazyProducer {
    fn new(config: ClientConfig) -> Self {
        Self { config, client: Mutex::new(None) }
    }

    fn lock_client(&self) -> MutexGuard<'_, Option<FutureProducer<Health>>> {
        self.client.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get_or_create(&self, health: &Health) -> Result<FutureProducer<Health>, KafkaError> {
        match &mut *self.lock_client() {
            Some(client) => Ok(client.clone()),
            empty => Ok(empty.insert(self.config.create_with_context(health.clone())?).clone()),
        }
    }
}

impl Kafka {
    fn new(config: Config) -> anyhow::Result<Self> {
        let mut unbatched_config = config.producer.clone();
        unbatched_config.set("batch.num.messages", "1");
        let kafka = Self {
            producer: LazyProducer::new(config.producer.clone()),
            unbatched_producer: LazyProducer::new(unbatched_config),
            existing_topics: LookupCache::new(),
            health: Health::default(),
            config,
        };
        drop(kafka.producer.get_or_create(&kafka.health)?);
        Ok(kafka)
    }

    async fn verify_topic_exists(&self, topic: &str) -> anyhow::Result<()> {
        let producer = self.producer.get_or_create(&self.health)?;
        let (topic, health) = (topic.to_owned(), self.health.clone());
        let timeout = self.config.settings.timeout;
        spawn_blocking(move || verify_topic(producer.client(), &health, &topic, timeout)).await?
    }

    async fn send_event(
        &self,
        producer: &LazyProducer,
        topic: &str,
        event: &CloudEvent,
        traceparent: Option<&str>,
    ) -> Result<(), KafkaError> {
        let content_type = Header { key: "content-type", value: Some(STRUCTURED_CONTENT_TYPE) };
        let mut headers = OwnedHeaders::new().insert(content_type);
        if traceparent.is_some() {
            headers = headers.insert(Header { key: "traceparent", value: traceparent });
        }
        let payload = event.to_json();
        let record = FutureRecord::to(topic).key(event.subject.as_deref().unwrap_or_default());
        let record = record.payload(&payload[..]).headers(headers);
        let client = producer.get_or_create(&self.health)?;
        let Err((error, _)) = client.send(record, Duration::ZERO).await else {
            self.health.mark_up();
            return Ok(());
        };
        if error.rdkafka_error_code() == Some(Code::Fatal) {
            let failed = producer.lock_client().take_if(|p| p.client().fatal_error().is_some());
            drop(Detached::new((client, failed)));
        }
        Err(error)
    }
}

/// Blocks until the brokers have confirmed that `topic` exists. A producer's request creates it, if
/// the brokers do that automatically.
fn verify_topic<C: ClientContext>(
    client: &Client<C>,
    health: &Health,
    topic: &str,
    timeout: Duration,
) -> anyhow::Result<()> {
    let metadata = client.fetch_metadata(Some(topic), timeout).map_err(|e| health.add_cause(e))?;
    health.mark_up();
    match metadata.topics().first().context("Kafka returned no metadata")?.error() {
        Some(error) => bail!("the topic {topic}: {}", Code::from(error)),
        None => Ok(()),
    }
}

/// Whether Kafka refused a batch for its size or for one of its records.
fn is_batch_error(error: &KafkaError) -> bool {
    matches!(
        error.rdkafka_error_code(),
        Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge | Code::InvalidRecord)
    )
}

#[async_trait]
impl Broker for Kafka {
    fn get_settings(&self) -> &Settings {
        &self.config.settings
    }

    async fn publish(
        &self,
        topic: &str,
        event: &CloudEvent,
        traceparent: Option<&str>,
    ) -> Result<(), PublishError> {
        let lookup = || self.verify_topic_exists(topic);
        if let Err(error) =
            self.existing_topics.get_or_look_up(topic, TOPIC_CACHE_AGE, lookup).await
        {
            let kind =
                if self.is_down() { FailureKind::UNREACHABLE } else { FailureKind::Transient };
            return Err(kind.with_error(error));
        }
        let mut result = self.send_event(&self.producer, topic, event, traceparent).await;
        if result.as_ref().is_err_and(is_batch_error) {
            result = self.send_event(&self.unbatched_producer, topic, event, traceparent).await;
        }
        result.map_err(|error| match error.rdkafka_error_code() {
            Some(Code::MessageSizeTooLarge | Code::MessageBatchTooLarge) => {
                FailureKind::Permanent.with_error(error)
            }
            _ if self.is_down() => {
                FailureKind::UNREACHABLE.with_error(self.health.add_cause(error))
            }
            Some(Code::MessageTimedOut) => {
                FailureKind::Timeout.with_error(self.health.add_cause(error))
            }
            _ => FailureKind::Transient.with_error(error),
        })
    }

    fn is_down(&self) -> bool {
        self.health.is_down()
    }

    async fn check(&self, outgoing: &[&str], incoming: &[Source]) -> anyhow::Result<Vec<Finding>> {
        check::check_topics(self, outgoing, incoming).await
    }

    fn get_reader_mode(&self) -> Option<ReaderMode> {
        Some(ReaderMode::Partitioned)
    }

    async fn subscribe(
        &self,
        source: &Source,
        positions: &[Position],
    ) -> anyhow::Result<Box<dyn Subscription>> {
        Ok(Box::new(subscription::GroupMember::join(&self.config, &source.topic, positions).await?))
    }

    async fn close(&self) -> anyhow::Result<()> {
        // Dropping a producer purges what is unsent, which is still in the outbox.
        let clients = [&self.producer, &self.unbatched_producer].map(|p| p.lock_client().take());
        Detached::new(clients).close(&self.health).await;
        Ok(())
    }
}
