//! Migrations, whose session-level lock needs a direct connection in transaction mode.

use anyhow::ensure;
use sqlx::{Connection, PgConnection};

use super::environment::{Servers, verify_serving};
use crate::local::PoolMode;

const MIGRATION_URL_VARIABLE: &str = "APP_DATABASE__MIGRATION_URL";

pub async fn verify_migration_url(servers: &Servers) -> anyhow::Result<()> {
    let environment = servers.create_environment(PoolMode::Transaction, &[]).await?;
    environment.set_role_timeouts().await?;
    let errors = environment.expect_startup_failure().await?;
    ensure!(errors.contains(MIGRATION_URL_VARIABLE), "expected {MIGRATION_URL_VARIABLE}: {errors}");

    let launch = environment.launch.clone().with(MIGRATION_URL_VARIABLE, &environment.direct_url);
    verify_serving(&launch).await?;
    // No migration is pending now.
    verify_serving(&environment.launch).await?;

    let mut connection = PgConnection::connect(&environment.direct_url).await?;
    let query = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'";
    let lock_count: i64 = sqlx::query_scalar(query).fetch_one(&mut connection).await?;
    ensure!(lock_count == 0, "server connections still hold {lock_count} advisory locks");

    // Only the newest migration is pending, as during an upgrade.
    let newest = "SELECT max(version) FROM _sqlx_migrations";
    environment
        .execute(&format!("DELETE FROM _sqlx_migrations WHERE version = ({newest})"))
        .await?;
    let errors = environment.expect_startup_failure().await?;
    ensure!(errors.contains(MIGRATION_URL_VARIABLE), "expected {MIGRATION_URL_VARIABLE}: {errors}");
    Ok(())
}
