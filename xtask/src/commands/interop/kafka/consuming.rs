//! Consuming payments: the KIP-848 group protocol, CloudEvents binary mode, and order per subject.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use anyhow::{Context, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;
use sqlx::PgPool;
use uuid::Uuid;

use super::environment::{Environment, Servers, TIMEOUT};
use crate::local::{Service, token};
use crate::{wait_for, wire};

const SOURCE: &str = "/payments";
const SUBJECT_COUNT: usize = 300;
const PAYMENTS_PER_SUBJECT: usize = 9;

/// `applied_events` records the order in which events are applied. Orders stay `placed`, so every
/// applied payment increments `version`, a duplicate included. Every 100th attempt fails, so that
/// later payments of a subject arrive while an earlier one waits for its retry.
const ORDER_TRIGGERS: &str = "
    CREATE TABLE applied_events (position bigint GENERATED ALWAYS AS IDENTITY, inbox_id uuid);
    CREATE FUNCTION log_applied_event() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO applied_events (inbox_id) VALUES (NEW.id);
        RETURN NULL;
    END $$;
    CREATE TRIGGER log_applied_event AFTER INSERT ON inbox
        FOR EACH ROW EXECUTE FUNCTION log_applied_event();

    CREATE SEQUENCE payment_attempts;
    CREATE FUNCTION intercept_payment() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('payment_attempts') % 100 = 0 THEN RAISE 'injected failure'; END IF;
        -- Keeps a backlog in the topic during the restart.
        PERFORM pg_sleep(0.005);
        NEW.status = 'placed';
        RETURN NEW;
    END $$;
    CREATE TRIGGER intercept_payment BEFORE UPDATE ON orders
        FOR EACH ROW EXECUTE FUNCTION intercept_payment()";

pub async fn verify_consumer_protocol(servers: &Servers) -> anyhow::Result<()> {
    let environment = servers.create_environment("protocol", &[]).await?;
    let launch = environment.launch.clone().with("APP_BROKER__KAFKA__GROUP_PROTOCOL", "consumer");
    let service = launch.start().await?;
    let order_ids = place_orders(&service, 20).await?;
    produce_payments(servers, &environment, &order_ids, 1..=1)?;
    wait_for_payment_count(&environment.pool, order_ids.len()).await
}

/// The payments have the same body, and differ only in their headers.
pub async fn verify_binary_mode(servers: &Servers) -> anyhow::Result<()> {
    let environment = servers.create_environment("binary", &[]).await?;
    let service = environment.launch.start().await?;
    let order_ids = place_orders(&service, 2).await?;
    for order_id in &order_ids {
        let headers = [
            "content-type=application/json",
            "ce_specversion=1.0",
            "ce_type=payment.succeeded",
            &format!("ce_source={SOURCE}"),
            &format!("ce_id={}", format_event_id(order_id, 1)),
            &format!("ce_subject={order_id}"),
        ];
        let record = (order_id.as_str(), json!({"amount": 2500}));
        servers.kafka.produce_records(&environment.consume_topic, &headers, &[record])?;
    }
    wait_for_payment_count(&environment.pool, order_ids.len()).await
}

/// Two replicas share the partitions, and one restarts while payments are being applied.
pub async fn verify_order(servers: &Servers) -> anyhow::Result<()> {
    let environment = servers.create_environment("ordering", &[]).await?;
    let Environment { launch, pool, .. } = &environment;
    sqlx::raw_sql(ORDER_TRIGGERS).execute(pool).await?;
    let (first, second) = tokio::try_join!(launch.start(), launch.start())?;
    let order_ids = place_orders(&first, SUBJECT_COUNT).await?;

    let count_before_restart = PAYMENTS_PER_SUBJECT * 2 / 3;
    produce_payments(servers, &environment, &order_ids, 1..=count_before_restart)?;
    for replica in [&first, &second] {
        let probe = async || has_applied_messages(replica).await.then_some(());
        wait_for("each replica to apply a payment", TIMEOUT, probe).await?;
    }
    let exit = first.stop().await?;
    ensure!(exit.code == Some(0), "the restarted replica did not exit cleanly: {}", exit.report);
    let _restarted = launch.start().await?;
    let remaining = count_before_restart + 1..=PAYMENTS_PER_SUBJECT;
    produce_payments(servers, &environment, &order_ids, remaining)?;

    wait_for_payment_count(pool, SUBJECT_COUNT * PAYMENTS_PER_SUBJECT).await?;
    verify_applied_events(pool, &order_ids).await
}

