//! Errors and limits that hold for any route.

use futures_util::future::try_join_all;

use crate::harness::*;

#[track_caller]
pub fn assert_problem(response: &Response, status: u16) {
    let problem = response.json();
    assert_eq!((response.status, &problem["status"]), (status, &json!(status)), "{problem}");
    assert_eq!(response.header("content-type"), Some("application/problem+json"));
    assert_eq!(problem["request_id"], response.header("x-request-id").unwrap());
}

#[tokio::test]
async fn the_frameworks_own_errors_are_problems_too() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    let post = |body: &str| request_as("alice", &format!("POST {}", sample::PATH), &[], body);
    let too_large = post(&" ".repeat(200_000));
    for (request, status) in [
        (get_request("/nowhere"), 404),
        (request_as("alice", &format!("PUT {}", sample::PATH), &[], ""), 405),
        (too_large[..1000].to_owned(), 413),
        (sample_request().replace("application/json", "text/plain"), 415),
        (post(""), 400),
        (post("{"), 400),
        (post(r#"{"surprise":1}"#), 422),
        (post(&"[".repeat(100_000)), 422),
    ] {
        assert_problem(&wire::call(service.addr, &request).await?, status);
    }
    Ok(())
}

#[tokio::test]
async fn a_body_saved_on_windows_works_like_a_clean_one() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    let body = format!("\u{feff}{}\r\n", sample::BODY.replacen('{', "{\r\n", 1));
    let request = request_as("alice", &format!("POST {}", sample::PATH), &[], &body);
    let request = request.replace("application/json", "Application/JSON; charset=UTF-8");
    assert_eq!(wire::call(service.addr, &request).await?.status, 201);
    Ok(())
}

#[tokio::test]
async fn a_panic_or_a_timeout_is_a_problem_that_leaks_nothing() -> Result<()> {
    let service =
        example("misbehaving")?.with("APP_HTTP__REQUEST_TIMEOUT", "300ms").start().await?;
    let panicked = get(service.addr, "/panic").await?;
    assert_problem(&panicked, 500);
    assert!(!panicked.json().to_string().contains("private"));
    assert_has(&service.line("message", "request").await?["error"], "a private detail");
    assert_problem(&get(service.addr, "/sleep/9000").await?, 503);
    Ok(())
}

