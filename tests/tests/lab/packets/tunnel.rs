//! Direct server return: who may use the tunnel, and how a flow is found again.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use lb_tests::{Dual, Family, testbed::*};
use lb_userspace::plan::Backend;

use super::{answers::*, paths::*, scene::*};

pub const ONLY_IF_KNOWN: u16 = 1;

#[test]
fn the_tunnel_admits_only_nodes_and_local_members() {
    tell![
        only_nodes_may_send,
        a_service_is_no_way_in,
        only_a_local_member_is_reached,
        a_backend_that_has_just_left_is_still_reached,
        xdp_with_no_headroom_leaves_the_tunnel_to_tc,
        the_tunnel_carries_no_replies,
        a_broken_tunnel_packet_is_dropped,
        other_traffic_on_the_port_is_not_ours,
        a_foreign_flow_cannot_block_the_tunnel,
        pods_and_nodes_get_nat,
        the_client_is_told_a_smaller_mss,
        a_copy_is_taken_only_where_its_flow_is,
        a_lone_candidate_gets_a_packet_with_no_flow,
        a_source_that_is_not_admitted_learns_nothing,
        a_client_with_affinity_is_found_again,
    ];
}

/// Geneve (RFC 8926) with one option, which names the backend.
pub fn encapsulated(from: Dual<IpAddr>, to: Dual<IpAddr>, backend: SocketAddr, flags: u16, inner: &[u8]) -> Packet {
    let family = Family::of(backend.ip());
    let geneve = family.pick([3, 0x40, 0x08, 0x00, 0, 0, 0, 0], [6, 0x40, 0x86, 0xdd, 0, 0, 0, 0]);
    let option = [0xff, 0xfa, 0x81, family.pick(2, 5)];
    let data = [&backend.port().to_be_bytes()[..], &flags.to_be_bytes(), &octets(backend.ip())].concat();
    let outer = Packet::new(from.at(family, ENTROPY), to.at(family, TUNNEL_PORT), Transport::Udp { checksum: false });
    Packet { payload: [&geneve[..], &option, &data, inner].concat(), ..outer }
}

/// A packet that would open a flow on [`DSR_OUT`], and the backend to name.
fn genuine(scene: &Scene) -> (Packet, SocketAddr) {
    (scene.opening(scene.at(CLIENT, 40_000), scene.at(VIP, 84)), scene.at(POD_B, 8084))
}

fn from_peer(scene: &Scene, backend: SocketAddr, flags: u16, inner: &Packet) -> Fate {
    scene.arrive(&ETH0, &encapsulated(PEERS[0], NODE, backend, flags, &inner.bytes()))
}

fn only_nodes_may_send(scene: &mut Scene) {
    let (inner, backend) = genuine(scene);
    for flow_is_open in [false, true] {
        for (what, device, from, to) in [
            ("an outside address", &ETH0, CLIENT, NODE),
            ("a pod on another node", &ETH0, REMOTE_POD, NODE),
            ("a pod behind the overlay", &OVERLAY, OVERLAY_POD, NODE),
            ("a pod here", &VETH_A, POD_A, NODE),
            ("a pod here with a Node's address", &VETH_A, PEERS[0], NODE),
            ("a pod here, which masquerading would pass off to a peer", &VETH_A, POD_A, PEERS[0]),
        ] {
            let packet = encapsulated(from, to, backend, 0, &inner.bytes());
            assert_eq!(scene.arrive(device, &packet), dropped(Reason::TunnelSource), "{what}");
            let first = device.arriving(&with_fragment_room(packet).fragments(64)[0]);
            assert_eq!(scene.ingress(device, &first), dropped(Reason::TunnelSource), "{what}, in fragments");
        }
        assert_eq!(scene.states().len(), usize::from(flow_is_open));
        DSR_OUT.start(scene);
    }
}

fn with_fragment_room(mut packet: Packet) -> Packet {
    packet.payload.extend([0; 64]);
    packet
}

