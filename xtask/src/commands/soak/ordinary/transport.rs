//! The ordinary caller's connections. Like any connection pool it replaces a connection that it
//! knows to be closed before it sends a request, but it never sends a request twice.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex};

use anyhow::{Result, bail, ensure};
use axum::body::Bytes;
use axum::http;
use h2::client::SendRequest;
use tokio::net::TcpStream;

use crate::commands::soak::fixture::Fixture;
use crate::wire::Connection;

const EVENT_END: &str = "\n\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    KeepAlive,
    NewConnection,
    Http2,
}

pub struct Request<'a> {
    pub method: &'a str,
    pub path: String,
    pub body: &'a str,
    /// Whether the response is an event stream, which is closed after its first event.
    pub is_stream: bool,
}

pub struct HttpClient {
    fixture: Arc<Fixture>,
    idle_connections: Mutex<Vec<Connection>>,
    http2_sender: tokio::sync::Mutex<Option<SendRequest<Bytes>>>,
}

impl HttpClient {
    pub fn new(fixture: Arc<Fixture>) -> Self {
        Self { fixture, idle_connections: Mutex::default(), http2_sender: None.into() }
    }

    /// Returns the body of a 2xx response, and an error for any other status.
    pub async fn send(&self, transport: Transport, request: &Request<'_>) -> Result<Vec<u8>> {
        match transport {
            // Closing a stream closes its connection, so a stream takes none from the pool.
            Transport::KeepAlive => self.send_http1(request, !request.is_stream).await,
            Transport::NewConnection => self.send_http1(request, false).await,
            Transport::Http2 => self.send_http2(request).await,
        }
    }

    async fn send_http1(&self, request: &Request<'_>, is_pooled: bool) -> Result<Vec<u8>> {
        let mut connection = match is_pooled.then(|| self.pop_idle_connection()).flatten() {
            Some(connection) => connection,
            None => Connection::open(self.fixture.addr).await?,
        };
        let text = self.fixture.ordinary.build_request(request.method, &request.path, request.body);
        let response = connection.call(&text).await?;
        if request.is_stream && response.status == 200 {
            connection.read_through(EVENT_END).await?;
        }
        if is_pooled && !response.closes() {
            self.idle_connections.lock().unwrap().push(connection);
        }
        verify_status(response.status, response.body)
    }

    fn pop_idle_connection(&self) -> Option<Connection> {
        let mut connections = self.idle_connections.lock().unwrap();
        std::iter::from_fn(|| connections.pop()).find(|connection| {
            let result = connection.stream.try_read(&mut [0]);
            result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        })
    }

    async fn send_http2(&self, request: &Request<'_>) -> Result<Vec<u8>> {
        let head = http::Request::builder()
            .method(request.method)
            .uri(format!("http://service{}", request.path))
            .header("authorization", &self.fixture.ordinary.authorization)
            .header("content-type", "application/json")
            .body(())?;
        let mut sender = self.get_http2_sender().await?;
        let (response, mut request_body) = sender.send_request(head, request.body.is_empty())?;
        if !request.body.is_empty() {
            request_body.send_data(request.body.to_owned().into(), true)?;
        }
        let (head, mut chunks) = response.await?.into_parts();
        let mut body = Vec::new();
        while let Some(chunk) = chunks.data().await.transpose()? {
            chunks.flow_control().release_capacity(chunk.len())?;
            body.extend_from_slice(&chunk);
            if request.is_stream && body.ends_with(EVENT_END.as_bytes()) {
                break;
            }
        }
        let body = verify_status(head.status.as_u16(), body)?;
        ensure!(!body.is_empty(), "the response ended without data");
        Ok(body)
    }

    /// Opens a new connection if the current one has closed or received GOAWAY.
    async fn get_http2_sender(&self) -> Result<SendRequest<Bytes>> {
        let mut current = self.http2_sender.lock().await;
        if let Some(sender) = current.clone()
            && let Ok(sender) = sender.ready().await
        {
            return Ok(sender);
        }
        let stream = TcpStream::connect(self.fixture.addr).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = h2::client::handshake(stream).await?;
        tokio::spawn(connection);
        Ok(current.insert(sender).clone())
    }
}

fn verify_status(status: u16, body: Vec<u8>) -> Result<Vec<u8>> {
    if !(200..300).contains(&status) {
        let problem: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        bail!("{status} {}", problem["detail"].as_str().unwrap_or_default());
    }
    Ok(body)
}
