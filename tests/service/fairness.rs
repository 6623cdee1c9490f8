//! What anonymous clients and one greedy caller leave for everyone else.

use futures_util::future::try_join_all;

use crate::harness::*;

async fn call_as(service: &Service, subject: &str, body: &str) -> Result<u16> {
    Ok(wire::call(service.addr, &request_as(subject, "GET /json/2", &[], body)).await?.status)
}

#[tokio::test]
async fn slow_bodies_of_anonymous_or_greedy_clients_do_not_block_other_callers() -> Result<()> {
    let service = example("misbehaving")?.with("APP_HTTP__BODY_TIMEOUT", "60s").start().await?;
    let body = " ".repeat(128 * 1024);
    let count_refusals = || {
        let is_refusal = |line: &&Value| line["error"].to_string().contains("too many bodies");
        service.logs().iter().filter(is_refusal).count()
    };
    let mut unfinished = Vec::new();
    for request in [
        wire::request("GET /openapi.json", &[], &body),
        request_as("greedy", "GET /json/2", &[], &body),
    ] {
        // One caller's share of the budget holds 112 of these.
        let expected_count = count_refusals() + 140 - 112;
        for _ in 0..140 {
            // A refused connection may be reset before the rest is written.
            unfinished.extend(begin(&service, &request[..request.len() - 1]).await);
        }
        until("the refusals", async || count_refusals() >= expected_count).await?;
        assert_eq!(call_as(&service, "alice", &body).await?, 200);
    }
    Ok(())
}

#[tokio::test]
async fn request_slots_have_a_reserve_for_other_callers() -> Result<()> {
    let service = example("misbehaving")?.with("APP_HTTP__MAX_REQUESTS", 16).start().await?;
    let greedy = request_as("greedy", "GET /authenticated/sleep/9000", &[], "");
    let requests = [greedy, get_request("/sleep/9000")];
    let _running = try_join_all((0..32).map(|index| begin(&service, &requests[index % 2]))).await?;
    let count_lines = |field: &str, value: Value| {
        service.logs().iter().filter(|line| line[field] == value).count()
    };
    until("4 refusals", async || count_lines("status", json!(503)) == 4).await?;
    until("28 handlers", async || count_lines("message", json!("asleep")) == 28).await?;
    assert_eq!(call_as(&service, "alice", "").await?, 200);
    Ok(())
}

#[tokio::test]
async fn idle_anonymous_connections_are_evicted_for_new_ones() -> Result<()> {
    let service = example("misbehaving")?.with("APP_HTTP__MAX_CONNECTIONS", 4).start().await?;
    let request = request_as("alice", "GET /json/2", &[], "");
    let mut authenticated = Connection::open(service.addr).await?;
    authenticated.call(&request).await?;
    let mut anonymous = Vec::new();
    for _ in 0..3 {
        anonymous.push(begin(&service, &get_request("/sleep/0")).await?);
        anonymous.last_mut().unwrap().response().await?;
    }
    sleep(ms(1100)).await;
    assert_eq!(call_as(&service, "bob", "").await?, 200);
    assert_eq!(anonymous[0].rest().await?, "");
    assert_eq!(authenticated.call(&request).await?.status, 200);
    Ok(())
}
