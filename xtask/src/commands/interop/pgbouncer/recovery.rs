//! Recovery from stale state in PgBouncer's server connections, which outlive the service's own.

use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::environment::{Environment, Servers, send_write};
use crate::local::{self, PoolMode, Service};
use crate::{sample, wire};

/// PgBouncer's `default_pool_size`. Other clients fill the pool, which is larger than the service's.
const DEFAULT_POOL_SIZE: usize = 20;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(10);
/// Concurrent requests make PgBouncer use several server connections.
const BATCH_SIZE: usize = 8;
const BATCH_INTERVAL: Duration = Duration::from_millis(100);
/// The service has recovered when this many consecutive batches have no failed request.
const REQUIRED_BATCH_COUNT: usize = 10;

pub async fn verify_read_only(servers: &Servers, setting: &str) -> anyhow::Result<()> {
    let (environment, service) = start_service(servers, setting).await?;
    let alter_database = format!("ALTER DATABASE {}", environment.database_name);
    let make_read_only = format!("{alter_database} SET default_transaction_read_only = on");
    environment.execute(&make_read_only).await?;
    let end_sessions = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid()";
    environment.execute(end_sessions).await?;
    environment.verify_server_connections(DEFAULT_POOL_SIZE).await?;
    for _ in 0..3 {
        let statuses = try_join_all((0..BATCH_SIZE).map(|_| send_write(&service))).await?;
        ensure!(statuses == [503; BATCH_SIZE], "read-only writes got {statuses:?}, expected 503");
    }
    let reset = format!("{alter_database} RESET default_transaction_read_only");
    environment.execute(&format!("BEGIN READ WRITE; {reset}; COMMIT")).await?;
    println!("        last 503 after {:.1?}", wait_for_recovery(&service).await?);
    Ok(())
}

pub async fn verify_column_type_change(servers: &Servers, setting: &str) -> anyhow::Result<()> {
    let (environment, service) = start_service(servers, setting).await?;
    environment.execute("ALTER TABLE orders ALTER currency TYPE varchar(300)").await?;
    println!("        last 503 after {:.1?}", wait_for_recovery(&service).await?);
    Ok(())
}

/// Returns once the server connections have prepared the statements of reads and writes.
async fn start_service(servers: &Servers, setting: &str) -> anyhow::Result<(Environment, Service)> {
    let environment = servers.create_environment(PoolMode::Transaction, &[setting]).await?;
    environment.migrate_directly()?;
    environment.set_role_timeouts().await?;
    environment.verify_server_connections(DEFAULT_POOL_SIZE).await?;
    let service = environment.launch.start().await?;
    wait_for_recovery(&service).await?;
    Ok((environment, service))
}

/// Sends batches of reads and writes until they succeed. The only failure allowed is a 503.
/// Returns the time until the last one.
async fn wait_for_recovery(service: &Service) -> anyhow::Result<Duration> {
    let started_at = Instant::now();
    let mut recovery_time = Duration::ZERO;
    let mut successful_batch_count = 0;
    while successful_batch_count < REQUIRED_BATCH_COUNT {
        let mut statuses = try_join_all((0..BATCH_SIZE).map(|_| send_write(service))).await?;
        statuses.extend(try_join_all((0..BATCH_SIZE).map(|_| send_read(service))).await?);
        statuses.retain(|status| !matches!(status, 200 | 201));
        if statuses.is_empty() {
            successful_batch_count += 1;
        } else {
            successful_batch_count = 0;
            recovery_time = started_at.elapsed();
            ensure!(statuses.iter().all(|&status| status == 503), "requests got {statuses:?}");
            ensure!(
                recovery_time < RECOVERY_TIMEOUT,
                "{} of {} requests still got 503 after {RECOVERY_TIMEOUT:?}",
                statuses.len(),
                2 * BATCH_SIZE,
            );
        }
        sleep(BATCH_INTERVAL).await;
    }
    Ok(recovery_time)
}

async fn send_read(service: &Service) -> anyhow::Result<u16> {
    let authorization = format!("Authorization: Bearer {}", local::token("alice"));
    let request = wire::request(&format!("GET {}", sample::PATH), &[&authorization], "");
    Ok(wire::call(service.addr, &request).await?.status)
}
