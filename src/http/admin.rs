//! Probes and metrics, on a port of their own that answers from start-up to the exit.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{MethodRouter, get};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;

use super::server;
use crate::shutdown::Shutdown;

const MAX_CONNECTIONS: usize = 128;
const MEMORY_BYTES: usize = 8 * 1024 * 1024;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub addr: SocketAddr,
}

impl Default for Settings {
    fn default() -> Self {
        Self { addr: (Ipv6Addr::UNSPECIFIED, 9090).into() }
    }
}

/// Serves in the background, until the process exits.
pub fn serve(
    listener: TcpListener,
    shutdown: &Shutdown,
    metrics: impl Fn() -> String + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let metrics = Arc::new(metrics);
    let metrics = async move || ([(CONTENT_TYPE, "text/plain; version=0.0.4")], metrics());
    let router = Router::new()
        .route("/livez", get("alive\n"))
        .route("/readyz", build_readiness_route(shutdown))
        .route("/metrics", get(metrics));
    let limits = server::Limits {
        memory_bytes: MEMORY_BYTES,
        ..server::Limits::for_connections(MAX_CONNECTIONS)
    };
    // This server never drains, and its connections are not in `http_server_connections`.
    let unused_shutdown = Shutdown::new(&Default::default())?;
    metrics::with_local_recorder(&metrics::NoopRecorder, || {
        server::serve(listener, router, limits, &unused_shutdown);
    });
    Ok(())
}

/// Readiness ignores the database and the broker: their outage would hit every replica at once,
/// and turn a clear 503 into no answer at all.
pub(super) fn build_readiness_route(shutdown: &Shutdown) -> MethodRouter {
    let shutdown = shutdown.clone();
    get(async move || {
        if shutdown.is_ready() {
            (StatusCode::OK, "ready\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
        }
    })
}
