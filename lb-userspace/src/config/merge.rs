//! Precedence: values from every source, folded into `Settings`.

use std::{collections::BTreeMap, fmt};

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde_json::Value;

use super::{
    Settings,
    codec::quote,
    fields::{FIELDS, Field},
};

/// Where a value came from, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Default,
    Shared,
    Instance,
    Env,
    Flag,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

struct Entry {
    source: Source,
    /// False for a value translated from kube-proxy's settings, which yields to our own of the same source.
    native: bool,
    field: &'static Field,
    value: Value,
    /// The flag, the variable, or the file and field, for messages.
    origin: String,
}

/// Everything that was said, before precedence is applied.
#[derive(Default)]
pub(super) struct Layers {
    entries: Vec<Entry>,
    /// Each kind of document read so far, and where.
    pub kinds: BTreeMap<String, String>,
    /// kube-proxy's flags and fields that have no meaning here.
    pub ignored: Vec<String>,
    pub empty_files: Vec<String>,
}

impl Layers {
    pub fn push(&mut self, source: Source, field: &'static Field, value: Value, origin: String) {
        self.entries.push(Entry { source, native: true, field, value, origin });
    }

    pub fn sets(&self, field: &Field) -> bool {
        self.entries.iter().any(|entry| entry.field.name == field.name)
    }

    pub fn push_translated(&mut self, source: Source, field: &'static Field, value: Value, origin: String) {
        self.entries.push(Entry { source, native: false, field, value, origin });
    }
}

/// Settings, with what is known of how they came about.
#[derive(Clone, Debug)]
pub struct Loaded {
    pub settings: Settings,
    /// What was accepted, yet may not be what its author meant.
    pub warnings: Vec<String>,
    pub(super) empty_files: Vec<String>,
    origins: BTreeMap<&'static str, (Source, String)>,
}

/// One line of `fairlead config show`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Shown {
    pub value: Value,
    pub source: Source,
}

impl Loaded {
    /// Every field by its dotted name, in the docs' order.
    pub fn fields(&self) -> impl Iterator<Item = (&'static str, Shown)> {
        FIELDS.iter().map(|field| {
            let source = self.origins.get(field.name).map_or(Source::Default, |(source, _)| *source);
            (field.name, Shown { value: (field.get)(&self.settings), source })
        })
    }

    fn refuse(&self, name: &str, reason: &str) -> anyhow::Error {
        let origin = self.origins.get(name).map_or(name, |(_, origin)| origin);
        let value = Field::named(name).map(|field| (field.get)(&self.settings)).unwrap_or_default();
        anyhow!("{origin}: invalid value {}: {reason}", quote(&value))
    }

    /// The rules that no codec can see.
    fn check(&self) -> Result<()> {
        let Settings { node_ips, snat_ports, node_port_range: node_ports, .. } = &self.settings;
        if node_ips.len() > 2 || matches!(node_ips[..], [a, b] if a.is_ipv4() == b.is_ipv4()) {
            return Err(self.refuse("nodeIPs", "expected at most one address of each family"));
        }
        if snat_ports.len() > 4 {
            return Err(self.refuse("snatPorts", "expected at most four ranges"));
        }
        for (index, range) in snat_ports.iter().enumerate() {
            let overlaps =
                |other: &std::ops::RangeInclusive<u16>| range.start() <= other.end() && other.start() <= range.end();
            if overlaps(node_ports) {
                let (first, last) = (node_ports.start(), node_ports.end());
                return Err(self.refuse("snatPorts", &format!("expected ports outside nodePortRange, {first}-{last}")));
            }
            if snat_ports[..index].iter().any(overlaps) {
                return Err(self.refuse("snatPorts", "expected ranges that do not overlap"));
            }
        }
        if (253..=255).contains(&self.settings.bgp_table) {
            return Err(self.refuse("bgpTable", "expected a table of its own; 253 to 255 are the kernel's"));
        }
        if self.settings.dsr_port == self.settings.membership_port {
            let name = if self.origins.contains_key("dsrPort") { "dsrPort" } else { "membershipPort" };
            return Err(self.refuse(name, "expected dsrPort and membershipPort to differ"));
        }
        let (health, metrics) = (self.settings.healthz_bind_address, self.settings.metrics_bind_address);
        if health.zip(metrics).is_some_and(|(health, metrics)| health.port() == metrics.port()) {
            return Err(self.refuse("metricsBindAddress", "expected another port than that of healthzBindAddress"));
        }
        Ok(())
    }
}

pub(super) fn merge(mut layers: Layers) -> Result<Loaded> {
    let warnings = layers.empty_files.iter().map(|file| format!("{file} is empty")).collect();
    let mut loaded =
        Loaded { settings: Settings::default(), warnings, empty_files: layers.empty_files, origins: BTreeMap::new() };
    layers.entries.sort_by_key(|entry| (entry.source, entry.native));
    // Overridden values are read too: a mistake in the shared file should not hide on the nodes that override it.
    for Entry { source, field, value, origin, .. } in layers.entries {
        if let Err(reason) = (field.set)(&mut loaded.settings, &value) {
            let shown = match value.as_array().map(Vec::as_slice) {
                Some([only]) if source == Source::Flag => only,
                _ => &value,
            };
            bail!("{origin}: invalid value {}: {reason}", quote(shown));
        }
        loaded.origins.insert(field.name, (source, origin));
    }
    if loaded.settings.node_name.is_empty() {
        let host = nix::unistd::gethostname().context("cannot read the host name; pass --node-name")?;
        loaded.settings.node_name = host.to_string_lossy().trim().to_owned();
    }
    // The kubelet registers its Node in lower case.
    loaded.settings.node_name.make_ascii_lowercase();
    loaded.check()?;
    if !layers.ignored.is_empty() {
        let names = layers.ignored.join(", ");
        loaded.warnings.push(format!("these kube-proxy settings have no meaning here and are ignored: {names}"));
    }
    Ok(loaded)
}
