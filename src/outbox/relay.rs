//! The outbox's scheduler: when to poll, and how to stop.
//!
//! It polls often while events flow, and less often when idle. `pg_notify` in the writing
//! transaction would serialize commits.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use sqlx::PgPool;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::dispatcher::{Dispatcher, PollResult};
use super::store::{self, STALE_STATE};
use crate::broker::Broker;
use crate::queue::lease::{Lease, STANDBY_INTERVAL};
use crate::queue::{self, retry};

const BUSY_INTERVAL: Duration = Duration::from_millis(10);
const IDLE_INTERVAL: Duration = Duration::from_millis(100);
/// A poll that takes longer is assumed to be on a dead connection.
const POLL_TIMEOUT: Duration = Duration::from_secs(10);
/// The report's count stops here, so that a large backlog does not delay the exit.
const MAX_PENDING_COUNT: i64 = 100_000;
/// The shares of the flush's budget by which each round of deliveries must end. The second round is
/// for events that waited behind one of their key in the first.
const FLUSH_ROUND_SHARES: [f64; 2] = [0.4, 0.75];
/// The share by which the whole flush must end, so that it can report its own timeout.
const FLUSH_TIMEOUT_SHARE: f64 = 0.9;

/// Call [`run`](Self::run); to stop, [`finish`](Self::finish) and then
/// [`surrender`](Self::surrender).
#[derive(Clone)]
pub struct Relay {
    pool: PgPool,
    broker: Arc<dyn Broker>,
    /// Ends `run` after its current poll.
    stop_token: CancellationToken,
    /// Ends `run` at once.
    abort_token: CancellationToken,
    /// Locked by `run` until it ends, so the steps that stop the relay come after it.
    state: Arc<Mutex<State>>,
}

struct State {
    lease: Lease,
    /// `None` while another replica holds the lease.
    dispatcher: Option<Dispatcher>,
}

impl Relay {
    pub fn new(pool: PgPool, broker: Arc<dyn Broker>) -> Self {
        let abort_token = CancellationToken::new();
        let stop_token = abort_token.child_token();
        let state =
            State { lease: Lease::new(pool.clone(), "outbox".to_owned()), dispatcher: None };
        Self { pool, broker, stop_token, abort_token, state: Arc::new(Mutex::new(state)) }
    }

    pub async fn run(self) -> anyhow::Result<()> {
        let mut state = self.state.lock().await;
        let polling = self.poll_until_stopped(&mut state);
        self.abort_token.run_until_cancelled(polling).await.unwrap_or(Ok(()))
    }

    async fn poll_until_stopped(&self, state: &mut State) -> anyhow::Result<()> {
        let mut last_event = Instant::now();
        let mut failure_count = 0;
        while !self.stop_token.is_cancelled() {
            let result = timeout(POLL_TIMEOUT, self.poll_once(state)).await;
            let result = result.with_context(|| format!("timed out after {POLL_TIMEOUT:?}"));
            let result = result.flatten();
            failure_count = if result.is_ok() { 0 } else { failure_count + 1 };
            let is_paused = state.dispatcher.as_ref().is_some_and(Dispatcher::is_paused);
            metrics::gauge!("outbox_paused").set(u8::from(is_paused));
            metrics::gauge!("outbox_lease_held").set(u8::from(state.dispatcher.is_some()));

            let delay = match (result, &mut state.dispatcher) {
                (Err(error), _) if error.is::<tokio::task::JoinError>() => return Err(error),
                (Err(error), _) => {
                    tracing::warn!(error = format!("{error:#}"), "outbox poll failed");
                    // Invalidates any statement of that poll that is still on its way to Postgres.
                    state.lease.require_renewal();
                    retry::get_backoff(failure_count)
                }
                (Ok(_), None) => STANDBY_INTERVAL,
                (Ok(PollResult::Backlog), Some(dispatcher)) => {
                    let half = dispatcher.count_deliveries() / 2;
                    dispatcher.wait_for_deliveries(half, BUSY_INTERVAL).await?;
                    last_event = Instant::now();
                    continue;
                }
                (Ok(PollResult::CaughtUp), _) => {
                    last_event = Instant::now();
                    BUSY_INTERVAL
                }
                (Ok(PollResult::Idle), _) => {
                    (last_event.elapsed() / 4).clamp(BUSY_INTERVAL, IDLE_INTERVAL)
                }
            };
            self.stop_token.run_until_cancelled(sleep(delay)).await;
        }
        Ok(())
    }

    /// Leaves `state.dispatcher` empty if another replica holds the lease.
    async fn poll_once(&self, state: &mut State) -> anyhow::Result<PollResult> {
        loop {
            let Some(lease_expires_at) = state.lease.acquire_or_renew().await? else {
                state.dispatcher = None;
                return Ok(PollResult::Idle);
            };
            let mut connection = self.pool.acquire().await?;
            let dispatcher = match &mut state.dispatcher {
                Some(dispatcher) => dispatcher,
                empty => {
                    let (broker, stop_token) = (self.broker.clone(), self.stop_token.clone());
                    empty.insert(Dispatcher::load(&mut connection, broker, stop_token).await?)
                }
            };
            match dispatcher.poll_once(&mut connection, lease_expires_at).await {
                Err(error) if queue::has_sqlstate(&error, STALE_STATE) => {
                    tracing::info!(reason = format!("{error:#}"), "outbox relay restarts its scan");
                    state.dispatcher = None;
                    state.lease.require_renewal();
                }
                result => return result,
            }
        }
    }

    /// Flushes the events of the final requests, and returns the size of the remaining backlog. It
    /// ends within `budget`; an event whose delivery is aborted stays in the table.
    pub async fn finish(&self, budget: Duration) -> anyhow::Result<i64> {
        self.stop_token.cancel();
        let started = Instant::now();
        let flush = async {
            let mut state = self.state.lock().await;
            for share in FLUSH_ROUND_SHARES {
                if self.broker.is_down() {
                    break;
                }
                self.poll_once(&mut state).await?;
                let Some(dispatcher) = &mut state.dispatcher else { break };
                while dispatcher.count_deliveries() > 0
                    && !self.broker.is_down()
                    && started.elapsed() < budget.mul_f64(share)
                {
                    dispatcher.wait_for_deliveries(0, BUSY_INTERVAL).await?;
                }
            }
            let mut connection = self.pool.acquire().await?;
            if let Some(mut dispatcher) = state.dispatcher.take() {
                dispatcher.abort_deliveries();
                dispatcher.delete_acknowledged(&mut connection).await?;
            }
            Ok(store::count_events(&mut connection, MAX_PENDING_COUNT).await?)
        };
        let result = timeout(budget.mul_f64(FLUSH_TIMEOUT_SHARE), flush).await;
        result.with_context(|| format!("outbox flush timed out after {:?}", started.elapsed()))?
    }

    /// Stops publishing, and then lets another replica take over at once.
    pub async fn surrender(&self, budget: Duration) -> anyhow::Result<()> {
        self.abort_token.cancel();
        let mut state = self.state.lock().await;
        state.dispatcher = None;
        let result = timeout(budget, state.lease.release()).await;
        Ok(result.with_context(|| format!("releasing the lease timed out after {budget:?}"))??)
    }
}
