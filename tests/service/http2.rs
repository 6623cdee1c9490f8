//! HTTP/2 responses that flow control holds back, at a shutdown and under memory pressure.

use axum::body::Bytes;
use axum::http::Request;
use futures_util::future::try_join_all;
use h2::client::{ResponseFuture, SendRequest};
use tokio::net::TcpStream;

use crate::harness::*;

pub async fn connect_http2(service: &Service, window_bytes: u32) -> Result<SendRequest<Bytes>> {
    let stream = TcpStream::connect(service.addr).await?;
    stream.set_nodelay(true)?;
    let mut builder = h2::client::Builder::new();
    let (client, connection) = builder.initial_window_size(window_bytes).handshake(stream).await?;
    tokio::spawn(connection);
    Ok(client)
}

async fn send_requests(
    client: &SendRequest<Bytes>,
    subject: &str,
    path: &str,
    count: usize,
) -> Result<Vec<ResponseFuture>> {
    let bearer = format!("Bearer {}", token(subject));
    let mut responses = Vec::new();
    for _ in 0..count {
        let request =
            Request::get(format!("http://service{path}")).header("authorization", &bearer);
        responses.push(client.clone().ready().await?.send_request(request.body(())?, true)?.0);
    }
    Ok(responses)
}

#[tokio::test]
async fn drain_waits_for_small_responses_behind_a_slow_window() -> Result<()> {
    let service = example("misbehaving")?.start().await?;
    let client = connect_http2(&service, 65_535).await?;
    let responses = try_join_all(send_requests(&client, "alice", "/json/13000", 50).await?).await?;
    service.signal(Signal::TERM);
    let read_slowly = async |response: axum::http::Response<h2::RecvStream>| {
        let (mut body, mut byte_count) = (response.into_body(), 0);
        while let Some(chunk) = body.data().await {
            let length = chunk?.len();
            byte_count += length;
            sleep(ms(400)).await;
            _ = body.flow_control().release_capacity(length);
        }
        anyhow::Ok(byte_count)
    };
    assert_eq!(try_join_all(responses.into_iter().map(read_slowly)).await?, [13_000; 50]);
    clean_exit(&service).await.map(drop)
}

#[tokio::test]
async fn each_unsent_response_is_counted_whatever_its_size() -> Result<()> {
    for (setting, value) in [("APP_SHUTDOWN__DRAIN", "300ms"), ("APP_HTTP__IDLE_TIMEOUT", "3s")] {
        let service = example("misbehaving")?.with(setting, value).start().await?;
        let client = connect_http2(&service, 0).await?;
        let _unread = try_join_all(send_requests(&client, "alice", "/json/2", 7).await?).await?;
        let exit = service.stop().await?;
        assert_eq!((exit.code, &exit.report["requests_abandoned"]), (Some(1), &json!(7)));
        assert_has(&exit.report["errors"], "abandoned GET /json/2");
    }
    Ok(())
}

#[tokio::test]
async fn stalled_connection_leaves_large_responses_for_other_callers() -> Result<()> {
    let service = example("misbehaving")?.start().await?;
    let client = connect_http2(&service, 0).await?;
    let responses =
        try_join_all(send_requests(&client, "greedy", "/json/1048576", 70).await?).await?;
    assert_eq!(responses.iter().filter(|response| response.status() == 200).count(), 56);
    let request = request_as("alice", "GET /json/1048576", &[], "");
    assert_eq!(wire::call(service.addr, &request).await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn stalled_small_responses_are_evicted_and_other_callers_are_not() -> Result<()> {
    let service = example("misbehaving")?.with("RUST_LOG", "info,service::http::observe=off");
    let service = service.start().await?;
    let request = request_as("alice", "GET /json/13000", &[], "");
    let mut ordinary = Connection::open(service.addr).await?;
    assert_eq!(ordinary.call(&request).await?.status, 200);

    let mut stalled = Vec::new();
    for _ in 0..60 {
        let client = connect_http2(&service, 0).await?;
        let responses = send_requests(&client, "greedy", "/json/16000", 190).await?;
        stalled.push((try_join_all(responses).await?, client));
    }
    assert_eq!(service.line("message", "connections evicted").await?["limit"], "memory");
    assert!(stalled[0].1.clone().ready().await.is_err());
    assert_eq!(ordinary.call(&request).await?.status, 200);
    Ok(())
}

#[tokio::test]
async fn connection_opened_during_propagation_gets_goaway_only_after_its_first_request()
-> Result<()> {
    let service = example("misbehaving")?.with("APP_SHUTDOWN__PROPAGATION", "3s").start().await?;
    service.signal(Signal::TERM);
    service.line("phase", "propagation").await?;
    let client = connect_http2(&service, 65_535).await?;
    sleep(ms(300)).await;
    assert_eq!(send_requests(&client, "alice", "/json/2", 1).await?.remove(0).await?.status(), 200);
    until("a GOAWAY", async || client.clone().ready().await.is_err()).await?;
    assert!(!service.logs().iter().any(|line| line["phase"] == "drain"));
    Ok(())
}
