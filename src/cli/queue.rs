//! The operator's commands for a queue: the outbox or the inbox.

use anyhow::ensure;
use clap::{Args, Subcommand};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::queue::Queue;

#[derive(Subcommand)]
pub enum Action {
    /// List the parked items, oldest first, one JSON object per line
    List {
        #[arg(long, default_value_t = 100)]
        limit: u32,
    },
    /// Try parked items again
    Retry(Selection),
    /// Delete parked items permanently, and print them
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Confirm `--all`
        #[arg(long, required_if_eq("all", "true"))]
        yes: bool,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Selection {
    /// The id that `list` shows
    id: Option<Uuid>,
    /// Every parked item
    #[arg(long)]
    all: bool,
}

impl Selection {
    fn verify_match(&self, match_count: usize) -> anyhow::Result<()> {
        ensure!(
            self.all || match_count > 0,
            "no parked item has the id {}",
            self.id.unwrap_or_default()
        );
        Ok(())
    }
}

/// Returns the lines to print.
pub async fn run<Q: Queue>(
    action: Option<Action>,
    connection: &mut PgConnection,
) -> anyhow::Result<Vec<String>> {
    Ok(match action {
        None => vec![serde_json::to_string(&Q::measure_backlog(connection, i64::MAX).await?)?],
        Some(Action::List { limit }) => Q::list_parked(connection, limit.into()).await?,
        Some(Action::Retry(selection)) => {
            let retried_count = Q::retry_parked(connection, selection.id).await?;
            selection.verify_match(retried_count as usize)?;
            vec![format!("{retried_count} will be tried again.")]
        }
        Some(Action::Discard { selection, .. }) => {
            let discarded = Q::discard_parked(connection, selection.id).await?;
            selection.verify_match(discarded.len())?;
            discarded
        }
    })
}