#[tokio::test]
async fn past_the_limit_on_requests_comes_a_refusal_and_probes_still_answer() -> Result<()> {
    let world = World::new().await?.with("APP_HTTP__MAX_REQUESTS", 1);
    let service = world.start().await?;
    let lock = world.lock_table().await?;
    let mut held = begin(&service, &sample_request()).await?;
    world.until_count(HELD, 1).await?;
    assert_problem(&send_sample(&service).await?, 503);
    assert_eq!(metric(&service, r#"http_server_refused_total{limit="requests"}"#).await, Some(1.0));
    lock.commit().await?;
    assert_eq!(held.response().await?.status, 201);
    Ok(())
}

#[tokio::test]
async fn past_the_limit_on_connections_one_is_closed_at_once() -> Result<()> {
    let service = example("misbehaving")?.with("APP_HTTP__MAX_CONNECTIONS", 3).start().await?;
    let open = try_join_all((0..3).map(|_| Connection::open(service.addr))).await?;
    assert_eq!(Connection::open(service.addr).await?.rest().await?, "");
    drop(open);
    until("a free place", async || get(service.addr, "/sleep/0").await.is_ok()).await
}

#[tokio::test]
async fn responses_that_nobody_reads_hold_bounded_memory() -> Result<()> {
    let service = example("misbehaving")?.start().await?;
    let mut unread = begin(&service, &get_request("/large-json")).await?;
    unread.read_through("201").await?;
    assert_problem(&get(service.addr, "/large-json").await?, 503);
    assert_eq!(get(service.addr, "/sleep/0").await?.status, 200);
    drop(unread);
    until("room", async || get(service.addr, "/large-json").await.unwrap().status == 201).await
}

#[tokio::test]
async fn slow_heads_and_bodies_time_out_and_an_idle_connection_does_not() -> Result<()> {
    let launch = example("misbehaving")?.with("APP_HTTP__HEADER_TIMEOUT", "500ms");
    let service = launch.with("APP_HTTP__BODY_TIMEOUT", "500ms").start().await?;
    let mut idle = Connection::open(service.addr).await?;
    idle.call(&get_request("/sleep/0")).await?;
    let mut head = begin(&service, "GET /sleep/0 HTTP/1.1\r\n").await?;
    let mut body = begin(&service, "GET /sleep/0 HTTP/1.1\r\nContent-Length: 9\r\n\r\nx").await?;
    assert_eq!(head.rest().await?, "");
    assert_problem(&body.response().await?, 408);
    sleep(ms(700)).await;
    assert_eq!(idle.call(&get_request("/sleep/0")).await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn metrics_are_labelled_by_route_pattern_and_never_by_a_callers_text() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    send_sample(&service).await?;
    wire::call(service.addr, &wire::request("INVENTED /invented", &[], "")).await?;
    let labels = format!(r#"method="POST",route="{}",status="201""#, sample::PATH);
    let count = format!("http_server_request_duration_seconds_count{{{labels}}}");
    assert_eq!(metric(&service, &count).await, Some(1.0));
    let text = metrics(&service).await;
    assert!(!text.to_lowercase().contains("invented"));
    assert_has(text, "db_pool_connections");
    Ok(())
}

#[tokio::test]
async fn the_openapi_document_is_served_and_matches_its_snapshot() -> Result<()> {
    let world = World::new().await?;
    let mut served = get(world.start().await?.addr, "/openapi.json").await?.json();
    // The name and version are not the API.
    served["info"].take();
    let (path, text) = ("tests/service/openapi.json", format!("{served:#}\n"));
    if std::fs::read_to_string(path).unwrap_or_default().lines().ne(text.lines()) {
        std::fs::write(path, text)?;
        panic!("the API has changed: review and commit {path}");
    }
    Ok(())
}

#[tokio::test]
async fn whole_floats_and_json_suffix_types_are_accepted() -> Result<()> {
    let service = example("misbehaving")?.start().await?;
    for (content_type, body, expected) in [
        (
            "application/json",
            "[2.0, 1e3, -0.0, 9007199254740993]",
            Some(json!([2, 1000, 0, 9007199254740993_i64])),
        ),
        ("application/merge-patch+json", "[2]", Some(json!([2]))),
        ("application/json", "[2.0, 2.5]", None),
        ("application/json", "[2, 9007199254740993.0]", None),
    ] {
        let request =
            wire::request("POST /integers", &[&format!("Content-Type: {content_type}")], body);
        let response = wire::call(service.addr, &request).await?;
        match expected {
            Some(expected) => assert_eq!(response.json(), expected),
            None => assert_eq!((response.status, &response.json()["field"]), (422, &json!("[1]"))),
        }
    }
    Ok(())
}

#[tokio::test]
async fn body_time_counts_against_the_request_timeout() -> Result<()> {
    let service = example("misbehaving")?.with("APP_HTTP__REQUEST_TIMEOUT", "2s").start().await?;
    let mut slow = begin(&service, "GET /sleep/1700 HTTP/1.1\r\nContent-Length: 1\r\n\r\n").await?;
    sleep(ms(1000)).await;
    assert_problem(&slow.call("x").await?, 503);
    assert_has(&service.line("level", "ERROR").await?["error"], "APP_HTTP__REQUEST_TIMEOUT");
    Ok(())
}

#[tokio::test]
async fn failed_streamed_body_is_logged_counted_and_never_looks_complete() -> Result<()> {
    let service = example("misbehaving")?.start().await?;
    // In HTTP/1.0, which nginx speaks to an upstream by default, a plain close ends a body.
    let mut connection = begin(&service, "GET /failing-body HTTP/1.0\r\n\r\n").await?;
    assert!(connection.rest().await.is_err());
    let line = service.line("message", "response body failed").await?;
    assert_eq!([&line["level"], &line["error"]], ["ERROR", "the upstream closed"]);
    assert!(line["duration_ms"].as_f64() >= Some(300.0));
    let metrics = String::from_utf8(get(service.addr, "/metrics").await?.body)?;
    assert_has(metrics, "http_server_body_errors_total 1");
    Ok(())
}

#[tokio::test]
async fn log_lines_have_the_fields_of_their_spans_once() -> Result<()> {
    for filter in ["info", "warn,misbehaving[{addr}]=info"] {
        let launch = example("misbehaving")?.with("RUST_LOG", filter);
        let mut service = launch.spawn_with(|line| line.matches("\"attempt\"").count() <= 1)?;
        service.listening().await?;
        get(service.addr, "/instrumented/7").await?;
        let line = service.line("message", "inside two spans").await?;
        let fields = ["parcel_id", "carrier", "attempt", "otel.kind"].map(|name| &line[name]);
        assert_eq!(json!(fields), json!([7, "inner", 2, null]));
    }
    Ok(())
}
