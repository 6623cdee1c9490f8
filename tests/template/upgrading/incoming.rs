//! Incoming messages across an upgrade and a rollback.

use anyhow::Result;
use serde_json::json;
use sqlx::PgPool;
use xtask::NAME;
use xtask::local::Nats;

use super::environment::*;

/// Keeps orders `placed` and logs each payment, so that one applied twice is counted twice.
/// Payments for the SKU `failing` fail while `injected_failures` has a row.
const PAYMENT_TRIGGER: &str = "
    CREATE TABLE applied_payments (order_id uuid);
    CREATE TABLE injected_failures AS SELECT 'failing' AS sku;
    CREATE FUNCTION intercept_payment() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW.items -> 0 ->> 'sku' IN (SELECT sku FROM injected_failures) THEN
            RAISE 'injected failure';
        END IF;
        INSERT INTO applied_payments VALUES (NEW.id);
        NEW.status = 'placed';
        RETURN NEW;
    END $$;
    CREATE TRIGGER intercept_payment BEFORE UPDATE ON orders
        FOR EACH ROW WHEN (NEW.status = 'paid') EXECUTE FUNCTION intercept_payment()";
const CLEAR_FAILURES: &str = "DELETE FROM injected_failures";
/// A payment for a cancelled order is parked. After this statement, its retry succeeds.
const REOPEN_ORDERS: &str = "UPDATE orders SET status = 'placed'";
const APPLIED_COUNT: &str = "SELECT count(*) FROM applied_payments";
/// Deferred and parked messages of the default subscription.
const STORED_COUNT: &str = "SELECT count(*) FROM inbox_failures";
const PARKED_COUNT: &str = "SELECT count(*) FROM inbox_failures WHERE retry_at IS NULL";

#[tokio::test]
async fn upgrade_keeps_applied_ids_and_deferred_and_parked_messages() -> Result<()> {
    const MALFORMED_PAYLOAD: &str = "not JSON: café";
    let nats = Nats::temporary("").await?;
    let environment = TestEnvironment::new(&nats.url()).await?;
    let pool = &environment.pool;
    let released = environment.released.start().await?;
    sqlx::raw_sql(PAYMENT_TRIGGER).execute(pool).await?;
    let applied_order = place_order(&released, "healthy").await?;
    let deferred_order = place_order(&released, "failing").await?;
    let parked_order = place_order(&released, "healthy").await?;
    cancel_order(&released, &parked_order).await?;
    let order_ids = [&applied_order, &deferred_order, &parked_order];
    for order_id in order_ids {
        publish_message(&nats, build_payment(order_id, 1)).await?;
    }
    environment.wait_for_count(PARKED_COUNT, 1).await?;
    publish_message(&nats, MALFORMED_PAYLOAD.into()).await?;
    environment.wait_for_count(STORED_COUNT, 3).await?;
    environment.wait_for_count(APPLIED_COUNT, 1).await?;
    stop_gracefully(released).await?;
    let parked = list_parked(&environment.released, "inbox")?;

    sqlx::raw_sql(CLEAR_FAILURES).execute(pool).await?;
    sqlx::raw_sql(REOPEN_ORDERS).execute(pool).await?;
    let _current = environment.current.start().await?;
    environment.wait_for_count(STORED_COUNT, 2).await?;
    assert_eq!(count_payments(pool, order_ids).await?, [1, 1, 0]);
    let listed = list_parked(&environment.current, "inbox")?;
    assert_eq!(listed.len(), 2);
    for field in ["id", "first_failed_at", "error", "payload_start"] {
        assert_eq!([&listed[0][field], &listed[1][field]], [&parked[0][field], &parked[1][field]]);
    }

    run_command(&environment.current, &format!("inbox retry {}", get_id(&parked[0])?))?;
    let discard = format!("inbox discard {}", get_id(&parked[1])?);
    let discarded = run_command(&environment.current, &discard)?;
    assert!(discarded.contains(MALFORMED_PAYLOAD), "no payload in {discarded}");
    environment.wait_for_count(STORED_COUNT, 0).await?;
    assert_eq!(count_payments(pool, order_ids).await?, [1, 1, 1]);

    // Payment 1 is a duplicate, and is processed before payment 2 of the same subject.
    for order_id in order_ids {
        publish_message(&nats, build_payment(order_id, 1)).await?;
        publish_message(&nats, build_payment(order_id, 2)).await?;
    }
    wait_for_acknowledgements(&nats).await?;
    assert_eq!(count_payments(pool, order_ids).await?, [2, 2, 2]);
    Ok(())
}