fn a_service_is_no_way_in(scene: &mut Scene) {
    if scene.tcp() {
        return;
    }
    for node in [NODE, PEERS[0]] {
        let address = scene.serve(&[remote(scene.at(node, TUNNEL_PORT))], |_| {});
        for (device, client) in [(&ETH0, CLIENT), (&VETH_A, POD_A)] {
            let packet = scene.opening(scene.at(client, 40_000), address);
            assert_eq!(scene.arrive(device, &packet), dropped(Reason::TunnelSource));
        }
    }
}

fn only_a_local_member_is_reached(scene: &mut Scene) {
    let (inner, backend) = genuine(scene);
    for (what, frontend, backend) in [
        ("a member on another node", scene.at(VIP, 83), scene.at(REMOTE_POD, 8084)),
        ("a member of a frontend without DSR", scene.at(VIP, 80), scene.at(POD_B, 8080)),
        ("no frontend", backend, backend),
    ] {
        let fate = from_peer(scene, backend, 0, &inner.between(inner.from, frontend));
        assert_eq!(fate, dropped(Reason::TunnelBackend), "{what}");
    }
    assert_eq!(scene.states(), [""; 0]);
    // The sender's plan may be newer or older than this node's, so a member stands in for whatever else is named.
    for named in [scene.at(POD_A, 8084), scene.at(POD_B, 22), scene.at(NODE, 22)] {
        assert_eq!(ends(&from_peer(scene, named, 0, &inner).frame).1, backend, "for {named}");
        scene.forget();
    }
}

fn a_backend_that_has_just_left_is_still_reached(scene: &mut Scene) {
    let backend = scene.at(POD_B, 80);
    let serve = |scene: &mut Scene, backend| scene.serve(&[backend], |frontend| frontend.options.dsr = true);
    let address = serve(scene, local(backend));
    let inner = scene.opening(scene.at(CLIENT, 40_000), address);
    serve(scene, peer_backend(scene, 0));
    assert_eq!(ends(&from_peer(scene, backend, 0, &inner).frame).1, backend);
    scene.forget();
    serve(scene, peer_backend(scene, 1));
    assert_eq!(from_peer(scene, backend, 0, &inner), dropped(Reason::TunnelBackend));
}

fn xdp_with_no_headroom_leaves_the_tunnel_to_tc(scene: &mut Scene) {
    let first = scene.opening(scene.at(CLIENT, 40_000), scene.at(VIP, 83));
    for packet in [&first, &first.flagged(ACK), &first.flagged(ACK), &first.flagged(ACK)] {
        let frame = ETH0.arriving(&packet.bytes());
        assert_eq!(scene.run(Xdp, &ETH0, &frame, Extras { metadata: 188, ..Extras::default() }), passed(frame.clone()));
        assert_eq!(scene.run(TcIngress, &ETH0, &frame, Extras::default()).verdict, Verdict::Sent);
    }
}

/// Whatever flow the inner packet matches, it must not reach the stack as it is.
fn the_tunnel_carries_no_replies(scene: &mut Scene) {
    let backend = genuine(scene).1;
    for leg in [DSR_OUT.establish(scene)[1], NAT.establish(scene)[1], FOREIGN.establish(scene)[0]] {
        for packet in [leg.packet(scene), leg.packet(scene).flagged(SYN)] {
            assert_eq!(from_peer(scene, backend, 0, &packet), dropped(Reason::TunnelBackend), "{}", leg.name);
        }
        leg.check(scene, &leg.packet(scene));
    }
}

