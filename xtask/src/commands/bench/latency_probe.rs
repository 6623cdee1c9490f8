//! Measures the delivery latency of healthy keys, by placing orders at a steady rate.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use futures_util::future::try_join_all;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::quantile;
use crate::local::{self, Service};
use crate::wire::{self, Connection};

const CLIENT_COUNT: u32 = 10;
const ORDER_COUNT: u32 = 2000;
/// 200 orders a second.
const ORDER_INTERVAL: Duration = Duration::from_millis(5);
const MARKER_TIMEOUT: Duration = Duration::from_mins(3);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(30);

/// In milliseconds. An event that is not delivered has an infinite latency.
pub struct Latency {
    pub p50: f64,
    pub p99: f64,
}

/// The receiving end of a `LatencyProbe`.
#[derive(Clone)]
pub struct DeliveryRecorder(mpsc::UnboundedSender<(String, f64)>);

impl DeliveryRecorder {
    /// Records the time since an `order.placed` event's insert, which just precedes its commit.
    pub fn record_event(&self, event: &Value) {
        if event["type"] == "order.placed"
            && let Some(key) = event["subject"].as_str()
            && let Ok(inserted_at) = serde_json::from_value::<DateTime<Utc>>(event["time"].clone())
        {
            let latency = SystemTime::from(inserted_at).elapsed().unwrap_or_default();
            _ = self.0.send((key.to_owned(), latency.as_secs_f64() * 1e3));
        }
    }
}

pub struct LatencyProbe {
    /// Each delivery's key, and its latency in milliseconds.
    deliveries: mpsc::UnboundedReceiver<(String, f64)>,
    request: String,
}

impl LatencyProbe {
    pub fn new() -> (Self, DeliveryRecorder) {
        let (sender, deliveries) = mpsc::unbounded_channel();
        let request = wire::sample_request(&local::token("latency"));
        (Self { deliveries, request }, DeliveryRecorder(sender))
    }

    /// Places one order and returns its event's latency, or `None` after `MARKER_TIMEOUT`.
    pub async fn wait_for_marker(&mut self, service: &Service) -> Result<Option<f64>> {
        let marker_key = self.place_order(&mut Connection::open(service.addr).await?).await?;
        let delivery = async {
            loop {
                let (key, latency) = self.deliveries.recv().await?;
                if key == marker_key {
                    return Some(latency);
                }
            }
        };
        Ok(timeout(MARKER_TIMEOUT, delivery).await.ok().flatten())
    }

    pub async fn measure_latency(&mut self, service: &Service) -> Result<Latency> {
        let started = Instant::now();
        let clients = (0..CLIENT_COUNT).map(|index| self.run_client(service, index, started));
        let keys = try_join_all(clients).await?;
        let mut pending_keys: HashSet<_> = keys.into_iter().flatten().collect();
        let mut latencies = Vec::new();
        let deadline = Instant::now() + DELIVERY_TIMEOUT;
        while !pending_keys.is_empty()
            && let Ok(Some((key, latency))) = timeout_at(deadline, self.deliveries.recv()).await
        {
            if pending_keys.remove(&key) {
                latencies.push(latency);
            }
        }
        latencies.resize(ORDER_COUNT as usize, f64::INFINITY);
        Ok(Latency { p50: quantile(latencies.clone(), 0.5), p99: quantile(latencies, 0.99) })
    }

    /// Places every `CLIENT_COUNT`th order of the schedule, and returns their ids.
    async fn run_client(
        &self,
        service: &Service,
        client_index: u32,
        started: Instant,
    ) -> Result<Vec<String>> {
        let mut connection = Connection::open(service.addr).await?;
        let mut keys = Vec::new();
        for order_index in (client_index..ORDER_COUNT).step_by(CLIENT_COUNT as usize) {
            // Without jitter, the orders could synchronize with the relay's poll interval.
            let jitter = ORDER_INTERVAL.mul_f64(fastrand::f64());
            sleep_until(started + ORDER_INTERVAL * order_index + jitter).await;
            keys.push(self.place_order(&mut connection).await?);
        }
        Ok(keys)
    }

    async fn place_order(&self, connection: &mut Connection) -> Result<String> {
        let response = connection.call(&self.request).await?;
        ensure!(response.status == 201, "placing an order returned {}", response.status);
        Ok(serde_json::from_value(response.json()["id"].take())?)
    }
}
