//! Several topics, other versions' handlers, and a renamed consumer group.

use service::inbox::Handlers;

use super::*;
use crate::brokers::on_brokers;

on_brokers!([
    each_topic_has_its_own_handlers_and_retries,
    unhandled_type_waits_for_a_version_that_handles_or_ignores_it,
    renamed_group_applies_nothing_twice_after_ids_are_pruned,
] on #[cfg(feature = "nats")] nats Nats, #[cfg(feature = "kafka")] kafka Kafka);

async fn each_topic_has_its_own_handlers_and_retries(kind: Kind) -> Result<()> {
    let (world, peer) = start_environment(kind).await?;
    peer.create_topic("prod-billing").await?;
    world.execute("INSERT INTO failing SELECT generate_series(1, 5)").await?;
    let messages: Vec<_> = (0..=5).map(|id| build_event("invoice", id, id)).collect();
    peer.publish("prod-billing", &[], &messages).await?;
    peer.send_to_inbox(&[build_event("test", 0, 0), build_event("invoice", 6, 6)]).await?;

    let billing = Handlers::new().on_with_state("invoice", "billing", record_event);
    let inbox = build_inbox(&world).ignore("").subscribe("billing", billing);
    let launch = world.launch_with("APP_BROKER__TOPICS__BILLING", "prod-billing");
    let _replica = Replica::start(inbox, &launch).await?;
    world.until_count("inbox_messages WHERE failing_seconds > 1", 5).await?;
    world.execute("DELETE FROM failing").await?;
    world.until_count("applied WHERE label = 'billing'", 6).await?;
    world.until_count("applied WHERE label = 'default'", 1).await
}

async fn unhandled_type_waits_for_a_version_that_handles_or_ignores_it(kind: Kind) -> Result<()> {
    let (world, peer) = start_environment(kind).await?;
    world.execute("INSERT INTO failing VALUES ('0')").await?;
    let mut messages: Vec<_> = (1..=20).map(|id| build_event("refund", id, "a")).collect();
    messages.extend([build_event("test", 0, "b"), build_event("audit.read", 21, "a")]);
    messages.push(build_event("unknown\0", 22, "a"));
    peer.send_to_inbox(&messages).await?;
    let old = Replica::start(build_inbox(&world), &world.launch).await?;
    world.until_count("inbox_messages", 23).await?;
    old.stop().await?;

    // The message that failed in a handler is kept, although this version ignores its type.
    world.execute("UPDATE inbox_messages SET retry_at = now() - interval '61 min'").await?;
    let inbox = Inbox::new(world.db.clone()).on_with_state("refund", "new", record_event);
    let _new = Replica::start(inbox.ignore("audit.").ignore("test"), &world.launch).await?;
    world.until_count("inbox_messages WHERE retry_at IS NOT NULL", 0).await?;
    assert_eq!(list_applied(&world, "a").await?, Vec::from_iter((1..=20).map(|id| id.to_string())));
    assert_eq!(world.count("inbox_messages WHERE event_type IN ('test', 'unknown\\0')").await, 2);
    assert_eq!(world.count("inbox_messages").await, 2);
    Ok(())
}

async fn renamed_group_applies_nothing_twice_after_ids_are_pruned(kind: Kind) -> Result<()> {
    let (world, peer) = start_environment(kind).await?;
    peer.send_to_inbox(&[build_event("test", 1, "a"), build_event("test", 2, "a")]).await?;
    let replica = Replica::start(build_inbox(&world), &world.launch).await?;
    world.until_count("applied", 2).await?;
    replica.stop().await?;
    world.execute("UPDATE inbox SET applied_at = now() - interval '31 days'").await?;
    service::inbox::prune(world.db.clone()).await?;

    peer.send_to_inbox(&[build_event("test", 3, "a")]).await?;
    let launch = world.launch_with("APP_BROKER__GROUP", "renamed");
    let _replica = Replica::start(build_inbox(&world), &launch).await?;
    world.until_count("applied WHERE id = '3'", 1).await?;
    assert_eq!(list_applied(&world, "a").await?, ["1", "2", "3"]);
    Ok(())
}
