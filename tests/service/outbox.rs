//! The relay's guarantees that do not depend on the broker.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use axum::http::StatusCode;
use service::outbox::enqueue;

use crate::brokers::{by_key, emit};
use crate::harness::*;

const LEASE_LINE: &str = "lease acquired";

#[tokio::test]
async fn a_write_whose_event_cannot_be_stored_is_not_stored_either() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    world.execute("ALTER TABLE outbox ADD CHECK (false)").await?;
    assert_eq!(send_sample(&service).await?.status, 500);
    assert_eq!(world.count(sample::TABLE).await, 0);
    Ok(())
}

#[tokio::test]
async fn a_late_commit_is_not_skipped_and_no_later_one_of_its_key_overtakes_it() -> Result<()> {
    let world = World::new().await?;
    let _service = world.start().await?;
    let mut late = world.db.begin().await?;
    enqueue(&mut late, "test.happened", "a", &1).await?;
    emit(&world, "b", 1).await?;
    world.events.at_least(1).await?;

    let commit = async {
        world.until_count(BLOCKED, 1).await?;
        Ok(late.commit().await?)
    };
    tokio::try_join!(emit(&world, "a", 2), commit)?;
    assert_eq!(by_key(&world.events.at_least(3).await?)["a"], [1, 2]);
    Ok(())
}

#[tokio::test]
async fn a_slow_key_delays_no_other_and_its_delivery_finishes_at_shutdown() -> Result<()> {
    let gate = Arc::new(tokio::sync::Semaphore::new(0));
    let waiting = gate.clone();
    let world = World::answering(move |event| {
        let waiting = waiting.clone();
        async move {
            if event["subject"] == "slow" {
                _ = waiting.acquire().await;
            }
            StatusCode::OK
        }
    });
    let world = world.await?;
    let service = world.start().await?;
    emit(&world, "slow", 0).await?;
    for number in 0..20 {
        emit(&world, "quick", number).await?;
    }
    world.events.at_least(20).await?;

    service.signal(Signal::TERM);
    service.line("phase", "workers").await?;
    gate.close();
    assert_eq!(clean_exit(&service).await?["outbox_pending"], 0);
    assert_eq!(world.events.all().len(), 21);
    Ok(())
}

#[tokio::test]
async fn a_delivery_that_must_be_cut_off_is_left_for_others_and_is_still_graceful() -> Result<()> {
    let world = World::answering(|_| std::future::pending()).await?;
    let service = world.launch_with("APP_SHUTDOWN__WORKERS", "2s").start().await?;
    send_sample(&service).await?;
    service.signal(Signal::TERM);
    assert_eq!(clean_exit(&service).await?["outbox_pending"], 1);
    Ok(())
}