#[tokio::test]
async fn rollback_applies_deferred_messages_and_those_held_behind_them() -> Result<()> {
    let nats = Nats::temporary("").await?;
    let environment = TestEnvironment::new(&nats.url()).await?;
    let pool = &environment.pool;
    let current = environment.current.start().await?;
    sqlx::raw_sql(PAYMENT_TRIGGER).execute(pool).await?;
    let applied_order = place_order(&current, "healthy").await?;
    let deferred_order = place_order(&current, "failing").await?;
    publish_message(&nats, build_payment(&applied_order, 1)).await?;
    for number in 1..=3 {
        publish_message(&nats, build_payment(&deferred_order, number)).await?;
    }
    // After the acknowledgements, the database has the only copy that will be processed.
    wait_for_acknowledgements(&nats).await?;
    stop_gracefully(current).await?;
    assert_eq!(count_payments(pool, [&applied_order, &deferred_order]).await?, [1, 0]);

    sqlx::raw_sql(CLEAR_FAILURES).execute(pool).await?;
    let _released = environment.released.start().await?;
    // A duplicate of an event that the current binary applied.
    publish_message(&nats, build_payment(&applied_order, 1)).await?;
    wait_for_acknowledgements(&nats).await?;
    environment.wait_for_count(STORED_COUNT, 0).await?;
    assert_eq!(count_payments(pool, [&applied_order, &deferred_order]).await?, [1, 3]);
    Ok(())
}

#[tokio::test]
async fn rollback_leaves_messages_of_other_subscriptions_unchanged() -> Result<()> {
    let nats = Nats::temporary("").await?;
    let environment = TestEnvironment::new(&nats.url()).await?;
    let pool = &environment.pool;
    run_command(&environment.current, "migrate")?;
    sqlx::raw_sql(PAYMENT_TRIGGER).execute(pool).await?;
    let released = environment.released.start().await?;
    let other_order = place_order(&released, "healthy").await?;
    // One due and one parked message, both of which 0.1.0 would apply if it read them.
    let insert = sqlx::query(
        "INSERT INTO inbox_messages (id, subscription, event_type, payload, error, retry_at)
         VALUES (gen_random_uuid(), 'billing', 'payment.succeeded', $1, 'failed', now()),
                (gen_random_uuid(), 'billing', 'payment.succeeded', $2, 'failed', NULL)",
    );
    let [due, parked] = [1, 2].map(|number| build_payment(&other_order, number).into_bytes());
    insert.bind(due).bind(parked).execute(pool).await?;
    let read_other_rows = || {
        let query = "SELECT m::text FROM inbox_messages m WHERE subscription <> '' ORDER BY id";
        sqlx::query_scalar::<_, String>(query).fetch_all(pool)
    };
    let rows_before = read_other_rows().await?;
    assert_eq!(rows_before.len(), 2);

    // A message of the default subscription shows that `retry --all` and the retry loop have run.
    let default_order = place_order(&released, "healthy").await?;
    cancel_order(&released, &default_order).await?;
    publish_message(&nats, build_payment(&default_order, 1)).await?;
    environment.wait_for_count(PARKED_COUNT, 1).await?;
    assert_eq!(list_parked(&environment.released, "inbox")?.len(), 1);
    sqlx::raw_sql(REOPEN_ORDERS).execute(pool).await?;
    run_command(&environment.released, "inbox retry --all")?;
    environment.wait_for_count(STORED_COUNT, 0).await?;
    stop_gracefully(released).await?;

    assert_eq!(count_payments(pool, [&default_order, &other_order]).await?, [1, 0]);
    assert_eq!(read_other_rows().await?, rows_before);
    Ok(())
}

fn build_payment(order_id: &str, number: u32) -> String {
    json!({"specversion": "1.0", "id": format!("{order_id}-{number}"), "source": "/payments",
        "type": "payment.succeeded", "subject": order_id})
    .to_string()
}

async fn publish_message(nats: &Nats, payload: String) -> Result<()> {
    let topic = format!("{NAME}-inbox");
    nats.stream(&topic).await?;
    let subject = format!("{topic}.payment.succeeded");
    nats.jetstream().await?.publish(subject, payload.into()).await?.await?;
    Ok(())
}

/// Waits until the durable consumer, which both versions share, has acknowledged every message.
async fn wait_for_acknowledgements(nats: &Nats) -> Result<()> {
    let mut stream = nats.stream(&format!("{NAME}-inbox")).await?;
    let last_sequence = stream.info().await?.state.last_sequence;
    wait_until("every message to be acknowledged", async || {
        let consumer = stream.consumer_info(NAME).await;
        consumer.is_ok_and(|info| info.ack_floor.stream_sequence == last_sequence)
    })
    .await
}

/// Returns how many payments were applied to each of `order_ids`.
async fn count_payments<const N: usize>(
    pool: &PgPool,
    order_ids: [&String; N],
) -> Result<Vec<i64>> {
    let query = sqlx::query_scalar(
        "SELECT (SELECT count(*) FROM applied_payments WHERE order_id = id::uuid)
         FROM unnest($1::text[]) WITH ORDINALITY AS given (id, index) ORDER BY index",
    );
    Ok(query.bind(&order_ids[..]).fetch_all(pool).await?)
}
