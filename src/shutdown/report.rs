//! The outcome of a shutdown: one value behind the exit code, the last log line and the file.

use std::process::ExitCode;

use serde::Serialize;

use super::Phase;

/// Kubernetes reads no more of a termination message.
const MAX_JSON_BYTES: usize = 4096;
const MAX_TEXT_CHARS: usize = 400;

#[derive(Clone, Debug, Default, Serialize)]
pub struct ShutdownReport {
    pub graceful: bool,
    pub cause: String,
    pub exit_code: u8,
    pub duration_seconds: f64,
    pub budget_seconds: f64,
    pub requests_abandoned: usize,
    pub tasks_abandoned: usize,
    /// Fetched from the broker and handed back unhandled.
    pub messages_returned: usize,
    /// The whole fleet's backlog, capped; `None` when it could not be counted.
    pub outbox_pending: Option<i64>,
    pub errors: Vec<String>,
    pub phases: Vec<PhaseReport>,
    /// The steps of `Shutdown::on_stop`, in the order in which they ran.
    pub steps: Vec<StepReport>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PhaseReport {
    pub phase: Phase,
    pub duration_seconds: f64,
    pub budget_seconds: f64,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct StepReport {
    pub phase: Phase,
    pub name: &'static str,
    pub duration_seconds: f64,
    pub outcome: Outcome,
}

/// Later variants are more severe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Completed,
    /// A phase that had nothing to do, or a step that an interruption kept from starting.
    Skipped,
    /// It ended in time, and one of its steps added to `errors`.
    Failed,
    Overran,
    /// The watchdog or a second signal ended the process during it.
    Interrupted,
}

impl ShutdownReport {
    /// The report as one JSON object that fits a termination message. If it is too large, it omits
    /// the last steps (`errors` names those that failed), and then the last errors.
    pub fn to_json(&self) -> String {
        let mut report = self.clone();
        for text in report.errors.iter_mut().chain([&mut report.cause]) {
            if let Some((end, _)) = text.char_indices().nth(MAX_TEXT_CHARS) {
                text.replace_range(end.., "…");
            }
        }
        loop {
            let json = serde_json::to_string(&report).expect("plain data serializes");
            if json.len() <= MAX_JSON_BYTES
                || (report.steps.pop().is_none() && report.errors.pop().is_none())
            {
                return json;
            }
        }
    }

    pub(super) fn log(&self) {
        let report = self.to_json();
        if self.graceful {
            tracing::info!(target: "shutdown_report", %report, "shutdown complete");
        } else {
            tracing::error!(target: "shutdown_report", %report, "shutdown complete");
        }
    }
}

impl From<ShutdownReport> for ExitCode {
    fn from(report: ShutdownReport) -> Self {
        report.exit_code.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_report_fits_a_termination_message_and_keeps_its_counts() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (phase, outcome) = (Phase::Release, Outcome::Completed);
        let step = StepReport { phase, name: "cache", duration_seconds: 0.1, outcome };
        for _ in 0..20 {
            let mut text = || ["\u{1}", "é", "\"", "x"][rng.usize(..4)].repeat(rng.usize(..3000));
            let report = ShutdownReport {
                cause: text(),
                errors: (0..20).map(|_| text()).collect(),
                requests_abandoned: 7,
                steps: vec![step; 100],
                ..ShutdownReport::default()
            };
            let json = report.to_json();
            assert!(json.len() <= MAX_JSON_BYTES);
            let parsed: serde_json::Value = serde_json::from_str(&json).unwrap();
            assert_eq!(parsed["requests_abandoned"], 7);
        }
    }
}
