//! A snapshot of the node's devices, addresses and routes, and how the kernel's messages spell them.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

use crate::sys::netlink::{address, attribute, bytes_at, text, u16_at, u32_at};

/// Everything is keyed by interface index.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub links: BTreeMap<u32, Link>,
    /// Without loopback and link-local addresses; a device's preferred address of each family comes first.
    pub addresses: BTreeMap<u32, Vec<IpNet>>,
    /// The devices that routes to other networks lead through.
    pub reach: BTreeMap<u32, Reach>,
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
    pub fn addresses_of(&self, index: u32) -> &[IpNet] {
        self.addresses.get(&index).map_or(&[], Vec::as_slice)
    }

    /// Every address of the node, sorted.
    pub fn local_addresses(&self) -> Vec<IpAddr> {
        let mut all: Vec<_> = self.addresses.values().flatten().map(IpNet::addr).collect();
        all.sort_unstable();
        all.dedup();
        all
    }
}

pub(super) const LINK_HEADER: usize = 16;
pub(super) const ADDRESS_HEADER: usize = 8;
pub(super) const ROUTE_HEADER: usize = 12;
pub(super) const NEIGHBOUR_HEADER: usize = 12;

impl Link {
    pub(super) fn parse(message: &[u8]) -> Option<Self> {
        // A bridge reports on its ports in messages of its own family, which say nothing of the device itself.
        if i32::from(*message.first()?) != libc::AF_UNSPEC {
            return None;
        }
        let get = |kind| attribute(message, LINK_HEADER, kind);
        let number = |kind| u32_at(get(kind)?, 0);
        let flags = u32_at(message, 8)?;
        let kind = get(libc::IFLA_LINKINFO).and_then(|info| attribute(info, 0, libc::IFLA_INFO_KIND));
        let ethernet = u16_at(message, 2)? == libc::ARPHRD_ETHER;
        Some(Self {
            index: u32_at(message, 4)?,
            name: text(get(libc::IFLA_IFNAME)?),
            kind: kind.map(text).unwrap_or_default(),
            up: flags & libc::IFF_UP as u32 != 0,
            loopback: flags & libc::IFF_LOOPBACK as u32 != 0,
            ethernet,
            mtu: number(libc::IFLA_MTU)?,
            mac: get(libc::IFLA_ADDRESS).filter(|_| ethernet).and_then(|mac| bytes_at(mac, 0)).unwrap_or_default(),
            master: number(libc::IFLA_MASTER),
            lower: number(libc::IFLA_LINK).filter(|_| get(libc::IFLA_LINK_NETNSID).is_none()),
        })
    }
}

/// An address, with its device and a rank that is lowest for those fit to be a packet's source.
pub(super) fn parse_address(message: &[u8]) -> Option<(u32, u8, IpNet)> {
    let [_, prefix, flags, scope] = bytes_at(message, 0)?;
    let get = |kind| attribute(message, ADDRESS_HEADER, kind);
    let ip = address(get(libc::IFA_LOCAL).or_else(|| get(libc::IFA_ADDRESS))?)?;
    let flags = u32::from(flags);
    let link_local = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    if ip.is_loopback() || ip.is_multicast() || link_local || flags & libc::IFA_F_DADFAILED != 0 {
        return None;
    }
    let net = IpNet::new(ip, prefix).ok()?;
    // IFA_F_SECONDARY is also IPv6's "temporary". A lone address beside a subnet's is usually one that floats.
    let rank = 4 * u8::from(scope != libc::RT_SCOPE_UNIVERSE)
        + 2 * u8::from(flags & (libc::IFA_F_SECONDARY | libc::IFA_F_DEPRECATED) != 0)
        + u8::from(prefix == net.max_prefix_len());
    Some((u32_at(message, 4)?, rank, net))
}

/// Adds a route's devices to `reach`, if it is a default route or leads through a gateway to a whole network.
pub(super) fn add_route(reach: &mut BTreeMap<u32, Reach>, message: &[u8]) {
    const RTA_VIA: u16 = 18;
    const NEXT_HOP_HEADER: usize = 8;
    let Some([family, prefix, _, _, table, _, _, libc::RTN_UNICAST]) = bytes_at(message, 0) else { return };
    let (slot, host_prefix) = match i32::from(family) {
        libc::AF_INET => (0, 32),
        libc::AF_INET6 => (1, 128),
        _ => return,
    };
    let metric = attribute(message, ROUTE_HEADER, libc::RTA_PRIORITY).and_then(|value| u32_at(value, 0)).unwrap_or(0);
    let mut add = |device: Option<u32>, hop: &[u8], header| {
        let gateway = attribute(hop, header, libc::RTA_GATEWAY).or_else(|| attribute(hop, header, RTA_VIA)).is_some();
        let default = prefix == 0 && table == libc::RT_TABLE_MAIN;
        let Some(device) = device.filter(|_| default || (gateway && prefix < host_prefix)) else { return };
        let best = &mut reach.entry(device).or_default().default_metric[slot];
        if default {
            *best = Some(best.map_or(metric, |best| best.min(metric)));
        }
    };
    add(attribute(message, ROUTE_HEADER, libc::RTA_OIF).and_then(|value| u32_at(value, 0)), message, ROUTE_HEADER);
    let mut hops = attribute(message, ROUTE_HEADER, libc::RTA_MULTIPATH).unwrap_or_default();
    while let Some(hop) = u16_at(hops, 0).and_then(|length| hops.get(..usize::from(length).max(NEXT_HOP_HEADER))) {
        add(u32_at(hop, 4), hop, NEXT_HOP_HEADER);
        hops = hops.get(hop.len().next_multiple_of(4)..).unwrap_or_default();
    }
}

/// A neighbour: its device and address.
pub(super) type Neighbour = (u32, IpAddr);

/// A neighbour with its Ethernet address, where it has a usable one.
pub(super) fn parse_neighbour(message: &[u8]) -> Option<(Neighbour, Option<[u8; 6]>)> {
    if i32::from(*message.first()?) == libc::AF_BRIDGE {
        return None;
    }
    let ip = address(attribute(message, NEIGHBOUR_HEADER, libc::NDA_DST)?).filter(|ip| !ip.is_multicast())?;
    let mac = attribute(message, NEIGHBOUR_HEADER, libc::NDA_LLADDR).and_then(|mac| bytes_at(mac, 0));
    Some(((u32_at(message, 4)?, ip), mac))
}
