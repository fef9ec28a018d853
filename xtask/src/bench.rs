//! `cargo xtask bench`.

use std::ffi::OsString;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    cargo::{build_release, cargo, workspace},
    compat, setup, shell,
};

/// Only the benchmark's own package. With `lb-userspace` selected too, cargo would turn on the features that its unit
/// tests ask for, and compile everything above those again.
const PACKAGE: &str = "--package=lb-tests";

pub fn run(args: &[OsString]) -> Result<()> {
    setup::everything()?;
    build_release()?;
    shell::step("Building the benchmark");
    let mut build = cargo();
    build.args(["build", "--release", PACKAGE, "--bench=bench", "--message-format=json-render-diagnostics"]);
    let messages = shell::read(&mut build)?;
    let mut built = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let bench = built.find(|message| message["target"]["name"] == "bench").context("cargo built no benchmark")?;
    let program = bench["executable"].as_str().context("cargo named no benchmark")?;
    let mut args = args.to_vec();
    if let Some(at) = args.windows(2).position(|pair| pair == ["--against", "released"]) {
        args[at + 1] = compat::released_binary(compat::Profile::Release)?.into();
    }
    shell::run(shell::as_root(program)?.current_dir(workspace()).args(args))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Each crate that would be compiled, with its features.
    fn crates(selection: &[&str]) -> BTreeSet<String> {
        let mut tree = cargo();
        tree.args(["tree", "--locked", "--prefix=none", "--format={p} {f}"]).args(selection);
        shell::read(&mut tree).unwrap().lines().map(|line| line.trim_end_matches(" (*)").into()).collect()
    }

    #[test]
    fn the_benchmark_compiles_no_crate_a_second_time() {
        let (built, wanted) = (crates(&["--edges=normal,build"]), crates(&["--edges=normal,build,dev", PACKAGE]));
        assert!(wanted.iter().any(|line| line.starts_with("tokio ")), "{wanted:?}");
        assert_eq!(Vec::from_iter(wanted.difference(&built)), Vec::<&String>::new());
    }
}
