//! The broker's settings, and opening the broker that they name.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Broker, Source, webhook};
use crate::secret::Secret;

/// The topic that other services send this one's events to.
pub(super) const DEFAULT_INBOX_TOPIC: &str = concat!(env!("CARGO_PKG_NAME"), "-inbox");

/// `docs/configuration.md` describes each setting.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub url: Option<Secret>,
    pub topic: String,
    pub consume_topic: String,
    /// The broker's topic for a name in the code, where the two differ.
    pub topics: BTreeMap<String, String>,
    pub group: String,
    pub stream: Option<String>,
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    /// One or more secrets, separated by commas or white space.
    pub webhook_secret: Option<Secret>,
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub nats_credentials: Option<Secret>,
    pub ca_path: Option<PathBuf>,
    pub cert_path: Option<PathBuf>,
    pub key_path: Option<PathBuf>,
    /// librdkafka's properties, with `_` allowed for `.`.
    pub kafka: BTreeMap<String, Secret>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            url: None,
            topic: env!("CARGO_PKG_NAME").to_owned(),
            consume_topic: DEFAULT_INBOX_TOPIC.to_owned(),
            topics: BTreeMap::new(),
            group: env!("CARGO_PKG_NAME").to_owned(),
            stream: None,
            timeout: Duration::from_secs(10),
            webhook_secret: None,
            username: None,
            password: None,
            nats_credentials: None,
            ca_path: None,
            cert_path: None,
            key_path: None,
            kafka: BTreeMap::new(),
        }
    }
}

/// A broker whose settings are valid.
enum BrokerConfig {
    #[cfg(feature = "nats")]
    Nats(Box<super::nats::Config>),
    #[cfg(feature = "kafka")]
    Kafka(Box<super::kafka::Config>),
    Webhook(Box<webhook::Webhook>),
}

impl Settings {
    pub fn validate(&self) -> anyhow::Result<()> {
        self.build_config().map(drop)
    }

    /// Returns at once, whether or not the broker is up.
    pub async fn open(&self) -> anyhow::Result<Arc<dyn Broker>> {
        Ok(match self.build_config()? {
            #[cfg(feature = "nats")]
            BrokerConfig::Nats(config) => Arc::new(config.open().await?),
            #[cfg(feature = "kafka")]
            BrokerConfig::Kafka(config) => Arc::new(config.open()?),
            BrokerConfig::Webhook(webhook) => Arc::new(*webhook),
        })
    }

    /// The broker's topic for an event enqueued under `name`, which is empty for the default.
    pub fn resolve_outgoing_topic<'a>(&'a self, name: &'a str) -> &'a str {
        if name.is_empty() { &self.topic } else { self.resolve_named_topic(name) }
    }

    /// The broker's topic for the subscription `name`, which is empty for the default.
    pub fn resolve_source(&self, name: &str) -> Source {
        let is_default = name.is_empty();
        let topic = if is_default { &self.consume_topic } else { self.resolve_named_topic(name) };
        Source { topic: topic.to_owned(), is_default }
    }

    fn resolve_named_topic<'a>(&'a self, name: &'a str) -> &'a str {
        // An environment variable's name has one case, and no `-` or `.`.
        let normalize = |name: &str| name.to_lowercase().replace(['-', '.'], "_");
        let entry = self.topics.iter().find(|(key, _)| normalize(key) == normalize(name));
        entry.map_or(name, |(_, topic)| topic)
    }

    fn build_config(&self) -> anyhow::Result<BrokerConfig> {
        const FORMS: &str = "nats://HOST:PORT, kafka://HOST:PORT or a webhook's https:// URL";
        let url =
            self.url.as_ref().with_context(|| format!("APP_BROKER__URL is required: {FORMS}"))?;
        self.validate_common_settings()?;
        let (scheme, rest) = url.expose().split_once("://").unwrap_or_default();
        Ok(match scheme.to_lowercase().as_str() {
            "http" | "https" if !rest.is_empty() => {
                BrokerConfig::Webhook(webhook::Webhook::new(url, self)?.into())
            }
            #[cfg(feature = "nats")]
            "nats" | "tls" => BrokerConfig::Nats(super::nats::Config::new(url, self)?.into()),
            #[cfg(feature = "kafka")]
            "kafka" => BrokerConfig::Kafka(super::kafka::Config::new(rest, self)?.into()),
            feature if ["nats", "kafka"].contains(&feature) => {
                bail!("APP_BROKER__URL needs a build with the Cargo feature `{feature}`")
            }
            _ => bail!("APP_BROKER__URL must be {FORMS}"),
        })
    }

    fn validate_common_settings(&self) -> anyhow::Result<()> {
        validate_name("APP_BROKER__TOPIC", &self.topic)?;
        validate_name("APP_BROKER__CONSUME_TOPIC", &self.consume_topic)?;
        validate_name("APP_BROKER__GROUP", &self.group)?;
        if let Some(stream) = &self.stream {
            validate_name("APP_BROKER__STREAM", stream)?;
        }
        for (name, topic) in &self.topics {
            validate_name(&format!("APP_BROKER__TOPICS__{}", name.to_uppercase()), topic)?;
        }
        ensure!(
            (Duration::from_millis(100)..=Duration::from_mins(5)).contains(&self.timeout),
            "APP_BROKER__TIMEOUT must be between 100ms and 5m, got {:?}",
            self.timeout
        );
        ensure!(
            self.cert_path.is_some() == self.key_path.is_some(),
            "APP_BROKER__CERT_PATH and APP_BROKER__KEY_PATH must be set together"
        );
        for (setting, path) in
            [("CA", &self.ca_path), ("CERT", &self.cert_path), ("KEY", &self.key_path)]
        {
            let opened = path.as_ref().map(std::fs::File::open).transpose();
            opened.with_context(|| format!("APP_BROKER__{setting}_PATH cannot be read"))?;
        }
        Ok(())
    }
}

/// Accepts what is valid both as a Kafka topic and as part of a NATS subject.
pub fn validate_name(parameter: &str, value: &str) -> anyhow::Result<()> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    ensure!(
        value.split('.').all(|word| !word.is_empty() && word.chars().all(is_allowed)),
        "{parameter} must be words of letters, digits, `-` and `_`, joined by `.`, got {value:?}"
    );
    Ok(())
}
