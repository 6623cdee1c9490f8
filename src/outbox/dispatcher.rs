//! One poll of the outbox: records the deliveries that have finished, and starts new ones.
//!
//! Each step changes the state in memory only after its query has succeeded, so a poll that fails
//! or is cancelled can be repeated.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use sqlx::PgConnection;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::cursor::Cursor;
use super::deferred::KeyUpdate;
use super::keys::{ActiveKeys, MAX_DEFERRED_KEYS, MAX_KEY_BYTES, MAX_KEY_EVENTS, Origin};
use super::publisher::{DeliveryOutcome, DeliveryReport, EventPublisher};
use super::store::{self, Key, StoredEvent};
use crate::broker::Broker;

const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(1);
/// How often `pg_locks` is read while the cursor has gaps.
const WRITER_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const DUE_KEYS_INTERVAL: Duration = Duration::from_millis(250);
/// A long transaction keeps old versions of deferred keys in their index, which slows the query for
/// due keys. The interval is at least this multiple of that query's duration.
const DUE_KEYS_INTERVAL_FACTOR: u32 = 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PollResult {
    Idle,
    CaughtUp,
    /// A limit left events unread.
    Backlog,
}

/// The state of one lease term on one server. Dropping it aborts its deliveries.
pub struct Dispatcher {
    publisher: Arc<EventPublisher>,
    stop_token: CancellationToken,
    epoch: String,
    cursor: Cursor,
    keys: ActiveKeys,
    deliveries: JoinSet<(Key, DeliveryReport)>,
    acknowledgements: mpsc::UnboundedReceiver<(i64, Uuid)>,
    /// Results that Postgres does not have yet.
    acknowledged: Vec<(i64, Uuid)>,
    finished: Vec<(Key, DeliveryReport)>,
    key_updates: Vec<KeyUpdate>,
    /// When each topic last had an event delivered.
    last_deliveries: HashMap<String, Instant>,
    checkpoint_seq: i64,
    next_checkpoint: Instant,
    next_writer_check: Instant,
    next_due_keys_check: Instant,
    /// Alternates, so that a key's first retry does not wait behind all keys that keep failing.
    retries_newest_first: bool,
}

impl Dispatcher {
    /// Continues from the stored checkpoint.
    pub async fn load(
        connection: &mut PgConnection,
        broker: Arc<dyn Broker>,
        stop_token: CancellationToken,
    ) -> sqlx::Result<Self> {
        store::repair_sequence(connection).await?;
        let checkpoint = store::read_checkpoint(connection).await?;
        let (sender, acknowledgements) = mpsc::unbounded_channel();
        let publisher = EventPublisher::new(broker, sender, stop_token.clone());
        if checkpoint.pause_seconds > 0.0 {
            tracing::warn!(checkpoint.pause_seconds, "publishing is paused, as the receiver asked");
            publisher.pause.extend(Duration::from_secs_f64(checkpoint.pause_seconds), None);
        }
        let now = Instant::now();
        Ok(Self {
            publisher: Arc::new(publisher),
            stop_token,
            epoch: checkpoint.epoch,
            cursor: Cursor::new(checkpoint.first_seq),
            keys: ActiveKeys::default(),
            deliveries: JoinSet::new(),
            acknowledgements,
            acknowledged: Vec::new(),
            finished: Vec::new(),
            key_updates: Vec::new(),
            last_deliveries: HashMap::new(),
            checkpoint_seq: checkpoint.first_seq,
            next_checkpoint: now + CHECKPOINT_INTERVAL,
            next_writer_check: now,
            next_due_keys_check: now,
            retries_newest_first: false,
        })
    }

    pub async fn poll_once(
        &mut self,
        connection: &mut PgConnection,
        lease_expires_at: DateTime<Utc>,
    ) -> anyhow::Result<PollResult> {
        self.delete_acknowledged(connection).await?;
        self.store_key_updates(connection, lease_expires_at).await?;
        self.store_checkpoint(connection).await?;
        self.queue_due_keys(connection).await?;
        let deferred = self.load_queued_keys(connection, Origin::Deferred).await?;
        let continued = self.load_queued_keys(connection, Origin::Scan).await?;
        Ok(self.scan_new_events(connection).await?.max(deferred).max(continued))
    }

