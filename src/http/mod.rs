//! HTTP for any domain: the server, and what stands between it and a handler.

pub mod admin;
pub mod auth;
mod budget;
mod grpc;
mod json;
mod limits;
mod observe;
mod openapi;
mod pool_queue;
mod problem;
pub mod server;
mod streams;

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::ensure;
pub use auth::Caller;
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::get;
pub use grpc::wrap_grpc_routes;
pub use json::Json;
pub use problem::Problem;
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
pub use streams::Streams;
use utoipa_axum::router::OpenApiRouter;

use crate::shutdown::Shutdown;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub addr: SocketAddr,
    #[serde(with = "humantime_serde")]
    pub request_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub header_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub body_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
    pub max_body_bytes: u32,
    pub max_connections: u32,
    pub max_requests: u32,
    pub max_streams: u32,
}

impl Default for Settings {
    fn default() -> Self {
        let limits = server::Limits::default();
        Self {
            addr: (Ipv6Addr::UNSPECIFIED, 8080).into(),
            request_timeout: Duration::from_secs(10),
            header_timeout: limits.header_timeout,
            body_timeout: Duration::from_secs(5),
            idle_timeout: limits.idle_timeout,
            max_body_bytes: 128 * 1024,
            max_connections: limits.connections as u32,
            max_requests: 1024,
            max_streams: 4096,
        }
    }
}

impl Settings {
    pub fn validate(&self) -> anyhow::Result<()> {
        for (name, time) in [
            ("REQUEST_TIMEOUT", self.request_timeout),
            ("HEADER_TIMEOUT", self.header_timeout),
            ("BODY_TIMEOUT", self.body_timeout),
            ("IDLE_TIMEOUT", self.idle_timeout),
        ] {
            let sane = Duration::from_millis(1)..=Duration::from_hours(24);
            ensure!(sane.contains(&time), "APP_HTTP__{name} must be between 1ms and 24h");
        }
        for (name, limit) in [
            ("MAX_BODY_BYTES", self.max_body_bytes),
            ("MAX_CONNECTIONS", self.max_connections),
            ("MAX_REQUESTS", self.max_requests),
            ("MAX_STREAMS", self.max_streams),
        ] {
            ensure!(limit > 0, "APP_HTTP__{name} must be 1 or more");
        }
        Ok(())
    }

    /// Also raises the limit on open files, which containers often start at 1,024.
    pub fn server_limits(&self) -> anyhow::Result<server::Limits> {
        // For probes, the database, the broker and connections that are closing.
        const OTHER_FILES: u64 = 512;
        let wanted = u64::from(self.max_connections);
        let files = rlimit::increase_nofile_limit(wanted + OTHER_FILES)?;
        let connections = wanted.min(files - OTHER_FILES.min(files / 2));
        if connections < wanted {
            tracing::warn!(connections, "the limit on open files lowers APP_HTTP__MAX_CONNECTIONS");
        }
        Ok(server::Limits {
            header_timeout: self.header_timeout,
            idle_timeout: self.idle_timeout,
            ..server::Limits::for_connections(connections as usize)
        })
    }
}

/// The service's routes. One needs a token unless it is put in `public`.
pub struct Routes {
    pub authenticated: OpenApiRouter,
    pub public: OpenApiRouter,
}

impl Routes {
    /// Shares `pool` fairly among routes and callers while it is saturated.
    pub fn share_pool(self, pool: &PgPool) -> Self {
        let queue = Arc::new(pool_queue::PoolQueue::new(pool.clone()));
        let layer = from_fn_with_state(queue, pool_queue::wait_for_turn);
        Self {
            authenticated: self.authenticated.layer(layer.clone()),
            public: self.public.layer(layer),
        }
    }

    /// A request passes, from the outside in: `observe`, `cancel_at_shutdown`, `authenticate`
    /// (unless public), `limits`, and its handler.
    pub fn into_router(
        self,
        settings: &Settings,
        verifier: Arc<auth::Verifier>,
        shutdown: &Shutdown,
    ) -> Router {
        let document = axum::body::Bytes::from(self.document());
        let document = get(async || ([(CONTENT_TYPE, "application/json")], document));
        let build_limits =
            || from_fn_with_state(Arc::new(limits::RequestLimiter::new(settings)), limits::enforce);
        let authenticated = Router::from(self.authenticated)
            .layer(build_limits())
            .layer(from_fn_with_state(verifier, auth::authenticate));
        let public =
            Router::from(self.public).route("/openapi.json", document).layer(build_limits());
        let api = authenticated
            .merge(public)
            .fallback(async || Problem::not_found("No such route."))
            .layer(axum::extract::DefaultBodyLimit::disable());
        // For load balancers that probe the traffic port. It is neither limited nor logged.
        add_outer_layers(api, shutdown).route("/readyz", admin::build_readiness_route(shutdown))
    }
}

fn add_outer_layers(router: Router, shutdown: &Shutdown) -> Router {
    // Prometheus would miss the first increment of a series that did not exist.
    metrics::counter!(observe::BODY_ERRORS_METRIC).increment(0);
    router
        .layer(from_fn_with_state(shutdown.clone(), server::cancel_at_shutdown))
        .layer(from_fn(observe::observe))
}

/// Identifies a caller in the shared limits. All unauthenticated requests count as one caller.
fn get_caller_key(caller: Option<&Caller>) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(caller.map(Caller::subject))
}
