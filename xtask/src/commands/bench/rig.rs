//! One side of a benchmark, on a new database and an empty stream, and the load to put on it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sqlx::{AssertSqlSafe, PgPool};
use tempfile::TempDir;
use uuid::Uuid;

use crate::local::{self, Launch, Nats, Postgres, Service};
use crate::programs::WRK;
use crate::{NAME, wire};

pub const CUSTOMERS: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Ours,
    Textbook,
    Tuned,
}

pub struct Rig {
    pub postgres: Postgres,
    pub service: PathBuf,
    /// `None` with `--binary`.
    pub baseline: Option<PathBuf>,
    pub seconds: u64,
    pub backlog: usize,
    pub scale: f64,
}

pub struct Trial {
    pub launch: Launch,
    pub db: PgPool,
    pub nats: Nats,
    pub seconds: u64,
    /// One for each customer.
    pub tokens: Vec<String>,
    side: Side,
    scale: f64,
}

pub struct Answers {
    pub succeeded: f64,
    pub refused: f64,
    pub seconds: f64,
}

impl Rig {
    /// Runs no other trial's database, so that its vacuum and checkpoint fall on nobody else.
    pub async fn trial(&self, side: Side) -> Result<Trial> {
        let admin = PgPool::connect(&self.postgres.url("postgres")).await?;
        for sql in
            ["DROP DATABASE IF EXISTS bench WITH (FORCE)", "CREATE DATABASE bench", "CHECKPOINT"]
        {
            sqlx::raw_sql(sql).execute(&admin).await?;
        }
        let (url, nats) = (self.postgres.url("bench"), Nats::temporary("").await?);
        nats.stream(NAME).await?;
        let program = match side {
            Side::Ours => &self.service,
            _ => self.baseline.as_ref().context("the baseline was not built")?,
        };
        let mut launch = Launch::new(program, &url, &nats.url());
        launch.keeps_request_lines = false;
        launch.arguments.extend((side == Side::Tuned).then(|| "tuned".to_owned()));
        // Only to make the schema. It ends in order, so that it leaves no lease behind.
        launch.clone().with("APP_SHUTDOWN__PROPAGATION", "0s").start().await?.stop().await?;
        let tokens = (0..CUSTOMERS).map(|number| local::token(&number.to_string())).collect();
        let db = PgPool::connect(&url).await?;
        Ok(Trial { launch, db, nats, seconds: self.seconds, tokens, side, scale: self.scale })
    }
}

