//! The host changes under a running agent: devices, addresses, MTUs, routes, neighbours and port ranges.

use std::{io::ErrorKind, net::SocketAddr};

use lb_tests::{Family::*, Protocol::*, *};
use nix::sys::signal::Signal;

use crate::restart::Cluster;

/// Waits until both Services' NodePorts answer at `address`, over TCP and UDP.
#[track_caller]
fn wait_for_node_ports(cluster: &Cluster, from: &Host, address: impl ToString) {
    let address = address.to_string().parse().unwrap();
    for (service, name) in [(&cluster.local, "near"), (&cluster.remote, "far")] {
        let to = SocketAddr::new(address, service.node_port_of(80));
        for protocol in [Tcp, Udp] {
            eventually(&format!("{protocol} to {to}"), || {
                let client = from.dial(to).timeout(std::time::Duration::from_millis(300)).try_open(protocol)?;
                client.try_ask().map(|answer| assert_eq!(answer.name, name))
            });
        }
    }
}

#[track_caller]
fn wait_for_node_addresses(cluster: &Cluster) {
    for family in Family::BOTH {
        wait_for_node_ports(cluster, cluster.lab.client(), cluster.n1().ip(family));
    }
}

/// Puts back the routes to `n2`'s pods, which went with the device, and has the link forget `n1`'s old MAC address.
fn restore_routes(cluster: &Cluster, device: &str) {
    let n2 = cluster.lab.node(2);
    let route = |family| format!("route replace {} via {} dev {device}\n", pod_cidr(2)[family], n2.ip(family));
    cluster.n1().ip_batch(&Family::BOTH.map(route).concat());
    cluster.lab.router().exec("ip neighbour flush dev lan");
    n2.exec("ip neighbour flush dev eth0");
}

fn move_addresses(cluster: &Cluster, from: &str, to: &str) {
    let n1 = cluster.n1();
    n1.ip_batch(&format!("address flush dev {from} scope global\nroute flush dev {from}"));
    n1.exec(&format!("ip -6 route flush ::/0 dev {from}"));
    n1.link_up(to);
    n1.configure(to, n1.addresses(), Dual { v4: 24, v6: 64 }, Some(cluster.lab.router().addresses()));
    restore_routes(cluster, to);
}

#[test]
fn node_ports_follow_recreated_renamed_and_added_devices_and_addresses() {
    for hook in Hook::BOTH {
        let cluster = Cluster::new(Lab::builder().hook(hook), &[]);
        let (n1, router) = (cluster.n1(), cluster.lab.router());
        let links = names_in(&n1.pin_dir().join("links")).len();

        n1.ip_batch("link delete eth0");
        router.plug(n1);
        restore_routes(&cluster, "eth0");
        wait_for_node_addresses(&cluster);
        assert_eq!(names_in(&n1.pin_dir().join("links")).len(), links, "the old device's pins are gone");
        assert_eq!(n1.programs_on("eth0").xdp.is_some(), hook == Hook::Xdp);

        n1.ip_batch("link set eth0 down\nlink set eth0 name uplink");
        move_addresses(&cluster, "uplink", "uplink");
        wait_for_node_addresses(&cluster);
        wait_until("the new name in the status", || n1.device_status("uplink")["role"] == "outside");

        n1.veth("eth1", router, "second", 1500);
        router.ready_for_xdp_peer("second");
        let subnet = Dual { v4: 24, v6: 64 };
        router.configure("second", Dual::parse("172.16.0.1", "fd00:172::1"), subnet, None);
        n1.configure("eth1", Dual::parse("172.16.0.2", "fd00:172::2"), subnet, None);
        n1.ip_batch("address add 192.168.0.99/24 dev uplink\naddress add fd00:192:168::99/64 dev uplink nodad");
        for address in ["172.16.0.2", "fd00:172::2", "192.168.0.99", "fd00:192:168::99"] {
            wait_for_node_ports(&cluster, router, address);
        }
        for family in Family::BOTH {
            let source = cluster.lab.client().ask(Tcp, cluster.remote.vip(family)).peer.ip();
            assert_eq!(source, n1.ip(family), "a new address does not become the SNAT source");
        }
        n1.assert_one_program_per_hook(&["uplink", "eth1"]);
    }
}

