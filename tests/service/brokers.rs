//! One suite for all brokers: NATS's real server, librdkafka's mock cluster, and a real receiver.

use std::collections::{BTreeMap, HashSet};

use service::outbox::{enqueue, enqueue_to};

use crate::harness::*;
use crate::peer::{Kind, Peer};

/// Makes a test of each function that it names, for each broker that it names.
macro_rules! on_brokers {
    ($tests:tt on $($(#[$condition:meta])* $module:ident $kind:ident),*) => {
        $($(#[$condition])* mod $module { $crate::brokers::on_brokers!($kind $tests); })*
    };
    ($kind:ident [$($test:ident),* $(,)?]) => {$(
        #[tokio::test]
        async fn $test() -> anyhow::Result<()> {
            super::$test(super::Kind::$kind).await
        }
    )*};
}
pub(crate) use on_brokers;

on_brokers!([
    each_key_keeps_its_order_across_replicas_and_a_restart,
    an_outage_parks_nothing_and_leaves_the_api_serving,
    with_the_broker_down_a_shutdown_is_quick_graceful_and_counts_the_backlog,
    an_event_that_is_too_large_is_parked_and_holds_back_only_its_key,
    check_tells_whether_the_broker_answers,
    named_topic_is_ordered_apart_from_the_default_topic,
] on webhook Webhook, #[cfg(feature = "nats")] nats Nats, #[cfg(feature = "kafka")] kafka Kafka);

pub async fn emit(world: &World, key: &str, data: impl serde::Serialize) -> Result<()> {
    let mut transaction = world.db.begin().await?;
    enqueue(&mut transaction, "test.happened", key, &data).await?;
    Ok(transaction.commit().await?)
}

/// The data of each key's first deliveries, in the order in which they came.
pub fn by_key(events: &[Value]) -> BTreeMap<&str, Vec<&Value>> {
    let (mut seen, mut keys) = (HashSet::new(), BTreeMap::<_, Vec<_>>::new());
    for event in events.iter().filter(|event| seen.insert(event["id"].as_str())) {
        keys.entry(event["subject"].as_str().unwrap()).or_default().push(&event["data"]);
    }
    keys
}

async fn each_key_keeps_its_order_across_replicas_and_a_restart(kind: Kind) -> Result<()> {
    let (world, peer) = Peer::start(kind).await?;
    let replicas = [world.start().await?, world.start().await?];
    replicas[0].line("message", "lease acquired").await?;
    let keys = ["a", "b.*>", "ключ 鍵", "line\r\nbreak", "e"];
    for number in 0..100 {
        emit(&world, keys[number % 5], number).await?;
        if number == 50 {
            replicas[0].signal(Signal::TERM);
        }
    }
    world.until_count("outbox", 0).await?;

    let events = peer.events().await?;
    for (first, key) in keys.into_iter().enumerate() {
        assert_eq!(by_key(&events)[key], (first..100).step_by(5).collect::<Vec<_>>());
    }
    assert_eq!([&events[0]["specversion"], &events[0]["type"]], ["1.0", "test.happened"]);
    Ok(())
}

async fn an_outage_parks_nothing_and_leaves_the_api_serving(kind: Kind) -> Result<()> {
    let (world, mut peer) = Peer::start(kind).await?;
    peer.stop();
    let service = world.launch_with("APP_BROKER__TIMEOUT", "1s").start().await?;
    assert_eq!(send_sample(&service).await?.status, 201);
    service.line("message", "delivery failed").await?;
    assert_eq!(get(service.admin, "/readyz").await?.status, 200);
    assert_eq!(world.count("outbox WHERE parked_at IS NULL").await, 1);

    peer.restart().await?;
    world.until_count("outbox", 0).await?;
    assert_eq!(by_key(&peer.events().await?).len(), 1);
    Ok(())
}

async fn with_the_broker_down_a_shutdown_is_quick_graceful_and_counts_the_backlog(
    kind: Kind,
) -> Result<()> {
    let (world, mut peer) = Peer::start(kind).await?;
    let service = world.start().await?;
    send_sample(&service).await?;
    world.until_count("outbox", 0).await?;
    peer.stop();
    for _ in 0..3 {
        send_sample(&service).await?;
    }
    sleep(ms(500)).await;
    service.signal(Signal::TERM);
    let report = clean_exit(&service).await?;
    assert_eq!(report["outbox_pending"], 3);
    assert!(report["duration_seconds"].as_f64() < Some(1.5), "{report}");
    Ok(())
}

async fn an_event_that_is_too_large_is_parked_and_holds_back_only_its_key(
    kind: Kind,
) -> Result<()> {
    let (world, peer) = Peer::start(kind).await?;
    let service = world.start().await?;
    emit(&world, "stuck", "x".repeat(2 << 20)).await?;
    emit(&world, "stuck", "behind it").await?;
    service.line("message", "event parked").await?;
    emit(&world, "free", "passes").await?;
    world.until_count("outbox", 2).await?;
    assert_eq!(by_key(&peer.events().await?).into_keys().collect::<Vec<_>>(), ["free"]);

    let parked: Value = serde_json::from_str(&run(&world.launch, "outbox list").await?.stdout)?;
    let discard = format!("outbox discard {}", parked["id"].as_str().unwrap());
    assert!(run(&world.launch, &discard).await?.stdout.len() > 2 << 20);
    world.until_count("outbox", 0).await?;
    assert_eq!(by_key(&peer.events().await?)["stuck"], ["behind it"]);
    Ok(())
}

async fn named_topic_is_ordered_apart_from_the_default_topic(kind: Kind) -> Result<()> {
    let (world, peer) = Peer::start(kind).await?;
    #[cfg(feature = "kafka")]
    if let Peer::Kafka(_) = peer {
        peer.create_topic("prod.audit").await?;
    }
    let service = world.launch_with("APP_BROKER__TOPICS__AUDIT_LOG", "prod.audit").start().await?;
    emit(&world, "a", "x".repeat(2 << 20)).await?;
    service.line("message", "event parked").await?;
    let mut transaction = world.db.begin().await?;
    for number in 0..3 {
        enqueue_to(&mut transaction, "audit-log", "test.happened", "a", &number).await?;
    }
    let error =
        enqueue_to(&mut transaction, "audit.>", "test.happened", "a", &0).await.unwrap_err();
    assert_has(error, "`topic` must be");
    transaction.commit().await?;
    world.until_count("outbox", 1).await?;
    assert_eq!(by_key(&peer.read_topic("prod.audit").await?)["a"], [0, 1, 2]);
    Ok(())
}

async fn check_tells_whether_the_broker_answers(kind: Kind) -> Result<()> {
    let (world, mut peer) = Peer::start(kind).await?;
    let launch = world.launch_with("APP_BROKER__TIMEOUT", "2s");
    assert_has(run(&launch, CHECK).await?.stdout, "ok      broker");
    peer.stop();
    let failed = run(&launch, "check").await?;
    assert_eq!(failed.code, 1);
    assert_has(failed.stderr, "FAILED  broker");
    Ok(())
}

#[cfg(feature = "nats")]
#[tokio::test]
async fn nats_with_tls_and_a_password_takes_events_and_a_wrong_one_parks_nothing() -> Result<()> {
    let tls = Certificate::new()?;
    let nats = xtask::local::Nats::temporary(&format!(
        "tls {{ cert_file: {:?}, key_file: {:?} }}\nauthorization {{ user: app, password: \"p@ss\" }}",
        tls.path("cert"),
        tls.path("key"),
    ))
    .await?;
    let world = World::new().await?.with("APP_BROKER__CA_PATH", tls.path("cert"));
    let url = |password| format!("nats://app:{password}@127.0.0.1:{}", nats.port);

    let wrong = world.launch_with("APP_BROKER__URL", url("hunter2"));
    assert_has(run(&wrong, "check").await?.stderr.to_lowercase(), "authorization");
    let service = wrong.start().await?;
    send_sample(&service).await?;
    service.line("message", "delivery failed").await?;
    assert_eq!(service.stop().await?.report["outbox_pending"], 1);
    assert!(!json!(service.logs()).to_string().contains("hunter2"));

    let _service = world.launch_with("APP_BROKER__URL", url("p%40ss")).start().await?;
    world.until_count("outbox", 0).await
}

#[cfg(feature = "kafka")]
#[tokio::test]
async fn kafka_partitions_keys_as_java_clients_do() -> Result<()> {
    let (world, peer) = Peer::start(Kind::Kafka).await?;
    let _service = world.start().await?;
    // Hashes from Apache Kafka's own test of murmur2.
    let hashes = [("21", -973932308), ("foobar", -790332482), ("abc", 479470107_i32)];
    for (key, _) in hashes {
        emit(&world, key, ()).await?;
    }
    world.until_count("outbox", 0).await?;
    let placed = peer.kcat(&["-C", "-e", "-t", xtask::NAME, "-f", "%k in %p\n"], "")?;
    for (key, hash) in hashes {
        assert_has(&placed, &format!("{key} in {}", (hash & i32::MAX) % crate::peer::PARTITIONS));
    }
    Ok(())
}

#[cfg(feature = "kafka")]
#[tokio::test]
async fn kafka_batch_that_is_too_large_parks_none_of_its_events() -> Result<()> {
    use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
    let (world, peer) = Peer::start(Kind::Kafka).await?;
    let Peer::Kafka(cluster) = &peer else { unreachable!() };
    let too_large = RDKafkaRespErr::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE;
    cluster.request_errors(RDKafkaApiKey::Produce, &[too_large]);
    let _service = world.start().await?;
    world.insert_events("n", 200).await?;
    world.until_count("outbox", 0).await?;
    assert_eq!(by_key(&peer.events().await?).len(), 200);
    Ok(())
}