pub fn order_body(items: usize) -> String {
    let item = |n| format!(r#"{{"sku":"sku-{n}","quantity":{},"unit_price":1250}}"#, n % 3 + 1);
    let items: Vec<_> = (0..items).map(item).collect();
    format!(r#"{{"currency":"EUR","items":[{}]}}"#, items.join(","))
}

impl Trial {
    /// Multiplies `count` by `--scale`.
    pub fn scale_count(&self, count: usize) -> usize {
        (count as f64 * self.scale).ceil() as usize
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        Ok(sqlx::raw_sql(AssertSqlSafe(sql)).execute(&self.db).await.map(drop)?)
    }

    pub fn request(&self, customer: usize, target: &str, body: &str) -> String {
        let bearer = format!("Authorization: Bearer {}", self.tokens[customer]);
        let headers = [&bearer, "Content-Type: application/json", "Idempotency-Key: @"];
        wire::request(target, &headers[..if body.is_empty() { 1 } else { 3 }], body)
    }

    pub fn placements(&self, items: usize) -> Vec<String> {
        (0..CUSTOMERS)
            .map(|each| self.request(each, "POST /v1/orders", &order_body(items)))
            .collect()
    }

    /// Stores orders of three items. Returns up to 50,000 of them with their customers, shuffled.
    pub async fn seed_orders(&self, count: usize) -> Result<Vec<(Uuid, i32)>> {
        let orders = format!(
            "lpad(to_hex(n), 32, '0')::uuid, n % {CUSTOMERS}, 'EUR', 7500, now()
             FROM generate_series(1, {count}) n"
        );
        let columns = "id, customer_id, currency, total, created_at";
        self.execute(&match self.side {
            Side::Ours => format!(
                "INSERT INTO orders (items, idempotency_key, {columns})
                 SELECT '{}'::json -> 'items', n, {orders}",
                order_body(3)
            ),
            _ => format!(
                "INSERT INTO orders ({columns}) SELECT {orders};
                 INSERT INTO items SELECT id, 'sku-' || n, n, 1250 FROM orders, generate_series(1, 3) n"
            ),
        })
        .await?;
        self.execute("VACUUM ANALYZE").await?;
        self.execute("CHECKPOINT").await?;
        let some = "SELECT id, customer_id::int FROM orders ORDER BY md5(id::text) LIMIT 50000";
        Ok(sqlx::query_as(some).fetch_all(&self.db).await?)
    }

    /// `target` has `ID` in place of an order's id.
    pub fn for_each(&self, orders: &[(Uuid, i32)], target: &str) -> Vec<String> {
        let request = |(id, customer): &(Uuid, i32)| {
            self.request(*customer as usize, &target.replace("ID", &id.to_string()), "")
        };
        orders.iter().map(request).collect()
    }

    pub async fn wrk(
        &self,
        on: &Service,
        connections: usize,
        requests: &[String],
    ) -> Result<Answers> {
        let folder = TempDir::new()?;
        std::fs::write(folder.path().join("script"), include_str!("requests.lua"))?;
        std::fs::write(folder.path().join("requests"), requests.join("\0"))?;
        let mut wrk = tokio::process::Command::from(WRK.command()?);
        let arguments = format!(
            "-t1 -c{connections} -d{}s --timeout 20s -s script http://{} -- requests {}-",
            self.seconds,
            on.addr,
            Uuid::now_v7().simple()
        );
        let output = wrk.current_dir(&folder).args(arguments.split(' ')).output().await?;
        let output = String::from_utf8(output.stdout)?;
        let figures = output.lines().last().context("wrk failed")?.split('\t').map(str::parse);
        let figures: Vec<f64> = figures.collect::<Result<_, _>>()?;
        let (refused, seconds) = (figures[1], figures[2] / 1e6);
        Ok(Answers { succeeded: figures[0] - refused, refused, seconds })
    }

    /// Requests a second, none of which may fail.
    pub async fn rate(&self, on: &Service, connections: usize, requests: &[String]) -> Result<f64> {
        let answers = self.wrk(on, connections, requests).await?;
        ensure!(answers.refused == 0.0, "{} requests failed", answers.refused);
        Ok(answers.succeeded / answers.seconds)
    }

    /// Waits for an empty outbox, and returns when the oldest row was which.
    pub async fn drained(&self) -> Result<Vec<(Instant, i64)>> {
        let (mut progress, deadline) = (Vec::new(), Instant::now() + Duration::from_mins(5));
        let oldest = || sqlx::query_scalar("SELECT min(seq) FROM outbox").fetch_one(&self.db);
        while let Some(seq) = oldest().await? {
            ensure!(Instant::now() < deadline, "the outbox does not empty");
            progress.push((Instant::now(), seq));
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        Ok(progress)
    }

    /// Starts the service on a backlog. Returns it, its events a second, and its progress.
    pub async fn drain(&self, events: usize) -> Result<(Service, f64, Vec<(Instant, i64)>)> {
        self.execute(&format!(
            "INSERT INTO outbox (key, type, data)
             SELECT gen_random_uuid(), 'order.placed', '{}' FROM generate_series(1, {events})",
            order_body(5)
        ))
        .await?;
        self.execute("CHECKPOINT").await?;
        let started = Instant::now();
        let service = self.launch.start().await?;
        let progress = self.drained().await?;
        Ok((service, events as f64 / started.elapsed().as_secs_f64(), progress))
    }

    pub async fn published(&self) -> Result<f64> {
        Ok(self.nats.stream(NAME).await?.cached_info().state.messages as f64)
    }
}
