//! The command line, and every command but `serve`.

mod check;
mod queue;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use clap::{Parser, Subcommand};
use humantime_serde::re::humantime;
use sqlx::PgPool;

use crate::config::Settings;
use crate::db::history;
use crate::inbox::Inbox;
use crate::outbox::Outbox;
use crate::shutdown::{Phase, Shutdown};
use crate::{app, db, telemetry};

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    /// A TOML file of settings, which the environment overrides
    #[arg(long, global = true, env = "APP_CONFIG", value_name = "FILE")]
    pub config: Option<OsString>,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Apply migrations, then serve (the default)
    Serve,
    /// Apply migrations
    Migrate,
    /// Validate and print the settings, with secrets hidden
    Config,
    /// Try the database, the broker and the key provider
    Check {
        /// Only warn about a consumed topic that does not exist yet
        #[arg(long)]
        before_migration: bool,
    },
    /// Sign a token with the HMAC secret
    Token {
        #[arg(long, default_value = "alice")]
        subject: String,
        /// Scopes, separated by spaces
        #[arg(long, default_value = "")]
        scope: String,
        #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
        expires_in: Duration,
    },
    /// Print the OpenAPI document
    Openapi,
    /// Show the backlog, or deal with parked events
    Outbox {
        #[command(subcommand)]
        action: Option<queue::Action>,
    },
    /// Count failed messages, or deal with parked ones
    Inbox {
        #[command(subcommand)]
        action: Option<queue::Action>,
    },
    /// List the fleet's recent shutdowns, newest first
    Shutdowns {
        #[arg(long, default_value_t = 20)]
        limit: u16,
    },
}

impl Command {
    /// Checks the settings that this command uses.
    pub fn validate(&self, settings: &Settings) -> anyhow::Result<()> {
        match self {
            Self::Serve | Self::Config | Self::Check { .. } => {
                telemetry::log_filter()?;
                settings.validate()
            }
            Self::Token { .. } => {
                let has_secret = settings.auth.hmac_secret.is_some();
                ensure!(has_secret, "APP_AUTH__HMAC_SECRET is required to sign a token");
                settings.auth.validate()
            }
            Self::Openapi => Ok(()),
            _ => settings.database.validate(),
        }
    }

    pub fn run(self, settings: &Settings, warnings: &[String]) -> ExitCode {
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        let output = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
            let output = runtime.block_on(self.output(settings));
            runtime.shutdown_background();
            output
        });
        match output {
            Ok(lines) => {
                // `println!` would panic once `head` has seen enough.
                _ = lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}"));
                ExitCode::SUCCESS
            }
            Err(error) => {
                eprintln!("error: {error:#}");
                ExitCode::FAILURE
            }
        }
    }

    async fn output(self, settings: &Settings) -> anyhow::Result<Vec<String>> {
        let connect = async || db::connect(&settings.database.options()?).await;
        Ok(match self {
            Self::Serve => unreachable!("`main` serves"),
            Self::Migrate => {
                db::migrate(&settings.database).await?;
                vec!["The database is up to date.".to_owned()]
            }
            Self::Config => describe(settings)?,
            Self::Check { before_migration } => check::run(settings, before_migration).await?,
            Self::Token { subject, scope, expires_in } => {
                vec![settings.auth.sign(&subject, &scope, expires_in)?]
            }
            Self::Openapi => {
                // The routes are built and never called, so the pool never connects.
                let pool = PgPool::connect_lazy_with(Default::default());
                vec![app::routes(settings, &pool, &Shutdown::new(&settings.shutdown)?).document()]
            }
            Self::Outbox { action } => queue::run::<Outbox>(action, &mut connect().await?).await?,
            Self::Inbox { action } => queue::run::<Inbox>(action, &mut connect().await?).await?,
            Self::Shutdowns { limit } => {
                let recent = history::recent(&mut connect().await?, limit.into()).await?;
                recent.iter().map(summarize).collect()
            }
        })
    }
}

fn describe(settings: &Settings) -> anyhow::Result<Vec<String>> {
    let line = |(name, value): (String, serde_json::Value)| match value {
        serde_json::Value::String(text) => format!("{name}={text}"),
        serde_json::Value::Null => format!("{name}="),
        other => format!("{name}={other}"),
    };
    let budgets = settings.shutdown.budgets()?;
    let phases = Phase::ALL.map(|phase| format!("{} {:?}", phase.name(), budgets.of(phase)));
    let budgets = format!("# Budgets: {}, headroom {:?}", phases.join(", "), budgets.headroom);
    Ok(settings.variables().into_iter().map(line).chain([budgets]).collect())
}

fn summarize(stored: &history::Stored) -> String {
    let start = format!("{}  {}", stored.ended_at.format("%F %TZ"), stored.host);
    let Some(report) = &stored.report else { return format!("{start}  died without a report") };
    let outcome = if report["graceful"] == true { "graceful" } else { "ungraceful" };
    let seconds = report["duration_seconds"].as_f64().unwrap_or_default();
    let facts = ["cause", "requests_abandoned", "tasks_abandoned", "outbox_pending", "errors"];
    let facts = facts.map(|name| format!("{name}={}", report[name])).join(" ");
    format!("{start}  {outcome} in {seconds:.3}s  {facts}")
}
