//! The clients of one library, each with its own connection pool, and the load that they send.
//!
//! A client program takes the arguments `LIBRARY URL AUTHORIZATION BODY`, and prints the library's
//! version when it is ready. Each line on its stdin is the index of a client, which sends one POST.
//! For each request it prints one line: the status code or the kind of error. It exits when stdin
//! is closed and its requests have ended.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::libraries::Library;
use crate::{local, sample};

const CLIENT_COUNT: usize = 1500;
/// For all clients of one library together.
const REQUESTS_PER_SECOND: f64 = 150.0;
/// The longest wait for the requests that are in flight when the load stops.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(30);

pub enum ClientPool {
    Program { child: Box<Child>, output: Lines<BufReader<ChildStdout>>, version: String },
    Reqwest { url: String, authorization: String },
}

impl ClientPool {
    /// Returns when the clients are ready to send requests to `addr`.
    pub async fn start(library: &Library, addr: SocketAddr) -> anyhow::Result<Self> {
        let url = format!("http://{addr}{}", sample::PATH);
        let authorization = format!("Bearer {}", local::token(library.name));
        let Some(command) = library.language.build_client_command() else {
            return Ok(Self::Reqwest { url, authorization });
        };
        let mut command = Command::from(command);
        command.args([library.name, &url, &authorization, sample::BODY]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = Box::new(command.spawn()?);
        let mut output = BufReader::new(child.stdout.take().context("no stdout")?).lines();
        let version = output.next_line().await?;
        let version = version.with_context(|| format!("{} exited at startup", library.name))?;
        Ok(Self::Program { child, output, version })
    }

    /// Sends requests until `stop` is true.
    pub async fn send_load(self, stop: watch::Receiver<bool>) -> anyhow::Result<Outcomes> {
        let schedule = Schedule { next_time: Instant::now(), stop };
        match self {
            Self::Program { child, output, version } => {
                let outcomes = drive_program(*child, output, schedule).await?;
                Ok(Outcomes { version: Some(version), ..outcomes })
            }
            Self::Reqwest { url, authorization } => {
                drive_reqwest(&url, &authorization, schedule).await
            }
        }
    }
}

/// A Poisson process, which assigns each request to a random client.
struct Schedule {
    next_time: Instant,
    stop: watch::Receiver<bool>,
}

impl Schedule {
    /// Waits until the next request is due, and returns its client's index, or `None` once stopped.
    async fn wait_for_next_request(&mut self) -> Option<usize> {
        let interval_seconds = -(1.0 - fastrand::f64()).ln() / REQUESTS_PER_SECOND;
        self.next_time += Duration::from_secs_f64(interval_seconds);
        sleep_until(self.next_time).await;
        (!*self.stop.borrow()).then(|| fastrand::usize(..CLIENT_COUNT))
    }
}

async fn drive_program(
    mut child: Child,
    mut output: Lines<BufReader<ChildStdout>>,
    mut schedule: Schedule,
) -> anyhow::Result<Outcomes> {
    let mut input = child.stdin.take().context("no stdin")?;
    let mut sent_count = 0;
    let write_requests = async {
        while let Some(index) = schedule.wait_for_next_request().await {
            input.write_all(format!("{index}\n").as_bytes()).await?;
            sent_count += 1;
        }
        drop(input);
        sleep(COMPLETION_TIMEOUT).await;
        anyhow::Ok(())
    };
    let mut outcomes = Outcomes::default();
    let read_outcomes = async {
        while let Some(line) = output.next_line().await? {
            outcomes.record(line);
        }
        let status = child.wait().await?;
        ensure!(status.success(), "the client program ended with {status}");
        Ok(())
    };
    tokio::select! {
        result = write_requests => result?,
        result = read_outcomes => result?,
    }
    for _ in outcomes.success_count + outcomes.count_failures()..sent_count {
        outcomes.record(format!("unfinished after {COMPLETION_TIMEOUT:?}"));
    }
    Ok(outcomes)
}

async fn drive_reqwest(
    url: &str,
    authorization: &str,
    mut schedule: Schedule,
) -> anyhow::Result<Outcomes> {
    // Without `tls_certs_only`, each client would load the system's root certificates.
    let create_client = |_| reqwest::Client::builder().tls_certs_only([]).build();
    let clients = (0..CLIENT_COUNT).map(create_client).collect::<Result<Vec<_>, _>>()?;
    let mut requests = JoinSet::new();
    while let Some(index) = schedule.wait_for_next_request().await {
        let request = clients[index].post(url).header("authorization", authorization);
        let request = request.header("content-type", "application/json").body(sample::BODY);
        requests.spawn(async move {
            let response = request.send().await?;
            let status = response.status();
            response.bytes().await?;
            anyhow::Ok(status.as_str().to_owned())
        });
    }
    let mut outcomes = Outcomes::default();
    let results = timeout(COMPLETION_TIMEOUT, requests.join_all()).await;
    for result in results.context("waiting for reqwest")? {
        outcomes.record(result.unwrap_or_else(|error| error.root_cause().to_string()));
    }
    Ok(outcomes)
}

#[derive(Default)]
pub struct Outcomes {
    /// `None` for reqwest, whose version is in `Cargo.lock`.
    version: Option<String>,
    pub success_count: usize,
    /// By status code or kind of error.
    pub failure_counts: BTreeMap<String, usize>,
}

impl Outcomes {
    fn record(&mut self, outcome: String) {
        if outcome == "201" {
            self.success_count += 1;
        } else {
            *self.failure_counts.entry(outcome).or_default() += 1;
        }
    }

    fn count_failures(&self) -> usize {
        self.failure_counts.values().sum()
    }
}

impl fmt::Display for Outcomes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(version) = &self.version {
            write!(formatter, "{version} ")?;
        }
        let failure_count = self.count_failures();
        write!(formatter, "failed {failure_count} of {}", self.success_count + failure_count)?;
        for (kind, count) in &self.failure_counts {
            write!(formatter, ", {kind}: {count}")?;
        }
        Ok(())
    }
}
