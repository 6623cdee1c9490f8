//! Counting the exits of replicas that cannot report them.

use crate::harness::*;

const UNREPORTED: &str = "app_shutdown_unreported_total";

/// Has the same effect as a minute in which the database was unreachable.
async fn age_heartbeats(world: &World) -> Result<()> {
    world.execute("UPDATE heartbeats SET seen_at = seen_at - interval '70s', missed_at = missed_at - interval '70s'").await
}

#[tokio::test]
async fn crash_loop_of_a_sole_replica_is_counted_while_it_lasts() -> Result<()> {
    let world = World::new().await?;
    drop(world.start().await?);
    age_heartbeats(&world).await?;
    for restart_count in 0..10 {
        let service = world.start().await?;
        sleep(ms(7000)).await;
        if metric(&service, UNREPORTED).await >= Some(1.0) {
            // The age of a heartbeat alone is no evidence of a death.
            assert!(restart_count > 0);
            return Ok(());
        }
    }
    panic!("no exit was counted");
}

#[tokio::test]
async fn exit_of_a_replica_that_was_listed_as_dead_is_counted() -> Result<()> {
    let world = World::new().await?.with("APP_SHUTDOWN__DRAIN", "100ms");
    let frozen = world.start().await?;
    let _lock = world.lock_table().await?;
    let _request = begin(&frozen, &sample_request()).await?;
    world.until_count(HELD, 1).await?;
    frozen.signal(Signal::STOP);
    world.execute("UPDATE heartbeats SET missed_at = now(), missed_count = 100").await?;
    age_heartbeats(&world).await?;
    let peer = world.start().await?;
    until("the death", async || metric(&peer, UNREPORTED).await == Some(1.0)).await?;

    frozen.signal(Signal::TERM);
    frozen.signal(Signal::CONT);
    assert_eq!(frozen.exit().await?.code, Some(1));
    let ungraceful = r#"app_shutdown_duration_seconds_count{outcome="ungraceful"}"#;
    until("the exit", async || metric(&peer, ungraceful).await == Some(1.0)).await?;
    assert_eq!(world.count("shutdown_reports WHERE report IS NULL").await, 0);
    Ok(())
}
