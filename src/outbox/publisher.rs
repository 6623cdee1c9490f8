//! Delivers the events of one key, one after another.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use chrono::Utc;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use uuid::Uuid;

use super::pause::Pause;
use super::store::StoredEvent;
use crate::broker::{Broker, FailureKind, PublishError};
use crate::queue;
use crate::telemetry::context;

/// A new event that fails is tried once more after this delay, before its key is deferred.
const QUICK_RETRY_DELAY: Duration = Duration::from_millis(20);
/// Each failed retry delays later retries by this much, which limits them to 100 a second.
const FAILED_RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// Retries may use one in this many of the broker's concurrent deliveries.
const RETRY_SHARE_DIVISOR: usize = 4;
const MAX_CONCURRENT_RETRIES: usize = 32;
/// At most one delivery failure is logged in this time, across all keys.
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// What the deliveries of all keys share.
pub struct EventPublisher {
    broker: Arc<dyn Broker>,
    pub pause: Pause,
    /// Takes the `seq` and `id` of each event that may now be deleted.
    acknowledgements: mpsc::UnboundedSender<(i64, Uuid)>,
    /// Once cancelled, first attempts continue, and nothing waits or is retried.
    stop_token: CancellationToken,
    delivery_permits: Semaphore,
    retry_permits: Semaphore,
    next_retry: Mutex<Instant>,
    next_warning: Mutex<Instant>,
}

pub struct DeliveryReport {
    /// The key has no undelivered event with a lower `seq`.
    pub next_seq: i64,
    pub has_delivered: bool,
    pub outcome: DeliveryOutcome,
}

/// Why a delivery ended. Except for `Completed`, it refers to the event at `next_seq`.
pub enum DeliveryOutcome {
    Completed,
    Failed(Uuid, PublishError),
    AlreadyParked,
    /// The relay is stopping.
    Interrupted,
}

impl EventPublisher {
    pub fn new(
        broker: Arc<dyn Broker>,
        acknowledgements: mpsc::UnboundedSender<(i64, Uuid)>,
        stop_token: CancellationToken,
    ) -> Self {
        let concurrency = broker.get_max_concurrency();
        let retry_concurrency = (concurrency / RETRY_SHARE_DIVISOR).min(MAX_CONCURRENT_RETRIES);
        Self {
            broker,
            pause: Pause::default(),
            acknowledgements,
            stop_token,
            delivery_permits: Semaphore::new(concurrency),
            retry_permits: Semaphore::new(retry_concurrency),
            next_retry: Instant::now().into(),
            next_warning: Instant::now().into(),
        }
    }

    /// Stops at the first event that is not delivered, so that none overtakes it.
    pub async fn deliver_in_order(
        &self,
        topic: &str,
        events: Vec<StoredEvent>,
        is_retry: bool,
    ) -> DeliveryReport {
        let outcome = DeliveryOutcome::Completed;
        let mut report = DeliveryReport { next_seq: 0, has_delivered: false, outcome };
        for stored in events {
            report.next_seq = stored.seq;
            if stored.is_parked {
                return DeliveryReport { outcome: DeliveryOutcome::AlreadyParked, ..report };
            }
            // The rare paths are boxed, so that they do not enlarge every key's task.
            let result = if is_retry {
                let retry = Box::pin(self.retry_event(topic, &stored));
                self.stop_token.run_until_cancelled(retry).await.flatten()
            } else {
                self.deliver_new_event(topic, &stored).await
            };
            report.outcome = match result {
                Some(Ok(())) => DeliveryOutcome::Completed,
                Some(Err(failure)) => DeliveryOutcome::Failed(stored.id, failure),
                None => DeliveryOutcome::Interrupted,
            };
            if !matches!(report.outcome, DeliveryOutcome::Completed) {
                break;
            }
            _ = self.acknowledgements.send((stored.seq, stored.id));
            report.next_seq += 1;
            report.has_delivered = true;
        }
        report
    }

