//! The host's own packets, where the socket hooks have had no say.

use std::{
    io::Read,
    net::{IpAddr, SocketAddr, UdpSocket},
};

use etherparse::{PacketBuilder, UdpHeader};
use lb_tests::{Family::*, Protocol::*, *};
use socket2::{Domain, Socket, Type};

use super::{Proxy, assert_served};
use crate::traffic::site::{Site, assert_refused, kinds};

under_each_proxy!(
    a_udp_socket_that_connected_early_is_served_and_moves,
    a_raw_socket_is_served,
    an_mptcp_socket_sees_the_frontend,
    a_dropped_connection_waits_for_a_backend
);

fn a_udp_socket_that_connected_early_is_served_and_moves(proxy: Proxy) {
    let site = proxy.site();
    let n1 = site.node(1);
    let _server = n1.serve(PORT);
    let before = site.web("before").backends([&site.near]).submit();
    let later = site.web("after").backends([&site.near]);
    let after = later.clone().submit();
    after.withdraw();
    let connect = |service| Family::BOTH.map(|family| site.frontends(service, family).map(|to| n1.udp(to)));
    let before_proxy = connect(&before);
    proxy.start(&site);
    let before_service = connect(&after);
    let after = later.apply();

    let backends = [
        ("near", site.near.endpoint()),
        ("far", site.far.endpoint()),
        ("n1", n1.endpoint()),
        ("near-br", site.near_bridged.endpoint()),
    ];
    for (name, endpoint) in backends {
        [&before, &after].iter().for_each(|service| service.set_backends([endpoint.clone()]));
        for socket in [&before_proxy, &before_service].into_iter().flatten().flatten() {
            assert_eq!(socket.next_speaker(), name, "to {}", socket.peer_addr());
        }
    }
}

fn a_raw_socket_is_served(proxy: Proxy) {
    let site = proxy.site();
    let n1 = site.node(1);
    let services = [&site.near, &site.far].map(|pod| site.web(pod.name()).backends([pod]).submit());
    proxy.start(&site);
    for (service, family) in services.iter().flat_map(|service| Family::BOTH.map(|family| (service, family))) {
        // It only keeps the kernel from refusing the answer.
        let port = n1.run(|| UdpSocket::bind((n1.ip(family), 0))).unwrap();
        let (from, to) = (port.local_addr().unwrap(), service.cluster_ip(family));
        let mut listener = n1.raw_socket(family, libc::IPPROTO_UDP);
        listener.connect(&SocketAddr::new(to.ip(), 0).into()).unwrap();
        listener.set_read_timeout(Some(PATIENCE)).unwrap();
        let builder = match (from.ip(), to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
            _ => unreachable!(),
        };
        let mut request = Vec::new();
        builder.udp(from.port(), to.port()).write(&mut request, b"raw 0\n").unwrap();
        n1.raw_sender(family).send(&request, to.ip());

        let mut answer = [0; 2000];
        let length = listener.read(&mut answer).unwrap();
        let (header, _) = UdpHeader::from_slice(&answer[family.pick(20, 0)..length]).unwrap();
        assert_eq!((header.source_port, header.destination_port), (to.port(), from.port()));
    }
}

fn an_mptcp_socket_sees_the_frontend(proxy: Proxy) {
    let site = proxy.site();
    let service = site.web("web").backends([&site.far]).submit();
    proxy.start(&site);
    for to in Family::BOTH.map(|family| service.cluster_ip(family)) {
        site.node(1).run(|| {
            let socket = Socket::new(Domain::for_address(to), Type::STREAM, Some(socket2::Protocol::MPTCP)).unwrap();
            socket.connect_timeout(&to.into(), PATIENCE).unwrap();
            assert_eq!(socket.peer_addr().unwrap().as_socket(), Some(to));
        });
    }
}

fn a_dropped_connection_waits_for_a_backend(proxy: Proxy) {
    let site = proxy.site();
    let service = site.web("web").internal_local().backends([&site.far]).submit();
    proxy.start(&site);
    let waiting = Family::BOTH.map(|family| {
        let to = service.cluster_ip(family);
        let socket = site.node(1).run(|| Socket::new(Domain::for_address(to), Type::STREAM, None)).unwrap();
        socket.set_nonblocking(true).unwrap();
        assert_eq!(socket.connect(&to.into()).unwrap_err().raw_os_error(), Some(libc::EINPROGRESS));
        assert!(socket.peer_addr().is_err(), "{to} has answered with no local backend");
        (socket, to)
    });
    service.set_backends([&site.near]);
    for (socket, to) in waiting {
        assert_eq!(eventually("the connection to open", || socket.peer_addr()).as_socket(), Some(to));
    }
}

/// A kernel socket meets no more hooks than these do.
#[test]
fn with_no_socket_hooks_the_host_is_served_by_its_packets() {
    for netfilter in ["auto", "always"] {
        let site =
            Site::new(Lab::builder().nodes(2).agent_flag("--socket-lb", "off").agent_flag("--netfilter", netfilter));
        let n1 = site.node(1);
        let services = site.service_each();
        assert_served(n1, &services, Service::cluster_ip);
        assert_served(n1, &services, |service, family| service.node_port(n1, family));

        let _server = n1.serve(PORT);
        let [own, empty] = [site.web("own").backends([n1.endpoint()]), site.web("empty")].map(ServiceSpec::apply);
        for (family, protocol) in kinds() {
            for to in site.frontends(&own, family) {
                assert_eq!(n1.dial(to).open(protocol).exchange(1000, 1000).name, "n1");
            }
            assert_refused(n1, protocol, empty.cluster_ip(family));
        }
    }
}

#[test]
fn a_port_that_went_through_a_service_can_go_straight_to_its_backend() {
    let site = Site::new(Lab::builder().nodes(2));
    let (n1, service) = (site.node(1), site.web("web").backends([&site.far]).apply());
    for family in Family::BOTH {
        for to in [service.cluster_ip(family), site.far.address(family)].repeat(2) {
            assert_eq!(n1.dial(to).source_port(40_000).open(Udp).ask().peer.port(), 40_000);
        }
    }
}

#[test]
fn node_ports_on_localhost_answer_only_the_host() {
    for netfilter in ["auto", "always"] {
        let lab = Lab::builder().nodes(2).agent_flag("--nodeport-addresses", "localhost,primary");
        let site = Site::new(lab.agent_flag("--netfilter", netfilter));
        let (n1, service) = (site.node(1), site.web("web").backends([&site.far]).apply());
        let localhost = SocketAddr::from(([127, 0, 0, 1], service.node_port_of(80)));
        for protocol in TCP_AND_UDP {
            let client = n1.dial(localhost).open(protocol);
            assert_eq!((client.next_speaker().as_str(), client.peer_addr()), ("far", localhost));
        }

        // A pod sends its node a packet for each address that only the host can mean.
        site.caller.sysctl("net/ipv4/conf/eth0/route_localnet", 1);
        site.caller.ip_batch("route del local 127.0.0.0/8 table local\nroute del local 127.0.0.1 table local");
        let counted = n1.counting(|| {
            for ip in [localhost.ip(), [192, 0, 0, 8].into()] {
                let to = SocketAddr::new(ip, localhost.port());
                site.caller.raw_sender(V4).syn((site.caller.ip(V4), 40_000).into(), to);
            }
        });
        assert_eq!(counted.flows_opened(), 0);
    }
}
