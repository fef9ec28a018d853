//! The node's routing rules and routes steer a Service's traffic.

use lb_tests::*;

use super::{Proxy, SUBNET, assert_served, in_both, ip_in_both};

under_each_proxy!(
    a_table_that_is_chosen_by_the_incoming_device_is_used,
    a_route_that_encapsulates_is_used,
    replies_leave_by_the_nic_that_a_conntrack_mark_names,
);

fn a_table_that_is_chosen_by_the_incoming_device_is_used(proxy: Proxy) {
    let site = proxy.site();
    let services = site.service_each();
    ip_in_both(site.node(1), |family| {
        let (pods, hop) = (&pod_cidr(2)[family], site.node(2).ip(family));
        format!("route delete {pods}\nroute add {pods} via {hop} table 100\nrule add iif eth0 table 100")
    });
    proxy.start(&site);

    assert_served(site.client(), &services, Service::vip);
    assert_served(site.client(), &services, |service, family| service.node_port(site.node(1), family));
}

/// The VXLAN device has no far end of its own, and takes it from each route.
fn a_route_that_encapsulates_is_used(proxy: Proxy) {
    let mac = |node: &Node| format!("02:00:00:00:0e:{:02x}", node.index());
    let site = proxy.site();
    let services = site.service_each();
    for (node, peer) in [(site.node(1), site.node(2)), (site.node(2), site.node(1))] {
        node.ip_batch(&format!("link add overlay address {} mtu 1450 type vxlan external dstport 4789", mac(node)));
        node.link_up("overlay");
        node.configure("overlay", Dual::nth(pod_cidr(node.index()), 0), Dual { v4: 32, v6: 128 }, None);
        ip_in_both(node, |family| {
            let (pods, hop) = (&pod_cidr(peer.index())[family], Dual::nth(pod_cidr(peer.index()), 0)[family]);
            format!(
                "neighbour add {hop} lladdr {} dev overlay
                 route replace {pods} encap ip id 1 dst {} via {hop} dev overlay onlink",
                mac(peer),
                peer.ip(Family::V4)
            )
        });
    }
    proxy.start(&site);

    assert_served(site.client(), &services, Service::vip);
    assert_served(&site.caller, &services, Service::cluster_ip);
    assert_served(site.node(1), &services, Service::cluster_ip);
}

fn replies_leave_by_the_nic_that_a_conntrack_mark_names(proxy: Proxy) {
    let site = proxy.site();
    let (n1, router, services) = (site.node(1), site.router(), site.service_each());
    let at = |n| Dual::nth(Dual { v4: "172.16.30.0/24", v6: "fd00:172:16:30::/64" }, n);
    n1.veth("eth1", router, "second", 1500);
    router.ready_for_xdp_peer("second");
    router.configure("second", at(1), SUBNET, None);
    n1.configure("eth1", at(2), SUBNET, None);
    ip_in_both(router, |family| format!("route replace {} via {}", VIP_CIDR[family], at(2)[family]));
    // As a provider that checks source addresses would.
    let spoofed = in_both(|family, ip| format!("iifname lan {ip} saddr {} drop", VIP_CIDR[family]));
    router.nft(&format!("table inet edge {{\nchain forward {{\ntype filter hook forward priority 0\n{spoofed}}}\n}}"));

    n1.sysctl("net/ipv4/conf/eth1/rp_filter", 2);
    ip_in_both(n1, |family| {
        format!("route add default via {} table 200\nrule add fwmark 2/2 table 200", at(1)[family])
    });
    n1.nft(
        "table inet uplinks {
            chain prerouting {
                type filter hook prerouting priority mangle
                iifname eth1 ct state new ct mark set 2
                ct direction reply ct mark 2 meta mark set 2
            }
        }",
    );
    proxy.start(&site);

    assert_served(site.client(), &services, Service::vip);
    assert_served(site.client(), &services, |service, family| service.node_port(n1, family));
}
