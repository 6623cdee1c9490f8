//! One budgeted shutdown sequence, and the handle through which every part joins it.
//!
//! Four promises: new work is refused cleanly; accepted work finishes or is abandoned on purpose;
//! nothing is closed while something needs it; the outcome is reported. `sequence` draws the
//! phases, `work` is what they wait for, and `watchdog` holds the process to its grace period.
//!
//! This module imports nothing from the crate, so that it can be copied into another.

mod budgets;
mod report;
mod sequence;
#[cfg(test)]
mod tests;
mod watchdog;
mod work;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use budgets::{Budgets, Phase, Settings};
use futures_util::future::BoxFuture;
pub use report::{Outcome, PhaseReport, ShutdownReport, StepReport};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
pub use watchdog::within;
pub use work::{TooLate, Work, catch_panic};

/// A cheap handle to the process's one shutdown. Dropping it means nothing.
#[derive(Clone)]
pub struct Shutdown(Arc<Shared>);

struct Shared {
    settings: Settings,
    budgets: Budgets,
    /// The sequence cancels these five, in this order. Others get at most a child, so they
    /// cannot cancel them by accident.
    leaving: CancellationToken,
    draining: CancellationToken,
    cancelling: CancellationToken,
    dropping: CancellationToken,
    /// `workers` is over, and whatever task still runs is dropped.
    releasing: CancellationToken,
    /// Held by listeners, connections and requests; `drain` waits for it.
    serving: TaskTracker,
    /// Held by tasks and workers; `workers` waits for it.
    tasks: TaskTracker,
    /// Never held across an await or a log call: the watchdog must always get it.
    state: Mutex<State>,
    /// Wakes the watchdog when `began` or `ended` is set.
    changed: Condvar,
}

#[derive(Default)]
struct State {
    ready: bool,
    began: Option<Instant>,
    skip_propagation: bool,
    phase: Option<CurrentPhase>,
    running: work::Registry,
    steps: Vec<(Phase, &'static str, Step)>,
    store: Option<Box<dyn FnOnce(ShutdownReport) -> Step + Send>>,
    /// Calls for exit code 1.
    failed: bool,
    report: ShutdownReport,
    /// The final report. Setting it lets the process exit.
    ended: Option<ShutdownReport>,
}

#[derive(Clone, Copy)]
struct CurrentPhase {
    phase: Phase,
    started: Instant,
    deadline: Instant,
    /// For the tasks or the step that is running. Earlier than `deadline` if other steps follow.
    step_deadline: Instant,
}

type Step = BoxFuture<'static, anyhow::Result<()>>;

impl Shutdown {
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Shared {
            budgets: settings.budgets()?,
            settings: settings.clone(),
            leaving: CancellationToken::new(),
            draining: CancellationToken::new(),
            cancelling: CancellationToken::new(),
            dropping: CancellationToken::new(),
            releasing: CancellationToken::new(),
            serving: TaskTracker::new(),
            tasks: TaskTracker::new(),
            state: Mutex::default(),
            changed: Condvar::new(),
        })))
    }

    /// Starts the sequence from inside the process. Only the first cause counts.
    pub fn request(&self, cause: &str) {
        self.begin(cause, |_| {});
    }

    /// Adds a step to `Workers` (after its tasks), `Release` or `Telemetry`. A phase runs its steps
    /// last added first, so what was opened last is closed first. An error is reported and leaves
    /// the exit code alone.
    pub fn on_stop(
        &self,
        phase: Phase,
        name: &'static str,
        step: impl Future<Output = anyhow::Result<()>> + Send + 'static,
    ) {
        let has_steps = matches!(phase, Phase::Workers | Phase::Release | Phase::Telemetry);
        assert!(has_steps, "`{}` runs no steps", phase.name());
        self.state().steps.push((phase, name, Box::pin(step)));
    }

    /// Says where to keep the report. `store` gets half of the headroom.
    pub fn on_report<F>(&self, store: impl FnOnce(ShutdownReport) -> F + Send + 'static)
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        self.state().store = Some(Box::new(|report| Box::pin(store(report))));
    }

    /// Lets a part fill in its figure of the report.
    pub fn record(&self, fill: impl FnOnce(&mut ShutdownReport)) {
        fill(&mut self.state().report);
    }

    /// Started, and not leaving: the answer to a readiness probe.
    pub fn is_ready(&self) -> bool {
        let state = self.state();
        state.ready && state.began.is_none()
    }

    pub fn is_leaving(&self) -> bool {
        self.0.leaving.is_cancelled()
    }

    pub fn cause(&self) -> String {
        self.state().report.cause.clone()
    }

    pub fn budgets(&self) -> Budgets {
        self.0.budgets
    }

    /// What is left of the current phase's budget, less the time reserved for later steps.
    pub fn time_left(&self) -> Duration {
        self.state().phase.map_or(Duration::ZERO, |current| current.step_deadline - Instant::now())
    }

    /// Cancelled when the sequence starts: take no new work of your own accord.
    pub fn leaving(&self) -> CancellationToken {
        self.0.leaving.child_token()
    }

    /// Cancelled when `drain` starts: close listeners and idle connections.
    pub fn draining(&self) -> CancellationToken {
        self.0.draining.child_token()
    }

    /// Resolves if `drain` overran: give up the request, and tell its caller.
    pub async fn cancelled(&self) {
        self.0.cancelling.cancelled().await;
    }

    /// Cancelled if `cancel` overran too: drop the connection.
    pub fn dropping(&self) -> CancellationToken {
        self.0.dropping.child_token()
    }

    /// What `drain` waits for. Run listeners and connections on it.
    pub fn serving(&self) -> &TaskTracker {
        &self.0.serving
    }

    /// Resolves when a stream or WebSocket should end: at a random moment of `propagation`, so that
    /// clients do not all reconnect at once.
    pub async fn time_to_go(&self) {
        self.0.leaving.cancelled().await;
        let spent = self.state().began.map_or(Duration::ZERO, |began| began.elapsed());
        let window = self.0.budgets.of(Phase::Propagation).saturating_sub(spent);
        let moment = tokio::time::sleep(window.mul_f64(fastrand::f64()));
        self.0.draining.run_until_cancelled(moment).await;
    }

    /// `if_first` runs only for the cause that starts the sequence.
    fn begin(&self, cause: &str, if_first: impl FnOnce(&mut State)) {
        {
            let mut state = self.state();
            if state.began.is_some() {
                return;
            }
            state.began = Some(Instant::now());
            state.report.cause = cause.to_owned();
            if_first(&mut state);
        }
        self.0.changed.notify_all();
        tracing::info!(cause, "shutdown started");
        self.0.leaving.cancel();
    }

    /// Starts the sequence if need be, and makes it end in exit code 1.
    fn fail(&self, cause: &str, error: String) {
        let mut state = self.state();
        state.failed = true;
        state.report.errors.push(error.clone());
        drop(state);
        self.request(cause);
        tracing::error!(error, "{cause}");
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
