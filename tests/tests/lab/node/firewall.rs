//! The node's firewall judges a Service's traffic.

use std::net::{SocketAddr, UdpSocket};

use lb_tests::*;

use super::{Path, Proxy, assert_served, in_both, names_always};
use crate::traffic::site::{assert_dropped, kinds};

under_each_proxy!(
    node_ports_that_are_closed_ahead_of_dnat_stay_closed,
    a_banned_client_reaches_no_backend,
    a_firewall_that_admits_only_dnat_admits_services,
    the_tftp_helper_translates_an_answer_from_a_new_port,
);

/// As Talos and Calico's preDNAT policy close them.
fn node_ports_that_are_closed_ahead_of_dnat_stay_closed(proxy: Proxy) {
    let site = proxy.site();
    let (n1, services) = (site.node(1), site.service_each());
    n1.nft(
        "table inet host {
            chain prerouting {
                type filter hook prerouting priority -110
                iifname eth0 ct state new meta l4proto { tcp, udp } th dport 30000-32767 drop
            }
        }",
    );
    proxy.start(&site);

    let to_node_ports = |(family, protocol)| {
        services.each_ref().map(|(_, service)| (site.client(), protocol, service.node_port(n1, family)))
    };
    assert_dropped(kinds().flat_map(to_node_ports));
    assert_served(site.client(), &services, Service::vip);
    assert_served(site.client(), &services, |service, family| service.node_port(site.node(2), family));
    assert_served(&site.caller, &services, |service, family| service.node_port(n1, family));
}

/// The bans come and go while the proxy runs.
fn a_banned_client_reaches_no_backend(proxy: Proxy) {
    let site = proxy.site();
    let (n1, banned, services) = (site.node(1), site.router().outsider("banned"), site.service_each());
    proxy.start(&site);

    let check = |ban: &dyn Fn(), lift: &dyn Fn()| {
        proxy.wait_for_path(&site, &services[2].1, Path::Direct);
        assert_served(&banned, &services, Service::vip);
        ban();
        proxy.wait_for_path(&site, &services[2].1, Path::Netfilter);
        let mut requests = Vec::new();
        for ((family, protocol), (_, service)) in kinds().flat_map(|kind| services.iter().map(move |it| (kind, it))) {
            requests.extend(site.frontends(service, family).map(|to| (&banned, protocol, to)));
        }
        assert_dropped(requests);
        assert_served(site.client(), &services, Service::vip);
        lift();
    };
    for (hook, table) in [("prerouting", "raw"), ("forward", "filter")] {
        let rules = in_both(|family, ip| format!("{ip} saddr {} drop", banned.ip(family)));
        let ban = format!("table inet ban {{\nchain ban {{\ntype filter hook {hook} priority {table}\n{rules}}}\n}}");
        check(&|| n1.nft(&ban), &|| n1.nft("delete table inet ban"));

        for variant in ["nft", "legacy"] {
            let edit = |verb: &str| {
                for family in Family::BOTH {
                    let (program, chain) = (family.pick("iptables", "ip6tables"), hook.to_uppercase());
                    n1.exec(&format!(
                        "{program}-{variant} -w -t {table} {verb} {chain} -s {} -j DROP",
                        banned.ip(family)
                    ));
                }
            };
            check(&|| edit("-A"), &|| edit("-D"));
        }
    }
}

/// Starts the proxy as one who follows its advice would: on a node like this one, that is `netfilter: always`.
fn start_as_advised(proxy: Proxy, site: &super::Site) {
    proxy.start(site);
    if proxy != Proxy::KubeProxy {
        assert!(names_always(site, "doctor"), "doctor does not name `netfilter: always`");
        wait_until("status to name `netfilter: always`", || names_always(site, "status"));
        site.node(1).restart_agent(&["--netfilter=always"]);
    }
}

/// As firewalld's forward chain does.
fn a_firewall_that_admits_only_dnat_admits_services(proxy: Proxy) {
    let site = proxy.site();
    let services = site.service_each();
    site.node(1).nft(
        "table inet zones {
            chain forward {
                type filter hook forward priority filter + 10
                ct state established,related accept
                ct status dnat accept
                meta l4proto { tcp, udp } drop
            }
        }",
    );
    start_as_advised(proxy, &site);

    assert_served(site.client(), &services, Service::vip);
    assert_served(&site.caller, &services, Service::cluster_ip);
    assert_dropped(kinds().map(|(family, protocol)| (&*site.caller, protocol, site.far.address(family))));
}

fn the_tftp_helper_translates_an_answer_from_a_new_port(proxy: Proxy) {
    const TFTP: u16 = 69;
    let site = proxy.site();
    let services = [&site.near, &site.far]
        .map(|pod| (pod, site.service(pod.name()).udp(TFTP).backends([pod.endpoint().port(TFTP)]).submit()));
    // The backend's node needs all this too, or it would masquerade the answer as a new connection.
    let helper = "table inet helpers {
            ct helper tftp {
                type \"tftp\" protocol udp
            }
            chain prerouting {
                type filter hook prerouting priority filter
                udp dport 69 ct helper set \"tftp\"
            }
        }
        insert rule inet cni postrouting ct state related return";
    site.nodes().iter().for_each(|node| node.nft(helper));
    start_as_advised(proxy, &site);

    let bind = |host: &Host, at: SocketAddr| {
        let socket = host.run(|| UdpSocket::bind(at)).unwrap();
        socket.set_read_timeout(Some(PATIENCE / 3)).unwrap();
        socket
    };
    for ((pod, service), family) in services.iter().flat_map(|it| Family::BOTH.map(|family| (it, family))) {
        let listener = bind(pod, (pod.ip(family), TFTP).into());
        for (from, to) in [(site.client(), service.vip(family)), (&site.caller, service.cluster_ip(family))] {
            let (client, transfer) = (bind(from, (from.ip(family), 0).into()), bind(pod, (pod.ip(family), 0).into()));
            let mut buffer = [0; 64];
            client.send_to(b"\0\x01boot\0octet\0", to).unwrap();
            let (_, requester) = listener.recv_from(&mut buffer).expect("the read request");
            transfer.send_to(b"\0\x03\0\x01data", requester).unwrap();
            let (_, server) = client.recv_from(&mut buffer).expect("the first block");
            assert_eq!(server.ip(), to.ip(), "the source of {}'s answer to {}", pod.name(), from.name());
            client.send_to(b"\0\x04\0\x01", server).unwrap();
            let heard = transfer.recv_from(&mut buffer).ok();
            assert_eq!(heard, Some((4, requester)), "{}'s acknowledgement to {server}", from.name());
        }
    }
}
