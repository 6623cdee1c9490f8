//! Finding the programs that development needs, and installing those that are missing.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, bail, ensure};

use crate::cargo::{run, target_dir};

pub struct Program {
    pub name: &'static str,
    apt: &'static str,
    brew: &'static str,
}

pub const fn program(name: &'static str, apt: &'static str, brew: &'static str) -> Program {
    Program { name, apt, brew }
}

pub const POSTGRES: Program = program("postgres", "postgresql", "postgresql@17");
pub const NATS: Program = program("nats-server", "nats-server", "nats-server");
pub const KCAT: Program = program("kcat", "kcat", "kcat");
pub const PROMETHEUS: Program = program("prometheus", "prometheus", "prometheus");
pub const PGBOUNCER: Program = program("pgbouncer", "pgbouncer", "pgbouncer");
pub const KUBECTL: Program = program("kubectl", "kubectl", "kubernetes-cli");
pub const WRK: Program = program("wrk", "wrk", "wrk");

impl Program {
    /// The real path, so that the programs installed with it can be found beside it.
    pub fn path(&self) -> anyhow::Result<PathBuf> {
        let found = find(self.name).map(fs::canonicalize);
        Ok(found.with_context(|| {
            format!("{} is missing: `cargo xtask test` installs it", self.name)
        })??)
    }

    pub fn command(&self) -> anyhow::Result<Command> {
        Ok(command(self.path()?))
    }
}

/// A command that finds the libraries of unpacked programs.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    let libraries = unpacked().join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH));
    if libraries.exists() {
        command.env("LD_LIBRARY_PATH", libraries);
    }
    command
}

fn unpacked() -> PathBuf {
    target_dir().join("tools/apt/root")
}

fn find(name: &str) -> Option<PathBuf> {
    let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    for root in ["/".into(), unpacked()] {
        folders.extend(["usr/bin", "usr/sbin"].map(|folder| root.join(folder)));
        // Debian and Homebrew keep Postgres off the PATH.
        let versions =
            fs::read_dir(root.join("usr/lib/postgresql")).into_iter().flatten().flatten();
        folders.extend(versions.map(|version| version.path().join("bin")).max());
    }
    folders.extend(
        ["/opt/homebrew", "/usr/local"].map(|brew| format!("{brew}/opt/postgresql@17/bin").into()),
    );
    folders.into_iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}

pub fn install(programs: &[Program]) -> anyhow::Result<()> {
    let missing: Vec<_> = programs.iter().filter(|program| find(program.name).is_none()).collect();
    install_packages(&missing)
}

/// What the feature `kafka` needs to compile librdkafka.
pub fn install_kafka_toolchain() -> anyhow::Result<()> {
    install(&[
        program("make", "make", "make"),
        program("g++", "g++", "gcc"),
        program("pkg-config", "pkg-config", "pkgconf"),
    ])?;
    let has_openssl = Command::new("pkg-config").args(["--exists", "openssl"]).status()?.success();
    if has_openssl {
        Ok(())
    } else {
        install_packages(&[&program("OpenSSL", "libssl-dev", "openssl@3")])
    }
}

fn install_packages(missing: &[&Program]) -> anyhow::Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.iter().map(|program| program.name).collect::<Vec<_>>().join(", ");
    let Some(manager) = ["apt-get", "brew"].into_iter().find(|name| find(name).is_some()) else {
        bail!("please install {names}: there is neither apt nor Homebrew to do it");
    };
    if std::io::stdin().is_terminal() {
        eprint!("Install {names} with {manager}? [Y/n] ");
        let answer = std::io::stdin().lines().next().context("no answer")??;
        ensure!(
            matches!(answer.trim().to_lowercase().as_str(), "" | "y" | "yes"),
            "{names} must be installed"
        );
    }
    match manager {
        "brew" => run(Command::new("brew").arg("install").args(missing.iter().map(|p| p.brew))),
        _ => apt(&missing.iter().map(|program| program.apt).collect::<Vec<_>>()),
    }
    .with_context(|| format!("installing {names}"))
}

fn apt(packages: &[&str]) -> anyhow::Result<()> {
    let update_and_install = |apt: &[&str], extra: &[&str]| {
        let apt = || {
            let mut command = Command::new(apt[0]);
            command.args(&apt[1..]).arg("-qq");
            command
        };
        run(apt().arg("update"))?;
        run(apt().args(["install", "-y", "--no-install-recommends"]).args(extra).args(packages))
    };
    let as_root = ["sudo", "env", "DEBIAN_FRONTEND=noninteractive", "apt-get"];
    if rustix::process::geteuid().is_root() {
        return update_and_install(&as_root[1..], &[]);
    }
    let try_sudo = if std::io::stdin().is_terminal() { &["true"][..] } else { &["-n", "true"] };
    if Command::new("sudo").args(try_sudo).status().is_ok_and(|status| status.success()) {
        return update_and_install(&as_root, &[]);
    }

    // With no way to be root, unpack the packages under `target/`.
    let folder = target_dir().join("tools/apt");
    fs::create_dir_all(folder.join("lists/partial"))?;
    fs::create_dir_all(folder.join("archives/partial"))?;
    let lists = format!("-oDir::State::Lists={}/lists", folder.display());
    let cache = format!("-oDir::Cache={}", folder.display());
    update_and_install(&["apt-get", &lists, &cache, "-oDebug::NoLocking=1"], &["--download-only"])?;
    for file in fs::read_dir(folder.join("archives"))? {
        let file = file?.path();
        if file.extension().is_some_and(|extension| extension == "deb") {
            run(Command::new("dpkg").arg("-x").arg(file).arg(unpacked()))?;
        }
    }
    Ok(())
}
