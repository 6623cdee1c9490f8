//! Each kind of connection, through a shutdown.

use axum::body::Bytes;
use axum::http::Request;
use futures_util::future::try_join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::harness::*;

async fn start(settings: &[(&str, &str)]) -> Result<Service> {
    let set = |launch: Launch, (name, value): &(&str, &str)| {
        launch.with(&format!("APP_SHUTDOWN__{name}"), value)
    };
    settings.iter().fold(example("misbehaving")?, set).start().await
}

async fn used_connection(service: &Service) -> Result<Connection> {
    let mut connection = Connection::open(service.addr).await?;
    assert!(!connection.call(&get_request("/sleep/0")).await?.closes());
    Ok(connection)
}

#[tokio::test]
async fn pooled_and_new_connections_are_served_once_more_and_idle_ones_close_last() -> Result<()> {
    let service = start(&[("PROPAGATION", "2s")]).await?;
    let mut pooled = used_connection(&service).await?;
    let mut idle = used_connection(&service).await?;
    service.signal(Signal::TERM);
    service.line("phase", "propagation").await?;
    sleep(ms(300)).await;

    for connection in [&mut pooled, &mut Connection::open(service.addr).await?] {
        let response = connection.call(&get_request("/sleep/0")).await?;
        assert_eq!((response.status, response.closes()), (200, true));
    }
    assert_eq!(idle.rest().await?, "");
    let drain = phase(&clean_exit(&service).await?, "drain").clone();
    assert!(drain["duration_seconds"].as_f64() < Some(0.9), "{drain}");
    Ok(())
}

#[tokio::test]
async fn requests_that_wait_in_the_kernel_when_drain_starts_are_served() -> Result<()> {
    let service = start(&[("PROPAGATION", "500ms")]).await?;
    let mut waiting = try_join_all((0..50).map(|_| used_connection(&service))).await?;
    service.signal(Signal::TERM);
    service.line("phase", "propagation").await?;

    // It wakes with `propagation` over, a full accept queue, and unread requests.
    service.signal(Signal::STOP);
    waiting.extend(try_join_all((0..300).map(|_| Connection::open(service.addr))).await?);
    for connection in &mut waiting {
        connection.send(&get_request("/sleep/0")).await?;
    }
    sleep(ms(600)).await;
    service.signal(Signal::CONT);

    for connection in &mut waiting {
        assert_eq!(connection.response().await?.status, 200);
    }
    clean_exit(&service).await.map(drop)
}

#[tokio::test]
async fn one_without_a_whole_head_gets_a_moment_and_is_no_abandoned_request() -> Result<()> {
    let service = start(&[]).await?;
    let _silent = Connection::open(service.addr).await?;
    let _never_finished = begin(&service, "GET /sleep/0 HT").await?;
    let mut late = begin(&service, "GET /sleep/0 HTTP/1.1\r\nHo").await?;
    service.signal(Signal::TERM);
    service.line("phase", "drain").await?;

    assert_eq!(late.call("st: service\r\n\r\n").await?.status, 200);
    assert!(Connection::open(service.addr).await.is_err());
    let drain = phase(&clean_exit(&service).await?, "drain").clone();
    assert!(drain["duration_seconds"].as_f64() < Some(3.0), "{drain}");
    Ok(())
}

#[tokio::test]
async fn a_stalled_body_is_cancelled_with_503() -> Result<()> {
    let service = start(&[("DRAIN", "300ms")]).await?;
    let head = "GET /sleep/0 HTTP/1.1\r\nHost: service\r\nContent-Length: 10\r\n\r\nhalf";
    let mut stalled = begin(&service, head).await?;
    let exit = service.stop().await?;
    assert_eq!(stalled.response().await?.status, 503);
    assert_eq!((exit.code, &exit.report["requests_abandoned"]), (Some(1), &json!(1)));
    assert_eq!(phase(&exit.report, "cancel")["outcome"], "completed");
    Ok(())
}

