//! The inbox with handlers of the tests' own, run in this process against real brokers.

mod formats;
#[cfg(feature = "nats")]
mod nats;
mod ordering;
mod subscriptions;

use std::sync::atomic::{AtomicUsize, Ordering};

use service::inbox::{Event, Inbox, Transaction};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::harness::*;
use crate::peer::{Kind, Peer};

/// Migrates, and creates the tables that `record_event` uses.
async fn start_environment(kind: Kind) -> Result<(World, Peer)> {
    let (world, peer) = Peer::start(kind).await?;
    create_tables(&world).await?;
    Ok((world, peer))
}

async fn create_tables(world: &World) -> Result<()> {
    run(&world.launch, "migrate").await?;
    world
        .execute(
            "CREATE TABLE applied (seq serial, label text, id text, subject text, event json);
             CREATE TABLE failing (id text)",
        )
        .await
}

/// Stores the event in `applied` under `label`, or fails if `failing` has its id.
async fn record_event(
    transaction: &mut Transaction,
    event: &Event,
    label: &'static str,
) -> Result<()> {
    let insert = sqlx::query(
        "INSERT INTO applied (label, id, subject, event)
         SELECT $1, $2, $3, $4 WHERE NOT EXISTS (SELECT FROM failing WHERE id = $2)",
    );
    let insert = insert.bind(label).bind(&event.id).bind(&event.subject).bind(json!(event));
    anyhow::ensure!(insert.execute(&mut **transaction).await?.rows_affected() == 1, "told to fail");
    Ok(())
}

/// An inbox that records the type `test` from the default topic.
fn build_inbox(world: &World) -> Inbox {
    Inbox::new(world.db.clone()).on_with_state("test", "default", record_event)
}

fn build_event(event_type: &str, id: impl ToString, subject: impl ToString) -> String {
    json!({"specversion": "1.0", "id": id.to_string(), "source": "/test", "type": event_type,
        "subject": subject.to_string()})
    .to_string()
}

/// The ids that were applied for `subject`, in order.
async fn list_applied(world: &World, subject: &str) -> Result<Vec<String>> {
    let select = sqlx::query_scalar("SELECT id FROM applied WHERE subject = $1 ORDER BY seq");
    Ok(select.bind(subject).fetch_all(&world.db).await?)
}

async fn send_events(peer: &Peer, ids: std::ops::Range<usize>) -> Result<()> {
    peer.send_to_inbox(&Vec::from_iter(ids.map(|id| build_event("test", id, "a")))).await
}

async fn assert_applied_in_order(world: &World, count: usize) -> Result<()> {
    world.until_count("applied", count as i64).await?;
    assert_eq!(
        list_applied(world, "a").await?,
        Vec::from_iter((0..count).map(|id| id.to_string()))
    );
    Ok(())
}

/// A running inbox. Dropping it is like killing a replica: nothing is handed back.
struct Replica {
    stop_token: CancellationToken,
    task: JoinSet<Result<usize>>,
}

impl Replica {
    async fn start(inbox: Inbox, launch: &Launch) -> Result<Self> {
        let settings = service::config::Settings::load(None, &launch.variables)?;
        let mut replica = Self { stop_token: CancellationToken::new(), task: JoinSet::new() };
        let (broker, stop_token) = (settings.broker.open().await?, replica.stop_token.clone());
        replica.task.spawn(async move {
            let returned_count = AtomicUsize::new(0);
            let on_returned = |count| _ = returned_count.fetch_add(count, Ordering::Relaxed);
            inbox.consume(broker, stop_token, &on_returned).await?;
            Ok(returned_count.into_inner())
        });
        Ok(replica)
    }

    async fn stop(mut self) -> Result<usize> {
        self.stop_token.cancel();
        self.task.join_next().await.unwrap()?
    }
}
