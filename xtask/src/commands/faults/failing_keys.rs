//! Events that fail: outgoing ones that NATS refuses, payments for orders that do not exist, and
//! payments that fail transiently.

use std::fs;

use anyhow::{Result, ensure};
use sqlx::AssertSqlSafe;
use tempfile::NamedTempFile;
use uuid::Uuid;

use super::cluster::Cluster;
use super::workload::publish_payment;
use crate::NAME;
use crate::local::{Nats, Postgres};

const REFUSED_TYPE: &str = "refused";
/// How many keys one fault adds in each direction.
const KEYS_PER_FAULT: u16 = 20;

/// A NATS configuration file that denies publishing events of `REFUSED_TYPE`.
pub struct NatsPermissions(NamedTempFile);

impl NatsPermissions {
    pub fn deny_refused_type() -> Result<Self> {
        let file = NamedTempFile::with_prefix("nats-permissions-")?;
        let permissions = format!(r#"{{publish: {{deny: ["{NAME}.{REFUSED_TYPE}"]}}}}"#);
        let user = format!("{{user: anonymous, password: unused, permissions: {permissions}}}");
        fs::write(&file, format!("authorization {{users: [{user}]}}\nno_auth_user: anonymous\n"))?;
        Ok(Self(file))
    }

    /// NATS resolves the path from its own configuration's directory, a sibling of this file.
    pub fn get_include_directive(&self) -> String {
        format!("include \"../{}\"\n", self.0.path().file_name().unwrap_or_default().display())
    }

    /// Takes effect when NATS next starts.
    pub fn allow_all_types(&self) -> Result<()> {
        Ok(fs::write(&self.0, "")?)
    }
}

/// Fails if NATS stored an event of `REFUSED_TYPE`, in which case no outgoing key was failing.
pub async fn verify_refusals(nats: &Nats) -> Result<()> {
    let subject = format!("{NAME}.{REFUSED_TYPE}");
    let message = nats.stream(NAME).await?.get_last_raw_message_by_subject(&subject).await;
    ensure!(message.is_err(), "NATS did not enforce the permission that denies {subject}");
    Ok(())
}

/// `seed` selects the payments that fail.
pub async fn install_transient_failures(postgres: &Postgres, seed: u64) -> Result<()> {
    let sql =
        include_str!("transient_failures.sql").replace(":seed", &seed.cast_signed().to_string());
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut postgres.connect().await?).await?;
    Ok(())
}

/// Adds `KEYS_PER_FAULT` failing keys in each direction, with names derived from `batch_id`.
pub async fn add_failing_keys(cluster: &Cluster, batch_id: u64) -> Result<()> {
    let mut connection = cluster.postgres.connect().await?;
    let jetstream = cluster.nats.jetstream().await?;
    for key_index in 0..KEYS_PER_FAULT {
        let key = Uuid::from_u64_pair(batch_id, key_index.into());
        // NATS would accept the later events, so only the relay keeps them behind the refused one.
        let event_types: &[&str] = match key_index % 2 {
            0 => &[REFUSED_TYPE],
            _ => &["accepted", REFUSED_TYPE, "accepted", "accepted"],
        };
        for event_type in event_types {
            let insert = sqlx::query("INSERT INTO outbox (key, type, data) VALUES ($1, $2, '{}')");
            insert.bind(key.to_string()).bind(event_type).execute(&mut connection).await?;
        }
        // No order has `key` as its id.
        for payment_index in 0..2 {
            publish_payment(&jetstream, key, payment_index).await;
        }
    }
    Ok(())
}
