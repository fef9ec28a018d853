//! Which devices get hooks, and as what: a pure function of the view and the settings.
//!
//! A packet meets one hook on its way in and one on its way out. So of a bridge or bond and its ports, only one side
//! is hooked: the master where it faces outside, and the ports where they are pods.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Link, View};
use crate::config::{NodePortAddresses, Settings, XdpMode};

const TUNNELS: [&str; 16] = [
    "vxlan",
    "geneve",
    "ipip",
    "ip6tnl",
    "sit",
    "gre",
    "gretap",
    "ip6gre",
    "ip6gretap",
    "wireguard",
    "vti",
    "vti6",
    "xfrm",
    "bareudp",
    "ovpn",
    "ovpn-dco",
];

/// The settings that bear on devices.
#[derive(Clone, Copy, Debug)]
pub struct Wishes<'a> {
    pub devices: &'a [String],
    pub xdp: XdpMode,
    pub cluster_cidrs: &'a [IpNet],
    pub node_ips: &'a [IpAddr],
}

impl<'a> Wishes<'a> {
    /// `reported` are the addresses of the Node object, which the setting overrides.
    pub fn new(settings: &'a Settings, reported: &'a [IpAddr]) -> Self {
        let node_ips = if settings.node_ips.is_empty() { reported } else { &settings.node_ips };
        Self { devices: &settings.devices, xdp: settings.xdp, cluster_cidrs: &settings.cluster_cidrs, node_ips }
    }

    fn names(&self, link: &Link) -> bool {
        self.devices.iter().any(|pattern| match pattern.strip_suffix(['+', '*']) {
            Some(prefix) => link.name.starts_with(prefix),
            None => link.name == *pattern,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Faces clients and other nodes.
    Outside,
    /// A tunnel to other nodes' pods.
    Overlay,
    /// The host's end of a pod's veth, or a tap among pods.
    Pod,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Outside => "outside",
            Self::Overlay => "overlay",
            Self::Pod => "pod",
        })
    }
}

/// A device that gets hooks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub link: Link,
    pub role: Role,
    /// Why XDP is not to be tried on it. `None`: try.
    pub no_xdp: Option<String>,
    /// The source of the packets that SNAT sends out of it.
    pub address_v4: Option<Ipv4Addr>,
    pub address_v6: Option<Ipv6Addr>,
}

/// The devices to hook, by interface index.
pub fn classify(view: &View, wishes: &Wishes<'_>) -> BTreeMap<u32, Device> {
    let node = Node::new(view, wishes);
    let primary = primary_addresses(view, wishes);
    let device = |link: &Link| {
        let role = node.role(link)?;
        // A pod's veth may hold its gateway's address, which every veth shares.
        let own = if role == Role::Pod { &[] } else { view.addresses_of(link.index) };
        let own = || own.iter().map(IpNet::addr);
        let sources = || own().filter(|ip| primary.contains(ip)).chain(own()).chain(primary.iter().copied());
        Some(Device {
            link: link.clone(),
            role,
            no_xdp: node.no_xdp(link, role),
            address_v4: sources().find_map(|ip| if let IpAddr::V4(ip) = ip { Some(ip) } else { None }),
            address_v6: sources().find_map(|ip| if let IpAddr::V6(ip) = ip { Some(ip) } else { None }),
        })
    };
    view.links.values().filter_map(|link| Some((link.index, device(link)?))).collect()
}

