//! The whole service stopping: what finishes, what is given up, and what is reported.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::routing::post;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;

use crate::harness::*;

const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

fn traced_request() -> String {
    let traceparent = format!("traceparent: 00-{TRACE_ID}-00f067aa0ba902b7-01");
    request_as("alice", &format!("POST {}", sample::PATH), &[&traceparent], sample::BODY)
}

/// An OTLP receiver. Returns its URL, and the names of the spans that it gets of `TRACE_ID`.
async fn collector() -> Result<(String, Arc<Mutex<Vec<String>>>)> {
    let names = Arc::new(Mutex::new(Vec::new()));
    let kept = names.clone();
    let receive = async move |body: Bytes| {
        let resources = ExportTraceServiceRequest::decode(body).unwrap().resource_spans;
        let spans = resources.into_iter().flat_map(|r| r.scope_spans).flat_map(|s| s.spans);
        let ours = u128::from_str_radix(TRACE_ID, 16).unwrap().to_be_bytes();
        kept.lock().unwrap().extend(spans.filter(|s| s.trace_id == ours).map(|span| span.name));
    };
    let addr = xtask::local::serve(Router::new().route("/v1/traces", post(receive))).await?;
    Ok((format!("http://{addr}"), names))
}

#[tokio::test]
async fn a_request_held_through_sigterm_completes_with_its_event_and_its_spans() -> Result<()> {
    let (endpoint, spans) = collector().await?;
    let world = World::new().await?.with("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
    let service = world.start().await?;
    let lock = world.lock_table().await?;
    let mut held = begin(&service, &traced_request()).await?;
    world.until_count(HELD, 1).await?;

    service.signal(Signal::TERM);
    service.line("phase", "drain").await?;
    sleep(ms(300)).await;
    lock.commit().await?;

    let response = held.response().await?;
    assert_eq!((response.status, response.closes()), (201, true));
    let report = clean_exit(&service).await?;
    assert_eq!((&report["cause"], &report["outbox_pending"]), (&json!("SIGTERM"), &json!(0)));
    let [event] = &world.events.all()[..] else { panic!("{:?}", world.events.all()) };
    assert_eq!(event["subject"], response.json()["id"]);
    assert_has(&event["traceparent"], TRACE_ID);
    assert_eq!(service.line("message", "request").await?["trace_id"], TRACE_ID);
    assert_eq!(*spans.lock().unwrap(), [&format!("POST {}", sample::PATH), "publish"]);
    Ok(())
}

#[tokio::test]
async fn a_leaving_replica_is_unready_but_serves_and_logs_only_info() -> Result<()> {
    let world = World::new().await?.with("APP_SHUTDOWN__PROPAGATION", "2s");
    let service = world.start().await?;
    until("readiness", async || get(service.admin, "/readyz").await.unwrap().status == 200).await?;
    assert_eq!(get(service.addr, "/readyz").await?.status, 200);

    service.signal(Signal::TERM);
    service.line("phase", "propagation").await?;
    assert_eq!(get(service.admin, "/readyz").await?.status, 503);
    assert_eq!(get(service.addr, "/readyz").await?.status, 503);
    assert_eq!(get(service.admin, "/livez").await?.status, 200);
    assert_eq!(send_sample(&service).await?.status, 201);

    let report = clean_exit(&service).await?;
    assert_eq!(report["message"], "shutdown complete");
    let expected =
        ["outbox's last pass", "outbox lease", "broker", "database pool", "flushing traces"];
    let steps = report["steps"].as_array().unwrap().iter().filter_map(|step| step["name"].as_str());
    // A service can add steps of its own.
    assert_eq!(steps.filter(|name| expected.contains(name)).collect::<Vec<_>>(), expected);
    let logs = service.logs();
    assert!(logs.iter().all(|line| line["level"] == "INFO"), "{logs:?}");
    let phases: Vec<_> = logs.iter().filter_map(|line| line["phase"].as_str()).collect();
    assert_eq!(phases, ["propagation", "drain", "cancel", "workers", "release", "telemetry"]);
    Ok(())
}

#[tokio::test]
async fn a_blown_drain_answers_503_counts_each_request_and_leaves_no_query_behind() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let world = World::new().await?.with("APP_SHUTDOWN__DRAIN", "300ms");
    let world = world.with("APP_SHUTDOWN__REPORT_PATH", file.path().display());
    let service = world.start().await?;
    assert_has(&service.line("level", "WARN").await?["message"], "longer than the drain budget");
    let _lock = world.lock_table().await?;
    let mut held = Vec::new();
    for _ in 0..3 {
        held.push(begin(&service, &traced_request()).await?);
    }
    until("a blocked query", async || world.count(HELD).await > 0).await?;

    let exit = service.stop().await?;
    for mut connection in held {
        let response = connection.response().await?;
        assert_eq!((response.status, response.header("retry-after")), (503, Some("1")));
        assert_eq!(response.json()["status"], 503);
    }
    assert_eq!((exit.code, &exit.report["requests_abandoned"]), (Some(1), &json!(3)));
    assert_eq!(phase(&exit.report, "release")["outcome"], "completed");
    let cancelled = service.line("message", "request cancelled").await?;
    assert_eq!([&cancelled["cause"], &cancelled["trace_id"]], ["SIGTERM", TRACE_ID]);
    let written: Value = serde_json::from_reader(file)?;
    assert!(written.as_object().unwrap().iter().all(|(name, value)| exit.report[name] == *value));
    world.until_count(HELD, 0).await
}

