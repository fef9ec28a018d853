//! What the programs need to know of the node.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
};

use ipnet::IpNet;
use lb_common::{
    host::{Device, Live, PortRange, address},
    internal::policy::node_port_stand_in,
    tuple::Addr,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostFacts {
    pub local_addresses: Vec<IpAddr>,
    /// The first of each family is the source of the DSR tunnel, and what source ranges take the host to be.
    pub primary_addresses: Vec<IpAddr>,
    pub node_port_addresses: Vec<IpAddr>,
    /// The addresses of the Nodes that may use the DSR tunnel.
    pub peer_nodes: Vec<IpAddr>,
    /// At most four.
    pub snat_ports: Vec<RangeInclusive<u16>>,
    pub netns_cookie: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Outside,
    Overlay,
    Pod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceFacts {
    pub role: Role,
    pub ethernet: bool,
    pub bridge: bool,
    pub needs_route: bool,
    pub mtu: u32,
    pub mac: [u8; 6],
    pub xdp_transmit: bool,
    /// The sources for SNAT.
    pub address_v4: Option<Ipv4Addr>,
    pub address_v6: Option<Ipv6Addr>,
}

pub(super) fn port_range(ports: &RangeInclusive<u16>) -> u32 {
    PortRange::new(*ports.start().max(&1), *ports.end()).0
}

impl HostFacts {
    /// Whether SNAT could give a flow this source.
    pub fn may_translate_to(&self, source: SocketAddr) -> bool {
        (source.port() < 1024 || self.snat_ports.iter().any(|ports| ports.contains(&source.port())))
            && self.local_addresses.contains(&source.ip())
    }

    /// The addresses that NodePorts answer on, and those that stand in for them.
    pub(super) fn node_port_destinations(&self) -> impl Iterator<Item = IpAddr> {
        self.node_port_addresses.iter().copied().chain([false, true].map(|v6| node_port_stand_in(v6).into()))
    }

    /// Networks, each with the flags of the addresses in it.
    pub(super) fn networks<'a>(&'a self, cluster_cidrs: &'a [IpNet]) -> impl Iterator<Item = (IpNet, u16)> + 'a {
        let hosts = |addresses: &'a [IpAddr], flag| addresses.iter().map(move |&host| (IpNet::from(host), flag));
        (cluster_cidrs.iter().map(|&network| (network, address::POD)))
            .chain(hosts(&self.local_addresses, address::LOCAL))
            .chain(self.node_port_destinations().map(|host| (IpNet::from(host), address::NODE_PORT)))
            .chain(hosts(&self.peer_nodes, address::NODE))
    }

    pub(super) fn publish(&self, live: &Live) {
        live.namespace[0].set(self.netns_cookie as u32);
        live.namespace[1].set((self.netns_cookie >> 32) as u32);
        for (position, word) in live.snat_ports.iter().enumerate() {
            word.set(self.snat_ports.get(position).map_or(0, port_range));
        }
        for (words, v6) in live.primary.iter().zip([false, true]) {
            let primary = self.primary_addresses.iter().find(|address| address.is_ipv6() == v6);
            let primary = primary.map_or(Addr::default(), |&address| address.into());
            words.iter().zip(primary.0).for_each(|(word, value)| word.set(value));
        }
    }
}

impl From<DeviceFacts> for Device {
    fn from(facts: DeviceFacts) -> Self {
        let role = match facts.role {
            Role::Outside => Self::OUTSIDE,
            Role::Overlay => Self::OVERLAY,
            Role::Pod => Self::POD,
        };
        let flag = |set: bool, flag: u16| if set { flag } else { 0 };
        let addresses = [facts.address_v4.map(IpAddr::from), facts.address_v6.map(IpAddr::from)];
        Self {
            addresses: addresses.map(|address| address.map(Addr::from).unwrap_or_default()),
            mtu: facts.mtu,
            mac: bytemuck::cast(facts.mac),
            flags: role
                | flag(facts.ethernet, Self::ETHERNET)
                | flag(facts.bridge, Self::BRIDGE)
                | flag(facts.needs_route, Self::NEEDS_ROUTE)
                | flag(facts.xdp_transmit && facts.ethernet, Self::XDP_TRANSMIT),
        }
    }
}
