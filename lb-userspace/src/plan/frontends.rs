//! One Service's frontends, from its addresses, ports and policies.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use ipnet::IpNet;

use super::{
    Action, Frontend, FrontendKind, FrontendOptions, HealthCheck, NodeNeeds, Notice, Service, ServicePlan, ServicePort,
    Slice,
    limits::Size,
    ports::Ports,
    select::{Selection, Site, empty_choice, topology_keys},
};
use crate::{config::Settings, model::Family};

/// Why this proxy leaves a Service alone, if it does.
pub(super) fn why_ignored(service: &Service, settings: &Settings) -> Option<&'static str> {
    match (service.proxy_name.as_deref(), settings.service_proxy_name.as_deref()) {
        (label, ours) if label == ours => service.unproxied,
        (Some(_), _) => Some("its label service.kubernetes.io/service-proxy-name names another proxy"),
        (None, _) => {
            Some("it lacks the label service.kubernetes.io/service-proxy-name that --service-proxy-name asks for")
        }
    }
}

fn external_ips<'a>(service: &'a Service, settings: &Settings) -> &'a [IpAddr] {
    if settings.external_ips { &service.external_ips } else { &[] }
}

fn uses_dsr(service: &Service, settings: &Settings) -> bool {
    service.annotations.options(settings).dsr
        && !(service.vips.is_empty() && external_ips(service, settings).is_empty())
}

pub(super) fn node_needs(service: &Service, settings: &Settings) -> NodeNeeds {
    if why_ignored(service, settings).is_some() {
        return NodeNeeds::default();
    }
    let labels = topology_keys(service, settings).into_iter().map(Arc::from).collect();
    NodeNeeds { labels, addresses: uses_dsr(service, settings) }
}

/// What the Service asks for, before conflicts with other owners are settled.
pub(super) fn draft<'a>(
    site: Site<'a>,
    service: &'a Service,
    slices: impl Iterator<Item = &'a Slice> + Clone,
) -> ServicePlan {
    let mut notices = service.notices.to_vec();
    notices.extend(slices.clone().flat_map(|slice| slice.notices.iter().cloned()));
    notices.extend(service.ports.iter().filter(|port| !port.protocol.is_balanced()).map(|port| Notice {
        reason: "UnsupportedProtocol",
        message: format!(
            "port {}/{1} is not balanced: Fairlead passes {1} packets on untouched",
            port.port, port.protocol
        ),
    }));
    if !site.settings.external_ips && !service.external_ips.is_empty() {
        let message = "spec.externalIPs are not served, since the setting externalIPs is false; use a Service of type \
                       LoadBalancer";
        notices.push(Notice { reason: "ExternalIPsDisabled", message: message.into() });
    }

    let (ports, mut size) = (Ports::new(slices), Size::default());
    let families =
        Vec::from_iter(service.cluster_ips.iter().map(|&ip| (Family::of(ip), Addresses::new(site, service, ip))));
    for (family, addresses) in &families {
        for port in &service.ports {
            size.add(addresses.addresses.len() + usize::from(port.node_port.is_some()), ports.endpoints(port, *family));
        }
    }
    if let Some(refusal) = size.refusal() {
        notices.insert(0, refusal);
        return ServicePlan { notices, ..ServicePlan::default() };
    }

    let (mut frontends, dsr) = (Vec::new(), uses_dsr(service, site.settings));
    let mut health_check = service.health_check_port.map(|port| HealthCheck { port, local_v4: None, local_v6: None });
    for (family, addresses) in families {
        let mut local = BTreeSet::new();
        for port in &service.ports {
            let selection = Selection::new(site, service, &ports, port, family, dsr);
            frontends.extend(addresses.frontends(port, &selection));
            local.extend(health_check.iter().flat_map(|_| selection.ready_local()).map(|backend| backend.ip()));
        }
        match (&mut health_check, family) {
            (Some(check), Family::V4) => check.local_v4 = Some(local.len() as u32),
            (Some(check), Family::V6) => check.local_v6 = Some(local.len() as u32),
            (None, _) => {}
        }
    }
    frontends.shrink_to_fit();
    ServicePlan { frontends, health_check, notices }
}

