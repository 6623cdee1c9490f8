//! The shipped rules and dashboard, on a real Prometheus that scrapes the real binary.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tempfile::TempDir;
use xtask::NAME;
use xtask::local::{Daemon, free_port};
use xtask::programs::{self, PROMETHEUS};

use crate::harness::*;

#[test]
fn the_rules_pass_their_unit_tests() -> Result<()> {
    let folder = folder_with_rules()?;
    fs::copy(shipped("rules.test.yaml"), folder.path().join("rules.test.yaml"))?;
    let mut promtool = programs::command(PROMETHEUS.path()?.with_file_name("promtool"));
    promtool.args(["test", "rules", "rules.test.yaml"]).current_dir(&folder);
    let output = promtool.output().context("starting promtool")?;
    let text = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&text));
    Ok(())
}

#[tokio::test]
async fn every_dashboard_query_and_every_metric_in_the_rules_finds_data() -> Result<()> {
    let world = World::new().await?.with("APP_HTTP__MAX_REQUESTS", 1);
    let service = world.start().await?;
    let prometheus = Prometheus::scraping(&[service.admin]).await?;
    // Some series appear only with the first refusal, success or delivery.
    let lock = world.lock_table().await?;
    let mut held = begin(&service, &sample_request()).await?;
    world.until_count(HELD, 1).await?;
    assert_eq!(send_sample(&service).await?.status, 503);
    lock.rollback().await?;
    assert_eq!(held.response().await?.status, 201);

    let dashboard: Value = serde_json::from_slice(&fs::read(shipped("dashboard.json"))?)?;
    let mut queries = strings_under("expr", &dashboard);
    assert!(!queries.is_empty());
    for variable in strings_under("query", &dashboard["templating"]) {
        let Some(arguments) = variable.strip_prefix("label_values(") else { continue };
        let (series, label) =
            arguments.trim_end_matches(')').rsplit_once(", ").context("no label")?;
        queries.push(format!(r#"{series} and on ({label}) {{__name__="up", {label}!=""}}"#));
    }
    for rule in strings_under("expr", &rules()?) {
        let before_braces = rule.split_inclusive('{').filter_map(|part| part.strip_suffix('{'));
        queries
            .extend(before_braces.filter_map(|part| Some(part.rsplit(['(', ' ']).next()?.into())));
    }
    let values =
        [("$namespace", "test"), ("$job", NAME), ("$__range", "1h"), ("$__rate_interval", "1m")];
    for query in queries {
        let query = values.iter().fold(query, |query, (name, value)| query.replace(name, value));
        prometheus.query(&query).await?;
        // Nothing is consumed from a webhook, so these have no data here.
        let consumer_metrics = ["inbox_messages_total", "inbox_subscription_up", "inbox_lag_"];
        if !consumer_metrics.iter().any(|name| query.contains(name)) {
            until(&query, async || prometheus.query(&query).await.is_ok_and(|v| !v.is_empty()))
                .await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn prometheus_counts_each_shutdown_once_and_alerts_on_a_blown_budget() -> Result<()> {
    const RESTARTS: usize = 4;
    let world = World::new().await?.with("APP_SHUTDOWN__DRAIN", "500ms");
    let admins: [SocketAddr; RESTARTS + 3] =
        std::array::from_fn(|_| ([127, 0, 0, 1], free_port()).into());
    let prometheus = Prometheus::scraping(&admins).await?;
    let mut launches = admins.iter().map(|addr| world.launch.clone().with("APP_ADMIN__ADDR", addr));
    let mut start = async || launches.next().unwrap().start().await;
    let count = |outcome| format!(r#"job:app_shutdowns:increase15m{{outcome="{outcome}"}}"#);
    let alert = r#"ALERTS{alertname="ShutdownUngraceful", alertstate="firing"}"#;

    let mut replicas = vec![start().await?, start().await?];
    prometheus.until(&count("graceful"), 0).await?;
    for _ in 0..RESTARTS {
        replicas.push(start().await?);
        let old = replicas.remove(0);
        old.signal(Signal::TERM);
        clean_exit(&old).await?;
    }
    // Two replicas report the total, and it is not doubled.
    let total = r#"app_shutdown_duration_seconds_count{outcome="graceful"}"#;
    prometheus.until(&format!("count({total} == {RESTARTS})"), 2).await?;
    prometheus.until(&count("graceful"), RESTARTS).await?;
    assert_eq!(prometheus.query(alert).await?, [0.0; 0]);

    replicas.push(start().await?);
    let _lock = world.lock_table().await?;
    let _held = begin(&replicas[0], &sample_request()).await?;
    world.until_count(HELD, 1).await?;
    assert_eq!(replicas[0].stop().await?.code, Some(1));
    prometheus.until(alert, 1).await?;
    for (outcome, expected) in [("graceful", RESTARTS), ("ungraceful", 1), ("unreported", 0)] {
        let highest = prometheus.query(&format!("max_over_time({}[1h])", count(outcome))).await?;
        assert_eq!(highest, [expected as f64], "{outcome}");
    }
    Ok(())
}

struct Prometheus {
    /// First, so that the server stops before its folder goes.
    daemon: Daemon,
    _folder: TempDir,
    client: reqwest::Client,
    url: String,
}

impl Prometheus {
    /// With the shipped rules, and the labels that the PodMonitor gives.
    async fn scraping(admins: &[SocketAddr]) -> Result<Self> {
        let folder = folder_with_rules()?;
        let target =
            |addr| json!({"targets": [addr], "labels": {"namespace": "test", "pod": addr}});
        let targets: Vec<_> = admins.iter().map(target).collect();
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": NAME, "static_configs": targets}],
        });
        let file = |name| folder.path().join(name);
        fs::write(file("prometheus.yaml"), config.to_string())?;
        let addr = format!("127.0.0.1:{}", free_port());
        let mut command = PROMETHEUS.command()?;
        command.arg("--config.file").arg(file("prometheus.yaml"));
        command.arg("--storage.tsdb.path").arg(file("data")).args(["--web.listen-address", &addr]);
        let daemon = Daemon::start(&command, "TERM", &file("log"))?;
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        let this =
            Self { daemon, _folder: folder, client, url: format!("http://{addr}/api/v1/query") };
        this.daemon.ready(async || this.query("up").await.is_ok()).await?;
        Ok(this)
    }

    /// The value of each series.
    async fn query(&self, query: &str) -> Result<Vec<f64>> {
        let url = reqwest::Url::parse_with_params(&self.url, [("query", query)])?;
        let answer: Value = self.client.get(url).send().await?.json().await?;
        ensure!(answer["status"] == "success", "{query}: {}", answer["error"]);
        let series = answer["data"]["result"].as_array().context("no result")?;
        series
            .iter()
            .map(|each| Ok(each["value"][1].as_str().context("no value")?.parse()?))
            .collect()
    }

    async fn until(&self, query: &str, value: usize) -> Result<()> {
        let mut last = Vec::new();
        let reached = until(query, async || {
            sleep(ms(50)).await;
            last = self.query(query).await.unwrap_or_default();
            last == [value as f64]
        });
        reached.await.with_context(|| format!("it is {last:?}, not [{value}]"))
    }
}

fn shipped(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("k8s/components/monitoring").join(name)
}

/// The PrometheusRule's `spec`, which is a rule file.
fn rules() -> Result<Value> {
    Ok(serde_saphyr::from_slice::<Value>(&fs::read(shipped("rules.yaml"))?)?["spec"].take())
}

fn folder_with_rules() -> Result<TempDir> {
    let folder = TempDir::with_prefix("prometheus-")?;
    fs::write(folder.path().join("rules.yaml"), rules()?.to_string())?;
    Ok(folder)
}

/// Each string that a field named `key` holds, at any depth.
fn strings_under(key: &str, value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter().collect(),
        Value::Object(fields) => fields.values().collect(),
        _ => Vec::new(),
    };
    let own = value[key].as_str().map(String::from);
    own.into_iter()
        .chain(children.into_iter().flat_map(|child| strings_under(key, child)))
        .collect()
}
