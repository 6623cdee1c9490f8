//! A webhook receiver that records every attempt, and fails the events that a test selects.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use axum::http::StatusCode;
use serde_json::Value;
use xtask::local::Receiver;

use super::environment::wait_until;

pub struct Webhook {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    status_by_sku: HashMap<&'static str, StatusCode>,
    attempts: Vec<(Value, StatusCode)>,
}

impl State {
    fn record_attempt(&mut self, event: Value) -> StatusCode {
        let sku = event["data"]["items"][0]["sku"].as_str().unwrap_or_default();
        let status = match self.status_by_sku.get(sku) {
            Some(status) if event["type"] == "order.placed" => *status,
            _ => StatusCode::OK,
        };
        self.attempts.push((event, status));
        status
    }
}

impl Webhook {
    pub async fn start() -> Result<Self> {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let respond = move |event| std::future::ready(shared.lock().unwrap().record_attempt(event));
        Ok(Self { url: Receiver::start(respond).await?.url(), state })
    }

    /// Sets the response to `order.placed` for orders of `sku`. Later events of those orders are
    /// always accepted, so that one which overtakes a failing event is recorded as delivered.
    pub fn set_status(&self, sku: &'static str, status: StatusCode) {
        self.state.lock().unwrap().status_by_sku.insert(sku, status);
    }

    pub fn get_attempts(&self, key: &str) -> Vec<(Value, StatusCode)> {
        let state = self.state.lock().unwrap();
        state.attempts.iter().filter(|(event, _)| event["subject"] == key).cloned().collect()
    }

    /// The accepted events of `key`, in order of first delivery.
    pub fn get_delivered_events(&self, key: &str) -> Vec<Value> {
        let mut events: Vec<Value> = Vec::new();
        for (event, status) in self.get_attempts(key) {
            if status.is_success() && events.iter().all(|earlier| earlier["id"] != event["id"]) {
                events.push(event);
            }
        }
        events
    }

    /// Waits for a second attempt, by which time the relay has recorded the first failure.
    pub async fn wait_for_retry(&self, key: &str) -> Result<()> {
        wait_until(&format!("a retry for key {key}"), async || self.get_attempts(key).len() >= 2)
            .await
    }

    /// Waits until the event types delivered for `key` are exactly `expected_types`, in order.
    pub async fn wait_for_delivery(&self, key: &str, expected_types: &[&str]) -> Result<()> {
        let get_types = || -> Vec<Value> {
            self.get_delivered_events(key).iter().map(|event| event["type"].clone()).collect()
        };
        wait_until(&format!("{expected_types:?} for key {key}"), async || {
            get_types() == expected_types
        })
        .await
        .with_context(|| format!("the webhook accepted {:?}", get_types()))
    }
}
