//! Full tables, exhausted ports and floods.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use lb_tests::{Protocol::*, *};
use nix::sys::socket::{setsockopt, sockopt};

use super::site::{Site, kinds};

in_both_hooks!(
    a_full_table_refuses_only_newcomers,
    few_snat_ports_serve_many_connections,
    a_flood_of_half_open_connections_crowds_out_nobody,
    a_node_with_every_port_ephemeral_still_works,
);

const TABLE: usize = 1024;

/// The `n`th of a series of addresses that alternates between the families.
fn alternating(service: &Service, n: usize) -> SocketAddr {
    service.vip(Family::BOTH[n % 2])
}

/// An established connection, and what its backend first said.
fn hold(from: &Host, to: SocketAddr) -> (Client, Answer) {
    let client = from.tcp(to);
    let answer = client.ask();
    (client, answer)
}

#[track_caller]
fn assert_alive(held: &[(Client, Answer)]) {
    held.iter().for_each(|(client, answer)| assert_eq!(client.ask(), *answer));
}

/// Adds connections to `held` until `n1` turns one away for `reason`.
fn hold_until_refused(site: &Site, held: &mut Vec<(Client, Answer)>, to: SocketAddr, reason: Reason) {
    let before = site.node(1).counters();
    while site.node(1).counters().since(&before).drops(reason) == 0 {
        assert!(held.len() <= 2 * TABLE, "nothing was refused for {}", reason.name());
        while let Ok(client) = site.client().dial(to).timeout(Duration::from_millis(500)).try_tcp() {
            client.socket().set_read_timeout(Some(PATIENCE)).unwrap();
            let answer = client.ask();
            held.push((client, answer));
            assert!(held.len() <= 2 * TABLE, "the table has no limit");
        }
    }
}

fn a_full_table_refuses_only_newcomers(lab: Options) {
    let site = Site::new(lab.agent_flag("--max-flows", TABLE));
    let client = site.client();
    let web = site.web("web").backends([&site.near, &site.far]).apply();
    let mut held = Vec::from_iter((0..50).map(|n| hold(client, alternating(&web, n))));

    client.run(|| (0..10_000).for_each(|n| drop(client.ask(Tcp, alternating(&web, n)))));
    assert_alive(&held);

    hold_until_refused(&site, &mut held, web.vip(Family::V4), Reason::FlowTableFull);
    assert!(held.len() > TABLE * 3 / 4, "the table refused its flow number {}", held.len());
    assert_alive(&held);

    held.drain(50..).for_each(|(client, _)| client.reset());
    (0..100).for_each(|n| drop(client.ask(Tcp, alternating(&web, n))));
    assert_alive(&held);
}

fn few_snat_ports_serve_many_connections(lab: Options) {
    let site = Site::new(lab.agent_flag("--snat-ports", "20000-20063"));
    let client = site.client();
    let web = site.web("web").backends([&site.far]).apply();
    for to in Family::BOTH.map(|family| web.vip(family)) {
        client.run(|| (0..2500).for_each(|_| assert!((20000..20064).contains(&client.ask(Tcp, to).peer.port()))));

        let mut held = Vec::from_iter((0..64).map(|_| hold(client, to)));
        hold_until_refused(&site, &mut held, to, Reason::PortsExhausted);
        assert_eq!(held.len(), 64);
        assert_alive(&held);

        let (last, answer) = held.pop().unwrap();
        last.reset();
        assert_eq!(client.ask(Tcp, to), answer, "the one free port is used again");
        assert_alive(&held);
    }
}

fn a_flood_of_half_open_connections_crowds_out_nobody(lab: Options) {
    const REAL: usize = 400;
    const NOWHERE: Dual<&str> = Dual { v4: "198.19.0.0/16", v6: "2001:db8:dead::/64" };
    let site = Site::new(lab.agent_flag("--max-flows", TABLE));
    let (client, flooder) = (site.client(), site.router().outsider("flooder"));
    site.router().ip_batch(&format!("route add blackhole {}\nroute add blackhole {}", NOWHERE.v4, NOWHERE.v6));
    let web = site.web("web").backends([&site.near, &site.far]).apply();
    let held = Vec::from_iter((0..200).map(|n| hold(client, alternating(&web, n))));

    let senders = Family::BOTH.map(|family| flooder.raw_sender(family));
    let vips = Family::BOTH.map(|family| web.vip(family));
    let syn =
        |n: usize| senders[n % 2].syn((Dual::nth(NOWHERE, n as u32)[Family::BOTH[n % 2]], 40000).into(), vips[n % 2]);
    let counted = site.node(1).counting(|| (0..10 * TABLE).for_each(syn));
    let translated = counted.packets(Program::Xdp) + counted.packets(Program::TcIngress);
    assert!(translated > 5 * TABLE as u64, "the flood did not arrive: {counted:?}");

    // The flood goes on while real clients connect.
    let done = AtomicBool::new(false);
    let answered = thread::scope(|scope| {
        scope.spawn(|| (10 * TABLE..60_000).take_while(|_| !done.load(Relaxed)).for_each(syn));
        let outcomes = (0..REAL).map(|n| client.dial(vips[n % 2]).timeout(Duration::from_secs(5)).try_tcp());
        // A reset counts as a failure too: the flood can turn this small table over in the middle of a handshake.
        let answered = outcomes.filter(|opened| opened.as_ref().is_ok_and(|open| open.try_ask().is_ok())).count();
        done.store(true, Relaxed);
        answered
    });
    println!("{answered} of {REAL} new connections succeeded");
    assert!(answered * 100 >= REAL * 99, "only {answered} of {REAL} new connections succeeded");
    assert_alive(&held);
}

