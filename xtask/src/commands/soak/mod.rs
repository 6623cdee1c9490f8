//! Runs hostile clients beside an ordinary caller, with the service in a memory cgroup, and then
//! shuts the service down. Needs Linux.

mod cgroup;
mod fixture;
mod hostile;
mod monitor;
mod ordinary;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::http::StatusCode;
use cgroup::MemoryCgroup;
use clap::ValueEnum;
use fixture::Fixture;
use hostile::{HostileClients, Load};
use monitor::Monitor;
use ordinary::OrdinaryCaller;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::phase_table;
use crate::cargo::Binary;
use crate::local::{Exit, Launch, Postgres, Receiver, Service, Signal};
use crate::programs::{self, POSTGRES};

const MEMORY_LIMIT_MIB: u64 = 512;
const MAX_RSS_MIB: f64 = 400.0;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(30);
/// The ordinary caller stops this long before `propagation` ends, as a load balancer would.
const PROPAGATION_MARGIN: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// How long the hostile clients run
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Run this binary instead of a release build of the service
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// Run only these loads
    #[arg(long, value_name = "LOAD", num_args = 1..)]
    only: Vec<Load>,
}

pub async fn run(options: Options) -> Result<()> {
    let mut loads = Load::value_variants().to_vec();
    loads.retain(|load| options.only.is_empty() || options.only.contains(load));
    hostile::raise_file_limit(&loads)?;
    programs::install(&[POSTGRES])?;
    let binary = Binary { binary: options.binary, release: true }.path()?;
    ensure!(binary.is_file(), "--binary {} is not a file", binary.display());

    // The default action of these signals would leave the service and its cgroup behind.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = run_soak(&binary, loads, options.duration) => result,
        _ = interrupt.recv() => bail!("interrupted by SIGINT"),
        _ = terminate.recv() => bail!("interrupted by SIGTERM"),
    }
}

async fn run_soak(binary: &Path, loads: Vec<Load>, duration: Duration) -> Result<()> {
    let cgroup = MemoryCgroup::create(MEMORY_LIMIT_MIB)?;
    let postgres = Postgres::temporary(&[]).await?;
    let service = start_service(binary, &postgres, &cgroup).await?;
    let fixture = Arc::new(Fixture::seed(service.addr).await?);

    let started = Instant::now();
    let caller = OrdinaryCaller::start(fixture.clone());
    let hostile_clients = HostileClients::start(fixture, &loads, duration);
    let mut monitor = Monitor::new(&service);
    while started.elapsed() < duration && monitor.is_service_running() {
        let remaining = duration.saturating_sub(started.elapsed());
        monitor.sample_for(remaining.min(PROGRESS_INTERVAL)).await;
        println!(
            "{:4.0} s  {}  ordinary caller: {}",
            started.elapsed().as_secs_f64(),
            monitor.format_progress(),
            caller.format_progress(),
        );
    }
    let load_table = hostile_clients.disconnect().await?;
    let (shutdown_result, ()) =
        tokio::join!(stop_service(&service, &caller), monitor.sample_memory_for(PROGRESS_INTERVAL));
    let statistics = caller.finish().await?;

    println!("\n{load_table}\n{}\n{statistics}", monitor.format_refusals());
    println!("peak RSS: {:.0} MiB\n{}", monitor.peak_rss_mib, cgroup.format_peaks());
    let exit = shutdown_result?;
    print!("{}", phase_table(&exit.report));
    verify_outcome(statistics.count_failures(), monitor.peak_rss_mib, &cgroup, &exit)
}

async fn start_service(
    binary: &Path,
    postgres: &Postgres,
    cgroup: &MemoryCgroup,
) -> Result<Service> {
    let receiver = Receiver::start(async |_| StatusCode::NO_CONTENT).await?;
    let launch = Launch::new(binary, &postgres.new_database().await?, &receiver.url())
        .with("TOKIO_WORKER_THREADS", 4);
    let mut service =
        cgroup.wrap_launch(launch).spawn_with(|line| !line.contains(r#""message":"request""#))?;
    service.listening().await?;
    Ok(service)
}

/// Sends SIGTERM, and stops the ordinary caller `PROPAGATION_MARGIN` before `drain` starts.
async fn stop_service(service: &Service, caller: &OrdinaryCaller) -> Result<Exit> {
    // Fails if the process has already exited, in which case it logs no phase.
    if service.memory("VmRSS").is_ok() {
        let signalled = Instant::now();
        service.signal(Signal::TERM);
        let line = service.line("phase", "propagation").await?;
        let seconds = line["budget_seconds"].as_f64().context("no `budget_seconds` in the log")?;
        let budget = Duration::from_secs_f64(seconds);
        sleep_until(signalled + budget.saturating_sub(PROPAGATION_MARGIN)).await;
    }
    caller.stop_sending();
    service.exit().await
}

fn verify_outcome(
    failure_count: usize,
    peak_rss_mib: f64,
    cgroup: &MemoryCgroup,
    exit: &Exit,
) -> Result<()> {
    let mut violations = Vec::new();
    if failure_count > 0 {
        violations.push(format!("{failure_count} ordinary requests failed"));
    }
    if peak_rss_mib >= MAX_RSS_MIB {
        violations.push(format!("peak RSS {peak_rss_mib:.0} MiB is not under {MAX_RSS_MIB} MiB"));
    }
    if cgroup.count_oom_kills()? > 0 {
        violations.push(format!("the service was OOM-killed at {MEMORY_LIMIT_MIB} MiB"));
    }
    match exit.code {
        Some(0) if exit.report["graceful"] == true => {}
        Some(code) => violations.push(format!("the shutdown was not graceful: exit code {code}")),
        None => violations.push("a signal killed the service".to_owned()),
    }
    ensure!(violations.is_empty(), "the soak failed: {}", violations.join("; "));
    println!("The soak passed.");
    Ok(())
}
