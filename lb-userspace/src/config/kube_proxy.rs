//! kube-proxy's configuration file and flags, translated into our fields.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Result, anyhow, bail};
use clap::{Arg, ArgAction, ArgMatches};
use serde_json::{Map, Value, json};

use super::{
    NodePortKeyword, Source,
    codec::{Codec, Switch, quote},
    fields::{Field, Scope},
    merge::Layers,
    node_ports::{self, Entry},
};

pub(super) const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub(super) const KIND: &str = "KubeProxyConfiguration";

const LOCALHOST_FIELD: &str = "iptables.localhostNodePorts";
const LOCALHOST_FLAG: &str = "iptables-localhost-nodeports";

/// kube-proxy's flags that take a value, but for those that are ours too.
const FLAGS: &[&str] = &[
    "bind-address",
    "config-sync-period",
    "conntrack-tcp-timeout-close-wait",
    "conntrack-tcp-timeout-established",
    "conntrack-udp-timeout",
    "conntrack-udp-timeout-stream",
    "detect-local-mode",
    "feature-gates",
    "healthz-port",
    "iptables-masquerade-bit",
    "iptables-min-sync-period",
    "ipvs-exclude-cidrs",
    "ipvs-min-sync-period",
    "ipvs-scheduler",
    "ipvs-tcp-timeout",
    "ipvs-tcpfin-timeout",
    "ipvs-udp-timeout",
    "kube-api-burst",
    "kube-api-content-type",
    "kube-api-qps",
    "log-flush-frequency",
    "metrics-port",
    "oom-score-adj",
    "pod-bridge-interface",
    "pod-interface-name-prefix",
    "proxy-mode",
    "proxy-port-range",
    "show-hidden-metrics-for-version",
    "v",
    "vmodule",
];

const SWITCHES: &[&str] = &[
    "alsologtostderr",
    "bind-address-hard-fail",
    "cleanup",
    "conntrack-tcp-be-liberal",
    "init-only",
    LOCALHOST_FLAG,
    "ipvs-strict-arp",
    "logtostderr",
    "profiling",
];

fn id(flag: &str) -> String {
    format!("kube-proxy-{flag}")
}

pub(super) fn flags() -> impl Iterator<Item = Arg> {
    let arg = |flag: &'static str| Arg::new(id(flag)).long(flag).hide(true).action(ArgAction::Append);
    let values =
        FLAGS.iter().map(move |&flag| arg(flag).allow_negative_numbers(true).short((flag == "v").then_some('v')));
    let switch = move |&flag| arg(flag).num_args(0..=1).require_equals(true).default_missing_value("true");
    values.chain(SWITCHES.iter().map(switch))
}

pub(super) fn given_flags(matches: &ArgMatches) -> Vec<(&'static str, String)> {
    let given = |&flag: &&'static str| {
        let mut values: Vec<_> = matches.get_many::<String>(&id(flag))?.cloned().collect();
        // Repeated gates add up. Of any other flag, the last counts.
        Some((flag, if flag == "feature-gates" { values.join(",") } else { values.pop()? }))
    };
    FLAGS.iter().chain(SWITCHES).filter_map(given).collect()
}

