//! Runs a program to completion, and reports its output if it fails.

use std::process::Command;

use anyhow::{Context, ensure};

use crate::local::Launch;

pub struct CommandOutput {
    pub stdout: String,
    pub stderr: String,
}

/// Runs a subcommand of the service, and fails unless it exits with `expected_code`.
pub fn run_command(
    launch: &Launch,
    arguments: &[&str],
    expected_code: i32,
) -> anyhow::Result<CommandOutput> {
    let output = launch.command().args(arguments).output()?;
    let stdout = String::from_utf8_lossy_owned(output.stdout);
    let stderr = String::from_utf8_lossy_owned(output.stderr);
    ensure!(
        output.status.code() == Some(expected_code),
        "`{}` ended with {}, expected {expected_code}:\n{stdout}{stderr}",
        arguments.join(" "),
        output.status,
    );
    Ok(CommandOutput { stdout, stderr })
}

/// Runs `command` to completion. If it fails, the error includes its stdout and stderr.
pub fn capture_stdout(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let output =
        command.output().with_context(|| format!("starting `{program}`: is it on the PATH?"))?;
    let stdout = String::from_utf8_lossy_owned(output.stdout);
    let stderr = String::from_utf8_lossy_owned(output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}):\n{stdout}{stderr}", output.status);
    Ok(stdout)
}