    /// Deletes the acknowledged events, and then processes the deliveries that have finished.
    pub async fn delete_acknowledged(
        &mut self,
        connection: &mut PgConnection,
    ) -> anyhow::Result<()> {
        // Deliveries first: once one has ended, all its acknowledgements are in the channel.
        while let Some(finished) = self.deliveries.try_join_next() {
            self.finished.push(finished?);
        }
        self.acknowledged.extend(std::iter::from_fn(|| self.acknowledgements.try_recv().ok()));
        if !self.acknowledged.is_empty() {
            store::delete_events(connection, &self.acknowledged).await?;
            self.acknowledged.clear();
        }
        for (key, report) in std::mem::take(&mut self.finished) {
            self.process_report(key, report);
        }
        if let Some((until, reason)) = self.publisher.pause.get_unstored() {
            store::write_pause(connection, until - Instant::now(), &reason).await?;
            self.publisher.pause.mark_stored(until);
        }
        Ok(())
    }

    fn process_report(&mut self, key: Key, report: DeliveryReport) {
        let active = self.keys.get_mut(&key).expect("a key is active during its delivery");
        active.next_seq = report.next_seq;
        if report.has_delivered {
            self.last_deliveries.insert(key.topic.clone(), Instant::now());
        }
        let is_deferred = active.retry_state.is_some();
        match report.outcome {
            DeliveryOutcome::Completed if is_deferred => {
                self.next_due_keys_check = Instant::now();
                self.key_updates.push(KeyUpdate::without_failure(key, report.next_seq));
            }
            DeliveryOutcome::Completed if active.has_unloaded_events => self.keys.queue_load(key),
            DeliveryOutcome::Completed => self.keys.remove(&key),
            DeliveryOutcome::AlreadyParked => {
                self.key_updates.push(KeyUpdate::without_failure(key, report.next_seq));
            }
            DeliveryOutcome::Failed(id, failure) => {
                let previous = active.retry_state.clone().unwrap_or_default();
                let since_delivery = self.last_deliveries.get(&key.topic).map(Instant::elapsed);
                let seq = report.next_seq;
                let update =
                    KeyUpdate::after_failure(key, seq, id, &previous, &failure, since_delivery);
                self.key_updates.push(update);
            }
            // The key stays active, so that its later events are not sent.
            DeliveryOutcome::Interrupted => {}
        }
    }

    async fn store_key_updates(
        &mut self,
        connection: &mut PgConnection,
        lease_expires_at: DateTime<Utc>,
    ) -> anyhow::Result<()> {
        if !self.key_updates.is_empty() {
            store::update_keys(connection, lease_expires_at, &self.epoch, &self.key_updates)
                .await?;
        }
        for KeyUpdate { key, state, parked_id, .. } in self.key_updates.drain(..) {
            if let Some(event_id) = parked_id {
                tracing::error!(%event_id, error = state.error, "event parked");
                metrics::counter!("outbox_deliveries_total", "outcome" => "parked").increment(1);
            }
            self.keys.remove(&key);
        }
        Ok(())
    }

    async fn store_checkpoint(&mut self, connection: &mut PgConnection) -> sqlx::Result<()> {
        if Instant::now() < self.next_checkpoint {
            return Ok(());
        }
        let first_unseen = self.cursor.get_ranges()[0].start;
        let first_seq = self.keys.get_min_scanned_seq().unwrap_or(i64::MAX).min(first_unseen);
        if first_seq != self.checkpoint_seq {
            store::write_checkpoint(connection, &self.epoch, first_seq).await?;
            self.checkpoint_seq = first_seq;
        }
        self.next_checkpoint = Instant::now() + CHECKPOINT_INTERVAL;
        Ok(())
    }

    async fn queue_due_keys(&mut self, connection: &mut PgConnection) -> sqlx::Result<()> {
        let started = Instant::now();
        if started < self.next_due_keys_check
            || self.keys.count_free_slots(Origin::Deferred) == 0
            || self.stop_token.is_cancelled()
        {
            return Ok(());
        }
        // The result includes the keys that are active already.
        self.retries_newest_first = !self.retries_newest_first;
        let due_keys =
            store::list_due_keys(connection, MAX_DEFERRED_KEYS, self.retries_newest_first);
        for (key, next_seq, state) in due_keys.await? {
            if self.keys.count_free_slots(Origin::Deferred) > 0 && self.keys.get_mut(&key).is_none()
            {
                self.keys.insert(key.clone(), next_seq, Some(state));
                self.keys.queue_load(key);
            }
        }
        let interval = DUE_KEYS_INTERVAL.max(started.elapsed() * DUE_KEYS_INTERVAL_FACTOR);
        self.next_due_keys_check = started + interval;
        Ok(())
    }

