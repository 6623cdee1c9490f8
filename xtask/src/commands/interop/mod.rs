//! Runs the service against real third-party servers and clients, which take too long to install
//! and run for `cargo xtask test`. Each peer has a module with its installation and its checks.

mod idle_clients;
mod kafka;
mod pgbouncer;
mod process;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::ensure;
use clap::ValueEnum;

use crate::cargo::{self, Binary};
use crate::{NAME, programs};

#[derive(clap::Parser)]
pub struct Options {
    /// The servers and clients to test against [default: all]
    #[arg(value_name = "NAME")]
    peers: Vec<Peer>,
    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, ValueEnum)]
enum Peer {
    /// Apache Kafka, which needs Java and Maven on the PATH
    Kafka,
    /// HTTP client libraries during restarts, which need Go, Java, Maven, Node.js and Python
    IdleClients,
    /// PgBouncer in transaction mode, which is built from source on Debian
    Pgbouncer,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let program = build_service(&options.binary)?;
    let peers = if options.peers.is_empty() { Peer::value_variants() } else { &options.peers };
    let mut report = Report::default();
    for peer in peers {
        match peer {
            Peer::Kafka => kafka::run_checks(&program, &mut report).await?,
            Peer::Pgbouncer => pgbouncer::run_checks(&program, &mut report).await?,
            Peer::IdleClients => idle_clients::run_checks(&program, &mut report).await?,
        }
    }
    let Report { passed_count, failed_count } = report;
    println!("\n{passed_count} passed, {failed_count} failed");
    ensure!(failed_count == 0, "{failed_count} of the interop checks failed");
    Ok(())
}

/// Returns `--binary`, or else builds the service with the feature `kafka`.
fn build_service(binary: &Binary) -> anyhow::Result<PathBuf> {
    if let Some(path) = &binary.binary {
        return Ok(path.clone());
    }
    programs::install_kafka_toolchain()?;
    let profile = if binary.release { "release" } else { "dev" };
    cargo::build(&format!("--bin {NAME} --features kafka --profile {profile}"))
}

#[derive(Default)]
struct Report {
    passed_count: usize,
    failed_count: usize,
}

impl Report {
    /// Prints and counts the outcome of `check`. A failure does not stop the later checks.
    async fn run_check(&mut self, name: &str, check: impl Future<Output = anyhow::Result<()>>) {
        let started_at = Instant::now();
        let result = check.await;
        self.record_result(&format!("{name} ({:.1?})", started_at.elapsed()), result);
    }

    fn record_result(&mut self, name: &str, result: anyhow::Result<()>) {
        match result {
            Ok(()) => {
                self.passed_count += 1;
                println!("ok      {name}");
            }
            Err(error) => {
                self.failed_count += 1;
                println!("FAILED  {name}: {error:#}");
            }
        }
    }
}
