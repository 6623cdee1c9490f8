//! Builds PgBouncer from Debian 13's source package, because Debian 12 has only version 1.18.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Context;

use crate::cargo::target_dir;
use crate::commands::interop::process::capture_stdout;
use crate::programs::{self, program};

const VERSION: &str = "1.24.1";
const SOURCE_SHA256: &str = "da72a3aba13072876d055a3e58dd4aba4a5de4ed6148e73033185245598fd3e0";

/// Builds PgBouncer under `target/tools` on first use, and returns the program's path.
pub fn install_pgbouncer() -> anyhow::Result<PathBuf> {
    let build_directory = target_dir().join(format!("tools/pgbouncer-{VERSION}"));
    let program_path = build_directory.join("pgbouncer");
    if program_path.exists() {
        return Ok(program_path);
    }
    println!("Building PgBouncer {VERSION} in {}", build_directory.display());
    programs::install(&[
        program("make", "make", "make"),
        program("gcc", "gcc", "gcc"),
        program("pkg-config", "pkg-config", "pkgconf"),
        // The only program in libevent's development package.
        program("event_rpcgen.py", "libevent-dev", "libevent"),
    ])?;
    fs::create_dir_all(&build_directory)?;
    let url = format!("{}pool/main/p/pgbouncer/pgbouncer_{VERSION}.orig.tar.gz", find_mirror()?);
    let checksum = format!("SHA256:{SOURCE_SHA256}");
    for arguments in [
        &["/usr/lib/apt/apt-helper", "download-file", &url, "source.tar.gz", &checksum][..],
        &["tar", "--extract", "--strip-components=1", "--file=source.tar.gz"],
        &["sh", "configure", "--without-cares", "--without-openssl"],
        &["make", "pgbouncer"],
    ] {
        let mut command = Command::new(arguments[0]);
        capture_stdout(command.args(&arguments[1..]).current_dir(&build_directory))?;
    }
    Ok(program_path)
}

/// Returns the URL of the Debian mirror that apt is configured with. It ends with a slash.
fn find_mirror() -> anyhow::Result<String> {
    let mut apt = Command::new("apt-get");
    apt.args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]);
    let mirrors = capture_stdout(&mut apt)?;
    let mirror = mirrors.lines().next();
    Ok(mirror.context("apt lists no Debian mirror: run `apt-get update` on Debian")?.into())
}
