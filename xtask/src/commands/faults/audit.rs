//! Compares what Postgres committed with what NATS stored, in both directions.
//!
//! Asynchronous replication loses commits in a failover, whatever the service does. The report
//! counts those orders and their events separately. A payment for a surviving order is still in
//! NATS, so it must be applied even if a failover lost its first application.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sqlx::PgConnection;
use tokio::time::sleep;
use uuid::Uuid;

use super::cluster::Cluster;
use super::workload::{INBOX_TOPIC, PAYMENTS_PER_ORDER, compute_inbox_id};
use crate::NAME;
use crate::local::Postgres;

/// Exceeds the longest retry interval (60 s) plus NATS's redelivery delay (15 s).
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_EXAMPLES: usize = 5;

/// Each list has one description for each violation.
#[derive(Default)]
pub struct Report {
    event_count: usize,
    payment_count: usize,
    rolled_back_order_count: usize,
    rolled_back_event_count: usize,
    lost_outgoing: Vec<String>,
    lost_incoming: Vec<String>,
    reordered_outgoing: Vec<String>,
    reordered_incoming: Vec<String>,
    applied_twice: Vec<String>,
}

pub async fn install_triggers(postgres: &Postgres) -> Result<()> {
    sqlx::raw_sql(include_str!("audit.sql")).execute(&mut postgres.connect().await?).await?;
    Ok(())
}

/// Returns the version of each order on the surviving timeline.
pub async fn get_order_versions(postgres: &Postgres) -> Result<BTreeMap<Uuid, i32>> {
    let query = sqlx::query_as("SELECT id, version FROM orders");
    Ok(query.fetch_all(&mut postgres.connect().await?).await?.into_iter().collect())
}

pub async fn count_applied_payments(connection: &mut PgConnection) -> Result<i64> {
    Ok(sqlx::query_scalar("SELECT count(*) FROM inbox").fetch_one(connection).await?)
}

/// Waits until the service has no work left, except for payments whose order does not exist.
pub async fn wait_for_drain(cluster: &Cluster) -> Result<()> {
    let mut connection = cluster.postgres.connect().await?;
    let stream = cluster.nats.stream(&INBOX_TOPIC).await?;
    let expected_count = get_order_versions(&cluster.postgres).await?.len() * PAYMENTS_PER_ORDER;
    let mut previous_backlog = None;
    let mut last_progress = Instant::now();
    loop {
        // Read in the order in which work flows, so that none moves to a queue already read.
        let consumer = stream.consumer_info(NAME).await.ok();
        let unacknowledged = consumer.map(|info| info.num_pending + info.num_ack_pending as u64);
        let unapplied = expected_count as i64 - count_applied_payments(&mut connection).await?;
        let query = sqlx::query_scalar("SELECT count(*) FROM outbox");
        let undelivered: i64 = query.fetch_one(&mut connection).await?;
        if unacknowledged == Some(0) && unapplied <= 0 && undelivered == 0 {
            return Ok(());
        }
        let backlog = (unacknowledged, unapplied, undelivered);
        if previous_backlog.replace(backlog) != Some(backlog) {
            last_progress = Instant::now();
        }
        ensure!(
            last_progress.elapsed() < PROGRESS_TIMEOUT,
            "no progress in {PROGRESS_TIMEOUT:?}, with {undelivered} events in the outbox, \
             {unapplied} payments not applied and {unacknowledged:?} messages not acknowledged"
        );
        sleep(Duration::from_millis(250)).await;
    }
}

/// `acknowledged_orders` are the ids that the API returned to the clients.
pub async fn build_report(cluster: &Cluster, acknowledged_orders: &[Uuid]) -> Result<Report> {
    let mut connection = cluster.postgres.connect().await?;
    let enqueued = sqlx::query_as("SELECT id, key FROM enqueued_events ORDER BY serial");
    let enqueued = enqueued.fetch_all(&mut connection).await?;
    let applied = sqlx::query_scalar("SELECT id FROM applied_payments ORDER BY serial");
    let applied = applied.fetch_all(&mut connection).await?;
    let versions = get_order_versions(&cluster.postgres).await?;
    let events = cluster.nats.events().await?;
    let delivered = events.into_iter().map(|mut event| serde_json::from_value(event["id"].take()));

    let rolled_back_order_count =
        acknowledged_orders.iter().filter(|id| !versions.contains_key(id)).count();
    let mut report = Report { rolled_back_order_count, ..Report::default() };
    report.check_outgoing(&enqueued, &delivered.collect::<Result<Vec<_>, _>>()?);
    report.check_incoming(&versions, &applied);
    Ok(report)
}

