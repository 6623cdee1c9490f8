//! Events with the same source and subject are applied in the broker's order.

use super::*;
use crate::brokers::on_brokers;
use crate::failover::Cluster;

on_brokers!([
    subjects_keep_their_order_on_two_replicas_across_retries_and_a_handover,
    deferred_message_holds_back_only_its_key_until_it_is_parked,
    messages_whose_effects_a_failover_lost_are_applied_again_in_order,
] on #[cfg(feature = "nats")] nats Nats, #[cfg(feature = "kafka")] kafka Kafka);

async fn subjects_keep_their_order_on_two_replicas_across_retries_and_a_handover(
    kind: Kind,
) -> Result<()> {
    let (world, peer) = start_environment(kind).await?;
    world.execute("INSERT INTO failing SELECT generate_series(0, 1499, 37)").await?;
    // Runs of three, so that a subject's messages are received together.
    let messages: Vec<_> = (0..1500).map(|id| build_event("test", id, id / 3 % 300)).collect();
    peer.send_to_inbox(&messages).await?;
    let first = Replica::start(build_inbox(&world), &world.launch).await?;
    until("some progress", async || world.count("applied").await > 100).await?;
    let _second = Replica::start(build_inbox(&world), &world.launch).await?;
    until("more progress", async || world.count("applied").await > 400).await?;
    first.stop().await?;
    world.execute("DELETE FROM failing").await?;

    world.until_count("applied", 1500).await?;
    let inversions =
        "(SELECT id::int <= lag(id::int) OVER (PARTITION BY subject ORDER BY seq) AS is_late
                       FROM applied) pairs WHERE is_late";
    assert_eq!(world.count(inversions).await, 0);
    world.until_count("inbox_messages", 0).await
}

async fn deferred_message_holds_back_only_its_key_until_it_is_parked(kind: Kind) -> Result<()> {
    let (world, peer) = start_environment(kind).await?;
    world.execute("INSERT INTO failing VALUES ('2')").await?;
    peer.send_to_inbox(&[
        build_event("unhandled", 0, "a"),
        build_event("test", 1, "a"),
        build_event("test", 2, "a"),
        build_event("test", 3, "a"),
        build_event("test", 4, "a"),
        build_event("test", 5, "a").replace("/test", "/another-source"),
        build_event("test", 6, "b"),
    ])
    .await?;
    let replica = Replica::start(build_inbox(&world), &world.launch).await?;
    world.until_count("applied", 3).await?;
    world.until_count("inbox_messages", 4).await?;
    replica.stop().await?;
    assert_eq!(world.count("applied WHERE id IN ('1', '5', '6')").await, 3);

    // An hour of failures, and a clock that has been set back by an hour since the last one.
    world
        .execute(
            "UPDATE inbox_messages SET failing_seconds = 3600, retry_at = now() + '1 hour'
             WHERE error = 'told to fail'",
        )
        .await?;
    let _replica = Replica::start(build_inbox(&world), &world.launch).await?;
    world.until_count("applied", 5).await?;
    assert_eq!(list_applied(&world, "a").await?[2..], ["3", "4"]);
    assert_has(run(&world.launch, "inbox").await?.stdout, r#"{"deferred":1,"parked":1}"#);
    Ok(())
}

async fn messages_whose_effects_a_failover_lost_are_applied_again_in_order(
    kind: Kind,
) -> Result<()> {
    let (mut world, peer) = Peer::start(kind).await?;
    let mut cluster = Cluster::start(&mut world).await?;
    create_tables(&world).await?;
    // The mock cluster makes a rejoining member wait for most of the session timeout.
    let launch = world.launch_with("APP_BROKER__KAFKA__GROUP_PROTOCOL", "consumer");
    let _replica = Replica::start(build_inbox(&world), &launch).await?;
    send_events(&peer, 0..10).await?;
    world.until_count("inbox_positions WHERE last_offset >= 9", 1).await?;
    // The first failover is followed by new messages, and the second by none.
    for (lost_ids, new_ids) in [(10..20, 20..30), (30..40, 40..40)] {
        let standby = cluster.start_lagging_standby().await?;
        send_events(&peer, lost_ids.clone()).await?;
        world.until_count("applied", lost_ids.end as i64).await?;
        cluster.fail_over(standby).await?;
        send_events(&peer, new_ids.clone()).await?;
        assert_applied_in_order(&world, new_ids.end).await?;
    }
    Ok(())
}
