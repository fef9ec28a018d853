//! A snapshot of the node's devices, addresses and routes, and how the kernel's messages spell them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use netlink_packet_core::Emitable;
use netlink_packet_route::{
    AddressFamily,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
    link::{LinkAttribute, LinkFlags, LinkLayerType, LinkMessage},
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage},
    route::{RouteAttribute, RouteHeader, RouteMessage, RouteType},
};

use crate::sys::netlink::{decode, find, nested, text};

/// The device on which kube-proxy in IPVS mode puts every Service's address. The node does not serve them itself.
pub(crate) const IPVS_DEVICE: &str = "kube-ipvs0";

/// Everything is keyed by interface index.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub links: BTreeMap<u32, Link>,
    /// Without loopback and link-local addresses; a device's preferred address of each family comes first.
    pub addresses: BTreeMap<u32, Vec<IpNet>>,
    /// The devices that routes to other networks lead through.
    pub reach: BTreeMap<u32, Reach>,
    /// Those of `addresses` that are tentative, deprecated, or of less than the site's scope.
    #[doc(hidden)]
    pub unfit_sources: BTreeSet<(u32, IpAddr)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// As `ip link add … type` names it. Empty for hardware.
    pub kind: String,
    pub up: bool,
    pub loopback: bool,
    /// Its packets start with an Ethernet header.
    pub ethernet: bool,
    pub mtu: u32,
    pub mac: [u8; 6],
    /// The bridge, bond or VRF that it is a port of.
    pub master: Option<u32>,
    /// The device under a VLAN or macvlan, or a veth's peer, when that is in this namespace.
    pub lower: Option<u32>,
}

/// A device that has a route through a gateway, or a default route.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    /// The best metric of its default routes in the main table, for IPv4 and IPv6.
    pub default_metric: [Option<u32>; 2],
}

