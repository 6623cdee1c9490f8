//! The rendered manifests, read with the service's own settings code.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use service::config::{Settings, Variables, near_misses};
use service::shutdown::Phase;
use xtask::NAME;
use xtask::cargo::root;
use xtask::programs::KUBECTL;

use crate::harness::*;

const PROBES: [(&str, &str); 3] =
    [("startupProbe", "/livez"), ("livenessProbe", "/livez"), ("readinessProbe", "/readyz")];

#[test]
fn the_base_and_every_overlay_agree_with_the_settings() -> Result<()> {
    let mut folders = vec![root().join("k8s/base")];
    for entry in fs::read_dir(root().join("k8s/overlays"))? {
        folders.extend(Some(entry?.path()).filter(|path| path.is_dir()));
    }
    for folder in folders {
        check(&render(&folder)?).with_context(|| format!("in {}", folder.display()))?;
    }
    Ok(())
}

#[tokio::test]
async fn the_service_answers_on_the_probe_paths() -> Result<()> {
    let world = World::new().await?;
    let service = world.start().await?;
    for (_, path) in PROBES {
        until(path, async || get(service.admin, path).await.is_ok_and(|r| r.status == 200)).await?;
    }
    Ok(())
}

#[test]
fn each_kind_of_drift_is_caught() -> Result<()> {
    let base = render(&root().join("k8s/base"))?;
    let drifted = |kind: &str, parent: &str, key: &str, value: Value| {
        let mut objects = base.clone();
        let object = objects.iter_mut().find(|object| object["kind"] == kind).unwrap();
        match object.pointer_mut(parent).unwrap() {
            Value::Array(items) => items.push(value),
            fields => fields[key] = value,
        }
        format!("{:#}", check(&objects).expect_err(&format!("{parent}/{key} went unnoticed")))
    };
    let pod = |key, value| drifted("Deployment", "/spec/template/spec", key, value);
    let container = |parent: &str, key, value| {
        drifted("Deployment", &format!("/spec/template/spec/containers/0{parent}"), key, value)
    };
    let set =
        |name: &str, value: &str| container("/env", "", json!({"name": name, "value": value}));
    let sleep = json!({"preStop": {"sleep": {"seconds": 5}}});
    let secret = json!({"name": "APP_AUTH__SECRET", "valueFrom": {}});

    assert_has(pod("terminationGracePeriodSeconds", json!(1234)), "GRACE_PERIOD");
    assert_has(container("", "lifecycle", sleep), "PRE_STOP");
    assert_has(set("APP_SHUTDOWN__PRE_STOP", "1s"), "PRE_STOP");
    assert_has(set("APP_SHUTDOWN__DRAIN", "1h"), "short");
    assert_has(set("APP_SHUTDOWN__REPORT_PATH", "/tmp/report"), "REPORT_PATH");
    assert_has(set("APP_HTTP__ADDR", "0.0.0.0:1"), "port `http`");
    assert_has(set("APP_ADMIN__ADDR", "0.0.0.0:1"), "port `admin`");
    assert_has(set("APP_ADMIN__ADDR", "127.0.0.1:9090"), "out of reach");
    assert_has(drifted("Service", "/spec/ports/0", "targetPort", json!("admin")), "Service");
    assert_has(container("/livenessProbe/httpGet", "port", json!("http")), "livenessProbe");
    assert_has(container("/readinessProbe/httpGet", "path", json!("/livez")), "readinessProbe");
    assert_has(container("/readinessProbe/httpGet", "port", json!("admin")), "readinessProbe");
    assert_has(container("/readinessProbe", "periodSeconds", json!(600)), "to notice");
    assert_has(set("APP_SHUTDOWN__PROPAGATION", "1s"), "to notice");
    assert_has(set("APP_SHUTDOWN__DRIAN", "1s"), "DRIAN");
    assert_has(set("APP_SHUTDOWN_DRAIN", "1s"), "did you mean");
    assert_has(container("/env", "", secret), "APP_AUTH__SECRET");
    Ok(())
}

