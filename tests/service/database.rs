//! Postgres as it is really run: migrations, outages, failovers, TLS and PgBouncer.

use std::fs;

use futures_util::future::try_join_all;
use xtask::local::{Daemon, Postgres, free_port};
use xtask::programs::PGBOUNCER;

use crate::harness::*;

#[tokio::test]
async fn replicas_that_start_together_migrate_safely_and_accept_a_newer_schema() -> Result<()> {
    let world = World::new().await?;
    let replicas = try_join_all((0..4).map(|_| world.start())).await?;
    assert_eq!(send_sample(&replicas[3]).await?.status, 201);
    let newer = "INSERT INTO _sqlx_migrations VALUES (9999, 'newer', now(), true, '', 0)";
    world.execute(newer).await?;
    assert_eq!(send_sample(&world.start().await?).await?.status, 201);
    Ok(())
}

#[tokio::test]
async fn a_migration_gives_up_its_wait_for_a_lock_and_tries_again() -> Result<()> {
    let world = World::new().await?;
    assert_eq!(run(&world.launch, "migrate").await?.code, 0);
    let mut lock = world.db.begin().await?;
    sqlx::raw_sql("LOCK _sqlx_migrations").execute(&mut *lock).await?;
    let service = world.launch.spawn()?;
    service.line("message", "a migration is waiting for a lock").await?;
    lock.commit().await?;
    service.line("message", "listening").await.map(drop)
}

#[tokio::test]
async fn migrating_can_be_left_to_the_migrate_command() -> Result<()> {
    let world = World::new().await?.with("APP_DATABASE__MIGRATE", false);
    let exit = world.launch_with("APP_DATABASE__STARTUP_TIMEOUT", "1ms").spawn()?.exit().await?;
    assert_eq!(exit.code, Some(1));
    assert_has(&exit.report["errors"], "0001_outbox.sql, 0002_inbox.sql");

    let mut service = world.launch.spawn()?;
    assert_has(&service.line("message", "waiting for migrations").await?["pending"], "0002_inbox");
    let admin = service.line("message", "starting").await?["admin_addr"].take();
    assert_eq!(get(serde_json::from_value(admin)?, "/readyz").await?.status, 503);
    assert_eq!(run(&world.launch, "migrate").await?.code, 0);
    service.listening().await?;
    assert_eq!(send_sample(&service).await?.status, 201);
    Ok(())
}

#[tokio::test]
async fn wait_for_the_migration_lock_names_its_holder_and_times_out() -> Result<()> {
    let world = World::new().await?.with("APP_DATABASE__STARTUP_TIMEOUT", "2s");
    let mut holder = world.db.acquire().await?;
    let lock = "SELECT pg_backend_pid() FROM pg_advisory_lock(hashtext('migrations'), 0)";
    let process_id: i32 = sqlx::query_scalar(lock).fetch_one(&mut *holder).await?;
    let service = world.launch.spawn()?;
    let line = service.line("message", "waiting for the migration lock").await?;
    assert_has(&line["holder"], &format!("pid {process_id} "));
    let exit = service.exit().await?;
    assert_eq!(exit.code, Some(1));
    assert_has(&exit.report["errors"], &format!("pid {process_id} "));
    Ok(())
}

#[tokio::test]
async fn start_up_gives_up_on_postgres_in_bounded_time_without_printing_the_password() -> Result<()>
{
    let launch =
        Launch::new(BINARY, "postgres://app:hunter2@127.0.0.1:1/app", "http://127.0.0.1:1");
    let service = launch.with("APP_DATABASE__STARTUP_TIMEOUT", "300ms").spawn()?;
    let exit = service.exit().await?;
    assert_eq!((exit.code, &exit.report["cause"]), (Some(1), &json!("start-up failed")));
    assert_has(&exit.report["errors"], "Postgres at 127.0.0.1:1");
    assert!(!json!(service.logs()).to_string().contains("hunter2"));
    Ok(())
}

