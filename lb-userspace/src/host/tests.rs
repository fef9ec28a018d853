//! The pure parts: classification, addresses, ports and the conntrack rule.

use std::net::IpAddr;

use super::{Role::*, *};
use crate::config::{Conntrack, NodePortAddresses, NodePortKeyword, Settings, XdpMode};

#[derive(Default)]
struct Node {
    view: View,
    settings: Settings,
}

impl Node {
    fn add(&mut self, name: &str, kind: &str, addresses: &[&str]) -> &mut Link {
        let index = self.view.links.len() as u32 + 1;
        self.view.addresses.insert(index, addresses.iter().map(|net| net.parse().unwrap()).collect());
        let ethernet = !matches!(kind, "ipip" | "wireguard" | "tun");
        let link = Link { index, name: name.into(), kind: kind.into(), up: true, ethernet, ..Link::default() };
        self.view.links.entry(index).or_insert(link)
    }

    fn uplink(&mut self, name: &str, kind: &str, addresses: &[&str]) -> u32 {
        let index = self.add(name, kind, addresses).index;
        self.view.reach.insert(index, Reach { default_metric: [Some(index); 2] });
        index
    }

    fn wishes(&self) -> Wishes<'_> {
        Wishes::new(&self.settings, &[])
    }

    fn device(&self, name: &str) -> Device {
        classify(&self.view, &self.wishes()).into_values().find(|device| device.link.name == name).unwrap()
    }

    #[track_caller]
    fn assert_roles(&self, expected: &[(&str, Role)]) {
        let devices = classify(&self.view, &self.wishes());
        let roles: Vec<_> = devices.values().map(|device| (device.link.name.as_str(), device.role)).collect();
        assert_eq!(roles, expected);
    }
}

fn ips(texts: &[&str]) -> Vec<IpAddr> {
    texts.iter().map(|text| text.parse().unwrap()).collect()
}

#[test]
fn a_veth_uplink_is_told_from_routed_and_bridged_pods() {
    let mut node = Node::default();
    node.settings.cluster_cidrs = vec!["10.244.0.0/16".parse().unwrap()];
    node.add("lo", "", &[]).loopback = true;
    node.uplink("eth0", "veth", &["192.0.2.1/24"]);
    node.add("eth1", "veth", &["198.51.100.1/24"]);
    node.add("cali1", "veth", &[]);
    node.add("ptp", "veth", &["169.254.1.1/32"]);
    node.add("subnet", "veth", &["10.244.9.1/30"]);
    let bridge = node.add("cni0", "bridge", &["10.244.1.1/24"]).index;
    node.add("bridged", "veth", &[]).master = Some(bridge);
    // A route through one of its pods does not make the bridge an uplink.
    node.view.reach.insert(bridge, Reach::default());
    node.add("spare", "", &[]).up = false;
    let pods = [("cali1", Pod), ("ptp", Pod), ("subnet", Pod), ("bridged", Pod)];
    node.assert_roles(&[&[("eth0", Outside), ("eth1", Outside)], &pods[..]].concat());
}

#[test]
fn a_veth_is_no_pod_while_both_its_ends_are_here() {
    let mut node = Node::default();
    node.add("host", "veth", &[]).lower = Some(2);
    node.add("guest", "veth", &[]).lower = Some(1);
    node.assert_roles(&[]);
    node.view.links.remove(&2);
    node.assert_roles(&[("host", Pod)]);
}

#[test]
fn an_uplink_master_is_hooked_in_place_of_its_ports() {
    for (kind, port_kind) in [("bond", ""), ("bridge", ""), ("bridge", "veth")] {
        for devices in [vec![], vec!["e+".to_owned()]] {
            let mut node = Node::default();
            node.settings.devices = devices;
            let master = node.uplink("ext", kind, &["192.0.2.1/24"]);
            node.add("eth0", port_kind, &[]).master = Some(master);
            node.assert_roles(&[("ext", Outside)]);
        }
    }
}

