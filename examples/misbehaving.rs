//! Handlers and components that misbehave on request, for the tests. Nothing here is to be copied.

use std::future::pending;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use futures_util::{StreamExt, stream};
use service::config::Settings;
use service::http::auth::Verifier;
use service::http::{Caller, Json, Problem, Routes, server};
use service::shutdown::{Shutdown, within};
use service::telemetry::Telemetry;
use tokio::time::sleep;
use utoipa_axum::router::OpenApiRouter;

fn main() -> anyhow::Result<ExitCode> {
    let settings = Settings::load(None, &std::env::vars().collect())?;
    let shutdown = Shutdown::new(&settings.shutdown)?;
    let (telemetry, flush_logs) = Telemetry::install()?;
    let report = shutdown.run(start(settings, telemetry, shutdown.clone()))?;
    within(shutdown.last_write_limit(), || drop(flush_logs));
    Ok(report.into())
}

async fn start(settings: Settings, telemetry: Telemetry, shutdown: Shutdown) -> anyhow::Result<()> {
    let metrics = telemetry.metrics;
    let public = Router::new()
        .route("/sleep/{ms}", get(|Path(ms): Path<u64>| nap(ms)))
        .route("/spawn/{ms}", get(spawn))
        .route("/component/{how}", get(component))
        .route("/quit", get(async |State(at): State<Shutdown>| at.request("asked over HTTP")))
        .route("/large", get(async || vec![b'x'; 32 << 20]))
        .route("/large-json", get(async || (StatusCode::CREATED, Json("x".repeat(33 << 20)))))
        .route("/endless", get(endless))
        .route("/failing-body", get(build_failing_body))
        .route("/instrumented/{id}", get(log_in_spans))
        .route("/integers", post(async |Json(integers): Json<Vec<i64>>| Json(integers)))
        .route("/metrics", get(async move || metrics.render()))
        .route("/peer", get(async |ConnectInfo(peer): ConnectInfo<SocketAddr>| Json(peer.ip())))
        .route("/panic", get(async || assert_eq!("a private detail", "")))
        .route("/noise", get(async || (0..50_000).for_each(|line| tracing::info!(line, "noise"))))
        .route("/block-runtime", get(async || thread::sleep(Duration::MAX)))
        .route("/block-thread", get(async || drop(tokio::task::spawn_blocking(thread::park))))
        .with_state(shutdown.clone());
    let authenticated = OpenApiRouter::new()
        .route("/admin", get(admin))
        .route("/authenticated/sleep/{ms}", get(|Path(ms): Path<u64>| nap(ms)))
        .route("/json/{size}", get(async |Path(size): Path<usize>| Json("x".repeat(size - 2))));
    let verifier = std::sync::Arc::new(Verifier::new(&settings.auth)?);
    if let Some(provider) = &verifier.provider {
        provider.start(&shutdown).await?;
    }
    let routes = Routes { authenticated, public: public.into() };
    let router = routes.into_router(&settings.http, verifier, &shutdown);
    let listener = server::bind(settings.http.addr)?;
    let addr = listener.local_addr()?;
    server::serve(listener, router, settings.http.server_limits()?, &shutdown);
    tracing::info!(%addr, "listening");
    Ok(())
}

async fn nap(ms: u64) {
    tracing::info!("asleep");
    sleep(Duration::from_millis(ms)).await;
    tracing::info!("awake");
}

async fn spawn(State(shutdown): State<Shutdown>, Path(ms): Path<u64>) -> Result<(), Problem> {
    Ok(shutdown.spawn("nap", nap(ms))?)
}

async fn component(State(shutdown): State<Shutdown>, Path(how): Path<String>) {
    _ = shutdown.worker("flaky", async move |_| match how.as_str() {
        "fails" => anyhow::bail!("it broke"),
        "panics" => panic!("it blew up"),
        _ => Ok(()),
    });
}

async fn endless() -> Body {
    Body::from_stream(stream::iter(["start"]).chain(stream::once(pending())).map(anyhow::Ok))
}

async fn admin(caller: Caller) -> Result<String, Problem> {
    caller.require_scope("admin")?;
    Ok(caller.claim("email").to_string())
}

async fn build_failing_body() -> Body {
    let fail = async {
        sleep(Duration::from_millis(300)).await;
        anyhow::bail!("the upstream closed")
    };
    Body::from_stream(stream::iter([Ok("start")]).chain(stream::once(fail)))
}

#[tracing::instrument(fields(parcel_id, carrier = "outer", attempt = 1))]
async fn log_in_spans(Path(id): Path<u64>) {
    tracing::Span::current().record("parcel_id", id);
    let inner = tracing::info_span!("inner", carrier = "inner");
    inner.in_scope(|| tracing::warn!(attempt = 2, "inside two spans"));
}
