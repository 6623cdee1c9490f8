//! Clients that place orders and publish their payments, retrying until each is acknowledged.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result};
use async_nats::jetstream;
use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use crate::{NAME, local, sample, wire};

pub static INBOX_TOPIC: LazyLock<String> = LazyLock::new(|| format!("{NAME}-inbox"));
pub const PAYMENTS_PER_ORDER: usize = 9;
/// One `order.placed`, and one `order.paid` for each payment.
pub const EVENTS_PER_ORDER: usize = 1 + PAYMENTS_PER_ORDER;
const PAYMENT_SOURCE: &str = "/payments";
const CLIENT_COUNT: usize = 8;
/// Spreads a fault's orders over a few hundred milliseconds, so that they overlap the fault.
const PAYMENT_INTERVAL: Duration = Duration::from_millis(4);
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(500);
const ORDER_TIMEOUT: Duration = Duration::from_mins(1);

pub struct Workload {
    /// One permit for each order that is requested and not yet started.
    permits: Arc<Semaphore>,
    completed_orders: mpsc::UnboundedReceiver<Uuid>,
    outstanding_count: usize,
    /// Dropping it stops the clients.
    _clients: JoinSet<()>,
}

impl Workload {
    pub fn start(api_addr: SocketAddr, jetstream: jetstream::Context) -> Self {
        let permits = Arc::new(Semaphore::new(0));
        let next_order_index = Arc::new(AtomicUsize::new(0));
        let (sender, completed_orders) = mpsc::unbounded_channel();
        let mut clients = JoinSet::new();
        for _ in 0..CLIENT_COUNT {
            let permits = permits.clone();
            let next_order_index = next_order_index.clone();
            let sender = sender.clone();
            let jetstream = jetstream.clone();
            clients.spawn(async move {
                while let Ok(permit) = permits.acquire().await {
                    permit.forget();
                    let order_id =
                        place_order(api_addr, next_order_index.fetch_add(1, Relaxed)).await;
                    // The first payment is published twice, besides the duplicates from retries.
                    for payment_index in (0..PAYMENTS_PER_ORDER).chain([0]) {
                        publish_payment(&jetstream, order_id, payment_index).await;
                        sleep(PAYMENT_INTERVAL).await;
                    }
                    _ = sender.send(order_id);
                }
            });
        }
        Self { permits, completed_orders, outstanding_count: 0, _clients: clients }
    }

    pub fn request_orders(&mut self, order_count: usize) {
        self.outstanding_count += order_count;
        self.permits.add_permits(order_count);
    }

    /// Waits for the orders requested since the last call, and returns their ids.
    pub async fn wait_for_orders(&mut self) -> Result<Vec<Uuid>> {
        let mut order_ids = Vec::new();
        while self.outstanding_count > 0 {
            let order_id = timeout(ORDER_TIMEOUT, self.completed_orders.recv()).await;
            order_ids.push(order_id.ok().flatten().with_context(|| {
                format!("none of {} orders completed in {ORDER_TIMEOUT:?}", self.outstanding_count)
            })?);
            self.outstanding_count -= 1;
        }
        Ok(order_ids)
    }
}

async fn place_order(api_addr: SocketAddr, order_index: usize) -> Uuid {
    let authorization = format!("Authorization: Bearer {}", local::token("faults"));
    let idempotency_key = format!("Idempotency-Key: {order_index}");
    let headers = [&authorization, "Content-Type: application/json", &idempotency_key];
    let request = wire::request(&format!("POST {}", sample::PATH), &headers, sample::BODY);
    retry_until_success(|| async {
        wire::call(api_addr, &request).await.ok()?.json()["id"].as_str()?.parse().ok()
    })
    .await
}

pub async fn publish_payment(jetstream: &jetstream::Context, order_id: Uuid, payment_index: usize) {
    let event = json!({"specversion": "1.0", "id": format_payment_id(order_id, payment_index),
        "source": PAYMENT_SOURCE, "type": "payment.succeeded", "subject": order_id});
    let subject = format!("{}.payment.succeeded", *INBOX_TOPIC);
    retry_until_success(|| async {
        jetstream.publish(subject.clone(), event.to_string().into()).await.ok()?.await.ok()
    })
    .await;
}

/// Returns the `inbox.id` under which the service records a payment.
pub fn compute_inbox_id(order_id: Uuid, payment_index: usize) -> Uuid {
    let identity = json!([PAYMENT_SOURCE, format_payment_id(order_id, payment_index)]).to_string();
    Uuid::from_slice(&digest(&SHA256, identity.as_bytes()).as_ref()[..16]).expect("16 bytes")
}

fn format_payment_id(order_id: Uuid, payment_index: usize) -> String {
    format!("{order_id}/{payment_index}")
}

async fn retry_until_success<T, F: Future<Output = Option<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        if let Ok(Some(value)) = timeout(ATTEMPT_TIMEOUT, attempt()).await {
            return value;
        }
        sleep(Duration::from_millis(20)).await;
    }
}
