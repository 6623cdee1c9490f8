//! Whether writes and the relay keep working while list requests saturate the pool of a distant
//! Postgres.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::{interval, timeout};

use super::Figures;
use super::rig::{Rig, Side, Trial, order_body};
use crate::local::{self, Proxy};
use crate::wire;

const ROUND_TRIP: Duration = Duration::from_millis(30);
const LOAD_SECONDS: usize = 20;
const LISTS_PER_SECOND: usize = 250;
const PLACEMENTS_PER_SECOND: usize = 20;
const CANCELS_PER_SECOND: usize = 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn measure_failures(rig: &Rig, trial: Trial) -> Result<Figures> {
    let label = "Postgres 30 ms away, one token: lists failed, %";
    let mut figures = run_scenario(rig, trial, label, "'shared'").await?;
    let label = "The same, a token per request: lists failed, %";
    figures.extend(run_scenario(rig, rig.trial(Side::Ours).await?, label, "id::text").await?);
    Ok(figures)
}

/// Stores one order for each request, which is sent with the token of that order's customer.
/// `customer_sql` is the expression that assigns the customers.
async fn run_scenario(
    rig: &Rig,
    trial: Trial,
    label: &'static str,
    customer_sql: &str,
) -> Result<Figures> {
    let request_rate = LISTS_PER_SECOND + PLACEMENTS_PER_SECOND + CANCELS_PER_SECOND;
    trial.seed_orders(request_rate * LOAD_SECONDS).await?;
    trial.execute(&format!("UPDATE orders SET customer_id = {customer_sql}")).await?;
    trial.execute("VACUUM ANALYZE").await?;
    let select = sqlx::query_as::<_, (String, String)>("SELECT id::text, customer_id FROM orders");
    let mut orders = select.fetch_all(&trial.db).await?.into_iter();
    let mut build_requests = |rate: usize, target: &str, body: &str| -> Vec<String> {
        let build_request = |(id, customer): (String, String)| {
            let authorization = format!("Authorization: Bearer {}", local::token(&customer));
            let headers = [&authorization, "Content-Type: application/json"];
            wire::request(&target.replace("{id}", &id), &headers, body)
        };
        orders.by_ref().take(rate * LOAD_SECONDS).map(build_request).collect()
    };
    let lists = build_requests(LISTS_PER_SECOND, "GET /v1/orders", "");
    let placements = build_requests(PLACEMENTS_PER_SECOND, "POST /v1/orders", &order_body(3));
    let cancels = build_requests(CANCELS_PER_SECOND, "POST /v1/orders/{id}/cancel", "");

    let postgres_addr = rig.postgres.get_addr();
    let proxy = Proxy::start_with_delay(vec![postgres_addr], ROUND_TRIP).await?;
    let url = trial.launch.variables["DATABASE_URL"]
        .replace(&postgres_addr.to_string(), &proxy.addr.to_string());
    let poll_failure_count = Arc::new(AtomicU32::new(0));
    let counter = poll_failure_count.clone();
    let mut service = trial.launch.with("DATABASE_URL", url).spawn_with(move |line| {
        counter.fetch_add(line.contains("outbox poll failed").into(), Relaxed);
        !line.contains(r#""message":"request""#)
    })?;
    service.listening().await?;

    let (failed_lists, failed_placements, failed_cancels) = tokio::join!(
        measure_failed_percent(service.addr, lists),
        measure_failed_percent(service.addr, placements),
        measure_failed_percent(service.addr, cancels),
    );
    Ok(vec![
        (label, failed_lists),
        ("  placements failed, %", failed_placements),
        ("  cancels failed, %", failed_cancels),
        ("  `outbox poll failed` log lines", poll_failure_count.load(Relaxed).into()),
    ])
}

/// Spreads `requests` evenly over `LOAD_SECONDS` in an open loop, each on a new connection.
async fn measure_failed_percent(addr: SocketAddr, requests: Vec<String>) -> f64 {
    let request_count = requests.len() as f64;
    let mut ticker = interval(Duration::from_secs_f64(LOAD_SECONDS as f64 / request_count));
    let mut tasks = JoinSet::new();
    for request in requests {
        ticker.tick().await;
        tasks.spawn(async move {
            let result = timeout(REQUEST_TIMEOUT, wire::call(addr, &request)).await;
            matches!(result, Ok(Ok(response)) if (200..300).contains(&response.status))
        });
    }
    let failure_count = tasks.join_all().await.into_iter().filter(|succeeded| !succeeded).count();
    100.0 * failure_count as f64 / request_count
}