impl View {
    /// `kube-ipvs0` counts as having none.
    pub fn addresses_of(&self, index: u32) -> &[IpNet] {
        let is_ipvs = self.links.get(&index).is_some_and(|link| link.name == IPVS_DEVICE);
        self.addresses.get(&index).filter(|_| !is_ipvs).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn has_ipvs_addresses(&self) -> bool {
        self.links.values().any(|link| link.name == IPVS_DEVICE && self.addresses.contains_key(&link.index))
    }

    /// Every address that the node holds, sorted.
    pub fn local_addresses(&self) -> Vec<IpAddr> {
        let mut all: Vec<_> =
            self.addresses.keys().flat_map(|&index| self.addresses_of(index)).map(IpNet::addr).collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    /// The local addresses that are the node's own, and not held for a Service.
    pub(super) fn own_addresses(&self) -> Vec<IpAddr> {
        let holders = self.links.values().filter(|link| self.only_holds_addresses(link));
        let held: Vec<_> = holders.flat_map(|link| self.addresses_of(link.index)).map(IpNet::addr).collect();
        self.local_addresses().into_iter().filter(|ip| !held.contains(ip)).collect()
    }

    /// The addresses that a packet to another machine may come from, each with its device and prefix length.
    /// A device's primary ones come first.
    pub(crate) fn subnets(&self) -> Vec<(u32, IpNet)> {
        let links = self.links.values().filter(|link| !self.only_holds_addresses(link));
        let all = links.flat_map(|link| self.addresses_of(link.index).iter().map(|net| (link.index, *net)));
        all.filter(|(index, net)| !is_link_local(net.addr()) && !self.unfit_sources.contains(&(*index, net.addr())))
            .collect()
    }

    /// Whether the main table has a default route in the family.
    pub(crate) fn has_default_route(&self, v6: bool) -> bool {
        self.reach.values().any(|reach| reach.default_metric[usize::from(v6)].is_some())
    }

    /// Whether the device exists to hold a Service's address for a local server, as NodeLocal DNSCache's does. That
    /// one has a well-known name, and a link-local address beside the ClusterIP. Every node holds the same ones.
    pub(super) fn only_holds_addresses(&self, link: &Link) -> bool {
        let has_link_local = || self.addresses_of(link.index).iter().any(|net| is_link_local(net.addr()));
        link.name == "nodelocaldns" || (link.kind == "dummy" && has_link_local())
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

impl Link {
    pub(super) fn parse(message: &[u8]) -> Option<Self> {
        let kinds = [libc::IFLA_MTU, libc::IFLA_ADDRESS, libc::IFLA_MASTER, libc::IFLA_LINK, libc::IFLA_LINK_NETNSID];
        let LinkMessage { header, attributes, .. } = decode(message, &kinds)?;
        // A bridge reports on its ports in messages of its own family, which say nothing of the device itself.
        if header.interface_family != AddressFamily::Unspec {
            return None;
        }
        // The library refuses a name that is not UTF-8, and a kind whose settings it cannot read.
        let string = |path: &[u16]| nested(&message[header.buffer_len()..], path).map(text);
        let ethernet = header.link_layer_type == LinkLayerType::Ether;
        let mac = find!(attributes, LinkAttribute::Address).filter(|_| ethernet);
        let elsewhere = find!(attributes, LinkAttribute::LinkNetNsId).is_some();
        Some(Self {
            index: header.index,
            name: string(&[libc::IFLA_IFNAME])?,
            kind: string(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND]).unwrap_or_default(),
            up: header.flags.contains(LinkFlags::Up),
            loopback: header.flags.contains(LinkFlags::Loopback),
            ethernet,
            mtu: *find!(attributes, LinkAttribute::Mtu)?,
            mac: mac.and_then(|mac| mac.first_chunk().copied()).unwrap_or_default(),
            master: find!(attributes, LinkAttribute::Controller).copied(),
            lower: find!(attributes, LinkAttribute::Link).copied().filter(|_| !elsewhere),
        })
    }
}

pub(super) struct Address {
    pub device: u32,
    pub net: IpNet,
    /// Lowest for a device's best source address.
    pub rank: u8,
    pub fit_source: bool,
}

pub(super) fn parse_address(message: &[u8]) -> Option<Address> {
    use AddressHeaderFlags as Flags;
    let AddressMessage { header, attributes, .. } = decode(message, &[libc::IFA_LOCAL, libc::IFA_ADDRESS])?;
    let ip = *find!(attributes, AddressAttribute::Local).or(find!(attributes, AddressAttribute::Address))?;
    if ip.is_loopback()
        || ip.is_multicast()
        || (ip.is_ipv6() && is_link_local(ip))
        || header.flags.contains(Flags::Dadfailed)
    {
        return None;
    }
    let net = IpNet::new(ip, header.prefix_len).ok()?;
    // `Secondary` is also IPv6's "temporary". A lone address beside a subnet's is usually one that floats.
    let rank = 4 * u8::from(header.scope != AddressScope::Universe)
        + 2 * u8::from(header.flags.intersects(Flags::Secondary | Flags::Deprecated))
        + u8::from(net.prefix_len() == net.max_prefix_len());
    let fit_source = matches!(header.scope, AddressScope::Universe | AddressScope::Site)
        && !header.flags.intersects(Flags::Tentative | Flags::Deprecated);
    Some(Address { device: header.index, net, rank, fit_source })
}

/// Adds a route's devices to `reach`, if it is a default route or leads through a gateway to a whole network.
pub(super) fn add_route(reach: &mut BTreeMap<u32, Reach>, message: &[u8]) {
    const RTA_VIA: u16 = 18;
    let kinds = [libc::RTA_PRIORITY, libc::RTA_OIF, libc::RTA_GATEWAY, RTA_VIA, libc::RTA_MULTIPATH];
    let Some(RouteMessage { header, attributes, .. }) = decode(message, &kinds) else { return };
    let (slot, host_prefix) = match (header.kind, header.address_family) {
        (RouteType::Unicast, AddressFamily::Inet) => (0, 32),
        (RouteType::Unicast, AddressFamily::Inet6) => (1, 128),
        _ => return,
    };
    let prefix = header.destination_prefix_length;
    let default = prefix == 0 && header.table == RouteHeader::RT_TABLE_MAIN;
    let metric = find!(attributes, RouteAttribute::Priority).copied().unwrap_or(0);
    let only_hop = find!(attributes, RouteAttribute::Oif).map(|device| (*device, &attributes));
    let hops = find!(attributes, RouteAttribute::MultiPath).into_iter().flatten();
    for (device, hop) in hops.map(|hop| (hop.interface_index, &hop.attributes)).chain(only_hop) {
        let gateway =
            hop.iter().any(|attribute| matches!(attribute, RouteAttribute::Gateway(_) | RouteAttribute::Via(_)));
        if default {
            let best = &mut reach.entry(device).or_default().default_metric[slot];
            *best = Some(best.map_or(metric, |best| best.min(metric)));
        } else if gateway && prefix < host_prefix {
            reach.entry(device).or_default();
        }
    }
}

/// A neighbour: its device and address.
pub(super) type Neighbour = (u32, IpAddr);

/// A neighbour with its Ethernet address, where it has a usable one.
pub(super) fn parse_neighbour(message: &[u8]) -> Option<(Neighbour, Option<[u8; 6]>)> {
    let NeighbourMessage { header, attributes, .. } = decode(message, &[libc::NDA_DST, libc::NDA_LLADDR])?;
    let ip = match (header.family, find!(attributes, NeighbourAttribute::Destination)?) {
        (AddressFamily::Inet, NeighbourAddress::Inet(ip)) => IpAddr::from(*ip),
        (AddressFamily::Inet6, NeighbourAddress::Inet6(ip)) => IpAddr::from(*ip),
        _ => return None,
    };
    let mac = find!(attributes, NeighbourAttribute::LinkLayerAddress).and_then(|mac| mac.first_chunk().copied());
    (!ip.is_multicast()).then_some(((header.ifindex, ip), mac))
}
