//! One file for the warnings and errors of all replicas, interleaved with the injected faults.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};

#[derive(Clone)]
pub struct LogFile(Arc<File>);

impl LogFile {
    pub fn create(path: &Path) -> Result<Self> {
        if let Some(directory) = path.parent() {
            fs::create_dir_all(directory)?;
        }
        let file = File::create(path).with_context(|| format!("creating {}", path.display()))?;
        Ok(Self(Arc::new(file)))
    }

    /// Uses a single write, so that lines from different threads do not mix.
    pub fn write_line(&self, line: &str) {
        _ = (&*self.0).write_all(format!("{line}\n").as_bytes());
    }
}
