//! What the node's IPsec policies cover never leaves in the clear.

use std::{collections::BTreeMap, io::Read, os::fd::AsRawFd, thread};

use etherparse::{IpNumber, LaxSlicedPacket};
use lb_tests::*;
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::{Domain, Socket, Type};

use super::{Proxy, Site, assert_served, ip_in_both};
use crate::traffic::site::kinds;

under_each_proxy!(nothing_leaves_while_a_policy_has_no_keys);

/// Keeps every frame that crosses the link between the router and `n2`.
struct Wiretap(Socket);

impl Wiretap {
    fn new(router: &Router) -> Self {
        let socket = router.run(|| Socket::new(Domain::PACKET, Type::RAW, None)).expect("a packet socket");
        setsockopt(&socket, RcvBufForce, &(64 << 20)).expect("room for the frames");
        // SAFETY: it is plain data, for which zero is a valid value.
        let mut link: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
        (link.sll_family, link.sll_protocol) = (libc::AF_PACKET as u16, (libc::ETH_P_ALL as u16).to_be());
        link.sll_ifindex = router.ifindex("n2") as i32;
        // SAFETY: the descriptor is open, and the address is valid for the length given.
        assert_eq!(unsafe { libc::bind(socket.as_raw_fd(), (&raw const link).cast(), size_of_val(&link) as _) }, 0);
        socket.set_nonblocking(true).unwrap();
        Self(socket)
    }

    /// Asserts that no TCP or UDP has crossed to or from a pod, and returns how many packets of ESP have.
    #[track_caller]
    fn assert_nothing_in_the_clear(&self) -> usize {
        let (mut frame, mut counts) = (vec![0; 1 << 16], BTreeMap::<IpNumber, usize>::new());
        let pods = Family::BOTH.map(|family| CLUSTER_CIDR[family].parse::<ipnet::IpNet>().unwrap());
        while let Ok(length) = (&self.0).read(&mut frame) {
            let packet = LaxSlicedPacket::from_ethernet(&frame[..length]).expect("a frame");
            let (ends, protocol): ([std::net::IpAddr; 2], _) = match &packet.net {
                Some(etherparse::LaxNetSlice::Ipv4(ip)) => (
                    [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into),
                    ip.payload().ip_number,
                ),
                Some(etherparse::LaxNetSlice::Ipv6(ip)) => (
                    [ip.header().source_addr(), ip.header().destination_addr()].map(Into::into),
                    ip.payload().ip_number,
                ),
                _ => continue,
            };
            let has_a_pod = ends.iter().any(|end| pods.iter().any(|pods| pods.contains(end)));
            assert!(!has_a_pod, "{protocol:?} crossed in the clear from {} to {}", ends[0], ends[1]);
            *counts.entry(protocol).or_default() += 1;
        }
        counts.get(&IpNumber::ENCAPSULATING_SECURITY_PAYLOAD).copied().unwrap_or(0)
    }
}

/// Requires a tunnel of ESP for all that passes between `node` and `peer` and has a pod at either end.
fn require_esp(node: &Node, peer: &Node) {
    ip_in_both(node, |family| {
        let (here, there) = (node.ip(family).to_string(), peer.ip(family).to_string());
        let (our_pods, their_pods) = (&pod_cidr(node.index())[family], &pod_cidr(peer.index())[family]);
        let policy = |direction: &str, from: &str, to: &str| {
            let (first, last) = if direction == "out" { (&here, &there) } else { (&there, &here) };
            format!(
                "xfrm policy add src {from} dst {to} dir {direction} tmpl src {first} dst {last} proto esp mode tunnel\n"
            )
        };
        let mut lines = policy("out", family.pick("0.0.0.0/0", "::/0"), their_pods) + &policy("out", our_pods, &there);
        for (from, to) in [(their_pods, &here), (their_pods, our_pods), (&there, our_pods)] {
            lines += &(policy("in", from, to) + &policy("fwd", from, to));
        }
        lines
    });
}

/// The kernel holds back what it cannot encrypt yet. This needs no ESP in the machine's own kernel.
fn nothing_leaves_while_a_policy_has_no_keys(proxy: Proxy) {
    let site = proxy.site();
    let services = site.service_each();
    require_esp(site.node(1), site.node(2));
    let wiretap = Wiretap::new(site.router());
    proxy.start(&site);

    let (near, far) = services.split_at(2);
    thread::scope(|scope| {
        for ((family, protocol), from) in kinds().flat_map(|kind| site.callers().map(|from| (kind, from))) {
            for to in far.iter().flat_map(|(_, service)| site.frontends(service, family)) {
                scope.spawn(move || {
                    let answer = from.dial(to).timeout(PATIENCE / 60).try_open(protocol).and_then(|it| it.try_ask());
                    assert!(answer.is_err(), "{} got {answer:?} from {to} over {protocol}", from.name());
                });
            }
        }
    });
    site.callers().into_iter().for_each(|from| assert_served(from, near, Service::vip));
    assert_eq!(wiretap.assert_nothing_in_the_clear(), 0);
}

#[test]
fn services_work_through_real_esp_on_linux_6_1() {
    on_linux("6.1", || {
        let site = Site::before_agents(Lab::builder().nodes(2).hook(Hook::Xdp).agent_flag("--max-flows", 4096));
        let (n1, n2) = (site.node(1), site.node(2));
        let services = site.service_each();
        for (node, peer) in [(n1, n2), (n2, n1)] {
            require_esp(node, peer);
            ip_in_both(node, |family| {
                let state = |(from, to): (&Node, &Node)| {
                    let (number, ends) = (from.index(), format!("src {} dst {}", from.ip(family), to.ip(family)));
                    let key = format!("{number:02x}").repeat(20);
                    format!(
                        "xfrm state add {ends} proto esp spi 0x10{number} mode tunnel aead rfc4106(gcm(aes)) 0x{key} 128\n"
                    )
                };
                [(n1, n2), (n2, n1)].map(state).concat()
            });
        }
        let wiretap = Wiretap::new(site.router());
        site.start_agents();

        for from in site.callers().into_iter().chain([&*site.far_bridged, &**n2]) {
            assert_served(from, &services, Service::vip);
            assert_served(from, &services, Service::cluster_ip);
            // Half of the backends are on the other node.
            assert!(wiretap.assert_nothing_in_the_clear() > 100, "the traffic of {} took no tunnel", from.name());
        }
        for node in [n1, n2] {
            assert_served(site.client(), &services, |service, family| service.node_port(node, family));
        }
        assert!(wiretap.assert_nothing_in_the_clear() > 100);
    });
}
