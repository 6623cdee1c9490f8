//! Reads a topic as a member of the consumer group.
//!
//! A partition's offset is stored only when all earlier messages are processed. So after a
//! rebalance the next member starts at or before the first unprocessed message. A Postgres failover
//! can undo processing, so each newly assigned partition is rewound to its stored position.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use axum::body::Bytes;
use chrono::DateTime;
use futures_util::FutureExt;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};
use tokio::task::spawn_blocking;

use super::detached::Detached;
use super::health::Health;
use super::{Config, verify_topic};
use crate::broker::{Delivery, Position, Subscription, convert_to_structured};

/// How many prefetched messages `close` counts at most.
const MAX_RETURNED_COUNT: usize = 256;

pub struct GroupMember {
    consumer: Arc<Detached<StreamConsumer<Health>>>,
    health: Health,
    topic: String,
    timeout: Duration,
    stored_positions: Vec<Position>,
    /// The partitions whose offset has been compared with the stored position since the last rebalance.
    verified_partitions: HashSet<i32>,
}

impl GroupMember {
    pub async fn join(
        config: &Config,
        topic: &str,
        positions: &[Position],
    ) -> anyhow::Result<Self> {
        let health = Health::default();
        let consumer =
            Arc::new(Detached::new(config.consumer.create_with_context(health.clone())?));
        let mut member = Self {
            consumer,
            health,
            topic: topic.to_owned(),
            timeout: config.settings.timeout,
            stored_positions: Vec::new(),
            verified_partitions: HashSet::new(),
        };
        // Before subscribing, so that a missing topic does not keep rebalancing the group.
        member.run_maintenance(positions).await?;
        member.consumer.subscribe(&[topic]).context("subscribing")?;
        Ok(member)
    }

    fn is_verified(&mut self, partition: i32) -> bool {
        if self.health.take_rebalance_flag() {
            self.verified_partitions.clear();
        }
        self.verified_partitions.contains(&partition)
    }

    /// Seeks back if a newly assigned partition starts at `next_offset`, beyond its stored position.
    /// Returns whether it did.
    fn rewind_if_ahead(&mut self, partition: i32, next_offset: i64) -> anyhow::Result<bool> {
        if self.is_verified(partition) {
            return Ok(false);
        }
        self.verified_partitions.insert(partition);
        let stored = self.stored_positions.iter().find(|stored| stored.partition == partition);
        let Some(offset) =
            stored.map(|stored| stored.offset + 1).filter(|&offset| offset < next_offset)
        else {
            return Ok(false);
        };
        // It does not block with a timeout of zero, and discards the prefetched messages at once.
        self.consumer.seek(&self.topic, partition, Offset::Offset(offset), Duration::ZERO)?;
        Ok(true)
    }
}

/// Blocks to count the messages after the consumer's position, in the partitions that it has begun
/// to read. The position, unlike the stored offset, passes the markers of transactional producers.
fn count_unread_messages(
    consumer: &StreamConsumer<Health>,
    timeout: Duration,
) -> Result<u64, KafkaError> {
    let positions = consumer.position()?.to_topic_map();
    let mut request = TopicPartitionList::from_topic_map(&positions)?;
    if request.count() == 0 {
        return Ok(0);
    }
    request.set_all_offsets(Offset::End)?;
    let ends = consumer.offsets_for_times(request, timeout)?.to_topic_map();
    let counts =
        ends.iter().filter_map(|(partition, end)| match (positions.get(partition)?, end) {
            (Offset::Offset(position), Offset::Offset(end)) => u64::try_from(end - position).ok(),
            _ => None,
        });
    Ok(counts.sum())
}

fn build_delivery(message: &BorrowedMessage<'_>) -> Delivery {
    let headers = message.headers().into_iter().flat_map(Headers::iter);
    let headers =
        headers.filter_map(|header| Some((header.key, String::from_utf8_lossy(header.value?))));
    let body = Bytes::copy_from_slice(message.payload().unwrap_or_default());
    let timestamp = message.timestamp().to_millis().and_then(DateTime::from_timestamp_millis);
    // The producer sets the timestamp, so it can be missing or in the future.
    let now = chrono::Utc::now();
    let published_at = timestamp.unwrap_or(now).clamp(DateTime::UNIX_EPOCH, now);
    Delivery {
        position: Position {
            partition: message.partition(),
            offset: message.offset(),
            published_at,
        },
        payload: convert_to_structured(headers, "ce_", body),
    }
}

#[async_trait]
impl Subscription for GroupMember {
    async fn receive(&mut self) -> anyhow::Result<Delivery> {
        loop {
            match self.consumer.recv().await.map(|message| build_delivery(&message)) {
                Ok(delivery) => {
                    if !self
                        .rewind_if_ahead(delivery.position.partition, delivery.position.offset)?
                    {
                        return Ok(delivery);
                    }
                }
                Err(
                    error @ (KafkaError::MessageConsumptionFatal(_)
                    | KafkaError::MessageConsumption(
                        Code::GroupAuthorizationFailed | Code::TopicAuthorizationFailed,
                    )),
                ) => return Err(error.into()),
                // librdkafka recovers from the others by itself.
                Err(error) => tracing::warn!(topic = self.topic, %error, "consuming failed"),
            }
        }
    }

    async fn acknowledge(
        &mut self,
        position: Position,
        processed_offset: i64,
    ) -> anyhow::Result<()> {
        let mut offsets = TopicPartitionList::new();
        let next_offset = Offset::Offset(processed_offset + 1);
        offsets.add_partition_offset(&self.topic, position.partition, next_offset)?;
        // This fails once the partition has gone to another replica, which reads the message again.
        _ = self.consumer.store_offsets(&offsets);
        Ok(())
    }

    async fn run_maintenance(&mut self, positions: &[Position]) -> anyhow::Result<Option<u64>> {
        self.stored_positions = positions.to_vec();
        // `receive` never sees a partition that has no new message.
        let mut unverified = TopicPartitionList::new();
        for partition in self.consumer.assignment()?.elements().iter().map(|e| e.partition()) {
            if !self.is_verified(partition) {
                unverified.add_partition(&self.topic, partition);
            }
        }
        let (consumer, health) = (self.consumer.clone(), self.health.clone());
        let (topic, timeout) = (self.topic.clone(), self.timeout);
        let query = spawn_blocking(move || {
            verify_topic(consumer.client(), &health, &topic, timeout)?;
            let committed = match unverified.count() {
                0 => unverified,
                _ => consumer.committed_offsets(unverified, timeout)?,
            };
            anyhow::Ok((committed, count_unread_messages(&consumer, timeout)))
        });
        let (committed, unread_count) = query.await??;
        for element in committed.elements() {
            self.rewind_if_ahead(element.partition(), element.offset().to_raw().unwrap_or(-1))?;
        }
        // One partition without a leader fails the count, which is no reason to leave the group.
        let unread_count = unread_count.unwrap_or_else(|error| {
            tracing::warn!(topic = self.topic, %error, "measuring the lag failed");
            0
        });
        Ok(self.health.get_unstarted_lag().map(|lag| lag + unread_count))
    }

    async fn close(self: Box<Self>) -> usize {
        let prefetched = std::iter::from_fn(|| self.consumer.recv().now_or_never()?.ok());
        let returned_count = prefetched.take(MAX_RETURNED_COUNT).count();
        // Dropping the consumer commits the stored offsets and leaves the group.
        if let Some(consumer) = Arc::into_inner(self.consumer) {
            consumer.close(&self.health).await;
        }
        returned_count
    }
}
