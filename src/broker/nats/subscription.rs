//! Reads a topic in stream order from a durable pull consumer.
//!
//! The consumer alone does not keep that order: a message that went to a killed reader comes again
//! only after `ACK_WAIT`, behind later ones. So whenever the deliveries may have skipped something,
//! the reader first fetches the skipped range from the stream by sequence number. The same mechanism
//! reads again what a Postgres failover has lost, because the stored position goes back with it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use async_nats::Subject;
use async_nats::jetstream::consumer::{self, PullConsumer, pull};
use async_nats::jetstream::stream::Stream;
use async_nats::jetstream::{self, AckKind};
use async_trait::async_trait;
use futures_util::future::{BoxFuture, try_join_all};
use futures_util::{FutureExt, StreamExt};
use tokio::time::timeout;

use super::connection::Connection;
use super::messages::{PARTITION, convert_message, convert_time, fetch_next_message};
use super::streams;
use crate::broker::settings::DEFAULT_INBOX_TOPIC;
use crate::broker::{Delivery, Position, Source, Subscription};

const PREFETCH_MESSAGES: usize = 128;
const MIN_PREFETCH_BYTES: usize = 4 << 20;
/// How many messages of a skipped range are requested at once.
const GAP_REQUEST_COUNT: usize = 16;
const ACK_WAIT: Duration = Duration::from_secs(15);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

pub struct Reader {
    connection: Arc<Connection>,
    stream: Stream,
    topic: String,
    consumer: PullConsumer,
    messages: pull::Stream,
    /// The subject prefix of this consumer's acknowledgements.
    ack_prefix: String,
    start_position: Position,
    /// Each message with a lower stream sequence has been returned or processed.
    next_sequence: i64,
    /// Messages up to this stream sequence must be fetched from the stream.
    gap_end: i64,
    /// Kept here, so that cancelling `receive` does not restart it.
    gap_request: Option<BoxFuture<'static, anyhow::Result<Vec<Option<Delivery>>>>>,
    gap_messages: VecDeque<Delivery>,
    /// The delivery that revealed the gap.
    held_message: Option<jetstream::Message>,
    last_consumer_sequence: u64,
    /// Whether the consumer has made deliveries that this reader did not receive.
    may_have_gap: bool,
    /// The subject that acknowledges each returned message, by stream sequence.
    unacknowledged: HashMap<i64, Subject>,
}

/// The error for a consumed topic that no stream stores.
pub fn describe_missing_stream(topic: &str) -> String {
    format!(
        "no stream stores {}: correct the topic's name, or deploy the service that publishes it",
        streams::get_topic_filter(topic)
    )
}

impl Reader {
    pub async fn open(
        connection: Arc<Connection>,
        source: &Source,
        group: &str,
        positions: &[Position],
    ) -> anyhow::Result<Self> {
        let topic = &source.topic;
        let filter = streams::get_topic_filter(topic);
        let stream = match streams::find_stream(&connection.jetstream, &filter).await? {
            Some(stream) => stream,
            None if topic == DEFAULT_INBOX_TOPIC => {
                streams::create_stream(&connection.jetstream, topic, topic).await?
            }
            None => bail!(describe_missing_stream(topic)),
        };
        streams::verify_topic_is_prefix(&stream, topic).await?;
        let (name, _) = streams::find_consumer(&stream, source, group).await?;
        // The defaults start from the earliest message, and require an acknowledgement for each.
        let config = pull::Config {
            durable_name: Some(name.clone()),
            filter_subject: filter,
            ack_wait: ACK_WAIT,
            ..Default::default()
        };
        let consumer = stream.get_or_create_consumer(&name, config).await?;
        let start_position = find_start_position(&stream, consumer.cached_info(), positions);
        let messages = (consumer.stream().max_messages_per_batch(PREFETCH_MESSAGES))
            .max_bytes_per_batch(MIN_PREFETCH_BYTES.max(2 * connection.client.max_payload()))
            .heartbeat(HEARTBEAT_INTERVAL)
            .messages()
            .await?;
        Ok(Self {
            ack_prefix: format!("$JS.ACK.{}.{name}.", stream.cached_info().config.name),
            gap_end: consumer.cached_info().delivered.stream_sequence as i64,
            next_sequence: start_position.offset + 1,
            topic: topic.clone(),
            connection,
            stream,
            consumer,
            messages,
            start_position,
            gap_request: None,
            gap_messages: VecDeque::new(),
            held_message: None,
            last_consumer_sequence: 0,
            may_have_gap: true,
            unacknowledged: HashMap::new(),
        })
    }

    /// Fetches the next few messages of the gap.
    async fn fetch_from_gap(&mut self) -> anyhow::Result<()> {
        let sequences = self.next_sequence..=self.gap_end;
        let request = self.gap_request.get_or_insert_with(|| {
            let fetch = |sequence| {
                let stream_name = self.stream.cached_info().config.name.clone();
                let filter = streams::get_topic_filter(&self.topic);
                fetch_next_message(self.connection.jetstream.clone(), stream_name, filter, sequence)
            };
            try_join_all(sequences.take(GAP_REQUEST_COUNT).map(fetch)).boxed()
        });
        let results = self.connection.guard_request("$JS.API.STREAM.MSG.GET.", request).await??;
        self.gap_request = None;
        // Each result is the first message at or after its sequence, so several can be the same.
        for result in results {
            match result.filter(|message| message.position.offset <= self.gap_end) {
                Some(message) if message.position.offset < self.next_sequence => {}
                Some(message) => {
                    self.next_sequence = message.position.offset + 1;
                    self.gap_messages.push_back(message);
                }
                None => self.next_sequence = self.gap_end + 1,
            }
        }
        Ok(())
    }

