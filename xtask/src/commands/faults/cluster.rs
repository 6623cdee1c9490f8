//! The system under test: three replicas behind a load balancer, with Postgres and NATS.

use std::path::PathBuf;

use anyhow::Result;
use futures_util::future::try_join_all;

use super::clock::Clock;
use super::failing_keys::NatsPermissions;
use super::log_file::LogFile;
use super::workload::INBOX_TOPIC;
use crate::local::{Launch, Nats, Postgres, Proxy, Service, Signal};

const REPLICA_COUNT: usize = 3;

/// Fields drop in declaration order, so each process stops before those that it depends on.
pub struct Cluster {
    pub replicas: Vec<Service>,
    pub balancer: Proxy,
    /// Carries the replicas' connections to Postgres. A failover redirects it.
    pub postgres_proxy: Proxy,
    /// Carries the replicas' connections to NATS.
    pub nats_proxy: Proxy,
    pub nats: Nats,
    /// The current primary.
    pub postgres: Postgres,
    pub clock: Clock,
    permissions: NatsPermissions,
    launch: Launch,
    log_file: LogFile,
}

impl Cluster {
    pub async fn start(program: PathBuf, log_file: LogFile) -> Result<Self> {
        // The faults crash processes, never the kernel, so fsync would protect nothing.
        let mut postgres = Postgres::temporary(&["fsync=off"]).await?;
        let clock = Clock::install(&mut postgres).await?;
        let permissions = NatsPermissions::deny_refused_type()?;
        let nats = Nats::temporary(&permissions.get_include_directive()).await?;
        nats.stream(&INBOX_TOPIC).await?;
        let postgres_proxy = Proxy::start(vec![postgres.get_addr()]).await?;
        let nats_proxy = Proxy::start(vec![([127, 0, 0, 1], nats.port).into()]).await?;
        let database_url = format!("postgres://postgres@{}/postgres", postgres_proxy.addr);
        let launch = Launch::new(program, &database_url, &format!("nats://{}", nats_proxy.addr))
            .with("APP_SHUTDOWN__PROPAGATION", "100ms");
        let starts = (0..REPLICA_COUNT).map(|index| start_replica(&launch, &log_file, index));
        let replicas = try_join_all(starts).await?;
        let balancer = Proxy::start(replicas.iter().map(|replica| replica.addr).collect()).await?;
        Ok(Self {
            replicas,
            balancer,
            postgres_proxy,
            nats_proxy,
            nats,
            postgres,
            clock,
            permissions,
            launch,
            log_file,
        })
    }

    /// Returns the index of a replica that last logged that it holds a lease whose name starts
    /// with `prefix`.
    pub fn find_lease_holder(&self, prefix: &str) -> Option<usize> {
        self.replicas.iter().position(|replica| {
            let logs = replica.logs();
            // Version 0.1.0 has only the outbox lease, and logs no `lease` field.
            let mut lines = logs
                .iter()
                .filter(|line| line["lease"].as_str().unwrap_or("outbox").starts_with(prefix));
            lines.rfind(|line| line["held"].is_boolean()).is_some_and(|line| line["held"] == true)
        })
    }

    /// Stops the replica at `index` with `signal`, and starts its replacement.
    pub async fn restart_replica(&mut self, index: usize, signal: Signal) -> Result<()> {
        self.replicas[index].signal(signal);
        self.replicas[index].exit().await?;
        self.replicas[index] = start_replica(&self.launch, &self.log_file, index).await?;
        self.balancer.set_targets(self.replicas.iter().map(|replica| replica.addr).collect());
        Ok(())
    }

    /// Restarts NATS without the permission that makes outgoing keys fail.
    pub async fn accept_all_event_types(&mut self) -> Result<()> {
        self.permissions.allow_all_types()?;
        self.nats.stop();
        self.nats.start().await
    }
}

async fn start_replica(launch: &Launch, log_file: &LogFile, index: usize) -> Result<Service> {
    let log_file = log_file.clone();
    let mut replica = launch.spawn_with(move |line| {
        // Most lines are at INFO level and describe one request or message.
        let is_relevant = !line.contains(r#""INFO""#)
            || line.contains(r#""held":"#)
            || line.contains(r#""listening""#);
        if is_relevant {
            log_file.write_line(&format!("replica {index}: {line}"));
        }
        is_relevant
    })?;
    replica.listening().await?;
    Ok(replica)
}
