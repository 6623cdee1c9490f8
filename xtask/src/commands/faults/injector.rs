//! Injects each kind of fault into a `Cluster`.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use sqlx::PgConnection;
use tokio::time::sleep;

use super::cluster::Cluster;
use super::failing_keys;
use super::failover::Standby;
use super::schedule::Fault;
use crate::local::{Postgres, Signal};
use crate::wait_for;

/// Just under the hour after which the service parks a failing message. A longer step would
/// legitimately park a payment between two of its transient failures.
const CLOCK_STEP_SECONDS: i32 = 55 * 60;
/// Exceeds the lease duration, so that a replica resumes after another has taken its lease.
const LONG_FREEZE: Duration = Duration::from_secs(7);
const SHORT_FREEZE: Duration = Duration::from_millis(500);
const TAKEOVER_TIMEOUT: Duration = Duration::from_secs(30);

struct HeldSnapshot {
    /// Dropping it ends the transaction. So does a Postgres crash or a failover.
    _connection: PgConnection,
    remaining_fault_count: usize,
}

pub struct Injector {
    rng: fastrand::Rng,
    standby: Option<Standby>,
    snapshot: Option<HeldSnapshot>,
    stalled_takeover_count: usize,
}

impl Injector {
    pub fn new(rng: fastrand::Rng) -> Self {
        Self { rng, standby: None, snapshot: None, stalled_takeover_count: 0 }
    }

    /// Does the slow part of `fault`'s setup, which must end before the fault's orders start.
    pub async fn prepare_fault(&mut self, fault: Fault, cluster: &Cluster) -> Result<()> {
        self.snapshot.take_if(|snapshot| snapshot.remaining_fault_count == 0);
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.remaining_fault_count -= 1;
        }
        if fault == Fault::FailOver {
            self.standby = Some(Standby::start(&cluster.postgres).await?);
        }
        Ok(())
    }

    pub async fn inject_fault(&mut self, fault: Fault, cluster: &mut Cluster) -> Result<()> {
        let target_index = self.choose_replica(cluster);
        match fault {
            Fault::KillReplica => cluster.restart_replica(target_index, Signal::KILL).await?,
            Fault::TerminateReplica => cluster.restart_replica(target_index, Signal::TERM).await?,
            Fault::FreezeReplica => {
                cluster.replicas[target_index].signal(Signal::STOP);
                sleep(if self.rng.u8(..3) == 0 { LONG_FREEZE } else { SHORT_FREEZE }).await;
                cluster.replicas[target_index].signal(Signal::CONT);
            }
            Fault::CrashPostgres => {
                cluster.postgres.crash()?;
                cluster.postgres.start().await?;
            }
            Fault::RestartNats => {
                cluster.nats.stop();
                self.sleep_random_millis(0..500).await;
                cluster.nats.start().await?;
            }
            Fault::CutConnections if self.rng.bool() => cluster.postgres_proxy.cut(),
            Fault::CutConnections => cluster.nats_proxy.cut(),
            Fault::FailOver => self.fail_over(cluster).await?,
            Fault::HoldSnapshot => self.hold_snapshot(&cluster.postgres).await?,
            Fault::StepClockForward => self.step_clock(cluster, CLOCK_STEP_SECONDS).await?,
            Fault::StepClockBackward => self.step_clock(cluster, 0).await?,
            Fault::AddFailingKeys => {
                failing_keys::add_failing_keys(cluster, self.rng.u64(..)).await?
            }
        }
        Ok(())
    }

    /// Releases a held snapshot, and returns how many lease takeovers timed out.
    pub fn finish(self) -> usize {
        self.stalled_takeover_count
    }

    /// Chooses equally between the outbox lease holder, the inbox lease holder and any replica.
    fn choose_replica(&mut self, cluster: &Cluster) -> usize {
        let random_index = self.rng.usize(..cluster.replicas.len());
        let lease = self.rng.choice([Some("outbox"), Some("inbox"), None]).flatten();
        lease.and_then(|lease| cluster.find_lease_holder(lease)).unwrap_or(random_index)
    }

    async fn sleep_random_millis(&mut self, range: Range<u64>) {
        sleep(Duration::from_millis(self.rng.u64(range))).await;
    }

    async fn fail_over(&mut self, cluster: &mut Cluster) -> Result<()> {
        let standby = self.standby.take().context("`prepare_fault` started no standby")?;
        standby.stall_replication();
        self.sleep_random_millis(50..400).await;
        let freezes_relay = self.rng.bool();
        match cluster.find_lease_holder("outbox").filter(|_| freezes_relay) {
            Some(index) => standby.fail_over_with_pending_deletes(cluster, index).await,
            None => standby.fail_over(cluster).await,
        }
    }

    async fn hold_snapshot(&mut self, postgres: &Postgres) -> Result<()> {
        let mut connection = postgres.connect().await?;
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ;
            SELECT count(*) FROM outbox; SELECT count(*) FROM inbox; SELECT count(*) FROM orders";
        sqlx::raw_sql(begin).execute(&mut connection).await?;
        let remaining_fault_count = self.rng.usize(3..7);
        self.snapshot = Some(HeldSnapshot { _connection: connection, remaining_fault_count });
        Ok(())
    }

    /// Half of the steps follow a kill of the outbox lease holder. The next step would hide a
    /// stalled takeover from the audit, so delivery is verified here.
    async fn step_clock(&mut self, cluster: &mut Cluster, offset_seconds: i32) -> Result<()> {
        let kills_holder = self.rng.bool();
        let holder_index = cluster.find_lease_holder("outbox").filter(|_| kills_holder);
        if let Some(index) = holder_index {
            cluster.restart_replica(index, Signal::KILL).await?;
        }
        cluster.clock.set_offset(&cluster.postgres, offset_seconds).await?;
        if holder_index.is_some() && !probe_delivery(&cluster.postgres).await? {
            println!("no event was delivered within {TAKEOVER_TIMEOUT:?} of the clock step");
            self.stalled_takeover_count += 1;
        }
        Ok(())
    }
}

/// Enqueues an event, and returns whether it leaves the outbox within `TAKEOVER_TIMEOUT`.
async fn probe_delivery(postgres: &Postgres) -> Result<bool> {
    let mut connection = postgres.connect().await?;
    let insert = "INSERT INTO outbox (key, type, data)
        VALUES (gen_random_uuid(), 'probe', '{}') RETURNING key";
    let key: String = sqlx::query_scalar(insert).fetch_one(&mut connection).await?;
    let delivery = wait_for("the probe event's delivery", TAKEOVER_TIMEOUT, async || {
        sleep(Duration::from_millis(100)).await;
        let select = sqlx::query("SELECT FROM outbox WHERE key = $1").bind(&key);
        select.fetch_optional(&mut connection).await.ok()?.is_none().then_some(())
    });
    Ok(delivery.await.is_ok())
}
