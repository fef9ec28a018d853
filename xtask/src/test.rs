//! `cargo xtask test`: every test binary runs, as root, and one summary follows.

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, Write},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo::{build_arm64_programs, cargo},
    setup, shell,
};

/// The one test that needs the programs as they are built for arm64.
const ARM64_TEST: &str = "old_kernel::linux_6_1_has_stack_to_spare_in_both_builds";

pub fn run(args: &[OsString]) -> Result<()> {
    run_with(args, &[])
}

/// As [`run`], with `variables` in the tests' environment.
pub fn run_with(args: &[OsString], variables: &[(String, String)]) -> Result<()> {
    setup::everything()?;
    shell::step("Building the agent and the tests");
    shell::run(cargo().args(["build", "--bins", "--tests"]))?;
    let arm64 = may_select(args, ARM64_TEST).then(build_arm64_programs).transpose()?;

    shell::step("Running the tests");
    let runner = Vec::from_iter(shell::root_prefix()?.iter().map(|word| word.to_string_lossy().into_owned()));
    let runner = format!("target.'cfg(target_os = \"linux\")'.runner = {}", serde_json::to_string(&runner)?);
    let mut command = cargo();
    command.envs(variables.iter().cloned()).envs(arm64.map(|object| ("FAIRLEAD_ARM64_OBJECT", object)));
    command.args(["test", "--no-fail-fast", "--config", &runner]).args(args).stdout(Stdio::piped());
    let mut child = command.spawn().context("cannot run cargo")?;
    let mut summary = Summary::default();
    for line in BufReader::new(child.stdout.take().expect("a pipe")).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        writeln!(io::stdout(), "{line}")?;
        summary.read(&line);
    }
    let status = child.wait()?;

    println!();
    summary.failures.iter().for_each(|name| println!("FAILED {name}"));
    println!("{} passed, {} failed", summary.passed, summary.failures.len());
    ensure!(status.success(), "the tests failed");
    ensure!(summary.passed > 0 || args.iter().any(|arg| arg == "--list" || arg == "--no-run"), "no test ran");
    Ok(())
}

/// False if `args` leave out the lab's `test`, by naming other tests or the `compat` target.
fn may_select(args: &[OsString], test: &str) -> bool {
    let words = Vec::from_iter(args.iter().map(|arg| arg.to_string_lossy()));
    let is_value = |at: usize| at > 0 && ["--test", "--package", "-p", "--skip"].contains(&&*words[at - 1]);
    if (0..words.len()).any(|at| is_value(at) && words[at] == "compat") {
        return false;
    }
    let mut filters = (0..words.len()).filter(|&at| !words[at].starts_with('-') && !is_value(at)).peekable();
    filters.peek().is_none() || filters.any(|at| test.contains(&*words[at]))
}

/// What the test binaries have reported so far.
#[derive(Default)]
struct Summary {
    passed: usize,
    failures: Vec<String>,
    in_list_of_failures: bool,
}

impl Summary {
    /// Each binary ends with the names of its failures, indented under `failures:`, and a line of totals.
    fn read(&mut self, line: &str) {
        match line.strip_prefix("    ") {
            Some(name) if self.in_list_of_failures => self.failures.push(name.into()),
            _ => self.in_list_of_failures = line == "failures:",
        }
        if let Some((before, _)) = line.strip_prefix("test result: ").and_then(|totals| totals.split_once(" passed")) {
            self.passed += before.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_is_left_out_only_when_others_are_named() {
        let selects = |line: &str| may_select(&Vec::from_iter(line.split_whitespace().map(Into::into)), "old::stack");
        assert_eq!(["", "--test lab", "--test lab -- dns stack", "-- --skip dns"].map(selects), [true; 4]);
        assert_eq!(["dns", "--test lab dns -- --nocapture", "--test compat"].map(selects), [false; 3]);
    }

    #[test]
    fn the_summary_spans_all_binaries() {
        let output = "test a ... FAILED\n\nfailures:\n\n---- a stdout ----\n    a detail\n\nfailures:\n    a\n    b::c\n\n\
                      test result: FAILED. 3 passed; 2 failed; 0 ignored\n\ntest result: ok. 14 passed; 0 failed\n";
        let mut summary = Summary::default();
        output.lines().for_each(|line| summary.read(line));
        assert_eq!((summary.passed, summary.failures), (17, vec!["a".to_string(), "b::c".to_string()]));
    }
}
