//! A private NATS server with JetStream.

use anyhow::Context;
use async_nats::jetstream::consumer::pull::OrderedConfig;
use async_nats::jetstream::{self, stream};
use futures_util::StreamExt;
use tempfile::TempDir;

use super::{Daemon, free_port};
use crate::NAME;
use crate::programs::NATS;

pub struct Nats {
    daemon: Option<Daemon>,
    pub port: u16,
    folder: TempDir,
}

impl Nats {
    /// `config` is the text of a server configuration file.
    pub async fn temporary(config: &str) -> anyhow::Result<Self> {
        let mut nats =
            Self { daemon: None, port: free_port(), folder: TempDir::with_prefix("nats-")? };
        std::fs::write(nats.folder.path().join("config"), config)?;
        nats.start().await?;
        Ok(nats)
    }

    pub async fn start(&mut self) -> anyhow::Result<()> {
        let (mut command, folder) = (NATS.command()?, self.folder.path());
        command.args(["--jetstream", "--addr=127.0.0.1", &format!("--port={}", self.port)]);
        command.arg("--store_dir").arg(folder).arg("--config").arg(folder.join("config"));
        self.daemon
            .insert(Daemon::start(&command, "TERM", &folder.join("log"))?)
            .listening(self.port)
            .await
    }

    pub fn stop(&mut self) {
        self.daemon = None;
    }

    pub fn url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }

    pub async fn jetstream(&self) -> anyhow::Result<jetstream::Context> {
        Ok(jetstream::new(async_nats::connect(self.url()).await?))
    }

    /// The stream for `topic`, made as the service would if it has not yet.
    pub async fn stream(&self, topic: &str) -> anyhow::Result<stream::Stream> {
        let config = stream::Config {
            name: topic.into(),
            subjects: vec![format!("{topic}.>")],
            ..Default::default()
        };
        Ok(self.jetstream().await?.get_or_create_stream(config).await?)
    }

    /// Every event that the service has published, in the stream's order.
    pub async fn events(&self) -> anyhow::Result<Vec<serde_json::Value>> {
        self.read_stream(NAME).await
    }

    pub async fn read_stream(&self, name: &str) -> anyhow::Result<Vec<serde_json::Value>> {
        let stream = self.jetstream().await?.get_stream(name).await?;
        let mut messages =
            stream.create_consumer(OrderedConfig::default()).await?.messages().await?;
        let mut events = Vec::new();
        for _ in 0..stream.cached_info().state.messages {
            events.push(serde_json::from_slice(
                &messages.next().await.context("cut short")??.payload,
            )?);
        }
        Ok(events)
    }
}
