//! What librdkafka reports from its own threads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::anyhow;
use rdkafka::consumer::{BaseConsumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::statistics::Partition;
use rdkafka::{ClientContext, Statistics};

#[derive(Clone, Default)]
pub struct Health(Arc<State>);

#[derive(Default)]
struct State {
    is_down: AtomicBool,
    last_error: Mutex<String>,
    /// `None` while a consumer is not a member of its group.
    lag: Mutex<Option<u64>>,
    has_rebalanced: AtomicBool,
}

impl Health {
    /// Whether all brokers have been down since the last `mark_up`.
    pub fn is_down(&self) -> bool {
        self.0.is_down.load(Relaxed)
    }

    pub fn mark_up(&self) {
        self.0.is_down.store(false, Relaxed);
    }

    /// The messages in assigned partitions that a consumer has not begun to read, if it has joined its
    /// group. Statistics arrive behind prefetched messages, so this is stale while the reader stalls.
    pub fn get_unstarted_lag(&self) -> Option<u64> {
        *self.0.lag.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a consumer's partitions have changed since the last call.
    pub fn take_rebalance_flag(&self) -> bool {
        self.0.has_rebalanced.swap(false, Relaxed)
    }

    /// Adds the last reported error: the cause of a timeout, such as a wrong password, came earlier.
    pub fn add_cause(&self, error: KafkaError) -> anyhow::Error {
        match self.0.last_error.lock().unwrap_or_else(PoisonError::into_inner).as_str() {
            "" => error.into(),
            last_error => anyhow!("{error}; last connection error: {last_error}"),
        }
    }
}

impl ClientContext for Health {
    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::AllBrokersDown) => self.0.is_down.store(true, Relaxed),
            _ => reason
                .clone_into(&mut self.0.last_error.lock().unwrap_or_else(PoisonError::into_inner)),
        }
    }

    fn stats(&self, statistics: Statistics) {
        let partitions = statistics.topics.values().flat_map(|topic| topic.partitions.values());
        let assigned = partitions.filter(|partition| partition.desired);
        let lag = assigned.filter(|partition| partition.app_offset < 0).map(estimate_lag).sum();
        let has_joined = statistics.cgrp.is_some_and(|group| group.join_state == "steady");
        *self.0.lag.lock().unwrap_or_else(PoisonError::into_inner) = has_joined.then_some(lag);
    }
}

/// `consumer_lag` is negative until the group's first commit.
fn estimate_lag(partition: &Partition) -> u64 {
    let retained_count = partition.hi_offset - partition.lo_offset.max(0);
    [partition.consumer_lag, retained_count]
        .into_iter()
        .find_map(|lag| lag.try_into().ok())
        .unwrap_or(0)
}

impl ConsumerContext for Health {
    fn post_rebalance(&self, _: &BaseConsumer<Self>, _: &Rebalance<'_>) {
        self.0.has_rebalanced.store(true, Relaxed);
    }
}
