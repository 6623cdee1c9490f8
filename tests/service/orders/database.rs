//! The orders' routes on a database that is configured, changed or loaded in unusual ways.

use futures_util::future::try_join_all;

use super::{call, place};
use crate::harness::*;
use crate::sessions::alter_database;

#[tokio::test]
async fn racing_cancels_succeed_under_a_default_of_repeatable_read() -> Result<()> {
    let world = World::new().await?;
    alter_database(&world, "SET default_transaction_isolation = 'repeatable read'").await?;
    let service = world.start().await?;
    for _ in 0..10 {
        let cancel = format!("POST /v1/orders/{}/cancel", place(&service).await?);
        let responses = try_join_all((0..8).map(|_| call(&service, "alice", &cancel))).await?;
        assert!(responses.iter().all(|response| response.status == 200));
    }
    Ok(())
}

#[tokio::test]
async fn changed_column_type_causes_no_500_and_one_retry_at_most() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    let cancel = format!("POST /v1/orders/{}/cancel", place(&service).await?);
    try_join_all((0..50).map(|_| call(&service, "alice", &cancel))).await?;
    sleep(ms(1000)).await;
    world.execute("ALTER TABLE orders ALTER currency TYPE varchar(300)").await?;
    let mut statuses = Vec::new();
    for _ in 0..20 {
        statuses.push(call(&service, "alice", &cancel).await?.status);
    }
    statuses.retain(|&status| status != 200);
    assert!(matches!(statuses[..], [] | [503]), "{statuses:?}");
    Ok(())
}

// The proxy must not wait for the clients' thread.
#[tokio::test(flavor = "multi_thread")]
async fn flood_of_lists_starves_neither_writes_nor_other_callers_nor_the_relay() -> Result<()> {
    let world = World::new().await?;
    assert_eq!(run(&world.launch, "migrate").await?.code, 0);
    let postgres = world.get_database_addr();
    let network = Proxy::start_with_delay(vec![postgres], ms(30)).await?;
    let url = &world.launch.variables["DATABASE_URL"];
    let url = url.replace(&postgres.to_string(), &network.addr.to_string());
    let mut launch = world.launch_with("DATABASE_URL", url);
    launch.keeps_request_lines = false;
    let service = launch.start().await?;

    let list = request_as("alice", "GET /v1/orders", &[], "");
    let flood = try_join_all((0..400).map(async |index| -> Result<()> {
        sleep(ms(index * 4)).await;
        let mut connection = Connection::open(service.addr).await?;
        loop {
            connection.call(&list).await?;
        }
    }));
    let other_work = async {
        service.line("message", "no database connection is available").await?;
        for _ in 0..5 {
            let cancel = format!("POST /v1/orders/{}/cancel", place(&service).await?);
            for (subject, target) in [("alice", &*cancel), ("bob", "GET /v1/orders")] {
                assert_eq!(call(&service, subject, target).await?.status, 200, "{target}");
            }
        }
        world.events.at_least(10).await
    };
    tokio::select! {
        result = flood => drop(result?),
        result = other_work => drop(result?),
    }
    assert!(!service.logs().iter().any(|line| line["message"] == "outbox poll failed"));
    Ok(())
}

/// The reason for the order of steps in docs/postgres.md: readers first, writers in the next deploy.
#[tokio::test]
async fn enum_value_of_a_newer_version_fails_the_list_and_names_the_value() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    place(&service).await?;
    world.execute("ALTER TYPE order_status ADD VALUE 'shipped'").await?;
    assert_eq!(call(&service, "alice", "GET /v1/orders").await?.status, 200);
    world.execute("UPDATE orders SET status = 'shipped'").await?;
    assert_eq!(call(&service, "alice", "GET /v1/orders").await?.status, 500);
    assert_has(&service.line("level", "ERROR").await?["error"], "shipped");
    Ok(())
}
