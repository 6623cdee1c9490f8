//! The part of the shutdown that does not depend on the runtime.
//!
//! One blocked worker can stall every timer and signal stream of a runtime, and dropping a runtime
//! waits for `spawn_blocking` for ever. So the service runs on a thread of its own, signals arrive
//! on another, and the calling thread only keeps the time.

use std::sync::{PoisonError, mpsc};
use std::time::Duration;
use std::{fs, io, thread};

use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use super::{Outcome, Shutdown, ShutdownReport, StepReport};

impl Shutdown {
    /// Runs `start` on a new runtime, and returns when the service has stopped or its time is up.
    /// Return from `main` next: that ends whatever is still stuck.
    pub fn run<F>(&self, start: F) -> io::Result<ShutdownReport>
    where
        F: Future<Output = anyhow::Result<()>> + Send + 'static,
    {
        let signals = Signals::new([SIGTERM, SIGINT, SIGQUIT])?;
        let shutdown = self.clone();
        thread::Builder::new().name("signals".into()).spawn(move || shutdown.receive(signals))?;

        let runtime = tokio::runtime::Runtime::new()?;
        let shutdown = self.clone();
        thread::Builder::new().name("service".into()).spawn(move || {
            let report = runtime.block_on(shutdown.live(start));
            shutdown.state().ended.get_or_insert(report);
            shutdown.0.changed.notify_all();
            std::mem::forget(runtime);
        })?;

        let report = self.keep_time();
        Ok(self.publish(report))
    }

    /// How long each last write, such as a flush of the logs, may hold up the exit.
    pub fn last_write_limit(&self) -> Duration {
        (self.0.budgets.headroom / 12).min(Duration::from_millis(250))
    }

    fn receive(&self, mut signals: Signals) {
        let mut signalled = false;
        for signal in &mut signals {
            let name = signal_name(signal).unwrap_or("signal");
            if signal == SIGQUIT {
                let state = self.state();
                let phase = state.phase.map_or("none", |current| current.phase.name());
                let running = state.running.describe();
                drop(state);
                tracing::info!(phase, running, "status");
            } else if std::mem::replace(&mut signalled, true) {
                self.interrupt(&format!("a second signal, {name}, came"), 128 + signal as u8);
            } else {
                // SIGINT is a person at a terminal, with no balancer to wait for.
                self.begin(name, |state| state.skip_propagation = signal == SIGINT);
            }
        }
    }

    fn keep_time(&self) -> ShutdownReport {
        let changed = &self.0.changed;
        // The last third of the headroom is for the file and the log.
        let limit = self.0.budgets.total - self.0.budgets.headroom / 3;
        let state = changed.wait_while(self.state(), |state| state.began.is_none());
        let state = state.unwrap_or_else(PoisonError::into_inner);
        drop(changed.wait_timeout_while(state, limit, |state| state.ended.is_none()));
        self.interrupt("the runtime was blocked and the grace period ran out", 1)
    }

    /// Ends the sequence where it stands, unless it has ended.
    fn interrupt(&self, reason: &str, exit_code: u8) -> ShutdownReport {
        let mut state = self.state();
        if let Some(report) = &state.ended {
            return report.clone();
        }
        let place = match (state.phase, state.report.phases.is_empty()) {
            (Some(current), _) => current.phase.name(),
            (None, true) => "start-up",
            (None, false) => "the report",
        };
        let error = format!("{reason} in {place}; still running: {}", state.running.describe());
        state.report.errors.insert(0, error);
        state.abandon_requests();
        state.abandon_tasks();
        state.end_phase(Outcome::Interrupted);
        let unstarted_steps = state.steps.iter().rev().map(|&(phase, name, _)| StepReport {
            phase,
            name,
            duration_seconds: 0.0,
            outcome: Outcome::Skipped,
        });
        let unstarted_steps: Vec<_> = unstarted_steps.collect();
        state.report.steps.extend(unstarted_steps);
        let report =
            ShutdownReport { graceful: false, exit_code, ..state.conclude(self.0.budgets.total) };
        state.ended = Some(report.clone());
        self.0.changed.notify_all();
        report
    }

    fn publish(&self, mut report: ShutdownReport) -> ShutdownReport {
        if let Some(path) = self.0.settings.report_path.clone() {
            let json = report.to_json();
            let written = within(self.last_write_limit(), move || fs::write(path, json));
            if let Err(error) = written.unwrap_or(Err(io::ErrorKind::TimedOut.into())) {
                report.errors.push(format!("writing the report's file: {error}"));
            }
        }
        let logged = report.clone();
        within(self.last_write_limit(), move || logged.log());
        report
    }
}

/// Waits at most `limit` for a call that may block, such as a write to a full pipe.
pub fn within<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (done, result) = mpsc::channel();
    thread::Builder::new().spawn(move || done.send(call())).ok()?;
    result.recv_timeout(limit).ok()
}