fn a_broken_tunnel_packet_is_dropped(scene: &mut Scene) {
    let (inner, backend) = genuine(scene);
    let whole = encapsulated(PEERS[0], NODE, backend, 0, &inner.bytes());
    for length in 12..whole.payload.len() {
        let cut = Packet { payload: whole.payload[..length].into(), ..whole.clone() };
        assert_eq!(scene.arrive(&ETH0, &cut), dropped(Reason::TunnelMalformed), "cut to {length}");
    }
    let other = scene.family.pick(Family::V6, Family::V4);
    let ping = Packet::icmp(inner.from.ip(), inner.to.ip(), scene.family.pick((8, 0), (128, 0)), 0, &[]);
    let mut cases = vec![ping, inner.between(CLIENT.at(other, 1), VIP.at(other, 84)).carrying(40)];
    if scene.family == Family::V6 {
        cases.push(inner.between("[::ffff:198.18.1.2]:1".parse().unwrap(), inner.to));
    }
    for inner in cases {
        assert_eq!(from_peer(scene, backend, 0, &inner), dropped(Reason::TunnelMalformed), "{inner:?}");
    }
    let first = ETH0.arriving(&with_fragment_room(whole.clone()).fragments(64)[0]);
    assert_eq!(scene.ingress(&ETH0, &first), dropped(Reason::TunnelMalformed));
    assert_eq!(scene.arrive(&ETH0, &super::shapes::with_options(whole)), dropped(Reason::TunnelMalformed));
    assert_eq!(scene.states(), [""; 0]);
}

fn other_traffic_on_the_port_is_not_ours(scene: &mut Scene) {
    let (inner, backend) = genuine(scene);
    let passing_through = encapsulated(PEERS[0], PEERS[1], backend, 0, &inner.bytes());
    scene.assert_untouched("for another Node", &ETH0, &ETH0.arriving(&passing_through.bytes()));
    let plain = scene.opening(scene.at(CLIENT, 40_000), scene.at(NODE, TUNNEL_PORT)).carrying(100);
    scene.assert_untouched("not Geneve", &ETH0, &ETH0.arriving(&plain.bytes()));
    let outward = scene.opening(scene.at(POD_A, 40_000), scene.at(CLIENT, TUNNEL_PORT));
    scene.assert_untouched("from a pod to the outside", &VETH_A, &VETH_A.arriving(&outward.bytes()));
}

/// A masqueraded pod can send from the tunnel's port. No flow held for it may swallow the tunnel's packets.
fn a_foreign_flow_cannot_block_the_tunnel(scene: &mut Scene) {
    let frame = ETH0.leaving(&Packet::udp(scene.at(NODE, TUNNEL_PORT), scene.at(PEERS[0], ENTROPY)).bytes());
    assert_eq!(scene.egress(&ETH0, &frame), passed(frame));
    DSR_OUT.establish(scene);
}

fn pods_and_nodes_get_nat(scene: &mut Scene) {
    let (frontend, backend) = (DSR_IN.frontend, DSR_IN.backend);
    Path { frontend, backend, ..POD_TO_REMOTE }.establish(scene);
    Path { frontend, backend, client: (PEERS[1], 40_000), ..NAT }.establish(scene);
    Path { frontend, backend, client: (dual(10, 244, 9, 2), 40_000), ..NAT }.establish(scene);
}

fn the_client_is_told_a_smaller_mss(scene: &mut Scene) {
    if !scene.tcp() {
        return;
    }
    let limit = scene.family.pick(1500 - 48 - 40, 1500 - 80 - 60);
    // Arriving at the backend's own node changes nothing, as later packets may come by another.
    let straight = Path { client: (CLIENT, 1), seen_as: (CLIENT, 1), request: DNAT.request, ..DSR_OUT };
    for (path, limit) in [(&DSR_OUT, limit), (&straight, limit), (&DNAT, u16::MAX)] {
        let reply = path.start(scene)[1];
        let layouts: [(&[u8], &[u8]); 3] = [(&[], &[]), (&[1], &[1, 1, 1]), (&[4, 2, 3, 3, 7], &[0, 0, 0])];
        for ((before, after), offered) in layouts.into_iter().flat_map(|layout| [(layout, 1460), (layout, 536)]) {
            let offering = |mss: u16| {
                let options = [before, &[2, 4], &mss.to_be_bytes(), after].concat();
                let transport =
                    Transport::Tcp { flags: SYN | ACK, sequence: 5, acknowledged: 1001, window: 9, options };
                Packet { transport, ..reply.packet(scene) }
            };
            reply.check_bytes(scene, &offering(offered).bytes(), &reply.output(&offering(offered.min(limit))).bytes());
        }
    }
}

