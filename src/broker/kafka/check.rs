//! Verifies topics and the consumer group, without producing or committing anything.

use std::time::Duration;

use anyhow::Context;
use rdkafka::TopicPartitionList;
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::metadata::MetadataTopic;
use rdkafka::producer::Producer;
use tokio::task::spawn_blocking;

use super::Kafka;
use super::detached::Detached;
use super::health::Health;
use crate::broker::{Finding, Source};

/// Covers a new connection and the search for the group's coordinator, which librdkafka repeats
/// only once a second.
const GROUP_TIMEOUT: Duration = Duration::from_secs(15);
const REPORTED_SETTINGS: [&str; 4] =
    ["min.insync.replicas", "cleanup.policy", "retention.ms", "retention.bytes"];

pub async fn check_topics(
    kafka: &Kafka,
    outgoing: &[&str],
    incoming: &[Source],
) -> anyhow::Result<Vec<Finding>> {
    let producer = kafka.producer.get_or_create(&kafka.health)?;
    let timeout = kafka.config.settings.timeout;
    // Asking for a topic by name could create it.
    let metadata = spawn_blocking(move || producer.client().fetch_metadata(None, timeout)).await?;
    let metadata = metadata.map_err(|error| kafka.health.add_cause(error))?;
    let get_layout = |name: &str| {
        metadata.topics().iter().find(|topic| topic.name() == name).map(TopicLayout::from)
    };
    let outgoing: Vec<_> = outgoing.iter().map(|&topic| (topic, get_layout(topic))).collect();
    let incoming: Vec<_> = incoming.iter().map(|s| (&s.topic, get_layout(&s.topic))).collect();

    let admin: AdminClient<Health> = kafka.config.producer.create_with_context(Health::default())?;
    let mut findings = Vec::new();
    for (topic, layout) in outgoing {
        findings.push(match layout {
            Some(layout) => describe_topic(&admin, "publishing to", topic, layout, timeout).await,
            None => Finding::Warning(format!(
                "the topic {topic} is missing or not visible to this user; create it, unless the \
                 brokers create topics automatically"
            )),
        });
    }
    for (topic, layout) in incoming {
        let Some(layout) = layout else {
            findings.push(Finding::MissingSource(format!(
                "the topic {topic} is missing or not visible to this user: correct its name, or \
                 create it"
            )));
            continue;
        };
        findings.push(match verify_group_access(kafka, topic).await {
            Ok(()) => describe_topic(&admin, "consuming", topic, layout, timeout).await,
            Err(error) => Finding::Failure(format!("consuming {topic}: {error:#}")),
        });
    }
    let unverified = "not verified: the Write and Read ACLs, which only real messages can test";
    findings.push(Finding::Ok(format!("Kafka is reachable; {unverified}")));
    Ok(findings)
}

struct TopicLayout {
    partition_count: usize,
    replica_count: usize,
}

impl From<&MetadataTopic> for TopicLayout {
    fn from(topic: &MetadataTopic) -> Self {
        let replica_counts = topic.partitions().iter().map(|partition| partition.replicas().len());
        Self {
            partition_count: topic.partitions().len(),
            replica_count: replica_counts.min().unwrap_or_default(),
        }
    }
}

async fn describe_topic(
    admin: &AdminClient<Health>,
    action: &str,
    topic: &str,
    TopicLayout { partition_count, replica_count }: TopicLayout,
    timeout: Duration,
) -> Finding {
    let options = AdminOptions::new().request_timeout(Some(timeout));
    let results = admin.describe_configs(&[ResourceSpecifier::Topic(topic)], &options).await;
    let config = results.ok().and_then(|mut results| results.pop()?.ok());
    let describe_setting = |name| {
        let value = config.as_ref().and_then(|config| config.get(name)?.value.as_deref());
        format!("{name} {}", value.unwrap_or("not readable"))
    };
    let settings = REPORTED_SETTINGS.map(describe_setting).join(", ");
    let text = format!(
        "{action} {topic}: {partition_count} partition(s), {replica_count} replica(s), {settings}"
    );
    match replica_count {
        1 => Finding::Warning(format!("{text}; losing one broker loses its events")),
        _ => Finding::Ok(text),
    }
}

/// Reads the group's offset without joining the group.
async fn verify_group_access(kafka: &Kafka, topic: &str) -> anyhow::Result<()> {
    let consumer: BaseConsumer<Health> =
        kafka.config.consumer.create_with_context(Health::default())?;
    let consumer = Detached::new(consumer);
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition(topic, 0);
    let offsets =
        spawn_blocking(move || consumer.committed_offsets(partitions, GROUP_TIMEOUT).map(drop));
    offsets
        .await?
        .with_context(|| format!("reading the offsets of {}", kafka.config.settings.group))
}
