//! Named work: what the sequence tells, waits for and counts.
//!
//! | Start it with | For | At shutdown |
//! |---|---|---|
//! | `spawn`, `admit_task` | a piece of work that ends by itself | awaited in `workers` |
//! | `worker`, `periodic` | a loop that must finish what it has in hand | told, then awaited |
//! | `background`, `housekeeping` | a loop with nothing to lose | never awaited |
#![expect(clippy::disallowed_methods, reason = "this is where tasks get their supervision")]

use std::collections::BTreeMap;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anyhow::anyhow;
use futures_util::FutureExt;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::Instrument;

use super::{Shutdown, State};

const MAX_LISTED_NAMES: usize = 8;

/// Proof that a request or task is running. The sequence waits until it is dropped.
#[must_use]
pub struct Work {
    shutdown: Shutdown,
    id: u64,
    _awaited: TaskTrackerToken,
}

impl Work {
    /// Counts a request as abandoned, unless the sequence has already counted it.
    pub fn abandon(&self, reason: &str) {
        let mut state = self.shutdown.state();
        let Some(name) = state.running.requests.remove(&self.id) else { return };
        state.failed = true;
        state.report.requests_abandoned += 1;
        if state.report.requests_abandoned <= MAX_LISTED_NAMES {
            state.report.errors.push(format!("abandoned {name}: {reason}"));
        }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        let running = &mut self.shutdown.state().running;
        running.requests.remove(&self.id);
        running.tasks.remove(&self.id);
    }
}

/// `workers` is over, so nothing would wait for a new task.
#[derive(Debug)]
pub struct TooLate;

impl fmt::Display for TooLate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("too late to start a task: the service is shutting down")
    }
}

impl std::error::Error for TooLate {}

#[derive(Default)]
pub(super) struct Registry {
    last_id: u64,
    pub requests: BTreeMap<u64, String>,
    pub tasks: BTreeMap<u64, String>,
    pub closed_to_requests: bool,
    pub closed_to_tasks: bool,
}

impl Registry {
    pub fn describe(&self) -> String {
        summarize(self.tasks.values().chain(self.requests.values()))
    }
}

impl State {
    /// Counts the requests in flight, and any that follow, as abandoned. Returns their names.
    pub(super) fn abandon_requests(&mut self) -> String {
        let requests = std::mem::take(&mut self.running.requests);
        self.running.closed_to_requests = true;
        self.report.requests_abandoned += requests.len();
        summarize(requests.values())
    }

    /// Counts the running tasks as abandoned, and refuses new ones. Returns their names.
    pub(super) fn abandon_tasks(&mut self) -> String {
        let tasks = std::mem::take(&mut self.running.tasks);
        self.running.closed_to_tasks = true;
        self.report.tasks_abandoned += tasks.len();
        summarize(tasks.values())
    }
}

fn summarize<'a>(mut names: impl Iterator<Item = &'a String>) -> String {
    let first: Vec<_> = names.by_ref().take(MAX_LISTED_NAMES).map(String::as_str).collect();
    match names.count() {
        0 if first.is_empty() => "nothing".to_owned(),
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

impl Shutdown {
    /// Makes `drain` wait for a request.
    pub fn admit_request(&self, name: String) -> Work {
        let mut state = self.state();
        state.running.last_id += 1;
        let id = state.running.last_id;
        if state.running.closed_to_requests {
            state.report.requests_abandoned += 1;
        } else {
            state.running.requests.insert(id, name);
        }
        Work { shutdown: self.clone(), id, _awaited: self.0.serving.token() }
    }

    /// Makes `workers` wait for a task that something else runs, such as a WebSocket's.
    pub fn admit_task(&self, name: &str) -> Result<Work, TooLate> {
        let mut state = self.state();
        if state.running.closed_to_tasks {
            return Err(TooLate);
        }
        state.running.last_id += 1;
        let id = state.running.last_id;
        state.running.tasks.insert(id, name.to_owned());
        Ok(Work { shutdown: self.clone(), id, _awaited: self.0.tasks.token() })
    }

    /// Runs a task in the current span. If it outlasts `workers`, it is dropped and counted.
    pub fn spawn(
        &self,
        name: &str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), TooLate> {
        let work = self.admit_task(name)?;
        let task = async move {
            work.shutdown.0.releasing.run_until_cancelled(task).await;
            drop(work);
        };
        tokio::spawn(task.in_current_span());
        Ok(())
    }

    /// Runs a component that returns once its token is cancelled, and is awaited in `workers`.
    /// If it ends any sooner, the service shuts down.
    pub fn worker<F>(
        &self,
        name: &'static str,
        component: impl FnOnce(CancellationToken) -> F,
    ) -> Result<(), TooLate>
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        self.spawn(name, self.clone().supervise(name, component(self.leaving())))
    }

    /// Runs `job` now and every `period`, and logs its errors and panics. A run that has started is
    /// awaited in `workers`.
    pub fn periodic<F>(
        &self,
        name: &'static str,
        period: Duration,
        job: impl FnMut() -> F + Send + 'static,
    ) -> Result<(), TooLate>
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        self.worker(name, |leaving| repeat(name, period, leaving, job))
    }

    /// Runs a component for as long as the process. If it ends, the service shuts down.
    pub fn background(
        &self,
        name: &'static str,
        component: impl Future<Output = anyhow::Result<()>> + Send + 'static,
    ) {
        tokio::spawn(self.clone().supervise(name, component));
    }

    /// Runs `job` now and every `period`, for `period` at most, and drops it before `release`.
    pub fn housekeeping<F>(
        &self,
        name: &'static str,
        period: Duration,
        mut job: impl FnMut() -> F + Send + 'static,
    ) where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let releasing = self.0.releasing.clone();
        let job = move || timeout(period, job()).map(|result| result?);
        let runs = repeat(name, period, releasing.clone(), job);
        self.background(name, async move {
            releasing.run_until_cancelled(runs).await.unwrap_or(Ok(()))
        });
    }

    async fn supervise(self, name: &str, component: impl Future<Output = anyhow::Result<()>>) {
        let error = match catch_panic(component).await {
            Ok(()) if self.is_leaving() => return,
            Ok(()) => format!("{name}: returned without being told to"),
            Err(error) => format!("{name}: {error:#}"),
        };
        self.fail(&format!("{name} ended"), error);
    }
}

async fn repeat<F: Future<Output = anyhow::Result<()>>>(
    name: &str,
    period: Duration,
    stop: CancellationToken,
    mut job: impl FnMut() -> F,
) -> anyhow::Result<()> {
    let mut ticks = interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while stop.run_until_cancelled(ticks.tick()).await.is_some() {
        if let Err(error) = catch_panic(async { job().await }).await {
            tracing::warn!(job = name, error = format!("{error:#}"), "periodic job failed");
        }
    }
    Ok(())
}

/// Turns a panic into an error.
pub async fn catch_panic<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    AssertUnwindSafe(future).catch_unwind().await.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Err(anyhow!("panicked: {}", text.or(panic.downcast_ref().copied()).unwrap_or("?")))
    })
}
