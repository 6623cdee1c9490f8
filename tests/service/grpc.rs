//! The gRPC example through a shutdown, with tonic's client.

use axum::body::Bytes;
use futures_util::{StreamExt, stream};
use tonic::transport::Channel;
use tonic::{Code, Request};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;

use crate::harness::*;
use crate::http2::connect_http2;

async fn connect_channel(service: &Service) -> Result<Channel> {
    Ok(Channel::from_shared(format!("http://{}", service.addr))?.connect().await?)
}

fn authenticate<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    let bearer = format!("Bearer {}", token("alice")).parse().unwrap();
    request.metadata_mut().insert("authorization", bearer);
    request
}

/// Starts a unary call, and leaves its message to be sent later.
async fn begin_check(
    service: &Service,
) -> Result<(h2::client::ResponseFuture, h2::SendStream<Bytes>)> {
    let request = axum::http::Request::post("http://service/grpc.health.v1.Health/Check")
        .header("content-type", "application/grpc")
        .header("authorization", format!("Bearer {}", token("alice")));
    let mut client = connect_http2(service, 65_535).await?;
    let call = client.send_request(request.body(())?, false)?;
    // Streams start in order, so this response shows that the call has arrived.
    let probe = axum::http::Request::get("http://service/readyz").body(())?;
    client.ready().await?.send_request(probe, true)?.0.await?;
    Ok(call)
}

#[tokio::test]
async fn grpc_shares_the_port_and_needs_a_token() -> Result<()> {
    let service = example("grpc")?.start().await?;
    let mut client = HealthClient::new(connect_channel(&service).await?);
    client.check(authenticate(HealthCheckRequest::default())).await?;
    assert_eq!(service.line("message", "health checked").await?["subject"], "alice");
    let error = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert_eq!(error.code(), Code::Unauthenticated);
    assert_eq!(get(service.addr, "/openapi.json").await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn stream_ends_during_propagation_and_drain_awaits_a_unary_call() -> Result<()> {
    let service = example("grpc")?.with("APP_SHUTDOWN__PROPAGATION", "1s").start().await?;
    let mut client = HealthClient::new(connect_channel(&service).await?);
    let mut updates = client.watch(authenticate(HealthCheckRequest::default())).await?.into_inner();
    assert!(updates.message().await?.is_some());
    let (response, mut request_body) = begin_check(&service).await?;

    service.signal(Signal::TERM);
    let status = updates.message().await.unwrap_err();
    assert_eq!((status.code(), status.message()), (Code::Unavailable, "reconnect"));
    service.line("phase", "drain").await?;
    sleep(ms(1200)).await;
    // An uncompressed message of length 0.
    request_body.send_data(vec![0; 5].into(), true)?;
    let mut body = response.await?.into_body();
    while body.data().await.is_some() {}
    assert_eq!(body.trailers().await?.unwrap()["grpc-status"], "0");
    clean_exit(&service).await.map(drop)
}

#[tokio::test]
async fn calls_and_streams_that_outlast_drain_get_unavailable() -> Result<()> {
    let service = example("grpc")?.with("APP_SHUTDOWN__DRAIN", "300ms").start().await?;
    let mut client = ServerReflectionClient::new(connect_channel(&service).await?);
    let call = client.server_reflection_info(authenticate(stream::pending().boxed())).await?;
    let (response, _request_body) = begin_check(&service).await?;

    service.signal(Signal::TERM);
    let status = call.into_inner().message().await.unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (Code::Unavailable, "the service is shutting down")
    );
    assert_eq!(response.await?.headers()["grpc-status"], "14");
    let exit = service.exit().await?;
    assert_eq!((exit.code, &exit.report["requests_abandoned"]), (Some(1), &json!(2)));
    Ok(())
}

#[tokio::test]
async fn open_streams_are_limited_and_a_server_side_status_is_logged() -> Result<()> {
    let service = example("grpc")?.with("APP_HTTP__MAX_REQUESTS", 1).start().await?;
    let (response, mut request_body) = begin_check(&service).await?;
    // A message with an invalid compression flag, for which tonic answers INTERNAL.
    request_body.send_data(vec![7, 0, 0, 0, 0].into(), true)?;
    assert_eq!(response.await?.headers()["grpc-status"], "13");
    assert_has(&service.line("message", "gRPC call failed").await?["error"], "compression flag");

    let mut client = HealthClient::new(connect_channel(&service).await?);
    let _stream = client.watch(authenticate(HealthCheckRequest::default())).await?;
    let error = client.check(authenticate(HealthCheckRequest::default())).await.unwrap_err();
    assert_eq!(error.code(), Code::Unavailable);
    Ok(())
}
