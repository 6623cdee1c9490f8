//! The streams that the service publishes to: an acknowledgement must mean that the event is stored.

use async_nats::jetstream::consumer::pull;
use async_nats::jetstream::stream::{self, RetentionPolicy};
use futures_util::future::try_join_all;
use service::outbox::enqueue_to;
use xtask::NAME;
use xtask::local::{Nats, free_port};

use crate::brokers::emit;
use crate::harness::*;

async fn create_stream(nats: &Nats, config: stream::Config) -> Result<stream::Stream> {
    let config =
        stream::Config { name: NAME.into(), subjects: vec![format!("{NAME}.>")], ..config };
    Ok(nats.jetstream().await?.create_stream(config).await?)
}

#[tokio::test]
async fn interest_stream_without_a_matching_consumer_pauses_only_its_topic() -> Result<()> {
    let nats = Nats::temporary("").await?;
    let config = stream::Config { retention: RetentionPolicy::Interest, ..Default::default() };
    let stream = create_stream(&nats, config).await?;
    let create_consumer = async |name: &str| {
        let filter_subject = format!("{NAME}.{name}.*");
        let config =
            pull::Config { durable_name: Some(name.into()), filter_subject, ..Default::default() };
        stream.create_consumer(config).await
    };
    create_consumer("other").await?;
    let world = World::new().await?.with("APP_BROKER__URL", nats.url());
    let service = world.start().await?;
    emit(&world, "a", 1).await?;
    assert_has(&service.line("message", "delivery failed").await?["error"], "interest retention");
    let mut transaction = world.db.begin().await?;
    enqueue_to(&mut transaction, "audit", "test.happened", "a", &1).await?;
    transaction.commit().await?;
    world.until_count("outbox WHERE topic = 'audit'", 0).await?;
    assert_eq!(world.count("outbox").await, 1);

    create_consumer("test").await?;
    world.until_count("outbox", 0).await?;
    assert_eq!(stream.get_info().await?.state.messages, 1);

    // The relay has just seen the consumer, so the stream acknowledges this event and drops it.
    stream.delete_consumer("test").await?;
    emit(&world, "a", 2).await?;
    world.until_count("outbox_deferred_keys", 1).await?;
    let stored_before = stream.get_info().await?.state.messages;
    create_consumer("test").await?;
    world.until_count("outbox", 0).await?;
    assert_eq!(stream.get_info().await?.state.messages, stored_before + 1);
    Ok(())
}

#[tokio::test]
async fn retention_limit_is_reported_and_not_refused() -> Result<()> {
    let nats = Nats::temporary("").await?;
    create_stream(&nats, stream::Config { max_age: ms(3_600_000), ..Default::default() }).await?;
    let world = World::new().await?.with("APP_BROKER__URL", nats.url());
    let output = run(&world.launch, CHECK).await?;
    assert_eq!(output.code, 0, "{output:?}");
    assert_has(output.stdout, "with max_age 1h; a limit can delete events");
    let _service = world.start().await?;
    emit(&world, "a", 1).await?;
    world.until_count("outbox", 0).await
}

#[tokio::test]
async fn stream_created_on_a_cluster_has_three_replicas() -> Result<()> {
    let ports = [free_port(), free_port(), free_port()];
    let routes = ports.map(|port| format!("nats://127.0.0.1:{port}"));
    let configs = ports.map(|port| {
        format!("server_name: n{port}\ncluster {{name: c, listen: 127.0.0.1:{port}, routes: {routes:?}}}")
    });
    let servers = try_join_all(configs.iter().map(|config| Nats::temporary(config))).await?;
    let jetstream = servers[0].jetstream().await?;
    // The cluster has formed once it can place three replicas.
    let probe = stream::Config { name: "probe".into(), num_replicas: 3, ..Default::default() };
    let create_probe =
        async || tokio::time::timeout(ms(1000), jetstream.create_stream(probe.clone())).await;
    until("the cluster", async || matches!(create_probe().await, Ok(Ok(_)))).await?;

    let world = World::new().await?.with("APP_BROKER__URL", servers[0].url());
    let _service = world.start().await?;
    emit(&world, "a", 1).await?;
    world.until_count("outbox", 0).await?;
    assert_eq!(jetstream.get_stream(NAME).await?.cached_info().config.num_replicas, 3);
    assert_has(run(&world.launch, CHECK).await?.stdout, "3 replica(s)");
    Ok(())
}
