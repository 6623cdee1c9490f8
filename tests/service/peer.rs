//! A broker for a test, whichever kind it is.

use std::net::SocketAddr;

use axum::http::StatusCode;
#[cfg(feature = "kafka")]
use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr::RD_KAFKA_RESP_ERR__TRANSPORT as HANG_UP};

use crate::harness::*;

#[cfg(feature = "kafka")]
pub const PARTITIONS: i32 = 7;
/// In an outage the mock hangs up on these. Its `broker_down` binds the port anew, and aborts the
/// process if another test's fork holds the old socket at that moment.
#[cfg(feature = "kafka")]
const REFUSED: [RDKafkaApiKey; 2] = [RDKafkaApiKey::ApiVersion, RDKafkaApiKey::Produce];

#[cfg(any(feature = "nats", feature = "kafka"))]
pub fn get_inbox_topic() -> String {
    format!("{}-inbox", xtask::NAME)
}

#[derive(Clone, Copy)]
pub enum Kind {
    Webhook,
    #[cfg(feature = "nats")]
    Nats,
    #[cfg(feature = "kafka")]
    Kafka,
}

pub enum Peer {
    Webhook {
        network: Proxy,
        receiver: SocketAddr,
        events: Events,
    },
    #[cfg(feature = "nats")]
    Nats(xtask::local::Nats),
    #[cfg(feature = "kafka")]
    Kafka(rdkafka::mocking::MockCluster<'static, rdkafka::producer::DefaultProducerContext>),
}

impl Peer {
    pub async fn start(kind: Kind) -> Result<(World, Self)> {
        let world = World::answering(async |event| match event.to_string().len() > 1 << 20 {
            true => StatusCode::PAYLOAD_TOO_LARGE,
            false => StatusCode::OK,
        });
        let world = world.await?;
        let (url, peer) = match kind {
            Kind::Webhook => {
                let (receiver, events) = (world.receiver, world.events.clone());
                let network = Proxy::start(vec![receiver]).await?;
                (format!("http://{}", network.addr), Self::Webhook { network, receiver, events })
            }
            #[cfg(feature = "nats")]
            Kind::Nats => {
                let nats = xtask::local::Nats::temporary("").await?;
                nats.stream(&get_inbox_topic()).await?;
                (nats.url(), Self::Nats(nats))
            }
            #[cfg(feature = "kafka")]
            Kind::Kafka => {
                let cluster = rdkafka::mocking::MockCluster::new(1)?;
                cluster.create_topic(xtask::NAME, PARTITIONS, 1)?;
                cluster.create_topic(&get_inbox_topic(), 1, 1)?;
                (format!("kafka://{}", cluster.bootstrap_servers()), Self::Kafka(cluster))
            }
        };
        Ok((world.with("APP_BROKER__URL", url), peer))
    }

    pub fn stop(&mut self) {
        match self {
            Self::Webhook { network, .. } => {
                network.set_targets(Vec::new());
                network.cut();
            }
            #[cfg(feature = "nats")]
            Self::Nats(nats) => nats.stop(),
            #[cfg(feature = "kafka")]
            Self::Kafka(cluster) => {
                REFUSED.into_iter().for_each(|key| cluster.request_errors(key, &[HANG_UP; 10_000]));
            }
        }
    }

    pub async fn restart(&mut self) -> Result<()> {
        match self {
            Self::Webhook { network, receiver, .. } => network.set_targets(vec![*receiver]),
            #[cfg(feature = "nats")]
            Self::Nats(nats) => nats.start().await?,
            #[cfg(feature = "kafka")]
            Self::Kafka(cluster) => {
                REFUSED.into_iter().for_each(|key| cluster.clear_request_errors(key))
            }
        }
        Ok(())
    }

    /// What the broker has stored, with each key's events in the order in which it did.
    pub async fn events(&self) -> Result<Vec<Value>> {
        self.read_topic(xtask::NAME).await
    }

    /// Like `events`, for any topic. A webhook receives all topics alike.
    #[cfg_attr(not(any(feature = "nats", feature = "kafka")), expect(unused_variables))]
    pub async fn read_topic(&self, topic: &str) -> Result<Vec<Value>> {
        match self {
            Self::Webhook { events, .. } => Ok(events.all()),
            #[cfg(feature = "nats")]
            Self::Nats(nats) => nats.read_stream(&topic.replace('.', "_")).await,
            #[cfg(feature = "kafka")]
            Self::Kafka(_) => {
                let lines = self.kcat(&["-C", "-e", "-t", topic], "")?;
                Ok(lines.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
            }
        }
    }

    #[cfg(any(feature = "nats", feature = "kafka"))]
    pub async fn create_topic(&self, topic: &str) -> Result<()> {
        match self {
            Self::Webhook { .. } => unreachable!("a webhook has no topics"),
            #[cfg(feature = "nats")]
            Self::Nats(nats) => nats.stream(topic).await.map(drop),
            #[cfg(feature = "kafka")]
            Self::Kafka(cluster) => Ok(cluster.create_topic(topic, 1, 1)?),
        }
    }

    /// Publishes one-line messages. `attributes` become CloudEvents headers, as in binary mode.
    #[cfg(any(feature = "nats", feature = "kafka"))]
    pub async fn publish(
        &self,
        topic: &str,
        attributes: &[(&str, &str)],
        bodies: &[String],
    ) -> Result<()> {
        match self {
            Self::Webhook { .. } => unreachable!("a webhook only receives"),
            #[cfg(feature = "nats")]
            Self::Nats(nats) => {
                let jetstream = nats.jetstream().await?;
                let mut headers = async_nats::HeaderMap::new();
                for (name, value) in attributes {
                    headers.insert(format!("ce-{name}"), *value);
                }
                for body in bodies {
                    let subject = format!("{topic}.test");
                    jetstream
                        .publish_with_headers(subject, headers.clone(), body.clone().into())
                        .await?
                        .await?;
                }
            }
            #[cfg(feature = "kafka")]
            Self::Kafka(_) => {
                let headers: Vec<_> =
                    attributes.iter().map(|(name, value)| format!("-Hce_{name}={value}")).collect();
                let mut arguments = vec!["-P", "-t", topic];
                arguments.extend(headers.iter().map(String::as_str));
                self.kcat(&arguments, &bodies.join("\n"))?;
            }
        }
        Ok(())
    }

    /// Publishes structured messages to the service's default inbox.
    #[cfg(any(feature = "nats", feature = "kafka"))]
    pub async fn send_to_inbox(&self, messages: &[String]) -> Result<()> {
        self.publish(&get_inbox_topic(), &[], messages).await
    }

    #[cfg(feature = "kafka")]
    pub fn kcat(&self, arguments: &[&str], input: &str) -> Result<String> {
        let Self::Kafka(cluster) = self else { anyhow::bail!("not Kafka") };
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, input)?;
        let mut kcat = xtask::programs::KCAT.command()?;
        kcat.args(["-b", &cluster.bootstrap_servers()]).args(arguments).stdin(file.reopen()?);
        let output = kcat.output()?;
        anyhow::ensure!(output.status.success(), "{}", String::from_utf8(output.stderr)?);
        Ok(String::from_utf8(output.stdout)?)
    }
}
