//! Code that was written for the released libraries still compiles against today's.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    paths,
    release::{self, Source},
};
use crate::{cargo::workspace, shell};

const LIBRARIES: [&str; 2] = ["lb-common", "lb-userspace"];
/// The compiler's errors for a generic item that is named without its types. It has found the item by then.
const ONLY_TYPES_UNKNOWN: [&str; 4] = ["E0282", "E0283", "E0284", "E0790"];

/// Checks the released `tests` crate, with one more target that names every released path.
pub fn check() -> Result<()> {
    let mut uses = Vec::new();
    for library in LIBRARIES {
        uses.extend(paths::uses(&describe(library)?)?);
    }

    let source = Source::unpack("client")?;
    source.edit_manifest(r#"members = ["fuzz", "lb-common", "lb-ebpf", "lb-userspace", "tests", "xtask"]"#, "")?;
    source.edit_manifest(
        r#"default-members = ["lb-common", "lb-userspace", "tests", "xtask"]"#,
        r#"members = ["tests"]"#,
    )?;
    for library in LIBRARIES {
        source.edit_manifest(&format!("path = {library:?}"), &format!("path = {:?}", workspace().join(library)))?;
    }
    fs::copy(workspace().join("Cargo.lock"), source.folder.join("Cargo.lock"))?;
    shell::run(source.cargo("check").arg("--all-targets"))
        .context("the released tests crate does not compile against today's libraries")?;

    fs::write(source.folder.join("tests/examples/paths.rs"), paths::program(&uses))?;
    let mut check = source.cargo("check");
    let output = check.args(["--example=paths", "--message-format=json"]).stderr(Stdio::null()).output()?;
    let lines = String::from_utf8_lossy(&output.stdout);
    let messages = Vec::from_iter(lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()));
    let errors = messages.iter().map(|line| &line["message"]).filter(|message| message["level"] == "error");
    let (harmless, broken): (Vec<_>, Vec<_>) =
        errors.partition(|error| ONLY_TYPES_UNKNOWN.iter().any(|code| error["code"]["code"] == *code));
    broken.iter().for_each(|error| eprint!("{}", error["rendered"].as_str().unwrap_or_default()));
    ensure!(broken.is_empty(), "{} released Rust paths are broken", broken.len());
    ensure!(output.status.success() || !harmless.is_empty(), "cargo could not check the released Rust paths");
    println!("{} released Rust paths are all there", uses.len());
    Ok(())
}

/// A released library, as rustdoc's JSON.
fn describe(library: &str) -> Result<Value> {
    let file = format!("{}.json", library.replace('-', "_"));
    let path = release::cached(&file, || {
        let source = Source::unpack("source")?;
        // That format is unstable. Only rustdoc gets the switch for it, since build scripts that saw it would run again.
        let rustdoc = source.folder.join("rustdoc");
        fs::write(
            &rustdoc,
            "#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc -Zunstable-options --output-format=json \"$@\"\n",
        )?;
        fs::set_permissions(&rustdoc, Permissions::from_mode(0o755))?;
        let mut doc = source.cargo("doc");
        doc.args(["--no-deps", "--lib"]).env("RUSTDOC", rustdoc);
        release::with_released_programs(&source, &mut doc)?;
        Ok(source.folder.join("target/doc").join(&file))
    })?;
    serde_json::from_slice(&fs::read(&path)?).with_context(|| format!("cannot read {}", path.display()))
}
