//! The phases, in order.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{
    CurrentPhase, Outcome, Phase, PhaseReport, Shutdown, ShutdownReport, State, StepReport,
    catch_panic,
};

impl Shutdown {
    /// Starts the service, waits for a cause, and stops whatever was started by then.
    ///
    /// ```text
    ///  cause                                                                          SIGKILL
    ///    │ propagation │     drain     │ cancel │  workers  │ release │ telemetry │ report │
    ///    │             │               │        │           │         │           │
    ///    │ not ready,  │ listeners     │ 503s,  │ tasks,    │ steps   │ steps     │ store,
    ///    │ still       │ close,        │ then   │ then      │         │           │ write,
    ///    │ serving     │ requests end  │ drops  │ steps     │         │           │ log
    /// ```
    ///
    /// Each phase but the first ends as soon as its work does, and `workers` also gets the time that
    /// `drain` did not use. No phase or step is skipped because an earlier one failed or overran.
    pub(super) async fn live(
        &self,
        start: impl Future<Output = anyhow::Result<()>>,
    ) -> ShutdownReport {
        match self.0.leaving.run_until_cancelled(catch_panic(start)).await {
            Some(Ok(())) => self.state().ready = true,
            Some(Err(error)) => self.fail("start-up failed", format!("{error:#}")),
            None => {}
        }
        self.0.leaving.cancelled().await;

        self.phase(Phase::Propagation, Duration::ZERO, Self::propagate).await;
        let drain_deadline = Instant::now() + self.0.budgets.of(Phase::Drain);
        self.phase(Phase::Drain, Duration::ZERO, Self::drain).await;
        let unused_drain_time = drain_deadline - Instant::now();
        self.phase(Phase::Cancel, Duration::ZERO, Self::cancel).await;
        self.phase(Phase::Workers, unused_drain_time, Self::stop_workers).await;
        self.0.releasing.cancel();
        self.phase(Phase::Release, Duration::ZERO, Self::run_steps).await;
        self.phase(Phase::Telemetry, Duration::ZERO, Self::run_steps).await;
        self.store_report().await
    }

    async fn phase(
        &self,
        phase: Phase,
        extra_time: Duration,
        work: impl AsyncFnOnce(&Self, CurrentPhase) -> Outcome,
    ) {
        let budgets = self.0.budgets;
        let budget = budgets.of(phase) + extra_time;
        let started = Instant::now();
        let last_moment = self.state().began.unwrap_or(started) + budgets.total - budgets.headroom;
        let deadline = last_moment.min(started + budget);
        let current = CurrentPhase { phase, started, deadline, step_deadline: deadline };
        self.state().phase = Some(current);
        let budget_seconds = seconds(budget);
        tracing::info!(phase = phase.name(), budget_seconds, "shutdown phase");
        let outcome = work(self, current).await;
        self.state().end_phase(outcome);
    }

    async fn propagate(&self, current: CurrentPhase) -> Outcome {
        // No balancer sends to a process that was never ready.
        let needed = {
            let state = self.state();
            state.ready && !state.skip_propagation
        };
        if !needed {
            return Outcome::Skipped;
        }
        sleep_until(current.deadline).await;
        Outcome::Completed
    }

    async fn drain(&self, current: CurrentPhase) -> Outcome {
        self.0.serving.close();
        self.0.draining.cancel();
        if timeout_at(current.deadline, self.0.serving.wait()).await.is_ok() {
            return Outcome::Completed;
        }
        let requests = self.state().abandon_requests();
        self.overran(current, format!("abandoned {requests}"))
    }

    async fn cancel(&self, current: CurrentPhase) -> Outcome {
        if !self.state().running.closed_to_requests {
            return Outcome::Skipped;
        }
        self.0.cancelling.cancel();
        if timeout_at(current.deadline, self.0.serving.wait()).await.is_ok() {
            return Outcome::Completed;
        }
        self.0.dropping.cancel();
        self.overran(current, "dropped the connections".to_owned())
    }

