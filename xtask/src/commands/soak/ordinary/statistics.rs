//! The ordinary caller's latencies, and its failures by request kind and cause.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

#[derive(Default)]
pub struct Statistics {
    /// Of the successful requests.
    latencies: Vec<Duration>,
    /// For each group, when each failed request was sent, from the start of the soak.
    failures: BTreeMap<String, Vec<Duration>>,
}

impl Statistics {
    pub fn record_success(&mut self, latency: Duration) {
        self.latencies.push(latency);
    }

    pub fn record_failure(&mut self, group: String, elapsed: Duration) {
        self.failures.entry(group).or_default().push(elapsed);
    }

    pub fn count_failures(&self) -> usize {
        self.failures.values().map(Vec::len).sum()
    }

    pub fn format_counts(&self) -> String {
        let failure_count = self.count_failures();
        format!("{failure_count} of {} failed", failure_count + self.latencies.len())
    }
}

impl fmt::Display for Statistics {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut latencies = self.latencies.clone();
        latencies.sort_unstable();
        let [p50, p99, maximum] = [50, 99, 100].map(|percentile| {
            let index = latencies.len().saturating_sub(1) * percentile / 100;
            latencies.get(index).copied().unwrap_or_default()
        });
        let counts = self.format_counts();
        writeln!(
            formatter,
            "ordinary caller: {counts}; p50 {p50:.1?}, p99 {p99:.1?}, maximum {maximum:.1?}"
        )?;
        for (group, times) in &self.failures {
            let first_seconds = times.iter().min().map_or(0.0, Duration::as_secs_f64);
            writeln!(formatter, "{:>7}, first at {first_seconds:5.1} s  {group}", times.len())?;
        }
        Ok(())
    }
}