#[test]
fn the_bare_veth_under_an_uplink_is_no_pod() {
    for kind in ["macvlan", "vlan"] {
        let mut node = Node::default();
        let lower = node.add("eth0", "veth", &[]).index;
        node.add("upper", kind, &["192.0.2.1/24"]).lower = Some(lower);
        node.assert_roles(&[("upper", Outside)]);
    }
}

#[test]
fn pods_on_a_bridge_with_a_hardware_uplink_are_hooked() {
    let mut node = Node::default();
    let bridge = node.uplink("br0", "bridge", &["192.0.2.1/24"]);
    node.add("eth0", "", &[]).master = Some(bridge);
    node.add("pod", "veth", &[]).master = Some(bridge);
    node.assert_roles(&[("br0", Outside), ("pod", Pod)]);
}

#[test]
fn an_uplink_left_out_of_the_list_is_not_taken_for_a_pod() {
    let mut node = Node::default();
    node.settings.devices = vec!["eth1".into()];
    node.uplink("eth0", "veth", &["192.0.2.1/24"]);
    node.add("eth1", "veth", &[]);
    node.add("eth10", "", &["198.51.100.1/24"]);
    node.add("pod", "veth", &["10.244.1.1/24"]);
    node.assert_roles(&[("eth1", Outside), ("pod", Pod)]);
}

#[test]
fn tunnels_are_overlays_and_snat_from_their_own_address_or_the_primary() {
    let mut node = Node::default();
    node.uplink("eth0", "", &["192.0.2.1/24", "2001:db8::1/64"]);
    node.add("flannel.1", "vxlan", &["10.244.1.0/32"]);
    node.add("wg0", "wireguard", &[]);
    node.add("tun0", "tun", &[]);
    node.add("tunl0", "ipip", &[]).up = false;
    node.assert_roles(&[("eth0", Outside), ("flannel.1", Overlay), ("wg0", Overlay), ("tun0", Overlay)]);
    let flannel = node.device("flannel.1");
    assert_eq!((flannel.address_v4, flannel.address_v6), ("10.244.1.0".parse().ok(), "2001:db8::1".parse().ok()));
    assert_eq!(node.device("wg0").address_v4, "192.0.2.1".parse().ok());
}

#[test]
fn virtual_machines_are_hooked_once_wherever_their_taps_are() {
    let mut node = Node::default();
    node.settings.cluster_cidrs = vec!["10.244.0.0/16".parse().unwrap()];
    node.add("lo", "", &["192.0.2.1/32"]).loopback = true;
    for (bridge, addresses) in [("virbr0", &["192.168.122.1/24"][..]), ("cni0", &["10.244.1.1/24"]), ("switch", &[])] {
        let master = Some(node.add(bridge, "bridge", addresses).index);
        let tap = node.add(&format!("tap-{bridge}"), "tun", &[]);
        (tap.ethernet, tap.master) = (true, master);
    }
    node.add("routed", "tun", &[]).ethernet = true;
    node.assert_roles(&[("virbr0", Outside), ("tap-cni0", Pod), ("routed", Pod)]);
    assert_eq!(primary_addresses(&node.view, &node.wishes()), ips(&["192.0.2.1"]));
    node.settings.devices = vec!["eth0".into()];
    node.assert_roles(&[("tap-virbr0", Pod), ("tap-cni0", Pod), ("routed", Pod)]);
}

#[test]
fn devices_with_no_address_or_one_of_the_clusters_get_tc_hooks() {
    let mut node = Node::default();
    node.settings.cluster_cidrs = vec!["10.244.0.0/16".parse().unwrap()];
    node.add("unnumbered", "", &[]);
    let trunk = node.add("trunk", "", &[]).index;
    node.add("shim", "macvlan", &["10.244.1.1/24"]).lower = Some(trunk);
    node.add("can0", "can", &[]).ethernet = false;
    node.assert_roles(&[("unnumbered", Outside), ("shim", Outside)]);
    assert!(node.device("unnumbered").no_xdp.is_some());
}

