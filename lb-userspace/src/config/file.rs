//! Configuration files: their kinds, and which fields each kind may hold.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::{
    Source,
    codec::quote,
    fields::{FIELDS, Field, Scope},
    kube_proxy,
    merge::Layers,
};
use crate::{
    files::documents::{self, Document},
    model::nearest,
};

pub(super) const API_VERSION: &str = "config.fairlead.dev/v1alpha1";
pub(super) const SHARED: &str = "SharedConfiguration";
pub(super) const INSTANCE: &str = "InstanceConfiguration";
const KINDS: [&str; 3] = [SHARED, INSTANCE, kube_proxy::KIND];

/// As much as a ConfigMap holds.
const MAX_BYTES: u64 = 1 << 20;

pub(super) fn read(path: &Path, instance_only: bool, layers: &mut Layers) -> Result<()> {
    let place = path.display().to_string();
    let documents = documents::read_file(path, MAX_BYTES)?;
    if documents.is_empty() {
        layers.empty_files.push(place.clone());
    }
    for Document { value, .. } in documents {
        if value["kind"] == "ConfigMap" {
            read_config_map(&value, &place, instance_only, layers)?;
        } else {
            read_document(&value, &place, instance_only, layers)?;
        }
    }
    Ok(())
}

/// Takes the configuration out of a saved ConfigMap, which may hold other files too.
fn read_config_map(config_map: &Value, place: &str, instance_only: bool, layers: &mut Layers) -> Result<()> {
    let known = layers.kinds.len();
    for (key, text) in config_map["data"].as_object().into_iter().flatten() {
        let Some(text) = text.as_str().filter(|text| KINDS.iter().any(|kind| text.contains(kind))) else { continue };
        let place = format!("{place}, data.{}", key.escape_debug());
        let mut inner = Vec::new();
        documents::parse(text.as_bytes(), |document| inner.push(document.value)).with_context(|| place.clone())?;
        for document in inner {
            read_document(&document, &place, instance_only, layers)?;
        }
    }
    ensure!(layers.kinds.len() > known, "{place}: the ConfigMap holds none of {}", KINDS.join(", "));
    Ok(())
}

fn read_document(document: &Value, place: &str, instance_only: bool, layers: &mut Layers) -> Result<()> {
    let Some(fields) = document.as_object() else {
        bail!("{place}: expected a document with apiVersion and kind, found {}", quote(document));
    };
    let Some(kind) = document["kind"].as_str().filter(|kind| KINDS.contains(kind)) else {
        let found = &document["kind"];
        let expected = format!("expected one of {}", KINDS.join(", "));
        ensure!(!found.is_null(), "{place}: kind is missing: {expected}");
        bail!("{place}: kind: invalid value {}: {expected}", quote(found));
    };
    let version = if kind == kube_proxy::KIND { kube_proxy::API_VERSION } else { API_VERSION };
    match &document["apiVersion"] {
        found if found == version => {}
        Value::Null => bail!("{place}: apiVersion is missing: expected {version}"),
        found => bail!("{place}: apiVersion: invalid value {}: expected {version}", quote(found)),
    }
    ensure!(
        !instance_only || kind == INSTANCE,
        "{place}: kind: --instance-config takes only an {INSTANCE}; pass this {kind} with --config"
    );
    if let Some(first) = layers.kinds.insert(kind.to_owned(), place.to_owned()) {
        bail!("{place}: {kind} is given twice, first in {first}; merge the two into one document");
    }
    let mut fields = fields.clone();
    fields.retain(|name, _| !["apiVersion", "kind", "metadata", "$schema"].contains(&name.as_str()));
    match kind {
        SHARED => read_section(&fields, "", Source::Shared, place, layers),
        INSTANCE => read_section(&fields, "", Source::Instance, place, layers),
        _ => kube_proxy::translate_document(&fields, place, layers),
    }
}

fn read_section(
    section: &Map<String, Value>,
    prefix: &str,
    source: Source,
    place: &str,
    layers: &mut Layers,
) -> Result<()> {
    for (key, value) in section {
        let name = format!("{prefix}{}", key.escape_debug());
        let inner = format!("{name}.");
        if let Some(field) = Field::named(&name) {
            if let Some((section, key)) = key.split_once('.') {
                bail!("{place}: {name}: write this as `{section}:` with `{key}: {}` under it", quote(value));
            }
            if !value.is_null() {
                check_scope(field, source).with_context(|| format!("{place}: {name}: {}", quote(value)))?;
                layers.push(source, field, value.clone(), format!("{place}: {name}"));
            }
        } else if let Some(member) = FIELDS.iter().find(|field| field.name.starts_with(&inner)) {
            match value {
                Value::Null => {}
                Value::Object(section) => read_section(section, &inner, source, place, layers)?,
                _ => bail!(
                    "{place}: {name}: invalid value {}: expected a section, with fields such as {}",
                    quote(value),
                    member.name
                ),
            }
        } else {
            let remedy = match nearest(&name, spellings()) {
                Some(field) => format!("did you mean {field}?"),
                None => "`fairlead config show` lists the fields".into(),
            };
            bail!("{place}: unknown field {name} (set to {}); {remedy}", quote(value));
        }
    }
    Ok(())
}

fn check_scope(field: &Field, source: Source) -> Result<()> {
    match (field.scope, source) {
        (Scope::Shared, Source::Instance) => {
            bail!("this is the same on every node, so it belongs in a {SHARED}, not an {INSTANCE}")
        }
        (Scope::Instance, Source::Shared) => {
            bail!("this is one node's own, so it belongs in an {INSTANCE}, not a {SHARED}")
        }
        _ => Ok(()),
    }
}

/// Each field by its name, its last part and its flags, and each section.
fn spellings() -> impl Iterator<Item = (&'static str, &'static str)> {
    FIELDS.iter().flat_map(|field| {
        let (section, last) = field.name.split_once('.').unwrap_or((field.name, field.name));
        let others = [field.name, last, field.flag].into_iter().chain(field.aliases.iter().copied());
        others.map(|spelling| (spelling, field.name)).chain([(section, section)])
    })
}
