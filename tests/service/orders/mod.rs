//! The example domain.

mod api;
mod database;
#[cfg(any(feature = "nats", feature = "kafka"))]
mod payments;
mod races;

use crate::harness::*;

async fn call(service: &Service, customer: &str, target: &str) -> Result<Response> {
    wire::call(service.addr, &request_as(customer, target, &[], "")).await
}

fn place_request(customer: &str, key: &str, body: &str) -> String {
    request_as(customer, "POST /v1/orders", &[&format!("Idempotency-Key: {key}")], body)
}

/// Places an order for alice, and returns its id.
async fn place(service: &Service) -> Result<String> {
    Ok(send_sample(service).await?.json()["id"].as_str().unwrap().to_owned())
}