/// Call it once every other source is in `layers`.
pub(super) fn translate_flags(flags: &[(&'static str, String)], layers: &mut Layers) -> Result<()> {
    let implies_node_ports = imply_node_ports_from_flags(flags, layers)?;
    for (flag, value) in flags {
        let name = match *flag {
            "proxy-mode" | LOCALHOST_FLAG if implies_node_ports => continue,
            "feature-gates" => {
                translate_gates(value, layers)?;
                continue;
            }
            // Running on in place of exiting would be the opposite of what these ask for.
            "cleanup" if value != "false" => bail!("--cleanup: use `fairlead cleanup` to remove the datapath"),
            "init-only" if value != "false" => bail!("--init-only: Fairlead needs no init container; remove it"),
            "bind-address" => "bindAddress",
            "conntrack-tcp-timeout-established" => "conntrack.tcpEstablishedTimeout",
            "conntrack-udp-timeout-stream" => "conntrack.udpStreamTimeout",
            "v" => "logging.verbosity",
            _ => "",
        };
        match translate(name, &json!(value), "") {
            Meaning::Sets(ours, value) => {
                layers.push_translated(Source::Flag, field(ours)?, value, format!("--{flag}"))
            }
            Meaning::Default => {}
            Meaning::None => layers.ignored.push(format!("--{flag}")),
        }
    }
    Ok(())
}

pub(super) fn translate_document(document: &Map<String, Value>, place: &str, layers: &mut Layers) -> Result<()> {
    let mode = document.get("mode").and_then(Value::as_str).filter(|mode| !mode.is_empty()).unwrap_or("iptables");
    let mut leaves = Vec::new();
    flatten(document, "", &mut leaves);
    let mut take = |name| leaves.iter().position(|leaf| leaf.0 == name).map(|at| leaves.remove(at).1);
    let (listed, localhost) = (take("nodePortAddresses"), take(LOCALHOST_FIELD));
    let localhost = localhost.map_or(Ok(true), |value| switch(value, &format!("{place}: {LOCALHOST_FIELD}")))?;
    if let Some(value) = node_port_addresses(mode, listed, localhost) {
        let origin = format!("{place}: nodePortAddresses");
        layers.push_translated(Source::Shared, field("nodePortAddresses")?, value, origin);
    }
    for (name, value) in leaves {
        match translate(&name, value, mode) {
            Meaning::Sets(ours, value) => {
                let field = field(ours)?;
                let source = if field.scope == Scope::Instance { Source::Instance } else { Source::Shared };
                layers.push_translated(source, field, value, format!("{place}: {name}"));
            }
            Meaning::Default => {}
            Meaning::None => layers.ignored.push(name),
        }
    }
    Ok(())
}

fn translate_gates(gates: &str, layers: &mut Layers) -> Result<()> {
    for gate in gates.split(',').map(str::trim).filter(|gate| !gate.is_empty()) {
        let (name, value) = gate.split_once('=').unwrap_or((gate, ""));
        let origin = format!("--feature-gates {}", name.trim().escape_debug());
        match translate(&format!("featureGates.{}", name.trim()), &json!(value), "") {
            Meaning::Sets(ours, value) => layers.push_translated(Source::Flag, field(ours)?, value, origin),
            Meaning::Default => {}
            Meaning::None => layers.ignored.push(origin),
        }
    }
    Ok(())
}

/// Takes the addresses that the flags' mode answers on by default, unless some source lists addresses.
fn imply_node_ports_from_flags(flags: &[(&'static str, String)], layers: &mut Layers) -> Result<bool> {
    let given = |name| flags.iter().find(|(flag, _)| *flag == name).map(|(_, value)| value.as_str());
    let localhost = given(LOCALHOST_FLAG).map(|value| switch(&json!(value), &format!("--{LOCALHOST_FLAG}")));
    let field = field("nodePortAddresses")?;
    let mode = given("proxy-mode").or(localhost.is_some().then_some("iptables")).filter(|_| !layers.sets(field));
    let localhost = localhost.transpose()?.unwrap_or(true);
    let Some(value) = mode.and_then(|mode| node_port_addresses(mode, None, localhost)) else { return Ok(false) };
    layers.push_translated(Source::Flag, field, value, "--proxy-mode".into());
    Ok(true)
}

/// Our `nodePortAddresses` for kube-proxy's, whose default and whose loopback depend on the mode.
fn node_port_addresses(mode: &str, listed: Option<&Value>, localhost: bool) -> Option<Value> {
    let everywhere = || json!(["0.0.0.0/0", "::/0"]);
    let Some(listed) = listed else {
        return match mode {
            "iptables" if !localhost => Some(everywhere()),
            "iptables" | "ipvs" => Some(json!(["all"])),
            _ => None,
        };
    };
    // A list that cannot be read goes on as it is, to be refused with its field's name.
    let Some(mut entries) = node_ports::CODEC.read(listed).ok().filter(|_| mode == "iptables") else {
        return Some(listed.clone());
    };
    let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
    if localhost && entries.iter().any(|entry| matches!(entry, Entry::Cidr(cidr) if cidr.contains(&loopback))) {
        entries.push(Entry::Keyword(NodePortKeyword::Localhost));
    } else if !localhost && entries.contains(&Entry::Keyword(NodePortKeyword::All)) {
        return Some(everywhere());
    }
    Some(node_ports::CODEC.show(&entries))
}

fn switch(value: &Value, origin: &str) -> Result<bool> {
    Switch.read(value).map_err(|reason| anyhow!("{origin}: invalid value {}: {reason}", quote(value)))
}

fn field(name: &str) -> Result<&'static Field> {
    Field::named(name).ok_or_else(|| anyhow!("no setting is called {name}"))
}

/// The values that say something, by dotted name. kubeadm writes every field, most of them empty.
fn flatten<'a>(section: &'a Map<String, Value>, prefix: &str, leaves: &mut Vec<(String, &'a Value)>) {
    for (key, value) in section {
        let name = format!("{prefix}{}", key.escape_debug());
        match value {
            Value::Object(inner) => flatten(inner, &format!("{name}."), leaves),
            Value::Null => {}
            _ if value == "" || value == "0s" || *value == json!([]) => {}
            _ => leaves.push((name, value)),
        }
    }
}

enum Meaning {
    Sets(&'static str, Value),
    /// It asks for what we do anyway.
    Default,
    None,
}

fn translate(name: &str, value: &Value, mode: &str) -> Meaning {
    let zero = value == 0 || value == "0" || value == "0s";
    let ours = match name {
        "bindAddress" if value == "0.0.0.0" || value == "::" => return Meaning::Default,
        "conntrack.tcpEstablishedTimeout" | "conntrack.udpStreamTimeout" | "logging.verbosity" if zero => {
            return Meaning::Default;
        }
        "logging.verbosity" => {
            return match value.as_u64().or_else(|| value.as_str()?.parse().ok()) {
                Some(..4) => Meaning::Sets("log.level", json!("info")),
                Some(_) => Meaning::Sets("log.level", json!("debug")),
                None => Meaning::None,
            };
        }
        "bindAddress" => "nodeIPs",
        "clientConnection.kubeconfig" => "kubeconfig",
        "clusterCIDR" => "clusterCIDRs",
        "conntrack.maxPerCore" => "conntrack.maxPerCore",
        "conntrack.min" => "conntrack.min",
        "conntrack.tcpEstablishedTimeout" => "timeouts.tcp",
        "conntrack.udpStreamTimeout" => "timeouts.udp",
        "healthzBindAddress" => "healthzBindAddress",
        "hostnameOverride" => "nodeName",
        "logging.format" => "log.format",
        "metricsBindAddress" => "metricsBindAddress",
        "featureGates.AllowServiceExternalIPs" => "externalIPs",
        // IPVS has no such field of its own, and uses that of iptables.
        "iptables.masqueradeAll" if mode != "nftables" => "masqueradeAll",
        "nftables.masqueradeAll" if mode == "nftables" => "masqueradeAll",
        "iptables.masqueradeAll" | "nftables.masqueradeAll" if value == false => return Meaning::Default,
        _ if name.strip_suffix(".syncPeriod") == Some(mode) => "syncPeriod",
        _ => return Meaning::None,
    };
    Meaning::Sets(ours, value.clone())
}
