//! Keys in trouble, and what they must not do to the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::http::StatusCode;

use crate::brokers::{by_key, emit};
use crate::harness::*;

/// A receiver that answers `status` to keys that start with "bad", until the flag is set.
async fn start_with_failing_keys(status: StatusCode) -> Result<(World, Arc<AtomicBool>)> {
    let is_fixed = Arc::new(AtomicBool::new(false));
    let flag = is_fixed.clone();
    let world = World::answering(move |event| {
        let is_bad = event["subject"].as_str().is_some_and(|key| key.starts_with("bad"));
        std::future::ready(if is_bad && !flag.load(Relaxed) { status } else { StatusCode::OK })
    });
    Ok((world.await?, is_fixed))
}

#[tokio::test]
async fn failing_keys_block_no_other_and_keep_their_order_across_a_restart() -> Result<()> {
    let (world, is_fixed) = start_with_failing_keys(StatusCode::INTERNAL_SERVER_ERROR).await?;
    let first = world.start().await?;
    world.insert_events("'bad-' || n % 1500", 3000).await?;
    emit(&world, "healthy", 1).await?;
    world.events.at_least(1).await?;
    world.until_count("outbox_deferred_keys", 1500).await?;
    let backlog: Value = serde_json::from_str(&run(&world.launch, "outbox").await?.stdout)?;
    assert_eq!([&backlog["events"], &backlog["parked"], &backlog["failing_keys"]], [3000, 0, 1500]);
    assert!(backlog["oldest_age_seconds"].as_f64().unwrap() > 0.0);

    first.stop().await?;
    let _second = world.start().await?;
    emit(&world, "bad-1", 3001).await?;
    is_fixed.store(true, Relaxed);
    world.until_count("outbox", 0).await?;
    let events = world.events.all();
    assert_eq!(by_key(&events)["bad-1"], [1, 1501, 3001]);
    assert!(by_key(&events).values().all(|data| data.is_sorted_by_key(|n| n.as_i64())));
    world.until_count("outbox_deferred_keys", 0).await
}

#[tokio::test]
async fn scan_passes_the_events_behind_a_parked_one_and_retry_delivers_them_in_order() -> Result<()>
{
    let (world, is_fixed) = start_with_failing_keys(StatusCode::UNPROCESSABLE_ENTITY).await?;
    let _service = world.start().await?;
    world.insert_events("'bad'", 1200).await?;
    emit(&world, "healthy", 1).await?;
    world.until_count("outbox_checkpoint WHERE first_seq > 1201", 1).await?;
    assert_eq!(world.events.all().len(), 1);
    let expected = r#"{"events":1200,"parked":1,"oldest_age_seconds":0.0,"failing_keys":0}"#;
    assert_eq!(run(&world.launch, "outbox").await?.stdout.trim(), expected);

    is_fixed.store(true, Relaxed);
    run(&world.launch, "outbox retry --all").await?;
    world.until_count("outbox", 0).await?;
    assert_eq!(by_key(&world.events.all())["bad"], Vec::from_iter(1..=1200));
    Ok(())
}

#[tokio::test]
async fn key_with_a_long_backlog_is_overtaken_by_others_and_stays_in_order() -> Result<()> {
    let (open_gate, gate) = tokio::sync::watch::channel(false);
    let world = World::answering(move |event| {
        let mut gate = gate.clone();
        async move {
            _ = gate.wait_for(|is_open| *is_open || event["subject"] != "slow").await;
            StatusCode::OK
        }
    })
    .await?;
    let _service = world.start().await?;
    world.insert_events("'slow'", 1500).await?;
    emit(&world, "healthy", 1).await?;
    assert_eq!(world.events.at_least(1).await?[0]["subject"], "healthy");
    open_gate.send(true)?;
    world.until_count("outbox", 0).await?;
    let events = world.events.all();
    assert_eq!(events.len(), 1501);
    assert_eq!(by_key(&events)["slow"], Vec::from_iter(1..=1500));
    Ok(())
}

#[tokio::test]
async fn bad_request_parks_only_after_an_hour_in_which_other_events_were_delivered() -> Result<()> {
    let (world, _) = start_with_failing_keys(StatusCode::BAD_REQUEST).await?;
    let service = world.start().await?;
    emit(&world, "bad", 1).await?;
    world.until_count("outbox_deferred_keys", 1).await?;
    // An attempt in flight would overwrite the update, so it is made while no relay runs.
    service.stop().await?;
    world
        .execute("UPDATE outbox_deferred_keys SET failing_seconds = 3599, retry_at = now()")
        .await?;
    let service = world.start().await?;
    let rescheduled =
        "outbox_deferred_keys WHERE retry_at > now() + '30 s' AND failing_seconds = 3599";
    world.until_count(rescheduled, 1).await?;

    emit(&world, "healthy", 1).await?;
    world.until_count("outbox", 1).await?;
    world.execute("UPDATE outbox_deferred_keys SET retry_at = now()").await?;
    assert_has(&service.line("message", "event parked").await?["error"], "400");
    Ok(())
}

#[tokio::test]
async fn gone_for_one_key_pauses_no_other_and_is_reported_by_check() -> Result<()> {
    let (world, _) = start_with_failing_keys(StatusCode::GONE).await?;
    let _service = world.start().await?;
    emit(&world, "bad", 1).await?;
    world.until_count("outbox_deferred_keys", 1).await?;
    assert_has(run(&world.launch, "check").await?.stdout, "failing: the webhook answered 410 Gone");
    Ok(())
}

#[tokio::test]
async fn newly_deferred_key_is_retried_ahead_of_keys_that_keep_failing() -> Result<()> {
    let (world, _) = start_with_failing_keys(StatusCode::INTERNAL_SERVER_ERROR).await?;
    run(&world.launch, "migrate").await?;
    world.insert_events("'bad-' || n", 10_000).await?;
    emit(&world, "healthy", 1).await?;
    world
        .execute(
            "INSERT INTO outbox_deferred_keys
             SELECT '', key, seq, created_at, '500', (key <> 'healthy')::int * 600, false FROM outbox",
        )
        .await?;
    let _service = world.start().await?;
    world.events.at_least(1).await?;
    assert!(world.count("outbox_deferred_keys WHERE retry_at <= now()").await > 5000);
    Ok(())
}