/// The node's main address in each family that it has: the one given, else that of the best outside-facing device.
pub fn primary_addresses(view: &View, wishes: &Wishes<'_>) -> Vec<IpAddr> {
    let node = Node::new(view, wishes);
    let local = view.local_addresses();
    let of_family = |v6: bool| {
        let given = wishes.node_ips.iter().copied().find(|ip| ip.is_ipv6() == v6 && local.contains(ip));
        given.or_else(|| {
            let candidates = view.links.values().filter_map(|link| {
                let ip = view.addresses_of(link.index).iter().map(IpNet::addr).find(|ip| ip.is_ipv6() == v6)?;
                let metric = view.reach.get(&link.index).and_then(|reach| reach.default_metric[usize::from(v6)]);
                // A node with unnumbered uplinks keeps its address on a loopback or dummy device.
                let outside = node.role(link) == Some(Role::Outside);
                let candidate = (outside && !node.leads_to_guests(link)) || link.loopback || link.kind == "dummy";
                (candidate && !view.only_holds_addresses(link)).then_some((!outside, metric.unwrap_or(u32::MAX), ip))
            });
            candidates.min_by_key(|&(inside, metric, _)| (inside, metric)).map(|(_, _, ip)| ip)
        })
    };
    [false, true].into_iter().filter_map(of_family).collect()
}

/// Whether the device is an uplink, by the settings or by its addresses and routes.
pub(crate) fn faces_outside(view: &View, wishes: &Wishes<'_>, link: &Link) -> bool {
    wishes.names(link) || Node::new(view, wishes).faces_outside(link)
}

/// The addresses that NodePorts answer on, sorted.
pub fn node_port_addresses(view: &View, wishes: &Wishes<'_>, setting: &NodePortAddresses) -> Vec<IpAddr> {
    let node = Node::new(view, wishes);
    let primary = primary_addresses(view, wishes);
    let outside = view.links.values().filter(|link| node.role(link) == Some(Role::Outside));
    let outside: BTreeSet<_> = outside.flat_map(|link| view.addresses_of(link.index)).map(IpNet::addr).collect();
    let wanted = |ip: &IpAddr| match setting {
        NodePortAddresses::Primary => primary.contains(ip),
        NodePortAddresses::Cidrs(cidrs) if cidrs.iter().any(|cidr| cidr.addr().is_ipv6() == ip.is_ipv6()) => {
            cidrs.iter().any(|cidr| cidr.contains(ip))
        }
        _ => outside.contains(ip) || primary.contains(ip) || wishes.node_ips.contains(ip),
    };
    view.own_addresses().into_iter().filter(wanted).collect()
}

/// The sysctls that are off, by `enabled`, although pods on a bridge need them, each with such a bridge's name.
pub fn bridge_netfilter_gaps<'a>(
    view: &'a View,
    devices: &BTreeMap<u32, Device>,
    enabled: impl Fn(&str) -> bool,
) -> Vec<(&'static str, &'a str)> {
    let pods = || devices.values().filter(|device| device.role == Role::Pod);
    let bridges = || pods().filter_map(|pod| view.links.get(&pod.link.master?)).filter(|link| link.kind == "bridge");
    [("net.bridge.bridge-nf-call-iptables", false), ("net.bridge.bridge-nf-call-ip6tables", true)]
        .into_iter()
        .filter_map(|(sysctl, v6)| {
            let has_family = |link: &&Link| view.addresses_of(link.index).iter().any(|net| net.addr().is_ipv6() == v6);
            bridges().find(has_family).filter(|_| !enabled(sysctl)).map(|bridge| (sysctl, bridge.name.as_str()))
        })
        .collect()
}

struct Node<'a> {
    view: &'a View,
    wishes: &'a Wishes<'a>,
    /// For each device with a VLAN, macvlan or ipvlan on top, the first of those.
    uppers: BTreeMap<u32, &'a Link>,
    /// Each bridge's ports.
    ports: BTreeMap<u32, Vec<&'a Link>>,
    /// What each of a master's ports needs to know of it, worked out once.
    masters: RefCell<BTreeMap<u32, Master>>,
}

#[derive(Clone, Copy)]
struct Master {
    role: Option<Role>,
    has_only_guest_ports: bool,
}

