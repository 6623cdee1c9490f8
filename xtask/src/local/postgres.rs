//! A private Postgres, run from the installed binaries.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use super::{Daemon, free_port};
use crate::programs::{self, POSTGRES};

const NOBODY: u32 = 65534;

pub struct Postgres {
    /// First, so that the server stops before its folder goes.
    daemon: Option<Daemon>,
    pub port: u16,
    pub folder: PathBuf,
    settings: Vec<String>,
    /// Variables for the server process, as `NAME=VALUE`. A standby inherits them.
    environment: Vec<String>,
    _temporary: Option<TempDir>,
}

impl Postgres {
    /// Each setting reads like `fsync=off`.
    pub async fn temporary(settings: &[&str]) -> anyhow::Result<Self> {
        let folder = TempDir::with_prefix("postgres-")?;
        let mut postgres = Self::open(folder.path(), settings).await?;
        postgres._temporary = Some(folder);
        Ok(postgres)
    }

    /// Starts on the data in `folder`, which is made if need be.
    pub async fn open(folder: &Path, settings: &[&str]) -> anyhow::Result<Self> {
        fs::create_dir_all(folder)?;
        if !folder.join("data/PG_VERSION").exists() {
            give_to_server_user(folder)?;
            let output = Self::unprivileged(&POSTGRES.path()?.with_file_name("initdb"))
                .args([
                    "--username=postgres",
                    "--auth=trust",
                    "--encoding=UTF8",
                    "--locale=C",
                    "--no-sync",
                ])
                .arg(folder.join("data"))
                .output()
                .context("starting initdb")?;
            ensure!(output.status.success(), "initdb: {}", String::from_utf8_lossy(&output.stderr));
        }
        let settings = settings.iter().map(|setting| format!("--{setting}")).collect();
        let mut postgres = Self {
            daemon: None,
            port: free_port(),
            folder: folder.into(),
            settings,
            environment: Vec::new(),
            _temporary: None,
        };
        postgres.start().await?;
        Ok(postgres)
    }

    /// Takes a base backup, and starts it as a standby that streams from `upstream_port`: this
    /// server's port, or that of a proxy in front of it.
    pub async fn start_standby(&self, upstream_port: u16) -> anyhow::Result<Self> {
        let directory = TempDir::with_prefix("postgres-")?;
        give_to_server_user(directory.path())?;
        let mut backup = Self::unprivileged(&POSTGRES.path()?.with_file_name("pg_basebackup"));
        backup.args(["--host=127.0.0.1", &format!("--port={upstream_port}")]);
        backup.args(["--username=postgres", "--checkpoint=fast", "--write-recovery-conf"]);
        backup.args(["--no-sync", "--pgdata"]).arg(directory.path().join("data"));
        let output = tokio::process::Command::from(backup).output().await?;
        let error = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "pg_basebackup: {error}");
        let mut standby = Self {
            daemon: None,
            port: free_port(),
            folder: directory.path().into(),
            settings: self.settings.clone(),
            environment: self.environment.clone(),
            _temporary: Some(directory),
        };
        standby.start().await?;
        Ok(standby)
    }

    /// Promotes a standby, and waits until it accepts writes.
    pub async fn promote(&self) -> anyhow::Result<()> {
        let mut connection = self.connect().await?;
        let promoted: bool =
            sqlx::query_scalar("SELECT pg_promote()").fetch_one(&mut connection).await?;
        ensure!(promoted, "pg_promote timed out");
        Ok(())
    }

    /// Postgres refuses root. The capability lets `nobody` reach a folder inside root's home.
    pub fn unprivileged(program: &Path) -> Command {
        if !rustix::process::geteuid().is_root() {
            return programs::command(program);
        }
        let mut command = programs::command("setpriv");
        command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
        command.args([
            "--clear-groups",
            "--inh-caps=+dac_override",
            "--ambient-caps=+dac_override",
        ]);
        command.arg(program);
        command
    }

    pub async fn start(&mut self) -> anyhow::Result<()> {
        // `Daemon` passes on only the program and its arguments, so `env` sets the variables.
        let mut command = Self::unprivileged(Path::new("env"));
        command.args(&self.environment).arg(POSTGRES.path()?);
        command.arg("-D").arg(self.folder.join("data")).arg(format!("--port={}", self.port));
        command
            .args(["--listen_addresses=127.0.0.1", "--unix_socket_directories="])
            .args(&self.settings);
        let url = self.url("postgres");
        let daemon = self.daemon.insert(Daemon::start(&command, "INT", &self.folder.join("log"))?);
        daemon.ready(async || PgConnection::connect(&url).await.is_ok()).await
    }

    /// Restarts the server with the variables in `environment`, each as `NAME=VALUE`.
    pub async fn restart_with_environment(
        &mut self,
        environment: Vec<String>,
    ) -> anyhow::Result<()> {
        self.daemon = None;
        self.environment = environment;
        self.start().await
    }

    pub fn get_addr(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.port).into()
    }

    /// Opens a connection to the `postgres` database.
    pub async fn connect(&self) -> sqlx::Result<PgConnection> {
        PgConnection::connect(&self.url("postgres")).await
    }

    /// Ends the server with no checkpoint, so that the next start is a crash recovery.
    pub fn crash(&mut self) -> anyhow::Result<()> {
        self.daemon.take().context("not running")?.signal("QUIT")
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}?sslmode=disable", self.port)
    }

    /// Makes an empty database, and returns its URL.
    pub async fn new_database(&self) -> anyhow::Result<String> {
        let name = format!("db_{:016x}", fastrand::u64(..));
        let mut connection = self.connect().await?;
        let create = sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}"));
        sqlx::raw_sql(create).execute(&mut connection).await?;
        Ok(self.url(&name))
    }
}

fn give_to_server_user(directory: &Path) -> anyhow::Result<()> {
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(directory, Some(NOBODY), Some(NOBODY))?;
    }
    Ok(())
}
