//! The retry state of a key whose oldest event has failed.

use std::time::Duration;

use serde::Serialize;
use uuid::Uuid;

use super::store::Key;
use crate::broker::{FailureKind, PublishError};
use crate::queue::{self, retry};

/// A row of `outbox_deferred_keys`, which documents the fields.
#[derive(Clone, Default, Serialize)]
pub struct RetryState {
    pub error: Option<String>,
    pub failing_seconds: f64,
    pub is_bad_request: bool,
}

/// The argument of `outbox_update_keys`.
#[derive(Serialize)]
pub struct KeyUpdate {
    #[serde(flatten)]
    pub key: Key,
    pub next_seq: i64,
    #[serde(flatten)]
    pub state: RetryState,
    pub delay_seconds: f64,
    /// The id of the event at `next_seq`, if it is to be parked.
    pub parked_id: Option<Uuid>,
}

impl KeyUpdate {
    /// For a key that has not failed since its last delivery. It is due at once, unless its oldest
    /// event is parked, and stops being deferred when it has no events left.
    pub fn without_failure(key: Key, next_seq: i64) -> Self {
        Self { key, next_seq, state: RetryState::default(), delay_seconds: 0.0, parked_id: None }
    }

    /// For a key whose event at `next_seq` failed.
    ///
    /// `since_delivery` is the time since any event of the topic was delivered. A failure counts
    /// against the key only if that was within the key's last delay. So in an outage of the whole
    /// receiver the delay stays at its minimum, and nothing is parked.
    pub fn after_failure(
        key: Key,
        next_seq: i64,
        event_id: Uuid,
        previous: &RetryState,
        failure: &PublishError,
        since_delivery: Option<Duration>,
    ) -> Self {
        let is_bad_request = failure.kind == FailureKind::BadRequest;
        let mut failing_for = Duration::ZERO;
        if previous.error.is_some() && previous.is_bad_request == is_bad_request {
            failing_for = Duration::from_secs_f64(previous.failing_seconds);
            let last_delay = retry::get_delay(failing_for);
            if since_delivery.is_some_and(|elapsed| elapsed <= last_delay) {
                failing_for += last_delay;
            }
        }
        let should_park = failure.kind == FailureKind::Permanent
            || (is_bad_request && failing_for >= retry::PARK_AFTER);
        Self {
            key,
            next_seq,
            state: RetryState {
                error: Some(queue::format_error(&failure.error)),
                failing_seconds: failing_for.as_secs_f64(),
                is_bad_request,
            },
            delay_seconds: retry::get_delay(failing_for).as_secs_f64(),
            parked_id: should_park.then_some(event_id),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails a key for a day. Returns when it was parked, and its last delay, in seconds.
    fn fail_repeatedly(kind: FailureKind, since_delivery: Duration) -> (Option<f64>, f64) {
        let failure = PublishError { kind, error: anyhow::anyhow!("refused") };
        let mut update = KeyUpdate::without_failure(Key::default(), 1);
        let mut elapsed = 0.0;
        while elapsed < 86_400.0 && update.parked_id.is_none() {
            elapsed += update.delay_seconds;
            update = KeyUpdate::after_failure(
                update.key,
                1,
                Uuid::nil(),
                &update.state,
                &failure,
                Some(since_delivery),
            );
        }
        (update.parked_id.map(|_| elapsed), update.delay_seconds)
    }

    #[test]
    fn bad_request_parks_after_an_hour_only_while_other_events_are_delivered() {
        let (parked_after, _) = fail_repeatedly(FailureKind::BadRequest, Duration::ZERO);
        assert!((3600.0..=3660.0).contains(&parked_after.unwrap()), "{parked_after:?}");
        assert_eq!(fail_repeatedly(FailureKind::BadRequest, Duration::from_mins(5)), (None, 1.0));
    }

    #[test]
    fn transient_failure_never_parks_and_permanent_failure_parks_at_once() {
        assert_eq!(fail_repeatedly(FailureKind::Transient, Duration::ZERO), (None, 60.0));
        assert_eq!(fail_repeatedly(FailureKind::Permanent, Duration::ZERO).0, Some(0.0));
    }
}
