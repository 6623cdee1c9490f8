//! Outgoing events across an upgrade, a mixed rollout and a rollback.

use anyhow::Result;
use axum::http::StatusCode;
use xtask::local::{Nats, Service, Signal};
use xtask::wire;

use super::environment::*;
use super::webhook::Webhook;

const BOTH_EVENTS: &[&str] = &["order.placed", "order.cancelled"];
const OUTBOX_COUNT: &str = "SELECT count(*) FROM outbox";

#[tokio::test]
async fn upgrade_keeps_pending_and_parked_events() -> Result<()> {
    let webhook = Webhook::start().await?;
    let environment = TestEnvironment::new(&webhook.url).await?;
    webhook.set_status("failing", StatusCode::INTERNAL_SERVER_ERROR);
    webhook.set_status("rejected", StatusCode::UNPROCESSABLE_ENTITY);
    let released = environment.released.start().await?;
    let pending_key = place_order(&released, "failing").await?;
    let retried_key = place_order(&released, "rejected").await?;
    let discarded_key = place_order(&released, "rejected").await?;
    for key in [&pending_key, &retried_key, &discarded_key] {
        cancel_order(&released, key).await?;
    }
    webhook.wait_for_retry(&pending_key).await?;
    environment.wait_for_count("SELECT count(parked_at) FROM outbox", 2).await?;
    stop_gracefully(released).await?;
    let parked = list_parked(&environment.released, "outbox")?;

    webhook.set_status("failing", StatusCode::OK);
    webhook.set_status("rejected", StatusCode::OK);
    let _current = environment.current.start().await?;
    webhook.wait_for_delivery(&pending_key, BOTH_EVENTS).await?;
    let listed = list_parked(&environment.current, "outbox")?;
    assert_eq!(listed.len(), 2);
    for field in ["id", "type", "key", "parked_at", "error"] {
        assert_eq!([&listed[0][field], &listed[1][field]], [&parked[0][field], &parked[1][field]]);
    }
    for key in [&retried_key, &discarded_key] {
        assert_eq!(webhook.get_attempts(key).len(), 1, "the parked key {key} was not held back");
    }

    run_command(&environment.current, &format!("outbox retry {}", get_id(&parked[0])?))?;
    webhook.wait_for_delivery(&retried_key, BOTH_EVENTS).await?;
    let discard = format!("outbox discard {}", get_id(&parked[1])?);
    let discarded_row = run_command(&environment.current, &discard)?;
    assert!(discarded_row.contains(r#""sku":"rejected""#), "no event data in {discarded_row}");
    webhook.wait_for_delivery(&discarded_key, &["order.cancelled"]).await?;
    for key in [&pending_key, &retried_key] {
        let (sent_by_released, _) = &webhook.get_attempts(key)[0];
        assert_eq!(&webhook.get_delivered_events(key)[0], sent_by_released);
    }
    environment.wait_for_count(OUTBOX_COUNT, 0).await
}

#[tokio::test]
async fn lease_handover_between_versions_keeps_order_per_key() -> Result<()> {
    let webhook = Webhook::start().await?;
    let environment = TestEnvironment::new(&webhook.url).await?;
    let TestEnvironment { current, released, .. } = &environment;
    let mut holder = current.start().await?;
    wait_for_lease(&holder).await?;
    let mut standby = released.start().await?;

    let handovers = [(current, Signal::TERM), (released, Signal::TERM), (current, Signal::KILL)];
    for (holder_launch, signal) in handovers {
        webhook.set_status("failing", StatusCode::INTERNAL_SERVER_ERROR);
        let mut failing_keys = Vec::new();
        let mut healthy_keys = Vec::new();
        for service in [&holder, &standby, &standby, &holder] {
            failing_keys.push(place_order(service, "failing").await?);
            healthy_keys.push(place_order(service, "healthy").await?);
        }
        for key in &failing_keys {
            webhook.wait_for_retry(key).await?;
        }
        // Half of the keys get their second event before the handover, and half after it. In each
        // half, one comes from each version.
        for (index, service) in [(0, &standby), (1, &holder)] {
            cancel_order(service, &failing_keys[index]).await?;
            cancel_order(service, &healthy_keys[index]).await?;
        }
        holder.signal(signal);
        holder.exit().await?;
        wait_for_lease(&standby).await?;
        holder = std::mem::replace(&mut standby, holder_launch.start().await?);
        for (index, service) in [(2, &standby), (3, &holder)] {
            cancel_order(service, &failing_keys[index]).await?;
            cancel_order(service, &healthy_keys[index]).await?;
        }

        for key in &healthy_keys {
            webhook.wait_for_delivery(key, BOTH_EVENTS).await?;
        }
        webhook.set_status("failing", StatusCode::OK);
        for key in &failing_keys {
            webhook.wait_for_delivery(key, BOTH_EVENTS).await?;
        }
    }
    environment.wait_for_count(OUTBOX_COUNT, 0).await
}

#[tokio::test]
async fn rollback_delivers_events_of_deferred_keys() -> Result<()> {
    let webhook = Webhook::start().await?;
    let environment = TestEnvironment::new(&webhook.url).await?;
    webhook.set_status("failing", StatusCode::INTERNAL_SERVER_ERROR);
    let current = environment.current.start().await?;
    let keys = [place_order(&current, "failing").await?, place_order(&current, "failing").await?];
    // A delivered key shows the relay that the failures are per key, and not an outage.
    let healthy_key = place_order(&current, "healthy").await?;
    webhook.wait_for_delivery(&healthy_key, &["order.placed"]).await?;
    cancel_order(&current, &keys[0]).await?;
    for key in &keys {
        webhook.wait_for_retry(key).await?;
    }
    cancel_order(&current, &keys[1]).await?;
    stop_gracefully(current).await?;

    webhook.set_status("failing", StatusCode::OK);
    let _released = environment.released.start().await?;
    for key in &keys {
        webhook.wait_for_delivery(key, BOTH_EVENTS).await?;
    }
    environment.wait_for_count(OUTBOX_COUNT, 0).await
}

#[tokio::test]
async fn named_topic_events_wait_for_the_current_binary() -> Result<()> {
    let nats = Nats::temporary("").await?;
    let environment = TestEnvironment::new(&nats.url()).await?;
    run_command(&environment.current, "migrate")?;
    sqlx::raw_sql(
        "INSERT INTO outbox (topic, key, type, data)
         VALUES ('audit', 'shared-key', 'test.named', '{}'), ('', 'shared-key', 'test.default', '{}')",
    )
    .execute(&environment.pool)
    .await?;

    let released = environment.released.start().await?;
    environment.wait_for_count("SELECT count(*) FROM outbox WHERE topic = ''", 0).await?;
    stop_gracefully(released).await?;
    environment.wait_for_count("SELECT count(*) FROM outbox WHERE topic = 'audit'", 1).await?;

    let _current = environment.current.start().await?;
    environment.wait_for_count(OUTBOX_COUNT, 0).await?;
    let jetstream = nats.jetstream().await?;
    let stream = jetstream.get_stream(jetstream.stream_by_subject("audit.>").await?).await?;
    assert_eq!(stream.cached_info().state.messages, 1);
    assert_eq!(stream.get_raw_message(1).await?.subject.as_str(), "audit.test.named");
    let default_topic_events = nats.events().await?;
    let types: Vec<_> = default_topic_events.iter().map(|event| &event["type"]).collect();
    assert_eq!(types, ["test.default"]);
    Ok(())
}

async fn wait_for_lease(service: &Service) -> Result<()> {
    let request = wire::request("GET /metrics", &[], "");
    wait_until("outbox_lease_held to be 1", async || {
        let response = wire::call(service.admin, &request).await;
        let body = response.map(|response| response.body).unwrap_or_default();
        String::from_utf8_lossy(&body).lines().any(|line| line == "outbox_lease_held 1")
    })
    .await
}