fn a_node_with_every_port_ephemeral_still_works(lab: Options) {
    let site = Site::before_agents(lab);
    let (n1, n2) = (site.node(1), site.node(2));
    for host in [&**n1, n2, &site.caller] {
        host.sysctl("net/ipv4/ip_local_port_range", "1024 65535");
        // Or the lab, asking whether an agent is up yet, may draw that port and connect to itself.
        host.sysctl("net/ipv4/ip_local_reserved_ports", format!("{},{}", METRICS.port(), HEALTH.port()));
    }
    site.start_agents();
    site.exchange_everywhere(&site.service_each(), 4000, 1000);

    // Translated flows and the node's own go to one backend from one address, and must never share a port.
    let _server = n2.serve(PORT);
    let on_host = site.web("on-host").backends([n2.endpoint()]).apply();
    for (family, protocol) in kinds() {
        let both = [(site.client(), on_host.vip(family)), (n1, (n2.ip(family), PORT).into())];
        // The lab would give the node's UDP sockets ports below those that SNAT shares.
        let port = |n: u16| if protocol == Udp { 57_344 + n } else { 0 };
        let open = |((from, to), n): (&(&Host, _), _)| from.dial(*to).source_port(port(n)).open(protocol);
        let clients = Vec::from_iter(both.iter().cycle().zip(0..800).map(open));
        let peers = BTreeSet::from_iter(clients.iter().map(|client| client.ask().peer));
        assert_eq!(peers.len(), clients.len());
    }
}

/// Closes a socket without a packet, so that the node keeps its flow and the test needs no descriptor for it.
fn abandon(socket: &TcpStream) {
    setsockopt(socket, sockopt::TcpRepair, &1).unwrap();
}

#[test]
fn fifty_thousand_connections_reach_one_backend() {
    const CONNECTIONS: u16 = 50_000;
    let site = Site::new(Lab::builder().nodes(2).hook(Hook::Xdp).agent_flag("--max-flows", 262_144));
    for (from, family, port) in [(site.client(), Family::V4, 9000), (&site.caller, Family::V6, 9001)] {
        let listener = site.far.run(|| TcpListener::bind((site.far.ip(family), port))).unwrap();
        let web = site.web(from.name()).backends([site.far.endpoint().port(port)]).apply();
        let to = if family == Family::V4 { web.vip(family) } else { web.cluster_ip(family) };
        let connect = |port| {
            let client = from.dial(to).source_port(port).open(Tcp);
            let (server, peer) = listener.accept().unwrap();
            [client.stream(), &server].into_iter().for_each(abandon);
            peer
        };
        let peers = from.run(|| BTreeSet::from_iter((10_000..10_000 + CONNECTIONS).map(connect)));
        assert_eq!(peers.len(), usize::from(CONNECTIONS));
    }
    assert_eq!(site.node(1).counters().all_drops(), []);
}

#[test]
fn a_service_with_no_room_fails_its_health_check() {
    let lab = Lab::builder().agent_flag("--max-services", 16).build();
    let pod = lab.node(1).pod("a");
    let crowd = Vec::from_iter((0..16).map(|n| lab.service(&format!("s{n}")).tcp(80).cluster_ip_only().submit()));
    wait_until("the table to fill", || lab.node(1).status()["services"] == 16);
    let web = lab.service("web").tcp(80).external_local().backends([&pod]).submit();
    wait_until("the newcomer to be refused", || lab.node(1).status()["refused"] == 1);
    let status = || lab.client().try_get(web.health_port(lab.node(1), Family::V4), "/healthz").ok().map(|it| it.status);
    wait_until("the health check to fail", || status() == Some(503));
    crowd[0].withdraw();
    wait_until("the health check to pass", || status() == Some(200));
    assert_eq!(lab.client().ask(Tcp, web.vip(Family::V4)).name, "a");
}
