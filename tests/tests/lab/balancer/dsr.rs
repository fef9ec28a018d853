//! Direct server return, with live traffic.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use etherparse::PacketBuilder;
use lb_common::{plan::HISTORY, tunnel};
use lb_tests::{Protocol::*, *};

const TUNNEL_PORT: u16 = 6091;

fn dsr(spec: ServiceSpec) -> ServiceSpec {
    spec.tcp(80).udp(80).annotation("fairlead.dev/forwarding", "dsr")
}

fn received_bytes(node: &Node) -> u64 {
    node.link("eth0")["stats64"]["rx"]["bytes"].as_u64().unwrap()
}

fn backends_see_the_client_and_answer_it_directly(lab: &Lab, hook: Hook) {
    let (n1, client) = (lab.node(1), lab.client());
    let (near, far, bridged) = (n1.pod("near"), lab.node(2).pod("far"), lab.node(2).bridged_pod("bridged"));
    let web = dsr(lab.service("web")).apply();
    for (pod, family) in [&far, &bridged, &near].into_iter().flat_map(|pod| Family::BOTH.map(|family| (pod, family))) {
        web.set_backends([pod]);
        for protocol in TCP_AND_UDP {
            let connection = client.dial(web.vip(family)).open(protocol);
            let expected = Answer { name: pod.name().into(), peer: connection.local_addr() };
            assert_eq!(connection.ask(), expected, "{protocol} over {family}");
        }
        client.tcp(web.vip(family)).exchange(1 << 20, 1 << 20);
    }

    web.set_backends([&far]);
    for family in Family::BOTH {
        let (vip, before) = (web.vip(family), received_bytes(n1));
        let counted = n1.counting(|| drop(client.tcp(vip).exchange(0, 4 << 20)));
        assert!(received_bytes(n1) - before < 1 << 20, "the download passed through n1");
        assert_eq!(counted.packets(Program::Xdp) > 0, hook == Hook::Xdp);

        // A full-size datagram cannot fit the tunnel. The client is told so, and from then on sends it in pieces.
        let (socket, full) = (client.dial(vip).timeout(PATIENCE / 200).open(Udp), family.pick(1472, 1452));
        eventually("a full-size datagram to pass", || socket.try_exchange(full, full));
        client.udp(vip).exchange(4000, 4000);

        // Whatever is not an outsider at a VIP gets NAT.
        for from in [&*near, &*bridged, &*far, &**n1, &**lab.node(2)] {
            TCP_AND_UDP.iter().for_each(|protocol| assert_eq!(from.ask(*protocol, vip).name, "far"));
        }
        assert_ne!(client.ask(Tcp, web.node_port(n1, family)).peer.ip(), client.ip(family));
    }
}

#[test]
fn in_tc() {
    backends_see_the_client_and_answer_it_directly(&Lab::with_nodes(2), Hook::Tc);
}

#[test]
fn in_xdp() {
    backends_see_the_client_and_answer_it_directly(&Lab::builder().nodes(2).hook(Hook::Xdp).build(), Hook::Xdp);
}

#[test]
fn beside_an_overlay() {
    backends_see_the_client_and_answer_it_directly(&Lab::builder().nodes(2).vxlan().build(), Hook::Tc);
}

#[test]
fn a_node_that_never_saw_a_connection_finds_its_backend_after_many_changes() {
    for hook in Hook::BOTH {
        let lab = Lab::builder().nodes(3).hook(hook).agent_flag("--forwarding", "dsr").build();
        let pods: Vec<_> = (0..3 + HISTORY).map(|index| lab.node(1 + index % 3).pod(&format!("p{index}"))).collect();
        let web = lab.service("web").tcp(80).udp(80).backends(&pods[..3]).apply();
        let open = |index: usize| {
            let connection = lab.client().dial(web.vip(Family::BOTH[index % 2])).open(Tcp);
            let backend = connection.next_speaker();
            (connection, backend)
        };
        let connections: Vec<_> = (0..60).map(open).collect();

        // Every node picks alike, so a datagram goes to the same backend whichever node it meets.
        let sockets: Vec<_> = (0..20).map(|index| lab.client().udp(web.vip(Family::BOTH[index % 2]))).collect();
        let speakers = || sockets.iter().map(Client::next_speaker).collect::<Vec<_>>();
        let through_n1 = speakers();
        lab.router().route(VIP_CIDR, &[lab.node(2)]);
        assert_eq!(speakers(), through_n1);

        (4..=pods.len()).for_each(|count| web.set_backends(&pods[..count]));
        // The history outlasts the agent.
        lab.node(3).restart_agent(&[]);
        for node in [2, 3] {
            lab.router().route(VIP_CIDR, &[lab.node(node)]);
            for (connection, backend) in &connections {
                assert_eq!(connection.exchange(3000, 3000).name, *backend, "through n{node}");
            }
        }
    }
}

