//! What the tests share: a database and a webhook receiver each, and short ways to call the service.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

pub use anyhow::Result;
use axum::http::StatusCode;
pub use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, PgPool, PgTransaction};
pub use tokio::time::sleep;
pub use xtask::local::{Launch, Proxy, Service, Signal, token};
use xtask::local::{PgBouncer, PoolMode, Postgres, Receiver};
pub use xtask::sample;
pub use xtask::wire::{self, Connection, Response};

pub const BINARY: &str = env!(concat!("CARGO_BIN_EXE_", env!("CARGO_PKG_NAME")));

pub struct World {
    /// Starts the service on `db`, with its events going to `events`.
    pub launch: Launch,
    pub db: PgPool,
    pub events: Events,
    pub receiver: SocketAddr,
    pub postgres: Arc<Postgres>,
    /// Between the service and Postgres, if `TEST_PGBOUNCER` is set. `db` is always direct.
    pgbouncer: Option<PgBouncer>,
}

impl World {
    pub async fn new() -> Result<Self> {
        Self::answering(async |_| StatusCode::NO_CONTENT).await
    }

    /// With a webhook receiver that keeps the events for which `answer` gives a 2xx.
    pub async fn answering<F: Future<Output = StatusCode> + Send>(
        answer: impl Fn(Value) -> F + Clone + Send + Sync + 'static,
    ) -> Result<Self> {
        let events = Events::default();
        let kept = events.clone();
        let receiver = Receiver::start(move |event: Value| {
            let (answer, kept) = (answer.clone(), kept.clone());
            async move {
                let status = answer(event.clone()).await;
                kept.0.lock().unwrap().extend(status.is_success().then_some(event));
                status
            }
        })
        .await?;
        let postgres = shared_postgres().await?;
        let url = postgres.new_database().await?;
        let launch =
            Launch::new(BINARY, &url, &receiver.url()).with("APP_SHUTDOWN__PROPAGATION", "100ms");
        let mut world = Self {
            launch,
            db: PgPool::connect(&url).await?,
            events,
            receiver: receiver.addr,
            postgres,
            pgbouncer: None,
        };
        if let Some(program) = std::env::var_os("TEST_PGBOUNCER") {
            world.route_through_pgbouncer(program.as_ref(), &url).await?;
        }
        Ok(world)
    }

    /// Puts the PgBouncer at `program`, version 1.24 or later, in front of `direct_url` in
    /// transaction mode, with the role defaults and the migration URL that this mode requires.
    async fn route_through_pgbouncer(&mut self, program: &Path, direct_url: &str) -> Result<()> {
        let options = self.db.connect_options();
        let database_name = options.get_database().unwrap();
        let alter_role = format!("ALTER ROLE postgres IN DATABASE {database_name}");
        self.execute(&format!(
            "{alter_role} SET statement_timeout = '30s';
             {alter_role} SET idle_in_transaction_session_timeout = '30s'"
        ))
        .await?;
        let pgbouncer =
            PgBouncer::start(program, PoolMode::Transaction, self.postgres.port, &[]).await?;
        self.launch = self
            .launch_with("DATABASE_URL", pgbouncer.rewrite_url(direct_url))
            .with("APP_DATABASE__MIGRATION_URL", direct_url);
        self.pgbouncer = Some(pgbouncer);
        Ok(())
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.launch = self.launch.with(name, value);
        self
    }

    pub fn launch_with(&self, name: &str, value: impl ToString) -> Launch {
        self.launch.clone().with(name, value)
    }

    pub async fn start(&self) -> Result<Service> {
        self.launch.start().await
    }

    /// The address in the service's `DATABASE_URL`: that of PgBouncer if there is one.
    pub fn get_database_addr(&self) -> SocketAddr {
        let port = self.pgbouncer.as_ref().map_or(self.postgres.port, |pgbouncer| pgbouncer.port);
        ([127, 0, 0, 1], port).into()
    }

    /// Puts a proxy between the service and Postgres.
    pub async fn proxy_database(&mut self) -> Result<Proxy> {
        let direct = self.get_database_addr();
        let proxy = Proxy::start(vec![direct]).await?;
        let url = self.launch.variables.get_mut("DATABASE_URL").unwrap();
        *url = url.replace(&direct.to_string(), &proxy.addr.to_string());
        Ok(proxy)
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&self.db).await?;
        Ok(())
    }

    /// Commits `count` events, whose `data` is `n` from 1, and whose key is the SQL expression `key`.
    pub async fn insert_events(&self, key: &str, count: usize) -> Result<()> {
        self.execute(&format!(
            "INSERT INTO outbox (key, type, data)
             SELECT {key}, 'test.happened', to_json(n) FROM generate_series(1, {count}) n"
        ))
        .await
    }

    /// `rows` is what follows `FROM`.
    pub async fn count(&self, rows: &str) -> i64 {
        let query = AssertSqlSafe(format!("SELECT count(*) FROM {rows}"));
        sqlx::query_scalar(query).fetch_one(&self.db).await.unwrap()
    }

    pub async fn until_count(&self, rows: &str, count: i64) -> Result<()> {
        until(&format!("{count} of {rows}"), async || self.count(rows).await == count).await
    }

    /// Holds up the sample request until the transaction ends, but not a job that only reads.
    pub async fn lock_table(&self) -> Result<PgTransaction<'static>> {
        let mut transaction = self.db.begin().await?;
        let lock = AssertSqlSafe(format!("LOCK {} IN EXCLUSIVE MODE", sample::TABLE));
        sqlx::raw_sql(lock).execute(&mut *transaction).await?;
        Ok(transaction)
    }
}

