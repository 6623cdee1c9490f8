//! `.sqlx/` lets the queries be checked at compile time with no database. This writes it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::{bail, ensure};
use sqlx::migrate::{Migration, Migrator};
use sqlx::{Connection, PgConnection};
use tempfile::TempDir;

use crate::cargo::{self, cargo, root};
use crate::local::Postgres;
use crate::programs::{self, POSTGRES};

pub async fn run() -> anyhow::Result<()> {
    programs::install(&[POSTGRES])?;
    let (fresh, kept) = (describe_queries("").await?, root().join(".sqlx"));
    _ = fs::remove_dir_all(&kept);
    fs::create_dir(&kept)?;
    for name in files(fresh.path())? {
        fs::copy(fresh.path().join(&name), kept.join(name))?;
    }
    println!("Wrote {} queries to .sqlx/", files(&kept)?.len());
    Ok(())
}

/// Runs `cargo check` against the migrations themselves, and compares.
pub async fn check(features: &str) -> anyhow::Result<()> {
    let fresh = describe_queries(features).await?;
    let same = files(fresh.path())? == files(&root().join(".sqlx"))?;
    ensure!(same, ".sqlx/ is out of date: run `cargo xtask prepare`");
    Ok(())
}

async fn describe_queries(features: &str) -> anyhow::Result<TempDir> {
    let postgres = Postgres::temporary(&["fsync=off"]).await?;
    let url = postgres.url("postgres");
    let mut connection = PgConnection::connect(&url).await?;
    let migrator = Migrator::new(root().join("migrations")).await?;
    verify_unique_versions(&migrator)?;
    migrator.run(&mut connection).await?;
    let folder = TempDir::new()?;
    // `build.rs` watches SQLX_OFFLINE_DIR, so a new folder makes the macros run again.
    cargo::run(
        cargo(&format!("check --all-targets {features}"))
            .env("DATABASE_URL", url)
            .env("SQLX_OFFLINE", "false")
            .env("SQLX_OFFLINE_DIR", folder.path()),
    )?;
    Ok(folder)
}

/// Postgres reports two files with one version only as a duplicate key.
fn verify_unique_versions(migrator: &Migrator) -> anyhow::Result<()> {
    let is_up = |migration: &&Migration| !migration.migration_type.is_down_migration();
    let migrations: Vec<_> = migrator.iter().filter(is_up).collect();
    let get_name =
        |m: &Migration| format!("{:04}_{}.sql", m.version, m.description.replace(' ', "_"));
    if let Some([a, b]) = migrations.array_windows().find(|[a, b]| a.version == b.version) {
        bail!("the migrations {} and {} have the same version", get_name(a), get_name(b));
    }
    Ok(())
}

fn files(folder: &Path) -> anyhow::Result<BTreeSet<OsString>> {
    fs::read_dir(folder)?.map(|file| Ok(file?.file_name())).collect()
}
