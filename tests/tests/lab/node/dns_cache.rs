//! A ClusterIP that the node itself holds, as NodeLocal DNSCache does.

use lb_tests::*;

use super::{Proxy, Site, in_both};
use crate::traffic::site::kinds;

under_each_proxy!(the_cache_answers_while_it_holds_the_address, the_addresses_that_ipvs_left_do_not_count);

fn dns(site: &Site) -> (Service, Dual<std::net::IpAddr>) {
    let dns = site.service("dns").cluster_ip_only().udp(53).tcp(53).backends([&site.far]).submit();
    let addresses = Dual { v4: dns.cluster_ip(Family::V4).ip(), v6: dns.cluster_ip(Family::V6).ip() };
    (dns, addresses)
}

/// A bridge with no ports stands for a dummy device, which not every kernel has.
fn hold(node: &Node, device: &str, addresses: Dual<std::net::IpAddr>) {
    node.ip_batch(&format!("link add {device} type bridge"));
    node.configure(device, addresses, Dual { v4: 32, v6: 128 }, None);
    node.ip_batch(&format!("link set {device} up"));
}

#[track_caller]
fn wait_for_answers(site: &Site, dns: &Service, from_whom: &str) {
    for (family, protocol) in kinds() {
        for from in [&*site.caller, &*site.near_bridged, &**site.node(1)] {
            let to = dns.cluster_ip(family);
            eventually(&format!("{from_whom} to answer {} at {to} over {protocol}", from.name()), || {
                let answer = from.dial(to).timeout(PATIENCE / 60).try_open(protocol).and_then(|it| it.try_ask());
                if answer.as_ref().is_ok_and(|it| it.name == from_whom) { Ok(()) } else { Err(format!("{answer:?}")) }
            });
        }
    }
}

fn the_cache_answers_while_it_holds_the_address(proxy: Proxy) {
    let site = proxy.site();
    let (n1, (dns, addresses)) = (site.node(1), dns(&site));
    proxy.start(&site);
    wait_for_answers(&site, &dns, "far");

    hold(n1, "nodelocaldns", addresses);
    let untracked = in_both(|family, ip| {
        let address = addresses[family];
        format!("{ip} daddr {address} th dport 53 notrack\n{ip} saddr {address} th sport 53 notrack")
    });
    let chain = |hook| format!("chain {hook} {{\ntype filter hook {hook} priority raw\n{untracked}}}\n");
    n1.nft(&format!("table inet cache {{\n{}{}}}", chain("prerouting"), chain("output")));
    let cache = n1.serve_at(addresses, 53);
    wait_for_answers(&site, &dns, "n1");
    assert_eq!(site.far_bridged.ask(Protocol::Udp, dns.cluster_ip(Family::V4)).name, "far", "on the other node");

    dns.edit(ServiceSpec::no_backends);
    wait_for_answers(&site, &dns, "n1");

    dns.set_backends([&site.far]);
    drop(cache);
    n1.nft("delete table inet cache");
    n1.ip_batch("link delete nodelocaldns");
    wait_for_answers(&site, &dns, "far");
}

fn the_addresses_that_ipvs_left_do_not_count(proxy: Proxy) {
    let site = proxy.site();
    let (dns, addresses) = dns(&site);
    hold(site.node(1), "kube-ipvs0", addresses);
    proxy.start(&site);
    wait_for_answers(&site, &dns, "far");
}
