//! The consumer's memory with large messages, and its retry interval beside unhandled ones.

use std::time::{Duration, Instant};

use anyhow::Result;
use async_nats::jetstream;
use serde_json::{Value, json};
use sqlx::AssertSqlSafe;
use tokio::time::sleep;
use uuid::Uuid;

use super::rig::Trial;
use super::{Figures, quantile};
use crate::{NAME, wait_for};

const PAYMENT_TYPE: &str = "payment.succeeded";
const LARGE_MESSAGE_COUNT: usize = 60;
/// Each takes 10 bytes of JSON.
const OBJECTS_PER_MESSAGE: usize = 95_000;
const UNHANDLED_MESSAGE_COUNT: usize = 20_000;
const RETRY_SAMPLE_COUNT: usize = 5;
/// Long enough that an immediate second attempt, such as after a failed batch, fails too.
const FAILURE_DURATION: Duration = Duration::from_millis(250);
const TIMEOUT: Duration = Duration::from_mins(5);
/// Fails every payment while `injected_failure` has a row. A sequence survives the rollback.
const FAILURE_TRIGGER: &str = "
    CREATE TABLE injected_failure ();
    CREATE SEQUENCE failure_count;
    CREATE FUNCTION fail_payment() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF EXISTS (SELECT FROM injected_failure) THEN
            RAISE 'injected failure %', nextval('failure_count');
        END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER fail_payment BEFORE UPDATE ON orders
        FOR EACH ROW EXECUTE FUNCTION fail_payment()";

/// In seconds.
struct RetryInterval {
    median: f64,
    max: f64,
}

pub async fn measure_peak_memory(trial: Trial) -> Result<Figures> {
    let jetstream = trial.nats.jetstream().await?;
    let stream = trial.nats.stream(&format!("{NAME}-inbox")).await?;
    let data = Value::from(vec![json!({"n": 100}); OBJECTS_PER_MESSAGE]);
    for (order_id, _) in trial.seed_orders(LARGE_MESSAGE_COUNT).await? {
        publish_event(&jetstream, PAYMENT_TYPE, order_id, &data).await?;
    }
    let backlog_mib = stream.get_info().await?.state.bytes as f64 / f64::from(1 << 20);
    let service = trial.launch.start().await?;
    wait_for_condition(&trial, "(SELECT bool_and(status = 'paid') FROM orders)").await?;
    let peak_mib = service.memory("VmHWM")?;
    Ok(vec![
        ("peak memory consuming 60 messages of 950 kB, MiB", peak_mib),
        ("  as a multiple of their total size", peak_mib / backlog_mib),
    ])
}

pub async fn measure_retry_intervals(trial: Trial) -> Result<Figures> {
    let jetstream = trial.nats.jetstream().await?;
    let stream = trial.nats.stream(&format!("{NAME}-inbox")).await?;
    let orders = trial.seed_orders(2 * RETRY_SAMPLE_COUNT).await?;
    let order_ids: Vec<_> = orders.into_iter().map(|(order_id, _)| order_id).collect();
    let (normal_ids, loaded_ids) = order_ids.split_at(RETRY_SAMPLE_COUNT);
    trial.execute(FAILURE_TRIGGER).await?;
    let _service = trial.launch.start().await?;
    let normal = measure_retry_interval(&trial, &jetstream, normal_ids).await?;

    let unhandled_count = trial.scale_count(UNHANDLED_MESSAGE_COUNT);
    for _ in 0..unhandled_count {
        publish_event(&jetstream, "unhandled", Uuid::now_v7(), &Value::Null).await?;
    }
    wait_for("the consumer to store the unhandled messages", TIMEOUT, async || {
        let consumer = stream.consumer_info(NAME).await.ok()?;
        (consumer.num_pending == 0 && consumer.num_ack_pending == 0).then_some(())
    })
    .await?;
    let stored_count: i64 =
        sqlx::query_scalar("SELECT count(*) FROM inbox_failures").fetch_one(&trial.db).await?;
    let loaded = measure_retry_interval(&trial, &jetstream, loaded_ids).await?;
    Ok(vec![
        ("stored messages whose type has no handler", stored_count as f64),
        ("  a failing payment's first retry, median in s", loaded.median),
        ("    normal, s", normal.median),
        ("    as a multiple of normal", loaded.median / normal.median),
        ("  the slowest of those retries, s", loaded.max),
        ("    normal, s", normal.max),
        ("    as a multiple of normal", loaded.max / normal.max),
    ])
}

/// Pays each order in turn, and measures the time from first failure to success.
async fn measure_retry_interval(
    trial: &Trial,
    jetstream: &jetstream::Context,
    order_ids: &[Uuid],
) -> Result<RetryInterval> {
    let mut intervals = Vec::new();
    for &order_id in order_ids {
        // Without jitter, each sample would start at the same phase of the consumer's retry poll.
        sleep(Duration::from_millis(fastrand::u64(..1000))).await;
        trial.execute("ALTER SEQUENCE failure_count RESTART").await?;
        trial.execute("INSERT INTO injected_failure DEFAULT VALUES").await?;
        publish_event(jetstream, PAYMENT_TYPE, order_id, &Value::Null).await?;
        wait_for_condition(trial, "(SELECT is_called FROM failure_count)").await?;
        let failed_at = Instant::now();
        sleep(FAILURE_DURATION).await;
        trial.execute("DELETE FROM injected_failure").await?;
        let is_paid = format!("(SELECT status = 'paid' FROM orders WHERE id = '{order_id}')");
        wait_for_condition(trial, &is_paid).await?;
        intervals.push(failed_at.elapsed().as_secs_f64());
    }
    let max = intervals.iter().copied().fold(0.0, f64::max);
    Ok(RetryInterval { median: quantile(intervals, 0.5), max })
}

async fn publish_event(
    jetstream: &jetstream::Context,
    event_type: &str,
    subject: Uuid,
    data: &Value,
) -> Result<()> {
    let event = json!({"specversion": "1.0", "id": subject, "source": "/benchmark",
        "type": event_type, "subject": subject, "data": data});
    jetstream
        .publish(format!("{NAME}-inbox.{event_type}"), event.to_string().into())
        .await?
        .await?;
    Ok(())
}

/// Polls until `condition`, a boolean SQL expression, is true.
async fn wait_for_condition(trial: &Trial, condition: &str) -> Result<()> {
    wait_for(condition, TIMEOUT, async || {
        let query = sqlx::query(AssertSqlSafe(format!("SELECT WHERE {condition}")));
        query.fetch_optional(&trial.db).await.transpose()
    })
    .await??;
    Ok(())
}
