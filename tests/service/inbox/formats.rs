//! The forms in which a CloudEvent can arrive.

use super::*;
use crate::brokers::on_brokers;

on_brokers!([
    handler_gets_the_whole_event_in_binary_and_structured_mode,
] on #[cfg(feature = "nats")] nats Nats, #[cfg(feature = "kafka")] kafka Kafka);

async fn handler_gets_the_whole_event_in_binary_and_structured_mode(kind: Kind) -> Result<()> {
    let (world, peer) = start_environment(kind).await?;
    let body = [r#"{"amount":2500}"#.to_owned()];
    for (id, source_header) in [("1", "source"), ("2", "source"), ("3", "from"), ("4", "from")] {
        let attributes = [
            ("specversion", "1.0"),
            ("id", id),
            (source_header, "/a"),
            ("type", "test"),
            ("tenant", "t"),
        ];
        peer.publish(&crate::peer::get_inbox_topic(), &attributes, &body).await?;
    }
    let structured = json!({"specversion": "1.0", "id": "5", "source": "/a", "type": "test", "data_base64": "AP8="});
    peer.send_to_inbox(&[format!("\u{feff}{structured}")]).await?;
    let _replica = Replica::start(build_inbox(&world), &world.launch).await?;
    world.until_count("applied", 3).await?;

    let select = sqlx::query_scalar("SELECT event FROM applied ORDER BY id");
    let events: Vec<Value> = select.fetch_all(&world.db).await?;
    let build_binary = |id| {
        json!({"specversion": "1.0", "id": id, "source": "/a", "type": "test", "tenant": "t",
            "data": {"amount": 2500}})
    };
    assert_eq!(events, [build_binary("1"), build_binary("2"), structured]);

    // The two without a `source` have the same body, and each is parked with its attributes.
    world.until_count("inbox_messages WHERE retry_at IS NULL", 2).await?;
    assert_has(run(&world.launch, "inbox list").await?.stdout, "`source` is missing");
    let discarded = run(&world.launch, "inbox discard --all --yes").await?.stdout;
    assert_has(&discarded, r#""id":"3""#);
    assert_has(&discarded, r#""id":"4""#);
    Ok(())
}

#[cfg(feature = "kafka")]
#[tokio::test]
async fn kafka_consumer_group_protocol_receives_events() -> Result<()> {
    let (world, peer) = start_environment(Kind::Kafka).await?;
    peer.send_to_inbox(&[build_event("test", 1, "a")]).await?;
    let launch = world.launch_with("APP_BROKER__KAFKA__GROUP_PROTOCOL", "consumer");
    let _replica = Replica::start(build_inbox(&world), &launch).await?;
    world.until_count("applied", 1).await
}
