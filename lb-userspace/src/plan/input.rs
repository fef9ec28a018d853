//! What the plan is made from: the few fields of Kubernetes objects that matter to it.

use std::{
    fmt,
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use ipnet::IpNet;

use super::{Annotations, Notice};
use crate::{
    gateway,
    model::{Family, Protocol},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Service,
    EndpointSlice,
    Node,
    GatewayApi(gateway::Kind),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GatewayApi(kind) => f.write_str(kind.name()),
            _ => write!(f, "{self:?}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Service(Arc<Service>),
    EndpointSlice(Arc<Slice>),
    Node(Arc<Node>),
    GatewayApi(gateway::Kind, Box<gateway::Object>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub uid: Option<Box<str>>,
    /// Seconds since 1970. The older of two owners keeps a frontend that both ask for.
    pub created: Option<i64>,
    /// The value of the label `service.kubernetes.io/service-proxy-name`.
    pub proxy_name: Option<Arc<str>>,
    /// Why no proxy serves it, if so: it is headless or an ExternalName.
    pub unproxied: Option<&'static str>,
    /// At most one of each family.
    pub cluster_ips: Box<[IpAddr]>,
    pub external_ips: Box<[IpAddr]>,
    /// The load balancer's addresses whose `ipMode` is VIP.
    pub vips: Box<[IpAddr]>,
    /// Fairlead's controller handed out `vips`.
    pub allocated: bool,
    pub ports: Box<[ServicePort]>,
    pub internal_local: bool,
    pub external_local: bool,
    pub health_check_port: Option<u16>,
    pub affinity: Option<Duration>,
    pub source_ranges: Box<[IpNet]>,
    pub annotations: Annotations,
    /// What was wrong with it, and left out.
    pub notices: Box<[Notice]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// The Service in the same namespace that it belongs to. `None` for a slice that proxies ignore.
    pub service: Option<Arc<str>>,
    pub ports: Box<[SlicePort]>,
    pub endpoints: Box<[Endpoint]>,
    /// The weight of each of its endpoints. Those of weight 0 take no new connections.
    pub weight: u32,
    /// When the change behind this version was made.
    pub trigger_time: Option<SystemTime>,
    /// What was wrong with it, and left out.
    pub notices: Box<[Notice]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlicePort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub node: Option<Arc<str>>,
    pub hints: Option<Box<Hints>>,
}

/// An empty list is no hint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    pub nodes: Box<[Arc<str>]>,
    pub zones: Box<[Arc<str>]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Of another Node, only the labels that some Service uses need be here.
    pub labels: Box<[(Arc<str>, Arc<str>)]>,
    /// Internal addresses, then external ones.
    pub addresses: Box<[IpAddr]>,
    pub pod_cidrs: Box<[IpNet]>,
    /// It is being deleted, or the cluster autoscaler is removing it.
    pub leaving: bool,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.iter().find(|(name, _)| **name == *key).map(|(_, value)| &**value)
    }

    /// Its primary address in a family.
    pub fn address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|&address| family.holds(address))
    }
}
