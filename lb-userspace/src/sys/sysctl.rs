//! Kernel settings, by their dotted names. Those under `net` belong to the calling thread's network namespace.

use std::{fmt::Display, fs, io, path::PathBuf};

fn path(name: &str) -> PathBuf {
    PathBuf::from("/proc/sys").join(name.replace('.', "/"))
}

fn named(name: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("sysctl {name}: {error}"))
}

pub fn read(name: &str) -> io::Result<String> {
    fs::read_to_string(path(name)).map(|value| value.trim().to_owned()).map_err(|error| named(name, &error))
}

pub fn write(name: &str, value: impl Display) -> io::Result<()> {
    fs::write(path(name), value.to_string()).map_err(|error| named(name, &error))
}

/// Whether the switch exists and is on.
pub fn enabled(name: &str) -> bool {
    read(name).is_ok_and(|value| value != "0")
}
