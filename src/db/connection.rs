//! One connection outside the pools, and the wait for it at start-up.

use std::time::Duration;

use anyhow::Context;
use backon::{ExponentialBuilder, Retryable};
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, PgConnection};
use tokio::time::{Instant, timeout};

use super::health::{self, get_sqlstate};
use super::{Settings, session};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection without the pools' timeouts.
pub async fn connect(options: &PgConnectOptions) -> anyhow::Result<PgConnection> {
    let connect = async {
        let mut connection = options.connect().await?;
        session::use_read_committed(&mut connection).await?;
        anyhow::Ok(connection)
    };
    let result = timeout(CONNECT_TIMEOUT, connect).await;
    let result = result.with_context(|| format!("timed out after {CONNECT_TIMEOUT:?}")).flatten();
    result.with_context(|| {
        format!("connecting to Postgres at {}:{}", options.get_host(), options.get_port())
    })
}

/// The first connection, and what it shows about the path to the server.
pub struct StartupConnection {
    pub connection: PgConnection,
    pub is_transaction_pooled: bool,
    connect_time: Duration,
}

impl StartupConnection {
    pub async fn open(options: &PgConnectOptions) -> anyhow::Result<Self> {
        let started = Instant::now();
        let mut connection = connect(options).await?;
        let connect_time = started.elapsed();
        let detect = session::detect_transaction_pooler(&mut connection, options);
        let is_transaction_pooled = timeout(2 * CONNECT_TIMEOUT, detect)
            .await
            .context("the pooler assigned no server connection")??;
        Ok(Self { connection, is_transaction_pooled, connect_time })
    }

    /// Waits for a server that is still starting. A wrong password fails at once.
    pub(super) async fn wait(
        load_options: impl Fn() -> anyhow::Result<PgConnectOptions>,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        let deadline = Instant::now() + settings.startup_timeout;
        let backoff = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(Duration::from_secs(1))
            .without_max_times();
        (|| async { Self::open(&load_options()?).await })
            .retry(backoff)
            .when(|error| {
                // Invalid authorization, or no such database.
                let is_permanent =
                    get_sqlstate(error).is_some_and(|code| matches!(&code[..2], "28" | "3D"));
                !is_permanent && Instant::now() < deadline
            })
            .notify(|error, _| tracing::warn!(error = format!("{error:#}"), "waiting for Postgres"))
            .await
    }

    /// Fails if the pools' sessions would lack their settings, and adapts the pools to this server.
    pub async fn verify_session(&mut self, settings: &Settings) -> anyhow::Result<()> {
        health::lock_server_state().connect_time = self.connect_time;
        health::lock_server_state().is_transaction_pooled = self.is_transaction_pooled;
        if self.is_transaction_pooled {
            session::verify_role_defaults(&mut self.connection, settings.statement_timeout).await?;
        }
        Ok(())
    }
}