#[test]
fn the_uplink_may_become_a_bridge_or_a_macvlan() {
    let cluster = Cluster::new(Lab::builder().hook(Hook::Xdp), &[]);
    let n1 = cluster.n1();
    n1.ip_batch("link add br0 type bridge mcast_snooping 0\nlink set eth0 master br0");
    move_addresses(&cluster, "eth0", "br0");
    wait_for_node_addresses(&cluster);
    wait_until("the port to lose its hooks", || n1.programs_on("eth0") == Attached::default());

    n1.ip_batch("link delete br0\nlink add mv0 link eth0 type macvlan mode bridge");
    move_addresses(&cluster, "eth0", "mv0");
    wait_for_node_addresses(&cluster);
    wait_until("the lower device to have no hooks", || n1.programs_on("eth0") == Attached::default());
    assert_eq!(cluster.lab.client().tcp(cluster.remote.vip(V4)).exchange(300_000, 300_000).name, "far");
}

#[test]
fn jumbo_frames_get_multi_buffer_xdp_at_the_start_or_later() {
    let cluster = Cluster::new(Lab::builder().hook(Hook::Xdp).mtu(9000), &[]);
    let (n1, router, client) = (cluster.n1(), cluster.lab.router(), cluster.lab.client());
    let set_mtu = |mtu: u32| {
        n1.ip_batch(&format!("link set eth0 mtu {mtu}"));
        router.ip_batch(&format!("link set n1 mtu {mtu}"));
        wait_until("the agent to see the MTU", || n1.device_status("eth0")["mtu"] == mtu);
    };
    let jumbo_frames_pass = || {
        let eth0 = n1.device_status("eth0");
        assert!(eth0["xdp"] == "native" && eth0["reason"].to_string().contains("multi-buffer at MTU 9000"), "{eth0}");
        for service in [&cluster.local, &cluster.remote] {
            for family in Family::BOTH {
                client.udp(service.vip(family)).exchange(8000, 8000);
                client.tcp(service.vip(family)).exchange(300_000, 300_000);
            }
        }
    };
    jumbo_frames_pass();

    set_mtu(1500);
    n1.agent().stop();
    assert!(n1.cli(&["cleanup"]).status.success());
    n1.start_agent(&[]);
    assert_eq!(n1.device_status("eth0")["reason"], "the driver runs XDP");
    set_mtu(9000);
    jumbo_frames_pass();
}

#[test]
fn xdp_transmits_only_while_the_driver_can() {
    let cluster = Cluster::new(Lab::builder().hook(Hook::Xdp), &[]);
    for (gro, transmits) in [("off", false), ("on", true)] {
        cluster.lab.router().exec(&format!("ethtool -K n1 gro {gro}"));
        wait_until("the agent to notice", || cluster.n1().device_status("eth0")["xdpTransmit"] == transmits);
        assert_eq!(cluster.lab.client().tcp(cluster.remote.vip(V4)).exchange(100_000, 100_000).name, "far");
    }
}

#[test]
fn open_flows_follow_a_new_route_and_a_new_mac_address() {
    for hook in Hook::BOTH {
        let cluster = Cluster::new(Lab::builder().hook(hook), &[]);
        let (n1, n2, router) = (cluster.n1(), cluster.lab.node(2), cluster.lab.router());
        let flows = Family::BOTH.map(|family| cluster.lab.client().tcp(cluster.remote.vip(family)));
        let all_answer = || flows.iter().for_each(|flow| assert_eq!(flow.next_speaker(), "far"));
        all_answer();

        let mac = "02:00:00:00:77:77";
        n2.ip_batch(&format!("link set eth0 address {mac}"));
        let neighbour = |family| format!("neighbour replace {} lladdr {mac} dev eth0 nud stale\n", n2.ip(family));
        n1.ip_batch(&Family::BOTH.map(neighbour).concat());
        all_answer();

        router.route(Dual { v4: &pod_cidr(2).v4, v6: &pod_cidr(2).v6 }, &[n2]);
        let route = |family| format!("route replace {} via {}\n", pod_cidr(2)[family], router.ip(family));
        n1.ip_batch(&Family::BOTH.map(route).concat());
        router.exec("ip neighbour flush dev lan");
        router.nft(
            "table inet seen { chain forward { type filter hook forward priority 0; iif lan oif lan counter; }; }",
        );
        wait_until("the flows to go through the router", || {
            all_answer();
            !router.exec("nft list table inet seen").contains("packets 0 ")
        });
    }
}

