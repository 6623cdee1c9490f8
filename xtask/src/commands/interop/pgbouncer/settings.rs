//! The timeouts and the isolation level, which must be the role's defaults in transaction mode.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, ensure};
use sqlx::{ConnectOptions, Connection, PgConnection};
use tokio::task::JoinSet;

use super::environment::{Servers, send_write, verify_no_session_settings, verify_serving};
use crate::commands::interop::process::run_command;
use crate::local::PoolMode;

/// Detection must not depend on which server connection PgBouncer assigns, so it is repeated.
const DETECTION_ATTEMPT_COUNT: usize = 10;
/// Each required setting, with a value that the service must refuse.
const INVALID_SETTINGS: [(&str, &str); 3] = [
    ("statement_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("default_transaction_isolation", "'repeatable read'"),
];

pub struct Scenario {
    pub name: &'static str,
    pool_size: usize,
    round_robin: bool,
    busy_client_count: usize,
}

pub const SCENARIOS: &[Scenario] = &[
    Scenario { name: "defaults", pool_size: 20, round_robin: false, busy_client_count: 0 },
    Scenario { name: "round robin", pool_size: 20, round_robin: true, busy_client_count: 0 },
    Scenario { name: "pool size 1", pool_size: 1, round_robin: false, busy_client_count: 0 },
    Scenario { name: "busy pool", pool_size: 4, round_robin: false, busy_client_count: 8 },
];

/// The service refuses to start until the statements that it prints have been run, and changes no
/// setting of a server connection.
pub async fn verify_role_settings(servers: &Servers, scenario: &Scenario) -> anyhow::Result<()> {
    let pool_size = format!("default_pool_size={}", scenario.pool_size);
    let round_robin = format!("server_round_robin={}", u8::from(scenario.round_robin));
    let environment =
        servers.create_environment(PoolMode::Transaction, &[&pool_size, &round_robin]).await?;
    environment.migrate_directly()?;
    let database_name = &environment.database_name;
    let isolation = "default_transaction_isolation = 'repeatable read'";
    environment.execute(&format!("ALTER DATABASE {database_name} SET {isolation}")).await?;
    // This also fills the pool, so that PgBouncer has several server connections to choose from.
    environment.verify_server_connections(scenario.pool_size).await?;
    let mut busy_clients = JoinSet::new();
    for _ in 0..scenario.busy_client_count {
        busy_clients.spawn(run_busy_client(environment.build_pooled_options()?.connect().await?));
    }

    let output = run_command(&environment.launch, &["check"], 1)?;
    let statements = extract_statements(&(output.stdout + &output.stderr));
    ensure!(!statements.is_empty(), "`check` printed no ALTER ROLE statement");
    for _ in 0..DETECTION_ATTEMPT_COUNT {
        let printed = extract_statements(&environment.expect_startup_failure().await?);
        ensure!(printed == statements, "`serve` printed {printed:?}, and `check` {statements:?}");
    }
    environment.verify_server_connections(scenario.pool_size).await?;

    for statement in &statements {
        environment.execute(statement).await?;
    }
    environment.reconnect_pgbouncer().await?;
    verify_serving(&environment.launch).await?;
    run_command(&environment.launch, &["check"], 0)?;
    environment.verify_server_connections(scenario.pool_size).await?;
    match busy_clients.try_join_next() {
        Some(result) => result?.map(drop).context("another client of the pool"),
        None => Ok(()),
    }
}

/// One invalid setting is enough to stop the start-up.
pub async fn verify_each_setting(servers: &Servers) -> anyhow::Result<()> {
    for (name, invalid_value) in INVALID_SETTINGS {
        let environment = servers.create_environment(PoolMode::Transaction, &[]).await?;
        environment.migrate_directly()?;
        environment.set_role_timeouts().await?;
        environment.set_role_default(&format!("{name} = {invalid_value}")).await?;
        let statements = extract_statements(&environment.expect_startup_failure().await?);
        ensure!(
            statements.iter().any(|statement| statement.contains(&format!("SET {name}"))),
            "no statement sets {name}: {statements:?}"
        );
    }
    Ok(())
}

/// In session mode, the service migrates and sets its own timeouts, with no ALTER ROLE.
pub async fn verify_session_mode(servers: &Servers) -> anyhow::Result<()> {
    let environment = servers.create_environment(PoolMode::Session, &[]).await?;
    verify_serving(&environment.launch).await?;
    run_command(&environment.launch, &["check"], 0)?;

    let launch = environment.launch.with("APP_DATABASE__STATEMENT_TIMEOUT", "500ms");
    let service = launch.start().await?;
    let mut lock_holder = PgConnection::connect(&environment.direct_url).await?;
    sqlx::raw_sql("BEGIN; LOCK orders").execute(&mut lock_holder).await?;
    let write = tokio::time::timeout(Duration::from_secs(3), send_write(&service)).await;
    let status = write.context("a statement_timeout of 500ms was not applied")??;
    ensure!(status == 503, "a blocked write got status {status}, expected 503");
    Ok(())
}

fn extract_statements(text: &str) -> BTreeSet<String> {
    let starts = text.match_indices("ALTER ROLE ");
    starts
        .filter_map(|(index, _)| text[index..].split_inclusive(';').next())
        .map(Into::into)
        .collect()
}

/// Occupies a server connection most of the time, and returns only if a setting leaks to it.
async fn run_busy_client(mut connection: PgConnection) -> anyhow::Result<Infallible> {
    loop {
        verify_no_session_settings(&mut connection).await?;
        sqlx::raw_sql("SELECT pg_sleep(0.02)").execute(&mut connection).await?;
    }
}
