//! Clients and backends that are not wired as a plain pod or an outside host is.

use lb_tests::*;

use super::{Proxy, SUBNET, Site, assert_served, ip_in_both};
use crate::traffic::site::kinds;

under_each_proxy!(
    a_vm_on_a_bridge_of_taps_is_served,
    a_network_behind_a_vpn_pod_is_masqueraded,
    a_backend_with_another_default_route_is_served_under_masquerade_all,
);

/// Asserts that `from` is served at every kind of frontend.
#[track_caller]
fn assert_all_served(site: &Site, from: &Host, services: &[(&Pod, Service)]) {
    (0..3).for_each(|kind| assert_served(from, services, |service, family| site.frontends(service, family)[kind]));
}

fn a_vm_on_a_bridge_of_taps_is_served(proxy: Proxy) {
    let site = proxy.site();
    let (n1, services) = (site.node(1), site.service_each());
    let at = |n| Dual::nth(Dual { v4: "172.20.0.0/24", v6: "fd00:172:20::/64" }, n);
    let vm = Host::new(site.sandbox(), site.client().cgroup().clone(), "vm", at(2));
    let _nic = Tunnel::taps_between([n1, &vm], "tap0");
    n1.ip_batch("link add virbr0 type bridge mcast_snooping 0\nlink set tap0 master virbr0");
    n1.link_up("virbr0");
    n1.configure("virbr0", at(1), SUBNET, None);
    vm.link_up("tap0");
    vm.configure("tap0", at(2), SUBNET, Some(at(1)));
    proxy.start(&site);

    assert_all_served(&site, &vm, &services);
}

/// Only the pod's own node has a route back to that network.
fn a_network_behind_a_vpn_pod_is_masqueraded(proxy: Proxy) {
    const NETWORK: Dual<&str> = Dual { v4: "10.8.0.0/24", v6: "fd00:10:8::/64" };
    let site = proxy.site();
    let (vpn, services) = (site.node(1).pod("vpn"), site.service_each());
    let roamer = Host::new(site.sandbox(), site.client().cgroup().clone(), "roamer", Dual::nth(NETWORK, 2));
    vpn.sysctl("net/ipv4/ip_forward", 1);
    vpn.sysctl("net/ipv6/conf/all/forwarding", 1);
    vpn.veth("clients", &roamer, "eth0", 1500);
    vpn.configure("clients", Dual::nth(NETWORK, 1), SUBNET, None);
    roamer.configure("eth0", roamer.addresses(), SUBNET, Some(Dual::nth(NETWORK, 1)));
    ip_in_both(site.node(1), |family| {
        format!("route add {} via {} dev {} onlink", NETWORK[family], vpn.ip(family), vpn.device())
    });
    proxy.start(&site);

    assert_all_served(&site, &roamer, &services);
    for (family, protocol) in kinds() {
        let far = services[2].1.cluster_ip(family);
        assert_eq!(roamer.ask(protocol, far).peer.ip(), site.node(1).ip(family));
        assert_eq!(vpn.ask(protocol, far).peer.ip(), vpn.ip(family));
    }
}

/// As under Multus: the pod reaches only the cluster's own addresses by `eth0`.
fn a_backend_with_another_default_route_is_served_under_masquerade_all(proxy: Proxy) {
    let site = proxy.site();
    let services = site.service_each();
    let at = |n| Dual::nth(Dual { v4: "172.21.0.0/24", v6: "fd00:172:21::/64" }, n);
    for pod in site.backends() {
        pod.ip_batch("link add net1 up type veth peer name elsewhere\nlink set elsewhere up");
        ip_in_both(pod, |family| {
            let routes = pod.exec(family.pick("ip -4 route show default", "ip -6 route show default"));
            let gateway = routes.split(' ').nth(2).expect("a gateway");
            let by_eth0 = |prefix: &str| format!("route add {prefix} via {gateway} dev eth0 onlink\n");
            by_eth0(CLUSTER_CIDR[family]) + &by_eth0(LAN_CIDR[family]) + "route delete default"
        });
        pod.configure("net1", at(2), SUBNET, Some(at(1)));
    }
    proxy.start_with(&site, &["--masquerade-all"], &["--masquerade-all"]);

    assert_all_served(&site, site.client(), &services);
    assert_all_served(&site, &site.caller, &services);
}

/// Such a bond answers different neighbours with different ports' addresses. The machine's kernel may have no bonds.
#[test]
fn a_balance_alb_bond_serves_clients_at_the_address_of_either_port() {
    on_linux("6.1", || {
        let site = Site::before_agents(Lab::builder().nodes(2).agent_flag("--max-flows", 4096));
        let (n1, router, services) = (site.node(1), site.router(), site.service_each());
        let at = |n| Dual::nth(Dual { v4: "172.16.30.0/24", v6: "fd00:172:16:30::/64" }, n);
        router.ip_batch("link add second type bridge mcast_snooping 0");
        n1.ip_batch("link add bond0 type bond mode balance-alb miimon 100");
        for port in ["eth1", "eth2"] {
            n1.veth(port, router, port, 1500);
            router.ip_batch(&format!("link set {port} master second"));
            n1.ip_batch(&format!("link set {port} down\nlink set {port} master bond0"));
        }
        n1.link_up("bond0");
        router.link_up("second");
        n1.configure("bond0", at(2), SUBNET, None);
        router.configure("second", at(1), SUBNET, None);
        let _server = n1.serve(PORT);
        n1.start_agent(&[]);

        assert_ne!(n1.mac("eth1"), n1.mac("eth2"));
        for port in ["eth1", "eth2"] {
            let mac = n1.mac(port).map(|byte| format!("{byte:02x}")).join(":");
            ip_in_both(router, |family| format!("neighbour replace {} lladdr {mac} dev second", at(2)[family]));
            // The stack takes such frames, and so would kube-proxy.
            assert_eq!(router.ask(Protocol::Tcp, (at(2).v4, PORT).into()).name, "n1");
            assert_served(router, &services, |service, family| (at(2)[family], service.node_port_of(80)).into());
        }
    });
}
