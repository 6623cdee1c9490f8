//! Steps Postgres's wall clock with libfaketime. Every other process keeps the real time.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::local::Postgres;
use crate::programs::{Program, program};
use crate::wait_for;

pub const FAKETIME: Program = program("faketime", "faketime", "libfaketime");

pub struct Clock {
    offset_file: PathBuf,
    _directory: TempDir,
}

impl Clock {
    /// Restarts `postgres` with libfaketime preloaded, at an offset of zero.
    pub async fn install(postgres: &mut Postgres) -> Result<Self> {
        let directory = TempDir::with_prefix("clock-")?;
        let offset_file = directory.path().join("offset");
        fs::write(&offset_file, "+0")?;
        let environment = vec![
            format!("LD_PRELOAD={}", find_library()?.display()),
            format!("FAKETIME_TIMESTAMP_FILE={}", offset_file.display()),
            "FAKETIME_CACHE_DURATION=1".to_owned(),
            "DONT_FAKE_MONOTONIC=1".to_owned(),
        ];
        postgres.restart_with_environment(environment).await?;
        Ok(Self { offset_file, _directory: directory })
    }

    /// Sets the offset from the real time, and waits until `now()` on `postgres` reflects it.
    pub async fn set_offset(&self, postgres: &Postgres, offset_seconds: i32) -> Result<()> {
        // A rename is atomic, so libfaketime never reads a partial file.
        let staging_file = self.offset_file.with_extension("new");
        fs::write(&staging_file, format!("{offset_seconds:+}"))?;
        fs::rename(staging_file, &self.offset_file)?;

        let mut connection = postgres.connect().await?;
        let condition = format!("Postgres's now() to be offset by {offset_seconds} s");
        wait_for(&condition, Duration::from_secs(10), async || {
            let query = sqlx::query_scalar("SELECT extract(epoch FROM now())::float8");
            let postgres_time: f64 = query.fetch_one(&mut connection).await.ok()?;
            let real_time = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_secs_f64();
            ((postgres_time - real_time - f64::from(offset_seconds)).abs() < 5.0).then_some(())
        })
        .await
    }
}

/// Searches the prefix of the `faketime` program, which can be under `target/`, and then `/usr`.
fn find_library() -> Result<PathBuf> {
    let program = FAKETIME.path()?;
    let prefixes = program.ancestors().nth(2).into_iter().chain([Path::new("/usr")]);
    let directories = [format!("lib/{ARCH}-linux-gnu"), "lib64".to_owned(), "lib".to_owned()];
    prefixes
        .flat_map(|prefix| directories.iter().map(|directory| prefix.join(directory)))
        .map(|directory| directory.join("faketime/libfaketime.so.1"))
        .find(|library| library.is_file())
        .with_context(|| {
            format!("no libfaketime.so.1 for {}: clock steps require Linux", program.display())
        })
}
