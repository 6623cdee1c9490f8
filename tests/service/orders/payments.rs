//! The consumer, on NATS and on Kafka.

use super::{call, place};
use crate::brokers::on_brokers;
use crate::harness::*;
use crate::peer::{Kind, Peer};

on_brokers!([
    a_payment_is_applied_once_however_often_it_comes,
    a_payment_before_its_order_is_retried_and_an_invalid_one_is_parked,
    at_the_signal_what_is_in_hand_finishes_and_the_rest_is_handed_back,
    check_and_metrics_report_the_subscription,
    blocked_handler_skips_neither_the_outbox_flush_nor_the_return_of_messages,
    consumer_runs_while_requests_hold_every_connection_of_their_pool,
] on #[cfg(feature = "nats")] nats Nats, #[cfg(feature = "kafka")] kafka Kafka);

const PAID: &str = "orders WHERE status = 'paid'";

fn payment(id: &str, order: &str) -> String {
    json!({"specversion": "1.0", "id": id, "source": "/payments", "type": "payment.succeeded",
        "subject": order})
    .to_string()
}

async fn a_payment_is_applied_once_however_often_it_comes(kind: Kind) -> Result<()> {
    let (world, peer) = Peer::start(kind).await?;
    let service = world.start().await?;
    let id = place(&service).await?;
    peer.send_to_inbox(&[payment("1", &id)]).await?;
    world.until_count(PAID, 1).await?;
    assert_eq!(
        service.line("message", "message applied").await?["event_type"],
        "payment.succeeded"
    );
    assert_eq!(call(&service, "alice", &format!("POST /v1/orders/{id}/cancel")).await?.status, 409);

    // Only the record of the message's id now stands between it and a second effect.
    world.execute("UPDATE orders SET status = 'placed'").await?;
    peer.send_to_inbox(&[payment("1", &id)]).await?;
    let duplicates = r#"inbox_messages_total{outcome="duplicate"}"#;
    until("the duplicate", async || metric(&service, duplicates).await == Some(1.0)).await?;
    world.until_count("outbox", 0).await?;
    let types: Vec<_> = peer.events().await?.iter().map(|event| event["type"].clone()).collect();
    assert_eq!(types, ["order.placed", "order.paid"]);

    world.execute("UPDATE inbox SET applied_at = now() - interval '31 days'").await?;
    service::inbox::prune(world.db.clone()).await?;
    assert_eq!(world.count("inbox").await, 0);
    Ok(())
}

async fn a_payment_before_its_order_is_retried_and_an_invalid_one_is_parked(
    kind: Kind,
) -> Result<()> {
    let (world, peer) = Peer::start(kind).await?;
    let early = uuid::Uuid::now_v7().to_string();
    // Sent before there is any consumer.
    peer.send_to_inbox(&["not JSON".into(), payment("1", "no id"), payment("2", &early)]).await?;
    let service = world.start().await?;
    peer.send_to_inbox(&[payment("3", &place(&service).await?)]).await?;
    world.until_count(PAID, 1).await?;
    world.until_count("inbox_failures", 3).await?;
    assert_has(run(&world.launch, "inbox").await?.stdout, r#"{"deferred":1,"parked":2}"#);

    let id = place(&service).await?;
    world.execute(&format!("UPDATE orders SET id = '{early}' WHERE id = '{id}'")).await?;
    world.until_count(PAID, 2).await?;
    let listed = run(&world.launch, "inbox list").await?.stdout;
    let garbage: Value =
        serde_json::from_str(listed.lines().find(|l| l.contains("not JSON")).unwrap())?;
    let discard = format!("inbox discard {}", garbage["id"].as_str().unwrap());
    assert_eq!(run(&world.launch, &discard).await?.stdout, "not JSON\n");
    assert_has(run(&world.launch, "inbox retry --all").await?.stdout, "1 will be");
    world.until_count("inbox_failures WHERE retry_at IS NULL", 1).await
}

async fn at_the_signal_what_is_in_hand_finishes_and_the_rest_is_handed_back(
    kind: Kind,
) -> Result<()> {
    let (world, peer) = Peer::start(kind).await?;
    let service = world.start().await?;
    let mut payments = Vec::new();
    for number in 0..20 {
        payments.push(payment(&number.to_string(), &place(&service).await?));
    }
    let lock = world.lock_table().await?;
    peer.send_to_inbox(&payments).await?;
    until("a message in hand", async || world.count(BLOCKED).await > 0).await?;
    sleep(ms(500)).await;
    service.signal(Signal::TERM);
    service.line("phase", "workers").await?;
    lock.commit().await?;

    let returned = clean_exit(&service).await?["messages_returned"].as_i64().unwrap();
    let paid = world.count(PAID).await;
    assert!((1..=4).contains(&paid) && paid + returned == 20, "{paid} and {returned}");
    let _next = world.start().await?;
    world.until_count(PAID, 20).await
}

async fn check_and_metrics_report_the_subscription(kind: Kind) -> Result<()> {
    let (world, mut peer) = Peer::start(kind).await?;
    let world = world.with("APP_BROKER__TIMEOUT", "1s");
    assert_has(run(&world.launch, CHECK).await?.stdout, "1 replica(s)");
    let misspelt = world.launch_with("APP_BROKER__CONSUME_TOPIC", "paymnets");
    let failed = run(&misspelt, "check").await?;
    assert_eq!(failed.code, 1);
    assert_has(failed.stderr, "paymnets");
    let before_migration = run(&misspelt, CHECK).await?;
    assert_eq!(before_migration.code, 0);
    assert!(
        before_migration.stdout.lines().any(|l| l.starts_with("WARNING") && l.contains("paymnets"))
    );

    let service = world.start().await?;
    let get_gauge = async |name: &str| {
        // Scraping without a pause takes the processor from the handlers.
        sleep(ms(500)).await;
        let series = format!(r#"inbox_{name}{{topic="{}"}}"#, crate::peer::get_inbox_topic());
        metric(&service, &series).await.unwrap_or(f64::NAN)
    };
    until("the subscription", async || get_gauge("subscription_up").await == 1.0).await?;

    let order_id = place(&service).await?;
    let lock = world.lock_table().await?;
    // More than a reader takes at a time, so that some stay at the broker.
    peer.send_to_inbox(&Vec::from_iter((0..400).map(|id| payment(&id.to_string(), &order_id))))
        .await?;
    let is_lagging =
        async || get_gauge("lag_seconds").await > 1.0 && get_gauge("lag_messages").await > 100.0;
    until("a lag", is_lagging).await?;
    lock.commit().await?;
    until("no lag", async || {
        get_gauge("lag_seconds").await + get_gauge("lag_messages").await == 0.0
    })
    .await?;

    peer.stop();
    #[cfg(feature = "kafka")]
    if let Peer::Kafka(cluster) = &peer {
        let unknown = rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_UNKNOWN_TOPIC_OR_PART;
        cluster.topic_error(&crate::peer::get_inbox_topic(), unknown)?;
    }
    service.line("message", "subscription is down").await?;
    assert_eq!(get_gauge("subscription_up").await, 0.0);
    Ok(())
}

#[cfg(feature = "nats")]
#[tokio::test]
async fn check_fails_for_each_missing_nats_permission_and_consumes_nothing() -> Result<()> {
    let (name, inbox) = (xtask::NAME, crate::peer::get_inbox_topic());
    let denied_subjects = [
        format!("{name}.>"),
        "$JS.ACK.>".to_owned(),
        "$JS.API.CONSUMER.MSG.NEXT.>".to_owned(),
        "$JS.API.STREAM.MSG.GET.>".to_owned(),
        "$JS.API.STREAM.INFO.>".to_owned(),
    ];
    let users = denied_subjects.iter().enumerate().map(|(index, subject)| {
        format!("{{user: u{index}, password: p, permissions: {{publish: {{deny: {subject:?}}}}}}},")
    });
    let users: String = users.collect();
    let config = format!(
        "no_auth_user: admin\nauthorization {{users: [{users} {{user: admin, password: p}}]}}"
    );
    let nats = xtask::local::Nats::temporary(&config).await?;
    let world = World::new().await?.with("APP_BROKER__URL", nats.url());
    let service = world.start().await?;
    let id = place(&service).await?;
    let jetstream = nats.jetstream().await?;
    let has_consumer =
        async || jetstream.get_stream(&inbox).await.ok()?.consumer_info(name).await.ok();
    until("the consumer", async || has_consumer().await.is_some()).await?;
    service.stop().await?;
    jetstream.publish(format!("{inbox}.payment"), payment("1", &id).into()).await?.await?;

    assert_eq!(run(&world.launch, CHECK).await?.code, 0);
    for (index, subject) in denied_subjects.iter().enumerate() {
        let launch = world.launch_with("APP_BROKER__USERNAME", format!("u{index}"));
        let output = run(&launch.with("APP_BROKER__PASSWORD", "p"), "check").await?;
        assert_eq!(output.code, 1, "{subject}: {output:?}");
        assert_has(output.stderr, &format!("Publish to \"{}", subject.trim_end_matches('>')));
    }
    let consumer = has_consumer().await.unwrap();
    assert_eq!((consumer.num_pending, consumer.delivered.consumer_sequence), (1, 0));
    assert_eq!(nats.events().await?.len(), 1);
    Ok(())
}

async fn blocked_handler_skips_neither_the_outbox_flush_nor_the_return_of_messages(
    kind: Kind,
) -> Result<()> {
    // By default the handler times out within the budgets. With a short `drain` it is abandoned.
    for (drain, exit_code) in [("", 0), ("100ms", 1)] {
        let (world, peer) = Peer::start(kind).await?;
        let service = world.launch_with("APP_SHUTDOWN__DRAIN", drain).start().await?;
        let id = place(&service).await?;
        let mut lock = world.db.begin().await?;
        sqlx::raw_sql("SELECT FROM orders FOR UPDATE").execute(&mut *lock).await?;
        peer.send_to_inbox(&["1", "2", "3"].map(|number| payment(number, &id))).await?;
        world.until_count(BLOCKED, 1).await?;
        place(&service).await?;

        let exit = service.stop().await?;
        assert_eq!(exit.code, Some(exit_code), "{}", exit.report);
        assert_eq!([&exit.report["outbox_pending"], &exit.report["messages_returned"]], [0, 2]);
        assert_eq!(peer.events().await?.len(), 2);
    }
    Ok(())
}

async fn consumer_runs_while_requests_hold_every_connection_of_their_pool(
    kind: Kind,
) -> Result<()> {
    let (world, peer) = Peer::start(kind).await?;
    let service = world.launch_with("APP_HTTP__REQUEST_TIMEOUT", "1m");
    let service = service.with("APP_DATABASE__STATEMENT_TIMEOUT", "1m").start().await?;
    let cancel = format!("POST /v1/orders/{}/cancel", place(&service).await?);
    let mut lock = world.db.begin().await?;
    sqlx::raw_sql("SELECT FROM orders FOR UPDATE").execute(&mut *lock).await?;
    let id = place(&service).await?;
    let mut blocked = Vec::new();
    for _ in 0..10 {
        blocked.push(begin(&service, &request_as("alice", &cancel, &[], "")).await?);
    }
    world.until_count(BLOCKED, 7).await?;
    peer.send_to_inbox(&[payment("1", &id)]).await?;
    world.until_count(PAID, 1).await?;
    world.until_count("outbox", 0).await
}
