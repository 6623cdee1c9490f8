//! What starts the sequence, the work that it waits for, and what cannot hold it up.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use futures_util::{SinkExt, StreamExt};
use tokio_tungstenite::tungstenite::Message;

use crate::harness::*;

#[tokio::test]
async fn sigint_skips_propagation() -> Result<()> {
    let service = example("misbehaving")?.with("APP_SHUTDOWN__PROPAGATION", "10s").start().await?;
    get(service.addr, "/sleep/0").await?;
    service.signal(Signal::INT);
    assert_eq!(phase(&clean_exit(&service).await?, "propagation")["outcome"], "skipped");
    Ok(())
}

#[tokio::test]
async fn sigquit_tells_what_is_running_and_a_second_signal_ends_it() -> Result<()> {
    let service = example("misbehaving")?.start().await?;
    let _held = begin(&service, &get_request("/sleep/9000")).await?;
    service.line("message", "asleep").await?;
    service.signal(Signal::QUIT);
    let status = service.line("message", "status").await?;
    assert_eq!([&status["phase"], &status["running"]], ["none", "GET /sleep/9000"]);

    service.signal(Signal::TERM);
    service.line("phase", "drain").await?;
    service.signal(Signal::INT);
    let exit = service.exit().await?;
    assert_eq!((exit.code, &exit.report["requests_abandoned"]), (Some(130), &json!(1)));
    assert_eq!(phase(&exit.report, "drain")["outcome"], "interrupted");
    Ok(())
}

#[tokio::test]
async fn a_component_that_fails_panics_or_returns_ends_the_service_in_order() -> Result<()> {
    for (how, error) in [("fails", "it broke"), ("panics", "blew up"), ("returns", "returned")] {
        let service = example("misbehaving")?.start().await?;
        let mut held = begin(&service, &get_request("/sleep/500")).await?;
        get(service.addr, &format!("/component/{how}")).await?;
        assert_eq!(held.response().await?.status, 200);
        let exit = service.exit().await?;
        assert_eq!((exit.code, &exit.report["cause"]), (Some(1), &json!("flaky ended")));
        assert_has(&exit.report["errors"], error);
    }
    Ok(())
}

#[tokio::test]
async fn several_causes_make_one_sequence_under_the_first() -> Result<()> {
    let service = example("misbehaving")?.with("APP_SHUTDOWN__PROPAGATION", "2s").start().await?;
    get(service.addr, "/quit").await?;
    service.signal(Signal::TERM);
    get(service.addr, "/component/fails").await?;
    let exit = service.exit().await?;
    assert_eq!((exit.code, &exit.report["cause"]), (Some(1), &json!("asked over HTTP")));
    assert_eq!(service.logs().iter().filter(|line| line["phase"] == "drain").count(), 1);
    Ok(())
}

#[tokio::test]
async fn spawned_tasks_are_awaited_or_else_counted() -> Result<()> {
    let service = example("misbehaving")?
        .with("APP_SHUTDOWN__DRAIN", "1s")
        .with("APP_SHUTDOWN__WORKERS", "2s")
        .start()
        .await?;
    get(service.addr, "/spawn/700").await?;
    get(service.addr, "/spawn/60000").await?;
    let exit = service.stop().await?;
    service.line("message", "awake").await?;
    assert_eq!((exit.code, &exit.report["tasks_abandoned"]), (Some(1), &json!(1)));
    assert_has(&exit.report["errors"], "abandoned nap");
    Ok(())
}

#[tokio::test]
async fn websockets_are_told_and_one_that_does_not_answer_is_counted() -> Result<()> {
    let service = example("websocket")?
        .with("APP_SHUTDOWN__DRAIN", "1s")
        .with("APP_SHUTDOWN__WORKERS", "1s")
        .start()
        .await?;
    let url = format!("ws://{}", service.addr);
    let (mut polite, _) = tokio_tungstenite::connect_async(&url).await?;
    let _deaf = tokio_tungstenite::connect_async(&url).await?;
    polite.send("hello".into()).await?;
    assert_eq!(polite.next().await.unwrap()?, "hello".into());

    service.signal(Signal::TERM);
    let Message::Close(Some(frame)) = polite.next().await.unwrap()? else { panic!("no close") };
    assert_eq!(u16::from(frame.code), 1012);
    assert!(polite.next().await.is_none());
    assert_eq!(service.exit().await?.report["tasks_abandoned"], 1);
    Ok(())
}

#[tokio::test]
async fn a_blocked_runtime_still_ends_in_time_and_names_what_was_running() -> Result<()> {
    let launch = example("misbehaving")?.with("TOKIO_WORKER_THREADS", 1);
    let launch =
        launch.with("APP_SHUTDOWN__GRACE_PERIOD", "4s").with("APP_SHUTDOWN__HEADROOM", "3s");
    let service = launch.start().await?;
    let _held = begin(&service, &get_request("/block-runtime")).await?;
    sleep(ms(500)).await;
    let signalled = std::time::Instant::now();
    let exit = service.stop().await?;
    assert!(exit.at - signalled < ms(4000));
    assert_eq!(exit.code, Some(1));
    assert_has(&exit.report["errors"], "in propagation; still running: GET /block-runtime");
    Ok(())
}

#[tokio::test]
async fn a_stuck_blocking_thread_does_not_hold_up_the_exit() -> Result<()> {
    let service = example("misbehaving")?.start().await?;
    get(service.addr, "/block-thread").await?;
    service.signal(Signal::TERM);
    clean_exit(&service).await.map(drop)
}

#[tokio::test]
async fn a_full_stdout_pipe_blocks_neither_requests_nor_the_exit() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let launch = example("misbehaving")?.with("APP_SHUTDOWN__REPORT_PATH", file.path().display());
    let mut child = launch.command().stdout(Stdio::piped()).spawn()?;
    let mut never_read_again = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut listening: Value = serde_json::from_str(&never_read_again.next().unwrap()?)?;
    let addr = serde_json::from_value(listening["addr"].take())?;
    assert_eq!(get(addr, "/noise").await?.status, 200);
    assert_eq!(get(addr, "/quit").await?.status, 200);

    until("the exit", async || child.try_wait().unwrap().is_some()).await?;
    assert!(child.wait()?.success());
    assert_eq!(serde_json::from_reader::<_, Value>(file)?["graceful"], true);
    Ok(())
}
