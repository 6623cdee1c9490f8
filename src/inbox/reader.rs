//! Reads one topic from the broker, and acknowledges each message once it is applied or stored.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use chrono::{DateTime, Utc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::positions::StoredPositions;
use super::processor::{Message, Origin, Processor, SERVER_CHANGED};
use super::window::{MessageMetadata, Window};
use crate::broker::{Broker, Delivery, Position, ReaderMode, Source, Subscription};
use crate::queue::lease::{Lease, STANDBY_INTERVAL};
use crate::queue::{self, retry};

/// How often the lease, the position and the metrics are brought up to date.
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(2);
/// At a shutdown, how long running handlers may delay the handover to another replica. One that
/// takes longer still finishes, and its message comes again as a duplicate.
const HANDOVER_TIMEOUT: Duration = Duration::from_millis(500);
/// The limit for each query at a shutdown, where a failure only delays the next reader.
const FINAL_QUERY_TIMEOUT: Duration = Duration::from_millis(250);
/// With the backoff, a subscription that stays down logs an error after about 3 s, then every 12 s.
const FAILURES_PER_ERROR_LOG: usize = 8;

struct Reader<'a> {
    processor: &'a Arc<Processor>,
    broker: &'a dyn Broker,
    source: Source,
    /// Only where the broker does not assign partitions itself.
    lease: Option<Lease>,
    concurrency: usize,
    stop_token: &'a CancellationToken,
    /// Consecutive failures of the subscription.
    failure_count: usize,
}

/// The state of one subscription at the broker.
struct Session {
    subscription: Box<dyn Subscription>,
    stored: StoredPositions,
    window: Window<Message>,
    tasks: JoinSet<anyhow::Result<MessageMetadata>>,
    opened_at: DateTime<Utc>,
}

/// Reads until `stop_token` is cancelled, and tells `on_returned` how many messages it hands back.
pub async fn run(
    processor: &Arc<Processor>,
    broker: &dyn Broker,
    concurrency: usize,
    stop_token: &CancellationToken,
    on_returned: &(dyn Fn(usize) + Sync),
) {
    let source = broker.get_settings().resolve_source(processor.subscription);
    let lease_name = format!("inbox:{}:{}", source.topic, broker.get_settings().group);
    let lease = (broker.get_reader_mode() == Some(ReaderMode::Exclusive))
        .then(|| Lease::new(processor.pool.clone(), lease_name));
    let mut reader =
        Reader { processor, broker, source, lease, concurrency, stop_token, failure_count: 0 };
    loop {
        reader.set_gauges(false, 0, Duration::ZERO);
        let error = match reader.run_session(on_returned).await {
            Ok(()) => return,
            Err(error) => format!("{error:#}"),
        };
        // This replica may be the only one that cannot reach the broker.
        reader.release_lease().await;
        reader.failure_count += 1;
        let topic = &reader.source.topic;
        match reader.failure_count {
            1 => tracing::warn!(topic, error, "subscription interrupted"),
            count if count.is_multiple_of(FAILURES_PER_ERROR_LOG) => {
                tracing::error!(topic, error, "subscription is down");
            }
            _ => {}
        }
        stop_token.run_until_cancelled(sleep(retry::get_backoff(reader.failure_count))).await;
    }
}

