//! The database and the PgBouncer that isolate one check from the others.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{bail, ensure};
use axum::http::StatusCode;
use futures_util::future::try_join_all;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection};

use crate::commands::interop::process::run_command;
use crate::local::{self, Launch, PgBouncer, PoolMode, Postgres, Receiver, Service};
use crate::wire;

/// The longest time that a start-up which must fail may take.
const EXIT_TIMEOUT: Duration = Duration::from_secs(20);

/// What all checks share.
pub struct Servers {
    pub program: PathBuf,
    pub pgbouncer_program: PathBuf,
    pub postgres: Postgres,
}

pub struct Environment {
    /// Its `DATABASE_URL` is `pooled_url`.
    pub launch: Launch,
    pub database_name: String,
    pub direct_url: String,
    pooled_url: String,
    _pgbouncer: PgBouncer,
}

impl Servers {
    /// Creates an empty database, and a PgBouncer with `settings` in front of it.
    pub async fn create_environment(
        &self,
        pool_mode: PoolMode,
        settings: &[&str],
    ) -> anyhow::Result<Environment> {
        let direct_url = self.postgres.new_database().await?;
        let options: PgConnectOptions = direct_url.parse()?;
        let database_name = options.get_database().unwrap_or_default().to_owned();
        let pgbouncer =
            PgBouncer::start(&self.pgbouncer_program, pool_mode, self.postgres.port, settings)
                .await?;
        let pooled_url = pgbouncer.rewrite_url(&direct_url);
        let receiver = Receiver::start(async |_| StatusCode::NO_CONTENT).await?;
        let launch = Launch::new(&self.program, &pooled_url, &receiver.url())
            .with("APP_SHUTDOWN__PROPAGATION", "100ms");
        Ok(Environment { launch, database_name, direct_url, pooled_url, _pgbouncer: pgbouncer })
    }
}

impl Environment {
    /// Runs `sql` on a new direct connection.
    pub async fn execute(&self, sql: &str) -> anyhow::Result<()> {
        let mut connection = PgConnection::connect(&self.direct_url).await?;
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut connection).await?;
        Ok(())
    }

    pub fn migrate_directly(&self) -> anyhow::Result<()> {
        let launch = self.launch.clone().with("DATABASE_URL", &self.direct_url);
        run_command(&launch, &["migrate"], 0).map(drop)
    }

    /// `assignment` has the form `statement_timeout = '30s'`.
    pub async fn set_role_default(&self, assignment: &str) -> anyhow::Result<()> {
        let database_name = &self.database_name;
        self.execute(&format!("ALTER ROLE postgres IN DATABASE {database_name} SET {assignment}"))
            .await
    }

    /// Sets the role's defaults that the service requires in transaction mode.
    pub async fn set_role_timeouts(&self) -> anyhow::Result<()> {
        self.set_role_default("statement_timeout = '30s'").await?;
        self.set_role_default("idle_in_transaction_session_timeout = '30s'").await
    }

    /// Makes PgBouncer replace its server connections, so that they get the current defaults.
    pub async fn reconnect_pgbouncer(&self) -> anyhow::Result<()> {
        let mut console = self.build_pooled_options()?.database("pgbouncer").connect().await?;
        sqlx::raw_sql("RECONNECT").execute(&mut console).await?;
        Ok(())
    }

    pub fn build_pooled_options(&self) -> anyhow::Result<PgConnectOptions> {
        // PgBouncer refuses the start-up parameter `extra_float_digits`.
        Ok(self.pooled_url.parse::<PgConnectOptions>()?.extra_float_digits(None))
    }

    /// Opens `pool_size` transactions at once, which fills PgBouncer's pool and reaches each of its
    /// server connections, and fails if one has a session-level setting.
    pub async fn verify_server_connections(&self, pool_size: usize) -> anyhow::Result<()> {
        let options = self.build_pooled_options()?;
        let mut connections = try_join_all((0..pool_size).map(|_| options.connect())).await?;
        for mut transaction in try_join_all(connections.iter_mut().map(Connection::begin)).await? {
            verify_no_session_settings(&mut transaction).await?;
            transaction.commit().await?;
        }
        Ok(())
    }

    /// Runs `serve`, which must exit with code 1, and returns the errors of its report.
    pub async fn expect_startup_failure(&self) -> anyhow::Result<String> {
        let service = self.launch.spawn()?;
        let Ok(exit) = tokio::time::timeout(EXIT_TIMEOUT, service.exit()).await else {
            bail!("`serve` was still running after {EXIT_TIMEOUT:?}, expected exit code 1");
        };
        let exit = exit?;
        ensure!(exit.code == Some(1), "`serve` ended with {:?}, expected 1", exit.code);
        let errors: Vec<String> = serde_json::from_value(exit.report["errors"].clone())?;
        Ok(errors.join("\n"))
    }
}

pub async fn verify_no_session_settings(connection: &mut PgConnection) -> anyhow::Result<()> {
    // PgBouncer itself sets the excluded parameters, to each client's own values.
    let query = "SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN
        ('application_name', 'client_encoding', 'DateStyle', 'standard_conforming_strings', 'TimeZone')";
    let names: Vec<String> = sqlx::query_scalar(query).fetch_all(connection).await?;
    ensure!(names.is_empty(), "a server connection has session-level values for {names:?}");
    Ok(())
}

/// Sends the sample request, and returns the response's status.
pub async fn send_write(service: &Service) -> anyhow::Result<u16> {
    Ok(wire::call(service.addr, &wire::sample_request(&local::token("alice"))).await?.status)
}

/// Starts the service, which must accept a write and then exit gracefully.
pub async fn verify_serving(launch: &Launch) -> anyhow::Result<()> {
    let service = launch.start().await?;
    let status = send_write(&service).await?;
    ensure!(status == 201, "a write got status {status}, expected 201");
    let exit = service.stop().await?;
    ensure!(exit.code == Some(0), "the shutdown was not graceful: {}", exit.report);
    Ok(())
}
