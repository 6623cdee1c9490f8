//! An HTTP/1 client that hides nothing: it never retries or reconnects, and can send half a request.

use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, ToSocketAddrs};

use crate::sample;

pub struct Connection {
    pub stream: TcpStream,
    unread: Vec<u8>,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    headers: Vec<(String, String)>,
    /// Empty unless the response has a `Content-Length`.
    pub body: Vec<u8>,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(each, _)| each.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    pub fn closes(&self) -> bool {
        self.header("connection") == Some("close")
    }

    /// `Null` if the body is not JSON.
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

/// `target` reads like `GET /path`, and each header like `Name: value`.
pub fn request(target: &str, headers: &[&str], body: &str) -> String {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    format!(
        "{target} HTTP/1.1\r\nHost: service\r\n{headers}Content-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

pub fn sample_request(token: &str) -> String {
    let headers = [&format!("Authorization: Bearer {token}"), "Content-Type: application/json"];
    request(&format!("POST {}", sample::PATH), &headers, sample::BODY)
}

/// One request on a new connection.
pub async fn call(addr: impl ToSocketAddrs, request: &str) -> anyhow::Result<Response> {
    Connection::open(addr).await?.call(request).await
}

impl Connection {
    pub async fn open(addr: impl ToSocketAddrs) -> anyhow::Result<Self> {
        Self::from_stream(TcpStream::connect(addr).await?)
    }

    pub fn from_stream(stream: TcpStream) -> anyhow::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, unread: Vec::new() })
    }

    pub async fn call(&mut self, request: &str) -> anyhow::Result<Response> {
        self.send(request).await?;
        self.response().await
    }

    pub async fn send(&mut self, text: &str) -> anyhow::Result<()> {
        Ok(self.stream.write_all(text.as_bytes()).await?)
    }

    pub async fn response(&mut self) -> anyhow::Result<Response> {
        let head = self.read_through("\r\n\r\n").await?;
        let status = head.split(' ').nth(1).context("no status")?.parse()?;
        let headers = head.lines().filter_map(|line| line.split_once(": "));
        let headers = headers.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let mut response = Response { status, headers, body: Vec::new() };
        let length = response.header("content-length").unwrap_or("0").parse()?;
        while self.unread.len() < length {
            ensure!(self.fill().await? > 0, "closed inside the body");
        }
        let remainder = self.unread.split_off(length);
        response.body = std::mem::replace(&mut self.unread, remainder);
        Ok(response)
    }

    /// Reads up to and including `end`.
    pub async fn read_through(&mut self, end: &str) -> anyhow::Result<String> {
        loop {
            if let Some(at) = self.unread.windows(end.len()).position(|part| part == end.as_bytes())
            {
                return Ok(String::from_utf8(self.unread.drain(..at + end.len()).collect())?);
            }
            ensure!(self.fill().await? > 0, "closed by the server");
        }
    }

    /// What is left once the server has closed. An error if it reset the connection instead.
    pub async fn rest(&mut self) -> anyhow::Result<String> {
        while self.fill().await? > 0 {}
        Ok(String::from_utf8(std::mem::take(&mut self.unread))?)
    }

    async fn fill(&mut self) -> anyhow::Result<usize> {
        self.unread.reserve(4096);
        let read = self.stream.read_buf(&mut self.unread);
        Ok(tokio::time::timeout(Duration::from_secs(30), read).await.context("no answer")??)
    }
}
