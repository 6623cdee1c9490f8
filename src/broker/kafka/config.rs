//! librdkafka's properties for the producer and the consumer.

use anyhow::{bail, ensure};
use rdkafka::ClientConfig;

use super::Kafka;
use crate::broker::Settings;

pub struct Config {
    pub(super) producer: ClientConfig,
    pub(super) consumer: ClientConfig,
    pub(super) settings: Settings,
}

impl Config {
    pub fn new(servers: &str, settings: &Settings) -> anyhow::Result<Self> {
        ensure!(
            !servers.is_empty() && !servers.contains('@'),
            "APP_BROKER__URL must read kafka://HOST:PORT,HOST:PORT; credentials go in \
             APP_BROKER__USERNAME and APP_BROKER__PASSWORD"
        );
        let mut common = ClientConfig::new();
        common
            .set("bootstrap.servers", servers.replace("kafka://", "").trim_end_matches('/'))
            .set("client.id", env!("CARGO_PKG_NAME"))
            .set("reconnect.backoff.max.ms", "5000")
            .set("socket.nagle.disable", "true")
            .set("topic.metadata.refresh.interval.ms", "30000");
        for (property, path) in [
            ("ssl.ca.location", &settings.ca_path),
            ("ssl.certificate.location", &settings.cert_path),
            ("ssl.key.location", &settings.key_path),
        ] {
            if let Some(path) = path {
                common.set("security.protocol", "ssl").set(property, path.to_string_lossy());
            }
        }
        match (&settings.username, &settings.password) {
            (Some(username), Some(password)) => {
                common.set("security.protocol", "sasl_ssl").set("sasl.mechanism", "SCRAM-SHA-512");
                common.set("sasl.username", username).set("sasl.password", password.expose());
            }
            (None, None) => {}
            _ => bail!("APP_BROKER__USERNAME and APP_BROKER__PASSWORD must be set together"),
        }

        let (mut producer, mut consumer) = (common.clone(), common);
        producer
            .set("partitioner", "murmur2_random") // As Java clients do.
            .set("linger.ms", "1")
            .set("message.timeout.ms", settings.timeout.as_millis().to_string());
        consumer
            .set("group.id", &settings.group)
            .set("auto.offset.reset", "earliest")
            .set("auto.commit.interval.ms", "1000")
            .set("statistics.interval.ms", "2000") // For the lag.
            .set("queued.max.messages.kbytes", "4096")
            .set("fetch.queue.backoff.ms", "10");
        for (name, value) in &settings.kafka {
            // librdkafka takes `sasl.mechanisms` too; one spelling must override the other.
            let property = name.replace('_', ".").replace("mechanisms", "mechanism");
            let result = ClientConfig::new().set(&property, value.expose()).create_native_config();
            // librdkafka's own error would repeat the value.
            ensure!(
                result.is_ok(),
                "APP_BROKER__KAFKA__{}: librdkafka has no property `{property}`, or not that value",
                name.replace('.', "_").to_uppercase()
            );
            producer.set(&property, value.expose());
            consumer.set(&property, value.expose());
        }
        // With the `consumer` group protocol the broker sets this, and librdkafka refuses it.
        let is_classic =
            consumer.get("group.protocol").is_none_or(|name| name.eq_ignore_ascii_case("classic"));
        if is_classic && consumer.get("session.timeout.ms").is_none() {
            consumer.set("session.timeout.ms", "10000");
        }
        // Last, because the guarantees rest on these. Idempotence refuses any `acks` but `all`.
        producer.set("enable.idempotence", "true");
        consumer.set("enable.auto.offset.store", "false").set("enable.auto.commit", "true");
        Ok(Self { producer, consumer, settings: settings.clone() })
    }

    pub fn open(self) -> anyhow::Result<Kafka> {
        Kafka::new(self)
    }
}