/// Maps each id to the index of its first occurrence in `ids`.
fn index_first_occurrences(ids: &[Uuid]) -> HashMap<Uuid, usize> {
    ids.iter().enumerate().rev().map(|(index, &id)| (id, index)).collect()
}

impl Report {
    /// `enqueued` has each event's id and key in commit order, and `delivered` is in stream order.
    fn check_outgoing(&mut self, enqueued: &[(Uuid, String)], delivered: &[Uuid]) {
        let mut stream_indexes = index_first_occurrences(delivered);
        let mut previous_indexes = HashMap::new();
        for (id, key) in enqueued {
            let Some(index) = stream_indexes.remove(id) else {
                self.lost_outgoing.push(format!("event {id} of key {key} is not in the stream"));
                continue;
            };
            if let Some(previous) = previous_indexes.insert(key, index)
                && previous > index
            {
                self.reordered_outgoing.push(format!(
                    "event {id} of key {key} is at index {index}, its predecessor at {previous}"
                ));
            }
        }
        self.event_count = enqueued.len();
        self.rolled_back_event_count = stream_indexes.len();
    }

    /// `applied` has the inbox ids in the order of application.
    fn check_incoming(&mut self, order_versions: &BTreeMap<Uuid, i32>, applied: &[Uuid]) {
        let log_indexes = index_first_occurrences(applied);
        for (&order_id, &version) in order_versions {
            let mut history = Vec::new();
            for payment in 0..PAYMENTS_PER_ORDER {
                match log_indexes.get(&compute_inbox_id(order_id, payment)) {
                    Some(log_index) => history.push((payment, log_index)),
                    None => self
                        .lost_incoming
                        .push(format!("payment {payment} of order {order_id} was not applied")),
                }
            }
            for [(earlier, earlier_index), (later, later_index)] in history.array_windows() {
                if later_index < earlier_index {
                    self.reordered_incoming.push(format!(
                        "payment {later} of order {order_id} was applied before payment {earlier}"
                    ));
                }
            }
            // The version starts at 1, and counts the handler's commits independently of the inbox.
            let expected = history.len() as i32 + 1;
            let mismatches =
                if version > expected { &mut self.applied_twice } else { &mut self.lost_incoming };
            for _ in 0..version.abs_diff(expected) {
                mismatches.push(format!("order {order_id} has version {version}, not {expected}"));
            }
        }
        self.payment_count = order_versions.len() * PAYMENTS_PER_ORDER;
    }

    fn list_violations(&self) -> [(&str, &[String]); 5] {
        [
            ("lost going out", &self.lost_outgoing),
            ("lost coming in", &self.lost_incoming),
            ("out of order going out", &self.reordered_outgoing),
            ("out of order coming in", &self.reordered_incoming),
            ("applied twice", &self.applied_twice),
        ]
    }

    pub fn count_violations(&self) -> usize {
        self.list_violations().iter().map(|(_, violations)| violations.len()).sum()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Lost by Postgres in failovers, and excluded from the audit:")?;
        writeln!(f, "{:>8} acknowledged orders", self.rolled_back_order_count)?;
        writeln!(f, "{:>8} events that had reached the stream", self.rolled_back_event_count)?;
        writeln!(f, "\n{} events and {} payments:", self.event_count, self.payment_count)?;
        for (label, violations) in self.list_violations() {
            writeln!(f, "{:>8} {label}", violations.len())?;
            for example in violations.iter().take(MAX_EXAMPLES) {
                writeln!(f, "{:11}{example}", "")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outgoing_check_uses_first_deliveries_and_excludes_rolled_back_events() {
        let enqueued = [(1, "a"), (2, "a"), (3, "b"), (4, "b"), (5, "c")];
        let enqueued = enqueued.map(|(id, key)| (Uuid::from_u128(id), key.to_owned()));
        let mut report = Report::default();
        report.check_outgoing(&enqueued, &[4, 1, 2, 1, 3, 4, 9].map(Uuid::from_u128));
        assert_eq!(report.lost_outgoing.len(), 1);
        assert_eq!(report.reordered_outgoing.len(), 1);
        assert_eq!(report.rolled_back_event_count, 1);
    }

    #[test]
    fn incoming_check_detects_lost_reordered_and_duplicate_payments() {
        let order_id = Uuid::from_u128(1);
        let applied = [0, 2, 1, 3, 4, 5, 6, 7].map(|payment| compute_inbox_id(order_id, payment));
        let mut report = Report::default();
        report.check_incoming(&[(order_id, 10)].into(), &applied);
        assert_eq!(report.lost_incoming.len(), 1);
        assert_eq!(report.reordered_incoming.len(), 1);
        assert_eq!(report.applied_twice.len(), 1);
    }
}
