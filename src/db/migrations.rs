//! The migrations that are embedded in the binary: applying them, or waiting for them.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use sqlx::migrate::{Migration, Migrator};
use sqlx::{Connection, PgConnection};
use tokio::time::{Instant, sleep};

use super::health::get_sqlstate;
use super::{Settings, StartupConnection};

/// How long to keep trying a migration that waits for a lock on a busy table.
const LOCK_RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How often a wait is logged. Replicas that start together take turns in less.
const LOG_INTERVAL: Duration = Duration::from_secs(1);
const LOCK_NOT_AVAILABLE: &str = "55P03";
const UNDEFINED_TABLE: &str = "42P01";
const INSUFFICIENT_PRIVILEGE: &str = "42501";

pub async fn migrate(settings: &Settings) -> anyhow::Result<()> {
    let startup = StartupConnection::wait(|| settings.migration_options(), settings).await?;
    migrate_on(startup, settings.startup_timeout).await
}

/// Closes the connection, since a failed migration leaves its lock held.
pub(super) async fn migrate_on(
    startup: StartupConnection,
    lock_timeout: Duration,
) -> anyhow::Result<()> {
    let mut connection = startup.connection;
    let mut migrator = sqlx::migrate!();
    verify_unique_versions(&migrator)?;
    if startup.is_transaction_pooled {
        let pending = list_pending_migrations(&mut connection).await?;
        ensure!(
            pending.is_empty(),
            "migrations cannot run through a transaction pooler: set APP_DATABASE__MIGRATION_URL \
             to a direct URL, to apply {}",
            pending.join(", ")
        );
        return Ok(connection.close().await?);
    }
    sqlx::raw_sql("SET statement_timeout = 0; SET client_connection_check_interval = '500ms'")
        .execute(&mut connection)
        .await?;
    acquire_migration_lock(&mut connection, lock_timeout).await?;

    // An older binary must start on a newer schema, or no deploy could be rolled back.
    migrator.set_ignore_missing(true).set_locking(false);
    let deadline = Instant::now() + LOCK_RETRY_TIMEOUT;
    while let Err(error) = apply(&migrator, &mut connection).await {
        if get_sqlstate(&error) != Some(LOCK_NOT_AVAILABLE) || Instant::now() > deadline {
            return Err(error).context("migrating the database");
        }
        tracing::warn!(%error, "a migration is waiting for a lock");
        sleep(Duration::from_secs(1)).await;
    }
    Ok(connection.close().await?)
}