#[test]
fn a_services_address_on_the_node_is_never_the_nodes_own() {
    let mut node = Node::default();
    node.add("kube-ipvs0", "dummy", &["10.96.0.1/32", "10.96.0.10/32"]);
    node.add("cache", "dummy", &["169.254.20.10/32", "10.96.0.10/32"]);
    let own = node.add("own", "dummy", &["10.0.0.1/32"]).index;
    assert_eq!(node.view.local_addresses(), ips(&["10.0.0.1", "10.96.0.10", "169.254.20.10"]));
    assert_eq!(primary_addresses(&node.view, &node.wishes()), ips(&["10.0.0.1"]));
    let wide = NodePortAddresses::Cidrs(vec!["10.0.0.0/8".parse().unwrap()]);
    assert_eq!(node_port_addresses(&node.view, &node.wishes(), &wide), ips(&["10.0.0.1"]));
    assert_eq!(node.view.subnets(), [(own, "10.0.0.1/32".parse().unwrap())]);
}

#[test]
fn xdp_is_tried_only_where_it_is_safe_or_forced() {
    let mut node = Node::default();
    node.uplink("nic", "", &["192.0.2.1/24"]);
    node.uplink("veth", "veth", &["192.0.3.1/24"]);
    let trunk = node.uplink("trunk", "", &["192.0.4.1/24"]);
    node.add("trunk.10", "vlan", &["192.0.5.1/24"]).lower = Some(trunk);
    let why = |node: &Node, name| node.device(name).no_xdp.unwrap_or_default();
    assert_eq!(why(&node, "nic"), "");
    assert!(why(&node, "veth").contains("auto skips veth"));
    node.settings.xdp = XdpMode::Native;
    assert_eq!(why(&node, "veth"), "");
    assert!(why(&node, "trunk").contains("vlan device trunk.10"));
    assert!(why(&node, "trunk.10").contains("no native XDP"));
    node.settings.xdp = XdpMode::Off;
    assert!(why(&node, "nic").contains("off"));
}

#[test]
fn auto_gives_xdp_to_safe_drivers_once_it_has_work_and_does_not_take_it_back() {
    let (mut node, mut drivers) = (Node::default(), Drivers::default());
    for (driver, mtu) in [("ice", 9000), ("mlx5_core", 1500), ("mlx5_core", 9000), ("bnxt_en", 1500), ("new", 1500)] {
        let index = node.uplink(driver, "", &[]);
        node.view.links.get_mut(&index).unwrap().mtu = mtu;
        drivers.names.insert(index, driver.into());
    }
    let mut with_xdp = |mode, work| {
        let mut devices = classify(&node.view, &node.wishes());
        drivers.vet(&mut devices, mode, work);
        devices.values().map(|device| device.no_xdp.is_none()).collect::<Vec<_>>()
    };
    assert_eq!(with_xdp(XdpMode::Auto, XdpWork::None), [false; 5]);
    assert_eq!(with_xdp(XdpMode::Auto, XdpWork::Some), [true, true, false, false, false]);
    assert_eq!(with_xdp(XdpMode::Auto, XdpWork::None), [true, true, false, false, false]);
    assert_eq!(with_xdp(XdpMode::Native, XdpWork::None), [true; 5]);
}

