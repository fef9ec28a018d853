//! One manifest file's objects, and which files a path stands for.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustc_hash::FxHashSet;

use super::decode::{Id, Outcome, decode};
use crate::{files::documents, model::shorten, plan::Object};

/// The largest manifest file.
pub const MAX_MANIFEST_BYTES: u64 = 256 << 20;
/// The most errors, and the most warnings, that are told of one file.
const MAX_MESSAGES: usize = 100;

#[derive(Default)]
pub struct Manifest {
    /// In the file's order. Of two with one name, the later counts.
    pub objects: Vec<(Id, Object)>,
    /// The objects that are named, and could not be read.
    pub skipped: Vec<Id>,
    /// Why documents were skipped. Each names the file and the line, as do the warnings.
    pub errors: Vec<String>,
    /// What is amiss in objects that were read.
    pub warnings: Vec<String>,
}

impl Manifest {
    /// Fails only if the file's syntax does: a bad object is left out and listed in `errors`.
    pub fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let (mut manifest, mut seen) = (Self::default(), FxHashSet::default());
        let (mut empty, mut unsaid) = (true, 0);
        documents::parse(bytes, |document| {
            empty = false;
            let mut say = |said: &mut Vec<String>, mut message: String| {
                shorten(&mut message);
                match said.len() {
                    MAX_MESSAGES.. => unsaid += 1,
                    _ => said.push(format!("{}: line {}: {message}", path.display(), document.line)),
                }
            };
            match decode(&document.value) {
                Outcome::Good(id, object, warnings) => {
                    let again = (!seen.insert(id.clone())).then(|| defined_again(&id));
                    warnings.into_iter().chain(again).for_each(|warning| say(&mut manifest.warnings, warning));
                    manifest.objects.push((id, object));
                }
                Outcome::Bad(id, error) => {
                    manifest.skipped.extend(id);
                    say(&mut manifest.errors, error);
                }
                Outcome::Other => {}
            }
        })
        .with_context(|| path.display().to_string())?;
        manifest.warnings.extend(empty.then(|| format!("{} has no objects", path.display())));
        manifest
            .warnings
            .extend((unsaid > 0).then(|| format!("{}: {unsaid} more warnings are left out", path.display())));
        Ok(manifest)
    }
}

/// The warning for an object that replaces an earlier one of its name.
pub fn defined_again((kind, key): &Id) -> String {
    format!("{kind} {key} is defined more than once, and the last one counts")
}

/// A file itself, or a folder's `.yaml`, `.yml` and `.json` files in the order of their names.
///
/// Hidden files and subfolders are passed over, among them the `..data` of a mounted ConfigMap.
pub fn manifest_files(path: &Path) -> Result<Vec<PathBuf>> {
    let unreadable = || format!("cannot read {}", path.display());
    if !fs::metadata(path).with_context(unreadable)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path).with_context(unreadable)? {
        let entry = entry.with_context(unreadable)?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let wanted = !name.starts_with('.') && [".yaml", ".yml", ".json"].iter().any(|end| name.ends_with(end));
        if wanted && entry.path().is_file() {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}
