//! Counts the requests that real HTTP client libraries lose when a shutdown closes idle keep-alive
//! connections.
//!
//! A connection that is idle through all of `propagation` never receives `Connection: close`. If
//! the client reuses it within one round trip of `drain` closing it, the request is lost.

mod client_pool;
mod libraries;
mod toolchains;

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use axum::http::StatusCode;
use futures_util::future::try_join_all;
use tokio::sync::watch;
use tokio::time::sleep;

use super::Report;
use crate::local::{Launch, Postgres, Proxy, Receiver, Service, Signal};
use crate::programs::{self, POSTGRES};
use client_pool::{ClientPool, Outcomes};
use libraries::{LIBRARIES, Library};

const RESTART_COUNT: usize = 8;
const REPLICA_COUNT: usize = 2;
const ROUND_TRIP: Duration = Duration::from_millis(30);
/// The time from SIGTERM until the balancer stops opening connections to a replica.
const BALANCER_LAG: Duration = Duration::from_millis(500);
/// Lets most clients open a connection before the first restart.
const WARM_UP: Duration = Duration::from_secs(10);

pub(super) async fn run_checks(program: &Path, report: &mut Report) -> anyhow::Result<()> {
    programs::install(&[POSTGRES])?;
    toolchains::install_dependencies()?;
    raise_open_file_limit()?;
    let postgres = Postgres::temporary(&["fsync=off"]).await?;
    let receiver = Receiver::start(async |_| StatusCode::NO_CONTENT).await?;
    // One rollout for each library. In a shared rollout, closing the connections of all libraries
    // takes longer than `ROUND_TRIP` on a small machine, which multiplies the losses.
    for library in LIBRARIES {
        let mut launch = Launch::new(program, &postgres.new_database().await?, &receiver.url());
        launch.keeps_request_lines = false;
        let name = format!("idle-clients: {}", library.name);
        match measure_rollout(&launch, library).await {
            Ok(outcomes) => {
                let result = verify_outcomes(library, &outcomes);
                report.record_result(&format!("{name} {outcomes}"), result);
            }
            Err(error) => report.record_result(&name, Err(error)),
        }
    }
    Ok(())
}

fn verify_outcomes(library: &Library, outcomes: &Outcomes) -> anyhow::Result<()> {
    ensure!(outcomes.success_count > 0, "no request succeeded");
    ensure!(
        library.can_lose_requests || outcomes.failure_counts.is_empty(),
        "expected no failed request from this library"
    );
    Ok(())
}

/// Replaces replicas one at a time while `library` sends requests through the balancer.
async fn measure_rollout(launch: &Launch, library: &Library) -> anyhow::Result<Outcomes> {
    let mut replicas = try_join_all((0..REPLICA_COUNT).map(|_| launch.start())).await?;
    let get_addrs = |replicas: &[Service]| replicas.iter().map(|replica| replica.addr).collect();
    let balancer = Proxy::start_with_delay(get_addrs(&replicas), ROUND_TRIP).await?;
    let clients = ClientPool::start(library, balancer.addr).await?;

    let (stop_sender, stop_receiver) = watch::channel(false);
    let rollout = async {
        sleep(WARM_UP).await;
        for _ in 0..RESTART_COUNT {
            replicas.push(launch.start().await?);
            balancer.set_targets(get_addrs(&replicas));
            let oldest = replicas.remove(0);
            oldest.signal(Signal::TERM);
            sleep(BALANCER_LAG).await;
            balancer.set_targets(get_addrs(&replicas));
            let exit = oldest.exit().await?;
            ensure!(exit.code == Some(0), "a shutdown was not graceful: {}", exit.report);
        }
        Ok(stop_sender.send(true)?)
    };
    let (outcomes, ()) = tokio::try_join!(clients.send_load(stop_receiver), rollout)?;
    Ok(outcomes)
}

/// The balancer holds two sockets for each client. The client programs inherit the limit.
fn raise_open_file_limit() -> anyhow::Result<()> {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}
