//! Installs the dependencies of the client programs under `target/tools`, and builds their commands.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::cargo::{root, target_dir};
use crate::commands::interop::process::capture_stdout;

const SOURCE_DIRECTORY: &str = "xtask/src/commands/interop/idle_clients/programs";

#[derive(Clone, Copy)]
pub enum Language {
    Go,
    Java,
    Python,
    Rust,
    TypeScript,
}

impl Language {
    /// Returns `None` for Rust, whose client runs in this process.
    pub fn build_client_command(self) -> Option<Command> {
        Some(build_command(match self {
            Self::Go => "./client",
            Self::Java => {
                "java -Xmx1g -XX:+UseSerialGC -XX:TieredStopAtLevel=1 --class-path libs/* Client.java"
            }
            Self::Python => "venv/bin/python -u client.py",
            Self::TypeScript => "node client.ts",
            Self::Rust => return None,
        }))
    }
}

pub fn install_dependencies() -> anyhow::Result<()> {
    let install_directory = get_install_directory();
    println!("Installing the client libraries in {}", install_directory.display());
    fs::create_dir_all(&install_directory)?;
    for entry in fs::read_dir(root().join(SOURCE_DIRECTORY))? {
        let entry = entry?;
        fs::copy(entry.path(), install_directory.join(entry.file_name()))?;
    }
    // Maven does not delete the jars of a version that pom.xml no longer names.
    _ = fs::remove_dir_all(install_directory.join("libs"));
    for command_line in [
        "go build -o client client.go",
        "mvn --batch-mode --quiet dependency:copy-dependencies -DoutputDirectory=libs",
        "npm install --no-audit --no-fund --ignore-scripts",
        "python3 -m venv venv",
        "venv/bin/pip install --requirement requirements.txt",
    ] {
        capture_stdout(&mut build_command(command_line))?;
    }
    Ok(())
}

fn get_install_directory() -> PathBuf {
    target_dir().join("tools/idle-clients")
}

/// `command_line` is split at spaces, and runs in the installation directory.
fn build_command(command_line: &str) -> Command {
    // `env` resolves a relative program path after the change of directory on every platform.
    let mut command = Command::new("env");
    command.args(command_line.split(' ')).current_dir(get_install_directory());
    command
}
