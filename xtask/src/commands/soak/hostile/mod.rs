//! Schedules the hostile loads: their phases, connection counts and connection rates.

mod client;
mod http1;
mod http2;
mod load;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use client::{Client, Counters};
pub use load::Load;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, interval, sleep_until, timeout_at};

use super::fixture::Fixture;

const MAX_CYCLE_DURATION: Duration = Duration::from_mins(2);
/// Each load connects and disconnects at seeded points in these ranges of every cycle, so that
/// allocations with different lifetimes interleave. Between the ranges all loads run at once.
const START_PERCENT: std::ops::Range<u32> = 0..15;
const END_PERCENT: std::ops::Range<u32> = 70..95;
/// File descriptors for the ordinary caller, the webhook receiver and the runtimes.
const RESERVED_FILE_COUNT: u64 = 400;

/// Dropping it disconnects the clients.
pub struct HostileClients {
    counters: Vec<(Load, Arc<Counters>)>,
    stop_sender: oneshot::Sender<()>,
    thread: JoinHandle<std::io::Result<()>>,
}

impl HostileClients {
    /// Runs `loads` on a runtime of their own, so that they use at most one core and their tasks
    /// do not delay those of the ordinary caller.
    pub fn start(fixture: Arc<Fixture>, loads: &[Load], duration: Duration) -> Self {
        let counters: Vec<_> = loads.iter().map(|&load| (load, Arc::default())).collect();
        let schedules: Vec<_> = (counters.iter().cloned())
            .map(|(load, counters)| run_cycles(load, fixture.clone(), counters, duration))
            .collect();
        let (stop_sender, stop_receiver) = oneshot::channel();
        let thread = tokio::task::spawn_blocking(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            for schedule in schedules {
                runtime.spawn(schedule);
            }
            _ = runtime.block_on(stop_receiver);
            Ok(())
        });
        Self { counters, stop_sender, thread }
    }

    /// Closes every connection, and returns a table of what each load achieved.
    pub async fn disconnect(self) -> Result<String> {
        drop(self.stop_sender);
        self.thread.await??;
        let mut table = format!("{:32}{}\n", "load", Counters::format_header());
        for (load, counters) in &self.counters {
            table += &format!("{:32}{}\n", load.get_name(), counters.format_row());
        }
        Ok(table)
    }
}

/// Raises the soft limit on open files to the hard limit, which must fit all of `loads`.
pub fn raise_file_limit(loads: &[Load]) -> Result<()> {
    let connection_count: usize = loads.iter().map(|load| load.get_size().connection_count).sum();
    let required = connection_count as u64 + RESERVED_FILE_COUNT;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let limit = maximum.unwrap_or(required);
    ensure!(limit >= required, "the loads need {required} open files, but `ulimit -Hn` is {limit}");
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum })?)
}

async fn run_cycles(
    load: Load,
    fixture: Arc<Fixture>,
    counters: Arc<Counters>,
    duration: Duration,
) {
    let started = Instant::now();
    let mut rng = fastrand::Rng::with_seed(load as u64);
    let cycle_count = duration.div_duration_f64(MAX_CYCLE_DURATION).ceil() as u32;
    for cycle_index in 0..cycle_count {
        let cycle_duration = duration / cycle_count;
        let cycle_start = started + cycle_duration * cycle_index;
        sleep_until(cycle_start + cycle_duration * rng.u32(START_PERCENT) / 100).await;
        // The last cycle runs to the end, so that the shutdown directly follows the full load.
        let end_percent = if cycle_index + 1 == cycle_count { 100 } else { rng.u32(END_PERCENT) };
        let end = cycle_start + cycle_duration * end_percent / 100;
        _ = timeout_at(end, maintain_connections(load, &fixture, &counters, started)).await;
    }
}

/// Opens the load's connections at its rate, and replaces those that end at the same rate.
async fn maintain_connections(
    load: Load,
    fixture: &Arc<Fixture>,
    counters: &Arc<Counters>,
    started: Instant,
) {
    let size = load.get_size();
    let mut ticker = interval(Duration::from_secs(1) / size.connections_per_second);
    let mut free_indexes: VecDeque<_> = (0..size.connection_count).collect();
    let mut tasks = JoinSet::new();
    loop {
        ticker.tick().await;
        while let Some(result) = tasks.try_join_next() {
            free_indexes.extend(result.ok());
        }
        let Some(index) = free_indexes.pop_front() else { continue };
        let client =
            Client { index, started, fixture: fixture.clone(), counters: counters.clone() };
        tasks.spawn(async move {
            // An error is expected: the service refuses or closes hostile connections.
            _ = load.run_client(&client).await;
            index
        });
    }
}
