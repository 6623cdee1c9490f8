//! Injects a seeded sequence of faults into three replicas, Postgres and NATS while clients place
//! and pay for orders, then audits every event in both directions.

mod audit;
mod clock;
mod cluster;
mod failing_keys;
mod failover;
mod injector;
mod log_file;
mod schedule;
mod workload;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cluster::Cluster;
use injector::Injector;
use log_file::LogFile;
pub use schedule::Fault;
use tokio::time::sleep;
use workload::{EVENTS_PER_ORDER, Workload};

use crate::cargo::{Binary, target_dir};
use crate::programs::{self, NATS, POSTGRES};

#[derive(clap::Parser)]
pub struct Options {
    /// How many faults to inject
    #[arg(long, default_value_t = 500)]
    faults: usize,
    /// The minimum number of events to audit, excluding commits that a failover loses
    #[arg(long, default_value_t = 200_000)]
    events: usize,
    /// Determines the order of the faults, their timing and which payments fail
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Where to write the replicas' warnings and errors [default: target/faults.log]
    #[arg(long, value_name = "PATH")]
    log_file: Option<PathBuf>,
    #[command(flatten)]
    binary: Binary,
}

pub async fn run(options: Options) -> Result<()> {
    programs::install(&[POSTGRES, NATS, clock::FAKETIME])?;
    let log_path = options.log_file.unwrap_or_else(|| target_dir().join("faults.log"));
    let log_file = LogFile::create(&log_path)?;
    println!("The replicas' warnings and errors are in {}", log_path.display());
    let mut cluster = Cluster::start(options.binary.path()?, log_file.clone()).await?;
    audit::install_triggers(&cluster.postgres).await?;
    failing_keys::install_transient_failures(&cluster.postgres, options.seed).await?;

    let mut rng = fastrand::Rng::with_seed(options.seed);
    let schedule = schedule::build_schedule(options.faults, &mut rng);
    let mut injector = Injector::new(rng.fork());
    let mut workload = Workload::start(cluster.balancer.addr, cluster.nats.jetstream().await?);
    let order_count = options.events.div_ceil(EVENTS_PER_ORDER);
    let started = Instant::now();
    for (index, &fault) in schedule.iter().enumerate() {
        let elapsed = started.elapsed().as_secs_f64();
        let progress =
            format!("{elapsed:6.1} s  fault {}/{}: {fault:?}", index + 1, schedule.len());
        println!("{progress}");
        log_file.write_line(&progress);
        injector.prepare_fault(fault, &cluster).await?;
        // Each fault starts its share of the orders, so that it interrupts work in progress.
        workload.request_orders(order_count.div_ceil(schedule.len()));
        sleep(Duration::from_millis(rng.u64(20..150))).await;
        injector.inject_fault(fault, &mut cluster).await?;
        sleep(Duration::from_millis(rng.u64(200..1200))).await;
    }
    let stalled_takeover_count = injector.finish();
    let applied_count =
        audit::count_applied_payments(&mut cluster.postgres.connect().await?).await?;
    println!("{applied_count} payments were applied before the last fault ended");
    log_file.write_line("recovery");
    failing_keys::verify_refusals(&cluster.nats).await?;
    cluster.accept_all_event_types().await?;

    let mut acknowledged = workload.wait_for_orders().await?;
    let surviving_count = audit::get_order_versions(&cluster.postgres).await?.len();
    workload.request_orders(order_count.saturating_sub(surviving_count));
    acknowledged.extend(workload.wait_for_orders().await?);
    let drain_result = audit::wait_for_drain(&cluster).await;
    let report = audit::build_report(&cluster, &acknowledged).await?;

    println!("\n{} faults, {:.0?} including the audit", schedule.len(), started.elapsed());
    for kind in Fault::ALL {
        println!("{:>8} {kind:?}", schedule.iter().filter(|&&fault| fault == kind).count());
    }
    println!("\n{report}{stalled_takeover_count:>8} lease takeovers timed out after a clock step");
    drain_result?;
    let violation_count = report.count_violations() + stalled_takeover_count;
    ensure!(violation_count == 0, "{violation_count} violations with --seed={}", options.seed);
    Ok(())
}
