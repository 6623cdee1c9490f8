//! The `check` command against existing and missing topics.

use anyhow::ensure;

use super::environment::Servers;
use crate::commands::interop::process::run_command;

pub async fn verify_check_command(servers: &Servers) -> anyhow::Result<()> {
    const MISSING_TOPIC: &str = "preflight-inbxo";
    let environment = servers.create_environment("preflight", &[]).await?;
    let stdout = run_command(&environment.launch, &["check"], 0)?.stdout;
    for expected in ["replica", "retention"] {
        ensure!(stdout.contains(expected), "`check` did not print {expected:?}:\n{stdout}");
    }

    let launch = environment.launch.with("APP_BROKER__CONSUME_TOPIC", MISSING_TOPIC);
    let output = run_command(&launch, &["check"], 1)?;
    let text = output.stdout + &output.stderr;
    ensure!(text.contains(MISSING_TOPIC), "`check` did not name {MISSING_TOPIC}:\n{text}");

    // This also fails if the previous `check` made the broker create the topic.
    let stdout = run_command(&launch, &["check", "--before-migration"], 0)?.stdout;
    ensure!(
        stdout.lines().any(|line| line.contains("WARNING") && line.contains(MISSING_TOPIC)),
        "`check --before-migration` printed no WARNING line for {MISSING_TOPIC}:\n{stdout}"
    );
    Ok(())
}