/// Polls, because a statement that waited for the lock would deadlock with the holder's
/// CREATE INDEX CONCURRENTLY.
async fn acquire_migration_lock(
    connection: &mut PgConnection,
    timeout: Duration,
) -> anyhow::Result<()> {
    let deadline = Instant::now() + timeout;
    let mut next_log = deadline.min(Instant::now() + LOG_INTERVAL);
    let try_lock = "SELECT pg_try_advisory_lock(hashtext('migrations'), 0)";
    while !sqlx::query_scalar::<_, bool>(try_lock).fetch_one(&mut *connection).await? {
        if Instant::now() >= next_log {
            next_log = deadline.min(Instant::now() + LOG_INTERVAL);
            let holder = sqlx::query_scalar!(
                "SELECT format('pid %s (user %s, application %L, client %s, %s since %s)',
                               pid, usename, application_name, client_addr, state, state_change)
                 FROM pg_locks JOIN pg_stat_activity USING (pid)
                 WHERE locktype = 'advisory' AND granted AND database = datid
                   AND datname = current_database()
                   AND (classid, objid, objsubid) = (hashtext('migrations')::oid, 0, 2)"
            );
            let holder = holder.fetch_optional(&mut *connection).await?.flatten();
            let holder = holder.as_deref().unwrap_or("another session");
            tracing::warn!(holder, "waiting for the migration lock");
            ensure!(
                Instant::now() < deadline,
                "{holder} has held the migration lock for APP_DATABASE__STARTUP_TIMEOUT ({timeout:?})"
            );
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// For when something else migrates. The service is not ready meanwhile.
pub(super) async fn wait_for_migrations(
    mut connection: PgConnection,
    timeout: Duration,
) -> anyhow::Result<()> {
    verify_unique_versions(&sqlx::migrate!())?;
    let deadline = Instant::now() + timeout;
    loop {
        let pending = list_pending_migrations(&mut connection).await?.join(", ");
        if pending.is_empty() {
            return Ok(connection.close().await?);
        }
        ensure!(
            Instant::now() < deadline,
            "APP_DATABASE__MIGRATE is false, and the `migrate` command has not applied {pending}"
        );
        tracing::warn!(pending, "waiting for migrations");
        sleep(LOG_INTERVAL).await;
    }
}

/// Returns the file names of the migrations that the database lacks.
pub async fn list_pending_migrations(connection: &mut PgConnection) -> anyhow::Result<Vec<String>> {
    let query = sqlx::query_scalar("SELECT version FROM _sqlx_migrations WHERE success");
    let applied: Vec<i64> = match query.fetch_all(connection).await.map_err(anyhow::Error::from) {
        Ok(versions) => versions,
        Err(error) if get_sqlstate(&error) == Some(UNDEFINED_TABLE) => Vec::new(),
        Err(error) if get_sqlstate(&error) == Some(INSUFFICIENT_PRIVILEGE) => {
            tracing::warn!(%error, "cannot verify that the migrations are applied");
            return Ok(Vec::new());
        }
        Err(error) => return Err(error),
    };
    let migrator = sqlx::migrate!();
    let pending = list_up_migrations(&migrator).filter(|m| !applied.contains(&m.version));
    Ok(pending.map(get_file_name).collect())
}

fn verify_unique_versions(migrator: &Migrator) -> anyhow::Result<()> {
    let migrations: Vec<_> = list_up_migrations(migrator).collect();
    if let Some([first, second]) = migrations.array_windows().find(|[a, b]| a.version == b.version)
    {
        let (first, second) = (get_file_name(first), get_file_name(second));
        bail!(
            "the migrations {first} and {second} have the same version: renumber the unapplied one"
        );
    }
    Ok(())
}

fn list_up_migrations(migrator: &Migrator) -> impl Iterator<Item = &Migration> {
    migrator.iter().filter(|migration| !migration.migration_type.is_down_migration())
}

/// sqlx keeps only the parts of the name.
fn get_file_name(migration: &Migration) -> String {
    let description = migration.description.replace(' ', "_");
    format!("{:04}_{description}{}", migration.version, migration.migration_type.suffix())
}

async fn apply(migrator: &Migrator, connection: &mut PgConnection) -> anyhow::Result<()> {
    for alike in migrator.iter().as_slice().chunk_by(|a, b| a.no_tx == b.no_tx) {
        let lock_timeout = match alike[0].no_tx {
            // Queries queue behind the wait, so it must end well before the pool refuses them.
            false => "SET lock_timeout = '400ms'",
            // CREATE INDEX CONCURRENTLY holds up nobody, and leaves a broken index if it gives up.
            true => "SET lock_timeout = 0",
        };
        sqlx::raw_sql(lock_timeout).execute(&mut *connection).await?;
        migrator.run_direct(alike.last().map(|last| last.version), connection, false).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn duplicate_versions_are_refused_with_both_file_names() -> anyhow::Result<()> {
        let directory = tempfile::tempdir()?;
        for name in ["0001_a.up.sql", "0001_a.down.sql", "20270108_add_parcels.sql"] {
            std::fs::write(directory.path().join(name), "SELECT")?;
        }
        verify_unique_versions(&Migrator::new(directory.path()).await?)?;
        std::fs::write(directory.path().join("20270108_add_labels.sql"), "SELECT")?;
        let error = verify_unique_versions(&Migrator::new(directory.path()).await?).unwrap_err();
        let error = error.to_string();
        assert!(
            error.contains("20270108_add_parcels.sql") && error.contains("20270108_add_labels.sql")
        );
        Ok(())
    }
}