    async fn stop_workers(&self, current: CurrentPhase) -> Outcome {
        self.0.tasks.close();
        let deadline = self.reserve_time_for_steps(current);
        while timeout_at(deadline, self.0.tasks.wait()).await.is_ok() {
            // Under the lock, so that no task is admitted between the wait and the refusal.
            let closed = {
                let running = &mut self.state().running;
                running.closed_to_tasks = running.tasks.is_empty();
                running.closed_to_tasks
            };
            if closed {
                return self.run_steps(current).await;
            }
        }
        let tasks = self.state().abandon_tasks();
        // Drops the tasks now, since the steps may need their locks and connections.
        self.0.releasing.cancel();
        let outcome = self.overran(current, format!("abandoned {tasks}"));
        self.run_steps(current).await;
        outcome
    }

    async fn run_steps(&self, current: CurrentPhase) -> Outcome {
        let mut phase_outcome = Outcome::Completed;
        while let Some((name, step)) = self.pop_step(current.phase) {
            let (started, deadline) = (Instant::now(), self.reserve_time_for_steps(current));
            let outcome = match timeout_at(deadline, catch_panic(step)).await {
                Ok(Ok(())) => Outcome::Completed,
                Ok(Err(error)) => {
                    self.add_error(format!("{name}: {error:#}"));
                    Outcome::Failed
                }
                Err(_) => self.overran(current, format!("gave up on {name}")),
            };
            phase_outcome = phase_outcome.max(outcome);
            let duration_seconds = seconds(started.elapsed());
            let mut state = self.state();
            let step = state.report.steps.last_mut().expect("`pop_step` added it");
            (step.duration_seconds, step.outcome) = (duration_seconds, outcome);
        }
        phase_outcome
    }

    /// Takes the phase's last added step, and lists it as interrupted until it ends.
    fn pop_step(&self, phase: Phase) -> Option<(&'static str, super::Step)> {
        let mut state = self.state();
        let index = state.steps.iter().rposition(|(step_phase, ..)| *step_phase == phase)?;
        let (_, name, step) = state.steps.remove(index);
        let outcome = Outcome::Interrupted;
        state.report.steps.push(StepReport { phase, name, duration_seconds: 0.0, outcome });
        Some((name, step))
    }

    /// Returns the deadline for what runs next in this phase. It leaves each step that has not
    /// started an equal share of half the phase's budget.
    fn reserve_time_for_steps(&self, current: CurrentPhase) -> Instant {
        let state = &mut *self.state();
        let waiting_count = state.steps.iter().filter(|step| step.0 == current.phase).count();
        let started_count = state.report.steps.iter().filter(|s| s.phase == current.phase).count();
        let budget = self.0.budgets.of(current.phase).min(current.deadline - current.started);
        let share = budget / 2 / (waiting_count + started_count).max(1) as u32;
        let step_deadline = current.deadline - share * waiting_count as u32;
        state.phase = Some(CurrentPhase { step_deadline, ..current });
        step_deadline
    }

    async fn store_report(&self) -> ShutdownReport {
        let (mut report, store) = {
            let mut state = self.state();
            (state.conclude(self.0.budgets.total), state.store.take())
        };
        if let Some(store) = store {
            let stored = timeout(self.0.budgets.headroom / 2, catch_panic(store(report.clone())));
            if let Err(error) = stored.await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                report.errors.push(format!("storing the report: {error:#}"));
            }
        }
        report
    }

    fn overran(&self, current: CurrentPhase, consequence: String) -> Outcome {
        // Lost spans are not lost work.
        self.state().failed |= current.phase != Phase::Telemetry;
        self.add_error(format!("{} overran: {consequence}", current.phase.name()));
        Outcome::Overran
    }

    fn add_error(&self, error: String) {
        tracing::warn!(error, "shutdown error");
        self.state().report.errors.push(error);
    }
}

impl State {
    pub(super) fn end_phase(&mut self, outcome: Outcome) {
        if let Some(CurrentPhase { phase, started, deadline, .. }) = self.phase.take() {
            self.report.phases.push(PhaseReport {
                phase,
                duration_seconds: seconds(started.elapsed()),
                budget_seconds: seconds(deadline - started),
                outcome,
            });
        }
    }

    /// Fixes the outcome.
    pub(super) fn conclude(&self, budget: Duration) -> ShutdownReport {
        ShutdownReport {
            graceful: !self.failed,
            exit_code: self.failed.into(),
            duration_seconds: seconds(self.began.map_or(Duration::ZERO, |began| began.elapsed())),
            budget_seconds: seconds(budget),
            ..self.report.clone()
        }
    }
}

fn seconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e6
}