/// For `World::count`: statements that wait for a lock.
pub const BLOCKED: &str =
    "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
/// Those of them that insert, as the sample request does and a job that prunes does not.
pub const HELD: &str = "pg_stat_activity WHERE datname = current_database()
    AND wait_event_type = 'Lock' AND query ILIKE '%INSERT%'";

/// One server for the tests that run at a time. The last of them stops it.
async fn shared_postgres() -> Result<Arc<Postgres>> {
    static SHARED: tokio::sync::Mutex<Weak<Postgres>> = tokio::sync::Mutex::const_new(Weak::new());
    let mut shared = SHARED.lock().await;
    let postgres = match shared.upgrade() {
        Some(postgres) => postgres,
        None => Arc::new(Postgres::temporary(&["fsync=off", "max_connections=500"]).await?),
    };
    *shared = Arc::downgrade(&postgres);
    Ok(postgres)
}

#[derive(Clone, Default)]
pub struct Events(Arc<Mutex<Vec<Value>>>);

impl Events {
    pub fn all(&self) -> Vec<Value> {
        self.0.lock().unwrap().clone()
    }

    /// Waits until there are `count` or more.
    pub async fn at_least(&self, count: usize) -> Result<Vec<Value>> {
        until(&format!("{count} events"), async || self.0.lock().unwrap().len() >= count).await?;
        Ok(self.all())
    }
}

/// How to start a program of `examples/`, which needs no database.
pub fn example(name: &str) -> Result<Launch> {
    static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let mut built = BUILT.lock().unwrap();
    if !built.iter().any(|path| path.ends_with(name)) {
        // With our own features, so that `cargo test` has built it already.
        let features = [("nats", cfg!(feature = "nats")), ("kafka", cfg!(feature = "kafka"))];
        let features = features.map(|(name, on)| if on { name } else { "" }).join(",");
        let options = format!("--quiet --features={features}");
        built.push(xtask::cargo::build(&format!("--example {name} {options}"))?);
    }
    let program = built.iter().find(|path| path.ends_with(name)).unwrap();
    Ok(Launch::new(program, "", "").with("APP_SHUTDOWN__PROPAGATION", "100ms"))
}

/// A self-signed certificate for 127.0.0.1, as the PEM files `cert` and `key`.
pub struct Certificate(tempfile::TempDir);

impl Certificate {
    pub fn new() -> Result<Self> {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        let files = Self(tempfile::tempdir()?);
        std::fs::write(files.path("cert"), made.cert.pem())?;
        std::fs::write(files.path("key"), made.signing_key.serialize_pem())?;
        Ok(files)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }
}

/// `check`, which passes although the tests do not create the topics of named subscriptions.
pub const CHECK: &str = "check --before-migration";

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command of the binary to its end. `arguments` is split at spaces.
pub async fn run(launch: &Launch, arguments: &str) -> Result<Ran> {
    let mut command = tokio::process::Command::from(launch.command());
    let output = command.args(arguments.split_whitespace()).kill_on_drop(true).output().await?;
    Ok(Ran {
        code: output.status.code().unwrap_or(-1),
        stdout: String::from_utf8(output.stdout)?,
        stderr: String::from_utf8(output.stderr)?,
    })
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) -> Result<()> {
    xtask::wait_for(what, Duration::from_secs(40), async || holds().await.then_some(())).await
}

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub fn get_request(path: &str) -> String {
    wire::request(&format!("GET {path}"), &[], "")
}

pub async fn get(addr: SocketAddr, path: &str) -> Result<Response> {
    wire::call(addr, &get_request(path)).await
}

/// A request with the token of `subject` and a JSON body. `target` reads like `GET /path`.
pub fn request_as(subject: &str, target: &str, headers: &[&str], body: &str) -> String {
    let bearer = format!("Authorization: Bearer {}", token(subject));
    wire::request(target, &[&[&bearer, "Content-Type: application/json"], headers].concat(), body)
}

pub fn sample_request() -> String {
    wire::sample_request(&token("alice"))
}

pub async fn send_sample(service: &Service) -> Result<Response> {
    wire::call(service.addr, &sample_request()).await
}

/// Sends a request, and leaves its response to be read later.
pub async fn begin(service: &Service, request: &str) -> Result<Connection> {
    let mut connection = Connection::open(service.addr).await?;
    connection.send(request).await?;
    Ok(connection)
}

pub async fn metrics(service: &Service) -> String {
    String::from_utf8(get(service.admin, "/metrics").await.unwrap().body).unwrap()
}

/// `series` reads like `name{label="value"}`.
pub async fn metric(service: &Service, series: &str) -> Option<f64> {
    let text = metrics(service).await;
    text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

/// A phase's entry in a report.
pub fn phase<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["phases"].as_array().unwrap().iter().find(|phase| phase["phase"] == name).unwrap()
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

/// Waits for the exit, and returns its report, which must be graceful and free of errors.
pub async fn clean_exit(service: &Service) -> Result<Value> {
    let exit = service.exit().await?;
    let outcome = (exit.code, &exit.report["graceful"], &exit.report["errors"]);
    assert_eq!(outcome, (Some(0), &json!(true), &json!([])), "{}", exit.report);
    Ok(exit.report)
}
