//! One database and one broker, shared by the released binary and the current one.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sqlx::PgPool;
use tokio::sync::MutexGuard;
use xtask::local::{Launch, Postgres, Service, token};
use xtask::{wait_for, wire};

use super::release::build_released_binary;
use crate::workshop::take_turn;

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct TestEnvironment {
    /// Release 0.1.0.
    pub released: Launch,
    pub current: Launch,
    pub pool: PgPool,
    _postgres: Postgres,
    /// Keeps the other template tests from replacing the current binary.
    _turn: MutexGuard<'static, ()>,
}

impl TestEnvironment {
    /// The database starts empty, so its schema is that of whichever binary migrates it.
    pub async fn new(broker_url: &str) -> Result<Self> {
        let turn = take_turn().await;
        let released_binary = build_released_binary()?;
        let postgres = Postgres::temporary(&["fsync=off"]).await?;
        let database_url = postgres.url("postgres");
        let released = Launch::new(released_binary, &database_url, broker_url)
            .with("APP_SHUTDOWN__PROPAGATION", "100ms");
        let current =
            Launch { program: env!("CARGO_BIN_EXE_order-service").into(), ..released.clone() };
        let pool = PgPool::connect(&database_url).await?;
        Ok(Self { released, current, pool, _postgres: postgres, _turn: turn })
    }

    /// Waits until `query`, which selects one `bigint`, returns `expected`.
    pub async fn wait_for_count(&self, query: &'static str, expected: i64) -> Result<()> {
        let mut result = Ok(0);
        let waited = wait_until(query, async || {
            result = sqlx::query_scalar(query).fetch_one(&self.pool).await;
            result.as_ref().is_ok_and(|count| *count == expected)
        })
        .await;
        waited.with_context(|| format!("expected {expected}, got {result:?}"))
    }
}

pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) -> Result<()> {
    wait_for(description, TIMEOUT, async || condition().await.then_some(())).await
}

/// Runs a subcommand, whose `arguments` are split at spaces, and returns its stdout.
pub fn run_command(launch: &Launch, arguments: &str) -> Result<String> {
    let output = launch.command().args(arguments.split(' ')).output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{arguments}` failed ({}): {stderr}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Returns the rows that `outbox list` or `inbox list` prints. `command` is `outbox` or `inbox`.
pub fn list_parked(launch: &Launch, command: &str) -> Result<Vec<Value>> {
    let lines = run_command(launch, &format!("{command} list"))?;
    lines.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

pub fn get_id(object: &Value) -> Result<&str> {
    object["id"].as_str().with_context(|| format!("no `id` in {object}"))
}

pub async fn stop_gracefully(service: Service) -> Result<()> {
    let exit = service.stop().await?;
    ensure!(exit.code == Some(0), "expected exit code 0, got {exit:?}");
    Ok(())
}

/// Enqueues `order.placed`, whose data includes `sku`. Returns the order's id, the event's key.
pub async fn place_order(service: &Service, sku: &str) -> Result<String> {
    let order = json!({"currency": "EUR", "items": [{"sku": sku, "quantity": 1, "unit_price": 1}]});
    Ok(get_id(&send_post(service, "/v1/orders", &order.to_string()).await?)?.to_owned())
}

/// Enqueues `order.cancelled`.
pub async fn cancel_order(service: &Service, order_id: &str) -> Result<()> {
    send_post(service, &format!("/v1/orders/{order_id}/cancel"), "").await.map(drop)
}

async fn send_post(service: &Service, path: &str, body: &str) -> Result<Value> {
    let authorization = format!("Authorization: Bearer {}", token("alice"));
    let headers = [&authorization, "Content-Type: application/json"];
    let request = wire::request(&format!("POST {path}"), &headers, body);
    let response = wire::call(service.addr, &request).await?;
    ensure!(matches!(response.status, 200 | 201), "POST {path} returned {}", response.status);
    Ok(response.json())
}