    async fn deliver_new_event(&self, topic: &str, stored: &StoredEvent) -> AttemptResult {
        match self.publish_when_available(topic, stored).await? {
            // Not after a timeout, which would keep a permit from healthy keys for as long again.
            Err(PublishError {
                kind: FailureKind::Transient | FailureKind::BadRequest, ..
            }) => {
                self.stop_token.run_until_cancelled(sleep(QUICK_RETRY_DELAY)).await?;
                Box::pin(self.publish_when_available(topic, stored)).await
            }
            result => Some(result),
        }
    }

    async fn retry_event(&self, topic: &str, stored: &StoredEvent) -> AttemptResult {
        let _permit = self.retry_permits.acquire().await;
        let lock_next_retry = || self.next_retry.lock().unwrap_or_else(PoisonError::into_inner);
        let next_retry = *lock_next_retry();
        sleep_until(next_retry).await;
        let result = self.publish_when_available(topic, stored).await?;
        if result.is_err() {
            let mut next_retry = lock_next_retry();
            *next_retry = Instant::now().max(*next_retry) + FAILED_RETRY_INTERVAL;
        }
        Some(result)
    }

    /// Repeats the attempt for as long as the whole broker is unavailable.
    async fn publish_when_available(&self, topic: &str, stored: &StoredEvent) -> AttemptResult {
        let _permit = self.delivery_permits.acquire().await;
        loop {
            let mut probe = None;
            if self.pause.is_active() {
                let acquire = Box::pin(self.pause.acquire_probe_permit());
                probe = self.stop_token.run_until_cancelled(acquire).await?;
            }
            match self.publish_once(topic, stored).await {
                Err(PublishError { kind: FailureKind::Unavailable { retry_after }, error }) => {
                    let reason = retry_after.map(|_| queue::format_error(&error));
                    self.pause.extend(retry_after.unwrap_or_default(), reason);
                }
                result => {
                    if let Some(probe) = probe {
                        self.pause.end(probe);
                    }
                    return Some(result);
                }
            }
        }
    }

    async fn publish_once(&self, topic: &str, stored: &StoredEvent) -> Result<(), PublishError> {
        let event = &stored.event;
        let span = tracing::info_span!(
            "publish",
            otel.kind = "producer",
            cloudevents.event_type = event.event_type,
            cloudevents.event_subject = event.subject,
        );
        context::continue_trace(&span, event.traceparent.as_deref());
        let publish = async {
            let topic = self.broker.get_settings().resolve_outgoing_topic(topic);
            let result = self.broker.publish(topic, event, context::traceparent().as_deref()).await;
            match &result {
                Ok(()) => {
                    let latency = event.time.and_then(|time| (Utc::now() - time).to_std().ok());
                    metrics::histogram!("outbox_delivery_latency_seconds")
                        .record(latency.unwrap_or_default());
                    metrics::counter!("outbox_deliveries_total", "outcome" => "delivered")
                        .increment(1);
                }
                // Counted and logged once the event has been parked.
                Err(failure) if failure.kind == FailureKind::Permanent => {}
                Err(failure) => self.record_failure(topic, stored, failure),
            }
            result
        };
        publish.instrument(span).await
    }

    fn record_failure(&self, topic: &str, stored: &StoredEvent, failure: &PublishError) {
        metrics::counter!("outbox_deliveries_total", "outcome" => "failed").increment(1);
        let mut next_warning = self.next_warning.lock().unwrap_or_else(PoisonError::into_inner);
        if Instant::now() >= *next_warning {
            *next_warning = Instant::now() + WARNING_INTERVAL;
            let error = format!("{:#}", failure.error);
            tracing::warn!(topic, event_id = %stored.id, error, "delivery failed");
        }
    }
}

/// `None` if the relay is stopping and the attempt would have had to wait.
type AttemptResult = Option<Result<(), PublishError>>;