#[tokio::test]
async fn an_outage_is_a_quick_503_and_the_service_recovers_by_itself() -> Result<()> {
    let mut postgres = Postgres::temporary(&[]).await?;
    let service =
        Launch::new(BINARY, &postgres.url("postgres"), "http://127.0.0.1:1").start().await?;
    postgres.crash()?;
    for _ in 0..2 {
        let response = tokio::time::timeout(ms(3000), send_sample(&service)).await??;
        assert_eq!((response.status, response.header("retry-after")), (503, Some("1")));
    }
    assert_eq!(get(service.admin, "/readyz").await?.status, 200);
    postgres.start().await?;
    until("a 201", async || send_sample(&service).await.unwrap().status == 201).await
}

#[tokio::test]
async fn connections_that_a_failover_left_dead_are_replaced() -> Result<()> {
    let mut world = World::new().await?.with("APP_HTTP__REQUEST_TIMEOUT", "2s");
    let network = world.proxy_database().await?;
    let service = world.start().await?;
    try_join_all((0..20).map(|_| send_sample(&service))).await?;
    network.stall();
    sleep(ms(100)).await;
    network.heal();

    until("a 201", async || send_sample(&service).await.unwrap().status == 201).await?;
    world.until_count("outbox", 0).await
}

#[tokio::test]
async fn a_statement_times_out_in_the_server() -> Result<()> {
    let world = World::new().await?.with("APP_DATABASE__STATEMENT_TIMEOUT", "500ms");
    let service = world.start().await?;
    let _lock = world.lock_table().await?;
    assert_eq!(send_sample(&service).await?.status, 503);
    assert_has(&service.line("message", "request").await?["error"], "statement timeout");
    Ok(())
}

#[tokio::test]
async fn tls_is_verified_against_a_mounted_ca() -> Result<()> {
    let (ours, other) = (Certificate::new()?, Certificate::new()?);
    let mut postgres = Postgres::temporary(&[]).await?;
    // Postgres wants a key that only its own user can read, which this file in its folder is.
    let data = postgres.folder.join("data");
    fs::rename(data.join("pg_ident.conf"), data.join("server.key"))?;
    fs::write(data.join("server.key"), fs::read(ours.path("key"))?)?;
    fs::copy(ours.path("cert"), data.join("server.crt"))?;
    fs::write(data.join("postgresql.auto.conf"), "ssl = on")?;
    postgres.crash()?;
    postgres.start().await?;

    for (ca, verdict) in [(ours, "ok      database"), (other, "FAILED  database")] {
        let mode = format!("verify-full&sslrootcert={}", ca.path("cert"));
        let url = postgres.url("postgres").replace("disable", &mode);
        let ran = run(&Launch::new(BINARY, &url, "http://127.0.0.1:1"), "check").await?;
        assert_has(ran.stderr, verdict);
    }
    Ok(())
}

#[tokio::test]
async fn it_works_through_pgbouncer_in_session_mode() -> Result<()> {
    let (world, folder, port) = (World::new().await?, tempfile::tempdir()?, free_port());
    let config = format!(
        "[databases]\n* = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\npool_mode = session\n\
         listen_addr = 127.0.0.1\nlisten_port = {port}\nauth_type = any\nunix_socket_dir =\n",
        world.postgres.port
    );
    fs::write(folder.path().join("config"), config)?;
    let mut command = Postgres::unprivileged(&PGBOUNCER.path()?);
    command.arg(folder.path().join("config"));
    let pgbouncer = Daemon::start(&command, "KILL", &folder.path().join("log"))?;
    pgbouncer.listening(port).await?;

    let direct = format!(":{}/", world.postgres.port);
    let url = world.launch.variables["DATABASE_URL"].replace(&direct, &format!(":{port}/"));
    let service = world.launch_with("DATABASE_URL", url).start().await?;
    assert_eq!(send_sample(&service).await?.status, 201);
    world.events.at_least(1).await?;
    service.signal(Signal::TERM);
    clean_exit(&service).await.map(drop)
}
