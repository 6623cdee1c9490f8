//! Postgres: connections, pools, migrations, and the history of shutdowns.
//!
//! | Module | Job |
//! |---|---|
//! | `settings`, `url` | Where the database is |
//! | `connection` | One connection outside the pools, and the wait for it at start-up |
//! | `session` | The settings that each session needs, directly and behind a transaction pooler |
//! | `pool` | The pools, and which work uses which |
//! | `health` | What an error says about the server, and which sessions are stale |
//! | `migrations` | Applies them, or waits for them |

mod connection;
mod health;
pub mod history;
mod migrations;
mod pool;
mod session;
mod settings;
mod totals;
pub mod url;

pub use connection::{StartupConnection, connect};
pub use health::{diagnose_pool_timeouts, is_outage, report_error};
pub use migrations::{list_pending_migrations, migrate};
pub use pool::{CONNECTION_ACQUIRED, Pools, WorkerPool, close, pool};
pub use session::configure_session;
pub use settings::{ConnectionUrl, Settings};

/// Waits for Postgres, verifies its sessions, and applies the migrations or waits for them.
pub async fn start(settings: &Settings) -> anyhow::Result<()> {
    let mut startup = StartupConnection::wait(|| settings.options(), settings).await?;
    startup.verify_session(settings).await?;
    if !settings.migrate {
        migrations::wait_for_migrations(startup.connection, settings.startup_timeout).await
    } else if settings.migration_url.is_some() {
        migrate(settings).await
    } else {
        migrations::migrate_on(startup, settings.startup_timeout).await
    }
}