#[tokio::test]
async fn a_collector_that_hangs_or_refuses_is_reported_and_costs_no_exit_code() -> Result<()> {
    let silent = std::net::TcpListener::bind("127.0.0.1:0")?;
    let refusing = xtask::local::serve(Router::new()).await?;
    for addr in [silent.local_addr()?, refusing] {
        let world = World::new().await?.with("APP_SHUTDOWN__TELEMETRY", "500ms");
        let world = world.with("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{addr}"));
        let service = world.start().await?;
        wire::call(service.addr, &traced_request()).await?;
        let exit = service.stop().await?;
        assert_eq!(exit.code, Some(0));
        assert_has(&exit.report["errors"], "flushing traces");
    }
    Ok(())
}

#[tokio::test]
async fn a_database_that_never_answers_is_reported_within_the_grace() -> Result<()> {
    let mut world = World::new().await?.with("APP_SHUTDOWN__GRACE_PERIOD", "6s");
    let network = world.proxy_database().await?;
    let service = world.start().await?;
    network.stall();
    let signalled = std::time::Instant::now();
    let exit = service.stop().await?;
    assert!(exit.at - signalled < ms(6000));
    assert_eq!(exit.report["outbox_pending"], Value::Null);
    assert_has(&exit.report["errors"], "outbox");
    assert_has(&exit.report["errors"], "storing the report");
    Ok(())
}

#[tokio::test]
async fn a_signal_during_start_up_or_a_migration_is_graceful() -> Result<()> {
    let world = World::new().await?;
    let waiting =
        world.launch.clone().with("DATABASE_URL", "postgres://127.0.0.1:1/none").spawn()?;
    waiting.line("message", "waiting for Postgres").await?;
    let admin = waiting.line("message", "starting").await?["admin_addr"].take();
    assert_eq!(get(serde_json::from_value(admin)?, "/readyz").await?.status, 503);
    waiting.signal(Signal::TERM);
    assert_eq!(phase(&clean_exit(&waiting).await?, "propagation")["outcome"], "skipped");

    // The first migration waits for this table of the same name.
    let mut rival = world.db.begin().await?;
    sqlx::raw_sql("CREATE TABLE outbox ()").execute(&mut *rival).await?;
    let migrating = world.launch.spawn()?;
    world.until_count(BLOCKED, 1).await?;
    migrating.signal(Signal::TERM);
    clean_exit(&migrating).await?;
    rival.rollback().await?;
    assert_eq!(send_sample(&world.start().await?).await?.status, 201);
    Ok(())
}

/// It takes over a minute: that is how long a silent replica is given.
#[tokio::test]
async fn a_death_without_a_report_is_counted_once_and_listed() -> Result<()> {
    const UNREPORTED: &str = "app_shutdown_unreported_total";
    const GRACEFUL: &str = r#"app_shutdown_duration_seconds_count{outcome="graceful"}"#;
    let world = World::new().await?;
    let peers = [world.start().await?, world.start().await?];
    until("the first totals", async || metric(&peers[0], GRACEFUL).await == Some(0.0)).await?;
    world.start().await?.signal(Signal::KILL);
    world.start().await?.stop().await?;

    sleep(Duration::from_secs(55)).await;
    assert_eq!(metric(&peers[0], UNREPORTED).await, Some(0.0));
    for peer in &peers {
        until("the count", async || metric(peer, UNREPORTED).await == Some(1.0)).await?;
        assert_eq!(metric(peer, GRACEFUL).await, Some(1.0));
    }
    let listed = run(&world.launch, "shutdowns").await?.stdout;
    let [dead, graceful] = listed.lines().collect::<Vec<_>>()[..] else { panic!("{listed}") };
    assert_has(dead, "died without a report");
    assert_has(graceful, "  graceful in");
    Ok(())
}

#[tokio::test]
async fn stored_reports_are_bounded() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    let old = "SELECT gen_random_uuid(), 'old', '2000-01-01' FROM generate_series(1, 1500)";
    world.execute(&format!("INSERT INTO shutdown_reports {old}")).await?;
    service.stop().await?;
    assert_eq!(world.count("shutdown_reports").await, 1000);
    assert_eq!(world.count("shutdown_reports WHERE report IS NOT NULL").await, 1);
    Ok(())
}