impl<'a> Node<'a> {
    fn new(view: &'a View, wishes: &'a Wishes<'a>) -> Self {
        let stacked = |link: &&Link| matches!(link.kind.as_str(), "vlan" | "macvlan" | "macvtap" | "ipvlan" | "ipvtap");
        let uppers = view.links.values().rev().filter(stacked).filter_map(|link| Some((link.lower?, link))).collect();
        let mut ports = BTreeMap::<_, Vec<_>>::new();
        for (master, link) in view.links.values().filter_map(|link| Some((view.links.get(&link.master?)?, link))) {
            ports.entry(master.index).or_default().extend((master.kind == "bridge").then_some(link));
        }
        Self { view, wishes, uppers, ports, masters: RefCell::default() }
    }

    fn master(&self, link: &Link) -> Master {
        let known = self.masters.borrow().get(&link.index).copied();
        known.unwrap_or_else(|| {
            let has_only_guest_ports = self.ports(link).all(|port| is_pair(port) || is_tap(port));
            let master = Master { role: self.role(link), has_only_guest_ports };
            self.masters.borrow_mut().insert(link.index, master);
            master
        })
    }

    fn role(&self, link: &Link) -> Option<Role> {
        if link.loopback || self.view.only_holds_addresses(link) {
            return None;
        }
        let master = link.master.and_then(|index| self.view.links.get(&index)).filter(|master| master.kind != "vrf");
        match master {
            Some(master) => self.role_of_port(link, master),
            None if self.wishes.names(link) => Some(Role::Outside),
            None if is_tunnel(link) => link.up.then_some(Role::Overlay),
            None if self.faces_outside(link) => self.wishes.devices.is_empty().then_some(Role::Outside),
            None if self.ports(link).any(is_tunnel) => Some(Role::Overlay),
            None if self.leads_to_pod(link) || is_tap(link) => Some(Role::Pod),
            None => (self.wishes.devices.is_empty() && self.may_bring_traffic(link)).then_some(Role::Outside),
        }
    }

    fn role_of_port(&self, link: &Link, master: &Link) -> Option<Role> {
        let Master { role: master_role, has_only_guest_ports } = self.master(master);
        let master_outside = master_role == Some(Role::Outside);
        if !master_outside && self.wishes.names(link) {
            return Some(Role::Outside);
        }
        // An uplink bridge with only veths has its own way out among them, and nothing tells that one from a pod's.
        let may_be_uplink = master_outside && has_only_guest_ports;
        let bridged = matches!(master.kind.as_str(), "bridge" | "openvswitch");
        // A bridge that is hooked sees its guests' packets itself, and one with no address only switches them.
        let peer_is_port = is_pair(link) && self.peer(link).is_some_and(|peer| peer.master.is_some());
        let guest =
            (is_tap(link) || peer_is_port) && master_role.is_none() && !self.view.addresses_of(master.index).is_empty();
        (bridged && !may_be_uplink && (guest || self.leads_to_pod(link))).then_some(Role::Pod)
    }

    /// Whether packets can reach the stack by a device that has no other role, and meet no hook on their way.
    fn may_bring_traffic(&self, link: &Link) -> bool {
        let addressed = !self.view.addresses_of(link.index).is_empty();
        // A device's hooks would also see the packets of those on top of it.
        let bare = link.ethernet && !self.uppers.contains_key(&link.index);
        link.up
            && match link.kind.as_str() {
                "bridge" => self.leads_to_guests(link) || (bare && self.ports(link).any(is_uplink_port)),
                "veth" | "netkit" | "openvswitch" | "macvtap" | "ipvtap" | "dummy" | "ifb" | "vrf" | "nlmon" => false,
                _ => addressed || bare,
            }
    }

    /// A bridge of virtual machines that are not pods. They are outside clients, but no way to the node.
    fn leads_to_guests(&self, link: &Link) -> bool {
        let addresses = self.view.addresses_of(link.index);
        let in_cluster = |net: &IpNet| self.wishes.cluster_cidrs.iter().any(|cidr| cidr.contains(&net.addr()));
        self.ports(link).next().is_some()
            && self.ports(link).all(is_tap)
            && !addresses.is_empty()
            && !addresses.iter().any(in_cluster)
            && !self.faces_outside(link)
    }

