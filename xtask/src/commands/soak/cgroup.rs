//! A memory cgroup below this process's own, on cgroup v1 or v2.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::local::Launch;

const BYTES_PER_MIB: u64 = 1024 * 1024;
/// A killed process stays in its cgroup until the kernel has freed its memory and sockets.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);
/// On v1 any limit enables the accounting of socket buffers. This one is never reached.
const SOCKET_LIMIT_BYTES: u64 = 1 << 40;

/// Dropping it removes the cgroup, so drop the process in it first.
pub struct MemoryCgroup {
    parent: PathBuf,
    directory: PathBuf,
    is_v1: bool,
    /// On v2, the sibling cgroup that this process has moved to.
    runner_directory: Option<PathBuf>,
}

impl MemoryCgroup {
    /// Creates a cgroup with a limit of `limit_mib` and no swap.
    pub fn create(limit_mib: u64) -> Result<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup")
            .context("reading /proc/self/cgroup: the soak needs Linux")?;
        let find_path = |marker| memberships.lines().find_map(|line| line.split_once(marker));
        let (parent, is_v1) = match (find_path(":memory:"), find_path("0::")) {
            (Some((_, path)), _) => (format!("/sys/fs/cgroup/memory{path}"), true),
            (None, Some((_, path))) => (format!("/sys/fs/cgroup{path}"), false),
            (None, None) => anyhow::bail!("/proc/self/cgroup lists no memory controller"),
        };
        let directory = Path::new(&parent).join(format!("soak-{}", std::process::id()));
        let mut cgroup = Self { parent: parent.into(), directory, is_v1, runner_directory: None };
        cgroup.configure(limit_mib * BYTES_PER_MIB).with_context(|| {
            format!(
                "cannot create a memory cgroup in {}. That cgroup must be writable, and on v2 hold \
                 no other process: try `systemd-run --user --scope -p Delegate=yes cargo xtask soak`",
                cgroup.parent.display()
            )
        })?;
        Ok(cgroup)
    }

    fn configure(&mut self, limit_bytes: u64) -> Result<()> {
        fs::create_dir(&self.directory)?;
        let (swap_file, swap_limit) = if self.is_v1 {
            write_value(&self.directory, "memory.limit_in_bytes", limit_bytes)?;
            write_value(&self.directory, "memory.swappiness", 0)?;
            _ = write_value(&self.directory, "memory.kmem.tcp.limit_in_bytes", SOCKET_LIMIT_BYTES);
            // This limit is for memory and swap together.
            ("memory.memsw.limit_in_bytes", limit_bytes)
        } else {
            self.enable_v2_controller()?;
            write_value(&self.directory, "memory.max", limit_bytes)?;
            ("memory.swap.max", 0)
        };
        // The file is absent if the kernel has no swap accounting.
        if self.directory.join(swap_file).exists() {
            write_value(&self.directory, swap_file, swap_limit)?;
        }
        Ok(())
    }

    /// A v2 cgroup can enable a controller for its children only while it holds no process.
    fn enable_v2_controller(&mut self) -> Result<()> {
        if self.directory.join("memory.max").exists() {
            return Ok(());
        }
        let runner = self.runner_directory.insert(self.directory.with_extension("runner"));
        fs::create_dir(&runner)?;
        write_value(runner, "cgroup.procs", std::process::id())?;
        write_value(&self.parent, "cgroup.subtree_control", "+memory")
    }

    /// Makes the process join the cgroup before `exec`, so that all of its memory is charged.
    pub fn wrap_launch(&self, mut launch: Launch) -> Launch {
        let prefix = [
            "-c".to_owned(),
            r#"echo $$ > "$0/cgroup.procs" && exec "$@""#.to_owned(),
            self.directory.display().to_string(),
            std::path::absolute(&launch.program).unwrap_or(launch.program).display().to_string(),
        ];
        launch.arguments.splice(..0, prefix);
        launch.program = "/bin/sh".into();
        launch
    }

    pub fn count_oom_kills(&self) -> Result<u64> {
        let name = if self.is_v1 { "memory.oom_control" } else { "memory.events" };
        let text = fs::read_to_string(self.directory.join(name))?;
        let count = text.lines().find_map(|line| line.strip_prefix("oom_kill "));
        Ok(count.with_context(|| format!("{name} has no `oom_kill`"))?.parse()?)
    }

    pub fn format_peaks(&self) -> String {
        let format_mib = |name| {
            let text = fs::read_to_string(self.directory.join(name)).unwrap_or_default();
            let bytes = text.trim().parse::<u64>();
            bytes.map_or("unknown".to_owned(), |bytes| format!("{} MiB", bytes / BYTES_PER_MIB))
        };
        if !self.is_v1 {
            return format!("cgroup peak: {}, socket buffers included", format_mib("memory.peak"));
        }
        format!(
            "cgroup peak: {}\nsocket buffer peak: {}, which only cgroup v2 counts against the limit",
            format_mib("memory.max_usage_in_bytes"),
            format_mib("memory.kmem.tcp.max_usage_in_bytes"),
        )
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        remove_cgroup(&self.directory);
        if let Some(runner) = &self.runner_directory {
            _ = write_value(&self.parent, "cgroup.subtree_control", "-memory");
            _ = write_value(&self.parent, "cgroup.procs", std::process::id());
            remove_cgroup(runner);
        }
    }
}

fn write_value(directory: &Path, name: &str, value: impl std::fmt::Display) -> Result<()> {
    let path = directory.join(name);
    fs::write(&path, value.to_string())
        .with_context(|| format!("writing {value} to {}", path.display()))
}

fn remove_cgroup(directory: &Path) {
    let started = Instant::now();
    while directory.exists()
        && let Err(error) = fs::remove_dir(directory)
    {
        if started.elapsed() > REMOVAL_TIMEOUT {
            eprintln!("warning: cannot remove the cgroup {}: {error}", directory.display());
            return;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}
