//! Other projects, made of exactly what `docs/adopting.md` says to take.

use std::path::{Path, PathBuf};

use anyhow::Result;
use axum::http::StatusCode;
use xtask::local::{Launch, Postgres, Receiver, Signal, WEBHOOK_SECRET, free_port};
use xtask::wire::{self, Connection};

use crate::workshop::*;

/// Builds a project of the section's files, dependencies, modules and wiring, and of `own` code.
fn adopt(workshop: &Workshop, heading: &str, own: &str) -> Result<PathBuf> {
    let parts = blocks(Path::new("docs/adopting.md"), heading)?;
    let [files, dependencies, modules, wiring] = &parts[..] else { panic!("{parts:?}") };
    assert!(wiring.lines().count() < 30);
    let project = &workshop.path("app");
    let package = "[workspace]\n[package]\nname = \"app\"\nedition = \"2024\"";
    let profile = "[profile.dev.package.\"*\"]\ndebug = false";
    write(&project.join("Cargo.toml"), &format!("{package}\n{dependencies}\n{profile}"))?;
    write(&project.join("src/lib.rs"), modules)?;
    write(&project.join("src/main.rs"), &format!("{wiring}\n{own}"))?;
    // The lock file only picks versions that are built already.
    for file in files.lines().chain(["Cargo.lock"]) {
        shell(project, &format!("mkdir -p $(dirname {file}); cp -R ../template/{file} {file}"))?;
    }
    assert_eq!(shell(project, "cargo build --quiet")?, "");
    Ok(xtask::cargo::target_dir().join("debug/app"))
}

const OWN_SERVER: &str = r#"
    use axum::{Router, extract::ConnectInfo, routing::post};
    use std::net::SocketAddr;

    async fn my_loop(token: tokio_util::sync::CancellationToken) {
        token.cancelled().await;
        println!("{}", serde_json::json!({"message": "my loop ended"}));
    }

    fn my_listeners() -> Vec<(SocketAddr, Router)> {
        let peer = async |ConnectInfo(peer): ConnectInfo<SocketAddr>, _: String| peer.to_string();
        let listener = |addr: String| (addr.parse().unwrap(), Router::new().route("/", post(peer)));
        std::env::args().skip(1).map(listener).collect()
    }
"#;

#[tokio::test]
async fn the_shutdown_alone_drains_another_projects_two_listeners() -> Result<()> {
    let workshop = Workshop::new().await?;
    let mut launch = Launch::new(adopt(&workshop, "The shutdown alone", OWN_SERVER)?, "", "");
    let tree = shell(&workshop.path("app"), "cargo tree")?;
    assert!(!tree.contains("sqlx") && !tree.contains("opentelemetry"));
    launch.arguments =
        vec![format!("127.0.0.1:{}", free_port()), format!("127.0.0.1:{}", free_port())];
    let app = launch.spawn()?;

    let (mut held, request) = (Vec::new(), wire::request("POST /", &[], "x"));
    for addr in &launch.arguments {
        let limit = std::time::Duration::from_secs(20);
        let open = async || Connection::open(addr).await.ok();
        let mut connection = xtask::wait_for("the listener", limit, open).await?;
        connection.call(&request).await?;
        connection.send(request.trim_end_matches('x')).await?;
        held.push(connection);
    }
    app.signal(Signal::TERM);
    app.line("message", "my loop ended").await?;
    tokio::time::sleep(std::time::Duration::from_millis(6500)).await;
    for mut connection in held {
        let response = connection.call("x").await?;
        assert!(response.closes());
        assert_eq!(String::from_utf8(response.body)?, connection.stream.local_addr()?.to_string());
    }
    assert_eq!(app.exit().await?.code, Some(0));
    Ok(())
}

const OWN_WRITER: &str = r#"
    #[tokio::main]
    async fn main() -> anyhow::Result<()> {
        let pool = sqlx::PgPool::connect(&std::env::var("DATABASE_URL")?).await?;
        let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/migrations"))?;
        for path in std::collections::BTreeSet::from_iter(files.flatten().map(|file| file.path())) {
            sqlx::raw_sql(sqlx::AssertSqlSafe(std::fs::read_to_string(path)?)).execute(&pool).await?;
        }
        let mut transaction = pool.begin().await?;
        app::outbox::enqueue(&mut transaction, "thing.made", "key", &42).await?;
        transaction.commit().await?;
        relay(pool, serde_json::from_str(&std::env::var("BROKER")?)?, async {}).await
    }
"#;

#[tokio::test]
async fn the_outbox_alone_delivers_another_projects_event() -> Result<()> {
    let workshop = Workshop::new().await?;
    let program = adopt(&workshop, "The outbox alone", OWN_WRITER)?;
    let postgres = Postgres::temporary(&[]).await?;
    let (sender, mut events) = tokio::sync::mpsc::unbounded_channel();
    let receiver = Receiver::start(move |event| {
        sender.send(event).unwrap();
        async { StatusCode::OK }
    });
    let broker =
        serde_json::json!({"url": receiver.await?.url(), "webhook_secret": WEBHOOK_SECRET});
    let app = Launch::new(program, &postgres.url("postgres"), "").with("BROKER", broker).spawn()?;
    assert_eq!(app.exit().await?.code, Some(0));
    assert_eq!(events.try_recv()?["data"], 42);
    Ok(())
}