    fn faces_outside(&self, link: &Link) -> bool {
        let addresses = self.view.addresses_of(link.index);
        let in_cluster = |net: &IpNet| self.wishes.cluster_cidrs.iter().any(|cidr| cidr.contains(&net.addr()));
        let subnets = || addresses.iter().filter(|net| net.prefix_len() < net.max_prefix_len());
        // A route may also lead through a pod, as to a VPN.
        let pod_side = (is_pair(link) || link.kind == "bridge") && addresses.iter().any(in_cluster);
        let reach = self.view.reach.get(&link.index);
        let certain = reach.is_some_and(|reach| !pod_side || reach.default_metric != [None; 2])
            || subnets().any(|net| self.wishes.node_ips.contains(&net.addr()));
        match link.kind.as_str() {
            // A pod's veth has no address, a lone one, or one of the cluster's.
            "veth" | "netkit" => certain || (self.wishes.devices.is_empty() && subnets().any(|net| !in_cluster(net))),
            "bridge" => {
                let uplink_port = self.ports(link).any(is_uplink_port);
                (certain && !self.ports(link).any(is_tunnel)) || (uplink_port && !addresses.is_empty())
            }
            "dummy" | "ifb" | "vrf" | "nlmon" => false,
            _ => certain || addresses.iter().any(|net| !in_cluster(net)),
        }
    }

    fn ports(&self, master: &Link) -> impl Iterator<Item = &Link> {
        self.ports.get(&master.index).into_iter().flatten().copied()
    }

    /// A veth whose other end has left for another namespace, and that carries no other device.
    fn leads_to_pod(&self, link: &Link) -> bool {
        is_pair(link) && !self.uppers.contains_key(&link.index) && self.peer(link).is_none()
    }

    /// A veth's other end, if that is in this namespace.
    fn peer(&self, link: &Link) -> Option<&Link> {
        self.view.links.get(&link.lower?).filter(|peer| peer.lower == Some(link.index))
    }

    fn no_xdp(&self, link: &Link, role: Role) -> Option<String> {
        let reason = match (role, self.wishes.xdp) {
            (Role::Pod, _) => "a pod's traffic is handled in TC".into(),
            (Role::Overlay, _) => "XDP cannot run or transmit on a tunnel".into(),
            (Role::Outside, XdpMode::Off) => "xdp is set to off".into(),
            _ if !link.ethernet => "the device has no Ethernet header".into(),
            _ if let Some(upper) = self.uppers.get(&link.index) => {
                format!("the {} device {} is on top of it, and XDP would take its packets too", upper.kind, upper.name)
            }
            (_, XdpMode::Auto) if link.kind == "veth" => {
                "auto skips veth, where XDP needs the peer to have GRO on and TX checksum offload off".into()
            }
            (_, XdpMode::Auto) if !self.faces_outside(link) && !self.wishes.names(link) => {
                "auto skips a device that is not an uplink".into()
            }
            _ if link.kind.is_empty() || link.kind == "veth" => return None,
            _ if link.kind == "bond" => "on a bond, XDP would see packets as arriving on its ports".into(),
            _ => format!("a {} device has no native XDP", link.kind),
        };
        Some(reason)
    }
}

fn is_pair(link: &Link) -> bool {
    link.kind == "veth" || link.kind == "netkit"
}

fn is_tap(link: &Link) -> bool {
    link.kind == "tun" && link.ethernet
}

fn is_uplink_port(port: &Link) -> bool {
    !is_pair(port) && !is_tunnel(port) && !is_tap(port)
}

fn is_tunnel(link: &Link) -> bool {
    TUNNELS.contains(&link.kind.as_str()) || (link.kind == "tun" && !link.ethernet)
}