impl Reader<'_> {
    /// Returns `Ok` only when told to stop.
    async fn run_session(&mut self, on_returned: &(dyn Fn(usize) + Sync)) -> anyhow::Result<()> {
        let stop_token = self.stop_token;
        let Some(session) = stop_token.run_until_cancelled(self.open_session()).await else {
            self.release_lease().await;
            return Ok(());
        };
        let mut session = session?;
        let result = stop_token.run_until_cancelled(self.read_messages(&mut session)).await;

        let finish_running = async {
            while let Some(Ok(Ok(metadata))) = session.tasks.join_next().await {
                _ = session.acknowledge(metadata).await;
            }
        };
        _ = timeout(HANDOVER_TIMEOUT, finish_running).await;
        _ = timeout(FINAL_QUERY_TIMEOUT, self.store_positions(&session.stored, &session.window))
            .await;
        let unstarted_count = session.window.count_messages() - session.tasks.len();
        let returned_count = unstarted_count + session.subscription.close().await;
        if let Some(Err(error)) = result {
            return Err(error);
        }
        on_returned(returned_count);
        self.release_lease().await;
        while session.tasks.join_next().await.is_some() {}
        Ok(())
    }

    async fn open_session(&mut self) -> anyhow::Result<Session> {
        while !self.acquire_or_renew_lease().await? {
            self.failure_count = 0;
            sleep(STANDBY_INTERVAL).await;
        }
        let stored = self.load_positions().await?;
        let subscription = self.broker.subscribe(&self.source, &stored.positions).await?;
        let mut window = Window::new();
        if let Some(position) = subscription.get_start_position() {
            window.advance_to(position);
        }
        self.store_positions(&stored, &window).await?;
        Ok(Session { subscription, stored, window, tasks: JoinSet::new(), opened_at: Utc::now() })
    }

    async fn read_messages(&mut self, session: &mut Session) -> anyhow::Result<!> {
        let mut next_maintenance = Instant::now() + MAINTENANCE_INTERVAL;
        loop {
            while session.tasks.len() < self.concurrency
                && let Some((metadata, message)) = session.window.pop_ready()
            {
                let task =
                    process_with_retry(self.processor.clone(), message, self.stop_token.clone());
                session.tasks.spawn(async move { task.await.map(|()| metadata) });
            }
            tokio::select! {
                biased;
                () = sleep_until(next_maintenance) => {
                    self.run_maintenance(session).await?;
                    next_maintenance = Instant::now() + MAINTENANCE_INTERVAL;
                }
                Some(result) = session.tasks.join_next() => session.acknowledge(result??).await?,
                delivery = session.subscription.receive(), if session.window.has_capacity() => {
                    self.accept_delivery(session, delivery?).await?;
                }
            }
        }
    }

    async fn accept_delivery(
        &self,
        session: &mut Session,
        delivery: Delivery,
    ) -> anyhow::Result<()> {
        let Delivery { position, payload } = delivery;
        if session.stored.is_expired_duplicate(position) {
            metrics::counter!("inbox_messages_total", "outcome" => "duplicate").increment(1);
            session.window.advance_to(position);
            return session.acknowledge_position(position).await;
        }
        let byte_count = payload.len();
        let origin = Origin {
            server_started_at: session.stored.server_started_at,
            stored_id: None,
            failing_for: Duration::ZERO,
        };
        let message = self.processor.parse_message(payload, origin);
        session.window.insert(
            MessageMetadata { position, ordering_key: message.ordering_key, byte_count },
            message,
        );
        Ok(())
    }

    async fn run_maintenance(&mut self, session: &mut Session) -> anyhow::Result<()> {
        let query_database = async {
            let is_held = self.acquire_or_renew_lease().await?;
            self.store_positions(&session.stored, &session.window).await?;
            anyhow::Ok((is_held, self.load_positions().await?))
        };
        // A database outage is no reason to leave the broker's consumer group.
        match query_database.await {
            Ok((false, _)) => bail!("another replica has taken the topic's lease"),
            Ok((true, stored)) => {
                let is_same_server = stored.server_started_at == session.stored.server_started_at;
                ensure!(is_same_server, "Postgres has restarted or failed over");
                session.stored = stored;
            }
            Err(error) => {
                tracing::warn!(error = format!("{error:#}"), "storing the position failed")
            }
        }

        let lag_messages = session.subscription.run_maintenance(&session.stored.positions).await?;
        let lag_count = lag_messages.unwrap_or(0);
        self.set_gauges(lag_messages.is_some(), lag_count, session.estimate_lag(lag_count));
        self.failure_count = 0;
        Ok(())
    }

    async fn acquire_or_renew_lease(&mut self) -> anyhow::Result<bool> {
        let Some(lease) = &mut self.lease else { return Ok(true) };
        Ok(queue::run_with_timeout(lease.acquire_or_renew()).await?.is_some())
    }

    async fn release_lease(&mut self) {
        if let Some(lease) = self.lease.as_mut().filter(|lease| lease.is_held()) {
            _ = timeout(FINAL_QUERY_TIMEOUT, lease.release()).await;
        }
    }

    async fn load_positions(&self) -> anyhow::Result<StoredPositions> {
        let Processor { pool, subscription, .. } = &**self.processor;
        queue::run_with_timeout(StoredPositions::load(pool, subscription, &self.source.topic)).await
    }

    async fn store_positions(
        &self,
        stored: &StoredPositions,
        window: &Window<Message>,
    ) -> anyhow::Result<()> {
        let Processor { pool, subscription, .. } = &**self.processor;
        let store = stored.store(pool, subscription, &self.source.topic, window.list_processed());
        queue::run_with_timeout(store).await
    }

    fn set_gauges(&self, is_up: bool, lag_messages: u64, lag: Duration) {
        let labels = [("topic", self.source.topic.clone())];
        metrics::gauge!("inbox_subscription_up", &labels).set(u8::from(is_up));
        metrics::gauge!("inbox_lag_messages", &labels).set(lag_messages as f64);
        metrics::gauge!("inbox_lag_seconds", &labels).set(lag);
    }
}

impl Session {
    /// How long the oldest unprocessed message has waited.
    fn estimate_lag(&self, lag_messages: u64) -> Duration {
        // Messages that the broker holds and does not deliver are newer than the last processed
        // one. Its stored timestamp outlives a session, so a subscription that keeps failing lags.
        let last_processed = self.stored.positions.iter().map(|p| p.published_at).max();
        let undelivered_since =
            (lag_messages > 0).then(|| last_processed.unwrap_or(self.opened_at));
        let waiting_since = self.window.get_oldest_timestamp().or(undelivered_since);
        waiting_since.and_then(|since| (Utc::now() - since).to_std().ok()).unwrap_or_default()
    }

    async fn acknowledge(&mut self, metadata: MessageMetadata) -> anyhow::Result<()> {
        self.window.remove(metadata);
        self.acknowledge_position(metadata.position).await
    }

    async fn acknowledge_position(&mut self, position: Position) -> anyhow::Result<()> {
        let processed = self.window.get_processed(position.partition);
        self.subscription.acknowledge(position, processed.offset).await
    }
}

/// Waits out a database outage. Fails if told to stop first, or if the server has changed.
async fn process_with_retry(
    processor: Arc<Processor>,
    message: Message,
    stop_token: CancellationToken,
) -> anyhow::Result<()> {
    let mut failure_count = 0;
    loop {
        let Err(error) = processor.process_message(&message).await else { return Ok(()) };
        if queue::has_sqlstate(&error, SERVER_CHANGED) {
            return Err(error);
        }
        tracing::warn!(error = format!("{error:#}"), "a message waits for the database");
        failure_count += 1;
        if stop_token.run_until_cancelled(sleep(retry::get_backoff(failure_count))).await.is_none()
        {
            return Err(error);
        }
    }
}
