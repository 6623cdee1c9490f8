//! How much the latency of healthy keys rises when the outbox also holds problematic events.

use std::time::Duration;

use anyhow::{Context, Result};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::sleep;

use super::Figures;
use super::latency_probe::{DeliveryRecorder, Latency, LatencyProbe};
use super::rig::{Trial, order_body};
use crate::local::Receiver;
use crate::{NAME, wait_for};

const SLOW_RESPONSE_DELAY: Duration = Duration::from_millis(200);
/// The delay between the marker event's delivery and the measurement.
const WARM_UP: Duration = Duration::from_secs(3);
const RELAY_BATCH_SIZE: usize = 50_000;
const RELAY_BATCH_TIMEOUT: Duration = Duration::from_mins(5);
/// An SQL expression that gives each event its own key.
const UNIQUE_KEY: &str = "gen_random_uuid()";

#[derive(Clone, Copy, PartialEq)]
pub enum Scenario {
    FailingKeys,
    ParkedKey,
    HeldSnapshot,
    SlowKey,
}

/// Measures one replica's latency before and after setting up `scenario`.
pub async fn measure_latency(trial: Trial, scenario: Scenario) -> Result<Figures> {
    let (label, full_count) = match scenario {
        Scenario::FailingKeys => ("keys for which the webhook returns 500", 10_000),
        Scenario::ParkedKey => ("events behind a parked one", 1_000_000),
        Scenario::HeldSnapshot => ("events relayed to NATS under a held snapshot", 2_000_000),
        Scenario::SlowKey => ("events behind a slow key", 200_000),
    };
    let event_count = trial.scale_count(full_count);
    let (mut probe, recorder) = LatencyProbe::new();
    let broker_url = match scenario {
        Scenario::HeldSnapshot => subscribe_to_orders(&trial, recorder).await?,
        _ => start_receiver(recorder).await?,
    };
    let service = trial.launch.clone().with("APP_BROKER__URL", broker_url).start().await?;
    probe.wait_for_marker(&service).await?.context("no event was delivered before the setup")?;
    sleep(WARM_UP).await;
    let normal = probe.measure_latency(&service).await?;

    // Holds the snapshot of `Scenario::HeldSnapshot` until the measurement has ended.
    let mut snapshot_connection = trial.db.acquire().await?.detach();
    match scenario {
        Scenario::FailingKeys => insert_events(&trial, UNIQUE_KEY, "failing", event_count).await?,
        Scenario::SlowKey => insert_events(&trial, "'slow'", "slow", event_count).await?,
        Scenario::ParkedKey => {
            let insert_parked = "INSERT INTO outbox (key, type, data, parked_at, error)
                VALUES ('parked', 'parked', '{}', now(), 'parked by the benchmark')";
            trial.execute(insert_parked).await?;
            insert_events(&trial, "'parked'", "blocked", event_count).await?;
        }
        Scenario::HeldSnapshot => {
            let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM outbox";
            sqlx::raw_sql(begin).execute(&mut snapshot_connection).await?;
            relay_events(&trial, event_count).await?;
        }
    }
    trial.execute("CHECKPOINT").await?;
    let marker_latency = probe.wait_for_marker(&service).await?;
    let mut loaded = Latency { p50: f64::INFINITY, p99: f64::INFINITY };
    if marker_latency.is_some() {
        sleep(WARM_UP).await;
        loaded = probe.measure_latency(&service).await?;
    }
    Ok(vec![
        (label, event_count as f64),
        ("  first healthy event after the setup, ms", marker_latency.unwrap_or(f64::INFINITY)),
        ("  healthy keys' p50 latency, ms", loaded.p50),
        ("    normal, ms", normal.p50),
        ("    as a multiple of normal", loaded.p50 / normal.p50),
        ("  healthy keys' p99 latency, ms", loaded.p99),
        ("    normal, ms", normal.p99),
        ("    as a multiple of normal", loaded.p99 / normal.p99),
    ])
}

/// Starts a webhook receiver whose response depends on the event's type, and returns its URL.
async fn start_receiver(recorder: DeliveryRecorder) -> Result<String> {
    let receiver = Receiver::start(move |event: Value| {
        recorder.record_event(&event);
        async move {
            match event["type"].as_str() {
                Some("failing") => return StatusCode::INTERNAL_SERVER_ERROR,
                Some("slow") => sleep(SLOW_RESPONSE_DELAY).await,
                _ => {}
            }
            StatusCode::NO_CONTENT
        }
    });
    Ok(receiver.await?.url())
}

/// Records the orders' events as NATS receives them, and returns the server's URL.
async fn subscribe_to_orders(trial: &Trial, recorder: DeliveryRecorder) -> Result<String> {
    // With reconnects limited, the subscription and its task end with the trial's server.
    let options = async_nats::ConnectOptions::new().max_reconnects(1);
    let client = options.connect(trial.nats.url()).await?;
    let mut messages = client.subscribe(format!("{NAME}.order.placed")).await?;
    client.flush().await?;
    tokio::spawn(async move {
        while let Some(message) = messages.next().await {
            recorder.record_event(&serde_json::from_slice(&message.payload).unwrap_or_default());
        }
    });
    Ok(trial.nats.url())
}

async fn insert_events(trial: &Trial, key_sql: &str, event_type: &str, count: usize) -> Result<()> {
    let data = order_body(1);
    let insert = format!(
        "INSERT INTO outbox (key, type, data)
         SELECT {key_sql}, '{event_type}', '{data}' FROM generate_series(1, {count})"
    );
    trial.execute(&insert).await
}

/// Inserts `event_count` events in batches, and waits until the stream has stored each batch.
async fn relay_events(trial: &Trial, event_count: usize) -> Result<()> {
    let stream = trial.nats.stream(NAME).await?;
    let mut expected_count = stream.cached_info().state.messages;
    for offset in (0..event_count).step_by(RELAY_BATCH_SIZE) {
        let batch_size = RELAY_BATCH_SIZE.min(event_count - offset);
        insert_events(trial, UNIQUE_KEY, "filler", batch_size).await?;
        expected_count += batch_size as u64;
        let condition = format!("{expected_count} messages in the stream");
        wait_for(&condition, RELAY_BATCH_TIMEOUT, async || {
            (stream.get_info().await.ok()?.state.messages >= expected_count).then_some(())
        })
        .await?;
    }
    Ok(())
}