#[test]
fn demo_nats_syncs_each_write() -> Result<()> {
    let objects = render(&root().join("k8s/overlays/demo"))?;
    let find_object = |kind: &str, name: &Value| {
        let found = objects.iter().find(|o| o["kind"] == kind && o["metadata"]["name"] == *name);
        found.with_context(|| format!("no {kind} named {name}"))
    };
    let pod = &find_object("Deployment", &json!("nats"))?["spec"]["template"]["spec"];
    let container = named(&pod["containers"], "nats")?;
    let config_path = get_nats_config_path(&container["args"])?;
    let (directory, file_name) = config_path.rsplit_once('/').context("a relative --config")?;
    let mount = items(&container["volumeMounts"]).find(|mount| mount["mountPath"] == directory);
    let mount = mount.with_context(|| format!("no volume is mounted at {directory}"))?;
    let volume = named(&pod["volumes"], mount["name"].as_str().unwrap_or_default())?;
    let config = &find_object("ConfigMap", &volume["configMap"]["name"])?["data"][file_name];
    assert_syncs_each_write(config.as_str().unwrap_or_default());
    Ok(())
}

#[test]
fn compose_nats_syncs_each_write() -> Result<()> {
    let compose: Value = serde_saphyr::from_slice(&fs::read(root().join("deploy/compose.yaml"))?)?;
    let nats = &compose["services"]["nats"];
    let config_path = get_nats_config_path(&nats["command"])?;
    let source = items(&nats["volumes"])
        .find_map(|volume| volume.as_str()?.strip_suffix(&format!(":{config_path}:ro")))
        .with_context(|| format!("no read-only volume is mounted at {config_path}"))?;
    assert_syncs_each_write(&fs::read_to_string(root().join("deploy").join(source))?);
    Ok(())
}

/// A plain `check` fails while another service's topic is missing, and would block the migration.
#[test]
fn migration_job_runs_check_with_before_migration() -> Result<()> {
    let path = root().join("k8s/components/migrate/job.yaml");
    let job: Value = serde_saphyr::from_slice(&fs::read(path)?)?;
    let container = named(&job["spec"]["template"]["spec"]["initContainers"], "check")?;
    assert_eq!(container["args"], json!(["check", "--before-migration"]));
    Ok(())
}

fn get_nats_config_path(arguments: &Value) -> Result<&str> {
    let path = items(arguments).skip_while(|argument| *argument != "--config").nth(1);
    path.and_then(Value::as_str).with_context(|| format!("no `--config PATH` in {arguments}"))
}

fn assert_syncs_each_write(nats_config: &str) {
    let settings = nats_config.lines().map(str::trim).filter(|line| !line.starts_with('#'));
    let mut jetstream_block =
        settings.skip_while(|line| *line != "jetstream {").take_while(|line| *line != "}");
    assert!(
        jetstream_block.any(|line| line == "sync_interval: always"),
        "the `jetstream` block lacks `sync_interval: always`:\n{nats_config}"
    );
}

fn render(folder: &Path) -> Result<Vec<Value>> {
    let output = KUBECTL.command()?.arg("kustomize").arg(folder).output()?;
    if !output.status.success() {
        let version = KUBECTL.command()?.args(["version", "--client"]).output()?.stdout;
        anyhow::bail!(
            "kubectl could not render {}: {}\nThe manifests need kubectl 1.30 or later, and Debian \
             12's is older: if so, put a newer one first on the PATH. {} is:\n{}",
            folder.display(),
            String::from_utf8_lossy(&output.stderr),
            KUBECTL.path()?.display(),
            String::from_utf8_lossy(&version),
        );
    }
    Ok(serde_saphyr::from_multiple(str::from_utf8(&output.stdout)?)?)
}

fn check(objects: &[Value]) -> Result<()> {
    let ours = |kind: &str| {
        objects.iter().find(|object| object["kind"] == kind && object["metadata"]["name"] == NAME)
    };
    let template = &ours("Deployment").context("no Deployment")?["spec"]["template"];
    let container = named(&template["spec"]["containers"], "service")?;
    let settings = settings(container, objects)?;
    check_shutdown(&template["spec"], container, &settings)?;

    // A port is given by its name or its number.
    let number = |port: &Value| match port.as_str() {
        Some(name) => named(&container["ports"], name).ok()?["containerPort"].as_u64(),
        None => port.as_u64(),
    };
    let is = |port: &Value, addr: std::net::SocketAddr| number(port) == Some(addr.port().into());
    let (http, admin) = (settings.http.addr, settings.admin.addr);
    for (name, addr) in [("http", http), ("admin", admin)] {
        ensure!(addr.ip().is_unspecified(), "{addr} is out of reach from outside the pod");
        ensure!(is(&json!(name), addr), "the port `{name}` is not that of {addr}");
    }
    for port in items(&ours("Service").context("no Service")?["spec"]["ports"]) {
        ensure!(is(&port["targetPort"], http), "the Service must lead to {http} alone: {port}");
    }
    for (probe, path) in PROBES {
        let get = &container[probe]["httpGet"];
        // GKE's load balancer follows a readiness probe only on the traffic port.
        let addr = if path == "/readyz" { http } else { admin };
        ensure!(get["path"] == path && is(&get["port"], addr), "{probe} must get {addr}{path}");
    }
    for scrape in ours("PodMonitor").iter().flat_map(|m| items(&m["spec"]["podMetricsEndpoints"])) {
        let agrees = scrape["path"] == "/metrics" && is(&scrape["port"], admin);
        ensure!(agrees, "the PodMonitor must scrape {admin}/metrics");
    }
    let unmeshed =
        &template["metadata"]["annotations"]["traffic.sidecar.istio.io/excludeInboundPorts"];
    let has_admin = |ports: &str| ports.split(',').any(|port| port.parse() == Ok(admin.port()));
    ensure!(unmeshed.as_str().is_none_or(has_admin), "Istio must leave the port of {admin} alone");
    Ok(())
}

