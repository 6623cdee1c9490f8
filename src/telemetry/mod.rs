//! Logs, traces and metrics.

pub mod context;
mod logs;
mod traces;

use std::io::{BufWriter, IsTerminal};
use std::time::Duration;

use anyhow::Context;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
pub use traces::Traces;
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{FilterExt, dynamic_filter_fn};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use crate::shutdown::{Phase, Shutdown};

const BUCKETS: [f64; 13] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

/// Past this many lines waiting for stdout, lines are dropped and counted.
const LOG_QUEUE_LINES: usize = 16_384;

pub struct Telemetry {
    pub traces: Traces,
    pub metrics: PrometheusHandle,
    dropped_lines: tracing_appender::non_blocking::ErrorCounter,
}

impl Telemetry {
    /// Installs the process's subscriber and recorder. Call it outside a runtime, which the
    /// exporter's blocking client cannot be built in. Dropping the guard flushes the logs.
    pub fn install() -> anyhow::Result<(Self, WorkerGuard)> {
        // A thread does the writing, so that a full pipe cannot block a request or the exit.
        let (stdout, flush_logs) = NonBlockingBuilder::default()
            .buffered_lines_limit(LOG_QUEUE_LINES)
            .finish(BufWriter::with_capacity(64 * 1024, std::io::stdout()));
        let dropped_lines = stdout.error_counter();
        let logs = match std::io::stdout().is_terminal() {
            true => fmt::layer().with_target(false).with_writer(stdout).boxed(),
            false => logs::JsonLines::new(stdout).boxed(),
        };

        let traces = Traces::from_env()?;
        // Spans do not depend on RUST_LOG: a quiet log must not break traces.
        // With a cached verdict, the warning or span after a library's `log_enabled!` would be lost:
        // that check leaves the layers' filters set until they are next asked.
        let traced = dynamic_filter_fn(|item, _| {
            *item.level() <= if item.is_span() { Level::INFO } else { Level::WARN }
        });
        let spans = tracing_opentelemetry::layer()
            .with_tracer(traces.tracer())
            .with_location(false)
            .with_target(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(traced.with_max_level_hint(Level::INFO));
        // With `RUST_LOG=warn`, a line still has the fields of its spans.
        let info_spans =
            dynamic_filter_fn(|item, _| item.is_span() && *item.level() <= Level::INFO);
        tracing_subscriber::registry()
            .with(logs.with_filter(log_filter()?.or(info_spans.with_max_level_hint(Level::INFO))))
            .with(spans)
            .try_init()?;
        std::panic::set_hook(Box::new(|panic| {
            let backtrace = std::backtrace::Backtrace::capture();
            tracing::error!(error = %panic, %backtrace, "panic");
        }));

        let metrics = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
        Ok((Self { traces, metrics, dropped_lines }, flush_logs))
    }

    /// Keeps the metrics tidy, and has the spans flushed in the last phase.
    pub fn start(&self, shutdown: &Shutdown) {
        let traces = self.traces.clone();
        shutdown.on_stop(Phase::Telemetry, "flushing traces", traces.flush());
        for phase in Phase::ALL {
            metrics::gauge!("app_shutdown_phase_budget_seconds", "phase" => phase.name())
                .set(shutdown.budgets().of(phase));
        }
        let (recorder, dropped) = (self.metrics.clone(), self.dropped_lines.clone());
        shutdown.housekeeping("metrics upkeep", Duration::from_secs(1), move || {
            // Samples pile up until this or a scrape sorts them into buckets.
            recorder.run_upkeep();
            metrics::counter!("log_lines_dropped_total").absolute(dropped.dropped_lines() as u64);
            async { Ok(()) }
        });
    }
}

pub fn log_filter() -> anyhow::Result<EnvFilter> {
    let asked = std::env::var("RUST_LOG").ok().filter(|asked| !asked.trim().is_empty());
    let asked = asked.as_deref().unwrap_or("info,sqlx=warn,opentelemetry=warn").trim();
    // The report is always logged. sqlx's URL parser would log passwords that it does not know.
    EnvFilter::try_new(format!("{asked},shutdown_report=info,sqlx_postgres::options=off"))
        .context("RUST_LOG must read like `info` or `info,sqlx=debug`")
}