    async fn load_queued_keys(
        &mut self,
        connection: &mut PgConnection,
        origin: Origin,
    ) -> sqlx::Result<PollResult> {
        let requests = self.keys.list_loads(origin);
        let max_bytes = self.keys.get_read_budget(origin);
        if requests.is_empty() || max_bytes == 0 {
            return Ok(PollResult::Idle);
        }
        let batch =
            store::load_events(connection, &self.epoch, &requests, MAX_KEY_BYTES, max_bytes)
                .await?;
        let mut result =
            if batch.is_truncated { PollResult::Backlog } else { PollResult::CaughtUp };
        let mut rows = batch.events.into_iter().peekable();
        // A truncated load did not reach the keys after its last row. They stay queued.
        while (rows.peek().is_some() || !batch.is_truncated)
            && let Some(key) = self.keys.dequeue_load(origin)
        {
            let own_rows = std::iter::from_fn(|| rows.next_if(|(row_key, _)| *row_key == key));
            let events: Vec<_> = own_rows.map(|(_, event)| event).collect();
            if is_key_full(&events) {
                result = PollResult::Backlog;
            }
            if !events.is_empty() {
                self.start_delivery(key, events);
            } else if origin == Origin::Scan {
                self.keys.remove(&key);
            } else if let Some(active) = self.keys.get_mut(&key) {
                let next_seq = active.next_seq;
                self.key_updates.push(KeyUpdate::without_failure(key, next_seq));
            }
        }
        Ok(result)
    }

    async fn scan_new_events(&mut self, connection: &mut PgConnection) -> sqlx::Result<PollResult> {
        let max_events = self.keys.count_free_slots(Origin::Scan);
        let max_bytes = self.keys.get_read_budget(Origin::Scan);
        if max_events == 0 || max_bytes == 0 {
            return Ok(if self.is_paused() { PollResult::Idle } else { PollResult::Backlog });
        }
        if self.cursor.has_gaps() && Instant::now() >= self.next_writer_check {
            self.cursor.record_writers(store::list_writers(connection).await?);
            self.next_writer_check = Instant::now() + WRITER_CHECK_INTERVAL;
        }
        let ranges = self.cursor.get_ranges();
        let skipped = self.keys.list_skipped();
        let batch =
            store::scan_events(connection, &self.epoch, ranges, &skipped, max_events, max_bytes)
                .await?;
        self.cursor.record_scan(&batch.seqs, batch.is_truncated);

        let mut result =
            if batch.seqs.is_empty() { PollResult::Idle } else { PollResult::CaughtUp };
        let mut events_by_key = HashMap::<Key, Vec<StoredEvent>>::with_capacity(batch.events.len());
        for (key, event) in batch.events {
            match self.keys.get_mut(&key) {
                Some(active) => active.has_unloaded_events = true,
                None => events_by_key.entry(key).or_default().push(event),
            }
        }
        for (key, mut events) in events_by_key {
            self.keys.insert(key.clone(), events[0].seq, None);
            let kept_count = (1..events.len()).find(|&count| is_key_full(&events[..count]));
            if let (Some(count), Some(active)) = (kept_count, self.keys.get_mut(&key)) {
                events.truncate(count);
                active.has_unloaded_events = true;
                result = PollResult::Backlog;
            }
            self.start_delivery(key, events);
        }
        Ok(if batch.is_truncated { PollResult::Backlog } else { result })
    }

    fn start_delivery(&mut self, key: Key, events: Vec<StoredEvent>) {
        self.keys.set_byte_count(&key, events.iter().map(StoredEvent::get_size).sum());
        let is_retry = self.keys.get_mut(&key).is_some_and(|active| active.is_failing());
        let publisher = self.publisher.clone();
        self.deliveries.spawn(async move {
            let report = publisher.deliver_in_order(&key.topic, events, is_retry).await;
            (key, report)
        });
    }

    pub fn is_paused(&self) -> bool {
        self.publisher.pause.is_active()
    }

    pub fn count_deliveries(&self) -> usize {
        self.deliveries.len()
    }

    /// Waits until at most `max_count` deliveries are running, or for `max_wait`.
    pub async fn wait_for_deliveries(
        &mut self,
        max_count: usize,
        max_wait: Duration,
    ) -> anyhow::Result<()> {
        let wait = async {
            while self.deliveries.len() > max_count
                && let Some(finished) = self.deliveries.join_next().await
            {
                self.finished.push(finished?);
            }
            Ok(())
        };
        timeout(max_wait, wait).await.unwrap_or(Ok(()))
    }

    /// Their events stay in the table, for the next holder of the lease.
    pub fn abort_deliveries(&mut self) {
        self.deliveries = JoinSet::new();
    }
}

fn is_key_full(events: &[StoredEvent]) -> bool {
    events.len() >= MAX_KEY_EVENTS
        || events.iter().map(StoredEvent::get_size).sum::<usize>() >= MAX_KEY_BYTES
}
