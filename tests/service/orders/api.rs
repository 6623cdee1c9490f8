//! Each route, as its customer and as a stranger.

use super::{call, place, place_request};
use crate::brokers::by_key;
use crate::harness::*;
use crate::http::assert_problem;

#[tokio::test]
async fn an_order_is_placed_read_and_cancelled_once_with_an_event_for_each_change() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    let body =
        r#"{"currency":"eur","items":[{"sku":"茶 'чай'; --","quantity":2,"unit_price":1250}]}"#;
    let placed = wire::call(service.addr, &place_request("alice", "k", body)).await?;
    let (order, path) = (placed.json(), placed.header("location").unwrap());
    let facts = ["customer_id", "status", "version", "currency", "total"].map(|name| &order[name]);
    assert_eq!(json!(facts), json!(["alice", "placed", 1, "EUR", 2500]));
    assert_eq!(order["items"][0]["sku"], "茶 'чай'; --");
    assert_eq!(call(&service, "alice", &format!("GET {path}")).await?.json(), order);

    let cancel = format!("POST {path}/cancel");
    let cancelled = call(&service, "alice", &cancel).await?.json();
    assert_eq!(json!([cancelled["status"], cancelled["version"]]), json!(["cancelled", 2]));
    assert_eq!(call(&service, "alice", &cancel).await?.json(), cancelled);
    world.until_count("outbox", 0).await?;
    let events = world.events.all();
    assert_eq!(by_key(&events)[order["id"].as_str().unwrap()], [&order, &cancelled]);
    assert_eq!([&events[0]["type"], &events[1]["type"]], ["order.placed", "order.cancelled"]);
    Ok(())
}

#[tokio::test]
async fn a_bad_order_is_a_422_that_names_its_field() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    let many = format!("[{}", r#"{"sku":"a","quantity":1,"unit_price":1},"#.repeat(100));
    for (good, bad, field) in [
        ("EUR", "EURO", "currency"),
        (r#""currency":"EUR","#, "", "currency"),
        ("tea", r"te\u0000a", "items[0].sku"),
        (":2,", ":0,", "items[0].quantity"),
        (":2,", ":2.5,", "items[0].quantity"),
        ("1250", "-1", "items[0].unit_price"),
        ("1250", "9223372036854775808", "items[0].unit_price"),
        ("1250", "9007199254740991", "items"),
        ("1250", r#"1250,"discount":1"#, "items[0].discount"),
        ("[", &many, "items"),
    ] {
        let request = place_request("alice", "k", &sample::BODY.replace(good, bad));
        let response = wire::call(service.addr, &request).await?;
        assert_problem(&response, 422);
        assert_eq!(response.json()["field"], field);
    }
    assert_eq!(world.count("orders").await, 0);
    Ok(())
}

#[tokio::test]
async fn pages_run_newest_first_and_are_not_shifted_by_new_orders() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    let mut ids = Vec::new();
    for _ in 0..6 {
        ids.insert(0, place(&service).await?);
    }
    let (mut listed, mut cursor) = (Vec::new(), Some(String::new()));
    while let Some(at) = cursor {
        let page = call(&service, "alice", &format!("GET /v1/orders?limit=2{at}")).await?;
        listed.extend(page.json()["orders"].as_array().unwrap().iter().map(|o| o["id"].clone()));
        cursor = page.json()["next_cursor"].as_str().map(|next| format!("&cursor={next}"));
        place(&service).await?;
    }
    assert_eq!(listed, ids);
    for (query, field) in [("limit=101", "limit"), ("limit=x", "limit"), ("cursor=", "cursor")] {
        let refused = call(&service, "alice", &format!("GET /v1/orders?{query}")).await?;
        assert_eq!((refused.status, &refused.json()["field"]), (422, &json!(field)));
    }
    Ok(())
}

#[tokio::test]
async fn a_list_does_not_read_through_the_newer_orders_of_others() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    // Customer 2 placed a third of the early orders, and none since.
    let seed = "INSERT INTO orders (id, customer_id, currency, items, total, created_at)
                SELECT lpad(to_hex(n), 32, '0')::uuid, n % (3 - n / 15000), 'EUR', '[]', 0, now()
                FROM generate_series(1, 30000) n;
                ANALYZE orders";
    world.execute(seed).await?;
    for _ in 0..100 {
        let page = call(&service, "2", "GET /v1/orders").await?.json();
        assert_eq!(page["orders"].as_array().unwrap().len(), 20);
    }
    // A connection reports its statistics as it ends.
    service.stop().await?;
    let orders = "pg_stat_user_tables WHERE relname = 'orders'";
    world.until_count(&format!("{orders} AND idx_scan >= 100"), 1).await?;
    assert_eq!(world.count(&format!("{orders} AND idx_tup_fetch + seq_tup_read < 5000")).await, 1);
    Ok(())
}

