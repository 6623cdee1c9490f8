//! Stops all deliveries while the broker is unavailable, except for one probe at a time.
//!
//! Waiting deliveries stay in memory and fill the dispatcher, which then stops reading. So an outage
//! writes nothing to Postgres, and the first successful probe resumes everything.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::queue::retry;

/// The longest pause that a receiver can ask for.
const MAX_REQUESTED_PAUSE: Duration = Duration::from_hours(1);

#[derive(Default)]
pub struct Pause {
    state: Mutex<Option<State>>,
    /// Held by the one delivery that tries the broker during a pause.
    probe: tokio::sync::Mutex<()>,
}

struct State {
    until: Instant,
    probe_count: usize,
    /// The reason for a pause that the receiver asked for, until it has been stored.
    unstored_reason: Option<String>,
}

/// The permission to make one attempt during a pause.
pub type ProbePermit<'a> = tokio::sync::MutexGuard<'a, ()>;

impl Pause {
    pub fn is_active(&self) -> bool {
        self.lock_state().is_some()
    }

    /// Waits until the pause has ended, or until the caller may probe the broker.
    pub async fn acquire_probe_permit(&self) -> Option<ProbePermit<'_>> {
        let probe = self.probe.lock().await;
        loop {
            let until = self.lock_state().as_ref()?.until;
            if until <= Instant::now() {
                self.lock_state().as_mut()?.probe_count += 1;
                return Some(probe);
            }
            // A delivery that was already in flight can extend the pause meanwhile.
            sleep_until(until).await;
        }
    }

    /// Starts or extends the pause, by `requested` or by the backoff, whichever is longer. With a
    /// `reason`, the pause is stored for the next holder of the lease.
    pub fn extend(&self, requested: Duration, reason: Option<String>) {
        let now = Instant::now();
        let mut state = self.lock_state();
        let state =
            state.get_or_insert(State { until: now, probe_count: 0, unstored_reason: None });
        let duration = requested.clamp(retry::get_backoff(state.probe_count), MAX_REQUESTED_PAUSE);
        state.until = state.until.max(now + duration);
        state.unstored_reason = reason.or(state.unstored_reason.take());
    }

    /// Ends the pause after the broker answered `_probe`, unless it was extended meanwhile.
    pub fn end(&self, _probe: ProbePermit<'_>) {
        self.lock_state().take_if(|state| state.until <= Instant::now());
    }

    /// Returns the end and the reason of a pause that is not stored yet.
    pub fn get_unstored(&self) -> Option<(Instant, String)> {
        let state = self.lock_state();
        let state = state.as_ref()?;
        Some((state.until, state.unstored_reason.clone()?))
    }

    pub fn mark_stored(&self, until: Instant) {
        if let Some(state) = self.lock_state().as_mut().filter(|state| state.until == until) {
            state.unstored_reason = None;
        }
    }

    fn lock_state(&self) -> MutexGuard<'_, Option<State>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn requested_pause_is_capped_and_a_successful_probe_ends_it_for_all() {
        let pause = Pause::default();
        let started = Instant::now();
        pause.extend(Duration::from_hours(48), None);
        pause.extend(Duration::from_secs(1), None);
        let probe = pause.acquire_probe_permit().await.unwrap();
        assert_eq!(started.elapsed(), Duration::from_hours(1));

        pause.end(probe);
        assert!(pause.acquire_probe_permit().await.is_none());
        assert_eq!(started.elapsed(), Duration::from_hours(1));
    }
}
