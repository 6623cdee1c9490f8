//! The settings that each session needs: timeouts, and the isolation level that the queues assume.
//!
//! A transaction pooler runs each transaction on any of its sessions, so a `SET` would miss ours and
//! reach other clients'. There the settings must be the role's defaults.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use anyhow::bail;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection, Row};

use super::health;

/// True if our start-up packet reached the server. A pooler applies `application_name` with `SET`,
/// so resetting it, which a null does for this statement only, gives another value.
const IS_DIRECT: &str = "current_setting('application_name')
    IS NOT DISTINCT FROM nullif(set_config('application_name', NULL, true), '')";
/// Which of two connections runs each query. A pooler that reuses its last session gives both the
/// same one, and a pooler that rotates gives one of them several.
const PROBE_SEQUENCE: [usize; 12] = [0, 0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 1];

fn list_settings(statement_timeout: Duration) -> [(&'static str, String); 4] {
    let timeout = format!("{}ms", statement_timeout.as_millis());
    [
        ("statement_timeout", timeout.clone()),
        ("idle_in_transaction_session_timeout", timeout),
        // Ends a query whose client is gone, and so frees its locks.
        ("client_connection_check_interval", "500ms".to_owned()),
        ("default_transaction_isolation", "read committed".to_owned()),
    ]
}

/// Prepares a connection of a pool. It uses `SET`, since PgBouncer refuses start-up options.
pub async fn configure_session(
    connection: &mut PgConnection,
    statement_timeout: Duration,
) -> sqlx::Result<()> {
    let is_transaction_pooled = health::lock_server_state().is_transaction_pooled;
    let mut sql = String::new();
    if !is_transaction_pooled || is_direct(connection).await? {
        for (name, value) in list_settings(statement_timeout) {
            sql += &format!("SET {name} = '{value}';");
        }
    }
    sql += "SELECT pg_is_in_recovery(), current_setting('transaction_read_only')::bool";
    let row = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_one(connection).await?;
    let (is_standby, is_read_only) = (row.try_get(0)?, row.try_get(1)?);
    if is_standby {
        // After a failover, the name may lead to the old primary for a while.
        return Err(io::Error::other("the server is a read-only standby").into());
    }
    if is_read_only {
        // It serves reads for now, and would stay read-only after the database no longer is.
        health::mark_sessions_stale();
    }
    Ok(())
}

pub async fn use_read_committed(connection: &mut PgConnection) -> sqlx::Result<()> {
    let sql = format!(
        "SELECT set_config('default_transaction_isolation', 'read committed', false) WHERE {IS_DIRECT}"
    );
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.map(drop)
}

async fn is_direct(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let sql = AssertSqlSafe(format!("SELECT {IS_DIRECT}"));
    sqlx::raw_sql(sql).fetch_one(connection).await?.try_get(0)
}

pub async fn detect_transaction_pooler(
    connection: &mut PgConnection,
    options: &PgConnectOptions,
) -> sqlx::Result<bool> {
    if is_direct(connection).await? {
        return Ok(false);
    }
    let mut other = options.connect().await?;
    let mut assignments = HashSet::new();
    for index in PROBE_SEQUENCE {
        let client = if index == 0 { &mut *connection } else { &mut other };
        let row = sqlx::raw_sql("SELECT pg_backend_pid()").fetch_one(client).await?;
        assignments.insert((index, row.try_get::<i32, _>(0)?));
    }
    other.close().await?;
    let process_ids: HashSet<_> = assignments.iter().map(|(_, process_id)| process_id).collect();
    let has_session_each = assignments.len() == 2 && process_ids.len() == 2;
    Ok(!has_session_each)
}

/// Fails with the statements to run if a setting is off or wrong.
pub async fn verify_role_defaults(
    connection: &mut PgConnection,
    statement_timeout: Duration,
) -> anyhow::Result<()> {
    let mut statements = Vec::new();
    for (name, expected) in list_settings(statement_timeout) {
        let sql = AssertSqlSafe(format!(
            "SELECT current_setting('{name}'),
                    format('ALTER ROLE %I IN DATABASE %I', session_user, current_database())"
        ));
        let row = sqlx::raw_sql(sql).fetch_one(&mut *connection).await?;
        let (actual, alter_role): (&str, &str) = (row.try_get(0)?, row.try_get(1)?);
        let is_valid = match name {
            "statement_timeout" | "idle_in_transaction_session_timeout" => actual != "0",
            "default_transaction_isolation" => actual == expected,
            _ => true,
        };
        if !is_valid {
            statements.push(format!("{alter_role} SET {name} = '{expected}';"));
        }
    }
    if !statements.is_empty() {
        bail!(
            "behind a transaction pooler, run this and have the pooler reconnect: {}",
            statements.join(" ")
        );
    }
    Ok(())
}
