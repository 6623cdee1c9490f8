//! A WebSocket that the shutdown tells, waits for and counts. hyper does none of that by itself.
//!
//! `cargo run --example websocket` echoes at `ws://localhost:8080/`.

use std::process::ExitCode;

use axum::Router;
use axum::extract::State;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::Response;
use axum::routing::get;
use service::config::Settings;
use service::http::{Problem, server};
use service::shutdown::Shutdown;
use service::telemetry::Telemetry;

const MAX_MESSAGE_BYTES: usize = 4096;

async fn upgrade(
    State(shutdown): State<Shutdown>,
    upgrade: WebSocketUpgrade,
) -> Result<Response, Problem> {
    // Before the upgrade, so that there is no moment at which nothing is waited for.
    let work = shutdown.admit_task("websocket")?;
    // The server's memory budget ends at the upgrade, and the library's defaults allow 64 MiB.
    let upgrade = upgrade
        .read_buffer_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .max_message_size(MAX_MESSAGE_BYTES);
    Ok(upgrade.on_upgrade(async move |mut socket| {
        tokio::select! {
            () = echo(&mut socket) => {}
            () = shutdown.time_to_go() => say_goodbye(socket).await,
        }
        drop(work);
    }))
}

async fn echo(socket: &mut WebSocket) {
    while let Some(Ok(message)) = socket.recv().await {
        if let Message::Text(_) = message {
            _ = socket.send(message).await;
        }
    }
}

async fn say_goodbye(mut socket: WebSocket) {
    let frame = CloseFrame { code: close_code::RESTART, reason: "reconnect".into() };
    _ = socket.send(Message::Close(Some(frame))).await;
    while let Some(Ok(_)) = socket.recv().await {}
}

fn main() -> anyhow::Result<ExitCode> {
    let settings = Settings::load(None, &std::env::vars().collect())?;
    let shutdown = Shutdown::new(&settings.shutdown)?;
    let (_telemetry, _flush_logs) = Telemetry::install()?;
    let handle = shutdown.clone();
    let report = shutdown.run(async move {
        let router = Router::new().route("/", get(upgrade)).with_state(handle.clone());
        let listener = server::bind(settings.http.addr)?;
        let addr = listener.local_addr()?;
        server::serve(listener, router, server::Limits::default(), &handle);
        tracing::info!(%addr, "listening");
        Ok(())
    })?;
    Ok(report.into())
}