#[tokio::test]
async fn a_response_that_has_begun_is_broken_off_and_never_looks_whole() -> Result<()> {
    let service = start(&[("DRAIN", "300ms")]).await?;
    // In HTTP/1.0 a plain close is how a body ends.
    let mut old = begin(&service, "GET /endless HTTP/1.0\r\n\r\n").await?;
    let mut chunked = begin(&service, &get_request("/endless")).await?;
    old.read_through("start").await?;
    chunked.read_through("start").await?;
    assert_eq!(service.stop().await?.report["requests_abandoned"], 2);
    assert!(old.rest().await.is_err() && chunked.rest().await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_slow_reader_gets_all_and_one_that_never_reads_is_dropped() -> Result<()> {
    let service = start(&[("DRAIN", "4s"), ("CANCEL", "300ms")]).await?;
    let mut slow = begin(&service, &get_request("/large")).await?;
    let _never_reads = begin(&service, &get_request("/large")).await?;
    service.signal(Signal::TERM);
    service.line("phase", "drain").await?;
    sleep(ms(1200)).await;

    assert_eq!(slow.response().await?.body.len(), 32 << 20);
    let exit = service.exit().await?;
    assert_eq!((exit.code, &exit.report["requests_abandoned"]), (Some(1), &json!(1)));
    assert_eq!(phase(&exit.report, "cancel")["outcome"], "overran");
    Ok(())
}

#[tokio::test]
async fn work_whose_client_has_hung_up_runs_to_its_end() -> Result<()> {
    let service = start(&[]).await?;
    let connection = begin(&service, &get_request("/sleep/800")).await?;
    service.line("message", "asleep").await?;
    drop(connection);
    service.signal(Signal::TERM);
    clean_exit(&service).await?;
    service.line("message", "awake").await.map(drop)
}

#[tokio::test]
async fn http2_gets_a_goaway_at_the_signal_and_its_streams_finish() -> Result<()> {
    let service = start(&[("PROPAGATION", "3s")]).await?;
    let (mut client, connection) =
        h2::client::handshake(TcpStream::connect(service.addr).await?).await?;
    tokio::spawn(connection);
    let request = |path| Request::get(format!("http://service{path}")).body(()).unwrap();
    let streams = [(); 3].map(|()| client.send_request(request("/sleep/3500"), true).unwrap().0);
    service.line("message", "asleep").await?;

    service.signal(Signal::TERM);
    let refused = async |client: &h2::client::SendRequest<Bytes>| {
        client.clone().ready().await.is_err_and(|error| error.is_go_away())
    };
    until("a GOAWAY", async || refused(&client).await).await?;
    assert!(!service.logs().iter().any(|line| line["phase"] == "drain"));
    assert!(try_join_all(streams).await?.iter().all(|response| response.status() == 200));
    clean_exit(&service).await.map(drop)
}

#[tokio::test]
async fn an_http2_peer_that_never_answers_does_not_blow_the_budget() -> Result<()> {
    let service = start(&[]).await?;
    let mut peer = Connection::open(service.addr).await?;
    let preface_and_settings = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    let headers_frame = b"\0\0\x0c\x01\x05\0\0\0\x01\x82\x86\x04\x08/sleep/0";
    peer.stream.write_all(&[&preface_and_settings[..], headers_frame].concat()).await?;
    service.line("message", "awake").await?;
    service.signal(Signal::TERM);
    clean_exit(&service).await.map(drop)
}

#[tokio::test]
async fn an_http2_response_that_flow_control_stalls_times_out() -> Result<()> {
    let service = example("misbehaving")?.with("APP_HTTP__IDLE_TIMEOUT", "1s").start().await?;
    let (mut client, connection) =
        h2::client::handshake(TcpStream::connect(service.addr).await?).await?;
    let connection = tokio::spawn(connection);
    let request = Request::get("http://service/large").body(())?;
    let _unread = client.send_request(request, true)?.0.await?;
    until("the close", async || connection.is_finished()).await
}

#[tokio::test]
async fn keep_alive_timeout_is_advertised_below_propagation() -> Result<()> {
    for (propagation, expected) in
        [("", Some("timeout=4")), ("10s", Some("timeout=9")), ("1s", None)]
    {
        let service = start(&[("PROPAGATION", propagation)]).await?;
        assert_eq!(get(service.addr, "/sleep/0").await?.header("keep-alive"), expected);
        let closing = wire::request("GET /sleep/0", &["Connection: Close"], "");
        assert_eq!(wire::call(service.addr, &closing).await?.header("keep-alive"), None);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn response_that_waits_in_the_kernel_is_in_flight() -> Result<()> {
    for is_read in [true, false] {
        let service = start(&[("DRAIN", "3s"), ("CANCEL", "100ms")]).await?;
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.set_recv_buffer_size(2048)?;
        let mut stream = socket.connect(service.addr).await?;
        stream.write_all(request_as("alice", "GET /json/15000", &[], "").as_bytes()).await?;
        service.line("message", "request").await?;
        service.signal(Signal::TERM);
        service.line("phase", "drain").await?;
        if is_read {
            sleep(ms(1200)).await;
            assert!(!service.logs().iter().any(|line| line["phase"] == "cancel"));
            assert!(tokio::io::copy(&mut stream, &mut tokio::io::sink()).await? > 15_000);
        }
        assert_eq!(service.exit().await?.report["requests_abandoned"], u8::from(!is_read));
    }
    Ok(())
}

#[tokio::test]
async fn default_addresses_accept_ipv4_and_ipv6() -> Result<()> {
    let settings = service::config::Settings::default();
    assert_eq!([settings.http.addr, settings.admin.addr].map(|a| a.ip().to_string()), ["::"; 2]);
    // An IPv6 socket on loopback, which an IPv4 client reaches only if it is dual-stack.
    let service =
        example("misbehaving")?.with("APP_HTTP__ADDR", "[::ffff:127.0.0.1]:0").start().await?;
    assert_eq!(
        get(([127, 0, 0, 1], service.addr.port()).into(), "/peer").await?.json(),
        "127.0.0.1"
    );
    Ok(())
}
