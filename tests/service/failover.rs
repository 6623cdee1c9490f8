//! Failovers to a Postgres standby that lags behind its primary.

use std::net::SocketAddr;

use axum::http::StatusCode;
use sqlx::PgPool;
use tokio::sync::watch;
use xtask::local::Postgres;

use crate::brokers::{by_key, emit};
use crate::harness::*;

/// A primary of the test's own, behind a proxy that a failover redirects.
pub struct Cluster {
    primary: Postgres,
    proxy: Proxy,
}

fn get_addr(postgres: &Postgres) -> SocketAddr {
    ([127, 0, 0, 1], postgres.port).into()
}

impl Cluster {
    /// Starts the primary, and points `world` at it.
    pub async fn start(world: &mut World) -> Result<Self> {
        let primary = Postgres::temporary(&["fsync=off"]).await?;
        let proxy = Proxy::start(vec![get_addr(&primary)]).await?;
        let url = format!("postgres://postgres@{}/postgres?sslmode=disable", proxy.addr);
        world.db = PgPool::connect(&url).await?;
        world.launch = world.launch_with("DATABASE_URL", url);
        Ok(Self { primary, proxy })
    }

    /// Returns a standby that receives none of the primary's later commits.
    pub async fn start_lagging_standby(&self) -> Result<Postgres> {
        let replication = Proxy::start(vec![get_addr(&self.primary)]).await?;
        self.primary.start_standby(replication.addr.port()).await
    }

    pub async fn fail_over(&mut self, standby: Postgres) -> Result<()> {
        standby.promote().await?;
        self.proxy.set_targets(vec![get_addr(&standby)]);
        self.proxy.cut();
        self.primary = standby;
        Ok(())
    }
}

#[tokio::test]
async fn acknowledgement_from_before_failover_deletes_no_row_with_reissued_seq() -> Result<()> {
    let (set_accepted, accepted) = watch::channel("none");
    let (set_request_count, mut request_count) = watch::channel(0);
    let mut world = World::answering(move |event| {
        let mut accepted = accepted.clone();
        set_request_count.send_modify(|count| *count += 1);
        async move {
            _ = accepted.wait_for(|accepted| *accepted != "none").await;
            let is_accepted = *accepted.borrow() == "all" || event["data"] == "old";
            if is_accepted { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
        }
    })
    .await?;
    let mut cluster = Cluster::start(&mut world).await?;
    let service = world.launch_with("APP_BROKER__TIMEOUT", "1m").start().await?;
    let standby = cluster.start_lagging_standby().await?;
    for index in 0..5 {
        emit(&world, &format!("old-{index}"), "old").await?;
    }
    request_count.wait_for(|count| *count >= 5).await?;

    // The relay resumes with the acknowledgements waiting, before it has noticed the failover.
    service.signal(Signal::STOP);
    cluster.fail_over(standby).await?;
    for index in 0..5 {
        emit(&world, &format!("new-{index}"), "new").await?;
    }
    assert_eq!(world.count("outbox WHERE seq <= 5").await, 5);
    set_accepted.send("old")?;
    service.signal(Signal::CONT);
    service.line("message", "delivery failed").await?;
    sleep(ms(500)).await;
    assert_eq!(world.count("outbox").await, 5);

    set_accepted.send("all")?;
    world.until_count("outbox", 0).await?;
    assert_eq!(by_key(&world.events.all()).len(), 10);
    Ok(())
}
