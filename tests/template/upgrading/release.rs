//! Builds the binary of release 0.1.0 from the repository's history.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xtask::NAME;
use xtask::cargo::{self, cargo, root, target_dir};

use crate::workshop::shell;

const COMMIT: &str = "502f27a";

/// Returns the path of the binary, which is built on first use. Hold `take_turn()` while calling.
pub fn build_released_binary() -> Result<PathBuf> {
    let directory = target_dir().join(format!("tools/{NAME}-{COMMIT}"));
    let binary = directory.join(NAME);
    if binary.exists() {
        return Ok(binary);
    }
    shell(root(), &format!("git cat-file -e '{COMMIT}^{{commit}}'")).with_context(|| {
        format!(
            "commit {COMMIT} (release 0.1.0) is missing from this repository: in a shallow clone, \
             run `git fetch --unshallow`"
        )
    })?;
    let source_directory = directory.join("source");
    fs::create_dir_all(&source_directory)?;
    shell(root(), &format!("git archive {COMMIT} | tar -xC '{}'", source_directory.display()))?;

    // The shared build directory supplies the compiled dependencies. A separate target directory
    // keeps Cargo from replacing the current binary. The profile override gives the package its own
    // artifact hashes, and so its own fingerprints, although its name and version may equal ours.
    let mut build = cargo(&format!(
        "build --quiet --locked --bin {NAME} --config profile.dev.package.{NAME}.codegen-units=254"
    ));
    build.current_dir(&source_directory);
    build.env("CARGO_BUILD_BUILD_DIR", target_dir());
    build.env("CARGO_TARGET_DIR", source_directory.join("target"));
    cargo::run(&mut build)?;
    fs::rename(source_directory.join("target/debug").join(NAME), &binary)?;
    fs::remove_dir_all(source_directory)?;
    Ok(binary)
}
