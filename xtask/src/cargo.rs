//! Running cargo on the workspace.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Error, Result};

use crate::{bpf, setup, shell};

/// The top of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// `cargo`, at the top of the checkout.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(workspace());
    // `cargo run` set these for xtask. Some build scripts watch them, and would run again after a plain `cargo build`.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

pub fn target_dir() -> Result<PathBuf> {
    let metadata = shell::read(cargo().args(["metadata", "--format-version=1", "--no-deps"]))?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    Ok(metadata["target_directory"].as_str().context("cargo names no target directory")?.into())
}

/// Builds the optimised `fairlead`, and returns its path.
pub fn build_release() -> Result<PathBuf> {
    setup::builder()?;
    shell::step("Building fairlead");
    shell::run(cargo().args(["build", "--release", "--bin", "fairlead"]))?;
    Ok(target_dir()?.join("release/fairlead"))
}

/// Builds the BPF object that an arm64 agent would embed, and returns its path.
pub fn build_arm64_programs() -> Result<PathBuf> {
    shell::step("Building the BPF programs for arm64");
    let folder = target_dir()?.join("ebpf-arm64");
    shell::run(bpf::cargo("build", workspace(), &folder, "aarch64").map_err(Error::msg)?.arg("--bin=lb-ebpf"))?;
    Ok(folder.join(bpf::TARGET).join("bpf/lb-ebpf"))
}