fn a_copy_is_taken_only_where_its_flow_is(scene: &mut Scene) {
    let (first, backend) = genuine(scene);
    for packet in [&first, &first.flagged(ACK)] {
        assert_eq!(from_peer(scene, backend, ONLY_IF_KNOWN, packet), dropped(Reason::SecondChanceMiss));
    }
    let leg = DSR_OUT.establish(scene)[0];
    let packet = leg.packet(scene);
    // The sender may know only of a newer backend on this node.
    let fate = from_peer(scene, scene.at(POD_A, 1), ONLY_IF_KNOWN, &packet);
    assert_eq!(fate, leg.delivered(&leg.output(&packet).bytes()));
}

fn a_lone_candidate_gets_a_packet_with_no_flow(scene: &mut Scene) {
    let leg = DSR_IN.start(scene)[0];
    scene.forget();
    let about_a_reply = error(TOO_BIG, 1280, &leg.packet(scene).reply()).bytes();
    leg.check_bytes(scene, &about_a_reply, &about_a_reply);
    leg.check(scene, &leg.packet(scene));
    if !scene.tcp() {
        return;
    }
    // With every candidate on this node, the flow would be known here.
    let stray = Packet::tcp(leg.before.0, scene.at(VIP, 84), ACK);
    for packet in [stray.clone(), stray.flagged(FIN).carrying(5)] {
        let reset = answered(Reason::NoFlow, &ETH0, &refusal(&packet));
        assert_eq!(scene.arrive(&ETH0, &packet), reset);
        assert_eq!(from_peer(scene, genuine(scene).1, 0, &packet), reset);
    }
    assert_eq!(scene.arrive(&ETH0, &stray.flagged(RST)), dropped(Reason::NoFlow));
}

/// The nth peer's backend.
pub fn peer_backend(scene: &Scene, n: usize) -> Backend {
    on_node(scene.at(dual(10, 244, 20 + n as u8, 2), 80), PEERS[n][scene.family])
}

/// A node that has no record of the flows stands for one that never saw them.
fn a_client_with_affinity_is_found_again(scene: &mut Scene) {
    let backends = [0, 1, 2].map(|peer| peer_backend(scene, peer));
    let address = scene.serve(&backends, |frontend| {
        (frontend.options.dsr, frontend.options.affinity) = (true, Some(Duration::from_secs(60)));
    });
    let openings = Vec::from_iter((40_000..40_012).map(|port| scene.opening(scene.at(CLIENT, port), address)));
    let node_of = |packet: &Packet| {
        let frame = scene.arrive(&ETH0, packet).frame;
        frame[scene.family.pick(30..34, 38..54)].to_vec()
    };
    let chosen = Vec::from_iter(openings.iter().map(node_of));
    assert!(chosen.iter().all(|node| *node == chosen[0]));
    scene.forget();
    assert_eq!(Vec::from_iter(openings.iter().map(|packet| node_of(&packet.flagged(ACK)))), chosen);
}

/// Not by a packet from the middle of a flow either.
fn a_source_that_is_not_admitted_learns_nothing(scene: &mut Scene) {
    let range = scene.family.pick("192.0.2.0/24", "2001:db8::/32").parse().unwrap();
    let (far, near) = (peer_backend(scene, 0), local(scene.at(POD_B, 80)));
    for (backend, dsr) in [(far, true), (near, true), (far, false)] {
        let address = scene.serve(&[backend], |frontend| {
            (frontend.options.dsr, frontend.source_ranges) = (dsr, Some([range].into()));
        });
        let first = scene.opening(scene.at(CLIENT, 40_000), address);
        for packet in [first.flagged(ACK), first] {
            assert_eq!(scene.arrive(&ETH0, &packet), dropped(Reason::SourceNotAllowed));
        }
    }
    assert_eq!(scene.states(), [""; 0]);
}
