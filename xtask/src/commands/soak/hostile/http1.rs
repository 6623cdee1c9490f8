//! The hostile HTTP/1 clients. Each function runs one connection.

use std::time::Duration;

use anyhow::Result;
use tokio::io::AsyncReadExt;
use tokio::time::{sleep_until, timeout};

use super::client::{Client, CountedConnection};
use crate::commands::soak::fixture::{PAGE_13_KB, parse_order_id};
use crate::wire;

const PIPELINE_DEPTH: usize = 16;
/// The default of `APP_HTTP__MAX_BODY_BYTES`.
const BODY_BYTES: usize = 128 * 1024;
const SLOW_BYTE_COUNT: usize = 8;
/// `SLOW_BYTE_COUNT` intervals fit in the default `APP_HTTP__BODY_TIMEOUT`.
const SLOW_BYTE_INTERVAL: Duration = Duration::from_millis(500);
const UNFINISHED_HEAD_BYTES: usize = 30 * 1024;
/// One in this many anonymous connections has an unfinished head.
const UNFINISHED_HEAD_PERIOD: usize = 5;
const BURST_INTERVAL: Duration = Duration::from_secs(4);

pub async fn stall_responses(client: &Client) -> Result<()> {
    let greedy = &client.fixture.greedy;
    let (limit, request_count) =
        if client.index.is_multiple_of(2) { (100, 1) } else { (10, PIPELINE_DEPTH) };
    let path = format!("/v1/orders?limit={limit}&cursor={}", greedy.order_id);
    let requests = greedy.build_request("GET", &path, "").repeat(request_count);
    let mut connection = client.connect().await?;
    connection.send(requests, request_count).await?;
    // A server ignores empty lines before a request.
    connection.probe_until_closed(b"\r\n").await
}

pub async fn send_incomplete_body(client: &Client) -> Result<()> {
    let request = wire::request("GET /openapi.json", &[], &" ".repeat(BODY_BYTES));
    let mut connection = client.connect().await?;
    connection.send(&request[..request.len() - 1], 1).await?;
    connection.read_response().await?;
    discard_until_closed(connection).await
}

pub async fn send_slow_body(client: &Client) -> Result<()> {
    let order = &client.fixture.order_body;
    let body = order.clone() + &" ".repeat(BODY_BYTES - order.len());
    let request = client.fixture.greedy.build_request("POST", "/v1/orders", &body);
    let mut connection = client.connect().await?;
    connection.send(&request[..request.len() - SLOW_BYTE_COUNT], 1).await?;
    for _ in 0..SLOW_BYTE_COUNT {
        let has_response = timeout(SLOW_BYTE_INTERVAL, connection.inner.stream.readable()).await;
        if has_response.is_ok() {
            break;
        }
        connection.send(" ", 0).await?;
    }
    connection.read_response().await.map(drop)
}

pub async fn hold_connection(client: &Client) -> Result<()> {
    let mut connection = client.connect().await?;
    if client.index.is_multiple_of(UNFINISHED_HEAD_PERIOD) {
        let padding = "x".repeat(UNFINISHED_HEAD_BYTES);
        connection
            .send(format!("GET / HTTP/1.1\r\nHost: service\r\nPadding: {padding}"), 1)
            .await?;
    } else {
        connection.send(wire::request("GET /openapi.json", &[], ""), 1).await?;
        connection.read_response().await?;
    }
    discard_until_closed(connection).await
}

/// All connections of the load send at the same multiples of `BURST_INTERVAL`.
pub async fn send_request_bursts(client: &Client) -> Result<()> {
    let greedy = &client.fixture.greedy;
    let mut order_id = greedy.order_id.clone();
    let mut connection = client.connect().await?;
    loop {
        let burst_index = client.started.elapsed().div_duration_f64(BURST_INTERVAL) as u32 + 1;
        let request = match (client.index + burst_index as usize) % 3 {
            0 => greedy.build_request("GET", PAGE_13_KB, ""),
            1 => greedy.build_request("POST", "/v1/orders", &client.fixture.order_body),
            _ => greedy.build_request("POST", &format!("/v1/orders/{order_id}/cancel"), ""),
        };
        sleep_until(client.started + BURST_INTERVAL * burst_index).await;
        connection.send(request, 1).await?;
        let response = connection.read_response().await?;
        if response.closes() {
            return Ok(());
        }
        if response.status == 201 {
            order_id = parse_order_id(&response.body)?;
        }
    }
}

pub async fn hold_event_stream(client: &Client) -> Result<()> {
    let greedy = &client.fixture.greedy;
    let path = format!("/v1/orders/{}/events", greedy.order_id);
    let mut connection = client.connect().await?;
    connection.send(greedy.build_request("GET", &path, ""), 1).await?;
    if connection.read_response().await?.status != 200 {
        return Ok(());
    }
    discard_until_closed(connection).await
}

async fn discard_until_closed(mut connection: CountedConnection<'_>) -> Result<()> {
    let mut buffer = [0; 512];
    while connection.inner.stream.read(&mut buffer).await? > 0 {}
    Ok(())
}
