//! `cargo xtask bench`.

use std::ffi::OsString;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    cargo::{cargo, workspace},
    compat, setup, shell,
};

pub fn run(args: &[OsString]) -> Result<()> {
    setup::everything()?;
    shell::step("Building fairlead and the benchmark");
    let mut build = cargo();
    build.args(["build", "--release", "--bin=fairlead", "--bench=bench", "--message-format=json-render-diagnostics"]);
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
