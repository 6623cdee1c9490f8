//! Verifies streams and permissions without storing or acknowledging a message.

use std::time::Duration;

use async_nats::jetstream::stream::{self, PersistenceMode, StorageType, Stream};
use async_nats::{HeaderMap, header};
use humantime_serde::re::humantime::format_duration;

use super::connection::Connection;
use super::streams;
use super::subscription::describe_missing_stream;
use crate::broker::settings::DEFAULT_INBOX_TOPIC;
use crate::broker::{Finding, Settings, Source};

/// How long after a round trip the client may take to report a permission error.
const DENIAL_DELAY: Duration = Duration::from_millis(30);

pub async fn check_topics(
    connection: &Connection,
    settings: &Settings,
    outgoing: &[&str],
    incoming: &[Source],
) -> Vec<Finding> {
    let mut checker = Checker { connection, settings, findings: Vec::new() };
    for topic in outgoing {
        let result =
            connection.guard_request("$JS.API.STREAM.", checker.check_outgoing(topic)).await;
        checker.record_error(&format!("publishing to {topic}"), result.flatten());
    }
    for source in incoming {
        let result = connection.guard_request("$JS.API.", checker.check_incoming(source)).await;
        checker.record_error(&format!("consuming {}", source.topic), result.flatten());
    }
    let unverified = "not verified: the server's `sync_interval`, which clients cannot read";
    checker.findings.push(Finding::Ok(format!("NATS is reachable; {unverified}")));
    checker.findings
}

struct Checker<'a> {
    connection: &'a Connection,
    settings: &'a Settings,
    findings: Vec<Finding>,
}

impl Checker<'_> {
    fn record_error(&mut self, action: &str, result: anyhow::Result<()>) {
        self.findings
            .extend(result.err().map(|error| Finding::Failure(format!("{action}: {error:#}"))));
    }

    async fn check_outgoing(&mut self, topic: &str) -> anyhow::Result<()> {
        let filter = streams::get_topic_filter(topic);
        self.verify_permission(format!("{topic}.check")).await?;
        let Some(stream) = streams::find_stream(&self.connection.jetstream, &filter).await? else {
            let name = streams::get_outgoing_stream_name(self.settings, topic);
            return self.check_creation(topic, name).await;
        };
        self.describe_stream(&format!("publishing to {topic}"), &stream);
        // Events wait in the outbox until the consumer exists, so this need not stop a deploy.
        if let Err(error) = streams::verify_retention(&stream, &filter).await {
            self.findings.push(Finding::Warning(format!("publishing is paused: {error:#}")));
        }
        Ok(())
    }

    async fn check_incoming(&mut self, source: &Source) -> anyhow::Result<()> {
        let topic = &source.topic;
        let filter = streams::get_topic_filter(topic);
        let Some(stream) = streams::find_stream(&self.connection.jetstream, &filter).await? else {
            if topic == DEFAULT_INBOX_TOPIC {
                let stream_name = topic.replace('.', "_");
                let consumer_name = self.settings.group.replace('.', "_");
                self.verify_consumer_permissions(&stream_name, &consumer_name).await?;
                return self.check_creation(topic, topic).await;
            }
            self.findings.push(Finding::MissingSource(describe_missing_stream(topic)));
            return Ok(());
        };
        streams::verify_topic_is_prefix(&stream, topic).await?;
        let stream_name = &stream.cached_info().config.name;
        let (name, info) = streams::find_consumer(&stream, source, &self.settings.group).await?;
        if info.is_none() {
            self.verify_permission(format!(
                "$JS.API.CONSUMER.CREATE.{stream_name}.{name}.{filter}"
            ))
            .await?;
        }
        self.verify_consumer_permissions(stream_name, &name).await?;
        self.describe_stream(&format!("consuming {topic} as {name}"), &stream);
        let has_received =
            info.is_some_and(|info| info.delivered.consumer_sequence + info.num_pending > 0);
        if !has_received && streams::can_store_bare_topic(&stream, topic) {
            self.findings.push(Finding::Warning(format!(
                "not verified: that anything publishes to {filter}, which is only a part of the \
                 stream {stream_name}"
            )));
        }
        Ok(())
    }

    async fn check_creation(&mut self, topic: &str, stream_name: &str) -> anyhow::Result<()> {
        let stream_name = stream_name.replace('.', "_");
        self.verify_permission(format!("$JS.API.STREAM.CREATE.{stream_name}")).await?;
        self.verify_permission(format!("$JS.API.STREAM.INFO.{stream_name}")).await?;
        self.findings
            .push(Finding::Ok(format!("the stream {stream_name} will be created for {topic}")));
        Ok(())
    }

    async fn verify_consumer_permissions(
        &self,
        stream: &str,
        consumer: &str,
    ) -> anyhow::Result<()> {
        self.verify_permission(format!("$JS.API.STREAM.MSG.GET.{stream}")).await?;
        self.verify_permission(format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}")).await?;
        self.verify_permission(format!("$JS.ACK.{stream}.{consumer}.0.0.0.0.0")).await
    }

    /// Publishes a message that has no effect, and fails if the server denies it. A stream rejects
    /// it for its header, the API for its body, and a consumer has no message with sequence 0.
    async fn verify_permission(&self, subject: String) -> anyhow::Result<()> {
        let Connection { client, jetstream, .. } = self.connection;
        let mut headers = HeaderMap::new();
        headers.insert(header::NATS_EXPECTED_STREAM, "no such stream");
        let probe = async {
            client.publish_with_headers(subject.clone(), headers, "+WPI".into()).await?;
            // The server reports a denial before it answers a later request.
            streams::find_stream(jetstream, "no-such-subject").await?;
            tokio::time::sleep(DENIAL_DELAY).await;
            Ok(())
        };
        self.connection.guard_request(&subject, probe).await?
    }

    fn describe_stream(&mut self, action: &str, stream: &Stream) {
        let config = &stream.cached_info().config;
        let limits = list_limits(config);
        let text = format!(
            "{action}: the stream {} has {} replica(s), {:?} storage and {:?} retention with {}",
            config.name,
            config.num_replicas,
            config.storage,
            config.retention,
            if limits.is_empty() { "no limits".to_owned() } else { limits.join(", ") },
        );
        let is_clustered = stream.cached_info().cluster.as_ref().is_some_and(|c| c.name.is_some());
        let risk = if config.storage == StorageType::Memory
            || config.persist_mode == Some(PersistenceMode::Async)
        {
            "a restart can lose acknowledged events"
        } else if is_clustered && config.num_replicas == 1 {
            "losing one server loses its events"
        } else if !limits.is_empty() {
            "a limit can delete events before they are consumed"
        } else {
            return self.findings.push(Finding::Ok(text));
        };
        self.findings.push(Finding::Warning(format!("{text}; {risk}")));
    }
}

fn list_limits(config: &stream::Config) -> Vec<String> {
    let counts = [
        ("max_msgs", config.max_messages),
        ("max_bytes", config.max_bytes),
        ("max_msgs_per_subject", config.max_messages_per_subject),
    ];
    let counts = counts.into_iter().filter(|(_, limit)| *limit > 0);
    let age =
        (!config.max_age.is_zero()).then(|| format!("max_age {}", format_duration(config.max_age)));
    counts.map(|(name, limit)| format!("{name} {limit}")).chain(age).collect()
}
