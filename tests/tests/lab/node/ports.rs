//! Ports and addresses that change only when they must.

use std::{
    net::{SocketAddr, UdpSocket},
    thread,
};

use lb_tests::{Protocol::*, *};

use super::{Proxy, SUBNET, in_both};
use crate::traffic::site::kinds;

under_each_proxy!(
    a_server_may_answer_a_pod_from_another_port,
    a_privileged_port_stays_privileged,
    connections_straight_to_a_pod_outlive_those_through_its_service,
    snat_uses_the_address_in_the_next_hops_subnet,
    the_host_may_dial_out_from_a_port_of_a_frontend_on_its_address,
);

/// As TFTP does.
fn a_server_may_answer_a_pod_from_another_port(proxy: Proxy) {
    let site = proxy.site();
    let services = [&site.near, &site.far]
        .map(|pod| (pod, site.service(pod.name()).udp(69).backends([pod.endpoint().port(69)]).submit()));
    proxy.start(&site);
    for ((pod, service), family) in services.iter().flat_map(|each| Family::BOTH.map(|family| (each, family))) {
        let bind = |host: &Host, port| {
            let socket = host.run(|| UdpSocket::bind((host.ip(family), port))).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).map(|()| socket).unwrap()
        };
        let (listener, transfer, client) = (bind(pod, 69), bind(pod, 0), bind(&site.caller, 0));
        client.send_to(b"read", service.cluster_ip(family)).unwrap();
        let (_, seen) = listener.recv_from(&mut [0; 16]).unwrap();
        assert_eq!(seen, client.local_addr().unwrap());
        transfer.send_to(b"data", seen).unwrap();
        assert_eq!(client.recv_from(&mut [0; 16]).unwrap(), (4, transfer.local_addr().unwrap()));
    }
}

/// As an NFS server demands.
fn a_privileged_port_stays_privileged(proxy: Proxy) {
    let site = proxy.site();
    let service = site.web("nfs").backends([&site.far]).submit();
    proxy.start(&site);
    let other = site.router().outsider("other");
    for (family, protocol) in kinds() {
        // The second client's port is taken, and the third's is below those that SNAT uses.
        let clients = [(site.client(), 700), (&other, 700), (site.client(), 111)]
            .map(|(from, port)| from.dial(service.vip(family)).source_port(port).open(protocol));
        for seen in clients.each_ref().map(|client| client.ask().peer) {
            assert!(seen.ip() == site.node(1).ip(family) && seen.port() < 1024, "{seen}");
        }
    }
}

fn connections_straight_to_a_pod_outlive_those_through_its_service(proxy: Proxy) {
    let site = proxy.site();
    // So few ports that nearly every connection through the Service has the port of one that is not.
    site.caller.sysctl("net/ipv4/ip_local_port_range", "2000 2099");
    let services = [&site.near, &site.far].map(|pod| (pod, site.web(pod.name()).backends([pod]).submit()));
    proxy.start(&site);
    for ((pod, service), family) in services.iter().flat_map(|each| Family::BOTH.map(|family| (each, family))) {
        let direct = Vec::from_iter((0..90).map(|_| site.caller.tcp(pod.address(family))));
        for _ in 0..200 {
            let client = site.caller.tcp(service.cluster_ip(family));
            assert_eq!(client.next_speaker(), pod.name());
            client.reset();
        }
        direct.iter().for_each(|client| assert_eq!(client.next_speaker(), pod.name()));
        direct.into_iter().for_each(Client::reset);
    }
}

/// The node has no record of these, since they were idle before their pod became an endpoint.
#[test]
fn an_older_connection_straight_to_a_pod_outlives_a_clash() {
    let site = Proxy::Fairlead(Hook::Tc).site();
    let pairs = [&site.near, &site.far].map(|pod| Family::BOTH.map(|family| (pod, family))).concat();
    let open = |to: SocketAddr| site.caller.dial(to).source_port(40_000).open(Tcp);
    let direct = Vec::from_iter(pairs.iter().map(|(pod, family)| open(pod.address(*family))));
    let services = site.service_each();
    site.start_agents();
    thread::scope(|scope| {
        for (&(pod, family), direct) in pairs.iter().zip(&direct) {
            let service = &services.iter().find(|each| each.0.name() == pod.name()).unwrap().1;
            scope.spawn(move || {
                let balanced = open(service.cluster_ip(family));
                assert_ne!(balanced.ask().peer.port(), 40_000);
                assert_eq!(direct.ask().peer.port(), 40_000);
            });
        }
    });
}

fn snat_uses_the_address_in_the_next_hops_subnet(proxy: Proxy) {
    let site = proxy.site();
    let at = |number| Dual::nth(Dual { v4: "172.20.0.0/24", v6: "fd00:20::/64" }, number);
    let neighbour = Host::new(site.sandbox(), site.client().cgroup().clone(), "storage", at(2));
    site.router().veth("storage", &neighbour, "eth0", 1500);
    site.router().ip_batch("link set storage master lan up");
    neighbour.configure("eth0", at(2), SUBNET, None);
    site.node(1).ip_batch(&in_both(|family, _| {
        format!("address add {}/{} dev eth0{}", at(1)[family], SUBNET[family], family.pick("", " nodad"))
    }));
    let _server = neighbour.serve(PORT);
    let service = site.web("storage").backends([Endpoint::at(at(2))]).submit();
    proxy.start(&site);
    for (family, protocol) in kinds() {
        assert_eq!(site.client().ask(protocol, service.vip(family)).peer.ip(), at(1)[family]);
    }
}

/// As WireGuard does, where a balancer gives Services the nodes' own addresses.
fn the_host_may_dial_out_from_a_port_of_a_frontend_on_its_address(proxy: Proxy) {
    const SHARED: u16 = 51_820;
    let site = proxy.site();
    let n1 = site.node(1);
    site.service("vpn").tcp(SHARED).udp(SHARED).vip(n1.addresses()).backends([&site.far]).submit();
    proxy.start(&site);
    let _server = site.client().serve(9000);
    for (family, protocol) in kinds() {
        let outward = n1.dial((site.client().ip(family), 9000).into()).source_port(SHARED).open(protocol);
        assert_eq!(outward.next_speaker(), "client");
        assert_eq!(site.client().ask(protocol, (n1.ip(family), SHARED).into()).name, "far");
        assert_eq!(outward.next_speaker(), "client");
    }
}
