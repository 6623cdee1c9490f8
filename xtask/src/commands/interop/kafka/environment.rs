//! The database, topics and consumer group that isolate one check from the others.

use std::path::PathBuf;
use std::time::Duration;

use sqlx::PgPool;

use super::server::Kafka;
use crate::commands::interop::process::run_command;
use crate::local::{Launch, Postgres};

/// The longest wait for the service to publish or apply events.
pub const TIMEOUT: Duration = Duration::from_secs(60);
const CONSUME_PARTITION_COUNT: usize = 6;

/// What all checks share.
pub struct Servers {
    pub program: PathBuf,
    pub kafka: Kafka,
    pub postgres: Postgres,
}

pub struct Environment {
    pub launch: Launch,
    pub pool: PgPool,
    /// Has one partition, so that the producer's batches are as large as they can be.
    pub topic: String,
    pub consume_topic: String,
}

impl Servers {
    /// Creates a migrated database, the topic `name` with `topic_configs`, and `{name}-inbox`.
    pub async fn create_environment(
        &self,
        name: &str,
        topic_configs: &[&str],
    ) -> anyhow::Result<Environment> {
        let consume_topic = format!("{name}-inbox");
        self.kafka.create_topic(name, 1, topic_configs)?;
        self.kafka.create_topic(&consume_topic, CONSUME_PARTITION_COUNT, &[])?;
        let database_url = self.postgres.new_database().await?;
        let broker_url = format!("kafka://{}", self.kafka.address);
        let launch = Launch::new(&self.program, &database_url, &broker_url)
            .with("APP_BROKER__TOPIC", name)
            .with("APP_BROKER__CONSUME_TOPIC", &consume_topic)
            .with("APP_BROKER__GROUP", name)
            .with("APP_SHUTDOWN__PROPAGATION", "100ms");
        run_command(&launch, &["migrate"], 0)?;
        let pool = PgPool::connect(&database_url).await?;
        Ok(Environment { launch, pool, topic: name.into(), consume_topic })
    }
}
