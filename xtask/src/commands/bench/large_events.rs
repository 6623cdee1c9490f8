//! Whether the relay's rate for 1 MB events depends on the size of the backlog.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::sleep;

use super::rig::Trial;
use super::{Figures, quantile};
use crate::NAME;

/// Leaves room for the CloudEvent's attributes under NATS's limit of 1 MiB.
const EVENT_BYTES: usize = 1_000_000;
const SMALL_BACKLOG: usize = 30;
const LARGE_BACKLOG: usize = 1100;
/// A longer drain is measured by the events that it has delivered until then.
const MAX_DRAIN_DURATION: Duration = Duration::from_mins(1);

pub async fn measure_drain_rates(trial: Trial) -> Result<Figures> {
    // Random text, which Postgres cannot compress.
    let text: String = std::iter::repeat_with(fastrand::alphanumeric).take(EVENT_BYTES).collect();
    let _service = trial.launch.start().await?;
    // Excludes start-up: the lease and the connections exist after the first delivery.
    measure_drain_rate(&trial, &text, 1).await?;
    // A small backlog drains in under a second, so a single sample is noisy.
    let mut small_rates = Vec::new();
    for _ in 0..3 {
        small_rates.push(measure_drain_rate(&trial, &text, SMALL_BACKLOG).await?);
    }
    let small_rate = quantile(small_rates, 0.5);
    let large_backlog = trial.scale_count(LARGE_BACKLOG);
    let large_rate = measure_drain_rate(&trial, &text, large_backlog).await?;
    Ok(vec![
        ("events of 1 MB in a backlog", large_backlog as f64),
        ("  drained to NATS, events a second", large_rate),
        ("    from a backlog of 30", small_rate),
        ("    as a share of that rate", large_rate / small_rate),
    ])
}

/// Commits `event_count` events at once, and returns the events a second from that commit on.
async fn measure_drain_rate(trial: &Trial, text: &str, event_count: usize) -> Result<f64> {
    let stream = trial.nats.stream(NAME).await?;
    let initial_count = stream.cached_info().state.messages;
    let mut transaction = trial.db.begin().await?;
    let insert = "INSERT INTO outbox (key, type, data)
        SELECT gen_random_uuid(), 'large', to_json($1::text) FROM generate_series(1, $2)";
    sqlx::query(insert).bind(text).bind(event_count as i64).execute(&mut *transaction).await?;
    // Keeps the insert's disk writes out of the measurement.
    sqlx::raw_sql("CHECKPOINT").execute(&mut *transaction).await?;
    transaction.commit().await?;
    let started = Instant::now();
    loop {
        sleep(Duration::from_millis(5)).await;
        let delivered_count = stream.get_info().await?.state.messages - initial_count;
        if delivered_count >= event_count as u64 || started.elapsed() > MAX_DRAIN_DURATION {
            return Ok(delivered_count as f64 / started.elapsed().as_secs_f64());
        }
    }
}