#[test]
fn node_ports_answer_on_the_addresses_asked_for() {
    let mut node = Node::default();
    node.add("eth1", "", &["198.51.100.1/24"]);
    node.uplink("eth0", "", &["192.0.2.1/24", "192.0.2.2/24", "2001:db8::1/64"]);
    node.add("cni0", "bridge", &["10.244.1.1/24"]);
    let addresses = |node: &Node, setting| node_port_addresses(&node.view, &node.wishes(), &setting);
    assert_eq!(
        addresses(&node, NodePortAddresses::All),
        ips(&["192.0.2.1", "192.0.2.2", "198.51.100.1", "2001:db8::1"])
    );
    assert_eq!(addresses(&node, NodePortAddresses::Primary), ips(&["192.0.2.1", "2001:db8::1"]));
    let cidrs = NodePortAddresses::Cidrs(vec!["10.0.0.0/8".parse().unwrap()]);
    assert_eq!(addresses(&node, cidrs), ips(&["10.244.1.1", "2001:db8::1"]));
    let selected = |cidrs: &[&str], keywords: &[NodePortKeyword]| {
        let node_port_addresses = NodePortAddresses::Cidrs(cidrs.iter().map(|cidr| cidr.parse().unwrap()).collect());
        let node_port_keywords = keywords.iter().copied().collect();
        let settings = Settings { node_port_addresses, node_port_keywords, ..Settings::default() };
        selected_node_port_addresses(&node.view, &node.wishes(), &settings)
    };
    assert_eq!(
        selected(&[], &[NodePortKeyword::All]),
        ips(&["10.244.1.1", "127.0.0.1", "192.0.2.1", "192.0.2.2", "198.51.100.1", "2001:db8::1"])
    );
    assert_eq!(selected(&[], &[NodePortKeyword::Localhost]), ips(&["127.0.0.1"]));
    assert_eq!(
        selected(&["10.0.0.0/8"], &[NodePortKeyword::Primary, NodePortKeyword::Localhost]),
        ips(&["10.244.1.1", "127.0.0.1", "192.0.2.1", "2001:db8::1"])
    );
    assert_eq!(selected(&["127.0.0.0/8"], &[]), ips(&["127.0.0.1", "2001:db8::1"]));
    assert!(!selected(&["0.0.0.0/0"], &[]).iter().any(IpAddr::is_loopback));
    node.settings.node_ips = ips(&["192.0.2.2"]);
    assert_eq!(addresses(&node, NodePortAddresses::Primary), ips(&["192.0.2.2", "2001:db8::1"]));
    assert_eq!(node.device("eth0").address_v4, "192.0.2.2".parse().ok());
}

#[test]
fn bridged_pods_need_br_netfilter_in_their_families() {
    let mut node = Node::default();
    let bridge = node.add("cni0", "bridge", &["10.244.1.1/24"]).index;
    let gaps = |node: &Node, on: bool| {
        let devices = classify(&node.view, &node.wishes());
        bridge_netfilter_gaps(&node.view, &devices, |_| on).iter().map(|gap| gap.0).collect::<Vec<_>>()
    };
    assert!(gaps(&node, false).is_empty());
    node.add("pod", "veth", &[]).master = Some(bridge);
    assert_eq!(gaps(&node, false), ["net.bridge.bridge-nf-call-iptables"]);
    assert!(gaps(&node, true).is_empty());
}

#[test]
fn snat_takes_the_ports_that_nothing_else_can() {
    let free = |range, reserved| Ports::parse(range, reserved).unwrap().free(&(30000..=32767));
    assert_eq!(free("32768\t60999", ""), Some(vec![1024..=29999, 61000..=65535]));
    assert_eq!(free("1024\t65535", ""), None);
    assert_eq!(free("1024\t65000", "8080,30000-32767"), None);
    assert_eq!(free("1024\t65535", "29000-33000"), Some(vec![29000..=29999, 32768..=33000]));
    assert_eq!(
        free("1024\t65535", "2000,3000-3001,4000-4002,5000-5003,40000-49999"),
        Some(vec![3000..=3001, 4000..=4002, 5000..=5003, 40000..=49999])
    );
}

#[test]
fn conntrack_is_sized_as_kube_proxy_sizes_it() {
    let rule = Conntrack { max_per_core: 32_768, min: 131_072 };
    assert_eq!(conntrack::wanted(rule, 2), Some(131_072));
    assert_eq!(conntrack::wanted(rule, 16), Some(524_288));
    assert_eq!(conntrack::wanted(Conntrack { max_per_core: 0, ..rule }, 16), None);
}
