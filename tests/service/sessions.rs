//! Postgres sessions that go stale, servers that are far away or full, and what the log says.

use xtask::local::Postgres;

use crate::harness::*;

/// Ends the service's sessions, including those that were opening when this was called.
async fn end_sessions(connection: &mut sqlx::PgConnection) -> Result<()> {
    for _ in 0..2 {
        sleep(ms(300)).await;
        let terminate = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE datname = current_database() AND application_name <> ''";
        sqlx::raw_sql(terminate).execute(&mut *connection).await?;
    }
    Ok(())
}

pub async fn alter_database(world: &World, action: &str) -> Result<()> {
    let name: String = sqlx::query_scalar("SELECT current_database()").fetch_one(&world.db).await?;
    let alter = sqlx::AssertSqlSafe(format!("ALTER DATABASE {name} {action}"));
    sqlx::raw_sql(alter).execute(&mut world.postgres.connect().await?).await?;
    Ok(())
}

async fn wait_for_write(service: &Service) -> Result<()> {
    until("a 201", async || send_sample(service).await.unwrap().status == 201).await
}

async fn wait_for_error_line(service: &Service, message: &str, cause: &str) -> Result<()> {
    let matches = |line: &Value| {
        line["level"] == "ERROR"
            && line["message"] == message
            && line["error"].to_string().contains(cause)
    };
    until(cause, async || {
        assert!(matches!(send_sample(service).await.unwrap().status, 201 | 503));
        service.logs().iter().any(matches)
    })
    .await
}

/// A server that needs a password from the role `app`, and the URL for a given password.
async fn start_postgres_with_role() -> Result<(Postgres, impl Fn(&str) -> String)> {
    let postgres = Postgres::temporary(&["fsync=off"]).await?;
    let rules = "host all app all scram-sha-256\nhost all all all trust";
    std::fs::write(postgres.folder.join("data/pg_hba.conf"), rules)?;
    let setup =
        "CREATE ROLE app LOGIN PASSWORD 'first-secret'; ALTER DATABASE postgres OWNER TO app;
        SELECT pg_reload_conf()";
    sqlx::raw_sql(setup).execute(&mut postgres.connect().await?).await?;
    let url = postgres.url("postgres");
    Ok((postgres, move |password: &str| url.replace("postgres@", &format!("app:{password}@"))))
}

#[tokio::test]
async fn writes_and_the_relay_resume_after_a_read_only_period() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    alter_database(&world, "SET default_transaction_read_only = on").await?;
    end_sessions(&mut *world.db.acquire().await?).await?;
    wait_for_error_line(&service, "request", "read-only transaction").await?;
    sleep(ms(1500)).await;
    assert_eq!(send_sample(&service).await?.status, 503);

    alter_database(&world, "RESET default_transaction_read_only").await?;
    wait_for_write(&service).await?;
    world.events.at_least(1).await.map(drop)
}

#[tokio::test]
async fn new_connections_use_a_rotated_password() -> Result<()> {
    let (postgres, build_url) = start_postgres_with_role().await?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, build_url("first-secret"))?;
    let launch = Launch::new(BINARY, "", "http://127.0.0.1:1");
    let service = launch.with("DATABASE_URL_FILE", file.path().display()).start().await?;

    let mut admin = postgres.connect().await?;
    sqlx::raw_sql("ALTER ROLE app PASSWORD 'second-secret'").execute(&mut admin).await?;
    end_sessions(&mut admin).await?;
    wait_for_error_line(&service, "request", "password authentication failed").await?;
    std::fs::write(&file, format!("\u{feff}{}\r\n", build_url("second-secret")))?;
    wait_for_write(&service).await?;
    assert!(!json!(service.logs()).to_string().contains("-secret"));
    Ok(())
}

#[tokio::test]
async fn log_says_whether_postgres_is_stopped_or_out_of_connection_slots() -> Result<()> {
    const MESSAGE: &str = "no database connection is available";
    let (mut postgres, build_url) = start_postgres_with_role().await?;
    let service =
        Launch::new(BINARY, &build_url("first-secret"), "http://127.0.0.1:1").start().await?;
    let mut admin = postgres.connect().await?;
    sqlx::raw_sql("ALTER ROLE app CONNECTION LIMIT 0").execute(&mut admin).await?;
    end_sessions(&mut admin).await?;
    wait_for_error_line(&service, MESSAGE, "too many connections").await?;
    postgres.crash()?;
    wait_for_error_line(&service, MESSAGE, "Connection refused").await?;
    wait_for_error_line(&service, "request", "Connection refused").await
}

#[tokio::test]
async fn service_starts_and_serves_with_a_distant_postgres() -> Result<()> {
    let (postgres, build_url) = start_postgres_with_role().await?;
    let url = build_url("first-secret").replace("disable", "prefer");
    let launch = Launch::new(BINARY, &url, "http://127.0.0.1:1");
    assert_eq!(run(&launch, "migrate").await?.code, 0);
    let network = Proxy::start_with_delay(vec![postgres.get_addr()], ms(220)).await?;
    let url = url.replace(&postgres.get_addr().to_string(), &network.addr.to_string());
    let service = launch.with("DATABASE_URL", url).start().await?;
    assert_eq!(send_sample(&service).await?.status, 201);
    Ok(())
}

#[tokio::test]
async fn pools_together_stay_within_max_connections() -> Result<()> {
    for max_connections in [2, 5] {
        let world = World::new().await?.with("APP_DATABASE__MAX_CONNECTIONS", max_connections);
        let service = world.start().await?;
        let responses =
            futures_util::future::try_join_all((0..50).map(|_| send_sample(&service))).await?;
        assert!(responses.iter().all(|response| response.status == 201));
        world.events.at_least(50).await?;
        let ours = "pg_stat_activity WHERE datname = current_database() AND application_name <> ''";
        assert!(world.count(ours).await <= max_connections);
        service.signal(Signal::TERM);
        clean_exit(&service).await?;
    }
    Ok(())
}
