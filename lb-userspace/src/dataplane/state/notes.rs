//! Values kept as the targets of symlinks, since bpffs holds no plain files.

use std::{fmt::Display, fs, io, path::Path, str::FromStr};

use anyhow::{Context, Result};

use crate::dataplane::pins::write_note;

pub fn read<T: FromStr>(path: &Path) -> Result<Option<T>> {
    let text = match fs::read_link(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let value = text.to_str().and_then(|text| text.parse().ok());
    value
        .map(Some)
        .with_context(|| format!("{} holds {text:?}, which this version does not understand", path.display()))
}

pub fn write(path: &Path, value: impl Display) -> Result<()> {
    write_note(path, &value.to_string()).with_context(|| format!("cannot write {}", path.display()))
}

/// The note's value, which becomes `first` if it has none.
pub fn settle<T: FromStr + Display>(path: &Path, first: T) -> Result<T> {
    match read(path)? {
        Some(value) => Ok(value),
        None => write(path, &first).map(|()| first),
    }
}