async fn verify_applied_events(pool: &PgPool, order_ids: &[String]) -> anyhow::Result<()> {
    let query = sqlx::query_as("SELECT inbox_id, position FROM applied_events");
    let positions: HashMap<Uuid, i64> = query.fetch_all(pool).await?.into_iter().collect();
    let mut reordered_count = 0;
    for order_id in order_ids {
        let mut subject_positions = Vec::new();
        for number in 1..=PAYMENTS_PER_SUBJECT {
            let event_id = format_event_id(order_id, number);
            let position = positions.get(&compute_inbox_id(&event_id)?);
            subject_positions.push(position.with_context(|| format!("{event_id} was lost"))?);
        }
        reordered_count += usize::from(!subject_positions.is_sorted());
    }
    // Every payment was applied, so any higher version is a duplicate.
    let query = sqlx::query_scalar("SELECT count(*) FROM orders WHERE version - 1 > $1");
    let duplicated_count: i64 = query.bind(PAYMENTS_PER_SUBJECT as i32).fetch_one(pool).await?;
    ensure!(
        reordered_count == 0 && duplicated_count == 0,
        "of {SUBJECT_COUNT} subjects, {reordered_count} were applied out of order, and \
         {duplicated_count} had a payment applied twice"
    );
    Ok(())
}

/// Returns the ids of the orders.
async fn place_orders(service: &Service, count: usize) -> anyhow::Result<Vec<String>> {
    let request = wire::sample_request(&token("interop"));
    let mut order_ids = Vec::new();
    for _ in 0..count {
        let response = wire::call(service.addr, &request).await?;
        ensure!(response.status == 201, "placing an order returned {}", response.status);
        order_ids.push(response.json()["id"].as_str().context("the order has no id")?.to_owned());
    }
    Ok(order_ids)
}

/// Produces the payments `numbers` of each order in structured mode, keyed by subject.
fn produce_payments(
    servers: &Servers,
    environment: &Environment,
    order_ids: &[String],
    numbers: RangeInclusive<usize>,
) -> anyhow::Result<()> {
    let mut records = Vec::new();
    for order_id in order_ids {
        for number in numbers.clone() {
            let event = json!({"specversion": "1.0", "id": format_event_id(order_id, number),
                "source": SOURCE, "type": "payment.succeeded", "subject": order_id});
            records.push((order_id.as_str(), event));
        }
    }
    let headers = ["content-type=application/cloudevents+json"];
    servers.kafka.produce_records(&environment.consume_topic, &headers, &records)
}

/// Waits until at least `expected` payments have each incremented an order's version.
async fn wait_for_payment_count(pool: &PgPool, expected: usize) -> anyhow::Result<()> {
    let mut applied_count: i64 = 0;
    let waited = wait_for("the payments", TIMEOUT, async || {
        let query = sqlx::query_scalar("SELECT sum(version - 1) FROM orders");
        applied_count = query.fetch_one(pool).await.ok()?;
        (applied_count >= expected as i64).then_some(())
    })
    .await;
    waited.with_context(|| format!("{applied_count} of {expected} payments were applied"))
}

async fn has_applied_messages(replica: &Service) -> bool {
    let response = wire::call(replica.admin, &wire::request("GET /metrics", &[], "")).await;
    let body = response.map(|response| response.body).unwrap_or_default();
    String::from_utf8_lossy(&body).lines().any(|line| {
        line.starts_with("inbox_messages_total{")
            && line.contains(r#"outcome="applied""#)
            && !line.ends_with(" 0")
    })
}

fn format_event_id(order_id: &str, number: usize) -> String {
    format!("{order_id}-{number}")
}

/// The primary key under which the table `inbox` records an event.
fn compute_inbox_id(event_id: &str) -> anyhow::Result<Uuid> {
    let hash = digest(&SHA256, &serde_json::to_vec(&[SOURCE, event_id])?);
    Ok(Uuid::from_slice(&hash.as_ref()[..16])?)
}
