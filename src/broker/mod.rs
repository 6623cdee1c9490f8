//! Where events go and come from: NATS JetStream, Kafka or a webhook, chosen by the URL.

#[cfg(any(feature = "nats", feature = "kafka"))]
mod cache;
mod event;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;
mod settings;
mod webhook;

use std::time::Duration;

use async_trait::async_trait;
use axum::body::Bytes;
use chrono::{DateTime, Utc};
pub use event::{CloudEvent, Data, convert_to_structured};
pub use settings::{Settings, validate_name};

const STRUCTURED_CONTENT_TYPE: &str = "application/cloudevents+json";

#[async_trait]
pub trait Broker: Send + Sync {
    fn get_settings(&self) -> &Settings;

    /// Returns once the broker has stored the event. `traceparent` identifies this attempt.
    async fn publish(
        &self,
        topic: &str,
        event: &CloudEvent,
        traceparent: Option<&str>,
    ) -> Result<(), PublishError>;

    /// How many calls to `publish` may run at once.
    fn get_max_concurrency(&self) -> usize {
        1024
    }

    /// Whether it is known to be unreachable, so that a shutdown need not wait for it.
    fn is_down(&self) -> bool {
        false
    }

    /// Verifies the topics and the permissions, without publishing an event or acknowledging a
    /// message. It fails if the broker cannot be reached.
    async fn check(&self, outgoing: &[&str], incoming: &[Source]) -> anyhow::Result<Vec<Finding>>;

    /// `None` if the broker only takes outgoing events.
    fn get_reader_mode(&self) -> Option<ReaderMode>;

    /// Starts reading, no later than after `positions`, which say how far the topic is processed.
    async fn subscribe(
        &self,
        source: &Source,
        positions: &[Position],
    ) -> anyhow::Result<Box<dyn Subscription>>;

    async fn close(&self) -> anyhow::Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum ReaderMode {
    /// The broker gives each partition to one replica.
    Partitioned,
    /// The broker would spread a topic over all readers, so only one replica may read it.
    Exclusive,
}

/// A topic that the service consumes.
#[derive(Clone)]
pub struct Source {
    pub topic: String,
    /// Whether this is `APP_BROKER__CONSUME_TOPIC`.
    pub is_default: bool,
}

/// Reads a topic. Within a partition, a message is never returned before an earlier one that is
/// neither acknowledged nor returned already. Any message can be returned more than once.
#[async_trait]
pub trait Subscription: Send {
    /// The position before the first message that this subscription will return, if it is known.
    fn get_start_position(&self) -> Option<Position> {
        None
    }

    /// Waits for the next message. Safe to cancel.
    async fn receive(&mut self) -> anyhow::Result<Delivery>;

    /// Acknowledges the message at `position`. Each message of its partition up to
    /// `processed_offset` has been acknowledged.
    async fn acknowledge(
        &mut self,
        position: Position,
        processed_offset: i64,
    ) -> anyhow::Result<()>;

    /// Verifies that the subscription works, given the positions that are stored now. Returns how many
    /// messages wait at the broker, or `None` while it waits to join its consumer group.
    async fn run_maintenance(&mut self, positions: &[Position]) -> anyhow::Result<Option<u64>>;

    /// Hands back every unacknowledged message. Returns how many `receive` had not returned yet.
    async fn close(self: Box<Self>) -> usize;
}

pub struct Delivery {
    pub position: Position,
    /// In structured mode, whichever mode the message used.
    pub payload: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub partition: i32,
    pub offset: i64,
    pub published_at: DateTime<Utc>,
}

pub struct PublishError {
    pub kind: FailureKind,
    pub error: anyhow::Error,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FailureKind {
    /// The broker takes no events at all, or none before `retry_after`.
    Unavailable { retry_after: Option<Duration> },
    /// It may concern this event, its topic, or every event.
    Transient,
    /// Like `Transient`, after waiting for the whole of `APP_BROKER__TIMEOUT`.
    Timeout,
    /// A webhook's 400, which can mean a bad event or a bad signature.
    BadRequest,
    /// The broker will never accept this event.
    Permanent,
}

impl FailureKind {
    const UNREACHABLE: Self = Self::Unavailable { retry_after: None };

    fn with_error(self, error: impl Into<anyhow::Error>) -> PublishError {
        PublishError { kind: self, error: error.into() }
    }
}

impl<E: Into<anyhow::Error>> From<E> for PublishError {
    fn from(error: E) -> Self {
        FailureKind::Transient.with_error(error)
    }
}

/// One line of the output of `check`.
pub enum Finding {
    Ok(String),
    /// A risk, or something that could not be verified.
    Warning(String),
    /// A consumed topic does not exist. Its producer may not have been deployed yet.
    MissingSource(String),
    Failure(String),
}