/// A Service's addresses in one family.
struct Addresses<'a> {
    service: &'a Service,
    /// Each address once, under the first kind that names it, so that an externalIP never lifts a VIP's source ranges.
    addresses: Vec<(FrontendKind, IpAddr)>,
    any: IpAddr,
    source_ranges: Option<Arc<[IpNet]>>,
    options: FrontendOptions,
}

impl<'a> Addresses<'a> {
    fn new(site: Site, service: &'a Service, cluster_ip: IpAddr) -> Self {
        let family = Family::of(cluster_ip);
        let mut addresses = vec![(FrontendKind::ClusterIP, cluster_ip)];
        let mut seen = BTreeSet::from([cluster_ip]);
        for (kind, list) in [
            (FrontendKind::LoadBalancer, &*service.vips),
            (FrontendKind::ExternalIP, external_ips(service, site.settings)),
        ] {
            addresses.extend(list.iter().filter(|&&ip| family.holds(ip) && seen.insert(ip)).map(|&ip| (kind, ip)));
        }
        let any = match family {
            Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
            Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
        };
        let options = FrontendOptions { affinity: service.affinity, ..service.annotations.options(site.settings) };
        Self { service, addresses, any, source_ranges: source_ranges(site, service, family), options }
    }

    fn frontends(&self, port: &ServicePort, selection: &Selection) -> impl Iterator<Item = Frontend> {
        let by_address = self.addresses.iter().map(|&(kind, address)| (kind, address, port.port));
        let by_node = port.node_port.map(|number| (FrontendKind::NodePort, self.any, number));
        by_address.chain(by_node).map(|(kind, address, number)| {
            let (service, is_vip) = (self.service, kind == FrontendKind::LoadBalancer);
            let dsr = self.options.dsr && (is_vip || kind == FrontendKind::ExternalIP);
            let (internal, external) = match kind {
                _ if !port.protocol.is_balanced() => {
                    let reason = format!("{} is not balanced: packets pass untouched", port.protocol);
                    let pass = Arc::new(empty_choice(Action::Forward, &reason));
                    (pass.clone(), pass)
                }
                FrontendKind::ClusterIP if service.internal_local => (selection.local(), selection.local()),
                FrontendKind::ClusterIP => (selection.cluster(), selection.cluster()),
                // Pods and the host short-circuit the load balancer, which could have sent them to any node.
                _ if service.external_local => (selection.cluster(), selection.local()),
                _ if dsr => (selection.cluster(), selection.consistent()),
                _ => (selection.cluster(), selection.cluster()),
            };
            let options = FrontendOptions {
                dsr,
                allocated: is_vip && service.allocated,
                ..self.options.for_protocol(port.protocol)
            };
            Frontend {
                kind,
                address,
                port: number,
                protocol: port.protocol,
                port_name: port.name.clone(),
                internal,
                external,
                serving: selection.serving.clone(),
                source_ranges: self.source_ranges.clone().filter(|_| is_vip),
                options,
                servers: options.allocated.then(|| selection.servers(service.external_local)).into_iter().collect(),
            }
        })
    }
}

fn source_ranges(site: Site, service: &Service, family: Family) -> Option<Arc<[IpNet]>> {
    let mut ranges: BTreeSet<_> = service.source_ranges.iter().copied().filter(|r| family.holds(r.addr())).collect();
    if ranges.is_empty() || ranges.iter().any(|range| range.prefix_len() == 0) {
        return None;
    }
    // A host that holds the VIP uses it as its source, so admitting the node means admitting the VIPs.
    let configured = site.settings.node_ips.iter().copied().find(|&address| family.holds(address));
    let primary = configured.or_else(|| site.node()?.address(family));
    if primary.is_some_and(|primary| ranges.iter().any(|range| range.contains(&primary))) {
        ranges.extend(service.vips.iter().filter(|&&vip| family.holds(vip)).map(|&vip| IpNet::from(vip)));
    }
    Some(ranges.into_iter().collect())
}