/// Sends what a node would: a datagram from `client` to `vip`, in the tunnel, for `backend`.
fn send_tunnelled(from: &Host, node: &Node, client: IpAddr, vip: SocketAddr, backend: SocketAddr) {
    let (inner, address) = match (client, vip.ip(), backend.ip()) {
        (IpAddr::V4(a), IpAddr::V4(b), IpAddr::V4(c)) => {
            (PacketBuilder::ipv4(a.octets(), b.octets(), 64), c.octets().to_vec())
        }
        (IpAddr::V6(a), IpAddr::V6(b), IpAddr::V6(c)) => {
            (PacketBuilder::ipv6(a.octets(), b.octets(), 64), c.octets().to_vec())
        }
        _ => panic!("mixed families"),
    };
    let preamble = tunnel::preamble(vip.is_ipv6()).map(u32::to_ne_bytes).concat();
    let mut packet = [&preamble[..], &backend.port().to_be_bytes(), &[0, 0], &address].concat();
    let family = Family::of(client);
    let socket = from.run(|| UdpSocket::bind((family.unspecified(), 0)).unwrap());
    inner.udp(socket.local_addr().unwrap().port(), vip.port()).write(&mut packet, b"hello").unwrap();
    socket.send_to(&packet, (node.ip(family), TUNNEL_PORT)).unwrap();
}

#[test]
fn the_tunnel_admits_only_nodes_and_local_members() {
    for hook in Hook::BOTH {
        let lab = Lab::builder().nodes(2).hook(hook).build();
        let (n1, n2) = (lab.node(1), lab.node(2));
        let (member, remote, bystander) = (n2.pod("member"), n1.pod("remote"), n2.pod("bystander"));
        let web = dsr(lab.service("web")).backends([&member, &remote]).apply();
        let plain = lab.service("plain").udp(80).backends([&bystander]).apply();

        let elsewhere = dsr(lab.service("elsewhere")).backends([&remote]).apply();

        let mut delivered = 0;
        for family in Family::BOTH {
            let (client, vip, good) = (lab.client().ip(family), web.vip(family), member.address(family));
            let cases: [(&Host, _, _, _, _); 6] = [
                (lab.client(), vip, good, n2, Reason::TunnelSource),
                (&remote, vip, good, n1, Reason::TunnelSource),
                (&bystander, vip, good, n2, Reason::TunnelSource),
                (n1, elsewhere.vip(family), bystander.address(family), n2, Reason::TunnelBackend),
                (n1, elsewhere.vip(family), remote.address(family), n2, Reason::TunnelBackend),
                (n1, plain.vip(family), bystander.address(family), n2, Reason::TunnelBackend),
            ];
            for (from, vip, backend, dropper, reason) in cases {
                let before = dropper.counters().drops(reason);
                send_tunnelled(from, n2, client, vip, backend);
                let what = format!("{reason:?} for a packet from {} to {vip} naming {backend}", from.name());
                wait_until(&what, || dropper.counters().drops(reason) == before + 1);
            }
            // Whatever the tunnel names, only a backend of the Service's on this node gets the packet.
            for named in [good, bystander.address(family), remote.address(family), (good.ip(), 22).into()] {
                send_tunnelled(n1, n2, client, vip, named);
                delivered += 1;
                wait_until("a node's packet to reach the member", || member.server().datagrams() >= delivered);
                assert_eq!([&member, &remote, &bystander].map(|pod| pod.server().datagrams()), [delivered, 0, 0]);
            }
        }
    }
}