    /// Receives the consumer's next delivery, and notes any gap before it.
    async fn pull_message(&mut self) -> anyhow::Result<jetstream::Message> {
        let next = self.connection.guard_request(&self.ack_prefix, self.messages.next());
        let next = self.connection.guard_request("$JS.API.CONSUMER.MSG.NEXT.", next).await??;
        let message = next.context("the subscription ended")??;
        let info = message.info().map_err(anyhow::Error::from_boxed)?;
        self.may_have_gap |= info.consumer_sequence != self.last_consumer_sequence + 1;
        self.last_consumer_sequence = info.consumer_sequence;
        if self.may_have_gap && info.stream_sequence as i64 >= self.next_sequence {
            self.gap_end = info.stream_sequence as i64 - 1;
            // Later messages than a redelivered one may have gone elsewhere too.
            self.may_have_gap = info.delivered > 1;
        }
        Ok(message)
    }
}

/// Prefers the position stored in Postgres, unless it belongs to an earlier stream of that name.
fn find_start_position(
    stream: &Stream,
    consumer: &consumer::Info,
    stored: &[Position],
) -> Position {
    let info = stream.cached_info();
    let created_at = convert_time(info.created.unix_timestamp_nanos());
    let is_valid = |position: &&Position| {
        position.partition == PARTITION
            && position.published_at >= created_at
            && position.offset as u64 <= info.state.last_sequence
    };
    stored.iter().find(is_valid).copied().unwrap_or_else(|| {
        let has_pending = consumer.num_ack_pending > 0;
        let processed = if has_pending { consumer.ack_floor } else { consumer.delivered };
        let last_published_at = convert_time(info.state.last_timestamp.unix_timestamp_nanos());
        Position {
            partition: PARTITION,
            offset: processed.stream_sequence as i64,
            published_at: created_at.max(last_published_at),
        }
    })
}

#[async_trait]
impl Subscription for Reader {
    fn get_start_position(&self) -> Option<Position> {
        Some(self.start_position)
    }

    async fn receive(&mut self) -> anyhow::Result<Delivery> {
        loop {
            if let Some(delivery) = self.gap_messages.pop_front() {
                // The tokens are the delivery count, the stream and consumer sequences, the time and
                // the pending count. The server finds the message by its stream sequence.
                let sequence = delivery.position.offset;
                let reply = format!("{}1.{sequence}.0.0.0", self.ack_prefix);
                self.unacknowledged.insert(sequence, reply.into());
                return Ok(delivery);
            }
            if self.next_sequence <= self.gap_end {
                self.fetch_from_gap().await?;
                continue;
            }
            let Some(message) = self.held_message.take() else {
                self.held_message = Some(self.pull_message().await?);
                continue;
            };
            let delivery = convert_message(&message)?;
            let sequence = delivery.position.offset;
            self.next_sequence = self.next_sequence.max(sequence + 1);
            let reply = message.reply.clone().context("a delivery has no reply subject")?;
            // The redelivery of a message that is still being processed is dropped.
            if self.unacknowledged.insert(sequence, reply).is_none() {
                return Ok(delivery);
            }
        }
    }

    async fn acknowledge(&mut self, position: Position, _: i64) -> anyhow::Result<()> {
        if let Some(reply) = self.unacknowledged.remove(&position.offset) {
            self.connection.client.publish(reply, AckKind::Ack.into()).await?;
        }
        Ok(())
    }

    async fn run_maintenance(&mut self, _: &[Position]) -> anyhow::Result<Option<u64>> {
        let measure = async {
            streams::verify_topic_is_prefix(&self.stream, &self.topic).await?;
            let info = self.consumer.get_info().await?;
            Ok(Some(info.num_pending + info.num_ack_pending as u64))
        };
        self.connection.guard_request("$JS.API.CONSUMER.INFO.", measure).await?
    }

    async fn close(self: Box<Self>) -> usize {
        let Self { connection, mut messages, held_message, gap_messages, unacknowledged, .. } =
            *self;
        let take_prefetched = async {
            let ready = std::iter::from_fn(|| messages.next().now_or_never()??.ok());
            ready.take(2 * PREFETCH_MESSAGES).chain(held_message).collect::<Vec<_>>()
        };
        let prefetched = tokio::task::unconstrained(take_prefetched).await;
        // Unsubscribe first, or the server would redeliver to this reader. The client does that in
        // a task, which the flush gives time to run.
        drop(messages);
        connection.flush().await;
        let prefetched_replies = prefetched.iter().filter_map(|message| message.reply.clone());
        let replies: Vec<_> = unacknowledged.into_values().chain(prefetched_replies).collect();
        let send_naks = async {
            for reply in replies {
                _ = connection.client.publish(reply, AckKind::Nak(None).into()).await;
            }
        };
        _ = timeout(Duration::from_millis(100), send_naks).await;
        prefetched.len() + gap_messages.len()
    }
}
