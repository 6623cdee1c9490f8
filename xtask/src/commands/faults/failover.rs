//! A failover to a standby that lacks the primary's last commits.

use std::time::Duration;

use anyhow::Result;
use sqlx::PgConnection;
use tokio::time::sleep;

use super::cluster::Cluster;
use crate::local::{Postgres, Proxy, Signal};

/// Time for the relay to publish a batch and receive its acknowledgements.
const PUBLISH_DELAY: Duration = Duration::from_millis(100);
const PENDING_EVENT_COUNT: i32 = 100;
/// Exceeds the number of `outbox.seq` values that one failover typically loses.
const REISSUED_EVENT_COUNT: i32 = 600;

pub struct Standby {
    postgres: Postgres,
    replication_proxy: Proxy,
}

impl Standby {
    pub async fn start(primary: &Postgres) -> Result<Self> {
        let replication_proxy = Proxy::start(vec![primary.get_addr()]).await?;
        let postgres = primary.start_standby(replication_proxy.addr.port()).await?;
        Ok(Self { postgres, replication_proxy })
    }

    /// The standby receives none of the primary's later commits.
    pub fn stall_replication(&self) {
        self.replication_proxy.stall();
    }

    /// Crashes the primary, replaces it with this standby, and deletes its data directory.
    pub async fn fail_over(self, cluster: &mut Cluster) -> Result<()> {
        cluster.postgres.crash()?;
        drop(self.replication_proxy);
        self.postgres.promote().await?;
        cluster.postgres_proxy.set_targets(vec![self.postgres.get_addr()]);
        cluster.postgres_proxy.cut();
        cluster.postgres = self.postgres;
        Ok(())
    }

    /// Fails over while the relay on replica `relay_index` has acknowledged rows left to delete,
    /// and resumes it after the new primary has issued their `seq` values to other events.
    pub async fn fail_over_with_pending_deletes(
        self,
        cluster: &mut Cluster,
        relay_index: usize,
    ) -> Result<()> {
        let mut old_primary = cluster.postgres.connect().await?;
        insert_events(&mut old_primary, PENDING_EVENT_COUNT).await?;
        // The row locks block the relay's delete until the primary crashes.
        let lock_rows = "BEGIN; SELECT FROM outbox FOR KEY SHARE SKIP LOCKED";
        sqlx::raw_sql(lock_rows).execute(&mut old_primary).await?;
        sleep(PUBLISH_DELAY).await;
        cluster.replicas[relay_index].signal(Signal::STOP);
        self.fail_over(cluster).await?;
        insert_events(&mut cluster.postgres.connect().await?, REISSUED_EVENT_COUNT).await?;
        cluster.replicas[relay_index].signal(Signal::CONT);
        Ok(())
    }
}

async fn insert_events(connection: &mut PgConnection, event_count: i32) -> Result<()> {
    let insert = "INSERT INTO outbox (key, type, data)
        SELECT gen_random_uuid(), 'filler', '{}' FROM generate_series(1, $1)";
    sqlx::query(insert).bind(event_count).execute(connection).await?;
    Ok(())
}
