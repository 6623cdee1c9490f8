//! A single-node Apache Kafka cluster on loopback, with kcat as an independent client.

use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::cargo::target_dir;
use crate::commands::interop::process::capture_stdout;
use crate::local::{Daemon, free_port};
use crate::programs::KCAT;

const VERSION: &str = "4.4.0";
/// Any 16 bytes in URL-safe base64.
const CLUSTER_ID: &str = "aW50ZXJvcC1jbHVzdGVyMQ";

pub struct Kafka {
    /// Declared first, so that the broker stops before its data directory is deleted.
    _daemon: Daemon,
    _data_directory: TempDir,
    jar_directory: PathBuf,
    pub address: String,
}

impl Kafka {
    /// Installs Kafka if it is missing, and starts one process as KRaft controller and broker.
    pub async fn start() -> anyhow::Result<Self> {
        let jar_directory = install_jars()?;
        let data_directory = TempDir::with_prefix("kafka-")?;
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        let controller_address = format!("127.0.0.1:{}", free_port());
        // `auto.create.topics.enable` keeps its default, true, so that a client which creates a
        // topic by accident is detected.
        let properties = [
            "process.roles=broker,controller",
            "node.id=1",
            &format!("listeners=PLAINTEXT://{address},CONTROLLER://{controller_address}"),
            "controller.listener.names=CONTROLLER",
            &format!("controller.quorum.bootstrap.servers={controller_address}"),
            &format!("log.dirs={}", data_directory.path().join("data").display()),
            "offsets.topic.replication.factor=1",
            "offsets.topic.num.partitions=1",
        ];
        let config_path = data_directory.path().join("server.properties");
        fs::write(&config_path, properties.join("\n"))?;

        let mut format = build_java_command(&jar_directory, "kafka.tools.StorageTool");
        format.args(["format", "--standalone", "--cluster-id", CLUSTER_ID, "--config"]);
        capture_stdout(format.arg(&config_path))?;

        let mut broker = build_java_command(&jar_directory, "kafka.Kafka");
        broker.arg(&config_path);
        let daemon = Daemon::start(&broker, "KILL", &data_directory.path().join("log"))?;
        daemon.listening(port).await?;
        Ok(Self { _daemon: daemon, _data_directory: data_directory, jar_directory, address })
    }

    /// Each of `configs` has the form `max.message.bytes=65536`.
    pub fn create_topic(
        &self,
        topic: &str,
        partition_count: usize,
        configs: &[&str],
    ) -> anyhow::Result<()> {
        let mut command =
            build_java_command(&self.jar_directory, "org.apache.kafka.tools.TopicCommand");
        command.args(["--bootstrap-server", &self.address, "--create", "--topic", topic]);
        command.args(["--partitions", &partition_count.to_string()]);
        command.args(configs.iter().flat_map(|config| ["--config", config]));
        capture_stdout(&mut command).map(drop)
    }

    /// Produces `(key, value)` records in order. All get `headers`, each of the form `name=value`.
    pub fn produce_records(
        &self,
        topic: &str,
        headers: &[&str],
        records: &[(&str, Value)],
    ) -> anyhow::Result<()> {
        let mut input = tempfile::tempfile()?;
        for (key, value) in records {
            input.write_all(format!("{key}\t{value}\n").as_bytes())?;
        }
        input.rewind()?;
        let mut kcat = self.build_kcat_command(topic)?;
        kcat.args(["-P", "-K", "\t", "-X", "enable.idempotence=true"]).stdin(input);
        kcat.args(headers.iter().flat_map(|header| ["-H", header]));
        capture_stdout(&mut kcat).map(drop)
    }

    /// Returns the JSON value of every record in `topic`.
    pub fn read_events(&self, topic: &str) -> anyhow::Result<Vec<Value>> {
        let mut kcat = self.build_kcat_command(topic)?;
        let lines = capture_stdout(kcat.args(["-C", "-o", "beginning", "-e", "-q"]))?;
        lines.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
    }

    fn build_kcat_command(&self, topic: &str) -> anyhow::Result<Command> {
        let mut kcat = KCAT.command()?;
        // An empty configuration file, instead of the user's `kcat.conf`.
        kcat.args(["-F", "/dev/null", "-b", &self.address, "-t", topic]);
        Ok(kcat)
    }
}

/// Downloads Kafka's jars with Maven on first use, and returns their directory.
fn install_jars() -> anyhow::Result<PathBuf> {
    let install_directory = target_dir().join(format!("tools/kafka-{VERSION}"));
    let jar_directory = install_directory.join("libs");
    if !jar_directory.exists() {
        println!("Installing Apache Kafka {VERSION} in {}", install_directory.display());
        fs::create_dir_all(&install_directory)?;
        fs::write(install_directory.join("pom.xml"), include_str!("pom.xml"))?;
        let mut maven = Command::new("mvn");
        maven.current_dir(&install_directory).args(["--batch-mode", "--quiet"]);
        maven.args(["dependency:copy-dependencies", &format!("-Dkafka.version={VERSION}")]);
        capture_stdout(maven.arg("-DoutputDirectory=partial"))?;
        // Renamed last, so that an interrupted download is not taken for an installation.
        fs::rename(install_directory.join("partial"), &jar_directory)?;
    }
    Ok(jar_directory)
}

fn build_java_command(jar_directory: &Path, main_class: &str) -> Command {
    let mut java = Command::new("java");
    // These processes are short-lived, so the optimizing JIT compiler costs more than it saves.
    java.args(["-Xmx512m", "-XX:TieredStopAtLevel=1", "--class-path"]);
    java.arg(jar_directory.join("*")).arg(main_class);
    java
}
