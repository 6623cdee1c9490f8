//! Publishing to a topic whose `max.message.bytes` is below the producer's batch size.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::Value;
use sqlx::{PgExecutor, PgPool};
use tokio::time::sleep;

use super::environment::{Environment, Servers, TIMEOUT};
use crate::commands::interop::process::run_command;
use crate::wait_for;

const BACKLOG_EVENT_COUNT: i32 = 4000;
const BACKLOG_KEY_COUNT: i32 = 1000;
const OVERSIZED_KEY: &str = "oversized";
/// Between runs of the `outbox` command, each of which starts a process.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The output of the `outbox` command.
#[derive(Debug, Deserialize, PartialEq)]
struct Backlog {
    events: u64,
    parked: u64,
}

/// Kafka applies `max.message.bytes` to a whole batch, and fails every record in it.
pub async fn verify_size_limit(servers: &Servers) -> anyhow::Result<()> {
    let environment = servers.create_environment("size", &["max.message.bytes=65536"]).await?;
    let mut expected_ids = insert_small_events(&environment.pool).await?;
    let _service = environment.launch.start().await?;
    wait_for_backlog(&environment, Backlog { events: 0, parked: 0 }).await?;

    let (oversized_id, small_ids) = insert_backlog_with_oversized_event(&environment.pool).await?;
    expected_ids.extend(small_ids);
    wait_for_backlog(&environment, Backlog { events: 2, parked: 1 }).await?;
    let listed = run_command(&environment.launch, &["outbox", "list"], 0)?.stdout;
    ensure!(listed.contains(&oversized_id), "expected {oversized_id} to be parked, got {listed}");

    let events = servers.kafka.read_events(&environment.topic)?;
    let is_held_back = |event: &Value| event["subject"] == OVERSIZED_KEY;
    ensure!(!events.iter().any(is_held_back), "an event overtook the parked event of its key");
    let published_ids: HashSet<_> =
        events.iter().filter_map(|event| event["id"].as_str()).collect();
    let lost_count = expected_ids.iter().filter(|id| !published_ids.contains(id.as_str())).count();
    ensure!(lost_count == 0, "{lost_count} of {} events are not in the topic", expected_ids.len());
    Ok(())
}

/// Returns the ids of the events.
async fn insert_small_events(executor: impl PgExecutor<'_>) -> sqlx::Result<Vec<String>> {
    sqlx::query_scalar(
        "INSERT INTO outbox (key, type, data)
         SELECT 'key-' || n % $2, 'test.small', json_build_object('text', md5(n::text))
         FROM generate_series(1, $1) n RETURNING id::text",
    )
    .bind(BACKLOG_EVENT_COUNT)
    .bind(BACKLOG_KEY_COUNT)
    .fetch_all(executor)
    .await
}

/// Commits a 320 kB event, a small one of the same key, and a backlog that can share its batch.
/// Returns the id of the oversized event, and the ids of the other keys' events.
async fn insert_backlog_with_oversized_event(pool: &PgPool) -> sqlx::Result<(String, Vec<String>)> {
    let mut transaction = pool.begin().await?;
    // Hashes, so that compression cannot bring the event under the limit.
    let oversized_id = sqlx::query_scalar(
        "INSERT INTO outbox (key, type, data)
         SELECT $1, 'test.large', to_json(string_agg(md5(n::text), ''))
         FROM generate_series(1, 10000) n RETURNING id::text",
    )
    .bind(OVERSIZED_KEY)
    .fetch_one(&mut *transaction)
    .await?;
    sqlx::query("INSERT INTO outbox (key, type, data) VALUES ($1, 'test.small', '{}')")
        .bind(OVERSIZED_KEY)
        .execute(&mut *transaction)
        .await?;
    let small_ids = insert_small_events(&mut *transaction).await?;
    transaction.commit().await?;
    Ok((oversized_id, small_ids))
}

/// Fails at once if more events are parked than `expected` allows.
async fn wait_for_backlog(environment: &Environment, expected: Backlog) -> anyhow::Result<()> {
    let read_backlog = || -> anyhow::Result<Backlog> {
        Ok(serde_json::from_str(&run_command(&environment.launch, &["outbox"], 0)?.stdout)?)
    };
    let waited = wait_for("the outbox to drain", TIMEOUT, async || {
        sleep(POLL_INTERVAL).await;
        read_backlog().ok().filter(|found| *found == expected || found.parked > expected.parked)
    })
    .await;
    let found = waited.or_else(|_| read_backlog()).context("reading the backlog")?;
    ensure!(found == expected, "expected {expected:?}, got {found:?}");
    Ok(())
}
