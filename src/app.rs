//! {% capture file %}The one file that knows every part.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use sqlx::PgPool;
use utoipa_axum::router::OpenApiRouter;

use crate::config::Settings;
use crate::db::history::{self, FleetMetrics};
use crate::http::auth::Verifier;
use crate::http::{Routes, admin, server};
use crate::inbox::{self, Inbox};
use crate::outbox::{Outbox, Relay};
use crate::shutdown::{Phase, Shutdown};
use crate::telemetry::Telemetry;
use crate::{db, http, queue};

/// Starts each part, and says in the same place how it stops. Stopping runs from the bottom up:
///
/// | Phase | What stops |
/// |---|---|
/// | `drain`, `cancel` | the API |
/// | `workers` | tasks and the consumer, then the relay after its last pass |
/// | `release` | the lease, the broker, the pool |
/// | `telemetry` | the span exporter |
pub async fn start(
    settings: Settings,
    telemetry: Telemetry,
    shutdown: Shutdown,
) -> anyhow::Result<()> {
    telemetry.start(&shutdown);
    let fleet = FleetMetrics::default();
    let admin_listener = server::bind(settings.admin.addr).context("APP_ADMIN__ADDR")?;
    let admin_addr = admin_listener.local_addr()?;
    tracing::info!(%admin_addr, version = env!("CARGO_PKG_VERSION"), "starting");
    let measured_pools = Arc::new(OnceLock::new());
    let metrics = metrics_page(telemetry, measured_pools.clone(), fleet.clone());
    admin::serve(admin_listener, &shutdown, metrics)?;

    db::start(&settings.database).await?;
    let pools = db::Pools::new(&settings.database)?;
    let pool = pools.requests.clone();
    _ = measured_pools.set(pools.clone());
    shutdown.on_stop(Phase::Release, "database pool", pools.clone().close());
    shutdown
        .background("database diagnosis", db::diagnose_pool_timeouts(settings.database.clone()));
    history::join(&pools.background, fleet, &shutdown).await?;

    let verifier = Arc::new(Verifier::new(&settings.auth)?);
    if let Some(provider) = &verifier.provider {
        provider.start(&shutdown).await?;
    }

    let broker = settings.broker.open().await?;
    let closing = broker.clone();
    shutdown.on_stop(Phase::Release, "broker", async move { closing.close().await });

    start_relay(Relay::new(pools.background.clone(), broker.clone()), &shutdown);
    let (consumer, report) = (inbox(&pool).with_pools(&pools), shutdown.clone());
    shutdown.worker("consumer", async move |stop| {
        let on_returned = |count| report.record(|report| report.messages_returned += count);
        consumer.consume(broker, stop, &on_returned).await
    })?;
    start_backlog_metrics(&pools.background, &shutdown);
    start_housekeeping(&pool, &shutdown);

    let router = routes(&settings, &pool, &shutdown).share_pool(&pool).into_router(
        &settings.http,
        verifier,
        &shutdown,
    );
    let listener = server::bind(settings.http.addr).context("APP_HTTP__ADDR")?;
    let addr = listener.local_addr()?;
    server::serve(listener, router, settings.http.server_limits()?, &shutdown);
    tracing::info!(%addr, "listening");
    Ok(())
}

/// The HTTP API.
pub fn routes(settings: &Settings, pool: &PgPool, shutdown: &Shutdown) -> Routes {
    let streams = http::Streams::new(&settings.http, shutdown);
    Routes {
        authenticated: OpenApiRouter::new().merge(crate::orders::routes(pool, &streams, shutdown)),
        public: OpenApiRouter::new(),
    }
}

/// The events that the service consumes.
pub fn inbox(pool: &PgPool) -> Inbox {
    Inbox::new(pool.clone()).on("payment.succeeded", crate::orders::payment_succeeded)
}

fn start_relay(relay: Relay, shutdown: &Shutdown) {
    shutdown.background("outbox relay", relay.clone().run());
    let (finishing, at) = (relay.clone(), shutdown.clone());
    shutdown.on_stop(Phase::Workers, "outbox's last pass", async move {
        // With time left over from `drain`, a hung broker would only delay the exit for longer.
        let budget = at.time_left().min(at.budgets().of(Phase::Workers));
        let pending = finishing.finish(budget).await?;
        at.record(|report| report.outbox_pending = Some(pending));
        Ok(())
    });
    let at = shutdown.clone();
    shutdown.on_stop(Phase::Release, "outbox lease", async move {
        relay.surrender(at.time_left() / 4).await
    });
}

fn start_backlog_metrics(pool: &PgPool, shutdown: &Shutdown) {
    let pool = pool.clone();
    shutdown.housekeeping("backlog metrics", Duration::from_secs(5), move || {
        let pool = pool.clone();
        async move {
            let mut connection = pool.acquire().await?;
            queue::refresh_metrics::<Outbox>(&mut connection).await?;
            Ok(queue::refresh_metrics::<Inbox>(&mut connection).await?)
        }
    });
}

fn start_housekeeping(pool: &PgPool, shutdown: &Shutdown) {
    let pool = pool.clone();
    shutdown
        .housekeeping("inbox pruning", Duration::from_mins(10), move || inbox::prune(pool.clone()));
}

fn metrics_page(
    telemetry: Telemetry,
    pools: Arc<OnceLock<db::Pools>>,
    fleet: FleetMetrics,
) -> impl Fn() -> String {
    move || {
        if let Some(pools) = pools.get() {
            pools.record_usage();
        }
        telemetry.metrics.render() + &fleet.text()
    }
}
//~{% endcapture %}{{ file | replace: "orders::routes", resource_routes | remove: example_handler | remove: "//~" -}}
