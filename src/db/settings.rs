//! The database's settings.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use sqlx::ConnectOptions;
use sqlx::postgres::PgConnectOptions;

use super::url::{URL_FORMAT, parse_url};
use crate::secret::Secret;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub url: Option<ConnectionUrl>,
    pub migration_url: Option<ConnectionUrl>,
    pub migrate: bool,
    pub max_connections: u32,
    #[serde(with = "humantime_serde")]
    pub acquire_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub statement_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub startup_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            url: None,
            migration_url: None,
            migrate: true,
            max_connections: 10,
            acquire_timeout: Duration::from_secs(1),
            statement_timeout: Duration::from_secs(30),
            startup_timeout: Duration::from_secs(30),
        }
    }
}

impl Settings {
    pub fn validate(&self) -> anyhow::Result<()> {
        ensure!(self.max_connections >= 2, "APP_DATABASE__MAX_CONNECTIONS must be 2 or more");
        for (name, time) in [
            ("ACQUIRE_TIMEOUT", self.acquire_timeout),
            ("STATEMENT_TIMEOUT", self.statement_timeout),
            ("STARTUP_TIMEOUT", self.startup_timeout),
        ] {
            let valid_range = Duration::from_millis(1)..=Duration::from_hours(24);
            ensure!(
                valid_range.contains(&time),
                "APP_DATABASE__{name} must be between 1ms and 24h"
            );
        }
        self.options().and(self.migration_options()).map(drop)
    }

    /// Reads the URL's file again, if it has one.
    pub fn options(&self) -> anyhow::Result<PgConnectOptions> {
        let url =
            self.url.as_ref().with_context(|| format!("DATABASE_URL is required: {URL_FORMAT}"))?;
        url.load_options().context("DATABASE_URL")
    }

    pub fn migration_options(&self) -> anyhow::Result<PgConnectOptions> {
        match &self.migration_url {
            Some(url) => url.load_options().context("APP_DATABASE__MIGRATION_URL"),
            None => self.options(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(transparent)]
pub struct ConnectionUrl {
    text: Secret,
    /// The file that `text` came from. Its content changes when credentials are rotated.
    #[serde(skip)]
    pub file: Option<PathBuf>,
}

impl ConnectionUrl {
    fn load_options(&self) -> anyhow::Result<PgConnectOptions> {
        let text = match &self.file {
            Some(path) => std::fs::read_to_string(path)
                .with_context(|| format!("reading {}", path.display()))?,
            None => self.text.expose().to_owned(),
        };
        let options = parse_url(text.trim_start_matches('\u{feff}'))?;
        let name = options.get_application_name().unwrap_or(env!("CARGO_PKG_NAME")).to_owned();
        // PgBouncer refuses `extra_float_digits`, which has not been needed since Postgres 12.
        // Slow statements are the server's to log: here they would be noise in every stall.
        Ok(options.application_name(&name).extra_float_digits(None).disable_statement_logging())
    }
}