fn check_shutdown(pod: &Value, container: &Value, settings: &Settings) -> Result<()> {
    let seconds = |value: &Value, default| Duration::from_secs(value.as_u64().unwrap_or(default));
    let shutdown = &settings.shutdown;
    let (grace, told) = (seconds(&pod["terminationGracePeriodSeconds"], 30), shutdown.grace_period);
    ensure!(
        grace == told,
        "the pod has {grace:?}, and APP_SHUTDOWN__GRACE_PERIOD is {told:?}: list k8s/base/grace \
         under `transformers`"
    );
    // The image has no shell, so `sleep` is the only hook whose length can be read.
    let (hook, told) = (&container["lifecycle"]["preStop"], shutdown.pre_stop);
    let agrees = match hook.is_null() || hook["sleep"].is_object() {
        true => told == seconds(&hook["sleep"]["seconds"], 0),
        false => !told.is_zero(),
    };
    ensure!(agrees, "preStop is {hook}, and APP_SHUTDOWN__PRE_STOP is {told:?}");
    let path = container["terminationMessagePath"].as_str().unwrap_or("/dev/termination-log");
    ensure!(shutdown.report_path == Some(path.into()), "APP_SHUTDOWN__REPORT_PATH must be {path}");

    let probe = &container["readinessProbe"];
    let failures = probe["failureThreshold"].as_u64().unwrap_or(3).try_into()?;
    let notice =
        seconds(&probe["periodSeconds"], 10) * failures + seconds(&probe["timeoutSeconds"], 1);
    let propagation = shutdown.budgets()?.of(Phase::Propagation);
    ensure!(
        notice <= propagation,
        "readiness takes {notice:?} to notice a pod that leaves, and propagation is {propagation:?}"
    );
    Ok(())
}

/// The settings as far as the manifests give them.
fn settings(container: &Value, objects: &[Value]) -> Result<Settings> {
    let mut given = serde_json::Map::new();
    for name in items(&container["envFrom"]).map(|source| &source["configMapRef"]["name"]) {
        let maps =
            objects.iter().filter(|o| o["kind"] == "ConfigMap" && o["metadata"]["name"] == *name);
        given.extend(maps.filter_map(|map| map["data"].as_object().cloned()).flatten());
    }
    for variable in items(&container["env"]) {
        given.insert(
            variable["name"].as_str().context("no name")?.into(),
            variable["value"].clone(),
        );
    }

    let known = Settings::default().variables();
    let mut variables = Variables::new();
    for (name, value) in given {
        let value = value.as_str().filter(|_| !name.ends_with("_FILE"));
        // Where only the cluster knows the value, the name can still be checked.
        if value.is_none() && name.starts_with("APP_") && name.contains("__") {
            let is_known = |(known, _): &(String, _)| {
                name.trim_end_matches("_FILE") == known || name.starts_with(&format!("{known}__"))
            };
            ensure!(known.iter().any(is_known), "{name} is not a setting");
        }
        variables.insert(name, value.unwrap_or_default().to_owned());
    }
    let ignored = near_misses(&variables);
    ensure!(ignored.is_empty(), "{}", ignored.join("\n"));
    Settings::load(None, &variables)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn named<'a>(list: &'a Value, name: &str) -> Result<&'a Value> {
    items(list).find(|item| item["name"] == name).with_context(|| format!("no `{name}` in {list}"))
}
