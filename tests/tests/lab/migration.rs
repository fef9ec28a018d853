//! From a live kube-proxy to Fairlead and back, by the steps of `docs/migration.md`.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicU16, Ordering},
};

use lb_tests::{Client, Family, Host, Lab, Node, Outcome, Protocol, tool, wait_until};

/// Whether a new connection to `to` is translated by netfilter, and not because Fairlead sent it there.
fn goes_through_kube_proxy(node: &Node, from: &Host, to: SocketAddr) -> bool {
    // A port of its own, so that no other connection's entry matches.
    static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);
    let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
    let client = from.dial(to).source_port(port).open(Protocol::Tcp);
    client.ask();
    let family = Family::of(to.ip()).to_string().to_lowercase();
    let entry = format!("conntrack -L -f {family} -p tcp --orig-dst {} --orig-port-src {port} --dst-nat", to.ip());
    let is_fairleads = || node.cli(&["flows", "--tcp", "--from", &client.local_addr().to_string()]).status.success();
    !node.exec(&entry).is_empty() && !is_fairleads()
}

fn there_and_back(mode: &str) {
    let lab = Lab::builder().nodes(2).api_server().without_agents().build();
    let (node, other) = (lab.node(1), lab.node(2));
    let kube_proxy = node.start_kube_proxy(mode, &[]);
    other.start_kube_proxy(mode, &[]);
    let (near, far, pod) = (node.pod("near"), other.pod("far"), node.pod("client"));
    let services =
        [("near", &near), ("far", &far)].map(|(name, pod)| lab.service(name).tcp(80).udp(80).backends([pod]).apply());
    let mut paths: Vec<(&Host, SocketAddr)> = Vec::new();
    for (service, family) in services.iter().flat_map(|service| Family::BOTH.map(|family| (service, family))) {
        paths.extend([&*pod, &**node].map(|from| (from, service.cluster_ip(family))));
        paths.extend([service.vip(family), service.node_port(node, family)].map(|to| (lab.client(), to)));
    }
    let open = |protocol| paths.iter().map(|(from, to)| from.dial(*to).open(protocol)).collect::<Vec<Client>>();
    let assert_alive = |clients: &[Client], step: &str| {
        for (client, (from, to)) in clients.iter().zip(&paths) {
            let outcome = client.try_exchange(1200, 1200);
            assert!(outcome.is_ok(), "{} to {to}, {step}: {outcome:?}", from.name());
        }
    };
    let assert_new_connections = |by_kube_proxy: bool| {
        for (from, to) in &paths {
            assert_eq!(goes_through_kube_proxy(node, from, *to), by_kube_proxy, "{} to {to}", from.name());
        }
    };
    let (old, old_udp) = (open(Protocol::Tcp), open(Protocol::Udp));
    assert_alive(&old, "under kube-proxy");
    assert_alive(&old_udp, "UDP under kube-proxy");
    assert_new_connections(true);

    let agent = node.start_agent(&[]);
    assert_new_connections(false);
    assert_alive(&old, "beside Fairlead");
    assert_alive(&old_udp, "UDP beside Fairlead");
    let new = open(Protocol::Tcp);
    kube_proxy.stop();
    assert_alive(&old, "with kube-proxy stopped");
    let leftovers = || node.cli_json(&["doctor", "--cgroup-root", node.cgroup_root().to_str().unwrap()]).to_string();
    assert!(leftovers().contains("kube-proxy --cleanup"));
    let cleanup = node.command(tool("kube-proxy")).arg("--cleanup").output().unwrap();
    assert!(!leftovers().contains("kube-proxy --cleanup"), "{cleanup:?}");
    assert_alive(&old, "with kube-proxy's rules gone");
    assert_alive(&new, "with kube-proxy's rules gone");

    node.start_kube_proxy(mode, &[]);
    agent.stop();
    lab.sync();
    let agent = node.start_agent(&["--service-proxy-name=none"]);
    wait_until("kube-proxy to get new connections", || goes_through_kube_proxy(node, paths[0].0, paths[0].1));
    assert_new_connections(true);
    assert_alive(&new, "while Fairlead drains");
    let newer = open(Protocol::Tcp);
    agent.stop();
    assert!(node.cli(&["cleanup"]).status.success());
    assert_alive(&old, "with Fairlead gone");
    assert_alive(&newer, "with Fairlead gone");
    assert_alive(&old_udp, "UDP with Fairlead gone");
}

#[test]
fn connections_survive_the_move_from_nftables_mode_and_back() {
    there_and_back("nftables");
}

#[test]
fn connections_survive_the_move_from_iptables_mode_and_back() {
    there_and_back("iptables");
}

#[test]
fn snat_keeps_clear_of_the_ports_that_kube_proxy_masqueraded_to() {
    let lab = Lab::builder().nodes(2).api_server().without_agents().build();
    let node = lab.node(1);
    node.start_kube_proxy("nftables", &[]);
    let web = lab.service("web").tcp(80).backends([&lab.node(2).pod("far")]).apply();
    let old = Family::BOTH.map(|family| lab.client().tcp(web.vip(family)));
    // The first agent ever, then one that is given other ports.
    for (family, old) in Family::BOTH.into_iter().zip(&old) {
        let seen_as = old.ask().peer;
        let spare = if seen_as.port() == 1024 { 1025 } else { 1024 };
        let ports = format!("--snat-ports={0}-{0},{spare}-{spare}", seen_as.port());
        // Masquerading may have drawn a port of the usual NodePort range.
        // kube-proxy's rules would have netfilter choose the port, in place of SNAT.
        let agent = node.start_agent(&[&ports, "--nodeport-range=600-1000", "--netfilter=never"]);
        let new = lab.client().tcp(web.vip(family));
        assert_eq!(new.ask().peer, SocketAddr::new(seen_as.ip(), spare));
        assert_eq!(lab.client().probe(Protocol::Tcp, web.vip(family)), Outcome::Silent, "no port is left");
        assert_eq!(old.ask().peer, seen_as);
        agent.stop();
    }
}
