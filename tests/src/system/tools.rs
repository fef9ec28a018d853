//! Where the programs that the lab runs are found.

use std::{
    env,
    path::{Path, PathBuf},
};

/// The binary under test: `$FAIRLEAD_BIN`, else the one built with the running program.
pub fn fairlead_bin() -> PathBuf {
    if let Some(path) = env::var_os("FAIRLEAD_BIN") {
        return path.into();
    }
    let this = env::current_exe().expect("the running program has a path");
    let found = this.ancestors().skip(1).take(2).map(|dir| dir.join("fairlead")).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("no `fairlead` beside {}: run `cargo build`, or set FAIRLEAD_BIN", this.display()))
}

/// A file that `cargo xtask` builds for a test, and names in `variable`.
#[track_caller]
pub fn provided_file(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set: run this test through `cargo xtask`")).into()
}

/// The folder outside the checkout where `cargo xtask` keeps what it sets up.
pub fn cache_dir() -> PathBuf {
    let under = |name, rest| env::var_os(name).map(|dir| Path::new(&dir).join(rest));
    (env::var_os("FAIRLEAD_CACHE").map(PathBuf::from))
        .or_else(|| under("XDG_CACHE_HOME", "fairlead"))
        .or_else(|| under("HOME", ".cache/fairlead"))
        .expect("one of FAIRLEAD_CACHE, XDG_CACHE_HOME and HOME is set")
}

/// Finds a program in `$KUBEBUILDER_ASSETS`, then `$PATH`, then the cache.
#[track_caller]
pub fn tool(name: &str) -> PathBuf {
    let mut dirs: Vec<PathBuf> = env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from).into_iter().collect();
    dirs.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    dirs.push(cache_dir().join("kubernetes-1.34/bin"));
    match dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file()) {
        Some(path) => path,
        None => panic!("`{name}` is not in KUBEBUILDER_ASSETS, PATH or the cache: run `cargo xtask setup`"),
    }
}
