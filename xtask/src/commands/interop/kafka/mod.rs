//! Checks of the behavior that librdkafka's mock cluster does not reproduce.

mod consuming;
mod environment;
mod preflight;
mod producing;
mod server;

use std::path::Path;

use super::Report;
use crate::local::Postgres;
use crate::programs::{self, KCAT, POSTGRES};
use environment::Servers;
use server::Kafka;

pub(super) async fn run_checks(program: &Path, report: &mut Report) -> anyhow::Result<()> {
    programs::install(&[POSTGRES, KCAT])?;
    let servers = &Servers {
        program: program.into(),
        kafka: Kafka::start().await?,
        postgres: Postgres::temporary(&["fsync=off"]).await?,
    };
    report.run_check("kafka: max.message.bytes", producing::verify_size_limit(servers)).await;
    report.run_check("kafka: group.protocol", consuming::verify_consumer_protocol(servers)).await;
    report.run_check("kafka: binary mode", consuming::verify_binary_mode(servers)).await;
    report.run_check("kafka: order per subject", consuming::verify_order(servers)).await;
    report.run_check("kafka: check command", preflight::verify_check_command(servers)).await;
    Ok(())
}
