//! Tests everything outside the process, so that a wrong password stops a pipeline, not a rollout.

use anyhow::{Context, ensure};
use sqlx::PgPool;

use crate::broker::Finding;
use crate::config::Settings;
use crate::http::auth::Verifier;
use crate::{app, db, outbox};

/// With `before_migration`, a consumed topic may be missing: two services that consume each other's
/// events could otherwise never be deployed.
pub async fn run(settings: &Settings, before_migration: bool) -> anyhow::Result<Vec<String>> {
    let (database, broker, keys) =
        tokio::join!(check_database(settings), check_broker(settings), check_keys(settings));
    let mut lines = Vec::new();
    for (part, result) in [("database", database), ("broker", broker), ("keys", keys)] {
        for finding in result.unwrap_or_else(|error| vec![Finding::Failure(format!("{error:#}"))]) {
            lines.push(match finding {
                Finding::Ok(text) => format!("ok      {part}: {text}"),
                Finding::Warning(text) => format!("WARNING {part}: {text}"),
                Finding::MissingSource(text) if before_migration => {
                    format!("WARNING {part}: {text}")
                }
                Finding::MissingSource(text) | Finding::Failure(text) => {
                    format!("FAILED  {part}: {text}")
                }
            });
        }
    }
    let has_failed = lines.iter().any(|line| line.starts_with("FAILED"));
    ensure!(!has_failed, "the check failed\n{}", lines.join("\n"));
    Ok(lines)
}

async fn check_database(settings: &Settings) -> anyhow::Result<Vec<Finding>> {
    let database = &settings.database;
    let mut startup = db::StartupConnection::open(&database.options()?).await?;
    let version = startup.connection.server_version_num().unwrap_or_default() / 10_000;
    ensure!(version >= 14, "it is Postgres {version}, and 14 or later is needed");
    startup.verify_session(database).await?;
    let mut connection = startup.connection;
    db::configure_session(&mut connection, database.statement_timeout).await?;
    let path = if startup.is_transaction_pooled { " through a transaction pooler" } else { "" };
    let mut findings = vec![Finding::Ok(format!("Postgres {version} answers{path}"))];
    let mut can_migrate = !startup.is_transaction_pooled;
    if database.migration_url.is_some() {
        let direct = db::StartupConnection::open(&database.migration_options()?).await;
        can_migrate = !direct.context("APP_DATABASE__MIGRATION_URL")?.is_transaction_pooled;
    }
    if !can_migrate {
        let text = "migrations need a direct URL in APP_DATABASE__MIGRATION_URL".to_owned();
        let is_needed =
            database.migrate && !db::list_pending_migrations(&mut connection).await?.is_empty();
        findings.push(if is_needed { Finding::Failure(text) } else { Finding::Warning(text) });
    }
    // The query fails before the first migration.
    if let Ok(Some(description)) = outbox::describe_failure(&mut connection).await {
        findings.push(Finding::Warning(description));
    }
    Ok(findings)
}

async fn check_broker(settings: &Settings) -> anyhow::Result<Vec<Finding>> {
    // No handler runs, so the pool never connects.
    let inbox = app::inbox(&PgPool::connect_lazy_with(Default::default()));
    let incoming = inbox.list_sources(&settings.broker)?;
    // A named topic that nothing consumes must be one that the service publishes to.
    let named = settings.broker.topics.values().map(String::as_str);
    let named = named.filter(|&topic| incoming.iter().all(|source| source.topic != topic));
    let outgoing: Vec<_> = [settings.broker.topic.as_str()].into_iter().chain(named).collect();

    let broker = settings.broker.open().await?;
    let findings = broker.check(&outgoing, &incoming).await;
    broker.close().await.and(findings)
}

async fn check_keys(settings: &Settings) -> anyhow::Result<Vec<Finding>> {
    Ok(vec![Finding::Ok(match Verifier::new(&settings.auth)?.provider {
        Some(provider) => format!("the provider has {} signing keys", provider.fetch().await?),
        None => "the HMAC secret needs no provider".to_owned(),
    })])
}