#[tokio::test]
async fn only_a_verdict_on_the_event_parks_it_and_retry_sends_it_under_the_same_id() -> Result<()> {
    let status = Arc::new(AtomicU16::new(401));
    let answer = status.clone();
    let world = World::answering(move |_| {
        std::future::ready(StatusCode::from_u16(answer.load(Relaxed)).unwrap())
    });
    let world = world.await?;
    let service = world.start().await?;
    emit(&world, "a", 1).await?;
    let failures = async || metric(&service, r#"outbox_deliveries_total{outcome="failed"}"#).await;
    for code in [400, 401, 302, 404, 429, 500] {
        status.store(code, Relaxed);
        let before = failures().await;
        until("another attempt", async || failures().await > before).await?;
    }
    assert_eq!(world.count("outbox WHERE parked_at IS NULL").await, 1);

    status.store(422, Relaxed);
    until("the gauge", async || metric(&service, "outbox_parked_events").await == Some(1.0))
        .await?;
    assert_has(
        run(&world.launch, "outbox").await?.stdout,
        r#"{"events":1,"parked":1,"oldest_age_seconds":0.0,"#,
    );
    let parked: Value = serde_json::from_str(&run(&world.launch, "outbox list").await?.stdout)?;
    assert_has(&parked["error"], "422");
    status.store(200, Relaxed);
    assert_has(run(&world.launch, "outbox retry --all").await?.stdout, "1 will be");
    assert_eq!(world.events.at_least(1).await?[0]["id"], parked["id"]);
    Ok(())
}

#[tokio::test]
async fn the_lease_is_surrendered_at_a_shutdown() -> Result<()> {
    let world = World::new().await?;
    let first = world.start().await?;
    first.line("message", LEASE_LINE).await?;
    first.stop().await?;
    assert_eq!(world.count("outbox_lease WHERE expires_at < now()").await, 1);
    Ok(())
}

#[tokio::test]
async fn a_frozen_owner_is_replaced_within_ten_seconds_and_steps_down_when_it_wakes() -> Result<()>
{
    let world = World::new().await?;
    let owner = world.start().await?;
    owner.line("message", LEASE_LINE).await?;
    let _standby = world.start().await?;
    owner.signal(Signal::STOP);
    emit(&world, "a", 1).await?;
    tokio::time::timeout(ms(10_000), world.events.at_least(1)).await??;

    owner.signal(Signal::CONT);
    until("it to step down", async || metric(&owner, "outbox_lease_held").await == Some(0.0)).await
}

#[tokio::test]
async fn lease_and_retries_recover_when_the_database_clock_is_set_back() -> Result<()> {
    let world = World::new().await?;
    run(&world.launch, "migrate").await?;
    emit(&world, "a", 1).await?;
    // What a killed holder has left, as seen by a clock that is an hour behind.
    world
        .execute(
            "UPDATE leases SET holder = gen_random_uuid(), expires_at = now() + '1 hour';
             UPDATE outbox_checkpoint SET paused_during = tstzrange(now() + '55 min', now() + '56 min');
             INSERT INTO outbox_deferred_keys VALUES ('', 'a', 1, now() + '1 hour', '500', 0, false)",
        )
        .await?;
    let _service = world.start().await?;
    assert_eq!(world.events.at_least(1).await?[0]["subject"], "a");
    world.until_count("outbox_deferred_keys", 0).await
}

#[tokio::test]
async fn events_are_delivered_after_the_sequence_is_set_back() -> Result<()> {
    let world = World::new().await?;
    let _service = world.start().await?;
    for reset in ["SELECT setval('outbox_seq_seq', 1)", "TRUNCATE outbox RESTART IDENTITY"] {
        world.insert_events("n", 50).await?;
        world.until_count("outbox_checkpoint WHERE first_seq > 50", 1).await?;
        world.execute(reset).await?;
        emit(&world, "a", 1).await?;
        world.until_count("outbox", 0).await?;
        world.until_count("outbox_checkpoint WHERE first_seq < 50", 1).await?;
    }
    assert_eq!(by_key(&world.events.all())["a"].len(), 2);
    Ok(())
}

#[tokio::test]
async fn open_transaction_keeps_its_event_from_being_passed_by_the_checkpoint() -> Result<()> {
    let world = World::new().await?;
    let first = world.start().await?;
    let mut open = world.db.begin().await?;
    enqueue(&mut open, "test.happened", "late", &1).await?;
    world.insert_events("n", 10).await?;
    world.events.at_least(10).await?;
    // Longer than the intervals of the writer check and of the checkpoint.
    sleep(ms(1500)).await;
    first.stop().await?;
    open.commit().await?;
    let _second = world.start().await?;
    assert_eq!(world.events.at_least(11).await?[10]["subject"], "late");
    Ok(())
}

#[tokio::test]
async fn too_many_keys_in_one_transaction_give_an_error_that_names_the_limit() -> Result<()> {
    let settings = ["max_locks_per_transaction=10", "max_connections=10", "fsync=off"];
    let postgres = xtask::local::Postgres::temporary(&settings).await?;
    run(&Launch::new(BINARY, &postgres.url("postgres"), ""), "migrate").await?;
    let mut transaction = sqlx::PgPool::connect(&postgres.url("postgres")).await?.begin().await?;
    for key in 0..20_000 {
        if let Err(error) = enqueue(&mut transaction, "test.happened", &key.to_string(), &()).await
        {
            assert!(!service::db::is_outage(&error));
            assert_has(error, "raise max_locks_per_transaction");
            return Ok(());
        }
    }
    panic!("the lock table did not fill");
}

#[tokio::test]
async fn discard_all_needs_confirmation_and_resumes_the_keys() -> Result<()> {
    let world = World::answering(async |event| {
        if event["data"] == "invalid" { StatusCode::UNPROCESSABLE_ENTITY } else { StatusCode::OK }
    })
    .await?;
    let _service = world.start().await?;
    for (key, data) in [("a", "invalid"), ("b", "invalid"), ("a", "valid")] {
        emit(&world, key, data).await?;
    }
    world.until_count("outbox WHERE parked_at IS NOT NULL", 2).await?;
    let unconfirmed = run(&world.launch, "outbox discard --all").await?;
    assert_eq!((unconfirmed.code, world.count("outbox").await), (2, 3));
    assert_has(unconfirmed.stderr, "--yes");
    assert_eq!(run(&world.launch, "outbox discard --all --yes").await?.stdout.lines().count(), 2);
    assert_eq!(world.events.at_least(1).await?[0]["data"], "valid");
    world.until_count("outbox_deferred_keys", 0).await
}

#[tokio::test]
async fn sequence_that_is_behind_a_stored_event_is_repaired() -> Result<()> {
    let world = World::new().await?;
    run(&world.launch, "migrate").await?;
    world
        .execute(
            "INSERT INTO outbox (seq, key, type, data, parked_at) OVERRIDING SYSTEM VALUE
             VALUES (5000, 'parked', 'test.happened', '1', now())",
        )
        .await?;
    let _service = world.start().await?;
    world.until_count("outbox_checkpoint WHERE first_seq = 5001", 1).await?;
    emit(&world, "a", 1).await?;
    world.until_count("outbox_checkpoint WHERE first_seq = 5002", 1).await?;
    assert_eq!(world.events.all().len(), 1);
    Ok(())
}
