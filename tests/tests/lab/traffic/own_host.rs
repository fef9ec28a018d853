//! The node's own sockets, and backends that are not pods.

use std::net::{IpAddr, SocketAddr};

use lb_tests::{Family::*, Protocol::*, *};

use super::site::{Site, assert_refused, kinds};

in_both_hooks!(backends_may_be_on_a_host_network_or_outside);

fn mapped(address: SocketAddr) -> SocketAddr {
    let IpAddr::V4(ip) = address.ip() else { panic!("{address} is not IPv4") };
    (ip.to_ipv6_mapped(), address.port()).into()
}

#[test]
fn the_hosts_sockets_see_only_the_frontend() {
    let site = Site::new(Lab::builder().nodes(2));
    let n1 = site.node(1);
    for (backend, service) in &site.service_each() {
        let [v4, v6] = Family::BOTH.map(|family| site.frontends(service, family));
        let counted = n1.counting(|| {
            for to in [v4, v6, v4.map(mapped)].concat() {
                for protocol in TCP_AND_UDP {
                    let client = n1.dial(to).open(protocol);
                    assert_eq!((client.exchange(4000, 4000).name.as_str(), client.peer_addr()), (backend.name(), to));
                }
                assert_eq!(n1.dial(to).unconnected().next_speaker(), backend.name());
            }
        });
        // Only the nine connected UDP sockets are balanced by their packets.
        assert!(counted.packets(Program::Socket) >= 18 && counted.flows_opened() == 9, "{counted:?}");

        // A socket that names the backend itself is not shown a frontend.
        for (family, protocol) in kinds() {
            let direct = n1.dial(backend.address(family)).open(protocol);
            assert_eq!((direct.next_speaker().as_str(), direct.peer_addr()), (backend.name(), backend.address(family)));
        }
        // NodePorts do not answer on the loopback addresses.
        for loopback in ["127.0.0.1", "::1"] {
            assert_refused(n1, Tcp, SocketAddr::new(loopback.parse().unwrap(), service.node_port_of(80)));
        }
    }
}

#[test]
fn a_connected_udp_socket_may_also_name_its_frontend() {
    let site = Site::new(Lab::builder().nodes(2));
    let dns = site.service("dns").udp(53).backends(site.backends()).apply();
    let received = || site.backends().map(|pod| pod.server().datagrams());
    for to in Family::BOTH.map(|family| dns.cluster_ip(family)).repeat(5) {
        let (client, before) = (site.node(1).udp(to), received());
        client.ask();
        client.socket().send_to(b"?", &to.into()).unwrap();
        let grown = || Vec::from_iter(received().into_iter().zip(before).map(|(now, before)| now - before));
        wait_until("both datagrams to arrive", || grown().into_iter().sum::<usize>() == 2);
        assert!(grown().contains(&2), "{:?}", grown());
    }
}

#[test]
fn the_hosts_udp_sockets_leave_a_backend_that_has_gone() {
    let site = Site::new(Lab::builder().nodes(2));
    let n1 = site.node(1);
    let dns = site.web("dns").backends([&site.near]).apply();
    let [v4, v6] = Family::BOTH.map(|family| site.frontends(&dns, family));
    let addresses = [v4, v6, v4.map(mapped)].concat();
    let connected = Vec::from_iter(addresses.iter().map(|&to| n1.udp(to)));
    let unconnected = Vec::from_iter(addresses.iter().map(|&to| n1.dial(to).unconnected()));
    let direct = n1.udp(site.near.address(V4));
    connected.iter().chain(&unconnected).for_each(|socket| assert_eq!(socket.next_speaker(), "near"));

    dns.set_backends([&site.far]);
    unconnected.iter().for_each(|socket| assert_eq!(socket.next_speaker(), "far"));
    connected.iter().for_each(|socket| assert_eq!(socket.next_speaker(), "far"));
    addresses.iter().for_each(|to| assert_eq!(n1.ask(Udp, *to).name, "far"));
    assert_eq!(direct.next_speaker(), "near");
}

/// Which of TCP and UDP leave `pod` still addressed to the ClusterIP, as a mesh's sidecar would see them.
fn leave_untranslated(pod: &Pod, service: &Service, backend: &Pod) -> [[bool; 2]; 2] {
    Family::BOTH.map(|family| {
        TCP_AND_UDP.map(|protocol| {
            let (to, ip) = (service.cluster_ip(family), family.pick("ip", "ip6"));
            pod.nft(&format!(
                "flush ruleset
                table inet sidecar {{
                    chain output {{ type filter hook output priority filter; {ip} daddr {} meta l4proto {} counter; }}
                }}",
                to.ip(),
                protocol.to_string().to_lowercase(),
            ));
            let client = pod.dial(to).open(protocol);
            assert_eq!((client.next_speaker().as_str(), client.peer_addr()), (backend.name(), to));
            !pod.exec("nft list ruleset").contains("counter packets 0 ")
        })
    })
}

#[test]
fn pods_are_balanced_at_connect_time_only_under_socket_lb_all() {
    let site = Site::new(Lab::builder().nodes(2));
    let services = site.service_each();
    for (backend, service) in &services {
        assert_eq!(leave_untranslated(&site.caller, service, backend), [[true, true]; 2]);
    }

    site.node(1).restart_agent(&["--socket-lb=all"]);
    // A pod's first connection goes per packet, which is how the node learns that the namespace is its pod's.
    site.caller.tcp(services[0].1.vip(V4)).finish();
    for (backend, service) in &services {
        assert_eq!(leave_untranslated(&site.caller, service, backend), [[false, true]; 2]);
    }
    site.exchange_everywhere(&services, 20_000, 1000);
}

#[test]
fn agents_that_share_a_cgroup_serve_only_their_own_node() {
    let site = Site::before_agents(Lab::builder().nodes(2));
    let shared = format!("--cgroup-root={}", site.sandbox().cgroup_mount().display());
    for node in site.nodes() {
        node.start_agent(&[&shared, "--socket-lb=all"]);
    }
    let web = site.web("web").internal_local().backends([&site.near, &site.far]).apply();
    for (family, protocol) in kinds() {
        for (from, backend) in [
            (&**site.node(1), "near"),
            (&site.caller, "near"),
            (site.client(), "near"),
            (site.node(2), "far"),
            (&site.far_bridged, "far"),
        ] {
            assert_eq!(from.speakers(protocol, web.cluster_ip(family), 10), [backend], "from {}", from.name());
        }
    }
}

fn backends_may_be_on_a_host_network_or_outside(lab: Options) {
    let site = Site::new(lab);
    let (n1, n2, outside) = (site.node(1), site.node(2), site.router().outsider("outside"));
    let neighbour = Host::new(site.sandbox(), outside.cgroup().clone(), "neighbour", Dual::nth(LAN_CIDR, 100));
    site.router().plug(&neighbour);

    for (backend, endpoint) in [
        (&**n1, n1.endpoint()),
        (n2, n2.endpoint()),
        (&outside, Endpoint::at(outside.addresses())),
        (&neighbour, Endpoint::at(neighbour.addresses())),
    ] {
        let _server = backend.serve(PORT);
        let service = site.web(backend.name()).backends([endpoint]).apply();
        for (family, protocol) in kinds() {
            let size = if protocol == Tcp { 200_000 } else { 1000 };
            for from in [site.client(), &site.caller, &site.near_bridged, n1, &site.far, n2] {
                for to in site.frontends(&service, family) {
                    assert_eq!(from.dial(to).open(protocol).exchange(size, size).name, backend.name());
                }
            }
        }
    }
}
