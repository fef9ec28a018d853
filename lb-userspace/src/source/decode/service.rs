//! A Service, with the API server's defaults.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use serde::Deserialize;

use super::fields::*;
use crate::{
    model::{Family, Protocol, intern, parse_cidr, parse_ip},
    plan::{Annotations, Notice, Service, ServicePort},
    pools::ALLOCATED_CONDITION,
};

const DEFAULT_AFFINITY: Duration = Duration::from_secs(10_800);

#[derive(Deserialize)]
#[serde(try_from = "Wire")]
pub(in crate::source) struct DecodedService(pub Arc<Service>);

#[derive(Deserialize)]
#[serde(expecting = "a Service")]
struct Wire {
    metadata: Metadata,
    spec: Spec,
    status: Option<ServiceStatus>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Spec {
    r#type: Field<Type>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Field<String>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: List<Scalar<String>>,
    #[serde(rename = "externalIPs")]
    external_ips: List<Scalar<String>>,
    ports: List<Port>,
    internal_traffic_policy: Field<IsLocal>,
    external_traffic_policy: Field<IsLocal>,
    health_check_node_port: Field<u16>,
    session_affinity: Field<IsSticky>,
    session_affinity_config: Option<AffinityConfig>,
    load_balancer_source_ranges: List<Scalar<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping with a port")]
struct Port {
    name: Field<Arc<str>>,
    protocol: Field<Protocol>,
    port: Scalar<u16>,
    node_port: Field<u16>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct ClientIp {
    timeout_seconds: Field<AffinityTimeout>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct ServiceStatus {
    load_balancer: Option<LoadBalancer>,
    conditions: List<Condition>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct LoadBalancer {
    ingress: List<Ingress>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping with an ip")]
struct Ingress {
    ip: Field<String>,
    ip_mode: Field<IsVip>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct Condition {
    r#type: Field<String>,
}

#[derive(PartialEq)]
enum Type {
    Plain,
    LoadBalancer,
    ExternalName,
}

impl FromText for Type {
    const EXPECTED: &str = "ClusterIP, NodePort, LoadBalancer or ExternalName";
    fn from_text(text: &str) -> Option<Self> {
        match text {
            "" | "ClusterIP" | "NodePort" => Some(Self::Plain),
            "LoadBalancer" => Some(Self::LoadBalancer),
            "ExternalName" => Some(Self::ExternalName),
            _ => None,
        }
    }
}

/// A field with two values, of which the first is the default.
macro_rules! either {
    ($name:ident: $default:literal => $flag:literal, $other:literal) => {
        struct $name(bool);

        impl FromText for $name {
            const EXPECTED: &str = concat!($default, " or ", $other);
            fn from_text(text: &str) -> Option<Self> {
                match text {
                    "" | $default => Some(Self($flag)),
                    $other => Some(Self(!$flag)),
                    _ => None,
                }
            }
        }
    };
}

either!(IsLocal: "Cluster" => false, "Local");
either!(IsSticky: "None" => false, "ClientIP");
either!(IsVip: "VIP" => true, "Proxy");

struct AffinityTimeout(Duration);

impl FromText for AffinityTimeout {
    const EXPECTED: &str = "a number of seconds from 1 to 86400";
    fn from_text(text: &str) -> Option<Self> {
        whole_number(text).filter(|seconds| (1..=86_400).contains(seconds)).map(Duration::from_secs).map(Self)
    }
}

impl TryFrom<Wire> for DecodedService {
    type Error = String;

    fn try_from(Wire { metadata, spec, status }: Wire) -> Result<Self, String> {
        let kind = value(spec.r#type).unwrap_or(Type::Plain);
        let first_ip = value(spec.cluster_ip).filter(|text| !text.is_empty());
        let listed_ips: Vec<_> = items(spec.cluster_ips).map(|text| text.0).collect();
        let unproxied = match first_ip.as_ref().or(listed_ips.first()) {
            _ if kind == Type::ExternalName => Some("it is an ExternalName"),
            Some(text) if text == "None" => Some("it is headless"),
            _ => None,
        };
        let proxy_name = metadata.labels.get(PROXY_NAME_LABEL).map(intern);
        if unproxied.is_some() {
            return Ok(Self(Arc::new(Service { unproxied, proxy_name, ..Service::default() })));
        }

        let mut notices = Vec::new();
        let cluster_ips = cluster_ips(first_ip, &listed_ips)?;
        if cluster_ips.is_empty() {
            let message = "it is not served: spec.clusterIP is empty, and without an API server nobody fills it in; \
                           set it to an unused address";
            notices.push(Notice { reason: "NoClusterIP", message: message.into() });
        }
        let status = status.unwrap_or_default();
        let ingress = items(status.load_balancer.and_then(|balancer| balancer.ingress));
        let vips = ingress.filter(|entry| entry.ip_mode.as_ref().is_none_or(|mode| mode.0.0));
        let vips = vips.filter_map(|entry| value(entry.ip)).filter(|text| !text.is_empty());
        let external_ips = items(spec.external_ips).map(|text| text.0);
        let ranges = items(spec.load_balancer_source_ranges).map(|text| text.0);
        let external_local = value(spec.external_traffic_policy).is_some_and(|policy| policy.0);
        let timeout = spec.session_affinity_config.and_then(|config| value(config.client_ip?.timeout_seconds));
        let created = value(metadata.creation_timestamp).and_then(|text| text.parse::<jiff::Timestamp>().ok());
        let service = Service {
            uid: value(metadata.uid).map(String::into_boxed_str),
            created: created.map(|time| time.as_second()),
            proxy_name,
            unproxied,
            cluster_ips,
            external_ips: parse_all("spec.externalIPs", external_ips, frontend_ip, UNICAST, &mut notices),
            vips: parse_all("status.loadBalancer.ingress", vips, frontend_ip, UNICAST, &mut notices),
            allocated: items(status.conditions).any(|c| value(c.r#type).is_some_and(|t| t == ALLOCATED_CONDITION)),
            ports: ports(spec.ports)?,
            internal_local: value(spec.internal_traffic_policy).is_some_and(|policy| policy.0),
            external_local,
            health_check_port: value(spec.health_check_node_port)
                .filter(|&port| port != 0 && external_local && kind == Type::LoadBalancer),
            affinity: value(spec.session_affinity)
                .filter(|sticky| sticky.0)
                .map(|_| timeout.map_or(DEFAULT_AFFINITY, |timeout| timeout.0)),
            source_ranges: parse_all("spec.loadBalancerSourceRanges", ranges, parse_cidr, CIDR, &mut notices),
            annotations: Annotations::parse(metadata.annotations.iter(), &mut notices),
            notices: notices.into(),
        };
        Ok(Self(Arc::new(service)))
    }
}

const UNICAST: &str = "a unicast IP address";
const CIDR: &str = "a CIDR such as 192.0.2.0/24; a family with no valid range admits everyone";

fn frontend_ip(text: &str) -> Option<IpAddr> {
    parse_ip(text).filter(|address| !(address.is_unspecified() || address.is_loopback() || address.is_multicast()))
}

fn parse_all<T>(
    field: &str,
    texts: impl Iterator<Item = String>,
    parse: fn(&str) -> Option<T>,
    expected: &str,
    notices: &mut Vec<Notice>,
) -> Box<[T]> {
    let parse = |text: String| {
        let message = || format!("{field}: {text:?} is ignored, since it is not {expected}");
        parse(&text).or_else(|| {
            notices.push(Notice { reason: "InvalidAddress", message: message() });
            None
        })
    };
    texts.filter_map(parse).collect()
}

fn cluster_ips(first: Option<String>, listed: &[String]) -> Result<Box<[IpAddr]>, String> {
    let parse = |field, text: &String| frontend_ip(text).ok_or_else(|| format!("{field}: {text:?} is not {UNICAST}"));
    let first = first.map(|text| parse("spec.clusterIP", &text)).transpose()?;
    let listed: Vec<_> = listed.iter().map(|text| parse("spec.clusterIPs", text)).collect::<Result<_, _>>()?;
    match (first, &listed[..]) {
        (_, []) => Ok(first.into_iter().collect()),
        (Some(first), [other, ..]) if first != *other => {
            Err(format!("spec.clusterIP is {first} but spec.clusterIPs starts with {other}; make them agree"))
        }
        (_, [_]) => Ok(listed.into()),
        (_, [one, other]) if Family::of(*one) != Family::of(*other) => Ok(listed.into()),
        _ => Err(format!("spec.clusterIPs: {listed:?} has two addresses of one family; keep one of each")),
    }
}

/// An API server refuses all that this does, so only files can fail here.
fn ports(list: List<Port>) -> Result<Box<[ServicePort]>, String> {
    let (mut names, mut numbers, mut node_ports) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    let check = |(index, wire): (usize, Port)| {
        let (name, port) = (name_or_empty(wire.name), wire.port.0);
        let protocol = value(wire.protocol).unwrap_or(Protocol::Tcp);
        let node_port = value(wire.node_port).filter(|&number| number != 0);
        let fault = match node_port {
            _ if port == 0 => format!("port: 0 is not {}", u16::EXPECTED),
            _ if !names.insert(name.clone()) => format!("name: {name:?} is taken; give each port a name of its own"),
            _ if !numbers.insert((port, protocol)) => format!("port: {port}/{protocol} is given twice; remove one"),
            Some(number) if !node_ports.insert((number, protocol)) => {
                format!("nodePort: {number}/{protocol} is given twice; change one")
            }
            _ => return Ok(ServicePort { name, protocol, port, node_port }),
        };
        Err(format!("spec.ports[{index}].{fault}"))
    };
    items(list).enumerate().map(check).collect()
}
