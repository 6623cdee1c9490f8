//! NATS JetStream. An event goes to the subject `TOPIC.TYPE`.

mod check;
mod connection;
mod messages;
mod streams;
mod subscription;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_nats::jetstream::context::{PublishError as JetStreamError, PublishErrorKind};
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{HeaderMap, header};
use async_trait::async_trait;
pub use connection::Config;
use connection::Connection;
use streams::Retention;

use super::cache::LookupCache;
use super::{
    Broker, CloudEvent, FailureKind, Finding, Position, PublishError, ReaderMode,
    STRUCTURED_CONTENT_TYPE, Settings, Source, Subscription,
};

/// How long a subject's stream is assumed to be unchanged.
const STREAM_CACHE_AGE: Duration = Duration::from_secs(5);

pub struct Nats {
    connection: Arc<Connection>,
    /// For each subject, the retention of the stream that stores it.
    retentions: LookupCache<Retention>,
    settings: Settings,
}

impl Nats {
    fn new(connection: Arc<Connection>, settings: Settings) -> Self {
        Self { connection, retentions: LookupCache::new(), settings }
    }

    /// Creates the topic's stream if it is missing, and fails if the stream would drop `subject`.
    async fn prepare_subject(
        &self,
        topic: &str,
        subject: &str,
        max_age: Duration,
    ) -> anyhow::Result<Retention> {
        let lookup = async || {
            self.connection.ensure_connected().await?;
            let name = streams::get_outgoing_stream_name(&self.settings, topic);
            let prepare =
                streams::prepare_subject(&self.connection.jetstream, topic, name, subject);
            self.connection.guard_request("$JS.API.", prepare).await?
        };
        self.retentions.get_or_look_up(subject, max_age, lookup).await
    }

    async fn publish_to_stream(
        &self,
        topic: &str,
        event: &CloudEvent,
        traceparent: Option<&str>,
    ) -> anyhow::Result<()> {
        if self.connection.is_down() {
            self.connection.ensure_connected().await?;
        }
        let subject = format!("{topic}.{}", event.event_type);
        let retention = self.prepare_subject(topic, &subject, STREAM_CACHE_AGE).await?;
        let mut headers = HeaderMap::new();
        headers.insert("Content-Type", STRUCTURED_CONTENT_TYPE);
        if let Some(traceparent) = traceparent {
            headers.insert("traceparent", traceparent);
        }
        // An interest stream remembers the ids of messages that it dropped, and would then drop
        // the next attempt as a duplicate.
        if retention == Retention::Unconditional {
            headers.insert(header::NATS_MESSAGE_ID, event.id.as_str());
        }
        let jetstream = &self.connection.jetstream;
        // Only the second future means that the stream has the message.
        let store = async {
            jetstream.publish_with_headers(subject.clone(), headers, event.to_json()).await?.await
        };
        let stored = self.connection.guard_request(&format!("{subject}\""), store).await?;
        stored.with_context(|| format!("publishing to {subject}"))?;
        if retention == Retention::Interest {
            // The acknowledgement counts only if a consumer still existed after it.
            self.prepare_subject(topic, &subject, Duration::ZERO).await?;
        }
        Ok(())
    }

    fn classify_failure(&self, error: &anyhow::Error) -> FailureKind {
        let Some(error) = error.downcast_ref::<JetStreamError>() else {
            return if self.is_down() { FailureKind::UNREACHABLE } else { FailureKind::Transient };
        };
        let response = error.source().and_then(|source| source.downcast_ref::<jetstream::Error>());
        match (error.kind(), response.map(jetstream::Error::error_code)) {
            (PublishErrorKind::MaxPayloadExceeded, _)
            | (_, Some(ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM)) => FailureKind::Permanent,
            (PublishErrorKind::TimedOut, _) => FailureKind::Timeout,
            _ => FailureKind::Transient,
        }
    }
}

#[async_trait]
impl Broker for Nats {
    fn get_settings(&self) -> &Settings {
        &self.settings
    }

    async fn publish(
        &self,
        topic: &str,
        event: &CloudEvent,
        traceparent: Option<&str>,
    ) -> Result<(), PublishError> {
        let result = self.publish_to_stream(topic, event, traceparent).await;
        result.map_err(|error| self.classify_failure(&error).with_error(error))
    }

    fn is_down(&self) -> bool {
        self.connection.is_down()
    }

    async fn check(&self, outgoing: &[&str], incoming: &[Source]) -> anyhow::Result<Vec<Finding>> {
        self.connection.ensure_connected().await?;
        Ok(check::check_topics(&self.connection, &self.settings, outgoing, incoming).await)
    }

    fn get_reader_mode(&self) -> Option<ReaderMode> {
        Some(ReaderMode::Exclusive)
    }

    async fn subscribe(
        &self,
        source: &Source,
        positions: &[Position],
    ) -> anyhow::Result<Box<dyn Subscription>> {
        self.connection.ensure_connected().await?;
        let group = &self.settings.group;
        let open = subscription::Reader::open(self.connection.clone(), source, group, positions);
        Ok(Box::new(self.connection.guard_request("$JS.API.", open).await??))
    }

    async fn close(&self) -> anyhow::Result<()> {
        self.connection.flush().await;
        Ok(())
    }
}