#[tokio::test]
async fn a_stranger_sees_and_changes_nothing() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    let hers = wire::call(service.addr, &place_request("alice", "k", sample::BODY)).await?;
    let path = hers.header("location").unwrap();
    for target in
        [format!("GET {path}"), format!("GET {path}/events"), format!("POST {path}/cancel")]
    {
        assert_problem(&call(&service, "bob", &target).await?, 404);
    }
    let newer = place(&service).await?;
    let page = call(&service, "bob", &format!("GET /v1/orders?cursor={newer}")).await?;
    assert_eq!(page.json()["orders"], json!([]));
    let his = wire::call(service.addr, &place_request("bob", "k", sample::BODY)).await?;
    assert_ne!(his.json()["id"], hers.json()["id"]);
    assert_eq!(world.count("orders WHERE status = 'placed'").await, 3);
    Ok(())
}

#[tokio::test]
async fn a_stream_shows_another_replicas_change_and_ends_cleanly_at_shutdown() -> Result<()> {
    let world = World::new().await?.with("APP_HTTP__MAX_STREAMS", 1);
    let (here, there) = (world.start().await?, world.start().await?);
    let id = place(&here).await?;
    let follow = format!("GET /v1/orders/{id}/events");
    let mut stream = begin(&here, &request_as("alice", &follow, &[], "")).await?;
    let head = stream.read_through(r#""placed""#).await?;
    assert_has(&head, "text/event-stream");
    assert_has(&head, "x-accel-buffering: no");
    assert_problem(&call(&here, "alice", &follow).await?, 503);

    call(&there, "alice", &format!("POST /v1/orders/{id}/cancel")).await?;
    tokio::time::timeout(ms(2000), stream.read_through(r#""cancelled""#)).await??;
    here.signal(Signal::TERM);
    assert!(stream.rest().await?.ends_with("\r\n0\r\n\r\n"));
    clean_exit(&here).await.map(drop)
}

#[tokio::test]
async fn a_stream_and_the_reads_behind_it_outlast_a_failover() -> Result<()> {
    let mut world = World::new().await?;
    let network = world.proxy_database().await?;
    let service = world.start().await?;
    let read = format!("GET /v1/orders/{}", place(&service).await?);
    let mut stream =
        begin(&service, &request_as("alice", &format!("{read}/events"), &[], "")).await?;
    stream.read_through(r#""placed""#).await?;
    // The lock keeps a poll in flight, so that it is on a connection that goes dead.
    let mut lock = world.db.begin().await?;
    sqlx::raw_sql("LOCK orders").execute(&mut *lock).await?;
    world.until_count(BLOCKED, 1).await?;
    network.stall();
    sleep(ms(100)).await;
    network.heal();
    lock.commit().await?;

    world.execute("UPDATE orders SET status = 'paid', version = 2").await?;
    until("a read", async || call(&service, "alice", &read).await.unwrap().status == 200).await?;
    stream.read_through(r#""paid""#).await.map(drop)
}