#[test]
fn nothing_is_missed_when_netlink_overruns() {
    let cluster = Cluster::new(Lab::builder(), &[]);
    let n1 = cluster.n1();
    let doomed = n1.pod("doomed");
    let pin = n1.pin_dir().join(format!("links/{}-ingress", n1.ifindex(&doomed.device())));

    n1.agent().signal(Signal::SIGSTOP);
    let route = |n: u32| format!("route add blackhole 100.64.{}.{}/32\n", n >> 8, n & 255);
    let flood = n1.sandbox().unique_path("routes");
    std::fs::write(&flood, (0..8000).map(route).collect::<String>()).unwrap();
    n1.exec(&format!("ip -batch {}", flood.display()));
    let unseen = n1.plug_pod("unseen", Wiring::Routed);
    n1.ip_batch(&format!("link delete {}\naddress add 192.168.0.99/24 dev eth0", doomed.device()));
    n1.agent().signal(Signal::SIGCONT);

    n1.wait_attached(&unseen.device());
    assert_eq!(unseen.ask(Tcp, cluster.remote.cluster_ip(V4)).name, "far");
    wait_for_node_ports(&cluster, cluster.lab.client(), "192.168.0.99");
    wait_until("the overrun to be counted", || n1.status()["netlinkOverruns"].as_u64() > Some(0));
    assert!(!pin.exists());
}

#[test]
fn snat_follows_the_local_port_range_even_when_it_leaves_no_port() {
    let cluster = Cluster::new(Lab::builder(), &[]);
    let n1 = cluster.n1();
    for (sysctl, value, ports) in [
        ("net/ipv4/ip_local_port_range", "1024 65535", 57344..=65535),
        ("net/ipv4/ip_local_reserved_ports", "40000-44999", 40000..=44999),
    ] {
        n1.sysctl(sysctl, value);
        let shown = serde_json::json!([format!("{}-{}", ports.start(), ports.end())]);
        wait_until("the agent to notice", || n1.status()["snatPorts"] == shown);
        for protocol in [Tcp, Udp] {
            let source = cluster.lab.client().ask(protocol, cluster.remote.vip(V4)).peer;
            assert!(ports.contains(&source.port()), "{source}");
        }
    }
}

/// Such a socket would have no route to its frontend, so it is given a backend when it connects.
#[test]
fn with_no_default_route_the_hosts_connected_udp_sockets_are_aborted_with_their_backend() {
    let lab = Lab::builder().nodes(1).without_agents().build();
    let n1 = lab.node(1);
    n1.exec("ip -4 route del default");
    n1.exec("ip -6 route del default");
    n1.start_agent(&[]);
    let (a, b) = (n1.pod("a"), n1.pod("b"));
    let [moving, steady] = ["moving", "steady"].map(|name| lab.service(name).udp(53).backends([&a]).apply());
    let stale = Family::BOTH.map(|family| n1.udp(moving.cluster_ip(family)));
    let spared = [n1.udp(steady.cluster_ip(V4)), n1.udp(a.address(V4))];
    stale.iter().chain(&spared).for_each(|socket| assert_eq!(socket.next_speaker(), "a"));

    moving.set_backends([&b]);
    for socket in &stale {
        let error = eventually("the socket to be aborted", || socket.socket().take_error().unwrap().ok_or("no error"));
        assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
    }
    spared.iter().for_each(|socket| assert_eq!(socket.next_speaker(), "a"));
    assert_eq!(n1.ask(Udp, moving.cluster_ip(V4)).name, "b");
}

#[test]
fn conntrack_keeps_half_closed_connections_for_at_least_an_hour() {
    const TIMEOUT: &str = "net/netfilter/nf_conntrack_tcp_timeout_close_wait";
    let lab = Lab::builder().nodes(2).without_agents().build();
    lab.node(2).sysctl(TIMEOUT, "7200");
    lab.start_agents();
    let seconds = [1, 2].map(|node| lab.node(node).read(&format!("/proc/sys/{TIMEOUT}")).trim().to_owned());
    assert_eq!(seconds, ["3600", "7200"]);
}
