//! A tonic service on the API's port, whose calls and streams drain like other requests.
//!
//! It implements gRPC's health protocol, which has a unary call and a stream and needs no `protoc`.
//! A generated service of your own mounts in the same way. With the `APP_AUTH__*` variables set:
//!
//! ```sh
//! cargo run --example grpc
//! grpcurl -plaintext -H "authorization: Bearer $TOKEN" localhost:8080 grpc.health.v1.Health/Watch
//! ```

use std::process::ExitCode;
use std::sync::Arc;

use axum::Router;
use futures_util::stream::{self, BoxStream, StreamExt};
use service::config::Settings;
use service::http::auth::Verifier;
use service::http::{self, Caller, Routes, server};
use service::shutdown::Shutdown;
use service::telemetry::Telemetry;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{FILE_DESCRIPTOR_SET, HealthCheckRequest, HealthCheckResponse};
use utoipa_axum::router::OpenApiRouter;

const SERVING: HealthCheckResponse = HealthCheckResponse { status: ServingStatus::Serving as i32 };

struct HealthService {
    shutdown: Shutdown,
}

#[tonic::async_trait]
impl Health for HealthService {
    /// A unary call needs nothing special: `drain` waits for it.
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let caller = request.extensions().get::<Caller>();
        tracing::info!(subject = caller.map(Caller::subject), "health checked");
        Ok(Response::new(SERVING))
    }

    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    /// A stream ends during `propagation`, with the status that makes its client reconnect.
    async fn watch(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let updates = stream::iter([Ok(SERVING)]).chain(stream::pending());
        let shutdown = self.shutdown.clone();
        let updates = updates.take_until(async move { shutdown.time_to_go().await });
        let end = stream::iter([Err(Status::unavailable("reconnect"))]);
        Ok(Response::new(updates.chain(end).boxed()))
    }
}

fn build_grpc_routes(settings: &Settings, shutdown: &Shutdown) -> anyhow::Result<Router> {
    let health = HealthServer::new(HealthService { shutdown: shutdown.clone() })
        .max_decoding_message_size(settings.http.max_body_bytes as usize);
    // Lets grpcurl discover the service.
    let reflection = tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(FILE_DESCRIPTOR_SET)
        .build_v1()?
        .max_decoding_message_size(settings.http.max_body_bytes as usize);
    Ok(Router::new()
        .route_service("/grpc.health.v1.Health/{method}", health)
        .route_service("/grpc.reflection.v1.ServerReflection/{method}", reflection))
}

async fn start(settings: Settings, shutdown: Shutdown) -> anyhow::Result<()> {
    let verifier = Arc::new(Verifier::new(&settings.auth)?);
    if let Some(provider) = &verifier.provider {
        provider.start(&shutdown).await?;
    }
    let grpc = build_grpc_routes(&settings, &shutdown)?;
    let grpc = http::wrap_grpc_routes(grpc, &settings.http, verifier.clone(), &shutdown);
    let routes = Routes { authenticated: OpenApiRouter::new(), public: OpenApiRouter::new() };
    let router = grpc.merge(routes.into_router(&settings.http, verifier, &shutdown));

    let listener = server::bind(settings.http.addr)?;
    let addr = listener.local_addr()?;
    server::serve(listener, router, settings.http.server_limits()?, &shutdown);
    tracing::info!(%addr, "listening");
    Ok(())
}

fn main() -> anyhow::Result<ExitCode> {
    let settings = Settings::load(None, &std::env::vars().collect())?;
    settings.auth.validate()?;
    let shutdown = Shutdown::new(&settings.shutdown)?;
    let (_telemetry, _flush_logs) = Telemetry::install()?;
    Ok(shutdown.run(start(settings, shutdown.clone()))?.into())
}
