//! A private PgBouncer in front of every database of one Postgres.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::{Daemon, Postgres, free_port};

#[derive(Clone, Copy)]
pub enum PoolMode {
    Session,
    Transaction,
}

pub struct PgBouncer {
    /// Declared first, so that the process stops before its directory is deleted.
    _daemon: Daemon,
    _directory: TempDir,
    pub port: u16,
    upstream_port: u16,
}

impl PgBouncer {
    /// Starts `program` in front of the Postgres on `upstream_port`. Each of `settings` has the
    /// form `default_pool_size=1`.
    pub async fn start(
        program: &Path,
        pool_mode: PoolMode,
        upstream_port: u16,
        settings: &[&str],
    ) -> anyhow::Result<Self> {
        let directory = TempDir::with_prefix("pgbouncer-")?;
        let port = free_port();
        let lines = [
            "[databases]",
            &format!("* = host=127.0.0.1 port={upstream_port} user=postgres"),
            "[pgbouncer]",
            match pool_mode {
                PoolMode::Session => "pool_mode=session",
                PoolMode::Transaction => "pool_mode=transaction",
            },
            "listen_addr=127.0.0.1",
            &format!("listen_port={port}"),
            "unix_socket_dir=",
            "auth_type=any",
            "admin_users=postgres",
            &settings.join("\n"),
        ];
        let config_path = directory.path().join("pgbouncer.ini");
        fs::write(&config_path, lines.join("\n"))?;
        let mut command = Postgres::unprivileged(program);
        command.arg(config_path);
        let daemon = Daemon::start(&command, "KILL", &directory.path().join("log"))?;
        daemon.listening(port).await?;
        Ok(Self { _daemon: daemon, _directory: directory, port, upstream_port })
    }

    /// Returns `direct_url`, a URL of the upstream Postgres, with this PgBouncer's port.
    pub fn rewrite_url(&self, direct_url: &str) -> String {
        direct_url.replace(&format!(":{}/", self.upstream_port), &format!(":{}/", self.port))
    }
}
