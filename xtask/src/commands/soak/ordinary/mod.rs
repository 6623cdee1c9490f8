//! The ordinary caller, none of whose requests may fail. It never retries.

mod statistics;
mod transport;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use statistics::Statistics;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, interval, timeout};
use transport::{HttpClient, Request, Transport};

use super::fixture::{Fixture, PAGE_22_KB, parse_order_id};

const REQUEST_INTERVAL: Duration = Duration::from_millis(50);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    Place,
    Read,
    Cancel,
    List,
    Stream,
}

/// The two lengths are coprime, so cycling through both gives every combination.
const OPERATIONS: [Operation; 5] =
    [Operation::Place, Operation::Read, Operation::Cancel, Operation::List, Operation::Stream];
const TRANSPORTS: [Transport; 3] =
    [Transport::KeepAlive, Transport::NewConnection, Transport::Http2];

pub struct OrdinaryCaller {
    state: Arc<State>,
    task: JoinHandle<()>,
}

struct State {
    fixture: Arc<Fixture>,
    client: HttpClient,
    latest_order_id: Mutex<String>,
    statistics: Mutex<Statistics>,
    is_stopped: AtomicBool,
}

impl OrdinaryCaller {
    pub fn start(fixture: Arc<Fixture>) -> Self {
        let state = Arc::new(State {
            client: HttpClient::new(fixture.clone()),
            latest_order_id: fixture.ordinary.order_id.clone().into(),
            fixture,
            statistics: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        });
        Self { task: tokio::spawn(send_requests(state.clone())), state }
    }

    pub fn format_progress(&self) -> String {
        self.state.statistics.lock().unwrap().format_counts()
    }

    pub fn stop_sending(&self) {
        self.state.is_stopped.store(true, Relaxed);
    }

    /// Stops sending, and waits for the requests in flight.
    pub async fn finish(self) -> Result<Statistics> {
        self.stop_sending();
        self.task.await?;
        Ok(std::mem::take(&mut self.state.statistics.lock().unwrap()))
    }
}

/// An open loop: a slow response does not delay the next request.
async fn send_requests(state: Arc<State>) {
    let started = Instant::now();
    let mut ticker = interval(REQUEST_INTERVAL);
    let mut tasks = JoinSet::new();
    for (operation, transport) in OPERATIONS.into_iter().cycle().zip(TRANSPORTS.into_iter().cycle())
    {
        ticker.tick().await;
        if state.is_stopped.load(Relaxed) {
            break;
        }
        let state = state.clone();
        tasks.spawn(async move {
            let sent = Instant::now();
            let result = timeout(REQUEST_TIMEOUT, send_request(&state, operation, transport))
                .await
                .unwrap_or_else(|_| Err(anyhow!("timed out after {REQUEST_TIMEOUT:?}")));
            let mut statistics = state.statistics.lock().unwrap();
            match result {
                Ok(()) => statistics.record_success(sent.elapsed()),
                Err(error) => {
                    let group = format!("{operation:?} over {transport:?}: {error:#}");
                    statistics.record_failure(group, sent - started);
                }
            }
        });
    }
    tasks.join_all().await;
}

async fn send_request(state: &State, operation: Operation, transport: Transport) -> Result<()> {
    let order_path = format!("/v1/orders/{}", state.latest_order_id.lock().unwrap());
    let (method, path, body) = match operation {
        Operation::Place => ("POST", "/v1/orders".to_owned(), state.fixture.order_body.as_str()),
        Operation::Read => ("GET", order_path, ""),
        Operation::Cancel => ("POST", format!("{order_path}/cancel"), ""),
        Operation::List => ("GET", PAGE_22_KB.to_owned(), ""),
        Operation::Stream => ("GET", format!("{order_path}/events"), ""),
    };
    let request = Request { method, path, body, is_stream: operation == Operation::Stream };
    let response_body = state.client.send(transport, &request).await?;
    if operation == Operation::Place {
        let order_id = parse_order_id(&response_body)?;
        *state.latest_order_id.lock().unwrap() = order_id;
    }
    Ok(())
}
