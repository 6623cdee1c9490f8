//! Samples the service's memory and metrics, and keeps the last values in case it is killed.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::local::Service;
use crate::wire;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
const SCRAPE_INTERVAL: Duration = Duration::from_secs(5);
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Monitor<'a> {
    service: &'a Service,
    pub peak_rss_mib: f64,
    /// The body of the last successful scrape.
    metrics: String,
}

impl<'a> Monitor<'a> {
    pub fn new(service: &'a Service) -> Self {
        Self { service, peak_rss_mib: 0.0, metrics: String::new() }
    }

    pub fn is_service_running(&self) -> bool {
        self.service.memory("VmRSS").is_ok()
    }

    /// Samples memory and metrics. Returns early if the service exits.
    pub async fn sample_for(&mut self, duration: Duration) {
        let deadline = Instant::now() + duration;
        while Instant::now() < deadline && self.is_service_running() {
            self.sample_memory_for(SCRAPE_INTERVAL.min(deadline - Instant::now())).await;
            self.scrape_metrics().await;
        }
    }

    /// Returns early if the service exits. `VmHWM` disappears with the process, so it is polled.
    pub async fn sample_memory_for(&mut self, duration: Duration) {
        let started = Instant::now();
        while let Ok(peak_rss_mib) = self.service.memory("VmHWM") {
            self.peak_rss_mib = self.peak_rss_mib.max(peak_rss_mib);
            if started.elapsed() >= duration {
                return;
            }
            sleep(SAMPLE_INTERVAL).await;
        }
    }

    async fn scrape_metrics(&mut self) {
        let request = wire::request("GET /metrics", &[], "");
        match timeout(SCRAPE_TIMEOUT, wire::call(self.service.admin, &request)).await {
            Ok(Ok(response)) => self.metrics = String::from_utf8_lossy(&response.body).into(),
            Ok(Err(error)) => println!("scraping /metrics failed: {error:#}"),
            Err(_) => println!("scraping /metrics timed out after {SCRAPE_TIMEOUT:?}"),
        }
    }

    pub fn format_progress(&self) -> String {
        let Ok(rss_mib) = self.service.memory("VmRSS") else {
            return "the service has exited".to_owned();
        };
        let connection_count =
            self.metrics.lines().find_map(|line| line.strip_prefix("http_server_connections "));
        format!(
            "RSS {rss_mib:3.0} MiB (peak {:3.0})  {:>5} connections",
            self.peak_rss_mib,
            connection_count.unwrap_or("?"),
        )
    }

    pub fn format_refusals(&self) -> String {
        let prefixes = ["http_server_refused_total", "http_server_evicted"];
        let mut lines: Vec<_> = self.metrics.lines().collect();
        lines.retain(|line| prefixes.iter().any(|prefix| line.starts_with(prefix)));
        lines.sort_unstable();
        if lines.is_empty() {
            return "No scrape showed a refusal or an eviction.\n".to_owned();
        }
        lines.join("\n") + "\n"
    }
}
