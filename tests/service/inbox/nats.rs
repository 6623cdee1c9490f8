//! What the reader adds to a NATS consumer: order after a crash, and topic changes.

use async_nats::jetstream::consumer::PullConsumer;
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::AsyncWriteExt;
use xtask::local::Nats;

use super::*;
use crate::peer::get_inbox_topic;

fn get_server(peer: &Peer) -> &Nats {
    let Peer::Nats(nats) = peer else { unreachable!() };
    nats
}

#[tokio::test]
async fn messages_that_another_reader_never_acknowledged_are_applied_first() -> Result<()> {
    let (world, peer) = start_environment(Kind::Nats).await?;
    let replica = Replica::start(build_inbox(&world), &world.launch).await?;
    send_events(&peer, 0..1).await?;
    world.until_count("applied", 1).await?;
    replica.stop().await?;

    // As a reader that is killed before the next one starts.
    let stream = get_server(&peer).stream(&get_inbox_topic()).await?;
    let other: PullConsumer = stream.get_consumer(xtask::NAME).await.unwrap();
    send_events(&peer, 1..60).await?;
    let taken: Vec<_> =
        other.fetch().max_messages(40).messages().await?.try_collect().await.unwrap();
    assert_eq!(taken.len(), 40);
    let _replica = Replica::start(build_inbox(&world), &world.launch).await?;
    assert_applied_in_order(&world, 60).await?;

    // As a frozen reader whose pull request is still open.
    let mut stolen = other.batch().max_messages(5).expires(ms(20_000)).messages().await?;
    send_events(&peer, 60..400).await?;
    stolen.next().await.unwrap().unwrap();
    assert_applied_in_order(&world, 400).await
}

#[tokio::test]
async fn header_that_is_not_utf8_does_not_block_the_topic() -> Result<()> {
    let (world, peer) = start_environment(Kind::Nats).await?;
    let headers = b"NATS/1.0\r\nce-id: 0\r\nce-source: /\r\nce-type: test\r\nce-name: \xe9\r\n\r\n";
    let command =
        format!("HPUB {}.test {size} {size}\r\n", get_inbox_topic(), size = headers.len());
    let mut connection = Connection::open(("127.0.0.1", get_server(&peer).port)).await?;
    connection.send("CONNECT {\"headers\":true}\r\n").await?;
    connection.stream.write_all(&[command.as_bytes(), headers, b"\r\nPING\r\n"].concat()).await?;
    connection.read_through("PONG").await?;
    send_events(&peer, 1..2).await?;

    let _replica = Replica::start(build_inbox(&world), &world.launch).await?;
    world.until_count("applied", 2).await?;
    // A redelivery would break the client's connection again.
    let stream = get_server(&peer).stream(&get_inbox_topic()).await?;
    let is_acknowledged = async || {
        stream
            .consumer_info(xtask::NAME)
            .await
            .is_ok_and(|info| info.ack_floor.stream_sequence == 2)
    };
    until("both acknowledgements", is_acknowledged).await
}

#[tokio::test]
async fn changed_topic_within_one_stream_is_read_from_its_start() -> Result<()> {
    let (world, peer) = start_environment(Kind::Nats).await?;
    peer.create_topic("ev").await?;
    peer.publish("ev.new", &[], &[build_event("test", "new", "a")]).await?;
    peer.publish("ev.old", &[], &[build_event("test", "old", "a")]).await?;
    for (applied_count, topic) in [(1, "ev.old"), (2, "ev.new")] {
        let launch = world.launch_with("APP_BROKER__CONSUME_TOPIC", topic);
        let replica = Replica::start(build_inbox(&world), &launch).await?;
        world.until_count("applied", applied_count).await?;
        replica.stop().await?;
    }
    assert_eq!(list_applied(&world, "a").await?, ["old", "new"]);
    Ok(())
}

#[tokio::test]
async fn subscribing_fails_for_a_missing_topic_or_a_full_subject_and_creates_no_stream()
-> Result<()> {
    let (world, peer) = start_environment(Kind::Nats).await?;
    peer.create_topic("sibling").await?;
    peer.publish("sibling", &[], &[build_event("test", 1, "a")]).await?;
    let settings = service::config::Settings::load(None, &world.launch.variables)?.broker;
    let broker = settings.open().await?;
    for (topic, expected) in [("sibilng", "no stream stores"), ("sibling.test", "not a topic")] {
        let error = broker.subscribe(&settings.resolve_source(topic), &[]).await.err().unwrap();
        assert_has(error, expected);
    }
    assert_eq!(get_server(&peer).jetstream().await?.stream_names().count().await, 2);
    Ok(())
}
