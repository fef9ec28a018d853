//! Reads YAML and JSON files as people and tools save them.
//!
//! UTF-8, and UTF-16 with a byte order mark; any line ending; several documents to a file, empty ones among
//! them; and lists, whose items come out as documents of their own. Only `true` and `false` are booleans, so a bare
//! `off` is text, and so is a number whose spelling would be lost (`010`, `1.10`). A key given twice is an error.

mod json;
#[cfg(test)]
mod tests;
mod yaml;

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

/// The deepest nesting of lists and mappings in a document.
pub const MAX_DEPTH: usize = 64;
/// The most documents and list items in a file, and the most values in one of them. A value takes many times its text's
/// room in memory, so the file's size alone is no bound.
const MAX_DOCUMENTS: usize = 1_000_000;
const MAX_VALUES: usize = 500_000;

/// One document, or one item of a list. Never null.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Document {
    /// The line that it starts on, from 1.
    pub line: usize,
    pub value: Value,
}

/// Reads all documents of a file of at most `max_bytes`. Errors name the file.
pub fn read_file(path: &Path, max_bytes: u64) -> Result<Vec<Document>> {
    let mut documents = Vec::new();
    let bytes = read_bytes(path, max_bytes)?;
    parse(&bytes, |document| documents.push(document)).with_context(|| path.display().to_string())?;
    Ok(documents)
}

/// Reads a file, or refuses it once it proves longer than `max_bytes`. Errors name the file.
pub fn read_bytes(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let unreadable = || format!("cannot read {}", path.display());
    let too_large = || format!("{} is larger than the limit of {} KiB; split it up", path.display(), max_bytes >> 10);
    let file = File::open(path).with_context(unreadable)?;
    let size = file.metadata().with_context(unreadable)?.len();
    ensure!(size <= max_bytes, too_large());
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(max_bytes + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    ensure!(bytes.len() as u64 <= max_bytes, too_large());
    Ok(bytes)
}

/// Hands over each document as soon as it is read, so some may come before an error. Errors name the line.
pub fn parse(bytes: &[u8], mut each: impl FnMut(Document)) -> Result<()> {
    let (text, encoding, broken) = encoding_rs::UTF_8.decode(bytes);
    let line_of = |at: usize| 1 + text[..at].matches('\n').count();
    if let Some(at) = text.find(char::REPLACEMENT_CHARACTER).filter(|_| broken) {
        bail!("line {}: this is not {} text; save the file as UTF-8", line_of(at), encoding.name());
    }
    // The YAML scanner takes a NUL for the end of its input, and would lose the rest in silence.
    if let Some(at) = text.find('\0') {
        bail!("line {}: there is a NUL byte; save the file as UTF-8 text", line_of(at));
    }
    let text = text.trim_start_matches('\u{feff}');
    // Files joined with `cat` keep their marks.
    let joined = text.contains("\n\u{feff}").then(|| text.replace("\n\u{feff}", "\n"));
    let text = joined.as_deref().unwrap_or(text);
    let mut output = Output { each: &mut each };
    match json::is_json(text) {
        true => json::parse(text, &mut output),
        false => yaml::parse(text, &mut output),
    }
}

/// Takes documents from either syntax. A list's items pass one by one, so a long list is never held whole.
struct Output<'a> {
    each: &'a mut dyn FnMut(Document),
}

impl Output<'_> {
    fn document(&mut self, line: usize, value: Value) {
        match value {
            Value::Null => {}
            Value::Object(mut list) if list.contains_key("items") => match list.remove("items") {
                Some(Value::Array(items)) => items.into_iter().for_each(|item| self.item(line, item, &list)),
                Some(Value::Null) | None => {}
                Some(other) => {
                    list.insert("items".into(), other);
                    (self.each)(Document { line, value: list.into() });
                }
            },
            value => (self.each)(Document { line, value }),
        }
    }

    /// `list` holds the list's other fields. The items of a `ServiceList` and the like take their `kind` from there.
    fn item(&mut self, line: usize, mut value: Value, list: &Map<String, Value>) {
        if let Some(item) = value.as_object_mut().filter(|item| !item.contains_key("kind")) {
            inherit_type(item, list);
        }
        self.document(line, value);
    }
}

fn inherit_type(item: &mut Map<String, Value>, list: &Map<String, Value>) {
    let kind = list.get("kind").and_then(Value::as_str).and_then(|kind| kind.strip_suffix("List"));
    if let Some(kind) = kind.filter(|kind| !kind.is_empty()) {
        item.insert("kind".into(), kind.into());
        if let Some(version) = list.get("apiVersion") {
            item.entry("apiVersion").or_insert_with(|| version.clone());
        }
    }
}

fn too_deep() -> String {
    format!("lists and mappings are nested deeper than the limit of {MAX_DEPTH}")
}

fn too_many_documents() -> String {
    format!("there are more documents and list items than the limit of {MAX_DOCUMENTS}; split the file up")
}

fn too_many_values() -> String {
    format!("one object has more values than the limit of {MAX_VALUES}; split it up")
}
