//! How long to wait before the next attempt, and when to stop and park.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

pub const MIN_DELAY: Duration = Duration::from_secs(1);
pub const MAX_DELAY: Duration = Duration::from_mins(1);
/// A stored retry time further ahead than this means that the database's clock was set back.
pub const CLOCK_STEP_THRESHOLD: Duration = MAX_DELAY.saturating_add(Duration::from_secs(5));
/// How long an item fails before it is parked, for the failures that park at all.
pub const PARK_AFTER: Duration = Duration::from_hours(1);

/// The delay for a stored item that has been failing for `failing_for`.
///
/// Callers add the delays up rather than compare timestamps, so neither a clock step nor the
/// service's own downtime counts as failing.
pub fn get_delay(failing_for: Duration) -> Duration {
    (failing_for / 2).clamp(MIN_DELAY, MAX_DELAY)
}

/// The delay before trying a database or broker again after `failure_count` consecutive failures:
/// exponential from 20 ms to 1 s, plus up to as much again in jitter.
pub fn get_backoff(failure_count: usize) -> Duration {
    const STEPS_TO_MAXIMUM: usize = 7;
    let mut delays = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_secs(1))
        .with_jitter()
        .without_max_times()
        .build();
    delays.nth(failure_count.saturating_sub(1).min(STEPS_TO_MAXIMUM)).unwrap_or_default()
}
